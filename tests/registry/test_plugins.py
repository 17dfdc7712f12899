import inspect
import json
import os
import pickle
import re
import shutil
import sys
from pathlib import Path

import pytest
from support import add_parts, assert_same_weights, call, check, cli, mistakes, train, write

import regkit
from regkit.registry.plugins import code_from, import_reference, load_plugin
from regkit.registry.snapshot import Snapshot

RECORD = """
    from __future__ import annotations
    from dataclasses import dataclass
    import helper
    import regkit

    with open("executions", "a") as file:
        file.write("x")

    @regkit.Transform.register
    @dataclass
    class Record:
        size: int = helper.SIZE
"""


def test_a_plugin_is_an_ordinary_module():
    write("my.dir/01 parts-é.py", RECORD)
    write("my.dir/helper.py", "SIZE = 7")
    for spelling in ("my.dir/01 parts-é.py", "./my.dir/../my.dir/01 parts-é.py", "my.dir/"):
        load_plugin(spelling)
    record = regkit.Transform.load("record")
    assert type(record) is import_reference("my.dir/01 parts-é.py:Record")
    assert Path("executions").read_text() == "x"
    assert pickle.loads(pickle.dumps(record)) == record
    assert "size: int = helper.SIZE" in inspect.getsource(type(record))
    assert "helper" not in sys.modules


def test_children_can_import_it_however_they_start():
    write("sub/parts.py", RECORD)
    write("sub/helper.py", "SIZE = 7")
    program = write(
        "main.py",
        """
        import multiprocessing, regkit
        if __name__ == "__main__":
            methods = "fork", "spawn", "forkserver"
            pools = [multiprocessing.get_context(method).Pool(1) for method in methods]
            record = regkit.Transform.load("sub/parts.py:Record")
            print([pool.apply(repr, (record,)) for pool in pools])
        """,
    )
    assert call([sys.executable, program]).count("Record(size=7)") == 3


def test_plugins_with_the_same_names_keep_their_own_helpers():
    for name in "ab":
        write(f"{name}/helper.py", f"WHO = '{name}'")
        write(f"{name}/lib/__init__.py", "")
        write(f"{name}/lib/deep.py", "from helper import WHO")
        write(
            f"{name}/parts.py",
            """
            import lib.deep
            from . import helper as relative
            def who():
                import helper
                return helper.WHO + lib.deep.WHO + relative.WHO
            """,
        )
    write("c/parts.py", "import helper")
    functions = [import_reference(f"{name}/parts.py:who") for name in "ab"]
    assert [function() for function in functions] == ["aaa", "bbb"]
    with pytest.raises(ImportError, match="No module named 'helper'"):
        load_plugin("c/parts.py")


def test_a_plugin_never_shadows_an_installed_module():
    write("json.py", "import json, numpy\nBOTH = json, numpy")
    write("numpy.py", "raise SystemExit")
    both = import_reference("json.py:BOTH")
    assert both == (json, sys.modules["numpy"])
    assert sys.modules["json"] is json


@pytest.mark.parametrize(
    "use",
    [
        "from numpy import mean",
        "import numpy as np\ndef f(): return np.mean",
        "from statistics import *",
        "import torch.nn",
    ],
)
def test_an_installed_module_that_hides_the_file_beside_a_plugin_is_refused(use):
    for name in ("numpy.py", "statistics.py", "torch/__init__.py", "torch/nn.py"):
        write(f"own/{name}", "def mean(): ...")
    with pytest.raises(regkit.UserError, match="would be the installed module"):
        load_plugin(str(write("own/parts.py", use)))


def test_an_import_that_can_mean_only_one_module_is_let_through():
    for name in ("numpy.py", "json/dumps.py", "package/__init__.py", "package/statistics.py"):
        write(name, "def mean(): ...")
    write("parts.py", "from .numpy import mean\nfrom numpy import zeros\nfrom json import dumps")
    assert import_reference("parts.py:zeros") is sys.modules["numpy"].zeros
    assert import_reference("parts.py:mean")() is None
    write("package/parts.py", "from statistics import mean")
    assert import_reference("package/parts.py:mean")([1, 3]) == 2


@pytest.mark.parametrize("first", ["python", "regkit"])
def test_a_file_on_the_import_path_runs_once(first, tmp_path, monkeypatch):
    name = f"shared_{first}"
    write(f"{name}.py", "open('executions', 'a').write('x')")
    monkeypatch.syspath_prepend(tmp_path)
    loads = [lambda: __import__(name), lambda: load_plugin(f"{name}.py")]
    for load in loads if first == "python" else reversed(loads):
        load()
    assert Path("executions").read_text() == "x"


def test_a_plugin_that_raises_halfway_leaves_nothing_and_can_be_mended():
    write("helper.py", "import regkit\nregkit.Model.register_value(min, 'from-helper')")
    source = "import helper, regkit\nregkit.Model.register_value(max, 'mlp', override=True)\n"
    write("parts.py", source + "1 / 0")
    before = regkit.Model.registered_names()
    with pytest.raises(ImportError, match="ZeroDivisionError"):
        load_plugin("parts.py")
    assert regkit.Model.registered_names() == before
    assert regkit.Model.get_value_from_registry("mlp").__name__ == "MLP"
    write("parts.py", source)
    load_plugin("parts.py")
    assert regkit.Model.get_value_from_registry("from-helper") is min


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("\nimport no_such_package", "ModuleNotFoundError: No module named 'no_such_package'"),
        ("\ndef broken(:", "SyntaxError"),
        ("\nraise SystemExit(3)", "SystemExit: 3"),
    ],
)
def test_a_failure_has_its_cause_line_and_key(project, source, cause):
    Path("parts.py").write_text(source)
    (key, text), *others = mistakes().items()
    assert (key, others) == ("plugins.0", [])
    assert "exp.yaml:1" in text
    assert 'parts.py", line 2' in text
    assert cause in text
    assert "importlib" not in text and "regkit/registry" not in text


def test_experiments_in_one_process_get_their_own_parts_and_the_latest_edit():
    def result(name, value=None):
        if value is not None:
            write(f"{name}/helper.py", f"VALUE = {value}")
            write(
                f"{name}/parts.py",
                "import regkit, helper\n@regkit.Job.register\ndef mine(): return helper.VALUE",
            )
        return regkit.run({"plugins": [f"{name}/parts.py"], "job": "mine"}).summary["result"]

    assert [result("a", 1), result("b", 2), result("a"), result("a", 3), result("b")] == [
        1,
        2,
        1,
        3,
        2,
    ]


def test_an_override_in_one_experiment_does_not_reach_the_next(project):
    write("other.py", "import regkit\nregkit.Job.register_value(lambda: 1, 'train', override=True)")
    assert regkit.run({"plugins": ["other.py"]}).summary == {"result": 1}
    assert regkit.run("exp.yaml").step == 20


@pytest.mark.parametrize(
    ("key", "kind", "name", "part"),
    [("model", "Model", "mlp", "TinyNet"), ("optimizer", "Optimizer", "adamw", "torch.optim.SGD")],
)
def test_a_plugin_takes_a_built_in_name_for_its_own_experiment(project, key, kind, name, part):
    registry = getattr(regkit, kind)
    built_in = registry.get_value_from_registry(name)
    write("other.py", Path("parts.py").read_text())
    expected = train("optimizer={_name_:sgd,lr:0.01}" if key == "optimizer" else "seed=0")
    add_parts(f"regkit.{kind}.register_value({part}, '{name}')")
    overrides = ["model={_name_:mlp,classes:{_from_:data.train.num_classes}}"] * (key == "model")
    output = cli("run", "exp.yaml", *overrides, "--out", "own")
    line = rf"{key}: '{name}' from \S*parts\.py:\d+ replaces the built-in part"
    assert len(re.findall(line, output)) == 1
    assert re.search(line, regkit.Run("own").log_file(0).read_text())
    assert_same_weights(regkit.Run("own"), expected)
    check(*overrides)
    check("plugins=[other.py]")
    assert registry.get_value_from_registry(name) is built_in


def test_two_plugins_cannot_share_a_built_in_name():
    regkit.Model.register_value(max, "mlp")
    with pytest.raises(KeyError, match="'mlp' is taken"):
        regkit.Model.register_value(min, "mlp")


def test_a_module_name_beside_the_config_works_from_anywhere():
    write("project/mine/__init__.py", "")
    write("project/mine/jobs.py", "from mine.values import SIX\ndef job(x: int): return SIX * x")
    write("project/mine/values.py", "SIX = 6")
    write("project/exp.yaml", "job: {_target_: mine.jobs.job, x: 7}")
    run = regkit.run("project/exp.yaml")
    assert run.summary["result"] == 42
    assert (run.dir / "code/mine/values.py").is_file()


@pytest.mark.parametrize("plugin", ["project/tools/deep/parts.py", "beside/parts.py"])
def test_a_plugin_imports_the_projects_package_from_the_stored_code_too(plugin, monkeypatch):
    write("project/src/values.py", "from src.more import SIX")
    write("project/src/more.py", "SIX = 6")
    path = write(plugin, "def job():\n    from src.values import SIX\n    return SIX").resolve()
    home = Path.cwd()
    monkeypatch.chdir("project" if plugin.startswith("beside") else ".")
    run = regkit.run({"job": f"{path}:job"}, out=home / "run")
    assert run.summary["result"] == 6
    monkeypatch.chdir(home)
    shutil.rmtree("project")
    write("src/values.py", "SIX = 'of another project'")
    monkeypatch.syspath_prepend(home)
    with code_from(Snapshot.open(run.code_dir)):
        assert import_reference(f"{path}:job")() == 6


def test_a_plugin_does_not_look_above_its_project():
    write("outer/lib.py", "")
    write("outer/project/pyproject.toml", "")
    with pytest.raises(ImportError, match="No module named 'lib'"):
        load_plugin(str(write("outer/project/tools/parts.py", "import lib")))


def test_entry_points_add_parts_and_a_broken_one_costs_a_warning():
    write("site/good.py", "import regkit\nregkit.Model.register_value(dict, 'from-entry-point')")
    write("site/bad.py", "import regkit\nregkit.Model.register_value(dict, 'half')\n1 / 0")
    write("site/extra-1.dist-info/METADATA", "Name: extra\nVersion: 1")
    write("site/extra-1.dist-info/entry_points.txt", "[regkit.plugins]\nbad = bad\ngood = good")
    output = cli("list", env=os.environ | {"PYTHONPATH": "site"})
    assert "Skipping the installed plugin 'bad'" in output
    assert "ZeroDivisionError" in output
    assert "cnn, from-entry-point, gpt, hf, mlp" in output

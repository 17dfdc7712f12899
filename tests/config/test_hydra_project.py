"""A project that was written for Hydra runs from one new file."""

import shutil
from pathlib import Path

import hydra
import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from support import FIXTURES, ROOT, assert_same_run, check, cli, mistakes, write

import regkit
from regkit.config.yaml_files import tree_from_yaml, tree_to_yaml
from regkit.kinds.plan import check_tree
from regkit.registry.errors import UserError
from regkit.sweeps.creating import CheckedSweep, Settings
from regkit.sweeps.space import Composer, Space
from regkit.tools.verify import verify

EXPERIMENT = "app/configs/regkit.yaml"


@pytest.fixture(autouse=True)
def app(monkeypatch):
    shutil.copytree(FIXTURES / "hydra_project", "app")
    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", dict(store.repo))


def test_it_resumes_on_two_processes_from_the_moved_folder_alone(tmp_path):
    text = Path(EXPERIMENT).read_text()
    assert len(text.splitlines()) <= 20
    assert text in (ROOT / "docs/migrating.md").read_text()
    command = ["run", EXPERIMENT, "data@vars.data=wide_points", "launcher.processes=2"]
    cli(*command, "--out", "whole")
    assert "Already finished" in cli(*command, "--out", "whole")
    cli(*command, "trainer.max_time=0.001s", "--out", "stopped")
    assert regkit.Run("stopped").step < 12
    shutil.rmtree("app")
    write("src/__init__.py", "raise SystemExit('another project')")
    Path("stopped").rename("moved")
    Path("moved/train.txt").unlink()
    cli("resume", "moved", "trainer.max_time=null")
    assert_same_run("whole", "moved")
    assert Path("moved/train.txt").read_text() == str(tmp_path / "datasets")
    assert regkit.Run("moved").load_model().encoder[0].in_features == 7
    Path("moved/val.txt").unlink()
    cli("predict", "moved", "--out", "rows.csv")
    assert Path("moved/val.txt").exists()


@pytest.mark.slow
def test_its_lightning_modules_pass_verify():
    pytest.importorskip("lightning")
    verdicts = [finding.verdict for finding in verify("app/configs/lightning.yaml", [], 6)]
    assert verdicts == ["same"] * 3


def test_sweep_points_have_their_own_folders_and_differ_only_in_what_is_swept():
    command = ["sweep", EXPERIMENT, "data@vars.data=points,wide_points", "--out", "sweep"]
    cli(*command)
    cli(*command)
    runs = [regkit.Run(file.parent) for file in sorted(Path("sweep").glob("*/train.txt"))]
    assert [run.config["data"]["train"].pop("n_feats") for run in runs] == [3, 7]
    assert {run.config["data"]["train"]["report_dir"] for run in runs} == {
        "${hydra:runtime.output_dir}"
    }


def test_a_search_globs_stored_options_and_keeps_the_values_of_its_launch(tmp_path, monkeypatch):
    seen = "+vars.seen=${hydra:runtime.cwd} ${hydra:runtime.choices.model} ${hydra:job.name}"
    space = Space.of(EXPERIMENT, ["data@vars.data=glob(*)", seen])
    assert space.axes[0].values == ["module", "points", "wide_points"]
    template = tree_to_yaml(Composer(EXPERIMENT, space).tree(space.grid()[2]))
    monkeypatch.chdir("app")
    config = check_tree(tree_from_yaml(template)).config
    assert config["vars"]["seen"] == f"{tmp_path} classifier regkit"


@pytest.mark.parametrize("overrides", [[], ["vars/size=large", "+vars/more=extra"]])
def test_stored_options_and_hydras_values_agree_with_hydra(overrides, monkeypatch):
    write(
        "stores.py",
        """
        from hydra.core.config_store import ConfigStore
        store = ConfigStore.instance().store
        store(group="vars/size", name="small", node={"width": 1, "depth": 1})
        store(group="vars/size", name="large", node={"defaults": ["small", "_self_"], "width": 9})
        store(group="vars/more", name="extra", node={"deep": True}, package="vars.size")
        """,
    )
    write(
        "own.yaml",
        """
        defaults: [{vars/size: small}, _self_]
        hydra: {job: {name: "job-${vars.size.width}"}}
        plugins: [stores.py]
        job: builtins:dict
        vars:
          cwd: ${hydra:runtime.cwd}
          job: ${hydra:job.name}
          size_is: ${hydra:runtime.choices.vars/size}
          more_is: ${hydra:runtime.choices.vars/more}
        """,
    )
    ours = check(*overrides, source="own.yaml")["vars"]
    with hydra.initialize_config_dir(str(Path.cwd()), version_base="1.3"):
        theirs = hydra.compose("own", overrides, return_hydra_config=True)
    monkeypatch.setattr(HydraConfig.instance(), "cfg", theirs)
    assert ours == OmegaConf.to_container(theirs.vars, resolve=True)


def test_a_stored_option_with_a_registered_name_is_refused():
    with open("app/tools/options.py", "a") as file:
        file.write("ConfigStore.instance().store('sgd', {'_name_': 'adam'}, 'optimizer')")
    assert "'optimizer={_name_:sgd}'" in mistakes("optimizer=sgd", source=EXPERIMENT)["optimizer"]
    assert check("optimizer={_name_:sgd}", source=EXPERIMENT)["optimizer"]["_name_"] == "sgd"


def test_a_plugin_that_fails_is_named_beside_the_option_that_it_would_store():
    write("broken.py", "1 / 0")
    found = mistakes(source=write("own.yaml", "{defaults: [db: small], plugins: [broken.py]}"))
    assert "ZeroDivisionError" in found["plugins.0"]
    assert "db/small" in found["defaults"]


def test_a_sweep_shows_why_a_plugin_failed_the_first_time():
    write("app/tools/options.py", "open('once', 'x').close()\n1 / 0")
    with pytest.raises(UserError, match="ZeroDivisionError"):
        CheckedSweep(EXPERIMENT, ["seed=1,2"], Settings())


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("+vars.x=${hydra:job.num}", "It gives runtime.cwd"),
        ("launcher.processes=${vars.paths.output_dir}", "before the run has a folder"),
        ("+vars.x=${paths.data_dir}", "Did you mean ${vars.paths.data_dir}"),
    ],
)
def test_values_that_cannot_be_given(override, words):
    (text,) = mistakes(override, source=EXPERIMENT).values()
    assert words in text


def test_the_check_says_where_the_projects_own_keys_go():
    write(
        "app/configs/train.yaml",
        """
        defaults: [{paths: default}, {data: points}, {model: classifier}]
        trainer: {_target_: src.Trainer, max_steps: 3, devices: 1}
        callbacks: {}
        logger: {}
        tags: [small]
        test: true
        extras: {}
        """,
    )
    found = mistakes("+optimzer=adam", "model._convert_=none", source="app/configs/train.yaml")
    assert found.keys() == {"", "data", "trainer", "task", "optimzer"}
    assert "Did you mean 'optimizer'" in found.pop("optimzer")
    text = "\n".join(found.values())
    assert "Did you mean" not in text
    for line in (
        "callbacks -> hooks",
        "logger -> loggers",
        "paths -> vars.paths",
        "tags, test, extras -> under vars",
        "trainer.max_steps -> trainer.steps",
        "trainer.devices -> launcher.processes",
        "data._target_ -> data.train",
    ):
        assert line in text

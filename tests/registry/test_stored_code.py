"""Which files a run stores in code/, and what the stored code can still reach."""

import json
import shutil
from pathlib import Path

import pytest
from support import call, cli, write

import regkit
from regkit.kinds.plan import check_experiment, snapshot_of
from regkit.registry.plugins import code_from, import_reference
from regkit.registry.snapshot import Snapshot
from regkit.registry.sources import is_installed

JOB = "def job(): return 1\n"


def git(*arguments, cwd="."):
    call(["git", *arguments], cwd=cwd)


def repository(ignored, files):
    git("init")
    write(".gitignore", ignored)
    for name, text in files.items():
        write(name, text)


def snapshot(**config):
    return snapshot_of([check_experiment({"job": "src/jobs.py:job"} | config)])


def test_an_ignored_file_that_nothing_imports_is_in_no_file_of_the_run():
    files = {"src/__init__.py": "", "src/jobs.py": JOB, "src/unused.py": ""}
    repository("keys*", files | {"src/keys é.py": "KEY = 'made-up-key'"})
    run = regkit.run({"job": "src.jobs:job"})
    assert Snapshot.open(run.code_dir).files.keys() == files.keys()
    assert not any(b"made-up-key" in f.read_bytes() for f in run.dir.rglob("*") if f.is_file())


@pytest.mark.parametrize(
    "line",
    [
        "import src.local.used",
        "from src.local import used",
        "from src.local.used import VALUE",
        "from .local import used",
        "from .local.used import *",
        "def later(): from src.local import used as other",
        "import importlib; importlib.import_module('.local.used', __package__)",
    ],
)
def test_an_ignored_file_is_stored_if_it_is_imported(line):
    files = {
        "src/__init__.py": "",
        "src/jobs.py": f"{line}\n{JOB}",
        "src/local/__init__.py": "",
        "src/local/used.py": "VALUE = 1\ndef later(): from . import indirect",
        "src/local/indirect.py": "",
    }
    unused = {
        "src/local/scratch.py": "from . import keys",
        "src/local/keys.py": "",
        "src/used.py": "",
    }
    repository("local/\nused.py", files | unused)
    assert snapshot().files.keys() == files.keys()


def test_a_folder_plugin_stores_what_it_loads_and_a_reference_to_a_package_does_not():
    names = ("__init__.py", "one.py", "_keys.py")
    repository("*", {f"{folder}/{name}": JOB for folder in ("all", "named") for name in names})
    stored = snapshot(plugins=["all/"], job="named:job").files
    assert list(stored) == ["all/__init__.py", "all/one.py", "named/__init__.py"]


def test_a_file_is_left_out_once_the_plugin_stops_importing_it():
    files = {"src/__init__.py": "", "src/jobs.py": f"from . import keys\n{JOB}", "src/keys.py": ""}
    repository("keys.py", files)
    assert "src/keys.py" in snapshot().files
    write("src/jobs.py", JOB)
    assert "src/keys.py" not in snapshot().files


def test_each_repository_is_asked_about_its_own_files():
    names = ("__init__", "keys", "tracked", "inner/keys", "inner/own")
    repository("keys.py\ntracked.py", {f"src/{name}.py": "" for name in names})
    write("src/jobs.py", JOB)
    git("add", "--force", "src/tracked.py")
    git("init", cwd="src/inner")
    write("src/inner/.gitignore", "own.py")
    assert list(snapshot().left_out) == ["src/inner/own.py", "src/keys.py"]


def test_nothing_is_ignored_without_git_or_a_repository(monkeypatch):
    repository("keys.py", {"src/__init__.py": "", "src/jobs.py": JOB, "src/keys.py": ""})
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "nowhere")
        assert "src/keys.py" in snapshot().files
    shutil.rmtree(".git")
    assert "src/keys.py" in snapshot().files
    write(".git", "gitdir: /gone")  # a worktree that was copied to another machine
    assert "src/keys.py" in snapshot().files


def test_only_imported_files_are_stored_if_git_cannot_read_the_repository():
    repository("keys.py", {"src/__init__.py": "", "src/jobs.py": JOB, "src/keys.py": ""})
    write(".git/index", "damaged")
    assert list(snapshot().files) == ["src/__init__.py", "src/jobs.py"]


def test_a_project_inside_an_ignored_folder_runs_from_its_stored_code():
    job = "def job():\n    from src.values import SIX\n    return SIX"
    files = {"__init__": "", "jobs": job, "values": "SIX = 6", "keys": ""}
    repository("scratch/", {f"scratch/src/{name}.py": text for name, text in files.items()})
    run = regkit.run({"job": "scratch/src/jobs.py:job"}, out="scratch/run")
    assert not (run.code_dir / "src/keys.py").exists()
    shutil.rmtree("scratch/src")
    with code_from(Snapshot.open(run.code_dir)):
        assert import_reference("scratch/src/jobs.py:job")() == 6


def test_stored_code_stays_whole_in_an_ignored_run_folder():
    repository("runs/", {"src/__init__.py": "", "src/jobs.py": JOB, "src/unused.py": ""})
    stored = Snapshot.open(regkit.run({"job": "src/jobs.py:job"}).code_dir)
    with code_from(stored):
        assert snapshot().files == stored.files


@pytest.mark.parametrize("marker", ["src/__init__.py", "src/other.py"])
def test_a_file_that_is_imported_by_a_computed_name_is_used_until_it_is_edited(marker):
    job = (
        "import importlib, src\ndef job(): return importlib.import_module(src.__name__ + '.late').X"
    )
    repository("late.py", {"jobs.py": job, marker: "", "src/late.py": "X = 1"})
    first, second = (regkit.run({"job": "jobs.py:job"}) for _ in range(2))
    with code_from(Snapshot.open(first.code_dir)):
        assert import_reference("jobs.py:job")() == 1
    write("src/late.py", "X = 2")
    with code_from(Snapshot.open(second.code_dir)), pytest.raises(regkit.UserError, match="edited"):
        import_reference("jobs.py:job")()


def test_a_file_that_only_one_snapshot_stores_is_no_edit():
    names = ("__init__", "keys", "other")
    repository("", {"src/jobs.py": JOB} | {f"src/{name}.py": "" for name in names})
    whole = snapshot()
    write(".gitignore", "keys.py")
    without = snapshot()
    assert without.edited_since(whole) == whole.edited_since(without) == []
    assert whole.should_replace(without) and not without.should_replace(whole)
    write("src/keys.py", "KEY = 'another'")
    assert snapshot().edited_since(whole) == snapshot().edited_since(without) == []
    write("src/jobs.py", JOB * 2)
    Path("src/other.py").rename("src/renamed.py")
    assert snapshot().edited_since(whole) == ["src/jobs.py", "src/other.py", "src/renamed.py"]


def install(folder, files):
    """As `pip install --target folder` leaves it."""
    for name, text in files.items():
        write(f"{folder}/{name}", text)
    write(f"{folder}/made_up-1.0.dist-info/METADATA", "Name: made-up\nVersion: 1.0")
    rows = "".join(f'"{name}",sha256=0,1\r\n' for name in files)
    write(f"{folder}/made_up-1.0.dist-info/RECORD", rows)


def test_only_what_a_distribution_lists_is_installed(monkeypatch):
    listed = ("lib_package/__init__.py", "lib_file.py", "lib_space/a/b.py", "mixed_space/a.py")
    install("libs", dict.fromkeys(listed, "") | {"editable.pth": str(Path("work").resolve())})
    for name in ("libs/own_file.py", "libs/mixed_space/own.py", "work/editable/__init__.py"):
        write(name, "")
    monkeypatch.syspath_prepend("libs")
    monkeypatch.syspath_prepend("work")
    assert all(map(is_installed, ("lib_package", "lib_file", "lib_space")))
    assert not any(map(is_installed, ("own_file", "mixed_space", "editable")))


def test_a_library_on_the_import_path_is_not_stored_and_is_no_edit(monkeypatch):
    write("libs/target_library/__init__.py", "")
    write("src/jobs.py", f"import target_library\n{JOB}")
    monkeypatch.syspath_prepend("libs")
    with_library = snapshot()
    assert list(with_library.files) == ["libs/target_library/__init__.py", "src/jobs.py"]
    install("libs", {"target_library/__init__.py": ""})
    assert list(snapshot().files) == ["jobs.py"]
    assert snapshot().edited_since(with_library) == []
    write("src/jobs.py", JOB)
    assert snapshot().edited_since(with_library) == ["src/jobs.py"]


@pytest.fixture
def reads_a_file():
    write("width.txt", "3")
    write(
        "parts.py",
        """
        from pathlib import Path
        import regkit, torch

        WIDTH = int((Path(__file__).parent / "width.txt").read_text())

        @regkit.Dataset.register
        def rows():
            return torch.utils.data.TensorDataset(torch.ones(8, WIDTH), torch.ones(8, 1))
        """,
    )
    config = {
        "plugins": ["parts.py"],
        "data": {"train": "rows", "val": "rows", "may_overlap": True},
        "model": {"_name_": "mlp", "inputs": 3, "outputs": 1},
        "task": "regression",
        "trainer": {"steps": 2, "batch_size": 4, "device": "cpu"},
    }
    write("exp.yaml", json.dumps(config))


def test_the_points_of_a_sweep_read_a_file_beside_their_plugin(reads_a_file):
    cli("sweep", "exp.yaml", "seed=0,1", "--out", "grid")
    write("parts.py", "raise SystemExit('The stored code is what runs.')")
    cli("resume", "grid", "trainer.steps=3")
    cli("fork", "grid/1", "trainer.steps=4", "--out", "fork")
    cli("predict", "grid/1", "--out", "rows.csv")
    assert regkit.Run("grid/1").load_model()
    assert [regkit.Run(each).step for each in ("grid/0", "grid/1", "fork")] == [3, 3, 4]


def test_the_trials_of_a_search_read_a_file_beside_their_plugin(reads_a_file):
    pytest.importorskip("optuna")
    cli("sweep", "exp.yaml", "optimizer.lr=interval(0.01,0.1)", "--trials", "1", "--out", "search")
    assert regkit.Run("search/0").status == "finished"

"""A project in the layout of lightning-hydra-template runs from one new file."""

import shutil
import textwrap
from pathlib import Path

import hydra
import pytest
from omegaconf import OmegaConf
from support import FIXTURES, ROOT, assert_same_run, check, cli, mistakes, write

import regkit
from regkit.config.compose import compose
from regkit.config.interpolation import Resolver
from regkit.registry.errors import UserError
from regkit.runs.sweeps import SweepFolder
from regkit.sweeps.creating import CheckedSweep, Settings

pytest.importorskip("lightning")
FILE = "configs/regkit.yaml"
SEARCH = "hparams_search=rates"


@pytest.fixture(autouse=True)
def project(monkeypatch):
    shutil.copytree(FIXTURES / "lightning_project", "app")
    monkeypatch.chdir("app")
    monkeypatch.delenv("PROJECT_ROOT", raising=False)


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def without_marks(node):
    if not isinstance(node, dict):
        return node
    return {name: without_marks(each) for name, each in node.items() if name != "_convert_"}


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "experiment=wide",
        "experiment=wide data=rings logger=csv trainer=ddp_sim",
        "experiment=wide seed=3 trainer.max_epochs=9 model.optimizer.lr=0.5 data.batch_size=4",
        "experiment=wide debug=fdr logger=csv",
        "callbacks=none test=false task_name=other tags=[a,b] paths.root_dir=/elsewhere",
        "~callbacks.stop +trainer.precision=bf16-mixed ++data.n_feats=5 ~trainer.min_epochs",
        "callbacks=stop callbacks.stop.monitor=val/hits logger=[csv]",
        "~callbacks model.shape.width=${data.batch_size}",
        "experiment=references",
    ],
)
def test_the_values_are_those_of_hydra(overrides, monkeypatch):
    write("configs/local/default.yaml", "# @package _global_\ndata: {sizes: [32, 8, 8]}")
    write(
        "configs/experiment/references.yaml",
        r"""
        # @package _global_
        which: n_feats
        seed: 5
        model:
          shape:
            selected: ${oc.select:data.batch_size,1}
            absent: ${oc.select:trainer.threads,1}
            nested: ${data.${which}}
            near: ${.width}
            far: ${...data.n_feats}
            names: ${oc.dict.keys:callbacks}
            text: \${data.n_feats} ${seed} ${task_name} ${data.sizes[0]}
        """,
    )
    tree = compose(FILE, overrides.split())
    Resolver(tree).resolve()
    assert not tree.problems
    ours = without_marks(tree.data)

    monkeypatch.setenv("PROJECT_ROOT", str(Path.cwd()))
    write("configs/hydra/default.yaml", "{}")  # colorlog is not installed
    folders = [f"paths.output_dir={tree.hydra.output_dir}", f"paths.work_dir={Path.cwd()}"]
    with hydra.initialize_config_dir(str(Path("configs").resolve()), version_base="1.3"):
        theirs = hydra.compose("train", [*overrides.split(), *folders])
    theirs = OmegaConf.to_container(theirs, resolve=True)
    trainer = ours["job"]["trainer"]
    for name in ("callbacks", "logger"):
        entries = (theirs.pop(name, None) or {}).items()
        assert (trainer.pop(name, None) or {}) == {n: e for n, e in entries if "_target_" in e}
    assert (ours["seed"], ours["name"]) == (theirs.pop("seed") or 0, theirs.pop("task_name"))
    assert (ours["model"], trainer) == (theirs.pop("model"), theirs.pop("trainer"))
    assert ours["job"]["datamodule"] == theirs.pop("data")
    assert ours["job"]["test"] == theirs.pop("test")
    assert ours["vars"] == theirs


def test_the_check_prints_the_file_to_add():
    text = Path(FILE).read_text()
    (message,) = mistakes(source="configs/train.yaml").values()
    assert textwrap.indent(text, "    ") in message and FILE in message
    assert text in (ROOT / "docs/migrating.md").read_text()


@pytest.mark.parametrize("overrides", [[], ["logger=null"], ["debug=default", "logger=csv"]])
def test_without_a_logger_or_a_seed(overrides):
    config = check(*overrides, "seed=null", source=FILE)
    assert (config["job"]["trainer"]["logger"], config["seed"]) == ({}, 0)


def test_regkits_own_keys_stay_within_reach():
    edit(FILE, "seed_workers: true", "trainer: {min_epochs: 2, max_epochs: 5}")
    overrides = ["trainer.keep_last=4", "trainer.max_epochs=6", "job.datamodule.n_feats=4"]
    config = check(*overrides, "trainer=ddp_sim", "launcher=local", source=FILE)
    assert [config["job"]["trainer"][f"{end}_epochs"] for end in ("min", "max")] == [2, 6]
    assert (config["trainer"]["keep_last"], config["launcher"]["processes"]) == (4, 2)
    assert config["model"]["shape"]["n_feats"] == 4


def test_paths_start_at_the_working_directory_and_the_root_is_the_projects(monkeypatch, tmp_path):
    edit("src/data.py", "data_dir: str", "data_dir: __import__('pathlib').Path")
    monkeypatch.setenv("PROJECT_ROOT", "/another/project")
    monkeypatch.chdir(tmp_path)
    write("app/configs/local/default.yaml", "# @package _global_\ndata: {data_dir: rows}")
    config = check(source=f"app/{FILE}")
    assert config["job"]["datamodule"]["data_dir"] == str(tmp_path / "rows")
    assert config["vars"]["paths"]["root_dir"] == str(tmp_path / "app")


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train=false", "job=evaluate"),
        ("ckpt_path=last.ckpt", "regkit resume"),
        ("experiment=unread", "list it in hydra_project.vars"),
        ("experiment=wid", "Did you mean 'wide'"),
        ("callbacks=stop", "callbacks/stop.yaml:3"),
        ("paths.datadir=x", "Did you mean 'data_dir'"),
        ("trainer.limit_train_batches=2", "job.trainer.limit_train_batches"),
        ("data.workers=2", "job.datamodule.workers"),
        ("model.optimizer.rate=1", "has no argument 'rate'"),
        ("data.data_dir=${oc.env:ROWS,none}", "export ROWS"),
        (SEARCH, "regkit sweep"),
    ],
)
def test_what_is_refused(override, words):
    write("configs/experiment/unread.yaml", "# @package _global_\ncompile: true")
    write(".env", "\ufeffexport ROWS=/rows\n# for python-dotenv\n")
    (message,) = mistakes(override, source=FILE).values()
    assert words in message


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [("train.yaml", "trian.yaml", "There is no file"), ("keys:", "key:", "It has the form")],
)
def test_a_wrong_file(old, new, words):
    edit(FILE, old, new)
    assert words in mistakes(source=FILE)["hydra_project"]


def searched(*overrides, **flags):
    pytest.importorskip("optuna")
    record = CheckedSweep(FILE, [SEARCH, *overrides], Settings(**flags)).record
    return record | {"axes": {axis["key"]: axis["values"] for axis in record["axes"]}}


def test_the_command_wins_over_the_search_file():
    record = searched("data.batch_size=4", "model.shape.width=range(4,12,4)", trials=7, prune=True)
    assert record["axes"] == {
        "model.optimizer.lr": ["0.001", "0.1"],
        "model.shape.width": ["4", "8", "12"],
    }
    assert (record["trials"], record["prune"], record["mode"]) == (7, True, "max")
    assert searched(metric="train/loss")["mode"] == "min"


def test_a_search_file_may_pick_its_sampler_and_interpolate():
    file = "configs/hparams_search/rates.yaml"
    edit(file, "sweeper: optuna", "sweeper: optuna\n  - override /hydra/sweeper/sampler: random")
    edit(file, "_target_: optuna.samplers.TPESampler", "")
    edit(file, "seed: 11\n      n_startup_trials: 5", "seed: ${trainer.max_epochs}")
    assert searched()["sampler"] == {"name": "RandomSampler", "arguments": {"seed": 2}}


def test_hydras_basic_sweeper_gives_a_grid():
    write(
        "configs/hparams_search/grid.yaml",
        "# @package _global_\nhydra: {sweeper: {params: {seed: range(2), test: false}}}",
    )
    plans = CheckedSweep(FILE, ["hparams_search=grid", "data=glob(s*)"], Settings()).plans
    assert [(p.config["seed"], p.config["job"]["test"]) for p in plans] == [(0, False), (1, False)]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("storage: null", "storage: sqlite:///study.db", "hydra.sweeper.storage"),
        ("maximize", "[maximize, minimize]", "hydra.sweeper.direction"),
        ("params:", "search_space:", "hydra.sweeper.search_space"),
        ("TPESampler", "CmaEsSampler", "not CmaEsSampler"),
        ("n_startup_trials", "n_start", "n_start"),
        ("hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper", "ax.AxSweeper", "AxSweeper"),
        ("optimized_metric: val/hits", "", "no optimized_metric"),
        ("model.optimizer.lr", "model.optimizer.rate", "has no argument 'rate'"),
    ],
)
def test_what_a_search_cannot_honour(old, new, words):
    edit("configs/hparams_search/rates.yaml", old, new)
    with pytest.raises(UserError, match=words):
        searched()


def test_the_search_file_cannot_be_swept():
    pytest.importorskip("optuna")
    with pytest.raises(UserError, match="Start a sweep for each"):
        CheckedSweep(FILE, ["hparams_search=glob(*)"], Settings())


def test_it_resumes_on_two_processes_from_the_moved_folder_alone(monkeypatch, tmp_path):
    command = ["run", FILE, "experiment=wide", "logger=csv", "trainer=ddp_sim"]
    cli(*command, "--out", "../whole")
    cli(*command, "trainer.max_time=0.001s", "--out", "../stopped")
    monkeypatch.chdir(tmp_path)
    assert regkit.Run("stopped").step < 12
    shutil.rmtree("app")
    Path("stopped").rename("moved")
    cli("resume", "moved", "trainer.max_time=null")
    assert_same_run("whole", "moved")
    assert regkit.Run("moved").config["seed"] == 7 and "test/loss" in regkit.Run("moved").summary
    assert Path("moved/epoch.txt").read_text() == "2 on 2"
    assert Path("moved/checkpoints/last.ckpt").exists()
    assert any("val/acc" in file.read_text() for file in Path("moved/csv").glob("*/metrics.csv"))


def test_its_search_file_drives_a_sweep():
    optuna = pytest.importorskip("optuna")
    command = ["sweep", FILE, SEARCH, "trainer.max_epochs=1", "--out", "search"]
    cli(*command)
    sweep = SweepFolder(Path("search"))
    assert (sweep.record["metric"], sweep.record["prune"]) == ("val/hits", False)
    assert not sweep.lower_is_better and len(sweep.points()) == 2
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=11))
    for point in sweep.points():
        trial, config = study.ask(), point.run.config
        rate = pytest.approx(trial.suggest_float("rate", 0.001, 0.1), rel=1e-3)
        assert config["model"]["optimizer"]["lr"] == rate
        assert config["job"]["datamodule"]["batch_size"] == trial.suggest_categorical("n", [8, 32])
        assert point.result == point.run.summary["val/hits"]
    edit("configs/hparams_search/rates.yaml", "seed: 11", "seed: 12")
    assert "holds a different sweep" in cli(*command, expect=2)

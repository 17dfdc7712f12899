"""Which edits to the user's code keep a stored run from being used again."""

import json
import sys
from pathlib import Path

import pytest
import torch
from support import assert_same_run, call, cli, resume, spawn_script, write

import regkit
from regkit.lifecycle import start

NOTEBOOK = """
import os, signal, regkit, torch

SCALE, STEPS_SEEN, LOSSES = 1, 0, [0]
x = torch.linspace(-1, 1, 16)[:, None]

@regkit.Dataset.register
def pairs(): return torch.utils.data.TensorDataset(x, 2 * x)

@regkit.Model.register
class Net(torch.nn.Linear):
    def __init__(self): super().__init__(1, 1)
    def forward(self, x): return SCALE * super().forward(x) + 0 * STEPS_SEEN

@regkit.Hook.register
class Count:
    def around_step(self, step):
        global STEPS_SEEN
        yield
        STEPS_SEEN += 1
        LOSSES.append(step.number)
        if str(step.number) == os.environ.get("STOP_AT"):
            os.kill(os.getpid(), signal.SIGTERM)
"""
CONFIG = {
    "data": {"train": "pairs", "val": "pairs", "may_overlap": True},
    "model": "net",
    "task": "regression",
    "hooks": {"count": "count"},
    "trainer": {"steps": 4, "batch_size": 4, "device": "cpu"},
}
ROWS = [(torch.ones(1), torch.ones(1))]


@pytest.fixture
def cell():
    """Runs the notebook's cell again, with one piece of its text replaced."""
    names = {"__name__": "__main__"}

    def run(old="", new=""):
        exec(compile(NOTEBOOK.replace(old, new), "<cell>", "exec"), names)
        return names

    run()
    return run


def fork(*overrides, out="fork", current_code=False):
    return start.fork(Path("out"), overrides, None, Path(out), current_code).run


def test_each_use_of_a_run_refuses_an_edited_class_until_it_is_restored(cell):
    run = regkit.run(CONFIG, out="out")
    uses = [
        run.load_model,
        lambda: run.predict(ROWS),
        lambda: start.predict(run.dir, (), Path("rows.csv"), None, None),
        lambda: regkit.run(CONFIG, out="out"),
        lambda: fork("trainer.steps=5"),
        lambda: resume(run, "trainer.steps=5"),
    ]
    run.load_model()  # the hook has changed a global that the model reads
    for edit in (("SCALE * super", "-SCALE * super"), ("= 1, 0", "= 2, 0")):
        cell(*edit)
        for use in uses:
            with pytest.raises(regkit.UserError, match=r"model: Net, .* Restore that definition"):
                use()
    cell("@regkit.Model", "# A comment.\n@regkit.Model")
    for use in uses:
        use()
    cell("SCALE * super", "-SCALE * super")
    with pytest.raises(regkit.UserError, match="since fork was trained"):
        regkit.Run("fork").load_model()


def test_only_the_parts_in_use_count(cell):
    run = regkit.run(CONFIG, out="out")
    cell("2 * x", "3 * x")
    run.load_model()
    run.predict(ROWS)
    with pytest.raises(regkit.UserError, match=r"data\.train: pairs"):
        regkit.run(CONFIG, out="out")


def test_a_run_without_a_checkpoint_starts_over_with_the_corrected_class(cell):
    cell("SCALE * super", "1 / 0 * super")
    with pytest.raises(ZeroDivisionError):
        regkit.run(CONFIG, out="out")
    cell()
    regkit.run(CONFIG, out="out").load_model()
    cell("SCALE * super", "-SCALE * super")
    with pytest.raises(regkit.UserError, match="Net"):
        regkit.Run("out").load_model()


def test_current_code_takes_the_edited_class(cell):
    run = regkit.run(CONFIG, out="out")
    cell("SCALE * super", "-SCALE * super")
    fork("trainer.steps=5", current_code=True).load_model()
    resume(run, "trainer.steps=5", current_code=True).load_model()


def test_a_class_given_as_an_object_is_checked_too(cell):
    names = cell()
    run = regkit.run(CONFIG | {"model": {"_name_": names["Net"]}})
    cell("SCALE * super", "-SCALE * super")
    run.load_model()  # the run holds the class as it was
    names["SCALE"] = 2
    with pytest.raises(regkit.UserError, match="Net"):
        run.load_model()


@pytest.mark.parametrize("stored", ["nothing", "for another Python"])
def test_a_run_without_fingerprints_for_this_python_opens(cell, stored):
    run = regkit.run(CONFIG, out="out")
    record = run.read_record()
    entry = record.pop("script_parts")[sys.implementation.cache_tag]
    record |= {} if stored == "nothing" else {"script_parts": {"cpython-399": entry}}
    write("out/run.json", json.dumps(record))
    cell("SCALE * super", "-SCALE * super")
    run.load_model()


def test_a_stopped_script_goes_on_in_another_process_unless_it_was_edited(cell):
    script = f"{NOTEBOOK}\nprint(regkit.run({CONFIG}, out='out').status)"
    assert "stopped" in spawn_script(write("a.py", script), variables={"STOP_AT": 2}).finish()
    edited = write("a.py", script.replace("SCALE * super", "-SCALE * super"))
    assert "model: Net" in spawn_script(edited).finish(expect=1)
    spawn_script(write("a.py", script)).finish()
    assert_same_run("out", regkit.run(CONFIG))


def test_a_stored_file_that_git_now_ignores_is_no_edit():
    write("src/__init__.py", "")
    write("src/jobs.py", "def job(): return 1")
    write("src/keys.py", "KEY = 1")
    write("exp.yaml", "job: src.jobs:job")
    sweep = ("sweep", "exp.yaml", "seed=0,1", "--out", "sweep")
    run = regkit.run("exp.yaml", out="out")
    cli(*sweep)
    assert (run.code_dir / "src/keys.py").exists()
    call(["git", "init"])
    write(".gitignore", "keys.py")
    regkit.run("exp.yaml", out="out")
    cli(*sweep)


def test_a_script_of_several_runs_that_share_a_cache_can_be_repeated():
    script = """
        import regkit, torch
        _cache, TEAMS = {}, {"sk-madeup": "a"}

        @regkit.Dataset.register
        def cached():
            rows = _cache.setdefault("train", [([1.0, 2.0], 0), ([2.0, 1.0], len(TEAMS))])
            return [(torch.tensor(row), label) for row, label in rows]

        config = {"data": {"train": "cached"}, "task": "classification", "trainer": {"steps": 1}}
        config["model"] = {"_name_": "mlp", "inputs": 2, "outputs": 2}
        for seed in (0, 1):
            print(regkit.run(config, [f"seed={seed}"], f"run-{seed}").status)
    """
    for _ in range(2):
        assert spawn_script(write("twice.py", script)).finish().count("finished") == 2
    assert "madeup" not in str(regkit.Run("run-0").read_record())

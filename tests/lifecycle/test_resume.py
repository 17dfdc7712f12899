import importlib
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from support import (
    add_parts,
    assert_same_run,
    assert_same_weights,
    call,
    cli,
    column,
    resume,
    spawn,
    train,
    wait_for,
    write,
)

import regkit

pytestmark = pytest.mark.usefixtures("project")
STOP = "hooks.fault.at={9:SIGTERM}"


def edit_the_model():
    write("parts.py", Path("parts.py").read_text().replace("nn.Tanh()", "nn.ReLU()"))


def test_resume_needs_only_the_folder(tmp_path_factory, monkeypatch):
    write("helper.py", "SCALE = 2")
    write("beside.txt", "3")
    write("lib/mypackage/__init__.py", "def offset():\n    from .late import N\n    return N")
    write("lib/mypackage/late.py", "N = 1")
    monkeypatch.syspath_prepend("lib")
    add_parts(
        """
        import mypackage
        def forward(self, rows):
            from helper import SCALE
            beside = int((Path(__file__).parent / "beside.txt").read_text())
            return self.head(self.body(rows * SCALE + mypackage.offset() - beside))
        TinyNet.forward = forward
        """
    )
    unbroken, run = train(), train(STOP)
    edit_the_model()
    write("exp.yaml", "broken: [")
    write("lib/mypackage/late.py", "N = 5")
    Path("helper.py").unlink()
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    shutil.move(run.dir, elsewhere / "moved")
    cli("resume", "moved", cwd=elsewhere)
    assert_same_run(unbroken, elsewhere / "moved")
    stored = sorted(path.name for path in (elsewhere / "moved/code").rglob("*") if path.is_file())
    assert stored == ["__init__.py", "helper.py", "late.py", "parts.py", "snapshot.json"]


def test_current_code_is_used_when_asked_for_and_the_old_is_kept():
    unbroken, run = train(), train(STOP)
    edit_the_model()
    resume(run, current_code=True)
    assert run.summary["val/loss"] != unbroken.summary["val/loss"]
    assert isinstance(run.load_model().body[2], torch.nn.ReLU)
    assert "Tanh" in (run.dir / "code-1/parts.py").read_text()


def test_current_code_that_is_refused_is_taken_back():
    unbroken, run = train(), train(STOP)
    add_parts("Rows.__len__ = lambda self: 17")
    with pytest.raises(regkit.UserError, match="17"):
        resume(run, "optimizer.lr=1", current_code=True)
    assert "changes" not in run.read_record()
    assert_same_run(resume(run), unbroken)


def test_load_model_uses_the_runs_own_code_and_disturbs_nothing():
    old = train()
    edit_the_model()
    new = train()
    registered = regkit.Model.get_value_from_registry("tiny")
    Path("parts.py").unlink()
    for _ in range(2):
        models = [run.load_model() for run in (old, new)]
        assert [type(model.body[2]).__name__ for model in models] == ["Tanh", "ReLU"]
    assert not models[0].training
    assert regkit.Model.get_value_from_registry("tiny") is registered
    with pytest.raises(regkit.UserError, match="Steps with a checkpoint: 16, 20"):
        old.load_model(3)


ONCE = """
    import omegaconf
    omegaconf.OmegaConf.register_new_resolver("twice", lambda x: 2 * x)
    LIBRARY = torch.library.Library("mine", "DEF")
    print("imported")
"""


@pytest.mark.parametrize("first", ["", "import parts", "regkit.run('exp.yaml')"])
def test_load_model_does_not_run_the_same_code_twice(first):
    add_parts(ONCE)
    cli("sweep", "exp.yaml", "seed=0,1", "model.width=${twice:3}", "--out", "out")
    loads = "[regkit.Run(f'out/{n}').load_model().head.in_features for n in (0, 1, 0)]"
    output = call([sys.executable, "-c", f"import regkit\n{first}\nprint({loads})"])
    assert output.endswith("[6, 6, 6]\n")
    assert output.count("imported") == 1


def test_a_run_on_stored_code_loads_a_teacher_made_by_the_same_code():
    add_parts(ONCE)
    add_parts(
        """
        @regkit.Job.register
        def study(): return regkit.Run("teacher").load_model().head.in_features
        """
    )
    cli("run", "exp.yaml", "model.width=5", "--out", "teacher")
    cli("run", "exp.yaml", "job=study", "launcher.max_restarts=1", "--out", "out")
    assert regkit.Run("out").summary["result"] == 5


def test_load_model_does_not_take_a_stale_import_for_the_runs_code(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    importlib.import_module("parts")
    edit_the_model()
    cli("run", "exp.yaml", "--out", "out")
    assert isinstance(regkit.Run("out").load_model().body[2], torch.nn.ReLU)
    del sys.modules["parts"]


def test_load_model_does_not_need_the_data():
    write("text.txt", "abc" * 50)
    overrides = (
        "data.train={_name_:text,path:text.txt,context:4}",
        "data.val=null",
        "trainer.steps=1",
    )
    run = regkit.run("quickstart", [*overrides, "hooks.generate=false"])
    Path("text.txt").unlink()
    assert run.load_model().head.out_features == 3


@pytest.mark.parametrize(
    "scheduler", ["constant", "cosine", "{_name_:step-lr,step_size:4}", "reduce-on-plateau"]
)
def test_a_new_rate_takes_effect_and_stays(scheduler, capsys):
    settings = f"scheduler={scheduler}", "trainer.log_every=1"
    before = column(train(*settings), "lr")
    run = resume(train(*settings, "hooks.fault.at={9:SIGTERM,13:SIGTERM}"), "optimizer.lr=0.05")
    assert "optimizer.lr: 0.01 -> 0.05" in capsys.readouterr().err
    assert column(resume(run), "lr") == pytest.approx(
        before[:9] + [5 * rate for rate in before[9:]]
    )
    (change,) = run.read_record()["changes"]
    assert (change["step"], change["overrides"]) == (9, ["optimizer.lr=0.05"])


def test_other_optimizer_settings_take_effect_too():
    run = resume(
        train(STOP, "trainer.keep_last=9"),
        "optimizer.lr=0.1",
        "optimizer.weight_decay=10",
        "scheduler.min_lr=0.1",
    )
    assert (
        run.load_model().head.weight.abs().max() < 0.2 < run.load_model(9).head.weight.abs().max()
    )
    assert run.summary["lr"] == pytest.approx(0.1)


@pytest.mark.on_device
def test_more_steps_extend_a_finished_run_into_the_longer_one():
    settings = "scheduler=constant", "data.test=rows", "hooks.ema=true"
    run = resume(train(*settings, "trainer.steps=11"), "trainer.steps=20")
    assert_same_run(run, train(*settings))


def test_an_extension_stretches_the_schedule():
    run = resume(train("trainer={steps:10,log_every:1}"), "trainer.steps=20")
    assert column(run, "lr")[10:] == column(train("trainer.log_every=1"), "lr")[10:]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.width=16", "model.width: 8 -> 16"),
        ("optimizer=sgd", "optimizer: adamw -> sgd"),
        ("optimizer.groups=[{match:head,lr:1}]", "stored by group"),
        ("seed=1", "seed: 0 -> 1"),
        ("trainer.batch_size=4", "counted in batches"),
        ("data.train.size=60", "data.train.size"),
        ("+vars.x=1", "filled in at launch"),
        ("trainer.steps=5", "at step 9"),
        ("optimizer.rl=1", "no argument 'rl'"),
        ("hooks.generate=true", "encode and decode"),
    ],
)
def test_what_cannot_be_applied_is_refused_and_changes_nothing(override, words):
    run = train(STOP)
    before = run.config, run.metrics, "stopped"
    with pytest.raises(regkit.UserError, match=words):
        resume(run, override)
    assert (run.config, run.metrics, run.status) == before
    assert not run.read_record().get("changes")


def test_an_override_on_a_finished_run_is_not_ignored():
    with pytest.raises(regkit.UserError, match="would have no effect"):
        resume(train(), "optimizer.lr=1")


def test_a_dataset_of_another_length_is_refused():
    add_parts("Rows.__len__ = lambda self: self.size + Path('more').exists()")
    run = train(STOP)
    Path("more").touch()
    assert "had 50 samples" in cli("resume", run.dir, expect=2)


def test_out_is_safe_to_repeat():
    assert train(STOP, out="out").status == "stopped"
    run = train(STOP, "trainer.workers=1", "loggers.console=false", "name=other", out="out")
    assert_same_weights(run, train())
    assert "Already finished" in cli("run", "exp.yaml", STOP, "--out", "out")
    assert len(run.read_record()["attempts"]) == 2
    with pytest.raises(regkit.UserError, match=r"different experiment:\n  seed: 0 -> 1"):
        train(STOP, "seed=1", out="out")
    edit_the_model()
    with pytest.raises(regkit.UserError, match=r"edited .*: parts.py.\n  regkit resume out"):
        train(STOP, out="out")


def test_out_overwrites_nothing_that_is_not_a_run():
    write("mine/config.yaml", "precious")
    with pytest.raises(regkit.UserError, match=r"holds config\.yaml"):
        train(out="mine")
    assert [path.name for path in Path("mine").iterdir()] == ["config.yaml"]


def test_a_live_run_is_refused_and_a_killed_one_reads_as_dead():
    hang = "hooks.fault.at={9:hang}"
    process = spawn("run", "exp.yaml", hang, "--out", "out")
    try:
        wait_for(Path("out/fault-9").exists)
        assert regkit.Run("out").status == "running"
        for again in (lambda: train(hang, out="out"), lambda: resume("out")):
            with pytest.raises(regkit.UserError, match="still running"):
                again()
    finally:
        process.kill()
    assert regkit.Run("out").status == "dead"
    assert_same_run(resume("out"), train())


def test_a_default_that_a_later_regkit_has_gained_makes_no_other_experiment():
    run = train(STOP, out="out")
    older = run.config
    del older["trainer"]["deterministic"], older["optimizer"]["eps"], older["data"]["sampler"]
    run.config_file.write_text(yaml.safe_dump(older))
    with pytest.raises(regkit.UserError, match=r"experiment:\n  optimizer.eps: 1e-08 -> 0.1\nCh"):
        train(STOP, "optimizer.eps=0.1", out="out")
    assert_same_run(train(STOP, out="out"), train())


def test_a_finished_job_without_steps_is_not_told_to_take_more():
    add_parts("@regkit.Job.register\ndef count(to: int = 3): return to")
    run = train("job=count")
    assert len(resume(run).read_record()["attempts"]) == 1
    with pytest.raises(regkit.UserError, match=r"no effect\. For a new run: regkit run"):
        resume(run, "job.to=4")

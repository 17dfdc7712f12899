"""A resume where training has changed the data, the loaders or the optimizer."""

import json
import runpy
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import numpy
import pytest
import torch
from lightning_support import assert_has_weights, callback, fault, plain_trainer
from support import assert_same_run, cli, column, resume, train, weights

import regkit
from regkit.experiment.lightning import fit
from regkit.weights.packing import read_parts

pytestmark = pytest.mark.filterwarnings("ignore")
MODULES = [
    *("NewOptimizer", "SetUpAgain", "Rehearses", "FillsMemory", "Relabels", "PseudoLabels"),
    *("MakesDataInHook", "Rollouts", "ShortRollouts", "Replays", "Curriculum", "Mines"),
    *("CountsReads", "Caches", "HasMask", "HasFile", "HasNoise", "EditsRecords"),
    *("ShufflesFrame", "ShufflesInWorker", "SharesMemory"),
]


@pytest.fixture(autouse=True)
def modules(lit_project, monkeypatch):
    shutil.copy(Path(__file__).with_name("feedback.py"), ".")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(".")
        found = runpy.run_path("feedback.py")
        del sys.modules["lit"]
    return found


def keys_of(name):
    return f"model._target_=feedback.{name}", "job.datamodule=null", "trainer.checkpoint_every=2"


def stop_at(step, *keys):
    with pytest.raises(ZeroDivisionError):
        train(*keys, fault(step, "raise"), out=f"at {step}")
    return regkit.Run(f"at {step}")


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.slow
def test_it_equals_the_plain_trainer_through_a_resume(name, modules, capsys):
    module = modules[name]()
    keys = *keys_of(name), f"job.trainer.reload_dataloaders_every_n_epochs={module.reloads}"
    trainer = plain_trainer(max_epochs=4, reload_dataloaders_every_n_epochs=module.reloads)
    modules["lit"].lightning.seed_everything(0)
    trainer.fit(module)
    whole = train(*keys)
    assert_has_weights(whole, module)
    for step in (9, 11, 14):
        resumed = resume(stop_at(step, *keys))
        assert_same_run(whole, resumed)
        assert resumed.read_record()["attempts"][1]["from_step"] >= (step - 1) // 5 * 5
    assert "other batches" not in capsys.readouterr().err


def test_a_long_epoch_is_saved_within_and_resumed_only_if_its_batches_come_again(monkeypatch):
    monkeypatch.setattr(fit, "LONGEST_WAIT_FOR_EPOCH", 0)
    stopped = stop_at(9, *keys_of("ShortRollouts"))
    with pytest.raises(regkit.UserError, match=r"(?s)depends on what training.*regkit fork"):
        resume(stopped)
    keys = keys_of("Curriculum")
    assert_same_run(train(*keys), resume(stop_at(13, *keys)))


def test_a_cache_stays_out_of_checkpoints():
    run = train(*keys_of("Caches"))
    assert "cache" not in str(read_parts(max(run.checkpoints_dir.iterdir()))["(loaders)"])


@pytest.mark.parametrize(
    ("name", "what"),
    [("SecondIterator", "unlabelled"), ("EditsOpaquely", "samples"), ("EditsFrame", "frame")],
)
def test_what_no_checkpoint_can_keep_is_refused(name, what):
    with pytest.raises(regkit.UserError, match=f"(?s){what}.*a checkpoint cannot keep"):
        train(*keys_of(name))


def test_lazy_layers_need_the_sanity_check():
    key, inputs = "model._target_=feedback.Lazy", torch.ones(2, 4)
    whole = train(key)
    assert_same_run(whole, resume(train(key, fault(7, "SIGTERM"))))
    assert (
        whole.load_model()
        .body[0](inputs)
        .equal(inputs @ weights(whole)["body.0.weight"].T + weights(whole)["body.0.bias"])
    )
    with pytest.raises(regkit.UserError, match="is lazy"):
        train(key, "job.trainer.num_sanity_val_steps=0")


def test_the_logged_rate_is_that_of_the_update():
    assert column(train(*keys_of("WarmsUp")), "lr")[:3] == [0.01, 0.02, 0.03]


def test_a_monitored_value_may_appear_late():
    run = train(
        "model._target_=feedback.LogsLate", callback("EarlyStopping", "monitor:late,strict:false")
    )
    assert run.read_record()["best"]["step"] == 20


def test_a_loader_without_a_length_resumes_from_a_checkpoint_past_its_recorded_step():
    stopped = stop_at(13, *keys_of("Curriculum"))
    file = stopped.dir / "run.json"  # as after a SIGKILL
    file.write_text(json.dumps(json.loads(file.read_text()) | {"step": 9}))
    assert resume(stopped).step == 20


def test_an_epoch_is_not_skipped_after_the_batch_size_finder():
    finder = "{_target_:lightning.pytorch.callbacks.BatchSizeFinder,max_trials:1,init_val:4}"
    keys = [fault(at, "raise").replace("[", f"[{finder},") for at in (0, 9)]
    with pytest.raises(ZeroDivisionError):
        train(keys[1], "trainer.checkpoint_every=1", out="stopped")
    assert_same_run(train(keys[0]), resume("stopped"))


def test_max_time_counts_all_attempts():
    run = train(*keys_of("Timed"), "job.trainer.max_time={hours:1}", "job.trainer.max_epochs=1")
    for epochs in (2, 3, 4):
        resume(run, f"job.trainer.max_epochs={epochs}")
    before_each_attempt = column(run, "before")
    assert len(before_each_attempt) == 4
    assert before_each_attempt == sorted(set(before_each_attempt))


@pytest.mark.parametrize(("name", "more"), [("Shifted", 0), ("SavesShift", 1)])
def test_readers_get_the_datamodule_as_the_fit_left_it(name, more, modules):
    run, rows = train(f"job.datamodule._target_=feedback.{name}"), modules["lit"].rows
    scores = train("job=evaluate", f"job.source={run.dir}").summary
    for metric in ("val_loss", "test_loss"):
        assert scores[metric] == pytest.approx(run.summary[metric])
    cli("predict", run.dir, "--out", "rows.npz")
    inputs = rows(11, 1).tensors[0][[2, 7, 9]] - (rows(57, 0).tensors[0].max() + more)
    found = torch.from_numpy(numpy.load("rows.npz")["prediction"])
    torch.testing.assert_close(found, run.load_model()(inputs))


def test_a_value_for_both_step_and_epoch_chooses_the_best_and_a_new_patience_counts():
    keys = "model._target_=feedback.LogsBoth", "job.trainer.max_epochs=9"
    stops = "{_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:score,mode:max,patience:2}"
    run = train(*keys, fault(12, "SIGTERM").replace("[", f"[{stops},"))
    resume(run, "job.trainer.callbacks.0.patience=4")
    assert (run.read_record()["best"]["step"], run.step) == (10, 30)


@pytest.mark.parametrize("is_moved", [False, True])
def test_the_users_checkpoints_end_as_in_an_unbroken_run(is_moved):
    own = "{_target_:lightning.pytorch.callbacks.ModelCheckpoint,filename:best,save_last:true,"
    own += "monitor:score,mode:max}"
    at, action = (17, "SIGTERM") if is_moved else (7, "raise")
    keys = "model._target_=feedback.LogsBoth", "trainer={keep_best:null,checkpoint_every:4}"
    with suppress(ZeroDivisionError):
        train(*keys, fault(at, action).replace("[", f"[{own},"), out="first")
    run = resume(Path("first").rename("second") if is_moved else "first")
    steps = {each.name: torch.load(each)["global_step"] for each in run.dir.rglob("*.ckpt")}
    assert steps.keys() == {"best.ckpt", "last.ckpt"} and steps["best.ckpt"] == 10

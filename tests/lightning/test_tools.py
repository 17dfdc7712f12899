"""What regkit adds to a Lightning run: its folder, and the commands that read it."""

import runpy
from pathlib import Path

import numpy
import pytest
import torch
from lightning_support import assert_has_weights, callback, fault, fit_plainly, lit
from support import assert_same_run, cli, mistakes, resume, train, weights, write

import regkit

pytestmark = [pytest.mark.usefixtures("lit_project"), pytest.mark.filterwarnings("ignore")]


def test_the_folder_has_the_trainers_values_and_the_users_own_files():
    checkpoint = callback("ModelCheckpoint", "monitor:val/acc,mode:max,save_last:true")
    run = train(
        checkpoint, "job.trainer.logger={_target_:lightning.pytorch.loggers.CSVLogger,save_dir:csv}"
    )
    own = lit().lightning.pytorch.callbacks.ModelCheckpoint("plain", monitor="val/acc", mode="max")
    plain = fit_plainly(max_epochs=4, callbacks=[own], enable_checkpointing=True)
    assert_has_weights(run, plain.model)
    assert run.summary["val/loss"] == run.summary["val_loss"] == plain.callback_metrics["val_loss"]
    theirs = torch.load(own.best_model_path)
    assert run.read_record()["best"]["step"] == theirs["global_step"]
    best = run.load_model("best").state_dict()
    torch.testing.assert_close(best, theirs["state_dict"], rtol=0, atol=0)
    written = torch.load(next(Path("csv").rglob(Path(own.best_model_path).name)))
    torch.testing.assert_close(written["state_dict"], theirs["state_dict"], rtol=0, atol=0)
    assert "val/acc" in next(Path("csv").rglob("metrics.csv")).read_text()
    assert not [each for each in run.dir.rglob("*") if each.suffix in (".ckpt", ".pt", ".pkl")]


@pytest.mark.parametrize("model", ["Net", "LateHead"])
def test_readers_get_the_model_as_the_fit_left_it(model):
    run = train(f"model._target_=lit.{model}")
    plain = fit_plainly(getattr(lit(), model)(), max_epochs=4)
    data, module = lit().Data(), plain.model.eval()
    inputs = lit().rows(11, 1).tensors[0]
    assert run.load_model()(inputs).equal(module(inputs))
    expected = torch.cat([module(each) for each in inputs.split(4)])
    for processes in (1, 2):
        cli("predict", run.dir, "--out", "rows.npz", f"launcher.processes={processes}")
        assert torch.from_numpy(numpy.load("rows.npz")["prediction"]).equal(expected)
    torch.testing.assert_close(run.predict(inputs)["prediction"], expected)
    scores = train("job=evaluate", f"job.source={run.dir}").summary
    assert scores["val_loss"] == plain.validate(module, data)[0]["val_loss"]
    assert (
        scores["test_loss"] == plain.test(module, data)[0]["test_loss"] == run.summary["test_loss"]
    )


def test_a_prediction_has_each_sample_in_order_whatever_the_loader():
    run = train("job.datamodule.mixes=true")
    cli("predict", run.dir, "--out", "rows.npz")
    expected = run.load_model()(lit().rows(11, 1).tensors[0])
    torch.testing.assert_close(torch.from_numpy(numpy.load("rows.npz")["prediction"]), expected)


def test_a_pruned_model_loads():
    pruning = "pruning_fn:l1_unstructured,amount:0.2,make_pruning_permanent:false"
    pruning += ",use_lottery_ticket_hypothesis:false"
    run, inputs = train(callback("ModelPruning", pruning)), torch.ones(2, 4)
    own = lit().lightning.pytorch.callbacks.ModelPruning(
        "l1_unstructured",
        amount=0.2,
        make_pruning_permanent=False,
        use_lottery_ticket_hypothesis=False,
    )
    plain = fit_plainly(max_epochs=4, callbacks=[own])
    assert run.load_model()(inputs).equal(plain.model.eval()(inputs))


def test_the_best_checkpoint_can_be_the_one_that_is_tested():
    run = train("trainer={test_on:best,keep_best:val_loss,keep_best_mode:max}")
    first = fit_plainly(max_epochs=1)
    assert run.summary["tested_step"] == 5
    assert run.summary["test_loss"] == first.test(first.model, lit().Data())[0]["test_loss"]
    assert_has_weights(run, fit_plainly(max_epochs=4).model)
    unvalidated = train("trainer.test_on=best", "job.trainer.limit_val_batches=0")
    assert unvalidated.summary["tested_step"] == 20


def test_a_fork_and_an_extension_equal_the_run_that_they_stand_for():
    whole = train("trainer.keep_every=7")
    cli("fork", whole.dir, "--step", 7, "--out", "fork")
    assert_same_run(whole, "fork")
    assert_same_run(whole, resume(train("job.trainer.max_epochs=2"), "job.trainer.max_epochs=4"))
    cli("fork", whole.dir, "--step", 7, "seed=1", "--out", "seeded")
    assert not weights("seeded")["head.bias"].equal(weights(whole)["head.bias"])
    assert regkit.Run("seeded").metrics[:7] == whole.metrics[:7]


def test_an_extension_past_the_end_of_a_schedule_is_refused():
    run = train("model._target_=lit.Cycle")
    with pytest.raises(regkit.UserError, match="OneCycleLR was made for 20 steps"):
        resume(run, "job.trainer.max_epochs=6")
    assert (run.status, run.step) == ("finished", 20)


def test_a_resume_refuses_what_changes_the_result():
    run = train(fault(7, "SIGTERM"))
    for key in ("job.trainer.accumulate_grad_batches=2", "job.datamodule.batch_size=4"):
        with pytest.raises(regkit.UserError, match=key.partition("=")[0]):
            resume(run, key)
    assert_same_run(resume(run, "job.trainer.enable_progress_bar=true"), train())


def test_a_sweep_ranks_by_the_validation_loss():
    said = cli("sweep", "exp.yaml", "model.rate=0.001,0.03", "--out", "sweep")
    assert f"val/loss {regkit.Run('sweep/1').summary['val_loss']:.4g}" in said
    assert_has_weights("sweep/0", fit_plainly(lit().Net(0.001), max_epochs=4).model)


@pytest.mark.slow
def test_verify_passes_and_finds_a_draw_without_a_seed():
    cli("verify", "exp.yaml")
    assert "step 1" in cli("verify", "exp.yaml", "model._target_=lit.Unseeded", expect=1)


def test_the_check_builds_the_model_and_names_a_way_to_take_one_step():
    assert "job.trainer.fast_dev_run=true" in cli("check", "exp.yaml", "--build")
    assert train("job.trainer.fast_dev_run=true").step == 1


def test_init_schemes_apply_before_the_fit():
    run = train(
        "init=[{_name_:rules,rules:[{match:head,scheme:{_name_:constant,value:0.1}}]},{_name_:freeze,match:body.*}]"
    )
    model = lit().Net()
    torch.nn.init.constant_(model.head.weight, 0.1)
    torch.nn.init.zeros_(model.head.bias)
    model.body.requires_grad_(False)
    assert_has_weights(run, fit_plainly(model, max_epochs=4).model)
    with pytest.raises(regkit.UserError, match=r"makes head\.0\.weight in setup"):
        train("init=orthogonal", "model._target_=lit.LateHead")


def test_the_profilers_report_and_leave_the_result_alone():
    run = train("profiler=[throughput,memory,torch]", "hooks.tensor-stats=true")
    assert_has_weights(run, fit_plainly(max_epochs=4).model)
    names = {name.partition("/")[0] for row in run.metrics for name in row}
    assert names >= {"throughput", "memory", "gradients"}
    assert list(run.dir.rglob("*.json.gz")) or list(run.dir.rglob("*trace*"))


def test_validation_on_training_rows_is_refused():
    with pytest.raises(regkit.UserError, match=r"(?s)The val loader .* train loader.*may_overlap"):
        train("job.datamodule.first_held_out=0")
    assert train("job.datamodule.first_held_out=0", "data.may_overlap=true").step == 20


def test_a_weighted_sampler_trains_on_the_rows_that_have_a_weight():
    write(
        "weighted.py",
        """
        import lit, torch

        class Data(lit.Data):
            def train_dataloader(self):
                weights = (torch.arange(57) < self.hparams.batch_size).float()
                sampler = torch.utils.data.WeightedRandomSampler(weights, 8)
                return lit.DataLoader(self.rows, 8, sampler=sampler)
        """,
    )
    keys = "job.datamodule={_target_:weighted.Data,first_held_out:20,batch_size:%d}"
    assert train(keys % 20).status == "finished"
    with pytest.raises(regkit.UserError, match="holds samples of the train loader"):
        train(keys % 57)


def test_a_loss_that_is_not_finite_fails_the_run_or_is_skipped():
    with pytest.raises(regkit.UserError, match="not finite"):
        train(fault(3, "poison"))
    run = train(fault(3, "poison"), "hooks.nan-guard.action=skip")
    assert run.step == 20 and weights(run)["head.bias"].isfinite().all()


def test_the_older_package_runs_too():
    expected = train()
    write(
        "old.py",
        Path("lit.py")
        .read_text()
        .replace("import lightning", "import pytorch_lightning as lightning"),
    )
    keys = "model._target_=old.Net", "job.datamodule._target_=old.Data"
    assert_same_run(expected, resume(train(*keys, fault(7, "SIGTERM").replace("lit.", "old."))))


@pytest.mark.parametrize(
    ("override", "key", "text"),
    [
        ("job.trainer.max_epoch=3", "job.trainer.max_epoch", "Did you mean 'max_epochs'"),
        ("job.trainer.max_epochs=null", "job.trainer.max_epochs", "how long"),
        ("job.trainer.strategy=fsdp", "job.trainer.strategy", "sharded"),
        ("job.trainer.devices=[1,3]", "job.trainer.devices", "CUDA_VISIBLE_DEVICES=1,3"),
        ("trainer.exact=true", "trainer.exact", "cannot honour"),
        ("trainer.steps=3", "job.trainer.max_epochs", "Keep one"),
        ("model={_target_:torch.nn.Identity}", "model", "LightningModule"),
        (callback("OnExceptionCheckpoint", "dirpath:a"), "job.trainer.callbacks.0", "Remove"),
    ],
)
def test_the_check_refuses(override, key, text):
    assert text in mistakes(override)[key]


def test_a_hook_gets_the_trainers_autocast():
    seen = set()

    @regkit.Hook.register
    class Calling:
        def around_eval(self, step):
            yield
            with step.autocast():
                seen.add(step.model(torch.ones(1, 4)).dtype)

    train("hooks.calling=true", "job.trainer={precision:bf16-mixed,max_epochs:1}")
    assert seen == {torch.bfloat16}


AFTER_THE_FIT = """
    import lightning, torch
    from torch.utils.data import DataLoader

    class Net(lightning.LightningModule):
        threshold = 0.5

        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return x + self.threshold

        def training_step(self, x, _):
            return -self.w

        def validation_step(self, x, _):
            self.log("val_loss", (self.w - 2.9).abs())

        def test_step(self, x, _):
            self.log_dict({"test_w": self.w, "test_output": self(x).mean()})

        def on_train_end(self):
            self.threshold = 0.75

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    class Data(lightning.LightningDataModule):
        mean = 0.0

        def __init__(self, shift: float = 0.0):
            super().__init__()
            self.shift = shift

        def setup(self, stage):
            if stage == "fit":
                self.mean = 10.0 + self.shift
            self.new = torch.tensor([10.0, 12.0]) - self.mean

        def state_dict(self):
            return {"mean": self.mean}

        def load_state_dict(self, state):
            self.mean = state.pop("mean")

        def train_dataloader(self):
            return DataLoader(torch.tensor([-1.0, 1.0]), 2)

        def val_dataloader(self):
            return DataLoader(torch.tensor([3.0, 4.0]), 2)

        def test_dataloader(self):
            return DataLoader(self.new, 2)

    class NeedsItsFit(Data):
        def setup(self, stage):
            self.is_set_up = True
            super().setup(stage)

        def load_state_dict(self, state):
            assert self.is_set_up
            super().load_state_dict(state)

    class SavesOtherThings(Data):
        def state_dict(self):
            return {"epoch": 1}

        def load_state_dict(self, state):
            pass
"""


@pytest.mark.parametrize(
    ("data", "every"), [("Data", 1), ("NeedsItsFit", 2), ("SavesOtherThings", 1)]
)
def test_the_best_is_tested_and_read_as_after_a_plain_fit(data, every):
    script = runpy.run_path(str(write("after.py", AFTER_THE_FIT)))
    pytorch = lit().lightning.pytorch
    own = pytorch.callbacks.ModelCheckpoint("plain", monitor="val_loss", every_n_epochs=every)
    plain = pytorch.Trainer(max_epochs=6, callbacks=[own], logger=False, accelerator="cpu")
    model, datamodule = script["Net"](), script[data]()
    plain.fit(model, datamodule)
    (expected,) = plain.test(model, datamodule, ckpt_path="best")
    assert expected == {"test_w": 4 - every, "test_output": 1.75}
    write(
        "exp.yaml",
        f"""
        model: after.py:Net
        job:
          _name_: lightning
          datamodule: {{_target_: after.{data}}}
          trainer: {{max_epochs: 6}}
        trainer: {{test_on: best, device: cpu}}
        """,
    )
    run = train(callback("ModelCheckpoint", f"monitor:val_loss,every_n_epochs:{every}"))
    scores = train("job=evaluate", f"job.source={run.dir}", "job.checkpoint=best")
    assert run.summary.items() >= expected.items() <= scores.summary.items()
    cli("predict", run.dir, "--out", "rows.npz")
    assert numpy.load("rows.npz")["prediction"].tolist() == [0.75, 2.75]
    if data == "Data":
        with pytest.raises(regkit.UserError, match="replaces the state that the run has saved"):
            train("job=evaluate", f"job.source={run.dir}", "job.datamodule.shift=100")
    with pytest.raises(regkit.UserError, match="keep_best=val_loss"):
        train(callback("ModelCheckpoint", "monitor:val_loss,every_n_train_steps:2"))


def test_a_checkpoint_that_saves_after_other_steps_than_the_validations_is_not_followed():
    keys = callback("ModelCheckpoint", "monitor:val_loss,save_on_train_epoch_end:true")
    run = train(keys, "job.trainer.val_check_interval=0.4")
    losses = {row["step"]: row["val_loss"] for row in run.metrics if "val_loss" in row}
    assert run.read_record()["best"]["step"] == min(losses, key=losses.get)
    with pytest.raises(regkit.UserError, match="does not save as a validation ends"):
        train(keys, "job.trainer.val_check_interval=0.4", "trainer.test_on=best")


def test_a_best_step_that_only_the_users_checkpoint_has_seen_is_not_replaced_by_another():
    logs_steps = 'self.log("distance", (self.w - 2.9).abs()); return -self.w'
    write("after.py", AFTER_THE_FIT.replace("return -self.w", logs_steps))
    write(
        "exp.yaml",
        """
        model: after.py:Net
        job: {_name_: lightning, datamodule: {_target_: after.Data}}
        trainer: {test_on: best, device: cpu}
        """,
    )
    keys = callback("ModelCheckpoint", "monitor:distance"), "job.trainer.max_epochs=6"
    with pytest.raises(regkit.UserError, match="was not in that step's row"):
        train(*keys)
    assert train(*keys, "job.trainer.log_every_n_steps=1").summary["test_w"] == 4

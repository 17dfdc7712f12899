"""A LightningModule and a DataModule, held to Lightning's own Trainer."""

import runpy
from pathlib import Path

import lightning
import pytest
import torch
from support import (
    add_parts,
    assert_same_run,
    assert_same_weights,
    cli,
    column,
    resume,
    train,
    train_by_cli,
    weights,
    write,
)

import regkit

MODULES = """
    import lightning, torch, torchmetrics
    from pathlib import Path
    from torch import nn
    from torch.optim import lr_scheduler
    from torch.utils.data import DataLoader, TensorDataset

    EVERY = {"interval": "step", "frequency": 3}

    def note(text):
        with open("calls", "a") as file:
            print(text, file=file)

    class Data(lightning.LightningDataModule):
        def __init__(self, batch_size: int = 8):
            super().__init__()
            self.save_hyperparameters()

        def prepare_data(self):
            note("prepare")
            torch.rand(1)

        def setup(self, stage):
            note(f"setup {stage}")
            Path(f"draw-{self.trainer.global_rank}").write_text(str(torch.rand(1)))
            rows = torch.randn(53, 4, generator=torch.Generator().manual_seed(0))
            self.parts = [TensorDataset(x, x[:, :3].argmax(1)) for x in rows.split([32, 21])]

        def as_dict(self, samples):
            return dict(zip("xy", torch.utils.data.default_collate(samples)))

        def train_dataloader(self):
            return DataLoader(self.parts[0], self.hparams.batch_size, collate_fn=self.as_dict)

        def val_dataloader(self):
            return DataLoader(self.parts[1], self.hparams.batch_size, collate_fn=self.as_dict)

        test_dataloader = val_dataloader

    class Net(lightning.LightningModule):
        def __init__(self, form: str = "epoch", dropout: float = 0.0):
            super().__init__()
            self.save_hyperparameters()
            layers = nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3)
            self.net = nn.Sequential(*layers)
            self.train_f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
            self.val_f1 = self.train_f1.clone()
            self.best, self.gain = torchmetrics.MaxMetric(), 1.0

        def on_train_start(self):
            self.best.reset()

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch | {"x": -batch["x"]}

        def on_train_epoch_start(self):
            self.gain *= 0.9

        def training_step(self, batch, batch_idx):
            logits = self.net(batch["x"])
            loss = nn.functional.cross_entropy(logits, batch["y"])
            self.train_f1(logits, batch["y"])
            values = {"train_f1": self.train_f1, "train_loss": loss}
            self.log_dict(values, on_step=False, on_epoch=True)
            scale = self.gain + batch_idx / 10 + self.current_epoch / 7 + self.global_step / 50
            return {"loss": loss * scale}

        def validation_step(self, batch):
            logits = self.net(batch["x"])
            self.val_f1.update(logits, batch["y"])
            self.log("val_loss", nn.functional.cross_entropy(logits, batch["y"]))
            self.log("val/f1", self.val_f1)

        def on_validation_epoch_end(self):
            self.best.update(self.val_f1.compute())
            self.log("val/best", self.best.compute())
            self.log("ranks", 1.0, reduce_fx="sum", sync_dist=True)
            self.trainer.should_stop = self.hparams.form == "bare" and self.current_epoch == 2

        def test_step(self, batch, batch_idx):
            self.log("test_top", self.net(batch["x"]).max(), reduce_fx="max")

        def predict_step(self, batch, batch_idx):
            return self.net(batch["x"]).argmax(1)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.03)
            if self.hparams.form == "bare":
                return optimizer
            if self.hparams.form == "epoch":
                return [optimizer], [lr_scheduler.StepLR(optimizer, 2, 0.5)]
            if self.hparams.form == "step":
                total = self.trainer.estimated_stepping_batches
                cycle = {"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.1, total)}
                return {"optimizer": optimizer, "lr_scheduler": cycle | EVERY}
            plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}

    class Asking(Net):
        def on_before_optimizer_step(self, optimizer): ...
"""
CONFIG = """
    plugins: [parts.py]
    job: lightning
    model: {_target_: lit.Net}
    data:
      train: {_name_: lightning-data, module: "${vars.data}", split: train}
      val: {_name_: lightning-data, module: "${vars.data}", split: val}
      test: {_name_: lightning-data, module: "${vars.data}", split: test}
    vars: {data: {_target_: lit.Data}}
    trainer: {epochs: 5, batch_size: 8, threads: 1, device: cpu}
"""


@pytest.fixture(autouse=True)
def _modules(project):
    write("lit.py", MODULES)
    write("exp.yaml", CONFIG)
    add_parts(
        """
        @regkit.Sampler.register
        class InOrder:
            def indices(self, step):
                return range(step % 4 * 8, step % 4 * 8 + 8)
        """
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["bare", "epoch", "step", "plateau"])
def test_it_matches_lightnings_trainer(form):
    keys = f"model.form={form}", "data.sampler=in-order"
    run = train(*keys)
    assert Path("calls").read_text().splitlines() == ["prepare", "setup fit", "setup test"]
    model = train(*keys, "trainer.epochs=null", "trainer.steps=0", "model.form=bare").load_model()
    model.train().hparams.form = form
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(max_epochs=5, accelerator="cpu", num_sanity_val_steps=0, **quiet)
    data = runpy.run_path("lit.py")["Data"]()
    trainer.fit(model, data)
    torch.testing.assert_close(weights(run), dict(model.state_dict()), rtol=0, atol=1e-5)
    theirs = dict(trainer.callback_metrics) | trainer.test(model, data, verbose=False)[0]
    assert len(theirs) == 7
    for name, value in theirs.items():
        assert run.summary[name] == pytest.approx(float(value), abs=1e-5), name
    assert run.summary["val/loss"] == run.summary["val_loss"]
    rows = data.parts[1].tensors[0]
    predicted = run.predict([{"x": row} for row in rows])["prediction"]
    assert predicted.equal(model.net(-rows).argmax(1))


def test_it_resumes_to_the_same_bits_with_workers_and_on_two_processes():
    keys = "model={form:plateau,dropout:0.2}", "trainer={micro_batch_size:4,keep_best:val_loss}"
    run, stops = train(*keys), "hooks.fault.at={6:SIGTERM,12:SIGTERM}"
    assert_same_run(run, resume(resume(train(*keys, stops, "trainer.workers=2"))))
    two = train_by_cli(*keys, "launcher.processes=2", "hooks.fault.at={6:SIGTERM}", expect=143)
    cli("resume", two.dir)
    assert_same_weights(run, two, 1e-5)
    assert two.summary["ranks"] == 2 and Path("draw-0").read_text() == Path("draw-1").read_text()
    for name in ("train_f1", "train_loss", "val/f1", "val_loss"):
        assert column(two, name) == pytest.approx(column(run, name), abs=1e-5)


def test_exact_gives_the_same_bits_through_a_resume_on_another_number():
    keys = "model={form:plateau,dropout:0.2}", "trainer={micro_batch_size:2,exact:true}"
    three = train_by_cli(*keys, "launcher.processes=3", "hooks.fault.at={6:SIGTERM}", expect=143)
    cli("resume", three.dir, "launcher.processes=2")
    one = train(*keys)
    assert_same_run(one, three)
    assert "despite trainer.exact" not in three.log_file(0).read_text()
    usual = train(*keys, "trainer.exact=false")
    assert one.summary == pytest.approx(usual.summary, abs=1e-5)


def test_what_is_not_obeyed_is_named(capsys):
    with pytest.raises(regkit.UserError, match=r"Asking\.on_before_optimizer_step is never called"):
        train("model={_target_:lit.Asking}")
    capsys.readouterr()
    train("trainer={batch_size:16,epochs:1}")
    said = capsys.readouterr().err
    assert "batch_size of 8 is not used" in said and "the loader does not shuffle" in said
    assert said.count("Warning") == 2
    add_parts("regkit.Task.register_value(lambda model, batch: model.net(batch['x']).sum(), 'sum')")
    train("job=train", "task=sum", "trainer.epochs=1")
    assert "use job=lightning" in capsys.readouterr().err

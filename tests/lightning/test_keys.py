"""regkit's own keys and hooks reach the Trainer and the loaders."""

import copy
from pathlib import Path

import lightning
import pytest
import torch
from lightning_support import assert_has_weights, fault, fit_plainly, lit
from support import assert_same_run, resume, train, weights, write
from torch.utils.data import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _config(lit_project):
    write(
        "exp.yaml",
        """
        plugins: [parts.py]
        job: lightning
        model: {_target_: lit.Net}
        data:
          train: {_name_: lightning-data, module: "${vars.data}", split: train}
          val: {_name_: lightning-data, module: "${vars.data}", split: val}
        vars: {data: {_target_: lit.Data}}
        trainer: {epochs: 3, threads: 1, device: cpu}
        """,
    )


@pytest.mark.parametrize(
    ("keys", "batch_size", "arguments"),
    [
        ("workers:0", 8, {}),
        ("workers:2,batch_size:6", 6, {}),
        ("batch_size:12,micro_batch_size:4", 4, {"accumulate_grad_batches": 3}),
        (
            "clip_grad_norm:0.1,precision:bf16",
            8,
            {"gradient_clip_val": 0.1, "precision": "bf16-mixed"},
        ),
        (
            "epochs:null,steps:7,eval_every:2",
            8,
            {"max_steps": 7, "val_check_interval": 2, "check_val_every_n_epoch": None},
        ),
        ("eval_every:2 epochs,epochs:4", 8, {"max_epochs": 4, "check_val_every_n_epoch": 2}),
        ("compile:eager", 8, {}),
    ],
)
def test_a_key_is_as_its_counterpart(keys, batch_size, arguments):
    run = train(f"trainer={{{keys}}}")
    plain = fit_plainly(data=lit().Data(batch_size), **{"max_epochs": 3} | arguments)
    assert_has_weights(run, plain.model)
    assert run.step == plain.global_step
    assert run.summary["val_loss"] == plain.validate(plain.model, lit().Data())[0]["val_loss"]


def test_the_keys_of_the_evaluation_apply_to_its_loader():
    write(
        "counts.py",
        """
        import lit

        class Net(lit.Net):
            def validation_step(self, batch, batch_idx):
                self.log("samples", float(len(batch[0])), reduce_fx="sum")
                self.log("largest", float(len(batch[0])), reduce_fx="max")
        """,
    )
    run = train(
        "model._target_=counts.Net", "trainer={eval_samples:10,eval_batch_size:3,log_every:4}"
    )
    assert (run.summary["samples"], run.summary["largest"]) == (10, 3)
    assert [row["step"] for row in run.metrics if "train/loss" in row] == [4, 5, 8, 10, 12, 15]


def test_early_stop_ends_where_lightnings_callback_does():
    run = train("hooks.early-stop={metric:val_loss,mode:max,patience:2}", "trainer.epochs=9")
    stopping = lightning.pytorch.callbacks.EarlyStopping("val_loss", mode="max", patience=2)
    plain = fit_plainly(max_epochs=9, callbacks=[stopping])
    assert run.step == plain.global_step == 15
    assert_has_weights(run, plain.model)


def test_ema_exports_and_scores_the_average():
    class Average(lightning.Callback):
        def on_train_start(self, trainer, module):
            self.weights = copy.deepcopy(module.state_dict())

        def on_train_batch_end(self, trainer, module, *_):
            for name, each in module.state_dict().items():
                self.weights[name].lerp_(each, 0.2)

    keys = ("hooks.ema={decay:0.8,warmup:false}",)
    run, plain = train(*keys), fit_plainly(max_epochs=3, callbacks=[average := Average()])
    torch.testing.assert_close(weights(run), dict(average.weights))
    plain.model.load_state_dict(average.weights)
    scored = plain.validate(plain.model, lit().Data())[0]["val_loss"]
    assert run.summary["val_loss"] == pytest.approx(scored)
    assert_same_run(run, resume(train(*keys, fault(7, "SIGTERM"))))


@pytest.mark.parametrize("dataset", ["rows", "stream"])
def test_regkits_own_datasets_resume(dataset):
    keys = (
        f"data.train={dataset}",
        "~data.val",
        "trainer={batch_size:8,epochs:null,steps:11}",
    )
    assert_same_run(train(*keys), resume(train(*keys, fault(9, "SIGTERM"))))


def test_a_sampler_of_regkits_chooses_from_the_loaders_own_samples():
    write(
        "order.py",
        """
        import regkit

        @regkit.Sampler.register
        class Backwards:
            def indices(self, step):
                return [35 - (step % 6 * 6 + each) for each in range(6)]
        """,
    )
    run = train("plugins=[order.py]", "data.sampler=backwards", "trainer.batch_size=6")

    class Data(lit().Data):
        def train_dataloader(self):
            return DataLoader(self.rows, 6, sampler=range(35, -1, -1))

    assert_has_weights(run, fit_plainly(data=Data(), max_epochs=3).model)


def test_another_job_gets_the_samples_that_the_loader_takes():
    write(
        "seen.py",
        """
        import regkit

        @regkit.Task.register
        def noting(model, batch):
            with open("seen", "a") as file:
                print(*batch[0][:, 0].tolist(), file=file) if model.training else None
            return model.loss(batch)
        """,
    )
    train("plugins=[seen.py]", "job=train", "task=noting", "trainer.batch_size=12")
    seen = set(map(float, Path("seen").read_text().split()))
    assert seen == set(lit().rows(57, 0).tensors[0][:36, 0].tolist())

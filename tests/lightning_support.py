"""The reference: a plain Trainer in this process."""

import runpy
from types import SimpleNamespace

import lightning
import torch
from support import weights


def lit():
    return SimpleNamespace(**runpy.run_path("lit.py"))


def plain_trainer(**arguments):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    return lightning.Trainer(accelerator="cpu", **quiet | arguments)


def fit_plainly(model=None, data=None, **arguments):
    trainer = plain_trainer(**arguments)
    lightning.seed_everything(0)
    trainer.fit(model or lit().Net(), data or lit().Data())
    return trainer


def assert_has_weights(run, model):
    torch.testing.assert_close(weights(run), dict(model.state_dict()), rtol=0, atol=0)


def fault(at, action, rank=0):
    keys = f"_target_:lit.Fault,at:{at},action:{action},rank:{rank}"
    return f"job.trainer.callbacks=[{{{keys}}}]"


def callback(name, keys=""):
    node = ",".join(filter(None, [f"_target_:lightning.pytorch.callbacks.{name}", keys]))
    return f"job.trainer.callbacks=[{{{node}}}]"

"""The job `lightning`, which calls a LightningModule's methods in the order of a Trainer's."""

import inspect
import logging
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from regkit import Data, JobStep, Loop, Output, UserError, dist, log, progress
from regkit.components.lightning.data import FromLoader
from regkit.components.lightning.logs import Logs, size_of
from regkit.components.lightning.optimization import configured
from regkit.components.lightning.trainer import Trainer
from regkit.components.lightning.unsupported_hooks import (
    CHANGES_THE_RESULT,
    overrides,
    unsupported_hooks,
    unsupported_settings,
)

_USUAL_LOSS = re.compile(r"((val|valid|validation|test)[_/])?loss")
_TRANSFERS = ("on_before_batch_transfer", "on_after_batch_transfer")
_CALLED = {
    *(
        f"on_{stage}{scope}_{when}"
        for stage in ("train", "validation", "test")
        for scope in ("", "_epoch", "_batch")
        for when in ("start", "end")
    ),
    *("on_fit_start", "on_fit_end", "on_before_backward", "on_after_backward"),
    *("state_dict", "load_state_dict", *_TRANSFERS),
}
_CALLED_ON_DATA = {
    "prepare_data",
    *(f"{split}_dataloader" for split in ("train", "val", "test", "predict")),
    *_TRANSFERS,
}


class _Fit:
    """The training steps, and as a task the evaluation.

    It has slots, because regkit would reset the metrics in a module that a task holds.
    """

    __slots__ = (
        "_batches",
        "_has_warned",
        "_losses",
        "_marks",
        "_name",
        "_step",
        "_wrapped",
        "logs",
        "model",
        "schedules",
        "trainer",
    )

    def __init__(self, model: Any, loop: Loop, run: Any, data: Data) -> None:
        self._wrapped, model = model, _module_in(model)
        self.model, self.logs = model, Logs(model, run.config["trainer"]["exact"])
        self.trainer = Trainer(_datamodule_of(data.train))
        self.trainer.begin_fit(run, loop.total_steps, data.train, self.logs)
        self.trainer.attach(model)
        model.log = self.logs.log
        before = set(map(id, model.parameters()))
        model.setup("fit")
        if not before.issuperset(map(id, model.parameters())):
            raise UserError(
                f"{type(model).__name__}.setup adds parameters, which no other process and no "
                "load_model would have. Make them in __init__; _from_ can give it a dataset's size."
            )
        optimizer, self.schedules = configured(model)
        self.trainer.optimizers = [optimizer]
        model.optimizers = lambda *_, **__: optimizer
        schedulers = [config["scheduler"] for config in self.schedules.configs]
        model.lr_schedulers = lambda: schedulers[0] if len(schedulers) == 1 else schedulers or None
        self._marks = {"steps": 0, "epoch": -1, "first_step": 1}
        """The steps that the schedulers know of, and the epoch that has begun, with its start."""
        self._name, self._batches = "val", 0
        self._step: JobStep | None = None
        self._has_warned = run.config["trainer"]["keep_best"] != "val/loss"
        self._losses: list[tuple[Tensor, int]] = []

    def state(self) -> dict[str, Any]:
        parts = {"model": self._wrapped, "optimizer": self.trainer.optimizers[0]}
        return parts | {"schedules": self.schedules, "logs": self.logs, "marks": self._marks}

    def _begin_step(self, number: int) -> None:
        """The schedulers advance only now, after the last step's evaluation."""
        marks, epoch = self._marks, progress().epoch or 0
        self.trainer.global_step = number - 1
        if marks["steps"] < number - 1:
            marks["steps"] = number - 1
            self.schedules.advance("step", number - marks["first_step"], self.logs.latest)
        for done in range(max(0, marks["epoch"]), epoch):
            self.schedules.advance("epoch", done + 1, self.logs.latest)
        self.trainer.current_epoch = epoch
        if marks["epoch"] != epoch:
            marks.update(epoch=epoch, first_step=number)
            self.model.on_train_epoch_start()
            self.logs.settle()

    def train_on(self, step: JobStep) -> None:
        model, logs = self.model, self.logs
        self._begin_step(step.number)
        self._step = step
        index = step.number - self._marks["first_step"]
        done: list[tuple[Any, Any]] = []

        def add_gradients() -> None:
            done.clear()
            logs.index = 0
            for batch in step:
                logs.batch = batch = _transferred(self.trainer, batch)
                if model.on_train_batch_start(batch, index) == -1:
                    raise UserError("regkit cannot end an epoch from on_train_batch_start.")
                output = model.training_step(*[batch, index][: _arity(model.training_step)])
                if (loss := _loss_in(output)) is None:  # it asks to leave this batch out
                    step.backward(Output(torch.zeros((), requires_grad=True), 0))
                else:
                    model.on_before_backward(loss)
                    step.backward(loss)
                    model.on_after_backward()
                done.append((output if isinstance(output, Mapping) else {"loss": loss}, batch))
            logs.share()

        add_gradients()
        step.update(self.trainer.optimizers[0], closure=add_gradients)
        self.trainer.global_step = step.number
        for output, logs.batch in done:
            model.on_train_batch_end(output, logs.batch, index)
        logs.batch = None
        logs.share()
        if progress().ends_epoch:
            self.end_epoch()
        if self.trainer.should_stop:
            step.stop()

    def end_epoch(self) -> None:
        ended = self.logs.end("train")
        self.model.on_train_epoch_end()
        self.logs.settle()
        self.logs.reset_metrics(ended)

    def around_pass(self, name: str) -> Iterator[None]:
        model, logs, trainer = self.model, self.logs, self.trainer
        stage = "test" if name.startswith("test") else "validation"
        self._name, self._batches, self._losses, logs.stage = name, 0, [], "eval"
        trainer.validating, trainer.testing = stage == "validation", stage == "test"
        trainer.global_step, trainer.current_epoch = progress().step, progress().epoch or 0
        if stage == "test":
            model.setup("test")
        getattr(model, f"on_{stage}_start")()
        getattr(model, f"on_{stage}_epoch_start")()
        yield
        logs.batch = None
        ended = logs.end("eval")
        getattr(model, f"on_{stage}_epoch_end")()
        logs.reset_metrics(ended)
        getattr(model, f"on_{stage}_end")()
        self._log_usual_loss(ended | logs.settle())
        if trainer.should_stop and self._step:
            self._step.stop()
        logs.stage, trainer.validating, trainer.testing = "train", False, False

    def _log_usual_loss(self, logged: Mapping[str, Any]) -> None:
        """`val/loss` is what the best checkpoint and a sweep go by, by default."""
        pairs = [(float(loss), size) for loss, size in self._losses]
        pairs = [pair for own in dist.gather(pairs) for pair in own]
        name = f"{self._name}/loss"
        usual = [each for each in logged if _USUAL_LOSS.fullmatch(each)]
        if name in logged:
            return
        if usual:
            log(name, self.logs.latest[usual[0]])
        elif pairs:
            log(
                name,
                math.fsum(loss * size for loss, size in pairs) / sum(size for _, size in pairs),
            )
        elif self._name == "val" and not self._has_warned and dist.is_main():
            self._has_warned = True
            logging.getLogger(__name__).warning(
                "validation_step returns no loss and none is logged as val_loss, so there is no "
                "val/loss. For a best checkpoint, set trainer.keep_best to a name that is logged."
            )

    def step(self, model: Any, batch: Any) -> None:
        model, stage = _module_in(model), "test" if self.trainer.testing else "validation"
        index = self._batches * dist.world_size() + dist.rank()
        self._batches, self.logs.stage, self.logs.index = self._batches + 1, "eval", index
        self.logs.batch = batch = _transferred(self.trainer, batch)
        getattr(model, f"on_{stage}_batch_start")(batch, index)
        method = getattr(model, f"{stage}_step")
        output = method(*[batch, index][: _arity(method)])
        getattr(model, f"on_{stage}_batch_end")(output, batch, index)
        if isinstance(loss := _loss_in(output), Tensor) and loss.numel() == 1:
            self._losses.append((loss.detach(), size_of(batch) or 1))


class _Predict:
    def __init__(self, model: Any, dataset: Any) -> None:
        self._trainer, self._batches = Trainer(module := _datamodule_of(dataset)), 0
        self._trainer.attach(model := _module_in(model))
        model.setup("predict")
        has_own = module is not None and overrides(module, "predict_dataloader")
        if has_own and dataset.split != "predict" and dist.is_main():
            logging.getLogger(__name__).warning(
                f"This reads the {dataset.split}_dataloader. For the predict_dataloader, add "
                f"data.{dataset.split}.split=predict."
            )

    def predict(self, model: Any, batch: Any) -> Any:
        index = self._batches * dist.world_size() + dist.rank()
        batch, self._batches = _transferred(self._trainer, batch), self._batches + 1
        model = _module_in(model)
        if overrides(model, "predict_step"):
            return model.predict_step(*[batch, index][: _arity(model.predict_step)])
        # The inherited one would take the labels for an input.
        return model(batch[0] if type(batch) in (tuple, list) else batch)


def _module_in(model: Any) -> Any:
    """peft puts its adapters into the LightningModule's layers, and a wrapper around it."""
    return model.get_base_model() if type(model).__module__.startswith("peft.") else model


def _datamodule_of(dataset: Any) -> Any:
    return dataset.origin()[0] if isinstance(dataset, FromLoader) else None


def _transferred(trainer: Trainer, batch: Any) -> Any:
    for name in _TRANSFERS:  # a DataModule's has precedence, as in Lightning
        source = trainer.datamodule
        owner = source if source is not None and overrides(source, name) else trainer.model
        batch = getattr(owner, name)(batch, 0)
    return batch


def _arity(method: Any) -> int:
    """Lightning lets a step leave out `batch_idx`."""
    code = getattr(inspect.unwrap(method.__func__), "__code__", None)
    return 1 if code and code.co_argcount == 2 and not code.co_flags & inspect.CO_VARARGS else 2


def _loss_in(output: Any) -> Any:
    return output.get("loss") if isinstance(output, Mapping) else output


def _check(model: Any, data: Data, config: dict[str, Any]) -> list[str]:
    """Refuses what cannot run, and returns what will not be obeyed."""
    if not (hasattr(model, "configure_optimizers") and hasattr(model, "log_dict")):
        raise UserError(
            f"The job 'lightning' takes a LightningModule, not a {type(model).__name__}."
        )
    notes, modules = list(unsupported_hooks(model, _CALLED)), {}
    for split, method in {
        "train": "training_step",
        "val": "validation_step",
        "test": "test_step",
    }.items():
        if (dataset := getattr(data, split)) is None:
            if split == "val" and overrides(model, method):
                notes.append(f"{type(model).__name__}.{method} is never called: set data.val.")
        elif not overrides(model, method):
            raise UserError(f"There is a data.{split}, and {type(model).__name__} has no {method}.")
        elif isinstance(dataset, dict):
            raise UserError(
                f"data.{split} has several datasets, whose logged names would clash. Give it one."
            )
        elif isinstance(dataset, FromLoader):
            module, loader = dataset.origin()
            modules[id(module)] = module
            notes += unsupported_settings(f"data.{split}", loader, config)
    batch, micro = (config["trainer"][key] for key in ("batch_size", "micro_batch_size"))
    accumulates = (micro or batch) * dist.world_size() < batch
    if accumulates and overrides(model, "on_train_batch_end"):
        notes.append("on_train_batch_end is called for each micro-batch, after their one update.")
    if (accumulates or dist.world_size() > 1) and overrides(model, "on_after_backward"):
        notes.append(
            "on_after_backward sees this rank's gradients so far, not yet the step's mean. "
            "For that, use a hook's before_update, or trainer.clip_grad_norm."
        )
    return notes + [
        n for each in modules.values() for n in unsupported_hooks(each, _CALLED_ON_DATA)
    ]


def lightning(loop: Loop, model: Any, data: Data, run: Any) -> None:
    """Trains a LightningModule with its own steps, hooks, logging and optimizer."""
    for note in _check(_module_in(model), data, run.config):
        if CHANGES_THE_RESULT.search(note) and not run.step:  # a stored run goes on as it began
            raise UserError(f"{note} The result would differ from Lightning's, so take that out.")
        if dist.is_main():
            logging.getLogger(__name__).warning(note)
    fit = _Fit(model, loop, run, data)
    # Before the checkpoint is restored, so that what they reset is not lost to a resume.
    model.on_fit_start()
    model.on_train_start()
    for step in loop.steps(fit.state(), task=fit):
        fit.train_on(step)
    if loop.total_steps and not progress().ends_epoch:
        fit.end_epoch()
    model.on_train_end()
    model.on_fit_end()
    fit.logs.settle()
    model.teardown("fit")
    if fit.trainer.datamodule is not None:
        fit.trainer.datamodule.teardown("fit")


_SHARDED = "A LightningModule's steps call its layers directly, and so would find only shards."
vars(lightning).update(
    refuses_strategies={"fsdp": _SHARDED, "deepspeed": _SHARDED}, predicts_with=_Predict
)

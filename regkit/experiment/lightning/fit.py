"""Logs, saves and stops between Lightning's steps, as regkit's own loop does between its own."""

import functools
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from regkit.debug.non_finite import any_not_finite, tensors_in
from regkit.debug.timing import timed
from regkit.engine.base_loop import BaseLoop
from regkit.engine.checkpointing import Checkpointer
from regkit.engine.flags import ControlFlags
from regkit.engine.holdings import parameters_of
from regkit.engine.hooks import Hooks
from regkit.engine.metrics import Metrics
from regkit.engine.settings import RunSettings
from regkit.engine.state import PROGRESS
from regkit.experiment.lightning.own_checkpoints import OwnCheckpoints
from regkit.experiment.lightning.private import Internals
from regkit.experiment.lightning.state import FitState, Held
from regkit.experiment.lightning.trainer import module_in
from regkit.kinds.logged import prefixed
from regkit.kinds.records import Requests, Step
from regkit.kinds.timeline import now
from regkit.registry.errors import UserError
from regkit.registry.names import suggest
from regkit.runtime import collectives, world
from regkit.runtime.active import heartbeat
from regkit.runtime.seeding import generators_restored
from regkit.weights.modules import pack_weights
from regkit.weights.packing import Packed, read_parts

_USUAL_LOSS = re.compile(r"((val|valid|validation|test)[_/])?loss(_epoch)?(/dataloader_idx_0)?")
LONGEST_WAIT_FOR_EPOCH = 600.0
"""The seconds of training that a run may lose because a checkpoint waits for the epoch's end."""
_OWN_LOSS = "(loss)"
"""The mean loss since the last row, which is `train/loss` unless the module logs that itself."""


class FitStep(Step):
    """What a hook sees of one of Lightning's steps."""

    def __init__(self, number: int, model: Any, optimizers: list[Any], requests: Requests) -> None:
        super().__init__(number, model, next(iter(optimizers), None), requests)
        self._optimizers, self.samples = optimizers, 0
        self.losses: list[Tensor] = []
        self.on_batch: Callable[[Any], Any] | None = None
        """Gets each batch before the module does."""

    @property
    def loss(self) -> Tensor | None:
        """The mean loss of this rank alone, unlike in regkit's own loop."""
        return torch.stack(self.losses).float().mean() if self.losses else None

    @property
    def weight(self) -> Tensor | None:
        return torch.tensor(self.samples * world.current().size) if self.samples else None

    @property
    def modules(self) -> Sequence[Any]:
        return [self.model]

    @property
    def optimizers(self) -> Sequence[Any]:
        return self._optimizers

    @property
    def gradients(self) -> Sequence[Tensor]:
        return [each.grad for each in parameters_of([self.optimizer]) if each.grad is not None]

    def autocast(self) -> AbstractContextManager[Any]:
        return module_in(self.model).trainer.precision_plugin.forward_context()  # type: ignore[no-any-return]

    def is_finite(self) -> bool:
        is_scaled = module_in(self.model).trainer.scaler is not None
        tensors = [*self.losses, *([] if is_scaled else self.gradients)]
        return not any(collectives.gather(any_not_finite(tensors)))

    def explain_non_finite(self) -> str:
        named = {f"The gradient of {n}": p.grad for n, p in self.model.named_parameters()}
        named = {"The loss": self.loss} | dict(reversed(named.items()))
        own = next((n for n, e in named.items() if e is not None and any_not_finite([e])), None)
        found = (
            f"{n} is not finite on rank {r}." for r, n in enumerate(collectives.gather(own)) if n
        )
        return f"{next(found, '')} job.trainer.detect_anomaly=true finds the operation."


class Fit(BaseLoop):
    """Runs regkit's hooks, metrics and checkpoints inside the Trainer's fit.

    A method that takes `proceed` wraps one of Lightning's, and `proceed` calls the original.
    """

    def __init__(
        self,
        settings: RunSettings,
        metrics: Metrics,
        checkpointer: Checkpointer,
        hooks: Hooks,
        inside: Internals,
        model: Any,
    ) -> None:
        super().__init__(settings, metrics, checkpointer, hooks)
        self._inside, self._lightning, self._model = inside, inside.trainer, model
        self._step = FitStep(0, model, [], self._requests)
        self._around_step = ExitStack()
        self._is_in_step = self._has_validated = self._logs_own_loss = False
        self._values: dict[str, Any] = {}
        """What Lightning has logged since the last row."""
        self._epoch: int | None = None
        self._evaluated_weights: Packed | None = None
        self._saved_step = self._first_step = 0
        self._saved_at, self._has_put_off_save = time.monotonic(), False
        self._rate: Any = None
        self._saved_best: dict[str, Any] | None = None
        """The best result as of the last checkpoint. A later one is from the final validation."""
        self.keep_best_is_configured = True
        """False if `keep_best` comes from a callback's `monitor`, which that callback checks."""
        self.model_checkpoint: Any = None
        """The user's callback, if only a step that it has saved as its best may be the best."""
        self.validates_at_end = bool(self._trainer.steps or self._trainer.epochs)

    def open(self, stack: ExitStack) -> None:
        """Open the loggers and the hooks until `stack` closes."""
        self._checkpointer.restore_loggers()
        with self._isolated_rngs("job"):
            stack.enter_context(self._running())
        stack.push(lambda kind, *_: self._metrics.emit(self._progress) if kind else None)
        stack.push(self._around_step)
        self._wrap(stack, log=self._log)
        self._wrap(stack, validation_step=functools.partial(self._evaluate_batch, "val"))
        self._wrap(stack, test_step=functools.partial(self._evaluate_batch, "test"))
        self._metrics.count_parameters(self._model, [])

    def _wrap(self, stack: ExitStack, **wrappers: Callable[..., Any]) -> None:
        for point, wrapper in wrappers.items():
            stack.enter_context(self._inside.wrapped(point, wrapper))

    def begin_without_steps(self) -> None:
        self.current_step = 0
        self._metrics.start(self._progress, was_resumed=False)

    def begin_training(self, stack: ExitStack, held: Held) -> None:
        """Restore the newest checkpoint and wrap the loops. Call this after `on_train_start`."""
        progress, inside, metrics = self._progress, self._inside, self._metrics
        own_checkpoints = OwnCheckpoints(stack, inside, self._settings.run)
        state = self._state = FitState(self._settings, inside, held, progress, metrics.means)
        state.afresh, state.stack = self._checkpointer.afresh, stack
        was_resumed = self._checkpointer.resume(progress, state, list(held.hooks.values()))
        own_checkpoints.find_stale_files()
        self._saved_step = self._first_step = self.current_step = now.step = progress.step
        self._step = FitStep(progress.step, self._model, self._lightning.optimizers, self._requests)
        metrics.watch_weights([self._model], parameters_of(self._lightning.optimizers))
        metrics.start(progress, was_resumed)
        self._wrap(stack, epoch=self._train_epoch, batch=self._train_batch)
        self._wrap(stack, backward=self._backward, after_batch=self._after_batch)
        self._wrap(stack, validation=self._validate, validation_end=self._end_validation)
        self._wrap(stack, epoch_end=self._end_epoch, train_end=self._end_training)
        self._wrap(stack, before_update=self._before_update)
        self._wrap(stack, **{"training_step": self._count_samples} if self._hooks.wrap_step else {})
        heartbeat.is_training = True
        if signal := self._flags.agree().signal:
            self._interrupt(signal)
        if self._is_at_rung():  # an earlier attempt saved there, and was then interrupted
            self._pause_at_rung()
        if state.is_in_epoch:
            self._epoch = self._lightning.current_epoch
            inside.finish_epoch()

    @contextmanager
    def _isolated_rngs(self, *key: int | str) -> Iterator[None]:
        """Seed the RNGs for regkit's hooks, and restore them so that training is unaffected."""
        with generators_restored(self._settings.device):
            self._settings.seed_rngs(*key)
            yield

    @contextmanager
    def _around(self, hooks: AbstractContextManager[None], *key: int | str) -> Iterator[None]:
        with ExitStack() as stack:
            with self._isolated_rngs(*key, "start"):
                stack.enter_context(hooks)
            yield
            with self._isolated_rngs(*key, "end"):
                stack.close()

    # A step, in the order of the calls.

    def _train_epoch(self, proceed: Callable[[], None]) -> None:
        self._epoch = self._lightning.current_epoch
        if self._inside.steps == 0:  # this pass began before the hooks of the first epoch
            self._state.record_loaders()
        proceed()

    def _train_batch(self, proceed: Callable[[Any], None], fetcher: Any) -> None:
        if not self._is_in_step:
            self._begin_step()
        proceed(fetcher)
        if self._hooks.wrap_step and not self._inside.is_accumulating:
            self._around_step.close()

    def _begin_step(self) -> None:
        number = self.current_step = heartbeat.step = now.step = self._progress.step + 1
        self._requests, self._is_in_step, optimizers = Requests(), True, self._lightning.optimizers
        self._step = FitStep(number, self._model, optimizers, self._requests)
        self._record_rate()
        if self._hooks.wrap_step:
            hooks = self._hooks.around_step(self._step)
            self._around_step.enter_context(self._around(hooks, number))

    def _record_rate(self) -> None:
        groups = self._lightning.optimizers[0].param_groups
        rate = groups[0].get("lr") if groups else None
        self._rate = rate.clone() if isinstance(rate, Tensor) else rate

    def _count_samples(self, proceed: Callable[..., Any], batch: Any, *others: Any) -> Any:
        self._step.samples += _size_of(batch)
        if self._step.on_batch:
            self._step.on_batch(batch)
        return proceed(batch, *others)

    def _backward(self, proceed: Callable[..., Any], loss: Tensor, *rest: Any, **more: Any) -> Any:
        accumulated = self._lightning.accumulate_grad_batches  # which the loss is divided by
        own = loss.detach() * accumulated if accumulated > 1 else loss.detach()
        if not own.ndim or (own := own.squeeze()).ndim == 0:
            self._step.losses.append(own)
        return proceed(loss, *rest, **more)

    def _before_update(self, proceed: Callable[..., None], module: Any, optimizer: Any) -> None:
        self._record_rate()
        if not self._hooks.see_update:
            proceed(module, optimizer)
            return
        self._step.optimizer = optimizer
        with self._isolated_rngs(self._step.number, "update"):
            self._hooks.before_update(self._step)
        proceed(module, optimizer)
        if any(collectives.gather(self._requests.skip)):
            optimizer.zero_grad(set_to_none=True)  # torch's optimizers skip such parameters

    def _after_batch(self, proceed: Callable[[Any], None], fetcher: Any) -> None:
        proceed(fetcher)  # which validates, if that is due
        if self._inside.steps > self._progress.step and not self._inside.has_ended_epoch:
            self._between_steps(is_in_epoch=True)

    def _end_epoch(self, proceed: Callable[[], None]) -> None:
        proceed()
        self._between_steps(is_in_epoch=False)
        name, known = self._trainer.keep_best, self._inside.callback_metrics
        has_failed = self._progress.evaluated_at and self._progress.best is None
        if (
            has_failed
            and self.keep_best_is_configured
            and name
            and name not in ("val/loss", *known)
        ):
            raise UserError(
                f"trainer.keep_best watches '{name}', which is not logged. {suggest(name, known)}"
            )

    def _between_steps(self, is_in_epoch: bool) -> None:
        """Log, save and stop if due. Lightning has no batch in progress at this point."""
        progress = self._progress
        if self._inside.steps > progress.step:
            self._end_step()
        flags = self._flags.agree()
        if flags.has_media:
            self._add_row()
            flags = self._flags.agree()  # a hook has made a request, or the step is the best
        if flags.stop:
            self._inside.stop()
            self.validates_at_end = True
        is_last = is_in_epoch and self._inside.takes_no_more_batches
        is_interrupted = (flags.signal or flags.out_of_time) and not is_last
        is_at_rung = not (flags.signal or flags.stop or is_last) and self._is_at_rung()
        self._requests.save |= is_at_rung
        is_due = bool(flags.save or is_interrupted or is_at_rung or self._has_put_off_save)
        self._has_put_off_save = is_due and is_in_epoch and not is_last and self._can_wait()
        if (is_due or is_last) and not self._has_put_off_save:
            self._save(is_in_epoch, is_last)
        elif progress.step == self._first_step + 1:  # to refuse early what cannot be saved
            self._checkpointer.prepare_to_save()
        self._evaluated_weights = None
        self._checkpointer.raise_if_failed()
        if is_at_rung:
            self._pause_at_rung()
        if is_interrupted:
            self._interrupt(flags.signal)

    def _can_wait(self) -> bool:
        """Return whether to defer a checkpoint to the epoch's end, where no replay is needed."""
        every, step = self._trainer.keep_every, self._progress.step
        is_wanted = self._requests.save or (
            every and self._settings.timeline.completes(step, every)
        )
        is_late = time.monotonic() - self._saved_at >= LONGEST_WAIT_FOR_EPOCH
        ranks = collectives.gather((self._state.follows_training, bool(is_wanted or is_late)))
        return any(follows for follows, _ in ranks) and not any(cannot for _, cannot in ranks)

    def _end_step(self) -> None:
        progress, losses = self._progress, self._step.losses
        self._metrics.emit(progress)  # only now, since the end of an epoch may still add to it
        progress.step, self._is_in_step = self._inside.steps, False
        progress.rates = {} if self._rate is None else {"lr": float(self._rate)}
        self._recent_losses.append([(each, 1) for each in losses if not self._requests.skip])
        if self._lightning.lightning_module.automatic_optimization:
            for loss in losses:
                self._metrics.means.add(_OWN_LOSS, loss)
        every = self._lightning.log_every_n_steps
        if every and progress.step % every == 0:
            self._values.setdefault("epoch", self._epoch)

    def _own_flags(self) -> ControlFlags:
        flags = super()._own_flags()
        return flags._replace(has_media=True) if self._values or self._has_validated else flags

    def _save(self, is_in_epoch: bool, is_last: bool) -> None:
        if self._progress.step > self._saved_step:
            self._check_finite(self._step, with_loss=is_last)
            self._saved_step, self._state.is_in_epoch = self._progress.step, is_in_epoch
            evaluated = self._evaluated_weights
            if collectives.broadcast(evaluated is None or has_weights(self._model, evaluated)):
                evaluated = None
            self._checkpointer.save(self._progress, evaluated)
            self._saved_at = time.monotonic()

    def _end_training(self, proceed: Callable[[], None]) -> None:
        self._around_step.close()
        self._save(is_in_epoch=False, is_last=True)
        self._has_finished, self._saved_best = True, self._progress.best
        is_evaluated = self._progress.evaluated_at == self._progress.step
        if self.validates_at_end and self._lightning.enable_validation and not is_evaluated:
            self._inside.validate_now()  # after the checkpoint, so an extended run does not see it
            self._add_row()
        proceed()

    # Evaluations and rows.

    def _validate(self, proceed: Callable[[], Any]) -> Any:
        hooks = self._hooks.around_eval(self._step)
        around = self._around(hooks, "eval") if self._hooks.wrap_eval else nullcontext()
        with timed("evaluation"), around, prefixed("val"):
            self._has_validated = True
            return proceed()

    def _end_validation(self, proceed: Callable[[], None]) -> None:
        """Copy the weights if they may be the best, before a callback swaps them back."""
        so_far = _with_usual_loss(_floats(self._inside.validation_so_far), "val")
        if collectives.broadcast(self._progress.may_be_best(so_far, self._trainer)):
            self._evaluated_weights = self._checkpointer.copy_weights(self._model)
        proceed()

    def _evaluate_batch(self, split: str, proceed: Callable[..., Any], *arguments: Any) -> Any:
        """Run an evaluation step, and take its result as the loss unless the module logs one."""
        output = proceed(*arguments)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        is_first_loader = not any(arguments[2:])
        if isinstance(loss, Tensor) and loss.numel() == 1 and is_first_loader:
            self._metrics.means.add(
                f"{split}/loss", loss.detach().sum(), _size_of(arguments[0]) or 1
            )
        return output

    def _log(self, proceed: Callable[..., None], metrics: Any, step: int | None = None) -> None:
        proceed(metrics, step)
        if metrics and step is None:  # or else it counts the batches of an evaluation
            self._values |= metrics
            if self._lightning.testing or self._lightning.validating:
                split = "test" if self._lightning.testing else "val"
                self._values |= _with_usual_loss(metrics, split)

    def _add_row(self) -> None:
        """Add the main rank's values to this step's row, as Lightning's loggers get them."""
        progress, name, inside = self._progress, self._trainer.keep_best, self._inside
        values, self._values = {"epoch": self._epoch} | self._values, {}
        values |= inside.kept_from_loggers(name, self._has_validated)
        values = collectives.broadcast(_floats(values))
        self._logs_own_loss = inside.logs_in_training("train/loss")
        with (
            generators_restored(self._settings.device)
            if self._hooks.read_metrics
            else nullcontext()
        ):
            values = self._add_to_row(self._step, values)
        may_be_best = name in values
        if name and may_be_best and self.model_checkpoint:
            score = self.model_checkpoint.best_model_score
            may_be_best = collectives.broadcast(score is not None and float(score) == values[name])
        is_best = may_be_best and progress.record_evaluation(values, self._trainer)
        self._requests.save |= is_best
        self._evaluated_weights = self._evaluated_weights if is_best else None
        progress.evaluated_at = progress.step if self._has_validated else progress.evaluated_at
        self._has_validated = False

    def _take_values(self) -> dict[str, Any]:
        values = super()._take_values()
        if _OWN_LOSS in values and not self._logs_own_loss:
            values["train/loss"] = values[_OWN_LOSS]
        return {name: value for name, value in values.items() if name != _OWN_LOSS}

    # After the fit.

    def export(self, stack: ExitStack, attributes: Any) -> None:
        """Export the model, and keep the hooks' last `around_eval` open on `stack` for the test."""
        self._has_finished, self._step.is_export = True, True
        stack.enter_context(self._around(self._hooks.around_eval(self._step), "export"))
        best, step = self._progress.best, self._progress.step
        if best and best is self._saved_best and best["step"] == step:
            evaluated = Packed.read(self._checkpointer.evaluated_weights(step), views=True)
            if not collectives.broadcast(has_weights(self._model, evaluated)):
                best["differs_from_export"] = True  # as after StochasticWeightAveraging
        self._checkpointer.export(self._model, step, None, attributes)
        self._checkpointer.finish(self._progress)
        collectives.barrier()

    def weights_to_test(self) -> Path:
        """Return the export or, under `test_on: best`, the weights that were the best."""
        progress, run = self._progress, self._settings.run
        if self._trainer.test_on != "best" or not progress.step:
            return run.weights_file
        self._refuse_another_best()
        best = progress.best or {"step": progress.step}  # as without a ModelCheckpoint's monitor
        progress.tested["tested_step"] = best["step"]
        if best["step"] == progress.step and "differs_from_export" not in best:
            return run.weights_file
        file = self._checkpointer.evaluated_weights(best["step"])
        row = read_parts(file.parent)[PROGRESS]["row"].items()
        progress.tested |= {n: v for n, v in row if n.startswith("val") or n == best["metric"]}
        return file

    def _refuse_another_best(self) -> None:
        """Refuse to test if the user's ModelCheckpoint has a better step than any row has shown."""
        callback = self.model_checkpoint
        if callback is None or callback.best_model_score is None:
            return
        score = {callback.monitor: float(callback.best_model_score)}
        if collectives.broadcast(self._progress.may_be_best(score, self._trainer)):
            raise UserError(
                f"Your ModelCheckpoint has chosen by a value of '{callback.monitor}' that was not "
                "in that step's row of metrics, so regkit has not kept that step. Log it with "
                f"on_epoch=True. Its own best weights are in {callback.best_model_path}."
            )

    def add_results(self) -> None:
        """Add what the Trainer's `validate` or `test` has logged to the last row."""
        values, self._values = collectives.broadcast(_floats(self._values)), {}
        epoch = {"epoch": self._progress.row["epoch"]} if "epoch" in self._progress.row else {}
        self._add_to_row(self._step, values | epoch)


def has_weights(model: Any, packed: Packed) -> bool:
    own = pack_weights(model).tensors
    return all(name in own and own[name].cpu().equal(each) for name, each in packed.tensors.items())


def _floats(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values as numbers, without `step`, which only tells loggers where to plot."""
    numbers = ((name, each) for name, each in values.items() if name != "step" and each is not None)
    return {name: each if type(each) is int else float(each) for name, each in numbers}


def _with_usual_loss(values: Mapping[str, Any], split: str) -> dict[str, Any]:
    """Add `<split>/loss`. By default, the best checkpoint and a sweep rank by `val/loss`."""
    usual = [values[name] for name in values if _USUAL_LOSS.fullmatch(name)]
    return {f"{split}/loss": each for each in usual[:1]} | dict(values)


def _size_of(batch: Any) -> int:
    return next((len(each) for each in tensors_in(batch) if each.ndim), 0)

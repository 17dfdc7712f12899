"""The training loop. `Loop._run_steps` holds the order of events."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from torch import nn

from regkit.debug.timing import timed
from regkit.engine.base_loop import BaseLoop
from regkit.engine.checkpointing import LoopCheckpointer
from regkit.engine.data.loader import TrainLoader
from regkit.engine.evaluation import Evaluator
from regkit.engine.flags import ControlFlags
from regkit.engine.holdings import parameters_of
from regkit.engine.hooks import Hooks
from regkit.engine.metrics import Metrics
from regkit.engine.modes import EvalMode, has_modes
from regkit.engine.schedulers import Schedulers
from regkit.engine.settings import RunSettings
from regkit.engine.step import JobStep, TimedStep
from regkit.engine.strategies.base import Strategy
from regkit.kinds.records import Requests
from regkit.kinds.timeline import now
from regkit.registry.errors import UserError
from regkit.runtime import collectives, devices
from regkit.runtime.active import heartbeat
from regkit.weights.packing import Packed

Module = TypeVar("Module", bound=nn.Module)


class Loop(BaseLoop):
    """What a job gets as `loop`. It seeds, runs hooks, logs, evaluates, saves and restores."""

    _checkpointer: LoopCheckpointer

    def __init__(
        self,
        settings: RunSettings,
        strategy: Strategy,
        loader: TrainLoader,
        evaluator: Evaluator,
        metrics: Metrics,
        checkpointer: LoopCheckpointer,
        hooks: Hooks,
    ) -> None:
        super().__init__(settings, metrics, checkpointer, hooks)
        self.device, self.total_steps = devices.current(), settings.total_steps
        self._strategy, self._loader, self._evaluator = strategy, loader, evaluator
        self._schedulers = Schedulers({}, settings.timeline)
        self._eval_every = self._trainer.eval_every or ("1epoch" if self._trainer.epochs else 0)
        self._model: Any = None
        self._steps: Generator[JobStep, None, None] | None = None
        self._has_started = False
        self._requests_after_update = self._job_may_draw = True
        self.before_training: Callable[[], None] | None = None
        """Not public. It is called with the state restored, if steps are left."""
        self.retest: Callable[[int, bool], str | None] | None = None
        """Not public. It gets each step and whether that is the last, and may return a refusal."""

    def prepare(self, module: Module) -> Module:
        """Place a module that will be trained, make it equal on all ranks, and compile it."""
        self._strategy.prepare(module)
        return module

    def steps(
        self, state: Mapping[str, Any] | None = None, *, task: Any = None, plain: bool = False
    ) -> Iterator[JobStep]:
        """Restore `state` from the newest checkpoint, then yield the steps that are left.

        `state["model"]` is evaluated with `task` and exported. Schedulers in `state` advance by
        themselves. `plain` promises that the job makes no request after `step.update`, and leaves
        the gradients alone until then, which lets the ranks' messages overlap.
        """
        self._refuse_second_start()
        self._steps = self._run_steps(dict(state or {}), task, plain)
        # A wrapper, so that a `break` in the job does not close the generator: `_call` resumes it.
        return (step for step in self._steps)

    def evaluate(self, model: nn.Module, task: Any) -> None:
        """Evaluate on the validation and test data, and export. Call this in place of `steps`."""
        self._start({"model": model}, task)
        self._test_and_export()

    def _run_steps(
        self, state: dict[str, Any], task: Any, plain: bool
    ) -> Generator[JobStep, None, None]:
        self._start(state, task, plain)  # restores the newest checkpoint
        progress, first, guard = self._progress, self._progress.step + 1, self._checkpointer.guard
        guard.start(self._hooks)
        if not self.total_steps:
            self._checkpointer.save_inherited(progress)
        self._retest_loss(is_saved=True)  # or a resume would get past a refusal
        if self._is_at_rung():  # an earlier attempt has saved there, and was cut short
            self._pause_at_rung()
        while not progress.is_done(self.total_steps):
            self._metrics.emit(progress)  # only now, because the last row waits for the test
            step = self._begin_step()
            with self._hooks.around_step(step):
                guard.before_forward()
                yield step  # the job: forward, step.backward, step.update
                step.finish()
                progress.rates = self._schedulers.step(step.number)
                if self._hooks.use_rng:
                    self._settings.seed_rngs(step.number, "end")
            progress.step = step.number
            self._recent_losses.append(() if self._requests.skip else self._strategy.own_losses)
            if self._requests.skip:
                step.refuse_late_skip()

            flags, best_weights = self._agree_on_flags(), None
            if self._is_log_due(step.number) or flags.has_media:
                best_weights = self._validate_and_log(step, flags)
                if self._hooks.read_metrics or self._is_eval_due(step.number):
                    flags = self._flags.agree()  # time has passed, or a hook has made a request
            guard.after_step()
            if flags.stop:
                progress.stopped_short_of = self.total_steps
            is_last = progress.is_done(self.total_steps)
            is_interrupted = flags.signal or flags.out_of_time
            is_at_rung = not flags.signal and self._is_at_rung()
            if is_saved := bool(flags.save or is_last or is_interrupted or is_at_rung):
                self._check_finite(step, with_loss=is_last)
                self._checkpointer.save(progress, best_weights)
            elif step.number <= first + 1:  # some state exists only once a step has made it
                self._checkpointer.prepare_to_save()
            self._checkpointer.raise_if_failed()
            if is_at_rung:
                self._pause_at_rung()
            if is_interrupted and not is_last:
                self._interrupt(flags.signal)
            self._retest_loss(is_saved)
        self._test_and_export()

    def _start(self, state: dict[str, Any], task: Any, plain: bool = False) -> None:
        self._refuse_second_start()
        self._has_started = True
        strategy, progress, hooks = self._strategy, self._progress, self._hooks
        self._model, optimizers = strategy.prepare_state(state)
        self._schedulers = Schedulers(state, self._settings.timeline)
        self._requests_after_update = hooks.wrap_step or not plain
        strategy.watch(state | {"task": task})
        strategy.start(optimizers, plain)
        self._evaluator.start(self._model, task)

        self._metrics.count_parameters(self._model, strategy.modules)
        was_resumed = self._checkpointer.restore(progress, self._model, state, task)
        if not was_resumed:
            self._schedulers.check_before_first_step(self._trainer)
        self._metrics.find_logged_objects([task, *state.values()] if was_resumed else [])
        self._metrics.watch_weights(strategy.modules, parameters_of(optimizers))
        for optimizer in filter(has_modes, optimizers):
            optimizer.train()
        if self.before_training and not progress.is_done(self.total_steps):
            self.current_step = progress.step if was_resumed else None  # its folder has changed
            self.before_training()
        self.current_step = progress.step
        self._metrics.start(progress, was_resumed)
        self._loader.start(progress.step)
        now.step = progress.step
        # trainer.max_time is not checked here, so that every attempt takes at least one step.
        if progress.step < self.total_steps and (signal := self._flags.agree().signal):
            self._interrupt(signal)

    def _refuse_second_start(self) -> None:
        if self._has_started:
            raise UserError("A job has one loop.steps(), as a checkpoint has one step number.")

    def _begin_step(self) -> JobStep:
        number = self.current_step = heartbeat.step = now.step = self._progress.step + 1
        heartbeat.count += 1
        self._strategy.begin_step()
        self._loader.begin(number)
        if self._is_log_due(number):
            self._metrics.reset_objects(self._strategy.metric_objects)
        if self._job_may_draw or self._hooks.use_rng:
            self._settings.seed_rngs(number, "start")
        return self._new_step(number)

    def _new_step(self, number: int) -> JobStep:
        self._requests, self._flags.latest = Requests(), None
        return (TimedStep if self._metrics.is_timed else JobStep)(
            number,
            self._model,
            self._requests,
            self._settings,
            self._strategy,
            self._loader,
            self._metrics.means,
            self._hooks,
            self._flags,
            self._job_may_draw,
        )

    def _is_eval_due(self, number: int) -> bool:
        return bool(self._eval_every) and self._settings.timeline.completes(
            number, self._eval_every
        )

    def _is_log_due(self, number: int) -> bool:
        return number % self._trainer.log_every == 0 or self._is_eval_due(number)

    def _agree_on_flags(self) -> ControlFlags:
        """Return the flags of all ranks. Reuse the update's if no request can have followed."""
        flags, requests = self._flags.latest, self._requests
        if flags is None or self._requests_after_update:
            return self._flags.agree()
        if requests.stop > flags.stop or requests.save > flags.save:
            raise UserError(
                "The job has called step.stop() or step.save() after step.update(), which the "
                "other ranks cannot learn of under plain=True. Remove plain=True."
            )
        return flags

    def _validate_and_log(self, step: JobStep, flags: ControlFlags) -> Packed | None:
        """Evaluate if that is due, and add to the row.

        Return the evaluated weights, if they are the best and hooks may have swapped them.
        """
        progress, is_eval_due, weights = self._progress, self._is_eval_due(step.number), None
        values: dict[str, Any] = {}
        if is_eval_due:
            self._check_finite(step, with_loss=False)  # or generating from NaN would hide the cause
        if flags.has_metric_objects and self._is_log_due(step.number):
            values = self._metrics.means.compute_objects()
        if is_eval_due:
            with timed("evaluation"), self._evaluating(step) as mode:
                values |= self._evaluator.evaluate("val")
                # Now, because a hook may swap the weights back and only then log the metric.
                may_be_swapped = self._hooks.wrap_eval or mode.swaps_weights
                if may_be_swapped and progress.may_be_best(values, self._trainer):
                    with mode.for_saving():
                        weights = self._checkpointer.copy_weights(self._model)
        values = self._add_to_row(step, values)
        is_best = is_eval_due and progress.record_evaluation(values, self._trainer)
        self._schedulers.step_on_metrics(values, step.number)
        if is_best:
            step.save()
        return weights if is_best else None

    def _test_and_export(self) -> None:
        """Export and test after the last checkpoint, so an extended run equals a longer one."""
        self._has_finished = True
        self._strategy.warn_of_unused_parameters()
        progress, step = self._progress, self._new_step(self._progress.step)
        step.is_export = True
        needs_validation = self._evaluator.task is not None and progress.evaluated_at != step.number
        tests_best = self._trainer.test_on == "best" and self.total_steps > 0
        with self._evaluating(step) as mode:
            with mode.for_saving():
                self._checkpointer.export(self._model, step.number, self._loader.tokenizer)
            values = self._evaluator.evaluate("val") if needs_validation else {}
            is_best = progress.best is None or progress.best["step"] == step.number
            is_best |= needs_validation and progress.may_be_best(values, self._trainer)
            tested = self._evaluator.evaluate("test") if is_best or not tests_best else {}
        values = self._add_to_row(step, values if tests_best else values | tested)
        if needs_validation:
            progress.record_evaluation(values, self._trainer)
        if tests_best:
            self._test_best(step, tested)
        self._checkpointer.finish(progress)

    def _test_best(self, step: JobStep, on_final: dict[str, float]) -> None:
        progress, tested = self._progress, on_final
        best = progress.best["step"] if progress.best else step.number
        if best != step.number:
            with self._checkpointer.rewound(best, step.number) as row:
                progress.tested = {
                    n: v
                    for n, v in row.items()
                    if n.startswith(("val/", "val_")) and type(v) is float
                }
                now.step = best
                with EvalMode(self._strategy.modules, []).entered():
                    tested = self._evaluator.evaluate("test")
                now.step = step.number
        progress.tested["tested_step"] = best
        self._add_to_row(step, tested)

    @contextmanager
    def _evaluating(self, step: JobStep) -> Iterator[EvalMode]:
        mode = EvalMode(self._strategy.modules, self._strategy.optimizers)
        with mode.entered():
            self._settings.seed_rngs("before eval")
            with self._hooks.around_eval(step):
                if self._hooks.wrap_eval:
                    mode.refresh()  # a hook may have swapped the weights
                yield mode
                self._settings.seed_rngs("after eval")

    def _retest_loss(self, is_saved: bool) -> None:
        progress, total = self._progress, self.total_steps
        if self.retest and (refusal := self.retest(progress.step, progress.is_done(total))):
            if not is_saved:
                self._checkpointer.save(progress, None)
            self._metrics.emit(progress)
            self._checkpointer.wait()
            collectives.barrier()  # so that no rank ends before the main one has written all this
            raise UserError(refusal)

    def run(self, job: Callable[[], Any]) -> None:
        """Not public. Call the job, with the loggers open and inside the hooks' `around_run`."""
        self._job_may_draw = not getattr(getattr(job, "func", job), "draws_nothing", False)
        with self._running():
            self._settings.seed_rngs("job")
            with closing(self._loader):
                self._result = self._call(job)

    def _call(self, job: Callable[[], Any]) -> Any:
        """Call the job, and complete what it has left undone."""
        try:
            result = job()
        except BaseException as error:
            if steps := self._open_steps():
                _throw_into(steps, error)  # so that around_step sees the error
            raise
        if steps := self._open_steps():  # the job has left its `for`, so this step is the last
            self._requests.stop = self._requests_after_update = True
            next(steps, None)
        if not self._has_started:
            self._start({}, None)
        if not self._has_finished:
            self._test_and_export()
        return result

    def _open_steps(self) -> Generator[JobStep, None, None] | None:
        steps: Any = self._steps
        return steps if steps and steps.gi_suspended else None


def _throw_into(generator: Generator[Any, None, None], error: BaseException) -> None:
    traceback = error.__traceback__
    try:
        generator.throw(error)
    except BaseException as raised:
        # A generator turns a StopIteration into a RuntimeError.
        if raised is not error and not isinstance(error, StopIteration):
            raise
    error.__traceback__ = traceback

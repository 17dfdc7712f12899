"""The loop that every job's steps go through."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from torch import nn

from regkit.debug.timing import timed
from regkit.engine import strategies
from regkit.engine.cadence import Cadence, Wishes
from regkit.engine.checkpointing import Checkpointer, resume
from regkit.engine.data.loader import TrainLoader
from regkit.engine.evaluation import Evaluator
from regkit.engine.hooks import Hooks, enter_all
from regkit.engine.measuring import Measurer
from regkit.engine.metrics import Metrics
from regkit.engine.schedulers import Schedules
from regkit.engine.settings import RunSettings
from regkit.engine.state import State
from regkit.engine.step import JobStep, Workbench
from regkit.engine.timed_step import TimedStep
from regkit.registry.errors import UserError
from regkit.runs import checkpoints
from regkit.runs.folder import updating
from regkit.runtime import world
from regkit.runtime.active import heartbeat
from regkit.runtime.signals import Stopped
from regkit.weights.packing import Packed
from regkit.weights.shards import size_of

Module = TypeVar("Module", bound=nn.Module)


class Loop:
    """What a job gets as `loop`. It seeds, runs hooks, logs, evaluates, saves and restores."""

    def __init__(
        self,
        settings: RunSettings,
        feed: TrainLoader | None,
        hooks: Hooks,
        reporter: Metrics,
        stateful: Mapping[str, Any],
    ) -> None:
        self.device, self.total_steps = settings.device, settings.total_steps
        self._setting, self._feed, self._hooks = settings, feed, hooks
        self._reporter, self._progress, self._stateful = reporter, reporter.progress, stateful
        self._cadence = Cadence(settings, feed.length if feed else None)
        self._checkpointer = Checkpointer(settings.run, settings.trainer.keep_last)
        self._is_main = world.current().rank == 0
        self._strategy = strategies.choose(settings)
        self._saves = self._is_main or self._strategy.is_sharded
        self._modules: list[nn.Module] = []
        self._step: JobStep | None = None
        self._step_class = TimedStep if reporter.timings is not None else JobStep
        self._step_is_open = self._has_begun = self._has_finished = False
        self._around_step, self._cleanup = ExitStack(), ExitStack()

    def prepare(self, module: Module) -> Module:
        """Place a module that will be trained, make it equal on all ranks, and compile it."""
        if not any(module is each for each in self._modules):
            self._strategy.prepare(module)
            self._modules.append(module)
        return module

    def steps(
        self, state: Mapping[str, Any] | None = None, *, task: Any = None, plain: bool = False
    ) -> Iterator[JobStep]:
        """Restore `state` from the newest checkpoint, then yield the steps that are left.

        `state["model"]` is evaluated with `task` and exported. Schedulers in `state` advance by
        themselves. `plain` promises that the job draws no random number and makes no request
        outside its micro-batches, which saves a little time.
        """
        self._begin(dict(state or {}), task, plain)
        progress = self._progress
        while progress.step < self.total_steps and progress.stopped_short_of != self.total_steps:
            self._reporter.emit()
            yield self._open_step()
            self._close_step()
        self._finish()

    def evaluate(self, model: nn.Module, task: Any) -> None:
        """In place of `steps`: evaluate on the validation and test data, and export."""
        self._begin({"model": model}, task, plain=False)
        self._finish()

    def _open_step(self) -> JobStep:
        step = self._step = self._step_class(self._progress.step + 1, self._bench)
        heartbeat.step, heartbeat.count = step.number, heartbeat.count + 1
        self._step_is_open = True
        self._bench.gradients.begin_step()
        if self._reporter.means.objects and self._cadence.measures(step.number):
            for each in self._reporter.means.objects.values():
                each.reset()  # no checkpoint holds them, so they cover a logged step alone
        step._seed("start")
        if self._hooks.around_step:
            enter_all(self._around_step, self._hooks.around_step, step)
        return step

    def _close_step(self) -> None:
        step, progress = self._step, self._progress
        assert step is not None
        step._close()
        progress.rates = self._schedules.rates()
        self._schedules.advance()
        if self._hooks.around_step:
            step._seed("end")
            self._around_step.close()
        progress.step, self._step_is_open = step.number, False

        wishes, best_weights = self._measure_if_due(step)
        if wishes.stop:
            progress.stopped_short_of = self.total_steps
        is_last = wishes.stop or step.number == self.total_steps
        if is_last or wishes.save or wishes.signal or wishes.out_of_time:
            self._save(best_weights)
        elif self._checkpointer.error:
            self._checkpointer.wait()
        if not is_last:
            self._stop_if_asked(wishes)

    def _measure_if_due(self, step: JobStep) -> tuple[Wishes, Packed | None]:
        """Returns what the ranks then agree to do, and the best weights if they need saving."""
        cadence, reporter, is_quiet = self._cadence, self._reporter, self._bench.gradients.is_quiet
        if reporter.inbox:
            reporter.sort_inbox()
        is_due, evaluates = cadence.measures(step.number), cadence.evaluates(step.number)
        if not is_due and not (wishes := cadence.agree(step, bool(reporter.media), is_quiet)).log:
            return wishes, None
        values, best_weights = self._measurer.measure(step, evaluates, is_due and not is_quiet)
        self._schedules.react_to(values)
        # An evaluation takes time, and a hook may have made a request.
        is_quiet &= not (evaluates or self._hooks.on_metrics)
        return cadence.agree(step, is_quiet=is_quiet), best_weights

    def _has_news(self) -> bool:
        self._reporter.sort_inbox()
        reporter = self._reporter
        return bool(reporter.media or reporter.means.objects) or self._cadence.has_news()

    @timed("checkpoint")
    def _save(self, best_weights: Packed | None) -> None:
        files = self._state.capture()
        if self._saves:
            files |= {checkpoints.EVALUATED_WEIGHTS: best_weights} if best_weights else {}
            self._checkpointer.save(self._progress.step, files, self._progress.best)
        self._cadence.saved()

    def _stop_if_asked(self, wishes: Wishes) -> None:
        if wishes.signal or wishes.out_of_time:
            self._reporter.emit()
            self._checkpointer.wait()
            raise Stopped(wishes.signal or None)

    def _begin(self, state: dict[str, Any], task: Any, plain: bool) -> None:
        if self._has_begun:
            raise UserError("A job has one loop.steps(), as a checkpoint has one step number.")
        self._has_begun = True
        self._set_up(state, task, plain)
        self._state = self._all_state(state)
        resume(self._setting, self._state, self._reporter)
        progress, settings = self._progress, self._setting
        if self._bench.model is not None:
            progress.summary |= count_parameters(self._bench.model)
        if self._feed:
            steps = range(progress.step, self.total_steps)
            self._feed.start(steps, settings.trainer.workers, settings.pins)
            self._cleanup.callback(self._feed.close)
        if progress.step < self.total_steps:
            wishes = self._cadence.agree(JobStep(progress.step, self._bench))
            # However short the time, an attempt makes progress.
            self._stop_if_asked(wishes._replace(out_of_time=0))

    def _set_up(self, state: dict[str, Any], task: Any, plain: bool) -> None:
        settings, hooks, reporter = self._setting, self._hooks, self._reporter
        for part in state.values():
            if isinstance(part, nn.Module) and any(p.requires_grad for p in part.parameters()):
                self.prepare(part)
        model: Any = state.get("model", next(iter(self._modules), None))
        if model is not None:
            self.prepare(model)
        self._schedules = Schedules(state)
        optimizers = list(self._schedules.optimizers.values())
        gradients = self._strategy.gradients(optimizers, self._modules)
        self._cleanup.callback(gradients.close)
        plain &= not hooks.may_draw
        plain &= all(type(each).__module__.startswith("torch.optim") for each in optimizers)
        if plain and settings.on_cpu and not (hooks.around_step or hooks.before_update):
            gradients.has_news = self._has_news
        self._bench = Workbench(
            settings, model, self._feed, gradients, reporter.means, hooks, plain
        )
        in_step = self._strategy.forwards_in_step
        evaluator = None if task is None else Evaluator(settings, model, task, in_step)
        self._measurer = Measurer(self._bench, reporter, evaluator, self._saves)

    def _all_state(self, of_job: dict[str, Any]) -> State:
        bench, strategy = self._bench, self._strategy
        own = {"(progress)": self._progress, "(data)": self._feed}
        required: dict[str, Any] = {name: part for name, part in own.items() if part is not None}
        required |= {name: strategy.for_checkpoint(part) for name, part in of_job.items()}
        required |= {f"(module {i})": module for i, module in enumerate(self._modules)}
        optional: dict[str, Any] = (
            {"(scaler)": scaler} if (scaler := bench.gradients.scaler) else {}
        )
        optional |= self._stateful
        state = State(bench.model, required, optional, bench.means, strategy.is_sharded)
        state.check_can_be_saved()
        return state

    def _finish(self) -> None:
        """It follows the last checkpoint, so that an extended run is the same as a longer one."""
        self._has_finished = True
        tokenizer = getattr(self._feed.fetcher.dataset, "tokenizer", None) if self._feed else None
        self._measurer.test_and_export(JobStep(self._progress.step, self._bench), tokenizer)
        self._checkpointer.wait()
        if self._is_main:
            with updating(self._setting.run) as record:
                record["best"] = self._progress.best


@contextmanager
def running(loop: Loop) -> Iterator[None]:
    """Around a job: completes what it left undone, and lets the hooks see its exception."""
    with ExitStack() as stack:
        stack.push(
            lambda kind, *_: None if kind is KeyboardInterrupt else loop._checkpointer.wait()
        )
        stack.push(loop._cleanup)
        stack.push(loop._around_step)
        yield
        if loop._step_is_open and loop._step:  # the job left its `for` with a `break`
            loop._step.stop()
            loop._close_step()
        if not loop._has_begun:
            loop._begin({}, None, plain=False)
        if not loop._has_finished:
            loop._finish()


def current_step(loop: Loop) -> int:
    return loop._step.number if loop._step else loop._progress.step


def count_parameters(model: nn.Module) -> dict[str, int]:
    total = sum(size_of(parameter) for parameter in model.parameters())
    trainable = sum(size_of(p) for p in model.parameters() if p.requires_grad)
    logging.getLogger(__name__).info(
        f"Parameters: {total:,} total, {trainable:,} trainable, {total - trainable:,} frozen"
    )
    counts = {"total": total, "trainable": trainable, "frozen": total - trainable}
    return {f"parameters/{name}": count for name, count in counts.items()}

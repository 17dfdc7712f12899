"""The loop that every job's steps go through."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from torch import nn

from regkit.debug.timing import timed
from regkit.engine import strategies
from regkit.engine.cadence import Cadence, Wishes
from regkit.engine.checkpointer import Checkpointer, newest_sound
from regkit.engine.evaluation import Evaluator, in_eval_mode
from regkit.engine.feed import Feed
from regkit.engine.hooks import Hooks, enter_all
from regkit.engine.metric_objects import compute_all
from regkit.engine.placement import count_parameters
from regkit.engine.reporter import Reporter
from regkit.engine.schedules import Schedules
from regkit.engine.setting import Setting
from regkit.engine.state import State
from regkit.engine.step import JobStep, Workbench
from regkit.engine.timed_step import TimedStep
from regkit.registry.errors import UserError
from regkit.runs import checkpoints, metrics
from regkit.runtime import collectives, world
from regkit.runtime.active import pulse
from regkit.runtime.seeding import seed_all
from regkit.runtime.signals import Stopped
from regkit.weights.export import export
from regkit.weights.modules import pack_weights
from regkit.weights.packing import Packed

Module = TypeVar("Module", bound=nn.Module)


class Loop:
    """What a job gets as `loop`. It seeds, runs hooks, logs, evaluates, saves and restores."""

    def __init__(
        self,
        setting: Setting,
        feed: Feed | None,
        hooks: Hooks,
        reporter: Reporter,
        stateful: Mapping[str, Any],
    ) -> None:
        self.device, self.total_steps = setting.device, setting.total_steps
        self._setting, self._feed, self._hooks = setting, feed, hooks
        self._reporter, self._progress, self._stateful = reporter, reporter.progress, stateful
        self._cadence = Cadence(setting, feed.length if feed else None)
        self._checkpointer = Checkpointer(setting.run, setting.trainer.keep_last)
        self._is_main = world.current().rank == 0
        self._strategy = strategies.choose(setting)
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
        pulse.step, pulse.beats = step.number, pulse.beats + 1
        self._step_is_open = True
        self._bench.gradients.begin_step()
        if self._reporter.means.objects and self._is_measured(step.number):
            for each in self._reporter.means.objects.values():
                each.reset()  # no checkpoint holds them, so they cover a logged step alone
        step._seed("start")
        if self._hooks.around_step:
            enter_all(self._around_step, self._hooks.around_step, step)
        return step

    def _close_step(self) -> None:
        step, progress, reporter = self._step, self._progress, self._reporter
        assert step is not None
        step._close()
        progress.rates = self._schedules.rates()
        self._schedules.advance()
        if self._hooks.around_step:
            step._seed("end")
            self._around_step.close()
        progress.step, self._step_is_open = step.number, False

        if reporter.inbox:
            reporter.sort_inbox()
        is_measured, is_quiet = self._is_measured(step.number), self._bench.gradients.is_quiet
        agree, best_weights = self._cadence.agree, None
        if is_measured or (wishes := agree(step, bool(reporter.media), is_quiet)).log:
            best_weights = self._measure(step, with_objects=is_measured and not is_quiet)
            is_quiet &= not (self._hooks.on_metrics or self._cadence.evaluates(step.number))
            wishes = agree(step, is_quiet=is_quiet)
        if wishes.stop:
            progress.stopped_short_of = self.total_steps
        is_last = wishes.stop or step.number == self.total_steps
        if is_last or wishes.save or wishes.signal or wishes.out_of_time:
            self._save(best_weights)
        elif self._checkpointer.error:
            self._checkpointer.wait()
        if not is_last:
            self._stop_if_asked(wishes)

    def _has_news(self) -> bool:
        self._reporter.sort_inbox()
        reporter = self._reporter
        return bool(reporter.media or reporter.means.objects) or self._cadence.has_news()

    def _is_measured(self, number: int) -> bool:
        return self._cadence.logs(number) or self._cadence.evaluates(number)

    def _measure(self, step: JobStep, with_objects: bool) -> Packed | None:
        """Make this step's row. Returns the evaluated weights if they need a file of their own."""
        values = compute_all(self._reporter.means.objects) if with_objects else {}
        best_weights = None
        if self._cadence.evaluates(step.number):
            with timed("evaluation"), self._evaluating(step):
                values |= self._evaluator.evaluate("val") if self._evaluator else {}
                if self._progress.note_evaluation(values, self._setting.trainer):
                    step.save()
                    if self._hooks.around_eval and self._saves:
                        best_weights = pack_weights(step.model).copied()
        values = self._add_to_row(step, values)
        self._schedules.react_to(values)
        return best_weights

    def _add_to_row(self, step: JobStep, measured: dict[str, Any]) -> dict[str, Any]:
        values = self._reporter.take_values() | measured
        if values and step.number:
            where = dict(self._progress.rates)
            if self._feed and self._feed.length:
                where["epoch"] = step.number * self._setting.split.batch_size / self._feed.length
            values = where | values
        if values and self._hooks.on_metrics:
            step._seed("metrics")
            for hook in self._hooks.on_metrics:
                hook(step, values)
            values |= self._reporter.take_values()
        self._progress.row |= values
        return values

    @contextmanager
    def _evaluating(self, step: JobStep) -> Iterator[None]:
        setting = self._setting
        with in_eval_mode(self._modules), ExitStack() as stack:
            seed_all(setting.device, setting.seed, "before eval")
            enter_all(stack, self._hooks.around_eval, step)
            yield
            seed_all(setting.device, setting.seed, "after eval")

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
        setting, hooks, means = self._setting, self._hooks, self._reporter.means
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
        if plain and setting.on_cpu and not (hooks.around_step or hooks.before_update):
            gradients.has_news = self._has_news
        self._bench = Workbench(setting, model, self._feed, gradients, means, hooks, plain)
        self._evaluator = (
            None
            if task is None
            else Evaluator(setting, model, task, self._strategy.forwards_in_step)
        )

        own = {"(progress)": self._progress, "(data)": self._feed}
        required: dict[str, Any] = {name: part for name, part in own.items() if part is not None}
        required |= {name: self._strategy.for_checkpoint(part) for name, part in state.items()}
        required |= {f"(module {i})": module for i, module in enumerate(self._modules)}
        optional = {"(scaler)": gradients.scaler} if gradients.scaler else {}
        self._state = State(
            model, required, {**optional, **self._stateful}, means, self._strategy.is_sharded
        )
        self._state.rehearse()
        self._restore()
        if model is not None:
            self._progress.summary |= count_parameters(model)
        if self._feed:
            steps = range(self._progress.step, self.total_steps)
            self._feed.start(steps, setting.trainer.workers, setting.pins)
            self._cleanup.callback(self._feed.close)
        if self._progress.step < self.total_steps:
            wishes = self._cadence.agree(JobStep(self._progress.step, self._bench))
            # However short the time, an attempt makes progress.
            self._stop_if_asked(wishes._replace(out_of_time=0))

    def _restore(self) -> None:
        run, progress = self._setting.run, self._progress
        if folder := collectives.broadcast(newest_sound(run) if self._is_main else None):
            self._state.restore(folder)
            if progress.step > self.total_steps:
                raise UserError(f"The run is at step {progress.step}, past {self.total_steps}.")
            self._reporter.inbox.clear()  # what was logged while setting up is in a row already
            logging.getLogger(__name__).info(f"Resuming from step {progress.step}")
        self._reporter.is_current = True
        if self._is_main:
            metrics.drop_rows_from(run.metrics_file, progress.step)
            if folder or run.step:
                self._reporter.record()
            if len(run.read_record()["attempts"]) > 1:
                with run.updating() as record:
                    record["attempts"][-1]["from_step"] = progress.step

    def _finish(self) -> None:
        """It follows the last checkpoint, so that an extended run is the same as a longer one."""
        self._has_finished = True
        step, progress, evaluator = (
            JobStep(self._progress.step, self._bench),
            self._progress,
            self._evaluator,
        )
        step.is_export = True
        values: dict[str, float] = {}
        with self._evaluating(step):
            if self._saves and step.model is not None:
                dataset = self._feed.fetcher.dataset if self._feed else None
                export(step.model, self._setting.run, getattr(dataset, "tokenizer", None))
            if evaluator and progress.evaluated_at != progress.step:
                values |= evaluator.evaluate("val")
                progress.note_evaluation(values, self._setting.trainer)
            values |= evaluator.evaluate("test") if evaluator else {}
        self._add_to_row(step, values)
        self._checkpointer.wait()
        if self._is_main:
            with self._setting.run.updating() as record:
                record["best"] = progress.best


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

"""What any training loop does between its steps: rows, flags, divergence and interruption."""

import functools
import math
import shlex
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from regkit.engine.checkpointing import Checkpointer
from regkit.engine.flags import ControlFlags, FlagExchange
from regkit.engine.hooks import Hooks
from regkit.engine.metrics import Metrics
from regkit.engine.progress import Progress
from regkit.engine.settings import RunSettings
from regkit.kinds.records import Requests, Step
from regkit.registry.errors import DivergedError
from regkit.runs.folder import record_of
from regkit.runs.metrics import NOT_FINITE_AT, step_at
from regkit.runs.run_json import RunJson
from regkit.runs.text import show_path
from regkit.runtime import collectives, kernels, world
from regkit.runtime.signals import Stopped, listener

_BAD_LOSSES_IN_A_ROW = 8


class Paused(Stopped):
    """Unwinds a job that has reached the rung at which its search compares the trials."""


class BaseLoop:
    def __init__(
        self, settings: RunSettings, metrics: Metrics, checkpointer: Checkpointer, hooks: Hooks
    ) -> None:
        self._settings, self._trainer, self._hooks = settings, settings.trainer, hooks
        self._metrics, self._checkpointer = metrics, checkpointer
        self._progress, self._requests = Progress(), Requests()
        limit = self._trainer.max_time
        self._deadline = math.inf if limit is None else settings.started + limit.total_seconds()
        self._flags = FlagExchange(self._own_flags, settings.layout.processes)
        steps = min(_BAD_LOSSES_IN_A_ROW, settings.total_steps or _BAD_LOSSES_IN_A_ROW)
        self._recent_losses: deque[Sequence[tuple[Any, Any]]] = deque(maxlen=steps)
        self._has_finished = False
        self._result: Any = None
        """What the job has returned."""
        self.current_step: int | None = None
        """Not public. The step under way, or else the last; None until the state is restored."""

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Open the loggers, and enter the hooks' `around_run`."""
        stopped = None
        kernels.check_settings()
        with self._metrics.opened():
            with self._hooks.around_run(self._settings.run):
                try:
                    with self._checkpointer:
                        yield
                except Stopped as request:  # no failure, so the hooks end as they normally do
                    stopped = request
                self._progress.summarise()  # for the hooks to read as they end
                self.record_progress()
            if not stopped or stopped.is_agreed:
                self._metrics.show_timings()
            if stopped:
                raise stopped
            self._progress.row |= self._take_values()  # what was logged after the loop
            self._metrics.conclude(self._progress, self._result)

    def _own_flags(self) -> ControlFlags:
        requests = self._requests
        return ControlFlags(
            requests.skip,
            requests.stop,
            requests.save or self._checkpointer.is_due(self.current_step or 0),
            self._metrics.has_media(),
            bool(self._metrics.means.objects),
            listener.received,
            time.monotonic() >= self._deadline,
        )

    def _take_values(self) -> dict[str, Any]:
        return self._metrics.take_values()

    def _add_to_row(self, step: Step, measured: dict[str, Any]) -> dict[str, Any]:
        kernels.check_settings()
        values, line = self._take_values() | measured, self._settings.timeline
        if values and step.number:
            length = line.epoch_length
            epoch = {"epoch": line.samples(step.number) / length} if length else {}
            values = self._progress.rates | epoch | values
        self._check_row(values)
        if values and self._hooks.read_metrics:
            self._settings.seed_rngs(step.number, "metrics")
            self._hooks.on_metrics(step, values)
            values |= self._metrics.take_values()
        self._progress.row |= values
        return values

    def _check_finite(self, step: Step, with_loss: bool) -> None:
        """Fail a diverged run before an evaluation or a save, which wait for the device anyway."""
        if self._trainer.check_finite and (
            any(collectives.gather(self._metrics.weights.first_bad()))
            or (with_loss and self._has_lasting_bad_loss())
        ):
            self._add_to_row(step, {})  # which fails, and leaves the row that shows it

    def _check_row(self, values: dict[str, Any]) -> None:
        losses = {n: v for n, v in values.items() if n.endswith("/loss") and isinstance(v, float)}
        loss = next((name for name, value in losses.items() if not math.isfinite(value)), None)
        weight = self._metrics.bad_weight
        if not (what := loss or weight):
            return
        may_fail = self._trainer.check_finite and not self._has_finished
        if may_fail and (weight or self._has_lasting_bad_loss()):
            self._diverge(values, what)
        self._metrics.warn_of_not_finite(self._progress, what)

    def _has_lasting_bad_loss(self) -> bool:
        """Return whether each of the latest steps had a loss that is not finite, on some rank.

        A batch without labels has one too, as does an overflow in fp16, and neither does harm.
        """
        own = [
            any(float(weight) and not math.isfinite(loss) for loss, weight in losses)
            for losses in self._recent_losses
        ]
        by_step = zip(*collectives.gather(own), strict=True)
        return len(own) == self._recent_losses.maxlen and all(map(any, by_step))

    def _diverge(self, values: dict[str, Any], what: str) -> NoReturn:
        progress, run = self._progress, self._settings.run
        progress.row |= values
        progress.summary.setdefault(NOT_FINITE_AT, progress.step)
        self._metrics.emit(progress)
        self._metrics.record(progress)
        self._checkpointer.wait()
        # Also a barrier, so that no rank ends before the main one has written all this.
        saved = collectives.gather(record_of(run).checkpoint)[0]
        kept = f"The checkpoint of step {saved} is kept" if saved else "There is no checkpoint"
        raise DivergedError(
            f"The run has diverged: at step {progress.step}, {what} is not finite. {kept}.\n"
            "To stop at the step where that begins, and name the cause: "
            f"regkit resume {shlex.quote(show_path(run.dir))} hooks.nan-guard=true"
        )

    def _interrupt(self, signal: int) -> None:
        self._metrics.emit(self._progress)
        self._checkpointer.wait()
        raise Stopped(signal or None)

    @functools.cached_property
    def _rung(self) -> tuple[str, float]:
        """The metric that a pause waits for, and from which step. All ranks read it together."""
        record, total = record_of(self._settings.run), self._settings.total_steps
        if not ((pause := collectives.broadcast(record.pause)) and total):
            return "", math.inf
        return pause["metric"], step_at(pause["fraction"], total, record.fork)

    def _is_at_rung(self) -> bool:
        progress, total = self._progress, self._settings.total_steps
        if not progress.row or progress.step < self._rung[1] or progress.is_done(total):
            return False
        return collectives.broadcast(isinstance(progress.row.get(self._rung[0]), int | float))

    def _pause_at_rung(self) -> NoReturn:
        """Record the rung's metric, and pause. Call this once the step's save has started."""
        progress, metric = self._progress, self._rung[0]
        row = progress.row
        self._metrics.emit(progress)
        self._checkpointer.wait()
        if world.current().rank == 0:
            RunJson(self._settings.run.dir).add_rung(progress.step, metric, row[metric])
        raise Paused(None)

    def record_progress(self) -> None:
        """Not public. Write the step and the summary to run.json, once they have been restored."""
        if self.current_step is not None:
            self._metrics.record(self._progress)

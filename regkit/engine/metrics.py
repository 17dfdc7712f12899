"""Collects a row of metrics from the ranks, and hands it to the loggers and to run.json."""

import logging
import math
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from regkit.config import scalars
from regkit.config.secrets import redact
from regkit.config.tree import Tree, walk
from regkit.debug import timing
from regkit.debug.timing import Tally
from regkit.engine.divergence import WeightWatch
from regkit.engine.exact.metric_objects import is_logged
from regkit.engine.holdings import holdings_of
from regkit.engine.means import WeightedMeans, differing_names, in_fixed_order, means_of
from regkit.engine.progress import Progress
from regkit.kinds.logged import Image, OfBatch, collecting
from regkit.runs.folder import RunFolder
from regkit.runs.metrics import NOT_FINITE_AT, to_json_values
from regkit.runs.run_json import RunJson
from regkit.runtime import collectives, world
from regkit.runtime.logs import FILE_ONLY
from regkit.runtime.patching import patched
from regkit.runtime.signals import Stopped
from regkit.weights.shards import size_of
from regkit.weights.task_weights import TaskWeights

_RECORD_EVERY_SECONDS = 5
_log = logging.getLogger(__name__)


class Metrics:
    def __init__(
        self,
        run: RunFolder,
        loggers: list[Any],
        is_timed: bool,
        held_parameters: int = 0,
        is_exact: bool = False,
    ) -> None:
        self.means, self.is_timed = WeightedMeans(is_exact), is_timed
        self._run, self._loggers, self._held_parameters = run, loggers, held_parameters
        self._logged: list[tuple[str, Any]] = []
        """What `regkit.log` has received, and `_take_logged` has yet to sort."""
        self._media: dict[str, tuple[tuple[float, ...], str | Image]] = {}
        """The logged text and images, each with its precedence over another rank's."""
        self._disputed: set[str] = set()
        self._objects: dict[int, Any] = {}
        self._timings: defaultdict[str, Tally] = defaultdict(Tally)
        self._counts: dict[str, int] = {}
        self.weights = WeightWatch()
        self.bad_weight: str | None = None
        """The first weight on any rank that is not finite, as of the latest row."""
        self._is_main = world.current().rank == 0
        self._precedence: tuple[float, ...] = math.inf, -world.current().rank
        self._recorded_at = time.monotonic()

    @contextmanager
    def opened(self) -> Iterator[None]:
        status = "failed"
        with ExitStack() as stack:
            self._logged = stack.enter_context(collecting())
            for logger in self._loggers:
                if hasattr(logger, "open"):
                    with patched(sys, "argv", list(map(redact, sys.argv))):  # trackers record it
                        logger.open(self._run)
                if hasattr(logger, "close"):
                    stack.callback(lambda logger=logger: logger.close(status))  # type: ignore[misc]
            try:
                yield
                status = "finished"
            except (Stopped, KeyboardInterrupt):
                status = "stopped"
                raise

    def start(self, progress: Progress, was_resumed: bool) -> None:
        if was_resumed:
            self._logged.clear()  # what was logged while setting up is in a row already
        if self._is_main and (was_resumed or self._run.step):  # run.json may be ahead
            self.record(progress)
        progress.summary |= self._counts

    def count_parameters(self, model: nn.Module | None, modules: list[nn.Module]) -> None:
        if model is not None:
            trained = [model, *(each for each in modules if isinstance(each, TaskWeights))]
            self._counts = _count_parameters(nn.ModuleList(trained), self._held_parameters)

    def watch_weights(self, modules: list[nn.Module], optimized: list[Tensor]) -> None:
        """Watch the weights. Call this after a restore, since they may hold anything before it."""
        self.weights = WeightWatch(modules, optimized)

    def warn_of_not_finite(self, progress: Progress, what: str) -> None:
        """Warn at the first such row of a run that goes on, and put its step in the summary."""
        if NOT_FINITE_AT in progress.summary:
            return
        progress.summary[NOT_FINITE_AT] = progress.step
        if self._is_main:
            _log.warning(
                f"In the row of step {progress.step}, {what} is not finite. "
                "hooks.nan-guard=true stops at the step where that begins, and names the cause."
            )
        self.record(progress)

    def find_logged_objects(self, parts: Iterable[Any]) -> None:
        """Find the restored metric objects that an earlier attempt has logged."""
        held = (each for part in parts for each in holdings_of("", part).values())
        self._objects |= {id(each): each for each in held if is_logged(each)}

    def reset_objects(self, of_other_ranks: Iterable[Any]) -> None:
        """Reset the metric objects of training, so that they cover one logged step."""
        self._objects |= {id(e): e for e in (*self.means.objects.values(), *of_other_ranks)}
        self.means.objects.clear()  # so a row has only those that its own step returns
        for each in self._objects.values():
            each.reset()

    def has_media(self) -> bool:
        """Return whether this rank has logged text or an image, which makes a row at once."""
        self._take_logged()
        return bool(self._media)

    def take_values(self) -> dict[str, Any]:
        """Return and reset all ranks' means, text and images. The lowest rank's media win."""
        self._take_logged()
        own = self.means.take(), self._media, self.weights.first_bad()
        sums, media, bad_weights = zip(*collectives.gather(own), strict=True)
        self._media, self.bad_weight = {}, next(filter(None, bad_weights), None)
        ranked = sorted((pair for own in media for pair in own.items()), key=lambda p: p[1][0])
        values = means_of(sums) | {name: value for name, (_, value) in ranked}
        if not self.means.is_exact:
            return values
        self._warn_of_differing(differing_names(sums))
        return in_fixed_order(values)

    def _warn_of_differing(self, names: list[str]) -> None:
        new = {name for name in names if not name.startswith(timing.PREFIX)} - self._disputed
        self._disputed |= new
        if new and self._is_main:
            _log.warning(
                f"The ranks log different values for {', '.join(sorted(new)[:6])}, so that mean "
                "depends on the number of processes despite trainer.exact. Log it for each batch."
            )

    def _take_logged(self) -> None:
        for name, value in self._logged:
            add, precedence = self.means.add_shared, self._precedence
            if isinstance(value, OfBatch):
                add, precedence, value = self.means.add, value.order, value.value
            if isinstance(value, str | Image):
                if precedence >= self._media.get(name, ((),))[0]:
                    self._media[name] = (
                        precedence,
                        redact(value) if isinstance(value, str) else value,
                    )
            else:
                add(name, value)
                if self.is_timed and name.startswith(timing.PREFIX):
                    self._timings[name.removeprefix(timing.PREFIX)].add(float(value))
        self._logged.clear()

    def emit(self, progress: Progress) -> None:
        """Send the pending row, if there is one, to the loggers."""
        if not progress.row:
            return
        progress.summarise()
        row, progress.row = progress.row, {}
        for logger in self._loggers:
            logger.log(progress.step, dict(row))
        if time.monotonic() - self._recorded_at > _RECORD_EVERY_SECONDS:
            self.record(progress)

    def conclude(self, progress: Progress, result: Any) -> None:
        """Emit the last row, and record the job's result."""
        self.emit(progress)
        progress.summary |= _summary_from(result)
        self.record(progress)  # for the loggers to read as they close
        if self._is_main and (step := progress.summary.get(NOT_FINITE_AT)) is not None:
            _log.warning(f"This run had a loss or weights that were not finite at step {step}.")

    def show_timings(self) -> None:
        if not self.is_timed:
            return
        self._take_logged()
        rows = timing.summarise(collectives.gather(dict(self._timings)))
        if self._is_main and rows:
            _log.info(timing.show(rows))
            RunJson(self._run.dir).set_timing(rows)

    def record(self, progress: Progress) -> None:
        if not self._is_main:
            return
        summary = to_json_values(progress.summary)
        _log.info(f"step {progress.step} {summary}", extra=FILE_ONLY)
        RunJson(self._run.dir).set_progress(progress.step, summary)
        self._recorded_at = time.monotonic()


def _summary_from(result: Any) -> dict[str, Any]:
    """Turn what the job has returned into values for the run's summary."""
    if result is None:
        return {}
    summary = {}
    for name, value in result.items() if isinstance(result, Mapping) else [("result", result)]:
        try:
            summary[str(name)] = scalars.to_plain(
                value.tolist() if hasattr(value, "tolist") else value
            )
        except scalars.NotPlainError:
            _log.warning(
                f"The job's '{name}' is a {type(value).__name__}; the summary leaves it out."
            )
    for key, text in walk(summary):
        if isinstance(text, str):
            Tree(summary, {}).get(key[:-1])[key[-1]] = redact(text)
    return summary


def _count_parameters(model: nn.Module, held: int) -> dict[str, int]:
    total = held + sum(size_of(parameter) for parameter in model.parameters())
    trainable = sum(size_of(p) for p in model.parameters() if p.requires_grad)
    _log.info(f"Parameters: {total:,} total, {trainable:,} trainable, {total - trainable:,} frozen")
    counts = {"total": total, "trainable": trainable, "frozen": total - trainable}
    return {f"parameters/{name}": count for name, count in counts.items()}

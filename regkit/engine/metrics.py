"""Collects a row of metrics from the ranks, and hands it to the loggers and to run.json."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from regkit.config import scalars
from regkit.config.secrets import redact
from regkit.debug import timing
from regkit.debug.timing import Tally
from regkit.engine.means import WeightedMeans, means_of
from regkit.engine.progress import Progress
from regkit.kinds.logged import Image, collecting
from regkit.runs.folder import RunFolder, updating
from regkit.runs.metrics import to_json_values
from regkit.runtime import collectives, world
from regkit.runtime.logs import FILE_ONLY
from regkit.runtime.signals import Stopped
from regkit.weights.shards import size_of

_RECORD_EVERY_SECONDS = 5
_log = logging.getLogger(__name__)


class Metrics:
    def __init__(self, run: RunFolder, loggers: list[Any], is_timed: bool) -> None:
        self.means, self.is_timed = WeightedMeans(), is_timed
        self._run, self._loggers = run, loggers
        self._logged: list[tuple[str, Any]] = []
        """What `regkit.log` has received, and `_take_logged` has yet to sort."""
        self._media: dict[str, str | Image] = {}
        self._timings: defaultdict[str, Tally] = defaultdict(Tally)
        self._is_main = world.current().rank == 0
        self._recorded_at = time.monotonic()

    @contextmanager
    def opened(self) -> Iterator[None]:
        status = "failed"
        with ExitStack() as stack:
            self._logged = stack.enter_context(collecting())
            for logger in self._loggers:
                if hasattr(logger, "open"):
                    logger.open(self._run)
                if hasattr(logger, "close"):
                    stack.callback(lambda logger=logger: logger.close(status))  # type: ignore[misc]
            try:
                yield
                status = "finished"
            except (Stopped, KeyboardInterrupt):
                status = "stopped"
                raise

    def start(self, progress: Progress, model: nn.Module | None, was_resumed: bool) -> None:
        if was_resumed:
            self._logged.clear()  # what was logged while setting up is in a row already
        if self._is_main and (was_resumed or self._run.step):  # run.json may be ahead
            self.record(progress)
        if model is not None:
            progress.summary |= _count_parameters(model)

    def reset_objects(self) -> None:
        """No checkpoint holds the metric objects, so in training they cover one logged step."""
        for each in self.means.objects.values():
            each.reset()

    def has_media(self) -> bool:
        """Whether text or an image has been logged on this rank, which makes a row at once."""
        self._take_logged()
        return bool(self._media)

    def take_values(self) -> dict[str, Any]:
        """All ranks' means since the last row, and their text and images; the lowest rank's win."""
        self._take_logged()
        sums, media = zip(*collectives.gather((self.means.take(), self._media)), strict=True)
        self._media = {}
        return means_of(sums) | {name: v for each in reversed(media) for name, v in each.items()}

    def _take_logged(self) -> None:
        for name, value in self._logged:
            if isinstance(value, str | Image):
                self._media[name] = redact(value) if isinstance(value, str) else value
            else:
                self.means.add(name, value)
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
        """Emit the last row, with what was logged after the loop, and record the job's result."""
        progress.row |= self.take_values()
        self.emit(progress)
        progress.summary |= _summary_from(result)
        self.record(progress)  # for the loggers to read as they close

    def show_timings(self) -> None:
        if not self.is_timed:
            return
        self._take_logged()
        rows = timing.summarise(collectives.gather(dict(self._timings)))
        if self._is_main and rows:
            _log.info(timing.show(rows))
            with updating(self._run) as record:
                record["timing"] = rows

    def record(self, progress: Progress) -> None:
        if not self._is_main:
            return
        summary = to_json_values(progress.summary)
        _log.info(f"step {progress.step} {summary}", extra=FILE_ONLY)
        with updating(self._run) as record:
            record |= {"step": progress.step, "summary": summary}
        self._recorded_at = time.monotonic()


def _summary_from(result: Any) -> dict[str, Any]:
    """A job may return values for the run's summary."""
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
    return summary


def _count_parameters(model: nn.Module) -> dict[str, int]:
    total = sum(size_of(parameter) for parameter in model.parameters())
    trainable = sum(size_of(p) for p in model.parameters() if p.requires_grad)
    _log.info(f"Parameters: {total:,} total, {trainable:,} trainable, {total - trainable:,} frozen")
    counts = {"total": total, "trainable": trainable, "frozen": total - trainable}
    return {f"parameters/{name}": count for name, count in counts.items()}

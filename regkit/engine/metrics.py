"""Gathers a row of metrics from the ranks, and hands it to the loggers and to run.json."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from regkit.config.secrets import redact
from regkit.debug import timing, timing_table
from regkit.debug.timing_table import Tally
from regkit.engine.means import WeightedMeans, means_of
from regkit.engine.progress import Progress
from regkit.kinds.logged import Image, collecting
from regkit.runs.folder import RunFolder, updating
from regkit.runs.metrics import to_json_values
from regkit.runtime import collectives, world
from regkit.runtime.logs import FILE_ONLY
from regkit.runtime.signals import Stopped

_RECORD_EVERY_SECONDS = 5


class Metrics:
    def __init__(self, run: RunFolder, loggers: list[Any], is_timed: bool) -> None:
        self.run, self.loggers = run, loggers
        self.means, self.progress = WeightedMeans(), Progress()
        self.media: dict[str, str | Image] = {}
        self.inbox: list[tuple[str, Any]] = []
        self.timings: defaultdict[str, Tally] | None = defaultdict(Tally) if is_timed else None
        self.is_current = False
        """False until a checkpoint has been restored, as `progress` says nothing before."""
        self._is_main, self._is_shared = world.current().rank == 0, world.current().size > 1
        self._recorded_at = time.monotonic()

    @contextmanager
    def opened(self) -> Iterator[None]:
        status = "failed"
        with ExitStack() as stack:
            self.inbox = stack.enter_context(collecting())
            for logger in self.loggers:
                if hasattr(logger, "open"):
                    logger.open(self.run)
                if hasattr(logger, "close"):
                    stack.callback(lambda logger=logger: logger.close(status))  # type: ignore[misc]
            try:
                yield
                status = "finished"
            except (Stopped, KeyboardInterrupt):
                status = "stopped"
                raise

    def sort_inbox(self) -> None:
        """Take in what `regkit.log` has received."""
        for name, value in self.inbox:
            if isinstance(value, str | Image):
                self.media[name] = redact(value) if isinstance(value, str) else value
            else:
                self.means.add(name, value)
                if self.timings is not None and name.startswith(timing.PREFIX):
                    self.timings[name.removeprefix(timing.PREFIX)].add(float(value))
        self.inbox.clear()

    def take_values(self) -> dict[str, Any]:
        """The means since the last row, and the text and images; the lowest rank's win."""
        self.sort_inbox()
        own = self.means.take(), self.media
        sums, media = zip(*collectives.gather(own) if self._is_shared else [own], strict=True)
        self.media = {}
        return means_of(sums) | {name: v for each in reversed(media) for name, v in each.items()}

    def emit(self) -> None:
        progress = self.progress
        row, progress.row = progress.row, {}
        if not row:
            return
        self._summarise(row)
        for logger in self.loggers:
            logger.log(progress.step, dict(row))
        if self._is_main and time.monotonic() - self._recorded_at > _RECORD_EVERY_SECONDS:
            self.record()

    def _summarise(self, row: dict[str, Any]) -> None:
        self.progress.summary |= {n: v for n, v in row.items() if not isinstance(v, str | Image)}

    def record_row(self) -> None:
        """For the hooks to read as they end. The row itself waits for what they may add."""
        self._summarise(self.progress.row)
        self.record()

    def conclude(self, result: dict[str, Any]) -> None:
        """The last row, with whatever the job and the hooks logged after the loop."""
        self.progress.row |= self.take_values()
        self.emit()
        self.progress.summary |= result
        self.record()  # for the loggers to read as they close

    def show_timings(self) -> None:
        if self.timings is None:
            return
        self.sort_inbox()
        rows = timing_table.summarise(collectives.gather(dict(self.timings)))
        if self._is_main and rows:
            logging.getLogger(__name__).info(timing_table.show(rows))
            with updating(self.run) as record:
                record["timing"] = rows

    def record(self) -> None:
        if not (self._is_main and self.is_current):
            return
        step, summary = self.progress.step, to_json_values(self.progress.summary)
        logging.getLogger(__name__).info(f"step {step} {summary}", extra=FILE_ONLY)
        with updating(self.run) as record:
            record |= {"step": step, "summary": summary}
        self._recorded_at = time.monotonic()

"""How a run's steps map to epochs and to its schedule, and `regkit.progress()`."""

import functools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction

_EPOCHS = re.compile(r"\s*(\d+(?:\.\d+)?)\s*epochs?\s*")


@functools.cache
def epochs_in(text: str) -> Fraction | int:
    if not (match := _EPOCHS.fullmatch(text)) or not (epochs := Fraction(match[1])):
        raise ValueError("Expected a number of steps, or of epochs as in 2epochs")
    return epochs if epochs % 1 else int(epochs)  # which is quicker, and it is used in each step


@dataclass(frozen=True)
class Timeline:
    total_steps: int = 0
    batch_size: int = 1
    epoch_length: int | None = None
    """The samples in data.train, if it has a length. Under `trainer.batch_tokens`, this and
    `batch_size` count steps in place of samples."""
    scheduler_interval: str = "step"
    data_offset: int = 0
    """Added to a step, it gives the batches read so far. A fork may have changed their size."""
    schedule_start: int = 0
    """The steps before the scheduler's first, in a fork that has a new one."""
    counts_epochs: bool = False
    """The run's length or its schedule is in epochs, so `epoch_length` decides the result."""
    checks_schedule: bool = True

    def samples(self, steps_done: int) -> int:
        return max(0, steps_done + self.data_offset) * self.batch_size

    def whole_epochs(self, steps_done: int) -> int | None:
        return self.samples(steps_done) // self.epoch_length if self.epoch_length else None

    def completes(self, step: int, interval: int | str) -> bool:
        """Return whether a multiple of the interval (steps, or `2epochs`) ends in this step."""
        if isinstance(interval, int):
            return step % interval == 0
        return (
            self.samples(step) % (epochs_in(interval) * (self.epoch_length or 1)) < self.batch_size
        )

    def schedule_count(self, steps_done: int) -> int:
        """Return how often the schedulers have advanced."""
        if self.scheduler_interval == "step":
            return steps_done - self.schedule_start
        return (self.whole_epochs(steps_done) or 0) - (self.whole_epochs(self.schedule_start) or 0)

    @property
    def schedule_length(self) -> int:
        """The number of rates that the run uses."""
        return max(0, self.schedule_count(self.total_steps - 1) + 1) if self.total_steps else 0

    @property
    def steps_per_epoch(self) -> int | None:
        return self.epoch_length and math.ceil(self.epoch_length / self.batch_size)


@dataclass(frozen=True)
class RunProgress:
    """What `regkit.progress()` returns."""

    step: int
    """From 1. In a dataset, the step that the sample is loaded for."""
    total_steps: int | None
    """None outside a run, and while the datasets are built."""
    fraction: float
    """Of the steps, those that were completed before this one."""
    epoch: int | None
    """The whole epochs that were completed before this step. None for a stream with no length."""
    ends_epoch: bool = False
    """This step completes an epoch."""


@dataclass(slots=True)
class _Now:
    timeline: Timeline | None = None
    step: int = 1


now = _Now()
"""The loop sets `step`. So does a reader, which in a loader worker is ahead of the loop."""


def progress() -> RunProgress:
    """Return the run's position. An evaluation has the step before it, and a constructor step 1."""
    line, step = now.timeline, max(1, now.step)
    if line is None:
        return RunProgress(1, None, 0.0, 0)
    fraction = (step - 1) / max(1, line.total_steps)
    epoch = line.whole_epochs(step - 1)
    return RunProgress(step, line.total_steps, fraction, epoch, line.whole_epochs(step) != epoch)


def loading_batch(number: int) -> None:
    """Set the step that `progress()` reports from a training batch's number, counted from 0."""
    if now.timeline:
        now.step = number + 1 - now.timeline.data_offset


@contextmanager
def at(timeline: Timeline | None, step: int = 1) -> Iterator[None]:
    before = now.timeline, now.step
    now.timeline, now.step = timeline, step
    try:
        yield
    finally:
        now.timeline, now.step = before

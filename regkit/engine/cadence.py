"""Decides, the same on every rank, what happens after a step."""

import time
from datetime import timedelta
from typing import NamedTuple

from regkit.engine.settings import RunSettings
from regkit.kinds.records import Step
from regkit.runtime import collectives
from regkit.runtime.signals import listener


class Wishes(NamedTuple):
    stop: int
    save: int
    log: int
    signal: int
    out_of_time: int


class Cadence:
    def __init__(self, settings: RunSettings, epoch_length: int | None) -> None:
        self.trainer, self.epoch_length = settings.trainer, epoch_length
        self._is_shared = settings.layout.processes > 1
        limit, every = self.trainer.max_time, self.trainer.checkpoint_every
        self._deadline = (
            settings.started + limit.total_seconds() if limit is not None else float("inf")
        )
        self._save_steps = every if isinstance(every, int) else None
        self._save_seconds = every.total_seconds() if isinstance(every, timedelta) else float("inf")
        self.saved()

    def saved(self) -> None:
        self._next_save = time.monotonic() + self._save_seconds

    def evaluates(self, step: int) -> bool:
        if self.trainer.eval_every:
            return step % self.trainer.eval_every == 0
        if self.trainer.epochs and self.epoch_length:  # at the step that completes an epoch
            return step * self.trainer.batch_size % self.epoch_length < self.trainer.batch_size
        return False

    def measures(self, step: int) -> bool:
        return step % self.trainer.log_every == 0 or self.evaluates(step)

    def has_news(self) -> bool:
        """Whether this rank knows something that the others cannot work out."""
        return bool(listener.received) or time.monotonic() >= min(self._next_save, self._deadline)

    def agree(self, step: Step, has_media: bool = False, is_quiet: bool = False) -> Wishes:
        """What any rank asked for, or was told by a signal or its clock.

        `is_quiet`: the gradients' message has said that no rank has news.
        """
        if is_quiet:
            return Wishes(
                0, bool(self._save_steps and step.number % self._save_steps == 0), 0, 0, 0
            )
        now = time.monotonic()
        due = now >= self._next_save or (self._save_steps and step.number % self._save_steps == 0)
        own = [
            step._stop,
            bool(step._save or due),
            has_media,
            listener.received,
            now >= self._deadline,
        ]
        return Wishes(*(collectives.all_reduce_max(own) if self._is_shared else own))

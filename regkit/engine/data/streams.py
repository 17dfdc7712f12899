"""Readers of datasets that can only be iterated.

Every rank and worker reads the whole stream and keeps its own share. That is what makes a step's
samples the same for any number of either, and leaves no uneven ends. A dataset that sets
`splits_by_rank` or `splits_by_worker` gives each of those a stream of its own instead.

A stream may split by its own RNG objects at any time, so they are not seeded while it is iterated.
Only one that is made without a seed gets one, once.
"""

import copy
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, NotRequired, TypedDict

from regkit.engine.data.entropy import seeding_new_generators
from regkit.engine.data.fetching import (
    EvalLayout,
    Fetcher,
    Loaded,
    declares,
    fingerprint_of,
    state_of,
)
from regkit.engine.holdings import has_methods
from regkit.kinds import timeline
from regkit.kinds.batch_layout import BatchLayout
from regkit.kinds.logged import collecting
from regkit.registry.errors import UserError
from regkit.runtime import world

HOW_TO_SEED = "If it draws, make its RNG in the constructor with a fixed seed, or use a global one."


class Position(TypedDict):
    """Where a stream was in one step. These keys are checkpoint format."""

    number: int
    before: Any
    after: Any
    """The dataset's state and the number of passes, if it has a `state_dict`."""
    mark: str | None
    """A fingerprint of the step's first and last sample."""
    micro_batch_size: int
    """It decides the seeds, so with another size the fingerprint may differ."""
    total_steps: int
    """What `regkit.progress()` said. An extension changes it."""
    draws: NotRequired[str]
    """A fingerprint of the stream's own RNG objects after the step."""
    edit: NotRequired[str]
    """The path of an attribute that was changed from outside the stream, up to this step."""


def check_ranks_agree(fetcher: Fetcher, first_samples: Iterable[str | None]) -> None:
    if len(set(first_samples) - {None}) > 1 and not declares(fetcher.dataset, "splits_by_rank"):
        raise UserError(
            f"{fetcher.label} yields other samples on each rank, so sharing it out would lose "
            f"some. If it splits itself by rank, set splits_by_rank = True on it. {HOW_TO_SEED}"
        )


def check_workers_agree(fetcher: Fetcher, fingerprints: Iterable[str | None]) -> None:
    if len(set(fingerprints) - {None}) > 1:
        raise UserError(
            f"{fetcher.label} yields other samples in each loader worker, so sharing it out would "
            f"lose some and repeat others. {HOW_TO_SEED} Or let it split itself by "
            "get_worker_info(), and set splits_by_worker = True on it; or use trainer.workers=1."
        )


class _Stream:
    def __init__(self, fetcher: Fetcher) -> None:
        self.fetcher = fetcher
        self.samples: Iterator[Any] | None = None
        self.next_number = self.passes = 0

    def _start(self) -> Iterator[Any]:
        yield from self.fetcher.dataset

    def _take(self, count: int, position: int, *key: int) -> list[Any]:
        self.fetcher.seed(*key)
        if self.samples is None:  # started lazily, so that it happens in the worker
            self.samples = self._start()
        samples: list[Any] = []
        try:
            with seeding_new_generators(*self.fetcher.entropy_key, *key):
                samples.extend(itertools.islice(self.samples, count))
        except Exception as error:
            error.add_note(
                f"while loading sample {position + len(samples)} of {self.fetcher.label}"
            )
            raise
        return samples


class StepStream(_Stream):
    """Reads a training stream. Its passes follow one another without a gap, as epochs do."""

    def __init__(self, fetcher: Fetcher, layout: BatchLayout, rank: int, workers: int) -> None:
        super().__init__(fetcher)
        dataset, self.layout, self.own = fetcher.dataset, layout, layout.positions(rank)
        self.read_by_me = self.own if declares(dataset, "splits_by_rank") else range(layout.count)
        self.shares = max(1, workers) if declares(dataset, "splits_by_worker") else 1
        """How many streams take turns, a step each."""
        self.initial_state = state_of(dataset)
        self.saved: dict[int, Position] = {}
        """Each share's position in the checkpoint."""
        self._has_started = self._has_diverged = False
        self._mark: str | None = None

    def indices(self, number: int) -> Sequence[int]:
        return range(number * self.layout.batch_size, (number + 1) * self.layout.batch_size)

    def start(self, number: int) -> None:
        """Seek to the checkpoint's position in the share that step `number` belongs to."""
        self._has_started, self.next_number = True, number % self.shares
        if (saved := self.saved.get(self.next_number)) is None:
            return
        line = timeline.now.timeline
        with timeline.at(line and replace(line, total_steps=saved["total_steps"])):
            self._find(saved, number)

    def _find(self, saved: Position, number: int) -> None:
        first, last = self.next_number, saved["number"]
        is_unrepeatable = declares(self.fetcher.dataset, "unrepeatable")
        is_comparable = saved["micro_batch_size"] == self.layout.micro_batch_size
        expected = saved["mark"] if is_comparable and not is_unrepeatable else None
        is_first = number == 1 + max(each["number"] for each in self.saved.values())
        log = logging.getLogger(__name__).log if is_first and not world.current().rank else None
        if saved["after"] is not None and expected is None:
            self._seek(last + self.shares, saved["after"])
            return
        if saved["after"] is not None:
            # From one step earlier, which shows whether that state leads to the same samples.
            self._seek(last, saved["before"])
            if self._repeats(saved):
                return
            self.fetcher.generators.rewind()
            self._seek(first, {"dataset": self.initial_state, "passes": 0})
            level, why = logging.WARNING, "loses samples through its load_state_dict"
            why += " (or the state of an RNG)" * bool(saved.get("draws"))
        elif is_unrepeatable:
            self.next_number = last + self.shares
            if log:
                log(logging.WARNING, "data.train is unrepeatable, so it is read anew.")
            return
        else:
            level, why = logging.INFO, "is a stream without state_dict"
        if log:
            count = number * self.layout.batch_size
            log(
                level,
                f"data.train {why}, so it is fast-forwarded by reading {count:,} samples again.",
            )
        self._has_diverged = not self._repeats(saved) and expected is not None

    def _repeats(self, saved: Position) -> bool:
        """Read on through the saved step, and return whether that ends as it did before."""
        fingerprint = self._skip_to(saved["number"] + self.shares)
        draws = self.fetcher.generators.position()
        return fingerprint == saved["mark"] and draws == saved.get("draws", draws)

    def _seek(self, number: int, state: dict[str, Any]) -> None:
        self.next_number, self.passes, self.samples = number, state["passes"], None
        self._set_epoch()
        self.fetcher.dataset.load_state_dict(copy.deepcopy(state["dataset"]))

    def _state(self) -> dict[str, Any] | None:
        state = state_of(self.fetcher.dataset)
        return None if state is None else {"dataset": state, "passes": self.passes}

    def _set_epoch(self) -> None:
        if has_methods(self.fetcher.dataset, "set_epoch"):
            self.fetcher.dataset.set_epoch(self.passes)

    def _start(self) -> Iterator[Any]:
        dataset = self.fetcher.dataset
        is_from_start = self.next_number < self.shares
        yield from self._counted(dataset) if is_from_start else dataset
        while True:
            self.passes += 1
            self._set_epoch()
            samples = iter(dataset)
            first = list(itertools.islice(samples, 1))
            if not first and self.initial_state is not None:  # it does not rewind by itself
                dataset.load_state_dict(copy.deepcopy(self.initial_state))
                self._set_epoch()
                samples = iter(dataset)
                first = list(itertools.islice(samples, 1))
            if not first:
                fix = " A stream that splits by worker needs a shard for each of trainer.workers."
                raise UserError(
                    "data.train has no more samples, and gives none when iterated again. "
                    f"Have __iter__ start over, or train for fewer steps.{fix * (self.shares > 1)}"
                )
            yield from self._counted(itertools.chain(first, samples))

    def _counted(self, samples: Iterable[Any]) -> Iterator[Any]:
        """Yield one whole pass, and refuse a `__len__` that would make epochs of another size."""
        count, line = 0, timeline.now.timeline
        for sample in samples:
            count += 1
            yield sample
        if not (count and line and line.counts_epochs and line.epoch_length):
            return
        is_by_rank = declares(self.fetcher.dataset, "splits_by_rank")
        readers = self.shares * (self.layout.processes if is_by_rank else 1)
        ratio = count * readers / line.epoch_length
        # A reader sees only its own shards, and those may be uneven.
        if not (0.99 <= ratio <= 1.01 if readers == 1 else 0.5 < ratio < 1.9):
            each = f" to each of {readers} readers" * (readers > 1)
            raise UserError(
                f"data.train has a __len__ of {line.epoch_length:,} and yields {count:,} samples"
                f"{each}, so an epoch would not be one pass over it. Have __len__ return the "
                "samples in the whole stream, or count in trainer.steps."
            )

    def _samples_of(self, number: int, position: int) -> list[Any]:
        size = self.layout.micro_batch_size
        first = number * self.layout.batch_size + position * size
        return self._take(size, first, number, position)

    def _read_step(self, number: int, keep: Sequence[int], with_fingerprint: bool) -> list[Any]:
        batches, ends = [], []
        timeline.loading_batch(number)
        for position in self.read_by_me:
            samples = self._samples_of(number, position)
            # Before collate, which may change a sample in place.
            if with_fingerprint and position == self.read_by_me[0]:
                ends.append(fingerprint_of(samples[0]))
            if with_fingerprint and position == self.read_by_me[-1]:
                ends.append(fingerprint_of(samples[-1]))
            if position in keep:
                batches.append(self.fetcher.seeded_collate(samples, number, position))
        self.next_number, self._mark = number + self.shares, "".join(ends)
        return batches

    def _skip_to(self, number: int) -> str | None:
        """Skip to step `number`, and return the fingerprint of the step before it."""
        with collecting():  # what the dataset logs for these steps is, or was, logged elsewhere
            for skipped in range(self.next_number, number, self.shares):
                self._read_step(skipped, (), with_fingerprint=skipped + self.shares == number)
        return self._mark

    def read(self, number: int) -> Loaded:
        if not self._has_started:
            self.start(number)
        previous, size = self._skip_to(number), self.layout.micro_batch_size
        before = self._state()
        loaded = Loaded(self._read_step(number, self.own, with_fingerprint=True), size)
        loaded.position = Position(
            number=number,
            before=before,
            after=self._state(),
            mark=self._mark,
            micro_batch_size=size,
            total_steps=timeline.progress().total_steps or 0,
            draws=self.fetcher.generators.position(),
        )
        loaded.first_sample, loaded.has_diverged = self._mark, self._has_diverged
        loaded.previous_mark = previous if self.shares == 1 else None
        return loaded


class EvalStream(_Stream):
    def __init__(self, fetcher: Fetcher, layout: EvalLayout) -> None:
        super().__init__(fetcher)
        self.layout = layout
        self.first_sample: str | None = None

    def _start(self) -> Iterator[Any]:
        dataset, limit = self.fetcher.dataset, self.layout.limit
        is_shared = declares(dataset, "splits_by_rank") or declares(dataset, "splits_by_worker")
        length = 0
        with suppress(TypeError, NotImplementedError):  # it does not know its length
            length = len(dataset) if limit and not is_shared else 0
        if not limit or limit >= length:
            yield from dataset
            return
        chosen = set(self.layout.chosen(length))
        yield from (sample for index, sample in enumerate(dataset) if index in chosen)

    def read(self, number: int) -> Loaded | None:
        samples: list[Any] = []
        for each in range(self.next_number, number + 1):
            chunk = self.layout.chunk(each)
            with collecting() if each < number else nullcontext():
                samples = self._take(len(chunk), chunk.start, each)
            if samples and self.first_sample is None:
                self.first_sample = fingerprint_of([samples[0], samples[-1]])
        self.next_number = number + 1
        own, loaded = self.layout.share(number, samples)
        if not own:
            return None
        loaded.batches.append(self.fetcher.seeded_collate(own, number))
        loaded.first_sample = self.first_sample
        return loaded

"""Readers of datasets that can only be iterated.

Every rank and worker reads the whole stream and keeps its own share. That is what makes a step's
samples the same for any number of either, and leaves no uneven ends. A dataset that sets
`splits_by_rank` gives each rank a stream of its own instead.
"""

import copy
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from regkit.debug.hashing import fingerprint
from regkit.engine.data.fetching import EvalLayout, Fetcher, Loaded
from regkit.engine.holdings import has_methods
from regkit.kinds.batch_layout import BatchLayout
from regkit.registry.errors import UserError


def splits_by_rank(dataset: Any) -> bool:
    return getattr(dataset, "splits_by_rank", False) is True


def state_of(dataset: Any) -> Any:
    return copy.deepcopy(dataset.state_dict()) if has_methods(dataset, "state_dict") else None


def check_ranks_agree(fetcher: Fetcher, first_samples: Iterable[str | None]) -> None:
    if len(set(first_samples) - {None}) > 1 and not splits_by_rank(fetcher.dataset):
        raise UserError(
            f"{fetcher.label} yields other samples on each rank, so sharing it out would lose "
            "some. If it splits itself by rank, set splits_by_rank = True on it. If it shuffles, "
            "draw from the global generators or give it reseed(seed)."
        )


class _Stream:
    def __init__(self, fetcher: Fetcher) -> None:
        self.fetcher = fetcher
        self.samples: Iterator[Any] | None = None
        self.next_number = 0
        self.first_sample: str | None = None

    def _start(self) -> Iterator[Any]:
        yield from self.fetcher.dataset

    def _take(self, count: int, position: int) -> list[Any]:
        if self.samples is None:  # not before now, so that it happens in the worker
            self.samples = self._start()
        samples: list[Any] = []
        try:
            samples.extend(itertools.islice(self.samples, count))
        except Exception as error:
            error.add_note(
                f"while loading sample {position + len(samples)} of {self.fetcher.label}"
            )
            raise
        if samples and self.first_sample is None:
            self.first_sample = fingerprint(samples[0])
        return samples


class StepStream(_Stream):
    """Passes over the stream follow one another without a gap, as epochs do."""

    def __init__(self, fetcher: Fetcher, layout: BatchLayout, rank: int) -> None:
        super().__init__(fetcher)
        self.layout, self.own = layout, layout.positions(rank)
        self.read_by_me = self.own if splits_by_rank(fetcher.dataset) else range(layout.count)
        self.initial_state = state_of(fetcher.dataset)
        self.passes = 0

    def indices(self, number: int) -> Sequence[int]:
        return range(number * self.layout.batch_size, (number + 1) * self.layout.batch_size)

    def resume(self, steps: int, state: Any) -> None:
        if state is None:
            logging.getLogger(__name__).info(
                f"data.train is a stream without state_dict, so it is fast-forwarded by reading "
                f"{steps * self.layout.batch_size:,} samples again."
            )
            return
        self.next_number, self.passes = steps, state["passes"]
        self._tell_epoch()
        self.fetcher.dataset.load_state_dict(copy.deepcopy(state["dataset"]))

    def _tell_epoch(self) -> None:
        if has_methods(self.fetcher.dataset, "set_epoch"):
            self.fetcher.dataset.set_epoch(self.passes)

    def _start(self) -> Iterator[Any]:
        dataset = self.fetcher.dataset
        yield from dataset
        while True:
            self.passes += 1
            self._tell_epoch()
            samples = iter(dataset)
            first = list(itertools.islice(samples, 1))
            if not first and self.initial_state is not None:  # it does not rewind by itself
                dataset.load_state_dict(copy.deepcopy(self.initial_state))
                self._tell_epoch()
                samples = iter(dataset)
                first = list(itertools.islice(samples, 1))
            if not first:
                raise UserError(
                    "data.train has no more samples, and gives none when iterated again. "
                    "Have __iter__ start over, or train for fewer steps."
                )
            yield from itertools.chain(first, samples)

    def read(self, number: int) -> Loaded:
        size, batches = self.layout.micro_batch_size, []
        for step in range(self.next_number, number + 1):
            for position in self.read_by_me:
                self.fetcher.seed(step, position)
                samples = self._take(size, step * self.layout.batch_size + position * size)
                if step == number and position in self.own:
                    batches.append(self.fetcher.collate(samples))
        self.next_number = number + 1
        state = state_of(self.fetcher.dataset)
        state = None if state is None else {"dataset": state, "passes": self.passes}
        return Loaded(batches, size, stream_state=state, first_sample=self.first_sample)


class EvalStream(_Stream):
    def __init__(self, fetcher: Fetcher, layout: EvalLayout) -> None:
        super().__init__(fetcher)
        self.layout = layout

    def read(self, number: int) -> Loaded | None:
        samples: list[Any] = []
        for each in range(self.next_number, number + 1):
            self.fetcher.seed(each)
            chunk = self.layout.chunk(each)
            samples = self._take(len(chunk), chunk.start)
        self.next_number = number + 1
        own, loaded = self.layout.share(number, samples)
        if not own:
            return None
        loaded.batches.append(self.fetcher.collate(own))
        loaded.first_sample = self.first_sample
        return loaded

"""Takes samples from a dataset under a seed, and joins them into a micro-batch."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch.utils.data import ConcatDataset, IterableDataset, Subset

from regkit.debug.hashing import fingerprint
from regkit.engine.data.generators import HeldGenerators
from regkit.kinds.batch_layout import BatchLayout
from regkit.kinds.logged import collecting, log
from regkit.kinds.timeline import loading_batch
from regkit.registry.errors import UserError
from regkit.runtime.collate import collate
from regkit.runtime.devices import map_tensors
from regkit.runtime.seeding import derive, seed_all


@dataclass(slots=True)
class Loaded:
    """One rank's micro-batches for one step, or one batch of an evaluation."""

    batches: list[Any]
    size: int
    """Samples in each."""
    key: tuple[int, ...] = ()
    """Which batch of an evaluation it is."""
    alone: bool = False
    """The other ranks have no part in this batch."""
    position: Any = None
    """Where a training stream was, as a `streams.Position`."""
    previous_mark: str | None = None
    """The mark of the step before, as this reader saw it while it skipped that step."""
    has_diverged: bool = False
    """On a resume, the stream has not repeated the samples of the checkpoint's step."""
    first_sample: str | None = None
    """A fingerprint of a stream's first sample, for comparing between ranks."""
    logged: list[tuple[str, Any]] = field(default_factory=list)

    def pin_memory(self) -> "Loaded":
        self.batches = map_tensors(lambda tensor: tensor.pin_memory(), self.batches)
        return self


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def length_of(dataset: Any) -> int | None:
    return len(dataset) if hasattr(dataset, "__len__") else None


def _collate_of(dataset: Any) -> Any:
    """`random_split` and `+` wrap a dataset, and pass on none of its methods."""
    if hasattr(dataset, "collate"):
        return dataset.collate
    if isinstance(dataset, Subset):
        return _collate_of(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        first, *others = map(_collate_of, dataset.datasets)
        if len({getattr(each, "__func__", each) for each in (first, *others)}) > 1:
            raise UserError(
                "The parts of a ConcatDataset collate in different ways. Set `collate` on it."
            )
        return first
    return collate


def fingerprint_of(samples: Any) -> str:
    """A fingerprint for comparing readers. What has none is not compared."""
    try:
        return fingerprint(samples)
    except (TypeError, AttributeError, RuntimeError, pickle.PicklingError):
        return ""


def log_again(logged: list[tuple[str, Any]]) -> None:
    """Pass on what was collected, once it is clear that the batch will not be loaded again."""
    for name, value in logged:
        log(name, value)


def show_indices(indices: Sequence[int]) -> str:
    return ", ".join(map(str, indices[:32])) + ", ..." * (len(indices) > 32)


class Fetcher:
    def __init__(self, name: str, dataset: Any, parts: list[Any], seed: int) -> None:
        """`parts` has the dataset and its transforms, as the config built them."""
        self.name, self.dataset, self.base_seed = name, dataset, seed
        self.collate = _collate_of(dataset)
        self.generators = HeldGenerators([*parts, dataset], is_stream(dataset))
        self.worker_batches = 0
        """How many batches have come from loader workers."""
        self.is_repeatable = True
        self.seeds_collate: bool | None = False if self.collate is collate else None
        """Whether a stream's `collate` has made a generator. None before its first call."""
        self.label = f"data.{name.replace('/', '.')}"
        self._may_draw = getattr(dataset, "draws_nothing", False) is not True
        self._fetch_many = getattr(dataset, "__getitems__", None)

    def seed(self, *key: int) -> None:
        """Seed everything that loading the micro-batch with this key may draw from."""
        self.generators.seed(self.base_seed, "held", self.name, *key)
        self._seed_the_rest(key)

    def _seed_the_rest(self, key: Sequence[int]) -> None:
        if self._may_draw:
            seed_all(None, self.base_seed, "load", self.name, *key)
        for number, part in enumerate(self.generators.reseedable):
            part.reseed(derive(self.base_seed, "reseed", self.name, number, *key))

    def seeded_batch(self, indices: Sequence[int], *key: int) -> Any:
        """Load a micro-batch, and do so again if that has made a generator or built data."""
        generators = self.generators
        generators.find_new()
        while True:
            self.seed(*key)
            with collecting() as logged:
                batch = self.batch(indices)
            if generators.undo_lazy_data():
                self._seed_the_rest(key)
                with collecting():
                    self.batch(indices)
                generators.find_new()
            elif not generators.find_new():
                break
        log_again(logged)
        return batch

    def batch(self, indices: Sequence[int]) -> Any:
        samples = self._many(indices) if self._fetch_many else self._singly(indices)
        try:
            return self.collate(samples)
        except Exception as error:
            error.add_note(f"while collating {self._some(indices)}")
            raise

    def _singly(self, indices: Sequence[int]) -> list[Any]:
        dataset, samples = self.dataset, []
        try:
            for index in indices:
                samples.append(dataset[index])
        except Exception as error:
            error.add_note(f"while loading sample {index} of {self.label}")
            raise
        return samples

    def _many(self, indices: Sequence[int]) -> Any:
        assert self._fetch_many
        try:
            return self._fetch_many(list(indices))
        except Exception as error:
            culprit = next((index for index in indices if self._fails(index)), None)
            which = self._some(indices) if culprit is None else f"sample {culprit} of {self.label}"
            error.add_note(f"while loading {which}")
            raise

    def _fails(self, index: int) -> bool:
        assert self._fetch_many
        try:
            self._fetch_many([index])
        except Exception:
            return True
        return False

    def _some(self, indices: Sequence[int]) -> str:
        return f"samples {show_indices(indices)} of {self.label}"


class Reader(Protocol):
    fetcher: Fetcher

    def read(self, number: int) -> Loaded | None:
        """None at the end. Numbers come in rising order, and may skip."""


class StepReader:
    def __init__(self, fetcher: Fetcher, sampler: Any, layout: BatchLayout, rank: int) -> None:
        self.fetcher, self.sampler, self.layout = fetcher, sampler, layout
        self.positions = layout.positions(rank)

    def indices(self, number: int) -> Sequence[int]:
        indices = self.sampler.indices(number)
        indices = indices.tolist() if hasattr(indices, "tolist") else list(indices)
        if len(indices) != self.layout.batch_size:
            raise UserError(
                f"The sampler gave {len(indices)} samples for a step, and trainer.batch_size is "
                f"{self.layout.batch_size}. A constructor argument named batch_size receives it."
            )
        return indices

    def read(self, number: int) -> Loaded:
        loading_batch(number)
        indices, size = self.indices(number), self.layout.micro_batch_size
        batches = []
        for position in self.positions:
            own = indices[position * size : (position + 1) * size]
            batches.append(self.fetcher.seeded_batch(own, number, position))
        return Loaded(batches, size)


@dataclass(frozen=True)
class EvalLayout:
    """Cuts an evaluation into chunks. Each sample goes to one rank, and nothing is padded."""

    chunk_size: int
    limit: int | None
    rank: int
    ranks: int
    together: bool
    """Every rank has a share of each chunk. Otherwise they take turns."""

    @property
    def first_and_stride(self) -> tuple[int, int]:
        return (0, 1) if self.together else (self.rank, self.ranks)

    def chunk(self, number: int, length: int | None = None) -> range:
        ends = ((number + 1) * self.chunk_size, length, self.limit)
        return range(number * self.chunk_size, min(end for end in ends if end is not None))

    def share(self, number: int, chunk: Sequence[Any]) -> tuple[Sequence[Any], Loaded]:
        """This rank's part of a chunk, and the record to put its batch in."""
        alone = self.together and len(chunk) < self.ranks
        if alone:
            chunk = () if self.rank else chunk
        elif self.together:
            start, stop = (len(chunk) * rank // self.ranks for rank in (self.rank, self.rank + 1))
            chunk = chunk[start:stop]
        key = (number, self.rank) if self.together else (number,)
        return chunk, Loaded([], len(chunk), key, alone)


class EvalReader:
    def __init__(self, fetcher: Fetcher, layout: EvalLayout) -> None:
        self.fetcher, self.layout = fetcher, layout

    def read(self, number: int) -> Loaded | None:
        chunk = self.layout.chunk(number, len(self.fetcher.dataset))
        indices, loaded = self.layout.share(number, chunk)
        if not indices:
            return None
        loaded.batches.append(self.fetcher.seeded_batch(indices, *loaded.key))
        return loaded

"""Takes samples from a dataset under a seed, and joins them into a micro-batch."""

import copy
import logging
import pickle
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy
import torch
from torch.utils.data import IterableDataset

from regkit.components.datasets.rows import collate_of
from regkit.components.permutation import shuffled
from regkit.debug.hashing import fingerprint
from regkit.engine.data.generators import HeldGenerators
from regkit.engine.data.watching import Watch, get_member, put_member
from regkit.engine.holdings import has_methods, is_users_code
from regkit.kinds.batch_layout import BatchLayout, TokenLayout
from regkit.kinds.logged import collecting, log
from regkit.kinds.timeline import loading_batch, progress
from regkit.registry.errors import UserError
from regkit.runtime import world
from regkit.runtime.collate import collate
from regkit.runtime.devices import map_tensors
from regkit.runtime.seeding import derive, global_states, seed_all

_CPU = torch.device("cpu")
_HOW_TO_KEEP_DRAWS = (
    "Draw what has to last in the constructor, and shuffle a copy. To keep an RNG's own draws, "
    "give its owner a reseed(seed) that does nothing, and save it in state_dict."
)
_HOW_TO_KEEP_STATE = (
    "Make __getitem__ depend on its index and regkit.progress() alone, or give the dataset "
    "state_dict and load_state_dict. To go on regardless, set unrepeatable = True on it."
)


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
    """The fingerprint of the step before, as this reader saw it while it skipped that step."""
    has_diverged: bool = False
    """On a resume, the stream has not repeated the samples of the checkpoint's step."""
    first_sample: str | None = None
    """A fingerprint of a stream's first sample, for comparing between ranks."""
    logged: list[tuple[str, Any]] = field(default_factory=list)

    def pin_memory(self) -> "Loaded":
        self.batches = map_tensors(_pinned, self.batches)
        return self


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Pin a tensor. torch cannot pin an expanded one, so that is cloned as `to(device)` would."""
    is_expanded = tensor.layout is torch.strided and not tensor.is_nested and 0 in tensor.stride()
    return (tensor.clone() if is_expanded else tensor).pin_memory()


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def declares(dataset: Any, name: str) -> bool:
    return getattr(dataset, name, False) is True


def length_of(dataset: Any) -> int | None:
    return len(dataset) if hasattr(dataset, "__len__") else None


def state_of(dataset: Any) -> Any:
    return copy.deepcopy(dataset.state_dict()) if has_methods(dataset, "state_dict") else None


def fingerprint_of(samples: Any) -> str:
    """Return a fingerprint for comparing readers, or "" if the samples cannot be hashed."""
    try:
        return fingerprint(samples)
    except (TypeError, AttributeError, RuntimeError, pickle.PicklingError):
        return ""


def log_again(logged: list[tuple[str, Any]]) -> None:
    """Log the collected values, once it is clear that the batch will not be loaded again."""
    for name, value in logged:
        log(name, value)


def show_indices(indices: Sequence[int]) -> str:
    return ", ".join(map(str, indices[:32])) + ", ..." * (len(indices) > 32)


@dataclass(slots=True)
class _Read:
    """The outcome of loading a micro-batch once."""

    batch: Any
    logged: list[tuple[str, Any]]
    is_first_use: bool
    """Whether the read has drawn from a generator that was not seeded."""
    generator_states: list[Any]


class Fetcher:
    def __init__(self, name: str, dataset: Any, parts: list[Any], seed: int) -> None:
        """Take as `parts` the dataset and its transforms, as the config built them."""
        self.name, self.dataset, self.base_seed = name, dataset, seed
        self.collate = collate_of(dataset)
        self.generators = HeldGenerators([*parts, dataset])
        share = world.current().rank if declares(dataset, "splits_by_rank") else 0
        self.entropy_key = seed, "entropy", name, share
        """What seeds a stream's RNGs that have no seed of their own."""
        if is_stream(dataset):
            self.generators.seed_unseeded(*self.entropy_key)
        self.worker_batches = 0
        """How many batches have come from loader workers."""
        self.is_repeatable = True
        self.counters: dict[tuple[int, Any], Any] = {}
        """The objects with a number that every read changes, by their id and its name."""
        self.edits: Any = None
        """The run's `DataEdits`, if a part may edit the data."""
        self.label = f"data.{name.replace('/', '.')}"
        self._may_draw = not declares(dataset, "draws_nothing")
        self._fetch_many = getattr(dataset, "__getitems__", None)
        self._reads = 0
        self._has_changing_state = self._has_collated = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"edits": None, "counters": {}}

    def loading(self) -> AbstractContextManager[None]:
        """Wrap a read, so that its changes to the dataset do not count as edits."""
        return self.edits.loading(self.label) if self.edits else nullcontext()

    def seed(self, *key: int) -> None:
        """Seed the global RNGs, and call `reseed`, for the micro-batch with this key."""
        if self._may_draw:
            seed_all(None, self.base_seed, "load", self.name, *key)
        for number, part in enumerate(self.generators.reseedable):
            part.reseed(derive(self.base_seed, "reseed", self.name, number, *key))

    def seeded_batch(self, indices: Sequence[int], *key: int) -> Any:
        """Load a micro-batch whose draws follow from the key alone."""
        generators, load = self.generators, lambda: self.batch(indices)
        generators.find_new()
        self._reads += 1
        is_due = self._reads.bit_count() == 1
        state = state_of(self.dataset) if is_due or self._has_changing_state else None
        before = Watch(self.label, self.dataset) if is_due else None
        if self._reads == 1 and generators:
            # Every process builds its data from the same sample, wherever it starts.
            self._read_until_seeded(self._load_first_sample, (-1,), state)
            self._rewind(state)
        changes = len(generators.changed), len(generators)
        read = self._read_until_seeded(load, key, state)
        if (generators and (is_due or changes != (len(generators.changed), len(generators)))) or (
            before and before.changes() and not declares(self.dataset, "unrepeatable")
        ):
            read = self._repeated(read, load, key, state, before)
        log_again(read.logged)
        return read.batch

    def _load_first_sample(self) -> None:
        with suppress(Exception):  # it is reported once a batch needs that sample
            self.batch([0])

    def _read_until_seeded(self, load: Callable[[], Any], key: Sequence[int], state: Any) -> _Read:
        """Discard each read that is a generator's first use, and keep the data that it built."""
        read = self._read(load, key)
        while read.is_first_use:
            unseeded = self._rewind(state)
            read = self._read(load, key)
            if unseeded and unseeded != fingerprint_of(self.dataset.state_dict()):
                raise self._kept_draws_error()
        return read

    def seeded_collate(self, samples: Sequence[Any], *key: int) -> Any:
        """Collate a stream's samples. Only one reader does, so the stream's RNGs must not move."""
        if self.collate is collate:
            return collate(samples)
        self.generators.find_new()
        if not self._has_collated:
            self._has_collated, spare = True, samples
            with suppress(Exception):
                spare = copy.deepcopy(samples)  # collate may change them in place
            with self.generators.seeded(), collecting() as logged:
                batch = self.collate(samples)
            if not self.generators:
                log_again(logged)
                return batch
            samples = spare
        if not self.generators:
            return self.collate(samples)
        with self.generators.seeded(self.base_seed, "held", self.name, *key, with_unused=True):
            self.seed(*key, -1)
            return self.collate(samples)

    def _read(self, load: Callable[[], Any], key: Sequence[int]) -> _Read:
        generators = self.generators
        if not generators:  # the usual case, which has to be cheap
            self.seed(*key)
            with collecting() as logged:
                batch = load()
            return _Read(batch, logged, generators.find_new(is_used=True), [])
        used = generators.count_used()
        with generators.seeded(self.base_seed, "held", self.name, *key), collecting() as logged:
            self.seed(*key)
            batch, states = load(), generators.states()
        return _Read(batch, logged, generators.count_used() > used, states)

    def _rewind(self, state: Any) -> str | None:
        """Load this `state_dict` if a read has changed it, and return the changed one's hash."""
        if state is None:
            return None
        if (changed := fingerprint_of(self.dataset.state_dict())) == fingerprint_of(state):
            return None
        self._has_changing_state = True
        self.dataset.load_state_dict(copy.deepcopy(state))
        return changed

    def _repeated(
        self,
        first: _Read,
        load: Callable[[], Any],
        key: Sequence[int],
        state: Any,
        before: Watch | None,
    ) -> _Read:
        """Read again, refuse state that a resume would lose, and return the read that counts.

        `before` has the dataset as it was before the first read.
        """
        first_hash, drawn = fingerprint_of(first.batch), global_states(_CPU)
        changed = before.changes() if before else []
        self._rewind(state)
        watch = Watch(self.label, self.dataset)
        second = self._read(load, key)
        if before and (counters := self._find_counters(before, watch)):

            def read_again() -> _Read:
                self._rewind(state)
                for owner, name, value in counters:
                    put_member(owner, name, value)
                return self._read(load, key)

            first = read_again()
            first_hash, drawn = fingerprint_of(first.batch), global_states(_CPU)
            second = read_again()
        repeats = first_hash == fingerprint_of(second.batch)
        if not repeats and (again := watch.changes()):
            raise UserError(
                f"Loading changes {', '.join(again[:3])}, and the same indices then give other "
                "samples, so a resume would change the result. "
                + (_HOW_TO_KEEP_DRAWS if self.generators else _HOW_TO_KEEP_STATE)
            )
        if first.generator_states != second.generator_states:
            raise self._kept_draws_error()
        # The very first read may draw to set something up.
        is_set_up = self._may_draw and self._reads > 1
        is_set_up &= not declares(self.dataset, "unrepeatable")
        has_kept_draws = changed and is_set_up and repeats and drawn != global_states(_CPU)
        if has_kept_draws and before and before.undo():
            # The draws may have a seed of their own, or only choose what a cache drops.
            has_kept_draws = first_hash != fingerprint_of(self._read(load, (*key, -1)).batch)
        if has_kept_draws:
            raise UserError(
                f"Loading keeps random draws in {changed[0]}, so a resume would draw others. "
                "Cache what comes before the random part, or draw in the constructor. To go on "
                "regardless, set unrepeatable = True on the dataset."
            )
        if not repeats and self.is_repeatable:
            self.is_repeatable = False
            logging.getLogger(__name__).warning(
                f"{self.label} gives other samples for the same indices and seeds, so the run "
                "cannot be repeated."
            )
        return first

    def _find_counters(self, before: Watch, since_first: Watch) -> list[tuple[Any, Any, Any]]:
        """Return the numbers that a second read has changed, with their values before the first.

        A cache stays as it is in a second read. One that does not may have numbers that go with it.
        """
        changes = since_first.changed_members()
        if not all(type(get_member(owner, name)) in (int, float) for owner, name, _ in changes):
            return []
        self.counters |= {(id(owner), name): owner for owner, name, _ in changes}
        first = {(id(owner), name): old for owner, name, old in before.changed_members()}
        return [(o, name, first.get((id(o), name), old)) for o, name, old in changes]

    def _kept_draws_error(self) -> UserError:
        return UserError(
            f"{self.label} keeps what it draws from its RNG while loading, so its data would "
            f"depend on the order of loading and change at a resume. {_HOW_TO_KEEP_DRAWS}"
        )

    def batch(self, indices: Sequence[int]) -> Any:
        samples = self.samples(indices)
        try:
            return self.collate(samples)
        except Exception as error:
            error.add_note(f"while collating {self._some(indices)}")
            raise

    def samples(self, indices: Sequence[int]) -> Any:
        return self._many(indices) if self._fetch_many else self._singly(indices)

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
        """Return the batch with this number, or None at the end. Numbers rise, and may skip."""


class StepReader:
    def __init__(self, fetcher: Fetcher, sampler: Any, layout: BatchLayout, rank: int) -> None:
        self.fetcher, self.sampler, self.layout = fetcher, sampler, layout
        self._rank, self._is_by_tokens = rank, isinstance(layout, TokenLayout)
        self._is_checked = not is_users_code(type(sampler))

    def _check_sampler(self) -> None:
        """Refuse a sampler that gives a step other indices after a resume, by trying copies."""
        last = max(1, progress().total_steps or 0) - 1
        dataset = self.fetcher.dataset

        def indices_after(*earlier: int) -> list[int]:
            sampler = self.sampler
            with suppress(Exception):
                sampler = copy.deepcopy(sampler, {id(dataset): dataset})
            for number in earlier:
                sampler.indices(number)
            return list(map(int, sampler.indices(last)))

        try:
            repeats = indices_after() == indices_after(0, last // 2, last)
        except Exception:  # the step that it fails in reports that
            return
        if not repeats:
            raise UserError(
                "data.sampler gives other indices for a step, depending on what it was asked "
                "before, so a resume or loader workers would change the result. Make its RNG "
                "inside indices(step), as in numpy.random.default_rng([seed, step])."
            )

    def indices(self, number: int) -> Sequence[int]:
        edits = self.fetcher.edits  # what the sampler itself caches is no edit
        with edits.read_by_part(self.sampler) if edits else nullcontext():
            indices = self.sampler.indices(number)
        indices = indices.tolist() if hasattr(indices, "tolist") else list(indices)
        if len(indices) != self.layout.batch_size and not self._is_by_tokens:
            raise UserError(
                f"The sampler gave {len(indices)} samples for a step, and trainer.batch_size is "
                f"{self.layout.batch_size}. A constructor argument named batch_size receives it."
            )
        return indices

    def read(self, number: int) -> Loaded:
        loading_batch(number)
        if not self._is_checked:
            self._is_checked = True
            self._check_sampler()
        indices, batches = self.indices(number), []
        layout = self.sampler.cut(indices, self.layout) if self._is_by_tokens else self.layout
        for position in layout.positions(self._rank):
            own = indices[layout.part(position)]
            batches.append(self.fetcher.seeded_batch(own, number, position))
        return Loaded(batches, layout.micro_batch_size)


@dataclass(frozen=True)
class EvalLayout:
    """Cuts an evaluation into chunks. Each sample goes to one rank, and nothing is padded."""

    chunk_size: int
    limit: int | None
    rank: int
    ranks: int
    together: bool
    """Every rank has a share of each chunk. Otherwise they take turns."""
    bounds: Sequence[int] = ()
    """Where each chunk begins and the last one ends, if a token budget has cut them."""

    @property
    def first_and_stride(self) -> tuple[int, int]:
        return (0, 1) if self.together else (self.rank, self.ranks)

    def chunk(self, number: int, length: int | None = None) -> range:
        if self.bounds:
            return (
                range(*self.bounds[number : number + 2])
                if number + 1 < len(self.bounds)
                else range(0)
            )
        ends = ((number + 1) * self.chunk_size, length, self.limit)
        return range(number * self.chunk_size, min(end for end in ends if end is not None))

    def chosen(self, length: int) -> Sequence[int]:
        """Return the indices of the samples that count. The first ones could all be of a class."""
        if self.limit is None or self.limit >= length:
            return range(length)
        bounds = numpy.arange(self.limit + 1) * length // self.limit  # one from each equal part
        offsets = shuffled(numpy.arange(self.limit), length, 0) % numpy.diff(bounds)
        return list((bounds[:-1] + offsets).tolist())

    def share(self, number: int, chunk: Sequence[Any]) -> tuple[Sequence[Any], Loaded]:
        """Return this rank's part of a chunk, and the record to put its batch in."""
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
        self._chosen = layout.chosen(len(fetcher.dataset))

    def read(self, number: int) -> Loaded | None:
        chunk = self.layout.chunk(number, len(self._chosen))
        indices, loaded = self.layout.share(number, self._chosen[chunk.start : chunk.stop])
        if not indices:
            return None
        loaded.batches.append(self.fetcher.seeded_batch(indices, *loaded.key))
        return loaded

"""Finds the RNG objects that a dataset and its transforms hold, and seeds them from a key."""

import itertools
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import BuiltinMethodType, FunctionType
from typing import Any

import numpy
import torch
from numpy.random import BitGenerator, Generator, RandomState
from torch.utils.data import Dataset

from regkit.debug.hashing import fingerprint
from regkit.engine.data.entropy import from_system
from regkit.engine.data.watching import Attributes
from regkit.engine.holdings import (
    LONGEST_CONTAINER,
    has_methods,
    is_scalar,
    is_users_code,
    members,
    names_used_by,
    walk,
)
from regkit.runtime import collectives
from regkit.runtime.seeding import derive

_TYPES = (torch.Generator, Generator, RandomState, BitGenerator, random.Random)
_GLOBAL = (torch.default_generator, numpy.random.rand.__self__, random.random.__self__)  # type: ignore[attr-defined]
_CONTAINERS = (dict, list, tuple)
_MOST_PARTS = 10_000
"""The longest container of datasets, transforms or generators that is searched."""
_MOST_OBJECTS, _MOST_ITEMS, _FEW_ITEMS, _MOST_WATCHED = 20_000, 8192, 8, 32
"""Limits on the other objects, which may be the rows of the data."""


def _is_generator(each: Any) -> bool:
    is_seedable = isinstance(each, _TYPES) and not isinstance(each, random.SystemRandom)
    return is_seedable and not any(each is known for known in _GLOBAL)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif not isinstance(generator, RandomState):
        _bits_of(generator).state = type(_bits_of(generator))(seed).state
    elif isinstance(_bits_of(generator), numpy.random.MT19937):
        generator.seed(seed)
    else:
        generator.set_state(type(_bits_of(generator))(seed).state)


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "_bit_generator", generator)


def _get_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, RandomState):
        return generator.get_state(legacy=False)
    is_torch = isinstance(generator, torch.Generator)
    return generator.get_state() if is_torch else _bits_of(generator).state


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, torch.Generator | RandomState):
        generator.set_state(state)
    else:
        _bits_of(generator).state = state


def _comparable(state: Any) -> Any:
    return state if isinstance(state, tuple) else fingerprint(state)


def _given_seed(generator: Any) -> str:
    """Return a fingerprint of a generator's seed, or "" if the operating system chose it."""
    if isinstance(generator, torch.Generator):
        seed = generator.initial_seed()
        return fingerprint(seed) if seed < 2**32 else ""
    if isinstance(generator, random.Random):
        words = numpy.array(generator.getstate()[1][:-1], numpy.uint32)
        return "" if _is_unseeded(words) else fingerprint(words)
    sequence = _bits_of(generator).seed_seq
    if not isinstance(sequence, numpy.random.SeedSequence):
        return fingerprint(_bits_of(generator).state)
    is_unseeded = isinstance(sequence.entropy, int) and sequence.entropy >= 2**96
    return "" if is_unseeded else fingerprint([sequence.entropy, sequence.spawn_key])


def _is_unseeded(words: Any) -> bool:
    """Return whether this is the state of a new `random.Random()`, which records no seed.

    This undoes the two passes of the Mersenne Twister's `init_by_array`. They repeat a seed's few
    words over the state, while the operating system gives 624 different ones.
    """
    start: Any = RandomState(19650218).get_state()
    places = numpy.arange(len(words), dtype=numpy.uint32)
    first = (words + places)[1:] ^ (words ^ words >> 30)[:-1] * numpy.uint32(1566083941)
    key = first[1:] - (start[1][2:] ^ (first ^ first >> 30)[:-1] * numpy.uint32(1664525))
    return bool(words[0] == 2**31) and len(set(key.tolist())) > 600


def _has_no_seed(generator: Any) -> bool:
    """Return whether an RNG was surely made without a seed. torch's then have a fixed one."""
    if isinstance(generator, random.Random):
        return not _given_seed(generator)
    sequence = getattr(_bits_of(generator), "seed_seq", None)
    entropy = getattr(sequence, "entropy", None)
    return isinstance(entropy, int) and entropy in from_system


def _is_dataset(each: Any) -> bool:
    has_samples = has_methods(each, "__getitem__") or has_methods(each, "__iter__")
    is_own = has_samples and is_users_code(type(each)) and not isinstance(each, _CONTAINERS)
    return is_own or isinstance(each, Dataset)


def _is_part(each: Any) -> bool:
    return callable(each) or _is_dataset(each)


def _first_item(container: Any) -> Any:
    return next(iter(container.values() if isinstance(container, dict) else container), None)


def _holds_parts(row: Any) -> bool:
    held = itertools.islice(walk({"": row}), 64)
    return any(_is_dataset(each) or _is_generator(each) for _, each in held)


def _held_through_code(each: Any) -> dict[str, Any]:
    """Return what an object reaches through its class, or a function through its module."""
    if isinstance(each, BuiltinMethodType):
        return {"__self__": each.__self__} if _is_generator(each.__self__) else {}
    if isinstance(each, FunctionType) and is_users_code(each):
        named = {name: each.__globals__.get(name) for name in names_used_by(each.__code__)}
        named = {n: value for n, value in named.items() if callable(value) or _is_generator(value)}
        return named | {"__defaults__": each.__defaults__, "__kwdefaults__": each.__kwdefaults__}
    return {
        name: value.__func__ if isinstance(value, staticmethod | classmethod) else value
        for base in reversed(type(each).__mro__)
        if is_users_code(base)
        for name, value in vars(base).items()
        if name != "__init__" and (callable(value) or not name.startswith("__"))
    }


def _search(roots: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the roots hold by path, without most of the rows of a large dataset."""
    found: dict[str, Any] = {}
    seen: set[int] = set()
    searched, items_left = itertools.count(), _MOST_ITEMS

    def enters(each: Any) -> bool:
        nonlocal items_left
        if id(each) in seen:
            return False
        if not isinstance(each, _CONTAINERS) or len(each) <= _FEW_ITEMS:
            return _is_part(each) or next(searched) < _MOST_OBJECTS
        items_left -= min(len(each), LONGEST_CONTAINER)
        if len(each) <= LONGEST_CONTAINER:
            return items_left > 0 or _is_part(_first_item(each))
        return _holds_parts(_first_item(each)) if items_left > 0 else _is_dataset(_first_item(each))

    classes: set[type] = set()
    while roots:
        new = {p: each for p, each in walk(roots, enters, _MOST_PARTS) if id(each) not in seen}
        found |= new
        seen.update(map(id, new.values()))
        roots = {}
        for path, each in new.items():
            if type(each) not in classes or isinstance(each, FunctionType | BuiltinMethodType):
                classes.add(type(each))
                roots |= {f"{path}:{n}": value for n, value in _held_through_code(each).items()}
    return found


@dataclass
class _Held:
    generator: Any
    first_state: Any
    """Its state when it was found."""
    is_used: bool
    """Whether a read has made it or drawn from it."""
    is_in_position: bool
    """Whether a stream has to bring it to the same state after a resume."""
    is_late: bool
    """Whether it was made after the dataset was built."""


class HeldGenerators:
    """The RNG objects of one dataset, and its parts that have `reseed`.

    A generator's seeds follow from its path and from the seed that it was built with. Generators
    in an equal state share the first one's seeds, so that they stay in step.
    """

    def __init__(self, parts: list[Any]) -> None:
        self._roots = {str(number): part for number, part in enumerate(parts)}
        self._keys: dict[str, tuple[str, str]] = {}
        self._is_agreed = False
        self._find()

    def __len__(self) -> int:
        return len(self._held)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what was found, since a spawned worker imports classes and modules anew."""
        return {name: vars(self)[name] for name in ("_roots", "_keys", "_is_agreed")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._find()

    def _find(self) -> None:
        self._held: dict[str, _Held] = {}
        self._attributes = Attributes({})
        self.changed: set[str] = set()
        """The attributes and items that `find_new` has seen change."""
        found = _search(self._roots)
        ranks = {path: rank for rank, path in enumerate(found)}

        def depth_first(path: str) -> list[int]:
            return [ranks.get(prefix, 0) for prefix in _prefixes(path)]

        # Stored runs have numbered them in this order.
        paths = sorted((p for p in found if has_methods(found[p], "reseed")), key=depth_first)
        self.reseedable = [found[path] for path in paths]
        self._add(found, is_late=False, is_used=False)

    def _add(self, found: dict[str, Any], is_late: bool, is_used: bool) -> None:
        owners, watched = self._attributes.owners | found, {}
        others = len(self._attributes.owners)
        keys: dict[Any, tuple[str, str]] = {}
        for path, each in found.items():
            if _is_generator(each):
                if has_methods(owner := owners.get(path.rpartition(".")[0]), "reseed"):
                    continue
                state, seed = _get_state(each), _given_seed(each)
                self._held[path] = _Held(each, state, is_used, bool(seed) and not is_used, is_late)
                # A late generator's seed may come from its process, and the batch decides which
                # datasets make theirs at the same time.
                datasets = [p for p in _prefixes(path) if is_late and _is_dataset(owners.get(p))]
                key = path, _seed_attributes(owner) if is_late else seed
                self._keys.setdefault(path, keys.setdefault((_comparable(state), *datasets), key))
            elif _may_gain_generator(each) and (_is_part(each) or others < _MOST_WATCHED):
                watched[path] = each
                others += not _is_part(each)
        self._attributes.remember(watched)

    def seed_unseeded(self, *key: int | str) -> None:
        """Seed, once, each generator that was built without a seed, as a stream needs."""
        for path, held in self._held.items():
            if _has_no_seed(held.generator):
                _seed(held.generator, derive(*key, *self._keys[path]))
                held.first_state, held.is_in_position = _get_state(held.generator), True

    def agree_across_ranks(self) -> None:
        """Take the main rank's seeds, so that `seed + rank` does not make the data depend on it."""
        if not self._is_agreed:
            self._is_agreed = True
            self._keys |= collectives.broadcast(self._keys)

    def find_new(self, is_used: bool = False) -> bool:
        """Add the generators that were made since the last call. Return whether a path is new."""
        if not (changes := self._attributes.changes()):
            return False
        count, owners = len(self), {path: self._attributes.owners[path] for path in changes}
        small = {path: each if _may_gain_generator(each) else None for path, each in owners.items()}
        self._attributes.remember(small)
        held = {f"{p}.{n}": members(owners[p]).get(n) for p in changes for n in changes[p]}
        self.changed.update(held)
        if held := {path: each for path, each in held.items() if not is_scalar(each)}:
            known = {id(each.generator) for each in self._held.values()}
            known.update(map(id, owners.values()))
            found = _search({path: each for path, each in held.items() if id(each) not in known})
            self._add(
                {p: each for p, each in found.items() if id(each) not in known}, True, is_used
            )
        return len(self) > count

    @contextmanager
    def seeded(self, *key: int | str, with_unused: bool = False) -> Iterator[None]:
        """Seed the generators for one read, and then put them back as they were.

        One that no read has drawn from is not seeded, since its first draws may build data.
        """
        with self.restored() as states:
            for path, held in self._held.items():
                if held.is_used or with_unused:
                    _seed(held.generator, derive(*key, *self._keys[path]))
            yield
            for path, held in self._held.items():
                held.is_used = held.is_used or not _has_state(held.generator, states[path])
        self.find_new(is_used=True)

    def count_used(self) -> int:
        return sum(held.is_used for held in self._held.values())

    @contextmanager
    def restored(self) -> Iterator[dict[str, Any]]:
        """Yield the generators' states, and restore them after the block."""
        generators = {path: held.generator for path, held in self._held.items()}
        states = {path: _get_state(each) for path, each in generators.items()}
        try:
            yield states
        finally:
            for path, each in generators.items():
                _set_state(each, states[path])

    def states(self) -> list[Any]:
        return [_comparable(_get_state(held.generator)) for held in self._held.values()]

    def rewind(self) -> None:
        """Put the generators that the constructors made back into their first state."""
        for held in self._held.values():
            if not held.is_late:
                _set_state(held.generator, held.first_state)

    def position(self) -> str:
        """Return a fingerprint of how far a stream has drawn from its generators."""
        self.find_new()
        states = {
            repr(_comparable(_get_state(held.generator)))
            for held in self._held.values()
            if held.is_in_position
            and (held.is_late or not _has_state(held.generator, held.first_state))
        }
        return fingerprint(states) if states else ""


def _has_state(generator: Any, state: Any) -> bool:
    return bool(_comparable(_get_state(generator)) == _comparable(state))


def _prefixes(path: str) -> Iterator[str]:
    return itertools.accumulate(path.split("."), "{}.{}".format)


def _may_gain_generator(each: Any) -> bool:
    if isinstance(each, dict | list):
        return len(each) <= _MOST_WATCHED
    is_code = isinstance(each, type | FunctionType | BuiltinMethodType | tuple)
    is_own = _is_part(each) or is_users_code(type(each))
    return is_own and not is_code and not has_methods(each, "reseed")


def _seed_attributes(owner: Any) -> str:
    named = members(owner).items()
    return fingerprint([value for n, value in named if "seed" in str(n) and type(value) is int])

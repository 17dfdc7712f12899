"""Finds the RNG objects that a dataset and its transforms hold, and seeds them from a key."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import BuiltinMethodType, CellType, CodeType, FunctionType
from typing import Any

import numpy
import torch
from numpy.random import BitGenerator, Generator, RandomState
from torch.utils.data import Dataset

from regkit.debug.hashing import fingerprint
from regkit.engine.data.watching import ABSENT, Attributes
from regkit.engine.holdings import (
    LONGEST_CONTAINER,
    has_methods,
    is_scalar,
    is_users_code,
    members,
    walk,
)
from regkit.runtime import collectives
from regkit.runtime.seeding import derive

_TYPES = (torch.Generator, Generator, RandomState, BitGenerator, random.Random)
_GLOBAL = (torch.default_generator, numpy.random.rand.__self__, random.random.__self__)  # type: ignore[attr-defined]
_CONTAINERS = (dict, list, tuple)
_SETS_STATE = {"seed", "manual_seed", "setstate", "set_state", "bit_generator", "copy", "deepcopy"}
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


def _restorer(generator: Any) -> Callable[[], Any]:
    """Return a function that puts a generator back into its present state."""
    if isinstance(generator, random.Random):
        state = generator.getstate()
        return lambda: generator.setstate(state)
    if isinstance(generator, torch.Generator | RandomState):
        is_torch = isinstance(generator, torch.Generator)
        saved: Any = generator.get_state() if is_torch else generator.get_state(legacy=False)  # type: ignore[call-arg]
        return lambda: generator.set_state(saved)
    bits = _bits_of(generator)
    saved = bits.state
    return lambda: setattr(bits, "state", saved)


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


def _names_in(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *itertools.chain.from_iterable(map(_names_in, inner))]


def _held_through_code(each: Any) -> dict[str, Any]:
    """Return what an object reaches through its class, or a function through its module."""
    if isinstance(each, BuiltinMethodType):
        return {"__self__": each.__self__} if _is_generator(each.__self__) else {}
    if isinstance(each, FunctionType) and is_users_code(each):
        named = {name: each.__globals__.get(name) for name in _names_in(each.__code__)}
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


def _manages_itself(owner: Any, name: str, is_in_stream: bool, is_late: bool) -> bool:
    """Return whether the owner of the generator `name` decides its state.

    Two streams may shuffle alike and keep different samples. Other seeds would move that split.
    """
    if has_methods(owner, "reseed"):
        return True
    if not is_in_stream or owner is None or isinstance(owner, (*_CONTAINERS, CellType)):
        return False
    if not is_users_code(type(owner)):
        return has_methods(owner, "__iter__") or dataclasses.is_dataclass(owner)

    def names_in(method: str) -> list[str]:
        code = getattr(getattr(type(owner), method, None), "__code__", None)
        return _names_in(code) if code else []

    sets_state = not (is_late or _SETS_STATE.isdisjoint(names_in("__iter__")))
    return sets_state or name in names_in("state_dict")


class HeldGenerators:
    """The RNG objects of one dataset, and its parts that have `reseed`.

    A generator's seeds follow from its path and from the seed that it was built with.
    """

    def __init__(self, parts: list[Any], is_stream: bool) -> None:
        self._is_stream = is_stream
        self._roots = {str(number): part for number, part in enumerate(parts)}
        self._given_seeds: dict[str, str] = {}
        self._is_agreed = self._is_left_alone = False
        self._find()
        self._given_seeds = {path: _given_seed(each) for path, each in self._generators.items()}

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what was found, since a spawned worker imports classes and modules anew."""
        kept = "_roots", "_is_stream", "_given_seeds", "_is_agreed", "_is_left_alone"
        return {name: vars(self)[name] for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._find()

    def _find(self) -> None:
        self._generators: dict[str, Any] = {}
        self._as_built: dict[str, Callable[[], Any]] = {}
        self._known: set[str] = set()
        self._filled: set[tuple[str, Any]] = set()
        self._attributes = Attributes({})
        found = _search(self._roots)
        self.holds_iterator = any(isinstance(each, Iterator) for each in found.values())
        ranks = {path: rank for rank, path in enumerate(found)}

        def depth_first(path: str) -> list[int]:
            prefixes = itertools.accumulate(path.split("."), "{}.{}".format)
            return [ranks.get(prefix, 0) for prefix in prefixes]

        # Stored runs have numbered them in this order.
        paths = sorted((p for p in found if has_methods(found[p], "reseed")), key=depth_first)
        self.reseedable = [found[path] for path in paths]
        if not self._is_left_alone:
            self._add(found, is_late=False)

    def _add(self, found: dict[str, Any], is_late: bool) -> None:
        watched, others = {}, len(self._attributes.owners)
        for path, each in found.items():
            if _is_generator(each):
                owner_path, _, name = path.rpartition(".")
                owner = found.get(owner_path, self._attributes.owners.get(owner_path))
                # A stream that makes a generator for each pass chooses that pass's draws.
                is_remade = self._is_stream and path in self._known
                self._known.add(path)
                if not is_remade and not _manages_itself(owner, name, self._is_stream, is_late):
                    self._generators[path] = each
                    self._as_built.setdefault(path, _restorer(each))
                    # The seed of a late one may come from the process that makes it.
                    self._given_seeds.setdefault(path, _seed_attributes(owner))
            elif _may_gain_generator(each) and (_is_part(each) or others < _MOST_WATCHED):
                watched[path] = each
                others += not _is_part(each)
        self._attributes.remember(watched)

    def leave_alone(self) -> None:
        """Seed no generator from now on. Parts that have `reseed` still get their call."""
        self._is_left_alone, self._generators, self._attributes = True, {}, Attributes({})

    def agree_across_ranks(self) -> None:
        """Take the main rank's seeds, so that `seed + rank` does not make the ranks matter."""
        if not self._is_agreed:
            self._is_agreed = True
            self._given_seeds |= collectives.broadcast(self._given_seeds)

    def seed(self, *key: int | str) -> None:
        for path, generator in self._generators.items():
            _seed(generator, derive(*key, path, self._given_seeds[path]))

    def find_new(self) -> bool:
        """Take in the generators that were made since the last call. Return if a path is new."""
        if not (changes := self._attributes.changes()):
            return False
        count, owners = len(self._generators), {p: self._attributes.owners[p] for p in changes}
        small = {path: each if _may_gain_generator(each) else None for path, each in owners.items()}
        self._attributes.remember(small)
        held = {f"{p}.{n}": members(owners[p]).get(n) for p in changes for n in changes[p]}
        if held := {path: each for path, each in held.items() if not is_scalar(each)}:
            known = {id(each) for each in (*self._generators.values(), *owners.values())}
            found = _search({path: each for path, each in held.items() if id(each) not in known})
            self._add({p: each for p, each in found.items() if id(each) not in known}, is_late=True)
        return len(self._generators) > count

    def ignore_new(self) -> None:
        """Leave alone the generators that were made since the last call of `find_new`."""
        before = dict(self._generators)
        self.find_new()
        self._generators = before

    def undo_lazy_data(self) -> bool:
        """Take back what a read has built at first use, as it may have drawn on a generator.

        The generators return to their first state, from which the next read builds the data
        as a hand-written loop would. Return whether there was any.
        """
        changes = self._attributes.changes() if self._generators else {}
        filled = {
            (path, name)
            for path, replaced in changes.items()
            for name, old in replaced.items()
            if (old is None or old is ABSENT) and self._is_data(path, name)
        } - self._filled
        if not filled:
            return False
        self._filled |= filled
        self.put_back({path: changes[path] for path, _ in filled})
        for restore in self._as_built.values():
            restore()
        return True

    def _is_data(self, path: str, name: Any) -> bool:
        owner = self._attributes.owners[path]
        value = None if isinstance(owner, _CONTAINERS) else members(owner).get(name)
        return not (value is None or _is_generator(value) or _is_part(value))

    def replaced_numbers(self) -> dict[str, dict[Any, Any]]:
        """Return the old values of the counters and positions that a read has changed."""
        return {
            path: {name: old for name, old in replaced.items() if self._is_count(path, name)}
            for path, replaced in self._attributes.changes().items()
        }

    def _is_count(self, path: str, name: Any) -> bool:
        owner = self._attributes.owners[path]
        return not isinstance(owner, _CONTAINERS) and type(members(owner).get(name)) is int

    def put_back(self, changes: Mapping[str, Mapping[Any, Any]]) -> None:
        for path, replaced in changes.items():
            for name, old in replaced.items():
                if old is ABSENT:
                    with suppress(AttributeError):
                        delattr(self._attributes.owners[path], name)
                else:
                    setattr(self._attributes.owners[path], name, old)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Leave the generators as they were, since a later run may get the same objects."""
        restorers = list(map(_restorer, self._generators.values()))
        try:
            yield
        finally:
            for restore in restorers:
                restore()


def _may_gain_generator(each: Any) -> bool:
    if isinstance(each, dict | list):
        return len(each) <= _MOST_WATCHED
    is_code = isinstance(each, type | FunctionType | BuiltinMethodType | tuple)
    is_own = _is_part(each) or is_users_code(type(each))
    return is_own and not is_code and not has_methods(each, "reseed")


def _seed_attributes(owner: Any) -> str:
    named = members(owner).items()
    return fingerprint([value for n, value in named if "seed" in str(n) and type(value) is int])

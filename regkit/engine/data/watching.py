"""Notices a change to a dataset's attributes, of which each loader worker has only a copy."""

import functools
import itertools
import logging
import operator
import random
import threading
import zlib
from collections.abc import Callable
from types import MappingProxyType, ModuleType
from typing import Any

import numpy
import torch

from regkit.debug.hashing import fingerprint
from regkit.engine.data.fetching import Loaded, StepReader, mark_of
from regkit.engine.holdings import has_methods, is_users_class
from regkit.kinds.logged import collecting
from regkit.registry.errors import UserError
from regkit.runtime.torch_private.dataloader import version_of

# A check runs in every step, so it looks at a bounded part of a large dataset.
_MOST_OBJECTS, _MOST_ITEMS, _MOST_CHILDREN, _MOST_BYTES = 256, 2048, 16, 2**18
_ABSENT = object()
_NOT_DATA = (logging.Logger, threading.Thread, type, ModuleType, int, float, str)
_Table = tuple[str, Any, dict[Any, Any]]
_Probe = tuple[str, Callable[[], Any], Any]


def _array_checksum(array: Any, most_bytes: int) -> int:
    stride = 1 if array.nbytes <= most_bytes else max(1, 128 * array.size // most_bytes)
    return zlib.crc32((array if stride == 1 else array.flat[::stride]).tobytes())


def _some_rows(frame: Any) -> str:
    strides = tuple(slice(None, None, size // 64 + 1) for size in frame.shape)
    return repr(frame.iloc[strides].to_numpy().tolist())


def _objects_in(label: str, root: Any) -> list[tuple[str, Any]]:
    """The nearest first, through four attributes, and some evenly spread items of a container."""
    found, seen = [(label, root, 4)], {id(root)}
    for path, each, depth in found:
        children: Any = ()
        if isinstance(each, dict | list | tuple):
            places = range(0, len(each), len(each) // _MOST_CHILDREN + 1)
            if isinstance(each, dict):
                children = itertools.islice(
                    each.items(), 0, _MOST_ITEMS * _MOST_CHILDREN, places.step
                )
            else:
                children = ((place, each[place]) for place in places)
        elif depth and not has_methods(each, "to_numpy"):
            children, depth = getattr(each, "__dict__", {}).items(), depth - 1
        for name, child in children:
            is_new = id(child) not in seen and not isinstance(child, _NOT_DATA)
            if is_new and len(found) < _MOST_OBJECTS:
                seen.add(id(child))
                found.append((f"{path}.{name}", child, depth))
    return [(path, each) for path, each, _ in found]


def _probe(value: Any, most_bytes: int = _MOST_BYTES) -> Callable[[], Any] | None:
    """For what changes in place, with no attribute to show it."""
    if isinstance(value, torch.Tensor):
        return functools.partial(version_of, value)
    if isinstance(value, numpy.ndarray) and value.flags.writeable:
        return functools.partial(_array_checksum, value, most_bytes)
    if has_methods(value, "to_numpy") and hasattr(value, "iloc"):
        return functools.partial(_some_rows, value)
    if isinstance(value, list):
        return lambda: (len(value), *map(id, value[:: len(value) // _MOST_ITEMS + 1]))
    if isinstance(value, set) or (isinstance(value, dict) and len(value) > _MOST_ITEMS):
        return value.__len__
    if type(value) is random.Random:
        return value.getstate
    if isinstance(value, numpy.random.Generator):
        return lambda: fingerprint(value.bit_generator.state)
    if isinstance(value, numpy.random.RandomState | torch.Generator):
        return lambda: fingerprint(value.get_state())
    if type(value).__module__ == "multiprocessing.sharedctypes" and hasattr(value, "value"):
        return lambda: value.value
    return None


class Watch:
    """Remembers an object and what it holds, as of now."""

    def __init__(self, label: str, root: Any) -> None:
        self._tables: list[_Table] = []
        self._probes: list[_Probe] = []
        self._alive: list[Any] = []  # or a new item of a list might get an old one's id
        self._class_probes: list[Callable[[], Any]] = []
        objects = _objects_in(label, root)
        arrays = sum(isinstance(each, numpy.ndarray) for _, each in objects)
        for path, each in objects:
            if probe := _probe(each, _MOST_BYTES // max(1, arrays)):
                self._probes.append((path, probe, probe()))
                self._alive += each[:: len(each) // _MOST_ITEMS + 1] if type(each) is list else []
            elif isinstance(each, dict):
                self._tables.append((path, each, dict(each)))
            elif hasattr(each, "__dict__"):
                self._tables.append((path, vars(each), dict(vars(each))))
                if is_users_class(type(each)):
                    self._tables.append((path, vars(type(each)), dict(vars(type(each)))))
                if type(each).__module__ != "builtins":  # for a generator that its class holds
                    shared = ((n, _probe(v)) for n, v in vars(type(each)).items() if n[:2] != "__")
                    probes = [(f"{path}.{n}", each, each()) for n, each in shared if each]
                    self._probes += probes
                    self._class_probes += [each for _, each, _ in probes]

    def refresh(self) -> None:
        """Remembers the same objects anew, which is cheaper than finding them again."""
        self._tables = [(path, table, dict(table)) for path, table, _ in self._tables]
        self._probes = [(path, probe, probe()) for path, probe, _ in self._probes]

    def changes(self) -> dict[str, tuple[Any, Any]]:
        """The old and the new value, by path. Both are None for a change in place."""
        return _changes(self._tables, self._probes)

    def class_changes(self) -> list[str]:
        """The changes that are to a class, which pickle sends by name alone."""
        tables = [each for each in self._tables if isinstance(each[1], MappingProxyType)]
        probes = [each for each in self._probes if each[1] in self._class_probes]
        return list(_changes(tables, probes))

    def edits(self) -> list[str]:
        """The changes that cannot be a cache's: to a public attribute that had a value."""
        changes = self.changes().items()
        was_set = [
            p
            for p, (old, new) in changes
            if old is not _ABSENT and (old is not None or new is None)
        ]
        return [path for path in was_set if "._" not in path]


def _changes(tables: list[_Table], probes: list[_Probe]) -> dict[str, tuple[Any, Any]]:
    found = {path: (None, None) for path, probe, old in probes if probe() != old}
    for path, table, old in tables:
        if len(table) != len(old) or not all(map(operator.is_, table.values(), old.values())):
            pairs = {name: (old.get(name, _ABSENT), new) for name, new in table.items()}
            pairs = {n: pair for n, pair in pairs.items() if not str(n).startswith("__")}
            found |= {f"{path}.{n}": p for n, p in pairs.items() if not _is_equal(*p)}
    return found


def _is_equal(old: Any, new: Any) -> bool:
    is_plain = type(old) is type(new) and isinstance(old, int | float | str)
    return old is new or (is_plain and old == new)


def read_without_state(reader: StepReader, number: int, may_warn: bool) -> Loaded:
    """In a worker: reads a step, and refuses a dataset whose samples depend on earlier reads."""
    dataset, label = reader.fetcher.dataset, reader.fetcher.label
    has_state = has_methods(dataset, "state_dict")
    state, watch = has_state and fingerprint(dataset.state_dict()), Watch(label, dataset)
    loaded = reader.read(number)
    if not ((first := watch.changes()) or may_warn):
        return loaded
    if first and has_state and fingerprint(dataset.state_dict()) != state:
        raise UserError(
            f"Loading changes {next(iter(first))} in a loader worker, where no checkpoint sees "
            "it. Use trainer.workers=0, or make __getitem__ depend on its index alone."
        )
    expected, watch = mark_of(loaded.batches), Watch(label, dataset)
    with collecting():
        is_same = mark_of(reader.read(number).batches) == expected
    second = watch.changes()
    if second and not is_same:
        raise UserError(
            f"Loading changes {', '.join(list(second)[:3])}, and the same indices then give other "
            "samples. Each loader worker has a copy of its own, so the result would depend on "
            "trainer.workers. For an RNG, give the dataset reseed(seed); for anything else, make "
            "__getitem__ depend on its index alone, or use trainer.workers=0."
        )
    if may_warn and not is_same:
        logging.getLogger(__name__).warning(
            f"{label} gives other samples for the same indices and seeds, so the result "
            "depends on trainer.workers and on any resume. If it has an RNG or an iterator of "
            "its own, use the global RNGs, or give it reseed(seed)."
        )
    counters = [
        path for path in first.keys() & second if _grew(*first[path]) and _grew(*second[path])
    ]
    if counters and may_warn:
        logging.getLogger(__name__).warning(
            f"Loading counts up {min(counters)}, and each loader worker counts alone. If the "
            "samples depend on it, the result depends on trainer.workers."
        )
    return loaded


def _grew(old: Any, new: Any) -> bool:
    return isinstance(old, int | float) and isinstance(new, int | float) and new > old

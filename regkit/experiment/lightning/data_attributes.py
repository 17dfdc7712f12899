"""Follows loaders, samplers, datasets and a DataModule, without looking into each sample.

What reading a dataset changes on it is saved too. If any of that is too large or cannot be kept, it
is a cache, and all of it is left out together, since a mask is worthless without its array.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from regkit.debug.hashing import fingerprint
from regkit.engine import holdings
from regkit.engine.attributes import contents
from regkit.engine.attributes.built import Built, keep_original, restore_original
from regkit.engine.attributes.encoding import Entry, UnsavableError
from regkit.experiment.lightning.attributes import (
    LightningAttributes,
    Loaded,
    inherits,
    saves_itself,
)
from regkit.runtime.torch_private.dataloader import version_of

_LARGE, _MOST_WALKED = 2**26, 2048
_CONTAINERS = (list, dict, tuple, deque, defaultdict)


class DataAttributes(LightningAttributes):
    def __init__(self, roots: Mapping[str, Any], closed: Collection[Any], loaded: Loaded) -> None:
        self._first_fields: dict[int, list[Any]] = {}
        """References to the first rows seen, so that no new object reuses one of their ids."""
        self._with_lost: list[Any] = []
        super().__init__(roots, {}, (), (), closed)
        self.loaded = loaded

    def _is_left_out(self, value: Any) -> bool:
        return inherits(value, "Trainer") or super()._is_left_out(value)

    def _enters(self, value: Any, root: str) -> bool:
        if _has_samples(value):
            return False
        return isinstance(value, DataLoader | Sampler) or super()._enters(value, root)

    def _can_be_compared(self, node: Built) -> bool:
        value = node.value
        is_table = _has_samples(value) or contents.is_plain_table(value)
        return is_table or contents.has_data(value) or hasattr(type(value), "iloc")

    def _fingerprint(self, value: Any) -> Any:
        if _has_samples(value):
            fields = _fields(value)
            self._first_fields.setdefault(id(value), fields)
            return hash(tuple(map(id, fields)))
        if isinstance(value, Tensor) and _bytes_of(value) > _LARGE:
            return [version_of(value)]
        if type(value) is numpy.ndarray and value.nbytes > _LARGE:
            return fingerprint(_some_of_each_row(value))
        return super()._fingerprint(value)

    def _content_version(self, value: Any) -> Any:
        is_large_array = type(value) is numpy.ndarray and value.nbytes > _LARGE
        if is_large_array and (_some_of_each_row(value) == value.flat[-1]).mean() > 0.9:
            return fingerprint(value)  # the array is blank, like a cache before it fills
        is_unwalked = _has_samples(value) or type(value) is numpy.ndarray
        return self._fingerprint(value) if is_unwalked else super()._content_version(value)

    def state_dict(self) -> dict[str, Entry]:
        self._record_caches(each for each in self._read() if self._bytes_read(each) > _LARGE)
        self._with_lost, entries = [], None
        while entries is None or self._record_caches(self._with_lost):
            entries = super().state_dict()
        return entries

    def _read(self) -> list[Any]:
        """Return the objects on which reading changes something."""
        kinds = {kind for kind, _ in self.loaded.by_reading}
        return [each.value for each in self.built.values() if each.kind in kinds]

    def _bytes_read(self, owner: Any) -> int:
        own = self._attributes(owner).items()
        return sum(_bytes_of(e) for name, e in own if (type(owner), name) in self.loaded.by_reading)

    def _record_caches(self, owners: Any) -> bool:
        """Record what reading changes on `owners` as caches, and return whether any is new.

        RNGs and counters never count as a cache.
        """
        before, ids = len(self.loaded.caches), set(map(id, owners))
        for node in (each for each in self.built.values() if id(each.value) in ids):
            for name, value in self._attributes(node.value).items():
                first: Any = (node.attributes or {}).get(name)
                is_state = contents.is_rng(value) or (type(first) in (int, float) and first >= 0)
                if (place := (type(node.value), name)) in self.loaded.by_reading and not is_state:
                    self.loaded.caches.add(place)
        return len(self.loaded.caches) > before

    def _is_in_cache(self, node: Built) -> bool:
        holder = node.holder
        if holder is None or not self.loaded.caches:
            return False
        return (type(holder.value), node.attribute) in self.loaded.caches or self._is_in_cache(
            holder
        )

    def _has_new_data(self, node: Built) -> bool:
        return not self._is_in_cache(node) and super()._has_new_data(node)

    def _scan_members(self, scan: Any, node: Built) -> None:
        if not self._is_in_cache(node):
            kept = self._without_caches(node.value, node.attributes or {})
            super()._scan_members(scan, replace(node, attributes=kept))

    def _leave_out(self, scan: Any, holder: Built, name: str, error: UnsavableError) -> None:
        if (type(holder.value), name) in self.loaded.by_reading:
            self._with_lost.append(holder.value)
        super()._leave_out(scan, holder, name, error)

    def _is_rebuilt(self, holder: Built, name: str, error: UnsavableError) -> bool:
        """Return whether a resume rebuilds this, as an open file, or replays it, as an iterator."""
        value = self._attributes(holder.value).get(name)
        was_unset = (holder.attributes or {}).get(name) is None
        return (
            (was_unset and not isinstance(value, Dataset | DataLoader))
            or isinstance(error.value, Iterator)
            or holdings.holds_os_resource(error.value, {})
            or saves_itself(self.roots[holder.root])
            or super()._is_rebuilt(holder, name, error)
        )

    @property
    def holds_iterator(self) -> bool:
        """Return whether the data holds an iterator that outlasts a pass, as `itertools.cycle`."""
        nodes = (each for each in self.built.values() if each.attributes is not None)
        held = [value for node in nodes for value in self._members(node.value).values()]
        iterators = (each for each in (*held, *self.roots.values()) if isinstance(each, Iterator))
        return any(not hasattr(each, "fileno") for each in iterators)

    def load(self, entries: Mapping[str, Entry], roots: Collection[str] | None = None) -> None:
        """Load `entries`, and reset all else to how it was built, since a replay may change it."""
        roots = self.roots if roots is None else roots
        self.copy()  # which finds the caches
        self.reset(roots)
        for node in (e for e in self.built.values() if e.root in roots and e.path not in entries):
            if not self._is_in_cache(node):
                restore_original(node)
        self.load_state_dict(entries, roots)

    def keep_originals(self, paths: Collection[str]) -> None:
        """Copy these tensors, RNGs and tables, so that `load` can reset them."""
        for node in (e for e in self.built.values() if e.path in paths and e.fingerprint):
            keep_original(node)


def _some_of_each_row(array: Any) -> Any:
    return array[(slice(None), *(slice(n // 6, None, n // 3 + 1) for n in array.shape[1:]))]


def _rows(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _is_editable(row: Any) -> bool:
    is_record = type(row) is SimpleNamespace or holdings.is_users_code(type(row))
    return isinstance(row, list | dict) or (is_record and not isinstance(row, tuple))


def _count(value: Any, depth: int = 3) -> int:
    """Estimate the objects in nested containers, by the first of each."""
    if type(value) not in _CONTAINERS or not value or not depth:
        return 1
    return len(value) * _count(next(iter(_rows(value))), depth - 1)


def _has_samples(value: Any) -> bool:
    if type(value) not in _CONTAINERS or not value:
        return False
    first = next(iter(_rows(value)))
    if len(value) > holdings.LONGEST_CONTAINER:
        return not holdings.is_scalar(first)
    return len(value) > 16 and _count(value) > _MOST_WALKED


def _fields(table: Any) -> list[Any]:
    """Return the rows and what they hold, for three levels."""
    found = level = list(_rows(table))
    for _ in range(2):
        if not any(map(_is_editable, level[:64])):
            break
        rows = (row for row in level if not holdings.is_scalar(row) and _is_editable(row))
        level = list(
            itertools.chain.from_iterable(
                _rows(row) if isinstance(row, list | dict) else holdings.attributes_of(row).values()
                for row in rows
            )
        )
        found = found + level
    return found


def _bytes_of(value: Any, depth: int = 3) -> int:
    """Estimate a value's size in bytes. A long container goes by its first item that is set."""
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, _CONTAINERS) and depth:
        items = [each for each in _rows(value) if each is not None]
        if len(items) > 8:
            return len(items) * _bytes_of(items[0], depth - 1)
        return sum(_bytes_of(each, depth - 1) for each in items)
    return len(value) if isinstance(value, bytes | str) else int(getattr(value, "nbytes", 64))

"""Notices edits to a dataset, of which each loader worker has an older copy."""

import itertools
import logging
import operator
import random
import threading
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy
import torch

from regkit.debug.hashing import fingerprint
from regkit.engine.holdings import has_methods, is_users_code, members, walk
from regkit.runtime.torch_private.dataloader import version_of

ABSENT = object()
WHOLE = "(whole)"
"""Stands for an object's content, in place of a member's name."""
# The check runs in every step, so it looks at a bounded part of a large dataset.
_MOST_OBJECTS, MOST_CHILDREN, _MOST_ITEMS, _MOST_BYTES = 256, 16, 2048, 2**16
_NOT_DATA = (logging.Logger, threading.Thread, type, ModuleType)


def _table_of(owner: Any) -> Mapping[Any, Any]:
    is_plain = hasattr(owner, "__dict__") and not isinstance(owner, dict | list)
    return vars(owner) if is_plain else members(owner)


def is_shared_value(owner: Any) -> bool:
    return type(owner).__module__ == "multiprocessing.sharedctypes" and hasattr(owner, "value")


def get_member(owner: Any, name: Any) -> Any:
    return owner.value if is_shared_value(owner) else _table_of(owner).get(name, ABSENT)


def put_member(owner: Any, name: Any, value: Any) -> None:
    """Set an attribute or an item without the user's `__setattr__`. `ABSENT` removes it."""
    if isinstance(owner, dict) or isinstance(getattr(owner, "__dict__", None), dict):
        table = owner if isinstance(owner, dict) else vars(owner)
        if not is_shared_value(owner):
            table.pop(name, None) if value is ABSENT else table.update({name: value})
            return
    if value is not ABSENT:
        setattr(owner, name, value)
    elif name in _table_of(owner):
        delattr(owner, name)


class _LiveMembers:
    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __iter__(self) -> Iterator[Any]:
        return iter(members(self.owner).values())


class Attributes:
    """Remembers which objects the owners hold directly, as attributes or as items."""

    def __init__(self, owners: Mapping[str, Any]) -> None:
        self.owners: dict[str, Any] = {}
        self._views: dict[str, Any] = {}
        self.tables: dict[str, dict[Any, Any]] = {}
        self.remember(owners)

    def remember(self, owners: Mapping[str, Any]) -> None:
        """Add these owners, or record again what they hold. An owner of None holds nothing."""
        for path, owner in owners.items():
            table = _table_of(owner)
            self.owners[path], self.tables[path] = owner, dict(table)
            if isinstance(owner, list):
                self._views[path] = owner
            else:
                is_live = isinstance(owner, dict) or hasattr(owner, "__dict__")
                self._views[path] = table.values() if is_live else _LiveMembers(owner)
        self._values = list(itertools.chain.from_iterable(self._views.values()))

    def changes(self) -> dict[str, dict[Any, Any]]:
        """Return the old value of each member that was replaced, by its owner's path and name."""
        values = list(itertools.chain.from_iterable(self._views.values()))
        if len(values) == len(self._values) and all(map(operator.is_, values, self._values)):
            return {}
        found = {}
        for path, old in self.tables.items():
            new = _table_of(self.owners[path])
            if len(new) != len(old) or not all(map(operator.is_, new.values(), old.values())):
                pairs = {
                    name: (old.get(name, ABSENT), new.get(name, ABSENT)) for name in (*old, *new)
                }
                found[path] = {name: pair[0] for name, pair in pairs.items() if not _is_same(*pair)}
        return found


def _is_same(old: Any, new: Any) -> bool:
    is_plain = type(old) is type(new) and isinstance(old, int | float | str)
    return old is new or (is_plain and old == new)


def _probe(value: Any, most_bytes: int) -> Callable[[], Any] | None:
    """Return a function whose result changes when `value` is edited in place."""
    if isinstance(value, torch.Tensor):
        return lambda: version_of(value)
    if isinstance(value, numpy.ndarray) and value.flags.writeable:
        stride = 1 if value.nbytes <= most_bytes else max(1, 32 * value.size // most_bytes)
        return lambda: fingerprint(value if stride == 1 else value.flat[::stride])
    if has_methods(value, "to_numpy") and hasattr(value, "iloc"):
        strides = tuple(slice(None, None, size // 64 + 1) for size in value.shape)
        return lambda: repr(value.iloc[strides].to_numpy().tolist())
    if isinstance(value, list) and len(value) > _MOST_ITEMS:
        kept = value[:: len(value) // _MOST_ITEMS + 1]  # or a new item might get an old one's id
        return lambda: (len(value), len(kept), *map(id, value[:: len(value) // _MOST_ITEMS + 1]))
    if isinstance(value, set) or (isinstance(value, dict) and len(value) > _MOST_ITEMS):
        return value.__len__
    if isinstance(value, itertools.count):
        return value.__repr__
    if isinstance(value, deque):
        return lambda: (len(value), id(value[-1]) if value else 0)
    if type(value) is random.Random:
        return value.getstate
    if isinstance(value, numpy.random.Generator):
        return lambda: fingerprint(value.bit_generator.state)
    if isinstance(value, numpy.random.RandomState):
        return lambda: fingerprint(value.get_state(legacy=False))
    if isinstance(value, torch.Generator):
        return lambda: fingerprint(value.get_state())
    if is_shared_value(value):
        return lambda: value.value
    return None


def _is_editable(each: Any) -> bool:
    has_members = isinstance(each, dict | list) or hasattr(each, "__dict__")
    return (has_members or is_users_code(type(each))) and not isinstance(each, _NOT_DATA)


def _objects_in(label: str, root: Any, closed: Container[int]) -> Iterator[tuple[str, Any]]:
    """Yield what `root` holds, nearest first, with an even sample of a container's items."""

    def enters(each: Any) -> bool:
        return id(each) not in closed and not has_methods(each, "to_numpy")

    for path, each in walk({label: root}, enters, MOST_CHILDREN):
        if id(each) in closed:
            continue
        yield path, each
        if isinstance(each, dict | list | tuple) and len(each) > MOST_CHILDREN:
            keys: Any = range(len(each))
            keys = list(itertools.islice(each, _MOST_ITEMS)) if isinstance(each, dict) else keys
            for key in keys[:: len(keys) // MOST_CHILDREN + 1]:
                yield from itertools.islice(walk({f"{path}.{key}": each[key]}), 4)


class Watch:
    """Remembers a dataset or a sampler, and what it holds, as of now."""

    def __init__(self, label: str, root: Any, closed: Container[int] = ()) -> None:
        """Record `root`. `closed` has the ids of objects that it may hold but that are not data."""
        objects = dict(itertools.islice(_objects_in(label, root, closed), _MOST_OBJECTS))
        classes = {type(each): path for path, each in reversed(objects.items())}
        classes = {kind: path for kind, path in classes.items() if is_users_code(kind)}
        self._classes = Attributes({path: kind for kind, path in classes.items()})
        shared = {f"{p}.{n}": each for kind, p in classes.items() for n, each in vars(kind).items()}
        self._shared = shared.keys() - objects.keys()
        self.objects = objects | {f"{p}.__class__": kind for kind, p in classes.items()}
        arrays = sum(isinstance(each, numpy.ndarray) for each in objects.values())
        probes = {
            p: _probe(o, _MOST_BYTES // max(1, arrays)) for p, o in (shared | objects).items()
        }
        self._probes = {path: probe for path, probe in probes.items() if probe}
        self.objects |= {path: shared[path] for path in sorted(self._shared & self._probes.keys())}
        self._results = {path: probe() for path, probe in self._probes.items()}
        self._attributes = Attributes(
            {
                path: each
                for path, each in objects.items()
                if not probes[path] and _is_editable(each)
            }
        )

    def refresh(self) -> None:
        """Record the same objects again, which is cheaper than searching for them again."""
        for each in (self._attributes, self._classes):
            changed = {path: each.owners[path] for path in each.changes()}
            # A cache that has grown long is no longer compared item by item.
            long = {p: probe for p, owner in changed.items() if (probe := _probe(owner, 0))}
            self._probes |= long
            each.remember(changed | dict.fromkeys(long))
        self._results = {path: probe() for path, probe in self._probes.items()}

    def _changed_in_place(self) -> list[str]:
        return [path for path, probe in self._probes.items() if probe() != self._results[path]]

    def changes(self, with_caches: bool = True) -> list[str]:
        """Return the paths that have changed. A cache is private, or had no value before."""
        found = self._changed_in_place()
        for attributes in (self._attributes, self._classes):
            for path, replaced in attributes.changes().items():
                is_list = isinstance(attributes.owners[path], list)
                found += [
                    path if is_list else f"{path}.{name}"
                    for name, old in replaced.items()
                    if with_caches or not (old is None or old is ABSENT)
                ]
        paths = dict.fromkeys(found)
        return [p for p in paths if ".__" not in p and (with_caches or "._" not in p)]

    def changed_members(self) -> list[tuple[Any, Any, Any]]:
        """Return each change as an object, a member's name or `WHOLE`, and the old value."""
        found = []
        for path in self._changed_in_place():
            is_value = is_shared_value(owner := self.objects[path])
            found.append(
                (owner, "value", self._results[path]) if is_value else (owner, WHOLE, ABSENT)
            )
        for attributes in (self._attributes, self._classes):
            for path, replaced in attributes.changes().items():
                if isinstance(owner := attributes.owners[path], list):
                    found += [(owner, WHOLE, ABSENT)] * bool(replaced)
                else:
                    found += [(owner, n, old) for n, old in replaced.items() if str(n)[:2] != "__"]
        return found

    def undo(self) -> bool:
        """Put back the attributes and items that were replaced. Return whether that was all."""
        if self._changed_in_place():
            return False
        for path, replaced in self._attributes.changes().items():
            if isinstance(owner := self._attributes.owners[path], list):
                owner[:] = self._attributes.tables[path].values()
            else:
                for name, old in replaced.items():
                    put_member(owner, name, old)
        return not self.changes()

    def class_changes(self) -> list[str]:
        """Return the changes to a class, which pickle sends by its name alone."""
        replaced = {f"{p}.{name}" for p, names in self._classes.changes().items() for name in names}
        return [path for path in self.changes() if path in replaced | self._shared]

"""A config as plain data that remembers where each value was written."""

import copy
import enum
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from regkit.config.limits import WRITTEN, Limits, SizeCounter
from regkit.config.problems import BROKEN, Key, Origin, Problem
from regkit.registry.names import lookup_key

if TYPE_CHECKING:  # comparing two runs needs no Hydra
    from regkit.config.hydra_values import HydraValues

MISSING = "???"
NAME_KEYS = ("_name_", "_target_")
NAMED_MAPPINGS = (("hooks",), ("loggers",))
LISTS_BY_NAME = (("job", "trainer", "callbacks"), ("job", "trainer", "logger"))
"""Hydra projects keep these in mappings, since lists do not merge. A null entry is left out."""
_NOT_UTF8 = re.compile(r"[\ud800-\udfff]")
_REFERENCE = re.compile(r"\$\{\s*(\.*)([\w\-.\[\]]+)\s*\}")


def names_component(value: Any) -> bool:
    return isinstance(value, dict) and any(key in value for key in NAME_KEYS)


def walk(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yield the key and value of every node, parents first."""
    yield key, value
    if isinstance(value, dict | list):
        for name, child in list(value.items() if isinstance(value, dict) else enumerate(value)):
            yield from walk(child, (*key, name))


def split_key(text: str) -> Key:
    return tuple(int(part) if part.isdecimal() else part for part in re.findall(r"[^.\[\]]+", text))


@dataclass
class Tree:
    data: Any
    origins: dict[Key, Origin]
    problems: list[Problem] = field(default_factory=list)
    presets: dict[Key, list[str]] = field(default_factory=dict)
    """The YAML options of the groups that an override named."""
    limits: Limits = WRITTEN
    hydra: "HydraValues | None" = None
    """The values of `${hydra:...}`. Only the tree of a whole experiment has them."""
    environment: dict[str, str] = field(default_factory=dict)
    """The hash that a saved config has of each environment variable that it reads."""

    @classmethod
    def of(cls, value: Any, origin: Origin) -> "Tree":
        """Make a tree from Python values, and report those that YAML cannot hold."""
        tree = cls(None, {(): origin})
        tree.data = tree._plain(value, (), origin)
        return tree

    def _plain(self, value: Any, key: Key, origin: Origin) -> Any:
        self.origins[key] = origin
        if isinstance(value, Mapping):
            return {name: self._plain(child, (*key, name), origin) for name, child in value.items()}
        if isinstance(value, list | tuple):
            return [self._plain(child, (*key, i), origin) for i, child in enumerate(value)]
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, enum.Enum):
            return value.value
        if type(value) is str and _NOT_UTF8.search(value):
            self.report(key, f"{value!a} has bytes that are not UTF-8, so it cannot be saved.")
            return BROKEN
        if value is None or type(value) in (bool, int, float, str):
            return value
        if getattr(value, "shape", None) == ():  # a NumPy scalar
            return value.item()
        self.report(
            key,
            f"A config holds plain values, so that it can be saved; this is {value!r}. "
            "Register it and give its name, or write package.module:Attr.",
        )
        return BROKEN

    def origin(self, key: Key) -> Origin:
        while key not in self.origins:
            key = key[:-1]
        return self.origins[key]

    def report(self, key: Key, message: str) -> None:
        self.problems.append(Problem(key, message, self.origin(key)))

    def get(self, key: Key) -> Any:
        node = self.data
        for part in key:
            if isinstance(node, dict):
                node = node.get(part)
            elif isinstance(node, list) and isinstance(part, int) and part < len(node):
                node = node[part]
            else:
                return None
        return node

    def branch(self, key: Key) -> "Tree":
        origins = {at[len(key) :]: self.origin(at) for at, _ in walk(self.get(key), key)}
        return Tree(copy.deepcopy(self.get(key)), origins)

    def put(self, key: Key, other: "Tree") -> None:
        """Replace the node at `key`, whose parent exists."""
        self.get(key[:-1])[key[-1]] = other.data
        self.origins.update({(*key, *at): origin for at, origin in other.origins.items()})

    def merge(self, key: Key, other: "Tree") -> None:
        """Merge `other` in at `key`. As in Hydra, mappings merge by key; the rest replaces."""
        if key in NAMED_MAPPINGS:
            other = _as_named_mapping(other)
        if not isinstance(other.data, dict) or self.open_node(key) is None:
            if other.data != MISSING or self.get(key) is None:
                self.put(key, other)
            return
        if names_component(other.data):
            self.origins[key] = other.origin(())
            for name_key in set(NAME_KEYS) - other.data.keys():
                self.get(key).pop(name_key, None)
        for name in other.data:
            self.merge((*key, self.spelling(key, name)), other.branch((name,)))

    def spelling(self, parent: Key, name: str | int) -> str | int:
        """Return the existing entry's spelling of `name`: `early_stop` finds `early-stop`."""
        if parent in NAMED_MAPPINGS and isinstance(entries := self.get(parent), dict):
            same = (old for old in entries if lookup_key(str(old)) == lookup_key(str(name)))
            return next(same, name)
        return name

    def open_node(self, key: Key) -> dict[Any, Any] | None:
        """Return the mapping at `key`, first expanding a bare name or a reference to a mapping."""
        node = self.get(key)
        if isinstance(node, str) and node != MISSING:
            target = self.reference_at(key) if _REFERENCE.fullmatch(node) else None
            if target is not None and isinstance(self.get(target), dict):
                self.put(key, self.branch(target))
                SizeCounter(self.limits, "interpolations").add_all(self.origin(key), self.data)
            elif key[0] not in ("vars", "trainer"):
                self.put(key, Tree.of({"_name_": node}, self.origin(key)))
        node = self.get(key)
        return node if isinstance(node, dict) else None

    def make_parents(self, key: Key, origin: Origin) -> Key | None:
        """Create the key's parents and return it as spelled here; None if one cannot hold it."""
        at: Key = ()
        for part in key:
            node = self.get(at)
            if isinstance(node, list):
                if not (isinstance(part, int) and part < len(node)):
                    return None
            elif node is None or isinstance(node, bool) or node == MISSING:
                self.put(at, Tree.of({}, origin))
            elif self.open_node(at) is None:
                return None
            at = (*at, self.spelling(at, part))
        return at

    def reference_at(self, key: Key) -> Key | None:
        """Return the target key if the value at `key` begins with an interpolation."""
        value = self.get(key)
        match = _REFERENCE.match(value) if isinstance(value, str) else None
        return None if match is None else _target(key, match)

    def references_at(self, key: Key) -> list[Key]:
        return [_target(key, match) for match in _REFERENCE.finditer(self.get(key))]


def _target(key: Key, reference: re.Match[str]) -> Key:
    dots, path = reference.groups()
    return (*(key[: -len(dots)] if dots else ()), *split_key(path))


def _as_named_mapping(entries: Tree) -> Tree:
    if isinstance(entries.data, str) and "${" not in entries.data and entries.data != MISSING:
        entries = Tree.of([entries.data], entries.origin(()))
    if entries.data is None:
        return Tree.of({}, entries.origin(()))
    if not isinstance(entries.data, list):
        return entries
    mapping = Tree.of({}, entries.origin(()))
    for position, item in enumerate(entries.data):
        entry = entries.branch((position,))
        if names_component(item):
            name = item.get("_name_") or item.get("_target_")
        elif isinstance(item, dict) and len(item) == 1:
            (name,) = item
            entry = entry.branch((name,))
        elif isinstance(item, str):
            name, entry = item, Tree.of(True, entry.origin(()))
        else:
            name, entry = position, Tree.of([item], entry.origin(()))
        if name in mapping.data:  # the same component twice, with other arguments
            arguments = entry.data if isinstance(entry.data, dict) else {}
            entry.data = arguments if names_component(arguments) else {"_name_": name, **arguments}
            name = f"{name}-{position + 1}"
        mapping.put((str(name),), entry)
    return mapping

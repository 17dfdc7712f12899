"""Compares two configs."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from regkit.config.environment import CHECKS, checked_uses, still_gives, variables_in, with_checks
from regkit.config.problems import Key, dotted
from regkit.config.secrets import filled_in
from regkit.config.tree import Tree


@dataclass(frozen=True)
class Difference:
    key: Key
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{dotted(self.key)}: {_show(self.old)} -> {_show(self.new)}"


def _show(value: Any) -> str:
    if isinstance(value, dict) and "_name_" in value:
        return str(value["_name_"])
    if isinstance(value, list):
        return f"[{', '.join(map(_show, value))}]"
    return "null" if value is None else repr(value)


def differences(old: Any, new: Any) -> Iterator[Difference]:
    """Yield the keys at which two configs differ, also through a variable that has changed."""
    checks = old.get(CHECKS) or {}
    for change in _differences(old, new, ()):
        if change.key[0] != CHECKS and not _is_same_value(change, checks):
            yield change
    yield from _changed_variables(old, new)


def _differences(old: Any, new: Any, key: Key) -> Iterator[Difference]:
    if type(old) is type(new) is dict and old.get("_name_") == new.get("_name_"):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), (*key, name))
    elif type(old) is type(new) is list and len(old) == len(new):
        for position, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(*pair, key=(*key, position))
    elif old != new and repr(old) != repr(new):
        yield Difference(key, old, new)


def _is_same_value(change: Difference, checks: dict[str, str]) -> bool:
    """Return whether one side is an interpolation that gives the other.

    An earlier release has stored more values, and a path is stored once it exists.
    """
    if variables_in(change.old):
        return still_gives(change.old, change.new, checks)
    return bool(variables_in(change.new)) and filled_in(change.new) == change.old


def with_stored_values(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Return `new`, keeping the form that `old` has of each value that is the same in both."""
    checks, result = old.get(CHECKS) or {}, Tree(copy.deepcopy(new), {})
    for change in _differences(old, new, ()):
        if _is_same_value(change, checks):
            result.get(change.key[:-1])[change.key[-1]] = change.old
    return with_checks(result.data, {*checks, *new.get(CHECKS, ())})


def _changed_variables(old: dict[str, Any], new: dict[str, Any]) -> Iterator[Difference]:
    before, after = old.get(CHECKS) or {}, new.get(CHECKS) or {}
    for name, keys in checked_uses(new).items() if before else ():
        if before.get(name, after.get(name)) != after.get(name):
            for key in keys:
                text = Tree(new, {}).get(key)
                if Tree(old, {}).get(key) == text:
                    yield Difference(key, text, f"{text}, with another ${name}")

"""Compares two configs."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from regkit.config.environment import CHECKS, checked_uses, variables_in
from regkit.config.problems import Key, dotted
from regkit.config.secrets import filled_in
from regkit.config.tree import Tree, walk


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
    return "null" if value is None else repr(value)


def differences(old: Any, new: Any, key: Key = ()) -> Iterator[Difference]:
    if type(old) is type(new) is dict and old.get("_name_") == new.get("_name_"):
        for name in old | new:
            if key or name != CHECKS:
                yield from differences(old.get(name), new.get(name), (*key, name))
        yield from () if key else _changed_variables(old, new)
    elif type(old) is type(new) is list and len(old) == len(new):
        for position, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, key=(*key, position))
    elif old != new and repr(old) != repr(new) and not _only_conceals(old, new):
        yield Difference(key, old, new)


def _only_conceals(old: Any, new: Any) -> bool:
    """A run may have stored a value that would now be kept as its interpolation."""
    return bool(variables_in(new)) and not variables_in(old) and filled_in(new) == old


def with_stored_values(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Return `new` with such values as they were, so that a run loses nothing that it had."""
    before, result = Tree(old, {}), Tree(copy.deepcopy(new), {})
    for key, value in walk(new):
        if _only_conceals(before.get(key), value):
            result.get(key[:-1])[key[-1]] = before.get(key)
    return dict(result.data)


def _changed_variables(old: dict[str, Any], new: dict[str, Any]) -> Iterator[Difference]:
    before, after = old.get(CHECKS) or {}, new.get(CHECKS) or {}
    for name, keys in checked_uses(new).items() if before else ():
        if before.get(name, after.get(name)) != after.get(name):
            for key in keys:
                text = Tree(new, {}).get(key)
                if Tree(old, {}).get(key) == text:
                    yield Difference(key, text, f"{text}, with another ${name}")

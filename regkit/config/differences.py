"""Compares two configs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from regkit.config.problems import Key, dotted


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
            yield from differences(old.get(name), new.get(name), (*key, name))
    elif type(old) is type(new) is list and len(old) == len(new):
        for position, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, key=(*key, position))
    elif old != new and repr(old) != repr(new):
        yield Difference(key, old, new)

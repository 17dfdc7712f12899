"""Finds what a part holds in its attributes: a teacher, a transform, a metric."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

_LONGEST_CONTAINER = 256  # anything longer is data


def held_by(part: Any, *, depth: int = 1, _seen: set[int] | None = None) -> Iterator[Any]:
    """`part` and what it holds, through containers and `depth` levels of attributes."""
    seen = set() if _seen is None else _seen
    if id(part) in seen or isinstance(part, type | ModuleType):
        return
    seen.add(id(part))
    yield part
    if isinstance(part, dict | list | tuple):
        children = part.values() if isinstance(part, dict) else part
        children = children if len(children) <= _LONGEST_CONTAINER else ()
    else:
        children = getattr(part, "__dict__", {}).values() if depth else ()
        depth -= 1
    for child in list(children):
        yield from held_by(child, depth=depth, _seen=seen)


def has_methods(part: Any, *names: str) -> bool:
    return all(callable(getattr(type(part), name, None)) for name in names)

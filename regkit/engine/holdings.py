"""Finds what a part holds in its attributes: a teacher, a transform, a metric."""

import functools
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from regkit.registry.errors import is_library_file

LONGEST_CONTAINER = 256  # anything longer is data
_is_library_file = functools.cache(is_library_file)


def held_by(part: Any, *, depth: int = 1) -> Iterator[Any]:
    """`part` and what it holds, through containers and `depth` levels of attributes."""
    return (each for _, each in named_holdings("", part, depth))


def named_holdings(
    path: str, part: Any, depth: int, leaves: Any = (), _seen: set[int] | None = None
) -> Iterator[tuple[str, Any]]:
    seen = set() if _seen is None else _seen
    if id(part) in seen or isinstance(part, type | ModuleType):
        return
    seen.add(id(part))
    yield path, part
    children: Any
    if isinstance(part, dict | list | tuple):
        children = part.items() if isinstance(part, dict) else enumerate(part)
        children = children if len(part) <= LONGEST_CONTAINER else ()
    else:
        children = (
            getattr(part, "__dict__", {}).items() if depth and not isinstance(part, leaves) else ()
        )
        depth -= 1
    for name, child in list(children):
        yield from named_holdings(f"{path}.{name}", child, depth, leaves, seen)


def modules_held_by(path: str, part: Any, depth: int = 1) -> dict[str, nn.Module]:
    """The outermost ones, by path."""
    if isinstance(part, nn.Module):
        return {path: part}
    held = named_holdings(path, part, depth, leaves=nn.Module)
    return {n: each for n, each in held if isinstance(each, nn.Module)}


def parameters_of(optimizers: Sequence[Any]) -> list[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def has_methods(part: Any, *names: str) -> bool:
    return all(callable(getattr(type(part), name, None)) for name in names)


def is_metric(part: Any) -> bool:
    return has_methods(part, "compute", "reset")


def is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return not _is_library_file(file) if file else kind.__module__ == "__main__"

"""Lets a saved named tuple, enum, dataclass or container come back as its own class.

The class is looked for among those that exist, so reading a file imports nothing.
"""

import dataclasses
import enum
import logging
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

_BASES = {each.__name__: each for each in (enum.Enum, dict, list, tuple, set, frozenset, object)}


def is_record(kind: type) -> bool:
    return kind is SimpleNamespace or dataclasses.is_dataclass(kind)


def reference(value: Any) -> list[str]:
    """Name the value's class and only the end of its module, as a plugin's includes its folder."""
    base = next(name for name, each in _BASES.items() if isinstance(value, each))
    return [base, type(value).__module__.rpartition(".")[2], type(value).__qualname__]


def _subclasses(base: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(base)
    for each in direct:
        yield each
        yield from _subclasses(each)


def find(base: str, module: str, name: str) -> type | None:
    """Return the class that `reference` named: the newest, if a plugin was imported again."""
    found = [
        each
        for each in _subclasses(_BASES[base])
        if each.__qualname__ == name and str(each.__module__).rpartition(".")[2] == module
        if base != "object" or is_record(each)
    ]
    if not found:
        logging.getLogger(__name__).warning(
            f"The class {name} of {module} is not defined, so its saved values come back plain. "
            "Define it at the top level of a file that is imported."
        )
    return found[-1] if found else None


def instance(kind: Any, content: Any) -> Any:
    if kind is None:
        return content
    if not is_record(kind) or issubclass(kind, dict):
        return kind(*content) if hasattr(kind, "_fields") else kind(content)
    made = kind.__new__(kind)
    for name, value in content.items():
        object.__setattr__(made, name, value)
    return made

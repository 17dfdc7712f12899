"""Objects that a script or a notebook puts into a config. The saved config has a description."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path
from typing import Any

from regkit.config.limits import WRITTEN, SizeCounter
from regkit.config.problems import Key, Origin, dotted
from regkit.config.tree import walk
from regkit.registry.errors import UserError
from regkit.registry.sources import is_installed

_START = "<live "
_SPLITS = {("data", "train"), ("data", "val"), ("data", "test")}
_available: list[Mapping[str, Any]] = []


def is_live(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_START) and value.endswith(">")


def named_in(config: Any) -> list[str]:
    return list(dict.fromkeys(value for _, value in walk(config) if is_live(value)))


def _describe(value: Any) -> str:
    if isinstance(value, type) or inspect.isroutine(value):
        return f"{'class' if isinstance(value, type) else 'function'} {value.__name__}"
    size = ""
    with suppress(TypeError):  # it has no length
        if hasattr(value, "named_parameters"):
            size = f" with {sum(1 for _ in value.parameters())} parameter tensors"
        else:
            size = f" of length {len(value)}"
    return type(value).__name__ + size


def extract_objects(config: Any) -> tuple[Any, dict[str, Any]]:
    """Return the config with each object replaced by a description, and the objects by those."""
    objects: dict[str, Any] = {}
    counter, origin = SizeCounter(WRITTEN), Origin("the config given to regkit.run", Path())

    def plain(value: Any, key: Key) -> Any:
        counter.add(origin, len(key))
        if type(value).__module__.startswith("omegaconf"):
            return value
        if isinstance(value, Mapping) and not hasattr(value, "named_parameters"):
            return {name: plain(each, (*key, name)) for name, each in value.items()}
        if type(value) in (list, tuple) and not (key[:2] in _SPLITS and _is_samples(value, key)):
            return [plain(each, (*key, i)) for i, each in enumerate(value)]
        is_scalar = isinstance(value, bool | int | float | str | os.PathLike | Enum | None)
        if is_scalar or (getattr(value, "shape", None) == () and not hasattr(value, "grad")):
            return value
        name = f"{_START}{dotted(key)}: {_describe(value)}>".replace("${", "{")
        objects[name] = value
        return name

    return (plain(config, ()) if type(config) is dict else config), objects


def _is_samples(values: Any, key: Key) -> bool:
    """Return whether a list is a dataset: it stands where one belongs, or holds tensor tuples."""
    first = values[0] if values else ""
    has_array = isinstance(first, tuple) and any(hasattr(each, "shape") for each in first)
    return has_array or (len(key) == 2 and not isinstance(first, str))


@contextmanager
def available(objects: Mapping[str, Any]) -> Iterator[None]:
    _available.append(objects)
    try:
        yield
    finally:
        _available.pop()


def find(name: str) -> Any:
    if not (_available and name in _available[-1]):
        raise UserError(
            f"This was {name}, an object in the process that called regkit.run, and the run folder "
            "does not hold it. To go on, call regkit.run with the objects and the same `out`. For "
            "a run that its folder alone can continue, register them in a file under `plugins`."
        )
    return _available[-1][name]


def is_constructor(value: Any) -> bool:
    return isinstance(value, type | functools.partial) or inspect.isroutine(value)


def constructor(name: str) -> tuple[str, Callable[..., Any]]:
    """Return the name to save and what to call. An importable object gets its `module:Attr`."""
    value = find(name)
    if not is_constructor(value):
        return name, lambda: value
    module, attribute = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
    home = sys.modules.get(module)
    is_importable = module != "__main__" and getattr(home, attribute, None) is value
    if is_importable and is_installed(module.partition(".")[0]):
        return f"{module}:{attribute}", value
    return name, value

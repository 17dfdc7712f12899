"""Changes an attribute or the environment for the length of a block."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """An attribute that `owner` only inherits is inherited again afterwards."""
    before = {name: vars(owner)[name]} if name in vars(owner) else {}
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before[name]) if before else delattr(owner, name)


@contextmanager
def replaced(module: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Patch a function. Code that imports it meanwhile calls the original again afterwards."""
    current = [getattr(module, name), function]
    try:
        with patched(module, name, lambda *args, **kwargs: current[-1](*args, **kwargs)):
            yield
    finally:
        current.pop()


@contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Whatever else the block changes in the environment is undone too."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def variable(name: str, value: str) -> Iterator[None]:
    """Unlike `environment`, it keeps what the block itself sets."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None) if before is None else os.environ.update({name: before})

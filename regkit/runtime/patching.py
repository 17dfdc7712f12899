"""Changes an attribute or the environment for the length of a block."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute during the block. One that was only inherited is inherited again after."""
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
    """Set variables during the block, and then undo every change to the environment."""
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
    """Set one variable during the block. Unlike `environment`, keep the block's other changes."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None) if before is None else os.environ.update({name: before})

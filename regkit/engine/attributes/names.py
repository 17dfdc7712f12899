"""Names classes and functions in a checkpoint, and finds them again. No code is stored."""

import functools
import importlib
import inspect
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from random import Random
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy
import torch

from regkit.engine.holdings import is_users_code

_CONTAINERS = (list, dict, set, frozenset, deque, OrderedDict, Counter, defaultdict, torch.Size)
_RNGS = (Random, torch.Generator, numpy.random.Generator, numpy.random.RandomState)
_ONLY_DATA = (*_CONTAINERS, *_RNGS, numpy.random.PCG64, numpy.random.MT19937, SimpleNamespace)


def _module_name(name: str, is_users: bool) -> str:
    """Shorten a user's module name to its last part, since a plugin's spells out its folder."""
    return "." + name.rpartition(".")[2] if is_users else name


def _name(code: Any) -> str:
    if isinstance(code, ModuleType):
        return f"{code.__name__}:"
    inner = code.__name__ if isinstance(code, BuiltinFunctionType) else code.__qualname__
    return f"{_module_name(str(code.__module__), is_users_code(code))}:{inner}"


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _nested(each)


class Names:
    """Maps code to names and back. Raises LookupError for a name that this process lacks."""

    def __init__(self, known: set[type], is_trusted: bool = True) -> None:
        """Take the classes of the built objects as `known`. They may be local classes.

        A checkpoint that is not trusted can name only those, containers and RNGs.
        """
        self.known, self.is_trusted = known, is_trusted
        self._found: dict[str, Any] = {_name(each): each for each in (*_ONLY_DATA, *known)}
        self._modules = [sys.modules.get(each.__module__) for each in known]

    def of(self, code: Any) -> str | None:
        """Return the name of a class, a function or a Python module, if it can be found by it."""
        with suppress(LookupError):
            return name if self.find(name := _name(code)) is code else None
        return None

    def find(self, name: str) -> Any:
        if name not in self._found:
            self._found[name] = self._search(*name.split(":"))
        return self._found[name]

    def _search(self, module: str, name: str) -> Any:
        candidates: list[Any] = []
        if self.is_trusted and module.startswith("."):
            modules = filter(None, [*self._modules, *reversed(list(sys.modules.values()))])
            candidates = [m for m in modules if f".{getattr(m, '__name__', '')}".endswith(module)]
        elif self.is_trusted:
            with suppress(ImportError):
                candidates = [importlib.import_module(module)]
        for each in candidates:
            with suppress(AttributeError):
                return functools.reduce(getattr, name.split(".") if name else [], each)
        raise LookupError(f"{module.lstrip('.')}.{name}")

    def of_inner(self, function: FunctionType) -> tuple[str, int] | None:
        """Name a lambda or a nested function by its place in the function that defines it."""
        module, code = str(function.__globals__.get("__name__")), function.__code__
        is_users = is_users_code(SimpleNamespace(__module__=module))
        name = f"{_module_name(module, is_users)}:{code.co_qualname}"
        with suppress(LookupError):
            found = self._inner_functions(name)
            return next(((name, n) for n, (each, _) in enumerate(found) if each is code), None)
        return None

    def find_inner(self, name: str, number: int) -> tuple[CodeType, dict[str, Any]]:
        """Return the code and the globals of the function that `of_inner` has named."""
        return self._inner_functions(name)[number]

    def _inner_functions(self, name: str) -> list[tuple[CodeType, dict[str, Any]]]:
        if not self.is_trusted:
            raise LookupError(name)
        outer = self.find(name.partition(".<locals>")[0])
        outer = inspect.unwrap(getattr(outer, "fget", getattr(outer, "__func__", outer)))
        if not isinstance(outer, FunctionType):
            raise LookupError(name)
        wanted = name.partition(":")[2]
        return [(c, outer.__globals__) for c in _nested(outer.__code__) if c.co_qualname == wanted]

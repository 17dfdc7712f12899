"""Reads a constructor's signature, which is the only schema there is."""

import collections.abc
import dataclasses
import functools
import inspect
import sys
import typing
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from regkit.config.component import RULES

REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Argument:
    name: str
    annotation: Any
    default: Any
    positional_only: bool


@dataclass(frozen=True)
class Signature:
    arguments: dict[str, Argument]
    others: Any
    """The annotation of `**kwargs`; None if there are none."""
    positional: tuple[str, ...] = ()
    """The arguments that can be given by position."""
    rest: Any = None
    """The annotation of `*args`; None if there are none."""


def signature_of(factory: Callable[..., Any]) -> Signature:
    is_stable = inspect.isclass(factory) or inspect.isfunction(factory)
    return _read_cached(factory) if is_stable else _read(factory)


def _read(factory: Callable[..., Any]) -> Signature:
    try:
        parameters = inspect.signature(factory).parameters
    except (TypeError, ValueError):  # written in C: it can only be asked by calling it
        return Signature({}, Any, rest=Any)
    defined_in = _defining_function(factory)
    if isinstance(factory, type) and _takes_nothing(defined_in):
        return Signature({}, None)
    scope = _scope(factory, defined_in)
    fields = dataclasses.fields(factory) if dataclasses.is_dataclass(factory) else ()
    made = {f.name: f.default_factory for f in fields if callable(f.default_factory)}
    arguments, others, positional, rest = {}, None, [], None
    for name, parameter in parameters.items():
        annotation = _evaluate(parameter.annotation, scope)
        if parameter.kind is parameter.VAR_KEYWORD:
            others = annotation
        elif parameter.kind is parameter.VAR_POSITIONAL:
            rest = annotation
        else:
            positional += [name] * (parameter.kind is not parameter.KEYWORD_ONLY)
            default = made[name]() if name in made else parameter.default
            only = parameter.kind is parameter.POSITIONAL_ONLY
            arguments[name] = Argument(name, annotation, default, only)
    return Signature(arguments, others, tuple(positional), rest)


_read_cached = functools.lru_cache(maxsize=1024)(_read)


def _defining_function(factory: Any) -> Any:
    if isinstance(factory, type):
        for base in factory.__mro__:
            if method := vars(base).get("__new__") or vars(base).get("__init__"):
                return inspect.unwrap(getattr(method, "__func__", method))
    return inspect.unwrap(getattr(factory, "func", factory))


def _takes_nothing(constructor: Any) -> bool:
    # nn.Module's own constructor shows *args and **kwargs, and refuses them all.
    return getattr(constructor, "__qualname__", "") == "Module.__init__" and (
        constructor.__module__ == "torch.nn.modules.module"
    )


def _scope(factory: Any, function: Any) -> dict[str, Any]:
    """Return the names that postponed annotations may use, with common type-checking imports."""
    common = vars(collections.abc) | {name: getattr(typing, name) for name in typing.__all__}
    common |= {kind.__name__: kind for kind in RULES if kind}
    common |= {"Path": Path, "timedelta": timedelta, "regkit": sys.modules["regkit"]}
    # A dataclass's generated constructor belongs to no module, and may inherit its fields.
    for owner in reversed(getattr(factory, "__mro__", ())):
        common |= getattr(sys.modules.get(owner.__module__), "__dict__", {})
    return common | dict(getattr(function, "__globals__", {}))


def _evaluate(annotation: Any, scope: dict[str, Any]) -> Any:
    if annotation is REQUIRED:
        return Any
    if isinstance(annotation, dataclasses.InitVar):
        annotation = annotation.type
    holder: Any = SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, scope, include_extras=True)["value"]
    except (NameError, AttributeError, TypeError, SyntaxError):
        return Any  # it names something that exists only for type checkers


def declared(component: Any, name: str) -> Any:
    """Return an optional attribute of a component's constructor, or None if it has none.

    If it is a function, it is called with those of the component's arguments that it names.
    """
    value = getattr(getattr(component, "factory", None), name, None)
    if not inspect.isroutine(value):
        return value
    return value(**{each: component.arguments[each] for each in signature_of(value).arguments})

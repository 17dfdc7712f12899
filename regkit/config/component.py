"""The types that a checked config consists of, besides plain values."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from regkit.config.problems import Key
from regkit.registry import table
from regkit.registry.mixin import RegistryMixin

ArgumentProblem = tuple[Key, str]
"""A message, and the key below a component that it is about."""


@dataclass
class Component:
    """A constructor with its checked arguments, not yet called."""

    key: Key
    kind: type | None
    name: str | None
    """None for a dataclass that an annotation asked for."""
    factory: Callable[..., Any]
    arguments: dict[str, Any] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)
    """Keys that regkit itself acts on, such as `_init_`."""
    partial: bool = False
    is_method: bool = False
    """The factory is no constructor, but the function that does the part's work."""
    by_position: tuple[str, ...] = ()
    """The arguments that `_args_` gave. What it gave to `*args` is the argument `_args_`."""
    gets_containers: bool = False
    """`_convert_: none`: it gets OmegaConf's containers, and not dicts and lists."""


@dataclass
class FromData:
    """`{_from_: data.train.num_classes}`: known once the data is built."""

    key: Key
    source: str
    annotation: Any


class Checked(NamedTuple):
    value: Any
    """Converted, with a `Component` in the place of anything that has to be built."""
    plain: Any
    """The form to save: names spelled out, paths absolute, defaults written."""


@dataclass
class Rules:
    """How one kind departs from "call it with its arguments"."""

    takes_first: bool = False
    """The first argument (parameters, an optimizer) comes later, so a function is built."""
    may_take_first: bool = False
    """The same, but only for a plain function whose first argument the config leaves out."""
    method_arguments: tuple[str, ...] = ()
    """A function that begins with these arguments stands for the kind's one method."""
    supplied: tuple[str, ...] = ()
    """Arguments that regkit passes to those that ask, and a config cannot set."""
    offered: tuple[str, ...] = ()
    """Arguments that regkit passes unless the config sets them."""
    extras: dict[str, Any] = field(default_factory=dict)
    methods: tuple[str, ...] = ()
    """It must have at least one of these."""
    stands_for: str | None = None
    """A class of torch's whose use as an annotation means this kind."""
    check: Callable[[Component], Iterable[ArgumentProblem]] = lambda component: ()


RULES: dict[type | None, Rules] = {}


def rules_of(kind: type | None) -> Rules:
    return RULES.get(kind) or Rules()


def implements(part: Any, kind: type | None) -> bool:
    """Return whether a class or object has one of the kind's methods, not counting stubs."""
    found = ((getattr(part, name, None), name) for name in rules_of(kind).methods)
    return any(
        method is not None and getattr(method, "__func__", method) is not getattr(kind, name, None)
        for method, name in found
    )


def kind_of(annotation: Any) -> type[RegistryMixin] | None:
    """Return the registry that an argument with this annotation takes its component from."""
    if not isinstance(annotation, type):
        return None
    for base in annotation.__mro__:
        if base in RULES or table.tables.get(base) or RegistryMixin in base.__bases__:
            return base
    name = f"{annotation.__module__}.{annotation.__qualname__}"
    kinds: Iterator[Any] = (kind for kind, rules in RULES.items() if rules.stands_for == name)
    return next(kinds, None)


def nested(value: Any) -> Iterator[Any]:
    """Yield `value` and everything in it, including the arguments of components."""
    yield value
    if isinstance(value, Component):
        value = [value.arguments, value.extras]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for each in value:
            yield from nested(each)

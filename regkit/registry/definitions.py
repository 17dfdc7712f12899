"""Fingerprints a class or function whose source a run cannot store, as in a notebook."""

import argparse
import bisect
import builtins
import dataclasses
import dis
import functools
import hashlib
import inspect
import numbers
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from enum import Enum
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from regkit.registry.bytecode import MUTATED, assigned_in, instructions, name_in
from regkit.registry.sources import is_installed

_MISSING = object()
_SCALARS = (type(None), str, bytes, numbers.Number, range, slice, PurePath, timedelta, re.Pattern)
_OF_THE_MACHINE = re.compile(r"\.?(device|world_size|local_rank|global_rank)", re.IGNORECASE)
_NOT_BEHAVIOUR = {"__doc__", "__firstlineno__", "__qualname__"}


def fingerprint(factory: object, variables: Collection[str] | None = None) -> str | None:
    """Return a digest of the factory's bytecode, and of the user's code and constants that it uses.

    The digest is the same in every process of one Python version, and ignores comments, docstrings
    and line numbers. It leaves out the values of `variables`, by default `variables_of([factory])`,
    and the contents of objects such as tensors. A library's class or function gives None.
    """
    describer = _Describer(variables_of([factory]) if variables is None else variables)
    with suppress(RecursionError):  # it reaches hundreds of nested definitions
        description = describer.describe(factory)
        return description[:8] if describer.has_users_code else None
    return None


def variables_of(factories: Iterable[object]) -> set[str]:
    """Return the names whose values may change while these parts run, such as a hook's counter."""
    describer = _Describer(())
    for factory in factories:
        with suppress(RecursionError):
            describer.describe(factory)
    return assigned_in(describer.codes) | describer.unset


class _Describer:
    """Turns a value into text that differs if the value's behaviour may differ."""

    def __init__(self, variables: Collection[str]) -> None:
        self.codes: list[CodeType] = []
        self.has_users_code = False
        self.unset: set[str] = set()
        """The names that will get their value later, or in each process."""
        self._variables = variables
        # The value is kept with its description, so that no other object gets its id.
        self._described: dict[int, tuple[object, str]] = {}

    def describe(self, value: Any) -> str:
        kind = type(value)
        if issubclass(kind, Enum):
            return f"{value.name} {self.describe(value.value)}"
        if issubclass(kind, _SCALARS) or kind.__name__ == "dtype":
            return repr(value)
        if id(value) not in self._described:
            self._described[id(value)] = value, "cycle"
            parts = list(self._parts(value))
            self._described[id(value)] = value, _digest(repr(parts)) if parts else ""
        return self._described[id(value)][1]

    def _parts(self, value: Any) -> Iterator[object]:
        kind = type(value)
        if issubclass(kind, dict) and not issubclass(kind, defaultdict | Counter):
            yield [(self.describe(key), self.describe(item)) for key, item in value.items()]
        elif kind in (set, frozenset):
            yield sorted(map(self.describe, value))
        elif kind is list or issubclass(kind, tuple):
            yield kind.__name__, list(map(self.describe, value))
        elif kind is CodeType:
            yield from self._bytecode(value)
        elif kind is FunctionType and _is_users(value):
            yield from self._function(value)
        elif issubclass(kind, type) and _is_users(value):
            yield from self._class(value)
        elif wrapped := _wrapped_by(value):
            yield kind.__name__, list(map(self.describe, wrapped))
        elif _is_record(value):
            yield self.describe(kind)
            yield [(name, text) for name in vars(value) if (text := self._member(value, name))]
        elif _is_layer_without_weights(value):
            settings = getattr(kind, "__constants__", None) or vars(value).keys() - {"training"}
            yield self.describe(kind), list(map(self.describe, value.children()))
            yield [self._member(value, name) for name in sorted(settings) if name[0] != "_"]
        elif inspect.isclass(value) or inspect.isroutine(value):
            # A library may move a name between its private modules.
            package = str(getattr(value, "__module__", "")).partition(".")[0]
            yield package, getattr(value, "__name__", "")
        elif callable(value) or _is_users(kind):
            yield self.describe(kind)

    def _class(self, cls: type) -> Iterator[object]:
        self.has_users_code = True
        yield list(map(self.describe, cls.__bases__))
        attributes = _own_attributes(cls)
        methods = [each for each in attributes.values() if type(each) is FunctionType]
        mentioned = {name for method in methods for name in method.__code__.co_names}
        for name, value in sorted(attributes.items()):
            # Python and libraries add private attributes of their own, some of them much later.
            is_public = not name.startswith("_") or (name in mentioned and not name.endswith("__"))
            is_method = _is_users_function(value) and not name.startswith("__annotate")
            if (is_public or is_method) and (text := self._named(f".{name}", value)):
                yield name, text

    def _function(self, function: FunctionType) -> Iterator[object]:
        self.has_users_code = True
        code = function.__code__
        yield self.describe(code)
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        for name, value in (defaults | (function.__kwdefaults__ or {})).items():
            yield name, self._named(name, value)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for each in _with_nested(code):
            self.codes.append(each)
            steps = instructions(each)
            for position, step in enumerate(steps):
                name = name_in(step)
                if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    value = function.__globals__.get(name, vars(builtins).get(name, _MISSING))
                elif step.opname == "LOAD_DEREF" and name in cells:
                    value = _content_of(cells[name])
                else:
                    continue
                yield self._named(name, value, steps[position + 1 : position + 9])

    def _member(self, value: Any, name: str, following: list[dis.Instruction] | None = None) -> str:
        if any(f"{each.__name__}.{name}" in self._variables for each in type(value).__mro__):
            return ""
        return self._named(f".{name}", inspect.getattr_static(value, name, _MISSING), following)

    def _named(self, name: str, value: Any, following: list[dis.Instruction] | None = None) -> str:
        """Describe a constant, or only the item of it that the `following` instructions take."""
        kind = type(value := _without_omegaconf(value))
        is_rank = name.lower() == "rank" and kind is int and value == 0
        is_empty = kind in (list, set) and not value
        if value is _MISSING or is_rank or is_empty or _OF_THE_MACHINE.fullmatch(name):
            self.unset.add(name + MUTATED * is_empty)
        is_container = issubclass(kind, dict | list | set | tuple)
        if name in self._variables or (is_container and name + MUTATED in self._variables):
            return ""
        match following:
            case [step, *rest] if issubclass(kind, dict) and _takes_item_as_attribute(step, value):
                return self._named(name_in(step), value[step.argval], rest)
            case [step, *rest] if _takes_member(step, value):
                return self._member(value, step.argval, rest)
            case [key, step, *rest] if kind is dict and _looks_up_constant(key, step):
                return self._named("", value.get(key.argval), rest)
        return self.describe(value)

    def _bytecode(self, code: CodeType) -> Iterator[object]:
        flags = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        yield code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], flags
        steps = instructions(code)
        index_of = functools.partial(bisect.bisect_left, [step.offset for step in steps])
        for step, after in zip(steps, [*steps[1:], steps[-1]], strict=True):
            if after.opname == "STORE_NAME" and after.argval in _NOT_BEHAVIOUR:
                continue
            if step.opcode in dis.hasconst:
                yield step.opname, self.describe(code.co_consts[step.arg or 0])
            elif step.opcode in dis.hasjrel:
                yield step.opname, index_of(step.argval)
            elif step.argval not in _NOT_BEHAVIOUR:
                # Which of the two is used depends on whether the same cell has the import.
                yield step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), self.describe(step.argval)
        for handler in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
            yield list(map(index_of, (handler.start, handler.end, handler.target)))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def _is_users(value: FunctionType | type | ModuleType) -> bool:
    if isinstance(value, FunctionType):  # functools.wraps overwrites `__module__`
        module = str(value.__globals__.get("__name__"))
    else:
        module = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
    is_plugin = module.startswith("regkit.registry.files.")
    return module == "__main__" or is_plugin or not is_installed(module.partition(".")[0])


def _own_attributes(cls: type) -> dict[str, Any]:
    """Return the class's attributes, without the wrapper that torch gives an optimizer's `step`."""
    attributes = dict(vars(cls))
    if getattr(attributes.get("step"), "hooked", False) is True:
        step = attributes["step"] = attributes["step"].__wrapped__
        if any(_own_attributes(base).get("step") is step for base in cls.__mro__[1:]):
            del attributes["step"]
    return attributes


def _is_users_function(value: Any) -> bool:
    is_users = type(value) is FunctionType and _is_users(value)
    return is_users or any(map(_is_users_function, _wrapped_by(value)))


def _wrapped_by(value: Any) -> list[object]:
    """Return what a decorator, a property, a bound method or a partial holds."""
    kind = type(value)
    if issubclass(kind, functools.partial | functools.partialmethod):
        return [value.func, value.args, value.keywords]
    if issubclass(kind, property):
        return [value.fget, value.fset]
    if issubclass(kind, functools.cached_property):
        return [value.func]
    if issubclass(kind, staticmethod | classmethod):
        return [value.__func__]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    wrapped = inspect.getattr_static(value, "__wrapped__", None)
    return [wrapped] if type(wrapped) is FunctionType else []


def _without_omegaconf(value: Any) -> Any:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        with suppress(omegaconf.errors.OmegaConfBaseException):
            return omegaconf.OmegaConf.to_container(value, resolve=True)
        return omegaconf.OmegaConf.to_container(value)
    return value


def _is_layer(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(value), torch.nn.Module)


def _is_layer_without_weights(value: Any) -> bool:
    """A module with weights may be the model itself, which a run changes in many ways."""
    return _is_layer(value) and next(value.parameters(), None) is None


def _is_record(value: object) -> bool:
    """Return whether this is an object whose attributes are the user's settings."""
    kind = type(value)
    has_fields = dataclasses.is_dataclass(kind) or kind in (SimpleNamespace, argparse.Namespace)
    is_plain = _is_users(kind) and not (_is_layer(value) or issubclass(kind, type | dict))
    return (has_fields or is_plain) and hasattr(value, "__dict__")


def _takes_item_as_attribute(step: dis.Instruction, value: dict[Any, Any]) -> bool:
    is_attribute = name_in(step).startswith(".") and not hasattr(type(value), step.argval)
    return is_attribute and step.argval in value


def _takes_member(step: dis.Instruction, value: Any) -> bool:
    """Return whether `step` uses one attribute of a record, or of the user's module or class."""
    if not name_in(step).startswith("."):
        return False
    if type(value) is ModuleType:
        return _is_users(value)
    if not (_is_record(value) or (issubclass(type(value), type) and _is_users(value))):
        return False
    # A method, a property or `__getattr__` may use all the other attributes.
    member = inspect.getattr_static(value, step.argval, getattr(type(value), "__getattr__", None))
    return not hasattr(type(member), "__get__")


def _looks_up_constant(key: dis.Instruction, step: dis.Instruction) -> bool:
    is_lookup = step.opname == "BINARY_SUBSCR" or step.argrepr == "[]"
    return is_lookup and key.opname == "LOAD_CONST" and isinstance(key.argval, str)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _content_of(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the enclosing function has not assigned it yet
        return _MISSING

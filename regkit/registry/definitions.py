"""Fingerprints a class or function whose source a run cannot store, as in a notebook."""

import argparse
import bisect
import dataclasses
import dis
import functools
import hashlib
import inspect
import itertools
import numbers
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from enum import Enum
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from regkit.registry.sources import is_installed

_MISSING, _WHOLE = object(), object()
_MOST_NAMED_ITEMS = 64
_NAMESPACES = (SimpleNamespace, argparse.Namespace)
_OPAQUE = "opaque"
_ITEM = "[]"
"""Ends the path of an item that has no name of its own, as in a list."""
_READS_ALL_FIELDS = {"vars", "__dict__", "asdict", "astuple", "fields", "getattr"}
_LAYOUT = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN"}
_SCALARS = (type(None), str, bytes, numbers.Number, range, slice, PurePath, timedelta, re.Pattern)
_OF_THE_MACHINE = re.compile(r"\b(device|world_size|local_rank|global_rank)\W*$", re.IGNORECASE)
_NOT_BEHAVIOUR = {"__doc__", "__firstlineno__", "__qualname__"}


def fingerprints(factory: object) -> dict[str, str]:
    """Return a digest of the factory's bytecode, and of each function and value that it uses.

    The keys are names such as `cfg.width`. The digests are the same in every process of one Python
    version, and ignore comments, docstrings, line numbers and the contents of tensors and arrays.
    A library's class or function gives none.
    """
    describer = _Describer()
    with suppress(RecursionError):  # it reaches hundreds of nested definitions
        describer.add(getattr(factory, "__name__", "it"), factory)
        return describer.in_use() if describer.has_users_code else {}
    return {}


def differs(before: str | None, after: str | None) -> bool:
    """Return whether a digest changed. None means exempt as `before`, and removed as `after`."""
    is_left_out = before == _OPAQUE and after is None  # such as data that has not been loaded
    return before not in (None, after) and not is_left_out


class _Describer:
    """Turns a value into text that differs if the value's behaviour may differ.

    What has a name of its own goes into `found`, and not into the text of what holds it. So a
    counter that changes does not hide an edit beside it.
    """

    def __init__(self) -> None:
        self.found: dict[str, str] = {}
        self.has_users_code = False
        self._fields: dict[str, str] = {}
        """By path, the fields of the records that are passed on whole."""
        self._mentioned: set[str] = set()
        # The value is kept with its description, so that no other object gets its id.
        self._described: dict[int, tuple[object, str]] = {}

    def in_use(self) -> dict[str, str]:
        """Return what was found, without the fields that no code names, such as `args.resume`."""
        fields = {} if self._mentioned & _READS_ALL_FIELDS else self._fields
        unused = {path for path, name in fields.items() if name not in self._mentioned}
        inside = tuple(path + opening for path in unused for opening in ".[")
        return {n: d for n, d in self.found.items() if n not in unused and not n.startswith(inside)}

    def add(self, path: str, value: Any, following: Sequence[dis.Instruction] = ()) -> None:
        """Record a value, or only the item of it that the `following` instructions take."""
        kind = type(value := _without_omegaconf(value))
        is_rank = path.lower().rpartition(".")[2] == "rank" and kind is int and not value
        if value is _MISSING or is_rank or _OF_THE_MACHINE.search(path):
            return
        match following:
            case [step, *rest] if issubclass(kind, dict) and _takes_item_as_attribute(step, value):
                self.add(f"{path}[{step.argval!r}]", value[step.argval], rest)
            case [step, *rest] if (member := _member_taken(step, value)) is not _WHOLE:
                self.add(f"{path}.{step.argval}", member, rest)
            case [key, step, *rest] if kind is dict and _looks_up_constant(key, step):
                self.add(f"{path}[{key.argval!r}]", value.get(key.argval, _MISSING), rest)
            case _:
                description = self._describe(value, path)
                # A text may be a password, which a longer digest would give away.
                digest = _digest(description)[: 4 if kind is str else 8] if description else _OPAQUE
                while self.found.setdefault(path, digest) != digest:  # two modules have that name
                    path += "'"

    def _describe(self, value: Any, path: str) -> str:
        kind = type(value)
        if issubclass(kind, Enum):
            return f"{value.name} {self._describe(value.value, path)}"
        if issubclass(kind, _SCALARS) or kind.__name__ == "dtype":
            return repr(value)
        if id(value) not in self._described:
            self._described[id(value)] = value, "cycle"
            parts = list(self._parts(value, path))  # none for a tensor or a library's object
            self._described[id(value)] = value, _digest(repr(parts)) if parts else ""
        return self._described[id(value)][1]

    def _each(self, values: Iterable[object], path: str) -> list[str]:
        return [self._describe(each, f"{path}.{number}") for number, each in enumerate(values)]

    def _items(self, values: Iterable[object], path: str) -> list[str]:
        path = path.removesuffix(_ITEM) + _ITEM
        return [self._describe(each, path) for each in values]

    def _parts(self, value: Any, path: str) -> Iterator[object]:
        kind = type(value)
        if issubclass(kind, dict):
            is_small = len(value) <= _MOST_NAMED_ITEMS and not path.endswith(_ITEM)
            if is_small and all(type(key) is str for key in value):
                yield list(value)
                for key, item in value.items():
                    self.add(f"{path}[{key!r}]", item)
            else:
                yield self._items(itertools.chain.from_iterable(value.items()), path)
        elif kind in (set, frozenset):
            yield sorted(self._items(value, path))
        elif kind is list or issubclass(kind, tuple):
            yield kind.__name__, self._items(value, path)
        elif kind is CodeType:
            yield from self._bytecode(value, path)
        elif kind is FunctionType and _is_users(value):
            yield self._function(value, path)
        elif issubclass(kind, type) and _is_users(value):
            yield from self._class(value)
        elif wrapped := _wrapped_by(value):
            yield kind.__name__, self._each(wrapped, path)
        elif (settings := _settings_of(value)) is not None:
            # A library's dataclass, such as a model's config, is read by code that is not followed.
            is_own_record = kind in _NAMESPACES or (_is_record(kind) and _is_users(kind))
            yield self._describe(kind, path), sorted(settings)
            yield self._items(settings.values(), path) if path.endswith(_ITEM) else ()
            for name, setting in () if path.endswith(_ITEM) else settings.items():
                self.add(f"{path}.{name}", setting)
                self._fields |= {f"{path}.{name}": name} if is_own_record else {}
        elif inspect.isclass(value) or inspect.isroutine(value):
            # A library may move a name between its private modules.
            package = str(getattr(value, "__module__", "")).partition(".")[0]
            yield package, getattr(value, "__name__", "")
        elif text := _repr_of_value(value):
            yield text
        elif callable(value) or _is_users(kind):
            yield self._describe(kind, path)

    def _class(self, cls: type) -> Iterator[object]:
        self.has_users_code = True
        yield self._each(cls.__bases__, cls.__name__)
        attributes = _own_attributes(cls)
        methods = [each for each in attributes.values() if type(each) is FunctionType]
        mentioned = {name for method in methods for name in method.__code__.co_names}
        for name, value in sorted(attributes.items()):
            # Python and libraries add private attributes of their own, some of them much later.
            is_public = not name.startswith("_") or (name in mentioned and not name.endswith("__"))
            is_method = _is_users_function(value) and not name.startswith("__annotate")
            if is_public or is_method:
                self.add(f"{cls.__name__}.{name}", value)
                yield from [name] * is_method

    def _function(self, function: FunctionType, path: str) -> str:
        self.has_users_code = True
        code = function.__code__
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        for name, value in (defaults | (function.__kwdefaults__ or {})).items():
            self.add(f"{path}.{name}", value)
        if code.co_filename != "<string>":  # a dataclass's generated methods name all its fields
            self._mentioned.update(name for each in _with_nested(code) for name in each.co_names)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for steps in map(_instructions, _with_nested(code)):
            for position, step in enumerate(steps):
                name, following = _name_in(step), steps[position + 1 : position + 9]
                if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    self.add(name, function.__globals__.get(name, _MISSING), following)
                elif step.opname == "LOAD_DEREF" and name in cells:
                    self.add(f"{path}.{name}", _content_of(cells[name]), following)
        return self._describe(code, path)

    def _bytecode(self, code: CodeType, path: str) -> Iterator[object]:
        flags = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        yield code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], flags
        steps = _instructions(code)
        index_of = functools.partial(bisect.bisect_left, [step.offset for step in steps])
        for step, after in zip(steps, [*steps[1:], steps[-1]], strict=True):
            if after.opname == "STORE_NAME" and after.argval in _NOT_BEHAVIOUR:
                continue
            if step.opcode in dis.hasconst:
                yield step.opname, self._describe(code.co_consts[step.arg or 0], path)
            elif step.opcode in dis.hasjrel:
                yield step.opname, index_of(step.argval)
            elif step.argval not in _NOT_BEHAVIOUR:
                # Which of the two is used depends on whether the same cell has the import.
                operation = step.opname.replace("LOAD_METHOD", "LOAD_ATTR")
                yield operation, self._describe(step.argval, path)
        for handler in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
            yield list(map(index_of, (handler.start, handler.end, handler.target)))


def _instructions(code: CodeType) -> list[dis.Instruction]:
    """Return the instructions, without those that depend on the layout of the source."""
    steps = []
    for step in dis.get_instructions(code):
        if len(joined := re.findall("[A-Z]+_FAST", step.opname)) == 2:
            # Python 3.13 joins two instructions of one line.
            steps.append(step._replace(opname=joined[0], argval=step.argval[0]))
            steps.append(step._replace(opname=joined[1], argval=step.argval[1]))
        elif step.opname not in _LAYOUT:
            steps.append(step._replace(opname=step.opname.removesuffix("_BORROW")))
    return steps


def _name_in(instruction: dis.Instruction) -> str:
    """Return the variable or the `.attribute` that an instruction loads, if any."""
    if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return f".{instruction.argval}"
    if re.search("_(GLOBAL|NAME|DEREF|FAST)", instruction.opname):
        return str(instruction.argval)
    return ""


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


def _is_record(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or kind in _NAMESPACES


def _repr_of_value(value: Any) -> str | None:
    """Return a library object's repr if that spells out a value, as a date's or a transform's."""
    with suppress(Exception):  # it may be half built
        if not hasattr(type(value), "shape") and not hasattr(value, "named_parameters"):
            text = repr(value)
            return None if text.startswith("<") or " at 0x" in text else text
    return None


def _settings_of(value: Any) -> dict[str, Any] | None:
    """Return the attributes of a record, a user's object or a layer without weights."""
    kind, torch = type(value), sys.modules.get("torch")
    if torch and issubclass(kind, torch.nn.Module):
        if next(value.parameters(), None) is not None:  # it may be the model, with wrappers to come
            return None
        names = getattr(kind, "__constants__", None) or vars(value).keys() - {"training"}
        public = {name: getattr(value, name, None) for name in sorted(names) if name[0] != "_"}
        return public | dict(value.named_children())
    if issubclass(kind, type) or not (_is_record(kind) or _is_users(kind)):
        return None
    slots = (n for n, each in vars(kind).items() if inspect.ismemberdescriptor(each))
    return dict(getattr(value, "__dict__", {})) | {n: getattr(value, n, None) for n in slots}


def _takes_item_as_attribute(step: dis.Instruction, value: dict[Any, Any]) -> bool:
    is_attribute = _name_in(step).startswith(".") and not hasattr(type(value), step.argval)
    return is_attribute and step.argval in value


def _member_taken(step: dis.Instruction, value: Any) -> object:
    """Return the one attribute that `step` uses of a record, or of the user's module or class."""
    if not _name_in(step).startswith("."):
        return _WHOLE
    if type(value) is ModuleType:
        return vars(value).get(step.argval, _MISSING) if _is_users(value) else _WHOLE
    is_users_class = issubclass(type(value), type) and _is_users(value)
    if (settings := {} if is_users_class else _settings_of(value)) is None:
        return _WHOLE
    if step.argval in settings:
        return settings[step.argval]
    # A method, a property or `__getattr__` may use all the other attributes.
    member = inspect.getattr_static(value, step.argval, _WHOLE)
    return _WHOLE if hasattr(type(member), "__get__") else member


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

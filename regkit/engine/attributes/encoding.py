"""Turns the objects that a step has made into entries of a checkpoint, and back.

A number, a string or a tuple is stored inline. Any other new object gets its own entry, so that
two attributes that share it still do after a resume. An object that existed at the start is only
named, by its path.
"""

import functools
import inspect
import math
import re
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from datetime import date, datetime, timedelta
from decimal import Decimal
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from regkit.engine import holdings
from regkit.engine.attributes import contents
from regkit.engine.attributes.names import Names
from regkit.kinds.records import Requests, Step
from regkit.runtime.torch_private.modules import COMPILERS, buffer_persistence, hook_attributes
from regkit.weights.shards import cut_like, is_dtensor, is_sharded

Entry = dict[str, Any]
_CODE = (type, FunctionType, BuiltinFunctionType, ModuleType)
_LARGEST_STACKED = 2**18
_COPY = " (a copy)"
_MAKERS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (date, datetime, timedelta, Decimal, range, slice)},
    "bound": MethodType,
    "partial": lambda function, *rest: functools.partial(function, *rest[0], **dict(rest[1])),
    "pattern": re.compile,
    "proxy": lambda items: MappingProxyType(dict(items)),
    "step": lambda *arguments: Step(*arguments, Requests()),  # type: ignore[call-arg]
    "signature": lambda *pairs: inspect.Signature([inspect.Parameter(*pair) for pair in pairs]),
    "weakref": weakref.ref,
    "array": lambda tensor: tensor.numpy(),
    "numpy dtype": numpy.dtype,
}


class UnsavableError(Exception):
    def __init__(self, value: Any, path: str) -> None:
        self.value, self.what = value, f"{path} is of type {type(value).__qualname__}"


def _how_to_make(value: Any) -> tuple[Any, ...] | None:
    """Return a key of `_MAKERS` and its arguments, for an object that never changes."""
    if _MAKERS.get(type(value).__name__) is type(value):
        return type(value).__name__, *value.__reduce__()[1]
    if isinstance(value, MethodType):
        return "bound", value.__func__, value.__self__
    if type(value) is functools.partial:
        return "partial", value.func, value.args, tuple(value.keywords.items())
    if isinstance(value, numpy.dtype) and value.names is None:
        return "numpy dtype", value.str
    if isinstance(value, re.Pattern):
        return "pattern", value.pattern, value.flags
    if isinstance(value, MappingProxyType):
        return "proxy", tuple(value.items())
    if isinstance(value, inspect.Signature):  # as torchmetrics keeps, for the arguments' names
        return "signature", *((each.name, int(each.kind)) for each in value.parameters.values())
    if isinstance(value, Step):
        return "step", value.number, value.model, value.optimizer
    if type(value) is weakref.ref and value() is not None:
        return "weakref", value()
    base = value.base if isinstance(value, numpy.ndarray) else None
    return ("array", base) if isinstance(base, Tensor) and base.shape == value.shape else None


def _storage_of(value: Any) -> int | None:
    is_plain = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided
    if is_plain and (value.is_cpu or value.is_cuda) and contents.has_data(value):
        return value.untyped_storage().data_ptr() or None
    if type(value) is numpy.ndarray and value.size and contents.has_data(value):
        owner = value.base if isinstance(value.base, numpy.ndarray) else value
        return int(owner.ctypes.data)
    return None


def _fills_storage(data: Any) -> bool:
    if isinstance(data, numpy.ndarray):
        whole = data.base if isinstance(data.base, numpy.ndarray) else data
        return bool(data.flags.c_contiguous) and data.nbytes == whole.nbytes
    return bool(data.is_contiguous() and data.nbytes == data.untyped_storage().nbytes())


def _layout_in(base: Any, view: Any) -> list[Any] | None:
    """Return a view's shape, strides and offset: in elements for a tensor, or else in bytes."""
    if str(base.dtype).removeprefix("torch.") != str(view.dtype).removeprefix("torch."):
        return None
    if isinstance(view, Tensor):
        size: float = view.untyped_storage().nbytes()
        layout = [list(view.shape), list(view.stride()), view.storage_offset()]
    else:
        whole = view.base if isinstance(view.base, numpy.ndarray) else view
        size = whole.nbytes if whole.flags.c_contiguous else math.inf
        layout = [list(view.shape), list(view.strides), view.ctypes.data - whole.ctypes.data]
    return layout if size <= base.nbytes else None


class Encoder:
    def __init__(self, known: Mapping[str, Any], names: Names, with_data: bool) -> None:
        """Refer to the objects in `known` by their path, since a resume will have them too.

        Without `with_data`, the result only shows that everything can be saved.
        """
        self._known, self._names, self._with_data = known, names, with_data
        self._paths = {id(each): path for path, each in reversed(list(known.items()))}
        self._cleared: dict[int, Any] = {}
        self._made: dict[str, Any] = {}
        self.entries: dict[str, Entry] = {}
        self._named: list[str] = []
        self.is_left_out: Callable[[Any], bool] = lambda _: False

    def add_known(self, known: Mapping[str, Any]) -> None:
        self._paths = {id(each): path for path, each in reversed(list(known.items()))} | self._paths

    def copy_named(self, paths: Collection[str]) -> None:
        """Add a copy of each of these known objects that the entries so far have named."""
        for path in self._named:  # which grows
            if path in paths and _copy_of(path) not in self.entries:
                with suppress(UnsavableError):
                    value, describe = self._known[path], self._describe_leniently
                    self.entries[_copy_of(path)] = self._all_or_nothing(describe, value, path)

    def _describe_leniently(self, value: Any, path: str) -> Entry:
        return self._describe(value, path, is_lenient=True) | {"is_copy": True}

    def encode(self, value: Any, path: str) -> Any:
        """Encode a value. If any part cannot be saved, add no entry and raise UnsavableError."""
        return self._all_or_nothing(self._encode, value, path)

    def encode_items(self, items: Sequence[tuple[Any, Any]], path: str) -> Any:
        return self._all_or_nothing(self._items, items, path)

    def _all_or_nothing(self, encode: Callable[[Any, str], Any], value: Any, path: str) -> Any:
        count = len(self._made)
        try:
            return encode(value, path)
        except (UnsavableError, RecursionError) as error:
            while len(self._made) > count:
                key, made = self._made.popitem()
                del self._paths[id(made)], self.entries[key]
            if isinstance(error, RecursionError):
                raise UnsavableError(value, f"{path}, which is nested too deeply,") from None
            raise

    def _encode(self, value: Any, path: str) -> Any:
        if type(value) is int and value in self._paths:  # as in a dict by id(parameter)
            return {"id": self._paths[value]}
        if contents.is_value(value):
            return value
        if isinstance(value, _CODE) and (name := self._names.of(value)):
            return {"name": name}
        if isinstance(value, tuple | frozenset):
            items = [self._encode(each, f"{path}.{i}") for i, each in enumerate(value)]
            if type(value) is tuple:
                return tuple(items)
            return {"sequence": self._encode(type(value), path), "items": items}
        if id(value) not in self._paths:
            if isinstance(value, RemovableHandle):
                return {"handle": value.id}
            if recipe := _how_to_make(value):
                return {"make": self._encode(recipe, path)}
            key = f"+{path}"
            while key in self.entries:
                key += "'"
            self._paths[id(value)], self._made[key], self.entries[key] = key, value, {}
            self.entries[key] = self._describe(value, path)
        self._named.append(self._paths[id(value)])
        return {"ref": self._paths[id(value)]} | self._sharding(value, path)

    def _items(self, items: Sequence[tuple[Any, Any]], path: str) -> list[Any]:
        keys, values = [key for key, _ in items], [value for _, value in items]
        is_counted = all(type(key) is int and key == number for number, key in enumerate(keys))
        return [None if is_counted else self._many(keys, f"{path}.key"), self._many(values, path)]

    def _many(self, values: Sequence[Any], path: str) -> Any:
        """Encode a list. A long one, such as a replay buffer, takes no entry for each item."""
        if len(values) <= holdings.LONGEST_CONTAINER or any(map(self._is_known, values)):
            return [self._encode(each, f"{path}.{i}") for i, each in enumerate(values)]
        first = values[0]
        if all(type(each) is type(first) for each in values):
            if isinstance(first, tuple) and first and {*map(len, values)} == {len(first)}:
                columns = enumerate(zip(*values, strict=True))
                encoded = [self._many(column, f"{path}.{i}") for i, column in columns]
                return {"rows": self._encode(type(first), path), "columns": encoded}
            if _can_be_stacked(values):
                stack = torch.stack if isinstance(first, Tensor) else numpy.stack
                return {"stacked": stack(list(values)) if self._with_data else None}
        if contents.plain_bytes(list(values)):
            return {"plain": list(values)}
        return [self._encode(each, f"{path}.{i}") for i, each in enumerate(values)]

    def _is_known(self, value: Any) -> bool:
        if type(value) is int:
            return value in self._paths
        return not (type(value) is tuple or holdings.is_scalar(value)) and id(value) in self._paths

    def _sharding(self, value: Any, path: str) -> Entry:
        """Name a parameter that is sharded like this tensor, which a checkpoint may hold whole."""
        if not is_dtensor(value) or isinstance(value, nn.Parameter):
            return {}
        cut = value.shape, value.placements
        for name, each in self._known.items():
            if is_dtensor(each) and (each.shape, each.placements) == cut:
                return {"cut_like": name}
        raise UnsavableError(value, path)

    def _describe(self, value: Any, path: str, is_lenient: bool = False) -> Entry:
        if self.is_left_out(value):
            raise UnsavableError(value, path)
        if contents.is_rng(value):
            return {"rng": self._encode(_how_to_make_rng(value), path)} | data_entry(value)
        if contents.has_data(value):
            is_plain = type(value) in (Tensor, nn.Parameter, numpy.ndarray, bytearray)
            if not (is_plain or is_sharded(value)):
                raise UnsavableError(value, path)
            own = contents.tensor_attributes_of(value).items()
            encoded = {name: self._encode(each, f"{path}.{name}") for name, each in own}
            return data_entry(value) | ({"attributes": encoded} if encoded else {})
        if isinstance(value, FunctionType):
            return self._describe_function(value, path)
        items = contents.items_of(value)
        is_open = isinstance(value, CellType) or contents.is_made_of_attributes(value)
        is_closed = holdings.is_regkit_object(value) or holdings.holds_os_resource(
            value, self._cleared
        )
        is_closed |= holdings.is_from(type(value), *COMPILERS)
        kind = "" if isinstance(value, CellType) else self._names.of(type(value))
        if is_closed or kind is None or (items is None and not is_open):
            raise UnsavableError(value, path)
        entry: Entry = {"class": kind, "attributes": self._attributes(value, path, is_lenient)}
        if isinstance(value, nn.Module):
            entry["buffers"] = buffer_persistence(value)
        if isinstance(value, deque | numpy.ndarray):
            entry["size"] = value.maxlen if isinstance(value, deque) else value.shape
        return entry | ({} if items is None else {"items": self._items(items, path)})

    def _attributes(self, owner: Any, path: str, is_lenient: bool) -> Entry:
        attributes, encoded = contents.attributes_of(owner), {}
        if isinstance(owner, nn.Module):
            attributes |= hook_attributes(owner)
        if isinstance(owner, defaultdict):
            attributes["default_factory"] = owner.default_factory
        for name, value in attributes.items():
            try:
                encoded[name] = self.encode(value, f"{path}.{name}")
            except UnsavableError:
                # `_encodings` has the offsets behind a batch of transformers' tokens.
                if name != "_encodings" and not is_lenient:
                    raise
                encoded[name] = None
        return encoded

    def _describe_function(self, function: FunctionType, path: str) -> Entry:
        is_compiled = str(function.__globals__.get("__name__")).startswith(COMPILERS)
        if is_compiled or not (place := self._names.of_inner(function)):
            raise UnsavableError(function, path)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        attributes = vars(function) | {
            "__defaults__": function.__defaults__,
            "__kwdefaults__": function.__kwdefaults__,
        }
        return {
            "function": place,
            "cells": {name: self._encode(cell, f"{path}.{name}") for name, cell in cells},
            "attributes": {n: self._encode(v, f"{path}.{n}") for n, v in attributes.items()},
        }

    def share_storages(self) -> Entry:
        """Turn a new tensor or array into a view if another has its memory, as `weight.data` does.

        Return the known tensors that share memory with another, where either is a parameter.
        """
        bases: dict[int | None, tuple[str, Any]] = {}
        for path, each in (*self._known.items(), *self._made.items()):
            if (storage := _storage_of(each)) and _fills_storage(each):
                bases.setdefault(storage, (path, each))
        for key, view in self._made.items():
            path, base = bases.get(_storage_of(view), (key, view))
            is_trained = isinstance(view, Tensor) and view.is_leaf and view.requires_grad
            is_alias = base is not view and not is_trained and type(view) is not nn.Parameter
            if is_alias and (layout := _layout_in(base, view)):
                is_array = {"is_array": True} if isinstance(view, numpy.ndarray) else {}
                self.entries[key] = {"view": path, "layout": layout} | is_array
        views = {}
        for name, each in self._known.items():
            path, base = bases.get(_storage_of(each), (name, each))
            has_parameter = nn.Parameter in (type(each), type(base)) and isinstance(each, Tensor)
            if has_parameter and base is not each and each.is_leaf and _layout_in(base, each):
                views[name] = {"view": path, "layout": _layout_in(base, each)}
        return views


def _copy_of(path: str) -> str:
    return f"+{path}{_COPY}"


def _can_be_stacked(values: Sequence[Any]) -> bool:
    first = values[0]
    if type(first) is Tensor and first.layout is torch.strided and contents.has_data(first):
        forms = {(t.shape, t.dtype, t.device, t.requires_grad or t.is_sparse) for t in values}
        return forms == {(first.shape, first.dtype, first.device, False)} and _is_small(first)
    is_array = type(first) is numpy.ndarray and first.ndim > 0 and contents.has_data(first)
    return is_array and len({(a.shape, a.dtype) for a in values}) == 1 and _is_small(first)


def _is_small(data: Any) -> bool:
    return bool(data.nbytes <= _LARGEST_STACKED)


def data_entry(owner: Any) -> Entry:
    gradient = contents.gradient_of(owner)
    return {"data": contents.data_of(owner)} | ({} if gradient is None else {"grad": gradient})


def load_data(owner: Any, entry: Entry) -> None:
    if entry.get("has_moved"):  # its storage was replaced, so it must not share the built one's
        owner.data = entry["data"].detach().to(owner.device, copy=True)
    elif owner is not entry["data"]:
        contents.set_data(owner, entry["data"])
    if "grad" in entry:
        owner.grad = entry["grad"]


def _how_to_make_rng(rng: Any) -> tuple[Any, ...]:
    """Return an RNG's class, and the device or the class of bit generator that it is made with."""
    if isinstance(rng, torch.Generator):
        return torch.Generator, rng.device
    if isinstance(rng, numpy.random.Generator | numpy.random.RandomState):
        return type(rng), getattr(numpy.random, contents.data_of(rng)["bit_generator"])
    return type(rng), None


class Decoder:
    """Rebuilds objects. Raises LookupError for a path or a name that this process lacks."""

    def __init__(
        self, known: Mapping[str, Any], names: Names, entries: Mapping[str, Any], is_reader: bool
    ) -> None:
        """With `is_reader`, use saved copies of the hooks' objects, as a reader has no hooks."""
        self._is_reader = is_reader
        self._objects, self._names, self._entries = dict(known), names, entries
        self._handles: dict[int, RemovableHandle] = {}

    def handle(self, number: int) -> RemovableHandle:
        """Return a placeholder for a torch hook's handle, which removes nothing as yet."""
        if number not in self._handles:
            self._handles[number] = RemovableHandle(OrderedDict())
        return self._handles[number]

    def decode(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self.decode, value))
        if not isinstance(value, dict):
            return value
        if "name" in value:
            return self._names.find(value["name"])
        if "id" in value:
            return id(self._object(value["id"]))
        if "handle" in value:
            return self.handle(value["handle"])
        if "make" in value:
            maker, *arguments = self.decode(value["make"])
            return _MAKERS[maker](*arguments)
        if "sequence" in value:
            return _sequence(self.decode(value["sequence"]), list(map(self.decode, value["items"])))
        found = self._object(value["ref"])
        if "cut_like" in value and not is_dtensor(found):
            found = self._objects[value["ref"]] = cut_like(self._object(value["cut_like"]), found)
        return found

    def decode_items(self, items: list[Any]) -> list[tuple[Any, Any]]:
        values = self._many(items[1])
        keys = range(len(values)) if items[0] is None else self._many(items[0])
        return list(zip(keys, values, strict=True))

    def _many(self, values: Any) -> list[Any]:
        if isinstance(values, list):
            return list(map(self.decode, values))
        if "rows" in values:
            kind, columns = self.decode(values["rows"]), map(self._many, values["columns"])
            return [_sequence(kind, row) for row in zip(*columns, strict=True)]
        if isinstance(stacked := values.get("stacked"), Tensor):
            return [each.clone() for each in stacked]
        return values["plain"] if stacked is None else [each.copy() for each in stacked]

    def holds_copy(self, value: Any) -> bool:
        copies = {id(each) for path, each in self._objects.items() if path.endswith(_COPY)}
        return bool(copies) and any(id(each) in copies for _, each in holdings.walk({"": value}))

    def view(self, entry: Entry) -> Any:
        base, (shape, strides, offset) = self._object(entry["view"]), entry["layout"]
        if not entry.get("is_array"):
            return torch.as_tensor(base).detach().as_strided(shape, strides, offset)
        base = base.detach().numpy() if isinstance(base, Tensor) else base
        return numpy.ndarray(shape, base.dtype, base, offset, strides)

    def _object(self, path: str) -> Any:
        if self._is_reader and path not in self._objects and _copy_of(path) in self._entries:
            path = _copy_of(path)
        if path not in self._objects and path.startswith("+"):
            try:
                self._make(self._entries[path], functools.partial(self._objects.__setitem__, path))
            except LookupError:
                self._objects.pop(path, None)
                raise
        return self._objects[path]

    def _make(self, entry: Entry, register: Callable[[Any], None]) -> None:
        """Build an entry's object. It is registered before it is filled, as it may hold itself."""
        made: Any
        if "view" in entry:
            made = self.view(entry)
        elif "rng" in entry:
            kind, argument = self.decode(entry["rng"])
            if not issubclass(kind, contents.RNGS):
                raise LookupError(kind)
            made = kind(argument() if isinstance(argument, type) else argument)
        elif "data" in entry:
            made = bytearray(entry["data"]) if isinstance(entry["data"], bytes) else entry["data"]
        elif "function" in entry:
            made = self._function(entry)
        else:
            made = _empty(self._names.find(entry["class"]), entry) if entry["class"] else CellType()
        register(made)
        if "data" in entry:
            load_data(made, entry)
        for cell in entry.get("cells", {}).values():
            self._fill_cell(cell["ref"])
        for name, value in entry.get("attributes", {}).items():
            with suppress(LookupError) if "is_copy" in entry else nullcontext():
                set_member(made, name, self.decode(value), entry)
        if "items" in entry:
            contents.set_items(made, self.decode_items(entry["items"]))

    def _function(self, entry: Entry) -> FunctionType:
        """Build a function with empty cells, since they may hold the function itself."""
        code, namespace = self._names.find_inner(*entry["function"])
        paths = [entry["cells"][name]["ref"] for name in code.co_freevars]
        for path in (path for path in paths if path.startswith("+")):
            self._objects.setdefault(path, CellType())
        return FunctionType(code, namespace, closure=tuple(map(self._object, paths)))

    def _fill_cell(self, path: str) -> None:
        cell, entry = self._object(path), self._entries.get(path, {})
        is_new = path.startswith("+") and not holdings.attributes_of(cell)
        for value in entry["attributes"].values() if is_new else ():
            cell.cell_contents = None  # so that a function inside does not fill it again
            try:
                cell.cell_contents = self.decode(value)
            except LookupError:
                del cell.cell_contents
                raise


def _sequence(kind: Any, items: Sequence[Any]) -> Any:
    if not issubclass(kind, tuple | frozenset):
        raise LookupError(kind)
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def _empty(kind: Any, entry: Entry) -> Any:
    if kind is numpy.ndarray:
        return numpy.empty(entry["size"], object)
    base = next(each for each in kind.__mro__ if not isinstance(each.__new__, FunctionType))
    made = base.__new__(kind)
    if isinstance(made, nn.Module):
        nn.Module.__init__(made)
    if isinstance(made, deque):
        deque.__init__(made, (), entry["size"])
    return made


def set_member(owner: Any, name: str, value: Any, entry: Entry) -> None:
    if name in entry.get("buffers", ()):
        vars(owner).pop(name, None)
        nn.Module.register_buffer(owner, name, value, entry["buffers"][name])
    else:
        contents.set_attribute(owner, name, value)

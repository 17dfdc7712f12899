"""Turns the objects that a step has made into entries of a checkpoint, and back.

A number, a text or a tuple stands in place. Any other new object gets an entry of its own, so that
two attributes that share it still do after a resume. An object that existed at the start is only
named, by its path. Classes and functions are named too, so no code is stored.
"""

import copy
import functools
import importlib
import random
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from regkit.engine import holdings
from regkit.engine.attributes import contents
from regkit.runtime.torch_private.modules import buffer_persistence, hook_attributes
from regkit.weights.shards import cut_like, is_dtensor, is_sharded

Entry = dict[str, Any]
_CODE = (type, FunctionType, BuiltinFunctionType, ModuleType)


class CannotKeepError(Exception):
    def __init__(self, value: Any) -> None:
        self.kind = type(value).__qualname__


class Names:
    """Names classes, functions and Python modules, and finds them again."""

    def __init__(self, known: set[type]) -> None:
        """`known` are the classes of the built objects, which may be local ones."""
        self._found: dict[str, Any] = {self._name(each): each for each in known}
        self._modules = [sys.modules.get(each.__module__) for each in known]

    @staticmethod
    def _name(code: Any) -> str:
        if isinstance(code, ModuleType):
            return f"{code.__name__}:"
        module, name = str(code.__module__), code.__qualname__
        if holdings.is_users_code(code):  # a plugin's module name spells out its folder
            module = "." + module.rpartition(".")[2]
        return f"{module}:{code.__name__ if isinstance(code, BuiltinFunctionType) else name}"

    def of(self, code: Any) -> str | None:
        with suppress(LookupError):
            return name if self.find(name := self._name(code)) is code else None
        return None

    def find(self, name: str) -> Any:
        if name not in self._found:
            self._found[name] = self._search(*name.split(":"))
        return self._found[name]

    def _search(self, module: str, name: str) -> Any:
        candidates: list[Any] = []
        if module.startswith("."):
            modules = filter(None, [*self._modules, *reversed(list(sys.modules.values()))])
            candidates = [m for m in modules if f".{getattr(m, '__name__', '')}".endswith(module)]
        else:
            with suppress(ImportError):
                candidates = [importlib.import_module(module)]
        for each in candidates:
            with suppress(AttributeError):
                return functools.reduce(getattr, name.split(".") if name else [], each)
        raise LookupError(f"{module.lstrip('.')}.{name}")


def _storage_of(value: Any) -> int | None:
    is_plain = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided
    if is_plain and (value.is_cpu or value.is_cuda) and contents.has_data(value):
        return value.untyped_storage().data_ptr() or None
    return None


def _fills_storage(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


class Encoder:
    def __init__(self, known: Mapping[str, Any], names: Names) -> None:
        """`known` has the objects that a resume will have too, by path."""
        self._known, self._names = known, names
        self._paths = {id(each): path for path, each in reversed(list(known.items()))}
        self._cleared: dict[int, Any] = {}
        self.entries: dict[str, Entry] = {}
        self.made: dict[str, Any] = {}
        """The objects that `entries` describe."""

    def encode_or_nothing(self, value: Any, path: str) -> Any:
        """Like `encode`, but a failure leaves no entry behind."""
        count = len(self.made)
        try:
            return self.encode(value, path)
        except (CannotKeepError, RecursionError) as error:
            while len(self.made) > count:
                key, made = self.made.popitem()
                del self._paths[id(made)], self.entries[key]
            raise error if isinstance(error, CannotKeepError) else CannotKeepError(value) from None

    def encode(self, value: Any, path: str) -> Any:
        if type(value) is int and value in self._paths:  # as in a dict by id(parameter)
            return {"id": self._paths[value]}
        if contents.is_value(value):
            return value
        if isinstance(value, _CODE) and (name := self._names.of(value)):
            return {"name": name}
        if isinstance(value, tuple | frozenset):
            items = [self.encode(each, f"{path}.{i}") for i, each in enumerate(value)]
            if type(value) is tuple:
                return tuple(items)
            return {"sequence": self.encode(type(value), path), "items": items}
        if call := self._call_that_makes(value):
            return {"call": self.encode(call, path)}
        if id(value) not in self._paths:
            key = f"+{path}"
            while key in self.entries:
                key += "'"
            self._paths[id(value)], self.made[key], self.entries[key] = key, value, {}
            self.entries[key] = self._describe(value, path)
        return {"ref": self._paths[id(value)]} | self._sharding(value)

    def _call_that_makes(self, value: Any) -> tuple[Any, ...] | None:
        if type(value) in contents.REBUILT_FROM_ARGUMENTS:
            return type(value), value.__reduce__()[1], ()
        if id(value) in self._paths:
            return None
        if isinstance(value, MethodType):
            return getattr, (value.__self__, value.__name__), ()
        if type(value) is functools.partial:
            return functools.partial, (value.func, *value.args), tuple(value.keywords.items())
        return None

    def _sharding(self, value: Any) -> Entry:
        """Name a parameter that is cut as this tensor is, since a checkpoint may hold it whole."""
        if not is_dtensor(value) or isinstance(value, nn.Parameter):
            return {}
        for path, each in self._known.items():
            if is_dtensor(each) and (each.shape, each.placements) == (
                value.shape,
                value.placements,
            ):
                return {"cut_like": path}
        raise CannotKeepError(value)

    def _describe(self, value: Any, path: str) -> Entry:
        if contents.is_rng(value):
            return {"rng": self.encode(_call_that_makes_rng(value), path)} | data_entry(value)
        if contents.has_data(value):
            is_plain = type(value) in (Tensor, nn.Parameter, numpy.ndarray, bytearray)
            if not (is_plain or is_sharded(value)):
                raise CannotKeepError(value)
            return data_entry(value)
        items = contents.items_of(value)
        is_closed = holdings.is_regkits(value) or holdings.is_service(value, self._cleared)
        if is_closed or (items is None and not contents.is_made_of_attributes(value)):
            raise CannotKeepError(value)
        if self._names.of(type(value)) is None:
            raise CannotKeepError(value)
        entry: Entry = {"class": self.encode(type(value), path)}
        attributes = contents.attributes_of(value)
        if isinstance(value, nn.Module):
            attributes |= hook_attributes(value)
            entry["buffers"] = buffer_persistence(value)
        if isinstance(value, deque):
            entry["maxlen"] = value.maxlen
        if isinstance(value, defaultdict):
            attributes["default_factory"] = self._keepable_factory(value.default_factory)
        entry["attributes"] = {n: self.encode(v, f"{path}.{n}") for n, v in attributes.items()}
        return entry | ({} if items is None else {"items": self.encode_items(items, path)})

    def _keepable_factory(self, factory: Any) -> Any:
        """Replace a lambda, which cannot be kept, by what it makes."""
        is_lambda = isinstance(factory, FunctionType) and not self._names.of(factory)
        return functools.partial(copy.deepcopy, factory()) if is_lambda else factory

    def encode_items(self, items: list[tuple[Any, Any]], path: str) -> list[list[Any]]:
        keys = [self.encode(key, f"{path}.key") for key, _ in items]
        return [keys, [self.encode(each, f"{path}.{i}") for i, (_, each) in enumerate(items)]]

    def share_storages(self) -> None:
        """Turn a new tensor into a view if another has its memory, as `weight.data` does."""
        bases: dict[int | None, tuple[str, Tensor]] = {}
        for path, each in (*self._known.items(), *self.made.items()):
            if (storage := _storage_of(each)) and _fills_storage(each):
                bases.setdefault(storage, (path, each))
        for key, view in self.made.items():
            path, base = bases.get(_storage_of(view), (key, view))
            if base is not view and base.dtype == view.dtype and type(view) is Tensor:
                layout = [list(view.shape), list(view.stride()), view.storage_offset()]
                self.entries[key] = {"view": path, "layout": layout}


def data_entry(owner: Any) -> Entry:
    return {"data": contents.data_of(owner)}


def _call_that_makes_rng(rng: Any) -> tuple[Any, ...]:
    """Return its class, and the device or the class of bit generator that it is made with."""
    if isinstance(rng, torch.Generator):
        return torch.Generator, rng.device
    if isinstance(rng, numpy.random.Generator | numpy.random.RandomState):
        name = contents.data_of(rng)["bit_generator"]
        return type(rng), getattr(numpy.random, name)
    return (random.Random if isinstance(rng, random.Random) else type(rng)), None


class Decoder:
    """Raises LookupError for a path or a name that this process does not have."""

    def __init__(self, known: Mapping[str, Any], names: Names, entries: Mapping[str, Any]) -> None:
        self._objects, self._names, self._entries = dict(known), names, entries

    def decode(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self.decode, value))
        if not isinstance(value, dict):
            return value
        if "name" in value:
            return self._names.find(value["name"])
        if "id" in value:
            return id(self._object(value["id"]))
        if "call" in value:
            function, arguments, keywords = self.decode(value["call"])
            return function(*arguments, **dict(keywords))
        if "sequence" in value:
            kind, items = self.decode(value["sequence"]), list(map(self.decode, value["items"]))
            return kind(*items) if hasattr(kind, "_fields") else kind(items)
        found = self._object(value["ref"])
        if "cut_like" in value and not is_dtensor(found):
            found = self._objects[value["ref"]] = cut_like(self._object(value["cut_like"]), found)
        return found

    def decode_items(self, items: list[list[Any]]) -> list[tuple[Any, Any]]:
        return list(zip(*(map(self.decode, each) for each in items), strict=True))

    def _object(self, path: str) -> Any:
        if path not in self._objects and path.startswith("+"):
            try:
                self._make(self._entries[path], functools.partial(self._objects.__setitem__, path))
            except LookupError:
                self._objects.pop(path, None)
                raise
        return self._objects[path]

    def _make(self, entry: Entry, register: Callable[[Any], None]) -> None:
        """Register the object before it is filled, since it may hold itself."""
        if "view" in entry:
            register(self._object(entry["view"]).detach().as_strided(*entry["layout"]))
        elif "rng" in entry:
            kind, argument = self.decode(entry["rng"])
            register(rng := kind(argument() if isinstance(argument, type) else argument))
            contents.set_data(rng, entry["data"])
        elif "data" in entry:
            data = entry["data"]
            register(bytearray(data) if isinstance(data, bytes) else data)
        else:
            register(made := _empty(self.decode(entry["class"]), entry))
            for name, value in entry["attributes"].items():
                set_member(made, name, self.decode(value), entry)
            if "items" in entry:
                contents.set_items(made, self.decode_items(entry["items"]))


def _empty(kind: Any, entry: Entry) -> Any:
    base = next(each for each in kind.__mro__ if not isinstance(each.__new__, FunctionType))
    made = base.__new__(kind)
    if isinstance(made, nn.Module):
        nn.Module.__init__(made)
    if isinstance(made, deque):
        deque.__init__(made, (), entry["maxlen"])
    return made


def set_member(owner: Any, name: str, value: Any, entry: Entry) -> None:
    if name in entry.get("buffers", ()):
        vars(owner).pop(name, None)
        nn.Module.register_buffer(owner, name, value, entry["buffers"][name])
    else:
        contents.set_attribute(owner, name, value)

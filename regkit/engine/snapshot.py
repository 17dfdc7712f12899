"""Undoes what a trial pass changes in the model, the task, the data and their globals."""

import builtins
import functools
import inspect
import io
import logging
import math
import sys
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from regkit.engine import holdings
from regkit.engine.attributes import contents
from regkit.engine.attributes.built import ABSENT, WRAPPERS, is_hook
from regkit.engine.attributes.torch_hooks import TorchHooks
from regkit.kinds.logged import collecting
from regkit.registry.errors import is_library_file
from regkit.runtime.patching import patched, variable
from regkit.runtime.torch_private import DYNAMO, dispatch
from regkit.weights.shards import is_dtensor, is_sharded, local

_CACHED: Any = type(functools.cache(print))
_LARGEST_ARRAY = 2**26  # bytes; anything larger is not copied
_LONGEST_STATE = 50_000  # items


class UntestableError(Exception):
    """A trial cannot be made. The text completes "since ..."."""


class RestoreError(RuntimeError):
    """A trial has left a trace, so the run cannot go on."""


class Snapshot(dispatch.TorchDispatchMode):
    """Records all that the roots hold. While entered, it copies a tensor before its first write."""

    def __init__(self, roots: Mapping[str, Any], longest: float = math.inf) -> None:
        """Record the roots. A container of over `longest` items is taken for read-only data."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._longest = longest
        self._iterators: list[str] = []
        self._cleared: dict[int, Any] = {}
        self._attributes: list[tuple[Any, dict[str, Any]]] = []
        self._items: list[tuple[Any, list[tuple[Any, Any]]]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        self._caches: list[tuple[Any, int]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._large_arrays: list[Any] = []
        self._long: dict[str, Any] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._rngs: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor | None, Tensor | None, bool]] = []
        self._by_storage: dict[int | None, list[Tensor]] = {}
        self._written: dict[int | None, list[tuple[Tensor, Tensor]]] = {}
        self.modules: dict[str, nn.Module] = {}
        for path, each in holdings.walk(roots, self._enters, members_of=self._members):
            self._record(path, each)
        self._torch_hooks = TorchHooks(self.modules)

    def _enters(self, value: Any) -> bool:
        if contents.is_value(value) or contents.has_data(value):
            return False
        if not _is_component(value) and holdings.holds_os_resource(value, self._cleared):
            return False
        if isinstance(value, (list, tuple, dict, deque, _CACHED, *WRAPPERS)):
            return True
        is_engines = holdings.is_regkit_object(value) and not _is_component(value)
        return not is_engines and contents.is_made_of_attributes(value)

    def _members(self, owner: Any) -> dict[Any, Any]:
        attributes = _attributes_of(owner)
        self._attributes.append((owner, attributes))
        found = dict(contents.items_of(owner) or ()) | attributes
        if isinstance(owner, nn.Module):
            hooks = enumerate(contents.torch_hooks_of(owner))
            found |= {f"(hook {number})": hook.function for number, hook in hooks}
        if isinstance(owner, FunctionType) and holdings.is_users_code(owner):
            found |= {"(defaults)": owner.__defaults__, "(keywords)": owner.__kwdefaults__}
            found |= {"(attributes)": vars(owner)}
            names = set(holdings.names_used_by(owner.__code__))
            found |= self._record_globals(owner.__globals__, names)
        if isinstance(owner, _CACHED):
            found["(function)"] = owner.__wrapped__
        for kind in filter(holdings.is_users_code, type(owner).__mro__):  # for their globals
            methods = inspect.getmembers_static(
                kind, lambda m: isinstance(m, FunctionType | _CACHED)
            )
            found |= {f"{name}()": method for name, method in methods}
        return found

    def _record_globals(self, scope: dict[str, Any], names: set[str]) -> dict[str, Any]:
        """Record and return the globals with these names, also in the user's imported modules."""
        modules = (each for name in names if isinstance(each := scope.get(name), ModuleType))
        found: dict[str, Any] = {}
        for each in (scope, *(vars(module) for module in modules if _is_users_module(module))):
            self._globals += [(each, name, each.get(name, ABSENT)) for name in names]
            prefix = "" if each is scope else f"{each['__name__']}."
            found |= {prefix + name: each[name] for name in names & each.keys()}
        return found

    def _record(self, path: str, value: Any) -> None:
        if isinstance(value, Tensor):
            data = None if is_sharded(value) else value.data
            self._tensors.append((value, data, contents.gradient_of(value), value.requires_grad))
            if (storage := _storage_of(value)) is not None:
                self._by_storage.setdefault(storage, []).append(local(value.data))
            if storage is not None and _may_be_viewed(value):
                self._copies.append((value.data, value.data.clone()))
        elif isinstance(value, _CACHED):
            self._caches.append((value, value.cache_info().misses))
        elif contents.is_rng(value):
            self._rngs.append((value, contents.data_of(value)))
        elif type(value) is numpy.ndarray:
            if value.flags.writeable and value.nbytes <= _LARGEST_ARRAY:
                self._arrays.append((value, value.copy()))
            elif value.flags.writeable:
                self._large_arrays.append(value)
        elif isinstance(value, nn.Module):
            self.modules[path] = value
        elif isinstance(value, list | dict | set | deque):
            if len(value) <= self._longest:
                self._items.append((value, contents.items_of(value) or []))
            if len(value) > holdings.LONGEST_CONTAINER:
                self._long[path] = value
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self._iterators += [] if contents.is_made_of_attributes(value) else [path]

    def enter_long_containers(self, roots: tuple[str, ...]) -> str | None:
        """Record the items of long containers too. Return the path of one that is too long."""
        long = {path: each for path, each in self._long.items() if path.startswith(roots)}
        long = {p: e for p, e in long.items() if not all(map(holdings.is_scalar, _values_of(e)))}
        for path, each in holdings.walk(long, self._enters, _LONGEST_STATE, self._members):
            self._record(path, each)
        return next((path for path, each in long.items() if len(each) > _LONGEST_STATE), None)

    @contextmanager
    def large_arrays_locked(self) -> Iterator[None]:
        """Make arrays that are too large to copy read-only, so a trial that writes to one fails."""
        with ExitStack() as stack:
            for each in self._large_arrays:
                stack.callback(each.setflags, write=True)
                each.setflags(write=False)
            yield

    @property
    def iterator(self) -> str | None:
        """The path of an iterator that a trial may use up. No trial calls a hook."""
        return next((path for path in self._iterators if not is_hook(path)), None)

    def require_no_iterators(self) -> None:
        if self.iterator:
            raise UntestableError(f"a trial would use up {self.iterator}")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for storage in map(_storage_of, dispatch.written_by(func, args, kwargs)):
            if storage in self._by_storage and storage not in self._written:
                views = self._by_storage[storage]
                self._written[storage] = [(each, each.to("cpu", copy=True)) for each in views]
        return func(*args, **kwargs)

    def has_changes(self) -> bool:
        """Return whether `restore` has anything to do, apart from RNG objects and gradients."""
        return (
            bool(self._written)
            or any(not _is_same(_attributes_of(o).items(), a.items()) for o, a in self._attributes)
            or any(not _is_same(contents.items_of(o), items) for o, items in self._items)
            or any(names.get(name, ABSENT) is not value for names, name, value in self._globals)
            or any(now.tobytes() != before.tobytes() for now, before in self._arrays)
            or any(d is not None and _storage_of(t) != _storage_of(d) for t, d, *_ in self._tensors)
        )

    def restore(self, with_rngs: bool = True) -> None:
        """Put everything back. Call this outside the `with` block."""
        try:
            self._restore(with_rngs)
        except Exception as error:
            raise RestoreError(f"regkit cannot undo its trial pass: {error}") from error

    def _restore(self, with_rngs: bool) -> None:
        for owner, before in self._attributes:
            now = _attributes_of(owner)
            added = now.keys() - before.keys()
            for name in added and added & holdings.attributes_of(owner).keys():
                delattr(owner, name)
            for name, value in before.items():
                if now.get(name, ABSENT) is not value:
                    contents.set_attribute(owner, name, value)
        for owner, items in self._items:
            if not _is_same(contents.items_of(owner), items):
                contents.set_items(owner, items)
        for names, name, value in self._globals:
            names.pop(name, None) if value is ABSENT else names.update({name: value})
        for number, (cached, misses) in enumerate(self._caches):
            if cached.cache_info().misses != misses:  # it may hold a trial's constant draws
                cached.cache_clear()
                self._caches[number] = cached, 0
        for owner, data in self._arrays + (self._rngs if with_rngs else []):
            contents.set_data(owner, data)
        while self._written:
            for view, values in self._written.popitem()[1]:
                if 0 not in view.stride():
                    view.copy_(values)
        for view, values in self._copies:
            if not view.equal(values):
                view.copy_(values)
        for tensor, data, gradient, requires_grad in self._tensors:
            if data is not None and _storage_of(tensor) != _storage_of(data):
                tensor.data = data
            if tensor.is_leaf and (requires_grad or tensor.requires_grad):
                tensor.requires_grad_(requires_grad).grad = gradient
        self._torch_hooks.remove_added()


@contextmanager
def unobserved() -> Iterator[None]:
    """Run a trial uncompiled, and without its prints, logs, warnings and breakpoints."""
    with ExitStack() as stack:
        if DYNAMO in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(patched(builtins, "print", lambda *_, **__: None))
        stack.enter_context(variable("PYTHONBREAKPOINT", "0"))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(collecting())
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        yield


def _attributes_of(owner: Any) -> dict[str, Any]:
    return contents.attributes_of(owner, whole=True) | contents.class_attributes_of(
        owner, whole=True
    )


def _values_of(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _may_be_viewed(tensor: Tensor) -> bool:
    """Return whether `tensor.numpy()` may be written to, which no dispatch mode sees."""
    is_plain = type(tensor) is Tensor and tensor.is_cpu and not tensor.requires_grad
    is_own = is_plain and tensor.is_contiguous() and not tensor.is_inference()
    return is_own and tensor.nbytes <= _LARGEST_ARRAY // 16


def _is_users_module(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    return bool(file) and not is_library_file(str(file))


def _is_component(value: Any) -> bool:
    return holdings.is_from(type(value), "regkit.components.")


def _is_same(now: Any, before: Any) -> bool:
    pairs = zip(now, before, strict=True)
    are_same = (contents.is_same(a[0], b[0]) and a[1] is b[1] for a, b in pairs)
    return len(now) == len(before) and all(are_same)


def _storage_of(tensor: Tensor) -> int | None:
    if is_dtensor(tensor):
        tensor = local(tensor)
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    is_plain = is_dense and contents.has_data(tensor) and not is_sharded(tensor)
    return dispatch.storage_id(tensor.untyped_storage()) if is_plain else None

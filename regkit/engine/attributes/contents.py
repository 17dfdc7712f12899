"""Reads and writes what one object holds: its items, its attributes or its data."""

import dis
import enum
import functools
import inspect
import marshal
import pickle
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from regkit.debug.hashing import checksums, fingerprint
from regkit.engine import holdings
from regkit.runtime.torch_private.modules import RegisteredHook, registered_hooks
from regkit.weights.shards import assign, dtype_of, is_sharded, shape_of

_OF_CLASS = "__class__."
_VALUES = (enum.Enum, PurePath, torch.dtype, torch.device, numpy.generic)
_NUMPY_RNGS = (numpy.random.Generator, numpy.random.RandomState, numpy.random.BitGenerator)
RNGS = (random.Random, torch.Generator, *_NUMPY_RNGS)
_STRATEGY_ATTRS = ("__composable", "ds_", "applied_pre_backward", "pre_bwd_fn", "post_bwd_fn")
_TENSOR_INTERNALS = ("__", "_is_", "_has_", "_dynamo", "_specialized")
_DISTRIBUTING = ("torch.distributed.", "torch_xla.", "deepspeed.", "accelerate.")


def is_value(value: Any) -> bool:
    """Return whether a value is immutable, so that a checkpoint holds it as it is."""
    return holdings.is_scalar(value) or isinstance(value, _VALUES)


def is_same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    return type(one) is type(other) and holdings.is_scalar(one) and repr(one) == repr(other)


def is_private_to_library(owner: Any, name: str) -> bool:
    """Return whether it is a private attribute that a library's class manages, such as a cache."""
    if not name.startswith("_"):
        return False
    users = [kind for kind in type(owner).__mro__ if holdings.is_users_code(kind)]
    methods = (each for kind in users for each in vars(kind).values())
    codes = (getattr(inspect.unwrap(each), "__code__", None) for each in methods if callable(each))
    others = set(type(owner).__mro__) - {*users, object, nn.Module}
    return bool(others) and not any(name in code.co_names for code in codes if code)


def items_of(owner: Any) -> list[tuple[Any, Any]] | None:
    """Return a container's keys and values, or None for any other object."""
    if isinstance(owner, dict):
        return list((OrderedDict if isinstance(owner, OrderedDict) else dict).items(owner))
    if isinstance(owner, set):
        return [(each, None) for each in owner]
    if type(owner) is numpy.ndarray and owner.dtype == object:
        return list(enumerate(owner.flat))
    return list(enumerate(owner)) if isinstance(owner, list | tuple | deque) else None


def set_items(owner: Any, items: list[tuple[Any, Any]]) -> None:
    """Replace a container's content through its base class, since a subclass may forbid that."""
    if isinstance(owner, numpy.ndarray):
        for index, value in items:
            owner[numpy.unravel_index(index, owner.shape)] = value
        return
    base: Any = next(b for b in (OrderedDict, dict, set, list, deque) if isinstance(owner, b))
    base.clear(owner)
    for key, value in items:
        if isinstance(owner, dict):
            base.__setitem__(owner, key, value)
        elif isinstance(owner, set):
            base.add(owner, key)
        else:
            base.append(owner, value)


def attributes_of(owner: Any, whole: bool = False) -> dict[str, Any]:
    """Return the attributes that may be state, without those of torch and of the strategies.

    With `whole`, that includes those that `not_checkpointed` names.
    """
    found = holdings.attributes_of(owner)
    if isinstance(owner, nn.Module):
        found = {name: each for name, each in found.items() if not name.startswith(_STRATEGY_ATTRS)}
        found["training"] = owner.training
    if isinstance(owner, nn.RNNBase) and not whole:  # an RNN rebuilds these, as FSDP swaps them
        found = {name: each for name, each in found.items() if not name.startswith("_flat_weight")}
    found = {name: each for name, each in found.items() if not _is_strategy_state(each)}
    return found if whole else _without_left_out(owner, found)


def tensor_attributes_of(value: Any) -> dict[str, Any]:
    """Return what has been set on a tensor, as in `weight.mask = ...`."""
    own = vars(value) if type(value) in (Tensor, nn.Parameter) else {}
    if any(name.startswith(("ds_", "_hp_mapping")) for name in own):  # DeepSpeed's bookkeeping
        return {}
    own = {name: each for name, each in own.items() if not name.startswith(_TENSOR_INTERNALS)}
    return own and _without_left_out(value, own)


def class_attributes_of(owner: Any, whole: bool = False) -> dict[str, Any]:
    """Return the data on the user's classes of this object, which `self.seen.append` changes."""
    found = {
        name: value
        for kind in filter(holdings.is_users_code, reversed(type(owner).__mro__))
        for name, value in vars(kind).items()
        if not (name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__"))
    }
    found = found if whole else _without_left_out(owner, found)
    return {_OF_CLASS + name: value for name, value in found.items()}


def _without_left_out(owner: Any, found: dict[str, Any]) -> dict[str, Any]:
    own = getattr(owner, "__dict__", {}) if found else {}
    patterns = own.get("not_checkpointed", getattr(type(owner), "not_checkpointed", ()))
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = {name: value for name, value in found.items() if not fnmatchcase(name, pattern)}
    return found


def names_in(kind: type, method: str) -> set[str]:
    """Return the attributes and globals that a method names, in any class that defines it."""
    methods = (inspect.unwrap(vars(base)[method]) for base in kind.__mro__ if method in vars(base))
    return {
        name for each in methods if hasattr(each, "__code__") for name in each.__code__.co_names
    }


def attributes_set_by(function: Any) -> set[str]:
    code = getattr(inspect.unwrap(function) if callable(function) else None, "__code__", None)
    return _stored_by(code) if isinstance(code, CodeType) else set()


@functools.cache
def _stored_by(code: CodeType) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"}


def plain_bytes(container: Any) -> bytes | None:
    """Return a container as bytes, quickly, if it has only numbers, text, arrays and containers."""
    try:
        is_plain = type(container) in (list, dict, set)
        return marshal.dumps(container if is_plain else items_of(container), 2)
    except ValueError:
        return None


def is_plain_table(value: Any) -> bool:
    """Return whether it is a long container of plain data, which is compared as a whole."""
    is_container = type(value) in (list, dict, set, deque, OrderedDict, Counter, defaultdict)
    return is_container and len(value) > holdings.LONGEST_CONTAINER and bool(plain_bytes(value))


def gradient_of(value: Any) -> Tensor | None:
    is_leaf = isinstance(value, Tensor) and value.is_leaf and not is_sharded(value)
    return value.grad if is_leaf else None


def _is_strategy_state(value: Any) -> bool:
    """Return whether a value is internal state of a library for distributed training."""
    is_plain = is_value(value) or isinstance(value, Tensor | nn.Module)
    return not is_plain and holdings.is_from(type(value), *_DISTRIBUTING)


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """Set an attribute without the user's `__setattr__`, which has already had its effect."""
    if name.startswith(_OF_CLASS):
        name = name.removeprefix(_OF_CLASS)
        kinds = (kind for kind in type(owner).__mro__ if name in vars(kind))
        setattr(next(kinds, type(owner)), name, value)
    elif isinstance(owner, nn.Module):
        nn.Module.__setattr__(owner, name, value)
    elif isinstance(owner, FunctionType):
        setattr(owner, name, value)
    elif name in getattr(owner, "__dict__", ()):
        vars(owner)[name] = value
    else:
        object.__setattr__(owner, name, value)


def function_of(hook: Any) -> Any:
    """Return the function or the class that a torch hook runs."""
    for name in ("hook", "func", "__func__"):  # torch's wrapper, a partial, a method
        hook = getattr(hook, name, hook)
    return hook if hasattr(hook, "__qualname__") else type(hook)


def torch_hooks_of(owner: Any) -> Iterator[RegisteredHook]:
    """Yield the object's torch hooks, except those of strategies and built-in parts."""
    for hook in registered_hooks(owner):
        if not holdings.is_from(function_of(hook.function), "regkit.", *_DISTRIBUTING):
            yield hook


def is_rng(value: Any) -> bool:
    return isinstance(value, RNGS) and not isinstance(value, random.SystemRandom)


def has_data(value: Any) -> bool:
    """Return whether it is a tensor, an array or an RNG that a checkpoint can hold."""
    if isinstance(value, Tensor):
        return not (value.is_quantized or value.is_nested or value.is_meta)
    if isinstance(value, numpy.ndarray):
        return not value.dtype.hasobject
    return isinstance(value, bytearray) or is_rng(value)


def data_of(owner: Any) -> Any:
    if isinstance(owner, torch.Generator):
        return owner.get_state()
    if isinstance(owner, random.Random):
        return owner.getstate()
    if isinstance(owner, numpy.random.RandomState):
        return owner.get_state(legacy=False)
    if isinstance(owner, numpy.random.Generator):
        return owner.bit_generator.state
    if isinstance(owner, numpy.random.BitGenerator):
        return owner.state
    return bytes(owner) if isinstance(owner, bytearray) else owner


def form_of(owner: Any) -> str:
    """Return a tensor's or an array's shape and dtype."""
    if isinstance(owner, Tensor):
        return f"{list(shape_of(owner))} of {dtype_of(owner)}"
    return f"{list(owner.shape)} of {owner.dtype}" if isinstance(owner, numpy.ndarray) else ""


@torch.no_grad()
def set_data(owner: Any, data: Any) -> None:
    """Write in place, so that whatever shares the object sees the change."""
    if isinstance(owner, Tensor):
        is_dense = owner.layout is torch.strided and 0 not in owner.stride()
        if is_sharded(owner) or (is_dense and form_of(owner) == form_of(data)):
            assign(owner, data)
        else:
            owner.data = data.detach().to(owner.device, copy=True)
    elif isinstance(owner, numpy.ndarray):
        if owner.shape != data.shape:
            owner.resize(data.shape, refcheck=False)
        owner[...] = data
    elif isinstance(owner, bytearray):
        owner[:] = data
    elif isinstance(owner, torch.Generator):
        owner.set_state(data.cpu())
    elif isinstance(owner, random.Random):
        owner.setstate(data)
    elif isinstance(owner, numpy.random.RandomState):
        owner.set_state(data)
    else:
        getattr(owner, "bit_generator", owner).state = data


def fingerprint_of(owner: Any) -> Any:
    """Return a fingerprint of the object's data, or None if it cannot be read."""
    if isinstance(owner, Tensor):
        tensors: list[Any] = [each for each in (owner, gradient_of(owner)) if has_data(each)]
        return [(form_of(each), checksums(each).tolist()) for each in tensors] or None
    if items_of(owner) is not None:
        return hash(plain_bytes(owner))
    if isinstance(owner, numpy.memmap):  # its file keeps it
        return None
    if has_data(owner) or hasattr(type(owner), "iloc"):
        return fingerprint(data_of(owner))
    with suppress(Exception):  # the bytes are only compared, and never stored
        return hash(pickle.dumps(owner))
    return None


def is_made_of_attributes(value: Any) -> bool:
    """Return whether Python code can see all of its state, unlike that of an extension type."""
    try:
        object.__new__(type(value))
    except TypeError:
        return type(value).__name__ == "SimpleNamespace"
    return type(value) is not object and not hasattr(type(value), "iloc")

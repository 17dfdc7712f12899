"""Reads and writes what one object holds: its items, its attributes or its data."""

import enum
import inspect
import pickle
import random
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from regkit.debug.hashing import checksums, fingerprint
from regkit.engine import holdings
from regkit.engine.schedulers import is_optimizer
from regkit.runtime.torch_private.modules import hook_tables
from regkit.weights.shards import assign, dtype_of, is_sharded, shape_of

REBUILT_FROM_ARGUMENTS = (date, datetime, timedelta, Decimal, range, slice)
_OF_CLASS = "__class__."
_VALUES = (enum.Enum, PurePath, torch.dtype, torch.device, numpy.generic)
_NUMPY_RNGS = (numpy.random.Generator, numpy.random.RandomState, numpy.random.BitGenerator)
_OPTIMIZERS_OWN = ("_optimizer_", "_opt_called", "_zero_grad", "_warned", "_step_")
_STRATEGIES_OWN = ("__composable", "ds_", "applied_pre_backward", "pre_bwd_fn", "post_bwd_fn")
_DISTRIBUTING = ("torch.distributed.", "torch_xla.", "deepspeed.", "accelerate.")


def is_value(value: Any) -> bool:
    """Return whether it is immutable, and a checkpoint holds it as it is."""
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
    return list(enumerate(owner)) if isinstance(owner, list | tuple | deque) else None


def set_items(owner: Any, items: list[tuple[Any, Any]]) -> None:
    """Replace a container's content through its base class, since a subclass may forbid that."""
    base: Any = next(b for b in (OrderedDict, dict, set, list, deque) if isinstance(owner, b))
    base.clear(owner)
    for key, value in items:
        if isinstance(owner, dict):
            base.__setitem__(owner, key, value)
        elif isinstance(owner, set):
            base.add(owner, key)
        else:
            base.append(owner, value)


def attributes_of(owner: Any) -> dict[str, Any]:
    """Return the attributes that may be state, without those of torch and of the strategies."""
    found = holdings.attributes_of(owner)
    if not found and not isinstance(owner, nn.Module):
        return found
    skipped = {name for name in found if _is_left_out(owner, name)}
    skipped.add("distributed_available_fn")  # trainer.exact sets it on a metric
    skipped |= {name for name, value in found.items() if _is_strategys(value)}
    if isinstance(owner, nn.Module):
        found["training"] = owner.training
        skipped |= {name for name in found if name.startswith(_STRATEGIES_OWN)}
    elif is_optimizer(owner):
        skipped |= {name for name in found if name.startswith(_OPTIMIZERS_OWN)}
    return {name: value for name, value in found.items() if name not in skipped}


def class_attributes_of(owner: Any) -> dict[str, Any]:
    """Return the data on the user's classes of this object, which `self.seen.append` changes."""
    return {
        f"{_OF_CLASS}{name}": value
        for kind in filter(holdings.is_users_code, reversed(type(owner).__mro__))
        for name, value in vars(kind).items()
        if not (name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__"))
        if not _is_left_out(owner, name)
    }


def _is_left_out(owner: Any, name: str) -> bool:
    own = getattr(owner, "__dict__", {})
    patterns = own.get("not_checkpointed", getattr(type(owner), "not_checkpointed", ()))
    patterns = [patterns] if isinstance(patterns, str) else patterns
    return any(fnmatchcase(name, each) for each in patterns)


def _is_strategys(value: Any) -> bool:
    """Return whether it is the bookkeeping of a library that distributes the training."""
    is_plain = is_value(value) or isinstance(value, Tensor | nn.Module)
    return not is_plain and holdings.is_from(type(value), *_DISTRIBUTING)


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """Set it past any `__setattr__` of the user's, which has had its effect once already."""
    if name.startswith(_OF_CLASS):
        name = name.removeprefix(_OF_CLASS)
        kinds = (kind for kind in type(owner).__mro__ if name in vars(kind))
        setattr(next(kinds, type(owner)), name, value)
    elif isinstance(owner, nn.Module):
        nn.Module.__setattr__(owner, name, value)
    elif name in getattr(owner, "__dict__", ()):
        vars(owner)[name] = value
    else:
        object.__setattr__(owner, name, value)


def function_of(hook: Any) -> Any:
    """Return the function or the class that a torch hook runs."""
    for name in ("hook", "func", "__func__"):  # torch's wrapper, a partial, a method
        hook = getattr(hook, name, hook)
    return hook if hasattr(hook, "__qualname__") else type(hook)


def torch_hooks_of(module: nn.Module) -> Iterator[tuple[dict[int, Any], int]]:
    """Yield the table and the key of each torch hook that no strategy has put on the module."""
    for table in hook_tables(module):
        for key, hook in table.items():
            if not holdings.is_from(function_of(hook), "regkit.", *_DISTRIBUTING):
                yield table, key


def is_rng(value: Any) -> bool:
    is_pythons = isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)
    return is_pythons or isinstance(value, (torch.Generator, *_NUMPY_RNGS))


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
    """Return what changes with the object's data, or None if that cannot be seen."""
    if isinstance(owner, Tensor):
        return (form_of(owner), checksums(owner).tolist()) if has_data(owner) else None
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

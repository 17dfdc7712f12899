"""Dispatch modes, operators' schemas and fake tensors."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes as without_dispatch_modes,
)
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "TorchDispatchMode",
    "fake_tensor",
    "tree_leaves",
    "tree_map_only",
    "without_dispatch_modes",
]

ITEM = torch.ops.aten._local_scalar_dense.default
"""The operator behind `item()`, `bool()` and `float()`."""
SPARSE_COO_PARTS = ("_indices", "_values")
"""The methods that give a sparse tensor's parts without coalescing it."""
FLASH_ATTENTION_ON_CPU = {
    getattr(torch.ops.aten, f"_scaled_dot_product_flash_attention_for_cpu{end}"): getattr(
        torch.ops.aten, f"_scaled_dot_product_flash_attention{end}"
    )
    for end in ("", "_backward")
}
"""The CPU's attention operators, each with its twin on a GPU."""
ATTENTION_BACKWARD = (
    "_flash_attention_backward",
    "_efficient_attention_backward",
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
    "_scaled_dot_product_efficient_attention_backward",
)


@contextmanager
def wrapped_kernels(
    names: Iterable[str], around: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    """Run these aten operators inside `around()`, in any thread and from compiled code too."""
    # The last key before the device's, which only factory functions use.
    key = torch._C.DispatchKey.BackendSelect

    def call(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        with around():
            return operator.redispatch(keys.remove(key), *args, **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in names:
            kernel = functools.partial(call, getattr(torch.ops.aten, name).default)
            library.impl(name, kernel, key.name, with_keyset=True)
        yield


@contextmanager
def without_modes() -> Iterator[None]:
    """Turn off both dispatch modes and function modes."""
    with without_dispatch_modes(), torch._C.DisableTorchFunction():
        yield


def schema_of(operator: Any) -> Any:
    return operator._schema


def written_by(operator: Any, args: Any, kwargs: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors whose values a call of this operator changes."""
    if operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags:
        for position, argument in enumerate(operator._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                value = args[position] if position < len(args) else kwargs.get(argument.name)
                yield from (each for each in tree_leaves(value) if isinstance(each, torch.Tensor))


def storage_id(storage: Any) -> int:
    """Return an id for a storage, which works for a fake one without an address too."""
    return int(storage._cdata)


_SHARE_MEMORY = {"numpy", "__array__", "__dlpack__"}
_READS = {*_SHARE_MEMORY, "tolist", "data_ptr", "__deepcopy__", "__reduce_ex__"}


class DirectReads(TorchFunctionMode):
    """Notices the reads that go around the dispatcher, which a dispatch mode misses."""

    def __init__(self, before_read: Callable[[Any, bool], None]) -> None:
        # `before_read` gets the tensor, and whether the reader goes on to share its memory.
        self.before_read = before_read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _READS:
            self.before_read(args[0], name in _SHARE_MEMORY)
        return func(*args, **(kwargs or {}))


def is_in_func_transform() -> bool:
    """Return whether `torch.func.grad`, `vmap` or their like is under way."""
    return bool(torch._C._are_functorch_transforms_active())


def has_modes() -> bool:
    return bool(torch._C._len_torch_dispatch_stack())

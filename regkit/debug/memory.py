"""Measures how much memory tensors hold, and how much a block of code takes."""

import gc
import logging
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from regkit.runtime import active, devices, usage
from regkit.runtime.torch_private.dispatch import SPARSE_COO_PARTS

_BY_ROW = "crow_indices", "col_indices", "values"
_BY_COLUMN = "ccol_indices", "row_indices", "values"
_SPARSE_PARTS = {
    torch.sparse_coo: SPARSE_COO_PARTS,
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), _BY_ROW),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), _BY_COLUMN),
}


def tensor_bytes(value: Any) -> int:
    """Return the bytes that the tensors and arrays in a nest keep alive, on all devices.

    A view counts as all of its storage, and shared storage once. A module counts with its
    buffers and gradients, and an optimizer as its state.
    """
    total = 0
    ends: dict[str, int] = {}
    # By address, since an array and a tensor can share memory without sharing a storage.
    for device, start, size in sorted(set(_blocks(value, {}))):
        total += max(0, start + size - max(start, ends.get(device, 0)))
        ends[device] = max(start + size, ends.get(device, 0))
    return total


def _blocks(value: Any, seen: dict[int, Any]) -> Iterator[tuple[str, int, int]]:
    if id(value) in seen:
        return
    seen[id(value)] = value  # held, so that no temporary takes over its id
    inner: Any = ()
    if isinstance(value, Tensor):
        if value.layout in _SPARSE_PARTS:
            inner = [getattr(value, part)() for part in _SPARSE_PARTS[value.layout]]
        elif hasattr(value, "__tensor_flatten__"):  # a wrapper, such as a sharded tensor
            inner = [getattr(value, part) for part in value.__tensor_flatten__()[0]]
        elif not value.is_meta:
            storage = value.untyped_storage()
            yield str(value.device), storage.data_ptr(), storage.nbytes()
    elif isinstance(value, numpy.ndarray):
        if isinstance(value.base, numpy.ndarray | Tensor):
            inner = [value.base]
        else:
            yield "cpu", value.ctypes.data, value.nbytes
    elif isinstance(value, nn.Module):
        inner = [*value.parameters(), *value.buffers(), *(p.grad for p in value.parameters())]
    elif isinstance(value, torch.optim.Optimizer):
        inner = value.state.values()
    elif isinstance(value, Mapping):
        inner = value.values()
    elif isinstance(value, list | tuple | set | frozenset | deque):
        inner = value
    elif is_dataclass(value) and not isinstance(value, type):
        inner = [getattr(value, field.name) for field in fields(value)]
    for each in inner:
        yield from _blocks(each, seen)


@contextmanager
def memory_report(name: str = "memory") -> Iterator[dict[str, int]]:
    """Report this process's memory before and after a block, also if that fails.

    It yields a dict that afterwards holds each figure's growth in bytes.
    """
    device = devices.current()
    before = usage.of_host() | usage.of_device(device)
    growth: dict[str, int] = {}
    try:
        yield growth
    finally:
        after = usage.of_host() | usage.of_device(device)
        growth |= {figure: after[figure] - before[figure] for figure in before}
        text = f"{name}, in MiB:" + "".join(
            f"\n  {figure:<22}{before[figure] / 2**20:>11,.1f} ->"
            f"{after[figure] / 2**20:>11,.1f}  ({change / 2**20:+,.1f})"
            for figure, change in growth.items()
        )
        if active.folder():
            logging.getLogger(__name__).info(text)
        else:
            print(text, file=sys.stderr)


def clear_caches() -> None:
    """Collect garbage, then hand the device's unused cached memory back to its driver."""
    gc.collect()
    usage.release_cached(devices.current())

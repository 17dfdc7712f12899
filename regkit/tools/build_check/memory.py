"""Adds up the bytes that fake tensors would take."""

import itertools
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from regkit.runtime.torch_private.dispatch import (
    TorchDispatchMode,
    storage_id,
)
from regkit.tools.build_check.real_values import storage_of, tensors_in


def bytes_of(tensors: Iterable[Tensor]) -> int:
    """Return the tensors' bytes. Shared storage counts once, and a sparse tensor as if dense."""
    sizes = {}
    for tensor in tensors:
        if (storage := storage_of(tensor)) is None:
            sizes[id(tensor)] = tensor.numel() * tensor.itemsize
        else:
            sizes[storage_id(storage)] = storage.nbytes()
    return sum(sizes.values())


class Allocations(TorchDispatchMode):
    """Records when each new storage appears and when it is freed."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._numbers: Any = weakref.WeakKeyDictionary()
        self._events: list[tuple[int, int]] = []
        self._left_out: set[int | None] = set()
        self.is_paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.is_paused and (outputs := tensors_in(result)):
            given = [storage_of(each) for each in tensors_in((args, kwargs))]
            for storage in map(storage_of, outputs):
                if storage is not None and not any(storage is each for each in given):
                    self._add(storage)
        return result

    def _add(self, storage: Any) -> None:
        if storage not in self._numbers:
            number = self._numbers[storage] = len(self._events)
            self._events.append((number, storage.nbytes()))
            weakref.finalize(storage, self._events.append, (number, -storage.nbytes()))

    def leave_out(self, tensors: Iterable[Tensor]) -> None:
        storages = (each for each in map(storage_of, tensors) if each is not None)
        self._left_out.update(map(self._numbers.get, storages))

    def peak(self) -> int:
        changes = [size for number, size in list(self._events) if number not in self._left_out]
        return max(itertools.accumulate(changes), default=0)

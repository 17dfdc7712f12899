"""Lets the ranks build a model that none of them could hold whole.

Every rank runs the constructor and the init schemes as one process would, with the same draws. Of
each large tensor that is not in use, a rank keeps only its own slice and gives the other pages back
to the system. Whatever touches the tensor again first gets them from the other ranks.

The meta device or zero.Init would leave out or reorder the draws, and so give other weights.
"""

import ctypes
import gc
import itertools
import mmap
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, UntypedStorage

from regkit.runtime import group, world
from regkit.runtime.patching import variable
from regkit.runtime.torch_private import dispatch

SMALLEST_BYTES = 2**18
_KEPT_WHOLE = 4
_aten = torch.ops.aten
_OVERWRITE = (_aten.uniform_, _aten.normal_, _aten.zero_, _aten.fill_, _aten.copy_)
_exempt: list[None] = []


@contextmanager
def built_whole() -> Iterator[None]:
    """Keep tensors that are made inside whole on every rank while a sharded model is being built.

    That is for a part whose constructor depends on the rank, or hands its tensors to C code.
    """
    _exempt.append(None)
    try:
        yield
    finally:
        _exempt.pop()


@contextmanager
def not_whole() -> Iterator[None]:
    """Suspend any enclosing `built_whole`."""
    outer, _exempt[:] = _exempt[:], []
    try:
        yield
    finally:
        _exempt[:] = outer


def _storages(value: Any) -> list[UntypedStorage]:
    plain = (Tensor, torch.nn.Parameter)
    return [
        leaf if isinstance(leaf, UntypedStorage) else leaf.untyped_storage()
        for leaf in dispatch.tree_leaves(value)
        if isinstance(leaf, UntypedStorage)
        or (type(leaf) in plain and leaf.layout is torch.strided)
    ]


def _return_freed_memory() -> None:
    """Trim the heap, since glibc would keep the pages of each tensor that was briefly whole."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class ShardedInit(dispatch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.here, self._serial = world.current(), itertools.count()
        self._numbers: Any = weakref.WeakKeyDictionary()
        """A serial number for each storage that may be scattered, or None if it may not."""
        self._slices: Any = weakref.WeakKeyDictionary()
        # Freed storages stay listed, or garbage collection would put the ranks out of step.
        self._recent: dict[int, Any] = {}

    @contextmanager
    def building(self) -> Iterator[None]:
        if self.here.size == 1 or sys.platform != "linux":
            yield
            return
        # transformers would load on other threads, whose tensors this mode does not see.
        in_turn = variable("HF_DEACTIVATE_ASYNC_LOAD", "1")
        with self, dispatch.DirectReads(self._before_read), in_turn:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            return func(*args, **(kwargs or {}))
        used = _storages((args, kwargs))
        is_overwritten = func.overloadpacket in _OVERWRITE and used and used[0] not in used[1:]
        if is_overwritten and args[0].is_contiguous() and args[0].nbytes == used[0].nbytes():
            self._slices.pop(used[0], None)
        self._gather(used)
        result = func(*args, **(kwargs or {}))
        for storage in _storages(result):
            is_fit = storage.device.type == "cpu" and storage.resizable()  # and so not a file
            if is_fit and storage.nbytes() >= SMALLEST_BYTES and storage not in self._numbers:
                self._numbers[storage] = None if _exempt else next(self._serial)
        for storage in (*used, *_storages(result)):
            self._record_use(storage)
        while len(self._recent) > _KEPT_WHOLE and not _exempt:
            self._scatter(self._recent.pop(next(iter(self._recent)))())
        return result

    def _before_read(self, tensor: Any, shares_memory: bool) -> None:
        for storage in _storages(tensor):
            self._gather([storage])
            if shares_memory:
                self._numbers[storage] = None
            self._record_use(storage)

    def _record_use(self, storage: UntypedStorage) -> None:
        if (number := self._numbers.get(storage)) is not None:
            self._recent.pop(number, None)
            self._recent[number] = weakref.ref(storage)

    def _pages(self, storage: UntypedStorage) -> tuple[Tensor, int]:
        """Return the storage as one byte row per rank, and the offset of its first whole page."""
        row = storage.nbytes() // self.here.size
        rows = torch.empty(0, dtype=torch.uint8, device="cpu").set_(
            storage, 0, (self.here.size, row), (row, 1)
        )
        return rows, -storage.data_ptr() % mmap.PAGESIZE

    def _scatter(self, storage: UntypedStorage | None) -> None:
        if storage is not None and self._numbers.get(storage) is not None:
            rows, start = self._pages(storage)
            self._slices[storage] = rows[self.here.rank].clone()
            length = (rows.numel() - start) // mmap.PAGESIZE * mmap.PAGESIZE
            address = ctypes.c_void_p(storage.data_ptr() + start)
            ctypes.CDLL(None).madvise(address, ctypes.c_size_t(length), mmap.MADV_DONTNEED)

    def _gather(self, storages: Iterable[UntypedStorage]) -> None:
        for storage in storages:
            if (own := self._slices.pop(storage, None)) is not None:
                with dispatch.without_dispatch_modes():
                    rows = list(self._pages(storage)[0])
                    distributed.all_gather(rows, own, group=group.for_objects())

    def restore(self, tensors: Iterable[Tensor]) -> None:
        """Make these tensors whole after building, so that the strategy can shard them."""
        if self._slices:
            _return_freed_memory()
            self._gather(_storages(list(tensors)))

    def restore_rest(self) -> None:
        if not self._numbers:
            return
        gc.collect()
        _return_freed_memory()
        self._gather(sorted(self._slices, key=self._numbers.__getitem__))

"""Puts off the filling of new tensors, in case they are about to be loaded.

A fill that was put off is made as soon as anything reads the tensor, so no result depends on
uninitialised memory. Overwriting the whole tensor cancels it.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from regkit.runtime.patching import patched
from regkit.runtime.torch_private import dispatch
from regkit.runtime.torch_private.modules import wrapping_trunc_normal

_aten = torch.ops.aten
_OVERWRITE = (_aten.uniform_, _aten.normal_, _aten.zero_, _aten.fill_)
_READ_NOTHING = (
    _aten.empty_like,
    _aten.zeros_like,
    _aten.ones_like,
    _aten.new_empty,
    _aten.new_zeros,
)
_SMALLEST = 1024
Fill = Callable[[Tensor], Any]


def _storage(value: Any) -> Any:
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided
    return value.untyped_storage() if is_plain and not value.is_meta else None


def _is_whole(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


class _LazyInit(dispatch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.pending: Any = weakref.WeakKeyDictionary()
        self._is_filling = False

    def stop_postponing(self) -> None:
        for storage in list(self.pending):
            self.materialize(storage)
        self._is_filling = True

    def postpone(self, tensor: Tensor, fill: Fill, overwrites: bool) -> bool:
        if self._is_filling or (storage := _storage(tensor)) is None:
            return False
        if overwrites and _is_whole(tensor) and tensor.numel() >= _SMALLEST:
            self.pending[storage] = []
        if storage in self.pending:
            view = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
            self.pending[storage].append((view, fill))
        return storage in self.pending

    def materialize(self, storage: Any) -> None:
        fills = self.pending.pop(storage, ()) if storage is not None else ()
        was_filling, self._is_filling = self._is_filling, True
        try:
            with torch.no_grad():
                for (dtype, *place), fill in fills:
                    fill(torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *place))
        finally:
            self._is_filling = was_filling

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, func.overloadpacket
        if not (func.is_view or operator in _READ_NOTHING):
            leaves = dispatch.tree_leaves((args, kwargs))
            tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            # A draw from a generator of the caller's own has to happen in its turn.
            is_alone = len(tensors) == 1 and not any(isinstance(x, torch.Generator) for x in leaves)
            is_in_place = operator.__name__[-1] == "_" and torch.Tag.inplace_view not in func.tags
            if is_alone and is_in_place:
                fill = functools.partial(_call_on, func, args[1:], kwargs)
                if self.postpone(args[0], fill, overwrites=operator in _OVERWRITE):
                    return args[0]
            if operator is _aten.copy_ and _storage(args[0]) is not None and _is_whole(args[0]):
                self.materialize(_storage(args[1]))
                self.pending.pop(_storage(args[0]), None)
            for tensor in tensors:
                self.materialize(_storage(tensor))
        return func(*args, **kwargs)


def _call_on(function: Any, args: Any, kwargs: Any, tensor: Tensor) -> Any:
    return function(tensor, *args, **kwargs)


@contextmanager
def _lazily() -> Iterator[_LazyInit]:
    lazy_init = _LazyInit()

    def trunc_normal(original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Postpone the whole call, since it reads the values that it draws."""
        fill = functools.partial(_call_on, original, args, kwargs)
        is_postponed = not kwargs.get("generator") and lazy_init.postpone(tensor, fill, True)
        return tensor if is_postponed else fill(tensor)

    reads = dispatch.DirectReads(lambda tensor, _: lazy_init.materialize(_storage(tensor)))
    with wrapping_trunc_normal(trunc_normal), lazy_init, reads:
        yield lazy_init


@contextmanager
def no_init() -> Iterator[None]:
    """Skip the init of modules that are built inside. Load all of their weights afterwards.

    Small tensors, and any that a constructor reads, are initialised as usual.
    """
    with _lazily():
        yield


@contextmanager
def init_unless_loaded(follows_seeds: bool = True) -> Iterator[None]:
    """Postpone init inside the block, and at its end initialise whatever was not overwritten."""
    manual_seed = torch.manual_seed

    def seeding(seed: int) -> Any:
        # A constructor that seeds expects its draws in order, as for a fixed projection.
        if follows_seeds:
            lazy_init.stop_postponing()
        return manual_seed(seed)

    with (
        _lazily() as lazy_init,
        patched(torch, "manual_seed", seeding),
        patched(torch.random, "manual_seed", seeding),
    ):
        yield
    lazy_init.stop_postponing()

"""Keeps real values beside the fake tensors that do not depend on the weights.

Masks, lengths, labels and a constructor's small tables can then be read as in a real run.
"""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from regkit.registry.errors import UserError
from regkit.runtime.callers import Line, users_line
from regkit.runtime.torch_private import dispatch

_aten = torch.ops.aten
_LARGEST_FLOATS, _LARGEST_OTHERS, _ALL_TOGETHER = 2**20, 2**25, 2**28
_MOST_GUESSES = 2_000
NEEDS_VALUES = (
    dispatch.fake_tensor.DataDependentOutputException,
    dispatch.fake_tensor.DynamicOutputShapeException,
)


class CannotFollow(BaseException):
    """The build check can go no further. No `except Exception` of the user's may hide that."""


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in dispatch.tree_leaves(value) if isinstance(leaf, Tensor)]


def storage_of(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout is torch.strided else None


@contextmanager
def for_real() -> Iterator[None]:
    with dispatch.without_modes(), torch.no_grad():
        yield


class RealValues(dispatch.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._real: Any = weakref.WeakKeyDictionary()
        self._bytes = 0
        self.guesses: dict[Line | None, Any] = {}
        """The made-up value that each line was given."""
        self._asked = Counter[Line | None]()

    def knows(self, tensor: Tensor) -> bool:
        if not isinstance(tensor, dispatch.fake_tensor.FakeTensor):
            return not tensor.is_meta
        storage = storage_of(tensor)
        return storage is not None and storage in self._real

    def real(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, dispatch.fake_tensor.FakeTensor):
            return tensor
        with for_real():
            place = int(tensor.storage_offset()), tensor.shape, tensor.stride()
            return torch.empty(0, dtype=tensor.dtype).set_(self._real[storage_of(tensor)], *place)

    def forget(self, tensor: Tensor) -> None:
        if (storage := storage_of(tensor)) is not None:
            self._real.pop(storage, None)

    def faked(self, real: Tensor) -> Tensor:
        """Return a fake copy of a tensor, with its values if they fit. The fake mode must be on."""
        fake = torch.empty(real.shape, dtype=real.dtype)
        self.forget(fake)
        if self._has_room(fake):
            self._keep(fake, real)
        return fake

    def guess(self, dtype: torch.dtype, truth: bool = False) -> Any:
        value = truth if dtype is torch.bool else 1.0 if dtype.is_floating_point else 1
        line = users_line()
        if type(self.guesses.get(line, 1.0)) is float:  # the one that matters most is kept
            self.guesses[line] = value
        self._asked[line] += 1
        if self._asked[line] > _MOST_GUESSES:
            raise CannotFollow("it loops on a value that depends on the weights")
        return value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "namespace", "prim") == "prim":
            return func(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        is_known = all(map(self.knows, inputs))
        if func is dispatch.ITEM:
            if is_known:
                return self._compute(func, args, kwargs)
            return self.guess(args[0].dtype, getattr(args[0], "is_likely", False))
        self._check_indices(func, args)
        if func is _aten.index.Tensor and not is_known:
            args = (args[0], [each for index in args[1] for each in self._positions(index)])
        try:
            result = func(*args, **kwargs)
        except NEEDS_VALUES:
            if is_known:
                return dispatch.tree_map_only(Tensor, self.faked, self._compute(func, args, kwargs))
            if func in (_aten.equal.default, _aten.allclose.default):
                return self.guess(torch.bool, truth=True)
            raise
        except dispatch.fake_tensor.UnsupportedOperatorException:
            if dispatch.schema_of(func).returns:
                raise
            result = None  # it only changes values, as a fused optimizer does
        outputs = tensors_in(result)
        new = [each for each in outputs if not self.knows(each)]
        changes = dispatch.schema_of(func).is_mutable and torch.Tag.inplace_view not in func.tags
        is_resized = func.overloadpacket in (_aten.resize_, _aten.set_) or "out" in kwargs
        # Another library's operator may have a kernel for CUDA alone.
        can_compute = is_known and func.namespace == "aten" and not is_resized
        if can_compute and all(map(self._has_room, new)):
            if new or changes:
                computed = tensors_in(self._compute(func, args, kwargs))
                for fake, real in zip(outputs, computed, strict=False):
                    if not self.knows(fake) and fake.shape == real.shape:
                        self._keep(fake, real)
        elif changes or is_resized:
            names = [argument.name for argument in dispatch.schema_of(func).arguments]
            by_name = dict(zip(names, args, strict=False))
            for argument in dispatch.schema_of(func).arguments:
                if argument.alias_info and argument.alias_info.is_write:
                    for tensor in tensors_in((by_name | kwargs).get(argument.name)):
                        self.forget(tensor)
        return result

    def _compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = dispatch.tree_map_only(Tensor, self.real, (args, kwargs))
        with for_real():
            return func(*args, **kwargs)

    def _has_room(self, tensor: Tensor) -> bool:
        storage = storage_of(tensor)
        if (
            storage is None
            or not isinstance(tensor, dispatch.fake_tensor.FakeTensor)
            or tensor.fake_device.type != "cpu"
        ):
            return False
        largest = _LARGEST_FLOATS if tensor.is_floating_point() else _LARGEST_OTHERS
        return bool(storage.nbytes() <= min(largest, _ALL_TOGETHER - self._bytes))

    def _keep(self, fake: Tensor, real: Tensor) -> None:
        storage = storage_of(fake)
        with for_real():
            if (fake.stride(), fake.storage_offset()) != (real.stride(), real.storage_offset()):
                laid_out = torch.empty(storage.nbytes() // fake.itemsize, dtype=fake.dtype)
                view = laid_out.as_strided(fake.shape, fake.stride(), fake.storage_offset())
                real = view.copy_(real)
            self._real[storage] = real.untyped_storage()
        self._count(storage.nbytes())
        weakref.finalize(storage, self._count, -storage.nbytes())

    def _count(self, size: int) -> None:
        self._bytes += size

    def _positions(self, index: Tensor | None) -> list[Tensor | None]:
        """Turn a known mask into indices, so that the shape is known even for unknown values."""
        if index is None or not (index.dtype is torch.bool and index.ndim and self.knows(index)):
            return [index]
        with for_real():
            positions = self.real(index).nonzero().unbind(1)
        return list(map(self.faked, positions))

    def _check_indices(self, func: Any, args: Any) -> None:
        """Refuse an index or label out of range, which on a GPU is only a device-side assert."""
        if func is _aten.embedding.default:
            size, ignored = args[0].shape[0], None
            mistake = "The batch holds the index {}, and the embedding has {} rows."
        elif func in (_aten.nll_loss_forward.default, _aten.nll_loss2d_forward.default):
            size, ignored = args[0].shape[min(1, args[0].ndim - 1)], args[4]
            mistake = "The batch holds the label {}, and the model gives {} classes."
        else:
            return
        if self.knows(args[1]) and not args[1].is_floating_point():
            with for_real():
                found = self.real(args[1]).unique().tolist()
            if wrong := [each for each in found if not 0 <= each < size and each != ignored]:
                raise UserError(
                    f"{mistake.format(wrong[-1], size)} Size the model to fit the data."
                )

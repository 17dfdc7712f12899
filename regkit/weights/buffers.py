"""Host memory for copies of tensors. Using it again is several times as fast as the first use."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from regkit.runtime import devices


def bytes_of(dense: Tensor) -> Any:
    """Return a NumPy view of the bytes of a contiguous CPU tensor."""
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()


class BufferPool:
    """Reusable host buffers. Each `copy` overwrites the one before."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []
        self._untouched: list[Tensor] = []

    def reserve(self, tensors: Mapping[str, Tensor], pin: bool = True) -> None:
        """Allocate for later copies. A GPU's tensors get pinned memory, which it fills faster."""
        free = defaultdict(list)
        for buffer in self._buffers:
            free[buffer.shape, buffer.dtype].append(buffer)
        self._buffers, self._untouched = [], []
        for tensor in tensors.values():
            if not (fitting := free[tensor.shape, tensor.dtype]):
                fitting.append(_buffer_for(tensor, pin and tensor.is_cuda))
                self._untouched.append(fitting[0])
            self._buffers.append(fitting.pop())

    def touch(self) -> None:
        """Make the system allocate the reserved pages, through NumPy, which releases the GIL."""
        while self._untouched:
            bytes_of(self._untouched.pop()).fill(0)

    def copy(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        self.reserve(tensors, pin=False)  # pinning takes longer than one copy saves
        busy = set()
        for tensor, buffer in zip(tensors.values(), self._buffers, strict=True):
            if is_queued := tensor.is_cuda and buffer.is_pinned():
                busy.add(tensor.device)
            buffer.copy_(tensor, non_blocking=is_queued)
        for device in busy:
            devices.wait_for(device)
        return dict(zip(tensors, self._buffers, strict=True))


def _buffer_for(tensor: Tensor, pin: bool) -> Tensor:
    if pin:
        # torch rounds each pinned tensor up to a power of two, so this can take twice the size.
        with suppress(RuntimeError):  # the system limits how much can be pinned
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")

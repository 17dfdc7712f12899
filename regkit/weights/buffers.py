"""Host memory for copies of tensors. Using it again is several times as fast as the first use."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def bytes_of(dense: Tensor) -> Any:
    """A NumPy view of a contiguous tensor on the CPU."""
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()


class BufferPool:
    """Each `copy` overwrites the one before."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []
        self._untouched: list[Tensor] = []

    def reserve(self, tensors: Mapping[str, Tensor]) -> None:
        free = defaultdict(list)
        for buffer in self._buffers:
            free[buffer.shape, buffer.dtype].append(buffer)
        self._buffers, self._untouched = [], []
        for tensor in tensors.values():
            if not (fitting := free[tensor.shape, tensor.dtype]):
                fitting.append(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
                self._untouched.append(fitting[0])
            self._buffers.append(fitting.pop())

    def touch(self) -> None:
        """Has the system hand out the reserved pages. NumPy does that without the GIL."""
        while self._untouched:
            bytes_of(self._untouched.pop()).fill(0)

    def copy(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        self.reserve(tensors)
        pairs = zip(tensors.items(), self._buffers, strict=True)
        return {name: buffer.copy_(tensor) for (name, tensor), buffer in pairs}

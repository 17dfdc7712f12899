"""Hands a batch from a loader worker to its rank.

multiprocessing's queue pickles on a thread of its own, and drops what fails there, so the loop
would wait forever. A batch is pickled here instead, where a failure can be handled.
"""

import io
import logging
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from regkit.registry.errors import UserError

# Each shared tensor keeps a file open in the rank, for as long as anything refers to it.
_LEAST_SHARED_BYTES, _MOST_SHARED = 2**17, 32


class _Pickler(ForkingPickler):
    shares_left = 0

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and (compact := _compact(value)) is not value:
            return _unchanged, (compact,)
        if type(value) is not torch.UntypedStorage or value.device.type != "cpu":
            return NotImplemented
        if self.shares_left and value.nbytes() >= _LEAST_SHARED_BYTES:
            self.shares_left -= 1
            return NotImplemented
        return _storage_of, (torch.empty(0, dtype=torch.uint8).set_(value).numpy().tobytes(),)


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a small view with its strides, and resolve a lazy conjugation.

    torch would send the view's whole storage, and drop the conjugation.
    """
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.requires_grad:
        return tensor
    if tensor.is_conj() or tensor.is_neg():
        return tensor.resolve_conj().resolve_neg()
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    if tensor.is_quantized or 2 * span * tensor.itemsize >= tensor.untyped_storage().nbytes():
        return tensor
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride(), 0)


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _storage_of(content: bytes) -> Any:
    tensor = torch.empty(len(content), dtype=torch.uint8, device="cpu")
    tensor.numpy().data[:] = content
    return tensor.untyped_storage()


class _Pickled:
    """A pickled batch, which turns back into the batch as the queue unpickles it."""

    def __init__(self, item: Any, shares: int) -> None:
        pickler = _Pickler(buffer := io.BytesIO())
        pickler.shares_left = shares
        pickler.dump(item)
        self.content = buffer.getvalue()

    def __reduce__(self) -> tuple[Any, ...]:
        return _batch_or_error, (self.content,)


def _batch_or_error(content: bytes) -> Any:
    """Unpickle without raising, since on a GPU that would end torch's thread that pins batches."""
    try:
        return pickle.loads(content)
    except Exception as error:
        return error


class Sender:
    def __init__(self) -> None:
        self._shares = _MOST_SHARED

    def pickled(self, item: Any) -> Any:
        try:
            return _Pickled(item, self._shares)
        except Exception as error:
            cause = str(error).partition("\n")[0]
        try:
            pickled = _Pickled(item, 0)
        except Exception as error:
            raise UserError(
                f"A loader worker cannot send this batch: {error}. "
                "Return plain data from the dataset, or use trainer.workers=0."
            ) from None
        self._shares = 0
        logging.getLogger(__name__).warning(
            f"A loader worker cannot use shared memory: {cause}. It now sends its batches through "
            "a pipe, which is slower. Enlarge /dev/shm (in Docker, --shm-size), or raise ulimit -n."
        )
        return pickled

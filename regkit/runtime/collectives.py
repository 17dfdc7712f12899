"""Collective operations between ranks. They all work in a single process too."""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor

from regkit.registry.errors import UserError
from regkit.runtime import devices, group, world
from regkit.runtime.active import heartbeat
from regkit.runtime.torch_private.distributed import STORAGE_UNPICKLER

T = TypeVar("T")
BUCKET_BYTES = 25 * 2**20
_ALONE = "alone"
_IN_MAIN_FIRST = (
    "Ranks cannot exchange values inside main_first, where the others wait for the main rank. "
    "Datasets are built inside it: write a file on the main rank and read it on all."
)
_modes: list[str] = []
"""`_ALONE`, or the reason why collectives are refused."""


@contextmanager
def _mode(name: str) -> Iterator[None]:
    _modes.append(name)
    try:
        yield
    finally:
        _modes.pop()


def alone() -> Any:
    """Make collectives act as in a single process during the block."""
    return _mode(_ALONE)


def refused(reason: str) -> Any:
    """Make collectives raise during the block, where they would otherwise hang."""
    return _mode(reason)


def _with_others() -> bool:
    if _ALONE in _modes or world.current().size == 1:
        return False
    if _modes:
        raise UserError(_modes[-1])
    group.join()
    heartbeat.count += 1
    return True


def barrier() -> None:
    """Wait until every rank has arrived. Inside `main_first` there is nothing to wait for."""
    if _IN_MAIN_FIRST not in _modes and _with_others():
        # In a group of its own, or a barrier that one rank skips would pair with another message.
        distributed.all_reduce(torch.zeros(1, device="cpu"), group=group.for_barriers())


@contextmanager
def main_first() -> Iterator[None]:
    """Run the block on the main rank, then on the others, so that one downloads and all read."""
    is_main = world.current().rank == 0
    if not is_main:
        barrier()
    with refused(_IN_MAIN_FIRST):
        yield
    if is_main:
        barrier()


def all_reduce_max(numbers: Sequence[int]) -> Sequence[int]:
    """Return each number's maximum over the ranks, computed on the host."""
    return start_all_reduce_max(numbers)()


def start_all_reduce_max(numbers: Sequence[int]) -> Callable[[], Sequence[int]]:
    """Start `all_reduce_max`, and return the function that waits for its result."""
    if not _with_others():
        return lambda: numbers
    # Each rank tells all others in one hop, where gloo's all-reduce would go twice round a ring.
    own = torch.tensor([numbers] * distributed.get_world_size(), dtype=torch.int64, device="cpu")
    received = torch.empty_like(own)
    work = distributed.all_to_all_single(received, own, group=group.for_flags(), async_op=True)

    def wait() -> Sequence[int]:
        work.wait()
        return received.amax(0).tolist()

    return wait


class _OwnDeviceUnpickler(pickle.Unpickler):
    """Loads tensors on this rank's device. torch would open a context on the sender's GPU."""

    def find_class(self, module: str, name: str) -> Any:
        is_storage = (module, name) == STORAGE_UNPICKLER
        return _load_storage if is_storage else super().find_class(module, name)


def _load_storage(saved: bytes) -> Any:
    def place(storage: Any, location: str) -> Any:
        if location == "cpu" or (device := devices.current()).type == "cpu":
            return storage
        return torch.serialization.default_restore_location(storage, str(device))

    return torch.load(io.BytesIO(saved), place, weights_only=False)


def _unpickled(message: bytes) -> Any:
    return _OwnDeviceUnpickler(io.BytesIO(message)).load()


def gather(value: T) -> list[T]:
    """Return every rank's picklable value, in rank order, on every rank.

    Tensors that were on a device arrive on this rank's own.
    """
    if not _with_others():
        return [value]
    gathered: list[Any] = [b""] * world.current().size
    distributed.all_gather_object(gathered, pickle.dumps(value), group.for_objects())
    return list(map(_unpickled, gathered))


def broadcast(value: T, source: int = 0) -> T:
    """Return the picklable value that rank `source` passed. Tensors arrive as in `gather`."""
    if not 0 <= source < world.current().size:
        raise ValueError(f"There is no rank {source} among {world.current().size}.")
    if not _with_others():
        return value
    is_source = world.current().rank == source
    box = [pickle.dumps(value) if is_source else b""]
    distributed.broadcast_object_list(box, source, group.for_objects())
    return value if is_source else _unpickled(box[0])


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        rank, size = world.current().rank, world.current().size
        counts = all_reduce_max([len(rows) if other == rank else 0 for other in range(size)])
        context.own = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        padded = rows.new_zeros(max(counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        distributed.all_gather(parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        # Every rank's loss depends on this rank's rows.
        total = gradient.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total[context.own]


def gather_tensor(tensor: Tensor) -> Tensor:
    """Join all ranks' tensors along the first dimension, which may differ. Gradients flow."""
    rows: Tensor = torch.atleast_1d(tensor)
    if not _with_others():
        return rows
    carried = rows.cpu() if rows.device.type == "xla" else rows
    return _GatherRows.apply(carried).to(rows.device)  # type: ignore[no-untyped-call, no-any-return]


def all_gather_rows(tensor: Tensor) -> Tensor:
    """Stack all ranks' tensors of one shape in rank order, on the tensor's own device."""
    if not _with_others():
        return tensor[None]
    rows = tensor.new_empty(world.current().size, *tensor.shape)
    distributed.all_gather(list(rows), tensor)
    return rows


def buckets(tensors: Iterable[Tensor], limit: int = BUCKET_BYTES) -> list[list[Tensor]]:
    """Group tensors by device and dtype into buckets of up to `limit` bytes, one per message."""
    done: list[list[Tensor]] = []
    filling: dict[Any, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        bucket, size = filling.get((tensor.device, tensor.dtype), ([], 0))
        if not bucket or size + tensor.numel() * tensor.itemsize > limit:
            bucket, size = [], 0
            done.append(bucket)
        bucket.append(tensor)
        filling[tensor.device, tensor.dtype] = (bucket, size + tensor.numel() * tensor.itemsize)
    return done


@torch.no_grad()
def _in_buckets(tensors: Sequence[Tensor], exchange: Any) -> None:
    for bucket in buckets(tensors):
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        flat = flat.cpu() if flat.device.type == "xla" else flat
        exchange(flat)
        for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def reduce_tensors(
    tensors: Sequence[Tensor], op: Literal["sum", "mean", "min", "max"] = "sum"
) -> None:
    """Reduce many tensors over the ranks, in place and in a few large messages."""
    if op not in ("sum", "mean", "min", "max"):
        raise ValueError(f"op is '{op}'. Choices: sum, mean, min, max.")
    if op == "mean" and not all(t.is_floating_point() or t.is_complex() for t in tensors):
        raise ValueError("A mean does not fit in an integer tensor. Convert it, or use op='sum'.")

    def exchange(flat: Tensor) -> None:
        name = op.replace("mean", "sum").upper()
        distributed.all_reduce(flat, getattr(distributed.ReduceOp, name))
        if op == "mean":
            flat /= world.current().size

    if _with_others():
        _in_buckets(tensors, exchange)


def average_over(subgroup: Any, tensors: Sequence[Tensor]) -> None:
    def exchange(flat: Tensor) -> None:
        distributed.all_reduce(flat, group=subgroup)
        flat /= subgroup.size()

    _in_buckets(tensors, exchange)


@torch.no_grad()
def broadcast_tensors(tensors: Sequence[Tensor]) -> None:
    if _with_others():
        dense = [tensor for tensor in tensors if tensor.layout is torch.strided]
        _in_buckets(dense, lambda flat: distributed.broadcast(flat.view(torch.uint8), 0))
        for tensor in tensors:
            if tensor.layout is not torch.strided:
                tensor.copy_(broadcast(tensor.detach().clone()))

"""Reads and writes a tensor that FSDP or DeepSpeed has cut up. All ranks have to take part."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from regkit.runtime import collectives, world
from regkit.runtime.torch_private.modules import parameter_table


@dataclass
class Remote:
    """A tensor that is gathered only when it is asked for."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    fetch: Callable[[], Tensor]


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _is_zero3(value: Any) -> bool:
    return hasattr(value, "ds_id")


def _has_master_copy(value: Any) -> bool:
    """Return whether ZeRO updates a sharded float32 copy, from which the parameter is set."""
    is_managed = hasattr(value, "_hp_mapping") or hasattr(value, "_z3_optimizer")
    return is_managed and value.requires_grad


def is_sharded(value: Any) -> bool:
    """Return whether this rank holds only a part of the tensor."""
    is_deepspeed = _is_zero3(value) or _has_master_copy(value)
    return isinstance(value, Remote) or is_dtensor(value) or is_deepspeed


def shape_of(tensor: Any) -> tuple[int, ...]:
    """Return the shape of the whole tensor, without gathering it."""
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def size_of(tensor: Any) -> int:
    return math.prod(shape_of(tensor))


def dtype_of(tensor: Any) -> torch.dtype:
    return torch.float32 if _has_master_copy(tensor) else tensor.dtype


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_dtensor(tensor) else tensor  # type: ignore[no-any-return]


@torch.no_grad()
def whole(tensor: Any) -> Any:
    """Gather a sharded tensor on every rank, or detach any other."""
    if isinstance(tensor, Remote):
        return tensor.fetch()
    if is_dtensor(tensor):
        return tensor.to(tensor.device_mesh.device_type).full_tensor()
    if _has_master_copy(tensor):
        return sys.modules["deepspeed.utils"].safe_get_full_fp32_param(tensor)
    if _is_zero3(tensor):
        with sys.modules["deepspeed"].zero.GatheredParameters([tensor]):
            return tensor.detach().clone()
    return tensor.detach()


def first_dtensor(modules: Iterable[Any]) -> Any:
    """Return a parameter that shows how FSDP shards in this run, or None without FSDP."""
    parameters = (p for m in modules if isinstance(m, nn.Module) for p in m.parameters())
    return next(filter(is_dtensor, parameters), None)


def is_cut_by_rows(tensor: Any) -> bool:
    """Return whether rows are sharded over the mesh's last axis and replicated over any other."""
    *others, last = tensor.placements
    return bool(last.is_shard(0)) and all(each.is_replicate() for each in others)


def _own_range(length: int, mesh: Any, axis: int) -> range:
    each = math.ceil(length / mesh.size(axis))
    start = min(each * mesh.get_local_rank(axis), length)
    return range(start, min(start + each, length))


def own_rows(like: Any, length: int) -> range:
    """Return this rank's share of `length` rows, on the mesh of the row-sharded tensor `like`."""
    return _own_range(length, like.device_mesh, like.device_mesh.ndim - 1)


def from_own_part(part: Tensor, like: Any, shape: Sequence[int]) -> Tensor:
    """Return a copy of `part` as this rank's shard of a tensor that is sharded as `like` is."""
    made: Tensor = sys.modules["torch.distributed.tensor"].DTensor.from_local(
        part.to(like.device, copy=True, memory_format=torch.contiguous_format),
        like.device_mesh,
        like.placements,
        shape=torch.Size(shape),
        stride=torch.empty(tuple(shape), device="meta").stride(),
    )
    return made.to(like.device)  # which under cpu_offload is not the mesh's


def cut_like(tensor: Any, value: Tensor) -> Tensor:
    """Return `value` sharded as `tensor` is. Only this rank's part of it is read."""
    if not is_dtensor(tensor) or is_dtensor(value):
        return value
    part = value
    for axis, placement in enumerate(tensor.placements):
        if placement.is_shard():
            own = _own_range(part.shape[placement.dim], tensor.device_mesh, axis)
            part = part.narrow(placement.dim, own.start, len(own))
    return from_own_part(part, tensor, tensor.shape)


def zero3_part(parameter: Any, value: Tensor) -> Tensor:
    size, rank = parameter.ds_tensor.numel(), world.current().rank
    own = value.flatten()[size * rank : size * (rank + 1)]
    return nn.functional.pad(own, (0, size - len(own)))


@torch.no_grad()
def assign(tensor: Any, value: Tensor) -> None:
    """Copy `value` into a tensor that may be sharded. All ranks pass the same value."""
    utils: Any = sys.modules.get("deepspeed.utils")
    value = whole(value) if is_dtensor(value) and not is_dtensor(tensor) else value
    if _is_zero3(tensor):
        tensor.ds_tensor.copy_(part := zero3_part(tensor, value))
        if tensor.numel():  # a small one is kept whole as well
            tensor.copy_(value)
        if _has_master_copy(tensor):
            utils.safe_set_local_fp32_param(tensor, part)
    else:
        local(tensor).copy_(local(cut_like(tensor, value)))
        if _has_master_copy(tensor):
            utils.safe_set_full_fp32_param(tensor, value)


@contextmanager
def gathered(module: nn.Module, *, change: bool = False) -> Iterator[nn.Module]:
    """Make the module's parameters whole on every rank inside the block, to read or to change.

    With `change`, rank 0's values are kept. Do not call the module inside.
    """
    places = [
        (parameter_table(owner), name, parameter)
        for owner in module.modules()
        for name, parameter in parameter_table(owner).items()
        if is_sharded(parameter)
    ]
    sharded = {id(parameter): parameter for _, _, parameter in places}
    wholes = {key: nn.Parameter(whole(p), requires_grad=False) for key, p in sharded.items()}
    for table, name, parameter in places:
        table[name] = wholes[id(parameter)]
    try:
        yield module
        if change:
            collectives.broadcast_tensors(list(module.parameters()))
            for key, parameter in sharded.items():
                assign(parameter, wholes[key])
    finally:
        for table, name, parameter in places:
            table[name] = parameter

"""Ranks, devices and collectives.

All of it works in one process, and under torchrun or srun before a process group exists: the
first collective makes the group.
"""

import builtins
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from regkit.runtime import devices, world
from regkit.runtime.collectives import (
    barrier,
    broadcast,
    gather,
    gather_tensor,
    main_first,
    reduce_tensors,
)
from regkit.runtime.devices import synchronize, to_device, to_numpy

__all__ = [
    "backend",
    "barrier",
    "broadcast",
    "device",
    "device_count",
    "gather",
    "gather_tensor",
    "is_local_main",
    "is_main",
    "local_main_only",
    "local_rank",
    "local_world_size",
    "main_first",
    "main_only",
    "node_count",
    "node_rank",
    "print",
    "rank",
    "reduce_tensors",
    "synchronize",
    "to_device",
    "to_numpy",
    "world_size",
]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def rank() -> int:
    return world.current().rank


def world_size() -> int:
    return world.current().size


def local_rank() -> int:
    return world.current().local_rank


def local_world_size() -> int:
    return world.current().local_size


def node_rank() -> int:
    return world.current().node_rank


def node_count() -> int:
    return world.current().nodes


def is_main() -> bool:
    return rank() == 0


def is_local_main() -> bool:
    return local_rank() == 0


def device() -> torch.device:
    """Return the run's device or, outside a run, the one that `trainer.device=auto` would give."""
    return devices.current()


def device_count() -> int:
    """Return how many devices of that type this process sees. The CPU counts as one."""
    return devices.count(device().type)


def backend() -> str | None:
    """Return the backend that sends this device's tensors between ranks; None in one process."""
    if world_size() == 1:
        return None
    if device().type == "xla":
        return "xla"
    return str(torch.distributed.get_default_backend_for_device(device()))


def _only_if(
    test: Callable[[], bool], function: Callable[_Arguments, _Result]
) -> Callable[_Arguments, _Result | None]:
    @functools.wraps(function)
    def guarded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | None:
        return function(*args, **kwargs) if test() else None

    return guarded


def main_only(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result | None]:
    """Decorate a function to run on rank 0 and return None elsewhere."""
    return _only_if(is_main, function)


def local_main_only(
    function: Callable[_Arguments, _Result],
) -> Callable[_Arguments, _Result | None]:
    """Decorate a function to run on each node's first rank and return None elsewhere."""
    return _only_if(is_local_main, function)


def print(
    *values: Any, all_ranks: bool = False, sep: str = " ", end: str = "\n", file: Any = None
) -> None:
    """Print on the main rank, or on all with `rank N:` in front."""
    if all_ranks or is_main():
        prefix = f"rank {rank()}: " if all_ranks else ""
        # One write, so that the ranks' lines do not mix.
        builtins.print(prefix + sep.join(map(str, values)) + end, end="", file=file, flush=True)

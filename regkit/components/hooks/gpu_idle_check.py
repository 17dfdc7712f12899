"""Refuses to start on a GPU that something else has filled."""

import logging
import platform
from collections.abc import Iterator
from typing import Any

import torch
from pydantic import PositiveFloat

from regkit import UserError, dist
from regkit.components import nvml

_log = logging.getLogger(__name__)


class GpuIdleCheck:
    """Refuses to start if more than `max_used_gib` of this rank's GPU is already taken.

    That figure includes this process's own CUDA context, so leave it above 1.
    """

    def __init__(self, max_used_gib: PositiveFloat = 2.0) -> None:
        # Here and not in around_run, which comes after the model has tried to fit on the GPU.
        self.device = dist.device()
        self.memory = _taken_by_others(self.device)
        if self.memory and self.memory[0] > max_used_gib * 2**30:
            used, total = (each / 2**30 for each in self.memory)
            raise UserError(
                f"gpu-idle-check: {used:.1f} of {total:.1f} GiB are already in use on "
                f"{self.device} of {platform.node()}{_users(self.device)}. Free that GPU, choose "
                f"another, or raise hooks.gpu-idle-check.max_used_gib from {max_used_gib:g}."
            )

    def around_run(self, run: Any) -> Iterator[None]:
        if self.memory:
            _log.info(f"gpu-idle-check: {self.memory[0] / 2**30:.1f} GiB in use on {self.device}.")
        elif dist.is_main():
            _log.info(f"gpu-idle-check has nothing to check on {self.device.type}.")
        yield


def _taken_by_others(device: torch.device) -> tuple[int, int] | None:
    """Return the device's memory that is neither free nor this process's, and its total."""
    module: Any = getattr(torch, device.type, None)
    if not hasattr(module, "mem_get_info"):
        return None
    free, total = module.mem_get_info(device)
    return total - free - module.memory_reserved(device), total


def _users(device: torch.device) -> str:
    try:
        with nvml.opened(device) as gpu:
            processes = gpu.other_processes()
    except nvml.UnavailableError as reason:
        return f" (by whom is unknown: {reason})"
    listed = [
        f"process {pid}" + (f" ({size / 2**30:.1f} GiB)" if size else "")
        for pid, size in processes.items()
    ]
    return f", by {', '.join(listed)}" if listed else ""

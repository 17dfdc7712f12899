"""Asks NVIDIA's driver what torch does not know about a GPU: its energy and its other users."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class UnavailableError(Exception):
    """Says why a figure cannot be had."""


class Gpu:
    def __init__(self, library: Any, uuid: str) -> None:
        self._library, self.uuid = library, uuid
        self._handle = self._ask("nvmlDeviceGetHandleByUUID", uuid)

    def _ask(self, function: str, *arguments: Any) -> Any:
        try:
            return getattr(self._library, function)(*arguments)
        except self._library.NVMLError as error:
            raise UnavailableError(f"NVML answers '{error}'") from None

    def joules(self) -> float:
        """Return the energy used since the driver was loaded. GPUs before Volta do not count it."""
        return float(self._ask("nvmlDeviceGetTotalEnergyConsumption", self._handle)) / 1000

    def other_processes(self) -> dict[int, int | None]:
        """Return the other processes' memory in bytes, or None if unknown, by process id."""
        found = self._ask("nvmlDeviceGetComputeRunningProcesses", self._handle)
        return {each.pid: each.usedGpuMemory for each in found if each.pid != os.getpid()}


def uuid_of(device: torch.device) -> str:
    """Return the GPU's UUID to look it up by, since NVML's indices ignore CUDA_VISIBLE_DEVICES."""
    if device.type != "cuda" or torch.version.hip:
        raise UnavailableError(f"the device, {device.type}, is not an NVIDIA GPU")
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


@contextmanager
def opened(device: torch.device) -> Iterator[Gpu]:
    uuid = uuid_of(device)
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise UnavailableError(f"NVML answers '{error}'") from None
    try:
        yield Gpu(pynvml, uuid)
    finally:
        pynvml.nvmlShutdown()

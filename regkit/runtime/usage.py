"""Reads this process's memory use, in bytes. A figure that the machine lacks is left out."""

import resource
import sys

import psutil
import torch

from regkit.runtime.devices import module_of

_DEVICE_FIGURES = {
    "device_allocated": ("memory_allocated", "current_allocated_memory"),
    "device_reserved": ("memory_reserved", "driver_allocated_memory"),
    "device_peak_allocated": ("max_memory_allocated",),
    "device_peak_reserved": ("max_memory_reserved",),
}


def of_host() -> dict[str, int]:
    memory = psutil.Process().memory_info()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    figures = {
        "host_rss": memory.rss,
        "host_peak_rss": max(peak, memory.rss),  # the kernel updates its peak lazily
        "host_virtual": memory.vms,
    }
    return figures | ({"host_shared": memory.shared} if hasattr(memory, "shared") else {})


def of_device(device: torch.device) -> dict[str, int]:
    """Return the allocator's figures for the current device of that type, without a sync."""
    module = module_of(device)
    return {
        figure: int(getattr(module, name)())
        for figure, names in _DEVICE_FIGURES.items()
        for name in names
        if hasattr(module, name)
    }


def reset_peaks(device: torch.device) -> None:
    if reset := getattr(module_of(device), "reset_peak_memory_stats", None):
        reset()


def release_cached(device: torch.device) -> None:
    if release := getattr(module_of(device), "empty_cache", None):
        release()


def has_snapshots(device: torch.device) -> bool:
    return device.type == "cuda"

"""Describes the hardware and software of an attempt."""

import importlib.metadata
import logging
import os
import platform
import sys
from collections.abc import Iterator
from typing import Any

import numpy
import psutil
import torch

from regkit.runtime import world
from regkit.runtime.devices import module_of

CORES_VARIABLE = "REGKIT_CORES"


def usable_cores() -> int:
    if CORES_VARIABLE in os.environ:  # a sweep's point has a share of them
        return int(os.environ[CORES_VARIABLE])
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def warn_of_too_few_cores(threads: int, workers: int) -> None:
    """Warn if a SLURM task has too few cores. It gets one unless it asks for more."""
    stated = os.environ.get("SLURM_CPUS_PER_TASK") if world.started_by_srun() else None
    cores = min(usable_cores(), int(stated)) if stated else usable_cores()
    if world.job_id() and cores < threads + workers:
        logging.getLogger(__name__).warning(
            f"This rank has {cores} of the {threads + workers} cores that its threads and "
            f"{workers} loader workers need. Ask SLURM for --cpus-per-task={threads + workers} "
            "(launcher.cpus_per_task), or lower trainer.workers."
        )


def describe() -> dict[str, Any]:
    here = world.current()
    return {
        "host": platform.node(),
        "pid": os.getpid(),
        "job_id": world.job_id(),
        "processes": here.size,
        "nodes": here.nodes,
        "hardware": {
            "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
            "cores": usable_cores(),
            "memory_bytes": psutil.virtual_memory().total,
        },
        "versions": {
            "python": platform.python_version(),
            "regkit": importlib.metadata.version("regkit"),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "numpy": numpy.__version__,
        },
    }


def describe_device(device: torch.device) -> dict[str, Any]:
    get_name = getattr(module_of(device), "get_device_name", None)
    name = get_name(device) if get_name else device.type
    return {"device": name, "threads": torch.get_num_threads()}


def imported_versions() -> dict[str, str]:
    """Return the versions of the installed packages that the experiment has imported."""
    top_level = [pair for pair in list(sys.modules.items()) if pair[0].isidentifier()]
    modules = {name: getattr(module, "__dict__", {}) for name, module in top_level}
    return {
        name: str(attributes["__version__"])
        for name, attributes in sorted(modules.items())
        if isinstance(attributes.get("__version__"), str)
        and "-packages" in str(attributes.get("__file__"))
    }


def differences(earlier: list[dict[str, Any]], attempt: dict[str, Any]) -> Iterator[str]:
    """Yield the changes since the last attempt that ran which can affect bitwise results."""
    last = next((each for each in reversed(earlier) if "device" in each.get("hardware", ())), None)
    watched = {"hardware": ("device", "cpu", "threads"), "versions": ("torch", "numpy", "cuda")}
    for section, names in watched.items() if last else ():
        for name in names:
            if last and last[section][name] != attempt[section][name]:
                yield f"{name} was {last[section][name]} and is now {attempt[section][name]}"

"""Keeps `device: auto` from hiding a GPU that torch cannot reach."""

import logging
import os

import torch

from regkit.registry.errors import UserError
from regkit.runtime import collectives, devices, world

_SLURMS_GPUS = ("SLURM_GPUS_ON_NODE", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
_FIX = "Check the driver and torch's build there. To train on CPUs, set trainer.device=cpu."


def choose_together(kind: str, spmd: bool = False) -> torch.device:
    """Choose the device on all ranks together, and raise if `auto` misses an expected GPU."""
    device, host = devices.choose(kind, spmd), os.uname().nodename
    if kind != "auto":
        return device
    count, *names = (os.environ.get(name) for name in _SLURMS_GPUS)
    was_given_gpus = bool(world.job_id()) and (count not in (None, "", "0") or any(names))
    found = collectives.gather((device.type, host, was_given_gpus))
    best = next((each for each, _, _ in found if each != "cpu"), None)
    without = [host for each, host, given in found if each != best and (best or given)]
    if without:
        hosts = ", ".join(list(dict.fromkeys(without))[:8])
        why = f"other ranks have {best}" if best else "SLURM has given the job GPUs"
        raise UserError(f"torch {torch.__version__} finds no GPU on {hosts}, though {why}. {_FIX}")
    return device


def mention_idle_gpus(device: torch.device) -> None:
    is_alone = world.current().size == 1 and device.type in ("cuda", "xpu")
    if is_alone and (visible := devices.count(device.type)) > 1:
        fix = "Start a task for each" if world.started_by_srun() else "Add launcher.processes=auto"
        logging.getLogger(__name__).info(f"Using 1 of the {visible} GPUs. {fix} to use them all.")

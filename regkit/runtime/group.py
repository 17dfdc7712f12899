"""Joins the ranks into torch's default process group, the first time that it is needed."""

import atexit
import functools
import os
import re
import sys
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as distributed

from regkit.registry.errors import UserError
from regkit.runtime import world

# Long enough for the main rank to prepare a large dataset while the others wait.
TIMEOUT = timedelta(hours=2)
_DEVICE_BACKENDS = {"cuda": "nccl", "xpu": "xccl"}
_PEER_WENT_AWAY = re.compile(r"Connection (closed|reset) by peer|Broken pipe")


def has_lasting_store() -> bool:
    """torchrun's agent hosts the store, so it outlives a restart of the ranks."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


@functools.cache
def store() -> Any:
    """The key-value store that the ranks meet at."""
    here = world.current()
    if not here.address or not here.port:
        raise UserError(
            f"This is rank {here.rank} of {here.size}, but MASTER_ADDR and MASTER_PORT are not "
            "both set. Start the ranks with torchrun or srun, or set them."
        )
    return distributed.TCPStore(
        here.address,
        here.port,
        is_master=here.rank == 0 and not has_lasting_store(),
        timeout=timedelta(minutes=15),
        wait_for_workers=False,
        multi_tenant=True,
    )


def join() -> None:
    if distributed.is_initialized():
        return
    here = world.current()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    backend = "gloo"
    if accelerator is not None and accelerator.type in _DEVICE_BACKENDS:
        backend = f"cpu:gloo,{accelerator.type}:{_DEVICE_BACKENDS[accelerator.type]}"
    if here.nodes == 1 and here.address in ("127.0.0.1", "localhost"):
        loopback = "lo0" if os.uname().sysname == "Darwin" else "lo"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    # Agents on several nodes count restarts separately, so there the count is no common name.
    meeting = world.restart_count() if here.nodes == 1 else 0
    hook = sys.excepthook
    distributed.init_process_group(
        backend,
        store=distributed.PrefixStore(f"regkit/{meeting}", store()),
        rank=here.rank,
        world_size=here.size,
        timeout=TIMEOUT,
    )
    sys.excepthook = hook  # torch's own prefixes each line of a traceback
    atexit.register(leave)


def leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def for_objects() -> Any:
    """A group that takes CPU tensors, so that small messages never wait for a device."""
    join()
    return None if "gloo" in distributed.get_backend_config() else _side_group()


@functools.cache
def _side_group() -> Any:
    return distributed.new_group(backend="gloo", timeout=TIMEOUT)


def is_lost_peer(error: BaseException) -> bool:
    """Whether this only says that another rank has gone, whose own error is the one to show."""
    return isinstance(error, RuntimeError) and (
        isinstance(error, distributed.DistNetworkError)
        or (bool(_PEER_WENT_AWAY.search(str(error))) and "gloo" in str(error).lower())
        or "ncclRemoteError" in str(error)
    )

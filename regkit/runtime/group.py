"""Joins the ranks into torch's default process group, the first time that it is needed."""

import atexit
import functools
import ipaddress
import os
import re
import secrets
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as distributed

from regkit.registry.errors import UserError
from regkit.runtime import world
from regkit.runtime.signals import is_supervised
from regkit.runtime.torch_private.distributed import abort_process_group, default_timeout
from regkit.runtime.world import World

# In effect no timeout. The watchdog detects hangs, since it knows when a debugger is open.
TIMEOUT = timedelta(days=20)
_DEVICE_BACKENDS = {"cuda": "nccl", "xpu": "xccl"}
_PEER_WENT_AWAY = re.compile(r"Connection (closed|reset) by peer|Broken pipe")


def uses_agent_store() -> bool:
    """Return whether torchrun's agent hosts the store, which then outlives the ranks."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


@functools.cache
def store() -> Any:
    """Return the key-value store that the ranks meet at."""
    here = world.current()
    if not here.address or not here.port:
        raise UserError(
            f"This is rank {here.rank} of {here.size}, but MASTER_ADDR and MASTER_PORT are not "
            "both set. Start the ranks with torchrun or srun, or set them."
        )
    try:
        return distributed.TCPStore(
            here.address,
            here.port,
            is_master=here.rank == 0 and not uses_agent_store(),
            timeout=timedelta(minutes=15),
            wait_for_workers=False,
            multi_tenant=True,
        )
    except distributed.DistNetworkError as error:
        raise UserError(
            f"rank {here.rank} cannot meet the others at {here.address}:{here.port}: "
            f"{str(error).splitlines()[0]}\nSet MASTER_ADDR or MASTER_PORT to choose another place."
        ) from None


def _agree_on_prefix() -> str:
    """Agree with the other ranks on a new key prefix for this round.

    torchrun's store still holds the addresses of dead ranks, and its agents count differently.
    Rank 0 offers a name. A rank trusts it only once rank 0 has answered that very process.
    """
    here, shared, own = world.current(), store(), secrets.token_hex(8)
    if here.rank == 0:
        shared.set("regkit/round", own)
        for rank in range(1, here.size):
            shared.set(f"regkit/{own}/yes/{shared.get(f'regkit/{own}/ask/{rank}').decode()}", "")
        return own
    deadline = time.monotonic() + shared.timeout.total_seconds()
    while time.monotonic() < deadline:
        name = str(shared.get("regkit/round").decode())
        shared.set(f"regkit/{name}/ask/{here.rank}", own)
        time.sleep(0.02)
        if shared.check([f"regkit/{name}/yes/{own}"]):
            return name
    raise UserError(f"rank {here.rank} has waited {shared.timeout} for rank 0, in vain.")


def join() -> None:
    if distributed.is_initialized():
        return
    here = world.current()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    backend = "gloo"
    if accelerator is not None and accelerator.type in _DEVICE_BACKENDS:
        backend = f"cpu:gloo,{accelerator.type}:{_DEVICE_BACKENDS[accelerator.type]}"
    may_be_stale = uses_agent_store() and not is_supervised() and here.size > 1
    prefix = _agree_on_prefix() if may_be_stale else ""
    shared = distributed.PrefixStore(
        f"regkit/{prefix}", store() if here.size > 1 else distributed.HashStore()
    )
    _choose_gloo_interface(here, shared)
    hook = sys.excepthook
    with _threads_that_never_preempt() if backend == "gloo" else nullcontext():
        distributed.init_process_group(
            backend, store=shared, rank=here.rank, world_size=here.size, timeout=TIMEOUT
        )
    sys.excepthook = hook  # torch's own prefixes each line of a traceback
    # NCCL connects in its first collective, where the ranks wait in the store for rank 0's model.
    shared.set_timeout(TIMEOUT)
    atexit.register(leave)


@contextmanager
def _threads_that_never_preempt() -> Iterator[None]:
    """Give the threads that start in the block Linux's batch scheduling policy.

    CPU ranks keep all cores busy. If gloo's threads preempt one another as they wake, a small
    all-reduce takes milliseconds.
    """
    with ExitStack() as stack:
        with suppress(OSError):  # a sandbox may forbid it, which costs only time
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def abandon() -> None:
    """Abort the process group at exit, so that a rank that ends alone waits for no other.

    NCCL's orderly shutdown waits for its kernels, and those may wait for a peer for good. No
    launcher would then learn of the failure.
    """
    atexit.register(_abort)  # which runs before `leave`


def _abort() -> None:
    if distributed.is_initialized():
        abort_process_group()


def long_subgroup_timeouts() -> Any:
    """Give the groups that a library makes in the block regkit's timeout, not 30 minutes."""
    return default_timeout(TIMEOUT)


@contextmanager
def process_group() -> Iterator[None]:
    """Provide a process group for a library. One made for a single process is destroyed after."""
    is_temporary = world.current().size == 1 and not distributed.is_initialized()
    join()
    try:
        yield
    finally:
        if is_temporary:
            leave()


def for_objects() -> Any:
    """Return a group that takes CPU tensors, so that small messages never wait for a device."""
    join()
    has_gloo = "gloo" in distributed.get_backend_config()
    return None if has_gloo else _side_group("objects", distributed.group.WORLD)


@functools.cache
def _side_group(purpose: str, within: Any) -> Any:
    is_cpu_only = distributed.get_backend() == "gloo"
    with _threads_that_never_preempt() if is_cpu_only else nullcontext():
        return distributed.new_group(backend="gloo", timeout=TIMEOUT)


def for_barriers() -> Any:
    """Return the group for barriers. The run's first barrier, which all ranks reach, makes it."""
    return _side_group("barriers", distributed.group.WORLD)


def for_flags() -> Any:
    """Return the group for flags, since ranks may have sent different numbers of gradients."""
    return _side_group("flags", distributed.group.WORLD)


def for_checkpoints() -> Any:
    """Return the group for the checkpoint thread, which runs while the loop uses the others."""
    join()
    return _side_group("checkpoints", distributed.group.WORLD)


def is_lost_peer(error: BaseException) -> bool:
    """Return whether this only says that another rank has gone, whose error is the one to show."""
    return isinstance(error, RuntimeError) and (
        isinstance(error, distributed.DistNetworkError)
        or (bool(_PEER_WENT_AWAY.search(str(error))) and "gloo" in str(error).lower())
        or "ncclRemoteError" in str(error)
    )


_INTERFACE_VARIABLE, _ADDRESS_KEY = "GLOO_SOCKET_IFNAME", "regkit/main-address"


def _choose_gloo_interface(here: World, store: Any) -> None:
    """Set GLOO_SOCKET_IFNAME to an interface that the other ranks can reach.

    gloo listens where the host's own name points. On many machines that is a loopback address, or
    nowhere, and the other nodes then cannot reach it. NCCL does not go by the name.
    """
    if here.size == 1 or (here.nodes == 1 and here.address in ("127.0.0.1", "localhost")):
        os.environ.setdefault(
            _INTERFACE_VARIABLE, "lo0" if os.uname().sysname == "Darwin" else "lo"
        )
    elif here.nodes > 1:
        if here.rank == here.size - 1:  # the main node itself may know its name as a loopback
            store.set(_ADDRESS_KEY, _resolved(here.address or "") or "")
        if _INTERFACE_VARIABLE not in os.environ and not _is_reachable(
            _resolved(socket.gethostname())
        ):
            main = store.get(_ADDRESS_KEY).decode()
            if _is_reachable(main) and (name := _interface_towards(main)):
                os.environ[_INTERFACE_VARIABLE] = name


def _resolved(host: str) -> str | None:
    with suppress(OSError):
        return str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    return None


def _is_reachable(address: str | None) -> bool:
    return bool(address and not ipaddress.ip_address(address).is_loopback)


def _interface_towards(address: str) -> str | None:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # which looks up the route, and sends nothing
        own = probe.getsockname()[0]
        for name, entries in psutil.net_if_addrs().items():
            if any(entry.address == own for entry in entries):
                return name
    return None

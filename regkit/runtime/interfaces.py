"""Finds the network interface for gloo, which carries every run's small messages.

gloo listens where the host's own name points. On many machines that is a loopback address, or
nowhere, and the other nodes then cannot reach it. NCCL does not go by the name.
"""

import ipaddress
import os
import socket
from contextlib import suppress
from typing import Any

import psutil

from regkit.runtime.world import World

_VARIABLE, _KEY = "GLOO_SOCKET_IFNAME", "regkit/main-address"


def choose_for_gloo(here: World, store: Any) -> None:
    if here.size == 1 or (here.nodes == 1 and here.address in ("127.0.0.1", "localhost")):
        os.environ.setdefault(_VARIABLE, "lo0" if os.uname().sysname == "Darwin" else "lo")
    elif here.nodes > 1:
        if here.rank == here.size - 1:  # the main node itself may know its name as a loopback
            store.set(_KEY, _resolved(here.address or "") or "")
        if _VARIABLE not in os.environ and not _is_reachable(_resolved(socket.gethostname())):
            main = store.get(_KEY).decode()
            if _is_reachable(main) and (name := _interface_towards(main)):
                os.environ[_VARIABLE] = name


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

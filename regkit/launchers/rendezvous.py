"""How the agents of a run find each other, in the terms of torchelastic's rendezvous."""

import socket
from typing import Any

from torch.distributed import HashStore, TCPStore
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

LOOPBACK = "127.0.0.1"


def serve_store(address: str, port: int = 0) -> Any:
    """On a port that is bound before anyone hears of it. Loopback stays loopback."""
    is_private = address in ("localhost", "::1") or address.startswith("127.")
    if is_private or not socket.has_dualstack_ipv6():
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address if is_private else "", port), family=family)
    else:
        listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return TCPStore(
        address,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


class Rendezvous(RendezvousHandler):
    """Of one node, which has nobody to wait for."""

    address = LOOPBACK
    """At which other nodes reach this one."""

    def next_rendezvous(self) -> RendezvousInfo:
        return RendezvousInfo(HashStore(), 0, 1, RendezvousStoreInfo(self.address, 0))

    def num_nodes_waiting(self) -> int:
        return 0

    def has_lost_a_node(self) -> bool:
        return False

    def can_spare_this_node(self) -> bool:
        return False

    def get_backend(self) -> str:
        return "regkit"

    def get_run_id(self) -> str:
        return "regkit"

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def shutdown(self) -> bool:
        return True

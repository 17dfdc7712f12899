"""The launcher for several nodes that meet at an endpoint, and that may come and go."""

import json
import logging
import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt
from torch.distributed import DistError, TCPStore
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousInfo
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
)

from regkit.experiment.run import Run
from regkit.launchers.local import Local
from regkit.launchers.supervisor import Rendezvous, serve_store, supervise
from regkit.registry.errors import UserError
from regkit.runs.attempts import Ending
from regkit.runtime import signals
from regkit.runtime.patching import environment
from regkit.runtime.torch_private.distributed import count_nodes, stop_heartbeats

_ENDPOINT = re.compile(r"(?:\[([0-9a-fA-F:]+)\]|([\w.-]+)):(\d{1,5})")
_log = logging.getLogger(__name__)


@dataclass
class Elastic:
    """Run the same command on each node. They meet at `endpoint`, the host:port of one of them.

    `processes: auto` is one for each GPU of a node. The run starts once there are `nodes`, or
    `min_nodes` and `last_call` has passed. After a failure it goes on from its checkpoint with the
    nodes that are left, up to `max_restarts` times. A node counts as gone after three missed
    `heartbeat`s. `timeout` bounds any wait for nodes.
    """

    endpoint: str
    nodes: PositiveInt
    min_nodes: PositiveInt | None = None
    processes: PositiveInt | Literal["auto"] = "auto"
    max_restarts: NonNegativeInt = 3
    last_call: timedelta = timedelta(seconds=30)
    heartbeat: timedelta = timedelta(seconds=5)
    timeout: timedelta = timedelta(minutes=10)

    @staticmethod
    def check_arguments(
        endpoint: str, nodes: int, min_nodes: int | None, last_call: Any, heartbeat: Any
    ) -> None:
        if not (match := _ENDPOINT.fullmatch(endpoint)) or not 0 < int(match[3]) < 65536:
            raise ValueError(f"endpoint is '{endpoint}'. Give host:port, such as node1:29400.")
        if min_nodes and min_nodes > nodes:
            raise ValueError(f"min_nodes is {min_nodes}, which is more than the {nodes} nodes.")
        if min(last_call, heartbeat) < timedelta(seconds=1):
            raise ValueError("last_call and heartbeat are at least 1s.")

    @staticmethod
    def planned_processes(nodes: int, min_nodes: int | None, processes: int | str) -> list[int]:
        each = Local.planned_processes(processes)
        return [count * each for count in range(min_nodes or nodes, nodes + 1)]

    def prepare_once(
        self,
        name: str,
        overrides: list[str],
        folder: Path | None,
        prepare: Callable[[], tuple[Path, bool]],
    ) -> tuple[Path, bool] | None:
        """Call `prepare` on the endpoint's node. The others return (folder, is_finished)."""
        self._rendezvous = rendezvous = _EndpointRendezvous(self)
        own = [each for each in overrides if not each.lstrip("+").startswith("launcher")]
        if rendezvous.is_host:
            try:
                made, is_finished = prepare()
            except UserError as error:
                rendezvous.announce({"refusal": str(error)}, is_leaving=True)
                raise
            news: dict[str, Any] = {"folder": str(made), "is_finished": is_finished}
            rendezvous.announce(news | {"name": name, "overrides": own}, is_finished)
            return None
        news = rendezvous.announcement()
        if "refusal" in news:
            raise UserError(f"The node at {self.endpoint} refused: {news['refusal']}")
        is_same = str(folder) == news["folder"] if folder else name == news["name"]
        if not is_same or not set(own) <= set(news["overrides"]):
            raise UserError(
                f"{self.endpoint} is running something else: {news['name']} "
                f"{' '.join(news['overrides'])} in {news['folder']}. "
                "Give every node the same command, or use another port."
            )
        if not Path(news["folder"]).is_dir():
            raise UserError(f"This node cannot see {news['folder']}. Use a shared file system.")
        return Path(news["folder"]), news["is_finished"]

    def launch(self, run: Run) -> Ending:
        processes = Local.planned_processes(self.processes)
        try:
            return supervise(run, self._rendezvous, processes, self.max_restarts)
        finally:
            self._rendezvous.shutdown()


class _EndpointRendezvous(Rendezvous):
    def __init__(self, settings: Elastic) -> None:
        self.settings, self.least = settings, settings.min_nodes or settings.nodes
        match = _ENDPOINT.fullmatch(settings.endpoint)
        assert match
        host, port = match[1] or match[2], int(match[3])
        self.size, self._waiting, self._asked_at = 0, 0, 0.0
        self._question: threading.Thread | None = None
        self.address, self.is_host = host, self._try_to_host(host, port)
        if not self.is_host:
            self.address = self._wait_for_host(host, port)
            self.store = TCPStore(host, port, timeout=settings.timeout)
        self.handler: Any = DynamicRendezvousHandler.from_backend(
            "regkit",
            self.store,
            C10dRendezvousBackend(self.store, "regkit"),
            self.least,
            settings.nodes,
            self.address,
            RendezvousTimeout(join=settings.timeout, last_call=settings.last_call),
            keep_alive_interval=round(settings.heartbeat.total_seconds()),
        )

    def _try_to_host(self, host: str, port: int) -> bool:
        try:
            family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        except socket.gaierror as error:
            raise UserError(f"launcher.endpoint: {host} is unknown ({error.strerror}).") from None
        try:
            with socket.socket(family) as probe:
                probe.bind(address)  # which works only with an address of this node's
            self.store = serve_store(host, port)
        except OSError:
            return False
        return True

    def _wait_for_host(self, host: str, port: int) -> str:
        """Wait until the endpoint answers, and return this node's address on that route."""
        _log.info(f"Joining the node at {self.settings.endpoint}")
        deadline = time.monotonic() + self.settings.timeout.total_seconds()
        while time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection((host, port), timeout=5) as link:
                return str(link.getsockname()[0])
            time.sleep(0.2)
        raise UserError(
            f"Nothing answers at {self.settings.endpoint}. Start the command there too."
        )

    def announce(self, news: dict[str, Any], is_leaving: bool) -> None:
        self.store.set("regkit/news", json.dumps(news))
        deadline = time.monotonic() + self.settings.last_call.total_seconds() * is_leaving
        while time.monotonic() < deadline and self.store.add("regkit/told", 0) < self.least - 1:
            time.sleep(0.05)

    def announcement(self) -> dict[str, Any]:
        try:
            news: dict[str, Any] = json.loads(self.store.get("regkit/news"))
            self.store.add("regkit/told", 1)
        except DistError:
            raise UserError(f"No regkit run answers at {self.settings.endpoint}.") from None
        return news

    def next_rendezvous(self) -> RendezvousInfo:
        _log.info(f"Waiting for {self.settings.nodes} nodes, or at least {self.least}")
        self.size = 0
        # torch's own store for the ranks would be kept from round to round.
        own_store = environment(TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
        try:
            with own_store, signals.interrupting():
                if self._question:
                    self._question.join()
                found: RendezvousInfo = self.handler.next_rendezvous()
        except (RendezvousError, DistError) as error:
            cause = f"The node at {self.settings.endpoint} has gone"
            if "Timeout" in type(error).__name__:
                cause = f"{self.least} to {self.settings.nodes} nodes did not meet in time"
            raise UserError(f"{cause}. To go on, start the same command again.") from None
        self.size, self._waiting = found.world_size, 0
        return found

    def _ask_endpoint(self) -> None:
        try:  # This also drops the nodes whose heartbeat has stopped.
            self._waiting = int(self.handler.num_nodes_waiting())
        except RendezvousError:  # without the endpoint, the ranks may still finish
            self._waiting = 0

    def num_nodes_waiting(self) -> int:
        return self._waiting

    def has_lost_a_node(self) -> bool:
        """Return whether a node has gone, since one that is cut off leaves the ranks waiting.

        Such a node closes no connection, so the wait would take hours. If it is this node, the
        endpoint stops answering, and the others go on without these ranks.
        """
        if not (self._question and self._question.is_alive()):
            self._asked_at = time.monotonic()
            self._question = threading.Thread(target=self._ask_endpoint, daemon=True)
            self._question.start()
        self._question.join(0.5)
        silence = time.monotonic() - self._asked_at if self._question.is_alive() else 0
        is_cut_off = silence > 3 * self.settings.heartbeat.total_seconds()
        return is_cut_off or count_nodes(self.handler) < self.size

    def can_spare_this_node(self) -> bool:
        return not self.is_host and (self.size == 0 or self.size > self.least)

    def shutdown(self) -> bool:
        if not (self._question and self._question.is_alive()):  # or it would wait for the link
            stop_heartbeats(self.handler)
        return True

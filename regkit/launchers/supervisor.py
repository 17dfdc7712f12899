"""Extends torchelastic's agent to forward signals and to name the rank that failed."""

import logging
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch.distributed import HashStore, TCPStore
from torch.distributed.elastic.agent.server import api
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from regkit.experiment.run import Run
from regkit.launchers import forkserver
from regkit.runs import attempts, locks
from regkit.runs.attempts import Ending
from regkit.runs.durable import StorageError
from regkit.runs.folder import record_of
from regkit.runs.run_json import RunJson
from regkit.runtime import machine, signals

LOOPBACK = "127.0.0.1"


def serve_store(address: str, port: int = 0) -> Any:
    """Start a TCPStore on a port that is bound first. A loopback address listens only there."""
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
    """The rendezvous of a single node, which waits for no other."""

    address = LOOPBACK
    """The address at which other nodes reach this one."""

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


# After one rank fails, the others get this long to close their loggers and finish a write.
_GRACE_SECONDS = 5
_WORTH_A_RESTART = ("error", "killed", "lost")
_log = logging.getLogger(__name__)


class _Agent(api.SimpleElasticAgent):
    def __init__(
        self, run: Run, rendezvous: Rendezvous, spec: api.WorkerSpec, source: forkserver.ForkServer
    ):
        super().__init__(spec)
        self.folder, self.rendezvous, self.source = run, rendezvous, source
        self.ranks: dict[int, forkserver.Child] = {}
        self.failures = 0

    def keep_running(self) -> Ending:
        try:
            self._initialize_workers(self._worker_group)
            while self._should_restart(ending := self._watch()):
                self._restart_workers(self._worker_group)
        finally:
            self._shutdown()
        return ending

    def _start_workers(self, worker_group: api.WorkerGroup) -> dict[int, Any]:
        group: Any = worker_group
        if group.group_rank == 0:
            # Here, because every agent has by now read how the last attempt ended.
            attempt = attempts.queue(self.folder)
            # A new store for each attempt, so that no rank finds a dead one's address.
            self._store_for_ranks = serve_store(self.rendezvous.address)
            place = f"{self.rendezvous.address} {self._store_for_ranks.port}"
            group.store.set("regkit/store", f"{place} {attempt}")
        address, port, number = group.store.get("regkit/store").decode().split()
        attempts.bind_to_attempt(self.folder, int(number))
        shared = {
            "MASTER_ADDR": address,
            "MASTER_PORT": port,
            "GROUP_RANK": group.group_rank,
            "GROUP_WORLD_SIZE": group.group_world_size,
            "LOCAL_WORLD_SIZE": len(group.workers),
            "WORLD_SIZE": group.workers[0].world_size,
            "TORCHELASTIC_RUN_ID": self.folder.dir.name,
            "TORCHELASTIC_RESTART_COUNT": self.failures,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            signals.SUPERVISOR_VARIABLE: 1,
            locks.ATTEMPT_VARIABLE: number,
        }
        self.ranks = {
            worker.global_rank: self.source.start(
                str(group.spec.entrypoint),
                [self.folder.dir],
                variables=shared | {"RANK": worker.global_rank, "LOCAL_RANK": worker.local_rank},
                threads=max(1, machine.usable_cores() // len(group.workers)),
            )
            for worker in group.workers
        }
        return {w.local_rank: self.ranks[w.global_rank].pid for w in group.workers}

    def _monitor_workers(self, worker_group: api.WorkerGroup) -> api.RunResult:
        statuses = [rank.poll() for rank in self.ranks.values()]
        if any(statuses):
            return api.RunResult(api.WorkerState.FAILED)
        state = api.WorkerState.HEALTHY if None in statuses else api.WorkerState.SUCCEEDED
        return api.RunResult(state)

    def _watch(self) -> Ending:
        """Monitor this node's ranks until they have exited, and return how the attempt ended."""
        has_asked, next_look = False, time.monotonic()
        while self._monitor_workers(self._worker_group).state is api.WorkerState.HEALTHY:
            if signals.listener.received and not has_asked:
                has_asked = True
                self._ask_to_stop(signals.listener.received, self.rendezvous.can_spare_this_node())
            if time.monotonic() > next_look:
                next_look = time.monotonic() + 1
                if self.rendezvous.has_lost_a_node():
                    return self._stop_ranks(Ending("killed", "A node has stopped answering."))
                ending = attempts.last_ending(self.folder)
                if ending and ending.status == "failed":  # on another node
                    return self._stop_ranks(None)
                if not (has_asked or ending) and self._has_newcomer():
                    has_asked = True
                    self._ask_to_stop(signal.SIGUSR2, regroup=True)
            time.sleep(0.02)
        return self._stop_ranks(None)

    def _has_newcomer(self) -> bool:
        waiting = self.rendezvous.num_nodes_waiting()
        return bool(waiting) and record_of(self.folder).status == "running"

    def _ask_to_stop(self, number: int, regroup: bool) -> None:
        with suppress(StorageError):
            RunJson(self.folder.dir).set_regrouping(regroup)
        for rank in self.ranks.values():
            rank.send_signal(number)

    def _stop_ranks(self, cause: Ending | None) -> Ending:
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline and any(r.poll() is None for r in self.ranks.values()):
            time.sleep(0.02)
        statuses = {number: status for number, r in self.ranks.items() if (status := r.poll())}
        self._stop_workers()
        # A rank that has recorded its own end, such as losing another, exits with 1.
        if statuses and (set(statuses.values()) != {1} or not attempts.last_ending(self.folder)):
            rank = min(statuses, key=lambda each: (statuses[each] == 1, statuses[each]))
            cause = Ending("killed", signal=-statuses[rank], rank=rank)
            if statuses[rank] > 0:
                message = f"rank {rank} exited with status {statuses[rank]}."
                cause = Ending("killed", message, rank=rank)
        if cause is None and not attempts.last_ending(self.folder):
            cause = Ending("killed", "The ranks exited before the run had ended.")
        with suppress(StorageError):
            attempts.end(self.folder, cause) if cause else None
        return attempts.last_ending(self.folder) or cause or Ending("killed")

    def _should_restart(self, ending: Ending) -> bool:
        limit = self._worker_group.spec.max_restarts
        if signals.listener.received:
            return False
        if ending.how == "signal" and record_of(self.folder).attempts[-1].get("regroups"):
            _log.info(f"Saved at step {self.folder.step}, to go on with other nodes.")
            return True
        if ending.how not in _WORTH_A_RESTART or self.failures >= limit:
            return False
        self.failures += 1
        _log.warning(f"{ending}\nRestarting ({self.failures} of {limit}).")
        return True

    def _stop_workers(self, *_: Any, **__: Any) -> None:
        for rank in self.ranks.values():
            rank.kill()
        self.ranks = {}

    _shutdown = _stop_workers


def supervise(
    run: Run,
    rendezvous: Rendezvous,
    processes: int,
    max_restarts: int,
    program: str = "regkit.launchers.worker",
) -> Ending:
    """Start this node's ranks, restart them after failures, and return the final ending."""
    spec = api.WorkerSpec(
        role="rank",
        local_world_size=processes,
        entrypoint=program,
        rdzv_handler=rendezvous,
        max_restarts=max_restarts,
    )
    with forkserver.opened() as source, _torchelastic_quiet(), signals.listening():
        try:
            return _Agent(run, rendezvous, spec, source).keep_running()
        except (KeyboardInterrupt, signals.Stopped) as stop:
            ending = Ending("signal", signal=getattr(stop, "signal", int(signal.SIGINT)))
            if not rendezvous.can_spare_this_node():
                with suppress(StorageError):
                    attempts.end(run, ending)
            return ending


@contextmanager
def _torchelastic_quiet() -> Iterator[None]:
    """Silence torchelastic's loggers, whose report of a failure says less than regkit's."""
    names = [
        n for n in logging.root.manager.loggerDict if n.startswith("torch.distributed.elastic")
    ]
    enabled = [logger for logger in map(logging.getLogger, names) if not logger.disabled]
    for logger in enabled:
        logger.disabled = True
    try:
        yield
    finally:
        for logger in enabled:
            logger.disabled = False

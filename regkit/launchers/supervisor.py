"""torchelastic's agent, taught to pass signals on and to name the rank that failed."""

import logging
import os
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from subprocess import Popen
from typing import Any

from torch.distributed import TCPStore
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)

from regkit.results import Run
from regkit.runs import attempts
from regkit.runs.attempts import Ending
from regkit.runs.durable import StorageError
from regkit.runtime import machine, signals

# After one rank fails, the others get this long to close their loggers and finish a write.
_GRACE_SECONDS = 5
_TAKEN_BY_TORCH = (*signals.STOP_SIGNALS, signal.SIGHUP, signal.SIGQUIT)


class LoopbackRendezvous(RendezvousHandler):
    """One node. Each round has a new store, on a port that is bound before anyone hears of it."""

    def __init__(self, run: Run) -> None:
        self.run = run

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> RendezvousInfo:
        listener = socket.create_server(("127.0.0.1", 0))
        address, port = listener.getsockname()
        store = TCPStore(
            address,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        return RendezvousInfo(store, 0, 1, RendezvousStoreInfo(address, port))

    def get_backend(self) -> str:
        return "loopback"

    def get_run_id(self) -> str:
        return self.run.dir.name

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def shutdown(self) -> bool:
        return True


class _Agent(LocalElasticAgent):
    def __init__(self, run: Run, spec: WorkerSpec, scratch: str) -> None:
        super().__init__(spec, DefaultLogsSpecs(scratch))
        self.folder = run
        self._has_forwarded = False

    def _processes(self) -> dict[int, "Popen[bytes]"]:
        handlers = getattr(self._pcontext, "subprocess_handlers", {})
        return {
            w.global_rank: handlers[w.local_rank].proc
            for w in self._worker_group.workers
            if w.local_rank in handlers
        }

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        threads = max(1, machine.usable_cores() // worker_group.spec.local_world_size)
        variables = {
            signals.SUPERVISOR_VARIABLE: str(os.getpid()),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
        }
        self._has_forwarded = False
        with (
            signals.held_back(),
            signals.handlers_restored(_TAKEN_BY_TORCH),
            _environment(variables),
        ):
            started: dict[int, Any] = super()._start_workers(worker_group)
        return started

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        processes = self._processes()
        if signals.listener.received and not self._has_forwarded:
            self._has_forwarded = True
            for process in processes.values():
                process.send_signal(signals.listener.received)
        if any(process.poll() for process in processes.values()):
            self._wind_up(processes)
        result: RunResult = super()._monitor_workers(worker_group)
        return result

    def _wind_up(self, processes: dict[int, "Popen[bytes]"]) -> None:
        # A rank that died of a signal is the cause; one that only lost it exits with 1.
        codes = {rank: code for rank, process in processes.items() if (code := process.poll())}
        rank = min(codes, key=codes.__getitem__)
        cause = Ending("killed", signal=-codes[rank], rank=rank)
        if codes[rank] > 0:
            cause = Ending("killed", f"rank {rank} exited with status {codes[rank]}.", rank=rank)
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline and any(p.poll() is None for p in processes.values()):
            time.sleep(0.02)
        self._kill()
        with suppress(StorageError):
            attempts.end(self.folder, cause)
        ending = attempts.last_ending(self.folder) or cause
        if signals.listener.received or ending.how not in ("error", "killed", "lost"):
            self._remaining_restarts = 0
        elif self._remaining_restarts:
            used = self._worker_group.spec.max_restarts - self._remaining_restarts + 1
            logging.getLogger(__name__).warning(
                f"{ending}\nRestarting ({used} of {self._worker_group.spec.max_restarts})."
            )
            attempts.queue(self.folder)

    def _kill(self) -> None:
        for process in self._processes().values():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # each rank leads a group with its children
            process.wait()

    def _shutdown(self, *args: Any, **kwargs: Any) -> None:
        self._kill()
        super()._shutdown(*args, **kwargs)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(previous)


def supervise(run: Run, rendezvous: RendezvousHandler, processes: int, max_restarts: int) -> None:
    """Returns when every rank has gone. How the run ended is then in its folder."""
    program, *arguments = run.command
    spec = WorkerSpec(
        role="rank",
        local_world_size=processes,
        entrypoint=program,
        args=tuple(arguments),
        rdzv_handler=rendezvous,
        max_restarts=max_restarts,
        monitor_interval=0.05,
    )
    with tempfile.TemporaryDirectory() as scratch, _torchelastic_quiet(), signals.listening():
        try:
            _Agent(run, spec, scratch).run()
        except KeyboardInterrupt:
            attempts.end(run, Ending("signal", signal=int(signal.SIGINT)))
    if attempts.last_ending(run) is None:
        attempts.end(run, Ending("killed", "The ranks exited before the run had ended."))


@contextmanager
def _torchelastic_quiet() -> Iterator[None]:
    """Its account of a failure would follow regkit's, and say less."""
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

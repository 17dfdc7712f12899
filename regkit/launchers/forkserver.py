"""A helper process that has imported torch and nothing of the user's, and forks new processes.

Importing torch takes seconds and a fork milliseconds. The launcher cannot fork them itself: its
plugins have run, and may have started threads, read the rank or touched a GPU.
"""

import atexit
import gc
import importlib
import logging
import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NoReturn

from regkit.runtime import signals
from regkit.runtime.torch_private import DYNAMO

_CAN_FORK = sys.platform == "linux"
_early: list["ForkServer"] = []


@dataclass
class _Request:
    module: str
    arguments: Sequence[str]
    environment: dict[str, str]
    threads: int | None
    output: Path | None
    folder: Path = field(default_factory=Path.cwd)


@dataclass
class Child:
    """A forked process. It leads a process group, which its own children share."""

    pid: int
    forkserver: "ForkServer"

    def poll(self, seconds: float | None = 0) -> int | None:
        """Return the exit status, negative for a signal, or None while the child runs."""
        return self.forkserver.exit_status(self.pid, seconds)

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        self.poll(None)


class ForkServer:
    def __init__(self, *, from_this_process: bool = False) -> None:
        self._exits: dict[int, int | None] = {}
        self._open(from_this_process)

    def _open(self, from_this_process: bool) -> None:
        self._connection, theirs = Pipe()
        self._process, parent = None, os.getpid()
        with theirs, signals.stop_signals_blocked():
            if not from_this_process:
                command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(parent)]
                self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
                self.pid = self._process.pid
                return
            sys.stdout.flush()
            self.pid = os.fork()
            if not self.pid:
                self._connection.close()
                _serve(theirs, parent)

    def start(
        self,
        module: str,
        arguments: Sequence[object],
        *,
        variables: Mapping[str, object] = {},
        threads: int | None = None,
        output: Path | None = None,
    ) -> Child:
        """Start a child like `python -m module`. OMP_NUM_THREADS, if set, wins over `threads`."""
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        request = _Request(module, [*map(str, arguments)], environment, threads, output)
        try:
            return self._send(request)
        except (EOFError, ConnectionError):
            logging.getLogger(__name__).warning(
                "regkit's helper process has died. Starting another."
            )
            self.close()
            self._exits = {p: -signal.SIGKILL if s is None else s for p, s in self._exits.items()}
            self._open(from_this_process=False)
            return self._send(request)

    def _send(self, request: _Request) -> Child:
        self._connection.send(request)
        while (pid := self._receive()) is None:
            pass
        return Child(pid, self)

    def _receive(self) -> int | None:
        """Read one message. Return the pid if a child has started, or None if one has ended."""
        pid, status = self._connection.recv()
        self._exits[pid] = status
        return int(pid) if status is None else None

    def exit_status(self, pid: int, seconds: float | None) -> int | None:
        try:
            while self._exits[pid] is None and self._connection.poll(seconds):
                self._receive()
        except (EOFError, OSError):  # its children have died with it
            return -signal.SIGKILL
        return self._exits[pid]

    def close(self) -> None:
        if not self._connection.closed:
            self._connection.close()
            self._process.wait() if self._process else os.waitpid(self.pid, 0)


def _import_and_freeze(*modules: str) -> None:
    """Import modules and freeze the heap, so that the garbage collector never scans it."""
    gc.disable()
    try:
        for name in modules:
            importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def forked_early() -> Iterator[None]:
    """Fork the server from this process, before any plugin loads, to import torch only once."""
    _import_and_freeze("regkit.lifecycle.start")
    if _CAN_FORK:
        _early.append(ForkServer(from_this_process=True))
    try:
        yield
    finally:
        close_early_server()


def preload_dynamo() -> None:
    if signals.listener.owns_process:
        _import_and_freeze(DYNAMO)  # as the first optimizer would


def close_early_server() -> None:
    while _early:
        _early.pop().close()


@contextmanager
def opened() -> Iterator[ForkServer]:
    forkserver = _early.pop() if _early else ForkServer()
    try:
        yield forkserver
    finally:
        forkserver.close()


def _serve(connection: Connection, parent: int) -> NoReturn:
    children: set[int] = set()
    try:
        os.setsid()
        signals.die_with_parent(parent)
        while True:
            if connection.poll(0.01 if children else None):
                children.add(pid := _fork(connection.recv(), connection))
                connection.send((pid, None))
            for pid in list(children):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    children.remove(pid)
                    _kill_group(pid)
                    connection.send((pid, os.waitstatus_to_exitcode(status)))
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        for pid in children:
            _kill_group(pid)
        os._exit(0)


def _kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def _fork(request: _Request, connection: Connection) -> int:
    if _CAN_FORK:
        _import_and_freeze("regkit.lifecycle.start", DYNAMO)
    parent = os.getpid()
    if pid := os.fork():
        return pid
    status = 1
    try:
        connection.close()
        _set_up_child(request, parent)
        status = _run(request)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _set_up_child(request: _Request, parent: int) -> None:
    os.setsid()
    signals.die_with_parent(parent)
    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update(request.environment)
    if request.output:
        request.output.parent.mkdir(parents=True, exist_ok=True)
        with request.output.open("ab") as file, open(os.devnull) as nothing:
            for source, target in ((nothing, 0), (file, 1), (file, 2)):
                os.dup2(source.fileno(), target)
    threads = None if "OMP_NUM_THREADS" in os.environ else request.threads
    if not _CAN_FORK:
        os.environ.update({"OMP_NUM_THREADS": str(threads)} if threads else {})
        os.execv(sys.executable, [sys.executable, "-P", "-m", request.module, *request.arguments])
    if threads:
        import threadpoolctl
        import torch

        threadpoolctl.threadpool_limits(threads, "blas")
        torch.set_num_threads(threads)


def _run(request: _Request) -> int:
    """Run the module, and then what Python does at its exit."""
    sys.argv = [request.module, *request.arguments]
    try:
        runpy.run_module(request.module, run_name="__main__", alter_sys=True)
    except SystemExit as leaving:
        if isinstance(leaving.code, int | None):
            return leaving.code or 0
        print(leaving.code, file=sys.stderr)
        return 1
    finally:
        threading._shutdown()  # type: ignore[attr-defined]  # noqa: SLF001
        atexit._run_exitfuncs()  # noqa: SLF001
        with suppress(OSError):
            sys.stdout.flush()
    return 0


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), int(sys.argv[2]))

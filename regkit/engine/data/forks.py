"""What a forked process has to do before it reads a dataset."""

import builtins
import fcntl
import gc
import io
import itertools
import logging
import os
import pickle
import signal
import socket
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.managers import BaseProxy
from typing import Any, TypeVar

import torch

from regkit.engine.data.fetching import Fetcher
from regkit.engine.holdings import walk
from regkit.registry.errors import UserError
from regkit.runtime import signals

_PEEK_SECONDS = 5.0
_MAY_BE_WRITTEN = (".lock", os.devnull)
_MOST_OBJECTS = 10_000
Answer = TypeVar("Answer")


def _held_descriptors(fetcher: Fetcher) -> dict[int, str]:
    found = {}
    for path, each in itertools.islice(walk({fetcher.label: fetcher.dataset}), _MOST_OBJECTS):
        if isinstance(each, io.IOBase | socket.socket):
            with suppress(OSError, ValueError):  # closed, or only in memory
                if each.fileno() > 2 and (isinstance(each, socket.socket) or each.readable()):
                    found[each.fileno()] = path
    return found


def unshare_files(fetcher: Fetcher) -> None:
    """Reopen the files that are open for reading, since forks share each file's offset."""
    held = _held_descriptors(fetcher)
    for number, path in held.items():
        if not stat.S_ISREG(os.fstat(number).st_mode) or sys.platform != "linux":
            raise UserError(
                f"{path} is open, and loader workers would all read from that one connection or "
                "file. Open it at its first use, in __getitem__ or __iter__; or use "
                "trainer.workers=0."
            )
    for number in map(int, os.listdir("/proc/self/fd") if sys.platform == "linux" else ()):
        with suppress(OSError):  # the listing's own is closed by now
            flags = fcntl.fcntl(number, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            is_read = flags == os.O_RDONLY or number in held
            if is_read and stat.S_ISREG(os.fstat(number).st_mode):
                own = os.open(f"/proc/self/fd/{number}", flags)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, number, inheritable=False)
                os.close(own)


def holds_queue(fetcher: Fetcher) -> bool:
    """Return whether another process feeds the dataset, so that what a fork reads is lost."""
    held = itertools.islice(walk({"": fetcher.dataset}), _MOST_OBJECTS)
    return any(isinstance(each, Connection | BaseProxy) for _, each in held)


def is_empty(fetcher: Fetcher) -> bool:
    """Return whether a stream is known to end before its first sample."""
    return peek(fetcher, 1, _PEEK_SECONDS) == []


def peek(fetcher: Fetcher, count: int, seconds: float) -> list[Any] | None:
    """Return a stream's first samples, or None. A fork reads them, so nothing here is used up."""

    def read() -> list[Any]:
        unshare_files(fetcher)
        fetcher.seed(0)
        return list(itertools.islice(fetcher.dataset, count))

    is_used_up = holds_queue(fetcher) or getattr(fetcher.dataset, "unrepeatable", False)
    return call_in_fork(read, seconds) if sys.platform == "linux" and not is_used_up else None


def call_in_fork(question: Callable[[], Answer], seconds: float) -> Answer | None:
    """Call `question` in a silent copy of this process. Return None if it fails or is too slow."""
    parent, (reader, writer) = os.getpid(), Pipe(duplex=False)
    with signals.stop_signals_blocked():
        if not (pid := os.fork()):
            _answer_and_exit(question, writer, parent)
    try:
        writer.close()
        with reader, suppress(EOFError, OSError):
            return pickle.loads(reader.recv_bytes()) if reader.poll(seconds) else None
        return None
    finally:
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _answer_and_exit(question: Callable[[], Any], writer: Connection, parent: int) -> None:
    try:
        gc.freeze()
        signals.die_with_parent(parent)
        torch.set_num_threads(1)
        logging.disable()
        sys.stdout = sys.stderr = nowhere = open(os.devnull, "r+")  # noqa: SIM115
        for number in range(3):
            os.dup2(nowhere.fileno(), number)
        sys.breakpointhook = lambda *arguments, **options: None
        _stop_writing()
        writer.send_bytes(pickle.dumps(question()))  # `send` would share tensors' memory
    finally:  # any failure is for the run itself to report
        os._exit(0)


def _stop_writing() -> None:
    """Keep a dataset from deleting files, and from writing a log or half a cache."""
    real_open = io.open

    def open_discarding_writes(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        is_discarded = not isinstance(file, int) and set(mode) & set("wa")
        return real_open(os.devnull if is_discarded else file, mode, *arguments, **options)

    def refuse(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            if not (isinstance(arguments[0], int) or str(arguments[0]).endswith(_MAY_BE_WRITTEN)):
                raise PermissionError(arguments[0])
        elif event in ("os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink"):
            raise PermissionError(arguments[0])

    builtins.open = io.open = open_discarding_writes
    sys.addaudithook(refuse)

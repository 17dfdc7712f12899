"""What a forked process has to do before it reads a dataset."""

import fcntl
import gc
import io
import itertools
import os
import signal
import socket
import stat
import sys
import time
from contextlib import suppress
from typing import Any

import torch

from regkit.engine.data.fetching import Fetcher
from regkit.engine.holdings import walk
from regkit.registry.errors import UserError
from regkit.runtime import signals

_PEEK_SECONDS = 5.0
_IS_EMPTY = 3
_MOST_OBJECTS = 10_000


def _held_descriptors(fetcher: Fetcher) -> dict[int, str]:
    found = {}
    for path, each in itertools.islice(walk({fetcher.label: fetcher.dataset}), _MOST_OBJECTS):
        if isinstance(each, io.IOBase | socket.socket):
            with suppress(OSError, ValueError):  # closed, or only in memory
                if each.fileno() > 2 and (isinstance(each, socket.socket) or each.readable()):
                    found[each.fileno()] = path
    return found


def unshare_files(fetcher: Fetcher) -> None:
    """A fork shares each open file's offset, so one worker's seek would move another's read."""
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


def is_empty(fetcher: Fetcher) -> bool:
    """Whether a stream ends before its first sample. A fork looks, so nothing here is used up."""
    if sys.platform != "linux":
        return False
    parent = os.getpid()
    with signals.held_back():
        if not (pid := os.fork()):
            _exit_with_answer(fetcher, parent)
    deadline = time.monotonic() + _PEEK_SECONDS
    while time.monotonic() < deadline:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status) == _IS_EMPTY
        time.sleep(0.002)
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    return False


def _exit_with_answer(fetcher: Fetcher, parent: int) -> Any:
    status = 0
    try:
        gc.freeze()
        signals.die_with_parent(parent)
        torch.set_num_threads(1)
        unshare_files(fetcher)
        fetcher.seed(0)
        status = _IS_EMPTY if next(iter(fetcher.dataset), fetcher) is fetcher else 0
    finally:  # any failure is for the evaluation itself to report
        os._exit(status)

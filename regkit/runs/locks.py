"""File locks that end with their process, unless it is on a crashed node under NFSv3.

These are POSIX record locks, because forked loader workers do not inherit them and because they
work over NFS. Closing any descriptor of a file drops its lock, hence the table of held ones.
"""

import errno
import fcntl
import json
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from regkit.runs.durable import writing

ATTEMPT_VARIABLE = "REGKIT_ATTEMPT"
"""Set for its ranks by a supervisor, which holds the run's launcher lock."""
_BUSY = (errno.EACCES, errno.EAGAIN)
_held: set[Path] = set()
os.register_at_fork(after_in_child=_held.clear)


class LockHeldError(Exception):
    def __init__(self, path: Path) -> None:
        holder = _holder(path)
        who = f"process {holder['pid']} on {holder['host']}" if holder else "another process"
        super().__init__(
            f"{path} is locked by {who}. If that machine has crashed, delete the file."
        )


def _this_process() -> dict[str, Any]:
    """Describe this process. `attempts` has the restart count of its SLURM job and supervisor."""
    attempts = {}
    if job := os.environ.get("SLURM_JOB_ID"):
        attempts[f"job {job}"] = int(os.environ.get("SLURM_RESTART_COUNT") or 0)
    if number := os.environ.get(ATTEMPT_VARIABLE):
        attempts["supervisor"] = int(number)
    return {"pid": os.getpid(), "host": socket.gethostname(), "attempts": attempts}


def _holder(path: Path) -> dict[str, Any] | None:
    if path in _held:  # opening it again would drop the lock
        return _this_process()
    with suppress(OSError, ValueError):
        found = json.loads(path.read_bytes())
        return found if isinstance(found, dict) and found.keys() >= _this_process().keys() else None
    return None


def _is_of_earlier_attempt(path: Path) -> bool:
    """Return whether the lock's holder belongs to an earlier attempt, and so counts as gone.

    A job restarts only once it has left its nodes, or they have stopped answering.
    """
    own = _this_process()["attempts"]
    theirs = holder["attempts"] if own and (holder := _holder(path)) else {}
    return any(theirs[name] < own[name] for name in own.keys() & theirs.keys())


def is_held(path: Path) -> bool | None:
    """Return whether the lock is held, or None if the file system cannot tell."""
    if path in _held:
        return True
    try:
        with path.open("rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError as error:
        is_busy = error.errno in _BUSY and error.filename is None
        return not _is_of_earlier_attempt(path) if is_busy else None
    return False


@contextmanager
def holding(path: Path, patience: float = 1.0) -> Iterator[None]:
    if path in _held:
        raise LockHeldError(path)
    deadline = time.monotonic() + patience
    while not (file := _open_locked(path)):
        if _is_of_earlier_attempt(path):
            with writing(path):
                path.unlink(missing_ok=True)  # the lock stays with the old file
        elif time.monotonic() > deadline:
            raise LockHeldError(path)
        else:
            time.sleep(0.02)
    with file:
        _held.add(path)
        try:
            with suppress(OSError):  # on a full disk, the lock still works
                file.truncate(0)
                file.write(json.dumps(_this_process()).encode())
            yield
        finally:
            _held.discard(path)


def _open_locked(path: Path) -> BinaryIO | None:
    with writing(path):
        file = path.open("ab", buffering=0)
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in _BUSY:
            file.close()
            return None
        _warn_once(path.parent, error)
    return file


_warned: set[Path] = set()


def _warn_once(folder: Path, error: OSError) -> None:
    if folder not in _warned:
        _warned.add(folder)
        logging.getLogger(__name__).warning(
            f"{folder} does not support locks ({error.strerror}), "
            "so a second launch into it would not be noticed."
        )

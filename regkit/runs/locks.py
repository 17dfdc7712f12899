"""File locks that end with their process, so that none is ever stale.

These are POSIX record locks, because forked loader workers do not inherit them and because they
work over NFS. Closing any descriptor of a file drops its lock, hence the table of held ones.
"""

import errno
import fcntl
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from regkit.runs.durable import writing

_BUSY = (errno.EACCES, errno.EAGAIN)
_held: set[Path] = set()
os.register_at_fork(after_in_child=_held.clear)


class LockHeldError(Exception):
    pass


def is_held(path: Path) -> bool | None:
    """None if the file system cannot tell."""
    if path in _held:
        return True
    try:
        with path.open("rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError as error:
        return True if error.errno in _BUSY and error.filename is None else None
    return False


@contextmanager
def holding(path: Path, patience: float = 1.0) -> Iterator[None]:
    if path in _held:
        raise LockHeldError(path)
    deadline = time.monotonic() + patience
    with writing(path):
        file = path.open("ab")
    with file:
        while True:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except OSError as error:
                if error.errno not in _BUSY:
                    _warn_once(path.parent, error)
                    break
                if time.monotonic() > deadline:
                    raise LockHeldError(path) from None
                time.sleep(0.02)
        _held.add(path)
        try:
            yield
        finally:
            _held.discard(path)


_warned: set[Path] = set()


def _warn_once(folder: Path, error: OSError) -> None:
    if folder not in _warned:
        _warned.add(folder)
        logging.getLogger(__name__).warning(
            f"{folder} does not support locks ({error.strerror}), "
            "so a second launch into it would not be noticed."
        )

"""Lets one process at a time replace a file, on file systems whose locks do not span nodes.

Making a folder is atomic on all of them. The process that has made it writes the new content
inside, so one whose turn has been taken away can no longer put its file in place.
"""

import os
import random
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from regkit.runs.durable import StorageError, put_in_place, writing

STALE_SECONDS = 30.0
"""After this long, a writer on another node counts as dead."""
_EMPTY_SECONDS = 1.0


@contextmanager
def sole_writer(path: Path) -> Iterator[Callable[[bytes], None]]:
    """Wait for exclusive access to `path`, and yield a function that replaces the file."""
    gate = path.with_name(f".{path.name}.updating")
    own = gate / f"{os.getpid()} {process_space()} {secrets.token_hex(4)}"

    def replace(content: bytes) -> None:
        with writing(path):
            try:
                with own.open("r+b") as file:
                    file.write(content)
                put_in_place(own, path)
            except FileNotFoundError:
                raise StorageError(
                    f"Writing {path} took over {STALE_SECONDS:g} s, and another process has "
                    "changed it meanwhile. Resume the run once the file system answers again."
                ) from None

    try:
        with writing(path):
            _wait_for_turn(own)
        yield replace
    finally:
        _remove(gate, [own.name])


def _wait_for_turn(own: Path) -> None:
    gate, seen, since = own.parent, None, 0.0
    while True:
        with suppress(FileExistsError):
            gate.mkdir()
            with suppress(FileNotFoundError):
                own.touch()
                if os.listdir(gate) == [own.name]:  # or it has been removed and made again
                    return
            _remove(gate, [own.name])
        with suppress(FileNotFoundError):
            holders = sorted(os.listdir(gate))
            seen, since = holders, since if holders == seen else time.monotonic()
            patience = STALE_SECONDS if holders else _EMPTY_SECONDS
            if time.monotonic() - since > patience or (holders and all(map(_is_dead, holders))):
                _remove(gate, holders, is_own=False)
        time.sleep(random.SystemRandom().uniform(0.002, 0.03))


def process_space() -> str:
    """Return an id of this host and PID namespace, since containers may share a host name."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}-{namespace.stat().st_ino if namespace.exists() else 0}"


def _is_dead(holder: str) -> bool:
    pid, _, rest = holder.partition(" ")
    if not pid.isdecimal() or rest.rpartition(" ")[0] != process_space():
        return False
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _remove(gate: Path, holders: list[str], is_own: bool = True) -> None:
    for name in holders:
        with suppress(OSError if is_own else FileNotFoundError):
            (gate / name).unlink()
    with suppress(OSError):  # another process has taken the folder
        gate.rmdir()

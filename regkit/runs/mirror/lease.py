"""Decides who may write to a mirror: one live process, of a folder that has all that it holds.

Each writer creates the next numbered lease and keeps changing it. A lease is dead once it has been
watched to stay the same, so no two clocks have to agree. The highest number is the holder's.
"""

import json
import os
import secrets
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from regkit.runs.exclusive import process_space
from regkit.runs.mirror.state import MirrorState
from regkit.runs.mirror.store import OWN, ConflictError, Manifest, Mirror, MirrorError, timeout

BEATS = 6
"""How often a lease is renewed within its time-out."""
_FOLDER = f"{OWN}/leases"
_MOST_CLOCK_SKEW = 900


def _numbers(mirror: Mirror) -> list[int]:
    return sorted(int(name) for name in mirror.listing(_FOLDER) if name.isdecimal())


def _newest(mirror: Mirror) -> tuple[int, str]:
    number = max(_numbers(mirror), default=0)
    text = mirror.read(f"{_FOLDER}/{number}") if number else None
    return number, (text or b"").decode(errors="replace")


def _parsed(text: str) -> dict[str, Any]:
    with suppress(ValueError, TypeError):  # it is being written
        return dict(json.loads(text))
    return {}


def _this_machine() -> str:
    return f"{process_space()} {psutil.boot_time():.0f}"


def _has_ended(holder: dict[str, Any]) -> bool:
    if holder.get("is_released"):
        return True
    if holder.get("machine") == _this_machine():
        with suppress(psutil.NoSuchProcess):
            return bool(psutil.Process(holder["pid"]).status() == psutil.STATUS_ZOMBIE)
        return True
    return bool(holder and time.time() - holder["at"] > holder["timeout"] + _MOST_CLOCK_SKEW)


def seems_held(mirror: Mirror) -> bool:
    """Return whether a run is writing to it, by the clocks and without waiting."""
    number, text = _newest(mirror)
    if not (holder := _parsed(text)):
        return bool(number)
    return not _has_ended(holder) and time.time() - holder["at"] < 2 * holder["timeout"]


def wait_until_free(mirror: Mirror, known_dead: str | None) -> tuple[int, str]:
    """Return the newest lease once it is dead, or refuse if its holder shows that it is alive."""
    first, began = _newest(mirror), time.monotonic()
    number, text = first
    while number and text != known_dead and not _has_ended(holder := _parsed(text)):
        if holder and (number, text) != first:
            raise ConflictError(
                f"A live run on {holder['host']} is writing to the mirror {mirror.url}. Wait for "
                "it, stop it, or choose another mirror."
            )
        patience = holder.get("timeout", timeout())
        if time.monotonic() - began > patience:
            break
        time.sleep(patience / BEATS / 4)
        number, text = _newest(mirror)
    return number, text


def manifest_unless_foreign(mirror: Mirror) -> Manifest:
    """Return the manifest, or an empty one. Refuse a place that holds other files."""
    others = sorted(mirror.listing().keys() - {OWN})  # first, as a manifest precedes any file
    if (manifest := mirror.manifest()) is None and others:
        raise ConflictError(
            f"{mirror.url} is not a mirror, and holds other files, such as {others[0]}. "
            "Choose an empty prefix."
        )
    return manifest or Manifest()


def refuse_unknown(mirror: Mirror, manifest: Manifest, state: MirrorState, folder: Path) -> None:
    """Refuse to write over work that this folder does not have."""
    if manifest.files and manifest.serial > state.writers.get(manifest.writer, -1):
        raise ConflictError(
            f"The mirror {mirror.url} holds another run than {folder}, or one that has gone on "
            f"elsewhere. To continue that one: regkit resume {mirror.url} --out NEW_FOLDER\n"
            "To continue this one, give it another mirror, or mirror=null."
        )


class Lease:
    """This process's right to write. Each thread passes a `Mirror` of its own."""

    def __init__(self) -> None:
        self.writer, self.number = secrets.token_hex(8), 0

    def _text(self, is_released: bool = False) -> bytes:
        who = {"writer": self.writer, "host": socket.gethostname(), "pid": os.getpid()}
        when = {"at": time.time(), "timeout": timeout(), "is_released": is_released}
        return json.dumps(who | when | {"machine": _this_machine()}).encode()

    def take(self, mirror: Mirror, known_dead: str | None) -> None:
        number, text = _newest(mirror)
        if _parsed(text).get("writer") != self.writer:  # else an earlier try has succeeded
            number = max([wait_until_free(mirror, known_dead)[0], *mirror.manifest_numbers()]) + 1
            mirror.create(f"{_FOLDER}/{number}", self._text())
        self.number = number
        self.confirm(mirror)
        for old in (each for each in _numbers(mirror) if each < number):
            mirror.delete(f"{_FOLDER}/{old}")

    def confirm(self, mirror: Mirror) -> None:
        number, text = _newest(mirror)
        if not number:  # as when a mount has dropped
            raise MirrorError(f"The mirror {mirror.url} is no longer there")
        if number != self.number or _parsed(text).get("writer", self.writer) != self.writer:
            where = _parsed(text).get("host", "another machine")
            raise ConflictError(
                f"A run on {where} has taken over the mirror {mirror.url}. To continue this one "
                "beside it: regkit resume RUN mirror=null"
            )

    def renew(self, mirror: Mirror, is_released: bool = False) -> None:
        self.confirm(mirror)
        mirror.write(f"{_FOLDER}/{self.number}", self._text(is_released))

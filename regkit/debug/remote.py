"""A prompt without a terminal: the waiting process's end, and `regkit attach`."""

import io
import json
import logging
import os
import secrets
import select
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from regkit.debug.shared_folder import POLL_SECONDS, SharedFolder, append, read
from regkit.registry.errors import UserError
from regkit.runs import locks
from regkit.runs.text import printable
from regkit.runtime import signals, world

_READY = "\0"
"""Follows the output when a line of input is wanted."""
_HEARTBEAT_SECONDS = 0.5


class _Tail:
    def __init__(self, file: Path) -> None:
        self.file, self.position = file, 0

    def read(self) -> str:
        text = read(self.file)[self.position :]  # opened anew, which NFS needs to show what is new
        self.position += len(text)
        return text


class RemoteTerminal(io.TextIOBase):
    """The debugger's stdin and stdout, through files and also through an interactive srun."""

    def __init__(self, shared: SharedFolder, patience: float) -> None:
        self.shared, self.patience = shared, patience
        self.was_unattended = False

    def open(self, what: str, announces: bool) -> None:
        for name in ("input", "output"):
            (self.shared.dir / name).write_text("")
        self._input, self._typed, self._pending = _Tail(self.shared.dir / "input"), "", ""
        self._uses_srun = world.started_by_srun() and _drop_stale_input()
        session = {"id": secrets.token_hex(4), "what": what}
        (self.shared.dir / "session").write_text(json.dumps(session))
        if announces:
            logging.getLogger(__name__).warning(
                f"{what}, with no terminal. It waits {self.patience:g} s for: "
                f"regkit attach {shlex.quote(str(self.shared.parent))}"
            )

    def end(self) -> None:
        self._send()
        (self.shared.dir / "session").write_text("")

    def write(self, text: str) -> int:
        self._pending += text.replace(_READY, "")
        return len(text)

    def _send(self, ending: str = "") -> None:
        text, self._pending = self._pending, ""
        append(self.shared.dir / "output", text + ending)
        if self._uses_srun and text:  # srun passes on whole lines only
            os.write(1, (text.removesuffix("\n") + "\n").encode(errors="backslashreplace"))

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        self._send(_READY)
        heartbeat, seen_at = read(self.shared.dir / "alive"), time.monotonic()
        while "\n" not in self._typed:
            if (latest := read(self.shared.dir / "alive")) != heartbeat:
                heartbeat, seen_at = latest, time.monotonic()
            if signals.listener.received or time.monotonic() - seen_at > self.patience:
                self.was_unattended = not signals.listener.received
                return "continue\n"
            self._typed += self._input.read() or self._from_srun()
            time.sleep(POLL_SECONDS)
        line, _, self._typed = self._typed.partition("\n")
        return f"{line}\n"

    def _from_srun(self) -> str:
        if not (self._uses_srun and select.select([0], [], [], 0)[0]):
            return ""
        typed = os.read(0, 4096)
        self._uses_srun = bool(typed)
        self.patience = float("inf") if typed else self.patience  # someone is there
        return typed.decode(errors="replace")


def _drop_stale_input() -> bool:
    """Discard the input that srun has copied to every task. Return whether more can come."""
    with suppress(OSError):
        while select.select([0], [], [], 0)[0]:
            if not os.read(0, 65536):
                return False
        return True
    return False


def attach(shared: SharedFolder, is_active: Callable[[], bool]) -> None:
    """Serve each prompt in turn, until the run is over or the input ends."""
    if shared.parent.stat().st_uid != os.getuid():
        raise UserError(f"{shared.parent} belongs to another user. Only a run's owner can attach.")
    if not is_active():
        raise UserError(f"Nothing is running in {shared.parent}, so no debugger can be waiting.")
    try:
        with locks.holding(shared.open() / "attach.lock", patience=0):
            _Client(shared, is_active).serve()
    except locks.LockHeldError:
        raise UserError(f"Another terminal is attached to {shared.parent}.") from None


class _Client:
    def __init__(self, shared: SharedFolder, is_active: Callable[[], bool]) -> None:
        self.shared, self.is_active = shared, is_active
        self.session, self.output = "", _Tail(shared.dir / "output")
        self.typed, self.is_asked = b"", False

    def serve(self) -> None:
        if not read(self.shared.dir / "session"):
            print("No breakpoint is open. Waiting for one; Ctrl-C leaves.", flush=True)
        next_heartbeat = 0.0
        while self._relay():
            if time.monotonic() > next_heartbeat:
                next_heartbeat = time.monotonic() + _HEARTBEAT_SECONDS
                if not self.is_active():
                    print("The run has ended.")
                    return
                with suppress(FileNotFoundError):  # a new attempt has cleared the folder
                    (self.shared.dir / "alive").write_text(secrets.token_hex(4))
            time.sleep(POLL_SECONDS)

    def _relay(self) -> bool:
        session = read(self.shared.dir / "session")
        if session.endswith("}") and session != self.session:
            self.session, self.output = session, _Tail(self.shared.dir / "output")
        if self.session and (text := self.output.read()):
            self.is_asked = text.endswith(_READY)
            print(printable(text.replace(_READY, "")), end="", flush=True)
        self.is_asked &= session == self.session
        if self.is_asked and b"\n" not in self.typed and select.select([0], [], [], 0)[0]:
            if not (more := os.read(0, 4096)):
                print("\nDetached. The process still waits.", file=sys.stderr)
                return False
            self.typed += more
        if self.is_asked and b"\n" in self.typed:
            line, _, self.typed = self.typed.partition(b"\n")
            append(self.shared.dir / "input", line.decode(errors="replace") + "\n")
            self.is_asked = False
        return True

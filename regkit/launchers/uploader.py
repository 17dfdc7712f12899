"""Uploads a run to its mirror, from a process that shares no interpreter lock with training."""

import logging
import math
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from regkit.config.secrets import redact
from regkit.registry.errors import UserError
from regkit.runs import checkpoints
from regkit.runs.durable import StorageError
from regkit.runs.mirror import lease, state
from regkit.runs.mirror.sending import STAGING, Sender
from regkit.runs.mirror.store import (
    ConflictError,
    Mirror,
    MirrorError,
    fingerprint,
    import_file_system,
    reach,
    timeout,
)
from regkit.runtime import signals

_TICK, _RESTARTS_AT_END = 0.2, 3
_log = logging.getLogger(__name__)


class Uploader:
    """Starts the upload process, which takes the lease at once and uploads once `has_worked`.

    Until then the attempt may still be refused, and its changes taken back.
    """

    def __init__(self, folder: Path, url: str, has_worked: Callable[[], bool]) -> None:
        self._folder, self._url, self._has_worked = folder, url, has_worked
        self._start()
        self._restarting = threading.Lock()
        self._wanted: str | None = None
        self._error: str | None = None
        self._is_whole = False
        self._thread = threading.Thread(target=self._listen, name="regkit-mirror", daemon=True)
        self._thread.start()

    def _start(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._pipe.send(self._url)
        arguments = [self._folder, theirs.fileno(), os.getpid()]
        with signals.stop_signals_blocked(), theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def _listen(self) -> None:
        """Start the process again if it dies, as when the machine is short of memory."""
        deaths = 0
        while not self._exchange_messages():
            deaths += 1
            with self._restarting:
                if self._wanted == "leave":
                    return
                self._process.kill()
                self._process.wait()
                self._pipe.close()
                self._error = f"The process that uploads to {self._url} has died"
                if self._wanted and deaths > _RESTARTS_AT_END:
                    return
                if deaths == 1:
                    _log.warning(f"{self._error}, and is started again.")
                time.sleep(0 if self._wanted else min(deaths - 1, timeout() / lease.BEATS))
                self._start()

    def _exchange_messages(self) -> bool:
        """Pass on orders and messages. Return False if the process has died."""
        order, heard = None, math.inf  # its imports may be slow, so silence counts from "ready"
        with suppress(EOFError, OSError):
            while order in (None, "send") or time.monotonic() - heard < timeout():
                if (wanted := self._wanted or ("send" if self._has_worked() else None)) != order:
                    if order is None and wanted != "leave":  # from now on the process writes it
                        with suppress(StorageError):
                            state.update(self._folder, error=state.CUT_OFF)
                    self._pipe.send(order := wanted)
                    heard = max(heard, time.monotonic())
                if not self._pipe.poll(_TICK):
                    continue
                kind, text = self._pipe.recv()
                if kind in ("ready", "answer"):
                    heard = time.monotonic()
                elif not self._handle_message(kind, text):
                    return True
            self._error = self._error or f"The mirror {self._url} has stopped answering"
            return True
        return False

    def _handle_message(self, kind: str, text: str) -> bool:
        """Handle one message from the upload process, and return whether more follow."""
        if kind == "failure" and not (self._error or self._wanted):
            _log.warning(f"{text.rstrip('.')}. Training goes on, and the upload is tried again.")
        elif kind == "sent" and self._error:
            _log.info(f"The mirror {self._url} has caught up.")
        elif kind == "conflict" and not self._wanted and signals.listener.is_installed:
            _log.warning("This run has lost its mirror, so it saves and stops.")
            os.kill(os.getpid(), signal.SIGUSR2)
        self._error, self._is_whole = text or None, kind == "whole"
        return kind in ("failure", "sent")

    def has_finished(self, seconds: float | None = None) -> bool:
        """Ask for the last upload, and return whether it has ended within `seconds`."""
        self._wanted = "finish"
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def close(self) -> None:
        """End the process, and record whether the mirror is whole."""
        if self._wanted is None:
            self._wanted = "leave"
            self._thread.join(timeout() / lease.BEATS)
        has_tried = self._wanted == "finish" and not self._thread.is_alive()
        with self._restarting:
            self._wanted = "leave"
        self._process.kill()
        self._process.wait()
        self._thread.join()
        self._pipe.close()
        shutil.rmtree(self._folder / STAGING, ignore_errors=True)
        with suppress(StorageError):
            if self._is_whole:
                state.update(self._folder, whole_at=fingerprint(self._url), error=None)
            elif has_tried:
                state.update(self._folder, error=redact(self._error or state.CUT_OFF))


@contextmanager
def running(
    folder: Path, url: str | None, has_worked: Callable[[], bool]
) -> Iterator[Uploader | None]:
    if not url:
        state.update(folder, whole_at=None, error=None)
        yield None
        return
    state.update(folder, whole_at=None)
    uploader = Uploader(folder, url, has_worked)
    try:
        yield uploader
    finally:
        uploader.close()


def _is_gone(url: str) -> bool:
    with suppress(MirrorError):  # an outage does not mean that the files are gone
        manifest = reach(url, timeout() / lease.BEATS).manifest()
        return not (manifest and manifest.files)
    return False


def catch_up(folder: Path, url: str | None) -> None:
    """Upload a run that has ended, unless its mirror has it whole."""
    if not url:
        state.update(folder, error=None)
    elif state.state_of(folder).whole_at != fingerprint(url) or _is_gone(url):
        _log.info(f"Uploading to {url}")
        with running(folder, url, lambda: True) as uploader:
            assert uploader
            uploader.has_finished()


class _Service:
    """Runs in the upload process. It sends new checkpoints at once, and the rest periodically."""

    def __init__(self, folder: Path, pipe: Connection) -> None:
        self._folder, self._pipe, self._url = folder, pipe, pipe.recv()
        self._lease = lease.Lease()
        self._sender: Sender | None = None
        self._one_message, self._one_renewal = threading.Lock(), threading.Lock()

    def _send_message(self, kind: str, text: object = "") -> None:
        with self._one_message:
            self._pipe.send((kind, str(text)))

    def _open(self) -> Mirror:
        return Mirror(self._url, lambda: self._send_message("answer"))

    def serve(self) -> None:
        import_file_system(self._url)
        self._send_message("ready")
        order, sent_steps, due, not_before, give_up = None, None, 0.0, 0.0, math.inf
        while True:
            while self._pipe.poll(0 if order == "finish" else _TICK):
                order, not_before = self._pipe.recv(), 0.0
            if order == "leave":
                return self._leave("left")
            if time.monotonic() < not_before:
                time.sleep(_TICK)
                continue
            try:
                sender = self._sender or self._begin()
                steps = checkpoints.saved_steps(self._folder / "checkpoints")
                if order == "finish":
                    sender.send(is_last=True)
                    return self._leave("whole")
                if order and (steps != sent_steps or time.monotonic() > due):
                    sender.send(is_last=False)
                    sent_steps, due = steps, time.monotonic() + 2 * timeout()
                    self._send_message("sent")
            except ConflictError as error:
                return self._leave("conflict", error)
            except UserError as error:
                not_before = time.monotonic() + timeout() / lease.BEATS
                if order == "finish":
                    give_up = min(give_up, time.monotonic() + timeout())
                if time.monotonic() > give_up:
                    return self._leave("given up", error)
                self._send_message("failure", error)

    def _begin(self) -> Sender:
        mirror, known = self._open(), state.state_of(self._folder)
        lease.refuse_unknown(mirror, lease.manifest_unless_foreign(mirror), known, self._folder)
        self._lease.take(mirror, known.dead_lease)
        (sender := Sender(self._folder, mirror, self._lease)).claim()
        threading.Thread(target=self._keep_renewing, args=(self._open(),), daemon=True).start()
        self._sender = sender
        return sender

    def _keep_renewing(self, mirror: Mirror) -> None:
        while True:
            time.sleep(timeout() / lease.BEATS)
            with self._one_renewal, suppress(UserError):  # the next round reports it
                self._lease.renew(mirror)

    def _leave(self, kind: str, text: object = "") -> None:
        """Release the lease if that is quick. It runs out by itself otherwise."""

        def release() -> None:
            self._one_renewal.acquire()
            with suppress(UserError):
                self._lease.renew(self._open(), is_released=True)

        if self._sender:
            (thread := threading.Thread(target=release, daemon=True)).start()
            thread.join(timeout() / 2)
        self._send_message(kind, text)


if __name__ == "__main__":
    signals.ignore_from_now_on()
    signals.die_with_parent(int(sys.argv[3]))
    os.nice(5)
    _Service(Path(sys.argv[1]), Connection(int(sys.argv[2]))).serve()

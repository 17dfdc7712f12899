"""A stop signal only sets a flag, which the loop reads between steps. Imports no torch."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
# A wrapper such as `timeout` delivers one Ctrl-C twice: to its child, and to the group.
_ECHO_SECONDS = 0.05
_SIGTERM_ECHO_SECONDS = 0.25
_SECONDS_AFTER_SECOND_SIGTERM = 5
_SECONDS_IN_SLURM = 120  # which sends several for one request, and kills when its own time is up
_SECONDS_FOR_THREADS = 10


class Stopped(BaseException):
    """Unwinds a job that stops before its end. With no signal, `trainer.max_time` ran out."""

    def __init__(self, number: int | None, *, is_agreed: bool = True) -> None:
        self.signal = number
        self.is_agreed = is_agreed
        """Every rank is stopping at this same point."""


class _Listener:
    def __init__(self) -> None:
        self.owns_process = False
        """It exits after the run, so a late signal must not cost it its exit status."""
        self.before_quitting: Callable[[], Any] = lambda: None
        """Records the end of a process that a second SIGTERM cuts short."""
        self.on_sigterm: Callable[[int], Any] = lambda first_signal: None
        """Runs on a thread at the first SIGTERM, wherever the main thread is."""
        self.own_sigterms = 0
        """How many SIGTERMs the process has sent to itself. They count as no second request."""
        self.reset()

    def reset(self) -> None:
        self.received = 0
        """The first stop signal's number."""
        self.is_installed = self.interrupts = False
        self._first_ctrl_c: float | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            self._count_ctrl_c()
        if not self.received:
            self.received = number
            if self.interrupts:
                raise Stopped(number, is_agreed=False)

    def _count_ctrl_c(self) -> None:
        if self._first_ctrl_c is None:
            self._first_ctrl_c = time.monotonic()
            if not (self.interrupts or is_supervised() or os.environ.get("RANK", "0") != "0"):
                with suppress(OSError):
                    os.write(2, b"\nStopping after this step. Press Ctrl-C again to quit now.\n")
        elif time.monotonic() - self._first_ctrl_c > _ECHO_SECONDS:
            raise KeyboardInterrupt


listener = _Listener()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def handlers_restored(numbers: Iterable[int]) -> Iterator[dict[int, Any]]:
    previous = {number: signal.getsignal(number) for number in numbers if _on_main_thread()}
    try:
        yield previous
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def listening() -> Iterator[None]:
    """Catch the stop signals. A handler of the caller's own gets its signal afterwards."""
    if listener.is_installed or not _on_main_thread():
        yield
        return
    try:
        with handlers_restored(STOP_SIGNALS) as previous:
            for number in STOP_SIGNALS:
                signal.signal(number, listener)
            listener.is_installed = True
            if listener.owns_process:
                previous.update(dict.fromkeys(STOP_SIGNALS, signal.SIG_IGN))
                signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            with _quitting_on_second_sigterm() if listener.owns_process else nullcontext():
                yield
    finally:
        received = listener.received
        listener.reset()
    own = previous.get(received)
    if callable(own) and own is not signal.default_int_handler:
        own(received, None)


@contextmanager
def _quitting_on_second_sigterm() -> Iterator[None]:
    """Quit at a second SIGTERM. A thread does it, since no handler runs during a collective."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with stop_signals_blocked():
        threading.Thread(target=_count_sigterms, args=(reading,), daemon=True).start()
    previous = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        os.close(writing)


def _forget_wakeup_fd() -> None:
    if listener.owns_process and listener.is_installed:
        signal.set_wakeup_fd(-1)  # a child's signals are not its parent's


os.register_at_fork(after_in_child=_forget_wakeup_fd)


def _count_sigterms(reading: int) -> None:
    first, first_signal = None, 0
    while number := os.read(reading, 1):
        first_signal = first_signal or (number[0] if number[0] in STOP_SIGNALS else 0)
        if number[0] != signal.SIGTERM:
            continue
        if listener.own_sigterms:
            listener.own_sigterms -= 1
        elif first is None:
            first = time.monotonic()
            threading.Thread(target=listener.on_sigterm, args=(first_signal,), daemon=True).start()
        elif time.monotonic() - first > _SIGTERM_ECHO_SECONDS:
            in_slurm = "SLURM_JOB_ID" in os.environ
            time.sleep(_SECONDS_IN_SLURM if in_slurm else _SECONDS_AFTER_SECOND_SIGTERM)
            recording = threading.Thread(target=listener.before_quitting, daemon=True)
            recording.start()
            recording.join(2)
            _quit("Quit by a second SIGTERM. The run resumes from its last checkpoint.", 143)
    os.close(reading)


def _quit(message: str, status: int) -> None:
    with suppress(OSError):
        os.write(2, f"{message}\n".encode(errors="replace"))
    os._exit(status)


@contextmanager
def bounded_exit() -> Iterator[None]:
    """Limit how long the exit waits for threads and processes that a part has left running."""
    status: Any = 1
    try:
        yield
        status = 0
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
        raise
    finally:
        if _awaited():
            with suppress(OSError):
                sys.stdout.flush()
            timer = threading.Timer(_SECONDS_FOR_THREADS, _quit_if_awaited, [status])
            timer.daemon = True
            timer.start()


def _awaited() -> list[Any]:
    threads = [each for each in threading.enumerate() if each is not threading.main_thread()]
    module = sys.modules.get("multiprocessing")
    return [
        each
        for each in (*threads, *(module.active_children() if module else ()))
        if not each.daemon
    ]


def _quit_if_awaited(status: int) -> None:
    if awaited := _awaited():
        for process in (each for each in awaited if hasattr(each, "kill")):
            process.kill()
        _quit(
            f"Exiting without {', '.join(each.name for each in awaited)}, which still runs "
            f"{_SECONDS_FOR_THREADS} s after the end. Start it with daemon=True, or join it as a "
            "hook's around_run ends.",
            status,
        )


@contextmanager
def interrupting() -> Iterator[None]:
    """Make a stop signal raise `Stopped` at once, for a job with no steps to stop between."""
    listener.interrupts = True
    try:
        if listener.received:
            raise Stopped(listener.received, is_agreed=False)
        yield
    finally:
        listener.interrupts = False


def ignore_from_now_on() -> None:
    """Ignore the stop signals, in a process that its parent will end."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Block the stop signals, so that a child started in the block gets none until it is ready."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


SUPERVISOR_VARIABLE = "REGKIT_SUPERVISED"


def is_supervised() -> bool:
    """Return whether a regkit launcher started this rank, and reports how the run ends."""
    return SUPERVISOR_VARIABLE in os.environ


def die_with_parent(parent: int, number: int = signal.SIGKILL) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, int(number))  # PR_SET_PDEATHSIG
    else:
        threading.Thread(target=_watch_parent, args=(parent, number), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def _watch_parent(parent: int, number: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), number)

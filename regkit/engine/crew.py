"""A DataLoader's worker processes, from their start to their end or their death."""

import signal
import threading
from multiprocessing.connection import wait
from types import FrameType
from typing import Any

import torch

from regkit.registry.errors import UserError

_crews: list["Crew"] = []


class _Interrupted(Exception):
    pass


class _OnChildExit:
    """torch's own handler raises wherever the loop is, even in a hook that would swallow it.

    This one interrupts only the wait for a batch, which half a message would make endless.
    """

    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if callable(self.previous):
            self.previous(number, frame)
        for crew in _crews:
            if crew.is_awaited and crew.death():
                crew.is_awaited = False
                raise _Interrupted


class Crew:
    def __init__(self, loader: Any) -> None:
        self.is_awaited = False
        self._has_handler = threading.current_thread() is threading.main_thread()
        self._items: Any = iter(loader)
        self._workers = self._items._workers
        if self._items._worker_pids_set:
            self._items._worker_pids_set = False
            torch._C._remove_worker_pids(id(self._items))
        if self._has_handler:
            if not isinstance(handler := signal.getsignal(signal.SIGCHLD), _OnChildExit):
                signal.signal(signal.SIGCHLD, _OnChildExit(handler))
            _crews.append(self)

    def death(self) -> int | None:
        """The exit status of a worker that has died."""
        return next(filter(None, (worker.exitcode for worker in self._workers)), None)

    def next(self) -> Any:
        """None at the end."""
        try:
            try:
                self.is_awaited = True
                if not self.death():
                    return next(self._items, None)
            finally:
                self.is_awaited = False
        except Exception:
            # Its socket closes a moment before it can be seen to have gone.
            wait([worker.sentinel for worker in self._workers], timeout=1)
            for worker in self._workers:
                worker.join(0.1)
            if not self.death():
                raise
        raise UserError(_explain(self.death() or 0))

    def end(self) -> None:
        if self._has_handler:
            _crews.remove(self)
            if not _crews and isinstance(handler := signal.getsignal(signal.SIGCHLD), _OnChildExit):
                signal.signal(signal.SIGCHLD, handler.previous or signal.SIG_DFL)
        if self.death():  # torch would wait for a lock that it may have held
            self._items._shutdown = True
            getattr(self._items, "_pin_memory_thread_done_event", threading.Event()).set()
        self._items._shutdown_workers()
        for worker in self._workers:  # one that is stuck ignores torch's SIGTERM
            worker.kill()
            worker.join()


def _explain(status: int) -> str:
    if status > 0:
        return f"A loader worker exited with status {status}. trainer.workers=0 may show why."
    hint = {
        signal.SIGKILL: "Memory may have run out: try fewer trainer.workers.",
        signal.SIGBUS: "Shared memory may have run out: enlarge /dev/shm, or try fewer workers.",
    }.get(name := signal.Signals(-status), "trainer.workers=0 may show why.")
    return f"A loader worker was killed by {name.name}. {hint}"

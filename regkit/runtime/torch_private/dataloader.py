"""The worker processes behind a DataLoader's iterator."""

from typing import Any

import torch


def take_over_workers(iterator: Any) -> list[Any]:
    """Returns the processes, whose exit torch's SIGCHLD handler now ignores."""
    if iterator._worker_pids_set:
        iterator._worker_pids_set = False
        torch._C._remove_worker_pids(id(iterator))
    return list(iterator._workers)


def shut_down(iterator: Any, has_dead_worker: bool) -> None:
    if has_dead_worker:  # torch would wait for a lock that it may have held
        iterator._shutdown = True
        if iterator._pin_memory:
            iterator._pin_memory_thread_done_event.set()
    iterator._shutdown_workers()


def hide_worker_info() -> None:
    """From now on, `get_worker_info()` returns None in this worker."""
    torch.utils.data._utils.worker._worker_info = None

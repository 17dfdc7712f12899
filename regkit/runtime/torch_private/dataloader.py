"""A DataLoader's worker processes, and loading on one thread as they do."""

from collections.abc import Callable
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


def set_worker_info(number: int, count: int, seed: int, dataset: Any) -> None:
    module = torch.utils.data._utils.worker
    module._worker_info = module.WorkerInfo(
        id=number, num_workers=count, seed=seed, dataset=dataset
    )


def version_of(tensor: torch.Tensor) -> int:
    """Rises with each write in place."""
    return 0 if tensor.is_inference() else tensor._version


def on_one_thread(function: Callable[[int], Any], argument: int) -> Any:
    """Call it on one thread, as a worker would. A large sum adds in another order on two."""
    before = torch.get_num_threads()
    if before == 1:
        return function(argument)
    torch.set_num_threads(1)
    try:
        return function(argument)
    finally:
        torch.set_num_threads(before)

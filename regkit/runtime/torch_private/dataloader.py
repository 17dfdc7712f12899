"""A DataLoader's worker processes, and loading on one thread as they do."""

import ctypes
import functools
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


@functools.cache
def _setter() -> Callable[[int], Any]:
    # torch.set_num_threads also empties caches and rebuilds a thread pool: too dear for each step.
    try:
        library = ctypes.CDLL(torch._C.__file__)
        set_openmp = library.omp_set_num_threads
    except (OSError, AttributeError):
        return torch.set_num_threads
    set_mkl = getattr(library, "MKL_Set_Num_Threads_Local", None)

    def set_both(count: int) -> None:
        set_openmp(count)
        if set_mkl:
            set_mkl(count)

    before = torch.get_num_threads()
    set_both(1)
    works = torch.get_num_threads() == 1
    set_both(before)
    return set_both if works else torch.set_num_threads


def on_one_thread(function: Callable[[int], Any], argument: int) -> Any:
    """A large sum adds in another order on two threads, so workers would change the bits."""
    before = torch.get_num_threads()
    if before == 1:
        return function(argument)
    set_threads = _setter()
    set_threads(1)
    try:
        return function(argument)
    finally:
        set_threads(before)

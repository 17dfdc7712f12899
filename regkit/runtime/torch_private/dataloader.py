"""A DataLoader's worker processes, and loading on one thread as they do."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info


def take_over_workers(iterator: Any) -> list[Any]:
    """Return the worker processes, and make torch's SIGCHLD handler ignore their exit."""
    if iterator._worker_pids_set:
        iterator._worker_pids_set = False
        torch._C._remove_worker_pids(id(iterator))
    return list(iterator._workers)


def has_dead_pin_thread(iterator: Any) -> bool:
    """Return whether the pin-memory thread died. torch checks only in a loader with no timeout."""
    return bool(iterator._pin_memory and not iterator._pin_memory_thread.is_alive())


def shut_down(iterator: Any, has_dead_worker: bool) -> None:
    if has_dead_worker:  # torch would wait for a lock that it may have held
        iterator._shutdown = True
        if iterator._pin_memory:
            iterator._pin_memory_thread_done_event.set()
    iterator._shutdown_workers()


def hide_worker_info() -> None:
    """Make `get_worker_info()` return None in this worker from now on."""
    torch.utils.data._utils.worker._worker_info = None


def set_worker_info(number: int, count: int, seed: int, dataset: Any) -> None:
    module = torch.utils.data._utils.worker
    module._worker_info = module.WorkerInfo(
        id=number, num_workers=count, seed=seed, dataset=dataset
    )


def version_of(tensor: torch.Tensor) -> int:
    """Return the tensor's version counter, which rises with each in-place write."""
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


def has_persistent_workers(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and loader.persistent_workers and loader.num_workers > 0


def call_in_workers(
    loader: Any, function: Callable[[Any], Any], arguments: Sequence[Any] | None
) -> list[Any]:
    """Have each persistent worker call `function` on its argument, just before its next pass.

    The list has their results once that pass has begun. It is empty if there are no workers yet.
    """
    if arguments and loader._iterator is None:
        iter(loader)
    if (iterator := loader._iterator) is None:
        return []
    results: list[Any] = [None] * len(iterator._index_queues)

    def put(number: int, message: Any) -> None:
        del (queue := iterator._index_queues[number]).put
        queue.put(message and _WorkerCall(message, function, arguments and arguments[number]))

    def get_data() -> Any:
        message, data = type(iterator)._get_data(iterator)
        if hasattr(message, "result"):
            results[message.worker] = message.result
        return message, data

    for number, queue in enumerate(iterator._index_queues):
        queue.put = functools.partial(put, number)
    iterator._get_data = get_data
    return results


@dataclass
class _WorkerCall:
    """Stands in for the message that begins a pass, which a worker unpickles and sends back."""

    message: Any
    function: Callable[[Any], Any]
    argument: Any

    def __reduce__(self) -> Any:
        return _run_worker_call, (self.message, self.function, self.argument)


def _run_worker_call(message: Any, function: Callable[[Any], Any], argument: Any) -> Any:
    worker: Any = get_worker_info()
    vars(message).update(worker=worker.id, result=function(argument))
    return message

"""Maps a function over batches on all cores, since chat templates run in Python."""

import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, TypeVar

from regkit.runtime import signals
from regkit.runtime.machine import usable_cores

_Batch = TypeVar("_Batch")
_Result = TypeVar("_Result")
_MIN_BATCHES = 8
_MAX_WORKERS = 32
"""The single process that reads the files cannot keep more workers busy."""
_work: Callable[[Any], Any]
"""A worker's function. It is inherited through the fork, so it may be a closure."""


def map_in_order(work: Callable[[_Batch], _Result], batches: Iterable[_Batch]) -> Iterator[_Result]:
    """Yield what `map` would. Only a few batches for each worker are in memory at a time."""
    rest, cores = iter(batches), min(usable_cores(), _MAX_WORKERS)
    first = list(itertools.islice(rest, max(cores, _MIN_BATCHES)))
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if len(first) < _MIN_BATCHES or cores < 2 or not can_fork:
        yield from map(work, itertools.chain(first, rest))
        return
    workers, fork = min(cores, len(first)), multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, fork, _start_worker, (work, os.getpid()))
    waiting: deque[Future[_Result]] = deque()
    try:
        for batch in itertools.chain(first, rest):
            with signals.stop_signals_blocked():  # the first call forks
                waiting.append(pool.submit(_call_work, batch))
            if len(waiting) > 2 * workers:
                yield waiting.popleft().result()
        yield from (each.result() for each in waiting)
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(work: Callable[[Any], Any], parent: int) -> None:
    global _work
    _work = work
    gc.freeze()  # freeing the parent's garbage would call CUDA, which a fork cannot use
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads do not survive a fork
    signals.die_with_parent(parent)
    threading.Thread(target=_exit_on_parent_sigterm, args=(parent,), daemon=True).start()


def _exit_on_parent_sigterm(parent: int) -> None:
    """Exit on the pool's SIGTERM only. Stop signals stay blocked, as the rank handles SLURM's."""
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
        pass
    os._exit(1)


def _call_work(batch: Any) -> Any:
    return _work(batch)

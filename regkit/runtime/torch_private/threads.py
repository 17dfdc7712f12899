"""Runs loading on one thread, as a loader worker does.

A large sum adds in another order on two threads than on one, so without this a dataset that
normalises an image would give other bits with workers than without.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch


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
    before = torch.get_num_threads()
    if before == 1:
        return function(argument)
    set_threads = _setter()
    set_threads(1)
    try:
        return function(argument)
    finally:
        set_threads(before)

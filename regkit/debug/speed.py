"""Times two functions side by side."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from regkit.debug.comparing import assert_same
from regkit.runtime import devices


class Speeds(NamedTuple):
    """The median seconds of a call."""

    first: float
    second: float

    @property
    def speedup(self) -> float:
        """Above 1 if the second is faster."""
        return self.first / self.second

    def __str__(self) -> str:
        return (
            f"first {self.first * 1e3:.4g} ms, second {self.second * 1e3:.4g} ms: "
            f"the second is {self.speedup:.3g} times as fast"
        )


def compare_speed(
    first: Callable[..., Any],
    second: Callable[..., Any],
    *arguments: Any,
    warmup: int = 3,
    repeats: int = 20,
    check: bool = True,
    rtol: float = 1e-4,
    atol: float = 1e-6,
) -> Speeds:
    """Time both on `arguments`, waiting for the device, after checking that their results agree."""
    if warmup < 0 or repeats < 1:
        raise ValueError(f"warmup is 0 or more and repeats 1 or more; got {warmup} and {repeats}.")
    functions = (first, second)
    if check:
        # Copied, or two functions that fill one buffer would always agree.
        one, other = (
            devices.map_tensors(lambda t: t.detach().clone(), f(*arguments)) for f in functions
        )
        assert_same(one, other, rtol=rtol, atol=atol)
        del one, other
    seconds: tuple[list[float], list[float]] = ([], [])
    wait = functools.partial(devices.wait_for, devices.current())
    for turn in range(warmup + repeats):
        # Each goes first in turn, so that neither drift nor a warm cache favours one.
        for which in (turn % 2, 1 - turn % 2):
            wait()
            started = time.perf_counter()
            functions[which](*arguments)
            wait()
            seconds[which].append(time.perf_counter() - started)
    return Speeds(*(statistics.median(each[warmup:]) for each in seconds))

"""Named spans of time, and their table. With `debug.timing` they are logged and profiled."""

import functools
import math
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ContextDecorator, contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from regkit.kinds.logged import log
from regkit.registry.errors import UserError
from regkit.runs.text import table

PREFIX = "time/"


class _OpenSpans(threading.local):
    def __init__(self) -> None:
        self.spans: list[Any] = []


_open = _OpenSpans()
_span: Any = None
"""Makes a `Span` while timing is on."""


class Span:
    def __init__(self, name: str, device: Any, waits: bool) -> None:
        import torch

        from regkit.runtime.devices import module_of

        self.name, self._module = name, module_of(device) if waits else None
        if self._module:
            self._module.synchronize()
        self._range = torch.profiler.record_function(name).__enter__()
        self._nvtx: Any = torch.cuda.nvtx if device.type == "cuda" else None
        self._handle = self._nvtx and self._nvtx.range_start(name)
        self._start = perf_counter()

    def end(self) -> float:
        if self._module:
            self._module.synchronize()
        seconds = perf_counter() - self._start
        if self._nvtx:
            self._nvtx.range_end(self._handle)
        self._range.__exit__(None, None, None)
        return seconds


@contextmanager
def turned_on(device: Any, waits: bool) -> Iterator[None]:
    global _span
    previous, _span = _span, functools.partial(Span, device=device, waits=waits)
    try:
        yield
    finally:
        _span = previous


def new_span(name: str) -> Span:
    """Start a span for one of the loop's own phases, which does not nest with the user's."""
    return _span(name)  # type: ignore[no-any-return]


def start_timing(name: str) -> None:
    """Begin a span. Spans nest."""
    _open.spans.append(perf_counter() if _span is None else _span(name))


def end_timing() -> float:
    """End the latest span, and return its seconds."""
    try:
        span = _open.spans.pop()
    except IndexError:
        raise UserError("end_timing() has no start_timing(name) before it.") from None
    if type(span) is float:
        return perf_counter() - span
    log(PREFIX + span.name, seconds := span.end())
    return seconds  # type: ignore[no-any-return]


class timed(ContextDecorator):
    """A span as a context manager or a decorator. Afterwards `seconds` has its length."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise UserError('timed needs a name: @timed("attention").')
        self.name, self.seconds = name, 0.0

    def __enter__(self) -> "timed":
        start_timing(self.name)
        return self

    def __exit__(self, *exception: object) -> None:
        self.seconds = end_timing()


_BINS_PER_DOUBLING = 32


@dataclass
class Tally:
    seconds: float = 0.0
    bins: Counter[int] = field(default_factory=Counter)

    def add(self, seconds: float) -> None:
        self.seconds += seconds
        self.bins[round(math.log2(max(seconds, 1e-9)) * _BINS_PER_DOUBLING)] += 1

    @property
    def mean(self) -> float:
        return self.seconds / self.bins.total()

    def quantile(self, share: float) -> float:
        """Return the quantile in seconds, to within about 1%."""
        left = math.ceil(share * self.bins.total())
        for number, count in sorted(self.bins.items()):
            if (left := left - count) <= 0:
                return float(2 ** (number / _BINS_PER_DOUBLING))
        return math.nan


def summarise(per_rank: list[dict[str, Tally]]) -> list[dict[str, Any]]:
    rows = []
    for name in dict.fromkeys(name for tallies in per_rank for name in tallies):
        own = {rank: tallies[name] for rank, tallies in enumerate(per_rank) if name in tallies}
        whole = Tally(
            sum(t.seconds for t in own.values()), sum((t.bins for t in own.values()), Counter())
        )
        slowest = max(own, key=lambda rank: own[rank].mean)
        overall = {"count": whole.bins.total(), "mean": whole.mean, "p95": whole.quantile(0.95)}
        worst = {"slowest_rank": slowest, "slowest_mean": own[slowest].mean}
        rows.append({"name": name} | overall | worst)
    return rows


def show(rows: list[dict[str, Any]]) -> str:
    cells = []
    for row in rows:
        slowest = f"rank {row['slowest_rank']} ({row['slowest_mean'] * 1e3:.4g})"
        cells.append([row["name"], row["count"], row["mean"] * 1e3, row["p95"] * 1e3, slowest])
    return table(["timing", "count", "mean ms", "p95 ms", "slowest (mean ms)"], cells)

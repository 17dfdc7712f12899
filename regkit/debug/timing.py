"""Named spans of time. With `debug.timing` they are logged, and show in profilers."""

import functools
import threading
from collections.abc import Iterator
from contextlib import ContextDecorator, contextmanager
from time import perf_counter
from typing import Any

from regkit.kinds.logged import log
from regkit.registry.errors import UserError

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
    """For the loop's own parts, which do not nest with the user's."""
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

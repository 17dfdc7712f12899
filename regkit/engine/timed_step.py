"""The step under `debug.timing`. Without that, none of this is paid for."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from regkit.debug import timing
from regkit.engine.step import JobStep
from regkit.kinds.logged import log


class TimedStep(JobStep):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._forward: timing.Span | None = None

    @contextmanager
    def _span(self, name: str) -> Iterator[None]:
        span = timing.new_span(name)
        try:
            yield
        finally:
            self._seconds[name] += span.end()

    def _end_forward(self) -> None:
        if self._forward:
            self._seconds["forward"] += self._forward.end()
            self._forward = None

    def _load(self) -> list[Any]:
        if "data" in self._seconds:
            return super()._load()
        with self._span("data"):
            return super()._load()

    def __iter__(self) -> Iterator[Any]:
        for batch in super().__iter__():
            self._forward = timing.new_span("forward")
            try:
                yield batch
            finally:
                self._end_forward()

    def backward(self, *arguments: Any, **options: Any) -> None:
        self._end_forward()
        with self._span("backward"):
            super().backward(*arguments, **options)

    def update(self, *arguments: Any, **options: Any) -> None:
        with self._span("update"):
            super().update(*arguments, **options)

    def finish(self) -> None:
        super().finish()
        for name, seconds in self._seconds.items():
            log(timing.PREFIX + name, seconds)

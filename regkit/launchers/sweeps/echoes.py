"""Keeps a message that is the same for every point from being shown for each."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


class _FirstTime(logging.Filter):
    def __init__(self) -> None:
        self.seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self.seen
        self.seen.add(record.getMessage())
        return is_new


@contextmanager
def without_echoes() -> Iterator[None]:
    with ExitStack() as stack:
        for handler in logging.getLogger("regkit").handlers:
            handler.addFilter(first_time := _FirstTime())
            stack.callback(handler.removeFilter, first_time)
        yield

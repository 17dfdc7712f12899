"""Sends log records to this rank's file and to the terminal while a run lasts."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from regkit.config.secrets import redact
from regkit.registry.errors import without_escape_codes
from regkit.runs.durable import writing
from regkit.runtime import world

FILE_ONLY = {"file_only": True}
"""Pass as `extra` for what the terminal gets some other way."""


class _Redacting(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


class _Terminal(logging.Handler):
    """Prints all of the main rank's records, and only the warnings of the other ranks."""

    def __init__(self) -> None:
        here = world.current()
        super().__init__(logging.WARNING if here.rank else logging.INFO)
        self.prefix = f"rank {here.rank}: " if here.rank else ""

    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "file_only", False):
            level = f"{record.levelname.capitalize()}: " if record.levelno > logging.INFO else ""
            text = without_escape_codes(redact(self.format(record)))
            # sys.stderr is looked up now, because a progress bar replaces it.
            print(f"{self.prefix}{level}{text}", file=sys.stderr, flush=True)


class _File(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore the error. A full disk is reported once, by a write that the run needs."""

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def _attached(logger: logging.Logger, handler: logging.Handler) -> Iterator[None]:
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()


@contextmanager
def to_terminal() -> Iterator[None]:
    own = logging.getLogger("regkit")
    if any(isinstance(handler, _Terminal) for handler in own.handlers):
        yield
        return
    level, propagate = own.level, own.propagate
    own.setLevel(level or logging.INFO)
    own.propagate = False
    try:
        with _attached(own, _Terminal()):
            yield
    finally:
        own.setLevel(level)
        own.propagate = propagate


@contextmanager
def to_file(path: Path) -> Iterator[None]:
    place = (
        f"rank {world.current().rank} node {os.uname().nodename} job {world.job_id() or '-'} "
        f"restart {world.restart_count()}"
    ).replace("%", "%%")
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        handler = _File(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(_Redacting(f"%(asctime)s [{place}] %(levelname)s %(message)s"))
    root = logging.getLogger()
    with ExitStack() as stack:
        stack.enter_context(to_terminal())
        if not root.handlers:  # Python's last resort goes quiet once there is any handler
            stack.enter_context(_attached(root, _Terminal()))
        stack.enter_context(_attached(root, handler))
        stack.enter_context(_attached(logging.getLogger("regkit"), handler))
        yield


class _FirstTime(logging.Filter):
    def __init__(self) -> None:
        self.seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_new = record.getMessage() not in self.seen
        self.seen.add(record.getMessage())
        return is_new


@contextmanager
def each_message_once() -> Iterator[None]:
    with ExitStack() as stack:
        for handler in logging.getLogger("regkit").handlers:
            handler.addFilter(first_time := _FirstTime())
            stack.callback(handler.removeFilter, first_time)
        yield

"""Keeps a record of an exception, and lets the program go on."""

import bdb
import itertools
import logging
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from regkit.config.secrets import redact
from regkit.runtime import active, world
from regkit.runtime.signals import Stopped

_log = logging.getLogger(__name__)


def guarded(name: Any = "error", *, reraise: bool = False) -> Any:
    """A context manager and decorator that logs an exception, and carries on unless `reraise`.

    During a run the traceback also goes to `errors/<name>-rank<N>-<count>.txt` in its folder.
    A decorated function that fails returns None. Interrupts and exits always pass.
    """
    if callable(name):
        return _guarding(getattr(name, "__name__", "error"), reraise)(name)
    return _guarding(str(name), reraise)


@contextmanager
def _guarding(name: str, reraise: bool) -> Iterator[None]:
    try:
        yield
    except (Stopped, bdb.BdbQuit):
        raise
    except Exception as error:
        frames = error.__traceback__.tb_next if error.__traceback__ else None
        text = redact("".join(traceback.format_exception(type(error), error, frames)))
        where = ""
        if folder := active.folder():
            try:
                where = f" (saved as {_write(folder / 'errors', name, text)})"
            except OSError as failure:  # which must not hide the error that is being reported
                where = f" (not saved: {failure})"
        # Whoever catches it next prints the traceback, if it is raised again.
        _log.error(f"{name} failed{where}:" + (f" {error!r}" if reraise else f"\n{text.rstrip()}"))
        if reraise:
            raise


def _write(folder: Path, name: str, text: str) -> Path:
    folder.mkdir(exist_ok=True)
    stem = re.sub(r"[^\w-]+", "_", name)[:50] + f"-rank{world.current().rank}"
    counts = itertools.count(len(list(folder.glob(f"{stem}-*.txt"))) + 1)
    while True:
        path = folder / f"{stem}-{next(counts)}.txt"
        try:
            with path.open("x", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
        except FileExistsError:  # a loader worker has its rank's number too
            continue
        return path

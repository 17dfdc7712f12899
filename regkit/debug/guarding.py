"""Helps with tracebacks: records an exception and goes on, or names a frame."""

import bdb
import functools
import itertools
import logging
import re
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from regkit.config.secrets import redact
from regkit.runtime import active, world
from regkit.runtime.signals import Stopped

_log = logging.getLogger(__name__)


def guarded(name: Any = "error", *, reraise: bool = False) -> Any:
    """Log an exception and go on, unless `reraise`. Use it as a context manager or a decorator.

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


_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def named(name: str, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Wrap `function` in a frame that tracebacks and stack samplers show as `name`."""

    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return function(*args, **kwargs)

    code = call.__code__.replace(co_name=name, co_qualname=name)
    renamed = types.FunctionType(code, call.__globals__, name, closure=call.__closure__)
    return functools.update_wrapper(renamed, function, ("__module__", "__doc__"), ())

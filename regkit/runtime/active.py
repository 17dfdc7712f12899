"""The run that this process is a rank of, for code that is not handed it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

_folders: list[Path] = []


@dataclass(slots=True)
class _Heartbeat:
    step: int = 0
    count: int = 0
    """Rises with each step, evaluated batch and collective."""


heartbeat = _Heartbeat()


def folder() -> Path | None:
    return _folders[-1] if _folders else None


@contextmanager
def within(run_folder: Path) -> Iterator[None]:
    _folders.append(run_folder)
    heartbeat.step = 0
    try:
        yield
    finally:
        _folders.pop()

"""The run that this process is a rank of, for code that is not handed it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_folders: list[Path] = []


def folder() -> Path | None:
    return _folders[-1] if _folders else None


@contextmanager
def within(run_folder: Path) -> Iterator[None]:
    _folders.append(run_folder)
    try:
        yield
    finally:
        _folders.pop()

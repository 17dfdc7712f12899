"""The run that this process is a rank of, for code that is not handed it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

_folders: list[Path] = []
_waiting: list[list[Callable[[], None]]] = []


@dataclass(slots=True)
class _Heartbeat:
    step: int = 0
    count: int = 0
    """Rises with each step, evaluated batch and collective."""
    is_training: bool = False
    """The job takes steps, so the count keeps rising. Another job may be busy for days."""


heartbeat = _Heartbeat()


def folder() -> Path | None:
    return _folders[-1] if _folders else None


@contextmanager
def within(run_folder: Path) -> Iterator[None]:
    _folders.append(run_folder)
    heartbeat.step, heartbeat.is_training = 0, False
    try:
        yield
    finally:
        _folders.pop()


def once_built(check: Callable[[], None]) -> None:
    """Call `check` once the outermost dataset is built, since that may refit one inside it."""
    _waiting[-1].append(check) if _waiting else check()


@contextmanager
def building_dataset() -> Iterator[None]:
    _waiting.append([])
    try:
        yield
    finally:
        checks = _waiting.pop()
    for check in checks:
        check()


class Flag(list[bool]):
    """A flag that is set inside `with flag():`, whatever an inner block passes."""

    @contextmanager
    def __call__(self, is_so: bool = True) -> Iterator[None]:
        self.append(is_so)
        try:
            yield
        finally:
            self.pop()


rebuilding = Flag()
"""Marks the parts that are built inside as those of a run that has trained already."""


sizing = Flag()
"""Asks a task for the most memory that any batch of this shape would need."""


def is_rebuilding() -> bool:
    """Return whether a part has to be accepted as it is, because a stored run depends on it."""
    return any(rebuilding)

"""Gives a run's code without running the same version of it a second time.

A plugin may do at import what a process allows only once, such as defining a torch operator.
"""

from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType

from regkit.registry import table
from regkit.registry.files import finder
from regkit.registry.plugins import code_from, is_imported_as, load_entry_points
from regkit.registry.snapshot import Snapshot
from regkit.registry.sources import digest

_earlier: dict[frozenset[tuple[Path, str]], tuple[Snapshot, dict[str, ModuleType]]] = {}


def code_like(snapshot: Snapshot) -> AbstractContextManager[None]:
    """As `code_from`, but from the originals or another run's copy if those have run here."""
    wanted, current = snapshot.digests, finder.snapshot
    if wanted.items() <= current.digests.items() if current else is_imported_as(wanted):
        load_entry_points()
        return table.scratch()
    version = frozenset(wanted.items())
    if version not in _earlier or not _is_intact(_earlier[version][0]):
        _earlier[version] = snapshot, {}
    return code_from(*_earlier[version])


def _is_intact(snapshot: Snapshot) -> bool:
    copies = {snapshot.folder / name: value for name, value in snapshot.files.items()}
    return all(copy.is_file() and digest(copy) == value for copy, value in copies.items())

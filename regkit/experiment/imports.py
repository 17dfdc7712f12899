"""Tells a study which of the user's files a run imports, so that an edit to any of them shows.

A file is recorded before it runs, by whichever rank or forked worker imports it, so a kill loses
none. Import statements alone would miss a name that is computed, or a folder put on `sys.path`.
"""

import os
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from regkit.registry.files import finder
from regkit.registry.sources import digest
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.run_json import RunJson
from regkit.runtime.patching import patched

_INSTALLED = sysconfig.get_path("stdlib"), str(Path(__file__).parents[1])


@contextmanager
def recorded(run: RunFolder) -> Iterator[None]:
    if not (point := record_of(run).point):
        yield
        return
    known, execute = set(point["code"]), SourceFileLoader.exec_module

    def record(files: Iterable[str]) -> None:
        found = dict(filter(None, (_identify(each, run, point["home"]) for each in files)))
        if new := {name: each for name, each in found.items() if name not in known}:
            known.update(new)
            RunJson(run.dir).update_point({"code": new})

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        record([loader.path])
        execute(loader, module)

    loaders = (getattr(each, "__dict__", {}).get("__loader__") for each in [*sys.modules.values()])
    record(each.path for each in loaders if isinstance(each, SourceFileLoader))
    with patched(SourceFileLoader, "exec_module", exec_module):
        yield


def _identify(path: str, run: RunFolder, home: str) -> tuple[str, str] | None:
    """Return the name and the digest of a file, if it is the user's own."""
    if "-packages/" in path or path.startswith(_INSTALLED):
        return None
    file, code = Path(os.path.abspath(path)), finder.snapshot
    original = file
    if code and file.is_relative_to(code.folder):
        original = code.root / file.relative_to(code.folder)
    elif file.is_relative_to(run.dir) or _is_generated(file, home):
        return None
    with suppress(OSError):
        return os.path.relpath(original, home), digest(file)
    return None


def _is_generated(file: Path, home: str) -> bool:
    """Return whether a file is in a cache or a temporary folder, where compilers and hubs write."""
    shared = Path(os.path.commonpath([file, home]))
    temporary = Path(tempfile.gettempdir())
    is_temporary = file.is_relative_to(temporary) and temporary not in shared.parents
    return is_temporary or any(each.startswith(".") for each in file.relative_to(shared).parts)

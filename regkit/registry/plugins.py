"""Loads plugins: files, folders, modules, `file.py:Attr` references and entry points."""

import functools
import importlib
import itertools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from regkit.registry import table
from regkit.registry.errors import PluginError, UnknownNameError, UserError, user_traceback
from regkit.registry.files import finder, module_name, source_named
from regkit.registry.names import suggest
from regkit.registry.snapshot import Snapshot
from regkit.registry.sources import (
    Sources,
    digest,
    importable_at,
    is_installed,
    loaded_with_plugins,
    module_in,
    project_folders,
    python_files,
    reachable_from,
)
from regkit.registry.table import Entry

ENTRY_POINT_GROUP = "regkit.plugins"
_log = logging.getLogger(__name__)

_entries_by_plugin: dict[Path, list[Entry]] = {}
_digest_when_imported: dict[Path, str] = {}
_files_that_registered: set[str | None] = set()
_first_failure: dict[tuple[str, frozenset[tuple[Path, str]]], str] = {}
_earlier: dict[frozenset[tuple[Path, str]], tuple[Snapshot, dict[str, ModuleType]]] = {}


def is_path(plugin: str) -> bool:
    return "/" in plugin or plugin.endswith(".py") or plugin in (".", "..")


def locate(plugin: str, base: Path) -> str:
    """Return `plugin` in a form that means the same from any working directory."""
    if is_path(plugin):
        return str((base / os.path.expanduser(plugin)).resolve())
    if source := source_named(plugin):  # a `_target_` that was made from a class's __module__
        return str(source)
    top, *rest = plugin.split(".")
    if is_installed(top) or (finder.snapshot and top in finder.snapshot.modules):
        return plugin
    # A module that is not on the import path may still lie beside the config, here, or above it.
    for folder in [base] if importable_at(top) else [base, Path.cwd(), *project_folders(base)]:
        found: Path | None = folder.resolve()
        for part in (top, *rest):
            found = found and module_in(found, part)
        if found:
            return str(found)
    return plugin


def begin_experiment() -> None:
    """Load the entry points, and let new plugins replace what earlier experiments registered."""
    load_entry_points()
    for entries in _entries_by_plugin.values():
        table.set_aside(reversed(entries))


def load_plugin(plugin: str) -> None:
    if not is_path(plugin):
        _import(plugin)
        return
    path = _as_launched(plugin)
    files = [path]
    if path.is_dir():
        files = [file for file in python_files(path) if not file.name.startswith("_")]
        files = [file for file in [path / "__init__.py"] if file.is_file()] + files
        if not files:
            raise PluginError(f"The folder {path} holds no .py files.")
    for file in files:
        _import(str(file))


def import_reference(reference: str) -> Any:
    """Import the object that `path/to/file.py:Attr` or `package.module:Attr` names."""
    source, _, attributes = reference.rpartition(":")
    value: Any = _import(source)
    for attribute in attributes.split("."):
        if not hasattr(value, attribute):
            public = [name for name in dir(value) if not name.startswith("_")]
            hint = suggest(attribute, public)
            raise UnknownNameError(f"{source} has no '{attribute}'. {hint}")
        value = getattr(value, attribute)
    return value


def importable_name(plugin: str) -> str:
    """Return the name of the plugin's module in this process."""
    return module_name(_as_launched(plugin)) if is_path(plugin) else plugin


def source_of(plugin: str) -> Path | None:
    """Return the user's own file or folder behind a plugin, or None for an installed module."""
    if is_path(plugin):
        return _as_launched(plugin)
    top, *rest = plugin.split(".")
    found = None if is_installed(top) else importable_at(top)
    for part in rest:
        found = (found and module_in(found, part)) or found
    return found


def _as_launched(path: str) -> Path:
    resolved = Path(os.path.expanduser(path)).resolve()
    return finder.snapshot.copy_of(resolved) if finder.snapshot else resolved


def _import(plugin: str) -> ModuleType:
    source = source_of(plugin)
    if source is None:
        return _import_or_undo(plugin, lambda: importlib.import_module(plugin), [])
    if is_path(plugin) and not (source.is_dir() or (source.is_file() and source.suffix == ".py")):
        nearby = sorted(file.name for file in source.parent.glob("*.py"))
        raise PluginError(f"There is no Python file {source}. {suggest(source.name, nearby)}")
    sources = reachable_from([source])
    _forget_if_edited(sources)
    _register_again(source, sources)
    name = module_name(source) if is_path(plugin) else plugin
    entries = _entries_by_plugin.setdefault(source, [])
    loaded_with_plugins.add(source)
    if name in sys.modules:
        return sys.modules[name]
    newest = next(reversed(sys.modules))
    try:
        module = _import_or_undo(plugin, lambda: importlib.import_module(name), entries)
    except PluginError as error:
        _forget(_imported_since(newest, sources))
        # A sweep imports it again, which may fail on what the first import left half done.
        version = frozenset((file, digest(file)) for file in sources.files)
        if (first := _first_failure.setdefault((plugin, version), str(error))) != str(error):
            error.args = (f"{error}\nEarlier in this process, {first}",)
        raise
    for file in _imported_since(newest, sources):
        _digest_when_imported[file] = digest(file)
        loaded_with_plugins.add(file)
    return module


def _import_or_undo(
    plugin: str, load: Callable[[], ModuleType], entries: list[Entry]
) -> ModuleType:
    """Call `load`. If it fails, undo what the modules that did not survive had registered."""
    with table.recording() as added:
        try:
            return load()
        except (Exception, SystemExit) as error:
            for entry in reversed(added[:]):
                if entry.site.module not in sys.modules or entry.site.module == "__main__":
                    table.withdraw(entry)
                    added.remove(entry)
            raise PluginError(f"{plugin} failed to import: {_cause(plugin, error)}") from error
        finally:
            for entry in added:
                entry.loaded_by_regkit = True
                _files_that_registered.add(entry.site.module_file)
            entries += added


def _cause(plugin: str, error: BaseException) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and f"{plugin}.".startswith(f"{error.name}."):
        return f"{error}. Install it, or give the path of its .py file."
    return f"\n{user_traceback(error)}"


def _imported_since(module: str, sources: Sources) -> set[Path]:
    """Return the source files that entered sys.modules, which is ordered, after `module`."""
    later = list(itertools.takewhile(module.__ne__, reversed(sys.modules)))
    prefixes = ("regkit.registry.files.", *sources.modules)
    specs = [getattr(sys.modules.get(n), "__spec__", None) for n in later if n.startswith(prefixes)]
    origins = {getattr(spec, "origin", None) for spec in specs}
    return {file for file in sources.files if str(file) in origins}


def is_imported_as(digests: dict[Path, str]) -> bool:
    """Return whether this process has run these files, and it and the disk have these versions."""
    modules = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    origins = {getattr(module.get("__spec__"), "origin", None) for module in modules}
    imported = [file for file in digests if str(file) in origins]

    def is_unedited(file: Path) -> bool:
        if file in _digest_when_imported:
            return _digest_when_imported[file] == digests[file]
        return (
            file.stat().st_mtime < table.IMPORTED_AT
        )  # the user imported it, at a time unknown to us

    return (
        bool(imported)
        and all(file.is_file() and digest(file) == wanted for file, wanted in digests.items())
        and all(map(is_unedited, imported))
    )


def _forget_if_edited(sources: Sources) -> None:
    """Unload edited plugins, so that a notebook's next run gets the code its snapshot holds."""
    known = sources.files & _digest_when_imported.keys()
    if any(digest(file) != _digest_when_imported[file] for file in known):
        # Any plugin that reaches the same files may hold their old version, so it goes too.
        reached = [reachable_from([each]).files for each in _entries_by_plugin if each.exists()]
        stale = known.union(*(files for files in reached if files & known))
        _forget(stale & _digest_when_imported.keys())


def _forget(files: set[Path]) -> None:
    origins = set(map(str, files))
    for name, module in list(sys.modules.items()):
        if getattr(getattr(module, "__dict__", {}).get("__spec__"), "origin", None) in origins:
            del sys.modules[name]
            parent, _, child = name.rpartition(".")
            if parent in sys.modules:
                vars(sys.modules[parent]).pop(child, None)
    for entries in _entries_by_plugin.values():
        for entry in reversed(entries[:]):
            if entry.site.module_file in origins:
                table.withdraw(entry)
                entries.remove(entry)
    for file in files:
        _digest_when_imported.pop(file, None)
        loaded_with_plugins.discard(file)


def _register_again(plugin: Path, sources: Sources) -> None:
    """Restore what the plugin registered at its first import, since a module runs only once."""
    files = set(map(str, sources.files))
    own = _entries_by_plugin.get(plugin, [])
    if not own and _files_that_registered.isdisjoint([str(plugin), *files]):
        return  # so that a new plugin's cost does not grow with the number of others
    for entry in [entry for entries in _entries_by_plugin.values() for entry in entries]:
        if entry in own or entry.site.module_file == str(plugin):
            table.add(entry)
        elif entry.site.module_file in files:
            table.add(entry, only_if_replaceable=True)


@functools.cache
def _entry_points() -> list[Any]:
    from importlib.metadata import entry_points

    return list(entry_points(group=ENTRY_POINT_GROUP))


def load_entry_points() -> None:
    """Import each installed plugin once. A broken one is skipped with a warning."""
    waiting = _entry_points()
    while waiting:
        point = waiting.pop(0)
        try:
            _import_or_undo(point.value, point.load, [])
        except PluginError as error:
            _log.warning(f"Skipping the installed plugin '{point.name}'. {error}")


@contextmanager
def code_from(snapshot: Snapshot, kept: dict[str, ModuleType] | None = None) -> Iterator[None]:
    """Import plugins and the user's packages, and nothing else, from `snapshot` in the block.

    `kept` holds those packages' modules from one time to the next.
    """

    def take_modules() -> dict[str, ModuleType]:
        names = [name for name in sys.modules if name.partition(".")[0] in snapshot.modules]
        return {name: sys.modules.pop(name) for name in names}

    load_entry_points()
    previous, finder.snapshot = finder.snapshot, snapshot
    hidden, kept = take_modules(), {} if kept is None else kept
    sys.modules.update(kept)
    try:
        with table.scratch():
            yield
    finally:
        kept.update(take_modules())
        sys.modules.update(hidden)
        finder.snapshot = previous


def equivalent_code_from(snapshot: Snapshot) -> AbstractContextManager[None]:
    """Act as `code_from`, but reuse the originals or another run's copy if those have run here.

    The same version never runs twice, because a plugin may do at import what a process allows
    only once, such as defining a torch operator.
    """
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

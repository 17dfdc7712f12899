"""Finds the user's own source files: what lies beside a plugin, and what it imports."""

import ast
import csv
import functools
import hashlib
import importlib.util
import json
import math
import os
import stat
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from regkit.registry.errors import UserError, limit_from

MANIFEST = "snapshot.json"
LIMIT_VARIABLE = "REGKIT_MAX_SNAPSHOT_MIB"
_NEVER_THE_USERS = {"regkit", "torch", "__main__"}
_PROJECT_MARKERS = (".git", ".project-root", "pyproject.toml", "setup.py")

loaded_with_plugins: set[Path] = set()
"""The plugins of this process, and the user's files that were imported while they loaded."""


def digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def import_root(file: Path) -> Path:
    """Return the folder from which `file` would be imported: the first above its packages."""
    root = file.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root


def module_in(folder: Path, name: str) -> Path | None:
    """Return the package folder or file that `import name` would find in `folder`."""
    package, file = folder / name, folder / f"{name}.py"
    if os.path.isfile(package / "__init__.py"):  # Path.is_file raises for a name that is too long
        return package
    if os.path.isfile(file):
        return file
    return package if os.path.isdir(package) and next(python_files(package), None) else None


def python_files(folder: Path) -> Iterator[Path]:
    """Yield every .py file below, leaving out hidden folders, environments and run folders."""
    for parent, folders, files in os.walk(folder):
        if not {"run.json", "sweep.json", "pyvenv.cfg"}.isdisjoint(files):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        for name in sorted(files):
            if name.endswith(".py") and not name.startswith("."):
                yield Path(parent, name)


def importable_at(name: str) -> Path | None:
    """Return the package folder or file that a plain `import name` gives in this process."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    if spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations))).resolve()
    return Path(spec.origin).resolve() if spec.has_location and spec.origin else None


def is_installed(name: str) -> bool:
    """Return whether top-level module `name` belongs to Python or an installed distribution."""
    if name in sys.stdlib_module_names or name in _NEVER_THE_USERS:
        return True
    location = importable_at(name)
    return location is not None and (
        not {"site-packages", "dist-packages"}.isdisjoint(location.parts)
        or location.is_relative_to(sysconfig.get_path("stdlib"))
        or _is_in_record(location)
    )


def _is_in_record(module: Path) -> bool:
    """Return whether `pip install --target` has put this file or package into its folder."""
    folder = module.parent
    if not os.path.isdir(folder):  # it is in a zip file
        return False
    recorded = _recorded_files(folder, folder.stat().st_mtime_ns)
    if module.name in recorded or f"{module.name}/__init__.py" in recorded:
        return True
    # A namespace package may also hold files of the user's.
    return f"{module.name}/" in recorded and all(
        str(file.relative_to(folder)) in recorded for file in python_files(module)
    )


@functools.lru_cache(maxsize=64)
def _recorded_files(folder: Path, modified: int) -> frozenset[str]:
    """Return the files that the folder's distributions list, and their top folders as `name/`.

    `modified` is part of the cache's key, so that a later installation is seen.
    """
    files: set[str] = set()
    for record in folder.glob("*.dist-info/RECORD"):
        with suppress(OSError, ValueError, csv.Error):
            lines = record.read_text(encoding="utf-8").splitlines()
            files.update(row[0] for row in csv.reader(lines) if row)
    return frozenset(files | {file.partition("/")[0] + "/" for file in files})


def beside(file: Path, name: str) -> Path | None:
    """Find what `import name` in `file` could mean among the files around it."""
    return module_in(import_root(file), name) or module_in(file.parent, name)


def project_folders(start: Path) -> Iterator[Path]:
    """Yield `start` and the folders above it, up to the project's root."""
    for folder in (start, *start.parents):
        # What lies in these belongs to other projects, or to other users.
        is_shared = os.path.isdir(folder) and folder.stat().st_mode & stat.S_ISVTX
        if is_shared or folder in (folder.parent, Path(os.path.realpath(os.path.expanduser("~")))):
            return
        yield folder
        if any(os.path.exists(folder / marker) for marker in _PROJECT_MARKERS):
            return


def in_project(file: Path, name: str) -> Path | None:
    """Find what `import name` in `file` means if that is neither installed nor beside it."""
    on_path, stored = importable_at(name), stored_in(file)
    if on_path and (stored is None or on_path.is_relative_to(stored)):
        return None
    if stored:
        # Where the launch found such modules, whatever the working directory is now.
        roots = [stored / r for r in json.loads((stored / MANIFEST).read_bytes()).get("roots", ())]
        folders = [*(each for each in file.parents if each in roots), *roots]
    else:
        folders = [*project_folders(import_root(file)), Path.cwd()]
    return next(filter(None, (module_in(folder, name) for folder in folders)), None)


@dataclass
class Sources:
    files: set[Path] = field(default_factory=set)
    modules: dict[str, Path] = field(default_factory=dict)
    """Those of the files and packages that are on the import path, by their plain name."""
    roots: set[Path] = field(default_factory=set)
    """The folders in which `in_project` found an import."""
    imports: dict[Path, set[Path]] = field(default_factory=dict)
    """For each file, the files and package folders that its imports name."""
    start: list[Path] = field(default_factory=list)
    """The files and folders from which the others were reached."""


def reachable_from(start: Iterable[Path]) -> Sources:
    """Collect the given files and all the user's code that they import, inside functions too."""
    found = Sources(start=list(start))
    waiting = found.start[:]
    seen: set[Path] = set()
    unread: list[Path] = []
    size, limit = 0, limit_from(LIMIT_VARIABLE, 256)
    while waiting or unread:
        if not waiting:  # check the size of the known files before reading any more
            if size > limit * 2**20:
                raise _too_large(found.files, size, limit)
            file = unread.pop()
            found.imports[file] = set(_imported_by(file, found.roots))
            waiting += found.imports[file]
            continue
        path = waiting.pop()
        if path in seen:
            continue
        seen.add(path)
        top = import_root(path) / path.relative_to(import_root(path)).parts[0]
        if importable_at(top.stem) == top and not is_installed(top.stem):
            found.modules[top.stem] = top
        waiting.append(top)
        if path.is_dir():
            waiting += python_files(path)
        elif path.suffix == ".py":
            found.files.add(path)
            unread.append(path)
            # A run's own copy passed the limit that applied at its launch.
            size += 0 if stored_in(path) else path.stat().st_size
    return found


def ignored_and_unused(sources: Sources) -> set[Path]:
    """Return the files that git ignores and nothing imports. Such a file may hold secrets."""
    unused = _ignored_by_git(file for file in sources.files if not stored_in(file))
    used = [*sources.start, *(sources.files - unused), *(unused & loaded_with_plugins)]
    return unused - imported_from(sources, used) if unused else unused


def imported_from(sources: Sources, start: Iterable[Path]) -> set[Path]:
    """Return these files, and those that their import statements lead to."""
    waiting, seen = list(start), set[Path]()
    while waiting:
        if (path := waiting.pop()) not in seen:
            seen.add(path)
            packages = {folder / "__init__.py" for folder in (path, *path.parents)}
            waiting += [*sources.imports.get(path, ()), *(packages & sources.files)]
    return seen & sources.files


def _ignored_by_git(files: Iterable[Path]) -> set[Path]:
    """Ask git once for each repository. Without git or a repository, no file is ignored."""
    by_repository: dict[Path, dict[bytes, Path]] = {}
    for file in files:
        real = file.parent.resolve() / file.name  # git refuses a path through a linked folder
        if repository := next((p for p in real.parents if os.path.exists(p / ".git")), None):
            by_repository.setdefault(repository, {})[os.fsencode(real)] = file
    return {
        asked[name]
        for repository, asked in by_repository.items()
        for name in _check_ignore(repository, list(asked))
        if name in asked
    }


def _check_ignore(repository: Path, paths: list[bytes]) -> list[bytes]:
    try:
        answer = subprocess.run(
            ["git", "check-ignore", "--stdin", "-z"],
            cwd=repository,
            env=os.environ | {"LC_ALL": "C"},
            input=b"\0".join(paths),
            capture_output=True,
        )
    except OSError:
        return []
    if answer.returncode not in (0, 1) and b"not a git repository" not in answer.stderr:
        return paths  # git cannot read it, as when another user owns it, so any may be ignored
    return answer.stdout.split(b"\0")


def stored_in(file: Path) -> Path | None:
    """Return the folder of the snapshot that holds `file`, if any."""
    return next((p for p in file.parents if p.name == "code" and (p / MANIFEST).is_file()), None)


def _too_large(files: set[Path], size: int, limit: int) -> UserError:
    largest = max(files, key=lambda file: file.stat().st_size)
    return UserError(
        f"The code snapshot would hold {math.ceil(size / 2**20)} MiB, over the limit of {limit} "
        f"MiB. The largest file is {largest}. Set {LIMIT_VARIABLE} to raise the limit."
    )


def _imported_by(file: Path, roots: set[Path]) -> Iterator[Path]:
    source = file.read_bytes()
    # Parsing a file of generated data would take a hundred times its size in memory.
    for dotted_name, level in _imports(source) if b"import" in source else ():
        name, *submodules = dotted_name.split(".")
        if level:
            target = module_in(file.parents[min(level, len(file.parents)) - 1], name)
        elif is_installed(name):
            continue
        elif (target := beside(file, name)) is None:
            target = in_project(file, name)
            roots.update([target.parent] if target else [])
            target = target or importable_at(name)
        while target is not None:
            yield target
            target = module_in(target, submodules.pop(0)) if submodules else None


@functools.lru_cache(maxsize=4096)
def _imports(source: bytes) -> frozenset[tuple[str, int]]:
    """Return each import's full name, such as `a.b.c` for `from a.b import c`, and its level."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return frozenset()  # importing the file reports it
    found: set[tuple[str, int]] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found.update((alias.name, 0) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = f"{node.module}." if node.module else ""
            found.update((prefix + alias.name, node.level) for alias in node.names)
    return frozenset(found)

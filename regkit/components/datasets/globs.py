"""Expands globs whose folder, such as `exp [v2]`, may itself look like a glob."""

import glob
import os
from pathlib import Path

from regkit import suggest


def escaped(pattern: str | Path) -> str:
    """Escape the longest start of the pattern that exists as it is written."""
    path = Path(pattern)
    start = next((each for each in (path, *path.parents) if os.path.exists(each)), Path())
    if not glob.has_magic(str(start)):
        return str(pattern)
    return str(Path(glob.escape(str(start)), path.relative_to(start)))


def matches(pattern: str | Path) -> list[str]:
    return sorted(glob.glob(escaped(pattern), recursive=True))


def files(path: Path | list[Path]) -> list[Path]:
    """Expand a file, a glob, or a list of those. Each has to name at least one file."""
    found: list[Path] = []
    for pattern in map(Path, path if isinstance(path, list) else [path]):
        own = list(map(Path, matches(pattern)))
        if not own or not all(map(Path.is_file, own)):
            hint = suggest(pattern.name, sorted(each.name for each in pattern.parent.glob("*")))
            raise ValueError(
                f"{pattern} names no files. Give a file, or a glob with *. "
                f"{hint.partition('Choices')[0]}"
            )
        found += own
    return found

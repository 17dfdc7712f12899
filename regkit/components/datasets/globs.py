"""Expands globs whose folder, such as `exp [v2]`, may itself look like a glob."""

import glob
import os
from pathlib import Path


def escaped(pattern: str | Path) -> str:
    """Escape the longest start of the pattern that exists as it is written."""
    path = Path(pattern)
    start = next((each for each in (path, *path.parents) if os.path.exists(each)), Path())
    if not glob.has_magic(str(start)):
        return str(pattern)
    return str(Path(glob.escape(str(start)), path.relative_to(start)))


def matches(pattern: str | Path) -> list[str]:
    return sorted(glob.glob(escaped(pattern), recursive=True))

"""Finds the run folders below some paths."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from regkit.registry.errors import UserError


def run_folders(roots: Iterable[Path]) -> Iterator[Path]:
    seen: set[str] = set()
    for root in roots:
        if not root.is_dir():
            raise UserError(f"There is no folder {root}. Name one that holds runs.")
        for parent, folders, files in os.walk(root, followlinks=True):
            real = os.path.realpath(parent)
            is_new, is_run = real not in seen, "run.json" in files
            seen.add(real)
            goes_deeper = is_new and not is_run and "pyvenv.cfg" not in files
            visible = (name for name in folders if goes_deeper and not name.startswith("."))
            folders[:] = sorted(visible, key=lambda name: (len(name), name))
            if is_new and is_run:
                yield Path(parent)

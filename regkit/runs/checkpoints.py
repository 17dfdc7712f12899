"""Checkpoint folders: which exist, whether one is sound, and how one comes to exist."""

import json
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from regkit.registry.errors import UserError
from regkit.runs.durable import checksum_of, sync, writing

CHECKSUMS = "checksums.json"
WEIGHTS = "model.safetensors"
EVALUATED_WEIGHTS = "evaluated.safetensors"
STATE = "state.safetensors"
LAST_ROW = "last-row.jsonl"
"""How metrics.jsonl ended at that moment."""


def folder_for(root: Path, step: int) -> Path:
    return root / f"step-{step:08d}"


def saved_steps(root: Path) -> list[int]:
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in root.glob("step-*"))
    return sorted(int(match[1]) for match in matches if match)


def damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, if anything."""
    name = CHECKSUMS
    try:
        expected = json.loads((folder / CHECKSUMS).read_bytes())
        for name in sorted({STATE, *expected}):
            if checksum_of(folder / name) != expected[name]:
                return f"{name} does not match its checksum"
    except OSError as error:
        return f"{name} cannot be read ({error.strerror})"
    except (ValueError, KeyError, TypeError):
        return f"{CHECKSUMS} is damaged"
    return None


@contextmanager
def creating(folder: Path) -> Iterator[Path]:
    """Yields a folder to fill. It takes its name only once it is checksummed and synced."""
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        with writing(folder):
            partial.mkdir(parents=True)
            yield partial
            checksums = {file.name: checksum_of(file) for file in sorted(partial.iterdir())}
            (partial / CHECKSUMS).write_text(json.dumps(checksums, indent=2))
            for path in (*partial.iterdir(), partial):
                sync(path)
            partial.rename(folder)
            sync(folder.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def copy(source: Path, folder: Path) -> None:
    """The copy gets checksums of its own, which have to be the source's."""
    if folder.exists():
        return
    shutil.rmtree(folder.with_name(f".{folder.name}.partial"), ignore_errors=True)
    try:
        expected = json.loads((source / CHECKSUMS).read_bytes())
    except OSError as error:
        raise UserError(f"{source} cannot be read: {error.strerror}.") from None
    with creating(folder) as partial:
        for name in expected:
            shutil.copyfile(source / name, partial / name)
    if json.loads((folder / CHECKSUMS).read_bytes()) != expected:
        remove(folder)
        raise UserError(f"{source} does not match its checksums.")


def remove(folder: Path) -> None:
    # Renamed first, so that a crash leaves no half of a checkpoint under a checkpoint's name.
    with writing(folder):
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.partial")))


def prune(root: Path, keep_last: int, kept: Collection[int]) -> None:
    for old in saved_steps(root)[:-keep_last]:
        if old not in kept:
            remove(folder_for(root, old))


def set_aside(folder: Path) -> None:
    target = folder.with_name(f"damaged-{folder.name}")
    shutil.rmtree(target, ignore_errors=True)
    with writing(target):
        folder.rename(target)


def remove_partial(root: Path) -> None:
    for partial in root.glob(".*.partial"):
        shutil.rmtree(partial)

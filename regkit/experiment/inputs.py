"""Stamps of what a run reads from outside its folder, so that a later attempt sees a change."""

import hashlib
import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from regkit.config.component import Component, nested
from regkit.config.problems import dotted
from regkit.config.tree import walk
from regkit.kinds.plan import Plan
from regkit.registry.errors import UserError
from regkit.runs import checkpoints
from regkit.runs.folder import RunFolder
from regkit.runs.weights import weights_file

_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar", ".npz", ".pkl")
_BLOCK_BYTES, _MOST_BLOCKS = 2**16, 4096
_MOST_LISTED, _MOST_OPENED = 10_000, 64


def _stamp_of_file(file: Path, blocks: int = _MOST_BLOCKS) -> str:
    """Of all of it up to so many blocks, and beyond that of as many, evenly spread."""
    size = file.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with file.open("rb") as stream:
        for start in range(0, size, max(_BLOCK_BYTES, size // blocks)):
            stream.seek(start)
            digest.update(stream.read(_BLOCK_BYTES))
    return digest.hexdigest()[:16]


def _hash(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _is_path(value: Any) -> bool:
    """The check has made every path absolute."""
    return isinstance(value, str | Path) and os.path.isabs(value)


def of_weights(plan: Plan) -> dict[str, str]:
    """By path, for the weights that the model, its init, the task and the job name."""
    stamps = {}
    parts = nested([plan.parts[key] for key in ("model", "init", "task", "job")])
    for part in (each for each in parts if isinstance(each, Component)):
        # One that is annotated as text is still relative.
        for path in (
            each for each in part.arguments.values() if each and isinstance(each, str | Path)
        ):
            with suppress(OSError, ValueError, UserError):  # for the part itself to report
                if files := _weight_files(Path(path), part.arguments.get("checkpoint", "final")):
                    stamps[str(path)] = _hash(list(map(_stamp_of_file, files)))
    return stamps


def _weight_files(path: Path, checkpoint: Any) -> list[Path]:
    if (path / "run.json").exists():
        path = weights_file(RunFolder(path), checkpoint)
    elif (shards := checkpoints.located(path, checkpoints.WEIGHTS)).is_dir():
        path = shards
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [file for file in files if file.suffix in _WEIGHT_SUFFIXES and file.is_file()]


def of_validation(plan: Plan) -> dict[str, str]:
    """By config key, for what decides a validation metric. Files that have only moved are equal."""
    config = plan.config
    values = dict(walk(config["data"]["val"], ("data", "val")))
    values |= {key: value for key, value in walk(config["task"], ("task",)) if not _is_path(value)}
    values["trainer", "eval_samples"] = config["trainer"]["eval_samples"]
    return {
        dotted(key): _stamp_of_path(Path(value))
        if _is_path(value)
        else _hash(len(value) if isinstance(value, list) else value)
        for key, value in values.items()
        if not isinstance(value, dict)
    }


def _stamp_of_path(path: Path) -> str:
    try:
        if path.is_file():
            return _stamp_of_file(path)
        listing = list(itertools.islice(_listing(path), _MOST_LISTED))
        some = listing[:: len(listing) // _MOST_OPENED + 1]
        return _hash([listing, [_stamp_of_file(path / name, blocks=4) for name, _ in some]])
    except OSError:
        return ""


def _listing(root: Path) -> Iterator[tuple[str, int]]:
    """Without hidden files and run folders, which come and go beside the data."""
    for folder, folders, files in os.walk(root):
        is_output = "run.json" in files or "sweep.json" in files
        folders[:] = [] if is_output else sorted(n for n in folders if n[0] not in "._")
        for name in () if is_output else sorted(n for n in files if n[0] != "."):
            file = Path(folder, name)
            yield str(file.relative_to(root)), file.stat().st_size

"""Fingerprints what a run reads outside its folder, so that a later attempt sees a change."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from regkit.config import environment
from regkit.config.component import Component, nested
from regkit.config.problems import dotted
from regkit.config.tree import walk
from regkit.kinds.plan import Plan
from regkit.registry.errors import UserError
from regkit.runs import checkpoints, exports
from regkit.runs.folder import RunFolder, run_around
from regkit.runs.run_json import RunJson
from regkit.runs.weights import weights_file

_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar", ".npz", ".pkl")
_BLOCK_BYTES, _MOST_BLOCKS = 2**16, 4096
_MOST_LISTED, _MOST_OPENED = 10_000, 64
OUTPUTS = {"run.json", "sweep.json", "study.json"}


def fingerprint_of_file(
    file: Path, blocks: int = _MOST_BLOCKS, block_bytes: int = _BLOCK_BYTES
) -> str:
    """Hash a file's size and content. Of a larger file, read only `blocks` evenly spread blocks."""
    size = file.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with file.open("rb") as stream:
        for start in range(0, size, max(block_bytes, size // blocks)):
            stream.seek(start)
            digest.update(stream.read(block_bytes))
    return digest.hexdigest()[:16]


def _hash(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _is_path(value: Any) -> bool:
    # The config check has made every path absolute.
    return isinstance(value, str | Path) and os.path.isabs(value)


def of_weights(plan: Plan) -> dict[str, str]:
    """Return by path the fingerprints of the weights that the model, init, task and job name."""
    named = _named_paths([plan.parts[key] for key in ("model", "init", "task", "job")])
    fingerprints = {
        str(path): _fingerprint_of_weights(Path(path), _checkpoint(part)) for part, _, path in named
    }
    return {path: fingerprint for path, fingerprint in fingerprints.items() if fingerprint}


def _named_paths(parts: list[Any]) -> list[tuple[Component, str, str | Path]]:
    """Return (part, argument, value) for each argument that may be a path.

    A path that is annotated as text is still relative.
    """
    return [
        (part, name, value)
        for part in nested(parts)
        if isinstance(part, Component)
        for name, value in part.arguments.items()
        if value and isinstance(value, str | Path)
    ]


def _checkpoint(part: Component) -> Any:
    return part.arguments.get("checkpoint", "final")


def _fingerprint_of_weights(path: Path, checkpoint: Any = "final") -> str | None:
    with suppress(OSError, ValueError, UserError):  # for the part itself to report
        if files := weight_files(path, checkpoint):
            return _hash(list(map(fingerprint_of_file, files)))
    return None


def keep_base_checkpoints(parts: list[Any]) -> None:
    """Make other runs keep the checkpoints that an adapter run loads as its base at each start."""
    for part, _, path in _named_paths(parts):
        with suppress(OSError, ValueError, UserError):  # it may be another user's run
            for file in weight_files(Path(path).resolve(), _checkpoint(part))[:1]:
                folder = next((f for f in file.parents[:2] if f.name.startswith("step-")), None)
                base = folder and run_around(folder)
                if base and folder and folder.parent == base.checkpoints_dir:
                    RunJson(base.dir).keep_checkpoints(int(folder.name.removeprefix("step-")))


def use_base_as_started(parts: list[Any], started_from: Mapping[str, str]) -> None:
    """Point the parts to the weights that they first read, if that base run has continued since."""
    for part, name, path in _named_paths(parts):
        # On another machine, a mirror's copy is in another cache folder.
        cached = re.search(r"/mirrors/[0-9a-f]{16}/[^/]+$", str(path))
        moved = (each for old, each in started_from.items() if cached and old.endswith(cached[0]))
        fingerprint = started_from.get(str(path)) or next(moved, None)
        base = run_around(Path(path)) if fingerprint else None
        if base is None or _fingerprint_of_weights(Path(path), _checkpoint(part)) == fingerprint:
            continue
        inside = Path(path).resolve().relative_to(base.dir)
        saved = (checkpoints.EVALUATED_WEIGHTS, checkpoints.WEIGHTS)
        candidates = (
            base.weights_file,
            *(folder / inside for folder in base.dir.glob(f"{exports.EARLIER}/step-*")),
            *(
                checkpoints.located(f, n)
                for f in base.checkpoints_dir.glob("step-*")
                for n in saved
            ),
        )
        if found := next(
            (each for each in candidates if _fingerprint_of_weights(each) == fingerprint), None
        ):
            part.arguments[name] = type(path)(found)
            part.arguments |= {"checkpoint": "final"} if "checkpoint" in part.arguments else {}


def weight_files(path: Path, checkpoint: Any) -> list[Path]:
    if (path / "run.json").exists():
        path = weights_file(RunFolder(path), checkpoint)
    elif (shards := checkpoints.located(path, checkpoints.WEIGHTS)).is_dir():
        path = shards
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [file for file in files if file.suffix in _WEIGHT_SUFFIXES and file.is_file()]


def of_validation(plan: Plan) -> dict[str, str]:
    """Return by config key the fingerprints of what decides a validation metric.

    Files that have only moved keep their fingerprints.
    """
    config = plan.config
    values = dict(walk(config["data"]["val"], ("data", "val")))
    values |= {key: value for key, value in walk(config["task"], ("task",)) if not _is_path(value)}
    # The text keeps this apart from older runs, where a bare number meant the first samples.
    count = config["trainer"]["eval_samples"]
    values["trainer", "eval_samples"] = count and f"a spread of {count}"
    for name, keys in environment.checked_uses(config).items():
        values |= {
            key: (values[key], config[environment.CHECKS][name]) for key in values.keys() & keys
        }
    return {
        dotted(key): _fingerprint_of_path(Path(value))
        if _is_path(value)
        else _hash(len(value) if isinstance(value, list) else value)
        for key, value in values.items()
        if not isinstance(value, dict)
    }


def _fingerprint_of_path(path: Path) -> str:
    try:
        if path.is_file():
            return fingerprint_of_file(path)
        listing = list(itertools.islice(_listing(path), _MOST_LISTED))
        some = listing[:: len(listing) // _MOST_OPENED + 1]
        return _hash([listing, [fingerprint_of_file(path / name, blocks=4) for name, _ in some]])
    except OSError:
        return ""


def _listing(root: Path) -> Iterator[tuple[str, int]]:
    """Yield each file's name and size, except hidden files and run folders, which come and go."""
    for folder, folders, files in os.walk(root):
        is_output = not OUTPUTS.isdisjoint(files)
        folders[:] = [] if is_output else sorted(n for n in folders if n[0] not in "._")
        for name in () if is_output else sorted(n for n in files if n[0] != "."):
            file = Path(folder, name)
            yield str(file.relative_to(root)), file.stat().st_size

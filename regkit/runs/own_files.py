"""Tells regkit's files from the user's, so that regkit replaces only what it wrote."""

import fnmatch
import itertools
import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from regkit.registry.errors import UserError
from regkit.runs.durable import checksum_of, put_in_place, replace_file, writing
from regkit.runs.text import show_path

DATASET_METADATA = (
    *("classes.json", "class-numbers.json", "vocabulary.json", "generation.json"),
    *("table-*.json", "own-*.json"),
)
RUN_NAMES = (
    *("run.json", "sweep.json", "study.json", "config.yaml", "code", "code-[0-9]*"),
    "fingerprints.json",
    *("checkpoints", "model.safetensors", "attributes.safetensors", "hf", "adapter", "exports"),
    *(
        "trained-on.npz",
        "metrics.jsonl",
        "media",
        "logs",
        "profile",
        "errors",
        "tensorboard",
        "wandb",
    ),
    *("job.sbatch", "job-[0-9]*.sbatch", ".debug", ".cancel", ".mirror.json", *DATASET_METADATA),
)
"""All that regkit may write into a run folder, as shell patterns."""
SWEEP_NAMES = (
    *("run.json", "sweep.json", "study.json", "code", "templates", "study.journal*"),
    *("job-[0-9]*.sbatch", ".cancel"),
)
"""The same for a sweep's folder, apart from the numbers of its points."""


def is_among(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def refuse_taken(folder: Path, names: Collection[str]) -> None:
    """Refuse a folder that holds one of these names. Other files may stay in it."""
    with writing(folder):
        held = sorted(os.listdir(folder))
    # Asking for each name too, since a file system may ignore case.
    taken = [name for name in names if os.path.lexists(folder / name)]
    patterns = [name for name in names if "*" in name]
    if taken := taken + [name for name in held if is_among(name, patterns)]:
        raise UserError(
            f"{show_path(folder)} holds {', '.join(taken[:5])}, which regkit would write over. "
            f"Choose another --out, or move {'them' if taken[1:] else 'it'} away."
        )


def free_name(path: Path, pattern: str) -> Path:
    """Return the first unused sibling. `pattern` has a `{name}` and a `{number}`."""
    names = (pattern.format(name=path.name, number=number) for number in itertools.count(1))
    return next(each for name in names if not os.path.lexists(each := path.with_name(name)))


def check_output(out: Path, is_earlier_output: Callable[[Path], bool], force: bool) -> None:
    """Refuse an `--out` file that a command would destroy."""
    real = out.resolve()
    for folder in real.parents:
        for record, names in (("run.json", RUN_NAMES), ("sweep.json", SWEEP_NAMES)):
            if (folder / record).exists() and is_among(real.relative_to(folder).parts[0], names):
                raise UserError(
                    f"{show_path(out)} is one of a run's own files. Choose another --out."
                )
    with writing(out):
        if real.exists() and not real.is_file():
            raise UserError(f"{show_path(out)} is not a regular file. Choose another --out.")
        if real.exists() and real.stat().st_size and not force and not is_earlier_output(real):
            raise UserError(
                f"{show_path(out)} exists, and is not an earlier output of this command. "
                "Choose another --out, or replace it with --force."
            )


def _checksum_file(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def is_unchanged_output(path: Path) -> bool:
    """Return whether `put_output` wrote this file, and nobody has edited it since."""
    with suppress(FileNotFoundError):
        written = _checksum_file(path).read_bytes().split()
        return checksum_of(path).encode() in written
    return False


def put_output(temporary: Path, path: Path) -> None:
    """Rename a file of a format that has no room for a marker, with its checksum beside it."""
    with writing(path):
        # The old one too, so that a crash before the rename leaves that file recognised.
        files = [temporary, path] if is_unchanged_output(path) else [temporary]
        checksums = "".join(f"{checksum_of(file)}\n" for file in files)
        replace_file(_checksum_file(path), checksums.encode())
        put_in_place(temporary, path)

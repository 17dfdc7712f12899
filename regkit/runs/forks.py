"""Copies what a run takes from its parent or its source. These names are run.json's format."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from regkit.config.secrets import filled_in
from regkit.runs.durable import replace_file, sync, writing
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.metrics import drop_rows_from
from regkit.runs.own_files import DATASET_METADATA, is_among

INHERITED = "inherited"
OWN = "own-"
"""The prefix of a run's own metadata file, where it also has an inherited one."""


@dataclass(frozen=True)
class Fork:
    step: int
    """The step of the parent's checkpoint, a copy of which is this run's first."""
    data_offset: int
    schedule_start: int
    """`Timeline` explains these two."""
    afresh: Sequence[str]
    """What is not restored from that checkpoint: data, position, scheduler, best or stop."""
    data_seed: int | None = None
    """The first ancestor's seed, which builds the datasets, so that a random split stays."""


def fork_of(run: RunFolder) -> Fork | None:
    saved = record_of(run).fork
    return Fork(**saved) if saved else None


@dataclass(frozen=True)
class Inherited:
    """Says how a run builds its data, so that another run's weights can read it."""

    runs: Sequence[str] = ()
    """The folders that the weights are from. The rest is from the first."""
    data_seed: int | None = None
    """The seed that builds the datasets, so that a random split stays the same."""
    from_data: dict[str, Any] = field(default_factory=dict)
    """The values that `_from_` gives without reading the data."""
    encoding: dict[str, Any] = field(default_factory=dict)
    """The result of `encoding_of`."""
    adopts: Sequence[str] = ()
    """What the datasets take from `encoding`: scaling, targets, vocabulary. With `new tokens`,
    they add their own to that vocabulary."""
    state: str | None = None
    """For a run that only scores weights, and so has no checkpoint: the one that they are from."""


def inherited_by(run: RunFolder) -> Inherited:
    return Inherited(**record_of(run).inherited)


def inherit_all(run: RunFolder) -> Inherited:
    """Return what a reader needs in order to build its data as `run` has."""
    fork, inherited = fork_of(run), inherited_by(run)
    seeds = inherited.data_seed, fork.data_seed if fork else None, run.config["seed"]
    seed = next(each for each in seeds if each is not None)
    adopts = ("scaling", "targets", "vocabulary")
    return Inherited(
        [str(run.dir)],
        int(filled_in(seed) if isinstance(seed, str) else seed),
        {},
        encoding_of(run),
        adopts,
    )


def encoding_of(run: RunFolder) -> dict[str, Any]:
    """Return how a run has scaled and numbered its data, as far as it has recorded that."""
    notes, encoding = _metadata_of(run), dict(record_of(run).targets or {})
    if table := next((note for name, note in notes.items() if name.startswith("table-")), None):
        encoding["fitted"] = {n: table[n] for n in ("features", "targets", "classes", "missing")}
    if tokenizer := notes.get("vocabulary.json"):
        encoding["tokenizer"] = tokenizer
    return encoding


def known_values(run: RunFolder) -> dict[str, Any]:
    """Return the values of `_from_` that a run has recorded."""
    record = record_of(run)
    targets = (record.targets or {}) if run.config["data"]["train"] else {}
    values = {f"data.train.{name}": value for name, value in targets.items()}
    return values | record.from_data


def _metadata_of(run: RunFolder) -> dict[str, dict[str, Any]]:
    notes = {}
    for file in sorted(each for each in run.dir.iterdir() if is_among(each.name, DATASET_METADATA)):
        with suppress(OSError, ValueError):  # a file of the user's
            if isinstance(note := json.loads(file.read_bytes()), dict) and "attempt" in note:
                notes[file.name] = note
    return notes


def copy_dataset_metadata(run: RunFolder, folder: Path, for_other_data: bool) -> None:
    """Copy what the run's parts have learnt from their files: scaling, classes, a vocabulary."""
    for name, note in _metadata_of(run).items():
        if not (for_other_data and name.startswith(OWN)):
            note |= {"attempt": 0} | ({INHERITED: True} if for_other_data else {})
            replace_file(folder / name, json.dumps(note, indent=2).encode())


def copy_metrics(parent: RunFolder, folder: Path, step: int) -> None:
    """Copy the rows before `step`, with their images. That step's own row is in the checkpoint."""
    if not parent.metrics_file.exists():
        return
    with writing(copy := folder / parent.metrics_file.name):
        shutil.copyfile(parent.metrics_file, copy)
        drop_rows_from(copy, step)
        sync(copy)
        for image in parent.dir.glob("media/*-*.png"):
            if (number := image.stem.rpartition("-")[2]).isdecimal() and int(number) < step:
                (folder / "media").mkdir(exist_ok=True)
                shutil.copyfile(image, folder / "media" / image.name)

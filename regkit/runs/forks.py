"""What a forked run takes from its parent's folder. These names are run.json's format."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from regkit.runs.durable import replace_file, sync, writing
from regkit.runs.folder import RunFolder
from regkit.runs.metrics import drop_rows_from
from regkit.runs.own_files import NOTES, is_among

INHERITED = "inherited"
OWN = "own-"
"""Begins the name of a note that a run keeps beside an inherited one."""


@dataclass(frozen=True)
class Fork:
    step: int
    """Of the parent's checkpoint, a copy of which is this run's first."""
    data_offset: int
    schedule_start: int
    """`Timeline` explains these two."""
    afresh: Sequence[str]
    """What is not restored from that checkpoint: data, position, scheduler, best or stop."""
    data_seed: int | None = None
    """The first ancestor's seed, which builds the datasets, so that a random split stays."""


def fork_of(run: RunFolder) -> Fork | None:
    saved = run.read_record().get("fork")
    return Fork(**saved) if saved else None


def copy_notes(run: RunFolder, folder: Path, for_other_data: bool) -> None:
    """What the run's parts have learnt from their files: scaling, classes, a vocabulary."""
    for file in (each for each in run.dir.iterdir() if is_among(each.name, NOTES)):
        note = None
        with suppress(OSError, ValueError):  # a file of the user's
            note = json.loads(file.read_bytes())
        is_dropped = for_other_data and file.name.startswith(OWN)
        if isinstance(note, dict) and "attempt" in note and not is_dropped:
            note |= {"attempt": 0} | ({INHERITED: True} if for_other_data else {})
            replace_file(folder / file.name, json.dumps(note, indent=2).encode())


def copy_metrics(parent: RunFolder, folder: Path, step: int) -> None:
    """The rows before `step`, with their images. That step's own row is in the checkpoint."""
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

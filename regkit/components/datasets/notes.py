"""What a dataset learnt from its files, kept in the run folder for others to agree with."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from regkit import UserError, dist
from regkit.runs import checkpoints
from regkit.runs.durable import replace_file
from regkit.runs.folder import RunFolder
from regkit.runs.forks import INHERITED, OWN as OWN
from regkit.runtime import active


class Note(NamedTuple):
    content: dict[str, Any]
    is_from_earlier_attempt: bool


def first_note(name: str, content: dict[str, Any]) -> Note:
    """The run's note of that name. The first dataset to offer one, data.train, writes it."""
    folder = active.folder()
    if folder is None:
        return Note(content, False)
    run = RunFolder(folder)
    file, attempt = folder / name, len(run.read_record()["attempts"])
    if file.exists():
        try:
            saved = json.loads(file.read_bytes())
            is_earlier = saved.pop("attempt") != attempt
        except (ValueError, KeyError):
            raise UserError(f"{file} is damaged. Delete it to trust the data as it is.") from None
        # An attempt that left no checkpoint binds nobody: its data may have been mended since.
        if not is_earlier or INHERITED in saved or checkpoints.saved_steps(run.checkpoints_dir):
            return Note(saved, is_earlier)
    if dist.is_main():
        text = json.dumps(content | {"attempt": attempt}, indent=2, ensure_ascii=False)
        replace_file(file, f"{text}\n".encode(errors="backslashreplace"))
    return Note(content, False)


def binding_note(name: str) -> dict[str, Any] | None:
    """The note of that name, if the run has trained with it."""
    folder = active.folder()
    with suppress(OSError, ValueError):  # for `first_note` to report
        if folder and checkpoints.saved_steps(RunFolder(folder).checkpoints_dir):
            return dict(json.loads((folder / name).read_bytes()))
    return None


def inherited_note(name: str) -> dict[str, Any] | None:
    """The note of the run that this one predicts with, or was forked from onto other data."""
    folder = active.folder()
    with suppress(OSError, ValueError):  # for `first_note` to report
        if folder and INHERITED in (saved := json.loads((folder / name).read_bytes())):
            return dict(saved)
    return None


def other_scalings(source: Path) -> Iterator[Path]:
    """The notes of tables in another run's folder whose inputs this run scales in another way."""
    if (folder := active.folder()) is None:
        return
    for file in source.glob("table-*.json"):
        with suppress(OSError, ValueError, KeyError):  # this run has no such table
            theirs, ours = (json.loads(f.read_bytes()) for f in (file, folder / file.name))
            if theirs["features"] != ours["features"]:
                yield file


def agree_on_classes(source: object, classes: list[str]) -> None:
    """Refuses a dataset whose labels would mean something else than the run's."""
    saved, is_earlier = first_note("classes.json", {"classes": classes})
    if saved["classes"] != classes:
        whose = "this run so far" if is_earlier else "data.train"
        fix = "Put the data back, or give" if is_earlier else "Give"
        raise UserError(
            f"{source} has the classes {classes[:20]}, and {whose} has {saved['classes'][:20]}, "
            f"so the labels would differ. {fix} a validation or test set "
            "classes: {_from_: data.train.classes}."
        )

"""Stores dataset metadata, such as classes, in the run folder to check later datasets against."""

import json
import logging
from contextlib import suppress
from typing import Any, NamedTuple

from regkit import UserError, dist
from regkit.components.datasets.encoding import adopt
from regkit.runs import checkpoints
from regkit.runs.durable import replace_file
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.forks import INHERITED, OWN as OWN, Inherited as Inherited, inherited_by
from regkit.runtime import active


class Metadata(NamedTuple):
    content: dict[str, Any]
    is_from_earlier_attempt: bool


def first_metadata(name: str, content: dict[str, Any]) -> Metadata:
    """Return the run's metadata of that name, storing `content` if the run has none yet.

    The first dataset to call this is data.train.
    """
    folder = active.folder()
    if folder is None:
        return Metadata(content, False)
    run = RunFolder(folder)
    file, attempt = folder / name, len(run.read_record()["attempts"])
    if file.exists():
        try:
            saved = json.loads(file.read_bytes())
            is_earlier = saved.pop("attempt") != attempt
        except (ValueError, KeyError):
            raise UserError(f"{file} is damaged. Delete it to trust the data as it is.") from None
        # Ignore metadata from an attempt without a checkpoint, since the data may have been fixed.
        if not is_earlier or INHERITED in saved or checkpoints.saved_steps(run.checkpoints_dir):
            return Metadata(saved, is_earlier)
    if dist.is_main():
        text = json.dumps(content | {"attempt": attempt}, indent=2, ensure_ascii=False)
        replace_file(file, f"{text}\n".encode(errors="backslashreplace"))
    return Metadata(content, False)


def has_trained() -> bool:
    """Return whether the run has checkpoints, and so has to build its data as it began."""
    folder = active.folder()
    return bool(folder and checkpoints.saved_steps(RunFolder(folder).checkpoints_dir))


def began_in_old_release() -> bool:
    """Return whether version 0.2.0 or earlier trained the run, so its samples must not change."""
    folder = active.folder()
    return bool(folder and active.is_rebuilding() and record_of(RunFolder(folder)).freezes_task)


class NewRefusal(UserError):
    """Refuses data that earlier releases took, and that a stored run may have trained on."""


def waive_if_trained(refusal: NewRefusal) -> None:
    """Raise the refusal, unless a run that has trained is being built again."""
    if not active.is_rebuilding():
        raise refusal
    logging.getLogger(__name__).warning(f"A new run would be refused: {refusal}")


def trained_metadata(name: str) -> dict[str, Any] | None:
    """Return the metadata of that name, if the run has trained with it."""
    folder = active.folder()
    with suppress(OSError, ValueError):  # for `first_metadata` to report
        if folder and has_trained():
            return dict(json.loads((folder / name).read_bytes()))
    return None


def inherited_metadata(name: str) -> dict[str, Any] | None:
    """Return the metadata of the run that this one scores, or was forked from onto other data."""
    folder = active.folder()
    with suppress(OSError, ValueError):  # for `first_metadata` to report
        if folder and INHERITED in (saved := json.loads((folder / name).read_bytes())):
            return dict(saved)
    return None


def inherited() -> Inherited:
    """Return what the active run takes from the run that its weights are from."""
    folder = active.folder()
    return inherited_by(RunFolder(folder)) if folder else Inherited()


def agree_on_classes(source: object, classes: list[str]) -> None:
    """Refuse a dataset whose labels would mean something else than the run's."""
    if adopt("classes", classes, inherited()):
        return  # the dataset is rebuilt with the inherited classes, or refused later
    saved, is_earlier = first_metadata("classes.json", {"classes": classes})
    if saved["classes"] != classes:
        whose = "this run so far" if is_earlier else "data.train"
        fix = "Put the data back, or give" if is_earlier else "Give"
        raise UserError(
            f"{source} has the classes {classes[:20]}, and {whose} has {saved['classes'][:20]}, "
            f"so the labels would differ. {fix} a validation or test set "
            "classes: {_from_: data.train.classes}."
        )

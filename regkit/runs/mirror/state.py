"""What a run folder knows of its mirror. The file itself is never uploaded."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from regkit.runs.durable import replace_file

FILE_NAME = ".mirror.json"
CUT_OFF = "The run was cut off before its last upload"
FAILED_UPLOAD = 3
"""The exit status of a run that has ended well, and is not whole in its mirror."""


@dataclass
class MirrorState:
    writers: dict[str, int] = field(default_factory=dict)
    """The highest serial of each writer whose manifests this folder descends from."""
    checked: str | None = None
    """The fingerprint of a URL that has passed its check, so that a later outage is tolerated."""
    whole_at: str | None = None
    """The fingerprint of the URL that has the run as it ended."""
    error: str | None = None
    """Why the last upload is not complete."""
    dead_lease: str | None = None
    """A lease that was seen to expire."""
    damaged: list[str] = field(default_factory=list)
    """The files that the mirror could not give back, and has to get again."""
    left_out: list[str] = field(default_factory=list)
    """What the user had in the folder before the run. Only what changes in it later is copied."""
    began_ns: int = 0


def state_of(folder: Path) -> MirrorState:
    with suppress(FileNotFoundError, ValueError, TypeError):
        return MirrorState(**json.loads((folder / FILE_NAME).read_bytes()))
    return MirrorState()


def update(folder: Path, **changes: Any) -> None:
    if (new := (old := asdict(state_of(folder))) | changes) != old:
        replace_file(folder / FILE_NAME, json.dumps(new, indent=2).encode())

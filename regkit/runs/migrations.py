"""Converts the records that any release has stored to the current format, as they are read.

Nothing here writes, so an older release can still open a run that was only looked at.
"""

from dataclasses import dataclass, field, fields
from typing import Any

FORMAT = 1
SHARDED_FORMAT = 2
"""The format of a run that has, or has had, sharded checkpoints."""
Json = dict[str, Any]


@dataclass
class RunRecord:
    """The contents of a run.json. A default stands for a key that the file lacks.

    A key is missing until the run gets that far, or because its release did not write it.
    """

    format: int
    name: str
    status: str
    step: int
    created: str
    summary: Json
    attempts: list[Json]
    git: Json | None = None
    changes: list[Json] = field(default_factory=list)
    follows_length: dict[str, str] = field(default_factory=dict)
    """The scheduler's keys that were written as a reference to the run's length."""
    script_parts: Json = field(default_factory=dict)
    live: list[str] = field(default_factory=list)
    parent: Json | None = None
    fork: Json | None = None
    inherited: Json = field(default_factory=dict)
    """What the run takes from the one that its weights are from, as a `forks.Inherited`."""
    is_replay: bool = False
    in_sweep: bool = False
    point: Json = field(default_factory=dict)
    """In a study: the `code` and the `inputs` that it was made from, and what has asked for it."""
    freezes_task: bool = True
    """Up to version 0.2, a task's modules were always frozen and in eval mode."""
    predicts: Json | None = None
    """The request, in the scratch folder of a prediction."""

    submitted: str | bool = False
    """What the launcher has answered, or True if that is empty or unknown."""
    job: str | None = None
    requeued: bool = False
    allocation: Json | None = None
    scripts: list[str] = field(default_factory=list)
    """The checksums of the sbatch scripts that regkit has written."""
    prints_to_file: bool = False
    output_offset: int = 0
    """Where the last job's part of the output begins."""

    total_steps: int | None = None
    epoch_length: int | None = None
    context: int | None = None
    from_data: Json = field(default_factory=dict)
    targets: Json | None = None
    """None if it is unknown, since version 0.1 did not record it."""
    started_from: Json = field(default_factory=dict)
    generation: Json = field(default_factory=dict)
    splits_into: int | None = None
    """The micro-batch size for which the loss has passed the test that it splits."""
    nondeterministic: list[str] = field(default_factory=list)
    """The operators and settings because of which the run may not repeat to the bit."""

    pause: Json | None = None
    """The `metric` and the `fraction` of the steps at which a search wants the run to pause."""
    rungs: list[Json] = field(default_factory=list)
    """For each pause so far: its `step` of `total_steps`, and the `metric` with its `value`."""

    checkpoint: int | None = None
    best: Json | None = None
    kept: list[int] = field(default_factory=list)
    export: Json | None = None
    """None also for an export of version 0.2 or earlier, which has no checksums."""
    earlier_exports: list[Json] = field(default_factory=list)
    timing: list[Json] = field(default_factory=list)
    wandb_id: str | None = None

    @property
    def was_only_refused(self) -> bool:
        """Return whether it is a new run that no attempt has taken as far as its first step."""
        endings = {(each["ended"] or {}).get("how") for each in self.attempts}
        is_taken = self.status == "queued" or self.parent or self.in_sweep
        return endings == {"refused"} and self.starts_over and not is_taken

    @property
    def starts_over(self) -> bool:
        """Whether the next attempt starts from scratch, so that no earlier one constrains it."""
        return self.status != "finished" and self.checkpoint is None


RUN_KEYS = tuple(each.name for each in fields(RunRecord))
REQUIRED_RUN_KEYS = RUN_KEYS[:7]


def run_record(stored: Json) -> RunRecord:
    """Return the record for a run.json of format 1 or 2. Raise KeyError if it is not whole."""
    required = {name: stored[name] for name in REQUIRED_RUN_KEYS}
    known = {name: stored[name] for name in RUN_KEYS if stored.get(name) is not None}
    return RunRecord(**required | known)


def sweep_record(stored: Json) -> Json:
    """Add to a sweep.json the keys that later releases have added, and return it."""
    stored.setdefault("mean_over", None)
    stored.setdefault("seeds", 1)
    stored.setdefault("threads", None)
    return stored


def loader_state(stored: Json) -> Json:
    """Return a checkpoint's position in the data with the keys that later releases have added.

    Version 0.1 kept only a stream's state, under `stream`.
    """
    return {"shares": 1, "stream": None, "positions": {}} | stored

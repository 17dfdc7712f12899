"""Reads and writes run.json. Every change to that file is a method of `RunJson`."""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from regkit.registry.errors import UserError
from regkit.runs import migrations
from regkit.runs.durable import replace_file
from regkit.runs.exclusive import sole_writer
from regkit.runs.metrics import BEST, to_json_values
from regkit.runs.migrations import FORMAT, REQUIRED_RUN_KEYS, SHARDED_FORMAT, Json, RunRecord

_DEFAULTS = vars(migrations.run_record(dict.fromkeys(REQUIRED_RUN_KEYS)))
_lock = threading.Lock()


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def read_versioned(path: Path) -> Json:
    """Return a run.json or a sweep.json as it is stored, and refuse a newer format."""
    try:
        stored: Json = json.loads(path.read_bytes())
        is_newer = stored["format"] > SHARDED_FORMAT
    except (FileNotFoundError, NotADirectoryError):
        inside = sorted(path.parent.glob("*/run.json"))
        hint = f" Did you mean {inside[-1].parent}?" if inside else ""
        if inside and (path.parent / "sweep.json").exists():
            hint = f" It is a sweep, so name one of its points, such as {inside[0].parent}."
        raise UserError(
            f"{path.parent} is not a run folder: it has no {path.name}.{hint}"
        ) from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    if is_newer:
        raise UserError(
            f"{path.parent} has format {stored['format']}, and this regkit reads up to format "
            f"{SHARDED_FORMAT}. Upgrade regkit."
        )
    return stored


def _as_stored(record: RunRecord) -> Json:
    """Leave out the keys that have their default, except those that docs/formats.md promises."""
    promised = {*REQUIRED_RUN_KEYS, "git"}
    if record.total_steps is not None:
        promised |= {"epoch_length", "from_data"}
    if record.checkpoint is not None:
        promised.add("best")
    return {n: value for n, value in vars(record).items() if n in promised or value != _DEFAULTS[n]}


def _encoded(stored: Json) -> bytes:
    return json.dumps(stored, indent=2).encode() + b"\n"


class RunJson:
    """The owner of one run's run.json. Any rank, thread or launcher may call its methods."""

    def __init__(self, folder: Path) -> None:
        self.file = folder / "run.json"

    def read(self) -> RunRecord:
        return self._migrated(read_versioned(self.file))

    def _migrated(self, stored: Json) -> RunRecord:
        try:
            return migrations.run_record(stored)
        except KeyError as error:
            raise UserError(f"{self.file} cannot be read: it lacks {error}.") from None

    @contextmanager
    def editing_as_stored(self) -> Iterator[Json]:
        """Yield the file's contents to change, while no one else may."""
        with _lock, sole_writer(self.file) as write:
            stored = read_versioned(self.file)
            yield stored
            write(_encoded(stored))

    @contextmanager
    def _editing(self) -> Iterator[RunRecord]:
        with self.editing_as_stored() as stored:
            record = self._migrated(stored)
            yield record
            unknown = {name: value for name, value in stored.items() if name not in _DEFAULTS}
            stored.clear()
            stored |= _as_stored(record) | unknown

    def create(self, name: str, extra: Json) -> None:
        """Write the first record. `extra` has the keys that a fork or a sweep's point adds."""
        first = RunRecord(
            FORMAT, name, "queued", 0, now(), summary={}, attempts=[], freezes_task=False
        )
        replace_file(self.file, _encoded(_as_stored(first) | extra))

    def queue(self) -> int:
        """Mark the run as waiting, and return the number of the attempt that will follow."""
        with self._editing() as record:
            _close_abandoned_attempt(record)
            record.status = "queued"
            record.submitted, record.job, record.requeued = False, None, False
        return len(record.attempts) + 1

    def requeue(self, job: str) -> None:
        with self._editing() as record:
            record.status, record.job, record.requeued = "queued", record.job or job, True

    def begin_attempt(self, machine: Json) -> int:
        """Start an attempt, and return its number, which counts from 1."""
        with self._editing() as record:
            _close_abandoned_attempt(record)
            record.attempts.append({"started": now(), **machine, "ended": None})
            record.status, record.requeued = "running", False
        return len(record.attempts)

    def end_attempt(self, ended: Json, status_after: Callable[[RunRecord], str | None]) -> bool:
        """Record an ending, unless `status_after` returns None. Return whether this did so."""
        with self._editing() as record:
            if (status := status_after(record)) is None:
                return False
            if not record.attempts or record.status == "queued":
                record.attempts.append({"started": now(), "ended": None})
            record.attempts[-1]["ended"], record.status = ended | {"at": now()}, status
        return True

    def mark_stopped(self, only_if: Callable[[RunRecord], object]) -> None:
        """Stop a run that has no process to record its own ending."""
        with self._editing() as record:
            if only_if(record):
                record.status = "stopped"

    def set_regrouping(self, regroups: bool) -> None:
        """Record whether the nodes go on together after this stop. A plain stop has priority."""
        with self._editing() as record:
            if record.status == "running":
                attempt = record.attempts[-1]
                attempt["regroups"] = regroups and attempt.get("regroups", True)

    def set_submitted(self, answer: str, is_slurm: bool) -> None:
        with self._editing() as record:
            record.submitted = answer or True
            if is_slurm:
                record.job, record.prints_to_file = answer, True

    def set_allocation(self, job: str, command: str, restarts: int) -> None:
        with self._editing() as record:
            record.allocation = {"job": job, "command": command, "restarts": restarts}

    def add_script(self, checksum: str) -> list[str]:
        """Record an sbatch script's checksum, and return all that the run has recorded."""
        with self._editing() as record:
            record.scripts += {checksum} - set(record.scripts)
        return record.scripts

    def set_output_offset(self, offset: int) -> None:
        with self._editing() as record:
            record.output_offset = offset

    def set_prints_to_file(self, prints_to_file: bool) -> None:
        with self._editing() as record:
            record.prints_to_file = prints_to_file

    def set_script_parts(self, fingerprints: Json) -> None:
        with self._editing() as record:
            record.script_parts = fingerprints

    def update_point(self, facts: Json) -> None:
        """Merge these into what a study knows of the run."""
        with self._editing() as record:
            for name, each in facts.items():
                is_mapping = isinstance(each, dict)
                record.point[name] = record.point.get(name, {}) | each if is_mapping else each

    def set_wandb_id(self, unless_set: str) -> str:
        """Store the W&B id unless the run has one, and return the run's id."""
        with self._editing() as record:
            record.wandb_id = record.wandb_id or unless_set
        return record.wandb_id

    def set_inherited(self, inherited: Json) -> None:
        with self._editing() as record:
            record.inherited = inherited

    def set_plan(
        self,
        *,
        total_steps: int,
        epoch_length: int | None,
        context: int | None,
        from_data: Json,
        targets: Json,
        started_from: Json | None,
        generation: Json | None,
        hardware: Json,
        versions: Json,
    ) -> list[Json]:
        """Record what an attempt knows once it has built its parts, and return all attempts."""
        with self._editing() as record:
            record.total_steps, record.epoch_length = total_steps, epoch_length
            record.context, record.from_data, record.targets = context, from_data, targets
            record.started_from = started_from or record.started_from
            record.generation = generation or record.generation
            attempt = record.attempts[-1]
            attempt["hardware"] |= hardware
            attempt["versions"] |= versions
            attempt["git"] = record.git
        return record.attempts

    def set_splits_into(self, micro_batch_size: int) -> None:
        with self._editing() as record:
            record.splits_into = micro_batch_size

    def add_nondeterministic(self, name: str) -> bool:
        """Record a nondeterministic operator or setting, and return whether it is new."""
        if name in self.read().nondeterministic:  # or hundreds of ranks would wait for their turn
            return False
        with self._editing() as record:
            is_new = name not in record.nondeterministic
            record.nondeterministic = sorted({name, *record.nondeterministic})
        return is_new

    def use_sharded_format(self) -> None:
        with self._editing() as record:
            record.format = SHARDED_FORMAT

    def set_restored(self, step: int, best: Json | None, has_checkpoint: bool) -> None:
        """Record the step from which this attempt goes on."""
        with self._editing() as record:
            record.attempts[-1]["from_step"] = step
            if has_checkpoint:
                record.checkpoint, record.best = step, best

    def set_progress(self, step: int, summary: Json) -> None:
        with self._editing() as record:
            record.step, record.summary = step, summary

    def set_pause(self, metric: str, fraction: float | None) -> None:
        """Have the run pause at its first row with `metric` from that fraction of its steps on."""
        pause = {"metric": metric.removeprefix(BEST), "fraction": fraction}
        with self._editing() as record:
            record.pause = None if fraction is None else pause

    def add_rung(self, step: int, metric: str, value: float) -> None:
        """Record a pause and clear its request, so that a plain resume runs to the end."""
        with self._editing() as record:
            rung = {"step": step, "total_steps": record.total_steps, "metric": metric}
            record.pause = None
            record.rungs.append(rung | to_json_values({"value": value}))

    def set_timing(self, rows: list[Json]) -> None:
        with self._editing() as record:
            record.timing = rows

    def set_checkpoint(self, step: int, best: Json | None) -> None:
        with self._editing() as record:
            record.checkpoint, record.best, record.step = step, best, max(step, record.step)

    def set_best(self, best: Json | None) -> None:
        with self._editing() as record:
            record.best = best

    def keep_checkpoints(self, *steps: int) -> None:
        """Exempt these checkpoints from pruning, for good."""
        with self._editing() as record:
            record.kept = sorted({*record.kept, *steps})

    def set_export(self, step: int, checksums: Json) -> None:
        """Record an export's files. The export of another step becomes an earlier one."""
        with self._editing() as record:
            if record.export and record.export["step"] != step:
                record.earlier_exports.append(record.export)
            record.export = {"step": step, "files": checksums}

    def add_config_change(
        self, overrides: Sequence[str], diff: Sequence[str], **more: bool
    ) -> None:
        self._add_change({"overrides": list(overrides), "diff": list(diff)} | more)

    def add_code_change(self, earlier_code: str, **more: bool) -> None:
        """Record a change of code. `earlier_code` names the folder that keeps the old code."""
        self._add_change({"earlier_code": earlier_code} | more)

    def _add_change(self, change: Json) -> None:
        with self._editing() as record:
            record.splits_into = None  # it may be another loss now
            record.changes.append({"at": now(), "step": record.checkpoint or 0} | change)

    def drop_unfinished_code_change(self) -> None:
        with self._editing() as record:
            earlier_code = record.changes[-1].get("earlier_code") if record.changes else None
            if earlier_code and not self.file.with_name(earlier_code).exists():
                record.changes.pop()

    def set_git(self, git: Json | None) -> None:
        with self._editing() as record:
            record.git = git

    def take_back_changes(self, before: RunRecord) -> None:
        """Return to an earlier record. If an attempt has begun since, keep what it has recorded."""
        with self._editing() as record:
            if len(record.attempts) == len(before.attempts):
                vars(record).update(vars(before))
            record.changes, record.git = before.changes, before.git
            record.total_steps = before.total_steps


def _close_abandoned_attempt(record: RunRecord) -> None:
    if record.attempts and record.attempts[-1]["ended"] is None:
        record.attempts[-1]["ended"] = {"how": "killed"}

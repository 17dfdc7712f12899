"""Reads what `--mean-over` needs to know of a run: its config, its results and its sweep."""

import functools
import hashlib
import json
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from regkit.registry.errors import UserError
from regkit.registry.snapshot import Snapshot
from regkit.runs.attempts import status_as_point
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.metrics import NOT_FINITE_AT, is_loss, result_of
from regkit.runs.records import run_folders, settings_of
from regkit.runs.studies import VERSIONS
from regkit.runs.sweeps import SweepFolder, is_sweep, with_verdict

CODE = "code"
_DAMAGE = (UserError, OSError, LookupError, TypeError, AttributeError, ValueError, RecursionError)


@dataclass(eq=False)
class Member:
    folder: Path
    status: str = "damaged"
    summary: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    """The config by dotted key. Empty if it cannot be read."""
    changed: list[str] = field(default_factory=list)
    """The keys that a resume has set."""
    forked_at: int | None = None
    code: str | None = None
    """A digest of the user's code that has trained it."""
    sweep: Path | None = None
    swept: dict[str, str] = field(default_factory=dict)
    """The values that its sweep gave it, as they were typed."""

    @property
    def is_of_study(self) -> bool:
        return self.folder.resolve().parent.name == VERSIONS

    def add_result(self, metric: str, lower: bool) -> None:
        """Add the metric's value to the summary, which lacks it for `best:NAME`."""
        value = result_of(self.folder, self.summary, metric, lower, in_sweep=bool(self.sweep))
        if value is not None:
            self.summary[metric] = value

    def value(self, metric: str) -> float | None:
        """Return the value that counts in a mean: a finite one, of a finished run."""
        value: Any = self.summary.get(metric)
        is_result = self.status == "finished" and type(value) in (int, float)
        return float(value) if is_result and math.isfinite(value) else None

    def problem(self, metric: str | None) -> str | None:
        if self.status != "finished":
            return self.status
        watched = (v for name, v in self.summary.items() if name == metric or is_loss(name))
        if NOT_FINITE_AT in self.summary or any(
            isinstance(value, float) and not math.isfinite(value) for value in watched
        ):
            return "not finite"
        return f"without {metric}" if metric and self.value(metric) is None else None


def read_members(folders: Iterable[Path]) -> list[Member]:
    """Read each folder as a member. A damaged run is included, with what could be read of it."""
    sweep_in = functools.cache(_sweep_in)
    members, code = [], {}
    for folder in folders:
        member, real = Member(folder), folder.resolve()
        with suppress(*_DAMAGE):
            run = RunFolder(folder)
            member.status, member.summary = status_as_point(run), run.summary
            member.config, record = settings_of(run), record_of(run)
            diffs = (line for each in record.changes for line in each.get("diff", []))
            member.changed = [line.partition(": ")[0] for line in diffs]
            member.changed += [CODE] * any("earlier_code" in each for each in record.changes)
            member.forked_at = record.parent["step"] if record.parent else None
            with suppress(UserError):
                code[member] = _code_of(run)
        if re.fullmatch("[0-9]+", real.name) and (sweep := sweep_in(real.parent)):
            with suppress(*_DAMAGE):
                point = sweep.record["points"][int(real.name)]
                pairs = (text.partition("=") for text in point["overrides"])
                member.swept = {key.lstrip("+"): value for key, _, value in pairs}
                member.sweep = sweep.dir
                member.status = with_verdict(member.status, point.get("verdict"))
        members.append(member)
    variables = {name for each in code.values() for name, value in each.items() if value is None}
    for member, each in code.items():
        fixed = json.dumps({name: each[name] for name in sorted(each.keys() - variables)})
        member.code = hashlib.sha256(fixed.encode()).hexdigest()[:7]
    return members


def _code_of(run: RunFolder) -> dict[str, Any]:
    """Return digests of the stored files, and of the parts that a script or notebook defines."""
    record = record_of(run)
    earlier = (each.get("earlier_code") for each in record.changes if each["step"])
    folders = [*(run.dir / name for name in earlier if name), run.code_dir]
    # The files' names are left out, as they depend on where the project was.
    found: dict[str, Any] = {"": [sorted(Snapshot.open(each).files.values()) for each in folders]}
    for by_label in record.script_parts.values():
        for digests in by_label.values():
            found |= digests
    return found


def _sweep_in(folder: Path) -> SweepFolder | None:
    with suppress(UserError):
        return SweepFolder(folder) if is_sweep(folder) else None
    return None


def with_lost_points(roots: Sequence[Path]) -> list[Path]:
    """Return the runs below `roots`, and the points of their grid sweeps that have no run.json."""
    found = list(run_folders(roots))
    parents = dict.fromkeys(each.parent for each in found if each not in roots)
    for parent in parents:
        with suppress(*_DAMAGE):
            if (sweep := _sweep_in(parent)) and not sweep.record["trials"]:
                points = (parent / str(n) for n in range(len(sweep.record["points"])))
                found += [each for each in points if not (each / "run.json").exists()]
    return found

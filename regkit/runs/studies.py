"""A study's folder: study.json, and for each point a link to the run that is its current result.

The runs themselves are in STAGE/.versions and never move, so whatever names one keeps working.
A link exists only while its run fits the study as it was last launched.
"""

import json
import math
import os
import statistics
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from regkit.registry.errors import UserError
from regkit.runs import locks, slurm_jobs
from regkit.runs.attempts import status_as_point
from regkit.runs.durable import replace_file, writing
from regkit.runs.folder import LAUNCHER_LOCK, RunFolder, record_of
from regkit.runs.metrics import NOT_FINITE_AT, from_json_values, result_of
from regkit.runs.migrations import RunRecord
from regkit.runs.run_json import read_versioned

RECORD, VERSIONS, LAUNCHES, TABLES = "study.json", ".versions", ".launches", "tables"
PATHS = "*"
RESULTS = ("finished", "diverged", "unused")
"""The statuses that repeating the command leaves alone."""
TOO_FEW_TRIALS = "Too few different trials have reached their end."
ALL_DIVERGED = "No trial has reached its end with a finite value."
_WITHOUT_RUN = {TOO_FEW_TRIALS: "unused", ALL_DIVERGED: "diverged"}


def was_changed(record: RunRecord) -> bool:
    """Return whether `regkit resume` has given a run other code, or a key that decides results."""
    return any(each.get("leaves_study", "earlier_code" in each) for each in record.changes)


def is_study(folder: Path) -> bool:
    return (folder.expanduser() / RECORD).is_file()


@dataclass
class Point:
    """One run that a stage asks for. These names, and those below, are study.json's format."""

    stage: str
    name: str
    values: dict[str, Any]
    """What tells it from the stage's other points, with what its parents were swept over."""
    set: dict[str, Any]
    """Its overrides, apart from those that are in its template."""
    template: int | None = None
    after: str | None = None
    """Its parent's name or, with `group`, the parent's place among the best setting's seeds."""
    group: int | None = None
    search: int | None = None
    """Which of the stage's searches it is a trial or a finalist of."""
    data: str = ""
    """A hash of its held-out datasets. Results on different ones are not compared."""
    script: int | None = None
    templates: dict[str, int] = field(default_factory=dict)
    """For a search that draws YAML files, the template of each choice of them."""

    def __str__(self) -> str:
        return f"{self.stage}/{self.name}"

    @property
    def is_trial(self) -> bool:
        return self.search is not None and "trial" in self.values

    def template_for(self, drawn: dict[str, Any]) -> tuple[int | None, dict[str, Any]]:
        """Return the template, and the values that are still to be set in it."""
        for text, number in self.templates.items():
            if (files := json.loads(text)) == {key: drawn[key] for key in files}:
                return number, self.set | {k: each for k, each in drawn.items() if k not in files}
        return self.template, self.set | drawn


@dataclass
class Stage:
    name: str
    kind: str
    """train, evaluate, predict or fork"""
    options: dict[str, Any]
    after: str | None
    metric: str = "val/loss"
    lower_is_better: bool = True
    mean_over: list[str] = field(default_factory=list)
    best: dict[str, Any] | None = None
    """The `metric` by which its parents are chosen, and whether it is better `lower`."""
    groups: list[list[str]] = field(default_factory=list)
    """The parent's points that compete with each other."""
    keeps: list[int] = field(default_factory=list)
    """The steps whose checkpoints later stages take."""
    passes_on: list[str] = field(default_factory=list)
    """The config keys that later stages read from its runs. PATHS stands for every path."""
    search: dict[str, Any] | None = None
    points: list[Point] = field(default_factory=list)

    @cached_property
    def by_name(self) -> dict[str, Point]:
        return {point.name: point for point in self.points}

    @property
    def candidates(self) -> list[Point]:
        """Return the points that a table or a later stage can take."""
        return [point for point in self.points if not point.is_trial]


def settings(points: Iterable[Point], mean_over: Sequence[str]) -> list[list[Point]]:
    """Group the points that differ only in these keys, or as the finalists of a search."""
    found: dict[str, list[Point]] = {}
    for point in points:
        ignored = *mean_over, *["finalist"] * (point.search is not None)
        own = {key: value for key, value in point.values.items() if key not in ignored}
        found.setdefault(repr(own), []).append(point)
    return list(found.values())


def data_of(setting: Sequence[Point]) -> frozenset[str]:
    """Return the hashes of a setting's held-out data, which may differ by fold or seed.

    Two settings can be compared if these are equal.
    """
    return frozenset(point.data for point in setting)


class BlockedError(Exception):
    """Says what a point waits for."""


class DivergedParentError(BlockedError):
    """The point's parent has diverged, so it will never run and counts as diverged."""


class StudyFolder:
    def __init__(self, dir: Path, record: dict[str, Any] | None = None) -> None:
        self.dir = dir.expanduser().resolve()
        self.record = record or read_versioned(self.dir / RECORD)
        self._runs: dict[tuple[str, str], RunFolder] = {}
        self._finished: dict[RunFolder, RunRecord] = {}
        self.stages = {
            each["name"]: Stage(**each | {"points": [Point(**p) for p in each["points"]]})
            for each in self.record["stages"]
        }

    @classmethod
    def as_launched(cls, launch_dir: Path) -> "StudyFolder":
        return cls(launch_dir.parents[1], read_versioned(launch_dir / RECORD))

    def encoded(self) -> bytes:
        stages = [vars(each) for each in self.stages.values()]
        names = Stage.__dataclass_fields__.keys()
        kept = [{name: each[name] for name in names} for each in stages]
        return json.dumps(self.record | {"stages": kept}, default=vars).encode() + b"\n"

    @property
    def home(self) -> Path:
        """The study file's folder, in which the points run."""
        return Path(self.record["file"]).parent

    @property
    def launch_dir(self) -> Path:
        """The folder with the code and the configs as they were launched."""
        return self.dir / LAUNCHES / str(self.record["launch"])

    def template_file(self, number: int) -> Path:
        """Return the file of a composed config, before a point's values are set."""
        return self.launch_dir / f"template-{number}.yaml"

    def points(self) -> list[Point]:
        return [point for stage in self.stages.values() for point in stage.points]

    def link_of(self, point: Point) -> Path:
        return self.dir / point.stage / point.name

    def refusal_file(self, point: Point) -> Path:
        """Return the file that says why a point has no run."""
        return self.launch_dir / "refused" / point.stage / point.name

    def run_of(self, point: Point) -> RunFolder | None:
        with suppress(OSError, UserError):
            target = point.stage, os.readlink(os.path.join(self.dir, point.stage, point.name))
            if target not in self._runs:
                self._runs[target] = RunFolder(self.dir.joinpath(*target))
            return self._runs[target]
        return None

    def finished_record(self, run: RunFolder) -> RunRecord | None:
        """Return a finished run's record, which is read once, since a study may have thousands."""
        if run not in self._finished and (record := record_of(run)).status == "finished":
            self._finished[run] = record
        return self._finished.get(run)

    def link(self, point: Point, run: RunFolder) -> None:
        link, target = self.link_of(point), f"{VERSIONS}/{run.dir.name}"
        if not (link.is_symlink() and os.readlink(link) == target):
            with writing(link):
                (new := link.with_name(".link")).unlink(missing_ok=True)
                new.symlink_to(target)
                new.replace(link)

    def refuse(self, point: Point, reason: str) -> None:
        with writing(file := self.refusal_file(point)):
            file.parent.mkdir(parents=True, exist_ok=True)
        replace_file(file, reason.encode())

    def is_refused(self, point: Point) -> bool:
        return self.refusal_file(point).exists()

    def refusal_of(self, point: Point) -> str:
        return self.refusal_file(point).read_text(encoding="utf-8")

    def status_of(self, point: Point) -> str:
        """Return its run's status, or else refused, or `unused` for a place that no trial took."""
        if run := self.run_of(point):
            if record := self.finished_record(run):
                return "changed" if was_changed(record) else "finished"
            return status_as_point(run)
        if self.is_refused(point):
            return _WITHOUT_RUN.get(self.refusal_of(point), "refused")
        try:
            self.parent_of(point)
        except BlockedError as cause:
            return "diverged" if isinstance(cause, DivergedParentError) else "missing"
        return "missing"

    def active_jobs(self) -> list[str]:
        """Return the SLURM arrays that still have an element in the queue."""
        jobs: list[str] = self.record["jobs"]
        return [job for job in jobs if slurm_jobs.has_elements(job, self.dir / RECORD)]

    def is_active(self) -> bool:
        return bool(locks.is_held(self.dir / LAUNCHER_LOCK) or self.active_jobs())

    def result(self, point: Point, metric: str, lower: bool) -> float | None:
        """Return a finished point's value, unless it, a loss or a weight was ever not finite."""
        run = self.run_of(point)
        if run is None or (record := self.finished_record(run)) is None or was_changed(record):
            return None
        value = result_of(run.dir, from_json_values(record.summary), metric, lower)
        stayed_finite = NOT_FINITE_AT not in record.summary
        return value if stayed_finite and value is not None and math.isfinite(value) else None

    def best_finished(
        self, among: list[list[Point]], metric: str, lower: bool
    ) -> list[Point] | None:
        """Return the setting with the best mean, of those whose runs all have a value."""
        return self._best_mean(list(map(self.winners, among)), metric, lower)

    def winners(self, setting: list[Point]) -> list[Point]:
        """Return the points of each search's best finalist, or of its first if none has a value.

        A setting may have several searches, such as one for each fold.
        """
        by_search: dict[int | None, dict[Any, list[Point]]] = {}
        for point in setting:
            rank = None if point.search is None else point.values["finalist"]
            by_search.setdefault(point.search, {}).setdefault(rank, []).append(point)
        stage, rivals = self.stages[setting[0].stage], ([*e.values()] for e in by_search.values())
        goal = stage.metric, stage.lower_is_better
        best = (self._best_mean(each[1:] and each, *goal) or each[0] for each in rivals)
        return [point for each in best for point in each]

    def _best_mean(self, among: list[list[Point]], metric: str, lower: bool) -> list[Point] | None:
        means = {}
        for number, setting in enumerate(among):
            values = [self.result(point, metric, lower) for point in setting]
            if None not in values:
                means[number] = statistics.fmean(each or 0.0 for each in values)
        return among[(min if lower else max)(means, key=means.__getitem__)] if means else None

    def _best_of(self, stage: Stage, group: int) -> list[Point]:
        parents = self.stages[str(stage.after)]
        points = [parents.by_name[name] for name in stage.groups[group]]
        statuses = set()
        for point in points:
            statuses.add(status := self.status_of(point))
            if status not in RESULTS:
                raise BlockedError(f"{point} is {status}")
        assert stage.best
        among = settings(points, parents.mean_over)
        if not (best := self.best_finished(among, **stage.best)):
            kind = DivergedParentError if "diverged" in statuses else BlockedError
            raise kind(f"no setting of {parents.name} has a finite {stage.best['metric']}")
        return best

    def parent_of(self, point: Point) -> RunFolder | None:
        """Return the finished run that this point comes after, if it comes after any."""
        if (stage := self.stages[point.stage]).after is None:
            return None
        if point.group is None:
            parent = self.stages[stage.after].by_name[str(point.after)]
        else:
            parent = self._best_of(stage, point.group)[int(str(point.after))]
        if (status := self.status_of(parent)) != "finished":
            kind = DivergedParentError if status == "diverged" else BlockedError
            raise kind(f"{parent} is {status}")
        return self.run_of(parent)

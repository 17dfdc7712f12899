"""A sweep's folder: sweep.json, and a run folder for each point, named by its number."""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from regkit.registry.errors import UserError
from regkit.runs.attempts import status_as_point
from regkit.runs.durable import replace_file
from regkit.runs.folder import RunFolder
from regkit.runs.metrics import result_of
from regkit.runs.migrations import sweep_record
from regkit.runs.run_json import read_versioned

RECORD = "sweep.json"


def is_sweep(folder: Path) -> bool:
    return (folder.expanduser() / RECORD).is_file()


def with_verdict(status: str, verdict: str | None) -> str:
    """Return a trial's status in its search. The user may have finished one that was pruned."""
    return status if status == "finished" else verdict or status


@dataclass
class Point:
    number: int
    overrides: list[str]
    status: str
    metric: str
    lower_is_better: bool
    run: RunFolder | None = None

    @cached_property
    def result(self) -> float | None:
        """The point's value. It is read lazily, as a best value takes a pass over the metrics."""
        if self.run is None:
            return None
        run = self.run
        return result_of(run.dir, run.summary, self.metric, self.lower_is_better, in_sweep=True)


class SweepFolder:
    """A sweep on disk. Only the process that holds the folder's lock changes `record`."""

    def __init__(self, dir: Path, record: dict[str, Any] | None = None) -> None:
        self.dir = dir.expanduser().resolve()
        self.record = sweep_record(record or read_versioned(self.dir / RECORD))

    def save(self) -> None:
        replace_file(self.dir / RECORD, json.dumps(self.record, indent=2).encode() + b"\n")

    @property
    def code_dir(self) -> Path:
        return self.dir / "code"

    @property
    def keys(self) -> list[str]:
        return [axis["key"].lstrip("+") for axis in self.record["axes"]]

    @property
    def lower_is_better(self) -> bool:
        return bool(self.record["mode"] == "min")

    @property
    def mean_over(self) -> list[str]:
        """The keys whose values are repeats of one setting. By default, `seed` if it varies."""
        if (chosen := self.record["mean_over"]) is not None:
            return list(chosen)
        has_seeds = self.finalists if self.record["trials"] else "seed" in self.keys
        return ["seed"] if has_seeds else []

    @property
    def finalists(self) -> list[int]:
        """The trials that a search has repeated with further seeds, and those repeats."""
        pairs = ((e["repeats"], n) for n, e in enumerate(self.record["points"]) if "repeats" in e)
        return sorted({number for pair in pairs for number in pair})

    def folder_of(self, number: int) -> Path:
        return self.dir / str(number)

    def point(self, number: int) -> Point:
        entry = self.record["points"][number]
        # A trial makes its own folder, once its process has started.
        is_due = self.record["trials"] and not (self.folder_of(number) / "run.json").exists()
        without_run = entry.get("verdict") or ("unstarted" if is_due else "damaged")
        goal = self.record["metric"], self.lower_is_better
        point = Point(number, entry["overrides"], without_run, *goal)
        try:
            point.run = RunFolder(self.folder_of(number))
        except UserError:
            return point
        point.status = with_verdict(status_as_point(point.run), entry.get("verdict"))
        return point

    def points(self) -> list[Point]:
        return [self.point(number) for number in range(len(self.record["points"]))]

    def best_first(self) -> list[Point]:
        sign = 1 if self.lower_is_better else -1

        def place(point: Point) -> tuple[bool, float]:
            unranked = point.result is None or math.isnan(point.result)
            return point.status != "finished", math.inf if unranked else sign * (point.result or 0)

        return sorted(self.points(), key=place)

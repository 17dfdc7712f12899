"""What the page shows of one run. Each part is read alone, so damage costs only that part."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from regkit.registry.errors import UserError
from regkit.runs.attempts import Ending, status_as_point
from regkit.runs.folder import OUTPUT, RunFolder, record_of
from regkit.runs.metrics import BEST, NOT_FINITE_AT, STEP_NUMBERS, is_loss
from regkit.runs.records import settings_of
from regkit.tools.report.history import History, Series, curve, embed, file_inside, first_not_finite

_STRETCHES_IN_ALL = 40_000
_IMAGE_BYTES_IN_ALL = 48 * 2**20
_LOG_LINES = 40


@dataclass
class Entry:
    label: str
    status: str = "damaged"
    step: int | None = None
    not_finite_at: int | None = None
    tested_step: int | None = None
    parent: dict[str, Any] | None = None
    config: dict[str, Any] = field(default_factory=dict)
    varied: list[str] = field(default_factory=list)
    """The keys that were swept, or that a fork changed."""
    summary: dict[str, float | str] = field(default_factory=dict)
    curves: dict[str, Any] = field(default_factory=dict)
    samples: dict[str, Any] = field(default_factory=dict)
    restarts: list[dict[str, Any]] = field(default_factory=list)
    timing: list[dict[str, Any]] = field(default_factory=list)
    failures: list[dict[str, str]] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)

    @contextmanager
    def reading(self, file: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.damage.append(str(error))
        except Exception as error:  # a damaged file can have any shape
            self.damage.append(f"{file} cannot be read: {type(error).__name__}: {error}")


def read(folder: Path, label: str, among: int, metric: str) -> tuple[Entry, Mapping[str, Series]]:
    """Read one of `among` runs, which share the page's size limit.

    It also returns the whole curves, for means. `metric` is what ranks the run, or empty.
    """
    entry, run = Entry(label), None
    scalars: Mapping[str, Series] = {}
    with entry.reading("run.json"):
        run = RunFolder(folder)
        entry.status, entry.step = status_as_point(run), run.step
        summary = run.summary
        entry.summary = {n: as_value(v) for n, v in summary.items() if n not in STEP_NUMBERS}
        entry.not_finite_at, entry.tested_step = (
            int(summary[name]) if name in summary else None
            for name in (NOT_FINITE_AT, "tested_step")
        )
    if run:
        with entry.reading("`parent` in run.json"):
            if parent := record_of(run).parent:
                entry.parent = {"run": str(parent["run"]), "step": int(parent["step"])}
                entry.varied = [line.partition(": ")[0] for line in parent.get("diff", [])]
        with entry.reading("config.yaml"):
            entry.config = settings_of(run)
        with entry.reading("`attempts` in run.json"):
            _add_attempts(entry, record_of(run).attempts)
        with entry.reading("`timing` in run.json"):
            entry.timing = [_span(row) for row in record_of(run).timing]
    with entry.reading("metrics.jsonl"):
        scalars = _add_history(entry, folder, among)
    with entry.reading("The log"):
        _add_log_tail(entry, folder)
    _add_not_finite(entry, scalars, metric.removeprefix(BEST))
    return entry, scalars


def stretches_among(runs: int) -> int:
    return max(50, min(2000, _STRETCHES_IN_ALL // runs))


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def as_value(value: Any) -> float | str:
    is_number = type(value) in (int, float) and abs(value) < math.inf
    return value if is_number else as_text(value)


def _span(row: dict[str, Any]) -> dict[str, Any]:
    numbers = ("count", "mean", "p95", "slowest_rank", "slowest_mean")
    return {"name": str(row["name"])} | {name: as_value(float(row[name])) for name in numbers}


def _add_history(entry: Entry, folder: Path, among: int) -> Mapping[str, Series]:
    history = History(folder / "metrics.jsonl")
    for name, (steps, values) in history.scalars.items():
        entry.curves[name] = curve(steps, values, stretches_among(among))
    entry.samples = embed(folder, history.samples, _IMAGE_BYTES_IN_ALL // among)
    if lines := history.damaged_lines:
        more = f", with {len(lines) - 1:,} more" if lines[1:] else ""
        entry.damage.append(f"Line {lines[0]} of metrics.jsonl is damaged and left out{more}.")
    return history.scalars


def _add_not_finite(entry: Entry, scalars: Mapping[str, Series], metric: str) -> None:
    """Add the first step that is not finite as a failure. Older runs' summaries lack that step.

    Only losses and the ranking metric are read, since with fp16 an infinite norm is routine.
    """
    watched = [
        name
        for name, (_, values) in scalars.items()
        if is_loss(name) or (name == metric and not math.isfinite(values[-1]))
    ]
    firsts = ((first_not_finite(scalars[name]), name) for name in watched)
    found = [(step, name) for step, name in firsts if step is not None]
    if entry.not_finite_at is not None and all(entry.not_finite_at < step for step, _ in found):
        found = [(entry.not_finite_at, "A loss or a weight")]
    if found:
        entry.not_finite_at, name = min(found)
        text = (
            "hooks.nan-guard=true stops a run at the step where that begins, and names the cause.\n"
            f"{name} is first NaN or infinite in the row of step {entry.not_finite_at:,}."
        )
        entry.failures.append({"title": "not finite", "text": text})


def _add_attempts(entry: Entry, attempts: list[dict[str, Any]]) -> None:
    cause = ""
    for number, attempt in enumerate(attempts, start=1):
        if "from_step" in attempt and not (entry.parent and number == 1):
            entry.restarts.append({"step": int(attempt["from_step"]), "after": cause})
        if not (ended := attempt["ended"]):
            continue
        ending = Ending(**{name: ended[name] for name in Ending.__annotations__ if name in ended})
        text = str(ending) or "Its process ended without recording why."
        cause = "finished" if ending.how == "finished" else text.strip().splitlines()[-1][:80]
        if ending.status == "failed":
            entry.failures.append({"title": f"attempt {number} of {len(attempts)}", "text": text})


def _add_log_tail(entry: Entry, folder: Path) -> None:
    """Add the end of the log to a failed, dead or damaged run whose run.json has no traceback."""
    if entry.status not in ("dead", "damaged", "failed"):
        return
    if entry.status == "failed" and entry.failures and "\n" in entry.failures[-1]["text"]:
        return
    if entry.status == "dead":
        entry.failures.append({"title": "dead", "text": "Its process is gone, with no ending."})
    for name in (OUTPUT, "logs/rank-0.log"):
        if log := file_inside(folder, name):
            with log.open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 2**14))
                lines = file.read().decode(errors="replace").splitlines()[-_LOG_LINES:]
            if lines:
                entry.failures.append({"title": f"the end of {name}", "text": "\n".join(lines)})
                return

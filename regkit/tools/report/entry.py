"""What the page shows of one run. Each part is read alone, so damage costs only that part."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from regkit.registry.errors import UserError
from regkit.runs.attempts import Ending
from regkit.runs.folder import OUTPUT, RunFolder
from regkit.runs.records import settings_of
from regkit.tools.report.history import History, curve, embed, file_inside

_STRETCHES_IN_ALL = 40_000
_IMAGE_BYTES_IN_ALL = 48 * 2**20
_LOG_LINES = 40


@dataclass
class Entry:
    label: str
    status: str = "damaged"
    step: int | None = None
    config: dict[str, Any] = field(default_factory=dict)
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


def read(folder: Path, label: str, among: int) -> Entry:
    """The runs of a page share its size limit, so each gets less `among` many."""
    entry, run = Entry(label), None
    with entry.reading("run.json"):
        run = RunFolder(folder)
        entry.status, entry.step = run.status, run.step
        entry.summary = {name: _value(value) for name, value in run.summary.items()}
    if run:
        with entry.reading("config.yaml"):
            entry.config = settings_of(run)
        with entry.reading("`attempts` in run.json"):
            _add_attempts(entry, run.read_record().get("attempts", []))
        with entry.reading("`timing` in run.json"):
            entry.timing = [_span(row) for row in run.read_record().get("timing", [])]
    with entry.reading("metrics.jsonl"):
        _add_history(entry, folder, among)
    with entry.reading("The log"):
        _add_log_tail(entry, folder)
    return entry


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def _value(value: Any) -> float | str:
    is_number = type(value) in (int, float) and abs(value) < math.inf
    return value if is_number else as_text(value)


def _span(row: dict[str, Any]) -> dict[str, Any]:
    numbers = ("count", "mean", "p95", "slowest_rank", "slowest_mean")
    return {"name": str(row["name"])} | {name: _value(float(row[name])) for name in numbers}


def _add_history(entry: Entry, folder: Path, among: int) -> None:
    history = History(folder / "metrics.jsonl")
    stretches = max(50, min(2000, _STRETCHES_IN_ALL // among))
    for name, (steps, values) in history.scalars.items():
        entry.curves[name] = curve(steps, values, stretches)
    entry.samples = embed(folder, history.samples, _IMAGE_BYTES_IN_ALL // among)
    if lines := history.damaged_lines:
        more = f", with {len(lines) - 1:,} more" if lines[1:] else ""
        entry.damage.append(f"Line {lines[0]} of metrics.jsonl is damaged and left out{more}.")


def _add_attempts(entry: Entry, attempts: list[dict[str, Any]]) -> None:
    cause = ""
    for number, attempt in enumerate(attempts, start=1):
        if "from_step" in attempt:
            entry.restarts.append({"step": int(attempt["from_step"]), "after": cause})
        if not (ended := attempt["ended"]):
            continue
        ending = Ending(**{name: ended[name] for name in Ending.__annotations__ if name in ended})
        text = str(ending) or "Its process ended without recording why."
        cause = "finished" if ending.how == "finished" else text.strip().splitlines()[-1][:80]
        if ending.status == "failed":
            entry.failures.append({"title": f"attempt {number} of {len(attempts)}", "text": text})


def _add_log_tail(entry: Entry, folder: Path) -> None:
    """Where run.json has no traceback to give, the log may."""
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

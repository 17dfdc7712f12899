"""metrics.jsonl: one JSON object for each logged step."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from regkit.registry.errors import UserError
from regkit.runs.durable import replace_file

# JSON has no spelling for these. Python's float() and JavaScript's Number() read the strings.
NOT_FINITE_TEXTS = ("NaN", "Infinity", "-Infinity")
NOT_FINITE_AT = "not_finite_at_step"
STEP_NUMBERS = (NOT_FINITE_AT, "tested_step")
"""The keys of a summary that hold a step, and not a result."""
BEST = "best:"
"""Before a metric's name, it asks for the best value over the run, and not the last."""


def to_json_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }


def from_json_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: float(v) if v in NOT_FINITE_TEXTS else v for name, v in values.items()}


def format_row(step: int, values: Mapping[str, Any]) -> bytes:
    return json.dumps({"step": step, **to_json_values(values)}).encode() + b"\n"


def read_rows(path: Path) -> list[dict[str, Any]]:
    lines = path.read_bytes().splitlines() if path.exists() else []
    rows = []
    for number, line in enumerate(lines, start=1):
        try:
            rows.append(from_json_values(json.loads(line)))
        except (ValueError, AttributeError):
            if number < len(lines):  # a torn last line is what a crash leaves
                raise UserError(f"Line {number} of {path} is damaged.") from None
    return rows


def is_loss(name: str) -> bool:
    return name.rpartition("/")[2] == "loss"


def step_at(fraction: float, total_steps: int, fork: Mapping[str, Any] | None = None) -> int:
    """Return the first step by which a run has done this fraction of its own steps."""
    start = int(fork["step"]) if fork else 0
    return start + math.ceil(round(fraction * (total_steps - start), 6))


def _last_inherited_step(run: Path) -> int:
    """Return the last step whose rows count only for a fork's parent, or -1.

    A fork copies its parent's rows. They are not its own results if it has changed a setting.
    """
    with suppress(OSError, ValueError, LookupError, TypeError):
        fork = json.loads((run / "run.json").read_bytes())["fork"]
        return int(fork["step"]) if "stop" in fork["afresh"] else -1
    return -1


def result_of(
    run: Path, summary: Mapping[str, Any], metric: str, lower: bool, in_sweep: bool = False
) -> float | None:
    """Return the value that ranks a run. The best value is NaN only if no value is finite.

    A sweep goes by the last value even under `test_on: best`, where the summary has another.
    """
    name = metric if metric in summary else metric.removeprefix(BEST)
    last = summary.get(name)  # which, if the job returned it, is in no row
    values = [float(last)] if isinstance(last, int | float) else []
    if name != metric or (in_sweep and "tested_step" in summary):
        rows, start = values_of(run / "metrics.jsonl", name), _last_inherited_step(run)
        values += (value for step, value in rows if step > start)
    if name == metric:
        return values[-1] if values else None
    best = min if lower else max
    return best(filter(math.isfinite, values), default=math.nan) if values else None


def values_of(path: Path, name: str) -> Iterator[tuple[int, float]]:
    """Yield each step that has this metric, with its value. A damaged line is skipped."""
    quoted = json.dumps(name).encode()
    with suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        for line in file:
            if quoted in line:
                with suppress(ValueError, LookupError, TypeError):
                    row = json.loads(line)
                    if isinstance(row[name], int | float) or row[name] in NOT_FINITE_TEXTS:
                        yield row["step"], float(row[name])


def drop_rows_from(path: Path, step: int) -> None:
    """Remove the rows that a run resumed at `step` is about to write again."""
    if not path.exists():
        return
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        _, keep = _last_row_before(file, size, step)
        if keep < size:
            file.seek(0)
            replace_file(path, file.read(keep))


def last_row_before(path: Path, step: int) -> bytes:
    """Return the line of the last row before `step`, or empty bytes if there is none."""
    if not path.exists():
        return b""
    with path.open("rb") as file:
        return _last_row_before(file, file.seek(0, os.SEEK_END), step)[0]


def _last_row_before(file: Any, size: int, step: int) -> tuple[bytes, int]:
    """Return the line of the last row before `step`, and the offset at which it ends."""
    # From the end, so that the cost does not grow with the length of the run.
    span = 2**16
    while True:
        start = file.seek(max(0, size - span))
        lines, end = file.read(size - start).splitlines(keepends=True), size
        for line in reversed(lines[1:] if start else lines):
            try:
                if line.endswith(b"\n") and json.loads(line)["step"] < step:
                    return line, end
            except (ValueError, KeyError, TypeError):
                pass
            end -= len(line)
        if not start:
            return b"", 0
        span *= 8

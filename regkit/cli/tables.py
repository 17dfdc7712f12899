"""Tables of runs and of a sweep's points. Imports no torch."""

import csv
import io
import json
import re
import shlex
import time
from contextlib import suppress
from typing import Any

from regkit.kinds.goal import lower_is_better
from regkit.registry.names import suggest
from regkit.runs.folder import OUTPUT
from regkit.runs.metrics import to_json_values
from regkit.runs.records import CONFIG, FACTS, Record
from regkit.runs.sweeps import SweepFolder
from regkit.runs.text import cell, printable, show_path, table

_MOST_METRICS = 4
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")


def age(seconds: float) -> str:
    units = (("d", 86400), ("h", 3600), ("m", 60))
    unit, size = next(((u, size) for u, size in units if seconds >= size), ("s", 1))
    return f"{int(max(0, seconds) // size)}{unit}"


def in_order(records: list[Record], column: str, reverse: bool) -> list[Record]:
    """Best first, where the name says what that is. Runs without the value come last."""
    with suppress(ValueError):
        reverse ^= not column.startswith(CONFIG) and not lower_is_better(column, "auto")

    def place(record: Record) -> tuple[bool, Any]:
        value = record[column]
        return (False, value) if isinstance(value, int | float) else (True, str(value))

    lacking = [r for r in records if r.get(column) is None or r[column] != r[column]]
    rest = (r for r in records if r.get(column) is not None and r[column] == r[column])
    return [*sorted(rest, key=place, reverse=reverse), *lacking]


def runs(records: list[Record], also: list[str]) -> str:
    if not records:
        return "No runs here."
    names = {name: None for record in records for name in record}
    shown = [name for start in ("val/", "test/") for name in names if name.startswith(start)]
    losses = [name for name in names if name.startswith("train/") and name.endswith("/loss")]
    shown = [*shown[: _MOST_METRICS - bool(losses)], *losses][:_MOST_METRICS]
    shown = list(dict.fromkeys(name for name in (*also, *shown) if name not in FACTS))

    def row(record: Record) -> list[Any]:
        step, total = record.get("step"), record.get("total_steps")
        facts = (
            record["run"],
            record["status"],
            f"{step}/{total}" if total else step,
            record.get("job"),
        )
        since = age(time.time() - record["changed"]) if "changed" in record else None
        return [*facts, *map(record.get, shown), since]

    header = ["run", "status", "step", "job", *(name.removeprefix(CONFIG) for name in shown), "age"]
    problems = [printable(record["problem"]) for record in records if record["status"] == "damaged"]
    return "\n".join([table(header, map(row, records)), *problems])


def _with_only_keys(records: list[Record], keys: list[str] | None) -> list[Record]:
    """With `keys`, no other part of the config."""
    kept = set(keys or ())
    return [
        {n: v for n, v in record.items() if keys is None or n in kept or not n.startswith(CONFIG)}
        for record in records
    ]


def as_json(records: list[Record], keys: list[str] | None) -> str:
    return json.dumps(list(map(to_json_values, _with_only_keys(records, keys))), indent=2) + "\n"


def as_csv(records: list[Record], keys: list[str] | None) -> str:
    def text(value: Any) -> Any:
        if isinstance(value, str):  # a spreadsheet would run what looks like a formula
            return "'" * bool(_FORMULA.match(value)) + value
        return json.dumps(value) if isinstance(value, list | dict) else value

    def line(row: list[Any]) -> str:
        # Older Pythons quote a carriage return only if the lines end with one.
        csv.writer(file := io.StringIO()).writerow(map(text, row))
        return file.getvalue().removesuffix("\r\n") + "\n"

    records = _with_only_keys(records, keys)
    names = list({name: None for record in records for name in record})
    rows: list[list[Any]] = [names, *([record.get(name) for name in names] for record in records)]
    return "".join(map(line, rows))


def points(sweep: SweepFolder) -> str:
    ranked, metric = sweep.best_first(), sweep.record["metric"]
    keys = [axis["key"].lstrip("+") for axis in sweep.record["axes"]]
    rows = []
    for point in ranked:
        values = [text.partition("=")[2] for text in point.overrides]
        step = point.run and point.run.step
        rows.append([point.number, *values, point.status, step, point.result])
    lines = [table(["point", *keys, "status", "step", metric], rows), ""]
    finished = [point.run for point in ranked if point.run and point.status == "finished"]
    if finished and all(point.result is None for point in ranked):
        lines.append(f"No point has '{metric}'. {suggest(metric, finished[0].summary)}")
    elif finished:
        lines.append(f"Best: {cell(show_path(finished[0].dir))}")
    if failed := [point for point in ranked if point.status in ("failed", "dead")]:
        folder = sweep.folder_of(failed[0].number)
        command, path = ("regkit logs", folder) if failed[0].run else ("cat", folder / OUTPUT)
        where = shlex.quote(show_path(path))
        lines.append(f"{len(failed)} failed. For the cause: {command} {where}")
    return printable("\n".join(lines))

"""Tables of runs, of their means and of a sweep's points. Imports no torch."""

import csv
import io
import json
import re
import shlex
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from regkit.kinds.goal import lower_is_better
from regkit.registry.errors import UserError
from regkit.registry.names import suggest
from regkit.runs import groups
from regkit.runs.folder import OUTPUT
from regkit.runs.members import CODE, read_members
from regkit.runs.metrics import BEST, NOT_FINITE_AT, STEP_NUMBERS, to_json_values
from regkit.runs.records import CONFIG, FACTS, Record
from regkit.runs.sweeps import SweepFolder
from regkit.runs.text import cell, printable, show_path, table

_MOST_METRICS = 4
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")


def age(seconds: float) -> str:
    units = (("d", 86400), ("h", 3600), ("m", 60))
    unit, size = next(((u, size) for u, size in units if seconds >= size), ("s", 1))
    return f"{int(max(0, seconds) // size)}{unit}"


def direction(metric: str, sweep: SweepFolder | None) -> bool | None:
    """Return whether lower is better, or None if neither the sweep nor the metric's name says."""
    if sweep and metric.removeprefix(BEST) == sweep.record["metric"].removeprefix(BEST):
        return sweep.lower_is_better
    with suppress(ValueError):
        return None if metric.startswith(CONFIG) else lower_is_better(metric, "auto")
    return None


def in_order(records: list[Record], column: str, reverse: bool, lower: bool | None) -> list[Record]:
    """Sort best first, or ascending if `lower` is None. Runs without the value come last."""
    reverse ^= lower is False

    def place(record: Record) -> tuple[bool, Any]:
        value = record[column]
        return (False, value) if isinstance(value, int | float) else (True, str(value))

    lacking = [r for r in records if r.get(column) is None or r[column] != r[column]]
    rest = (r for r in records if r.get(column) is not None and r[column] == r[column])
    return [*sorted(rest, key=place, reverse=reverse), *lacking]


def _main_metrics(records: Iterable[Record]) -> list[str]:
    names = {name: None for record in records for name in record}
    shown = [name for start in ("val/", "test/") for name in names if name.startswith(start)]
    losses = [name for name in names if name.startswith("train/") and name.endswith("/loss")]
    return [*shown[: _MOST_METRICS - bool(losses)], *losses][:_MOST_METRICS]


def runs(records: list[Record], also: list[str]) -> str:
    if not records:
        return "No runs here."
    shown = list(dict.fromkeys(n for n in (*also, *_main_metrics(records)) if n not in FACTS))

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


class Means:
    """A row for each setting, in the order of `column`: a metric, or `config.<key>`."""

    def __init__(
        self, grouping: groups.Grouping, column: str | None, lower: bool | None, reverse: bool
    ) -> None:
        if column in FACTS:
            raise UserError(f"A setting has no one '{column}'. Sort by a metric or a config key.")
        self.grouping, self.lower, self.groups = grouping, lower, grouping.groups
        self.ranks_by = None if column is None or column.startswith(CONFIG) else column
        members = [member for group in self.groups for member in group.members]
        if metric := self.ranks_by:
            for member in members:
                member.add_result(metric, lower is not False)
            self.groups = groups.best_first(self.groups, metric, (lower is not False) != reverse)
        elif column:
            key = column.removeprefix(CONFIG)
            rows = [{column: group.settings.get(key), "group": group} for group in self.groups]
            self.groups = [row["group"] for row in in_order(rows, column, reverse, None)]
        elif reverse:
            self.groups = self.groups[::-1]
        summaries = [member.summary for member in members]
        numbers = (n for each in summaries for n, v in each.items() if type(v) in (int, float))
        self.metrics = [name for name in dict.fromkeys(numbers) if name not in STEP_NUMBERS]
        usual = _main_metrics(summaries) or self.metrics[:_MOST_METRICS]
        self.shown = list(dict.fromkeys(filter(None, [self.ranks_by, *usual])))[:_MOST_METRICS]

    def _notes(self, group: groups.Group) -> str:
        return ", ".join(group.notes(self.ranks_by, lambda member: show_path(member.folder)))

    def records(self) -> list[Record]:
        def record(group: groups.Group) -> Record:
            facts = {
                "setting": group.name,
                "runs": [str(member.folder) for member in group.members],
                "count": len(group.members),
                "complete": group.is_complete(self.ranks_by),
                "notes": self._notes(group),
            }
            means = {
                f"{name}.{part}": value
                for name in self.metrics
                for part, value in zip(("mean", "std", "count"), group.mean(name), strict=True)
            }
            settings = {
                CONFIG + key: value
                for key, value in group.settings.items()
                if key != CODE or key in self.grouping.keys
            }
            return facts | means | settings

        return list(map(record, self.groups))

    def table(self) -> str:
        if not self.groups:
            return "No runs here."

        def row(group: groups.Group) -> list[Any]:
            means, runs = [group.mean(name) for name in self.shown], len(group.members)
            n = max((mean.n for mean in means[: 1 if self.ranks_by else None]), default=runs)
            cells = [f"{mean}{f' (n={mean.n})' * (mean.n not in (0, n))}" for mean in means]
            count = n if n == runs else f"{n} of {runs}"
            return [*map(group.shown.get, self.grouping.keys), count, *cells, self._notes(group)]

        rows = list(map(row, self.groups))
        header = [*self.grouping.keys, "n", *self.shown, "notes" * any(row[-1] for row in rows)]
        ending = groups.hints(self.grouping.keys, self.grouping.over)
        if self.ranks_by and self.lower is not None:
            ending = [*groups.verdict(self.groups, self.ranks_by, self.lower), *ending]
        lines = [cell(f"{self.grouping.caption}:"), table(header, rows)]
        return "\n".join([*lines, *[""] * bool(ending), *map(cell, ending)])


def _with_only_keys(records: list[Record], keys: list[str] | None) -> list[Record]:
    """Drop the config columns that are not in `keys`. None keeps them all."""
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


def points(sweep: SweepFolder, mean_over: list[str] | None = None) -> str:
    """Return a table of a sweep's points, best first. `mean_over` replaces the sweep's own keys."""
    ranked, metric = sweep.best_first(), sweep.record["metric"]
    rows = []
    for point in ranked:
        values = [text.partition("=")[2] for text in point.overrides]
        step = point.run and point.run.step
        at = point.run.summary.get(NOT_FINITE_AT) if point.run else None
        note = "" if at is None else f"not finite at step {at}"
        if (trial := sweep.record["points"][point.number].get("repeats")) is not None:
            note = f"point {trial} with seed={values.pop()}{note and ', '}{note}"
        rows.append([point.number, *values, point.status, step, point.result, note])
    lines = [table(["point", *sweep.keys, "status", "step", metric, ""], rows), ""]
    finished = [point.run for point in ranked if point.run and point.status == "finished"]
    if finished and all(point.result is None for point in ranked):
        hint = suggest(metric.removeprefix(BEST), finished[0].summary)
        lines.append(f"No point has '{metric}'. {hint}")
    elif over := sweep.mean_over if mean_over is None else mean_over:
        members = read_members(map(sweep.folder_of, sweep.finalists or range(len(ranked))))
        groups.check_keys(mean_over or (), members)
        grouping = groups.Grouping(members, over)
        lines.append(Means(grouping, metric, sweep.lower_is_better, reverse=False).table())
    elif finished:
        lines.append(f"Best: {cell(show_path(finished[0].dir))}")
        if mean_over is None and sweep.record["mean_over"] is None:
            lines += groups.hints(sweep.keys, ())
    if failed := [point for point in ranked if point.status in ("failed", "dead")]:
        folder = sweep.folder_of(failed[0].number)
        command, path = ("regkit logs", folder) if failed[0].run else ("cat", folder / OUTPUT)
        where = shlex.quote(show_path(path))
        lines.append(f"{len(failed)} failed. For the cause: {command} {where}")
    return printable("\n".join(lines))

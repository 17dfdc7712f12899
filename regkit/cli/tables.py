"""Tables of runs and of a sweep's points. Imports no torch."""

import shlex
import time
from collections.abc import Iterable
from pathlib import Path

from regkit.registry.errors import UserError
from regkit.registry.names import suggest
from regkit.runs.folder import OUTPUT, RunFolder
from regkit.runs.sweeps import SweepFolder
from regkit.runs.text import printable, show_path, table

_MOST_METRICS = 4


def age(seconds: float) -> str:
    units = (("d", 86400), ("h", 3600), ("m", 60))
    unit, size = next(((u, size) for u, size in units if seconds >= size), ("s", 1))
    return f"{int(max(0, seconds) // size)}{unit}"


def runs(folders: Iterable[Path]) -> str:
    rows, problems = [], []
    for folder in folders:
        try:
            run = RunFolder(folder)
            record = run.read_record()
            total = f"/{record['total_steps']}" if record.get("total_steps") else ""
            job = record.get("job") or (record["attempts"] or [{}])[-1].get("job_id")
            changed = (folder / "run.json").stat().st_mtime
            cells = [folder, run.status, f"{record['step']}{total}", job]
            rows.append((record["created"], cells, run.summary, age(time.time() - changed)))
        except (UserError, KeyError) as error:
            rows.append(("", [folder, "damaged", None, None], {}, "-"))
            problems.append(printable(str(error)))
    if not rows:
        return "No runs here."
    rows.sort(key=lambda row: row[0])
    names = {name: None for _, _, summary, _ in rows for name in summary}
    shown = [name for start in ("val/", "test/") for name in names if name.startswith(start)]
    losses = [name for name in names if name.startswith("train/") and name.endswith("/loss")]
    shown = shown[: _MOST_METRICS - bool(losses)]
    shown = [*shown, *losses][:_MOST_METRICS]
    header = ["run", "status", "step", "job", *shown, "age"]
    lines = ([*cells, *map(summary.get, shown), since] for _, cells, summary, since in rows)
    return "\n".join([table(header, lines), *problems])


def points(sweep: SweepFolder) -> str:
    ranked, metric = sweep.best_first(), sweep.record["metric"]
    keys = [axis["key"].lstrip("+") for axis in sweep.record["axes"]]
    rows = (
        [
            p.number,
            *(text.partition("=")[2] for text in p.overrides),
            p.status,
            p.run and p.run.step,
            p.result,
        ]
        for p in ranked
    )
    lines = [table(["point", *keys, "status", "step", metric], rows), ""]
    finished = [point.run for point in ranked if point.run and point.status == "finished"]
    if finished and all(point.result is None for point in ranked):
        lines.append(f"No point has '{metric}'. {suggest(metric, finished[0].summary)}")
    elif finished:
        lines.append(f"Best: {show_path(finished[0].dir)}")
    if failed := [point for point in ranked if point.status in ("failed", "dead")]:
        folder = sweep.folder_of(failed[0].number)
        command, path = ("regkit logs", folder) if failed[0].run else ("cat", folder / OUTPUT)
        where = shlex.quote(show_path(path))
        lines.append(f"{len(failed)} failed. For the cause: {command} {where}")
    return "\n".join(lines)

"""The command `study`, and what the other commands print for one."""

import shlex
import sys
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from regkit.cli.app import app, reporting
from regkit.cli.launching import Wait

if TYPE_CHECKING:
    from regkit.runs.studies import StudyFolder


@app.command()
def study(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The study file.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The folder. Safe to repeat. Default: runs/NAME."),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Points at a time. Default: 1; all, on SLURM."),
    ] = None,
    wait: Wait = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say what would run and why, and create nothing.")
    ] = False,
) -> None:
    """Run the stages of a study that are new, stopped or stale, and write its tables."""
    with reporting(launches=True):
        from regkit.runs.text import printable
        from regkit.studies import start

        out = out or Path("runs", file.stem)
        if not dry_run:
            sys.exit(conclude(*start.start(file, out, jobs), wait))
        with start.planned(file, out) as plan:
            print(printable(start.preview(plan)))


def conclude(folder: "StudyFolder", signal: int, wait: bool) -> int:
    from regkit.cli.managing import detachable
    from regkit.runs.studies import RESULTS, TABLES
    from regkit.runs.text import printable, show_path
    from regkit.studies import tables, typesetting

    shown = shlex.quote(show_path(folder.dir))
    if jobs := folder.active_jobs():
        print(f"Its points are in SLURM's queue, as job {', '.join(jobs)}.", flush=True)
        if not wait:
            print(f"To see how they do: regkit runs {shown}")
            return 0
        with detachable(folder.dir):
            while folder.active_jobs():
                time.sleep(0.5)
        tables.write(folder)
    for name in folder.record["tables"]:
        print(
            printable(f"\n{name}:\n{typesetting.as_markdown(tables.compute(folder, name))}"), end=""
        )
    statuses = {str(point): folder.status_of(point) for point in folder.points()}
    print()
    for name, stage in folder.stages.items():
        counts = Counter(_shown(statuses[str(point)], False) for point in stage.points)
        print(f"{name}: {', '.join(f'{count} {status}' for status, count in counts.items())}")
    if folder.record["tables"]:
        print(f"Tables: {show_path(folder.dir / TABLES)}")
    left = [p for p in folder.points() if not p.is_trial and statuses[str(p)] not in RESULTS]
    if left:
        print(f"To see why: regkit runs {shown}\nTo go on, repeat the command.")
    return 128 + signal if signal else int(bool(left))


def _shown(status: str, is_active: bool) -> str:
    if is_active:
        return "waiting" if status == "missing" else status
    return {"missing": "not run", "paused": "pruned"}.get(status, status)


def points(folder: "StudyFolder") -> str:
    """Return a table of all points, with the reason for each that has failed or not run."""
    from regkit.runs import attempts
    from regkit.runs.folder import record_of
    from regkit.runs.studies import BlockedError
    from regkit.runs.text import table

    is_active, rows = folder.is_active(), []
    for point in folder.points():
        run, status = folder.run_of(point), folder.status_of(point)
        metric, note = folder.stages[point.stage].metric, ""
        if status == "failed" and run:
            note = attempts.last_error_line(run)
        elif folder.is_refused(point) and not run:
            note = " ".join(folder.refusal_of(point).split())
        elif not run:
            try:
                folder.parent_of(point)
            except BlockedError as reason:
                status, note = "missing" if is_active else "blocked", str(reason)
        step = run and f"{run.step}/{record_of(run).total_steps or 0}"
        value = run and run.summary.get(metric.removeprefix("best:"))
        rows.append([point, _shown(status, is_active), step, metric, value, note[:200]])
    return table(["point", "status", "step", "metric", "value", ""], rows)

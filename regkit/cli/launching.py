"""The commands that start a project or runs."""

import enum
import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from regkit.cli.app import Experiment, Overrides, app, reporting
from regkit.registry.errors import UserError
from regkit.runs.folder import record_of

if TYPE_CHECKING:
    from regkit.launchers.attempt import Outcome
    from regkit.runs.sweeps import SweepFolder
    from regkit.sweeps.creating import Settings


@app.command()
def new(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to make it in.")],
) -> None:
    """Make a small project that runs at once."""
    with reporting():
        from regkit.cli.checking import schema_text
        from regkit.config.locations import SHIPPED
        from regkit.runs.durable import writing

        sources = sorted(filter(Path.is_file, (SHIPPED / "starter").iterdir()))
        files = {folder / each.name.replace("gitignore", ".gitignore"): each for each in sources}
        schemas = {folder / f"{name}.schema.json": name == "paper" for name in ("exp", "paper")}
        if taken := [file.name for file in (*files, *schemas) if file.exists()]:
            raise UserError(f"{folder} already has {', '.join(taken)}. Choose another folder.")
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for file, source in files.items():
                file.write_bytes(source.read_bytes())
            for file, is_study in schemas.items():
                file.write_text(schema_text(str(folder.resolve() / "exp.yaml"), is_study))
        print(f"Made {', '.join(file.name for file in (*files, *schemas))}. Next:\n")
        print(f"  cd {shlex.quote(str(folder))}\n  regkit run exp.yaml")
        print("  regkit sweep exp.yaml model.width=8,64 optimizer.lr=1e-3,1e-2 --out runs/first")
        print("  regkit report runs/first --out report.html")


class Mode(enum.StrEnum):
    min = "min"
    max = "max"


Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The folder. Safe to repeat. Default: runs/NAME/ID."),
]
Wait = Annotated[
    bool, typer.Option("--wait", help="After submitting, follow it and exit with its status.")
]
Jobs = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="N", help="A sweep's points at a time. Default: 1; all, in a SLURM array."
    ),
]
Metric = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="What ranks a sweep's points: its last value, or with best:NAME its best. "
        "Default: val/loss.",
    ),
]
MeanOver = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY[,KEY]",
        help="Average the runs that differ only in these keys. "
        "Default: seed, in a sweep over it; `none` turns that off.",
    ),
]
Better = Annotated[
    Mode | None,
    typer.Option(metavar="min|max", help="Which is better, if the metric's name does not say."),
]
Trials = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Search with Optuna, for this many trials.")
]
Seeds = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Rank a search's finalists by their mean over N seeds."),
]


@app.command()
def run(
    experiment: Experiment,
    overrides: Overrides = None,
    out: Out = None,
    wait: Wait = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print what would be submitted, and create nothing.")
    ] = False,
) -> None:
    """Check an experiment, then run it."""
    with reporting(launches=True):
        from regkit.lifecycle import preparing, start

        if dry_run:
            print(preparing.preview(experiment, overrides or (), out), end="")
        else:
            sys.exit(_conclude(start.start(experiment, overrides or (), out), wait))


@app.command()
def resume(
    place: Annotated[
        str, typer.Argument(metavar="RUN", help="A run, a sweep, a study, or a mirror's URL.")
    ],
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder for a run from a mirror.")
    ] = None,
    current_code: Annotated[
        bool, typer.Option("--current-code", help="Use today's code, not the code as launched.")
    ] = False,
    wait: Wait = False,
    jobs: Jobs = None,
    metric: Metric = None,
    mode: Better = None,
    trials: Trials = None,
    seeds: Seeds = None,
    mean_over: MeanOver = None,
) -> None:
    """Continue a run, a sweep or a study from its folder alone."""
    with reporting(launches=True):
        from regkit.lifecycle import start
        from regkit.runs.mirror.store import is_url
        from regkit.runs.studies import is_study
        from regkit.runs.sweeps import is_sweep

        run, url = out or Path(place), place if is_url(place) else None
        if url and not out:
            raise UserError("Say which folder the run goes on in: --out DIR")
        if out and not url:
            raise UserError("--out is for a mirror's URL. A folder goes on where it is.")
        if not url and is_study(run):
            from regkit.cli.studies import conclude
            from regkit.studies.start import resume as resume_study

            if overrides or current_code or metric or mode or trials or seeds or mean_over:
                raise UserError("To change a study, edit its files and repeat `regkit study`.")
            sys.exit(conclude(*resume_study(run, jobs), wait))
        if not url and is_sweep(run):
            from regkit.sweeps import start as sweeps

            if current_code:
                raise UserError("A sweep's points share one code. Resume a single point instead.")
            settings = _settings(jobs, metric, mode, trials, mean_over, seeds)
            sys.exit(_conclude_sweep(*sweeps.resume(run, overrides or (), settings), wait))
        if mean_over or seeds:
            raise UserError(
                f"--{'seeds' if seeds else 'mean-over'} is for sweeps. {run} is not one."
            )
        if jobs or metric or mode or trials:
            raise UserError(
                f"--jobs, --metric, --mode and --trials are for sweeps. {run} is not one."
            )
        code: Any = "current" if current_code else "stored"
        sys.exit(_conclude(start.resume(run, overrides or (), code, url), wait))


@app.command()
def sweep(
    experiment: Experiment,
    overrides: Annotated[
        list[str],
        typer.Argument(metavar="KEY=A,B...", help="Overrides, in Hydra's grammar for sweeps."),
    ],
    out: Out = None,
    jobs: Jobs = None,
    metric: Metric = None,
    mode: Better = None,
    mean_over: MeanOver = None,
    trials: Trials = None,
    seeds: Seeds = None,
    prune: Annotated[
        bool | None,
        typer.Option(help="Let only a search's best trials run to their end. Default: yes."),
    ] = None,
    wait: Wait = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and list the points, and create nothing.")
    ] = False,
) -> None:
    """Check many runs, then run them."""
    with reporting(launches=True):
        from regkit.sweeps import creating, start

        settings = _settings(jobs, metric, mode, trials, mean_over, seeds, prune)
        if not dry_run:
            sys.exit(_conclude_sweep(*start.start(experiment, overrides, out, settings), wait))
        checked = creating.CheckedSweep(experiment, overrides, settings)
        points = checked.points
        if trials := checked.settings.trials:
            print(f"{trials} trials would be drawn. These extremes have been checked:")
        for number, point in enumerate(points):
            print(f"{number:<{len(str(len(points)))}}  {shlex.join(point)}")


def keys_of(mean_over: list[str] | None) -> list[str] | None:
    """Parse `--mean-over` into keys. Return None without the flag, and no keys for `none`."""
    if not mean_over:
        return None
    keys = [key.strip().lstrip("+") for text in mean_over for key in text.split(",")]
    if keys == ["none"]:
        return []
    if any(not key or key == "none" or "=" in key for key in keys):
        raise UserError(
            f"--mean-over takes keys, such as seed or seed,vars.fold, or else the word none. "
            f"It got '{','.join(mean_over)}'."
        )
    return list(dict.fromkeys(keys))


def _settings(
    jobs: Any, metric: Any, mode: Any, trials: Any, mean_over: Any, seeds: Any, prune: Any = None
) -> "Settings":
    from regkit.sweeps.creating import Settings

    return Settings(jobs, metric, mode and mode.value, trials, prune, keys_of(mean_over), seeds)


def _conclude(outcome: "Outcome", wait: bool) -> int:
    from regkit.cli.managing import detachable, follow_to_the_end
    from regkit.launchers.attempt import report

    status = report(outcome)
    if not (wait and outcome.ending is None):
        return status
    with detachable(outcome.run.dir):
        return follow_to_the_end(outcome.run)


def _conclude_sweep(sweep: "SweepFolder", signal: int, wait: bool) -> int:
    from regkit.cli import tables
    from regkit.cli.managing import detachable
    from regkit.runs.attempts import exit_status
    from regkit.runs.text import show_path

    folder = shlex.quote(show_path(sweep.dir))
    runs = [point.run for point in sweep.points() if point.run]
    if active := [run for run in runs if run.status in ("queued", "running")]:
        jobs = {(record_of(run).job or "").partition("_")[0] for run in active}
        named = f" as job {', '.join(sorted(jobs - {''}))}" if jobs - {""} else ""
        print(f"{len(active)} points are submitted{named}.", flush=True)
        if not wait:
            print(f"To see how they do: regkit runs {folder}")
            return 0
        with detachable(sweep.dir):
            while active := [run for run in active if run.is_active()]:
                time.sleep(0.5)
    print(f"\n{tables.points(sweep)}")
    points = sweep.points()
    statuses = {point.status for point in points}
    if signal or ("stopped" in statuses and not sweep.record["trials"]):
        print(f"To continue: regkit resume {folder}")
    if signal:
        return 128 + signal
    if not statuses <= {"finished", "pruned", "stopped", "diverged"} or statuses == {"diverged"}:
        return 1
    stopped = [point.run for point in points if point.run and point.status == "stopped"]
    return max(map(exit_status, stopped), default=0)

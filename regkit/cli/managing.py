"""The commands that look into a run, or stop it. Only `replay` and `log` import torch."""

import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from regkit.cli.app import Overrides, Plugins, RunPath, app, reporting
from regkit.registry.errors import UserError
from regkit.runs.folder import record_of

if TYPE_CHECKING:
    from regkit.runs.folder import RunFolder


@app.command()
def logs(
    run: RunPath,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the run is over.")] = False,
    rank: Annotated[int | None, typer.Option(min=0, metavar="N", help="That rank's log.")] = None,
) -> None:
    """Print a run's log."""
    with reporting():
        from regkit.runs import following
        from regkit.runs.folder import RunFolder
        from regkit.runs.text import printable

        folder = RunFolder(run)
        log = following.log_of(folder, rank)
        for line in following.read(folder, log, follow=follow):
            print(printable(line), flush=follow)
        if not log.exists():
            raise UserError(f"{run} has no log yet: it is {folder.status}.")


@app.command()
def log(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run, a sweep or a study.")],
    to: Annotated[
        str, typer.Option(metavar="LOGGER", help="Such as wandb, mlflow or tensorboard.")
    ],
    overrides: Overrides = None,
    plugin: Plugins = None,
) -> None:
    """Send the metrics of runs that have ended to a tracker."""
    with reporting():
        from regkit.cli import catalog
        from regkit.runs.text import printable, show_path
        from regkit.tools.sending import send

        catalog.load(plugin or [])
        for sent, rows in send(run, to, overrides or ()):
            what = "still active, so it is left out" if rows is None else f"{rows:,} rows"
            print(printable(f"{show_path(sent.dir)}: {what}"), flush=True)


@app.command()
def cancel(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run, a sweep or a study.")],
    timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for its end.")
    ] = 120,
) -> None:
    """Make a run, a sweep or a study save and stop."""
    with reporting():
        from regkit.runtime import cancel

        stopped, has_ended = cancel.cancel(run, timeout)
        if not has_ended:
            sys.exit(f"{run} has been asked to stop, and will once its step is done and saved.")
        if not stopped:
            print(f"Nothing is queued or running in {run}.")
        elif len(stopped) == 1:
            print(f"{run} is {stopped[0].status}, at step {stopped[0].step}.")
        else:
            print(f"Stopped {len(stopped)} runs.")


@contextmanager
def detachable(folder: Path) -> Iterator[None]:
    """Let Ctrl-C end the wait and leave the job running."""
    from regkit.runs.text import show_path

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        yield
    except KeyboardInterrupt:
        print(f"\nIt goes on. To stop it: regkit cancel {shlex.quote(show_path(folder))}")
        raise


def follow_to_the_end(run: "RunFolder") -> int:
    """Print a submitted run's log, and return the exit status that it would have had here."""
    from regkit.runs import attempts, following
    from regkit.runs.text import printable

    log, start = following.log_of(run, None), record_of(run).output_offset
    for line in following.read(run, log, follow=True, start=start):
        print(printable(line), flush=True)
    if run.status == "dead":
        print("The job has ended without the run recording why. See the log.", file=sys.stderr)
    return attempts.exit_status(run)


@app.command()
def replay(
    run: RunPath,
    step: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="By default, the step that failed.")
    ] = None,
    debug: Annotated[
        bool, typer.Option("--debug", help="Open the debugger in that step, and at its failure.")
    ] = False,
) -> None:
    """Repeat one step in one process. The run is not changed."""
    with reporting():
        from regkit.runtime import signals
        from regkit.tools import replay

        signals.listener.owns_process = True
        step, ending, verdict, differs = replay.replay(run, step, debug)
        if ending.exit_status:
            print(f"\n{ending}", file=sys.stderr)
        else:
            print(f"Step {step} ran without a failure.")
        if verdict:
            print(verdict)
        sys.exit(ending.exit_status or int(differs))


@app.command()
def attach(run: RunPath) -> None:
    """Reach a debugger that waits without a terminal, on any node."""
    with reporting():
        from regkit.debug import remote
        from regkit.debug.shared_folder import SharedFolder
        from regkit.runs.folder import RunFolder

        shared = SharedFolder(run.expanduser().resolve())
        is_script = shared.dir.exists() and not (shared.parent / "run.json").exists()
        remote.attach(
            shared, (lambda: bool(shared.waiting())) if is_script else RunFolder(run).is_active
        )

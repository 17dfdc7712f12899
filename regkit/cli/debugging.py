"""The commands that look inside a run's processes."""

import sys
from typing import Annotated

import typer

from regkit.cli.app import RunPath, app, reporting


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
        step, ending = replay.replay(run, step, debug)
        if ending.exit_status:
            print(f"\n{ending}", file=sys.stderr)
        else:
            print(f"Step {step} ran without a failure.")
        sys.exit(ending.exit_status)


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

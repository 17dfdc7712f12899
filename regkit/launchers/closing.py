"""The last words of a run."""

import shlex
import sys
from pathlib import Path

from regkit.components.loggers.console import show_number
from regkit.config.interpolation import redact
from regkit.launchers.attempt import Outcome


def report(outcome: Outcome) -> int:
    """Say how it ended, on the one process whose turn that is. Returns the exit status."""
    run, ending = outcome.run, outcome.ending
    if outcome.is_mine_to_report:
        inside = run.dir.is_relative_to(Path.cwd())
        folder = str(run.dir.relative_to(Path.cwd()) if inside else run.dir)
        if ending is None:
            print(f"Submitted.\nRun folder: {folder}")
        elif ending.status == "failed":
            print(f"Run folder: {folder}\n\n{redact(str(ending))}", file=sys.stderr)
        elif ending.status == "stopped":
            saved = run.read_record().get("checkpoint")
            print(
                f"{ending} at step {run.step}; "
                + (
                    f"the last checkpoint is step {saved}."
                    if saved
                    else "there is no checkpoint yet."
                )
            )
            print(f"To continue: regkit resume {shlex.quote(folder)}")
        else:
            print(
                f"{'Already finished' if outcome.was_finished else 'Finished'} at step {run.step}."
            )
            for name, value in run.summary.items():
                if not name.startswith(("parameters/", "lr", "epoch")):
                    print(f"  {name}: {show_number(value) if type(value) is float else value}")
            print(f"Run folder: {folder}")
        sys.stdout.flush()
    return ending.exit_status if ending else 0

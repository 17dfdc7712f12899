"""The last words of a run."""

import shlex
import sys

from regkit.config.secrets import redact
from regkit.launchers.attempt import Outcome
from regkit.runs.following import log_of
from regkit.runs.text import cell, headline, printable, show_path


def report(outcome: Outcome) -> int:
    """Say how it ended, on the one process whose turn that is. Returns the exit status."""
    run, ending = outcome.run, outcome.ending
    if outcome.is_mine_to_report:
        folder, record = printable(show_path(run.dir)), run.read_record()
        if ending is None and record.get("job"):
            print(f"Submitted job {record['job']}.\nLog: {printable(show_path(log_of(run, None)))}")
            print(f"Run folder: {folder}")
        elif ending is None:
            print(f"Submitted.\nRun folder: {folder}")
        elif ending.status == "failed":
            print(f"Run folder: {folder}\n\n{redact(str(ending))}", file=sys.stderr)
        elif ending.status == "stopped":
            saved = record.get("checkpoint")
            print(
                f"{ending} at step {run.step}; "
                + (
                    f"the last checkpoint is step {saved}."
                    if saved
                    else "there is no checkpoint yet."
                )
            )
            if record.get("requeued"):
                print(f"Job {record['job']} is requeued, and will go on from there.")
            elif record["status"] == "stopped" and not record["attempts"][-1].get("regroups"):
                print(f"To continue: regkit resume {shlex.quote(folder)}")
            else:
                print("The other nodes go on.")
        else:
            print(
                f"{'Already finished' if outcome.was_finished else 'Finished'} at step {run.step}."
            )
            unwanted = ("parameters/", "lr", "epoch", "time/")
            shown, note = headline(
                {n: v for n, v in run.summary.items() if not n.startswith(unwanted)}
            )
            for line in [*(f"{cell(name)}: {cell(value)}" for name, value in shown.items()), *note]:
                print(f"  {line}")
            print(f"Run folder: {folder}")
        sys.stdout.flush()
    return ending.exit_status if ending else 0

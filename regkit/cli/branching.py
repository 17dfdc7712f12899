"""The commands that start from a run's checkpoint."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from regkit.cli.app import Force, Overrides, RunPath, app, reporting
from regkit.cli.launching import Wait, _conclude
from regkit.registry.errors import UserError


@app.command()
def fork(
    run: RunPath,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The new run's folder. Safe to repeat.")],
    overrides: Overrides = None,
    step: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The checkpoint. Default: the newest.")
    ] = None,
    current_code: Annotated[
        bool, typer.Option("--current-code", help="Use today's code, not the code as launched.")
    ] = False,
    wait: Wait = False,
) -> None:
    """Start a new run from a checkpoint of another, which is not changed."""
    with reporting(launches=True):
        from regkit.lifecycle import start

        sys.exit(_conclude(start.fork(run, overrides or (), step, out, current_code), wait))


@app.command()
def predict(
    run: RunPath,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="A .csv, .jsonl, .npz or .safetensors file.")
    ],
    overrides: Overrides = None,
    input: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="A file or folder to read. Default: data.test, or data.val."
        ),
    ] = None,
    checkpoint: Annotated[
        str | None,
        typer.Option(metavar="final|best|STEP", help="The weights. Default: trainer.test_on."),
    ] = None,
    force: Force = False,
) -> None:
    """Write a run's prediction for each sample of a dataset."""
    with reporting(launches=True):
        from regkit.config.secrets import redact
        from regkit.lifecycle import start
        from regkit.runs.text import printable, show_path

        if checkpoint not in (None, "final", "best") and not str(checkpoint).isdecimal():
            raise UserError(f"--checkpoint is final, best or a step, not '{checkpoint}'.")
        which = int(checkpoint) if checkpoint and checkpoint.isdecimal() else checkpoint
        outcome = start.predict(run, overrides or (), out, input, which, force)
        if outcome.ending is None:
            folder = show_path(outcome.run.dir)
            print(printable(f"Submitted. {out} appears when it is done. The log is in {folder}."))
        elif outcome.ending.exit_status and outcome.is_mine_to_report:
            print(f"{redact(str(outcome.ending))}\nNothing was written.", file=sys.stderr)
        sys.exit(outcome.ending.exit_status if outcome.ending else 0)

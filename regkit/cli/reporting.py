"""The command that writes a report. It imports no torch."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from regkit.cli.app import app, reporting


@app.command()
def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Runs, sweeps, or folders of runs.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The HTML file to write.")] = Path(
        "report.html"
    ),
) -> None:
    """Write one HTML page that compares runs, and opens with no network."""
    with reporting():
        from regkit.runs.text import printable
        from regkit.tools.report import gathering, page

        out = out.expanduser()
        page.check_target(out)
        contents = gathering.gather(runs)
        page.write(contents, out)
        of_runs = [f"{run.label}: {text}" for run in contents.runs for text in run.damage]
        for text in [*contents.damage, *of_runs]:
            print(printable(text), file=sys.stderr)
        count, size = len(contents.runs), out.stat().st_size / 2**20
        print(printable(f"Wrote {out}: {count} run{'s' * (count != 1)}, {size:.1f} MiB."))

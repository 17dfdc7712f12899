"""The commands that examine an experiment or a part."""

import sys
import textwrap
from contextlib import ExitStack
from typing import Annotated

import typer

from regkit.cli.app import Experiment, Overrides, Plugins, app, reporting


def _builtins() -> ExitStack:
    """A plugin may use them as it is imported."""
    from regkit.debug.installing import install_builtins

    return install_builtins()


@app.command()
def check(experiment: Experiment, overrides: Overrides = None) -> None:
    """Report every mistake, or print the resolved config."""
    with reporting(), _builtins():
        from regkit.kinds.plan import check_experiment

        print(check_experiment(experiment, overrides or ()).to_yaml(), end="")


@app.command()
def verify(
    experiment: Experiment,
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(min=2, help="How many steps to compare.")] = 6,
) -> None:
    """Prove that stops, workers and processes change nothing."""
    with reporting(launches=True):
        from regkit.launchers import verify

        verdicts = set()
        try:
            for finding in verify.verify(experiment, overrides or (), steps):
                detail = textwrap.indent(finding.detail, " " * 9)
                print(f"{finding.verdict:9}{finding.comparison}\n{detail}", flush=True)
                verdicts.add(finding.verdict)
        except verify.RunFailedError as error:
            sys.exit(str(error))
        sys.exit(int("differs" in verdicts))


@app.command("list")
def list_parts(
    kind: Annotated[str | None, typer.Argument(metavar="[KIND]", help="Such as model.")] = None,
    plugin: Plugins = None,
) -> None:
    """Show what is registered."""
    with reporting(), _builtins():
        from regkit.cli import catalog

        catalog.load(plugin or [])
        print(catalog.listing(kind))


@app.command("describe")
def describe_part(
    kind: Annotated[str, typer.Argument(metavar="KIND")],
    name: Annotated[str, typer.Argument(metavar="NAME")],
    plugin: Plugins = None,
) -> None:
    """Show a part's arguments, defaults, docstring and source."""
    with reporting(), _builtins():
        from regkit.cli import catalog

        catalog.load(plugin or [])
        print(catalog.description(kind, name))

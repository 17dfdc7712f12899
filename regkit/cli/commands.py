"""The commands. Each imports what it needs, so that `--help` answers at once."""

import os
import signal
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from regkit.registry.errors import UserError, describe, user_traceback

app = typer.Typer(
    help="Runs PyTorch experiments that are written down, not scripted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Experiment = Annotated[
    str,
    typer.Argument(
        metavar="EXPERIMENT", help="A YAML file, or a name in ./experiments or among the shipped."
    ),
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, as in Hydra.")
]
Plugins = Annotated[
    list[str] | None,
    typer.Option("--plugin", "-p", help="A plugin, or an experiment whose plugins, to load first."),
]


@contextmanager
def _reporting(*, launches: bool = False) -> Iterator[None]:
    try:
        with _ready_to_launch() if launches else nullcontext():
            from regkit.runtime import logs

            with logs.to_terminal():
                yield
    except UserError as error:
        from regkit.config.interpolation import redact

        if not getattr(error, "was_shown", False):
            print(redact(describe(error)), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        raise
    except Exception as error:
        print(user_traceback(error), file=sys.stderr)
        sys.exit(1)


@contextmanager
def _ready_to_launch() -> Iterator[None]:
    from regkit.launchers import nursery
    from regkit.runtime import signals, world

    signals.listener.owns_process = True
    if "TORCHELASTIC_RUN_ID" in os.environ:  # if torchrun dies, save and go with it
        signals.die_with_parent(os.getppid(), signal.SIGTERM)
    with nullcontext() if world.current().size > 1 else nursery.forked_early():
        yield


@app.command()
def run(
    experiment: Experiment,
    overrides: Overrides = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run folder. Safe to repeat. Default: runs/NAME/ID."),
    ] = None,
) -> None:
    """Check an experiment, then run it."""
    with _reporting(launches=True):
        from regkit.launchers.closing import report
        from regkit.launchers.start import start

        sys.exit(report(start(experiment, overrides or (), out)))


@app.command()
def check(experiment: Experiment, overrides: Overrides = None) -> None:
    """Report every mistake, or print the resolved config."""
    with _reporting():
        from regkit.kinds.plan import check_experiment

        print(check_experiment(experiment, overrides or ()).to_yaml(), end="")


@app.command()
def resume(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")],
    overrides: Overrides = None,
    current_code: Annotated[
        bool, typer.Option("--current-code", help="Use today's code, not the code as launched.")
    ] = False,
) -> None:
    """Continue a run from its folder alone."""
    with _reporting(launches=True):
        from regkit.launchers import closing, start

        sys.exit(closing.report(start.resume(run, overrides or (), current_code)))


@app.command()
def verify(
    experiment: Experiment,
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(min=2, help="How many steps to compare.")] = 6,
) -> None:
    """Prove that stops, workers and processes change nothing."""
    with _reporting(launches=True):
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
    with _reporting():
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
    with _reporting():
        from regkit.cli import catalog

        catalog.load(plugin or [])
        print(catalog.description(kind, name))

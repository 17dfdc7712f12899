"""The Typer app and shared options. Commands import lazily, so `--help` is quick."""

import glob
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from regkit.config.secrets import redact
from regkit.registry.errors import UserError, describe, user_traceback

app = typer.Typer(
    help="Runs PyTorch experiments that are written down, not scripted.",
    no_args_is_help=True,
    add_completion=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"regkit {version('regkit')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _experiments(incomplete: str) -> list[str]:
    from regkit.config.locations import SHIPPED, SUFFIXES, yaml_names

    paths = glob.glob(f"{glob.escape(incomplete)}*")
    folders = [f"{path}/" for path in paths if os.path.isdir(path)]
    files = [path for path in paths if path.endswith(SUFFIXES) and not os.path.isdir(path)]
    names = [*yaml_names(Path("experiments")), *yaml_names(SHIPPED / "experiments")]
    return sorted({each for each in (*folders, *files, *names) if each.startswith(incomplete)})


Experiment = Annotated[
    str,
    typer.Argument(
        metavar="EXPERIMENT",
        help="A YAML file, or a name in ./experiments or among the shipped.",
        autocompletion=_experiments,
    ),
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, as in Hydra.")
]
Force = Annotated[
    bool, typer.Option("--force", help="Replace a file that this command did not write.")
]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Plugins = Annotated[
    list[str] | None,
    typer.Option(
        "--plugin",
        "-p",
        metavar="FILE",
        help="A plugin, or an experiment whose plugins, to load first.",
    ),
]


@contextmanager
def reporting(*, launches: bool = False) -> Iterator[None]:
    try:
        with _ready_to_launch() if launches else nullcontext():
            from regkit.runtime import logs

            with logs.to_terminal():
                yield
    except UserError as error:
        if not getattr(error, "was_shown", False):
            print(redact(describe(error)), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        raise
    except Exception as error:
        print(redact(user_traceback(error)), file=sys.stderr)
        sys.exit(1)


@contextmanager
def _ready_to_launch() -> Iterator[None]:
    from regkit.launchers import forkserver
    from regkit.runtime import signals, world

    signals.listener.owns_process = True
    if "TORCHELASTIC_RUN_ID" in os.environ:  # if torchrun dies, save and go with it
        signals.die_with_parent(os.getppid(), signal.SIGTERM)
    with nullcontext() if world.current().size > 1 else forkserver.forked_early():
        from regkit.debug.installing import install_builtins

        with install_builtins():
            yield

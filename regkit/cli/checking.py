"""The commands that examine an experiment or a part."""

import enum
import json
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from regkit.cli.app import Experiment, Overrides, Plugins, app, reporting

DeviceKind = enum.StrEnum("DeviceKind", "auto cpu cuda mps xpu")


@contextmanager
def _loading_plugins() -> Iterator[None]:
    """Let plugins use regkit's builtins while they are imported, and forbid starting CUDA."""
    from regkit.debug.installing import install_builtins
    from regkit.runtime.cuda_guard import cuda_forbidden

    with install_builtins(), cuda_forbidden():
        yield


@app.command()
def check(
    experiment: Experiment,
    overrides: Overrides = None,
    build: Annotated[
        bool,
        typer.Option(
            "--build",
            help="Also build the data and model, and take a step on fake tensors. Needs no GPU.",
        ),
    ] = False,
) -> None:
    """Report every mistake, or print the resolved config."""
    with reporting(), _loading_plugins():
        from regkit.kinds.plan import check_experiment

        if not build:
            plan = check_experiment(experiment, overrides or ())
            plan.refuse_ignored()
            print(plan.to_yaml(), end="")
            return
        from regkit.config.secrets import redact
        from regkit.tools.build_check.check import check_build
        from regkit.tools.build_check.report import report

        findings = check_build(experiment, overrides or ())
        print(f"{findings.plan.to_yaml()}\n{redact(report(findings))}")


@app.command()
def verify(
    experiment: Experiment,
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(min=2, metavar="N", help="How many steps to compare.")] = 6,
) -> None:
    """Test that repeats, stops, workers, evaluations and processes change nothing."""
    with reporting(launches=True), _loading_plugins():
        from regkit.tools import verify

        verdicts = set()
        try:
            for finding in verify.verify(experiment, overrides or (), steps):
                detail = textwrap.indent(finding.detail, " " * 9)
                print(f"{finding.verdict:9}{finding.comparison}\n{detail}", flush=True)
                verdicts.add(finding.verdict)
        except verify.RunFailedError as error:
            sys.exit(str(error))
        sys.exit(int("differs" in verdicts))


@app.command()
def selftest(
    device: Annotated[
        DeviceKind, typer.Option(metavar="KIND", help=f"One of {', '.join(DeviceKind)}.")
    ] = DeviceKind["auto"],
    folder: Annotated[
        Path, typer.Option("--dir", metavar="DIR", help="Where its runs are written meanwhile.")
    ] = Path(),
) -> None:
    """Test regkit on this machine's devices, or on all tasks of srun. Exits 1 on a failure."""
    with reporting(launches=True):
        from regkit.tools.selftest import checks

        sys.exit(int(not checks.selftest(device.value, folder)))


@app.command()
def schema(
    experiment: Annotated[
        str | None,
        typer.Argument(metavar="[EXPERIMENT]", help="Add the parts that this experiment loads."),
    ] = None,
    study: Annotated[bool, typer.Option("--study", help="Of study files instead.")] = False,
    plugin: Plugins = None,
) -> None:
    """Print a JSON Schema of experiments, for an editor."""
    with reporting():
        print(schema_text(experiment, study, plugin or []), end="")


def schema_text(experiment: str | None, study: bool = False, plugins: Sequence[str] = ()) -> str:
    with _loading_plugins(), redirect_stdout(sys.stderr):  # a plugin may print
        from regkit.cli import catalog
        from regkit.kinds.plan import raise_problems, with_plugins
        from regkit.tools import json_schema

        catalog.load(list(plugins))
        tree = with_plugins(experiment) if experiment and not study else None
        if study or (tree and "stages" in tree.data):
            return json.dumps(json_schema.of_studies(), indent=1) + "\n"
        if tree:
            raise_problems(tree)
        return json.dumps(json_schema.of_experiments(tree), separators=(",", ":")) + "\n"


@app.command("list")
def list_parts(
    kind: Annotated[str | None, typer.Argument(metavar="[KIND]", help="Such as model.")] = None,
    plugin: Plugins = None,
) -> None:
    """Show what is registered."""
    with reporting(), _loading_plugins():
        from regkit.cli import catalog

        catalog.load(plugin or [])
        print(catalog.listing(kind))


@app.command("describe")
def describe_part(
    kind: Annotated[str, typer.Argument(metavar="KIND", help="Such as model.")],
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A part of that kind, such as gpt.")
    ] = None,
    plugin: Plugins = None,
) -> None:
    """Show a part's arguments and source, or what a kind of part implements."""
    with reporting(), _loading_plugins():
        from regkit.cli import catalog

        catalog.load(plugin or [])
        print(catalog.contract(kind) if name is None else catalog.description(kind, name))

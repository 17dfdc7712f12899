"""Writes the reference pages from regkit's signatures and docstrings. `make docs` runs it."""

import dataclasses
import inspect
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer
import yaml

from regkit.cli import program
from regkit.cli.catalog import arguments_of, show_default
from regkit.config.annotations import show_annotation
from regkit.config.component import rules_of
from regkit.config.locations import SHIPPED
from regkit.config.signatures import signature_of
from regkit.kinds.contracts import KINDS, Kind
from regkit.kinds.declarations import declared_in, members_of
from regkit.kinds.schema import ExperimentConfig
from regkit.registry.mixin import find_entry
from regkit.registry.names import display_name

NOTICE = "<!-- Written by `make docs` from the source. Edit the docstrings there. -->"


def table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(" ".join(c.split()).replace("|", r"\|") for c in cells) + " |"

    headings = list(headings)
    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, rows)])


def code(*texts: str) -> str:
    return ", ".join(f"`{text}`" for text in texts if text)


def default_cell(shown: str) -> str:
    return shown if shown in ("required", "from the run") else code(shown)


def sections(schema: Any, path: tuple[str, ...], shipped: dict[str, Any]) -> Iterator[str]:
    arguments, docs = signature_of(schema).arguments, declared_in(schema)
    inner = {
        n: a.annotation for n, a in arguments.items() if dataclasses.is_dataclass(a.annotation)
    }
    made = {f.name: f.default_factory for f in dataclasses.fields(schema)}
    rows = []
    for name in (name for name in arguments if name not in inner):
        default = made[name]() if callable(made[name]) else arguments[name].default  # type: ignore[operator]
        shown = show_default(shipped.get(name, default))
        key, annotation = ".".join([*path, name]), show_annotation(arguments[name].annotation)
        annotation = annotation.replace("Verbatim", "dict")
        rows.append((code(key), code(annotation), default_cell(shown), docs[name].doc))
    yield f"## {code('.'.join(path)) or 'Top level'}"
    yield inspect.cleandoc(schema.__doc__)
    yield table(["key", "type", "default", "meaning"], rows)
    for name, section in inner.items():
        yield from sections(section, (*path, name), shipped.get(name, {}))


def keys() -> Iterator[str]:
    yield "# Config keys"
    yield (
        "This page lists every key of an experiment. [Experiments](config.md) explains how to "
        "write one.\nTo see an experiment with all its defaults filled in, run:"
    )
    yield "```sh\nregkit check exp.yaml\n```"
    shipped = yaml.safe_load((SHIPPED / "conf/defaults.yaml").read_text("utf-8"))
    yield from sections(ExperimentConfig, (), shipped)


def parts() -> Iterator[str]:
    yield "# Built-in parts"
    yield (
        "This page lists the parts that come with regkit, with their arguments. The command line "
        "shows\nthe same for any part, yours included:"
    )
    yield "```sh\nregkit list dataset\nregkit describe dataset csv\n```"
    for kind in KINDS:
        found = {n: kind.get_value_from_registry(n) for n in sorted(kind.registered_names())}
        own = {n: each for n, each in found.items() if each.__module__.startswith("regkit.")}
        yield f"## {kind.__name__}"
        if extras := rules_of(kind).extras:
            yield f"Any {kind.__name__} also takes {code(*extras)}."
        if theirs := [name for name in found if name not in own]:
            yield f"These are torch's own, and take torch's arguments: {code(*theirs)}."
        for name, factory in own.items():
            aliases = find_entry(kind, name).aliases
            yield f"### {display_name(kind.__name__)} `{name}`"
            yield inspect.cleandoc(factory.__doc__) + f" Also named {code(*aliases)}." * bool(
                aliases
            )
            if rows := arguments_of(kind, factory):
                cells = ((code(n), code(t), default_cell(default)) for n, t, default in rows)
                yield table(["argument", "type", "default"], cells)


def contracts() -> Iterator[str]:
    yield "# Contracts"
    yield (
        "This page lists the methods and attributes that regkit looks for on each kind of part.\n"
        "[Your own parts](components.md) shows how to use them. The command line prints the same:"
    )
    yield "```sh\nregkit describe task\n```"
    common = members_of(Kind)
    yield "## Any part"
    yield table(["member", "meaning"], ((code(m.declaration), m.doc) for m in common.values()))
    for kind in KINDS:
        rules, lines = rules_of(kind), [inspect.cleandoc(kind.__doc__ or "")]
        if rules.methods:
            lines.append(f"It needs {' or '.join(map(code, rules.methods))}. The rest is optional.")
        if supplied := (*rules.supplied, *rules.offered):
            lines.append(f"regkit supplies the arguments with these names: {code(*supplied)}.")
        own = (member for name, member in members_of(kind).items() if name not in common)
        yield f"## {kind.__name__}"
        yield "\n".join(lines)
        yield table(["member", "meaning"], ((code(m.declaration), m.doc) for m in own))


def commands() -> Iterator[str]:
    yield "# Commands"
    yield "This page lists every command with its options, as its help does:"
    yield "```sh\nregkit sweep --help\n```"
    yield (
        "`regkit --version` prints the version. `regkit --install-completion` adds the completion "
        "of commands\nand experiment names to your shell. `--show-completion` prints its script."
    )
    main: Any = typer.main.get_command(program())
    for name, command in main.commands.items():
        rows = []
        for each in command.params:
            label, meaning = code(each.metavar or each.name.upper()), each.help or ""
            if each.param_type_name == "option":
                value = "" if each.is_flag else f" {each.metavar}"
                label = code(*(flag + value for flag in (*each.opts, *each.secondary_opts)))
                if not each.is_flag and each.default is not None:
                    meaning += f" Default: {code(str(each.default))}."
            rows.append((label, meaning + " Required." * each.required))
        yield f"## `regkit {name}`"
        yield inspect.cleandoc(command.help)
        yield table(["argument", "meaning"], rows)


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
    for page in (keys, parts, contracts, commands):
        text = "\n\n".join([NOTICE, *page()])
        (folder / f"{page.__name__}.md").write_text(f"{text}\n", "utf-8")

"""The text of `regkit list` and `regkit describe`."""

import inspect
import json
import shutil
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any

from regkit.config import scalars
from regkit.config.annotations import show_annotation
from regkit.config.component import rules_of
from regkit.config.locations import SHIPPED, SUFFIXES, yaml_names
from regkit.config.lookup import find_named
from regkit.config.signatures import REQUIRED, signature_of
from regkit.kinds.contracts import KINDS, Kind
from regkit.kinds.declarations import members_of
from regkit.registry import plugins
from regkit.registry.errors import PluginError, UserError
from regkit.registry.mixin import find_entry
from regkit.registry.names import display_name, lookup_key, suggest

_BY_NAME = {display_name(kind.__name__): kind for kind in KINDS}
_OTHER_SPELLINGS = {"init": "init-scheme", "data": "dataset"}


def load(sources: list[str]) -> None:
    for source in sources:
        if source.lower().endswith(SUFFIXES):
            from regkit.kinds.plan import load_plugins_of

            load_plugins_of(source)
        else:
            plugins.load_entry_points()
            plugins.load_plugin(plugins.locate(source, Path.cwd()))


def _kind(name: str) -> type[Kind]:
    wanted = lookup_key(_OTHER_SPELLINGS.get(name.lower(), name)).removesuffix("s")
    for shown, kind in _BY_NAME.items():
        if lookup_key(shown) == wanted:
            return kind
    raise UserError(f"There is no kind '{name}'. {suggest(name, _BY_NAME)}")


def listing(kind_name: str | None) -> str:
    width = shutil.get_terminal_size().columns
    if kind_name is None:
        rows = {name: sorted(kind.registered_names()) for name, kind in _BY_NAME.items()}
        rows["experiments"] = sorted(
            {*yaml_names(Path("experiments")), *yaml_names(SHIPPED / "experiments")}
        )
        return "\n".join(
            textwrap.fill(
                ", ".join(names) or "(none)",
                width,
                initial_indent=f"{label:13}",
                subsequent_indent=" " * 13,
                break_on_hyphens=False,
            )
            for label, names in rows.items()
        )
    kind = _kind(kind_name)
    labels = {}
    for name in sorted(kind.registered_names()):
        aliases = find_entry(kind, name).aliases
        labels[f"{name} ({', '.join(aliases)})" if aliases else name] = _first_line(kind, name)
    column = max(map(len, labels), default=0) + 2
    lines = (
        label.ljust(column) + textwrap.shorten(text, max(20, width - column), placeholder=" ...")
        for label, text in labels.items()
    )
    return "\n".join(line.rstrip() for line in lines) or f"No {kind.__name__} is registered."


def _docstring(factory: Any) -> str:
    return inspect.cleandoc(factory.__doc__ or "")


def _first_line(kind: type[Kind], name: str) -> str:
    try:
        return _docstring(kind.get_value_from_registry(name)).partition("\n\n")[0]
    except PluginError as error:
        return f"Cannot be imported: {str(error).splitlines()[-1]}"


def contract(kind_name: str) -> str:
    kind = _kind(kind_name)
    rules, width = rules_of(kind), min(100, shutil.get_terminal_size().columns)
    parts = [f"regkit.{kind.__name__}: {_docstring(kind)}"]
    if rules.methods:
        parts[0] += f"\nIt needs: {' or '.join(rules.methods)}. The rest is optional."
    if supplied := (*rules.supplied, *rules.offered):
        parts[0] += f"\nArguments that regkit supplies by name: {', '.join(supplied)}."
    for member in members_of(kind).values():
        doc = textwrap.fill(" ".join(member.doc.split()), width - 4)
        parts.append(f"{member.declaration}\n{textwrap.indent(doc, '    ')}")
    return "\n\n".join(parts)


def arguments_of(kind: type[Kind], factory: Any) -> list[tuple[str, str, str]]:
    """Return the name, type and default of each argument that a config can set."""
    rules, signature = rules_of(kind), signature_of(factory)
    rows = []
    for each in list(signature.arguments.values())[rules.takes_first :]:
        if each.name not in rules.supplied:
            default = "from the run" if each.name in rules.offered else show_default(each.default)
            rows.append((each.name, show_annotation(each.annotation), default))
    if signature.others is not None:
        rows.append(("(any other)", show_annotation(signature.others), ""))
    return rows


def description(kind_name: str, name: str) -> str:
    kind = _kind(kind_name)
    name, factory = find_named(kind, name, Path.cwd())
    rows = arguments_of(kind, factory)
    rows += [
        (key, show_annotation(each), "optional") for key, each in rules_of(kind).extras.items()
    ]
    widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 2)]
    table = [
        f"  {a:{widths[0]}}  {default:{widths[1]}}  {annotation}" for a, annotation, default in rows
    ]
    arguments = "\n".join(["Arguments (name, default, type):", *table]) if rows else "No arguments."
    parts = [f"{kind.__name__} {name}\nSource: {_source(factory)}", arguments, _docstring(factory)]
    return "\n\n".join(filter(None, parts))


def show_default(default: Any) -> str:
    if default is REQUIRED:
        return "required"
    try:
        plain = scalars.to_plain(default)
    except scalars.NotPlainError:
        return str(getattr(default, "__name__", default))
    return plain if plain and isinstance(plain, str) else json.dumps(plain)


def _source(factory: Any) -> str:
    # A class that has renamed its module is still found by its constructor.
    for each in (factory, factory.__init__):
        with suppress(OSError, TypeError):
            return f"{inspect.getsourcefile(each)}:{inspect.getsourcelines(each)[1]}"
    return str(getattr(factory, "__module__", factory))

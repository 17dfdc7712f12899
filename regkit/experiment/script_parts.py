"""Notices edits to the parts that a script or a notebook defines, whose source is not in code/."""

import sys
from collections.abc import Iterator
from typing import Any

from regkit.config import live
from regkit.config.component import Component, nested
from regkit.config.problems import dotted
from regkit.kinds.plan import Plan
from regkit.registry.definitions import fingerprint, variables_of
from regkit.registry.errors import UserError
from regkit.runs.folder import RunFolder
from regkit.runs.text import show_path

_KEY = "script_parts"
_DO_NOT_AFFECT_THE_RESULT = ("launcher", "loggers", "profiler")


def record_fingerprints(record: dict[str, Any], plan: Plan) -> None:
    """Put the fingerprints of the plan's script parts into the contents of a run.json."""
    record.pop(_KEY, None)
    registered = {part.key for part in plan.defined_in_script()}
    in_script = [
        part
        for part in _parts_in(plan.parts)
        if part.key in registered or live.is_live(part.name) or "__main__:" in str(part.name)
    ]
    if not in_script:
        return
    # Stored, because a hook may assign what the model reads, and `load_model` builds no hooks.
    variables = variables_of(map(_definition_of, [*in_script, *_observers_in(plan)]))
    found = {_label(part): fingerprint(_definition_of(part), variables) for part in in_script}
    if fingerprints := {label: value for label, value in found.items() if value}:
        entry = {"fingerprints": fingerprints, "variables": sorted(variables)}
        record[_KEY] = {sys.implementation.cache_tag: entry}  # each Python has its own bytecode


def refuse_edited_parts(run: RunFolder, parts: dict[str, Any]) -> None:
    """Refuse if one of `parts` is not defined as it was when the run was trained."""
    record = run.read_record()
    stored = record.get(_KEY, {}).get(sys.implementation.cache_tag)
    starts_over = record["status"] != "finished" and record.get("checkpoint") is None
    if stored is None or starts_over:
        return
    for part in _parts_in(parts):
        definition, expected = _definition_of(part), stored["fingerprints"].get(_label(part))
        if expected and fingerprint(definition, stored["variables"]) != expected:
            name, folder = getattr(definition, "__name__", part.name), show_path(run.dir)
            raise UserError(
                f"{dotted(part.key)}: {name}, or a function or constant that it uses, has changed "
                f"since {folder} was trained. It was defined in a script or a notebook, so the run "
                "has no copy of it. Restore that definition, or train the new one with another "
                "`out`."
            )


def _parts_in(parts: dict[str, Any]) -> Iterator[Component]:
    for part in nested(parts):
        if isinstance(part, Component) and part.key[0] not in _DO_NOT_AFFECT_THE_RESULT:
            yield part


def _observers_in(plan: Plan) -> list[Component]:
    return [part for part in plan.components() if part.key[0] in _DO_NOT_AFFECT_THE_RESULT]


def _label(part: Component) -> str:
    """Return the part's kind and name. Its key would not do, as `predict` may move a dataset."""
    return f"{part.kind.__name__} {part.name}" if part.kind else str(part.name)


def _definition_of(part: Component) -> object:
    if not (part.name and live.is_live(part.name)):
        return part.factory
    value = live.find(part.name)
    return value if live.is_constructor(value) else type(value)

"""Notices edits to the parts that a script or a notebook defines, whose source is not in code/."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from regkit.config import live
from regkit.config.component import Component, nested
from regkit.config.problems import dotted
from regkit.kinds.plan import Plan
from regkit.registry.definitions import differs, fingerprints
from regkit.registry.errors import UserError
from regkit.runs.durable import StorageError
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.run_json import RunJson
from regkit.runs.text import show_path

_KEY = "script_parts"
_DO_NOT_AFFECT_THE_RESULT = ("launcher", "loggers", "profiler")
_variables: set[str] = set()
"""The variables that earlier runs of this process changed, such as caches that they filled."""


def record_fingerprints(record: dict[str, Any], plan: Plan) -> None:
    """Put the fingerprints of the plan's script parts into the contents of a run.json."""
    earlier = record.get(_KEY, {}).get(sys.implementation.cache_tag, {})
    registered = {part.key for part in plan.defined_in_script()}
    found: dict[str, dict[str, str | None]] = {}
    for part in _parts_in(plan.parts):
        if part.key in registered or live.is_live(part.name) or "__main__:" in str(part.name):
            exempt = {n for n, old in earlier.get(_label(part), {}).items() if old is None}
            exempt |= _variables
            now = _fingerprints_of(part)
            found[_label(part)] = {n: None if n in exempt else d for n, (_, d) in now.items()}
    record.pop(_KEY, None)
    if any(found.values()):
        record[_KEY] = {sys.implementation.cache_tag: found}  # each Python has its own bytecode


def exempt_what_has_changed(run: RunFolder, plan: Plan) -> None:
    """Stop comparing the values that this attempt changed, such as a counter. Call at its end."""
    by_python = record_of(run).script_parts
    if not (by_label := by_python.get(sys.implementation.cache_tag)):
        return
    for part in _parts_in(plan.parts):
        if stored := by_label.get(_label(part)):
            now = _fingerprints_of(part)
            changed = _changed(stored, now)
            stored |= dict.fromkeys(changed)
            _variables.update(changed, now.keys() - stored.keys())
    with suppress(StorageError):
        RunJson(run.dir).set_script_parts(by_python)


def refuse_edited_parts(run: RunFolder, parts: dict[str, Any]) -> None:
    """Refuse if one of `parts` is not defined as it was when the run was trained."""
    if (record := record_of(run)).starts_over:
        return
    by_label = record.script_parts.get(sys.implementation.cache_tag, {})
    for part in _parts_in(parts):
        definition, stored = _definition_of(part), by_label.get(_label(part))
        if stored and (changed := _changed(stored, now := _fingerprints_of(part))):
            names = [now[each][0] for each in changed if each in now] or ["a name is gone"]
            name, folder = getattr(definition, "__name__", part.name), show_path(run.dir)
            raise UserError(
                f"{dotted(part.key)}: {name}, or a function or constant that it uses, has changed "
                f"since {folder} was trained: {', '.join(names[:3])}. It was defined in a script "
                "or a notebook, so the run has no copy of it. Restore that definition, or train "
                "the new one with another `out`."
            )


def _fingerprints_of(part: Component) -> dict[str, tuple[str, str]]:
    """Return each (name, digest) pair under a hash of the name, as a dict's key may be private."""
    found = fingerprints(_definition_of(part)).items()
    return {hashlib.sha256(ascii(pair[0]).encode()).hexdigest()[:10]: pair for pair in found}


def _changed(stored: dict[str, str | None], now: dict[str, tuple[str, str]]) -> list[str]:
    return [key for key, old in stored.items() if differs(old, now[key][1] if key in now else None)]


def _parts_in(parts: dict[str, Any]) -> Iterator[Component]:
    for part in nested(parts):
        if isinstance(part, Component) and part.key[0] not in _DO_NOT_AFFECT_THE_RESULT:
            yield part


def _label(part: Component) -> str:
    """Return the part's kind and name. Its key would not do, as `predict` may move a dataset."""
    return f"{part.kind.__name__} {part.name}" if part.kind else str(part.name)


def _definition_of(part: Component) -> object:
    if not (part.name and live.is_live(part.name)):
        return part.factory
    value = live.find(part.name)
    return value if live.is_constructor(value) else type(value)

"""Finds what an experiment sets or declares, and regkit would ignore."""

import re
from collections.abc import Iterator
from typing import Any

from regkit.config.component import Component, FromData, nested
from regkit.config.locations import SHIPPED
from regkit.config.problems import Key, Origin, Problem, dotted
from regkit.config.signatures import signature_of
from regkit.config.tree import Tree, walk
from regkit.kinds.contracts import KINDS, Job
from regkit.kinds.cross_checks import takes_steps
from regkit.kinds.declarations import misspellings, names_read_by
from regkit.registry.errors import UserError

_DEFAULTS = {"optimizer": "adamw", "scheduler": "constant"}


def interpolated_keys(tree: Tree) -> set[str]:
    """Return the keys that other sections read through `${...}`, before those are resolved."""
    return {
        found
        for key, value in walk(tree.data)
        if isinstance(value, str)
        for found in re.findall(r"\$\{\s*\.*([\w.]+)", value)
        if found.partition(".")[0] != key[0]
    }


def unread_keys(parts: dict[str, Any], tree: Tree, interpolated: set[str]) -> Iterator[Problem]:
    """Yield a problem for each part that the user has set, and the job never gets."""
    job = parts["job"]
    read = set(signature_of(job.factory).arguments)
    if "run" in read and "config" in (names := names_read_by(job.factory)):
        read |= names  # as in run.config["model"]
    read |= {"optimizer"} if "scheduler" in read else set()
    read |= {"model"} if "optimizer" in read else set()
    read |= {"init"} if "model" in read else set()
    if "loop" in read and not takes_steps(job):  # a score does not depend on these
        read |= {"optimizer", "scheduler"}
    for name in ("model", "init", "task", "optimizer", "scheduler"):
        if name in read or not parts[name] or _asks_for_nothing(name, parts[name], tree):
            continue
        given = [
            key
            for key, value in walk(tree.get((name,)), (name,))
            if not isinstance(value, dict | list) and _is_meant_for(job, tree.origin(key), tree)
        ]
        used = [key for key in given if _is_interpolated(key, interpolated)]
        if unread := [k for k in given if k not in used and not (used and k[-1] == "_name_")]:
            argument = "model" if name == "init" else name
            yield Problem(
                (name,),
                f"The job '{job.name}' has no argument `{argument}`, so this would have no effect. "
                f"Give the job that argument, or leave this out: '~{name}'",
                tree.origin(unread[-1]),
            )


def filled_in_variables(
    parts: dict[str, Any], tree: Tree, interpolated: set[str]
) -> Iterator[Problem]:
    """Yield a problem for each override of a variable in a run's config.yaml, which uses none."""
    own = (each for each in tree.origins.values() if not each.is_override)
    overridden = [k for k, each in tree.origins.items() if k[:1] == ("vars",) and each.is_override]
    is_stored = overridden and any(
        each.label.partition(":")[0].endswith("config.yaml") and (each.folder / "run.json").exists()
        for each in own
    )
    for key in (
        overridden if is_stored and "vars" not in names_read_by(parts["job"].factory) else ()
    ):
        if key[1:] and not _is_interpolated(key, interpolated):
            message = "A run's variables were filled in at launch, so this would have no effect."
            fix = "Override the keys that use it, or give the experiment's own file."
            yield Problem(key, f"{message} {fix}", tree.origin(key))


def _is_interpolated(key: Key, interpolated: set[str]) -> bool:
    return any(dotted(key[:length]) in interpolated for length in range(1, len(key) + 1))


def _asks_for_nothing(name: str, part: Any, tree: Tree) -> bool:
    """Return whether this is a constant rate, or the default optimizer as config.yaml has it."""
    if not isinstance(part, Component) or part.name != _DEFAULTS.get(name):
        return False
    arguments = signature_of(part.factory).arguments
    is_spelled_out = name == "scheduler" or all(
        each in tree.get((name,)) for each in part.arguments
    )
    is_default = all(
        n in arguments and v == arguments[n].default for n, v in part.arguments.items()
    )
    return is_spelled_out and is_default and not any(part.extras.values())


def _is_meant_for(job: Component, origin: Origin, tree: Tree) -> bool:
    """Return whether a key from `origin` was written for this job.

    A job without steps is often given a training run's file, whose keys are not meant for it.
    """
    if origin.is_override:
        return True
    if origin.folder == SHIPPED / "conf" or (origin.folder / "run.json").exists():
        return False
    if "loop" in signature_of(job.factory).arguments:
        return takes_steps(job)
    return origin.label.partition(":")[0] == tree.origin(("job",)).label.partition(":")[0]


def misspelled_members(parts: dict[str, Any], tree: Tree) -> Iterator[Problem]:
    """Yield a problem for each member of a part that only resembles one that regkit looks for."""
    read = _names_read(parts)
    for part in nested(parts):
        if isinstance(part, Component) and part.kind in KINDS:
            for message in misspellings(part.kind, part.factory, read):
                yield Problem(part.key, message, tree.origin(part.key))


def refuse_misspelled_result(part: Component, made: Any, parts: dict[str, Any]) -> None:
    """Refuse a misspelled member of a function's result, whose class the check cannot know."""
    if part.kind in KINDS and part.kind is not Job and type(made) is not part.factory:
        read = _names_read(parts) | names_read_by(type(made))
        for message in misspellings(part.kind, type(made), read):
            raise UserError(f"{dotted(part.key)}: {message}")


def _names_read(parts: dict[str, Any]) -> set[str]:
    names: set[str] = set()
    for each in nested(parts):
        if isinstance(each, FromData):
            names.update(each.source.split("."))
        elif isinstance(each, Component):
            names |= names_read_by(each.factory)
    return names

"""Parses command-line overrides with Hydra's grammar and applies those that set a value."""

import functools
import re
import shlex
from collections.abc import Iterable, Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from regkit.config.limits import WRITTEN, SizeCounter
from regkit.config.problems import Key, Origin, Problem, dotted
from regkit.config.tree import NAMED_MAPPINGS, Tree, names_component, split_key, walk
from regkit.registry.names import suggest

LENGTHS = ("steps", "epochs", "tokens")
"""The keys of `trainer` that say how long a run is."""


def quoted(text: str) -> str:
    """Return `key=value` with the value quoted as one literal string in Hydra's grammar."""
    key, _, value = text.partition("=")
    escaped = re.sub(r'(\\*)("|\Z)', lambda m: m[1] * 2 + ('\\"' if m[2] else ""), value)
    return f'{key}="{escaped}"'


@functools.lru_cache(maxsize=1024)
def parse_override(text: str) -> Override:
    """Parse an override with Hydra's grammar. A value that it rejects, such as a path, is text."""
    counter, origin = SizeCounter(WRITTEN, "overrides"), Origin.in_override(text)
    counter.add(origin, len(split_key(text.partition("=")[0])), len(text))
    parser = OverridesParser.create()
    try:
        return parser.parse_override(text)
    except RecursionError:
        counter.refuse(origin, f"{WRITTEN.levels} levels")
    except ValueError as error:  # a number of thousands of digits
        raise HydraException(str(error)) from None
    except HydraException:
        value = text.partition("=")[2]
        if not value or re.match(r"""[\[{'"]|\w+\(.*\)$""", value):
            raise
        return parser.parse_override(quoted(text))


def parse_overrides(texts: Iterable[str], problems: list[Problem]) -> list[Override]:
    parsed = []
    for text in texts:
        as_text = f"If the value is text, write: {shlex.quote(quoted(text))}"
        try:
            override = parse_override(text)
        except HydraException as error:
            if "=" not in text:
                message = "An override has the form key=value, such as trainer.steps=100."
            elif text.startswith("-"):
                message = f"An override starts with no dash: {text.lstrip('-')}"
            else:
                message = f"Hydra cannot read this: {str(error).splitlines()[0]}\n{as_text}"
            problems.append(Problem((), message, Origin.in_override(text)))
            continue
        if override.is_sweep_override():
            message = f"This is a sweep over several values. A list is [a,b]. {as_text}"
            problems.append(Problem(key_of(override), message, Origin.in_override(text)))
        else:
            parsed.append(override)
    return parsed


def key_of(override: Override) -> Key:
    return split_key((override.package or override.key_or_group).replace("/", "."))


def origin_of(override: Override) -> Origin:
    return Origin.in_override(override.input_line or "")


def apply_overrides(tree: Tree, overrides: Sequence[Override]) -> None:
    # Outer keys first, so that `optimizer.lr=0.1 optimizer=sgd` keeps the rate.
    for override in sorted(overrides, key=lambda each: len(key_of(each))):
        message = _delete(tree, override) if override.is_delete() else _set(tree, override)
        if message:
            tree.problems.append(Problem(key_of(override), message, origin_of(override)))
    _keep_overridden_length(tree)
    if overrides:
        SizeCounter(tree.limits, "overrides").add_all(tree.origin(()), tree.data)


def _keep_overridden_length(tree: Tree) -> None:
    """Clear a file's steps, epochs or tokens if an override sets another of the three."""
    keys = [("trainer", name) for name in LENGTHS if tree.get(("trainer", name)) is not None]
    from_file = [key for key in keys if not tree.origin(key).is_override]
    if len(keys) == 2 and len(from_file) == 1:
        tree.get(("trainer",))[from_file[0][1]] = None


def _set(tree: Tree, override: Override) -> str | None:
    wanted, origin = key_of(override), origin_of(override)
    adds = override.is_add() or override.is_force_add()
    if len(wanted) == 2 and wanted[0] == "vars" and not adds and not _knows_variable(tree, wanted):
        choices = map(str, tree.get(("vars",)) or ())
        return f"No such variable. {suggest(str(wanted[1]), choices)} To add it, start with +."
    key = tree.make_parents(wanted, origin)
    if not key:
        return f"{dotted(wanted[:-1])} holds no '{dotted(wanted[-1:])}' that could be set."
    value = Tree.of(override.value(), origin)
    if key in NAMED_MAPPINGS and not isinstance(value.data, dict):
        tree.data.pop(key[0], None)
    if names_component(value.data):
        tree.put(key, value)
    else:
        tree.merge(key, value)
    return value.problems[0].message if value.problems else None


def _knows_variable(tree: Tree, key: Key) -> bool:
    declared = tree.get(key[:1])
    if isinstance(declared, dict) and key[1] in declared:
        return True
    used = re.compile(rf"\b{re.escape(dotted(key))}\b")
    return any(isinstance(value, str) and used.search(value) for _, value in walk(tree.data))


def _delete(tree: Tree, override: Override) -> str | None:
    *parents, last = key_of(override)
    parent = tree.get(tuple(parents))
    last = tree.spelling(tuple(parents), last)
    positions = range(len(parent)) if isinstance(parent, list) else ()
    present = parent if isinstance(parent, dict) else positions
    if last not in present:
        return f"There is nothing here to delete. {suggest(str(last), map(str, present))}"
    if override.value() is not None and override.value() != parent[last]:
        return f"Its value is {parent[last]!r}, not {override.value()!r}, so it was not deleted."
    if tuple(parents) in NAMED_MAPPINGS:
        parent[last] = False  # or a default entry would come back when the config is read again
    else:
        del parent[last]
    return None

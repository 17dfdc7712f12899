"""Finds the runs that an experiment takes weights from, and fills its config in from theirs."""

import logging
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from regkit.config.component import Component, FromData, nested
from regkit.config.differences import Difference, differences
from regkit.config.interpolation import Resolver
from regkit.config.live import is_live
from regkit.config.problems import Key, Origin
from regkit.config.signatures import declared
from regkit.config.tree import Tree, names_component, walk
from regkit.kinds.contracts import Job
from regkit.kinds.cross_checks import SPLITS, takes_steps
from regkit.runs.folder import RunFolder
from regkit.runs.forks import known_values
from regkit.runs.text import show_path
from regkit.runs.weights import run_of_weights

SELECTORS = ("split", "subset", "part", "phase", "mode", "train", "is_train")
"""The arguments by which a dataset may choose one side of a split."""
_ALWAYS_SPLITS = re.compile(r"folds?|stratify|split_\w+|(val|valid|validation|test)_(size|frac\w*)")
_MAY_SPLIT = re.compile(r"(\w+_)?(seed|random_state|folds?|frac|fraction|ratio|val|holdout)(_\w+)?")
_NAME_FIRST_WEIGHTS = ("source", "model_type", "revision", "pretrained")
_KEEP_THE_STRUCTURE = {"pretrained", "freeze"}
_log = logging.getLogger(__name__)


class Source(NamedTuple):
    """A run, and the part of the config that names its weights."""

    run: RunFolder
    part: Component

    @property
    def is_scored(self) -> bool:
        """Return whether a job such as `evaluate` uses the weights as they are."""
        return self.part.kind is Job


def sources_of(parts: dict[str, Any]) -> list[Source]:
    """Return the run that the job scores, or else the runs that the model starts from."""
    job = parts["job"]
    if not takes_steps(job) and isinstance(job.arguments.get("source"), Path):
        readers = [job]
    else:
        readers = [
            part
            for part in nested([parts["init"], parts["model"]])
            if isinstance(part, Component) and not part.arguments.get("weights_only")
            if declared(part, "loads_weights") or declared(part, "builds_without_init")
        ]
    return [
        Source(run, part)
        for part in readers
        for path in part.arguments.values()
        if isinstance(path, str | Path) and os.path.isabs(path)
        if (run := run_of_weights(Path(path)))
    ]


def split_arguments(dataset: dict[str, Any]) -> list[str]:
    """Return the names of the arguments that decide where a dataset's config splits its data."""
    has_sides = any(name in dataset for name in SELECTORS)
    return [
        name
        for name in map(str, dataset)
        if _ALWAYS_SPLITS.fullmatch(name) or (has_sides and _MAY_SPLIT.fullmatch(name))
    ]


def inherit_settings(parts: dict[str, Any], plain: dict[str, Any], resolver: Resolver) -> bool:
    """Put the source run's settings into the resolver's tree. Return whether that changed it."""
    if not (sources := sources_of(parts)):
        return False
    source, tree = sources[0], resolver.tree
    config = resolver.saved(plain)
    theirs = _with_local_paths(source.run.config, config)
    changes = list(differences(theirs, config))
    if declared(source.part, "loads_source"):
        taken = list(_for_scoring(source, parts, changes, tree))
        may_edit = not any(
            key[:1] == ("vars",) and at.is_override for key, at in tree.origins.items()
        )
    elif (tree.origin(("model",)).folder / "run.json").exists():
        return False  # a stored config, which is complete
    else:
        taken, may_edit = list(_for_tuning(source, changes, config, tree)), False
    taken += [
        change
        for change in _moved_splits(changes, theirs)
        if not _is_written(tree, change.key) or (may_edit and not _is_override(tree, change.key))
    ]
    for change in taken:
        _take(change, theirs, Origin.in_file(source.run.config_file), resolver)
    if shown := [f"\n  {Difference(each.key, each.new, each.old)}" for each in taken]:
        _log.info(f"Taken from {show_path(source.run.dir)}:{''.join(shown)}")
    return bool(taken) and not tree.problems


def _with_local_paths(theirs: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    """Replace what cannot be had here, a path that is gone or a live object, by our value."""
    old, new = Tree(theirs, {}), Tree(ours, {})
    for key, value in walk(theirs):
        is_gone = isinstance(value, str) and os.path.isabs(value)
        is_gone = is_gone and not os.path.exists(value.partition(":")[0])
        if is_gone and isinstance(new.get(key), str):
            old.get(key[:-1])[key[-1]] = new.get(key)
        elif key and (_has_live_name(value) or _has_live_name(new.get(key))):
            old.get(key[:-1])[key[-1]] = new.get(key) if key[1:] else ours.get(str(key[0]))
    return theirs


def _has_live_name(value: Any) -> bool:
    return is_live(value.get("_name_") if isinstance(value, dict) else value)


def _for_scoring(
    source: Source, parts: dict[str, Any], changes: list[Difference], tree: Tree
) -> Iterator[Difference]:
    """Yield all that shapes the model, and the task's arguments that the config leaves out."""
    theirs, fixed = source.run.config, [("model",)]
    schemes = walk([theirs["init"], tree.get(("init",))])
    names = {node.get("_name_") for _, node in schemes if names_component(node)}
    is_dropped = tree.get(("init",)) is None and _is_override(tree, ("init",))
    if (names - _KEEP_THE_STRUCTURE or isinstance(tree.get(("init",)), str)) and not is_dropped:
        fixed.append(("init",))
    read = {each.source for each in nested(parts) if isinstance(each, FromData)}
    unknown = read - known_values(source.run).keys() - {"data.train.fitted"}
    if theirs["data"]["train"] and any(each.startswith("data.train") for each in unknown):
        fixed.append(("data", "train"))  # type: ignore[arg-type]  # to give the same values again
    for change in changes:
        if not any(change.key[: len(key)] == key for key in fixed):
            if change.key[0] == "task" and change.key[1:] and not _is_written(tree, change.key):
                yield change
        elif change.key == ("model",) and change.old is None:
            continue  # the source's job has made its own model
        elif _is_override(tree, change.key):
            shown = show_path(source.run.dir)
            init = shlex.quote(f"init={{_name_:pretrained,source:{shown}}}")
            tree.report(
                change.key,
                f"{shown} was trained with another value ({change}), so the scores would not be "
                "its own. Remove this override, or put the weights into this model on purpose: "
                f"job.source=null {init}",
            )
        else:
            yield change


def _for_tuning(
    source: Source, changes: list[Difference], config: dict[str, Any], tree: Tree
) -> Iterator[Difference]:
    """Yield the model's arguments that the config leaves out, unless data decides them."""
    for change in changes if source.part.key[0] == "init" else ():
        key, parent = change.key, Tree(config, {}).get(change.key[:-1])
        if key[0] != "model" or not key[1:] or key[-1] in _NAME_FIRST_WEIGHTS:
            continue
        is_accepted = not names_component(parent) or key[-1] in parent
        is_from_data = any(at[-1:] == ("_from_",) for at, _ in walk(change.old))
        if is_accepted and not (is_from_data or _is_written(tree, key)):
            yield change


def _moved_splits(changes: list[Difference], theirs: dict[str, Any]) -> Iterator[Difference]:
    """Yield the changes to datasets that differ only in where the source has split its data."""
    old = Tree(theirs, {})

    def moves_split(change: Difference) -> bool:
        dataset = old.get(change.key[:-1])
        if not (names_component(dataset) and change.key[-1] in split_arguments(dataset)):
            return False
        training = (node for _, node in walk(theirs["data"]["train"]) if names_component(node))
        return any(each.get(change.key[-1]) == change.old for each in training)

    in_data = [each for each in changes if each.key[0] == "data" and each.key[2:]]
    of_splits = [each for each in in_data if each.key[1] in SPLITS and "transform" not in each.key]
    if all(map(moves_split, of_splits)):
        yield from of_splits


def _is_written(tree: Tree, key: Key) -> bool:
    parent = tree.get(key[:-1])
    return isinstance(parent, list) or (isinstance(parent, dict) and key[-1] in parent)


def _is_override(tree: Tree, key: Key) -> bool:
    return _is_written(tree, key) and tree.origin(key).is_override


def _take(change: Difference, theirs: dict[str, Any], origin: Origin, resolver: Resolver) -> None:
    tree, key = resolver.tree, change.key
    tree.make_parents(key, origin)
    tree.put(key, Tree.of(change.old, origin))
    if key[1:] and not _is_written(Tree(theirs, {}), key):
        del tree.get(key[:-1])[key[-1]]
    # An interpolation in a saved config is left for the ranks to resolve.
    kept = {at: text for at, text in resolver.unresolved.items() if at[: len(key)] != key}
    left = {
        at: text for at, text in walk(change.old, key) if isinstance(text, str) and "${" in text
    }
    resolver.unresolved = kept | left

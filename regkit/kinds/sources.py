"""Finds the runs that an experiment takes weights from, and fills its config in from theirs."""

import json
import logging
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from regkit.config.component import Component, FromData, nested
from regkit.config.differences import Difference, differences
from regkit.config.environment import CHECKS
from regkit.config.interpolation import Resolver
from regkit.config.live import is_live
from regkit.config.problems import Key, Origin, dotted
from regkit.config.signatures import declared
from regkit.config.tree import Tree, names_component, walk
from regkit.kinds.contracts import Job
from regkit.kinds.cross_checks import SPLITS, is_built_in, takes_steps
from regkit.kinds.lightning import runs_on_lightning
from regkit.registry.errors import UserError
from regkit.runs.checkpoints import saved_steps
from regkit.runs.folder import RunFolder
from regkit.runs.forks import known_values
from regkit.runs.mirror import fetching, lease
from regkit.runs.mirror.store import is_url, reach, timeout
from regkit.runs.text import show_path
from regkit.runs.weights import run_of_weights
from regkit.runtime.download import cache_folder

SELECTORS = ("split", "subset", "part", "phase", "mode", "train", "is_train")
"""The arguments by which a dataset may choose one side of a split."""
PLACES = ("path", "root", "files", "file", "folder", "source", "name")
"""The arguments by which a dataset may say which data it reads."""
_ALWAYS_SPLITS = re.compile(r"folds?|stratify|split_\w+|(val|valid|validation|test)_(size|frac\w*)")
_MAY_SPLIT = re.compile(r"(\w+_)?(seed|random_state|folds?|frac|fraction|ratio|val|holdout)(_\w+)?")
_NAME_FIRST_WEIGHTS = ("source", "model_type", "revision", "pretrained")
_NAMES_A_FILE = re.compile(r"^(https?|ftp):|^file:.*\.(safetensors|pt|pth|ckpt|bin|json|tar)$")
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
    """Return the run that the job scores, or else those that the model and a teacher start from."""
    job = parts["job"]
    if not takes_steps(job) and isinstance(job.arguments.get("source"), Path):
        readers = [job]
    else:
        readers = [
            part
            for part in nested([parts["init"], parts["model"], parts["task"]])
            if isinstance(part, Component) and not part.arguments.get("weights_only")
            if declared(part, "loads_weights")
            or (declared(part, "builds_without_init") and part.key[0] != "task")
        ]
    return [
        Source(run, part)
        for part in readers
        for path in part.arguments.values()
        if isinstance(path, str | Path) and os.path.isabs(path)
        if (run := run_of_weights(Path(path)))
    ]


def fetch_mirrored_sources(parts: dict[str, Any], tree: Tree) -> None:
    """Give each part that loads weights from a mirror a cached run folder in its place."""
    for part in nested([parts["init"], parts["model"], parts["task"]]):
        if not (isinstance(part, Component) and declared(part, "loads_weights")):
            continue
        url = part.arguments.get("source")
        if not (isinstance(url, str) and is_url(url)) or _NAMES_A_FILE.search(url):
            continue
        if url.startswith("file:") and os.path.isfile(url.removeprefix("file://")):
            continue
        key, folder = (*part.key, "source"), fetching.cached_at(url, cache_folder())
        is_stored = _is_in_run(tree.origin(key))
        try:
            mirror = reach(url, timeout() / (lease.BEATS if is_stored else 1))
            fetching.fetch_weights(mirror, folder, part.arguments.get("checkpoint", "final"))
        except UserError as error:
            # A resume may not need it. The launch has just fetched it for its ranks.
            is_resume = saved_steps(tree.origin(key).folder / "checkpoints")
            if not (is_stored and (is_resume or (folder / "run.json").exists())):
                tree.report(key, str(error))
        part.arguments["source"] = type(url)(folder)


def split_arguments(dataset: dict[str, Any]) -> list[str]:
    """Return the names of the arguments that decide where a dataset's config splits its data."""
    has_sides = any(name in dataset for name in SELECTORS)
    return [
        name
        for name in map(str, dataset)
        if _ALWAYS_SPLITS.fullmatch(name) or (has_sides and _MAY_SPLIT.fullmatch(name))
    ]


def with_source_settings(
    parts: dict[str, Any], plain: dict[str, Any], resolver: Resolver
) -> Tree | None:
    """Return the config as it was written, with the source run's settings in it, if it lacks any.

    The result has to be resolved again, so that interpolations follow those settings.
    """
    if not (sources := sources_of(parts)):
        return None
    source = sources[0]
    if _is_in_run(resolver.tree.origin(("job", "source") if source.is_scored else ("model",))):
        return None  # a stored config, which has taken them before
    comparison = _Comparison(source, plain, resolver)
    scores = declared(source.part, "loads_source")
    keys = dict.fromkeys(comparison.for_scoring(parts) if scores else comparison.for_tuning())
    if not keys or resolver.tree.problems:
        return None
    tree, theirs = _as_written(resolver), comparison.theirs
    for key in keys:
        origin = tree.origin(key) if key[0] == "vars" else Origin.in_file(source.run.config_file)
        tree.make_parents(key, origin)
        tree.put(key, Tree.of(theirs.get(key), origin))
        if key[1:] and not _is_written(theirs, key):
            del tree.get(key[:-1])[key[-1]]
    tree.environment = (theirs.get((CHECKS,)) or {}) | tree.environment
    taken = (each for each in comparison.changes if _is_under(each.key, keys))
    shown = "".join(f"\n  {Difference(each.key, each.new, each.old)}" for each in taken)
    _log.info(f"Taken from {show_path(source.run.dir)}:{shown}")
    return tree


def without_missing_training_data(parts: dict[str, Any], resolver: Resolver) -> Tree | None:
    """Return a run's config.yaml without a data.train that is gone, if the job only scores."""
    train, problems, job = ("data", "train"), resolver.tree.problems, parts["job"]
    is_gone = bool(problems) and all(
        _is_under(each.key, [train]) and _is_gone(resolver.tree.get(each.key)) for each in problems
    )
    if not (is_gone and declared(job, "loads_source") and job.arguments.get("source")):
        return None
    tree = _as_written(resolver)
    if not _is_in_run(tree.origin(train)):
        return None  # other keys may interpolate it
    tree.put(train, Tree.of(None, tree.origin(train)))
    return tree


def for_lightning_source(resolver: Resolver) -> Tree | None:
    """Return an `evaluate` of a Lightning run with that run's DataModule and Trainer in its job."""
    job, folder = resolver.tree.get(("job",)), resolver.tree.origin(("job", "source")).folder
    is_scoring = isinstance(job, dict) and job.get("_name_") == "evaluate"
    if not is_scoring or resolver.tree.get(("task",)) or not isinstance(job.get("source"), str):
        return None
    run = run_of_weights(folder / os.path.expanduser(job["source"]))
    if not (run and runs_on_lightning(theirs := run.config["job"])):
        return None
    tree, origin = _as_written(resolver), Origin.in_file(run.config_file)
    own = tree.branch(("job",))
    own.data["_name_"] = "lightning-evaluate"
    taken = {name: theirs[name] for name in ("datamodule", "trainer") if theirs.get(name)}
    tree.put(("job",), Tree.of(taken, origin))
    tree.merge(("job",), own)
    tree.environment = (run.config.get(CHECKS) or {}) | tree.environment
    return tree


def _as_written(resolver: Resolver) -> Tree:
    written = resolver.written.branch(())
    return replace(resolver.tree, data=written.data, origins=written.origins, problems=[])


def report_replaced_model(parts: dict[str, Any], part: Component, tree: Tree) -> None:
    """Refuse to score a run that had no plugins with a plugin's model of a built-in name."""
    for source in sources_of(parts):
        if source.is_scored and not source.run.config["plugins"]:
            run = show_path(source.run.dir)
            tree.report(
                part.key,
                f"{run} had the built-in '{part.name}', which a plugin replaces here. Give "
                f"{run}/config.yaml as the experiment.",
            )


def _is_in_run(origin: Origin) -> bool:
    return not origin.is_override and (origin.folder / "run.json").exists()


class _Comparison:
    """Compares a config with its source run's, and chooses the keys to take from that."""

    def __init__(self, source: Source, plain: dict[str, Any], resolver: Resolver) -> None:
        self.source, self.written, self.resolved = source, resolver.written, resolver.tree
        self.ours = Tree(resolver.saved(plain), {})
        self.theirs = Tree(_with_local_paths(source.run.config, self.ours.data), {})
        self.changes = list(differences(self.theirs.data, self.ours.data))
        self.other_data = [each.key for each in self.changes if _names_other_data(each)]

    def for_tuning(self) -> Iterator[Key]:
        """Yield the arguments of the model and of a split that the config leaves out."""
        for key in map(self._argument, self.changes):
            parent, old = self.ours.get(key[:-1]), self.theirs.get(key)
            if _is_written(self.resolved, key) or not (
                names_component(parent) and key[-1] in parent
            ):
                continue
            if key[0] == "model" and self.source.part.key[0] == "init":
                is_from_data = any(at[-1:] == ("_from_",) for at, _ in walk(old))
                yield from [key] * (not is_from_data and key[-1] not in _NAME_FIRST_WEIGHTS)
            elif key[0] == "data" and key[-1] in split_arguments(parent) and not self.other_data:
                yield from [key] * _training_has(self.theirs, key)

    def for_scoring(self, parts: dict[str, Any]) -> Iterator[Key]:
        """Yield the keys that the source was trained with, except those that this command sets."""
        self._refuse_two_scalings(parts)
        fixed = list(self._fixed(parts))
        keys = [key for key in fixed if any(_is_under(e.key, [key]) for e in self.changes)]
        for change in self.changes:
            key = self._argument(change)
            if _is_under(key, fixed):
                self._refuse_override(change)
            elif key[0] == "task":
                keys += [key] * self._takes_task(key)
            elif key[0] == "data" and key[1] in SPLITS:
                keys += [key] * self._takes_data(key)
        yield from keys
        # Other keys may use the same variables. Those that name held-out data stay.
        used = {at for key in keys for at in _reached(self.written, key)}
        used -= {at for k in self.other_data if k not in keys for at in _reached(self.written, k)}
        variables = (each.key for each in self.changes if each.key[0] == "vars")
        yield from (
            key
            for key in variables
            if key in used and _is_written(self.theirs, key) and not self._is_overridden(key)
        )
        ours = self.ours.get(("plugins",))
        names = {os.path.basename(each) for each in ours}
        present = (each for each in self.theirs.data["plugins"] if not _is_gone(each))
        if lacking := [each for each in present if os.path.basename(each) not in names]:
            self.theirs.data["plugins"] = [*lacking, *ours]
            yield ("plugins",)

    def _fixed(self, parts: dict[str, Any]) -> Iterator[Key]:
        """Yield the keys that shape the model, which may not differ from the source's."""
        theirs, init = self.theirs.data, self.resolved.get(("init",))
        yield from [("model",)] * (theirs["model"] is not None)  # or its job has made its own
        schemes = walk([theirs["init"], self.ours.get(("init",))])
        names = {node.get("_name_") for _, node in schemes if names_component(node)}
        if names - _KEEP_THE_STRUCTURE and not (init is None and self._is_overridden(("init",))):
            yield ("init",)
        read = {each.source for each in nested(parts) if isinstance(each, FromData)}
        unknown = read - known_values(self.source.run).keys() - {"data.train.fitted"}
        if theirs["data"]["train"] and any(each.startswith("data.train") for each in unknown):
            yield ("data", "train")  # to give the same values again

    def _refuse_two_scalings(self, parts: dict[str, Any]) -> None:
        """Refuse a task that would get the run's statistics, and data that is scaled by others."""
        held_out = list(nested([parts["data"].arguments.get(split) for split in ("val", "test")]))
        is_own = any(isinstance(each, Component) and not is_built_in(each) for each in held_out)
        moved = {key[1] for key in self.other_data if self.ours.get(key) is not None}
        if not (is_own and moved > {"train"}):
            return
        passed = {each.source for each in held_out if isinstance(each, FromData)}
        known, run = known_values(self.source.run), show_path(self.source.run.dir)
        for each in (each for each in nested(parts["task"]) if isinstance(each, FromData)):
            has_floats = any(type(v) is float for _, v in walk(known.get(each.source, 0.0)))
            if has_floats and each.source.startswith("data.train") and each.source not in passed:
                init = shlex.quote(f"init={{_name_:pretrained,source:{run}}}")
                self.resolved.report(
                    each.key,
                    f"This would be the value of {run}'s training data, while the held-out data "
                    "may be scaled by the new one's. To use the run's in both, give the held-out "
                    f"datasets {{_from_: {each.source}}} as an argument. If it scales nothing, "
                    f"write its value here. To use the new data's: job.source=null {init}",
                )

    def _refuse_override(self, change: Difference) -> None:
        is_part = names_component(change.new)
        if self._is_overridden((*change.key, "_name_") if is_part else change.key):
            shown = show_path(self.source.run.dir)
            init = shlex.quote(f"init={{_name_:pretrained,source:{shown}}}")
            self.resolved.report(
                change.key,
                f"{shown} was trained with another value ({change}), so the scores would not be "
                "its own. Remove this override, or put the weights into this model on purpose: "
                f"job.source=null {init}",
            )

    @property
    def _is_for_training(self) -> bool:
        """Return whether the file describes a training, and only the command asks for scores."""
        return self._is_overridden(("job", "_name_"))

    def _takes_task(self, key: Key) -> bool:
        if self.theirs.get(("task",)) is None or self._is_overridden(key):
            return False
        return self._is_for_training or not _is_written(self.resolved, key)

    def _takes_data(self, key: Key) -> bool:
        """Return whether to take this data argument from the source, as the file does not mean it.

        Report a problem for held-out data where that is ambiguous.
        """
        old, new = self.theirs.get(key), self.ours.get(key)
        if self._is_overridden(key) or (key in self.other_data and None in (old, new)):
            return False
        dataset = key[:2] if names_component(self.ours.get(key[:2])) else key[:3]
        is_own = self._is_for_training and self.ours.get(("name",)) == self.theirs.get(("name",))
        is_own = is_own and not self._is_overridden((*dataset, "_name_"))
        moved = [each for each in self.other_data if _is_under(each, [dataset])]
        if key[1] == "train":
            return (is_own or not moved) and not self._is_in_file("train")
        if any(_is_under(each, [key]) for each in moved):
            is_unclear = is_own and self._is_in_file("train")
        elif self._is_shared_with_training(key):
            return is_own or not moved
        else:
            is_unclear = is_own and not self._is_in_file(str(key[1]))
        if is_unclear:
            run = show_path(self.source.run.dir)
            value = json.dumps(new, ensure_ascii=False, separators=(",", ":"))
            flow = re.sub(r'"(\w+)":', r"\1:", value)
            self.resolved.report(
                key,
                f"{run} had another value ({Difference(key, old, new)}). To score the run's own "
                f"data, give {run}/config.yaml as the experiment. To score this file's, add: "
                f"{shlex.quote(f'{dotted(key)}={flow}')}",
            )
        return False

    def _is_in_file(self, split: str) -> bool:
        """Return whether the file, and no override, names other data than the source's."""
        keys = (key for key in self.other_data if key[1] == split)
        both = (key for key in keys if None not in (self.ours.get(key), self.theirs.get(key)))
        return not all(map(self._is_overridden, both))

    def _is_shared_with_training(self, key: Key) -> bool:
        roots = [("model",), ("task",), ("data", "train")]
        of_training = {at for root in roots for at in _reached(self.written, root)}
        if not of_training.isdisjoint(_reached(self.written, key)):
            return True
        is_ours = not _is_written(self.resolved, key) or _training_has(self.ours, key)
        return is_ours and _training_has(self.theirs, key)

    def _argument(self, change: Difference) -> Key:
        """Return the key of the whole argument that a change lies in."""
        key = change.key
        depths = range(len(key) - 1, 0, -1)
        for depth in (n for n in depths if names_component(self.ours.get(key[:n]))):
            if self.resolved.get(key[:depth]) is not None or depth == 1:
                return key[: depth + 1]
        return key

    def _is_overridden(self, key: Key) -> bool:
        return any(self.written.origin(at).is_override for at in _reached(self.written, key))


def _reached(tree: Tree, key: Key) -> Iterator[Key]:
    """Yield the written keys that decide a value: its own, and those that it interpolates."""
    depth = next(n for n in range(len(key), -1, -1) if n == 0 or _is_written(tree, key[:n]))
    at, rest = key[:depth], key[depth:]
    node = tree.get(at)
    if rest and isinstance(node, str) and (target := tree.reference_at(at)):
        yield from _reached(tree, (*target, *rest))
    elif not rest or (rest == ("_name_",) and isinstance(node, str)):
        for inner, value in walk(node, at):
            yield inner
            for target in tree.references_at(inner) if isinstance(value, str) else ():
                yield from _reached(tree, target)


def _names_other_data(change: Difference) -> bool:
    key = change.key
    if key[0] != "data" or key[1] not in SPLITS or "transform" in key:
        return False
    values = [each for _, each in walk([change.old, change.new])]
    has_path = any(isinstance(each, str) and os.path.isabs(each) for each in values)
    return has_path or any(map(names_component, values)) or not set(PLACES).isdisjoint(key[2:])


def _training_has(config: Tree, key: Key) -> bool:
    """Return whether a part of data.train has the argument at `key` too, with the same value."""
    parts = (node for _, node in walk(config.get(("data", "train"))) if names_component(node))
    return any(key[-1] in each and each[key[-1]] == config.get(key) for each in parts)


def _is_gone(value: Any) -> bool:
    is_path = isinstance(value, str) and os.path.isabs(value)
    return is_path and not os.path.exists(value.partition(":")[0])


def _with_local_paths(theirs: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    """Replace the source's unavailable values, a missing path or a live object, by our own."""
    old, new = Tree(theirs, {}), Tree(ours, {})
    for key, value in walk(theirs):
        if _is_gone(value) and isinstance(new.get(key), str) and key[0] != "plugins":
            old.get(key[:-1])[key[-1]] = new.get(key)
        elif key and (_has_live_name(value) or _has_live_name(new.get(key))):
            old.get(key[:-1])[key[-1]] = new.get(key) if key[1:] else ours.get(str(key[0]))
    return theirs


def _has_live_name(value: Any) -> bool:
    return is_live(value.get("_name_") if isinstance(value, dict) else value)


def _is_written(tree: Tree, key: Key) -> bool:
    parent = tree.get(key[:-1])
    return isinstance(parent, list) or (isinstance(parent, dict) and key[-1] in parent)


def _is_under(key: Key, roots: Iterable[Key]) -> bool:
    return any(key[: len(root)] == root for root in roots)

"""Compares a config's splits with those of the runs that its weights are from.

This needs no data, so it refuses before the queue, and it knows the overrides that undo a move.
"""

import itertools
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from regkit.config.component import Component
from regkit.config.problems import Key, dotted
from regkit.config.tree import names_component, walk
from regkit.experiment import sample_sets
from regkit.experiment.data_fingerprints import compare_files
from regkit.kinds.cross_checks import IF_OVERLAP_IS_MEANT, is_built_in
from regkit.kinds.plan import Plan
from regkit.kinds.sources import PLACES, SELECTORS, split_arguments
from regkit.registry.errors import UserError
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.forks import inherited_by
from regkit.runs.text import show_path

_HELD_OUT_SIZES = ("val_fraction", "val_size")


class _Dataset(NamedTuple):
    """A dataset's config, with any datasets that it wraps."""

    key: Key
    node: dict[str, Any]

    def nodes(self) -> Iterator[tuple[Key, dict[str, Any]]]:
        found = walk(self.node)
        return ((k, node) for k, node in found if names_component(node) and "transform" not in k)

    @property
    def side(self) -> Any:
        return next((self.node[name] for name in SELECTORS if name in self.node), None)

    @property
    def is_split(self) -> bool:
        return self.side != "all" and (self.side is not None or bool(split_arguments(self.node)))

    @property
    def splitting(self) -> dict[Key, Any]:
        """Return the arguments that decide where the data is split, by their keys in `node`."""
        splits = ((key, node) for key, node in self.nodes() if _Dataset(key, node).is_split)
        found = {(*at, name): node[name] for at, node in splits for name in split_arguments(node)}
        if any(key[-1] == "stratify" and value for key, value in found.items()):
            found |= {(*at, "target"): e["target"] for at, e in self.nodes() if "target" in e}
        return found

    @property
    def places(self) -> set[str]:
        values = (pair for _, node in self.nodes() for pair in node.items())
        return {str(v) for n, v in values if v and (n in PLACES or str(v).startswith("/"))}

    @property
    def origin(self) -> set[str]:
        """Return the names and paths that tell which data this is, if it has no fingerprints."""
        names = {str(node["_name_"]).rpartition(":")[2] for _, node in self.nodes()} - {"kfold"}
        return names | self.places


def _datasets(node: Any, key: Key) -> Iterator[_Dataset]:
    """Yield the outermost datasets that split their data, and the innermost of the others."""
    if names_component(node):
        dataset = _Dataset(key, node)
        if dataset.is_split or len(list(dataset.nodes())) == 1:
            yield dataset
            return
    if isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            if name != "transform":
                yield from _datasets(child, (*key, name))


def _datasets_in(config: dict[str, Any], *splits: str) -> list[_Dataset]:
    return [each for name in splits for each in _datasets(config["data"][name], ("data", name))]


def lineage(runs: Sequence[RunFolder]) -> list[RunFolder]:
    """Return the runs and all that they were forked or fine-tuned from, as far as those exist."""
    found = list(runs)
    for run in found:
        parent = (record_of(run).parent or {}).get("run")
        for folder in filter(None, [parent, *inherited_by(run).runs]):
            if all(each.dir != Path(folder) for each in found):
                with suppress(UserError):
                    earlier = RunFolder(folder)
                    # A later run may have taken a deleted one's path.
                    found += [earlier] * (record_of(earlier).created <= record_of(run).created)
    return found


def first_with_same_data(runs: Sequence[RunFolder], plan: Plan) -> RunFolder | None:
    """Return the nearest of `runs` and their ancestors that may have trained on `plan`'s data."""
    components = {each.key: each for each in plan.components()}
    ours = _datasets_in(plan.config, "train", "val", "test")
    for run in lineage(runs):
        modules = [each["job"].get("datamodule") or {} for each in (run.config, plan.config)]
        if all(modules) and len({each["_name_"].rpartition(":")[2] for each in modules}) == 1:
            return run
        for trained, dataset in itertools.product(_datasets_in(run.config, "train"), ours):
            part = components.get(dataset.key)
            files = compare_files(run, trained.key, part) if part else None
            is_unnamed = not (trained.places or dataset.places) and dataset.key[1] != "train"
            if files != "other" and (files or trained.origin & dataset.origin or is_unnamed):
                return run
    return None


def refuse_moved_split(runs: Sequence[RunFolder], plan: Plan) -> None:
    """Refuse a held-out split of data that `runs` or their ancestors have split elsewhere."""
    components = {each.key: each for each in plan.components()}
    for held_out in () if plan.data["may_overlap"] else _datasets_in(plan.config, "val", "test"):
        part = components.get(held_out.key)
        if part is None or not held_out.is_split or held_out.side in ("train", True):
            continue
        if is_built_in(part) and held_out.side != "val":
            continue  # a published test set
        for run in (each for each in lineage(runs) if each.step):
            for trained in _datasets_in(run.config, "train"):
                if reason := _why_moved(run, trained, held_out, part, plan):
                    raise UserError(
                        f"{dotted(held_out.key)} may hold samples that {show_path(run.dir)} was "
                        f"trained on: {reason}\n{IF_OVERLAP_IS_MEANT}"
                    )


def _why_moved(
    run: RunFolder, trained: _Dataset, ours: _Dataset, part: Component, plan: Plan
) -> str | None:
    files = compare_files(run, trained.key, part)
    if files in ("other", "partly") or (files is None and trained.origin != ours.origin):
        return None
    if files == "changed":
        return (
            "the data has changed since, which moves the split. Put the old data back, or hold "
            "out a file of new samples."
        )
    old, new = trained.splitting, ours.splitting
    theirs = [
        each for each in _datasets_in(run.config, "val", "test") if each.origin == trained.origin
    ]
    if not trained.is_split and not sample_sets.is_saved(run):
        return "it has not held these samples out. Hold out other data."
    is_same_way = trained.node["_name_"] == ours.node["_name_"] and old.keys() == new.keys()
    if not is_same_way or any((e.side, e.splitting) == (ours.side, new) for e in theirs):
        return None

    def moves_split(key: Key) -> bool:
        if is_built_in(part) and key[-1] in _HELD_OUT_SIZES:
            return bool(new[key] > old[key])  # a smaller one is a part of the larger
        # A value that the run's own splits did not share, as a generator's seed, splits nothing.
        return new[key] != old[key] and all(e.splitting.get(key) == old[key] for e in theirs)

    if not (moved := list(filter(moves_split, new))):
        return None
    alike = [
        e for e in _datasets_in(plan.config, "train", "val", "test") if e.origin == ours.origin
    ]
    overrides = [
        f"{dotted((*each.key, *key))}={'null' if old[key] is None else old[key]}"
        for key in moved
        for each in alike
        if key in each.splitting
    ]
    return f"it has split the data in another place. For its split: {shlex.join(overrides)}"

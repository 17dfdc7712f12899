"""Prepares a scratch run that carries `regkit predict` to the ranks of any launcher."""

import copy
import logging
import shutil
import typing
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from regkit.config import live
from regkit.config.annotations import bare, is_path_type
from regkit.config.environment import with_checks
from regkit.config.interpolation import saved_form
from regkit.config.lookup import find_named
from regkit.config.problems import Key, Origin, dotted
from regkit.config.scalars import Location
from regkit.config.signatures import Argument, signature_of
from regkit.config.tree import Tree, names_component, walk
from regkit.config.yaml_files import to_yaml
from regkit.experiment.builder import PartBuilder
from regkit.experiment.prediction import Prediction, usual_overrides
from regkit.experiment.run import Run
from regkit.kinds.contracts import Dataset
from regkit.kinds.cross_checks import SPLITS
from regkit.kinds.lightning import leave_out_unset, runs_on_lightning
from regkit.kinds.plan import check_keys, raise_problems, with_plugins
from regkit.lifecycle.preparing import Prepared, claim, on_one_node
from regkit.registry.errors import UserError
from regkit.registry.names import suggest
from regkit.registry.plugins import code_from
from regkit.registry.snapshot import Snapshot
from regkit.runs import creation, forks
from regkit.runs.durable import writing
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.own_files import check_output, is_unchanged_output
from regkit.runs.prediction_files import SUFFIXES
from regkit.runs.text import show_path
from regkit.runs.weights import reported_weights
from regkit.runtime import world

_CHANGEABLE = ("data", "task", "model", "init", "trainer", "launcher", "seed")
_PLACES = ("files", "path", "root", "file", "folder", "source")
_OWN_DATASET = "In place of --input, name a dataset that reads it: data.test=DATASET."
_log = logging.getLogger(__name__)


def prepare_prediction(
    folder: Path,
    overrides: Sequence[str],
    out: Path,
    source: Path | None,
    checkpoint: Any,
    force: bool,
    stack: ExitStack,
) -> Prepared:
    run, out = Run(folder), creation.local_path(out)
    source, weights = source and source.expanduser().resolve(), reported_weights(run, checkpoint)
    code = Snapshot.open(run.code_dir)
    stack.enter_context(code_from(code))
    tree, key = tree_for(run, overrides, source)
    prediction = Prediction(run, weights, tree, key, source)
    prediction.refuse_changed_data()
    checked = prediction.checked | check_keys(tree, [("launcher",)])
    config = run.config | {"data": copy.deepcopy(tree.data["data"])}
    for at, each in checked.items():
        Tree(config, {}).get(at[:-1])[at[-1]] = each.plain
    leave_out_unset(config, tree)
    _check_target(out, run, config, force)
    launcher = PartBuilder({}).build(checked["launcher",].value)
    is_here = world.current().launched or getattr(launcher, "runs_in_process", False)
    asked = {"run": run.dir, "weights": weights, "out": out, "source": source}

    def prepare() -> Prepared:
        # Beside the file, where all ranks see it and from where a rename reaches it.
        scratch = out.with_name(f".{out.name}.work")
        with writing(out):
            scratch.mkdir(parents=True, exist_ok=True)
        with ExitStack() as claimed:
            claim(scratch, claimed)
            stack.callback(_remove_unless_submitted, scratch)
            stack.enter_context(claimed.pop_all())
        create(scratch, run, with_checks(config, tree.environment), code, asked, key, force)
        what = show_path(source) if source else dotted(key) or "its own loader"
        is_raw = isinstance(checkpoint, int) and run.config["hooks"]
        raw = ": the weights as trained, without any hook's averaging" if is_raw else ""
        _log.info(f"Predicting {what} with {show_path(weights)}{raw}")
        return Prepared(
            Run(scratch), None if is_here else launcher, uses_stored_code=True, is_scratch=True
        )

    return on_one_node(None if is_here else launcher, config["name"], overrides, out, prepare)


def tree_for(
    run: Run, overrides: Sequence[str], source: Path | None, keeps_launcher: bool = False
) -> tuple[Tree, Key]:
    """Return the config of a prediction, and the key of the dataset that it is for."""
    tree = _compose(run, overrides, keeps_launcher)
    has_data = any(tree.get(("data", split)) for split in SPLITS)
    if runs_on_lightning(run.config["job"]) and not has_data:
        key: Key = ()  # the loaders are those of the DataModule or the module
        if source:
            raise UserError("In place of --input, set the path there: job.datamodule.NAME=PATH.")
    elif source:
        key = _with_input(tree, source, record_of(run).targets)
    else:
        key = _held_out(tree, ("test", "val"))
    return tree, key


def create(
    folder: Path,
    run: RunFolder,
    config: dict[str, Any],
    code: Snapshot,
    paths: dict[str, Path | None],
    key: Key,
    force: bool = False,
) -> None:
    """Make the folder whose ranks predict. `paths` has the run, weights, out and source."""
    predicts = {name: str(each or "") for name, each in paths.items()} | {
        "key": key,
        "force": force,
    }
    extra = {"git": None, "predicts": predicts, "inherited": asdict(forks.inherit_all(run))}
    creation.create(folder, config["name"], to_yaml(config | {"mirror": None}), code, extra)
    forks.copy_dataset_metadata(run, folder, for_other_data=True)


def _remove_unless_submitted(scratch: Path) -> None:
    if not ((scratch / "run.json").exists() and record_of(Run(scratch)).submitted):
        shutil.rmtree(scratch, ignore_errors=True)


def _compose(run: Run, overrides: Sequence[str], keeps_launcher: bool) -> Tree:
    keys = [text.lstrip("+~").partition("=")[0] for text in overrides]
    for key in keys:
        is_lightnings = key.startswith("job.") and runs_on_lightning(run.config["job"])
        if key.partition(".")[0] not in _CHANGEABLE and not is_lightnings:
            raise UserError(
                f"{key} has no part in a prediction. These do: {', '.join(_CHANGEABLE)}."
            )
    here = ["launcher={_name_:local}"] * (not keeps_launcher and "launcher" not in keys)
    tree = with_plugins(run.config_file, [*here, *usual_overrides(run), *overrides])
    if isinstance(data := tree.get(("data",)), dict):
        for name in data.keys() - {*SPLITS, "sampler", "may_overlap"}:
            tree.report(("data", name), f"There is no such split. {suggest(name, SPLITS)}")
    raise_problems(tree)
    return tree


def _held_out(tree: Tree, splits: Sequence[str]) -> Key:
    for split in splits:
        node = tree.open_node(("data", split))
        if isinstance(node, dict) and not names_component(node):
            if len(node) > 1:
                raise UserError(
                    f"data.{split} has several datasets: {', '.join(node)}. Choose one, as with "
                    f"'data.test=${{data.{split}.{next(iter(node))}}}'."
                )
            return ("data", split, *node)
        if node is not None:
            return ("data", split)
    raise UserError("The run has no data.test or data.val. Give --input, or data.test=DATASET.")


def _takes_path(annotation: Any) -> bool:
    members = typing.get_args(bare(annotation))
    return is_path_type(annotation) or annotation is Location or any(map(_takes_path, members))


def _with_input(tree: Tree, source: Path, targets: dict[str, Any] | None) -> Key:
    """Make data.test a dataset like the run's own, which reads all of `source`."""
    if not source.exists():
        raise UserError(f"There is no {source}.")
    key = _held_out(tree, ("test", "val", "train"))
    tree.put(("data", "test"), _reading(tree, key, source, targets))
    return ("data", "test")


def _reading(tree: Tree, key: Key, source: Path, targets: dict[str, Any] | None) -> Tree:
    """Return the dataset at `key` with `source` as its one path, however deeply nested."""
    node, made = tree.get(key), tree.branch(key)
    factory: Any = None if live.is_live(node["_name_"]) else _constructor(node)
    arguments = signature_of(factory).arguments if factory else {}
    if place := _place(arguments, node):
        return _put(made, _input_arguments(tree, key, factory, targets) | {place: str(source)})
    inner = [
        at
        for name, each in arguments.items()
        if name != "transform" and _takes_dataset(each.annotation)
        for at, child in walk(node.get(name), (name,))
        if names_component(child) and all(isinstance(part, int) for part in at[1:])
    ]
    if inner and ("fold" in arguments or hasattr(factory, "vary_repeats")):  # it only picks samples
        return _reading(tree, (*key, *inner[0]), source, targets)
    if len(inner) != 1:
        raise UserError(
            f"--input replaces the one path that {dotted(key)} reads, and it has "
            f"{'several' if inner else 'none'}. {_OWN_DATASET}"
        )
    _put(made, _input_arguments(tree, key, factory, {}))
    made.put(inner[0], _reading(tree, (*key, *inner[0]), source, targets))
    return made


def _put(node: Tree, values: dict[str, Any]) -> Tree:
    for name, value in values.items():
        node.put((name,), Tree.of(saved_form(value, {}), Origin("--input", Path.cwd())))
    return node


def _constructor(node: dict[str, Any]) -> Any:
    return find_named(Dataset, node["_name_"], Path.cwd())[1]


def _takes_dataset(annotation: Any) -> bool:
    members = typing.get_args(bare(annotation))
    return bare(annotation) in (Dataset, Any) or any(map(_takes_dataset, members))


def _input_arguments(
    tree: Tree, key: Key, factory: Any, targets: dict[str, Any] | None
) -> dict[str, Any]:
    node, arguments = tree.get(key), signature_of(factory).arguments
    if hasattr(factory, "fit_to") and "fitted" not in arguments:
        raise UserError(
            f"'{node['_name_']}' fits itself to its samples, and the run has not kept that fit, so "
            f"the model would misread the input. {_OWN_DATASET}"
        )
    values: dict[str, Any] = {"unlabelled": True} if "unlabelled" in arguments else {}
    is_given = "split" in node and tree.origin((*key, "split")).is_override
    if "split" in arguments and not is_given:
        if "all" in typing.get_args(bare(arguments["split"].annotation)):
            values["split"] = "all"
        elif "unlabelled" in arguments:  # the `datasets` library's, which may end in a slice
            values["split"] = node.get("split", "train").partition("[")[0]
        else:
            raise UserError(
                f"{dotted(key)}.split may leave out a part of the input. Give the value with which "
                f"your dataset reads all of it: {dotted(key)}.split=VALUE."
            )
    for name in ("classes", "vocabulary"):
        if name in arguments and node.get(name) is None and node.get("target", True):
            if targets is None:  # a run from before they were recorded
                values[name] = {"_from_": f"data.train.{name}"}
            elif name in targets:
                values[name] = targets[name]
    return values


def _place(arguments: dict[str, Argument], node: dict[str, Any]) -> str | None:
    given = [name for name in arguments if node.get(name) is not None]
    usual = [name for name in _PLACES if name in given and isinstance(node[name], str | list)]
    return next(iter(usual or [n for n in given if _takes_path(arguments[n].annotation)]), None)


def _check_target(out: Path, run: Run, config: dict[str, Any], force: bool) -> None:
    if out.suffix.lower() not in SUFFIXES or out.is_dir():
        raise UserError(f"--out is a file that ends in one of {', '.join(SUFFIXES)}.")
    texts = (v for each in (config, run.config) for _, v in walk(each) if isinstance(v, str))
    if any(text.endswith(out.name) and Path(text).resolve() == out for text in texts):
        raise UserError(f"{show_path(out)} is data that the run reads. Choose another --out.")
    check_output(out, is_unchanged_output, force)

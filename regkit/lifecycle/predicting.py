"""Gets a scratch run ready that carries `regkit predict` to the ranks of any launcher."""

import copy
import logging
import shutil
import typing
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from regkit.config import live
from regkit.config.annotations import bare, is_path_type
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
from regkit.kinds.plan import check_keys, raise_problems, with_plugins
from regkit.lifecycle.preparing import Prepared, claim, on_one_node
from regkit.registry.errors import UserError
from regkit.registry.names import suggest
from regkit.registry.plugins import code_from
from regkit.registry.snapshot import Snapshot
from regkit.runs import creation, forks
from regkit.runs.durable import writing
from regkit.runs.prediction_files import SUFFIXES
from regkit.runs.text import show_path
from regkit.runs.weights import reported_weights
from regkit.runtime import world

_CHANGEABLE = ("data", "task", "model", "init", "trainer", "launcher", "seed")
_PLACES = ("files", "path", "root", "file", "folder", "source")
_log = logging.getLogger(__name__)


def prepare_prediction(
    folder: Path,
    overrides: Sequence[str],
    out: Path,
    source: Path | None,
    checkpoint: Any,
    stack: ExitStack,
) -> Prepared:
    run, out = Run(folder), creation.local_path(out)
    source, weights = source and source.expanduser().resolve(), reported_weights(run, checkpoint)
    code = Snapshot.open(run.code_dir)
    stack.enter_context(code_from(code))
    tree = _compose(run, overrides)
    key = (
        _with_input(tree, source, run.read_record()) if source else _held_out(tree, ("test", "val"))
    )
    checked = Prediction(run, weights, tree, key).checked | check_keys(tree, [("launcher",)])
    config = run.config | {"data": copy.deepcopy(tree.data["data"])}
    for at, each in checked.items():
        Tree(config, {}).get(at[:-1])[at[-1]] = each.plain
    _check_target(out, run, config)
    launcher = PartBuilder({}).build(checked["launcher",].value)
    is_here = world.current().launched or getattr(launcher, "is_in_process", False)
    asked = {"run": run.dir, "weights": weights, "out": out, "source": source or ""}

    def prepare() -> Prepared:
        # Beside the file, where all ranks see it and from where a rename reaches it.
        scratch = out.with_name(f".{out.name}.work")
        with writing(out):
            scratch.mkdir(parents=True, exist_ok=True)
        with ExitStack() as claimed:
            claim(scratch, claimed)
            stack.callback(_remove_unless_submitted, scratch)
            stack.enter_context(claimed.pop_all())
        predicts = {name: str(path) for name, path in asked.items()} | {"key": key}
        creation.create(
            scratch, config["name"], to_yaml(config), code, {"git": None, "predicts": predicts}
        )
        forks.copy_notes(run, scratch, for_other_data=True)
        what = show_path(source) if source else dotted(key)
        _log.info(f"Predicting {what} with {show_path(weights)}")
        return Prepared(
            Run(scratch), None if is_here else launcher, uses_stored_code=True, is_scratch=True
        )

    return on_one_node(None if is_here else launcher, config["name"], overrides, out, prepare)


def _remove_unless_submitted(scratch: Path) -> None:
    if not ((scratch / "run.json").exists() and Run(scratch).read_record().get("submitted")):
        shutil.rmtree(scratch, ignore_errors=True)


def _compose(run: Run, overrides: Sequence[str]) -> Tree:
    keys = [text.lstrip("+~").partition("=")[0] for text in overrides]
    for key in keys:
        if key.partition(".")[0] not in _CHANGEABLE:
            raise UserError(
                f"{key} has no part in a prediction. These do: {', '.join(_CHANGEABLE)}."
            )
    here = ["launcher={_name_:local}"] * ("launcher" not in keys)
    tree = with_plugins(run.config_file, [*here, *usual_overrides(run), *overrides])
    if isinstance(data := tree.get(("data",)), dict):
        for name in data.keys() - {*SPLITS, "sampler"}:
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


def _with_input(tree: Tree, source: Path, record: dict[str, Any]) -> Key:
    """Makes data.test a dataset like the run's own, which reads all of `source`."""
    if not source.exists():
        raise UserError(f"There is no {source}.")
    key = _held_out(tree, ("test", "val", "train"))
    if key[1] == "train" and tree.get((*key, "transform")):
        _log.warning("The run has only data.train, so the input goes through its transforms.")
    # The first that reads a file, which may be inside a wrapper such as kfold.
    for at, node in walk(tree.get(key), key):
        if (
            not names_component(node)
            or live.is_live(name := node.get("_name_"))
            or "transform" in at
        ):
            continue
        arguments = signature_of(find_named(Dataset, name, Path.cwd())[1]).arguments
        if place := _place(arguments, node):
            break
    else:
        raise UserError(
            f"--input replaces the path that {dotted(key)} reads, and it has no such argument. "
            "Annotate one as a Path, or name another dataset with data.test=DATASET."
        )
    made, origin = tree.branch(at), Origin("--input", Path.cwd())
    values: dict[str, Any] = {place: str(source).replace("${", "\\${")}
    values |= {"unlabelled": True} if "unlabelled" in arguments else {}
    if "split" in arguments and "all" in typing.get_args(bare(arguments["split"].annotation)):
        values["split"] = "all"
    for name, value in record.get("targets", {}).items():
        if name in arguments and node.get(name) is None:
            values[name] = saved_form(value, {})
    for name, value in values.items():
        made.put((name,), Tree.of(value, origin))
    tree.put(("data", "test"), made)
    return ("data", "test")


def _place(arguments: dict[str, Argument], node: dict[str, Any]) -> str | None:
    given = [name for name in arguments if node.get(name) is not None]
    usual = [name for name in _PLACES if name in given and isinstance(node[name], str | list)]
    return next(iter(usual or [n for n in given if _takes_path(arguments[n].annotation)]), None)


def _check_target(out: Path, run: Run, config: dict[str, Any]) -> None:
    if out.suffix.lower() not in SUFFIXES or out.is_dir():
        raise UserError(f"--out is a file that ends in one of {', '.join(SUFFIXES)}.")
    read = {
        value for each in (config, run.config) for _, value in walk(each) if isinstance(value, str)
    }
    is_own = out in (run.weights_file, run.metrics_file) or out.is_relative_to(run.checkpoints_dir)
    if is_own or str(out) in read:
        raise UserError(
            f"{show_path(out)} is the run's own, or data that it reads. Choose another --out."
        )

"""Checks between the keys of an experiment, which no single signature can make."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from regkit.config.build import Builder
from regkit.config.check import is_broken
from regkit.config.component import Component, FromData, nested
from regkit.config.overrides import LENGTHS
from regkit.config.problems import BROKEN, Key, dotted
from regkit.config.signatures import REQUIRED, declared, signature_of
from regkit.config.tree import Tree, split_key
from regkit.kinds import lightning
from regkit.kinds.batch_layout import BatchLayout, TokenLayout
from regkit.kinds.contracts import KINDS, Strategies
from regkit.kinds.goal import lower_is_better
from regkit.kinds.intervals import check_intervals
from regkit.kinds.schema import TrainerConfig
from regkit.registry.errors import UserError
from regkit.registry.names import suggest
from regkit.runs.forks import known_values
from regkit.runs.weights import run_of_weights

SPLITS = ("train", "val", "test")
FROM_TRAINER = ("trainer.steps_per_epoch", "trainer.total_steps")
_CUT_TOGETHER = (("train", "val"), ("all", "val"), ("train", "all"))
_PLACES = ("path", "root", "source", "files", "name", "keys", "field")
_CUTS = ("val_size", "val_fraction", "split_seed", "folds", "fold", "stratify")
_READING = ("fitted", "classes", "vocabulary", "transform", "shuffle_buffer", "streaming")
IF_OVERLAP_IS_MEANT = "If the overlap is meant: data.may_overlap=true"
_INEXACT = {
    "whole_batch": "takes each rank's whole share at once, whose size follows the processes",
    "splits_by_rank": "splits itself by rank",
    "splits_by_worker": "splits itself by worker",
    "unrepeatable": "does not repeat its samples",
}


def _arguments(part: Any) -> dict[str, Any]:
    return part.arguments if isinstance(part, Component) else {}


def takes_steps(job: Component) -> bool:
    asks = signature_of(job.factory).arguments
    return "loop" in asks and getattr(job.factory, "takes_steps", True)


def cross_check(parts: dict[str, Any], tree: Tree, processes: int | None) -> None:
    reported = {problem.key[:length] for problem in tree.problems for length in (1, 2)}
    misspelled = " ".join(problem.message for problem in tree.problems)
    checks = _requirements, _sources, _watched_metrics, _held_out, _folded_streams, _inexact_parts
    for key, message in (complaint for check in checks for complaint in check(parts)):
        if f"Did you mean '{key[-1]}'" not in misspelled or key in reported:
            tree.report(key, message)
    trainer = _arguments(parts["trainer"])
    if len(given := [name for name in LENGTHS if trainer.get(name) is not None]) > 1:
        is_first_kept = tree.origin(("trainer", given[0])).is_override
        keep, drop = given[:2] if is_first_kept else (given[1], given[0])
        message = f"Give {given[0]} or {given[1]}, not both. Add trainer.{drop}=null."
        tree.report(("trainer", keep), message)
    for key, message in _batch_units(parts, tree):
        tree.report(key, message)
    _check_split(parts, tree, processes)
    if lightning.runs_on_lightning(parts["job"]):
        counts = [processes] if processes else planned_processes(parts["launcher"])
        for key, message in lightning.find_problems(parts, tree, counts):
            tree.report(key, message)
    elif isinstance(parts["job"], Component) and takes_steps(parts["job"]):
        for key, message in check_intervals(parts, tree):
            if all(problem.key != key for problem in tree.problems):
                tree.report(key, message)


def _requirements(parts: dict[str, Any]) -> Iterator[tuple[Key, str]]:
    job, data, trainer = parts["job"], _arguments(parts["data"]), _arguments(parts["trainer"])
    if not isinstance(job, Component):
        return
    asks = signature_of(job.factory).arguments
    needs = {name for name, argument in asks.items() if argument.default is REQUIRED}
    if "optimizer" in needs and not wants_function(job, "optimizer"):
        needs.add("model")
    for name in ("model", "task"):
        if name in needs and parts[name] is None:
            yield (name,), f"The job '{job.name}' needs a {name}. `regkit list {name}` shows them."
    if "task" not in asks and not is_broken(parts["task"]) and declared(parts["task"], "trains"):
        unused = f"The job '{job.name}' builds no task, so its `trains` would not be trained."
        yield ("task",), f"{unused} Move those weights into the model, or use job=train."
    usable = SPLITS[1:] if "loop" in asks and not takes_steps(job) else SPLITS
    if "data" in needs and data and takes_steps(job) and data["train"] is None:
        yield ("data", "train"), f"The job '{job.name}' needs data.train, a dataset."
    elif "data" in needs and data and all(data[split] is None for split in usable):
        yield ("data", "val"), f"The job '{job.name}' needs a dataset, such as data.val."
    counts_steps = takes_steps(job) and not lightning.runs_on_lightning(job)
    if counts_steps and trainer and trainer["steps"] is None:
        unit = next((name for name in LENGTHS if trainer[name] is not None), None)
        if unit is None:
            yield ("trainer", "steps"), "Say how long to train: trainer.steps or trainer.epochs."
        elif data and data["train"] is None and "data" not in needs:
            yield ("trainer", unit), f"{unit.title()} need data.train. Give trainer.steps instead."


def wants_function(job: Component, name: str) -> bool:
    """Return whether the job wants the factory, as with `optimizer: regkit.Optimizer`.

    A bare `optimizer` argument asks for the built object.
    """
    annotation = signature_of(job.factory).arguments[name].annotation
    return any(annotation is kind for kind in KINDS)


def _sources(parts: dict[str, Any]) -> Iterator[tuple[Key, str]]:
    data = _arguments(parts["data"])
    present = [split for split in SPLITS if data.get(split) is not None]
    recorded = () if "train" in present else _recorded_by_source(parts["job"])
    for wanted in nested(parts):
        if not isinstance(wanted, FromData) or not data or wanted.source in recorded:
            continue
        source = split_key(wanted.source)
        if wanted.key[0] in ("trainer", "launcher", "seed", "name", "plugins", "debug"):
            yield wanted.key, "_from_ cannot be used here: this is needed before the data is built."
        elif wanted.source in FROM_TRAINER:
            if wanted.key[0] == "data" and wanted.key[1] in SPLITS:
                yield wanted.key, f"{wanted.source} is known only once the datasets are built."
        elif source[:1] == ("trainer",):
            known = " and ".join(FROM_TRAINER)
            yield wanted.key, f"_from_ reads {known}. For a key, write ${{{wanted.source}}}."
        elif len(source) < 2 or source[0] != "data" or source[1] not in present:
            hint = suggest(dotted(source[:2]), [f"data.{split}" for split in present])
            yield wanted.key, f"_from_ reads from a dataset, and {wanted.source} is in none. {hint}"
        elif wanted.key[0] == "data" and wanted.key[1] in SPLITS[: SPLITS.index(source[1]) + 1]:
            yield wanted.key, f"{wanted.source} is not built yet. The order is train, val, test."


def _recorded_by_source(job: Any) -> list[str]:
    """Return what `_from_` can read of data.train from the run that the job scores."""
    source = _arguments(job).get("source")
    run = isinstance(source, Path) and not takes_steps(job) and run_of_weights(source)
    return [name for name in known_values(run) if name.startswith("data.train")] if run else []


def _held_out(parts: dict[str, Any]) -> Iterator[tuple[Key, str]]:
    """Find the overlaps that a config shows, before the queue. A run compares the built data."""
    data = _arguments(parts["data"])
    train = _arguments(data.get("train"))
    held_out: list[Any] = [data.get("val"), data.get("test")] * (not data.get("may_overlap"))
    for part in (e for each in held_out for e in (each.values() if type(each) is dict else [each])):
        own = _arguments(part)
        if not (train and own) or is_broken([train, own]) or part.name != data["train"].name:
            continue
        splits, label = (train.get("split"), own.get("split")), dotted(part.key)
        differing = [n for n in own if train.get(n) != own[n] and n not in _READING]
        if splits[0] == splits[1] and "fold" in train.keys() & own.keys():
            yield (*part.key, "split"), "It is data.train's too. Make that 'train', and this 'val'."
        elif splits[0] == splits[1] is not None and is_built_in(part) and not differing:
            fix = "Give data.train split: train, and this split: val."
            yield (*part.key, "split"), f"It is data.train's too. {fix} {IF_OVERLAP_IS_MEANT}"
        may_be_places = _PLACES if is_built_in(part) else own.keys() - {"split", *_CUTS}
        if splits not in _CUT_TOGETHER or any(name in may_be_places for name in differing):
            continue
        if splits != ("train", "val"):
            key, fix = (data["train"].key, "train") if splits[0] == "all" else (part.key, "val")
            message = f"'all' has the samples of both, so {label} would hold training samples."
            yield (*key, "split"), f"{message} Make it '{fix}'."
        for name in _CUTS if splits == ("train", "val") and _is_same_dataset(train, own) else ():
            values = own.get(name), train.get(name)
            is_size = name.startswith("val_") and {*map(type, values)} <= {int, float}
            if operator.gt(*values) if is_size else operator.ne(*values):  # type: ignore[arg-type]
                message = f"It is {own.get(name)} here and {train.get(name)} in data.train."
                yield (*part.key, name), f"{message} Make them equal, or the splits overlap."


def _is_same_dataset(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Return whether the datasets that two wrappers hold, if any, read the same data."""
    inner = [_arguments(each.get("dataset")) for each in (one, other)]
    return all(inner[0].get(name) == inner[1].get(name) for name in (*_PLACES, "split"))


def is_built_in(part: Component) -> bool:
    return str(getattr(part.factory, "__module__", "")).startswith("regkit.components.")


def _folded_streams(parts: dict[str, Any]) -> Iterator[tuple[Key, str]]:
    """Report a stream class inside `kfold`, which itself refuses a stream from a function."""
    for part in nested(parts["data"]):
        inner = _arguments(part).get("dataset")
        if isinstance(inner, Component) and part.factory.__module__.endswith("datasets.kfold"):
            bases = {base.__name__ for base in getattr(inner.factory, "__mro__", ())}
            only_iterates = hasattr(inner.factory, "__iter__") and not hasattr(
                inner.factory, "__getitem__"
            )
            if "IterableDataset" in bases or only_iterates:
                reason = f"kfold picks samples by index, and '{inner.name}' is a stream."
                yield inner.key, f"{reason} Give it a dataset with __getitem__ and __len__."


def _watched_metrics(parts: dict[str, Any]) -> Iterator[tuple[Key, str]]:
    trainer, data = _arguments(parts["trainer"]), _arguments(parts["data"])
    metric, mode = trainer.get("keep_best"), trainer.get("keep_best_mode")
    if isinstance(metric, str) and mode is not BROKEN:
        try:
            lower_is_better(metric, mode or "auto")
        except ValueError as error:
            yield ("trainer", "keep_best"), str(error).replace("the mode", "keep_best_mode")
    if lightning.runs_on_lightning(parts["job"]):  # whose module and loaders decide the rest
        return
    if isinstance(metric, str) and not metric.startswith(("val/", "val_")):
        yield ("trainer", "keep_best"), f"It takes a validation metric, such as val/{metric}."
    if not (isinstance(parts["job"], Component) and takes_steps(parts["job"]) and data and trainer):
        return
    if trainer["test_on"] == "best" and (data["val"] is None or metric is None):
        yield ("trainer", "test_on"), "A best checkpoint needs data.val and trainer.keep_best."
    for part in nested([parts["hooks"], parts["scheduler"]]):
        metric = _arguments(part).get("metric")
        if isinstance(metric, str) and metric.startswith("val/") and data["val"] is None:
            yield part.key, f"'{part.name}' watches {metric}, but there is no data.val."


def _inexact_parts(parts: dict[str, Any]) -> Iterator[tuple[Key, str]]:
    is_exact = _arguments(parts["trainer"]).get("exact") is True
    for part in nested([parts["task"], parts["data"]]) if is_exact else ():
        if not isinstance(part, Component) or is_broken(part):
            continue
        if reason := why_inexact(f"'{part.name}'", functools.partial(declared, part)):
            yield part.key, reason


def why_inexact(name: str, attribute: Callable[[str], Any]) -> str | None:
    """Return why a task or a dataset rules out `trainer.exact`, or None.

    `attribute` reads the class at the config check, and the built object in the run.
    """
    for flag, cause in _INEXACT.items():
        if attribute(flag) is True:
            fix = "Set trainer.exact=false."
            return f"trainer.exact is not supported when {name} {cause} ({flag}). {fix}"
    return None


def _batch_units(parts: dict[str, Any], tree: Tree) -> Iterator[tuple[Key, str]]:
    """Report keys that count batches in the wrong unit, samples or tokens, and would be ignored."""
    trainer, sampler = _arguments(parts["trainer"]), _arguments(parts["data"]).get("sampler")
    if trainer.get("batch_tokens") is None:
        if trainer.get("micro_batch_tokens") is not None:
            yield ("trainer", "micro_batch_tokens"), "It needs trainer.batch_tokens."
        elif trainer and trainer["batch_size"] is None:
            yield ("trainer", "batch_size"), "Give a number, or else trainer.batch_tokens."
        return
    if trainer["batch_size"] and tree.origin(key := ("trainer", "batch_size")).is_override:
        yield key, "It has no effect with batch_tokens. Add trainer.batch_tokens=null."
    if trainer["micro_batch_size"]:
        fix = "Set it to null, and bound a forward pass with micro_batch_tokens."
        yield ("trainer", "micro_batch_size"), f"It does not go with batch_tokens. {fix}"
    if isinstance(sampler, Component) and sampler.name != "shuffle":
        yield sampler.key, "trainer.batch_tokens chooses the samples itself. Remove one of the two."


def _check_split(parts: dict[str, Any], tree: Tree, processes: int | None) -> None:
    trainer = _arguments(parts["trainer"])
    unit = "size" if trainer.get("batch_tokens") is None else "tokens"
    sizes = trainer.get(f"batch_{unit}"), trainer.get(f"micro_batch_{unit}")
    if sizes[1] == "auto":  # which always has a choice, if the batch can be shared out at all
        sizes = sizes[0], 1 if trainer.get("exact") else None
    if not isinstance(sizes[0], int) or not isinstance(sizes[1], int | None):
        return
    if lightning.runs_on_lightning(parts["job"]) and not lightning.sets_batches(parts, tree):
        return
    counts: list[int] = []
    if isinstance(parts["job"], Component) and takes_steps(parts["job"]):
        counts = [processes] if processes else planned_processes(parts["launcher"])
    whole_batch = declared(parts["task"], "whole_batch") is True
    is_exact = trainer.get("exact") is True and bool(counts) and not whole_batch
    try:
        for count in sorted(counts, reverse=is_exact) or [1]:
            rest = count, whole_batch and bool(counts), is_exact
            if unit == "size":
                BatchLayout.of(sizes[0], sizes[1], *rest)
            else:
                TokenLayout.of_tokens(sizes[0], sizes[1], 1, *rest)
    except UserError as error:
        why = f" The launcher may use {', '.join(map(str, counts))} processes." * (len(counts) > 1)
        key = f"micro_batch_{unit}" if sizes[1] else "exact" if is_exact else f"batch_{unit}"
        tree.report(("trainer", key), f"{error}{why}")


def planned_processes(launcher: Any) -> list[int]:
    """Return the process counts from the launcher's `planned_processes(...)`, if it has one."""
    planned = None if is_broken(launcher) else declared(launcher, "planned_processes")
    return [planned] if isinstance(planned, int) else list(planned or ())


_NOT_ELEMENTWISE = {"Adafactor", "LBFGS", "Muon", "SparseAdam"}
"""Optimizer classes of torch, transformers and regkit, whatever name the config gives them."""


def check_backends(parts: dict[str, Any], tree: Tree) -> str | None:
    """Check an otherwise valid config against its strategy, and return any implied device."""
    trainer: TrainerConfig = Builder().build(parts["trainer"])
    implied: str | None = getattr(parts["launcher"].factory, "device", None)
    if implied and trainer.device not in ("auto", implied):
        tree.report(("trainer", "device"), f"launcher={parts['launcher'].name} runs on {implied}.")
    implied = implied or lightning.implied_device(parts["job"])
    device = implied or trainer.device
    strategy = strategy_class(trainer, device)
    for key, message in strategy.check(trainer, device):
        tree.report(("trainer", *key), message)
    if trainer.exact and (device in ("xla", "mps") or not _chosen(trainer).when_exact):
        key = f"device={device}" if device in ("xla", "mps") else f"strategy={trainer.strategy}"
        fix = "Set trainer.exact=false, or use the strategy ddp on the CPU or on CUDA."
        tree.report(("trainer", "exact"), f"trainer.exact is not supported with {key}. {fix}")
    if trainer.batch_tokens and (device == "xla" or not strategy.takes_token_batches):
        key = "device=xla" if device == "xla" else f"strategy={trainer.strategy}"
        tree.report(("trainer", "batch_tokens"), f"It does not work with trainer.{key}.")
    if trainer.micro_batch_size == "auto" and takes_steps(parts["job"]):
        cause = f"trainer.strategy={trainer.strategy}" * strategy.is_sharded
        cause = "XLA" if device == "xla" else cause
        if cause := "the job `lightning`" if lightning.runs_on_lightning(parts["job"]) else cause:
            message = f"`auto` does not work with {cause}. Give a number."
            tree.report(("trainer", "micro_batch_size"), message)
    if trainer.sync_batchnorm and (trainer.exact or device == "xla"):
        key = "exact" if trainer.exact else "device=xla"
        tree.report(("trainer", "sync_batchnorm"), f"It does not work with trainer.{key}.")
    if trainer.checkpoint_format == "sharded" and not strategy.writes_shards:
        key = "device=xla" if device == "xla" else f"strategy={trainer.strategy}"
        tree.report(("trainer", "checkpoint_format"), f"With {key}, it has to be plain.")
    for part in nested(parts):
        if isinstance(part, Component) and (refusal := _refusal(part, trainer, strategy)):
            tree.report(part.key, refusal)
    for name in set(Strategies.registered_names()) - {trainer.strategy}:
        for key, origin in tree.origins.items():
            if key[:2] == ("trainer", name) and key[2:] and origin.is_override:
                tree.report(key, f"This has no effect without trainer.strategy={name}.")
    return implied


def _chosen(trainer: TrainerConfig) -> Any:
    return Strategies.get_value_from_registry(trainer.strategy)


def strategy_class(trainer: TrainerConfig, device: str) -> Any:
    chosen = _chosen(trainer)
    exact = chosen.when_exact if trainer.exact else None
    name = chosen.on_device.get(device) or exact or trainer.strategy
    return Strategies.get_value_from_registry(name)


def _refusal(part: Component, trainer: TrainerConfig, strategy: Any) -> str | None:
    classes = {each.__name__ for each in getattr(part.factory, "__mro__", ())}
    if strategy.is_sharded and "Optimizer" in classes and classes & _NOT_ELEMENTWISE:
        return f"'{part.name}' needs whole tensors, and {trainer.strategy} shards them."
    if strategy.takes_one_module and declared(part, "trains"):
        return f"'{part.name}' has weights to train, and {trainer.strategy} trains only the model."
    refused = declared(part, "refuses_strategies") or ()
    if trainer.strategy not in refused:
        return None
    reason = f" {refused[trainer.strategy]}" if isinstance(refused, Mapping) else ""
    return f"'{part.name}' does not work with trainer.strategy={trainer.strategy}.{reason}"

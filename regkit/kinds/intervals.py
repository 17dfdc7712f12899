"""Checks what an experiment counts in epochs, and that watched metrics are measured in time."""

import re
from collections.abc import Iterator
from typing import Any

from regkit.config.check import is_broken
from regkit.config.component import Component, FromData, nested
from regkit.config.problems import Key
from regkit.config.signatures import REQUIRED, signature_of
from regkit.config.tree import Tree
from regkit.kinds.contracts import Scheduler

ASK_FOR_INTERVAL = (
    "Add trainer.scheduler_interval=epoch to advance it once per epoch, or "
    "trainer.scheduler_interval=step to advance it after every step."
)
_IN_STEPS = re.compile(r"(.*_)?steps(_per_epoch)?")
_PER_ADVANCE = re.compile(r".*(gamma|decay_rate|decay_factor|milestones|step_size).*|decay|factor")


def check_intervals(parts: dict[str, Any], tree: Tree) -> Iterator[tuple[Key, str]]:
    """Check a job that takes steps. A stored run's own parts pass, so that it can resume."""
    trainer = getattr(parts["trainer"], "arguments", None)
    if not trainer or is_broken(parts["trainer"]):
        return
    unused = {"scheduler"} - signature_of(parts["job"].factory).arguments.keys()
    for part in nested([part for name, part in parts.items() if name not in unused]):
        if isinstance(part, Component) and not is_broken(part) and not _is_stored(part, tree):
            if part.kind is Scheduler and not _is_plateau(part.factory):
                yield from _check_unit(part, trainer)
            if trainer["epochs"] and part.key[:2] == ("data", "train"):
                yield from _check_windows(part)
            if not (trainer["epochs"] or trainer["eval_every"]):
                yield from _check_watcher(part)


def _is_stored(part: Component, tree: Tree) -> bool:
    origin = tree.origin((*part.key, "_name_"))
    return not origin.is_override and (origin.folder / "run.json").exists()


def _is_plateau(factory: Any) -> bool:
    names = (each.__name__ for each in getattr(factory, "__mro__", ()))
    step = getattr(factory, "step", None)
    arguments = signature_of(step).arguments.values() if callable(step) else ()
    required = " ".join(each.name for each in arguments if each.default is REQUIRED)
    return any("Plateau" in name for name in names) or "metric" in required or "loss" in required


def _check_unit(part: Component, trainer: dict[str, Any]) -> Iterator[tuple[Key, str]]:
    interval = trainer["scheduler_interval"]
    if interval is None and trainer["epochs"] and not _counts_steps(part, trainer["epochs"]):
        cause = f"The run's length is in epochs, and '{part.name}' may count epochs or steps."
        yield part.key, f"{cause} {ASK_FOR_INTERVAL}"
    for each in part.arguments.values() if interval == "epoch" else ():
        if _is_step_count(each):
            cause = f"{each.source} counts steps, and the scheduler advances once per epoch."
            yield each.key, f"{cause} Set trainer.scheduler_interval=step."


def _is_step_count(value: Any) -> bool:
    return isinstance(value, FromData) and value.source.startswith("trainer.")


def _counts_steps(part: Component, epochs: float) -> bool:
    """Return whether a scheduler has a length in steps, and nothing that may be meant per epoch."""
    arguments = {name: value for name, value in part.arguments.items() if value is not None}
    in_steps = {n for n, v in arguments.items() if _IN_STEPS.fullmatch(n) or _is_step_count(v)}
    if "steps_per_epoch" in in_steps:  # it converts its epochs itself
        return True
    is_told_length = "total_steps" in signature_of(part.factory).arguments
    if not (in_steps or is_told_length):
        return False
    for name, value in arguments.items():
        if name in in_steps:
            may_be_epochs = value == epochs and "warmup" not in name
        else:
            items = value if isinstance(value, list | tuple) else [value]
            is_count = any(type(each) is int and each > 1 for each in items)
            is_named_so = "epoch" in name and name != "last_epoch"
            may_be_epochs = is_count or is_named_so or bool(_PER_ADVANCE.fullmatch(name))
        if may_be_epochs:
            return False
    return True


def _check_windows(part: Component) -> Iterator[tuple[Key, str]]:
    arguments = part.arguments
    is_text = getattr(part.factory, "__module__", "") == "regkit.components.datasets.text"
    if is_text and arguments["split"] == "train" and arguments.get("stride") is None:
        context = arguments["context"]
        fix = f", or give it stride: {context}" * ("stride" in arguments)
        cause = f"A window starts at every token, so an epoch is {context} passes over the text."
        yield part.key, f"{cause} Count in trainer.tokens or trainer.steps{fix}."


def _check_watcher(part: Component) -> Iterator[tuple[Key, str]]:
    is_plateau = part.kind is Scheduler and _is_plateau(part.factory)
    is_early_stop = getattr(part.factory, "__name__", "") == "EarlyStop"
    metric = part.arguments.get("metric", getattr(part.factory, "metric", "val/loss"))
    if (is_plateau or is_early_stop) and str(metric).startswith(("val/", "val_")):
        cause = f"'{part.name}' watches {metric}, which is measured only after the last step."
        yield part.key, f"{cause} Set trainer.eval_every."

"""Which differences in a config matter to a run that already exists."""

from pathlib import Path
from typing import Any

from regkit.config.component import Component
from regkit.config.differences import Difference
from regkit.config.problems import Key
from regkit.kinds.plan import Plan
from regkit.kinds.registries import Job, Optimizer, Scheduler, Task

_HOW_IT_RUNS = ("name", "launcher", "loggers", "debug", "profiler")
_HOW_THE_TRAINER_RUNS = ("workers", "max_time", "checkpoint_every", "keep_last")
_LOCATIONS = {"source", "tokenizer", "files"}


def is_another_experiment(change: Difference) -> bool:
    """For `run --out`. A variable counts where it is used."""
    top, *rest = change.key
    harmless = top == "trainer" and rest[0] in _HOW_THE_TRAINER_RUNS
    return not (harmless or top in _HOW_IT_RUNS or top == "vars")


def why_not_at_resume(change: Difference, plan: Plan) -> str | None:
    """None if the change can take effect in the middle of a run."""
    key = change.key
    if key[0] in (*_HOW_IT_RUNS, "hooks", "plugins") or key[:2] in (
        ("data", "val"),
        ("data", "test"),
    ):
        return None
    if key[0] == "vars":
        return "variables were filled in at launch, so override the keys that use it"
    if key[0] == "trainer":
        return "the data position is counted in batches" if key[1] == "batch_size" else None
    are_paths = all(str(side).startswith("/") for side in (change.old, change.new))
    if isinstance(_value_at(plan.parts, key), Path) or (are_paths and _LOCATIONS & set(key[-2:])):
        return None  # the same files in another place
    around = [c for c in plan.components() if c.kind and key[: len(c.key)] == c.key != key]
    owner = max(around, key=lambda component: len(component.key), default=None)
    if owner and owner.kind in (Optimizer, Scheduler, Task, Job):
        inside = key[len(owner.key) :]
        regroups = inside[0] == "groups" and (len(inside) < 3 or inside[2] in ("match", "type"))
        if regroups:
            return "the optimizer's state is stored by group"
        if not any(
            isinstance(side, dict) and "_name_" in side for side in (change.old, change.new)
        ):
            return None
    if key[0] in ("seed", "data"):
        return "the steps so far were drawn with the old value"
    return "the checkpoint was made with the old value"


def _value_at(value: Any, key: Key) -> Any:
    for part in key:
        value = value.arguments if isinstance(value, Component) else value
        try:
            value = value[part]
        except (LookupError, TypeError):
            return None
    return value

"""What regkit passes to each kind of part, and what it checks beyond the signature."""

import inspect
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regkit.config.component import RULES, ArgumentProblem, Component, FromData, Rules
from regkit.config.problems import BROKEN
from regkit.config.signatures import declared, signature_of
from regkit.kinds import contracts as kinds
from regkit.kinds.selection import ParameterGroup
from regkit.registry.errors import UserError
from regkit.registry.names import near_matches, suggest
from regkit.runs.weights import Saved, find_saved

AROUND = ("around_run", "around_step", "around_eval")
HOOK_METHODS = (*AROUND, "before_update", "on_metrics")
JOB_ARGUMENTS = ("run", "loop", "model", "data", "task", "optimizer", "scheduler")
_OPTIONAL = {"optional": bool}
_LIGHTNING = {
    "on_(fit|train)_(start|end)|on_exception": "around_run",
    "on_train_batch_(start|end)": "around_step",
    "on_(validation|test)(_epoch)?_(start|end)": "around_eval, or on_metrics",
    "on_after_backward|on_before_optimizer_step": "before_update",
    "on_(save|load)_checkpoint": "state_dict and load_state_dict",
    "on_train_epoch_(start|end)": "around_eval, which follows each epoch under trainer.epochs",
}
_NOT_NEGATIVE = ("lr", "weight_decay", "momentum", "eps", "lr_decay", "alpha")


def _check_optimizer(component: Component) -> Iterator[ArgumentProblem]:
    yield from _check_options(component.arguments)
    arguments = component.arguments
    is_sgd = getattr(component.factory, "__module__", "") == "torch.optim.sgd"
    if is_sgd and arguments.get("nesterov") and arguments["momentum"] == 0:
        yield ("nesterov",), "Nesterov needs a momentum above 0."
    signature = signature_of(component.factory)
    options = list(signature.arguments)[1:]
    groups = component.extras.get("groups")
    for position, group in enumerate(groups if isinstance(groups, list) else ()):
        given = group.arguments if isinstance(group, Component) else {}
        for name in given.keys() - {"match", "type", *options}:
            if signature.others is None:
                hint = suggest(name, ["match", "type", *options])
                yield ("groups", position, name), f"'{component.name}' has no '{name}'. {hint}"
        for at, message in _check_options(given):
            yield ("groups", position, *at), message


def _check_options(options: dict[str, Any]) -> Iterator[ArgumentProblem]:
    def outside(value: Any, limit: float) -> bool:
        if value is None or value is BROKEN or isinstance(value, FromData | Component):
            return False
        return type(value) not in (int, float) or not 0 <= value < limit

    for name in _NOT_NEGATIVE:
        if not isinstance(options.get(name), list | tuple) and outside(options.get(name), math.inf):
            yield (name,), f"It should be a number, 0 or more; got {options[name]!r}."
    betas = options.get("betas")
    if isinstance(betas, list | tuple) and any(outside(beta, 1) for beta in betas):
        yield ("betas",), f"Each should be at least 0 and below 1; got {list(betas)}."


def _instead_of_lightnings(method: str) -> str | None:
    return next((ours for theirs, ours in _LIGHTNING.items() if re.fullmatch(theirs, method)), None)


def _check_hook(component: Component) -> Iterator[ArgumentProblem]:
    hook = component.factory
    if not isinstance(hook, type):
        return
    for name in AROUND:
        method = getattr(hook, name, None)
        if method and not inspect.isgeneratorfunction(inspect.unwrap(method)):
            yield (), f"{hook.__name__}.{name} needs one `yield`, where the work happens."
    for name in vars(hook).keys() - set(HOOK_METHODS):
        if instead := _instead_of_lightnings(name):
            yield (), f"regkit never calls {hook.__name__}.{name}. Use {instead}."
        elif name.startswith(("around_", "before_", "after_", "on_")):
            for meant in near_matches(name, HOOK_METHODS)[:1]:
                if not hasattr(hook, meant):
                    yield (), f"regkit never calls {hook.__name__}.{name}. Did you mean {meant}?"


def _check_job(component: Component) -> Iterator[ArgumentProblem]:
    try:
        saved_for(component)
    except UserError as error:
        yield (), str(error)


def saved_for(job: Component) -> Saved | None:
    """Return the weights that regkit loads for a job such as `evaluate`."""
    source, checkpoint = job.arguments.get("source"), job.arguments.get("checkpoint", "final")
    if declared(job, "loads_source") and isinstance(source, Path) and checkpoint is not BROKEN:
        return find_saved(source, checkpoint)
    return None


def _check_dataset(component: Component) -> Iterator[ArgumentProblem]:
    files_read = getattr(component.factory, "files_read", None)
    if callable(files_read) and "self" in signature_of(files_read).arguments:
        fix = "Make it a @staticmethod that takes the constructor's arguments that it needs."
        yield (), f"files_read is called before the dataset is built. {fix}"


RULES.update(dict.fromkeys(kinds.KINDS, Rules()))
RULES |= {
    kinds.Sampler: Rules(
        supplied=("dataset",), offered=("size", "seed", "batch_size"), methods=("indices",)
    ),
    kinds.Dataset: Rules(
        offered=("run_seed",), extras={"_seed_": int | None}, check=_check_dataset
    ),
    kinds.Transform: Rules(may_take_first=True),
    kinds.Model: Rules(
        offered=(
            "run_precision",
            "run_tokenizer",
            "tokenizer_size",
            "run_trains_adapters",
            "run_classes",
        ),
        extras={"_init_": kinds.InitScheme | list[kinds.InitScheme] | None},
        methods=("named_parameters",),
        stands_for="torch.nn.modules.module.Module",
    ),
    kinds.InitScheme: Rules(methods=("apply",)),
    kinds.Task: Rules(
        offered=("run_tokenizer",), methods=("step",), method_arguments=("model", "batch")
    ),
    kinds.Optimizer: Rules(
        takes_first=True, extras={"groups": list[ParameterGroup]}, check=_check_optimizer
    ),
    kinds.Scheduler: Rules(takes_first=True, offered=("total_steps",)),
    kinds.Hook: Rules(extras=_OPTIONAL, offered=("data",), methods=HOOK_METHODS, check=_check_hook),
    kinds.Profiler: Rules(
        extras=_OPTIONAL, offered=("data",), methods=HOOK_METHODS, check=_check_hook
    ),
    kinds.Logger: Rules(extras=_OPTIONAL, methods=("log",)),
    kinds.Launcher: Rules(methods=("launch",)),
    kinds.Job: Rules(supplied=JOB_ARGUMENTS, check=_check_job),
}

"""Freezes and places the modules that a task or a hook holds."""

import logging
from collections.abc import Callable
from typing import Any

from torch import nn

from regkit.engine.holdings import is_metric, is_users_class, modules_held_by
from regkit.engine.modes import modes_of, set_modes
from regkit.runtime import world
from regkit.weights.task_weights import TaskWeights


def place_held_modules(
    holders: dict[str, Any],
    trained: TaskWeights | None,
    place: Callable[[str, nn.Module], None],
    announce: bool = True,
) -> int:
    """A teacher or a metric that a task or a hook holds is on the device, and never trained.

    Returns the number of their parameters.
    """
    exempt = (
        {id(each) for each in (*trained.modules(), *trained.parameters())} if trained else set()
    )
    modes = modes_of([trained] if trained else [])
    held = {p: m for name, part in holders.items() for p, m in modules_held_by(name, part).items()}
    held = {path: module for path, module in held.items() if id(module) not in exempt}
    sizes: dict[int, int] = {}
    for path, module in held.items():
        sizes |= _freeze_held(path, module, exempt, announce)
    for path, module in held.items():
        place(path, module)
    set_modes(modes)
    return sum(sizes.values())


def _freeze_held(path: str, module: nn.Module, exempt: set[int], announce: bool) -> dict[int, int]:
    """Returns the size of each parameter that counts as frozen, by its id."""
    own = {id(each): each for each in module.parameters() if id(each) not in exempt}
    sizes = {} if is_metric(module) else {key: each.numel() for key, each in own.items()}
    if sizes and announce and world.current().rank == 0:
        was_trainable = any(parameter.requires_grad for parameter in own.values())
        how = (
            "name it in the task's `trains`"
            if path.startswith("task")
            else "move it into the model"
        )
        fix = f" To train them, {how}. If this is meant, freeze it yourself."
        logging.getLogger(__name__).log(
            logging.WARNING if was_trainable else logging.INFO,
            f"{path} has {sum(sizes.values()):,} parameters, which are not trained."
            + fix * was_trainable,
        )
    is_of_task = path.startswith("task.")
    if announce and is_of_task and not own and any(map(_reads_mode, module.modules())):
        logging.getLogger(__name__).warning(
            f"{path} reads self.training, and a held module is always in eval mode. To have it "
            "follow the model's mode, name it in the task's `trains`."
        )
    module.eval()
    for parameter in own.values():
        parameter.requires_grad_(False)
    return sizes


def _reads_mode(module: nn.Module) -> bool:
    code = (
        getattr(getattr(type(module), "forward", None), "__code__", None)
        if is_users_class(type(module))
        else None
    )
    return code is not None and "training" in code.co_names

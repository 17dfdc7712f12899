"""Restores an optimizer or a scheduler without undoing what a resume has overridden.

Loading a state dict puts back the old rate along with the momentum. So a checkpoint also holds
the settings as they were built, and whatever is built differently now wins over the saved value.
"""

import copy
from typing import Any

import torch

from regkit.runtime.torch_private.optim import closed_form_rates


def is_scheduler(part: Any) -> bool:
    return isinstance(part, torch.optim.lr_scheduler.LRScheduler) or hasattr(part, "is_scheduler")


def is_optimizer(part: Any) -> bool:
    return hasattr(part, "param_groups") and hasattr(part, "step")


def as_built(part: Any) -> Any:
    if is_scheduler(part):
        return copy.deepcopy(part.state_dict())
    return [{n: copy.deepcopy(v) for n, v in g.items() if n != "params"} for g in part.param_groups]


def _with_changes(saved: Any, then: Any, now: Any) -> Any:
    if repr(then) == repr(now):
        return saved
    if type(saved) is type(then) is type(now) is dict:
        changed = {n: _with_changes(saved.get(n), then.get(n), now[n]) for n in now}
        return saved | changed
    if type(saved) is type(then) is type(now) is list and len(then) == len(now) <= len(saved):
        return [*map(_with_changes, saved, then, now), *saved[len(now) :]]
    return now


def restore(part: Any, saved: Any, then: Any, now: Any) -> None:
    (_restore_scheduler if is_scheduler(part) else _restore_optimizer)(part, saved, then, now)


def _restore_optimizer(optimizer: Any, saved: dict[str, Any], then: Any, now: Any) -> None:
    groups = _with_changes(saved["param_groups"], then, now)
    for group, old, before, after in zip(groups, saved["param_groups"], then, now, strict=False):
        # A schedule has moved the rate since, so the new one is moved by as much.
        base = "initial_lr" if "initial_lr" in after and "initial_lr" in before else "lr"
        if base in after:
            moved = before[base] != after[base]
            ratio = old["lr"] / before[base] if before[base] else 1.0
            group["lr"] = after[base] * ratio if moved else old["lr"]
    optimizer.load_state_dict(saved | {"param_groups": groups})


def _restore_scheduler(scheduler: Any, saved: Any, then: Any, now: Any) -> None:
    scheduler.load_state_dict(_with_changes(saved, then, now))
    if repr(then) != repr(now) and (rates := closed_form_rates(scheduler)):
        for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

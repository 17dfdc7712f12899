"""Restores an optimizer or a scheduler without undoing what a resume has overridden.

Loading a state dict puts back the old rate along with the momentum. So a checkpoint also holds
the settings as they were built, and whatever is built differently now wins over the saved value.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from regkit.engine.holdings import attributes_of, parameters_of
from regkit.engine.schedulers import is_optimizer, is_scheduler, stepper, watches_metric
from regkit.weights.shards import is_sharded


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


def _has_changed(then: Any, now: Any) -> bool:
    """Return whether a setting differs. One that only one side has is due to other code."""
    if type(then) is type(now) is dict:
        return any(_has_changed(then[name], now[name]) for name in then.keys() & now.keys())
    if type(then) is type(now) is list and len(then) == len(now):
        return any(map(_has_changed, then, now))
    return repr(then) != repr(now)


def restore_optimizer(optimizer: Any, saved: dict[str, Any], then: Any, now: Any) -> None:
    groups = _with_changes(saved["param_groups"], then, now)
    for group, old, before, after in zip(groups, saved["param_groups"], then, now, strict=False):
        # A schedule has moved the rate since, so the new one is moved by as much.
        base = "initial_lr" if "initial_lr" in after and "initial_lr" in before else "lr"
        if base in after:
            moved = before[base] != after[base]
            ratio = old["lr"] / before[base] if before[base] else 1.0
            group["lr"] = after[base] * ratio if moved else old["lr"]
    wrapped = filter(is_optimizer, attributes_of(optimizer).values())
    built = [(each, list(each.param_groups)) for each in (*wrapped, optimizer)]
    optimizer.load_state_dict(saved | {"param_groups": groups})
    # torch has made new groups, and a wrapper or the job may still hold the old ones.
    for each, old_groups in built:
        for index, (kept, loaded) in enumerate(zip(old_groups, each.param_groups, strict=False)):
            kept.update(loaded)
            each.param_groups[index] = kept
    _undo_casts(optimizer, saved)


def _undo_casts(optimizer: Any, saved: dict[str, Any]) -> None:
    """Restore the state's saved dtypes, as of a mask, a count or a float32 master copy.

    torch's `load_state_dict` casts all state to its parameter's dtype.
    """
    parameters = parameters_of([optimizer])
    if not isinstance(optimizer, torch.optim.Optimizer) or any(map(is_sharded, parameters)):
        return

    def uncast(loaded: Any, before: Any, parameter: Tensor) -> Any:
        if isinstance(loaded, dict) and isinstance(before, dict):
            loaded.update({k: uncast(v, before.get(k), parameter) for k, v in loaded.items()})
        elif type(loaded) in (list, tuple) and type(before) is type(loaded):
            return type(loaded)(map(uncast, loaded, before, [parameter] * len(loaded)))
        elif isinstance(loaded, Tensor) and isinstance(before, Tensor):
            # torch's own optimizers follow weights that were bfloat16 and are now float32.
            is_torchs = type(optimizer).__module__.startswith("torch.optim")
            follows = is_torchs and before.shape == parameter.shape
            return loaded if follows else before.to(loaded.device, copy=True)
        return before if isinstance(before, str) else loaded

    for index, before in saved.get("state", {}).items():
        if isinstance(index, int) and parameters[index] in optimizer.state:
            uncast(optimizer.state[parameters[index]], before, parameters[index])


def is_rescheduled(scheduler: Any, then: Any, now: Any, has_new_length: bool) -> bool:
    """Return whether the schedule differs from the saved one, and so has to be replayed.

    A function of the step, as LambdaLR has, may hide the run's length from the state.
    """
    may_follow = getattr(scheduler, "follows_length", False) or isinstance(scheduler, LambdaLR)
    is_changed = _has_changed(then, now) or (has_new_length and may_follow)
    return is_changed and not watches_metric(scheduler)


def restore_scheduler(scheduler: Any, saved: Any, then: Any, now: Any) -> None:
    scheduler.load_state_dict(_with_changes(saved, then, now))


@contextmanager
def replayed(schedulers: list[Any], optimizers: list[Any], steps: int) -> Iterator[None]:
    """Advance new schedulers by `steps`. What they set outlasts a restore inside the block.

    Most of torch's derive each rate from the last, so there is no other way to their value.
    """
    before = list(map(as_built, optimizers))
    steppers = list(map(stepper, schedulers))
    for count in range(1, steps + 1) if steppers else ():
        for advance in steppers:
            advance(count)
    after = list(map(as_built, optimizers))
    yield
    scheduled = [getattr(each, "optimizer", None) for each in schedulers]
    for optimizer, old_groups, new_groups in zip(optimizers, before, after, strict=True):
        for group, old, new in zip(optimizer.param_groups, old_groups, new_groups, strict=True):
            group.update({n: value for n, value in new.items() if repr(value) != repr(old.get(n))})
            if getattr(optimizer, "inner", optimizer) in scheduled:
                group["lr"] = new["lr"]

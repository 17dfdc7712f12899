"""Tries a schedule over the steps that an extension adds, before any of them is taken."""

import copy
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, CyclicLR

from regkit.components.schedulers import Constant
from regkit.engine.schedulers import check_lengths, lengths_of, members_of, stepper, watches_metric
from regkit.kinds.timeline import Timeline
from regkit.registry.errors import UserError

_ROUNDING = 1e-12
_CYCLE = 0.1
"""A schedule is cyclic if the rate has regained this share of a fall in the steps first planned."""


def stand_in_optimizer(groups: Sequence[dict[str, Any]]) -> torch.optim.Optimizer:
    """Return an optimizer with these groups' settings and none of their weights."""
    settings = copy.deepcopy([{n: v for n, v in g.items() if n != "params"} for g in groups])
    return torch.optim.SGD([g | {"params": [torch.zeros(1)]} for g in settings], momentum=0.9)


def check_extension(
    scheduler: Any, optimizers: Sequence[Any], timeline: Timeline, old_total: int, steps_done: int
) -> None:
    """Refuse a schedule that is too short for the run. `scheduler` is as built, and stays so."""
    if not timeline.checks_schedule or watches_metric(scheduler) or type(scheduler) is Constant:
        return
    check_lengths(scheduler)
    members = list(members_of(scheduler))
    is_single, follows_length = members == [scheduler], getattr(scheduler, "follows_length", None)
    is_cyclic = any(isinstance(each, CyclicLR | CosineAnnealingWarmRestarts) for each in members)
    length, unit = timeline.schedule_length, timeline.scheduler_interval
    # With other batches or data, the earlier total no longer says how many epochs were planned.
    is_rebatched = unit == "epoch" and timeline.data_offset
    planned = replace(timeline, total_steps=steps_done if is_rebatched else old_total)
    if (is_single and follows_length) or is_cyclic or planned.schedule_length >= length:
        return
    rates: list[list[float]] = []
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        rates.extend(_rates_of_copy(scheduler, optimizers, length))
    if len(rates) < max(1, planned.schedule_length):
        return  # the real scheduler gets further, so it needs state that the copy lacks
    stages = vars(scheduler).get("_milestones", ())
    if fault := _fault(rates, planned.schedule_length, length, stages, unit):
        name = next((n for m in members for n, v in lengths_of(m).items() if v != length), None)
        fix = f"Raise its {name or 'length'}, so that it lasts that long."
        if name and is_single and follows_length is not None:
            fix = f"To stretch it, add scheduler.{name}={length}."
        raise UserError(
            f"The schedule does not fit a run of {length:,} {unit}s: {fault}. {fix} "
            "If that rate is meant, add trainer.check_schedule=false."
        )


def describe_schedule_problem(
    scheduler: Any, optimizers: Sequence[Any], planned: int, left: int, unit: str
) -> str | None:
    """Describe what is wrong with a restored schedule that has more `left` than was `planned`."""
    if isinstance(scheduler, CyclicLR | CosineAnnealingWarmRestarts) or left <= planned:
        return None
    groups = [group for each in optimizers for group in each.param_groups]
    rates = [[float(group.get("initial_lr", group["lr"])) for group in groups]]
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        rates.extend(_rates_of_copy(scheduler, optimizers, left))
    stages = [each - scheduler.last_epoch + 1 for each in vars(scheduler).get("_milestones", ())]
    fault = _fault(rates, planned + 1, left + 1, stages, unit) if rates[1:] else None
    return fault and re.sub(rf" (after|from) {unit} .*", "", fault.replace("ends", "would end"))


def _rates_of_copy(scheduler: Any, optimizers: Sequence[Any], count: int) -> Iterator[list[float]]:
    """Yield all groups' rates, for each of the first `count` times that the scheduler advances."""
    modules = [each for each in vars(scheduler).values() if isinstance(each, torch.nn.Module)]
    copies: dict[int, Any] = {id(each): each for each in modules}
    groups = []
    for optimizer in (getattr(each, "inner", each) for each in optimizers):
        copies[id(optimizer)] = stand_in = stand_in_optimizer(optimizer.param_groups)
        copies |= zip(map(id, optimizer.param_groups), stand_in.param_groups, strict=True)
        groups += stand_in.param_groups
    advance = stepper(copy.deepcopy(scheduler, copies))
    for done in range(1, count + 1):
        yield [float(group["lr"]) for group in groups]
        if done < count:
            advance(done)


def _fault(
    rates: list[list[float]], planned: int, length: int, stages: Collection[int], unit: str
) -> str | None:
    """Describe what is wrong with the rates that follow the first `planned`."""
    if len(rates) < length:
        return f"it ends after {unit} {len(rates):,}"
    for curve in dict.fromkeys(zip(*rates, strict=True)):
        if min(curve[planned:]) < 0:
            return "the learning rate would fall below 0"
        if any(curve) and not any(curve[planned:]):
            return f"the learning rate would be 0 after {unit} {planned:,}"
        if (index := _first_rise(curve, planned, stages)) is not None:
            return f"the learning rate would climb again from {unit} {index + 1:,}"
    return None


def _first_rise(curve: Sequence[float], planned: int, stages: Collection[int]) -> int | None:
    """Return where the rate rises after a fall, past `planned`. A new stage may begin anywhere."""
    peak, low, is_cyclic = curve[0], curve[0], False
    for index, rate in enumerate(curve):
        has_fallen = peak - low > _ROUNDING * peak
        if index in stages:
            peak, low, is_cyclic = rate, rate, False
        elif rate < low or not has_fallen:
            peak, low = max(peak, rate), rate
        elif index < planned:
            is_cyclic |= rate - low > _CYCLE * (peak - low)
        elif rate - low > _ROUNDING * peak and not is_cyclic:
            return index
    return None

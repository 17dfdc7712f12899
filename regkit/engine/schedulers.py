"""Steps the schedulers in a job's state, and reads the learning rates that they set."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.optim.lr_scheduler import (
    CosineAnnealingWarmRestarts,
    LRScheduler,
    ReduceLROnPlateau,
    SequentialLR,
)

from regkit.kinds.goal import read_metric
from regkit.kinds.intervals import ASK_FOR_INTERVAL
from regkit.kinds.schema import TrainerConfig
from regkit.kinds.timeline import Timeline
from regkit.registry.errors import UserError
from regkit.runtime import world
from regkit.runtime.torch_private.optim import mark_as_stepped

_COLLAPSED = 1e-4
"""A rate below this share of its peak trains nothing."""
_LENGTHS = ("T_max", "total_steps", "total_iters", "t_initial")
_ADD_ONE = (LRScheduler.step, SequentialLR.step, CosineAnnealingWarmRestarts.step)
"""The methods that are known to add 1 to `last_epoch`."""
_IN_STEPS = "If the scheduler's lengths count epochs, set trainer.scheduler_interval=epoch."


def is_scheduler(part: Any) -> bool:
    return isinstance(part, LRScheduler) or hasattr(part, "is_scheduler")


def is_optimizer(part: Any) -> bool:
    return hasattr(part, "param_groups") and hasattr(part, "step")


def _required_arguments(scheduler: Any) -> list[str]:
    arguments = inspect.signature(scheduler.step).parameters.values()
    return [a.name for a in arguments if a.default is a.empty and a.kind <= a.POSITIONAL_OR_KEYWORD]


def watches_metric(scheduler: Any) -> bool:
    """Return whether its `step` takes a metric, as torch's and timm's plateau schedulers do."""
    required = " ".join(_required_arguments(scheduler))
    is_plateau = bool(required) and "Plateau" in type(scheduler).__name__
    takes_value = "metric" in required or "loss" in required
    return isinstance(scheduler, ReduceLROnPlateau) or is_plateau or takes_value


def stepper(scheduler: Any) -> Callable[[int], None]:
    """Return a function that advances the scheduler, given the number of that advance."""
    if hasattr(scheduler, "step_in_loop"):
        return lambda _: scheduler.step_in_loop()
    if not _required_arguments(scheduler):
        return lambda _: scheduler.step()

    def step_with_count(count: int) -> None:
        # timm's schedulers act on one of the two calls, depending on their `t_in_epochs`.
        scheduler.step(count)
        if hasattr(scheduler, "step_update"):
            scheduler.step_update(count)

    return step_with_count


def members_of(scheduler: Any) -> Iterator[Any]:
    """Yield a scheduler, or the stages and factors that it consists of."""
    inner = getattr(scheduler, "__dict__", {}).get("_schedulers")
    yield from (each for one in inner for each in members_of(one)) if inner else [scheduler]


def check_lengths(scheduler: Any) -> None:
    for each in members_of(scheduler):
        if hasattr(each, "check_length"):
            each.check_length()


def lengths_of(scheduler: Any) -> dict[str, Any]:
    return {name: getattr(scheduler, name) for name in _LENGTHS if hasattr(scheduler, name)}


class Schedulers:
    def __init__(self, state: Mapping[str, Any], timeline: Timeline) -> None:
        self._optimizers = {name: part for name, part in state.items() if is_optimizer(part)}
        schedulers = [part for part in state.values() if is_scheduler(part)]
        self._on_metrics = list(filter(watches_metric, schedulers))
        self._on_counts = [each for each in schedulers if each not in self._on_metrics]
        self._steppers = list(map(stepper, self._on_counts))
        self._counted: list[tuple[Any, int]] = []
        """Each scheduler that must not be advanced by others, with its count before step 1."""
        for optimizer in self._optimizers.values():
            mark_as_stepped(optimizer)
        self._timeline, self._total_steps, self._steps_collapsed = timeline, timeline.total_steps, 0
        self._peak = max(self._rates().values(), default=0.0)
        self._may_warn = bool(self._steppers) and world.current().rank == 0

    def check_before_first_step(self, trainer: TrainerConfig) -> None:
        for scheduler in self._on_counts:
            # The check of the config has seen those that it names.
            is_jobs_own = not hasattr(scheduler, "follows_length")
            counts_steps = self._total_steps in lengths_of(scheduler).values()
            if is_jobs_own and trainer.epochs and not (trainer.scheduler_interval or counts_steps):
                raise UserError(
                    f"The run's length is in epochs, and the job's {type(scheduler).__name__} may "
                    f"count epochs or steps. {ASK_FOR_INTERVAL}"
                )
            if trainer.check_schedule:
                check_lengths(scheduler)
            if getattr(type(scheduler), "step", None) in _ADD_ONE and hasattr(
                scheduler, "last_epoch"
            ):
                self._counted.append((scheduler, scheduler.last_epoch))

    def step(self, number: int) -> dict[str, float]:
        """Advance the schedulers, and return the rates of the step that has just ended."""
        rates, count = self._rates(), self._timeline.schedule_count
        so_far = count(number - 1)
        for scheduler, first in self._counted:
            if scheduler.last_epoch > first + so_far:
                raise UserError(
                    f"The job calls step() on its {type(scheduler).__name__}, which the loop "
                    "advances too. Remove that call. For one advance per epoch, set "
                    "trainer.scheduler_interval=epoch."
                )
        for done in range(so_far, count(number)):
            for advance in self._steppers:
                advance(done + 1)
        if self._may_warn and rates and 2 * (number - self._steps_collapsed) <= self._total_steps:
            self._warn_if_collapsed(number, max(rates.values()))
        return rates

    def _warn_if_collapsed(self, number: int, rate: float) -> None:
        self._peak = max(self._peak, rate)
        self._steps_collapsed = self._steps_collapsed + 1 if rate < _COLLAPSED * self._peak else 0
        # A schedule with restarts touches 0 too, but only for a moment.
        if self._steps_collapsed >= min(max(3, self._total_steps // 20), 1000):
            self._may_warn = False
            logging.getLogger(__name__).warning(
                f"The learning rate has fallen from {self._peak:.3g} to {rate:.3g} by step "
                f"{number:,} of {self._total_steps:,}, so little more will be learnt. "
                + _IN_STEPS
                * (self._timeline.scheduler_interval == "step")
            )

    def step_on_metrics(self, metrics: Mapping[str, Any], number: int) -> None:
        for scheduler in self._on_metrics:
            name = getattr(scheduler, "metric", "val/loss")
            if (value := read_metric(metrics, name, "The scheduler")) is not None:
                takes_count = _required_arguments(scheduler)[:1] == ["epoch"]  # as timm's does
                scheduler.step(number, value) if takes_count else scheduler.step(value)

    def _rates(self) -> dict[str, float]:
        """Return the rates: the first optimizer's as `lr`, others and differing groups by name."""
        rates: dict[str, float] = {}
        for name, optimizer in self._optimizers.items():
            prefix = f"lr/{name}" if rates else "lr"
            for number, group in enumerate(optimizer.param_groups):
                if group.get("lr") is not None and group["lr"] != rates.get(prefix):
                    rates[f"{prefix}/group-{number}" if number else prefix] = float(group["lr"])
        return rates


def forget_best(scheduler: Any) -> None:
    if hasattr(scheduler, "forget_best"):
        scheduler.forget_best()
    elif not getattr(scheduler, "metric", "val/loss").startswith("train/"):
        plateau = getattr(scheduler, "lr_scheduler", scheduler)  # timm's wraps torch's
        if isinstance(plateau, ReduceLROnPlateau):
            plateau.best, plateau.num_bad_epochs = plateau.mode_worse, 0

"""Learning-rate schedules."""

import itertools
import math
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt
from torch.optim import Optimizer, lr_scheduler

from regkit import Goal, Scheduler, UserError
from regkit.components.hooks.early_stop import Mode


class Constant(lr_scheduler.LRScheduler):
    """The optimizer's rate, reached in equal increments at step `warmup_steps`."""

    is_chained = False
    """Whether other schedulers change the rate too, so that this one applies only its factor."""

    def __init__(self, optimizer: Optimizer, warmup_steps: NonNegativeInt = 0) -> None:
        self.warmup_steps = warmup_steps
        super().__init__(optimizer)

    def _after_warmup(self, peak: Any) -> Any:
        return peak

    def _get_closed_form_lr(self) -> list[Any]:
        if self.last_epoch < self.warmup_steps:
            return [peak * (self.last_epoch + 1) / self.warmup_steps for peak in self.base_lrs]
        return [self._after_warmup(peak) for peak in self.base_lrs]

    def step_in_loop(self) -> None:
        if type(self) is Constant and self.last_epoch >= self.warmup_steps:
            self.last_epoch += 1  # nothing to compute, and a hook may set the rate
        else:
            self.step()

    def get_lr(self) -> list[Any]:
        rates = self._get_closed_form_lr()
        if not self.is_chained:
            return rates
        self.last_epoch -= 1
        before = self._get_closed_form_lr()
        self.last_epoch += 1
        triples = zip(self.optimizer.param_groups, rates, before, strict=True)
        return [group["lr"] * new / old if old else 0.0 for group, new, old in triples]


class Linear(Constant):
    """After the warm-up, a straight line to `min_lr` at `total_steps`: by default, the end."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: NonNegativeInt,
        warmup_steps: NonNegativeInt = 0,
        min_lr: NonNegativeFloat = 0.0,
    ) -> None:
        self.total_steps, self.min_lr = total_steps, min_lr
        super().__init__(optimizer, warmup_steps)

    def _remaining(self, progress: float) -> float:
        return 1 - progress

    def _after_warmup(self, peak: Any) -> Any:
        length = max(1, self.total_steps - self.warmup_steps)
        progress = (self.last_epoch - self.warmup_steps) / length
        floor = min(self.min_lr, peak)
        return floor + (peak - floor) * self._remaining(min(1.0, progress))


class Cosine(Linear):
    """After the warm-up, half a cosine to `min_lr` at `total_steps`: by default, the end."""

    def _remaining(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


class WarmupStableDecay(Constant):
    """After the warm-up, the full rate until the last `decay_steps`, which lead to `min_lr`.

    `shape` is a straight line, half a cosine, or `sqrt` for 1 - sqrt(progress).
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: NonNegativeInt,
        decay_steps: NonNegativeInt,
        warmup_steps: NonNegativeInt = 0,
        min_lr: NonNegativeFloat = 0.0,
        shape: Literal["linear", "cosine", "sqrt"] = "linear",
    ) -> None:
        self.total_steps, self.decay_steps = total_steps, decay_steps
        self.min_lr, self.shape = min_lr, shape
        super().__init__(optimizer, warmup_steps)

    def check_length(self) -> None:
        if 0 < (left := self.total_steps - self.warmup_steps) < self.decay_steps:
            raise UserError(
                f"wsd has {left:,} steps left after its warm-up, and a decay of "
                f"{self.decay_steps:,}. Set its decay_steps to {left} or less, or train for longer."
            )

    def _after_warmup(self, peak: Any) -> Any:
        start = max(self.warmup_steps, self.total_steps - self.decay_steps)
        if self.last_epoch <= start or not self.decay_steps:
            return peak
        done = min(1.0, (self.last_epoch - start) / max(1, self.total_steps - start))
        fallen = {"linear": done, "cosine": (1 - math.cos(math.pi * done)) / 2, "sqrt": done**0.5}
        return peak - (peak - min(self.min_lr, peak)) * fallen[self.shape]


class ReduceOnPlateau(lr_scheduler.ReduceLROnPlateau):
    """torch's ReduceLROnPlateau on `metric`. `patience` and `cooldown` count its values.

    A validation metric needs `trainer.eval_every` or `trainer.epochs`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        metric: str = "val/loss",
        mode: Mode = "auto",
        factor: Annotated[float, Field(gt=0, lt=1)] = 0.1,
        patience: NonNegativeInt = 10,
        threshold: NonNegativeFloat = 1e-4,
        threshold_mode: Literal["rel", "abs"] = "rel",
        cooldown: NonNegativeInt = 0,
        min_lr: NonNegativeFloat = 0.0,
        eps: NonNegativeFloat = 1e-8,
    ) -> None:
        self.metric = metric
        direction: Literal["min", "max"] = "min" if Goal(metric, mode).lower else "max"
        super().__init__(
            optimizer, direction, factor, patience, threshold, threshold_mode, cooldown, min_lr, eps
        )

    @staticmethod
    def check_arguments(metric: str, mode: Mode) -> None:
        Goal(metric, mode)


def sequential(
    optimizer: Optimizer,
    schedulers: list[Scheduler],
    milestones: list[NonNegativeInt],
    total_steps: NonNegativeInt | None = None,
) -> lr_scheduler.LRScheduler:
    """torch's SequentialLR: the next of `schedulers` takes over at each of `milestones`.

    A stage's `total_steps`, unless it is set, is the stage's own length.
    """
    _check_milestones(schedulers, milestones)
    spans = itertools.pairwise([0, *milestones, total_steps or 0])
    lengths = [max(1, end - start) for start, end in spans]
    stages = [
        _stage(make, optimizer, total_steps and n)
        for make, n in zip(schedulers, lengths, strict=True)
    ]
    return lr_scheduler.SequentialLR(optimizer, stages, milestones)


def _check_milestones(schedulers: list[Any], milestones: list[int]) -> None:
    if len(milestones) != len(schedulers) - 1 or milestones != sorted(milestones):
        raise ValueError(
            f"Give {len(schedulers) - 1} rising milestones, one between each two schedulers."
        )


vars(sequential).update(check_arguments=_check_milestones)


def _stage(make: Scheduler, optimizer: Optimizer, length: int | None) -> Any:
    return make(optimizer, total_steps=length) if length else make(optimizer)


def chained(
    optimizer: Optimizer, schedulers: list[Scheduler], total_steps: NonNegativeInt | None = None
) -> lr_scheduler.LRScheduler:
    """torch's ChainedScheduler: all of `schedulers` act at each step."""
    members = []
    for make in schedulers:
        before = [group["lr"] for group in optimizer.param_groups]
        members.append(member := _stage(make, optimizer, total_steps))
        if isinstance(member, Constant) and len(schedulers) > 1:
            member.is_chained = True
            for group, rate in zip(optimizer.param_groups, before, strict=True):
                group["lr"] *= rate / group["initial_lr"] if rate else 0
    return lr_scheduler.ChainedScheduler(members)

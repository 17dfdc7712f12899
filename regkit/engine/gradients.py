"""Makes `.grad` the gradient of the weighted mean loss over all micro-batches and ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from regkit.engine import loss_scaling, shortcuts
from regkit.engine.settings import RunSettings
from regkit.engine.strategies.buckets import GradientBuckets
from regkit.registry.errors import UserError
from regkit.weights.shards import local

Weight = float | Tensor


def parameters_of(optimizers: Any) -> list[Tensor]:
    return [
        p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]
    ]


def weighted_totals(losses: list[tuple[Tensor, Weight]]) -> Tensor:
    """The sum of loss times weight, and the sum of weights."""
    values = torch.stack([loss.float() for loss, _ in losses])
    weights = torch.stack(
        [torch.as_tensor(w).to(values, non_blocking=True).reshape(()) for _, w in losses]
    )
    # A mean over nothing is NaN, and counts for nothing.
    return torch.stack([(values.masked_fill(weights == 0, 0) * weights).sum(), weights.sum()])


class Gradients:
    is_sharded = False
    can_repeat = True
    """A step's passes can be run again, to watch them."""

    def __init__(self, settings: RunSettings, optimizers: list[Any], modules: list[Any]) -> None:
        self.settings, self.optimizers, self.modules = settings, optimizers, modules
        self.scaler = None
        if settings.trainer.precision == "fp16":
            self.scaler = torch.amp.GradScaler(settings.device.type)
        self._is_shared = settings.layout.processes > 1
        self._is_lone = settings.layout.count == 1
        # Weights count in this unit until their total is known. For samples it is the total.
        self._unit: Weight = settings.layout.batch_size
        self._losses: list[tuple[Tensor, Weight]] = []
        self.own_losses: list[tuple[Tensor, Weight]] = []
        """This rank's, in the latest update."""
        self._finished: list[tuple[Tensor, Weight]] | Tensor | None = None
        self.has_news: Callable[[], bool] | None = None
        self.is_quiet = False
        self._sums: dict[tuple[int, ...], GradientBuckets] = {}
        owned = [
            *(p for module in modules for p in module.parameters()),
            *parameters_of(optimizers),
        ]
        self._parameters = list({id(parameter): parameter for parameter in owned}.values())

    def backward(self, loss: Tensor, weight: Weight, is_last: bool) -> None:
        self._losses.append((loss.detach(), weight))
        is_empty = not isinstance(weight, Tensor) and weight == 0
        if self._is_lone and len(self._losses) == 1:
            self._unit = 1 if is_empty else weight
        else:
            loss = loss * (weight / self._unit)
        if self.scaler:
            loss = self.scaler.scale(loss)
        if is_last and self._is_shared and len(self.optimizers) == 1:
            with self._sum_for(self.optimizers).overlapping():
                self._propagate(None if is_empty else loss)
        elif not is_empty:
            self._propagate(loss)

    def _propagate(self, loss: Tensor | None) -> None:
        if loss is not None and self.settings.cast_to is None:
            shortcuts.backward(loss)
        elif loss is not None:
            with self.settings.autocast(False):
                loss.backward()

    def finish(self, optimizers: Any) -> None:
        losses, self._losses = self._losses, []
        if not losses:
            raise UserError(
                "step.update() found no gradients. Call step.backward(loss) for each micro-batch "
                "first. For two optimizers on one loss, write step.update(first, second)."
            )
        self._finished = self.own_losses = losses
        factor = self._sum(optimizers, losses)
        if factor is not None and not (self.settings.on_cpu and factor == 1):
            self._scale(optimizers, factor)
        if self.scaler:
            loss_scaling.unscale(self.scaler, optimizers, self.settings.device)

    def _sum(self, optimizers: Any, losses: list[tuple[Tensor, Weight]]) -> Weight | None:
        """Adds up the ranks' gradients. Returns the factor that makes that sum the mean."""
        if self._is_shared:
            if self.has_news is not None:
                return self._sum_with_news(optimizers, losses, self.has_news())
            self._finished = self._sum_for(optimizers).finish(weighted_totals(losses))
            return self._unit / self._finished[1].clamp(min=1e-20)
        if self._is_lone and len(losses) == 1:
            return None
        total: Any = sum(weight for _, weight in losses)
        if isinstance(total, Tensor):
            return self._unit / total.clamp(min=1e-20)
        return self._unit / total if total and total != self._unit else None

    def _sum_with_news(
        self, optimizers: Any, losses: list[tuple[Tensor, Weight]], news: bool
    ) -> float:
        """On the CPU a value can be read for nothing, so the step needs no second message."""
        total = sum(float(loss) * float(weight) for loss, weight in losses if weight)
        own = torch.tensor(
            [total, sum(float(weight) for _, weight in losses), news], dtype=torch.float32
        )
        self._finished = self._sum_for(optimizers).finish(own)
        _, weight, any_news = self._finished.tolist()
        self.is_quiet = not any_news
        return float(self._unit / max(weight, 1e-20))

    def own(self, optimizers: Sequence[Any]) -> list[Tensor]:
        """The gradients, or this rank's parts of them."""
        found = [p.grad for p in parameters_of(optimizers) if p.grad is not None]
        return [local(each) for each in found] if self.is_sharded else found

    @torch.no_grad()
    def _scale(self, optimizers: Sequence[Any], factor: Weight) -> None:
        for gradient in self.own(optimizers):
            gradient.mul_(factor.to(gradient.device) if isinstance(factor, Tensor) else factor)

    def clip(self, optimizers: Sequence[Any], limit: float) -> Tensor:
        return torch.nn.utils.clip_grad_norm_(parameters_of(optimizers), limit)

    def stepper(self, optimizer: Any) -> Callable[[], Any]:
        return shortcuts.stepper(optimizer)

    def skip(self) -> None:
        """In place of an optimizer's step."""

    def _sum_for(self, optimizers: Any) -> GradientBuckets:
        parameters = [p for p in parameters_of(optimizers) if p.requires_grad]
        key = tuple(map(id, parameters))  # it changes when a hook freezes or thaws a layer
        if key not in self._sums:
            self._sums[key] = GradientBuckets(parameters)
        return self._sums[key]

    def _totals(self) -> Tensor | None:
        if isinstance(self._finished, list):
            self._finished = weighted_totals(self._finished)
        return self._finished

    @property
    def loss(self) -> Tensor | None:
        own = self._finished
        if isinstance(own, list) and len(own) == 1 and type(own[0][1]) is int and own[0][1]:
            return own[0][0].float()
        totals = self._totals()
        return None if totals is None else totals[0] / totals[1].clamp(min=1e-20)

    @property
    def weight(self) -> Tensor | None:
        return None if (totals := self._totals()) is None else totals[1]

    def begin_step(self) -> None:
        if self._losses:
            raise UserError(
                "A step called backward() and no update(). Gradients cannot be carried into the "
                "next step, as no checkpoint holds them: set trainer.micro_batch_size instead."
            )
        self._finished, self.is_quiet = None, False

    def drop(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def close(self) -> None:
        for each in self._sums.values():
            each.close()

"""An exponential moving average of the weights."""

from collections.abc import Iterator
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from regkit import Step
from regkit.weights.shards import cut_like


class EMA:
    """Averages the trainable weights after each step, and evaluates and exports the average.

    With `warmup`, the decay after n steps is at most (1 + n) / (10 + n), so that a short run is
    not dominated by its random start. Buffers, such as BatchNorm's, are used as they are.
    """

    same_on_all_ranks = True
    refuses_strategies = ("deepspeed",)

    def __init__(
        self, decay: Annotated[float, Field(ge=0, le=1)] = 0.999, warmup: bool = True
    ) -> None:
        self.decay, self.warmup = decay, warmup
        self.average: dict[str, Tensor] = {}
        self._weights: dict[str, Tensor] = {}

    def _attach(self, model: Any) -> None:
        self._weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
        for name, weight in self._weights.items():
            # In half precision, a step of 0.001 would round away.
            dtype = torch.promote_types(weight.dtype, torch.float32)
            start = cut_like(weight, self.average.get(name, weight.detach()))
            self.average[name] = start.to(weight.device, dtype, copy=True)

    def around_step(self, step: Step) -> Iterator[None]:
        if not self._weights:
            self._attach(step.model)
        yield
        decay = min(self.decay, (1 + step.number) / (10 + step.number) if self.warmup else 1)
        with torch.no_grad():
            for name, weight in self._weights.items():
                self.average[name].lerp_(weight.to(self.average[name].dtype), 1 - decay)

    def around_eval(self, step: Step) -> Iterator[None]:
        if not self._weights:
            self._attach(step.model)
        trained = {name: weight.detach().clone() for name, weight in self._weights.items()}
        self._set(self.average)
        try:
            yield
        finally:
            self._set(trained)

    @torch.no_grad()
    def _set(self, values: dict[str, Tensor]) -> None:
        for name, weight in self._weights.items():
            weight.copy_(values[name])

    def state_dict(self) -> dict[str, Tensor]:
        return self.average

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.average, self._weights = dict(state), {}

"""An exponential moving average of the weights."""

import logging
from collections.abc import Iterator
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.swa_utils import get_ema_multi_avg_fn

from regkit import Step, dist, progress
from regkit.weights import assign, is_sharded


def _local_shard(tensor: Any) -> Any:
    return tensor.to_local() if is_sharded(tensor) else tensor


class EMA:
    """Averages the optimized weights after each step, and evaluates and exports the average.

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
        self._submodules: set[int] = set()
        self._watch: Any = None
        self._has_warned, self._step = False, 0
        self._warn = torch.compiler.disable(self._warn_if_model)

    def _attach(self, step: Step) -> None:
        # An optimizer's parameter may be frozen now and unfrozen later.
        groups = [group for each in step.optimizers for group in each.param_groups]
        optimized = {id(parameter) for group in groups for parameter in group["params"]}
        named = step.model.named_parameters()
        self._weights = {name: p for name, p in named if p.requires_grad or id(p) in optimized}
        self._submodules = set(map(id, step.model.modules()))
        for name, weight in self._weights.items():
            # In half precision, a step of 0.001 would round away.
            dtype = torch.promote_types(weight.dtype, torch.float32)
            average = weight.detach().to(dtype, copy=True)
            if name in self.average:
                assign(average, self.average[name])
            self.average[name] = average

    def around_step(self, step: Step) -> Iterator[None]:
        self._stop_watching()
        if not self._weights:
            self._attach(step)
        yield
        decay = min(self.decay, (1 + step.number) / (10 + step.number) if self.warmup else 1)
        self._update(decay)
        self._watch_for_raw_use(step)

    @torch.no_grad()
    def _update(self, decay: float) -> None:
        averages, weights = [], []
        for name, weight in self._weights.items():
            average, weight = _local_shard(self.average[name]), _local_shard(weight)
            if weight.dtype == average.dtype:
                averages.append(average)
                weights.append(weight)
            else:  # one at a time, so that the float32 copies never all exist
                average.lerp_(weight.to(average.dtype), 1 - decay)
        if averages:
            get_ema_multi_avg_fn(decay)(averages, weights, None)  # a few kernels for all

    def around_eval(self, step: Step) -> Iterator[None]:
        if not self._weights:
            self._attach(step)
        self._stop_watching()
        trained = {name: weight.detach().clone() for name, weight in self._weights.items()}
        self._set(self.average)
        try:
            yield
        finally:
            self._set(trained)
        self._watch_for_raw_use(step)

    def around_run(self, run: Any) -> Iterator[None]:
        try:
            yield
        finally:
            self._stop_watching()

    def _watch_for_raw_use(self, step: Step) -> None:
        """Warn if the model is called between steps, as only another hook or the job does that."""
        if not self._has_warned:
            self._step = step.number
            self._watch = register_module_forward_pre_hook(self._warn)

    def _stop_watching(self) -> None:
        if self._watch:
            self._watch.remove()
            self._watch = None

    def _warn_if_model(self, module: nn.Module, arguments: Any) -> None:
        is_rewound = progress().step < self._step  # to test the best checkpoint's average
        if id(module) in self._submodules and not (self._has_warned or is_rewound):
            self._has_warned = True
            if dist.is_main():
                logging.getLogger(__name__).warning(
                    "A hook or the job calls the model outside the hook ema, so it sees the raw "
                    "weights and not their average. For the average, call it in around_eval, in a "
                    "hook that is listed after ema."
                )

    @torch.no_grad()
    def _set(self, values: dict[str, Tensor]) -> None:
        for name, weight in self._weights.items():
            weight.copy_(values[name])

    def state_dict(self) -> dict[str, Tensor]:
        return self.average

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.average, self._weights = dict(state), {}

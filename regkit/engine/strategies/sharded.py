"""What FSDP and DeepSpeed have in common."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from regkit.config.component import ArgumentProblem
from regkit.engine.settings import RunSettings
from regkit.engine.strategies.base import Strategy, Weight
from regkit.kinds.schema import TrainerConfig
from regkit.runtime import collectives, group
from regkit.runtime.torch_private.optim import sum_of_squares
from regkit.weights.sharded_init import ShardedInit
from regkit.weights.shards import local


class Sharded(Strategy):
    """The backward pass itself leaves each rank with its shard of the mean over the ranks."""

    is_sharded = True
    replicas = 1
    """How many ranks hold each shard."""

    @classmethod
    def check(cls, trainer: TrainerConfig, device: str) -> Iterator[ArgumentProblem]:
        if trainer.precision == "fp16":
            yield ("precision",), f"{trainer.strategy} takes fp32 or bf16."
        if device in ("xla", "mps"):
            yield ("strategy",), f"{trainer.strategy} does not run on {device}."

    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        self._undo, self._sharded_init = ExitStack(), ShardedInit()
        self._undo.enter_context(group.process_group())
        self._undo.enter_context(group.long_subgroup_timeouts())

    def building(self) -> AbstractContextManager[None]:
        return self._sharded_init.building()

    def close(self) -> None:
        self._undo.close()

    def _scale_loss(self, loss: Tensor, weight: Weight) -> Tensor:
        return loss * (weight / self._unit)  # even for a weight of 0, as the other ranks wait

    def _reduce(self, optimizers: Sequence[Any]) -> Weight | None:
        return self._factor_after_averaging()

    @torch.no_grad()
    def clip(self, optimizers: Sequence[Any], limit: float) -> Tensor:
        shards = [each for each in self.gradients(optimizers) if each.numel()]
        squares = sum_of_squares(shards, self.settings.device)
        collectives.reduce_tensors([squares])
        norm = (squares / self.replicas).sqrt()
        self._scale_gradients(optimizers, (limit / (norm + 1e-6)).clamp(max=1))
        return norm

    def gradients(self, optimizers: Sequence[Any]) -> list[Tensor]:
        return list(map(local, super().gradients(optimizers)))

"""What FSDP and DeepSpeed have in common."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from regkit.engine.gradients import Gradients, Weight, weighted_totals
from regkit.engine.settings import RunSettings
from regkit.engine.strategies.base import Replicated
from regkit.runtime import collectives, group
from regkit.weights.sharded_init import ShardedInit


class Sharded(Replicated):
    is_sharded = True

    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        self._undo, self._sharded_init = ExitStack(), ShardedInit()
        self._undo.enter_context(group.process_group())
        self._undo.enter_context(group.long_subgroup_timeouts())

    def building(self) -> AbstractContextManager[None]:
        return self._sharded_init.building()

    def close(self) -> None:
        self._undo.close()


class ShardedGradients(Gradients):
    """The backward pass itself leaves each rank with its part of the mean over the ranks."""

    is_sharded = True
    copies = 1
    """How many ranks hold each part."""

    def backward(self, loss: Tensor, weight: Weight, is_last: bool) -> None:
        self._losses.append((loss.detach(), weight))
        with self.settings.autocast(False):  # even for a weight of 0, as the other ranks wait
            self._run_backward(loss * (weight / self._unit), is_last)

    def _run_backward(self, loss: Tensor, is_last: bool) -> None:
        loss.backward()

    def _sum(self, optimizers: Any, losses: list[tuple[Tensor, Weight]]) -> Weight | None:
        totals = self._finished = weighted_totals(losses)
        collectives.reduce_tensors([totals])
        return self._unit * self.settings.layout.processes / totals[1].clamp(min=1e-20)

    @torch.no_grad()
    def clip(self, optimizers: Sequence[Any], limit: float) -> Tensor:
        parts = [each for each in self.own(optimizers) if each.numel()]
        squares = torch.zeros((), device=self.settings.device)
        for part in parts:
            squares += torch.linalg.vector_norm(part, dtype=torch.float32).to(squares.device) ** 2
        collectives.reduce_tensors([squares])
        norm = (squares / self.copies).sqrt()
        self._scale(optimizers, (limit / (norm + 1e-6)).clamp(max=1))
        return norm

"""Training on an XLA device, where work is recorded and runs when the graph is cut."""

from typing import Any

import torch
from torch import Tensor, nn

from regkit.engine.gradients import Gradients, Weight, parameters_of, weighted_totals
from regkit.engine.settings import RunSettings
from regkit.engine.strategies.base import Replicated
from regkit.registry.errors import UserError
from regkit.runtime import collectives, xla


class Xla(Replicated):
    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        size, devices = settings.layout.micro_batch_size, xla.devices_sharing_a_batch()
        if settings.total_steps and size % devices:
            raise UserError(
                f"A micro-batch of {size} cannot be sharded evenly over {devices} devices."
            )

    def _place(self, module: nn.Module) -> None:
        collectives.broadcast_tensors(
            [t for t in module.state_dict().values() if isinstance(t, Tensor)]
        )
        xla.move(module, self.settings.device)

    def gradients(self, optimizers: list[Any], modules: list[nn.Module]) -> Gradients:
        if any(p.device.type != "xla" for p in parameters_of(optimizers)):
            raise UserError(
                "Moving a module to XLA replaces its parameters. Call loop.prepare on it before "
                "you build its optimizer."
            )
        return _XlaGradients(self.settings, optimizers, modules)


class _XlaGradients(Gradients):
    def backward(self, loss: Tensor, weight: Weight, is_last: bool) -> None:
        super().backward(loss, weight, False)  # buckets overlap nothing while work is only recorded
        if not is_last:
            xla.cut()  # or the graph, and its compile time, would grow with the accumulation

    def _sum(self, optimizers: Any, losses: list[tuple[Tensor, Weight]]) -> Weight | None:
        if not self._is_shared:
            return super()._sum(optimizers, losses)
        parameters = parameters_of(optimizers)
        used = collectives.all_reduce_max([int(p.grad is not None) for p in parameters])
        for parameter, is_used in zip(parameters, used, strict=True):
            if is_used and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        totals = self._finished = weighted_totals(losses)
        tensors = [*self.own(optimizers), totals]
        xla.sum_replicas(tensors) if xla.has_replicas() else collectives.reduce_tensors(tensors)
        return self._unit / totals[1].clamp(min=1e-20)

    def drop(self) -> None:
        super().drop()
        xla.cut()

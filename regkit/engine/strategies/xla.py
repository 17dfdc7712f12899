"""Training on an XLA device, where work is recorded and runs when the graph is cut."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from regkit.config.component import ArgumentProblem
from regkit.engine.holdings import parameters_of
from regkit.engine.settings import RunSettings
from regkit.engine.strategies.base import Strategy
from regkit.kinds.schema import TrainerConfig
from regkit.registry.errors import UserError, require
from regkit.runtime import collectives, xla


class XLA(Strategy):
    writes_shards = False

    @classmethod
    def check(cls, trainer: TrainerConfig, device: str) -> Iterator[ArgumentProblem]:
        try:
            require("torch_xla", extra="xla", purpose="The device xla")
        except UserError as error:
            yield ("device",), str(error)
        for key in (key for key in ("compile", "compile_blocks") if getattr(trainer, key)):
            yield (key,), "XLA compiles every step by itself. Set this to false."
        if trainer.activation_checkpointing:
            yield ("activation_checkpointing",), "Call torch_xla's own checkpoint in the model."
        if trainer.precision == "fp16":
            yield ("precision",), "xla takes fp32 or bf16."

    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        size, devices = settings.layout.micro_batch_size, xla.devices_sharing_a_batch()
        if settings.total_steps and size % devices:
            raise UserError(
                f"A micro-batch of {size} cannot be sharded evenly over {devices} devices."
            )

    def _place_module(self, module: nn.Module) -> None:
        state = module.state_dict().values()
        collectives.broadcast_tensors([each for each in state if isinstance(each, Tensor)])
        xla.move(module, self.settings.device)

    def _set_up_optimizers(self) -> None:
        if any(p.device.type != "xla" for p in parameters_of(self.optimizers)):
            raise UserError(
                "Moving a module to XLA replaces its parameters. Call loop.prepare on it before "
                "you build its optimizer."
            )

    def _backward(self, loss: Tensor | None, is_last: bool) -> None:
        super()._backward(loss, is_last)
        if not is_last:
            xla.cut()  # or the graph, and its compile time, would grow with the accumulation

    def _all_reduce(self, optimizers: Sequence[Any], totals: Tensor) -> Tensor:
        parameters = parameters_of(optimizers)
        used = collectives.all_reduce_max([int(p.grad is not None) for p in parameters])
        for parameter, is_used in zip(parameters, used, strict=True):
            if is_used and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        tensors = [*self.gradients(optimizers), totals]
        xla.sum_replicas(tensors) if xla.has_replicas() else collectives.reduce_tensors(tensors)
        return totals

    def zero_grad(self) -> None:
        super().zero_grad()
        xla.cut()

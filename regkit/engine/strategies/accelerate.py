"""Reduces gradients with torch's DistributedDataParallel, as an `Accelerator` prepares it."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from regkit.config.component import ArgumentProblem
from regkit.engine.holdings import parameters_of
from regkit.engine.settings import RunSettings
from regkit.engine.strategies.base import Strategy, Weight
from regkit.kinds.schema import TrainerConfig
from regkit.registry.errors import UserError, require
from regkit.runtime import world
from regkit.weights.task_weights import TaskWeights


class _PassesLoss(nn.Module):
    """What DDP wraps in place of the model, so that the task can call the bare one."""

    def __init__(self, parameters: list[Any]) -> None:
        super().__init__()
        self.held = nn.ParameterList(parameters)

    def forward(self, loss: Tensor) -> Tensor:
        return loss * 1


class Accelerate(Strategy):
    @classmethod
    def check(cls, trainer: TrainerConfig, device: str) -> Iterator[ArgumentProblem]:
        if device == "xla":
            yield ("strategy",), "accelerate does not run on xla here. Use ddp."
        if trainer.accelerate.fp8 is not None:
            try:
                require("torchao", extra="fp8", purpose="fp8")
            except UserError as error:
                yield ("accelerate", "fp8"), str(error)

    def __init__(self, settings: RunSettings) -> None:
        from accelerate import Accelerator
        from accelerate.utils import DDPCommunicationHookType, DistributedDataParallelKwargs

        super().__init__(settings)
        config = settings.trainer.accelerate
        options = DistributedDataParallelKwargs(
            bucket_cap_mb=config.bucket_cap_mb,
            comm_hook=DDPCommunicationHookType(config.comm_hook or "no"),
            broadcast_buffers=False,
            # It also keeps DDP from regrouping its buckets, which would change a resume's bits.
            find_unused_parameters=True,
        )
        self._accelerator = Accelerator(gradient_accumulation_steps=1, kwargs_handlers=[options])
        self._wrapper: Any = None
        self._is_reduced = False

    def _place_module(self, module: nn.Module) -> None:
        super()._place_module(module)
        options = self.settings.trainer.accelerate.fp8
        if options is None or isinstance(module, TaskWeights):
            return
        from accelerate.utils import convert_model_to_fp8_ao, has_ao_layers
        from torchao.float8 import Float8LinearConfig

        try:
            config = Float8LinearConfig(**options)
        except (TypeError, AssertionError) as error:
            raise UserError(f"trainer.accelerate.fp8: {error}") from None
        convert_model_to_fp8_ao(module, config, module_filter_func=None)
        if not has_ao_layers(module):
            raise UserError(
                "No layer can run in fp8. That takes an nn.Linear, other than the first and the "
                "last, whose sizes are multiples of 16. Remove trainer.accelerate.fp8."
            )

    def _set_up_optimizers(self) -> None:
        super()._set_up_optimizers()
        if not (parameters := list({id(p): p for p in parameters_of(self.optimizers)}.values())):
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*broadcast_buffers")  # accelerate always passes it
            self._wrapper = self._accelerator.prepare(_PassesLoss(parameters))
        if world.current().size > 1 and not isinstance(self._wrapper, DistributedDataParallel):
            raise UserError(
                f"accelerate has chosen {self._accelerator.distributed_type.value} in place of "
                "DistributedDataParallel, so the ranks would not share gradients. Use "
                "trainer.strategy=ddp."
            )

    def _scale_loss(self, loss: Tensor, weight: Weight) -> Tensor:
        # The backward pass runs even for a weight of 0, since the other ranks wait for it.
        loss = loss * (weight / self._unit)
        return self.scaler.scale(loss) if self.scaler else loss

    def _backward(self, loss: Tensor | None, is_last: bool) -> None:
        self._is_reduced = is_last
        with nullcontext() if is_last else self._accelerator.no_sync(self._wrapper):
            loss = self._wrapper(loss)
            # Under fp16 it would scale the loss a second time.
            loss.backward() if self.scaler else self._accelerator.backward(loss)

    def _reduce(self, optimizers: Sequence[Any]) -> Weight | None:
        if self.settings.layout.processes > 1 and not self._is_reduced:
            raise UserError(
                "DistributedDataParallel reduces in the last micro-batch's backward pass, and the "
                "job has not ended with that. Use trainer.strategy=ddp."
            )
        return self._factor_after_averaging()

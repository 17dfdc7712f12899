"""The default: every rank has the whole model. The other strategies change parts of this."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from regkit.engine.evaluation import saved_buffers
from regkit.engine.gradients import Gradients
from regkit.engine.settings import RunSettings
from regkit.registry.errors import UserError
from regkit.runtime import collectives
from regkit.weights.freezing import to_train_mode


class Replicated:
    is_sharded = False
    """Then every rank takes part in saving and in exporting."""
    forwards_in_step = False
    """A forward pass is a collective."""

    def __init__(self, settings: RunSettings) -> None:
        self.settings = settings

    def building(self) -> AbstractContextManager[None]:
        """Around the model's constructor and init schemes."""
        return nullcontext()

    def prepare(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise UserError(f"loop.prepare takes an nn.Module, not a {type(module).__name__}.")
        if lazy := [name for name, p in module.named_parameters() if nn.parameter.is_lazy(p)]:
            raise UserError(
                f"{lazy[0]} is lazy, so each rank and each resume would start it differently. "
                "Give the layer its size, or call the model once at the end of its constructor."
            )
        self._place(module)
        to_train_mode(module)
        if backend := self.settings.trainer.compile:
            # In place, so that the module keeps its names and its methods.
            module.compile(backend="inductor" if backend is True else backend)

    def _place(self, module: nn.Module) -> None:
        module.to(self.settings.device)
        collectives.broadcast_tensors([*module.parameters(), *saved_buffers(module).values()])

    def gradients(self, optimizers: list[Any], modules: list[nn.Module]) -> Gradients:
        for optimizer in optimizers:
            follow_parameters(optimizer)
        return Gradients(self.settings, optimizers, modules)

    def for_checkpoint(self, part: Any) -> Any:
        """What saves and restores a part of the job's state."""
        return part

    def close(self) -> None:
        pass


def follow_parameters(optimizer: Any) -> None:
    """State that it made as it was built is still on the CPU if its module was placed later."""
    for parameter, state in getattr(optimizer, "state", {}).items():
        for key, value in state.items() if isinstance(parameter, torch.Tensor) else ():
            if isinstance(value, torch.Tensor) and key != "step" and value.shape == parameter.shape:
                state[key] = value.to(parameter.device)

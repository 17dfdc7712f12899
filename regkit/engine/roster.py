"""Refuses a change, part way, to which parameters are optimised. No checkpoint could follow it."""

from collections.abc import Sequence
from typing import Any

from regkit.engine.gradients import parameters_of
from regkit.registry.errors import UserError

_INSTEAD = (
    "To train a layer only from step N on, leave it trainable at the start, and call "
    "layer.requires_grad_(step.number >= N) in a hook's around_step."
)


class Roster:
    def __init__(self, optimizers: Sequence[Any], modules: Sequence[Any]) -> None:
        self._optimizers, self._sizes = optimizers, _sizes(optimizers)
        optimised = set(map(id, parameters_of(optimizers)))
        self._left_out = [
            (name, parameter)
            for module in modules
            for name, parameter in module.named_parameters()
            if not parameter.requires_grad and id(parameter) not in optimised
        ]

    def check(self) -> None:
        if _sizes(self._optimizers) != self._sizes:
            raise UserError(
                f"An optimizer's parameters have changed, so the run could not resume. {_INSTEAD}"
            )
        for name, parameter in self._left_out:
            if parameter.requires_grad:
                raise UserError(
                    f"{name} has been unfrozen, and no optimizer has it, since it was frozen when "
                    f"they were built. {_INSTEAD}"
                )


def _sizes(optimizers: Sequence[Any]) -> list[int]:
    return [len(group["params"]) for each in optimizers for group in each.param_groups]

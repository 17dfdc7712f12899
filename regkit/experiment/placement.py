"""Places the modules that are not trained."""

from typing import Any

import torch
from torch import nn

from regkit.engine.holdings import held_by
from regkit.experiment.optional_part import OptionalPart
from regkit.runtime import devices


def place_held_modules(parts: list[Any], device: torch.device) -> None:
    """A teacher or a metric that a task or a hook holds is on the device, and never trained."""
    for each in held_by([part.part if isinstance(part, OptionalPart) else part for part in parts]):
        if isinstance(each, nn.Module):
            devices.move_module(each, device)
            each.eval().requires_grad_(False)

"""Places the modules that are not trained, and counts the parameters of those that are."""

import logging
from typing import Any

import torch
from torch import nn

from regkit.engine.holdings import held_by
from regkit.engine.optional import Optional
from regkit.runtime import devices
from regkit.weights.shards import size_of


def place_held_modules(parts: list[Any], device: torch.device) -> None:
    """A teacher or a metric that a task or a hook holds is on the device, and never trained."""
    for each in held_by([part.part if isinstance(part, Optional) else part for part in parts]):
        if isinstance(each, nn.Module):
            devices.move_module(each, device)
            each.eval().requires_grad_(False)


def count_parameters(model: nn.Module) -> dict[str, int]:
    total = sum(size_of(parameter) for parameter in model.parameters())
    trainable = sum(size_of(p) for p in model.parameters() if p.requires_grad)
    logging.getLogger(__name__).info(
        f"Parameters: {total:,} total, {trainable:,} trainable, {total - trainable:,} frozen"
    )
    counts = {"total": total, "trainable": trainable, "frozen": total - trainable}
    return {f"parameters/{name}": count for name, count in counts.items()}

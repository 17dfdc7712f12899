"""Puts modules on the device."""

import logging
from typing import Any

import torch
from torch import nn

from regkit.engine.evaluation import saved_buffers
from regkit.engine.holdings import held_by
from regkit.engine.optional import Optional
from regkit.engine.setting import Setting
from regkit.registry.errors import UserError
from regkit.runtime import collectives
from regkit.weights.freezing import to_train_mode


def place_for_training(module: nn.Module, setting: Setting) -> None:
    if not isinstance(module, nn.Module):
        raise UserError(f"loop.prepare takes an nn.Module, not a {type(module).__name__}.")
    if lazy := [name for name, p in module.named_parameters() if nn.parameter.is_lazy(p)]:
        raise UserError(
            f"{lazy[0]} is lazy, so each rank and each resume would start it differently. "
            "Give the layer its size, or call the model once at the end of its constructor."
        )
    to_train_mode(module.to(setting.device))
    collectives.copy_from_main([*module.parameters(), *saved_buffers(module).values()])
    if backend := setting.trainer.compile:
        # In place, so that the module keeps its names and its methods.
        module.compile(backend="inductor" if backend is True else backend)


def place_held_modules(parts: list[Any], device: torch.device) -> None:
    """A teacher or a metric that a task or a hook holds is on the device, and never trained."""
    for each in held_by([part.part if isinstance(part, Optional) else part for part in parts]):
        if isinstance(each, nn.Module):
            each.to(device).eval().requires_grad_(False)


def count_parameters(model: nn.Module) -> dict[str, int]:
    total = sum(parameter.numel() for parameter in model.parameters())
    trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
    logging.getLogger(__name__).info(
        f"Parameters: {total:,} total, {trainable:,} trainable, {total - trainable:,} frozen"
    )
    counts = {"total": total, "trainable": trainable, "frozen": total - trainable}
    return {f"parameters/{name}": count for name, count in counts.items()}

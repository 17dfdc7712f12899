"""Optimizers, schedulers and loss scaling."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def mark_as_stepped(optimizer: Any) -> None:
    """Or a scheduler warns if the first update is skipped."""
    optimizer._opt_called = True


def closed_form_rates(scheduler: Any) -> list[Any] | None:
    """The rates at the scheduler's step, if it can compute them without the earlier ones."""
    return scheduler._get_closed_form_lr() if hasattr(scheduler, "_get_closed_form_lr") else None


def overflow_flags(scaler: torch.amp.GradScaler, optimizer: Any) -> dict[Any, Tensor]:
    """By device, after `unscale_`. The scaler's `step` and `update` read this same dict."""
    return scaler._found_inf_per_device(optimizer)


def flag_non_finite(tensors: Sequence[Tensor], flag: Tensor, one: Tensor) -> None:
    """Sets `flag` to 1 if any value is not finite, in one kernel for float32 on one device."""
    torch._amp_foreach_non_finite_check_and_unscale_(list(tensors), flag, one)

"""fp16's loss scaling, for an update that may take several optimizers."""

from collections.abc import Sequence
from typing import Any

import torch


def unscale(scaler: torch.amp.GradScaler, optimizers: Sequence[Any], device: torch.device) -> None:
    """If one optimizer's gradients have overflowed, all leave out the update.

    torch would step the others, with gradients that clipping has by then turned to NaN. It would
    also fail on an optimizer that has no gradients.
    """
    for optimizer in optimizers:
        scaler.unscale_(optimizer)
    verdicts = [scaler._found_inf_per_device(optimizer) for optimizer in optimizers]
    if len(verdicts) == 1 and verdicts[0]:
        return
    flags = [flag.to(device) for verdict in verdicts for flag in verdict.values()]
    # Not the sum: the fused kernels skip only for exactly 1.
    overflowed = torch.stack([torch.zeros((), dtype=torch.float32, device=device), *flags]).amax()
    for verdict in verdicts:
        verdict.clear()
        verdict[device] = overflowed.clone()  # type: ignore[index]

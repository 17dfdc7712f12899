"""Finds out what torch's cross-entropy has divided by."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from regkit.runtime.patching import patched

_MEAN = 1


def _noting_targets(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def noting(*arguments: Any) -> Tensor:
        loss = kernel(*arguments)
        scores, target, class_weights, reduction, ignored = arguments[:5]
        if reduction == _MEAN and scores.ndim > 1 and not torch.compiler.is_compiling():
            vars(loss)["_targets"] = target, class_weights, ignored, loss._version
        return loss

    return noting


@contextmanager
def noting_targets() -> Iterator[None]:
    """Inside, the mean that `F.cross_entropy` or `F.nll_loss` returns remembers its targets."""
    kernels: Any = torch._C._nn
    with (
        patched(kernels, "cross_entropy_loss", _noting_targets(kernels.cross_entropy_loss)),
        patched(kernels, "nll_loss_nd", _noting_targets(kernels.nll_loss_nd)),
    ):
        yield


def denominator_of(loss: Tensor) -> int | Tensor | None:
    """Return the count or the total class weight of such a mean, or None for any other loss."""
    if (noted := vars(loss).get("_targets")) is None or noted[-1] != loss._version:
        return None
    target, class_weights, ignored, _ = noted
    if target.is_floating_point():  # probabilities
        return int(target.numel() // target.shape[1])
    counts: Tensor = target != ignored
    if class_weights is not None:
        counts = counts * class_weights.detach().float()[target.long() * counts]
    return counts.sum()

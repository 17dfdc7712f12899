"""Finds out what torch's cross-entropy has divided by."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from regkit.runtime.patching import patched

_MEAN = 1


def _is_in_compiled_code() -> bool:
    """Return whether a caller is compiled, even if it is being run eagerly for now."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name == "compile_wrapper" for frame, _ in frames)


def _recording_targets(
    kernel: Callable[..., Tensor], as_if_compiled: bool
) -> Callable[..., Tensor]:
    def noting(*arguments: Any) -> Tensor:
        loss = kernel(*arguments)
        scores, target, class_weights, reduction, ignored = arguments[:5]
        is_compiled = torch.compiler.is_compiling() or (as_if_compiled and _is_in_compiled_code())
        if reduction == _MEAN and scores.ndim > 1 and not is_compiled:
            vars(loss)["_targets"] = target, class_weights, ignored, loss._version
        return loss

    return noting


@contextmanager
def recording_targets(as_if_compiled: bool = False) -> Iterator[None]:
    """Make a mean from `F.cross_entropy` or `F.nll_loss` record its targets during the block.

    One from compiled code does not. `as_if_compiled` makes that so for an eager trial of such code.
    """
    kernels: Any = torch._C._nn
    cross_entropy = _recording_targets(kernels.cross_entropy_loss, as_if_compiled)
    nll = _recording_targets(kernels.nll_loss_nd, as_if_compiled)
    with (
        patched(kernels, "cross_entropy_loss", cross_entropy),
        patched(kernels, "nll_loss_nd", nll),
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

"""Explains a step whose loss or gradient is not finite."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from regkit.debug.non_finite import Finding, any_not_finite
from regkit.engine.data.fetching import show_indices
from regkit.kinds.batch_layout import BatchLayout
from regkit.kinds.logged import collecting
from regkit.kinds.records import Step
from regkit.runtime import collectives


def explain(
    step: Step, own: dict[int, Finding], was_watched: bool, layout: BatchLayout, processes: int
) -> str:
    """Describe where each micro-batch first had a value that is not finite.

    All ranks call this. In a replay, `processes` is how many the original run had.
    """
    findings = {position: f for each in collectives.gather(own) for position, f in each.items()}
    if not findings:
        return _from_gradients(step, was_watched)
    lines = []
    for position, finding in sorted(findings.items())[:4]:
        rank = replace(layout, processes=processes).rank_of(position)
        samples = step.indices[layout.part(position)]
        chosen = [samples[row] for row in finding.rows] if finding.rows and samples else samples
        shown = show_indices(chosen)
        lines.append(
            f"  rank {rank}" + f", samples {shown}" * bool(shown) + f": first in {finding.what}"
        )
    more = len(findings) - len(lines)
    return "\n".join(lines + [f"  and {more} more micro-batches"] * bool(more))


def from_losses(positions: range, losses: list[tuple[Tensor, Any]]) -> dict[int, Finding]:
    """Return findings from the losses alone, for passes that cannot be repeated under a probe."""
    unknown = Finding("the loss or before it; regkit replay names the module")
    pairs = zip(positions, losses, strict=False)
    return {
        position: unknown for position, (loss, weight) in pairs if weight and not loss.isfinite()
    }


@contextmanager
def without_side_effects(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Undo what a pass in the block does to the gradients, the buffers and the logged values."""
    gradients = {p: p.grad for module in modules for p in module.parameters()}
    buffers = [(buffer, buffer.clone()) for module in modules for buffer in module.buffers()]
    for parameter in gradients:
        parameter.grad = None
    try:
        with collecting():
            yield
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        with torch.no_grad():
            for buffer, before in buffers:
                buffer.copy_(before)


def _from_gradients(step: Step, was_watched: bool) -> str:
    named = (pair for module in step.modules for pair in module.named_parameters())
    bad = [name for name, p in named if p.grad is not None and any_not_finite([p.grad])]
    cause = "regkit replay names the module"
    if was_watched:
        cause = "no module shows it when watched, so it came from a hook, the sum, or changed state"
    where = f"the gradient of {bad[-1]}" if bad else "the loss"
    return f"  all ranks, samples {show_indices(step.indices) or '(none)'}: in {where} ({cause})"

"""Explains a step whose loss or gradient is not finite."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from regkit.debug.non_finite import Finding, Probe, any_not_finite
from regkit.engine.data.fetching import show_indices
from regkit.kinds.logged import collecting
from regkit.runtime import collectives

if TYPE_CHECKING:
    from regkit.engine.step import JobStep


def explain(step: "JobStep", processes: int | None = None) -> str:
    """All ranks call this. `processes` is how many the run had, when it is replayed on one."""
    layout = step._bench.settings.layout
    findings: dict[int, Finding] = {}
    for each in collectives.gather(_find(step)):
        findings |= each
    if not findings:
        return _from_gradients(step)
    lines, size = [], layout.micro_batch_size
    for position, finding in sorted(findings.items())[:4]:
        rank = position // (layout.count // (processes or layout.processes))
        samples = step.indices[position * size : (position + 1) * size]
        chosen = [samples[row] for row in finding.rows] if finding.rows and samples else samples
        shown = show_indices(chosen)
        lines.append(
            f"  rank {rank}" + f", samples {shown}" * bool(shown) + f": first in {finding.what}"
        )
    return "\n".join(
        lines + [f"  and {len(findings) - 4} more micro-batches"] * (len(findings) > 4)
    )


def _find(step: "JobStep") -> dict[int, Finding]:
    if step._probe:
        return step._probe.findings
    if step._closure is None:  # a job of the user's own cannot be asked to repeat itself
        losses = zip(step._bench.positions, step._bench.gradients.own_losses, strict=False)
        unknown = Finding("the loss or before it; regkit replay names the module")
        return {position: unknown for position, (loss, _) in losses if not loss.isfinite()}
    probe = Probe(step.modules, step._bench.settings.layout.micro_batch_size)
    with probe.attached(), _left_as_found(step.modules), collecting():
        step._probe, step._is_repeat = probe, True
        step._passes -= 1  # the same draws
        try:
            step._closure()
        finally:
            step._probe, step._is_repeat = None, False
    return probe.findings


@contextmanager
def _left_as_found(modules: Sequence[nn.Module]) -> Iterator[None]:
    gradients = {p: p.grad for module in modules for p in module.parameters()}
    buffers = [(buffer, buffer.clone()) for module in modules for buffer in module.buffers()]
    for parameter in gradients:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        with torch.no_grad():
            for buffer, before in buffers:
                buffer.copy_(before)


def _from_gradients(step: Any) -> str:
    named = (pair for module in step.modules for pair in module.named_parameters())
    bad = [name for name, p in named if p.grad is not None and any_not_finite([p.grad])]
    shown = show_indices(step.indices)
    cause = (
        "no module shows it when watched, so it came from a hook, the sum, or state that has "
        "moved on"
        if step._closure or step._probe
        else "regkit replay names the module"
    )
    where = f"the gradient of {bad[-1]}" if bad else "the loss"
    return f"  all ranks, samples {shown or '(none)'}: in {where} ({cause})"

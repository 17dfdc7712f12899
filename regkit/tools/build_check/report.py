"""Writes a build check's findings as YAML comments, so that the output stays a config."""

import itertools
import re
from collections.abc import Iterator, Sequence

from regkit.kinds.cross_checks import planned_processes
from regkit.tools.build_check import cuda_stand_in
from regkit.tools.build_check.findings import Findings
from regkit.tools.build_check.shapes import Call

_MOST_ROWS = 40
_METHODS = {
    "parameters": "with buffers and held modules",
    "gradients": "as the backward pass leaves them",
    "optimizer state": "as the first update leaves it",
    "activations": "the peak of all else that one micro-batch allocates",
}


def report(findings: Findings) -> str:
    parts = (_data, _parameters, _shapes, _flops, _memory, _cuda, _coverage)
    sections = ["\n".join(lines) for part in parts if (lines := list(part(findings)))]
    return "\n".join(f"# {line}".rstrip() for line in "\n\n".join(sections).splitlines())


def _table(rows: Sequence[Sequence[str]], to_the_right: Sequence[int] = ()) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(
            cell.rjust(width) if at in to_the_right else cell.ljust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        )


def _scaled(number: float, base: int, units: Sequence[str]) -> str:
    power = max((n for n in range(len(units)) if number >= base**n), default=0)
    return f"{number / base**power:,.{2 if power else 0}f} {units[power]}"


def _size(count: int) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def _data(findings: Findings) -> Iterator[str]:
    if findings.data:
        yield "Data, with the first batch of each"
        rows = []
        for name, (length, shape) in findings.data.items():
            rows.append((name, "a stream" if length is None else f"{length:,} samples", shape))
        yield from _table(rows, [1])


def _parameters(findings: Findings) -> Iterator[str]:
    rows = []
    for name, module in findings.modules.items():
        total = sum(each.numel() for each in module.parameters())
        trainable = sum(each.numel() for each in module.parameters() if each.requires_grad)
        rows.append((name, type(module).__name__, f"{total:,} total", f"{trainable:,} trainable"))
    if rows:
        yield "Parameters"
        yield from _table(rows, [2, 3])


def _shapes(findings: Findings) -> Iterator[str]:
    names, rows = findings.names(), []

    def looks(call: Call) -> tuple[str, ...]:
        count = sum(each.numel() for each in call.module.parameters())
        family = re.sub(r"\d+", "", names[id(call.module)])
        return family, type(call.module).__name__, call.takes, call.gives or "?", f"{count:,}"

    calls = [call for call in findings.shapes.calls.values() if id(call.module) in names]
    for (_, *cells), group in itertools.groupby(calls, looks):
        first, *others = group
        rows.append([names[id(first.module)] + f" and {len(others)} more" * bool(others), *cells])
    if rows:
        yield "Shapes"
        yield from _table([["module", "type", "in", "out", "parameters"], *rows[:_MOST_ROWS]], [4])
        if len(rows) > _MOST_ROWS:
            yield f"  and {len(rows) - _MOST_ROWS} more rows"


def _flops(findings: Findings) -> Iterator[str]:
    if findings.flops is not None:
        units = [f"{prefix}FLOP" for prefix in ("", "k", "M", "G", "T", "P", "E")]
        step = _scaled(findings.flops * findings.layout.count, 1000, units)
        yield "FLOPs of matrix products, convolutions and attention, forward and backward"
        yield f"  {step} for a step of {findings.layout}"


def _memory(findings: Findings) -> Iterator[str]:
    if not findings.modules:
        return
    plan, processes, parts = findings.plan, findings.layout.processes, findings.memory()
    ways = dict(zip(parts, plan.shard_counts(processes), strict=False))
    rows = []
    for name, size in parts.items():
        split = f"; split {ways[name]} ways" if ways.get(name, 1) > 1 else ""
        if name == "gradients" and findings.gradient_copies > 1:
            split = f"; {findings.gradient_copies} copies for trainer.exact"
        rows.append((name, "unknown" if size is None else _size(size), _METHODS[name] + split))
    total = _size(sum(size or 0 for size in parts.values()))
    rows.append(("total", total, "the sum" if None not in parts.values() else "at least"))
    yield (
        f"Estimated memory per device: {processes} process{'es' * (processes > 1)}, "
        f"micro-batches of {findings.layout.micro_batch_size}, {plan.trainer.precision}"
    )
    yield from _table(rows, [1])
    yield "  These are the sizes of fake tensors. Allow more for the device's context, workspaces,"
    yield "  fragmentation, communication buffers and the update's temporaries."
    if ways["parameters"] > 1:
        yield "  Allow also for the layers that are gathered at any one time."
    if plan.trainer.strategy == "fsdp" and plan.trainer.fsdp.activation_checkpointing:
        yield "  trainer.fsdp.activation_checkpointing is not applied here, so a run keeps fewer"
        yield "  activations."
    if not planned_processes(plan.parts["launcher"]):
        yield "  The launcher does not say how many processes it starts, so this is for one."


def _cuda(findings: Findings) -> Iterator[str]:
    if findings.cuda_uses:
        capability = ".".join(map(str, cuda_stand_in.CAPABILITY))
        yield (
            f"CUDA calls, deferred to the run. They saw one GPU with capability {capability} "
            f"and {_size(cuda_stand_in.MEMORY)}"
        )
        yield from _table([(str(line), line.text) for line in findings.cuda_uses])


def _coverage(findings: Findings) -> Iterator[str]:
    plan, unchecked = findings.plan, list(findings.unchecked)
    for line, value in findings.guesses.items():
        what = "the other branch" if isinstance(value, bool) else "other values"
        where = f"at {line}, `{line.text}`" if line else "inside torch or regkit"
        unchecked.append(
            f"{what} {where}: it reads a value that fake tensors lack, and got {value}"
        )
    if any(
        getattr(part.factory, "loads_weights", False)
        or (part.arguments.get("pretrained") and part.arguments.get("source"))
        or (part is plan.parts["job"] and part.arguments.get("source"))
        for part in plan.components()
    ):
        unchecked.append("the weights to be loaded: whether they exist, and whether they fit")
    if plan.parts["hooks"] or plan.parts["profiler"]:
        unchecked.append("what hooks and profilers do during a run, and the memory that it takes")
    if plan.trainer.compile or plan.trainer.compile_blocks:
        unchecked.append("compilation: the model ran eagerly")
    if findings.layout.processes > 1:
        unchecked.append("collectives and sharding: one process stood for all")
    unchecked.append("later batches, values such as NaNs, real kernels, and mixed-up devices")
    yield "Checked:"
    yield from (f"  - {each}" for each in ["the config", *findings.checked])
    yield "Not checked:"
    yield from (f"  - {each}" for each in unchecked)
    yield ""
    yield "The check passed." if findings.is_whole else "The check is incomplete: see above."

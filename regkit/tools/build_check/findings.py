"""What a build check found out, and whether an error is a mistake or a limit of the check."""

import itertools
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from regkit.engine.exact.tree import most_copies
from regkit.kinds.batch_layout import BatchLayout
from regkit.kinds.plan import Plan
from regkit.runtime.callers import Line, package_of, users_line
from regkit.tools.build_check.fake_tensors import limit_behind
from regkit.tools.build_check.memory import bytes_of
from regkit.tools.build_check.real_values import CannotFollow
from regkit.tools.build_check.shapes import Shapes


@dataclass
class Findings:
    plan: Plan
    layout: BatchLayout
    data: dict[str, tuple[int | None, str]] = field(default_factory=dict)
    """Each dataset's length, and the shape of its first batch."""
    modules: dict[str, nn.Module] = field(default_factory=dict)
    """The modules, by their keys in the config."""
    prepared: list[nn.Module] = field(default_factory=list)
    """The modules that are trained, and that a strategy shards."""
    shapes: Shapes = field(default_factory=Shapes)
    flops: int | None = None
    """The FLOPs of one micro-batch."""
    gradients: int | None = None
    optimizer_state: int | None = None
    activations: int | None = None
    """Bytes, before any sharding. None for what was not reached."""
    cuda_uses: list[Line] = field(default_factory=list)
    guesses: dict[Line | None, Any] = field(default_factory=dict)
    stage: str = "building the data"
    checked: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    is_whole: bool = True
    """Whether the step ran to its end."""

    def begin(self, stage: str) -> None:
        """Start a stage, and record the previous one as checked."""
        if self.stage and self.stage not in self.checked and self.stage != stage:
            self.checked.append(self.stage)
        self.stage = stage

    def names(self) -> dict[int, str]:
        return {
            id(module): name
            for key, root in reversed(self.modules.items())
            for name, module in root.named_modules(prefix=key)
        }

    @property
    def gradient_copies(self) -> int:
        return most_copies(self.layout) if self.plan.trainer.exact else 1

    def memory(self) -> dict[str, int | None]:
        """Return the bytes on each device, by what they hold."""
        ways = self.plan.shard_counts(self.layout.processes)
        trained = [p for module in self.prepared for p in module.parameters()]
        everything = [t for m in self.modules.values() for t in (*m.parameters(), *m.buffers())]
        whole = (bytes_of(trained), self.gradients, self.optimizer_state)
        shares = [size and -(-size // way) for size, way in zip(whole, ways, strict=True)]
        return {
            "parameters": (shares[0] or 0) + bytes_of(everything) - bytes_of(trained),
            "gradients": shares[1] and shares[1] * self.gradient_copies,
            "optimizer state": shares[2],
            "activations": self.activations,
        }


@contextmanager
def classifying_errors(findings: Findings) -> Iterator[None]:
    """Record an error that is a limit of the check in the findings, and raise a user's mistake."""
    try:
        yield
        findings.begin("")
    except (Exception, CannotFollow) as error:
        if not (limit := limit_behind(error) or _guess_behind(error, findings)):
            error.add_note(_location(error, findings))
            _drop_torch_frames(error)
            raise
        at = f" at {line}" if (line := users_line(error)) else ""
        findings.unchecked.insert(0, f"{findings.stage} and what follows. It stops{at}: {limit}")
        findings.checked = [each for each in findings.checked if each != findings.stage]
        findings.stage, findings.is_whole = "", False


def _guess_behind(error: BaseException, findings: Findings) -> str | None:
    """Return an explanation if a guessed value may have caused the error.

    A guessed integer can break any shape. Other guesses only fail the user's own checks.
    """
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_own_check = (last.line or "").startswith(("assert", "raise"))
    for line, value in reversed(findings.guesses.items()):
        is_just_above = (
            line and line.file == last.filename and 0 <= (last.lineno or 0) - line.number <= 3
        )
        if type(value) is int or (is_own_check and is_just_above):
            what = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
            return f"{what}, perhaps only because {line or 'torch'} got a made-up value"
    return None


def _location(error: BaseException, findings: Findings) -> str:
    lines = [f"Found in {findings.stage}."]
    if call := findings.shapes.failed_call(error):
        name = findings.names().get(id(call.module), "module")
        what = f"{type(call.module).__name__}({call.module.extra_repr()})".removesuffix("()")
        lines.append(f"{name}, {what}, was given {call.takes}.")
    dataset = findings.stage.removeprefix("evaluation on ")
    if findings.stage == "the forward pass" or dataset in findings.data:
        dataset = dataset if dataset in findings.data else "train"
        if dataset in findings.data:
            lines.append(f"A batch of data.{dataset} is {findings.data[dataset][1]}.")
    return "\n  ".join(lines)


def _drop_torch_frames(error: BaseException) -> None:
    """Remove torch's frames from the traceback, since a fake operator adds about thirty."""
    kept, entry = [], error.__traceback__
    while entry:
        frame = entry.tb_frame
        is_torchs = package_of(frame) == "torch" and frame.f_code.co_name != "forward"
        if not is_torchs and not frame.f_code.co_name.startswith("__torch_"):
            kept.append(entry)
        entry = entry.tb_next
    for each, following in itertools.zip_longest(kept, kept[1:]):
        each.tb_next = following

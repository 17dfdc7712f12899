"""What a build check found out."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from regkit.kinds.batch_layout import BatchLayout
from regkit.kinds.plan import Plan
from regkit.runtime.callers import Line
from regkit.tools.build_check.memory import bytes_of
from regkit.tools.build_check.shapes import Shapes


@dataclass
class Findings:
    plan: Plan
    layout: BatchLayout
    data: dict[str, tuple[int | None, str]] = field(default_factory=dict)
    """Each dataset's length, and the shape of its first batch."""
    modules: dict[str, nn.Module] = field(default_factory=dict)
    """By their keys in the config."""
    prepared: list[nn.Module] = field(default_factory=list)
    """Those that are trained, and that a strategy shards."""
    shapes: Shapes = field(default_factory=Shapes)
    flops: int | None = None
    """Of one micro-batch."""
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
        """The stage before it has passed."""
        if self.stage and self.stage not in self.checked and self.stage != stage:
            self.checked.append(self.stage)
        self.stage = stage

    def names(self) -> dict[int, str]:
        return {
            id(module): name
            for key, root in reversed(self.modules.items())
            for name, module in root.named_modules(prefix=key)
        }

    def memory(self) -> dict[str, int | None]:
        """Bytes on each device."""
        ways = self.plan.shard_counts(self.layout.processes)
        trained = [p for module in self.prepared for p in module.parameters()]
        everything = [t for m in self.modules.values() for t in (*m.parameters(), *m.buffers())]
        whole = (bytes_of(trained), self.gradients, self.optimizer_state)
        shares = [size and -(-size // way) for size, way in zip(whole, ways, strict=True)]
        return {
            "parameters": (shares[0] or 0) + bytes_of(everything) - bytes_of(trained),
            "gradients": shares[1],
            "optimizer state": shares[2],
            "activations": self.activations,
        }

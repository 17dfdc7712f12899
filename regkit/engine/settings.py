"""The values that stay the same throughout an attempt."""

from dataclasses import dataclass, field

import torch

from regkit.kinds.batch_layout import BatchLayout
from regkit.kinds.schema import TrainerConfig
from regkit.kinds.timeline import Timeline
from regkit.runs.folder import RunFolder
from regkit.runtime.seeding import seed_all


@dataclass(frozen=True)
class RunSettings:
    run: RunFolder
    trainer: TrainerConfig
    seed: int
    device: torch.device
    layout: BatchLayout
    timeline: Timeline
    started: float
    """When the attempt began, on the monotonic clock."""
    validation: dict[str, str] = field(default_factory=dict)
    """Fingerprints of what decides a validation metric, by config key."""
    sets_batches: bool = True
    """False if a Lightning loader has its own batch size, whatever the number of processes."""

    @property
    def total_steps(self) -> int:
        return self.timeline.total_steps

    def seed_rngs(self, *key: int | str) -> None:
        """Seed the global RNGs from the run's seed and this key."""
        seed_all(self.device, self.seed, *key)

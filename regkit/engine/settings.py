"""What stays the same throughout an attempt."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from regkit.engine.data.fetching import Fetcher
from regkit.kinds.batch_layout import BatchLayout
from regkit.kinds.schema import TrainerConfig
from regkit.runs.folder import RunFolder
from regkit.runtime.devices import place_batch

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class RunSettings:
    run: RunFolder
    trainer: TrainerConfig
    seed: int
    device: torch.device
    layout: BatchLayout
    total_steps: int
    held_out: list[Fetcher]
    """The validation and test datasets."""
    started: float
    """On the monotonic clock."""

    def __post_init__(self) -> None:
        self.on_cpu = self.device.type == "cpu"
        self.pins = self.device.type in ("cuda", "xpu")
        self.cast_to = _DTYPES.get(self.trainer.precision)

    def place(self, batch: Any) -> Any:
        return batch if self.on_cpu else place_batch(batch, self.device)

    def autocast(self, enabled: bool = True) -> AbstractContextManager[Any]:
        if self.cast_to is None:
            return nullcontext()
        # Its cache would outlast an update inside a micro-batch, and hold sharded weights whole.
        return torch.autocast(self.device.type, self.cast_to, enabled, cache_enabled=False)

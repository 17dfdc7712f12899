"""The hook with which `regkit verify` watches a run, and interrupts it."""

import json
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regkit.debug.hashing import fingerprint
from regkit.engine.step import JobStep
from regkit.runtime import collectives, world
from regkit.weights.shards import whole

_VALUES_PER_TENSOR = 256


class Trace:
    """Appends each step's samples, batches, rates and weights to `file`."""

    def __init__(self, file: Path, stop_at: list[int]) -> None:
        self.file, self.stop_at = file, stop_at

    def around_step(self, step: JobStep) -> Iterator[None]:
        # Before the job sees them, as it may change a batch in place.
        own = [fingerprint(batch) for batch in step._load().batches]
        step._seed("start")
        rates = [
            float(g["lr"]) for each in step._bench.gradients.optimizers for g in each.param_groups
        ]
        yield
        batches = [each for rank in collectives.gather(own) for each in rank]
        tensors = _describe(step.model)  # on all ranks, for a sharded model
        if world.current().rank:
            return
        record = {"step": step.number, "samples": list(step.indices), "batches": batches}
        with self.file.open("a") as file:
            print(json.dumps(record | {"rates": rates, "tensors": tensors}), file=file)
        if step.number in self.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)


def _describe(model: Any) -> dict[str, Any]:
    """A hash of each tensor, and for a parameter some of its values, to compare within rounding."""
    if model is None:
        return {}
    described = {
        name: {"hash": fingerprint(value)}
        for name, value in model.state_dict(keep_vars=True).items()
    }
    for name, parameter in model.named_parameters():
        flat = whole(parameter).cpu().flatten().real
        values = flat[:: max(1, len(flat) // _VALUES_PER_TENSOR)].float().tolist()
        described[name] = {"hash": fingerprint(parameter), "values": values}
    return described

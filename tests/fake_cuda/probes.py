"""A hook that reports what the stand-in has counted on each rank."""

import json
import os

import fake_cuda
import torch

import regkit


@regkit.Hook.register
class Probe:
    """Writes probe-RANK.json, with the counts from the start of `step` to the start of the next."""

    def __init__(self, step: int = 3):
        self.step = step

    def around_run(self, run):
        self.file = run.dir / f"probe-{regkit.dist.rank()}.json"
        yield

    def around_step(self, step):
        if step.number == self.step:
            fake_cuda.syncs.clear()
            fake_cuda.operators.clear()
        elif step.number == self.step + 1:
            found = {
                "syncs": dict(fake_cuda.syncs),
                "operators": dict(fake_cuda.operators),
                "device": str(regkit.dist.device()),
                "current": torch.cuda.current_device(),
                "visible": os.environ.get("CUDA_VISIBLE_DEVICES"),
            }
            self.file.write_text(json.dumps(found))
        yield

"""Peak memory of a rank under each strategy: python benchmarks/sharded_memory.py [NAME ...]"""

import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from torch import nn

import regkit

CONFIG = f"""
plugins: ['{Path(__file__).resolve()}']
data: {{train: noise}}
model: deep
task: regression
hooks: {{peak: true}}
trainer: {{steps: 2, batch_size: 4, device: cpu}}
launcher: {{processes: 4}}
"""
# DeepSpeed's own buffers are by default larger than this whole model.
BUCKETS = "{reduce_bucket_size:5000000,allgather_bucket_size:5000000}"
STAGE_3 = (
    "stage3_prefetch_bucket_size:5000000,stage3_max_live_parameters:5000000,"
    "stage3_max_reuse_distance:0,sub_group_size:5000000"
)
# glibc would keep freed tensors in its heap, where they count as this process's memory.
RETURN_FREED = {"MALLOC_MMAP_THRESHOLD_": "131072"}
ZERO = "trainer.strategy=deepspeed", f"trainer.deepspeed.config.zero_optimization={BUCKETS}"
STRATEGIES = {
    "ddp": [],
    "fsdp": ["trainer.strategy=fsdp", "trainer.checkpoint_format=plain"],
    "ZeRO 1": [*ZERO, "trainer.deepspeed.stage=1"],
    "ZeRO 2": [*ZERO],
    "ZeRO 3": [
        *ZERO,
        "trainer.deepspeed.stage=3",
        f"trainer.deepspeed.config.zero_optimization={{{STAGE_3}}}",
    ],
}


@regkit.Model.register
def deep() -> nn.Module:
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(96)))


@regkit.Dataset.register
def noise() -> torch.utils.data.TensorDataset:
    return torch.utils.data.TensorDataset(torch.randn(8, 1024), torch.randn(8, 1024))


@regkit.Hook.register
class Peak:
    def __init__(self) -> None:
        self.before = psutil.Process().memory_info().rss  # hooks are built before the model

    def around_run(self, run: regkit.Run) -> Iterator[None]:
        yield
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        (run.dir / f"peak-{regkit.dist.rank()}").write_text(str((peak - self.before) // 10**6))
        regkit.log("peak", max(regkit.dist.gather(peak - self.before)) / 1e6)


if __name__ == "__main__":
    for name in sys.argv[1:] or STRATEGIES:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "exp.yaml").write_text(CONFIG)
            command = [
                sys.executable,
                "-m",
                "regkit",
                "run",
                "exp.yaml",
                *STRATEGIES[name],
                "--out",
                "out",
            ]
            subprocess.run(
                command,
                cwd=scratch,
                env=os.environ | RETURN_FREED,
                check=True,
                stdout=subprocess.DEVNULL,
            )
            print(f"{name}: {regkit.Run(Path(scratch, 'out')).summary['peak']:,.0f} MB", flush=True)

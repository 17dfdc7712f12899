"""python benchmarks/gpu.py DEVICE [NAME ...] measures steps and checkpoints on one device.

DEVICE is cuda, or cpu to try this code without a GPU.
"""

import contextlib
import logging
import os
import sys
import tempfile
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import torch
from saving import checkpoint_wait
from steps import WORK
from timing import compare, steps_of

import regkit

GPT_SIZES = {
    # nanoGPT's GPU recipe for this text
    "cuda": ("model={layers:6,heads:6,width:384,context:256}", "trainer.batch_size=64"),
    "cpu": ("model={layers:1,heads:2,width:32,context:16}", "trainer.batch_size=4"),
}
CNN_SIZES = {
    "cuda": ("model.channels=[128,256,512]", "trainer.batch_size=512"),
    "cpu": ("model.channels=[4]", "trainer.batch_size=4"),
}


def small(device: str) -> None:
    with contextlib.ExitStack() as stack:
        bare = steps_of(stack, sys.executable, 100, "bare_on_device")
        ours = steps_of(stack, sys.executable, 100, WORK, f"trainer.device={device}")
        compare("step", 11, {"a bare loop": bare, "regkit": ours}, turns=10)


def guards(device: str) -> None:
    job = WORK, f"trainer.device={device}"
    with contextlib.ExitStack() as stack:
        off = steps_of(stack, sys.executable, 100, *job)
        on = steps_of(stack, sys.executable, 100, *job, "hooks={nan-guard:true,watchdog:true}")
        compare("step", 11, {"regkit": off, "with nan-guard and watchdog": on}, turns=10)


def _gpt_overrides(device: str) -> tuple[str, ...]:
    Path("text.txt").write_text("".join(map(chr, range(33, 98))) * 17_000)
    trainer = f"trainer={{device:{device},precision:bf16,log_every:10}}"
    return "vars.path=text.txt", "~hooks.generate", "data.val=null", trainer, *GPT_SIZES[device]


def gpt(device: str) -> None:
    overrides = *_gpt_overrides(device), "trainer.deterministic=false"  # as the bare loop has it
    regkit.run("shakespeare_char", [*overrides, "trainer.steps=0", "loggers.console=false"], "gpt")
    os.environ["GPT_RUN"] = "gpt"
    with contextlib.ExitStack() as stack:
        bare = steps_of(stack, sys.executable, 20, "bare_gpt_bf16")
        ours = steps_of(stack, sys.executable, 20, "shakespeare_char", *overrides)
        contestants = {"a hand-written loop": bare, "regkit": ours}
        compare("step of a GPT in bf16", 11, contestants, turns=4)


def deterministic(device: str) -> None:
    """The price of the default."""
    np.savez("images.npz", x=np.random.rand(1024, 3, 32, 32).astype("f4"), y=np.arange(1024) % 10)
    data = "data.train={_name_:arrays,path:images.npz}"
    cnn = WORK, data, "model={_name_:cnn,shape:[3,32,32],outputs:10}", *CNN_SIZES[device]
    jobs = {
        "a GPT in bf16": ("shakespeare_char", *_gpt_overrides(device)),
        "a CNN": (*cnn, f"trainer.device={device}"),
    }
    for name, job in jobs.items():
        with contextlib.ExitStack() as stack:
            keys = "trainer.deterministic=false", "trainer.deterministic=true"
            contestants = {key: steps_of(stack, sys.executable, 20, *job, key) for key in keys}
            compare(f"step of {name}", 11, contestants, turns=4)


ALL = {"small": small, "guards": guards, "gpt": gpt, "deterministic": deterministic}
ALL["checkpoints"] = checkpoint_wait

if __name__ == "__main__":
    logging.getLogger("regkit").setLevel(logging.WARNING)
    device, *names = sys.argv[1:]
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit(
            f"The device is cuda, but torch {torch.__version__} in {sys.executable} finds no GPU."
        )
    os.environ["BENCH_DEVICE"] = device
    print(
        f"{torch.cuda.get_device_name() if device == 'cuda' else device}, torch {torch.__version__}"
    )
    for benchmark in [ALL[name] for name in names or ALL]:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            benchmark(device)

"""What checkpoints, resumes and long runs cost."""

import itertools
import os
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

import psutil
import sharded_memory
import torch
from commands import REGKIT
from steps import WORK
from timing import HERE, compare, wall_time
from torch import nn

import regkit
from regkit.runtime.patching import environment

_QUIET = "loggers.console=false"


def checkpoints(peers: str) -> None:
    checkpoint_wait("cpu")


def checkpoint_wait(device: str) -> None:
    waits, saves = [], []

    def job(run: regkit.Run, loop: regkit.Loop) -> None:
        model, ended = nn.ParameterList(torch.rand(2**22) for _ in range(64)), 0.0
        for step in loop.steps({"model": model}):
            if step.number > 3:
                waits.append(time.perf_counter() - ended)
                while run.read_record().get("checkpoint") != step.number - 1:
                    time.sleep(0.05)  # as a real step would let the write end
            start = time.perf_counter()
            with open("plain.pt", "wb") as file:
                torch.save(model.state_dict(), file)
                os.fsync(file.fileno())
            saves.append(time.perf_counter() - start)
            os.remove("plain.pt")
            if step.number >= 3:
                step.save()
            ended = time.perf_counter()

    regkit.Job.register_value(job, "saving")
    trainer = {"steps": 8, "keep_last": 1, "device": device}
    regkit.run({"job": "saving", "trainer": trainer}, [_QUIET])
    save = statistics.median(saves[2:])  # the first two share the machine with regkit's set-up
    print(f"1 GiB of state: torch.save and fsync take {save:.2f} s")
    print(
        f"  the loop waits: {waits[0] / save:.3f} at first, then "
        f"{statistics.median(waits[1:]) / save:.3f}"
    )


def _deep_run(*overrides: str, out: str = "out") -> dict[str, Any]:
    Path("deep.yaml").write_text(sharded_memory.CONFIG)
    plugins = f"plugins=['{sharded_memory.__file__}','{HERE / 'async_saving.py'}']"
    command = "run", "deep.yaml", plugins, "launcher.processes=2", *overrides, "--out", out
    wall_time(*REGKIT, *command)()
    return regkit.Run(out).summary


def _peaks() -> list[int]:
    return [int(file.read_text()) for file in sorted(Path("out").glob("peak-*"))]


def sharded_checkpoints(peers: str) -> None:
    for name in ("sharded", "plain"):
        keys = "trainer={strategy:fsdp,steps:9,keep_last:1}", f"trainer.checkpoint_format={name}"
        summary = _deep_run(*keys, "job=async-saving", "hooks.peak=false", out=name)
        ours, bare = summary["regkit"], summary["async_save"]
        low, median, high = statistics.quantiles(
            [one / other for one, other in zip(ours[1:], bare[1:], strict=True)], method="inclusive"
        )
        print(f"1.2 GB on two FSDP ranks: async_save waits {statistics.median(bare[1:]):.2f} s")
        print(
            f"  {name}: {median:.2f} ({low:.2f} to {high:.2f}); the first {ours[0] / bare[0]:.2f}"
        )
        shutil.rmtree(name)


def resume_memory(peers: str) -> None:
    with environment(**sharded_memory.RETURN_FREED):
        for strategy, name in itertools.product(("ddp", "fsdp"), ("plain", "sharded")):
            keys = f"trainer={{strategy:{strategy},checkpoint_format:{name},steps:3,keep_last:1}}"
            _deep_run(keys)
            first = _peaks()
            wall_time(*REGKIT, "resume", "out", "trainer.steps=6")()
            ratios = ", ".join(f"{b / a:.2f}" for a, b in zip(first, _peaks(), strict=True))
            print(f"{strategy}, {name}: the ranks peak at {first} MB; resumed: {ratios}")
            shutil.rmtree("out")


def _pretend_step(folder: Path, step: int) -> None:
    """Moves a run of 10 steps on to `step`, with as many rows of metrics as it would have."""
    from regkit.runs import checkpoints
    from regkit.weights.packing import Packed, pack

    run, old = regkit.Run(folder), checkpoints.folder_for(folder / "checkpoints", 10)
    state = Packed.read(old / checkpoints.STATE).unpack()
    state["parts"]["(progress)"]["step"] = state["parts"]["scheduler"]["last_epoch"] = step
    with checkpoints.creating(checkpoints.folder_for(run.checkpoints_dir, step)) as new:
        pack(state).copied().write(new / checkpoints.STATE)
        (new / checkpoints.WEIGHTS).write_bytes((old / checkpoints.WEIGHTS).read_bytes())
    row = run.metrics_file.read_text().partition(",")[2]
    run.metrics_file.write_text("".join(f'{{"step": {n},{row}' for n in range(10, step + 1, 10)))


def resuming(peers: str) -> None:
    def resume_of(folder: str, step: int) -> Any:
        wall_time(*REGKIT, "run", WORK, "trainer.steps=10", "--out", folder)()
        if step > 10:
            _pretend_step(Path(folder), step)
        ends = iter(range(step + 1, step + 100))
        return lambda: wall_time(*REGKIT, "resume", folder, f"trainer.steps={next(ends)}")()

    compare(
        "resume for one step",
        3,
        {"at step 10": resume_of("early", 10), "at step 1,000,000": resume_of("late", 10**6)},
    )


def memory(peers: str) -> None:
    sizes: dict[int, int] = {}

    @regkit.Logger.register
    class Resident:
        def log(self, step: int, values: object) -> None:
            if step % 10_000 == 0:
                sizes[step] = psutil.Process().memory_info().rss

    regkit.run(WORK, ["trainer.steps=100010", "loggers.resident=true", _QUIET])
    print(
        f"memory: {sizes[10_000] / 1e6:.1f} MB at step 10,000, {sizes[100_000] / 1e6:.1f} MB at "
        "step 100,000"
    )

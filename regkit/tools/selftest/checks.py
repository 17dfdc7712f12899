"""The checks of `regkit selftest`, and the table that shows them."""

import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from regkit.launchers import forkserver
from regkit.registry.errors import UserError
from regkit.runs.comparison import compare
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.text import printable, show_path
from regkit.runtime import collectives, devices, machine, world
from regkit.runtime.device_choice import choose_together
from regkit.tools.selftest import experiment
from regkit.tools.selftest.runner import CheckError, Runner

# The CPU gives 1e-6 and 1e-2. With its convolution rounded to TF32, fp32 gives 8e-5.
_TOLERANCE = {"fp32": 2e-5, "bf16": 5e-2}


class SkippedError(Exception):
    """Says why a check cannot run here."""


@dataclass(frozen=True)
class Setup:
    """One way to run the experiment."""

    device: str
    processes: int = 1
    precision: str = "fp32"
    trainer: tuple[str, ...] = ()
    """Further keys of the trainer, as KEY=VALUE."""

    def plus(self, *trainer: str) -> "Setup":
        return replace(self, trainer=(*self.trainer, *trainer))

    def __str__(self) -> str:
        return f"{self.processes} x {self.device}"


class Checks:
    """Each check returns what it has seen, or raises CheckError. All tasks call each."""

    def __init__(self, runner: Runner, device: str) -> None:
        self._runner, self._one = runner, Setup(device)
        self._runs: dict[tuple[Setup, bool, bool], RunFolder | CheckError] = {}
        count = world.current().size if world.current().size > 1 else devices.count(device)
        self._many = Setup(device, count) if count > 1 else Setup("cpu", 2)

    def listed(self) -> Iterator[tuple[str, Setup, Callable[[Setup], str]]]:
        one, many = self._one, self._many
        bf16 = replace(one, precision="bf16")
        has_one_gpu = one.device in ("cuda", "xpu") and many.device == "cpu"
        sharded = one if has_one_gpu else many
        sharded = sharded.plus("strategy=fsdp", "checkpoint_format=sharded")
        yield "fp32 against a hand-written loop", one, self._against_hand_written
        yield "killed and resumed", one, self._against_unbroken
        yield "2 loader workers against none", one, self._against_no_workers
        yield "bf16 against a hand-written loop", bf16, self._against_hand_written
        yield "bf16, killed and resumed", bf16, self._against_unbroken
        yield "ddp against a hand-written loop", many, self._against_hand_written
        yield "ddp, killed and resumed", many, self._against_unbroken
        yield "exact against one process", many.plus("exact=true"), self._against_one_process
        yield "fsdp against a hand-written loop", sharded, self._against_hand_written
        yield "fsdp, killed and resumed", sharded, self._against_unbroken
        yield "compile against a hand-written loop", one.plus("compile=true"), self._compiled

    @functools.cached_property
    def _by_hand(self) -> dict[str, torch.Tensor]:
        return experiment.by_hand(self._many.processes)

    def _against_hand_written(self, setup: Setup) -> str:
        run, limit = self._run(setup, is_random=False), _TOLERANCE[setup.precision]
        if world.current().rank:
            return ""
        gap = experiment.relative_gap(load_file(run.weights_file), self._by_hand)
        if not gap <= limit:
            raise CheckError(f"the updates differ by {gap:.1e}, and the limit is {limit:.0e}")
        if setup.precision == "bf16" and gap <= _TOLERANCE["fp32"]:
            raise CheckError("the updates are those of fp32, so autocast has had no effect")
        return f"updates within {gap:.1e}"

    def _compiled(self, setup: Setup) -> str:
        for name in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE"):
            if os.environ.get(name) == "1":
                raise SkippedError(f"{name} is set")
        return self._against_hand_written(setup)

    def _against_unbroken(self, setup: Setup) -> str:
        return _same_bits(self._run(setup), self._run(setup, is_killed=True))

    def _against_no_workers(self, setup: Setup) -> str:
        return _same_bits(self._run(setup), self._run(setup.plus("workers=2")))

    def _against_one_process(self, setup: Setup) -> str:
        return _same_bits(self._run(replace(setup, processes=1)), self._run(setup))

    def _run(self, setup: Setup, is_random: bool = True, is_killed: bool = False) -> RunFolder:
        if (key := (setup, is_random, is_killed)) not in self._runs:
            keys = [f"device={setup.device}", f"precision={setup.precision}", *setup.trainer]
            try:
                self._runs[key] = self._runner.train(
                    f"run{len(self._runs) + 1}",
                    experiment.config(self._many.processes, is_random),
                    [f"trainer.{each}" for each in keys],
                    setup.processes,
                    is_killed,
                )
            except CheckError as error:
                self._runs[key] = error
        if isinstance(run := self._runs[key], CheckError):
            raise run
        return run


def _same_bits(first: RunFolder, second: RunFolder) -> str:
    if world.current().rank:
        return ""
    for section in compare(first, second, tolerance=0)[1]:
        if not section.is_same:
            causes = "".join(
                f"; {name} cannot repeat" for name in record_of(first).nondeterministic
            )
            raise CheckError(
                f"{first.dir.name} and {second.dir.name} differ in {section.title}{causes}"
            )
    attempts = record_of(second).attempts
    if len(attempts) > 1 and not attempts[-1].get("from_step"):
        raise CheckError(f"{second.dir.name} has started over, and not from its checkpoint")
    resumed = f", from step {attempts[-1]['from_step']}" if len(attempts) > 1 else ""
    return f"the same bits{resumed}"


def _show(text: str) -> None:
    if world.current().rank == 0:
        print(text, flush=True)


def selftest(kind: str, inside: Path) -> bool:
    """Print the table on the main task, and return whether all checks have passed."""
    with forkserver.opened() as server:
        device, failures = choose_together(kind), 0
        folder = _shared_folder(inside)
        _show(f"{_describe(device)}Its runs are in {show_path(folder)} until it has passed.\n")
        for title, setup, check in Checks(Runner(folder, server), device.type).listed():
            try:
                verdict, detail = "held", check(setup)
            except SkippedError as reason:
                verdict, detail = "skipped", str(reason)
            except CheckError as error:
                verdict, detail, failures = "FAILED", str(error), failures + 1
            _show(printable(f"{verdict:8}{title:37}{setup!s:11}{detail}"))
    if failures:
        _show(f"\n{failures} failed. The runs and their logs are kept in {show_path(folder)}.")
    elif world.current().rank == 0:
        shutil.rmtree(folder, ignore_errors=True)
        _show("\nNothing failed.")
    return collectives.broadcast(not failures)


def _shared_folder(inside: Path) -> Path:
    """Make the folder for the runs, whose file system is under test too."""
    made: Path | str = ""
    if world.current().rank == 0:
        try:
            inside.mkdir(parents=True, exist_ok=True)
            made = Path(tempfile.mkdtemp(prefix="regkit-selftest-", dir=inside)).resolve()
        except OSError as error:
            made = f"The runs cannot be written: {error}. Choose another folder with --dir."
    if isinstance(folder := collectives.broadcast(made), str):
        raise UserError(folder)
    hosts = collectives.gather("" if folder.is_dir() else machine.describe()["host"])
    if blind := ", ".join(sorted(filter(None, set(hosts)))):
        if world.current().rank == 0:
            folder.rmdir()
        raise UserError(f"{blind} cannot see {folder}. Give --dir a folder that all nodes share.")
    return folder


def _describe(device: torch.device) -> str:
    facts = machine.describe()
    versions, name = facts["versions"], machine.describe_device(device)["device"]
    if torch.version.cuda and device.type == "cuda":
        library: Any = torch
        versions["cudnn"] = library.backends.cudnn.version()
        if torch.distributed.is_nccl_available():
            versions["nccl"] = ".".join(map(str, library.cuda.nccl.version()))
    found = collectives.gather(
        (facts["host"], name if device.type != "cpu" else facts["hardware"]["cpu"])
    )
    hosts, names = (", ".join(dict.fromkeys(each)) for each in zip(*found, strict=True))
    listed = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    return printable(f"{listed}\n{names}, on {hosts}\n")

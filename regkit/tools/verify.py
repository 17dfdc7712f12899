"""`regkit verify`: runs an experiment's first steps in several ways, and compares them."""

import copy
import json
import math
import os
import signal
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from regkit.config.signatures import declared
from regkit.config.yaml_files import to_yaml
from regkit.debug.hashing import fingerprint
from regkit.engine.step import JobStep
from regkit.kinds.cross_checks import takes_steps
from regkit.kinds.plan import check_experiment
from regkit.launchers import forkserver
from regkit.registry.errors import UserError
from regkit.runtime import collectives, devices, world
from regkit.weights.shards import whole

Steps = list[dict[str, Any]]
_TOLERANCE = {"fp32": 1e-5, "bf16": 1e-2, "fp16": 1e-2}
_DATA_HINT = (
    "The dataset, a transform or collate keeps state of its own, such as a random generator. "
    "Draw from the global generators, or give it reseed(seed)."
)
_STATE_HINT = (
    "The batches were equal, so the model, the task or a hook keeps state or a generator of its "
    "own (give it state_dict), or a kernel is not deterministic (trainer.deterministic=true)."
)
_RANK_HINT = (
    "The batches were equal, so something depends on the rank or on the other micro-batches, or "
    "rounding has grown this large."
)


@dataclass
class Finding:
    comparison: str
    verdict: str
    """same, differs or skipped"""
    detail: str


class RunFailedError(Exception):
    pass


def verify(experiment: str, overrides: Sequence[str], steps: int) -> Iterator[Finding]:
    plan = check_experiment(experiment, overrides)
    if not takes_steps(plan.parts["job"]):
        raise UserError(f"The job '{plan.parts['job'].name}' takes no steps to compare.")
    config, trainer = copy.deepcopy(plan.config), plan.trainer
    whole_batch = declared(plan.parts["task"], "whole_batch")
    micro = trainer.micro_batch_size
    if micro in (None, trainer.batch_size) and trainer.batch_size % 2 == 0:
        micro = trainer.batch_size // 2
    config["trainer"] |= {"micro_batch_size": None if whole_batch else micro, "workers": 0}
    # One thread each, because two processes would otherwise have fewer than one.
    config["trainer"] |= {"threads": 1, "max_time": None, "checkpoint_every": None}
    config |= {"launcher": "local", "profiler": None, "loggers": {"console": False}}

    with (
        tempfile.TemporaryDirectory(prefix="regkit-verify-") as scratch,
        forkserver.opened() as source,
    ):
        runs = _Runs(config, Path(scratch), source)
        unbroken = runs.trace("unbroken", [steps])
        if len(unbroken) < 2:
            raise UserError("Verifying needs a run of at least 2 steps.")
        half = len(unbroken) // 2
        resumed = runs.trace("interrupted", [half, steps])
        yield _compare(f"unbroken against interrupted after step {half}", unbroken, resumed)
        with_workers = runs.trace("workers", [steps], "trainer.workers=2")
        yield _compare("0 against 2 workers", unbroken, with_workers)
        title = "1 against 2 processes"
        if whole_batch:
            reason = "with whole_batch, the micro-batch size follows the number of processes"
            yield Finding(title, "skipped", reason)
            return
        # Two micro-batches per step, because a + b equals b + a exactly. With more,
        # Adam can blow rounding up to a false alarm.
        micro = micro or trainer.batch_size
        pair = [f"trainer.batch_size={2 * micro}", f"trainer.micro_batch_size={micro}"]
        on_cpu = ["trainer.device=cpu"] if _lacks_second_device(trainer.device) else []
        is_as_before = 2 * micro == trainer.batch_size and not on_cpu
        one = unbroken if is_as_before else runs.trace("one", [steps], *pair, *on_cpu)
        two = runs.trace("two", [steps], "launcher.processes=2", *pair, *on_cpu)
        title += f", two micro-batches of {micro} a step" + (", on the CPU" if on_cpu else "")
        yield _compare(title, one, two, _TOLERANCE[trainer.precision])


def _lacks_second_device(device: str) -> bool:
    return device != "xla" and devices.choose(device).type != "cpu" and devices.count(device) < 2


class _Runs:
    def __init__(
        self, config: dict[str, Any], scratch: Path, source: forkserver.ForkServer
    ) -> None:
        self.config, self.scratch, self.source = config, scratch, source

    def trace(self, name: str, stop_at: list[int], *overrides: str) -> Steps:
        """Each stop is a real SIGTERM, and each continuation a new process."""
        file, out, experiment = (self.scratch / f"{name}{end}" for end in (".jsonl", "", ".yaml"))
        hook = {"_name_": f"{__name__}:Trace", "file": str(file), "stop_at": stop_at}
        hooks = {"verify-trace": hook, **self.config["hooks"]}
        experiment.write_text(to_yaml(self.config | {"hooks": hooks}), encoding="utf-8")
        commands = [["run", str(experiment), *overrides, "--out", str(out)]]
        for arguments in commands + [["resume", str(out)]] * (len(stop_at) - 1):
            output = self.scratch / f"{name}-{arguments[0]}.log"
            status = self.source.start("regkit", arguments, output=output).poll(None)
            if status not in (0, 143):
                error = UserError if status == 2 else RunFailedError
                text = output.read_text(errors="replace")
                cause = text.partition("\n\n")[2] or text
                raise error(f"The '{name}' run failed.\n{cause.strip()}")
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def _compare(title: str, first: Steps, second: Steps, tolerance: float | None = None) -> Finding:
    for one, other in zip(first, second, strict=False):
        if difference := _first_difference(one, other, tolerance):
            return Finding(title, "differs", f"first at step {one['step']}: {difference}")
    if len(first) != len(second):
        return Finding(title, "differs", f"one made {len(first)} steps, the other {len(second)}")
    exact = all(a["tensors"] == b["tensors"] for a, b in zip(first, second, strict=True))
    detail = "bit-identical" if exact else f"weights within {tolerance:g}"
    return Finding(title, "same", f"{detail} for {len(first)} steps")


def _first_difference(one: dict[str, Any], other: dict[str, Any], tolerance: float | None) -> str:
    if one["samples"] != other["samples"]:
        return "the sampler chose other samples.\nIts indices(step) has to be a pure function."
    size = len(one["samples"]) // len(one["batches"])
    for position, (a, b) in enumerate(zip(one["batches"], other["batches"], strict=True)):
        if a != b:
            samples = one["samples"][position * size : (position + 1) * size]
            shown = ", ".join(map(str, samples[:8])) + (", ..." if size > 8 else "")
            return f"the batch at position {position} (samples {shown}).\n{_DATA_HINT}"
    if one["rates"] != other["rates"]:
        return f"the learning rate, {one['rates']} against {other['rates']}."
    for name, mine in one["tensors"].items():
        theirs = other["tensors"][name]
        if mine["hash"] == theirs["hash"]:
            continue
        if tolerance is None:
            return f"the tensor {name}.\n{_STATE_HINT}"
        pairs = zip(mine.get("values", ()), theirs.get("values", ()), strict=True)
        gaps = [abs(a - b) / max(1, abs(a)) for a, b in pairs]
        if gap := next(
            (g for g in sorted(gaps, reverse=True) if g > tolerance or math.isnan(g)), 0
        ):
            return f"the tensor {name}, by {gap:.2g}.\n{_RANK_HINT}"
    return ""


_VALUES_PER_TENSOR = 256


class Trace:
    """Appends each step's samples, batches, rates and weights to `file`."""

    def __init__(self, file: Path, stop_at: list[int]) -> None:
        self.file, self.stop_at = file, stop_at

    def around_step(self, step: JobStep) -> Iterator[None]:
        # Before the job sees them, as it may change a batch in place.
        own = [fingerprint(batch) for batch in step.peek_batches()]
        rates = [float(group["lr"]) for each in step.optimizers for group in each.param_groups]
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

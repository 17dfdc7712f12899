"""`regkit verify`: runs an experiment's first steps in several ways, and compares them."""

import copy
import json
import math
import os
import re
import signal
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from regkit.config.signatures import declared
from regkit.config.tree import walk
from regkit.config.yaml_files import to_yaml
from regkit.debug.hashing import fingerprint
from regkit.engine.data.fetching import declares
from regkit.engine.step import JobStep
from regkit.experiment.lightning.fit import FitStep
from regkit.experiment.run import Run
from regkit.kinds.cross_checks import takes_steps
from regkit.kinds.lightning import runs_on_lightning
from regkit.kinds.plan import check_experiment
from regkit.kinds.records import Data
from regkit.kinds.schema import TrainerConfig
from regkit.launchers import forkserver
from regkit.registry.errors import UserError
from regkit.runs.comparison import first_unequal
from regkit.runs.folder import RunFolder
from regkit.runtime import collectives, devices, world
from regkit.tools import reloading
from regkit.weights.packing import Packed
from regkit.weights.shards import whole

_TOLERANCE = {"fp32": 1e-5, "bf16": 1e-2, "fp16": 1e-2}
_BY_SAMPLES = "trainer.batch_tokens=null", "trainer.micro_batch_tokens=null"
"""Overrides that keep micro-batches the same, as a token budget splits by process count."""
_EVAL_BATCHES = 4
_WARNING = re.compile(r"restart \d+\] WARNING (.*)")
_MEASURED = ("train/", "val/", "test/")
_DATA_HINT = (
    "The dataset, a transform or collate keeps state of its own, such as a counter, or makes "
    "an RNG without a seed. Keep an RNG in an attribute, and let a sample depend on its index."
)
_SAME_BATCHES = "The batches were equal, so "
_REPEAT_HINT = _SAME_BATCHES + (
    "something draws from an unseeded generator or follows the order of a set, or a kernel is not "
    "deterministic: see trainer.deterministic, and `nondeterministic` in run.json."
)
_STATE_HINT = _SAME_BATCHES + (
    "state is kept where a checkpoint does not look: in a global, a local variable or an "
    "attribute that not_checkpointed names. Keep it in an attribute, or in the job's state."
)
_WORKER_HINT = (
    _SAME_BATCHES + "the validation data, or what the dataset logs, depends on the workers."
)
_CADENCE_HINT = (
    "An evaluation changes training: the model, the task, a hook or the job's own state keeps "
    "something from it. Check model.training before it changes any state, or draws from a "
    "generator of its own."
)
_RANK_HINT = _SAME_BATCHES + (
    "something depends on the rank or on the other micro-batches, or rounding has grown this large."
)
_CUT_HINT = (
    "The loss is not a mean over samples, or it needs samples from the other ranks. Give its "
    'Output a weight or reduction="sum", or gather with regkit.dist.gather_tensor under '
    "whole_batch. "
    "A task's draws from a NumPy generator of its own also differ, and are no fault."
)
_GRADIENTS = "regkit.tools.gradient_trace:GradientTrace"
_EXACT_HINT = _SAME_BATCHES + (
    "something depends on the rank, or carries over from one micro-batch to the next."
)


@dataclass
class Finding:
    comparison: str
    verdict: str
    """same, differs, skipped or warns"""
    detail: str


@dataclass
class _Result:
    """The trace, export and metrics of one way of running."""

    steps: list[dict[str, Any]] = field(default_factory=list)
    export: dict[str, str] = field(default_factory=dict)
    """A hash of each tensor."""
    rows: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    is_exact: bool = False
    failure: Exception | None = None


class RunFailedError(Exception):
    pass


def verify(experiment: str, overrides: Sequence[str], steps: int) -> Iterator[Finding]:
    plan = check_experiment(experiment, overrides)
    if not takes_steps(plan.parts["job"]):
        raise UserError(f"The job '{plan.parts['job'].name}' takes no steps to compare.")
    config, trainer = copy.deepcopy(plan.config), plan.trainer
    config |= {"launcher": "local", "profiler": None, "loggers": {"console": False, "jsonl": True}}
    config["mirror"] = None
    # One thread each, because two processes would otherwise have fewer than one.
    config["trainer"] |= {"threads": 1, "max_time": None, "checkpoint_every": None}
    if runs_on_lightning(plan.parts["job"]):
        yield from _verify_lightning(config, trainer.device, steps)
        return
    whole_batch = declared(plan.parts["task"], "whole_batch")
    micro = trainer.given_micro_batch
    if trainer.micro_batch_size == "auto":  # all runs need the same size, and a small one fits
        micro = next((n for n in (2, 3) if trainer.stride % n == 0), 1)
    if micro in (None, trainer.stride) and trainer.stride % 2 == 0:
        micro = trainer.stride // 2
    config["trainer"] |= {"micro_batch_size": None if whole_batch else micro, "workers": 0}
    config["trainer"]["loss_per_micro_batch"] = True  # which has a comparison of its own
    samples = _EVAL_BATCHES * (trainer.eval_batch_size or trainer.batch_size or 8)
    config["trainer"] |= {
        "eval_every": 2,
        "eval_samples": min(samples, trainer.eval_samples or samples),
    }
    with _scratch_runs(config, steps) as runs:
        unbroken, stops = yield from _compare_repeat_and_resume(runs)
        yield from _compare_exports(runs)
        with_workers = runs.trace("workers", "trainer.workers=2")
        if any(each["splits_by_worker"] for each in unbroken.steps) and not with_workers.failure:
            title = "2 workers, unbroken against interrupted, as the stream splits by worker"
            stopped = runs.trace("workers-interrupted", "trainer.workers=2", stops=stops)
            yield _compare(title, with_workers, stopped, _STATE_HINT)
        else:
            yield _compare("0 against 2 workers", unbroken, with_workers, _WORKER_HINT)
        if plan.data["val"] is not None:
            yield _compare_cadences(runs, unbroken)
        # Two micro-batches per step, because a + b equals b + a exactly. With more,
        # Adam can blow rounding up to a false alarm.
        micro = 1 if trainer.batch_tokens else micro or trainer.stride
        pair = [f"trainer.batch_size={2 * micro}", f"trainer.micro_batch_size={micro}"]
        pair += _BY_SAMPLES if trainer.batch_tokens else ()
        if plan.data["train"] is not None:
            yield _compare_with_uncut(runs, trainer, pair)
        if trainer.exact:
            yield from _compare_exact(runs, unbroken, trainer, stops)
            return
        title = "1 against 2 processes"
        if whole_batch:
            reason = "with whole_batch, the micro-batch size follows the number of processes"
            yield Finding(title, "skipped", reason)
            return
        on_cpu = _on_cpu_unless_there_are(2, trainer.device)
        is_as_before = 2 * micro == trainer.stride and not on_cpu
        one = unbroken if is_as_before else runs.trace("one", *pair, *on_cpu)
        two = runs.trace("two", "launcher.processes=2", *pair, *on_cpu)
        title += f", two micro-batches of {micro} a step" + (", on the CPU" if on_cpu else "")
        yield _compare(title, one, two, _RANK_HINT, _TOLERANCE[trainer.precision])


@contextmanager
def _scratch_runs(config: dict[str, Any], steps: int) -> Iterator["_Runs"]:
    with (
        tempfile.TemporaryDirectory(prefix="regkit-verify-") as scratch,
        forkserver.opened() as source,
    ):
        yield _Runs(config, Path(scratch), source, steps)


def _compare_repeat_and_resume(
    runs: "_Runs",
) -> Generator[Finding, None, tuple[_Result, list[int]]]:
    """Yield the findings on a repeat and a resume. Return the unbroken run and the stops' steps."""
    unbroken = runs.trace("unbroken")
    if unbroken.failure:
        raise unbroken.failure
    if (count := len(unbroken.steps)) < 2:
        raise UserError("Verifying needs a run of at least 2 steps.")
    for warning in unbroken.warnings:
        yield Finding("the unbroken run", "warns", warning)
    with forkserver.opened() as fresh:  # another interpreter, whose hashes of text differ
        repeated = replace(runs, source=fresh).trace("repeated")
    yield _compare("one run against its repeat", unbroken, repeated, _REPEAT_HINT)
    stops = sorted({1, count // 2, count - 1})
    title = f"unbroken against interrupted after step {', '.join(map(str, stops))}"
    yield _compare(title, unbroken, runs.trace("interrupted", stops=stops), _STATE_HINT)
    return unbroken, stops


def _verify_lightning(config: dict[str, Any], device: str, steps: int) -> Iterator[Finding]:
    """Compare repeats and resumes only.

    Workers, validations and the number of processes all change the Trainer's own result.
    """
    own = config["job"]["trainer"]
    own |= {"logger": None, "devices": 1, "num_nodes": 1, "default_root_dir": None}
    own |= dict.fromkeys(["limit_val_batches", "limit_test_batches"], _EVAL_BATCHES)
    for _, node in walk(own["callbacks"]):  # so that no file of the user's is written over
        if isinstance(node, dict) and "dirpath" in node:
            node["dirpath"] = None
    with _scratch_runs(config, steps) as runs:
        _, stops = yield from _compare_repeat_and_resume(runs)
        two = ["launcher.processes=2"]
        if _on_cpu_unless_there_are(2, device):
            two += ["trainer.device=cpu", "job.trainer.accelerator=cpu"]
        stopped = runs.trace("two-interrupted", *two, stops=stops[-1:])
        title = "2 processes, unbroken against interrupted"
        yield _compare(title, runs.trace("two", *two), stopped, _STATE_HINT)


def _compare_exports(runs: "_Runs") -> Iterator[Finding]:
    """Load what the unbroken run has exported in each way that applies."""
    run, file = Run(runs.scratch / "unbroken"), runs.scratch / "unbroken.call"
    if run.config["model"] is not None:
        for title, verdict, detail in reloading.compare(run, file):
            yield Finding(f"the trained model against {title}", verdict, detail)


def _compare_cadences(runs: "_Runs", often: _Result) -> Finding:
    title = "evaluating every 2 steps against only at the end"
    once = runs.trace("cadence", f"trainer.eval_every={runs.steps + 1}")
    rates = [[step["rates"] for step in each.steps] for each in (often, once)]
    if once.failure:  # as when a scheduler needs a metric in each epoch
        return Finding(title, "skipped", str(once.failure))
    if rates[0] != rates[1]:
        return Finding(title, "skipped", "the learning rate or the run's length follows a metric")
    return _compare(title, replace(often, rows=[]), replace(once, rows=[]), _CADENCE_HINT)


def _compare_with_uncut(runs: "_Runs", trainer: TrainerConfig, pair: list[str]) -> Finding:
    title = "the uncut batch against its halves on 2 processes"
    if trainer.loss_per_micro_batch:
        return Finding(title, "skipped", "trainer.loss_per_micro_batch is set")
    if trainer.device == "xla" or trainer.strategy == "deepspeed":
        return Finding(title, "skipped", "it is not supported on XLA or under DeepSpeed")
    both = [*pair, *_on_cpu_unless_there_are(2, trainer.device), "trainer.exact=false"]
    both += ["trainer.compile=false", "trainer.compile_blocks=false"]
    both += ["trainer.loss_per_micro_batch=false"]
    uncut = runs.trace("uncut", *both, "trainer.micro_batch_size=null", hook=_GRADIENTS)
    if uncut.failure:  # as when it does not fit
        return Finding(title, "skipped", str(uncut.failure))
    cut = runs.trace("cut", *both, "launcher.processes=2", hook=_GRADIENTS)
    if cut.failure:
        return Finding(title, "differs", str(cut.failure))
    tolerance = 10 * _TOLERANCE[trainer.precision] if trainer.precision != "fp32" else 2e-3
    for one, other in zip(uncut.steps, cut.steps, strict=False):
        if one["has_drawn"] or not math.isclose(one["inputs"], other["inputs"], rel_tol=1e-9):
            reason = (
                "its padding, or its draws from NumPy, Python or a dataset's RNG, follow the cut"
            )
            return Finding(title, "skipped", reason)
        a, b = one["gradient"], other["gradient"]
        gap = math.dist(a, b) / (math.hypot(*a) or 1) if len(a) == len(b) else 1
        if gap > tolerance:
            detail = f"first at step {one['step']}: the gradient, by {100 * gap:.3g}%.\n{_CUT_HINT}"
            return Finding(title, "differs", detail)
    return Finding(title, "same", f"gradients within {tolerance:g}, without dropout and BatchNorm")


def _compare_exact(
    runs: "_Runs", unbroken: _Result, trainer: TrainerConfig, stops: list[int]
) -> Iterator[Finding]:
    """Compare process counts under `trainer.exact`, on the experiment's own micro-batches.

    Three ranks are tried too, since they share a power of two unevenly.
    """
    count, device = len(unbroken.steps[0]["batches"]), trainer.device
    if trainer.batch_tokens and trainer.micro_batch_tokens:
        count = min(count, max(1, trainer.batch_tokens // trainer.micro_batch_tokens))
    if count == 1:
        yield Finding("1 against 2 processes", "skipped", "a step has only one micro-batch")
        return
    counts = range(2, min(count, 3) + 1)
    on_cpu = _on_cpu_unless_there_are(counts[-1], device)
    one = runs.trace("one", *on_cpu) if on_cpu else unbroken
    what = f", {count} micro-batches a step" + (", on the CPU" if on_cpu else "")
    for ranks in counts:
        other = runs.trace(f"on-{ranks}", f"launcher.processes={ranks}", *on_cpu)
        for warning in (each for each in other.warnings if "trainer.exact" in each):
            yield Finding(f"the run on {ranks} processes", "warns", warning)
        yield _compare(f"1 against {ranks} processes{what}", one, other, _EXACT_HINT)
    turns = [2, 1, counts[-1]][: len(stops)]
    moved = runs.trace("moved", *on_cpu, stops=stops, resumed_on=turns)
    title = f"1 against a run that resumes on {', '.join(map(str, turns))} processes"
    yield _compare(title, one, moved, _EXACT_HINT)


def _on_cpu_unless_there_are(count: int, device: str) -> list[str]:
    is_short = (
        device != "xla" and devices.choose(device).type != "cpu" and devices.count(device) < count
    )
    return ["trainer.device=cpu"] if is_short else []


@dataclass
class _Runs:
    config: dict[str, Any]
    scratch: Path
    source: forkserver.ForkServer
    steps: int

    def trace(
        self,
        name: str,
        *overrides: str,
        stops: Sequence[int] = (),
        resumed_on: Sequence[int] = (),
        hook: str = f"{__name__}:Trace",
    ) -> _Result:
        """Run the experiment and return its trace. Each stop is a SIGTERM, then a new process."""
        file, out, experiment = (self.scratch / f"{name}{end}" for end in (".jsonl", "", ".yaml"))
        trace = {"_name_": hook, "file": str(file), "last": self.steps}
        trace |= {"stops": list(stops)} if stops else {}
        hooks = {"verify-trace": trace, **self.config["hooks"]}
        if name == "unbroken" and not runs_on_lightning(self.config["job"]):
            # Innermost, so that it sees the weights that another hook swaps in for the export.
            call = {
                "_name_": f"{reloading.__name__}:OneCall",
                "file": str(file.with_suffix(".call")),
                "precision": self.config["trainer"]["precision"],
            }
            hooks["verify-call"] = call
        experiment.write_text(to_yaml(self.config | {"hooks": hooks}), encoding="utf-8")
        commands = [["run", str(experiment), *overrides, "--out", str(out)]]
        commands += [["resume", str(out), f"launcher.processes={n}"] for n in resumed_on]
        commands += [["resume", str(out)]] * (len(stops) - len(resumed_on))
        for number, arguments in enumerate(commands):
            output = self.scratch / f"{name}-{number}.log"
            status = self.source.start("regkit", arguments, output=output).poll(None)
            if status not in (0, 143):
                error = UserError if status == 2 else RunFailedError
                text = output.read_text(errors="replace")
                cause = text.partition("\n\n")[2] or text
                return _Result(failure=error(f"The '{name}' run failed.\n{cause.strip()}"))
        run, lines = RunFolder(out), file.read_text().splitlines() if file.exists() else []
        tensors = dict(Packed.read(run.weights_file).tensors) if run.weights_file.exists() else {}
        return _Result(
            list(map(json.loads, lines)),
            {name: fingerprint(tensor) for name, tensor in tensors.items()},
            run.metrics,
            list(dict.fromkeys(_WARNING.findall(run.log_file(0).read_text(errors="replace")))),
            self.config["trainer"]["exact"] or runs_on_lightning(self.config["job"]),
        )


def _compare(
    title: str, first: _Result, second: _Result, hint: str, tolerance: float | None = None
) -> Finding:
    if failure := first.failure or second.failure:
        return Finding(title, "differs", str(failure))
    for one, other in zip(first.steps, second.steps, strict=False):
        if difference := _first_difference(one, other, hint, tolerance):
            return Finding(title, "differs", f"first at step {one['step']}: {difference}")
    if (count := len(first.steps)) != len(second.steps):
        return Finding(title, "differs", f"one made {count} steps, the other {len(second.steps)}")
    pairs = zip(first.steps, second.steps, strict=True)
    if not all(a["tensors"] == b["tensors"] for a, b in pairs):
        return Finding(title, "same", f"weights within {tolerance:g} for {count} steps")
    if difference := _difference_at_end(first, second, tolerance):
        return Finding(title, "differs", f"{difference}.\n{hint}")
    return Finding(title, "same", f"bit-identical for {count} steps, and in the export")


def _difference_at_end(first: _Result, second: _Result, tolerance: float | None) -> str:
    for name in sorted(first.export | second.export):
        if first.export.get(name) != second.export.get(name):
            return f"the exported tensor {name}, though the trained weights were equal"
    for one, other in zip(first.rows, second.rows, strict=False):
        if first.is_exact and (difference := first_unequal(one, other)):
            return difference
        # Between process counts, what a part logs for itself may well follow the rank.
        names = [
            n for n in one if n.endswith("/loss") or (n.startswith(_MEASURED) and not tolerance)
        ]
        for name in (name for name in names if isinstance(one[name], float)):
            a, b = one[name], other.get(name, math.nan)
            is_close = math.isclose(a, b, rel_tol=tolerance or 0, abs_tol=tolerance or 0)
            if not is_close and repr(a) != repr(b):
                return f"{name} at step {one['step']}, {a:.9g} against {b:.9g}"
    return ""


def _first_difference(
    one: dict[str, Any], other: dict[str, Any], hint: str, tolerance: float | None
) -> str:
    if one["samples"] != other["samples"]:
        return "the sampler chose other samples.\nIts indices(step) has to be a pure function."
    size = len(one["samples"]) // len(one["batches"])
    for position, (a, b) in enumerate(zip(one["batches"], other["batches"], strict=True)):
        if a != b:
            samples = one["samples"][position * size : (position + 1) * size]
            shown = ", ".join(map(str, samples[:8])) + (", ..." if size > 8 else "")
            which = f" (samples {shown})" if size else ""
            return f"the batch at position {position}{which}.\n{_DATA_HINT}"
    if one["rates"] != other["rates"]:
        return f"the learning rate, {one['rates']} against {other['rates']}."
    for name, mine in one["tensors"].items():
        theirs = other["tensors"][name]
        if mine["hash"] == theirs["hash"]:
            continue
        if tolerance is None:
            return f"the tensor {name}.\n{hint}"
        pairs = zip(mine.get("values", ()), theirs.get("values", ()), strict=True)
        gaps = [abs(a - b) / max(1, abs(a)) for a, b in pairs]
        if gap := next(
            (g for g in sorted(gaps, reverse=True) if g > tolerance or math.isnan(g)), 0
        ):
            return f"the tensor {name}, by {gap:.2g}.\n{hint}"
    return ""


_VALUES_PER_TENSOR = 256


class Trace:
    """Appends each step's samples, batches, rates and weights to `file`."""

    def __init__(self, file: Path, last: int, data: Data, stops: Sequence[int] = ()) -> None:
        self.file, self.last, self.stops = file, last, stops
        self.splits_by_worker = declares(data.train, "splits_by_worker")

    def around_step(self, step: JobStep | FitStep) -> Iterator[None]:
        # Before the job sees them, as it may change a batch in place.
        own: list[str] = []
        if isinstance(step, FitStep):
            step.on_batch = lambda batch: own.append(fingerprint(batch))
        else:
            own += map(fingerprint, step.peek_batches())
        rates = [float(group["lr"]) for each in step.optimizers for group in each.param_groups]
        yield
        batches = [each for rank in collectives.gather(own) for each in rank]
        tensors = _describe(step.model)  # on all ranks, for a sharded model
        if step.number == self.last:
            step.stop()  # which evaluates and exports, with the schedule of the whole run
        if world.current().rank:
            return
        record = {"step": step.number, "samples": list(step.indices), "batches": batches}
        record["splits_by_worker"] = self.splits_by_worker
        with self.file.open("a") as file:
            print(json.dumps(record | {"rates": rates, "tensors": tensors}), file=file)
        if step.number in self.stops:
            os.kill(os.getpid(), signal.SIGTERM)


def _describe(model: Any) -> dict[str, Any]:
    """Return each tensor's hash, and some values of each parameter to compare within rounding."""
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

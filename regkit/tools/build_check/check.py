"""Builds an experiment's parts as a rank would, and runs its job for one fake step."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from regkit.config.compose import Source
from regkit.engine.data.fetching import StepReader, is_stream, length_of
from regkit.engine.hooks import Hooks
from regkit.engine.loop import Loop
from regkit.engine.metrics import Metrics
from regkit.engine.settings import RunSettings
from regkit.experiment.assembly import assemble
from regkit.experiment.builder import PartBuilder
from regkit.experiment.overlap import find_overlap
from regkit.kinds import timeline
from regkit.kinds.batch_layout import BatchLayout
from regkit.kinds.cross_checks import IF_OVERLAP_IS_MEANT, planned_processes, takes_steps
from regkit.kinds.lightning import runs_on_lightning
from regkit.kinds.plan import Plan, check_experiment
from regkit.kinds.schema import TrainerConfig
from regkit.registry.errors import UserError
from regkit.runtime import devices
from regkit.runtime.cuda_guard import CudaRefusedError, cuda_forbidden
from regkit.runtime.seeding import generators_restored
from regkit.tools.build_check.cuda_stand_in import GPU, standing_in
from regkit.tools.build_check.fake_tensors import faking
from regkit.tools.build_check.findings import Findings, classifying_errors
from regkit.tools.build_check.real_values import CannotFollow
from regkit.tools.build_check.shapes import shape_of
from regkit.tools.build_check.strategy import (
    FakeCheckpointer,
    FakeEvaluator,
    FakeLoader,
    FakeStrategy,
    StepChecked,
)
from regkit.weights.loading import superseded


def check_build(source: Source, overrides: Sequence[str] = ()) -> Findings:
    """Build an experiment, take one step on fake tensors, and return the findings.

    A user's mistake is raised. What fake tensors cannot run is listed in the findings.
    """
    with generators_restored():
        with standing_in() as importing:
            plan = check_experiment(source, overrides)
        plan.refuse_ignored()
        with cuda_forbidden():  # outside the stand-in, so that `processes: auto` counts real GPUs
            launcher = PartBuilder(plan.parts).part("launcher")
            findings = Findings(plan, _layout(plan))
        if not getattr(launcher, "runs_in_process", False):
            for line, initialises in importing.uses.items():
                if initialises:
                    raise CudaRefusedError(line)
        device = GPU if plan.trainer.device in ("auto", "cuda") else torch.device("cpu")
        with standing_in() as stand_in, devices.using(device, TrainerConfig(deterministic=False)):
            _build_and_step(findings, device)
    findings.cuda_uses = list(importing.uses | stand_in.uses)
    return findings


def _layout(plan: Plan) -> BatchLayout:
    """Return the layout on the fewest processes allowed, which needs the most memory on each."""
    trainer, processes = plan.trainer, min(planned_processes(plan.parts["launcher"]), default=1)
    batch, micro, job = trainer.stride, trainer.given_micro_batch, plan.parts["job"]
    micro = 1 if trainer.micro_batch_size == "auto" else micro  # the least that the run needs
    if takes_steps(job) and not (runs_on_lightning(job) or trainer.batch_tokens):
        return BatchLayout.of(batch, micro, processes, exact=trainer.exact)
    return BatchLayout(batch, micro or batch, processes)


def _build_and_step(findings: Findings, device: torch.device) -> None:
    builder, batches = PartBuilder(findings.plan.parts), {}
    with classifying_errors(findings):
        builder.build_data()
        if message := find_overlap(findings.plan, builder, ancestors=[])[0]:
            raise UserError(f"{message}\n{IF_OVERLAP_IS_MEANT}")
        if builder.data.train is not None or not runs_on_lightning(findings.plan.parts["job"]):
            builder.count_steps(findings.plan)
        if builder.token_batches:
            findings.layout = builder.layout(findings.plan, findings.layout.processes)
        with timeline.at(builder.timeline):
            batches = _first_batches(findings, builder)
    if not findings.is_whole:
        return
    with faking(on_gpu=device == GPU) as values, superseded(), timeline.at(builder.timeline):
        findings.guesses = values.guesses
        settings = _settings(findings, builder)
        strategy = FakeStrategy(settings, findings, values)
        # Any: each has the methods that the loop calls in one step, and no others.
        loader: Any = FakeLoader(
            batches.pop("train", None), findings.layout.batch_size, settings.layout
        )
        evaluator: Any = FakeEvaluator(strategy, batches)
        checkpointer: Any = FakeCheckpointer(strategy)
        metrics = _NoMetrics(settings.run, [], is_timed=False)
        hooks = Hooks([evaluator])
        loop = Loop(settings, strategy, loader, evaluator, metrics, checkpointer, hooks)
        with classifying_errors(findings), suppress(StepChecked):
            work = _build_job(findings, builder, loop, strategy)
            with findings.shapes.recording():
                loop.run(work)
        if not findings.is_whole and strategy.optimizers and findings.gradients is None:
            with classifying_errors(findings):
                strategy.update_without_a_pass()


def _settings(findings: Findings, builder: PartBuilder) -> RunSettings:
    """Return the settings for one process on the CPU, whose step is one micro-batch."""
    plan, size = findings.plan, findings.layout.micro_batch_size
    trainer = replace(plan.trainer, clip_grad_norm=None, max_time=None)
    trainer = replace(trainer, compile=False, compile_blocks=False, sync_batchnorm=False)
    run: Any = _NoRun(plan)
    layout, line = BatchLayout(size, size, 1), builder.timeline
    line = replace(line, total_steps=max(1, line.total_steps))
    return RunSettings(run, trainer, plan.parts["seed"], torch.device("cpu"), layout, line, 0.0)


def _first_batches(findings: Findings, builder: PartBuilder) -> dict[str, Any]:
    plan, layout, batches = findings.plan, findings.layout, {}
    for name, fetcher in builder.fetchers().items():
        dataset = fetcher.dataset
        size = (name != "train" and plan.trainer.eval_batch_size) or layout.micro_batch_size
        fetcher.seed(0, 0)
        if is_stream(dataset):
            if not (samples := list(itertools.islice(dataset, size))):
                raise UserError(f"{fetcher.label} is a stream that gives no samples.")
            batches[name] = fetcher.collate(samples)
        elif name == "train" and builder.token_batches:
            batches[name] = fetcher.batch(builder.token_batches.longest_samples(size))
        elif name == "train" and takes_steps(plan.parts["job"]):
            one_each = replace(layout, processes=layout.count)
            reader = StepReader(fetcher, builder.part("data", "sampler"), one_each, 0)
            batches[name] = reader.read(0).batches[0]
        else:
            batches[name] = fetcher.batch(range(min(size, len(dataset))))
        findings.data[name] = length_of(dataset), shape_of(batches[name])
    return batches


class _NoRun:
    def __init__(self, plan: Plan) -> None:
        self.config, self.trainer = plan.config, plan.config["trainer"]

    def __getattr__(self, name: str) -> Any:
        raise CannotFollow(f"it uses run.{name}, and a check has no run folder")


class _NoMetrics(Metrics):
    def start(self, *_: Any) -> None:
        """Do nothing, since there is no run.json to correct."""

    def count_parameters(self, *_: Any) -> None:
        """Do nothing, since fake parameters have no values and the report counts them."""

    def watch_weights(self, *_: Any) -> None:
        """Do nothing, since fake weights have no values."""


def _build_job(findings: Findings, builder: PartBuilder, loop: Loop, strategy: FakeStrategy) -> Any:
    plan = findings.plan
    asks, job = plan.job_asks_for, plan.parts["job"]
    findings.begin("building the parts")
    parts = assemble(builder, plan.needs, lambda _: strategy)
    for name, module in parts.trained.named_children() if parts.trained else ():
        findings.modules[f"task.{name}"] = module
    if parts.model is not None:  # the report begins with it
        findings.modules = {"model": parts.model} | findings.modules
    if runs_on_lightning(job):
        findings.begin(f"the job '{job.name}'")
        raise CannotFollow("the Trainer takes its steps. For one: job.trainer.fast_dev_run=true")
    work = builder.job(
        plan, parts.trained, run=_NoRun(plan), loop=loop, task=parts.task, model=parts.model
    )
    for name, value in work.keywords.items():
        if isinstance(value, nn.Module) and name not in asks:
            strategy.hold(f"job.{name}", value)
    if "loop" not in asks:
        findings.begin(f"the job '{job.name}'")
        raise CannotFollow("it takes no `loop`, so it cannot be held to one step and is not called")
    if takes_steps(job):
        findings.unchecked.append(f"what the job '{job.name}' does after its first step")
    return work

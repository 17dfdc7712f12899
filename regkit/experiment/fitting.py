"""Finds the size for `trainer.micro_batch_size: auto`, by taking real steps on temporary parts."""

import gc
import logging
from collections.abc import Generator, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor

from regkit.config.yaml_files import to_yaml
from regkit.engine.data.fetching import is_stream
from regkit.engine.data.trial_samples import first_samples
from regkit.engine.exact.tree import most_copies
from regkit.engine.holdings import parameters_of
from regkit.engine.settings import RunSettings
from regkit.engine.snapshot import UntestableError, unobserved
from regkit.engine.split_check import TrialStep
from regkit.engine.strategies.base import Strategy
from regkit.experiment.rehearsal import Rehearsal, rehearsing
from regkit.kinds.batch_layout import BatchLayout
from regkit.kinds.plan import Plan
from regkit.registry.errors import UserError
from regkit.runs.durable import replace_file
from regkit.runs.folder import RunFolder
from regkit.runtime import collectives, devices, world
from regkit.runtime.active import heartbeat, sizing

_log = logging.getLogger(__name__)


class _UpdatingStep(TrialStep):
    def update(self, *optimizers: Any, closure: Any = None) -> None:
        for optimizer in optimizers:
            if not isinstance(optimizer, torch.optim.LBFGS):  # which needs the closure's loss
                optimizer.step()
        for parameter in parameters_of(self.optimizers):
            parameter.grad = None


def fit_micro_batch(plan: Plan, settings: RunSettings) -> int:
    """Write the largest size that fits on every rank into config.yaml. All ranks call this."""
    try:
        fitting = _largest_that_fits(plan, settings)
    except UntestableError as cause:
        raise UserError(
            f"trainer.micro_batch_size=auto cannot try a step, since {cause}. Give a number."
        ) from None
    _free_memory(settings.device)
    if fitting is None:
        raise UserError(
            "The run is out of memory even with the smallest micro-batch. Try "
            "trainer.activation_checkpointing=true, or trainer.strategy=fsdp on several GPUs."
        )
    if world.current().rank == 0:
        _write(settings.run, fitting.micro_batch_size)
        _log.info(f"trainer.micro_batch_size is {fitting.micro_batch_size}, the largest that fits.")
    collectives.barrier()
    return fitting.micro_batch_size


def _write(run: RunFolder, size: int) -> None:
    config = run.config
    config["trainer"]["micro_batch_size"] = size
    replace_file(run.config_file, to_yaml(config).encode())


def _largest_that_fits(plan: Plan, settings: RunSettings) -> BatchLayout | None:
    with unobserved(), sizing(), rehearsing(plan, settings) as rehearsal:
        layouts = _layouts(settings, getattr(rehearsal.task, "whole_batch", False))
        return next((each for each in layouts if _fits(rehearsal, plan, each)), None)


def _layouts(settings: RunSettings, whole_batch: bool) -> Iterator[BatchLayout]:
    """Yield the layouts that the run can use, from the largest micro-batch down."""
    batch, processes = settings.layout.batch_size, settings.layout.processes
    for size in (each for each in range(batch // processes, 0, -1) if batch % each == 0):
        is_even = batch // size % processes == 0
        if size * processes == batch or (not whole_batch and (is_even or settings.trainer.exact)):
            yield BatchLayout(batch, size, processes)


def _fits(rehearsal: Rehearsal, plan: Plan, layout: BatchLayout) -> bool:
    strategy, fits = rehearsal.strategy, True
    _write(rehearsal.scratch, layout.micro_batch_size)  # which a job without data may read
    batch = _largest_batch(rehearsal, layout.micro_batch_size)
    batches = [batch] * (2 if layout.count > layout.processes else 1)  # the second adds gradients

    def steps(_: Any) -> Generator[TrialStep, None, None]:
        held = _other_copies(strategy, plan, layout)
        for _ in range(2):  # the second has the optimizer's state beside its activations
            heartbeat.count += 1
            yield _UpdatingStep(strategy, [], batches, layout.micro_batch_size)
        del held

    try:
        with collectives.alone():  # or one rank's failure would leave the others waiting
            rehearsal.call_job(steps)
    except torch.OutOfMemoryError:
        fits = False
    for module in strategy.modules:
        module.zero_grad()
    strategy.optimizers = []
    _free_memory(strategy.settings.device)
    return all(collectives.gather(fits))


def _largest_batch(rehearsal: Rehearsal, size: int) -> Any:
    """Return a batch of the longest samples if the dataset has `lengths`, or else of the first."""
    if (dataset := rehearsal.builder.data.train) is None:
        return None
    fetcher = rehearsal.builder.fetcher("train", dataset)
    if is_stream(dataset) or numpy.ndim(lengths := getattr(dataset, "lengths", 0)) != 1:
        return fetcher.collate((first_samples(fetcher, size) * size)[:size])
    longest = numpy.argsort(numpy.asarray(lengths), kind="stable")[-size:]
    return fetcher.batch(numpy.resize(longest, size).tolist())


def _other_copies(strategy: Strategy, plan: Plan, layout: BatchLayout) -> list[Tensor]:
    """Allocate what the run holds and the trial does not: gradient sums and `ema`'s weights."""
    copies = most_copies(layout) if plan.trainer.exact else int(layout.processes > 1)
    copies += sum(getattr(each, "name", None) == "ema" for each in plan.parts["hooks"].values())
    return [torch.empty_like(each) for each in parameters_of(strategy.optimizers) * copies]


def _free_memory(device: torch.device) -> None:
    gc.collect()
    if device.type != "cpu":
        devices.module_of(device).empty_cache()

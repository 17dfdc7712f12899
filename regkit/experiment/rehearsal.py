"""Runs a job on parts that are thrown away, to test its loss or to see what fits in memory.

A job keeps state in local variables, which cannot be restored. But it already has to survive being
killed in its first step and called again, and that is all that happens to it here.
"""

import importlib
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from regkit.config import live
from regkit.config.problems import dotted
from regkit.engine.settings import RunSettings
from regkit.engine.snapshot import Snapshot
from regkit.engine.split_check import SplitCheck, TrialStep
from regkit.engine.strategies.base import Strategy
from regkit.experiment.assembly import assemble
from regkit.experiment.builder import PartBuilder
from regkit.experiment.run import Run
from regkit.kinds.plan import Plan
from regkit.runs.run_json import RunJson
from regkit.runtime import collectives, devices
from regkit.runtime.torch_private import DYNAMO


class _RehearsedError(BaseException):
    """Ends the job after the trial steps, since its later code would expect trained weights."""


class _TrialLoop:
    """Stands in for `Loop`, and yields the trial steps."""

    def __init__(
        self, strategy: Strategy, trials: Callable[[Any], Generator[TrialStep, None, None]]
    ) -> None:
        self.device, self.total_steps = devices.current(), strategy.settings.total_steps
        self._strategy, self._trials = strategy, trials
        self._steps: Generator[TrialStep, None, None] | None = None

    def prepare(self, module: nn.Module) -> nn.Module:
        self._strategy.prepare(module)
        return module

    def steps(self, state: Mapping[str, Any] | None = None, **_: Any) -> Iterator[TrialStep]:
        state = dict(state or {})
        _, self._strategy.optimizers = self._strategy.prepare_state(state)
        self._steps = self._trials(state)
        yield from self._steps
        raise _RehearsedError

    def close(self) -> None:
        if self._steps:
            self._steps.close()


class Rehearsal:
    """A second copy of the run's parts. `scratch` replaces the run folder."""

    def __init__(self, plan: Plan, strategy: Strategy, scratch: Run) -> None:
        self._plan, self.scratch, self.strategy = plan, scratch, strategy
        self.builder = builder = PartBuilder(plan.parts, run=strategy.settings.run)
        with collectives.main_first():
            builder.build_data()
        builder.count_steps(plan)
        needs = [each for each in plan.needs if each != "hooks"]
        made = assemble(builder, needs, lambda _: strategy, run=strategy.settings.run)
        self.model, self.task, self._trained = made.model, made.task, made.trained

    def call_job(self, steps: Callable[[Any], Generator[TrialStep, None, None]]) -> None:
        """Call the job with the trial steps from `steps`, which gets the job's state."""
        loop, parts = _TrialLoop(self.strategy, steps), {"task": self.task, "model": self.model}
        job = self.builder.job(self._plan, self._trained, run=self.scratch, loop=loop, **parts)
        with closing(loop), suppress(_RehearsedError):
            job()


def _strategy_alone(settings: RunSettings) -> Strategy:
    importlib.import_module(DYNAMO)  # so that what the job compiles can be kept eager
    return Strategy(replace(settings, trainer=replace(settings.trainer, sync_batchnorm=False)))


@contextmanager
def rehearsing(
    plan: Plan, settings: RunSettings, strategy: Strategy | None = None
) -> Iterator[Rehearsal]:
    """Yield a `Rehearsal`, then restore the globals and live objects shared with the real run."""
    strategy = strategy or _strategy_alone(settings)
    roots = {dotted(part.key): part.factory for part in plan.components()}
    shared = Snapshot(roots | {name: live.find(name) for name in live.named_in(plan.config)})
    shared.require_no_iterators()
    try:
        with shared, tempfile.TemporaryDirectory(prefix="regkit-rehearsal-") as scratch:
            for file in (settings.run.config_file, RunJson(settings.run.dir).file):
                shutil.copy(file, scratch)
            made = Rehearsal(plan, strategy, Run(Path(scratch)))
            parts = {"model": made.model, "task": made.task, "data": made.builder.data.train}
            # For the globals that their methods change. It is not entered, so it copies no weight.
            reached = Snapshot(parts, longest=100_000)
            try:
                yield made
            finally:
                reached.restore()
    finally:
        shared.restore()


def rehearse(plan: Plan, settings: RunSettings) -> bool:
    """Refuse a loss that does not split, or return whether it has passed. All ranks call this."""
    check = SplitCheck(strategy := _strategy_alone(settings))

    def take_steps() -> None:
        with rehearsing(plan, settings, strategy) as made:
            holders, data = {"model": made.model, "task": made.task}, made.builder.training_data()
            made.call_job(lambda state: check.steps(holders | state, *data))

    return check.run(take_steps)

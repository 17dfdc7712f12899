"""The one place where a config becomes a running job."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from regkit.components import jobs
from regkit.config import scalars
from regkit.debug import breakpoints, timing
from regkit.engine.checkpointing import restore_loggers
from regkit.engine.data.fetching import Fetcher, is_stream
from regkit.engine.data.loader import TrainLoader
from regkit.engine.hooks import Hooks, enter_all
from regkit.engine.loop import Loop, current_step, running
from regkit.engine.metrics import Metrics
from regkit.engine.settings import RunSettings
from regkit.experiment.builder import (
    PartBuilder,
    listed,
    needs_model,
    optimizer_and_scheduler,
    total_steps,
)
from regkit.experiment.placement import place_held_modules
from regkit.experiment.run import Run
from regkit.kinds.batch_layout import BatchLayout
from regkit.kinds.cross_checks import takes_steps
from regkit.kinds.plan import Plan, check_experiment
from regkit.registry.errors import UserError
from regkit.runs.checkpoints import saved_steps
from regkit.runs.folder import updating
from regkit.runtime import collectives, devices, machine, signals, world
from regkit.runtime.seeding import generators_restored, seed_all
from regkit.runtime.signals import Stopped

_log = logging.getLogger(__name__)


class Experiment:
    """One rank's part in one attempt at a run."""

    def __init__(self, run: Run) -> None:
        self.run, self.started = run, time.monotonic()
        self.loop: Loop | None = None
        self.reporter: Metrics | None = None
        self._is_unstepped_job_running = False

    @property
    def step(self) -> int | None:
        """The step that is under way or, between steps, the last one."""
        return current_step(self.loop) if self.loop else None

    @property
    def has_worked(self) -> bool:
        """Before that, a user's mistake is a refusal: the run is as it was."""
        return self._is_unstepped_job_running or bool(self.reporter and self.reporter.is_current)

    def record_progress(self) -> None:
        if self.reporter:
            self.reporter.record()

    def perform(self) -> None:
        here = world.current()
        plan = check_experiment(self.run.config_file, processes=here.size)
        trainer, job = plan.trainer, plan.parts["job"]
        device = devices.choose(
            trainer.device, plan.parts["launcher"].arguments.get("spmd") is True
        )
        breakpoints.state.keys, is_timed = plan.debug, plan.debug.timing or plan.debug.timing_sync
        with ExitStack() as stack:
            if is_timed:
                stack.enter_context(timing.turned_on(device, plan.debug.timing_sync))
            stack.enter_context(generators_restored())
            stack.enter_context(
                devices.using(device, deterministic=trainer.deterministic, threads=trainer.threads)
            )
            if not takes_steps(job):
                stack.enter_context(signals.interrupting())
            builder = PartBuilder(plan.parts)
            with collectives.main_first():
                builder.build_data()
            builder.total_steps = total_steps(plan, builder.data.train)
            task = builder.part("task") if "task" in plan.job_asks_for else None
            hooks = [builder.part("hooks", name) for name in plan.parts["hooks"]]
            hooks += listed(builder.part("profiler"))
            loggers = [builder.part("loggers", n) for n in plan.parts["loggers"] if here.rank == 0]
            place_held_modules([task, *hooks], device)

            self.reporter = Metrics(self.run, loggers, is_timed)
            settings, feed = self._lay_out(plan, builder, task)
            called = Hooks(hooks)
            self.loop = Loop(settings, feed, called, self.reporter, builder.stateful())
            stack.callback(self.loop._strategy.close)
            supplied = self._supply(plan, builder, self.loop, task)
            builder.parts["job"] = replace(job, partial=True)
            work = builder.part("job")
            if here.rank == 0:
                self._record_start(builder, settings, feed)

            if here.rank == 0:
                restore_loggers(self.run, builder.stateful())
            stack.enter_context(self.reporter.opened())
            stopped, self._is_unstepped_job_running = None, "loop" not in supplied
            with ExitStack() as around_run:
                enter_all(around_run, called.around_run, self.run)
                seed_all(device, settings.seed, "job")
                try:
                    with running(self.loop):
                        result = work(**supplied)
                except Stopped as request:  # no failure, so the hooks end as they normally do
                    stopped = request
                self.reporter.record_row()
            if not stopped or stopped.is_agreed:
                self.reporter.show_timings()
            if stopped:
                raise stopped
            self.reporter.conclude(_summary_from(result))

    def _lay_out(
        self, plan: Plan, builder: PartBuilder, task: Any
    ) -> tuple[RunSettings, TrainLoader | None]:
        trainer, seed, steps = plan.trainer, plan.parts["seed"], takes_steps(plan.parts["job"])
        split = BatchLayout(trainer.batch_size, trainer.micro_batch_size or trainer.batch_size, 1)
        if steps:
            whole_batch = getattr(task, "whole_batch", False)
            split = BatchLayout.of(
                trainer.batch_size, trainer.micro_batch_size, world.current().size, whole_batch
            )
        fetchers = {
            name: Fetcher(name, dataset, builder.reseedable(name), seed)
            for name, dataset in builder.datasets()
        }
        train, feed = fetchers.pop("train", None), None
        if train and steps:
            if is_stream(train.dataset) and plan.data["sampler"].name != "shuffle":
                raise UserError("data.train is a stream, so data.sampler cannot choose from it.")
            sampler = None if is_stream(train.dataset) else builder.part("data", "sampler")
            feed = TrainLoader(train, sampler, split)
        total, held_out = builder.total_steps or 0, list(fetchers.values())
        return RunSettings(
            self.run, trainer, seed, devices.current(), split, total, held_out, self.started
        ), feed

    def _supply(self, plan: Plan, builder: PartBuilder, loop: Loop, task: Any) -> dict[str, Any]:
        """The job's arguments that are not its config. Only what it asks for is built."""
        asks, job = plan.job_asks_for, plan.parts["job"]
        supplied = {
            "run": self.run,
            "loop": loop,
            "data": builder.data,
            "task": task,
            "model": None,
        }
        if needs_model(plan):
            # Another job might copy the model before its loop restores it.
            is_restored = job.factory is jobs.train and bool(saved_steps(self.run.checkpoints_dir))
            with loop._strategy.building():
                model = builder.model("checkpoint" if is_restored else None)
            supplied["model"] = loop.prepare(model)
        supplied |= optimizer_and_scheduler(plan, builder, supplied["model"])
        return {name: supplied[name] for name in asks}

    def _record_start(
        self, builder: PartBuilder, settings: RunSettings, feed: TrainLoader | None
    ) -> None:
        split = settings.layout
        with updating(self.run) as record:
            record["total_steps"] = settings.total_steps
            record["epoch_length"] = feed.length if feed else None
            record["from_data"] = builder.from_data
            *earlier, attempt = record["attempts"]
            attempt["hardware"] |= machine.describe_device(settings.device)
            attempt["versions"] |= machine.imported_versions()
            attempt["git"] = record["git"]
        for difference in machine.differences(earlier, attempt):
            _log.warning(f"{difference}, so the last bits may differ from an unbroken run's.")
        if settings.total_steps:
            _log.info(
                f"{settings.total_steps:,} steps of {split} "
                f"on {settings.device.type}, in {settings.trainer.precision}"
            )


def _summary_from(result: Any) -> dict[str, Any]:
    """A job may return values for the run's summary."""
    if result is None:
        return {}
    summary = {}
    for name, value in result.items() if isinstance(result, Mapping) else [("result", result)]:
        try:
            summary[str(name)] = scalars.to_plain(
                value.tolist() if hasattr(value, "tolist") else value
            )
        except scalars.NotPlainError:
            _log.warning(
                f"The job's '{name}' is a {type(value).__name__}; the summary leaves it out."
            )
    return summary

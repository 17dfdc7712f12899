"""Builds the parts from a checked config, and runs its job."""

import functools
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from regkit.components.hf.model import generation_configs
from regkit.config import environment, secrets
from regkit.config.compose import shipped_defaults
from regkit.config.signatures import declared
from regkit.debug import breakpoints, timing
from regkit.engine.attributes.data_edits import DataEdits
from regkit.engine.checkpointing import LoopCheckpointer
from regkit.engine.data.fetching import Fetcher, declares, is_stream
from regkit.engine.data.loader import TrainLoader
from regkit.engine.evaluation import Evaluator
from regkit.engine.holdings import holdings_of, is_regkit_object
from regkit.engine.hooks import Hooks
from regkit.engine.loop import Loop
from regkit.engine.metrics import Metrics
from regkit.engine.settings import RunSettings
from regkit.engine.split_check import SplitCheck
from regkit.engine.strategies.base import Strategy
from regkit.experiment import (
    data_fingerprints,
    imports,
    inputs,
    out_of_memory,
    overlap,
    script_parts,
)
from regkit.experiment.assembly import Parts, assemble, enter_device
from regkit.experiment.builder import PartBuilder
from regkit.experiment.fitting import fit_micro_batch
from regkit.experiment.lightning.session import LightningSession
from regkit.experiment.prediction import predict_to_file
from regkit.experiment.rehearsal import rehearse
from regkit.experiment.run import Run
from regkit.experiment.source_run import (
    check_built_data,
    follow_source,
    load_rest_of_source,
    source_of,
)
from regkit.kinds import timeline
from regkit.kinds.cross_checks import is_built_in, strategy_class, takes_steps, why_inexact
from regkit.kinds.lightning import runs_on_lightning
from regkit.kinds.plan import Plan, check_experiment
from regkit.kinds.rules import saved_for
from regkit.registry.errors import UserError
from regkit.runs.checkpoints import saved_steps
from regkit.runs.folder import record_of
from regkit.runs.run_json import RunJson
from regkit.runtime import collectives, devices, machine, signals, world
from regkit.runtime.active import heartbeat
from regkit.runtime.torch_private.optim import compiled_backward_without_autocast
from regkit.weights.export import pin_base

_log = logging.getLogger(__name__)


class Experiment:
    """Runs one attempt of a run on one rank."""

    def __init__(self, run: Run) -> None:
        self.run, self.started = run, time.monotonic()
        self._loop: Loop | LightningSession | None = None
        self._is_job_without_loop_running = False

    @property
    def step(self) -> int | None:
        """The step that is under way or, between steps, the last one."""
        return self._loop.current_step if self._loop else None

    @property
    def has_worked(self) -> bool:
        """Whether the job has begun. Until then, a user error is a refusal and changes no run."""
        return self._is_job_without_loop_running or self.step is not None

    def record_progress(self) -> None:
        if self._loop:
            self._loop.record_progress()

    def perform(self) -> None:
        if record_of(self.run).predicts:
            with imports.recorded(self.run):
                predict_to_file(self.run)
            return
        here = world.current()
        plan = check_experiment(self.run.config_file, processes=here.size)
        trainer, job = plan.trainer, plan.parts["job"]
        breakpoints.state.keys, is_timed = plan.debug, plan.debug.timing or plan.debug.timing_sync
        with ExitStack() as stack:
            stack.enter_context(secrets.kept_out_of_state(environment.passed_to_parts(plan.config)))
            is_spmd = plan.parts["launcher"].arguments.get("spmd") is True
            device = enter_device(stack, trainer, is_spmd)
            stack.enter_context(imports.recorded(self.run))
            if here.rank == 0:
                stack.callback(script_parts.exempt_what_has_changed, self.run, plan)
            if is_timed:
                stack.enter_context(timing.turned_on(device, plan.debug.timing_sync))
            if trainer.precision != "fp32":
                stack.enter_context(compiled_backward_without_autocast())
            if not takes_steps(job):
                stack.enter_context(signals.interrupting())
            with collectives.main_first():
                if here.rank == 0:
                    follow_source(self.run, plan)
                builder = PartBuilder(plan.parts, run=self.run)
                builder.build_data()
                validation = self._check_data(plan, builder) if here.rank == 0 else {}
            if runs_on_lightning(job):
                settings = self._settings(plan, builder, None, validation)
                record_start = functools.partial(self._record_start, plan, builder, None)
                self._loop = LightningSession(plan, builder, settings, record_start)
                self._loop.run()
                return
            builder.count_steps(plan)
            stack.enter_context(timeline.at(builder.timeline))
            heartbeat.is_training = takes_steps(job)

            if trainer.micro_batch_size == "auto" and takes_steps(job):
                size = fit_micro_batch(plan, self._settings(plan, builder, None, {}))
                plan.config["trainer"]["micro_batch_size"] = size
                plan.parts["trainer"].arguments["micro_batch_size"] = size
                trainer.micro_batch_size = size
            test_task = self._test_split(plan, builder, device)

            def strategy_for(task: Any) -> Strategy:
                if trainer.exact:
                    datasets = {f"data.{n.replace('/', '.')}": d for n, d in builder.datasets()}
                    _refuse_inexact({"the task": task} | datasets)
                settings = self._settings(plan, builder, task, validation)
                strategy: Strategy = strategy_class(trainer, device.type)(settings)
                stack.callback(strategy.close)
                return strategy

            resumes = bool(
                saved_steps(self.run.checkpoints_dir) and declared(job, "restores_model")
            )
            needs = (*plan.needs, "profiler")
            parts = assemble(
                builder, needs, strategy_for, saved=saved_for(job), run=self.run, resumes=resumes
            )
            if here.rank == 0:
                pin_base(parts.model)
            self._run_job(plan, builder, parts, is_timed, test_task)

    def _test_split(self, plan: Plan, builder: PartBuilder, device: torch.device) -> bool:
        """Test that a custom job's loss splits. Return whether the task's still needs that test."""
        job, trainer = plan.parts["job"], plan.trainer
        if not takes_steps(job) or builder.data.train is None or trainer.loss_per_micro_batch:
            return False
        settings = self._settings(plan, builder, None, {})
        if device.type == "xla":
            return False
        if settings.layout.count == 1:  # an evaluation is still cut
            return is_built_in(job) and "task" in plan.job_asks_for
        if is_built_in(job) or strategy_class(trainer, device.type).is_sharded:
            return "task" in plan.job_asks_for
        self._test_once(lambda: rehearse(plan, settings), settings)
        return False

    def _test_once(self, test: Callable[[], bool], settings: RunSettings) -> None:
        size = settings.layout.micro_batch_size
        has_passed = collectives.broadcast(record_of(self.run).splits_into == size)
        if not has_passed and test() and world.current().rank == 0:
            RunJson(self.run.dir).set_splits_into(size)

    def _run_job(
        self, plan: Plan, builder: PartBuilder, parts: Parts, is_timed: bool, test_task: bool
    ) -> None:
        strategy, settings = parts.strategy, parts.strategy.settings
        is_main, fetchers = world.current().rank == 0, builder.fetchers()
        of_all_data, train = list(fetchers.values()), fetchers.pop("train", None)
        loader = _train_loader(settings, builder, train if takes_steps(plan.parts["job"]) else None)
        evaluator = Evaluator(settings, strategy, list(fetchers.values()))
        loggers = [builder.part("loggers", name) for name in plan.parts["loggers"] if is_main]
        metrics = Metrics(self.run, loggers, is_timed, parts.held_parameters, plan.trainer.exact)
        stateful, may_edit = builder.stateful(), _may_edit_data(plan, builder, parts)
        edits = functools.partial(
            DataEdits, of_all_data, loader.sampler, settings.validation, may_edit
        )
        load_from_source = functools.partial(load_rest_of_source, plan, builder, parts)
        checkpointer = LoopCheckpointer(
            settings,
            strategy,
            loader,
            metrics.means,
            stateful,
            parts.holders,
            edits,
            load_from_source,
        )
        hooks = Hooks(list(parts.hooks.values()))
        loop = Loop(settings, strategy, loader, evaluator, metrics, checkpointer, hooks)
        is_together = getattr(parts.task, "whole_batch", False)
        is_own = test_task and not is_built_in(plan.parts["task"])
        cuts_evaluation = is_own and not is_together and evaluator.has_several_batches()
        if test_task and train and (cuts_evaluation or settings.layout.count > 1):
            holders = parts.holders | {"model": parts.model}
            check = SplitCheck(strategy, cuts_evaluation)
            trials = functools.partial(check.take_task_steps, holders, train, loader.sampler)
            loop.before_training = lambda: self._test_once(lambda: check.run(trials), settings)
            loop.retest = functools.partial(check.retest, trials)
        work = builder.job(
            plan, parts.trained, run=self.run, loop=loop, task=parts.task, model=parts.model
        )
        if is_main:
            length = builder.timeline.epoch_length if builder.token_batches else loader.length
            self._record_start(plan, builder, length, settings, parts.model)
            if settings.total_steps:
                of_data = f"of {settings.layout} " * loader.has_data
                _log.info(
                    f"{settings.total_steps:,} steps {of_data}"
                    f"on {settings.device.type}, in {settings.trainer.precision}"
                )
        checkpointer.restore_loggers()
        self._loop, self._is_job_without_loop_running = loop, "loop" not in plan.job_asks_for
        try:
            loop.run(work)
        except torch.OutOfMemoryError as error:
            error.add_note(out_of_memory.advice(error, settings, parts.model, parts.task))
            raise

    def _check_data(self, plan: Plan, builder: PartBuilder) -> dict[str, str]:
        """Refuse changed data, and return the fingerprints of what decides a validation metric."""
        built = builder.built_by_key()
        of_files = data_fingerprints.record(self.run, plan.parts, built, source_of(plan))
        check_built_data(self.run, plan, builder)
        for name, dataset in () if runs_on_lightning(plan.parts["job"]) else builder.datasets():
            if declares(dataset, "needs_its_sampler") and record_of(self.run).starts_over:
                raise UserError(
                    f"data.{name}: the loader has a sampler of its own, which only the job "
                    "`lightning` follows. Use that job, or give the loader a Subset."
                )
        overlap.refuse_overlap(self.run, plan, builder)
        return inputs.of_validation(plan) | of_files

    def _settings(
        self, plan: Plan, builder: PartBuilder, task: Any, validation: dict[str, str]
    ) -> RunSettings:
        trainer, line = plan.trainer, builder.timeline
        layout = builder.layout(plan, world.current().size, getattr(task, "whole_batch", False))
        seed, device = plan.parts["seed"], devices.current()
        validation = collectives.broadcast(validation)
        return RunSettings(self.run, trainer, seed, device, layout, line, self.started, validation)

    def _record_start(
        self,
        plan: Plan,
        builder: PartBuilder,
        length: int | None,
        settings: RunSettings,
        model: Any,
    ) -> None:
        is_fresh = not saved_steps(self.run.checkpoints_dir)
        *earlier, attempt = RunJson(self.run.dir).set_plan(
            total_steps=settings.total_steps,
            epoch_length=length,
            context=builder.fixed_context(),
            from_data=builder.from_data,
            targets=builder.targets(),
            started_from=inputs.of_weights(plan) if is_fresh else None,
            generation=None if model is None else generation_configs(model),
            hardware=machine.describe_device(settings.device),
            versions=machine.imported_versions(),
        )
        machine.warn_of_too_few_cores(plan.trainer.threads or 1, plan.trainer.workers)
        for difference in machine.differences(earlier, attempt):
            _log.warning(f"{difference}, so the last bits may differ from an unbroken run's.")


def _may_edit_data(plan: Plan, builder: PartBuilder, parts: Parts) -> bool:
    """Return whether the user's code can reach a dataset between two reads."""
    datasets = [dataset for _, dataset in builder.datasets()]
    held = holdings_of("task", parts.task, datasets).values()
    hooks = (part for name, part in parts.holders.items() if name != "task")
    is_held = not set(map(id, held)).isdisjoint(map(id, datasets))
    return is_held or not (is_built_in(plan.parts["job"]) and all(map(is_regkit_object, hooks)))


def _train_loader(
    settings: RunSettings, builder: PartBuilder, train: Fetcher | None
) -> TrainLoader:
    if train is None:
        return TrainLoader(settings, None, None)
    if not is_stream(train.dataset):
        return TrainLoader(settings, train, builder.sampler())
    if builder.parts["data"].arguments["sampler"].name != shipped_defaults().get(
        ("data", "sampler")
    ):
        raise UserError("data.train is a stream, so data.sampler cannot choose from it.")
    return TrainLoader(settings, train, None)


def _refuse_inexact(parts: dict[str, Any]) -> None:
    for name, part in parts.items():
        if reason := why_inexact(name, lambda flag, part=part: getattr(part, flag, None)):  # type: ignore[misc]
            raise UserError(reason)

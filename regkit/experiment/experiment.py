"""The one place where a config becomes a running job."""

import functools
import logging
import time
from contextlib import ExitStack
from typing import Any

from regkit.config import environment, secrets
from regkit.config.compose import shipped_defaults
from regkit.config.signatures import declared
from regkit.debug import breakpoints, timing
from regkit.engine.checkpointing import Checkpointer
from regkit.engine.data.fetching import Fetcher, is_stream
from regkit.engine.data.loader import TrainLoader
from regkit.engine.evaluation import Evaluator
from regkit.engine.hooks import Hooks
from regkit.engine.loop import Loop
from regkit.engine.metrics import Metrics
from regkit.engine.settings import RunSettings
from regkit.experiment import data_fingerprints, inputs, script_parts
from regkit.experiment.builder import PartBuilder, listed
from regkit.experiment.held_modules import place_held_modules
from regkit.experiment.optional_part import OptionalPart
from regkit.experiment.prediction import predict_to_file
from regkit.experiment.run import Run
from regkit.experiment.source_run import follow_source, source_of
from regkit.kinds import timeline
from regkit.kinds.batch_layout import BatchLayout
from regkit.kinds.cross_checks import strategy_class, takes_steps, why_inexact
from regkit.kinds.plan import Plan, check_experiment
from regkit.registry.errors import UserError
from regkit.runs.checkpoints import saved_steps
from regkit.runs.folder import updating
from regkit.runs.forks import fork_of
from regkit.runtime import accelerate_state, collectives, devices, machine, signals, world
from regkit.runtime.active import heartbeat
from regkit.runtime.device_choice import choose_together
from regkit.runtime.seeding import generators_restored
from regkit.runtime.torch_private.optim import compiled_backward_without_autocast
from regkit.weights.export import pin_base
from regkit.weights.sharded_init import ShardedInit
from regkit.weights.task_weights import TaskWeights

_log = logging.getLogger(__name__)


class Experiment:
    """One rank's part in one attempt at a run."""

    def __init__(self, run: Run) -> None:
        self.run, self.started = run, time.monotonic()
        self._loop: Loop | None = None
        self._is_job_without_loop_running = False

    @property
    def step(self) -> int | None:
        """The step that is under way or, between steps, the last one."""
        return self._loop.current_step if self._loop else None

    @property
    def has_worked(self) -> bool:
        """Before that, a user's mistake is a refusal: the run is as it was."""
        return self._is_job_without_loop_running or self.step is not None

    def record_progress(self) -> None:
        if self._loop:
            self._loop.record_progress()

    def perform(self) -> None:
        if "predicts" in self.run.read_record():
            predict_to_file(self.run)
            return
        here = world.current()
        plan = check_experiment(self.run.config_file, processes=here.size)
        trainer, job = plan.trainer, plan.parts["job"]
        is_spmd = plan.parts["launcher"].arguments.get("spmd") is True
        device = choose_together(trainer.device, is_spmd)
        breakpoints.state.keys, is_timed = plan.debug, plan.debug.timing or plan.debug.timing_sync
        with ExitStack() as stack:
            stack.enter_context(secrets.kept_out_of_state(environment.passed_to_parts(plan.config)))
            if here.rank == 0:
                stack.callback(script_parts.exempt_what_has_changed, self.run, plan)
            if is_timed:
                stack.enter_context(timing.turned_on(device, plan.debug.timing_sync))
            stack.enter_context(generators_restored())
            stack.enter_context(devices.using(device, trainer))
            strategy_type = strategy_class(trainer, device.type)
            stage = strategy_type.zero_stage(trainer)
            stack.enter_context(accelerate_state.describing_run(device, trainer.precision, stage))
            if trainer.precision != "fp32":
                stack.enter_context(compiled_backward_without_autocast())
            if not takes_steps(job):
                stack.enter_context(signals.interrupting())
            builder = PartBuilder(plan.parts, fork=fork_of(self.run))
            with collectives.main_first():
                if here.rank == 0:
                    follow_source(self.run, plan)
                builder.build_data()
                validation = self._check_data(plan, builder) if here.rank == 0 else {}
            builder.count_steps(plan)
            stack.enter_context(timeline.at(builder.timeline))
            heartbeat.is_training = takes_steps(job)
            sharded_init, task = ShardedInit(), None
            if "task" in plan.job_asks_for:
                task = builder.task(sharded_init if strategy_type.shards_held(trainer) else None)
            hooks = {f"hooks.{name}": builder.part("hooks", name) for name in plan.parts["hooks"]}
            hooks |= {f"profiler.{n}": p for n, p in enumerate(listed(builder.part("profiler")))}
            loggers = [builder.part("loggers", n) for n in plan.parts["loggers"] if here.rank == 0]
            holders = {"task": task} | {name: _unwrapped(hook) for name, hook in hooks.items()}
            trained = TaskWeights.of(task)

            settings = self._settings(plan, builder, task, validation)
            fetchers = builder.fetchers()
            if trainer.exact:
                _refuse_inexact(
                    {"the task": task} | {f.label: f.dataset for f in fetchers.values()}
                )
            train = fetchers.pop("train", None)
            loader = _train_loader(settings, builder, train if takes_steps(job) else None)
            strategy = strategy_type(settings)
            stack.callback(strategy.close)
            place = functools.partial(strategy.place_held, built_with=sharded_init)
            held = place_held_modules(holders, trained, place)
            sharded_init.restore_rest()
            strategy.watch(holders)
            evaluator = Evaluator(settings, strategy, list(fetchers.values()))
            metrics = Metrics(self.run, loggers, is_timed, held, trainer.exact)
            stateful, datasets = builder.stateful(), [each for _, each in builder.datasets()]
            checkpointer = Checkpointer(
                settings, strategy, loader, metrics.means, stateful, holders, datasets
            )
            callbacks = Hooks(list(hooks.values()))
            loop = Loop(settings, strategy, loader, evaluator, metrics, checkpointer, callbacks)

            model = None
            if plan.needs_model:
                has_checkpoint = saved_steps(self.run.checkpoints_dir)
                is_restored = has_checkpoint and declared(job, "restores_model")
                with strategy.building():
                    model = builder.model("checkpoint" if is_restored else None, self.run)
                if here.rank == 0:
                    pin_base(model)
                loop.prepare(model)
            if trained:
                loop.prepare(trained).hand_back()
            work = builder.job(plan, trained, run=self.run, loop=loop, task=task, model=model)
            if here.rank == 0:
                self._record_start(plan, builder, settings, loader)
            checkpointer.restore_loggers()
            self._loop, self._is_job_without_loop_running = loop, "loop" not in plan.job_asks_for
            loop.run(work)

    def _check_data(self, plan: Plan, builder: PartBuilder) -> dict[str, str]:
        """Refuse changed data, and return the fingerprints of what decides a validation metric."""
        built = builder.built_by_key()
        of_files = data_fingerprints.record(self.run, plan.parts, built, source_of(plan))
        return inputs.of_validation(plan) | of_files

    def _settings(
        self, plan: Plan, builder: PartBuilder, task: Any, validation: dict[str, str]
    ) -> RunSettings:
        trainer, line = plan.trainer, builder.timeline
        batch, micro = trainer.batch_size, trainer.micro_batch_size
        layout = BatchLayout(batch, micro or batch, 1)
        if takes_steps(plan.parts["job"]):
            whole_batch = getattr(task, "whole_batch", False)
            layout = BatchLayout.of(batch, micro, world.current().size, whole_batch, trainer.exact)
        seed, device = plan.parts["seed"], devices.current()
        stamps = collectives.broadcast(validation)
        return RunSettings(self.run, trainer, seed, device, layout, line, self.started, stamps)

    def _record_start(
        self, plan: Plan, builder: PartBuilder, settings: RunSettings, loader: TrainLoader
    ) -> None:
        is_fresh = not saved_steps(self.run.checkpoints_dir)
        started_from = inputs.of_weights(plan) if is_fresh else None
        with updating(self.run) as record:
            record |= {"started_from": started_from} if started_from else {}
            record["total_steps"] = settings.total_steps
            record["epoch_length"] = loader.length
            record["context"] = builder.fixed_context()
            record["from_data"] = builder.from_data
            record["targets"] = builder.targets()
            *earlier, attempt = record["attempts"]
            attempt["hardware"] |= machine.describe_device(settings.device)
            attempt["versions"] |= machine.imported_versions()
            attempt["git"] = record["git"]
        machine.warn_of_too_few_cores(plan.trainer.threads or 1, plan.trainer.workers)
        for difference in machine.differences(earlier, attempt):
            _log.warning(f"{difference}, so the last bits may differ from an unbroken run's.")
        if settings.total_steps:
            _log.info(
                f"{settings.total_steps:,} steps of {settings.layout} "
                f"on {settings.device.type}, in {settings.trainer.precision}"
            )


def _train_loader(
    settings: RunSettings, builder: PartBuilder, train: Fetcher | None
) -> TrainLoader:
    if train is None:
        return TrainLoader(settings, None, None)
    if not is_stream(train.dataset):
        return TrainLoader(settings, train, builder.part("data", "sampler"))
    if builder.parts["data"].arguments["sampler"].name != shipped_defaults().get(
        ("data", "sampler")
    ):
        raise UserError("data.train is a stream, so data.sampler cannot choose from it.")
    return TrainLoader(settings, train, None)


def _refuse_inexact(parts: dict[str, Any]) -> None:
    for name, part in parts.items():
        if reason := why_inexact(name, lambda flag, part=part: getattr(part, flag, None)):  # type: ignore[misc]
            raise UserError(reason)


def _unwrapped(hook: Any) -> Any:
    return hook.part if isinstance(hook, OptionalPart) else hook

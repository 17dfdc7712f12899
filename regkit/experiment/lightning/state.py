"""Saves a Trainer's state in a checkpoint, and restores it.

A resume lets Lightning start as it did the first time, up to `on_train_start`. Whatever has changed
since, on the module, the callbacks and the Trainer's own loops, is then restored as attributes.
"""

import logging
import math
import shlex
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from regkit.engine.attributes.encoding import Decoder, Encoder, UnsavableError
from regkit.engine.attributes.names import Names
from regkit.engine.extension import describe_schedule_problem
from regkit.engine.holdings import parameters_of
from regkit.engine.means import WeightedMeans
from regkit.engine.progress import Progress
from regkit.engine.settings import RunSettings
from regkit.engine.state import ATTRIBUTES, PROGRESS, SINCE_CONSTRUCTOR, Row, StateTable
from regkit.engine.training_state import TrainingState
from regkit.experiment.lightning import migration
from regkit.experiment.lightning.attributes import (
    ModelAttributes,
    ReaderAttributes,
    inherits,
    is_data,
)
from regkit.experiment.lightning.data_attributes import DataAttributes
from regkit.experiment.lightning.moments import Moments
from regkit.experiment.lightning.own_checkpoints import moved
from regkit.experiment.lightning.private import NO_OPTIMIZER, Internals
from regkit.experiment.lightning.replay import OtherBatchesError, Tape
from regkit.registry.errors import UserError
from regkit.runs import checkpoints
from regkit.runs.text import show_path
from regkit.runs.weights import Saved
from regkit.runtime import world
from regkit.runtime.seeding import get_states, set_states
from regkit.runtime.torch_private.distributed import (
    bucket_order,
    reduced_parameters,
    set_bucket_order,
)
from regkit.weights.packing import read_parts, restore_devices

# These names are checkpoint format.
_FIT, _DATA, _HOOKS, _GRADIENTS = "(fit)", "(loaders)", "(checkpoint hooks)", "(gradients)"
_SCHEDULES = "schedules"
_KEPT_BY_REGKIT = {
    *("state_dict", "optimizer_states", "lr_schedulers"),
    *("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type"),
}
_log = logging.getLogger(__name__)


@dataclass
class _Part:
    save: Callable[[], Any]
    load: Callable[[Any], None] | None = None
    saved: Any = None

    def state_dict(self) -> Any:
        return self.save()

    def load_state_dict(self, state: Any) -> None:
        self.saved = state
        if self.load:
            self.load(state)


@dataclass
class Held:
    """The parts of a run that exist before the Trainer starts."""

    model: Any
    hooks: Mapping[str, Any]
    stateful: Mapping[str, Any]
    for_readers: ReaderAttributes
    tapes: Mapping[str, Tape]


class FitState(TrainingState):
    """The checkpointed state of a fit. Create it once `on_train_start` has been called."""

    def __init__(
        self,
        settings: RunSettings,
        inside: Internals,
        held: Held,
        progress: Progress,
        means: WeightedMeans,
    ) -> None:
        self._settings, self._inside, self._tapes = settings, inside, held.tapes
        self.is_in_epoch = self._has_same_ranks = False
        trainer = self._trainer = inside.trainer
        self._optimizers = [e for e in trainer.optimizers if not inherits(e, NO_OPTIMIZER)]
        self._schedules = list(trainer.lr_scheduler_configs)
        parameters = [*held.model.parameters(), *parameters_of(self._optimizers)]
        self._parameters = list({id(each): each for each in parameters}.values())
        self._shapes, self._reduced = (
            _shapes(held.model),
            inside.ddp and reduced_parameters(inside.ddp),
        )
        self._own = {
            _DATA: _Part(self._save_data, self._ask_again),
            _HOOKS: _Part(self._save_hooks, self._load_hooks),
            _FIT: _Part(self._save_fit, self._load_groups),
            _SCHEDULES: _Part(
                lambda: [each.scheduler.state_dict() for each in self._schedules],
                self._load_schedules,
            ),
            _GRADIENTS: _Part(lambda: [each.grad for each in self._parameters]),
            SINCE_CONSTRUCTOR: _Part(held.for_readers.state_dict),
        }
        names = ("optimizer" + f" {n + 1}" * bool(n) for n in range(len(self._optimizers)))
        job_state = {"model": held.model, **dict(zip(names, self._optimizers, strict=True))}
        holders = {**held.hooks, **_by_class(trainer.callbacks), "trainer": trainer}
        holders["trainer.strategy"] = trainer.strategy
        engine = {PROGRESS: progress, **self._own}
        table = StateTable(job_state, [], holders, held.stateful, engine, attributes=self._walk)
        super().__init__(table, held.model, means, False, settings.timeline)
        data = {path: e.value for path, e in self._walker.built.items() if is_data(e.value)}
        self._walker.loaded = loaded = held.tapes["train"].loaded
        self._data = DataAttributes({"datamodule": trainer.datamodule} | data, [held.model], loaded)
        self._moments = Moments(inside, self._walker, self._data, self._held_by_loaders)
        for tape in held.tapes.values():
            tape.moments = self._moments
        held.for_readers.data = {id(each): each for each in self._held_by_loaders().values()}
        self._progress, self.stack = progress, ExitStack()
        self.afresh = set[str]()
        """What a fork does not take from its parent."""

    def record_loaders(self) -> None:
        self._tapes["train"].record_objects()

    @property
    def follows_training(self) -> bool:
        """Return whether a resume from within this epoch might not get its batches again."""
        return self._tapes["train"].follows_training

    def _held_by_loaders(self) -> dict[str, Any]:
        return {path: each for tape in self._tapes.values() for path, each in tape.held().items()}

    def _walk(self, roots: Any, modules: Any, declared: Any, *_: Any, **__: Any) -> ModelAttributes:
        tracked = (each for tape in self._tapes.values() for each in tape.tracker().roots.items())
        datasets = [each for name, each in tracked if name != "datamodule"]
        self._walker = ModelAttributes(roots, modules, declared, (), datasets)
        return self._walker

    def check_can_be_saved(self) -> None:
        """Do nothing. The first step checks, as the user's hooks may expect no save before it."""

    def changed_attributes(self) -> dict[str, Any]:
        with self._inside.without_log_reduction():
            return self.attributes.state_dict()

    # Saving.

    def _save_fit(self) -> dict[str, Any]:
        numbers, ddp = {id(p): n for n, p in enumerate(self._parameters)}, self._inside.ddp
        if not numbers.keys() >= set(map(id, parameters_of(self._optimizers))):
            raise UserError(
                "An optimizer has got a parameter that was made during training, so a resume "
                "would not have it. Make the layer in the constructor or in setup, and freeze it."
            )
        groups = [[group["params"] for group in each.param_groups] for each in self._optimizers]
        return {
            "groups": [[[numbers[id(p)] for p in group] for group in each] for each in groups],
            "is_reshaped": _shapes(self.model) != self._shapes,
            "is_in_epoch": self.is_in_epoch,
            "batches": self._trainer.num_training_batches,
            "length": self._length,
            "folder": str(self._settings.run.dir),
            "ranks": world.current().size,
            "rngs": get_states(self._settings.device),
            "syncs_buffers": ddp and ddp.require_forward_param_sync,
            # Two numbers add up to the same in any order.
            "buckets": bucket_order(ddp) if ddp and world.current().size > 2 else [],
        }

    @property
    def _length(self) -> list[Any]:
        return [self._settings.total_steps, self._trainer.max_epochs, self._trainer.max_steps]

    def _save_data(self) -> dict[str, Any]:
        tapes = {name: tape.state_dict() for name, tape in self._tapes.items()}
        return tapes | {"datamodule": self._data.state_dict()}

    def _save_hooks(self) -> dict[str, Any] | None:
        """Return what `state_dict` and `on_save_checkpoint` add to Lightning's own checkpoint."""
        states = get_states(self._settings.device)
        added = {n: each for n, each in self._inside.dump().items() if n not in _KEPT_BY_REGKIT}
        set_states(states, self._settings.device)
        encoder = Encoder(_weights_by_name(self.model), Names(set()), with_data=True)
        with suppress(UnsavableError):  # only pickle could hold it, and the attributes have it too
            root = encoder.encode(added, "checkpoint")
            encoder.share_storages()
            return {"root": root, "entries": encoder.entries}
        return None

    # Loading.

    def _ask_again(self, saved: dict[str, Any]) -> None:
        is_replayed = self._has_same_ranks and "position" not in self.afresh
        for name, tape in self._tapes.items():
            tape.ask_again(saved[name], "data" not in self.afresh, is_replayed)
        self._lengths = self._inside.lengths

    def _load_hooks(self, saved: dict[str, Any] | None) -> None:
        if saved is None:
            return
        added = _decoded(saved, self.model)
        states, old = added.get("callbacks", {}), self._parts[_FIT]["folder"]
        for callback in self._trainer.callbacks:
            state = states.get(key := callback.state_key)
            if state and inherits(callback, "EarlyStopping"):
                state["patience"] = callback.patience  # which an override may have changed
            elif state and inherits(callback, "ModelCheckpoint") and "loggers" in self.afresh:
                del states[key]  # a fork would go on with its parent's files
            elif state and inherits(callback, "ModelCheckpoint"):
                states[key] = moved(state, old, self._settings.run.dir)
                callback.dirpath = states[key]["dirpath"]  # a logger has begun a new version
        module = self._trainer.lightning_module
        own = {"state_dict": module.state_dict(), "hyper_parameters": dict(module.hparams)}
        own["optimizer_states"] = [self._parts[name] for name in self.as_built]
        self._inside.call_load_hooks(own | {"lr_schedulers": self._parts[_SCHEDULES]} | added)

    def _load_groups(self, saved: dict[str, Any]) -> None:
        """Give the optimizers the groups that were added, as when layers are unfrozen."""
        for optimizer, groups in zip(self._optimizers, saved["groups"], strict=True):
            own = optimizer.param_groups
            own[:] = [*own, *({} for _ in groups)][: len(groups)]
            for group, numbers in zip(own, groups, strict=True):
                group["params"] = [self._parameters[each] for each in numbers]

    def _check_may_be_new(self, row: Row, saved: Mapping[str, Any]) -> None:
        if row.name not in self._own:
            super()._check_may_be_new(row, saved)

    def _restore_rank(self, ranks: list[dict[str, Any]]) -> dict[str, Any]:
        self._has_same_ranks = len(ranks) == world.current().size
        without_parts: Any = [
            each | {"parts": {}} for each in ranks
        ]  # `_what_changes` warns instead
        self._of_rank = super()._restore_rank(ranks if self._has_same_ranks else without_parts)
        return self._of_rank

    def resume(self, folder: Path, afresh: Collection[str] = ()) -> None:
        parts = self._parts = read_parts(folder)
        fit = parts.get(_FIT, {})
        if fit.get("is_reshaped"):  # so that the weights fit
            self.attributes.load_state_dict(parts[ATTRIBUTES], ["model"])
            self.attributes.torch_hooks.remove_added()
        if fit.get("folder") != str(self._settings.run.dir):  # they have paths in the old one
            roots = self.attributes.roots.items()
            self._walker.afresh = [name for name, each in roots if inherits(each, "Checkpoint")]
        with self._inside.without_log_reduction():
            super().resume(folder, afresh)
        if fit:
            self._place(self._own[_FIT].saved, self._own[_DATA].saved, self.afresh)
        else:
            saved = {name: self._of_rank.get(name, parts[name]) for name in migration.PARTS}
            step, size = self._progress.step, self._settings.trainer.stride
            self._settings.seed_rngs("new pass", step)
            saved = restore_devices(saved, self._settings.device)
            self.is_in_epoch = migration.migrate(saved, self._inside, step, size, self.stack)
        for each in self._own.values():
            each.saved = None
        del self._parts

    def _load_schedules(self, states: list[Any]) -> None:
        for config, state in zip(self._schedules, states, strict=True):
            config.scheduler.load_state_dict(state)

    def _place(self, fit: dict[str, Any], data: dict[str, Any], afresh: Collection[str]) -> None:
        """Complete a resume with the loaders and the RNGs. A fork may start some anew."""
        trainer = self._trainer
        self.is_in_epoch, ddp = fit["is_in_epoch"], self._inside.ddp
        if fit["length"] != self._length or "stop" in afresh:
            trainer.should_stop = False
        self._check_schedules(fit["length"][0])
        if self._has_same_ranks and "position" not in afresh:
            self._replay(data)
        else:
            self._relocate(fit, data, with_data="data" not in afresh)
        if "data" not in afresh:
            self._data.load(data["datamodule"])
        trainer.optimizers = trainer.optimizers  # for Lightning to wrap any that is new
        if ddp and self._has_same_ranks:
            set_bucket_order(ddp, self._reduced, fit["buckets"])
            ddp.require_forward_param_sync = fit["syncs_buffers"]
        for parameter, gradient in zip(self._parameters, self._own[_GRADIENTS].saved, strict=True):
            parameter.grad = gradient if gradient is None else gradient.to(parameter.device)
        if "position" in afresh:
            self._settings.seed_rngs("fork", self._progress.step)
        else:
            set_states(fit["rngs"], self._settings.device)
        if not self._has_same_ranks:
            self._inside.forget_logs()
        if not self._has_same_ranks and world.current().rank == 0:
            _log.warning(self._what_changes(fit["ranks"]))

    def _replay(self, data: dict[str, Any]) -> None:
        for name, tape in self._tapes.items():
            try:
                with self._moments.undone() if tape.holds_model else nullcontext():
                    tape.replay(data[name], is_in_pass=name == "train" and self.is_in_epoch)
            except OtherBatchesError:
                run = shlex.quote(show_path(self._settings.run.dir))
                raise UserError(
                    f"The {name} loader gives other batches than before the stop, and it depends "
                    "on what training has changed. So the run cannot go on as an unbroken one "
                    f"would. To go on with other batches: regkit fork {run} "
                    f"seed={self._settings.seed + 1} --out DIR"
                ) from None

    def _relocate(self, fit: dict[str, Any], data: dict[str, Any], with_data: bool) -> None:
        """Continue at the same fraction of the epoch, in a new pass."""
        self._inside.lengths = self._lengths
        for name, tape in self._tapes.items() if with_data else ():
            tape.restore_datasets(data[name])
        if self.is_in_epoch:
            batches, done = self._trainer.num_training_batches, self._inside.batches_in_epoch
            is_sized = math.isfinite(batches + fit["batches"])
            ratio = batches / fit["batches"] if is_sized else fit["ranks"] / world.current().size
            self._settings.seed_rngs("new pass", self._progress.step)
            self._inside.skip_in_new_pass(int(done * ratio))

    def _what_changes(self, ranks: int) -> str:
        now, lines = world.current().size, []
        if not self._settings.sets_batches:
            lines.append(
                f"Each process has a batch of its loader's size, so an update has {now}/{ranks} as "
                "many samples. trainer.batch_size in a new run keeps that the same."
            )
            lines.append("An epoch has another number of steps, and schedulers keep their own.")
        if self.is_in_epoch:
            lines.append("The rest of this epoch is drawn anew, so it repeats or misses samples.")
            lines.append("The means that are logged for this epoch cover only that rest.")
        lines.append("All processes take rank 0's buffers, running metrics and RNG states.")
        return "\n  ".join([f"The run had {ranks} process(es), and now has {now}.", *lines])

    def _check_schedules(self, old_total: int) -> None:
        """Refuse a scheduler that does not fit a longer run, since it is restored as it was."""
        line, step = self._settings.timeline, self._progress.step
        if not (line.checks_schedule and self._trainer.lightning_module.automatic_optimization):
            return
        for config in (each for each in self._schedules if not each.reduce_on_plateau):
            per_advance = config.frequency * (
                (config.interval == "epoch" and line.epoch_length) or 1
            )
            planned, left = (
                max(0, math.ceil((total - step) / per_advance))
                for total in (old_total, line.total_steps)
            )
            optimizers = [config.scheduler.optimizer]
            if fault := describe_schedule_problem(
                config.scheduler, optimizers, planned, left, config.interval
            ):
                raise UserError(
                    f"The module's {type(config.scheduler).__name__} was made for {old_total:,} "
                    f"steps, and the run now has {line.total_steps:,}: {fault}. If that is meant, "
                    "add trainer.check_schedule=false. For a new schedule, start a new run with "
                    "init=pretrained."
                )


def _weights_by_name(model: Any) -> dict[str, Any]:
    return dict([*model.named_parameters(), *model.named_buffers()])


def _decoded(saved: dict[str, Any], model: Any) -> Any:
    return Decoder(_weights_by_name(model), Names(set()), saved["entries"], False).decode(
        saved["root"]
    )


def datamodule_state(saved: Saved, datamodule: Any, model: Any) -> Any:
    """Return what the `state_dict` of a DataModule of this class gave at the weights' step."""
    if not (saved.state and checkpoints.located(saved.state, checkpoints.STATE).exists()):
        return None
    added = read_parts(saved.state).get(_HOOKS)
    return added and _decoded(added, model).get(type(datamodule).__qualname__)


def _shapes(model: Any) -> dict[str, Any]:
    return {name: each.shape for name, each in (*model.named_parameters(), *model.named_buffers())}


def _by_class(callbacks: list[Any]) -> dict[str, Any]:
    """Name the callbacks so that a resume may add or remove others."""
    named: dict[str, Any] = {}
    for callback in callbacks:
        name = f"callbacks.{type(callback).__name__}"
        while name in named:
            name += "'"
        named[name] = callback
    return named

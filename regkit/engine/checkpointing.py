"""Restores the newest checkpoint, and has new ones written when they are due."""

import functools
import json
import logging
import math
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from regkit.debug.timing import timed
from regkit.engine.attributes.data_edits import DataEdits
from regkit.engine.attributes.guard import StateGuard
from regkit.engine.checkpoint_writer import PlainWriter, ShardedWriter
from regkit.engine.data.loader import TrainLoader
from regkit.engine.holdings import has_methods
from regkit.engine.means import WeightedMeans
from regkit.engine.progress import Progress
from regkit.engine.schedulers import forget_best, is_scheduler
from regkit.engine.settings import RunSettings
from regkit.engine.state import POSITION, PROGRESS, SCALER, StateTable
from regkit.engine.strategies.base import Strategy
from regkit.engine.training_state import TrainingState
from regkit.registry.errors import UserError
from regkit.runs import checkpoints, metrics
from regkit.runs.durable import writing
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.forks import fork_of
from regkit.runs.run_json import RunJson
from regkit.runtime import collectives, world
from regkit.weights.export import export
from regkit.weights.modules import pack_weights
from regkit.weights.packing import Packed, read_parts

LEAST_SECONDS_TO_WARN = 5.0
_log = logging.getLogger(__name__)


class Checkpointer:
    """Restores and saves checkpoints. All ranks call each method.

    One write runs at a time, and the loop waits only for a copy in memory.
    """

    _knows_length = False
    """Whether the total of steps is exact. Lightning's is only an estimate."""

    def __init__(
        self, settings: RunSettings, stateful: Mapping[str, Any], is_sharded: bool = False
    ) -> None:
        """Take as `stateful` the config's parts that have a `state_dict`, by key and name."""
        self._settings, self._run, self._stateful = settings, settings.run, stateful
        self._is_sharded, self._can_write_shards = is_sharded, True
        self._is_main = world.current().rank == 0
        usual = "sharded" if settings.trainer.strategy == "fsdp" else "plain"
        self._in_shards = (settings.trainer.checkpoint_format or usual) == "sharded"
        self._writes = self._is_main or is_sharded or self._in_shards
        self._writer = (ShardedWriter if self._in_shards else PlainWriter)(settings)
        every = settings.trainer.checkpoint_every
        intervals = every, settings.trainer.keep_every
        self._intervals = [each for each in intervals if isinstance(each, int | str)]
        self._every_seconds = every.total_seconds() if isinstance(every, timedelta) else math.inf
        self._kept = frozenset(record_of(settings.run).kept)  # which a study will fork from
        self._saved_at = time.monotonic()
        self._state: TrainingState | None = None
        self._stack = ExitStack()
        self._seconds_waited, self._has_warned = 0.0, not self._is_main

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._stack.close()
        if kind is not KeyboardInterrupt:
            self.wait()

    @functools.cached_property
    def _newest(self) -> Path | None:
        """The newest valid checkpoint. All ranks have to read it together."""
        return _newest_valid_checkpoint(self._run)

    def restore_loggers(self) -> None:
        """Restore the loggers ahead of the rest, since a tracker needs its run's id to open."""
        loggers = {n: part for n, part in self._stateful.items() if n.startswith("loggers.")}
        # Only the main rank has loggers.
        if self._newest and loggers and not self.afresh:
            saved = read_parts(self._newest)
            for name in loggers.keys() & saved.keys():
                loggers[name].load_state_dict(saved[name])

    def resume(self, progress: Progress, state: TrainingState, watchers: Sequence[Any]) -> bool:
        """Restore the newest checkpoint, and return whether there was one.

        From now on, `save` writes this state. `watchers` are the parts that may keep a best value.
        """
        self._state = state
        state.check_can_be_saved()
        if folder := self._newest:
            afresh = self.afresh
            state.resume(folder, _parts_among(afresh, state.parts))
            progress.milestones = () if afresh else progress.milestones
            progress.best = None if "best" in afresh else progress.best
            if "stop" in afresh:
                progress.stopped_short_of = None
                progress.start_summary()
            if progress.step > (total := self._settings.total_steps) and self._knows_length:
                raise UserError(f"The run is at step {progress.step}, past {total}.")
            _log.info(f"Resuming from step {progress.step}")
        self._forget_best_if_stale(progress, watchers)
        if self._is_main:
            self._rewind_run_folder(progress, folder)
        return folder is not None

    @property
    def afresh(self) -> set[str]:
        """What a fork does not take from its parent's checkpoint. It is empty for other runs."""
        if (checkpoint := self._newest) is None or (fork := fork_of(self._run)) is None:
            return set()
        first = checkpoints.folder_for(self._run.checkpoints_dir, fork.step)
        if checkpoint.name < first.name:
            raise UserError(f"{first} is gone, and this run was forked there. Fork it again.")
        return {"loggers", *fork.afresh} if checkpoint == first else set()

    def prepare_to_save(self) -> None:
        """Check the state that a step has made, and reserve the memory for a copy of it."""
        assert self._state
        self._state.check_can_be_saved()
        if self._settings.trainer.checkpoint_every is not None:
            attributes = self._state.changed_attributes()
            if self._writes:
                self._writer.reserve(self._state.files([], attributes, self._in_shards))

    def _forget_best_if_stale(self, progress: Progress, watchers: Sequence[Any]) -> None:
        """Reset the best value and any patience if the validation data or settings have changed."""
        before, now = progress.validation, self._settings.validation
        progress.validation = now
        # A key that is new has a default, or belongs to a further dataset.
        changed = [key for key, fingerprint in before.items() if now.get(key) != fingerprint]
        if not before:  # an older checkpoint, without fingerprints
            amendments = record_of(self._run).changes
            lines = [line for a in amendments if a["step"] >= progress.step for line in a["diff"]]
            keys = [line.partition(":")[0] for line in lines]
            changed = [key for key in keys if key.startswith(("data.val", "trainer.eval_samples"))]
            changed += ["trainer.eval_samples"] * bool(self._settings.trainer.eval_samples)
        if not changed or progress.evaluated_at is None:
            return
        kept = f" The checkpoint of step {progress.best['step']} is kept." if progress.best else ""
        progress.forget_best()
        for part in watchers:
            if is_scheduler(part):
                forget_best(part)
            elif has_methods(part, "forget_best"):
                part.forget_best()
        if self._is_main:
            _log.warning(
                f"Validation has changed ({', '.join(changed[:4])}), so the best value and any "
                f"patience start afresh.{kept}"
            )

    def _rewind_run_folder(self, progress: Progress, checkpoint: Path | None) -> None:
        """Undo what an earlier attempt wrote after the checkpoint, and finish what it left."""
        run = self._run
        if self._in_shards:
            RunJson(run.dir).use_sharded_format()
        metrics.drop_rows_from(run.metrics_file, progress.step)
        if checkpoint:
            _restore_last_row(run, checkpoint, progress.step)
        if checkpoint or len(record_of(run).attempts) > 1:
            RunJson(run.dir).set_restored(progress.step, progress.best, bool(checkpoint))
            self._writer.prune(progress)

    def is_due(self, step: int) -> bool:
        for interval in self._intervals:
            if self._settings.timeline.completes(step, interval):
                return True
        return step in self._kept or time.monotonic() - self._saved_at >= self._every_seconds

    def copy_weights(self, model: Any) -> Packed | None:
        return pack_weights(model).copied() if self._writes and model is not None else None

    @timed("checkpoint")
    def save(self, progress: Progress, evaluated_weights: Packed | None) -> None:
        assert self._state
        began, every = time.monotonic(), self._settings.trainer.keep_every
        if every and self._settings.timeline.completes(progress.step, every):
            progress.milestones += (progress.step,)
        files = self._state.capture(self._in_shards)
        if evaluated_weights:
            files[checkpoints.EVALUATED_WEIGHTS] = evaluated_weights
        if self._writes:
            self._writer.start(replace(progress), files, began)
        self._saved_at = time.monotonic()
        self._seconds_waited += self._saved_at - began
        if not progress.is_done(self._settings.total_steps):
            self._warn_if_costly()

    def _warn_if_costly(self) -> None:
        share = self._seconds_waited / (self._saved_at - self._settings.started)
        if self._has_warned or self._seconds_waited < LEAST_SECONDS_TO_WARN or share <= 0.02:
            return
        self._has_warned, fix = True, "Raise trainer.checkpoint_every."
        if self._can_write_shards and not self._in_shards and world.current().size > 1:
            fix = "With trainer.checkpoint_format=sharded, all ranks write, in the background."
        _log.warning(f"This run has spent {share:.0%} of its time waiting for checkpoints. {fix}")

    def export(self, model: Any, step: int, tokenizer: Any, attributes: Any = None) -> None:
        if (self._is_main or self._is_sharded) and model is not None:
            export(model, self._run, step, tokenizer, attributes)

    def evaluated_weights(self, step: int) -> Path:
        """Return the file with the weights that were evaluated at this step, the best."""
        self.wait()
        folder = checkpoints.folder_for(self._run.checkpoints_dir, step)
        collectives.barrier()  # the main rank has completed the last one
        if damage := _find_damage(folder):
            raise UserError(
                f"The best checkpoint, {folder}, is damaged: {damage}. Restore it, or resume with "
                "trainer.test_on=final."
            )
        weights = checkpoints.located(folder, checkpoints.EVALUATED_WEIGHTS)
        return weights if weights.exists() else checkpoints.located(folder, checkpoints.WEIGHTS)

    def finish(self, progress: Progress) -> None:
        """Record the best step, which may be the final evaluation after the last checkpoint."""
        self.wait()
        if self._is_main:
            RunJson(self._run.dir).set_best(progress.best)

    def wait(self) -> None:
        self._writer.wait()

    def raise_if_failed(self) -> None:
        self._writer.raise_if_failed()


class LoopCheckpointer(Checkpointer):
    """The checkpointer of regkit's own loop."""

    _knows_length = True

    def __init__(
        self,
        settings: RunSettings,
        strategy: Strategy,
        loader: TrainLoader,
        means: WeightedMeans,
        stateful: Mapping[str, Any],
        holders: Mapping[str, Any],
        data_edits: Callable[[list[Any]], DataEdits],
        load_from_source: Callable[[], None],
    ) -> None:
        """Take the task and the hooks, by their key, as `holders`.

        `load_from_source` is called if there is no checkpoint, and what it sets counts as changed.
        """
        super().__init__(settings, stateful, strategy.is_sharded)
        self._holders, self._data_edits, self._start_anew = holders, data_edits, load_from_source
        self._strategy, self._loader, self._means = strategy, loader, means
        self._can_write_shards = strategy.writes_shards

    def restore(
        self, progress: Progress, model: Any, job_state: Mapping[str, Any], task: Any
    ) -> bool:
        """Restore these parts, which `save` then writes. Return whether there was a checkpoint."""
        strategy = self._strategy
        engine: dict[str, Any] = {PROGRESS: progress}
        engine |= {POSITION: self._loader} if self._loader.has_data else {}
        engine |= {SCALER: strategy.scaler} if strategy.scaler else {}
        stateful, holders = dict(self._stateful), dict(self._holders)
        if task is not None and task is not holders.get("task"):  # the job has made its own
            name = "task" if holders.get("task") is None else "task of the job"
            holders[name] = task
            stateful |= {name: task} if has_methods(task, "state_dict", "load_state_dict") else {}
        engine |= {name: strategy.for_checkpoint(part) for name, part in job_state.items()}
        can_rewind = self._settings.trainer.test_on == "best"
        edits = self._data_edits([*strategy.modules, task])
        self._stack.enter_context(edits.watching_reads())
        table = StateTable(
            job_state, strategy.modules, holders, stateful, engine, edits, can_rewind
        )
        line = self._settings.timeline
        state = TrainingState(table, model, self._means, strategy.is_sharded, line)
        edits.has_new_training_data = "data" in self.afresh
        if not self._newest:
            self._start_anew()
        return self.resume(progress, state, [*job_state.values(), *self._holders.values()])

    @property
    def guard(self) -> StateGuard:
        assert self._state
        return self._state.guard

    def save_inherited(self, progress: Progress) -> None:
        """In a run without steps, save the attributes from its source, which no export holds."""
        assert self._state
        if not self._newest and record_of(self._run).inherited:
            paths = [path for path in self._state.attributes.state_dict() if path[0] != "("]
            if any(collectives.gather(bool(paths))):
                self.save(progress, None)

    @contextmanager
    def rewound(self, step: int, last: int) -> Iterator[dict[str, Any]]:
        """Put the model and the task back as they were evaluated at `step`, and yield its row."""
        assert self._state
        weights = self.evaluated_weights(step)
        latest = checkpoints.folder_for(self._run.checkpoints_dir, last)
        yield self._state.load_for_evaluation(weights)[PROGRESS]["row"]
        self._state.load_for_evaluation(checkpoints.located(latest, checkpoints.WEIGHTS))


def _parts_among(afresh: set[str], parts: Mapping[str, Any]) -> list[str]:
    prefixes = {
        "loggers": ("loggers.",),
        "position": (POSITION,),
        "data": ("data.train", "data.sampler"),
    }
    starts = tuple(start for what in afresh for start in prefixes.get(what, ()))
    return [
        name
        for name, part in parts.items()
        if name.startswith(starts) or ("scheduler" in afresh and is_scheduler(part))
    ]


def _restore_last_row(run: RunFolder, folder: Path, step: int) -> None:
    """Append the checkpoint's last row to the metrics file, if a truncated copy has lost it."""
    file, kept = run.metrics_file, folder / checkpoints.LAST_ROW
    if not (kept.exists() and file.exists()):
        return
    lost, last = kept.read_bytes(), metrics.last_row_before(file, step)
    lost_step, last_step = json.loads(lost)["step"], json.loads(last)["step"] if last else 0
    if not last or last_step < lost_step:
        with writing(file), file.open("ab") as stream:
            stream.write(lost)
        _log.warning(
            f"{file.name} was cut off after step {last_step}. The row of step {lost_step} is "
            "restored from the checkpoint; any rows in between are lost."
        )


def _find_damage(folder: Path) -> str | None:
    """Describe a checkpoint's damage, or return None. Each rank reads its share of the files."""
    here = world.current()
    found = collectives.gather(checkpoints.damage(folder, here.rank, here.size))
    return next(filter(None, found), None)


def _newest_valid_checkpoint(run: RunFolder) -> Path | None:
    """Return the newest undamaged checkpoint, or None if the run has never had one."""
    root, damaged, is_main = run.checkpoints_dir, {}, world.current().rank == 0
    if is_main:
        checkpoints.remove_partial(root)
    for step in reversed(collectives.broadcast(checkpoints.saved_steps(root) if is_main else [])):
        folder = checkpoints.folder_for(root, step)
        if (damage := _find_damage(folder)) is not None:
            damaged[folder] = damage
            continue
        for each, damage in damaged.items() if is_main else ():
            _log.warning(
                f"The checkpoint {each.name} is damaged: {damage}. Using {folder.name} instead."
            )
            checkpoints.set_aside(each)
        return folder
    if damaged or (is_main and record_of(run).checkpoint is not None):
        # Starting over would erase the metrics, and the cause may be a passing read error.
        causes = [f"{folder.name}: {damage}" for folder, damage in damaged.items()]
        raise UserError(
            "\n  ".join([f"No valid checkpoint in {root}:", *(causes or ["all are gone"])])
            + "\nRestore one from a backup, or start a new run: "
            + shlex.join(["regkit", "run", str(run.config_file)])
        )
    return None

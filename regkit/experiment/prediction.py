"""Builds a run's model and task from a checkpoint, and runs them over a dataset."""

import functools
import itertools
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy
import torch

from regkit.config import live
from regkit.config.build import Builder
from regkit.config.component import FromData, nested
from regkit.config.lookup import find_named
from regkit.config.problems import Key, dotted
from regkit.config.tree import Tree, split_key
from regkit.engine.columns import Columns
from regkit.engine.data.fetching import Fetcher, is_stream
from regkit.engine.evaluation import Evaluator
from regkit.engine.implicit_state import ImplicitState
from regkit.engine.modes import EvalMode
from regkit.engine.settings import RunSettings
from regkit.engine.state import restore_task
from regkit.experiment import data_fingerprints
from regkit.experiment.builder import PartBuilder, refuse_non_dataset
from regkit.experiment.held_modules import place_held_modules
from regkit.experiment.script_parts import refuse_edited_parts
from regkit.kinds import timeline
from regkit.kinds.batch_layout import BatchLayout
from regkit.kinds.contracts import Job
from regkit.kinds.cross_checks import strategy_class
from regkit.kinds.plan import MODEL_KEYS, check_keys, with_plugins
from regkit.kinds.schema import TrainerConfig
from regkit.registry.errors import UserError
from regkit.runs import checkpoints, prediction_files
from regkit.runs.folder import RunFolder
from regkit.runs.forks import fork_of
from regkit.runs.own_files import check_output, is_unchanged_output, put_output
from regkit.runs.text import show_path
from regkit.runs.weights import checkpoint_of
from regkit.runtime import accelerate_state, active, collectives, devices, signals, world
from regkit.runtime.device_choice import choose_together
from regkit.runtime.seeding import generators_restored
from regkit.weights.adapters import without_adapters
from regkit.weights.modules import load_weights
from regkit.weights.packing import read_parts
from regkit.weights.sharded_init import ShardedInit
from regkit.weights.shards import first_dtensor
from regkit.weights.task_weights import TaskWeights


def usual_overrides(run: RunFolder) -> list[str]:
    """The run's own threads and batches, so that the number of processes changes no bit."""
    if run.config["model"] is None:
        raise UserError(f"{run.dir} has no `model` in its config to predict with.")
    trainer, attempts = run.config["trainer"], run.read_record()["attempts"]
    last = next((each for each in reversed(attempts) if "threads" in each["hardware"]), None)
    threads, processes = (last["hardware"]["threads"], last["processes"]) if last else (1, 1)
    share = trainer["micro_batch_size"] or max(1, trainer["batch_size"] // processes)
    size = trainer["eval_batch_size"] or share
    return ["trainer.strategy=ddp", f"trainer.threads={threads}", f"trainer.eval_batch_size={size}"]


class Prediction:
    """Only what it needs is checked and built, so the training data may be gone."""

    def __init__(
        self, run: RunFolder, weights: Path, tree: Tree, key: Key | None, source: Path | None = None
    ) -> None:
        """`key` is the dataset's in `tree`, the run's config with any overrides.

        `source` is what `--input` names, which is new data even if the run has read that path.
        """
        self._source = source
        self._run, self._weights, self._key, record = run, weights, key, run.read_record()
        checked = check_keys(tree, [*MODEL_KEYS, ("task",), *filter(None, [key])])
        recorded, self._targets = record.get("from_data", {}), record.get("targets")
        sources = {
            e.source for c in checked.values() for e in nested(c.value) if isinstance(e, FromData)
        }
        # What run.json does not hold, such as a tensor, is read from the data again.
        needed = {split_key(source)[:2] for source in sources - recorded.keys()}
        if self._targets is None and tree.get(("data", "train")):
            needed.add(("data", "train"))
        self._needed = sorted(needed, key=lambda each: each != ("data", "train"))
        checked |= check_keys(tree, self._needed)
        self.checked = checked
        parts: dict[str, Any] = {"data": {}}
        for at, each in checked.items():
            parent = parts
            for name in at[:-1]:
                parent = parent.setdefault(str(name), {})
            parent[str(at[-1])] = each.value
        refuse_edited_parts(run, parts)
        self._builder = PartBuilder(parts, recorded, fork_of(run))
        self._trainer: TrainerConfig = Builder().build(parts["trainer"])

    def refuse_changed_data(self) -> None:
        parts, built = self._builder.parts, self._builder.built_by_key()
        data_fingerprints.refuse_changed_since(self._run, parts, built, self._source)

    def batches(self, dataset: Any = None, is_spmd: bool = False) -> Iterator[Columns]:
        """Of the config's dataset, or else of this one."""
        builder, trainer = self._builder, self._trainer
        device = choose_together(trainer.device, is_spmd)
        with ExitStack() as stack:
            stack.enter_context(generators_restored())
            stack.enter_context(devices.using(device, trainer))
            strategy_type = strategy_class(trainer, device.type)
            stage = strategy_type.zero_stage(trainer)
            stack.enter_context(accelerate_state.describing_run(device, trainer.precision, stage))
            with collectives.main_first():
                fetcher = self._fetcher(dataset)
                if world.current().rank == 0:
                    self.refuse_changed_data()
            size = trainer.eval_batch_size or trainer.batch_size
            layout, seed = BatchLayout(size, size, 1), builder.parts["seed"]
            line = timeline.Timeline()
            settings = RunSettings(self._run, trainer, seed, device, layout, line, time.monotonic())
            strategy = strategy_type(settings)
            stack.callback(strategy.close)
            stack.enter_context(timeline.at(self._timeline()))
            model, task = self._restore(strategy)
            timeline.now.step = self._step()
            name = self._run.config["job"]["_name_"]
            job = live.find(name) if live.is_live(name) else find_named(Job, name, self._run.dir)[1]
            if hasattr(job, "predicts_with"):
                task = job.predicts_with(model, fetcher.dataset)
            strategy.start([])
            evaluator = Evaluator(settings, strategy, [])
            evaluator.start(model, task)
            with EvalMode(strategy.modules, []).entered():
                yield from evaluator.predict(fetcher, self._targets or {})

    def _fetcher(self, dataset: Any) -> Fetcher:
        builder = self._builder
        for key in self._needed:
            with active.building_dataset():
                setattr(builder.data, str(key[1]), builder.part(*map(str, key)))
        if self._targets is None:  # a run from before these were recorded
            self._targets = builder.targets()
        if self._key is not None:
            with active.building_dataset():
                dataset = builder.part(*map(str, self._key))
        if builder.data.test is None:
            builder.data.test = dataset  # for its tokenizer
        return builder.fetcher("/".join(map(str, (self._key or ("data", "test"))[1:])), dataset)

    def _timeline(self) -> timeline.Timeline:
        record, fork = self._run.read_record(), fork_of(self._run)
        line = timeline.Timeline(
            record["total_steps"], self._run.config["trainer"]["batch_size"], record["epoch_length"]
        )
        return replace(line, data_offset=fork.data_offset) if fork else line

    def _step(self) -> int:
        return int(checkpoint_of(self._run, self._weights).name.rpartition("-")[2])

    def _restore(self, strategy: Any) -> tuple[Any, Any]:
        builder, is_export = self._builder, self._weights == self._run.weights_file
        with strategy.building(), builder.sharing_no_weights():
            model = builder.model("export" if is_export else "checkpoint", self._run)
        model = without_adapters(model, merge=False) if is_export else model
        strategy.prepare(model)
        model = load_weights(model, self._weights)
        sharded_init = ShardedInit()
        with builder.sharing_no_weights():
            task = builder.task(sharded_init if strategy.shards_held(self._trainer) else None)
        strategy.prepare(model)  # which is another one, if its adapters have gone
        trained = TaskWeights.of(task)
        place = functools.partial(strategy.place_held, built_with=sharded_init)
        place_held_modules({"task": task}, trained, place, announce=False)
        sharded_init.restore_rest()
        parts = {name: part for name, part in builder.stateful().items() if name.startswith("task")}
        if trained:
            strategy.prepare(trained)
            trained.hand_back()
            parts[trained.part_name] = trained
        checkpoint = checkpoint_of(self._run, self._weights)
        state = checkpoints.located(checkpoint, checkpoints.STATE)
        if state.exists():
            modules = {"model": model} | ({"(module 1)": trained} if trained else {})
            parts["(implicit)"] = ImplicitState(modules, {"task": task})
            restore_task(parts, read_parts(checkpoint, first_dtensor([model])))
        elif parts and self._step():
            raise UserError(f"The task has state of its own, which was in {state}. That is gone.")
        return model, task


def predict_in_memory(run: RunFolder, weights: Path, dataset: Any) -> dict[str, Any]:
    if isinstance(dataset, str | Path) or not hasattr(
        dataset, "__iter__" if is_stream(dataset) else "__len__"
    ):
        raise UserError(
            f"predict takes a dataset, not a {type(dataset).__name__}. For a file: "
            "regkit predict RUN --input PATH --out FILE"
        )
    refuse_non_dataset(dataset, "The dataset")
    prediction = Prediction(run, weights, with_plugins(run.config_file, usual_overrides(run)), None)
    if not (batches := list(prediction.batches(dataset))):
        raise UserError("The dataset has no samples.")
    return {name: _joined([batch[name] for batch in batches]) for name in batches[0]}


def _joined(pieces: list[Any]) -> Any:
    if all(isinstance(p, numpy.ndarray) and p.shape[1:] == pieces[0].shape[1:] for p in pieces):
        return torch.from_numpy(numpy.concatenate(pieces))
    rows = itertools.chain(*pieces)
    return [torch.from_numpy(row) if isinstance(row, numpy.ndarray) else row for row in rows]


def predict_to_file(scratch: RunFolder) -> None:
    """One rank's part in `regkit predict`. The scratch run says what is asked for."""
    asked, tree = scratch.read_record()["predicts"], with_plugins(scratch.config_file)
    out, key = Path(asked["out"]), tuple(asked["key"])
    assert tree.hydra
    tree.hydra.run_folder = asked["run"]  # a part may read what it wrote there in training
    source = Path(asked["source"]) if asked["source"] else None
    prediction = Prediction(RunFolder(asked["run"]), Path(asked["weights"]), tree, key, source)
    is_spmd = tree.get(("launcher", "spmd")) is True
    with signals.interrupting(), closing(prediction.batches(is_spmd=is_spmd)) as batches:  # type: ignore[type-var]
        if world.current().rank:
            for _ in batches:
                pass
            return
        if not (rows := prediction_files.write(batches, scratch.dir / f"rows{out.suffix}", out)):
            raise UserError(f"{asked['source'] or dotted(key)} has no samples.")
    check_output(out, is_unchanged_output, asked.get("force", False))  # again, after the queue
    put_output(scratch.dir / f"rows{out.suffix}", out)
    logging.getLogger(__name__).info(f"Wrote {rows:,} rows to {show_path(out)}.")

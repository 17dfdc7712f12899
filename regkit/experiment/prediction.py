"""Builds a stored run's model, for `load_model` or to predict on a dataset."""

import copy
import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import nn

from regkit.config import live
from regkit.config.build import Builder
from regkit.config.component import FromData, nested
from regkit.config.lookup import find_named
from regkit.config.problems import Key, dotted
from regkit.config.tree import Tree, split_key
from regkit.engine import columns
from regkit.engine.columns import Columns
from regkit.engine.data.fetching import Fetcher, is_stream
from regkit.engine.evaluation import Evaluator
from regkit.engine.holdings import holdings_of
from regkit.engine.modes import EvalMode, in_eval_mode
from regkit.engine.settings import RunSettings
from regkit.experiment import data_fingerprints
from regkit.experiment.assembly import assemble, enter_device
from regkit.experiment.builder import PartBuilder, refuse_non_dataset
from regkit.experiment.lightning.loaders import written_keys
from regkit.experiment.lightning.predict import predict as predict_on_lightning
from regkit.experiment.new_input import check_input, model_inputs
from regkit.experiment.script_parts import refuse_edited_parts
from regkit.experiment.source_run import refuse_misread
from regkit.kinds import timeline
from regkit.kinds.batch_layout import BatchLayout, stride_of
from regkit.kinds.contracts import Job
from regkit.kinds.cross_checks import SPLITS, strategy_class
from regkit.kinds.lightning import runs_on_lightning
from regkit.kinds.plan import check_keys, with_plugins
from regkit.kinds.schema import TrainerConfig
from regkit.registry.errors import UserError
from regkit.runs import prediction_files
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.forks import fork_of, inherit_all
from regkit.runs.own_files import check_output, is_unchanged_output, put_output
from regkit.runs.text import show_path
from regkit.runs.weights import saved_with, weights_file
from regkit.runtime import active, collectives, devices, signals, world
from regkit.runtime.seeding import generators_restored
from regkit.weights.adapters import has_adapters, in_one_dtype, without_adapters


def usual_overrides(run: RunFolder) -> list[str]:
    """Return overrides for the run's own threads and batches, so that any process count agrees."""
    if run.config["model"] is None:
        raise UserError(f"{run.dir} has no `model` in its config to predict with.")
    trainer, attempts = run.config["trainer"], record_of(run).attempts
    last = next((each for each in reversed(attempts) if "threads" in each["hardware"]), None)
    threads, processes = (last["hardware"]["threads"], last["processes"]) if last else (1, 1)
    if runs_on_lightning(run.config["job"]):
        return [f"trainer.threads={threads}", "trainer.exact=false"]
    unit = "tokens" if trainer.get("batch_tokens") else "size"
    if not isinstance(share := trainer[f"micro_batch_{unit}"], int):
        share = max(1, trainer[f"batch_{unit}"] // processes)
    batches = f"eval_batch_size={trainer['eval_batch_size'] or share}"
    batches = f"micro_batch_tokens={share}" if unit == "tokens" else batches
    return ["trainer.strategy=ddp", f"trainer.threads={threads}", f"trainer.{batches}"]


class StoredRun:
    """Checks only the keys that a reader needs, so a run's training data may be gone."""

    def __init__(self, run: RunFolder, tree: Tree, keys: Sequence[Key]) -> None:
        # `tree` is the run's config with any overrides. `keys` are needed besides the model.
        record = record_of(run)
        self.checked = check_keys(tree, [("seed",), ("trainer",), ("model",), ("init",), *keys])
        recorded = record.from_data
        lacks_targets = bool(keys and record.targets is None and tree.get(("data", "train")))
        self._splits: list[str] = []
        for split in reversed(SPLITS):  # each may read from those before it
            values = nested([each.value for each in self.checked.values()])
            # What run.json does not hold, such as a tensor, is read from the data again.
            unrecorded = {each.source for each in values if isinstance(each, FromData)} - {
                *recorded
            }
            is_read = any(split_key(source)[:2] == ("data", split) for source in unrecorded)
            if is_read or (split == "train" and lacks_targets):
                self._splits.insert(0, split)
                self.checked |= check_keys(tree, [("data", split)])
        parts: dict[str, Any] = {"data": {}}
        for at, each in self.checked.items():
            parent = parts
            for name in at[:-1]:
                parent = parent.setdefault(str(name), {})
            parent[str(at[-1])] = each.value
        refuse_edited_parts(run, parts)
        self.builder = PartBuilder(parts, recorded, run)

    def build_data(self) -> None:
        """Build the datasets that `_from_` has to read again."""
        for split in self._splits:
            with active.building_dataset():
                setattr(self.builder.data, split, self.builder.part("data", split))


def load_model(run: RunFolder, checkpoint: str | int) -> nn.Module:
    if run.config["model"] is None:
        raise UserError(f"{run.dir} has no `model` in its config to load the weights into.")
    saved = saved_with(weights_file(run, checkpoint))
    stored = StoredRun(run, with_plugins(run.config_file), [])
    on_cpu = devices.using(torch.device("cpu"), TrainerConfig(deterministic=False))
    with generators_restored(), on_cpu:
        stored.build_data()
        model = assemble(stored.builder, ["model"], saved=saved).model
    if has_adapters(model):
        model = in_one_dtype(without_adapters(model, merge=True))
    return model.eval()  # type: ignore[no-any-return]


class Prediction(StoredRun):
    def __init__(
        self, run: RunFolder, weights: Path, tree: Tree, key: Key | None, source: Path | None = None
    ) -> None:
        """Check the keys to predict on the dataset at `key` in `tree`, the overridden config.

        `source` is what `--input` names, which is new data even if the run has read that path.
        """
        self._on_lightning = runs_on_lightning(run.config["job"])
        own: list[Key] = [("job",)] if self._on_lightning else [("task",)]
        super().__init__(run, tree, [*own, *filter(None, [key])])
        self._written = written_keys(run.config | {"trainer": tree.data["trainer"]})
        self._run, self._saved, self._key, self._source = run, saved_with(weights), key, source

    def refuse_changed_data(self) -> None:
        parts, built = self.builder.parts, self.builder.built_by_key()
        data_fingerprints.refuse_changed_since(self._run, parts, built, self._source)

    def batches(self, dataset: Any = None, is_spmd: bool = False) -> Iterator[Columns]:
        """Yield the predictions for `dataset`, or else for the config's."""
        builder, run = self.builder, self._run
        trainer: TrainerConfig = Builder().build(builder.parts["trainer"])
        with ExitStack() as stack:
            device = enter_device(stack, trainer, is_spmd)
            if self._on_lightning:
                yield from self._batches_on_lightning(trainer, dataset)
                return
            with collectives.main_first():
                self.build_data()
                targets = record_of(run).targets or builder.targets()
                fetcher = self._fetcher(dataset)
                if world.current().rank == 0:
                    self.refuse_changed_data()
                    refuse_misread(
                        {fetcher.name: fetcher.dataset}, builder.inherited, targets=False
                    )
            size = trainer.eval_batch_size or trainer.stride
            layout, seed = BatchLayout(size, size, 1), builder.parts["seed"]
            line = timeline.Timeline()
            settings = RunSettings(run, trainer, seed, device, layout, line, time.monotonic())
            strategy = strategy_class(trainer, device.type)(settings)
            stack.callback(strategy.close)
            stack.enter_context(timeline.at(self._timeline()))
            parts = assemble(builder, ["model", "task"], lambda _: strategy, saved=self._saved)
            timeline.now.step = self._saved.step
            name = run.config["job"]["_name_"]
            job = live.find(name) if live.is_live(name) else find_named(Job, name, run.dir)[1]
            if hasattr(job, "predicts_with"):
                parts.task = job.predicts_with(parts.model, fetcher.dataset)
            strategy.start([])
            evaluator = Evaluator(settings, strategy, [])
            evaluator.start(parts.model, parts.task)
            with EvalMode(strategy.modules, []).entered():
                if self._source:
                    self._check_input(fetcher, strategy, parts, targets)
                yield from evaluator.predict(fetcher, targets)

    def _batches_on_lightning(self, trainer: TrainerConfig, dataset: Any) -> Iterator[Columns]:
        with collectives.main_first():
            self.build_data()
            if self._key or dataset is not None:
                dataset = (fetcher := self._fetcher(dataset)).dataset
                refuse_misread({fetcher.name: dataset}, self.builder.inherited, targets=False)
            self.refuse_changed_data()
        model = assemble(self.builder, ["model"], saved=self._saved).model
        yield from predict_on_lightning(
            self.builder, trainer, self._written, model, self._saved.file, dataset, self._run.dir
        )

    def _fetcher(self, dataset: Any) -> Fetcher:
        builder = self.builder
        # For a dataset that the run has not seen. The builder has the run's seed already.
        builder.inherited = replace(inherit_all(self._run), data_seed=builder.inherited.data_seed)
        if self._key:
            with active.building_dataset():
                dataset = builder.part(*map(str, self._key))
        if builder.data.test is None:
            builder.data.test = dataset  # for its tokenizer
        return builder.fetcher("/".join(map(str, (self._key or ("data", "test"))[1:])), dataset)

    def _check_input(self, fetcher: Fetcher, strategy: Any, parts: Any, targets: Any) -> None:
        def predict(model: Any, batch: Any) -> None:
            if not strategy.forward_is_collective:  # or a module of the task may await other ranks
                columns.predict(copy.copy(parts.task), model, batch, 1, targets)

        def inputs(batch: Any) -> list[torch.Tensor]:
            return model_inputs(predict, parts.model, strategy.place(batch))

        held = [e for e in holdings_of("task", parts.task).values() if isinstance(e, nn.Module)]
        with in_eval_mode(held), torch.no_grad(), collectives.main_first():
            if self._source and world.current().rank == 0:
                check_input(self.builder, fetcher, inputs, self._source, self._run)

    def _timeline(self) -> timeline.Timeline:
        record, fork = record_of(self._run), fork_of(self._run)
        line = timeline.Timeline(
            record.total_steps or 0, stride_of(self._run.config["trainer"]), record.epoch_length
        )
        return replace(line, data_offset=fork.data_offset) if fork else line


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
    """Run one rank of `regkit predict`. The scratch run's record says what to predict."""
    asked, tree = record_of(scratch).predicts or {}, with_plugins(scratch.config_file)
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
            raise UserError(f"{asked['source'] or dotted(key) or 'The loader'} has no samples.")
    check_output(out, is_unchanged_output, asked.get("force", False))  # again, after the queue
    put_output(scratch.dir / f"rows{out.suffix}", out)
    logging.getLogger(__name__).info(f"Wrote {rows:,} rows to {show_path(out)}.")

"""Runs a task over the validation or test data, or to predict, counting each sample once."""

import copy
import functools
import logging
import math
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from regkit.engine import columns
from regkit.engine.carried_state import carries_state
from regkit.engine.data.fetching import (
    EvalLayout,
    EvalReader,
    Fetcher,
    Loaded,
    Reader,
    declares,
    is_stream,
    state_of,
)
from regkit.engine.data.forks import is_empty
from regkit.engine.data.streams import (
    EvalStream,
    check_ranks_agree,
    check_workers_agree,
)
from regkit.engine.data.token_batches import bounds_in_order, lengths_of
from regkit.engine.data.workers import read_ahead
from regkit.engine.holdings import holdings_of, is_metric, modules_held_by
from regkit.engine.hooks import as_context
from regkit.engine.means import WeightedMeans, in_fixed_order, means_of, with_weight
from regkit.engine.modes import forward_side_effects_undone, in_eval_mode, metric_updates_undone
from regkit.engine.settings import RunSettings
from regkit.engine.strategies.base import Strategy
from regkit.kinds.logged import collecting, log, prefixed
from regkit.registry.errors import UserError
from regkit.runtime import collectives, devices, world
from regkit.runtime.active import heartbeat
from regkit.runtime.torch_private.losses import recording_targets

_WITHOUT_LENGTHS = 8
_UNEVEN = (
    "The task calls a collective in an evaluation batch that the other ranks have no partner for, "
    "as the batches do not divide evenly among them. Set whole_batch = True on the task, which "
    "keeps the ranks in step, or call the collective only if model.training."
)


@contextmanager
def _explaining_no_grad() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "does not require grad" in str(error):
            error.add_note(
                "Evaluation and prediction run under torch.no_grad(). If the task needs a gradient "
                "there, put @torch.enable_grad() on its method."
            )
        raise


def _even_chunks(fetcher: Fetcher, layout: EvalLayout) -> int:
    """Count the chunks before a last round in which some ranks have none, if that is known."""
    if layout.together or is_stream(fetcher.dataset):
        return sys.maxsize
    chunks = math.ceil(min(len(fetcher.dataset), layout.limit or sys.maxsize) / layout.chunk_size)
    chunks = len(layout.bounds) - 1 if layout.bounds else chunks
    return chunks - chunks % layout.ranks


class Evaluator:
    def __init__(self, settings: RunSettings, strategy: Strategy, fetchers: list[Fetcher]) -> None:
        """Take the validation and test datasets as `fetchers`."""
        self._settings, self._strategy, self._fetchers = settings, strategy, fetchers
        self.task: Any = None
        self._model: Any = None
        self._stream_starts: dict[str, Any] = {}
        self._objects: list[Any] = []
        self._is_in_order: dict[str, bool] = {}
        """By dataset, whether the task needs its batches in order, and so on one rank."""

    def start(self, model: Any, task: Any) -> None:
        """Take the model and the task that the job evaluates. Without a task, nothing is."""
        self._model, self.task = model, task
        for fetcher in self._fetchers if task is not None else ():
            if is_stream(fetcher.dataset):
                self._stream_starts[fetcher.name] = state_of(fetcher.dataset)
                if self._settings.total_steps and all(collectives.gather(is_empty(fetcher))):
                    raise UserError(f"{fetcher.label} has no samples. Check its files and filters.")

    def evaluate(self, split: str) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for fetcher in self._fetchers if self.task is not None else ():
            if fetcher.name.partition("/")[0] == split:
                with (
                    self._task_in_eval_mode(),
                    self._around_pass(fetcher.name),
                    prefixed(fetcher.name),
                ):
                    metrics |= self._evaluate(fetcher)
        return metrics

    def _task_in_eval_mode(self) -> AbstractContextManager[None]:
        held = holdings_of("task", self.task).values()
        return in_eval_mode(each for each in held if isinstance(each, torch.nn.Module))

    def _around_pass(self, name: str) -> AbstractContextManager[Any]:
        around = getattr(self.task, "around_pass", None)
        return as_context(around)(name) if around else nullcontext()

    def has_several_batches(self) -> bool:
        """Return whether a held-out dataset may not fit into one batch."""
        trainer = self._settings.trainer
        return any(
            is_stream(each.dataset)
            or trainer.batch_tokens
            or min(len(each.dataset), trainer.eval_samples or sys.maxsize)
            > self._layout(each, False, None, False).chunk_size
            for each in self._fetchers
        )

    def _test_order(self, fetcher: Fetcher, forward: Callable[[Any, int], Any]) -> None:
        """Find out once whether the ranks may take turns at this dataset's batches."""
        settings, is_shared = self._settings, not declares(fetcher.dataset, "splits_by_rank")
        if world.current().size == 1 or fetcher.name in self._is_in_order or not is_shared:
            return

        def trial(batch: Any, size: int, number: int) -> Any:
            settings.seed_rngs("eval", fetcher.name, number)
            with self._strategy.autocast():
                return forward(self._strategy.place(batch), size)

        holders = {"model": self._model, "task": self.task}
        layouts = (self._layout(fetcher, False, None, is_alone) for is_alone in (False, True))
        sizes = [each.chunk_size for each in layouts]
        self._is_in_order[fetcher.name] = carries_state(holders, fetcher, sizes, trial)
        if self._is_in_order[fetcher.name] and world.current().rank == 0:
            logging.getLogger(__name__).warning(
                f"Each batch of {fetcher.label} depends on the one before, so one process goes "
                "through them all, which takes longer."
            )

    def _layout(
        self, fetcher: Fetcher, together: bool, limit: int | None, is_alone: bool
    ) -> EvalLayout:
        """Return how the dataset is cut into batches: with `is_alone`, as one process would."""
        trainer, here = self._settings.trainer, world.current()
        rank, ranks = (0, 1) if is_alone else (here.rank, here.size)
        size = trainer.given_micro_batch if is_alone else self._settings.layout.micro_batch_size
        size = (not together and size) or trainer.stride
        size = trainer.eval_batch_size or (_WITHOUT_LENGTHS if trainer.batch_tokens else size)
        layout, lengths = EvalLayout(size, limit, rank, ranks, together), None
        if trainer.batch_tokens and not (trainer.eval_batch_size or is_stream(fetcher.dataset)):
            lengths = lengths_of(fetcher.dataset, fetcher.label)
        if lengths is None or not (trainer.batch_tokens and len(lengths)):
            return layout
        budget = trainer.micro_batch_tokens or trainer.batch_tokens // (1 if together else ranks)
        bounds = bounds_in_order(lengths[layout.chosen(len(lengths))], budget)
        return replace(layout, chunk_size=max(1, budget // int(lengths.max())), bounds=bounds)

    def _reader(
        self, fetcher: Fetcher, together: bool, limit: int | None
    ) -> tuple[Reader, EvalLayout]:
        layout = self._layout(fetcher, together, limit, self._is_in_order.get(fetcher.name, False))
        if not is_stream(fetcher.dataset):
            return EvalReader(fetcher, layout), layout
        if self._stream_starts.get(fetcher.name) is not None:
            fetcher.dataset.load_state_dict(copy.deepcopy(self._stream_starts[fetcher.name]))
        if declares(fetcher.dataset, "splits_by_rank"):
            if layout.together and layout.ranks > 1:
                raise UserError(
                    f"{fetcher.label} splits itself by rank, so the ranks cannot stay in step as "
                    "the task's whole_batch needs. Let it yield all its samples on every rank."
                )
            layout = replace(layout, rank=0, ranks=1)
        return EvalStream(fetcher, layout), layout

    def _read(self, reader: Reader, layout: EvalLayout) -> Generator[Loaded, None, None]:
        (first, stride), workers = layout.first_and_stride, self._settings.trainer.workers
        if any(declares(reader.fetcher.dataset, n) for n in ("splits_by_worker", "unrepeatable")):
            workers = min(workers, 1)  # so that each sample counts once, in one order
        is_idle = self._is_in_order.get(reader.fetcher.name) and world.current().rank > 0
        numbers = range(first, 0 if is_idle else sys.maxsize, stride)
        return read_ahead(reader, numbers, 0 if is_idle else workers, self._settings.device)

    @torch.no_grad()
    def predict(self, fetcher: Fetcher, targets: Mapping[str, Any]) -> Iterator[columns.Columns]:
        """Yield each batch's columns in the dataset's order, on every rank. Ranks take turns."""
        if declares(fetcher.dataset, "splits_by_rank") and world.current().size > 1:
            raise UserError(
                f"{fetcher.label} splits itself by rank, so its order depends on the number of "
                "processes. Predict on one."
            )
        predict = functools.partial(columns.predict, self.task, self._model, targets=targets)
        with self._task_in_eval_mode():
            self._test_order(fetcher, predict)
        reader, layout = self._reader(fetcher, together=False, limit=None)
        in_step, first_samples = self._strategy.forward_is_collective, set()
        with closing(self._read(reader, layout)) as items, self._task_in_eval_mode():
            while True:
                own = loaded = next(items, None)
                if in_step and any(has_batch := collectives.gather(own is not None)):
                    spare = None if all(has_batch) else collectives.broadcast(own)
                    loaded = own or spare  # for the collectives in the forward pass
                with nullcontext() if in_step else collectives.alone():
                    made = loaded and self._predict(fetcher, layout, loaded, targets)
                gathered = collectives.gather((made, own.first_sample) if own else None)
                batches: list[Any] = [each for each in gathered if each]
                if not batches:
                    return
                first_samples |= {first for _, first in batches}
                check = check_ranks_agree if layout.ranks > 1 else check_workers_agree
                check(fetcher, first_samples)
                yield from (each for each, _ in batches)

    def _predict(
        self, fetcher: Fetcher, layout: EvalLayout, loaded: Loaded, targets: Mapping[str, Any]
    ) -> Any:
        heartbeat.count += 1
        batch = self._strategy.place(loaded.batches[0])
        self._settings.seed_rngs("eval", fetcher.name, *loaded.key)
        with self._strategy.autocast(), _explaining_no_grad():
            made = columns.predict(self.task, self._model, batch, loaded.size, targets)
        devices.flush_xla_graph(self._settings.device)
        start = layout.chunk(loaded.key[0]).start
        return columns.with_ids(made, fetcher.dataset, range(start, start + loaded.size))

    @torch.no_grad()
    def _evaluate(self, fetcher: Fetcher) -> dict[str, float]:
        settings, first_samples = self._settings, set()
        means = WeightedMeans(settings.trainer.exact)
        if not (together := getattr(self.task, "whole_batch", False)):
            self._test_order(fetcher, lambda batch, _: self.task.step(self._model, batch))
        reader, layout = self._reader(fetcher, together, settings.trainer.eval_samples)
        in_step = self._strategy.forward_is_collective
        even_chunks = sys.maxsize if in_step or means.is_exact else _even_chunks(fetcher, layout)
        even_chunks *= not self._is_in_order.get(fetcher.name)
        objects = filter(is_metric, holdings_of("task", self.task).values())
        self._objects += [each for each in objects if id(each) not in map(id, self._objects)]
        self._reset_objects()
        held = modules_held_by("task", self.task).values()
        items = self._read(reader, layout)
        with closing(items), forward_side_effects_undone([*self._strategy.modules, *held]):
            for loaded in self._padded(items) if in_step else self._strategy.eval_batches(items):
                first_samples.add(loaded.first_sample)
                check_workers_agree(fetcher, first_samples)
                heartbeat.count += 1
                for name, value in loaded.logged:
                    log(name, value)
                batch = self._strategy.place(loaded.batches[0])
                # Without the step, so that two evaluations differ only by the weights.
                settings.seed_rngs("eval", fetcher.name, *loaded.key)
                with (
                    collectives.refused(_UNEVEN) if loaded.key[0] >= even_chunks else nullcontext()
                ):
                    result = self._forward(batch, loaded)
                if result is not None or not hasattr(self.task, "around_pass"):
                    output, weight = with_weight(result, loaded.size, settings.trainer.stride)
                    means.add_output(fetcher.name, output, weight, loaded.size)
                devices.flush_xla_graph(settings.device)
        # Or the gather would pair with a collective that another rank's task still calls.
        collectives.barrier()
        own = means.take(), next(iter(first_samples), None), bool(first_samples)
        sums, firsts, have_read = zip(*collectives.gather(own), strict=True)
        check_ranks_agree(fetcher, firsts)
        if not any(have_read):
            raise UserError(f"{fetcher.label} gave no samples. Its __iter__ has to start over.")
        metrics = means_of(sums) | means.compute_objects()
        self._objects += [o for o in means.objects.values() if id(o) not in map(id, self._objects)]
        self._reset_objects()
        return in_fixed_order(metrics) if means.is_exact else metrics

    def _forward(self, batch: Any, loaded: Loaded) -> Any:
        alone = collectives.alone() if loaded.alone else nullcontext()
        # The ranks may each have the mean over all their samples, which counts only once.
        tracking = (
            nullcontext() if getattr(self.task, "whole_batch", False) else recording_targets()
        )
        with alone, tracking, self._strategy.autocast(), _explaining_no_grad():
            return self.task.step(self._model, batch)

    def _padded(self, items: Iterator[Loaded]) -> Iterator[Loaded]:
        """Yield this rank's batches, then repeat another's without effect, for the collectives."""
        while True:
            loaded = next(items, None)
            has_batch = collectives.gather(loaded is not None)
            if not any(has_batch):
                return
            if not all(has_batch):
                spare = collectives.broadcast(loaded, has_batch.index(True))
                assert spare is not None
                if loaded is None:
                    self._forward_and_discard(spare)
                    continue
            assert loaded is not None
            yield loaded

    def _forward_and_discard(self, loaded: Loaded) -> None:
        with collecting(), metric_updates_undone(self._objects):
            self._forward(self._strategy.place(loaded.batches[0]), loaded)

    def _reset_objects(self) -> None:
        for each in self._objects:
            each.reset()

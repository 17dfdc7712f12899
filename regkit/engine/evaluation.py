"""Runs a task over the validation or test data, counting each sample once."""

import copy
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from regkit.engine.data.fetching import EvalLayout, EvalReader, Fetcher, Loaded, Reader, is_stream
from regkit.engine.data.streams import EvalStream, check_ranks_agree, splits_by_rank, state_of
from regkit.engine.data.workers import read_ahead
from regkit.engine.holdings import has_methods, held_by
from regkit.engine.means import WeightedMeans, as_output, means_of
from regkit.engine.settings import RunSettings
from regkit.engine.strategies.base import Strategy
from regkit.kinds.logged import collecting, log, prefixed
from regkit.registry.errors import UserError
from regkit.runtime import collectives, devices, world
from regkit.runtime.active import heartbeat
from regkit.weights.modules import saved_buffers


@contextmanager
def in_eval_mode(modules: list[nn.Module]) -> Iterator[None]:
    """Every rank evaluates with the main rank's buffers, which are the ones that get exported."""
    modes = [(part, part.training) for module in modules for part in module.modules()]
    for module in modules:
        module.eval()
        collectives.broadcast_tensors(list(saved_buffers(module).values()))
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


class Evaluator:
    def __init__(self, settings: RunSettings, strategy: Strategy, fetchers: list[Fetcher]) -> None:
        """`fetchers` has the validation and test datasets."""
        self._settings, self._strategy, self._fetchers = settings, strategy, fetchers
        self.task: Any = None
        self._model: Any = None
        self._stream_starts: dict[str, Any] = {}
        self._objects: list[Any] = []

    def start(self, model: Any, task: Any) -> None:
        """Once the job has said what to evaluate. Without a task, nothing is."""
        self._model, self.task = model, task
        for fetcher in self._fetchers if task is not None else ():
            if is_stream(fetcher.dataset):
                self._stream_starts[fetcher.name] = state_of(fetcher.dataset)
        self._objects = [o for o in held_by(task, depth=3) if has_methods(o, "compute", "reset")]

    def evaluate(self, split: str) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for fetcher in self._fetchers if self.task is not None else ():
            if fetcher.name.partition("/")[0] == split:
                with prefixed(fetcher.name):
                    metrics |= self._evaluate(fetcher)
        return metrics

    def _reader(self, fetcher: Fetcher) -> tuple[Reader, EvalLayout]:
        trainer, here = self._settings.trainer, world.current()
        together = getattr(self.task, "whole_batch", False)
        usual = trainer.batch_size if together else self._settings.layout.micro_batch_size
        chunk_size = trainer.eval_batch_size or usual
        layout = EvalLayout(chunk_size, trainer.eval_samples, here.rank, here.size, together)
        if not is_stream(fetcher.dataset):
            return EvalReader(fetcher, layout), layout
        if self._stream_starts[fetcher.name] is not None:
            fetcher.dataset.load_state_dict(copy.deepcopy(self._stream_starts[fetcher.name]))
        if splits_by_rank(fetcher.dataset):
            if layout.together and layout.ranks > 1:
                raise UserError(
                    f"{fetcher.label} splits itself by rank, so the ranks cannot stay in step as "
                    "the task's whole_batch needs. Let it yield all its samples on every rank."
                )
            layout = replace(layout, rank=0, ranks=1)
        return EvalStream(fetcher, layout), layout

    @torch.no_grad()
    def _evaluate(self, fetcher: Fetcher) -> dict[str, float]:
        settings, means, first_sample = self._settings, WeightedMeans(), None
        reader, layout = self._reader(fetcher)
        first, stride = layout.first_and_stride
        self._reset_objects()
        with closing(read_ahead(reader, range(first, sys.maxsize, stride), settings)) as items:
            for loaded in self._padded(items) if self._strategy.forward_is_collective else items:
                first_sample = loaded.first_sample
                heartbeat.count += 1
                for name, value in loaded.logged:
                    log(name, value)
                batch = self._strategy.place(loaded.batches[0])
                # Without the step, so that two evaluations differ only by the weights.
                settings.seed_rngs("eval", fetcher.name, *loaded.key)
                output = as_output(self._forward(batch, loaded))
                weight = loaded.size if output.weight is None else output.weight
                means.add_output(fetcher.name, output, weight)
                devices.run_recorded(settings.device)
        sums, first_samples = zip(*collectives.gather((means.take(), first_sample)), strict=True)
        check_ranks_agree(fetcher, first_samples)
        if not any(sums):
            raise UserError(f"{fetcher.label} gave no samples. Its __iter__ has to start over.")
        metrics = means_of(sums) | means.compute_objects()
        self._objects += [o for o in means.objects.values() if id(o) not in map(id, self._objects)]
        self._reset_objects()
        return metrics

    def _forward(self, batch: Any, loaded: Loaded) -> Any:
        with collectives.alone() if loaded.alone else nullcontext(), self._strategy.autocast():
            return self.task.step(self._model, batch)

    def _padded(self, items: Iterator[Loaded]) -> Iterator[Loaded]:
        """A rank that has run out repeats another's batch, to no effect, for the collectives."""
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
        # Their methods stay, as torchmetrics binds some to the object.
        held = [{n: v for n, v in vars(each).items() if not callable(v)} for each in self._objects]
        before = copy.deepcopy(held)
        with collecting():
            self._forward(self._strategy.place(loaded.batches[0]), loaded)
        for each, state in zip(self._objects, before, strict=True):
            vars(each).update(state)

    def _reset_objects(self) -> None:
        for each in self._objects:
            each.reset()

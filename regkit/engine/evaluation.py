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
from regkit.engine.means import WeightedMeans, as_output, compute_all, means_of
from regkit.engine.settings import RunSettings
from regkit.kinds.logged import collecting, log, prefixed
from regkit.registry.errors import UserError
from regkit.runtime import collectives, devices, world
from regkit.runtime.active import heartbeat
from regkit.runtime.seeding import seed_all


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


def saved_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """Those in the state dict: the others are caches, whose size may differ between ranks."""
    saved = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers() if name in saved}


class Evaluator:
    def __init__(self, settings: RunSettings, model: nn.Module, task: Any, in_step: bool) -> None:
        self.settings, self.model, self.task, self.in_step = settings, model, task, in_step
        trainer, here = settings.trainer, world.current()
        together = getattr(task, "whole_batch", False)
        usual = trainer.batch_size if together else settings.layout.micro_batch_size
        chunk_size = trainer.eval_batch_size or usual
        self.layout = EvalLayout(chunk_size, trainer.eval_samples, here.rank, here.size, together)
        self._starts = {
            f.name: state_of(f.dataset) for f in settings.held_out if is_stream(f.dataset)
        }
        self._objects = [
            each for each in held_by(task, depth=3) if has_methods(each, "compute", "reset")
        ]

    def evaluate(self, split: str) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for fetcher in self.settings.held_out:
            if fetcher.name.partition("/")[0] == split:
                with prefixed(fetcher.name):
                    metrics |= self._evaluate(fetcher)
        return metrics

    def _reader(self, fetcher: Fetcher) -> tuple[Reader, EvalLayout]:
        layout = self.layout
        if not is_stream(fetcher.dataset):
            return EvalReader(fetcher, layout), layout
        if self._starts[fetcher.name] is not None:
            fetcher.dataset.load_state_dict(copy.deepcopy(self._starts[fetcher.name]))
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
        settings, means, first_sample = self.settings, WeightedMeans(), None
        reader, layout = self._reader(fetcher)
        first, stride = layout.first_and_stride
        numbers = range(first, sys.maxsize, stride)
        self._reset_objects()
        with closing(read_ahead(reader, numbers, settings.trainer.workers, settings.pins)) as items:
            for loaded in self._keeping_step(items) if self.in_step else items:
                first_sample = loaded.first_sample
                heartbeat.count += 1
                for name, value in loaded.logged:
                    log(name, value)
                batch = settings.place(loaded.batches[0])
                # Without the step, so that two evaluations differ only by the weights.
                seed_all(settings.device, settings.seed, "eval", fetcher.name, *loaded.key)
                with collectives.alone() if loaded.alone else nullcontext(), settings.autocast():
                    output = as_output(self.task.step(self.model, batch))
                weight = loaded.size if output.weight is None else output.weight
                means.add_output(fetcher.name, output, weight)
                devices.run_recorded(settings.device)
        sums, first_samples = zip(*collectives.gather((means.take(), first_sample)), strict=True)
        check_ranks_agree(fetcher, first_samples)
        if not any(sums):
            raise UserError(f"{fetcher.label} gave no samples. Its __iter__ has to start over.")
        metrics = means_of(sums) | compute_all(means.objects)
        self._objects += [
            o for o in means.objects.values() if not any(o is k for k in self._objects)
        ]
        self._reset_objects()
        return metrics

    def _keeping_step(self, items: Iterator[Loaded]) -> Iterator[Loaded]:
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
                    self._pretend(spare)
                    continue
            assert loaded is not None
            yield loaded

    def _pretend(self, loaded: Loaded) -> None:
        # Their methods stay, as torchmetrics binds some to the object.
        held = [{n: v for n, v in vars(each).items() if not callable(v)} for each in self._objects]
        before = copy.deepcopy(held)
        with (
            collecting(),
            collectives.alone() if loaded.alone else nullcontext(),
            self.settings.autocast(),
        ):
            self.task.step(self.model, self.settings.place(loaded.batches[0]))
        for each, state in zip(self._objects, before, strict=True):
            vars(each).update(state)

    def _reset_objects(self) -> None:
        for each in self._objects:
            each.reset()

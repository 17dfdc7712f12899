"""Takes a few samples for a trial, and leaves the data as it was."""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy
import torch

from regkit.engine.data.fetching import Fetcher, is_stream
from regkit.engine.data.forks import peek
from regkit.engine.data.token_batches import TokenBatches
from regkit.engine.snapshot import Snapshot, UntestableError
from regkit.runtime import collectives, world
from regkit.runtime.torch_private.dispatch import tree_leaves

_STEPS, _SAMPLES = 8, 32
_SECONDS = 60.0


def first_samples(fetcher: Fetcher, count: int) -> list[Any]:
    """Return the same samples on all ranks, which all call this."""
    if not is_stream(fetcher.dataset):
        return _peek_at(fetcher, None, lambda: range(min(count, len(fetcher.dataset))))
    samples = peek(fetcher, count, _SECONDS) if world.current().rank == 0 else None
    if not (samples := collectives.broadcast(samples)):
        raise UntestableError(f"{fetcher.label} cannot be read ahead in a fork")
    return samples


def varied_samples(fetcher: Fetcher, sampler: Any, total_steps: int) -> list[Any]:
    """Return training samples that begin with those that differ most."""

    def from_several_steps() -> list[int]:  # a sampler may fill each with samples that are alike
        if isinstance(sampler, TokenBatches):
            return sampler.trial_samples(_SAMPLES)
        steps = [list(sampler.indices(number)) for number in range(min(_STEPS, total_steps))]
        in_turn = (int(index) for column in zip(*steps, strict=False) for index in column)
        return list(dict.fromkeys(in_turn))[:_SAMPLES]

    if is_stream(fetcher.dataset):
        return _most_varied_first(first_samples(fetcher, _SAMPLES))
    return _most_varied_first(_peek_at(fetcher, sampler, from_several_steps))


def _peek_at(fetcher: Fetcher, sampler: Any, indices: Callable[[], Sequence[int]]) -> list[Any]:
    snapshot = Snapshot({fetcher.label: fetcher.dataset, "data.sampler": sampler}, longest=100_000)
    snapshot.require_no_iterators()
    with fetcher.edits.loading("trial") if fetcher.edits else nullcontext():
        try:
            fetcher.seed(0)
            with snapshot:
                return copy.deepcopy(list(fetcher.samples(indices())))
        finally:
            snapshot.restore()


def _most_varied_first(samples: list[Any]) -> list[Any]:
    """Order the samples so that each has the rarest traits that those before it lack."""
    fields = (itertools.chain(*map(_traits_of, tree_leaves(sample))) for sample in samples)
    traits = [set(enumerate(each)) for each in fields]
    counts = Counter(each for own in traits for each in own)
    # A field that differs in every sample, as the inputs do, says little about any of them.
    kinds = Counter(field for field, _ in counts)
    left, ordered, seen = list(range(len(samples))), [], set[tuple[int, Hashable]]()

    def novelty(number: int) -> tuple[int, float]:
        new, shown = traits[number] - seen, Counter(field for field, _ in seen)
        varies = sum(shown[field] == 1 for field, _ in new)  # it has been constant so far
        return varies, math.fsum(1 / counts[each] / kinds[each[0]] for each in new)

    while left:
        left.remove(best := max(left, key=novelty))
        seen |= traits[best]
        ordered.append(samples[best])
    return ordered


def _traits_of(value: Any) -> list[Hashable]:
    """Return what may decide a sample's weight in a mean: its label, its length, its padding."""
    if isinstance(value, torch.Tensor) and value.layout is not torch.strided:
        return []
    if not isinstance(value, torch.Tensor | numpy.ndarray | numpy.generic):
        return [value] if isinstance(value, int | float) else []
    if len(flat := value.reshape(-1)) < 2:
        return [repr(flat.tolist())]
    padding: Any = flat == 0, flat == -100, flat == flat[-1], flat != flat
    return [value.shape, *(int(each.sum()) for each in padding)]

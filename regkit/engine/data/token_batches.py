"""Cuts the training data into steps and micro-batches by `trainer.batch_tokens`.

The steps' sizes follow from the sorted lengths, so every epoch has as many steps. Each epoch sorts
the samples by their lengths times a little noise, cuts them by those sizes, and shuffles the steps.
"""

import bisect
import functools
from typing import Any

import numpy

from regkit.components.permutation import Indices, noise, shuffled
from regkit.debug.hashing import fingerprint
from regkit.kinds.batch_layout import CutLayout, TokenLayout
from regkit.kinds.schema import TrainerConfig
from regkit.registry.errors import UserError
from regkit.runtime.seeding import derive

_SLACK, _NOISE_BITS = 16, 30
"""Samples change places if their lengths are within a 16th. That pads about 3%."""


def lengths_of(dataset: Any, label: str) -> Indices | None:
    if (given := getattr(dataset, "lengths", None)) is None or not hasattr(dataset, "__getitem__"):
        return None
    lengths = numpy.asarray(given)
    is_one_each = lengths.shape == (len(dataset),) and lengths.dtype.kind in "iuf"
    if not is_one_each or ((lengths < 0) | (lengths >= 2**28) | (lengths % 1 != 0)).any():
        raise UserError(
            f"trainer.batch_tokens needs the `lengths` of {label} to be whole numbers from 0 to "
            f"{2**28 - 1:,}, one for each of its {len(dataset):,} samples."
        )
    return numpy.maximum(lengths.astype(numpy.int64), 1)


def refuse_changing_epochs(dataset: Any) -> None:
    """Refuse a mixture that draws other samples, and so other lengths, for each epoch."""
    if vary := getattr(dataset, "vary_repeats", None):
        places = numpy.arange(len(dataset))
        epochs = (numpy.sort(vary(places, 0 * places + epoch, 0)) for epoch in range(3))
        if any((each != first).any() for first in [next(epochs)] for each in epochs):
            raise UserError(
                "data.train is a mixture whose epochs have other samples, so trainer.batch_tokens "
                "cannot cut them alike. Train for one epoch at most, or remove its weights."
            )


class TokenBatches:
    """The sampler under `trainer.batch_tokens`."""

    def __init__(self, dataset: Any, trainer: TrainerConfig, seed: int) -> None:
        assert trainer.batch_tokens
        if (lengths := lengths_of(dataset, "data.train")) is None or not len(lengths):
            raise UserError(
                "trainer.batch_tokens needs a data.train that has samples by index, and `lengths` "
                "with the length of each. Add that, or give trainer.batch_size instead."
            )
        self._lengths, self._seed, self._is_exact = lengths, seed, trainer.exact
        self._tokens, self._micro_tokens = trainer.batch_tokens, trainer.micro_batch_tokens
        self._refuse_too_long("batch_tokens", self._tokens)
        self._refuse_too_long("micro_batch_tokens", self._micro_tokens or self._tokens)
        self._bounds = _step_bounds(lengths, self._tokens)
        self.steps_per_epoch = len(self._bounds) - 1
        self.tokens_per_step = int(lengths.sum()) // self.steps_per_epoch
        self.fingerprint = fingerprint(lengths)
        self._epoch: tuple[int, Indices, Indices] | None = None

    def _refuse_too_long(self, key: str, budget: int) -> None:
        if count := int((self._lengths > budget).sum()):
            raise UserError(
                f"Sample {self._lengths.argmax()} of data.train has {self._lengths.max()} tokens, "
                f"and trainer.{key} is {budget}. In all, {count} are over it. Raise it to "
                f"{self._lengths.max()} or more, or shorten or drop those samples."
            )

    def usual_layout(self, processes: int, whole_batch: bool, needs_even: bool) -> TokenLayout:
        """Return the run's layout. With `needs_even`, all ranks need equally many micro-batches."""
        longest, fewest = int(self._lengths.max()), int(numpy.diff(self._bounds).min())
        layout = TokenLayout.of_tokens(
            self._tokens, self._micro_tokens, longest, processes, whole_batch, self._is_exact
        )
        if fewest < processes:
            fix = "Raise trainer.batch_tokens, or use" if self.steps_per_epoch > 1 else "Use"
            raise UserError(
                f"A step of trainer.batch_tokens={self._tokens} has only {fewest} samples, which "
                f"is not one for each of {processes} processes. {fix} fewer processes. For "
                "samples of one length, give trainer.batch_size instead."
            )
        if needs_even and processes > 1 and (self._micro_tokens or 2 * longest) < 2 * longest:
            raise UserError(
                "With trainer.sync_batchnorm, a micro-batch has to hold two of the longest "
                f"samples. Set trainer.micro_batch_tokens={2 * longest}."
            )
        return layout

    def indices(self, step: int) -> list[int]:
        """Return a step's samples, the longest first."""
        epoch, place = divmod(step, self.steps_per_epoch)
        if self._epoch is None or self._epoch[0] != epoch:
            self._epoch = epoch, *self._orders(epoch)
        _, samples, steps = self._epoch
        own = samples[self._bounds[steps[place]] : self._bounds[steps[place] + 1]]
        return list(own[numpy.argsort(-self._lengths[own], kind="stable")].tolist())

    def _orders(self, epoch: int) -> tuple[Indices, Indices]:
        seed, count = derive(self._seed, "token batches", epoch), self.steps_per_epoch
        factors = (_SLACK << _NOISE_BITS) + noise(len(self._lengths), _NOISE_BITS, seed)
        samples = numpy.argsort(-self._lengths * factors, kind="stable")
        return samples, shuffled(numpy.arange(count), count, seed)

    def longest_samples(self, count: int) -> list[int]:
        return list(numpy.argsort(-self._lengths, kind="stable")[:count].tolist())

    def trial_samples(self, count: int) -> list[int]:
        """Return samples of various lengths. Four of them fit a forward pass, if any do."""
        fitting = self._lengths <= (self._micro_tokens or self._tokens) // 4
        among = numpy.flatnonzero(fitting | (fitting.sum() < 4))
        return list(among[shuffled(numpy.arange(min(count, len(among))), len(among), 0)].tolist())

    def cut(self, indices: list[int], usual: TokenLayout) -> CutLayout:
        """Cut a step into micro-batches of about the same padded size."""
        lengths = self._lengths[indices].tolist()
        whole, sizes = len(lengths) * lengths[0], functools.partial(_sizes_within, lengths)
        needed = len(sizes(self._micro_tokens)) if self._micro_tokens else 1
        count = min(-(-needed // usual.ways) * usual.ways, len(lengths))
        budgets = range(lengths[0], whole + 1)
        parts = sizes(budgets[bisect.bisect(budgets, False, key=lambda b: len(sizes(b)) <= count)])
        while len(parts) < count:
            place = parts.index(largest := max(parts))
            parts[place : place + 1] = largest // 2, largest - largest // 2
        return CutLayout(len(lengths), max(parts), usual.processes, tuple(parts))


def _sizes_within(lengths: list[int], budget: int) -> list[int]:
    """Return the sizes of the fewest padded batches. `lengths` has the longest first."""
    sizes, start = [], 0
    while start < len(lengths):
        sizes.append(min(budget // lengths[start], len(lengths) - start))
        start += sizes[-1]
    return sizes


def _step_bounds(lengths: Indices, budget: int) -> Indices:
    """Return where each step begins among the sorted samples, and where the last one ends.

    With the noise, the sample at a place is at most a 16th longer than it is without.
    """
    values, counts = (each[::-1].tolist() for each in numpy.unique(lengths, return_counts=True))
    bounds, end = [0], 0
    for length, count in zip(values, counts, strict=True):
        size, end = budget // min(length + length // _SLACK, values[0]), end + count
        bounds += range(bounds[-1] + size, end + size, size)
    if bounds[-1] > end and len(bounds) > 2:  # so that the last is not left with a sample or two
        bounds[-2] = min(bounds[-2], (bounds[-3] + end) // 2)
    return numpy.array([*bounds[:-1], end])


def bounds_in_order(lengths: Indices, budget: int) -> list[int]:
    """Cut samples into padded batches as they come. One that is over the budget is alone."""
    bounds, longest = [0], 0
    for place, length in enumerate(lengths.tolist()):
        longest = max(longest, length)
        if (place + 1 - bounds[-1]) * longest > budget and place > bounds[-1]:
            bounds.append(place)
            longest = length
    return [*bounds, len(lengths)]

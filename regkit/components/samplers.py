"""Samplers: which samples a step holds, as a pure function of the seed and the step."""

from typing import Any

import numpy
from pydantic import PositiveInt

from regkit import UserError
from regkit.components.permutation import Indices, shuffled
from regkit.runtime.seeding import derive


class _InBlocks:
    """Computes many steps at once, as that costs little more than one."""

    def __init__(self, batch_size: int, steps_per_block: int | None = None) -> None:
        self.batch_size = batch_size
        self.steps_per_block = steps_per_block or max(1, 8192 // batch_size)
        self._block: tuple[int, list[list[int]]] = (-1, [])

    def indices(self, step: int) -> list[int]:
        number, offset = divmod(step, self.steps_per_block)
        if self._block[0] != number:
            size = self.steps_per_block * self.batch_size
            samples = self._samples(numpy.arange(number * size, (number + 1) * size), number)
            self._block = (number, samples.reshape(-1, self.batch_size).tolist())
        return self._block[1][offset]

    def _samples(self, positions: Indices, block: int) -> Indices:
        raise NotImplementedError


class Shuffle(_InBlocks):
    """Each epoch is a new permutation, and follows the last without a gap."""

    def __init__(self, size: int, batch_size: int, seed: int) -> None:
        super().__init__(batch_size)
        self.size, self.seed = size, seed

    def _samples(self, positions: Indices, block: int) -> Indices:
        return shuffled(positions, self.size, self.seed)


def _per_sample(dataset: Any, attribute: str, sampler: str) -> Any:
    values = getattr(dataset, attribute, None)
    if values is None and attribute == "labels":
        values = getattr(dataset, "targets", None)  # torchvision's name
    if values is None or numpy.shape(values) != (len(dataset),):
        raise UserError(
            f"The sampler '{sampler}' needs data.train to have `{attribute}`, with one value for "
            f"each of its {len(dataset)} samples. Add it, or set data.sampler.attribute."
        )
    return numpy.asarray(values)


class Balanced(_InBlocks):
    """Classes take turns, so each is drawn equally often. It reads the dataset's `labels`."""

    def __init__(self, dataset: Any, batch_size: int, seed: int, attribute: str = "labels") -> None:
        super().__init__(batch_size)
        self.seed = seed
        labels = _per_sample(dataset, attribute, "balanced")
        _, counts = numpy.unique(labels, return_counts=True)
        self.members = numpy.split(numpy.argsort(labels, kind="stable"), counts.cumsum()[:-1])

    def _samples(self, positions: Indices, block: int) -> Indices:
        classes = shuffled(positions, len(self.members), self.seed)
        samples = numpy.empty_like(positions)
        for label in numpy.unique(classes).tolist():
            members, chosen = self.members[label], classes == label
            turns = positions[chosen] // len(self.members)
            samples[chosen] = members[shuffled(turns, len(members), derive(self.seed, label))]
        return samples


class Bucketed(_InBlocks):
    """Steps hold samples of like length, for less padding. It reads the dataset's `lengths`.

    The shuffled samples of `pool` steps are sorted and cut into steps, which come in random order.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        seed: int,
        pool: PositiveInt = 50,
        attribute: str = "lengths",
    ) -> None:
        super().__init__(batch_size, max(1, min(pool, len(dataset) // batch_size)))
        self.seed = seed
        self.lengths = _per_sample(dataset, attribute, "bucketed")

    def _samples(self, positions: Indices, block: int) -> Indices:
        pool = shuffled(positions, len(self.lengths), self.seed)
        steps = pool[numpy.argsort(self.lengths[pool], kind="stable")].reshape(-1, self.batch_size)
        order = shuffled(numpy.arange(len(steps)), len(steps), derive(self.seed, block))
        return steps[order]

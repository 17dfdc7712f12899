"""Samplers: which samples a step holds, as a pure function of the seed and the step."""

from typing import Any

import numpy
from pydantic import PositiveInt

from regkit import UserError
from regkit.components.permutation import Indices, shuffled
from regkit.seeds import derive


class _InBlocks:
    """Computes many steps at once, as that costs little more than one."""

    def __init__(
        self, dataset: Any, batch_size: int, seed: int, steps_per_block: int | None = None
    ) -> None:
        self.batch_size, self.seed = batch_size, seed
        self._vary_repeats = getattr(dataset, "vary_repeats", None)
        self.steps_per_block = steps_per_block or max(1, 8192 // batch_size)
        self._block: tuple[int, list[list[int]]] = (-1, [])

    def indices(self, step: int) -> list[int]:
        number, steps = self._block_of(step)
        if self._block[0] != number:
            positions = numpy.arange(steps.start * self.batch_size, steps.stop * self.batch_size)
            samples = self._samples(positions, number)
            self._block = (number, samples.reshape(-1, self.batch_size).tolist())
        return self._block[1][step - steps.start]

    def _block_of(self, step: int) -> tuple[int, range]:
        """Return the number of the block that has this step, and the block's steps."""
        number = step // self.steps_per_block
        return number, range(number * self.steps_per_block, (number + 1) * self.steps_per_block)

    def _samples(self, positions: Indices, block: int) -> Indices:
        raise NotImplementedError

    def _draw(
        self, positions: Indices, size: int, seed: int, among: Indices | None = None
    ) -> Indices:
        """Return the samples at `positions` of endless epochs over `among`, or else range(size)."""
        samples = shuffled(positions, size, seed)
        samples = samples if among is None else among[samples]
        if self._vary_repeats is None:
            return samples
        return self._vary_repeats(samples, positions // size, derive(seed, "repeats"), among)  # type: ignore[no-any-return]


class Shuffle(_InBlocks):
    """Each epoch is a new permutation, and follows the last without a gap."""

    def __init__(self, size: int, batch_size: int, seed: int, dataset: Any = None) -> None:
        super().__init__(dataset, batch_size, seed)
        self.size = size

    def _samples(self, positions: Indices, block: int) -> Indices:
        return self._draw(positions, self.size, self.seed)


class InOrder:
    """Each row of a batch has the sample after the one that it had in the step before.

    The rows start evenly spread over the dataset, and go on from its last sample to its first.
    """

    def __init__(self, dataset: Any, batch_size: int) -> None:
        context, stride = (getattr(dataset, name, None) for name in ("context", "stride"))
        if isinstance(context, int) and isinstance(stride, int) and stride != context:
            raise UserError(
                "The sampler 'in-order' needs windows that follow one another. Those of data.train "
                f"are {context} long and {stride} apart. Use `text` with stride: {context}."
            )
        self.size = len(dataset)
        self.starts = [row * self.size // batch_size for row in range(batch_size)]

    def indices(self, step: int) -> list[int]:
        return [(start + step) % self.size for start in self.starts]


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
        super().__init__(dataset, batch_size, seed)
        labels = _per_sample(dataset, attribute, "balanced")
        _, counts = numpy.unique(labels, return_counts=True)
        self.members = numpy.split(numpy.argsort(labels, kind="stable"), counts.cumsum()[:-1])

    def _samples(self, positions: Indices, block: int) -> Indices:
        classes = shuffled(positions, len(self.members), self.seed)
        samples = numpy.empty_like(positions)
        for label in numpy.unique(classes).tolist():
            members, chosen = self.members[label], classes == label
            turns = positions[chosen] // len(self.members)
            samples[chosen] = self._draw(turns, len(members), derive(self.seed, label), members)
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
        super().__init__(dataset, batch_size, seed, max(1, min(pool, len(dataset) // batch_size)))
        self.lengths = _per_sample(dataset, attribute, "bucketed")

    def _block_of(self, step: int) -> tuple[int, range]:
        # A pool ends with its epoch, or a run of whole epochs would miss some of its samples.
        size, pool = len(self.lengths), self.steps_per_block
        epoch = step * self.batch_size // size
        first, end = (-(-each * size // self.batch_size) for each in (epoch, epoch + 1))
        start = step - (step - first) % pool
        return start // pool + epoch, range(start, min(start + pool, end))

    def _samples(self, positions: Indices, block: int) -> Indices:
        pool = self._draw(positions, len(self.lengths), self.seed)
        steps = self._by_length(pool.reshape(-1, self.batch_size))
        order = shuffled(numpy.arange(len(steps)), len(steps), derive(self.seed, block))
        return steps[order]

    def _by_length(self, steps: Indices) -> Indices:
        """Regroup the steps' samples by length, without putting more duplicates into a step.

        A pool that spans two epochs, or a mixture's, has duplicates, which a sort would pair.
        """
        pool = steps.ravel()
        by_sample = numpy.argsort(pool, kind="stable")
        copy = numpy.empty_like(pool)
        copy[by_sample] = numpy.arange(len(pool)) - pool[by_sample].searchsorted(pool[by_sample])
        result = pool[numpy.lexsort((self.lengths[pool], copy))].reshape(steps.shape)
        after, before = _repeats(result), _repeats(steps)
        if after.sum() <= before.sum() and after.max() <= before.max():
            return result
        return numpy.concatenate([self._by_length(half) for half in numpy.array_split(steps, 2)])


def _repeats(steps: Indices) -> Indices:
    return (numpy.diff(numpy.sort(steps)) == 0).sum(1)  # type: ignore[no-any-return]

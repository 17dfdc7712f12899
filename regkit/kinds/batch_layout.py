"""How a step's samples are split into micro-batches and assigned to the ranks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from regkit.registry.errors import UserError

NO_CONTEXT = (
    "trainer.tokens needs a data.train whose samples all have `context` tokens, such as `tokens` "
    "or `text`. Give trainer.steps or trainer.epochs instead."
)


@dataclass(frozen=True)
class BatchLayout:
    batch_size: int
    micro_batch_size: int
    processes: int

    @classmethod
    def of(
        cls,
        batch: int,
        micro: int | None,
        processes: int,
        whole_batch: bool = False,
        exact: bool = False,
    ) -> "BatchLayout":
        if micro is not None and batch % micro:
            raise UserError(
                f"batch_size {batch} cannot be cut into micro-batches of {micro}. "
                f"Sizes that fit: {_divisors(batch)}."
            )
        if exact:
            return cls._exact(batch, micro, processes)
        if batch % processes:
            raise UserError(
                f"batch_size {batch} cannot be dealt evenly to {processes} processes. Make it a "
                f"multiple of {processes}, or use one of these process counts: {_divisors(batch)}."
            )
        share = batch // processes
        if micro is not None and share % micro:
            raise UserError(
                f"batch_size {batch} makes {batch // micro} micro-batches of {micro}, which cannot "
                f"be dealt evenly to {processes} processes. Process counts that fit: "
                f"{_divisors(batch // micro)}. Micro-batch sizes that fit: {_divisors(share)}."
            )
        if whole_batch and micro not in (None, share):
            raise UserError(
                f"The task needs its whole batch at once (whole_batch = True), but {share} samples "
                f"a process in micro-batches of {micro} would accumulate. "
                f"Remove micro_batch_size, or set it to {share}."
            )
        return cls(batch, micro or share, processes)

    @classmethod
    def _exact(cls, batch: int, micro: int | None, processes: int) -> "BatchLayout":
        """Return a `trainer.exact` layout, in which ranks may get unequal micro-batch counts."""
        if micro is not None and processes <= batch // micro:
            return cls(batch, micro, processes)
        if processes > batch:
            raise UserError(f"batch_size {batch} has no sample for each of {processes} processes.")
        wanted = processes if micro else min(batch, max(processes, 4))
        fitting = next(n for n in range(batch // wanted, 0, -1) if batch % n == 0)
        cause = "trainer.exact needs micro_batch_size, as the micro-batches decide the result."
        if micro:
            cause = (
                f"{processes} processes need a micro-batch each, and a step has {batch // micro}."
            )
        raise UserError(
            f"{cause} With trainer.micro_batch_size={fitting}, it runs on up to "
            f"{batch // fitting} processes."
        )

    def __str__(self) -> str:
        cut = f"{self.count} micro-batches of {self.micro_batch_size}"
        cut += f" over {self.processes} processes" if self.processes > 1 else ""
        return f"{self.batch_size} samples" + (f" ({cut})" if self.count > 1 else "")

    @property
    def count(self) -> int:
        """Micro-batches in a step, over all ranks."""
        return self.batch_size // self.micro_batch_size

    def positions(self, rank: int) -> range:
        """Return a rank's micro-batch positions, consecutive so that a gather keeps the order."""
        count, ranks = self.count, self.processes
        return range(rank * count // ranks, (rank + 1) * count // ranks)

    def rank_of(self, position: int) -> int:
        return ((position + 1) * self.processes - 1) // self.count

    def part(self, position: int) -> slice:
        """Return where a micro-batch lies among the step's samples."""
        return slice(position * self.micro_batch_size, (position + 1) * self.micro_batch_size)

    def samples_in(self, first: int, last: int) -> int:
        """Count the samples of the micro-batches from one position to another."""
        return (last + 1 - first) * self.micro_batch_size


@dataclass(frozen=True)
class TokenLayout(BatchLayout):
    """A run under `trainer.batch_tokens`. Its sizes are those of a step of the longest samples.

    Its `count` is above its `processes` if any step may accumulate.
    """

    tokens: int
    micro_tokens: int | None
    longest: int
    ways: int
    """A step's micro-batch count is a multiple of this, if the step has enough samples."""

    @classmethod
    def of_tokens(
        cls,
        tokens: int,
        micro: int | None,
        longest: int,
        processes: int,
        whole_batch: bool = False,
        exact: bool = False,
    ) -> "TokenLayout":
        ways = max(1, tokens // (micro or tokens)) if exact else processes
        if exact and not (micro and processes <= ways):
            wanted = processes if micro else max(processes, 4)
            raise UserError(
                "trainer.exact needs micro_batch_tokens that leave each process a micro-batch. "
                f"With trainer.micro_batch_tokens={tokens // wanted}, it runs on up to {wanted}."
            )
        if whole_batch and micro:
            raise UserError(
                "The task needs its whole batch at once (whole_batch = True), and may not "
                "accumulate. Remove micro_batch_tokens."
            )
        size = max(1, min(micro or tokens // processes, tokens) // longest)
        count = max(-(-tokens // micro), ways + 1) if micro and micro < tokens else ways
        return cls(size * count, size, processes, tokens, micro, longest, ways)

    def __str__(self) -> str:
        cut = [f"in micro-batches of {self.micro_tokens:,}"] if self.micro_tokens else []
        cut += [f"over {self.processes} processes"] * (self.processes > 1)
        return f"up to {self.tokens:,} tokens" + f" ({' '.join(cut)})" * bool(cut)


@dataclass(frozen=True)
class CutLayout(BatchLayout):
    """The layout of one step under `trainer.batch_tokens`."""

    sizes: tuple[int, ...]

    @property
    def count(self) -> int:
        return len(self.sizes)

    def part(self, position: int) -> slice:
        start = sum(self.sizes[:position])
        return slice(start, start + self.sizes[position])

    def samples_in(self, first: int, last: int) -> int:
        return sum(self.sizes[first : last + 1])


def stride_of(trainer: Mapping[str, Any]) -> int:
    """Return how far a step moves the position in the data, given the trainer's keys.

    That position counts samples or, under `batch_tokens`, steps.
    """
    return 1 if trainer.get("batch_tokens") else int(trainer["batch_size"])


def steps_in(epochs: float, length: int, batch_size: int) -> int:
    """Return the steps in this many epochs, rounded up so that no sample is left out."""
    return math.ceil(Fraction(str(epochs)) * length / batch_size)


def steps_for_tokens(tokens: int, context: int, batch_size: int) -> int:
    return -(-tokens // (context * batch_size))


def _divisors(number: int) -> str:
    small = [each for each in range(1, min(number, 1024) + 1) if number % each == 0]
    return ", ".join(map(str, small[-12:]))

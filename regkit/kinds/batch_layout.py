"""How a step's samples are cut into micro-batches and dealt to the ranks."""

import math
from dataclasses import dataclass
from fractions import Fraction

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
        """The micro-batches need not divide evenly among the processes."""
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
        """Consecutive, so that gathering the ranks' samples gives the step's own order."""
        count, ranks = self.count, self.processes
        return range(rank * count // ranks, (rank + 1) * count // ranks)

    def rank_of(self, position: int) -> int:
        return ((position + 1) * self.processes - 1) // self.count


def steps_in(epochs: float, length: int, batch_size: int) -> int:
    """Rounded up, so that no sample is left out."""
    return math.ceil(Fraction(str(epochs)) * length / batch_size)


def steps_for_tokens(tokens: int, context: int, batch_size: int) -> int:
    return -(-tokens // (context * batch_size))


def _divisors(number: int) -> str:
    small = [each for each in range(1, min(number, 1024) + 1) if number % each == 0]
    return ", ".join(map(str, small[-12:]))

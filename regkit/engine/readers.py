"""Readers of datasets that can be indexed. `read(n)` depends on nothing but n."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from regkit.engine.fetching import Fetcher, Loaded
from regkit.kinds.split import Split
from regkit.registry.errors import UserError


class Reader(Protocol):
    def read(self, number: int) -> Loaded | None:
        """None at the end. Numbers come in rising order, and may skip."""


class StepReader:
    def __init__(self, fetcher: Fetcher, sampler: Any, split: Split, rank: int) -> None:
        self.fetcher, self.sampler, self.split = fetcher, sampler, split
        self.positions = split.positions(rank)

    def indices(self, number: int) -> Sequence[int]:
        indices = self.sampler.indices(number)
        indices = indices.tolist() if hasattr(indices, "tolist") else list(indices)
        if len(indices) != self.split.batch_size:
            raise UserError(
                f"The sampler gave {len(indices)} samples for a step, and trainer.batch_size is "
                f"{self.split.batch_size}. A constructor argument named batch_size receives it."
            )
        return indices

    def read(self, number: int) -> Loaded:
        indices, size = self.indices(number), self.split.micro_batch_size
        batches = []
        for position in self.positions:
            self.fetcher.seed(number, position)
            batches.append(self.fetcher.batch(indices[position * size : (position + 1) * size]))
        return Loaded(batches, size)


@dataclass(frozen=True)
class EvalDeal:
    """Cuts an evaluation into chunks. Each sample goes to one rank, and nothing is padded."""

    chunk_size: int
    limit: int | None
    rank: int
    ranks: int
    together: bool
    """Every rank has a share of each chunk. Otherwise they take turns."""

    @property
    def first_and_stride(self) -> tuple[int, int]:
        return (0, 1) if self.together else (self.rank, self.ranks)

    def chunk(self, number: int, length: int | None = None) -> range:
        ends = ((number + 1) * self.chunk_size, length, self.limit)
        return range(number * self.chunk_size, min(end for end in ends if end is not None))

    def share(self, number: int, chunk: Sequence[Any]) -> tuple[Sequence[Any], Loaded]:
        """This rank's part of a chunk, and the record to put its batch in."""
        alone = self.together and len(chunk) < self.ranks
        if alone:
            chunk = () if self.rank else chunk
        elif self.together:
            start, stop = (len(chunk) * rank // self.ranks for rank in (self.rank, self.rank + 1))
            chunk = chunk[start:stop]
        key = (number, self.rank) if self.together else (number,)
        return chunk, Loaded([], len(chunk), key, alone)


class EvalReader:
    def __init__(self, fetcher: Fetcher, deal: EvalDeal) -> None:
        self.fetcher, self.deal = fetcher, deal

    def read(self, number: int) -> Loaded | None:
        chunk = self.deal.chunk(number, len(self.fetcher.dataset))
        indices, loaded = self.deal.share(number, chunk)
        if not indices:
            return None
        self.fetcher.seed(*loaded.key)
        loaded.batches.append(self.fetcher.batch(indices))
        return loaded

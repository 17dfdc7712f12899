"""The training data as the loop sees it: the next step's micro-batches, and a position."""

from collections.abc import Generator, Sequence
from typing import Any

from regkit.engine.data.fetching import Fetcher, Loaded, StepReader, is_stream
from regkit.engine.data.streams import StepStream, check_ranks_agree, splits_by_rank
from regkit.engine.data.workers import read_ahead
from regkit.kinds.batch_layout import BatchLayout
from regkit.kinds.logged import log
from regkit.registry.errors import UserError
from regkit.runtime import collectives, world


def length_of(dataset: Any) -> int | None:
    return len(dataset) if hasattr(dataset, "__len__") else None


class TrainLoader:
    def __init__(self, fetcher: Fetcher, sampler: Any, layout: BatchLayout) -> None:
        self.fetcher, self.layout = fetcher, layout
        self.length = length_of(fetcher.dataset)
        rank = world.current().rank
        self._reader = (
            StepStream(fetcher, layout, rank)
            if is_stream(fetcher.dataset)
            else StepReader(fetcher, sampler, layout, rank)
        )
        self._items: Generator[Loaded, None, None] | None = None
        self._stream_state: Any = None
        self._compared = layout.processes == 1 or not is_stream(fetcher.dataset)

    def indices(self, steps_before: int) -> Sequence[int]:
        return self._reader.indices(steps_before)

    def start(self, steps: range, workers: int, pin: bool) -> None:
        if steps and steps.start and isinstance(self._reader, StepStream):
            self._reader.resume(steps.start, self._stream_state)
        self._items = read_ahead(self._reader, steps, workers, pin)

    def next(self) -> Loaded:
        assert self._items is not None
        loaded = next(self._items)
        self._stream_state = loaded.stream_state
        for name, value in loaded.logged:
            log(name, value)
        if not self._compared:
            check_ranks_agree(self.fetcher, collectives.gather(loaded.first_sample))
            self._compared = True
        return loaded

    def close(self) -> None:
        if self._items is not None:
            self._items.close()

    def state_dict(self) -> dict[str, Any]:
        return {"length": self.length, "stream": self._stream_state, "ranks": self.layout.processes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["length"] != self.length:
            raise UserError(
                f"data.train had {state['length']} samples when the checkpoint was written and has "
                f"{self.length} now, so every step would hold other samples. "
                "Restore the data, or start a new run."
            )
        if splits_by_rank(self.fetcher.dataset) and state["ranks"] != self.layout.processes:
            raise UserError(
                f"data.train splits itself by rank, so it has to resume on {state['ranks']} "
                f"processes, not {self.layout.processes}."
            )
        self._stream_state = state["stream"]

"""The training data as the loop sees it: the next step's micro-batches, and a position."""

from collections.abc import Generator, Sequence
from typing import Any

from regkit.engine.data.fetching import Fetcher, Loaded, StepReader, is_stream, length_of
from regkit.engine.data.streams import StepStream, check_ranks_agree, splits_by_rank
from regkit.engine.data.workers import read_ahead
from regkit.engine.settings import RunSettings
from regkit.kinds.logged import log
from regkit.registry.errors import UserError
from regkit.runtime import collectives, world


class TrainLoader:
    """Without a `fetcher`, for a job that has no training data, each micro-batch is None."""

    def __init__(self, settings: RunSettings, fetcher: Fetcher | None, sampler: Any) -> None:
        layout, rank = settings.layout, world.current().rank
        self._settings, self._dataset = settings, fetcher and fetcher.dataset
        self.has_data, self.length = fetcher is not None, length_of(self._dataset)
        self.positions = layout.positions(rank)
        """Which of a step's micro-batches are this rank's."""
        self._reader: StepReader | StepStream | None = None
        if fetcher and is_stream(fetcher.dataset):
            self._reader = StepStream(fetcher, layout, rank)
        elif fetcher:
            self._reader = StepReader(fetcher, sampler, layout, rank)
        self._items: Generator[Loaded, None, None] | None = None
        self._step = 0
        self._batches: list[Any] = [None] * len(self.positions)
        self._stream_state: Any = None

    @property
    def tokenizer(self) -> Any:
        return getattr(self._dataset, "tokenizer", None)

    def start(self, steps_done: int) -> None:
        steps = range(steps_done, self._settings.total_steps)
        if steps and steps_done and isinstance(self._reader, StepStream):
            self._reader.resume(steps_done, self._stream_state)
        if self._reader:
            self._items = read_ahead(self._reader, steps, self._settings)

    def indices(self, step: int) -> Sequence[int]:
        return self._reader.indices(step - 1) if self._reader and step else ()

    def micro_batches(self, step: int) -> list[Any]:
        """Ask for the steps in order. Asking for one again gives the same batches."""
        if self._items is None or step == self._step:
            return self._batches
        loaded = next(self._items)
        for name, value in loaded.logged:
            log(name, value)
        if not self._step and isinstance(self._reader, StepStream):
            check_ranks_agree(self._reader.fetcher, collectives.gather(loaded.first_sample))
        self._step, self._batches, self._stream_state = step, loaded.batches, loaded.stream_state
        return self._batches

    def close(self) -> None:
        if self._items is not None:
            self._items.close()

    def state_dict(self) -> dict[str, Any]:
        ranks = self._settings.layout.processes
        return {"length": self.length, "stream": self._stream_state, "ranks": ranks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        ranks = self._settings.layout.processes
        if state["length"] != self.length:
            raise UserError(
                f"data.train had {state['length']} samples when the checkpoint was written and has "
                f"{self.length} now, so every step would hold other samples. "
                "Restore the data, or start a new run."
            )
        if splits_by_rank(self._dataset) and state["ranks"] != ranks:
            raise UserError(
                f"data.train splits itself by rank, so it has to resume on {state['ranks']} "
                f"processes, not {ranks}."
            )
        self._stream_state = state["stream"]

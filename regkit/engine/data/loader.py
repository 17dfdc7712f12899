"""The training data as the loop sees it: the next step's micro-batches, and a position."""

import logging
from collections.abc import Generator, Sequence
from contextlib import nullcontext
from typing import Any

from regkit.engine.data import streams
from regkit.engine.data.fetching import Fetcher, Loaded, StepReader, declares, is_stream, length_of
from regkit.engine.data.streams import Position, StepStream
from regkit.engine.data.watching import Watch
from regkit.engine.data.workers import read_ahead, start_method
from regkit.engine.settings import RunSettings
from regkit.kinds.batch_layout import TokenLayout
from regkit.kinds.logged import log, of_batch
from regkit.registry.errors import UserError
from regkit.runs import migrations
from regkit.runtime import collectives, world

_log = logging.getLogger(__name__)
_HOW_TO_EDIT = "Have the stream itself read regkit.progress(), or give it state_dict."


class TrainLoader:
    """Loads each step's micro-batches. For a job without training data, each is None."""

    def __init__(self, settings: RunSettings, fetcher: Fetcher | None, sampler: Any) -> None:
        layout, rank = settings.layout, world.current().rank
        self._settings, self.sampler = settings, sampler
        self._dataset = fetcher and fetcher.dataset
        self._workers, self._offset = settings.trainer.workers, settings.timeline.data_offset
        self.has_data, self.length = fetcher is not None, length_of(self._dataset)
        self.layout, self.positions = layout, layout.positions(rank)
        """How the step is cut, and which of its micro-batches are this rank's."""
        self._lengths = sampler.fingerprint if isinstance(layout, TokenLayout) else None
        self._reader: StepReader | StepStream | None = None
        self._stream: StepStream | None = None
        if fetcher and is_stream(fetcher.dataset):
            self._reader = self._stream = StepStream(fetcher, layout, rank, self._workers)
        elif fetcher:
            self._reader = StepReader(fetcher, sampler, layout, rank)
        self._items: Generator[Loaded, None, None] | None = None
        self._step = 0
        self._batches: list[Any] = [None] * len(self.positions)
        self._stream_positions: dict[int, Position] = {}
        self._old_stream_state: Any = None
        self._watches: list[Watch] = []
        self._has_warned, self._edit = rank > 0, ""
        self._check_sampler_length()

    def _check_sampler_length(self) -> None:
        line, length = self._settings.timeline, length_of(self.sampler)
        if line.counts_epochs and length is not None and self.length:
            whole_steps = self.length // line.batch_size
            if length not in (self.length, line.steps_per_epoch, whole_steps):
                raise UserError(
                    f"data.sampler has a length of {length:,}, and an epoch is the {self.length:,} "
                    "samples of data.train. Give the length of the run in trainer.steps."
                )

    @property
    def tokenizer(self) -> Any:
        return getattr(self._dataset, "tokenizer", None)

    def start(self, steps_done: int) -> None:
        if not self._stream or not 0 < steps_done < self._settings.total_steps:
            return
        batches_read = steps_done + self._offset
        # A checkpoint without fingerprints, or a fork that has changed the batches.
        if not self._stream_positions and batches_read and self._stream.shares == 1:
            self._stream_positions[0] = Position(
                number=batches_read - 1,
                before=None,
                after=self._old_stream_state,
                mark=None,
                micro_batch_size=0,
                total_steps=self._settings.total_steps,
            )
        self._stream.saved = dict(self._stream_positions)
        if not self._workers:
            edits = self._stream.fetcher.edits
            with edits.seeking() if edits else nullcontext():
                self._stream.start(batches_read)  # before a hook may edit what this restores

    def begin(self, step: int) -> None:
        """Compute the step's layout, which under a token budget differs from step to step."""
        if self._lengths:
            self.layout = self.sampler.cut(self.indices(step), self._settings.layout)
            self.positions = self.layout.positions(world.current().rank)

    def indices(self, step: int) -> Sequence[int]:
        number = step - 1 + self._offset
        return self._reader.indices(number) if self._reader and number >= 0 else ()

    def micro_batches(self, step: int) -> list[Any]:
        """Return a step's micro-batches. Ask in order; asking again gives the same batches."""
        if self._reader is None or step == self._step:
            return self._batches
        if self._watches and (edited := self._edited()):
            self._edit = edited[0]
            if self._workers:
                self._stop_stale_workers(edited[0])
            elif self._stream and self._stream.initial_state is None and not self._has_warned:
                self._has_warned = True
                _log.warning(
                    f"{edited[0]} has been changed. A resume reads this stream again with that "
                    "change from its start, and is refused if it then gets other samples. "
                    f"{_HOW_TO_EDIT}"
                )
        if self._items is None:
            self._items = self._read_from(step, self._reader)
        is_exact = self._settings.trainer.exact
        with of_batch(step, 0, self.positions[-1]) if is_exact else nullcontext():
            loaded = next(self._items)
            for name, value in loaded.logged:
                log(name, value)
        if self._stream:
            self._check_stream(self._stream, loaded)
        self._step, self._batches = step, loaded.batches
        return self._batches

    def _read_from(self, step: int, reader: Any) -> Generator[Loaded, None, None]:
        parts = {"data.train": self._dataset, "data.sampler": self.sampler}
        if self._workers or self._stream:
            self._watches = [Watch(name, part) for name, part in parts.items()]
        steps = range(step - 1 + self._offset, self._settings.total_steps + self._offset)
        may_split = declares(self._dataset, "splits_by_worker")
        return read_ahead(reader, steps, self._workers, self._settings.device, may_split)

    def _edited(self) -> list[str]:
        """Return the paths that this process has changed in the data since workers copied it."""
        dataset, *others = self._watches
        own = dataset.changes(with_caches=not self._stream)
        return own + [path for each in others for path in each.changes(with_caches=False)]

    def _stop_stale_workers(self, path: str) -> None:
        if self._stream:
            raise UserError(
                f"{path} has been changed, and the loader workers, which read ahead on copies of "
                "the stream, would not see that. Use trainer.workers=0."
            )
        on_class = (name for each in self._watches for name in each.class_changes())
        if start_method() != "fork" and (changed := next(on_class, None)):
            raise UserError(
                f"{changed} has been changed on its class, and loader workers that start by "
                f"{start_method()} import the class anew. Set it on the object, or use "
                "trainer.workers=0."
            )
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                f"{path} has been changed, so the loader workers are started again to see it. "
                "If that happens in most steps, trainer.workers=0 is faster."
            )
        self.close()

    def _check_stream(self, stream: StepStream, loaded: Loaded) -> None:
        share = loaded.position["number"] % stream.shares
        if not self._step:
            streams.check_ranks_agree(stream.fetcher, collectives.gather(loaded.first_sample))
        else:
            recorded = self._stream_positions.get(share, {}).get("mark")  # type: ignore[call-overload]
            streams.check_workers_agree(stream.fetcher, [loaded.previous_mark, recorded])
        if loaded.has_diverged:
            fix = f"{streams.HOW_TO_SEED} If its files have changed, restore them."
            if edit := self._stream_positions[share].get("edit"):
                fix = f"The run had changed {edit}. {_HOW_TO_EDIT}"
            raise UserError(
                "data.train yields other samples than it did before the checkpoint, so going on "
                f"would lose some and repeat others. {fix} To go on regardless, set "
                "unrepeatable = True on it, and resume with --current-code."
            )
        self._stream_positions[share] = loaded.position
        if not self._workers:
            self._watches[0].refresh()  # what the stream itself has changed is no edit
            if self._edit and stream.initial_state is None:
                loaded.position["edit"] = self._edit
            elif self._edit:
                loaded.position["mark"] = None  # a resume cannot read this step as it was

    def close(self) -> None:
        items, self._items = self._items, None
        if items is not None:
            items.close()

    def state_dict(self) -> dict[str, Any]:
        state = {"length": self.length, "ranks": self._settings.layout.processes}
        state |= {"lengths": self._lengths} if self._lengths else {}
        shares = self._stream.shares if self._stream else 1
        return state | {"positions": self._stream_positions, "shares": shares}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = migrations.loader_state(state)
        ranks, shares = self._settings.layout.processes, state["shares"]
        if state["length"] != self.length:
            raise UserError(
                f"data.train had {state['length']} samples when the checkpoint was written and has "
                f"{self.length} now, so every step would hold other samples. "
                "Restore the data, or start a new run."
            )
        if self._lengths and state.get("lengths", self._lengths) != self._lengths:
            raise UserError(
                "The `lengths` of data.train have changed since the checkpoint was written, so "
                "every step would hold other samples. Restore the data, or start a new run."
            )
        if declares(self._dataset, "splits_by_rank") and state["ranks"] != ranks:
            raise UserError(
                f"data.train splits itself by rank, so it has to resume on {state['ranks']} "
                f"processes, not {ranks}."
            )
        if self._stream and self._stream.shares != shares:
            raise UserError(
                f"data.train splits itself by worker, so it has to resume with "
                f"trainer.workers={shares}, not {self._workers}."
            )
        self._stream_positions = state["positions"]
        self._old_stream_state = state["stream"]

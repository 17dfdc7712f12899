"""Writes a checkpoint in the background, once the loop has waited for a copy in host memory."""

import functools
import importlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch.distributed as distributed
from torch import Tensor

from regkit.engine.progress import Progress
from regkit.engine.settings import RunSettings
from regkit.runs import checkpoints, metrics
from regkit.runs.durable import sync, writing
from regkit.runs.folder import record_of
from regkit.runs.run_json import RunJson
from regkit.runtime import group, world
from regkit.weights.buffers import BufferPool
from regkit.weights.packing import Packed


class PlainWriter:
    """Rank 0 writes one safetensors file for each of a checkpoint's parts. One write at a time."""

    def __init__(self, settings: RunSettings) -> None:
        self._run, self._keep_last = settings.run, settings.trainer.keep_last
        self._is_main = world.current().rank == 0
        self._pools: dict[str, BufferPool] = defaultdict(BufferPool)
        self._error: BaseException | None = None
        self._thread: threading.Thread | None = None
        self._time_limit = world.seconds_of_warning() if self._is_main else None

    def reserve(self, files: dict[str, Packed]) -> None:
        """Allocate memory for a copy of these files in the background, so that no save waits."""
        self.wait()
        for name, packed in files.items():
            self._pools[name].reserve(self._to_copy(packed))
        self._in_background(self._touch_memory)

    def _touch_memory(self) -> None:
        for pool in self._pools.values():
            pool.touch()

    def _to_copy(self, packed: Packed) -> dict[str, Tensor]:
        return {} if packed.is_sharded or not self._is_main else packed.tensors

    def start(self, progress: Progress, files: dict[str, Packed], began: float) -> None:
        """Copy the files, and write them in the background. `began` is when the loop stopped."""
        self.wait()
        checksums: dict[Path, str] = {}
        with ExitStack() as stack:
            partial = None
            if self._is_main:
                creating = checkpoints.creating(self._folder(progress), checksums)
                partial = stack.enter_context(creating)
            if any(each.is_sharded for each in files.values()):  # now, as no rank can hold a copy
                for name, packed in files.items():
                    packed.write(partial and partial / name)  # hashing would hold up the loop
                files = {}
            if partial is None:
                return
            copies = {name: packed.copied(self._pools[name]) for name, packed in files.items()}
            rest = stack.pop_all()

        def write() -> None:
            with rest:
                for name, packed in copies.items():
                    packed.write(partial / name, checksums)
                self._add_last_row(partial, progress.step)

        self._in_background(functools.partial(self._write, write, progress, began))

    def _folder(self, progress: Progress) -> Path:
        return checkpoints.folder_for(self._run.checkpoints_dir, progress.step)

    def _add_last_row(self, partial: Path, step: int) -> None:
        if self._run.metrics_file.exists():
            with writing(self._run.metrics_file):
                sync(self._run.metrics_file)  # a resume from here will not write them again
        if last_row := metrics.last_row_before(self._run.metrics_file, step):
            (partial / checkpoints.LAST_ROW).write_bytes(last_row)

    def _write(self, write_folder: Callable[[], None], progress: Progress, began: float) -> None:
        write_folder()
        if not self._is_main:
            return
        step, seconds = progress.step, time.monotonic() - began
        RunJson(self._run.dir).set_checkpoint(step, progress.best)
        self.prune(progress)
        if self._time_limit and seconds > self._time_limit / 2:
            logging.getLogger(__name__).warning(
                f"A checkpoint takes {seconds:.0f} s, and SLURM warns {self._time_limit} s before "
                "the time limit, so the steps since the last one may be lost there. Raise "
                "launcher.warning."
            )
            self._time_limit = None

    def prune(self, progress: Progress) -> None:
        kept = (*progress.kept_steps(), *record_of(self._run).kept)
        checkpoints.prune(self._run.checkpoints_dir, self._keep_last, kept)

    def _in_background(self, work: Callable[[], Any]) -> None:
        self._thread = threading.Thread(target=self._do, args=(work,), daemon=True)
        self._thread.start()

    def _do(self, work: Callable[[], Any]) -> None:
        try:
            work()
        except BaseException as error:
            self._error = error

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        error, self._error, self._thread = self._error, None, None
        if error is not None:
            raise error

    def raise_if_failed(self) -> None:
        if self._error is not None:
            self.wait()


class ShardedWriter(PlainWriter):
    """Each rank writes its own part. Rank 0 names the folder once all have sent their checksums."""

    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        # Only now, as torch.distributed.checkpoint is slow to import.
        self._shards = importlib.import_module("regkit.weights.shard_writing")
        self._group = group.for_checkpoints() if world.current().size > 1 else None

    def _to_copy(self, packed: Packed) -> dict[str, Tensor]:
        return {name: piece.rows for name, piece in self._shards.own_pieces(packed).items()}

    def start(self, progress: Progress, files: dict[str, Packed], began: float) -> None:
        self.wait()
        folder, copies = self._folder(progress), {}
        for file, packed in files.items():
            pieces = self._shards.own_pieces(packed)
            rows = self._pools[file].copy({name: piece.rows for name, piece in pieces.items()})
            copies[file] = {name: piece._replace(rows=rows[name]) for name, piece in pieces.items()}
        outlines = {file: self._shards.outline_of(packed) for file, packed in files.items()}

        def write() -> None:
            checksums: dict[Path, str] = {}
            partial = checkpoints.partial_for(folder)
            with checkpoints.creating(folder, checksums) if self._is_main else writing(folder):
                for file, pieces in copies.items():
                    place = checkpoints.shards_folder(partial, file)
                    self._shards.write(place, outlines[file], pieces, self._group, checksums)
                if self._group is not None:
                    of_ranks: Any = [None] * self._group.size() if self._is_main else None
                    distributed.gather_object(checksums, of_ranks, 0, self._group)
                    checksums.update(pair for each in of_ranks or () for pair in each.items())
                if self._is_main:
                    self._add_last_row(partial, progress.step)

        self._in_background(functools.partial(self._write, write, progress, began))

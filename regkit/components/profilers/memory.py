"""Follows host and device memory through a run."""

import csv
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from pydantic import PositiveInt

from regkit import Step, UserError, dist, log
from regkit.components.profilers.files import ProfileFiles
from regkit.files import replacing, writing
from regkit.runtime import usage
from regkit.runtime.torch_private.profiling import memory_snapshot, recording_allocations

_log = logging.getLogger(__name__)


class Memory:
    """Logs `memory/*` in MiB, of the rank that uses most, and keeps a timeline for each rank.

    The timeline gets a line `every` steps and after each evaluation. On CUDA, `snapshot` keeps
    the last `history` allocations with their stacks, and writes them out after `snapshot_after`
    steps and when the GPU runs out of memory.
    """

    def __init__(
        self,
        every: PositiveInt = 1,
        snapshot: bool = True,
        snapshot_after: PositiveInt = 3,
        history: PositiveInt = 100_000,
    ) -> None:
        self.every, self.snapshot = every, snapshot
        self.snapshot_after, self.history = snapshot_after, history
        self._seen = self._number = 0

    def around_run(self, run: Any) -> Iterator[None]:
        self._files, self._device = ProfileFiles(run), dist.device()
        self._started, self._is_main = time.monotonic(), dist.is_main()
        usage.reset_peaks(self._device)
        absent = [] if usage.of_device(self._device) else ["device figures"]
        if self.snapshot and not usage.has_snapshots(self._device):
            absent, self.snapshot = [*absent, "CUDA snapshot"], False
        if absent and self._is_main:
            _log.info(f"memory: no {' and no '.join(absent)} on {self._device.type}.")
        self._path = self._files.path("memory", "csv")
        with ExitStack() as stack:
            with writing(self._path):
                # Line-buffered, so that it is whole if the kernel kills the process for its memory.
                file = stack.enter_context(self._path.open("a", buffering=1, newline=""))
                self._timeline = csv.writer(file, lineterminator="\n")
                self._timeline.writerow(["seconds", "step", "event", *self._read()])
            if self.snapshot:
                stack.enter_context(recording_allocations(self.history))
            self._record("start")
            try:
                yield
            except (torch.OutOfMemoryError, MemoryError):
                try:
                    self._record("out-of-memory")
                    self._write_snapshot("out-of-memory")
                except UserError as error:  # which must not hide why the run failed
                    _log.warning(str(error))
                raise
            if self._seen < self.snapshot_after:
                self._write_snapshot("snapshot")

    def around_step(self, step: Step) -> Iterator[None]:
        self._number = step.number
        yield
        self._seen += 1
        if step.number % self.every == 0:
            self._record("step")
        if self._seen == self.snapshot_after:
            self._write_snapshot("snapshot")

    def around_eval(self, step: Step) -> Iterator[None]:
        self._number = step.number
        yield
        self._record("export" if step.is_export else "evaluation")

    def on_metrics(self, step: Step, metrics: Mapping[str, Any]) -> None:
        per_rank = dist.gather(self._read())
        for name in per_rank[0] if self._is_main else ():
            log(f"memory/{name}", max(each.get(name, 0) for each in per_rank))

    def _read(self) -> dict[str, float]:
        figures = usage.of_host() | usage.of_device(self._device)
        return {f"{name}_mib": round(size / 2**20, 2) for name, size in figures.items()}

    def _record(self, event: str) -> None:
        seconds = round(time.monotonic() - self._started, 4)
        with writing(self._path):
            self._timeline.writerow([seconds, self._number or "", event, *self._read().values()])

    def _write_snapshot(self, what: str) -> None:
        if self.snapshot:
            for suffix, content in memory_snapshot().items():
                with replacing(self._files.path(what, suffix)) as file:
                    file.write_bytes(content)
            _log.info(f"memory: the CUDA snapshot is in {self._files.path(what, 'html')}")

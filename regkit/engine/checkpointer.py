"""Writes checkpoints in the background, and prunes them."""

import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor

from regkit.runs import checkpoints, metrics
from regkit.runs.durable import sync, writing
from regkit.runs.folder import RunFolder, updating
from regkit.runtime import world
from regkit.weights.packing import Packed


class Checkpointer:
    """One write at a time; the loop waits only for a copy in memory."""

    def __init__(self, run: RunFolder, keep_last: int) -> None:
        self.run, self.keep_last = run, keep_last
        self.error: BaseException | None = None
        self._thread: threading.Thread | None = None
        self._buffers: dict[str, dict[str, Tensor]] = {}

    def save(self, step: int, files: dict[str, Packed], best: dict[str, Any] | None) -> None:
        self.wait()
        folder = checkpoints.folder_for(self.run.checkpoints_dir, step)
        with ExitStack() as stack:
            partial = None
            if any(each.is_sharded for each in files.values()):  # now, as no rank can hold a copy
                partial = (
                    None
                    if world.current().rank
                    else stack.enter_context(checkpoints.creating(folder))
                )
                for name, packed in files.items():
                    packed.write(partial and partial / name)
                files = {}
            if world.current().rank == 0:
                copies = {
                    n: each.copied(self._buffers.setdefault(n, {})) for n, each in files.items()
                }
                work = (step, copies, best, stack.pop_all(), partial)
                self._thread = threading.Thread(target=self._write, args=work, daemon=True)
                self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        error, self.error, self._thread = self.error, None, None
        if error is not None:
            raise error

    def _write(
        self,
        step: int,
        files: dict[str, Packed],
        best: dict[str, Any] | None,
        creating: ExitStack,
        partial: Path | None,
    ) -> None:
        root = self.run.checkpoints_dir
        try:
            with creating:
                if self.run.metrics_file.exists():
                    with writing(self.run.metrics_file):
                        sync(self.run.metrics_file)  # a resume from here will not write them again
                folder = partial or creating.enter_context(
                    checkpoints.creating(checkpoints.folder_for(root, step))
                )
                for name, packed in files.items():
                    packed.write(folder / name)
                if last_row := metrics.last_row_before(self.run.metrics_file, step):
                    (folder / checkpoints.LAST_ROW).write_bytes(last_row)
            with updating(self.run) as record:
                record |= {"checkpoint": step, "best": best, "step": max(step, record["step"])}
            checkpoints.prune(root, self.keep_last, best)
        except BaseException as error:
            self.error = error

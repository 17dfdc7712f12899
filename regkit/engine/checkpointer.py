"""Writes checkpoints in the background, prunes them, and finds the one to resume from."""

import logging
import threading
from pathlib import Path
from typing import Any

from torch import Tensor

from regkit.registry.errors import UserError
from regkit.runs import checkpoints
from regkit.runs.durable import sync
from regkit.runs.folder import RunFolder
from regkit.weights.packing import Packed


def newest_sound(run: RunFolder) -> Path | None:
    """None only if the run has never had a checkpoint."""
    root, damaged = run.checkpoints_dir, {}
    checkpoints.remove_partial(root)
    for step in reversed(checkpoints.saved_steps(root)):
        folder = checkpoints.folder_for(root, step)
        if (damage := checkpoints.damage(folder)) is not None:
            damaged[folder] = damage
            continue
        for each, damage in damaged.items():
            logging.getLogger(__name__).warning(
                f"The checkpoint {each.name} is damaged: {damage}. Using {folder.name} instead."
            )
            checkpoints.set_aside(each)
        return folder
    if damaged or run.read_record().get("checkpoint") is not None:
        causes = [f"{folder.name}: {damage}" for folder, damage in damaged.items()]
        raise UserError(
            "\n  ".join([f"No checkpoint in {root} is sound:", *(causes or ["all are gone"])])
            + f"\nRestore one from a backup, or start a new run: regkit run {run.config_file}"
        )
    return None


class Checkpointer:
    """On the main rank. One write at a time; the loop waits only for a copy in memory."""

    def __init__(self, run: RunFolder, keep_last: int) -> None:
        self.run, self.keep_last = run, keep_last
        self.error: BaseException | None = None
        self._thread: threading.Thread | None = None
        self._buffers: dict[str, dict[str, Tensor]] = {}

    def save(self, step: int, files: dict[str, Packed], best: dict[str, Any] | None) -> None:
        self.wait()
        copies = {n: each.copied(self._buffers.setdefault(n, {})) for n, each in files.items()}
        self._thread = threading.Thread(target=self._write, args=(step, copies, best), daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        error, self.error, self._thread = self.error, None, None
        if error is not None:
            raise error

    def _write(self, step: int, files: dict[str, Packed], best: dict[str, Any] | None) -> None:
        root = self.run.checkpoints_dir
        try:
            if self.run.metrics_file.exists():
                sync(self.run.metrics_file)  # a resume from here will not write those rows again
            with checkpoints.creating(checkpoints.folder_for(root, step)) as folder:
                for name, packed in files.items():
                    packed.write(folder / name)
            with self.run.updating() as record:
                record |= {"checkpoint": step, "best": best, "step": max(step, record["step"])}
            for old in checkpoints.saved_steps(root)[: -self.keep_last]:
                if best is None or old != best["step"]:
                    checkpoints.remove(checkpoints.folder_for(root, old))
        except BaseException as error:
            self.error = error

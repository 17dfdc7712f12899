"""Writes checkpoints in the background, and prunes them."""

import json
import logging
import shlex
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor

from regkit.engine.metrics import Metrics
from regkit.engine.settings import RunSettings
from regkit.engine.state import State
from regkit.registry.errors import UserError
from regkit.runs import checkpoints, metrics
from regkit.runs.durable import sync, writing
from regkit.runs.folder import RunFolder, updating
from regkit.runtime import collectives, world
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


def resume(settings: RunSettings, state: State, reporter: Metrics) -> None:
    """Restores `state`, and drops the metrics that came after it. Every rank has to call this."""
    run, progress, is_main = settings.run, reporter.progress, world.current().rank == 0
    if folder := collectives.broadcast(newest_sound(run) if is_main else None):
        state.restore(folder)
        if progress.step > settings.total_steps:
            raise UserError(f"The run is at step {progress.step}, past {settings.total_steps}.")
        reporter.inbox.clear()  # what was logged while settings up is in a row already
        logging.getLogger(__name__).info(f"Resuming from step {progress.step}")
    reporter.is_current = True
    if is_main:
        metrics.drop_rows_from(run.metrics_file, progress.step)
        if folder:
            _mend_last_row(run, folder, progress.step)
            # A crash, or a damaged checkpoint, may have left both of these behind.
            with updating(run) as record:
                record |= {"checkpoint": progress.step, "best": progress.best}
            checkpoints.prune(run.checkpoints_dir, settings.trainer.keep_last, progress.best)
        if folder or run.step:
            reporter.record()
        if len(run.read_record()["attempts"]) > 1:
            with updating(run) as record:
                record["attempts"][-1]["from_step"] = progress.step


def _mend_last_row(run: RunFolder, folder: Path, step: int) -> None:
    """No crash tears a row from before the checkpoint, but a copy that was cut short does."""
    file, kept = run.metrics_file, folder / checkpoints.LAST_ROW
    if not (kept.exists() and file.exists()):
        return
    lost, last = kept.read_bytes(), metrics.last_row_before(file, step)
    lost_step, last_step = json.loads(lost)["step"], json.loads(last)["step"] if last else 0
    if not last or last_step < lost_step:
        with writing(file), file.open("ab") as stream:
            stream.write(lost)
        logging.getLogger(__name__).warning(
            f"{file.name} was cut off after step {last_step}. The row of step {lost_step} is "
            "restored from the checkpoint; any rows in between are lost."
        )


def restore_loggers(run: RunFolder, stateful: Mapping[str, Any]) -> None:
    """Ahead of the rest, since a tracker needs its run's id as it opens."""
    loggers = {name: part for name, part in stateful.items() if name.startswith("loggers.")}
    if loggers and (folder := newest_sound(run)):
        saved = Packed.read(folder / checkpoints.STATE, lazily=True).unpack()["parts"]
        for name in loggers.keys() & saved.keys():
            loggers[name].load_state_dict(saved[name])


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
            + "\nRestore one from a backup, or start a new run: "
            + shlex.join(["regkit", "run", str(run.config_file)])
        )
    return None

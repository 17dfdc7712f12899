"""Takes a run back to its newest sound checkpoint."""

import json
import logging
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from regkit.engine.reporter import Reporter
from regkit.engine.setting import Setting
from regkit.engine.state import State
from regkit.registry.errors import UserError
from regkit.runs import checkpoints, metrics
from regkit.runs.durable import writing
from regkit.runs.folder import RunFolder, updating
from regkit.runtime import collectives, world
from regkit.weights.packing import Packed


def resume(setting: Setting, state: State, reporter: Reporter) -> None:
    """Restores `state`, and drops the metrics that came after it. Every rank has to call this."""
    run, progress, is_main = setting.run, reporter.progress, world.current().rank == 0
    if folder := collectives.broadcast(newest_sound(run) if is_main else None):
        state.restore(folder)
        if progress.step > setting.total_steps:
            raise UserError(f"The run is at step {progress.step}, past {setting.total_steps}.")
        reporter.inbox.clear()  # what was logged while setting up is in a row already
        logging.getLogger(__name__).info(f"Resuming from step {progress.step}")
    reporter.is_current = True
    if is_main:
        metrics.drop_rows_from(run.metrics_file, progress.step)
        if folder:
            _mend_last_row(run, folder, progress.step)
            # A crash, or a damaged checkpoint, may have left both of these behind.
            with updating(run) as record:
                record |= {"checkpoint": progress.step, "best": progress.best}
            checkpoints.prune(run.checkpoints_dir, setting.trainer.keep_last, progress.best)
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

"""Finds the file, or the folder of shards, that holds a run's final, best or earlier weights."""

from pathlib import Path

from regkit.registry.errors import UserError
from regkit.runs import checkpoints, exports
from regkit.runs.folder import RunFolder, trainer_settings, updating


def checkpoint_of(run: RunFolder, weights: Path) -> Path:
    """The checkpoint that has the rest of the state for a result of `weights_file`."""
    is_final = weights == run.weights_file
    return checkpoints.folder_for(run.checkpoints_dir, run.step) if is_final else weights.parent


def keep(run: RunFolder, *steps: int) -> None:
    """Exempt these checkpoints from pruning, for good."""
    with updating(run) as record:
        record["kept"] = sorted({*record.get("kept", ()), *steps})


def reported_weights(run: RunFolder, checkpoint: str | int | None) -> Path:
    """By default, the weights that the run's test metrics are of."""
    on_best = trainer_settings(run).get("test_on") == "best" and run.read_record().get("best")
    return weights_file(run, ("best" if on_best else "final") if checkpoint is None else checkpoint)


def weights_file(run: RunFolder, checkpoint: str | int) -> Path:
    record, saved = run.read_record(), checkpoints.saved_steps(run.checkpoints_dir)
    finished = record["status"] == "finished"
    choices = f"Steps with a checkpoint: {', '.join(map(str, saved)) or 'none'}."
    if checkpoint == "final":
        if finished:
            exports.refuse_damaged(run.weights_file)
        if not finished or not run.weights_file.is_file():
            why = "it exported no model" if finished else f"it is {run.status}"
            raise UserError(f"{run.dir} has no final weights: {why}. {choices}")
        return run.weights_file
    step = checkpoint
    if checkpoint == "best":
        if not record.get("best"):
            raise UserError(
                f"{run.dir} has no best checkpoint: that needs trainer.keep_best, and an "
                f"evaluation on data.val. {choices}"
            )
        step = record["best"]["step"]
        if finished and step == record["step"]:
            return weights_file(run, "final")
    if not isinstance(step, int) or step not in saved:
        raise UserError(
            f"{run.dir} has no checkpoint {step!r}. Ask for 'final' or 'best'. {choices}"
        )
    folder = checkpoints.folder_for(run.checkpoints_dir, step)
    if damage := checkpoints.damage(folder):
        raise UserError(f"{folder} is damaged: {damage}. {choices}")
    evaluated = checkpoints.located(folder, checkpoints.EVALUATED_WEIGHTS)
    was_swapped = checkpoint == "best" and evaluated.exists()
    return evaluated if was_swapped else checkpoints.located(folder, checkpoints.WEIGHTS)

"""Finds the file, or the folder of shards, that holds a run's final, best or earlier weights."""

from pathlib import Path
from typing import NamedTuple

from regkit.config.tree import names_component, walk
from regkit.registry.errors import UserError
from regkit.runs import checkpoints, exports, shard_index
from regkit.runs.folder import RunFolder, record_of, run_around, trainer_settings

_HOLD_WEIGHTS = ("model.safetensors", "hf", "adapter", "checkpoints", exports.EARLIER)


class Saved(NamedTuple):
    """Says where a model's weights are, and the rest of what was trained with them."""

    file: Path
    run: RunFolder | None
    state: Path | None
    """The checkpoint of the same step. It may have been deleted since."""

    @property
    def is_checkpoint(self) -> bool:
        return self.file.parent == self.state

    @property
    def left_out_adapters(self) -> Path | None:
        """Return the folder of the adapters that `export: unload` has kept out of this file."""
        if self.run is None or self.file != self.run.weights_file:
            return None
        parts = walk([self.run.config["model"], self.run.config["init"]])
        unloads = any(names_component(p) and p.get("export") == "unload" for _, p in parts)
        return folder if unloads and (folder := self.run.dir / "adapter").is_dir() else None

    @property
    def exported_adapters(self) -> Path | None:
        """Return the folder of an export's adapters, if its checkpoint is still there too."""
        is_export = self.run and self.state and self.file == self.run.weights_file
        if not (is_export and self.state and (folder := self.file.with_name("adapter")).is_dir()):
            return None
        return None if checkpoints.damage(self.state) else folder

    @property
    def step(self) -> int:
        """Return the step of weights that are in a run folder."""
        digits = self.state.name.rpartition("-")[2] if self.state else ""
        return int(digits) if digits.isdecimal() else 0


def run_of_weights(path: Path) -> RunFolder | None:
    """Return the run that `path` is, or that has written the weights at `path`."""
    run = run_around(path := path.resolve())
    is_own = run and (path == run.dir or path.relative_to(run.dir).parts[0] in _HOLD_WEIGHTS)
    return run if is_own else None


def saved_with(file: Path) -> Saved:
    """Find the run and the checkpoint that belong to a file of weights."""
    run = run_of_weights(file := file.resolve())
    if checkpoints.located(file.parent, checkpoints.STATE).exists():
        return Saved(file, run, file.parent)
    if run is None:
        return Saved(file, None, None)
    names = file.relative_to(run.dir).parts
    if names[0] in ("checkpoints", exports.EARLIER):
        return Saved(file, run, run.checkpoints_dir / names[1])
    record = record_of(run)
    step = record.export["step"] if record.export else record.step
    if step or record.checkpoint == 0:
        return Saved(file, run, checkpoints.folder_for(run.checkpoints_dir, step))
    scored = record.inherited.get("state")
    return Saved(file, run, Path(scored) if scored else None)


def find_saved(source: Path, checkpoint: str | int) -> Saved:
    """Find the weights in a run folder, a checkpoint's folder or a safetensors file."""
    if (source / "run.json").exists():
        return saved_with(weights_file(RunFolder(source), checkpoint))
    exports.refuse_damaged(source)
    is_weights = source.is_file() or (source / shard_index.INDEX).exists()
    file = source if is_weights else checkpoints.located(source, checkpoints.WEIGHTS)
    if not file.exists():
        raise UserError(f"{source} is not a run folder, checkpoint or safetensors file.")
    if checkpoint != "final":
        raise UserError(f"checkpoint={checkpoint} needs a run folder as the source.")
    return saved_with(file)


def reported_weights(run: RunFolder, checkpoint: str | int | None) -> Path:
    """Return a checkpoint's weights or, by default, those that gave the run's test metrics."""
    on_best = trainer_settings(run).get("test_on") == "best" and record_of(run).best
    return weights_file(run, ("best" if on_best else "final") if checkpoint is None else checkpoint)


def weights_file(run: RunFolder, checkpoint: str | int) -> Path:
    record, saved = record_of(run), checkpoints.saved_steps(run.checkpoints_dir)
    finished = record.status == "finished"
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
        if not record.best:
            raise UserError(
                f"{run.dir} has no best checkpoint: that needs trainer.keep_best, and an "
                f"evaluation on data.val. {choices}"
            )
        step = record.best["step"]
        if finished and step == record.step and "differs_from_export" not in record.best:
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

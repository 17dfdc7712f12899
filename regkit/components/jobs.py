"""The built-in jobs. They use only what any job can."""

import functools
import logging
from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeInt
from torch import nn

from regkit import Data, JobStep, Loop, UserError, dist
from regkit.runs import checkpoints, exports, shard_index
from regkit.runs.folder import RunFolder
from regkit.runs.weights import checkpoint_of, weights_file
from regkit.weights.loading import is_superseded
from regkit.weights.modules import load_weights
from regkit.weights.task_weights import TaskWeights


def train(
    loop: Loop, model: nn.Module, data: Data, task: Any, optimizer: Any, scheduler: Any
) -> None:
    """Minimises the task's loss on data.train."""

    if hasattr(model, "training_step") and dist.is_main():
        logging.getLogger(__name__).warning(
            "The job 'train' takes its loss from the task, and never calls the model's "
            "training_step or configure_optimizers. For those, use job=lightning."
        )

    def add_gradients(step: JobStep) -> None:
        for batch in step:
            step.backward(task.step(model, batch))

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    for step in loop.steps(state, task=task, plain=True):
        add_gradients(step)
        step.update(optimizer, closure=functools.partial(add_gradients, step))


def evaluate(
    loop: Loop,
    model: nn.Module,
    data: Data,
    task: Any,
    source: Path | None = None,
    checkpoint: Literal["final", "best"] | NonNegativeInt = "final",
) -> None:
    """Scores a model on data.val and data.test.

    `source` is a run folder, a checkpoint's folder or a safetensors file. Without one, the model
    is scored as it is built and initialised.
    """
    if source is not None and not is_superseded():
        model = load_weights(model, file := _find_weights(source, checkpoint))
        if trained := TaskWeights.of(task):
            is_export = (file.parent / "run.json").exists()
            trained.load(checkpoint_of(RunFolder(file.parent), file) if is_export else file.parent)
    loop.evaluate(model, task)


def _find_weights(source: Path, checkpoint: str | int) -> Path:
    if (source / "run.json").exists():
        return weights_file(RunFolder(source), checkpoint)
    exports.refuse_damaged(source)
    is_weights = source.is_file() or (source / shard_index.INDEX).exists()
    file = source if is_weights else checkpoints.located(source, checkpoints.WEIGHTS)
    if not file.exists():
        raise UserError(f"{source} is no run folder, checkpoint or safetensors file.")
    if checkpoint != "final":
        raise UserError(f"checkpoint={checkpoint} needs a run folder as the source.")
    return file


def _check_source(source: Path | None, checkpoint: str | int) -> None:
    try:
        if source is not None:
            _find_weights(source, checkpoint)
    except UserError as error:
        raise ValueError(str(error)) from None


vars(train).update(restores_model=True)
vars(evaluate).update(takes_steps=False, check_arguments=_check_source)

"""The built-in jobs. They use only what any job can."""

import functools
import logging
from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeInt
from torch import nn

from regkit import Data, JobStep, Loop, dist
from regkit.components.hf.packed_rows import checked_step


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
            is_first = step.number == 1
            step.backward(checked_step(task, model, batch) if is_first else task.step(model, batch))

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
    loop.evaluate(model, task)


vars(train).update(restores_model=True, draws_nothing=True)
vars(evaluate).update(takes_steps=False, loads_source=True)

"""The jobs that run a LightningModule on Lightning's own Trainer."""

from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeInt
from torch import nn


def lightning(
    loop: Any,
    model: nn.Module,
    datamodule: Any = None,
    trainer: Any = None,
    test: bool = True,
    seed_workers: bool = False,
) -> None:
    """Fits a LightningModule with Lightning's own Trainer, and then tests it.

    `trainer` has the Trainer's arguments, or is a node with its `_target_`. The loaders are those
    of `datamodule`, of `data`, or else of the module itself. `seed_workers` is the `workers` of
    `seed_everything`.
    """
    loop.attach(model, datamodule, trainer, seed_workers)
    loop.fit()
    if test:
        loop.test()


def lightning_evaluate(
    loop: Any,
    model: nn.Module,
    datamodule: Any = None,
    trainer: Any = None,
    source: Path | None = None,
    checkpoint: Literal["final", "best"] | NonNegativeInt = "final",
) -> None:
    """Scores a LightningModule with the Trainer's `validate` and `test`.

    `job=evaluate` becomes this for a run of the job `lightning`, and gets that run's `datamodule`
    and `trainer`.
    """
    loop.attach(model, datamodule, trainer)
    loop.validate()
    loop.test()


vars(lightning).update(runs_on_lightning=True)
vars(lightning_evaluate).update(runs_on_lightning=True, takes_steps=False, loads_source=True)

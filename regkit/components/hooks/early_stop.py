"""Ends a run that has stopped improving."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveInt

from regkit import Goal, Step, UserError, progress

_log = logging.getLogger(__name__)
Mode = Literal["auto", "min", "max"]


class EarlyStop:
    """Stops once `metric` has failed `patience` times in a row to improve by `min_delta`.

    A validation metric needs `trainer.eval_every` or `trainer.epochs`.
    """

    def __init__(
        self,
        metric: str = "val/loss",
        patience: PositiveInt = 3,
        min_delta: NonNegativeFloat = 0.0,
        mode: Mode = "auto",
    ) -> None:
        self.metric, self.patience, self.min_delta = metric, patience, min_delta
        self.goal = Goal(metric, mode)
        self.best: float | None = None
        self.misses = self.rows = 0

    @staticmethod
    def check_arguments(metric: str, mode: Mode) -> None:
        Goal(metric, mode)

    def around_run(self, run: Any) -> Iterator[None]:
        yield
        now = progress()
        if self._was_never_seen() and self.rows > self.patience and now.step == now.total_steps:
            raise UserError(f"early-stop watches '{self.metric}', which was never logged.")

    def _was_never_seen(self) -> bool:
        is_checked_by_goal = self.metric.startswith(("val/", "train/"))
        return self.best is None and not (self.misses or is_checked_by_goal)

    def on_metrics(self, step: Step, metrics: Mapping[str, Any]) -> None:
        value = self.goal.read(metrics, "early-stop")
        if value is None:
            self.rows += 1
            for name in (f"val/{self.metric}", f"train/{self.metric}"):
                if name in metrics and self._was_never_seen():
                    raise UserError(f"early-stop watches '{self.metric}'. Did you mean '{name}'?")
            return
        if self.goal.improves(value, self.best, by=self.min_delta):
            self.best, self.misses = value, 0
            return
        self.misses += 1
        if self.misses >= self.patience:
            _log.info(f"Stopping early at step {step.number}: {self.metric} no longer improves.")
            step.stop()

    def forget_best(self) -> None:
        if not self.metric.startswith("train/"):
            self.best, self.misses = None, 0

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self.metric, "best": self.best, "misses": self.misses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["metric"] == self.metric:
            self.best, self.misses = state["best"], state["misses"]

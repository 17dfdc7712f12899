"""Ends a run that has stopped improving."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveInt

from regkit import Goal, Step

_log = logging.getLogger(__name__)
Mode = Literal["auto", "min", "max"]


class EarlyStop:
    """Stops once `metric` has failed `patience` times in a row to improve by `min_delta`."""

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
        self.misses = 0

    @staticmethod
    def check_arguments(metric: str, mode: Mode) -> None:
        Goal(metric, mode)

    def around_run(self, run: Any) -> Iterator[None]:
        trainer = run.trainer
        if self.metric.startswith("val/") and not (trainer["eval_every"] or trainer["epochs"]):
            _log.warning("early-stop has nothing to watch until trainer.eval_every is set.")
        yield
        if self.best is None:
            _log.warning(f"early-stop never saw a value of '{self.metric}'.")

    def on_metrics(self, step: Step, metrics: Mapping[str, Any]) -> None:
        value = self.goal.read(metrics, "early-stop")
        if value is None:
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

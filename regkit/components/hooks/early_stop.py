"""Ends a run that has stopped improving."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import NonNegativeFloat, PositiveInt

from regkit import Step
from regkit.kinds.goal import Mode, improves, lower_is_better, read_metric
from regkit.runs.folder import trainer_settings

_log = logging.getLogger(__name__)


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
        self.lower = lower_is_better(metric, mode)
        self.best: float | None = None
        self.misses = 0

    @staticmethod
    def check_arguments(metric: str, mode: Mode) -> None:
        lower_is_better(metric, mode)

    def around_run(self, run: Any) -> Iterator[None]:
        trainer = trainer_settings(run)
        if self.metric.startswith("val/") and not (trainer["eval_every"] or trainer["epochs"]):
            _log.warning("early-stop has nothing to watch until trainer.eval_every is set.")
        yield
        if self.best is None:
            _log.warning(f"early-stop never saw a value of '{self.metric}'.")

    def on_metrics(self, step: Step, metrics: Mapping[str, Any]) -> None:
        value = read_metric(metrics, self.metric, "early-stop")
        if value is None:
            return
        if improves(value, self.best, lower=self.lower, by=self.min_delta):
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

"""Steps the schedulers in a job's state, and reads the learning rates that they set."""

from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from regkit.engine.optimizer_restore import is_optimizer, is_scheduler
from regkit.kinds.goal import read_metric
from regkit.runtime.torch_private.optim import mark_as_stepped


class Schedulers:
    def __init__(self, state: Mapping[str, Any]) -> None:
        self._optimizers = {name: part for name, part in state.items() if is_optimizer(part)}
        schedulers = [part for part in state.values() if is_scheduler(part)]
        self._on_metrics = [each for each in schedulers if isinstance(each, ReduceLROnPlateau)]
        self._on_steps = [each for each in schedulers if each not in self._on_metrics]
        for optimizer in self._optimizers.values():
            mark_as_stepped(optimizer)

    def step(self) -> dict[str, float]:
        """Returns the rates of the step that has just ended."""
        rates = self._rates()
        for scheduler in self._on_steps:
            getattr(scheduler, "step_in_loop", scheduler.step)()
        return rates

    def step_on_metrics(self, metrics: Mapping[str, Any]) -> None:
        for scheduler in self._on_metrics:
            name = getattr(scheduler, "metric", "val/loss")
            if (value := read_metric(metrics, name, "The scheduler")) is not None:
                scheduler.step(value)

    def _rates(self) -> dict[str, float]:
        """`lr` is the first optimizer's. Others, and groups with another rate, get a name."""
        rates: dict[str, float] = {}
        for name, optimizer in self._optimizers.items():
            prefix = f"lr/{name}" if rates else "lr"
            for number, group in enumerate(optimizer.param_groups):
                if group.get("lr") is not None and group["lr"] != rates.get(prefix):
                    rates[f"{prefix}/group-{number}" if number else prefix] = float(group["lr"])
        return rates

"""Advances the schedulers, and reads the rates that they set."""

from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from regkit.components.schedulers import Constant
from regkit.engine.optimizer_restore import is_optimizer, is_scheduler
from regkit.kinds.goal import read_metric


class Schedules:
    def __init__(self, state: Mapping[str, Any]) -> None:
        self.optimizers = {name: part for name, part in state.items() if is_optimizer(part)}
        schedulers = [part for part in state.values() if is_scheduler(part)]
        self._on_metrics = [each for each in schedulers if isinstance(each, ReduceLROnPlateau)]
        self._on_steps = [each for each in schedulers if each not in self._on_metrics]
        for optimizer in self.optimizers.values():
            optimizer._opt_called = True  # or torch warns if the first update is skipped

    def rates(self) -> dict[str, float]:
        """`lr` is the first optimizer's. Others, and groups with another rate, get a name."""
        rates: dict[str, float] = {}
        for name, optimizer in self.optimizers.items():
            prefix = f"lr/{name}" if rates else "lr"
            for number, group in enumerate(optimizer.param_groups):
                if group.get("lr") is not None and group["lr"] != rates.get(prefix):
                    rates[f"{prefix}/group-{number}" if number else prefix] = float(group["lr"])
        return rates

    def advance(self) -> None:
        for scheduler in self._on_steps:
            if type(scheduler) is Constant and scheduler.last_epoch >= scheduler.warmup_steps:
                scheduler.last_epoch += 1  # nothing to compute, and a hook may set the rate
            else:
                scheduler.step()

    def react_to(self, metrics: Mapping[str, Any]) -> None:
        for scheduler in self._on_metrics:
            name = getattr(scheduler, "metric", "val/loss")
            if (value := read_metric(metrics, name, "The scheduler")) is not None:
                scheduler.step(value)

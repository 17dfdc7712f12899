"""The optimizer and the schedulers from a LightningModule's `configure_optimizers`."""

from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from regkit import UserError, dist, suggest


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def configured(model: Any) -> tuple[Any, "Schedules"]:
    returned = _listed(model.configure_optimizers())
    if len(returned) == 2 and isinstance(returned[0], list):
        optimizers, schedulers = map(_listed, returned)
    else:
        entries = [each if isinstance(each, Mapping) else {"optimizer": each} for each in returned]
        optimizers = [entry["optimizer"] for entry in entries]
        schedulers = [
            {"monitor": entry.get("monitor")} | _as_config(entry["lr_scheduler"])
            for entry in entries
            if entry.get("lr_scheduler") is not None
        ]
    if len(optimizers) != 1 or not model.automatic_optimization:
        raise UserError(
            "The job 'lightning' runs automatic optimization, with one optimizer. For anything "
            "else, write a job of your own, as experiments/gan.py does."
        )
    return optimizers[0], Schedules(model, list(map(_as_config, schedulers)))


def _as_config(scheduler: Any) -> dict[str, Any]:
    return dict(scheduler) if isinstance(scheduler, Mapping) else {"scheduler": scheduler}


class Schedules:
    """Lightning's schedulers each have an interval of their own, so the job advances them."""

    def __init__(self, model: Any, configs: list[dict[str, Any]]) -> None:
        self._model, self.configs = model, configs
        for config in configs:
            if config.setdefault("interval", "epoch") not in ("step", "epoch"):
                raise UserError(f"A scheduler's interval is step or epoch: {config['interval']!r}.")
            is_plateau = isinstance(config["scheduler"], ReduceLROnPlateau)
            if config.setdefault("reduce_on_plateau", is_plateau) and not config.get("monitor"):
                raise UserError("ReduceLROnPlateau needs a `monitor` in configure_optimizers.")

    def advance(self, interval: str, count: int, latest: Mapping[str, Any]) -> None:
        """`count` epochs are complete, or so many steps of this epoch."""
        for config in self.configs:
            if config["interval"] != interval or count % config.get("frequency", 1):
                continue
            name = config["monitor"] if config["reduce_on_plateau"] else None
            if name is None or name in latest:
                # A step's value differs between the ranks, and their rates must not.
                value = name and dist.broadcast(float(latest[name]))
                self._model.lr_scheduler_step(config["scheduler"], value)
            elif config.get("strict", True):
                raise UserError(
                    f"The scheduler monitors '{name}', which has not been logged by now. If it is "
                    "a validation metric, set trainer.eval_every=1epoch. "
                    f"{suggest(name, latest)}"
                )

    def state_dict(self) -> list[Any]:
        return [config["scheduler"].state_dict() for config in self.configs]

    def load_state_dict(self, states: list[Any]) -> None:
        for config, state in zip(self.configs, states, strict=True):
            config["scheduler"].load_state_dict(state)

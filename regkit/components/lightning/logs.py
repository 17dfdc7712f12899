"""What `self.log` does in a LightningModule under regkit."""

import copy
import itertools
import logging
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from regkit import UserError, dist, log
from regkit.debug import fingerprint

_REDUCTIONS = ("mean", "sum", "max", "min")


def size_of(batch: Any) -> int:
    """As Lightning does, by the first tensor in it."""
    if isinstance(batch, Tensor):
        return len(batch) if batch.ndim else 1
    parts = batch.values() if isinstance(batch, Mapping) else batch
    is_nest = isinstance(batch, Mapping | list | tuple)
    return next(filter(None, map(size_of, parts)), 0) if is_nest else 0


class Logs:
    """A value for a step goes to `regkit.log`. One for an epoch waits here until that ends."""

    def __init__(self, model: Any, is_exact: bool = False) -> None:
        self._is_exact, self._has_warned = is_exact, not dist.is_main()
        self._waiting: list[tuple[int, tuple[Any, ...]]] = []
        """Under `trainer.exact`, what batches have logged since `share`, with their `index`."""
        self.index = 0
        self._metrics = {n: m for n, m in model.named_modules() if hasattr(m, "metric_state")}
        self.latest: dict[str, Any] = {}
        """What Lightning calls `callback_metrics`."""
        self.stage, self.batch = "train", None
        """`batch` is None outside a batch."""
        self._from_hooks: dict[str, Any] = {}
        self._sums: dict[str, dict[str, Any]] = {"train": {}, "eval": {}}
        """By name: a reduction, its value and its weight; or the path of a metric object."""

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        batch_size: int | None = None,
        **_: Any,
    ) -> None:
        is_metric = hasattr(value, "metric_state")
        if not (is_metric or isinstance(value, Tensor | numbers.Number)):
            raise UserError(
                f"self.log('{name}', ...) takes a number, a tensor or a torchmetrics metric."
            )
        if self.batch is None:
            self.latest[name] = torch.as_tensor(value.compute() if is_metric else value).detach()
            self._from_hooks[name] = _entry(name, self.latest[name], reduce_fx, 1)
            if is_metric:
                value.reset()
            return
        is_training = self.stage == "train"
        on_step = is_training and on_step is not False
        on_epoch = bool(on_epoch) or not on_step
        of_batch = getattr(value, "_forward_cache", None) if is_metric else value
        path = next((n for n, each in self._metrics.items() if each is value), None)
        if is_metric and path is None and (on_epoch or of_batch is None):
            raise UserError(f"The metric for '{name}' has to be made in the module's __init__.")
        of_step = torch.as_tensor(of_batch).detach() if on_step and of_batch is not None else None
        of_epoch = None
        if on_epoch or of_batch is None:
            of_epoch = path or _entry(
                name, value, reduce_fx, batch_size or size_of(self.batch) or 1
            )
        logged = name, of_step, of_epoch, on_step and on_epoch
        if self._is_exact:
            self._waiting.append((self.index, copy.deepcopy(logged)))
        else:
            self._take(*logged)

    def share(self) -> None:
        """On all ranks. Under `trainer.exact`, each takes all batches' values in their order."""
        if self._is_exact:
            by_rank, self._waiting = dist.gather(self._waiting), []
            for _, logged in sorted(itertools.chain(*by_rank), key=lambda pair: pair[0]):
                self._take(*logged)

    def _take(self, name: str, of_step: Tensor | None, of_epoch: Any, is_both: bool) -> None:
        if of_step is not None:
            self._emit(f"{name}_step" if is_both else name, of_step)
            self.latest[name] = of_step
        if of_epoch is not None:
            sums, name = self._sums[self.stage], f"{name}_epoch" if is_both else name
            is_new = name not in sums or isinstance(of_epoch, str)
            sums[name] = of_epoch if is_new else _merged(sums[name], of_epoch)

    def _emit(self, name: str, value: Any) -> None:
        self.latest[name] = torch.as_tensor(value).detach()
        log(name, self.latest[name])

    def _over_ranks(self, own: dict[str, Any]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for sums in dist.gather(own):
            for name, each in sums.items():
                if name not in merged or isinstance(each, str):
                    merged[name] = each
                elif not (self._is_exact and self._agree(name, merged[name], each)):
                    merged[name] = _merged(merged[name], each)
        for name, each in merged.items():
            if isinstance(each, str):
                value = self._metrics[each].compute()
                for other in dist.gather(value) if self._is_exact else ():
                    self._agree(name, value, other)
                self._emit(name, value)
            else:
                self._emit(name, each[1] / each[2] if each[0] == "mean" else each[1])
        return merged

    def _agree(self, name: str, one: Any, other: Any) -> bool:
        if not (is_same := fingerprint(one) == fingerprint(other)) and not self._has_warned:
            self._has_warned = True
            logging.getLogger(__name__).warning(
                f"The ranks log different values for {name}, so it depends on the number of "
                "processes despite trainer.exact. Log it, or update its metric, in the step method."
            )
        return is_same

    def end(self, stage: str) -> dict[str, Any]:
        """On all ranks, as an epoch or a pass ends. Logs and returns the values that waited."""
        self.share()
        ended, self._sums[stage] = self._over_ranks(self._sums[stage]), {}
        for name in (each for each in ended if each.endswith("_epoch")):
            self.latest[name.removesuffix("_epoch")] = self.latest[name]
        return ended

    def settle(self) -> dict[str, Any]:
        """On all ranks, after hooks outside a batch. Only now, as some ranks may log nothing."""
        settled, self._from_hooks = self._over_ranks(self._from_hooks), {}
        return settled

    def reset_metrics(self, ended: Mapping[str, Any]) -> None:
        """After the module's own hook, which may compute them again."""
        for path in (each for each in ended.values() if isinstance(each, str)):
            self._metrics[path].reset()

    def state_dict(self) -> dict[str, Any]:
        states = {path: dict(each.metric_state) for path, each in self._metrics.items()}
        return {"sums": self._sums["train"], "latest": self.latest, "metrics": states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums["train"], self.latest = state["sums"], state["latest"]
        for path in self._metrics.keys() & state["metrics"].keys():
            for name, value in state["metrics"][path].items():
                setattr(self._metrics[path], name, value)


def _entry(name: str, value: Any, reduce: Any, size: int) -> list[Any]:
    if (how := getattr(reduce, "__name__", reduce)) not in _REDUCTIONS:
        raise UserError(f"self.log('{name}', ...): reduce_fx is one of {', '.join(_REDUCTIONS)}.")
    value = torch.as_tensor(value).detach().float().reshape(())
    return [how, value * size if how == "mean" else value, size]


def _merged(one: list[Any], other: list[Any]) -> list[Any]:
    join = {"max": torch.maximum, "min": torch.minimum}.get(one[0], torch.add)
    return [one[0], join(one[1], other[1].to(one[1].device)), one[2] + other[2]]

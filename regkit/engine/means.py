"""Weighted means over micro-batches and ranks, which touch the device only when read."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from regkit.engine.exact.metric_objects import mark_as_logged, stop_syncing
from regkit.kinds.records import Output
from regkit.registry.errors import UserError
from regkit.runtime import collectives, world
from regkit.runtime.torch_private.losses import denominator_of
from regkit.weights.shards import whole

Sums = dict[str, tuple[Any, Any]]
"""A weighted sum and its weight: floats, or under `trainer.exact` fractions."""
_SHARED = "(shared) "
_MOST_PENDING = 1024


def as_output(result: Any) -> Output:
    output = result if isinstance(result, Output) else Output(result)
    if not isinstance(output.loss, Tensor):
        raise UserError(
            f"The loss is a {type(output.loss).__name__}. A task's step returns a tensor, "
            "or regkit.Output(loss=..., metrics={...})."
        )
    if output.loss.ndim:
        output.loss = _scalar("loss", output.loss)
    if isinstance(output.weight, Tensor):
        output.weight = _scalar("weight", output.weight.detach())
    if output.weight is not None and is_on_host(output.weight) and not output.weight >= 0:
        raise UserError(f"Output.weight is {output.weight}. It is a count, so 0 or more.")
    return output


def with_weight(result: Any, samples: int, batch_size: int) -> tuple[Output, float | Tensor]:
    """Return the output for so many samples with its loss as a mean, and that mean's weight."""
    output = as_output(result)
    if output.reduction == "sum":
        return replace(output, loss=output.loss * (batch_size / samples)), samples
    if output.reduction != "mean":
        raise UserError(f"Output.reduction is {output.reduction!r}. Choices: mean, sum.")
    if output.weight is not None:
        return output, output.weight
    if (count := denominator_of(output.loss)) is None:
        return output, samples
    weight = count.item() if isinstance(count, Tensor) and is_on_host(count) else count
    # torch gives an ignored label a gradient of 0, even if all are ignored.
    return replace(output, finite_when_empty=True), weight


def weighted_metrics(output: Output, samples: int) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name, the value and the weight of each metric."""
    usual = samples if output.weight is None else output.weight
    for name, each in output.metrics.items():
        value, weight = each if type(each) is tuple and len(each) == 2 else (each, usual)
        yield name, value, weight


def is_on_host(value: float | Tensor) -> bool:
    """Return whether a value can be read without waiting for a device."""
    return value.is_cpu and type(value) is Tensor if isinstance(value, Tensor) else True


def _scalar(name: str, value: Tensor) -> Tensor:
    if value.numel() != 1:
        raise UserError(f"'{name}' has shape {list(value.shape)}. Reduce it to its mean.")
    return value.reshape(())


def _floats(values: list[Any]) -> Iterable[float]:
    """Convert the values to floats with one transfer, however many of them are on a device."""
    remote = [value for value in values if isinstance(value, Tensor) and not value.is_cpu]
    if not remote or remote[0].device.type == "xla":  # which would compile for each count
        return map(float, values)
    fetched = iter(torch.stack([whole(value).float() for value in remote]).tolist())
    return (next(fetched) if isinstance(v, Tensor) and not v.is_cpu else float(v) for v in values)


class WeightedMeans:
    def __init__(self, is_exact: bool = False) -> None:
        self.is_exact = is_exact
        self._sums: Sums = {}
        self._names: list[str] = []
        self._pending: list[Any] = []
        self.objects: dict[str, Any] = {}
        """Torchmetrics-style objects, for what is no mean: AUROC, F1."""

    def add(self, name: str, value: Any, weight: Any = 1) -> None:
        self._names.append(name)
        self._pending += (value, weight)
        if len(self._names) > _MOST_PENDING:
            self.sums()

    def add_shared(self, name: str, value: Any, weight: Any = 1) -> None:
        """Add a value from outside the batches, which any number of ranks may each add."""
        self.add(_SHARED + name if self.is_exact else name, value, weight)

    def add_output(self, prefix: str, output: Output, loss_weight: Any, samples: int) -> None:
        self.add(f"{prefix}/loss", output.loss.detach(), loss_weight)
        for name, value, weight in weighted_metrics(output, samples):
            if type(value) is float:
                self.add(f"{prefix}/{name}", value, weight)
            elif isinstance(value, Tensor):
                value = _scalar(name, value) if value.ndim else value
                self.add(f"{prefix}/{name}", value.detach(), weight)
            elif hasattr(value, "compute"):
                self.objects[f"{prefix}/{name}"] = value
                if prefix.startswith("train"):
                    mark_as_logged(value)
            elif hasattr(value, "__float__"):
                self.add(f"{prefix}/{name}", float(value), weight)
            else:
                raise UserError(
                    f"The metric '{name}' is a {type(value).__name__}. It should be a number, or "
                    "have compute() and reset(). For text and images there is regkit.log."
                )

    def sums(self) -> Sums:
        # One by one, so that the result does not depend on when a checkpoint asked for it.
        numbers = iter(_floats(self._pending))
        for name, value, weight in zip(self._names, numbers, numbers, strict=True):
            terms: Any = value * weight if weight else 0.0, weight
            if self.is_exact:  # a sum of fractions has no rounding, and so no order
                terms = [Fraction(each) if math.isfinite(each) else each for each in terms]
            total, count = self._sums.get(name, (0, 0))
            self._sums[name] = total + terms[0], count + terms[1]
        self._names, self._pending = [], []
        return self._sums

    def take(self) -> Sums:
        sums, self._sums = self.sums(), {}
        return sums

    def compute_objects(self) -> dict[str, float]:
        """Return the metric objects' values. All ranks call this, even one without samples."""
        if self.is_exact:
            return _compute_exact(self.objects)
        known = collectives.gather({n: hasattr(each, "sync") for n, each in self.objects.items()})
        values: dict[str, float] = {}
        for name in dict.fromkeys(name for names in known for name in names):
            if len(known) == 1 or all(names.get(name) for names in known):
                result = self.objects[name].compute()  # torchmetrics gathers by itself
            else:
                result = _merged(name, collectives.gather(self.objects.get(name))).compute()
            values |= _flattened(name, result)
        return values

    def state_dict(self) -> Sums:
        return {
            name: tuple(str(each) if isinstance(each, Fraction) else each for each in pair)
            for name, pair in self.sums().items()
        }

    def restore(self, by_rank: Sequence[Sums]) -> None:
        """Restore this rank's sums. On another number of ranks, the main one takes them all."""
        saved: Any = [
            {n: tuple(Fraction(x) if isinstance(x, str) else x for x in p) for n, p in sums.items()}
            for sums in by_rank
        ]
        here = world.current()
        if len(saved) == here.size:
            self._sums = saved[here.rank]
        elif here.rank == 0:
            self._sums = added(saved)


def added(per_rank: Sequence[Sums]) -> Sums:
    """Add up the ranks' sums. A shared value counts once, unless the ranks disagree on it."""
    totals: Sums = {}
    once = {key for sums in per_rank for key in sums if key.startswith(_SHARED)}
    once -= {_SHARED + name for name in differing_names(per_rank)}
    counted: set[str] = set()
    for sums in per_rank:
        for key, (total, count) in sums.items():
            if key not in counted:
                before = totals.get(name := key.removeprefix(_SHARED), (0, 0))
                totals[name] = (before[0] + total, before[1] + count)
        counted |= once & sums.keys()
    return totals


def differing_names(per_rank: Sequence[Sums]) -> list[str]:
    """Return the names of the shared values that differ between the ranks that have them."""
    seen: dict[str, set[str]] = {}
    for key, pair in (each for sums in per_rank for each in sums.items()):
        if key.startswith(_SHARED):
            seen.setdefault(key.removeprefix(_SHARED), set()).add(repr(pair))  # as NaN != NaN
    return [name for name, values in seen.items() if len(values) > 1]


def means_of(per_rank: Sequence[Sums]) -> dict[str, float]:
    sums = added(per_rank).items()
    return {name: float(total / count) for name, (total, count) in sums if count}


def in_fixed_order(values: Mapping[str, Any]) -> dict[str, Any]:
    """Sort by name, losses first, since the order of arrival depends on who had which batch."""
    return dict(sorted(values.items(), key=lambda p: (not p[0].endswith("/loss"), p[0])))


def _compute_exact(objects: Mapping[str, Any]) -> dict[str, float]:
    """Compute the objects under `trainer.exact`, where each rank's has had all updates."""
    own: dict[str, float] = {}
    for name, each in objects.items():
        stop_syncing(each)
        own |= _flattened(name, each.compute())
    values: dict[str, float] = {}
    for name, value in (pair for of_rank in collectives.gather(own) for pair in of_rank.items()):
        if repr(values.setdefault(name, value)) != repr(value):
            raise UserError(
                "trainer.exact is not supported when the ranks compute different values for "
                f"'{name}'. Make the object in the task's constructor, and change it only through "
                "its update()."
            )
    return values


def _merged(name: str, per_rank: list[Any]) -> Any:
    first, *others = (each for each in per_rank if each is not None)
    if others and not hasattr(first, "merge_state"):
        raise UserError(
            f"The metric '{name}' has seen only its own rank's samples. Give it "
            "merge_state(other), which adds another rank's, or inherit from torchmetrics.Metric."
        )
    for other in others:
        # torcheval's takes a list.
        first.merge_state([other] if type(first).__module__.startswith("torcheval") else other)
    if hasattr(first, "sync"):
        first._to_sync = False  # noqa: SLF001
    return first


def _flattened(name: str, result: Any) -> Iterator[tuple[str, float]]:
    result = result.tolist() if hasattr(result, "tolist") else result
    if isinstance(result, Mapping | list | tuple):
        for key, each in result.items() if isinstance(result, Mapping) else enumerate(result):
            yield from _flattened(f"{name}/{key}", each)
    else:
        yield name, float(result)

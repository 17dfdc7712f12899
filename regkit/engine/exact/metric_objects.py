"""Gives every rank's metric objects the updates that one process would make, in its order.

Merging the ranks' states would add floats in an order that depends on their number. So inside a
batch an object's calls go to a scratch copy and are recorded, and afterwards all ranks replay all.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from regkit.engine.holdings import has_methods, holdings_of, is_metric
from regkit.registry.errors import UserError
from regkit.runtime import collectives
from regkit.runtime.devices import map_tensors
from regkit.runtime.patching import patched

_METHODS = ("update", "forward", "reset", "compute")
_RETURNED = "(returned)"
_IS_LOGGED = "_is_logged_in_training"


class Call(NamedTuple):
    batch: tuple[int, ...]
    path: str
    method: str
    arguments: tuple[tuple[Any, ...], dict[str, Any]]


class MetricObjects:
    def __init__(self, seed_rngs: Callable[..., None]) -> None:
        self._seed_rngs = seed_rngs
        self._objects: dict[str, tuple[Any, Any]] = {}
        """By path, each with its scratch copy."""
        self.calls: list[Call] = []
        """This rank's, since the last `replay`."""
        self.returned: list[Any] = []
        """The objects that a training batch has had among its metrics, on any rank."""

    def __bool__(self) -> bool:
        return bool(self._objects)

    def find(self, holders: Mapping[str, Any], modules: Mapping[str, Any]) -> None:
        """Find the metric objects, also among the submodules in `modules`. Not inside a batch."""
        held = {p: each for n, part in holders.items() for p, each in holdings_of(n, part).items()}
        known = {id(each) for each, _ in self._objects.values()}
        for path, each in (held | dict(modules)).items():
            if is_metric(each) and has_methods(each, "update") and id(each) not in known:
                known.add(id(each))
                stop_syncing(each)
                self._objects[path] = each, copy.deepcopy(each)

    @contextmanager
    def recording(self, *batch: int) -> Iterator[None]:
        with ExitStack() as stack:
            for path, (real, scratch) in self._objects.items():
                scratch.reset()
                for method in filter(functools.partial(hasattr, real), _METHODS):
                    record = functools.partial(self._record, batch, path, method)
                    stack.enter_context(patched(real, method, record))
            yield

    def _record(
        self, batch: tuple[int, ...], path: str, method: str, /, *args: Any, **kwargs: Any
    ) -> Any:
        real, scratch = self._objects[path]
        if method != "compute":
            arguments = map_tensors(lambda tensor: tensor.detach().clone(), (args, kwargs))
            self.calls.append(Call(batch, path, method, arguments))
        elif not any(call[:3] == (batch, path, "reset") for call in self.calls):
            raise UserError(
                f"trainer.exact is not supported when {path}.compute() is called inside a batch, "
                "where it would depend on the batches that this rank has seen. Return the object "
                "in Output.metrics, or reset() it at the start of the batch."
            )
        result = getattr(scratch, method)(*args, **kwargs)
        if hasattr(scratch, "_forward_cache"):  # where a LightningModule's log finds the value
            real._forward_cache = scratch._forward_cache  # noqa: SLF001
        return result

    def record_returned(self, values: Iterable[Any]) -> None:
        new = set(map(id, values)) - set(map(id, self.returned))
        paths = (path for path, (real, _) in self._objects.items() if id(real) in new)
        self.calls += [Call((), path, _RETURNED, ((), {})) for path in paths]

    @torch.no_grad()
    def replay(self, has_batch: bool = True) -> bool:
        """Apply all ranks' recorded calls, and return whether any had a batch. All call this."""
        by_rank, self.calls = collectives.gather((has_batch, self.calls)), []
        for call in (call for _, calls in by_rank for call in calls):
            if call.method == _RETURNED:
                self.returned.append(self._objects[call.path][0])
                mark_as_logged(self.returned[-1])
                continue
            self._seed_rngs("metric", *call.batch)
            args, kwargs = call.arguments
            getattr(self._objects[call.path][0], call.method)(*args, **kwargs)
        return any(had for had, _ in by_rank)


def mark_as_logged(metric: Any) -> None:
    """Mark a metric object of training, so that a resume knows to reset it before a logged step."""
    getattr(metric, "__dict__", {})[_IS_LOGGED] = True


def is_logged(value: Any) -> bool:
    return is_metric(value) and _IS_LOGGED in getattr(value, "__dict__", ())


def stop_syncing(metric: Any) -> None:
    """Keep torchmetrics from adding up the ranks' states, since each has had all updates."""
    for each in holdings_of("", metric).values():
        if hasattr(each, "distributed_available_fn"):
            each.distributed_available_fn = bool  # returns False, and can be pickled

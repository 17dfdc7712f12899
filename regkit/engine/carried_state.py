"""Tests whether a task's result for one batch depends on the batch before, as an RNN's may."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
from torch import Tensor

from regkit.engine.data.fetching import Fetcher, fingerprint_of
from regkit.engine.data.trial_samples import first_samples
from regkit.engine.holdings import is_metric
from regkit.engine.snapshot import RestoreError, Snapshot, unobserved
from regkit.kinds.records import Output
from regkit.runtime import collectives

_STATE = (Tensor, numpy.ndarray, list, float)


def carries_state(
    holders: Mapping[str, Any],
    fetcher: Fetcher,
    sizes: Sequence[int],
    forward: Callable[[Any, int, int], Any],
) -> bool:
    """Return whether a batch's result depends on the batch before. All ranks call this.

    `forward` takes a batch, its size and its number. The first of the batch `sizes` that works is
    used, since the state may have a fixed size.
    """

    def trial(size: int) -> bool:
        samples = first_samples(fetcher, 2 * size)
        snapshot = Snapshot({**holders, "collate": fetcher.collate})
        snapshot.enter_long_containers(tuple(holders))
        if snapshot.iterator:  # so one process evaluates, which is right in any case
            return True
        parts = samples[:size], samples[size:]

        def on_part(number: int) -> Any:
            part = copy.deepcopy(parts[number])
            return forward(fetcher.collate(part), len(part), number)

        return bool(parts[1]) and _depends_on_first(snapshot, on_part)

    carries = False
    for size in dict.fromkeys(sizes):
        try:
            with unobserved():
                carries = trial(size)
            break
        except RestoreError:
            raise
        except Exception:  # the evaluation itself reports it
            continue
    return any(collectives.gather(carries))


def _depends_on_first(snapshot: Snapshot, forward: Callable[[int], Any]) -> bool:
    try:
        with snapshot:
            first = forward(0)
        if not snapshot.has_changes():
            return False
        metrics = list(
            filter(is_metric, first.metrics.values() if isinstance(first, Output) else ())
        )

        def second() -> str:
            for metric in metrics:
                metric.reset()
            result = forward(1)
            if isinstance(result, Output):
                result = [
                    result.loss,
                    *(each for each in result.metrics.values() if not is_metric(each)),
                ]
            states = [v for each in metrics for v in vars(each).values() if isinstance(v, _STATE)]
            return fingerprint_of([result, states])

        with snapshot:
            in_order = second()
        snapshot.restore()
        with snapshot:
            return second() != in_order
    finally:
        snapshot.restore()

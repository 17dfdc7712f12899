"""Tests whether a task's result for one batch depends on the batch before, as an RNN's may."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from regkit.engine.data.fetching import Fetcher, fingerprint_of
from regkit.engine.data.trial_samples import first_samples
from regkit.engine.holdings import is_metric
from regkit.engine.snapshot import RestoreError, Snapshot, unobserved
from regkit.kinds.records import Output
from regkit.runtime import collectives


def carries_state(
    holders: Mapping[str, Any], fetcher: Fetcher, size: int, forward: Callable[[Any, int, int], Any]
) -> bool:
    """All ranks call this. `forward` takes a batch, its size and its number."""

    def trial() -> bool:
        samples = first_samples(fetcher, 2 * size)
        snapshot = Snapshot({**holders, "collate": fetcher.collate})
        snapshot.require_no_iterators()
        parts = samples[:size], samples[size:]

        def on_part(number: int) -> Any:
            part = copy.deepcopy(parts[number])
            return forward(fetcher.collate(part), len(part), number)

        return bool(parts[1]) and _depends_on_first(snapshot, on_part)

    try:
        with unobserved():
            carries = trial()
    except RestoreError:
        raise
    except Exception:  # which the evaluation itself reports
        carries = False
    return any(collectives.gather(carries))


def _depends_on_first(snapshot: Snapshot, forward: Callable[[int], Any]) -> bool:
    try:
        with snapshot:
            forward(0)
        if not snapshot.has_changes():
            return False
        with snapshot:
            in_order = _fingerprint(forward(1))
        snapshot.restore()
        with snapshot:
            return _fingerprint(forward(1)) != in_order
    finally:
        snapshot.restore()


def _fingerprint(result: Any) -> str:
    if isinstance(result, Output):
        result = [result.loss, *(each for each in result.metrics.values() if not is_metric(each))]
    return fingerprint_of(result)

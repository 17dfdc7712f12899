"""Finds a metric that a task gives as a plain number, although it is not a mean over the batch."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple


class Scores(NamedTuple):
    """What a task gives for one batch. Each of the `metrics` has its value and its weight."""

    loss: float
    weight: float
    metrics: Mapping[str, tuple[float, float]]


def _mean(pairs: Iterable[tuple[float, float]]) -> float:
    counted = [(value, weight) for value, weight in pairs if weight]
    total = sum(weight for _, weight in counted)
    return sum(value * weight for value, weight in counted) / (total or math.nan)


def refusal_of_scores(whole: Scores, parts: Sequence[Scores], tolerance: float) -> str | None:
    """Return a refusal if a batch's metric is neither the mean nor the sum of its parts'."""
    # Only an equal loss shows that the parts had the whole's outputs.
    if not math.isclose(_mean((e.loss, e.weight) for e in parts), whole.loss, rel_tol=1e-5):
        return None
    for name, (value, _) in whole.metrics.items():
        pairs = [each.metrics.get(name, (math.nan, 1)) for each in parts]
        mean, total = _mean(pairs), sum(each for each, _ in pairs)
        allowed = tolerance * max(abs(mean), abs(value), 1e-3)
        if abs(mean - value) > allowed and abs(total - value) > allowed:
            return (
                f"The metric '{name}' would be wrong in an evaluation, since regkit takes a number "
                f"for a mean over the batch. It is {value:.4g} for a few samples, and {mean:.4g} "
                "on average when they are cut. For a mean over other things than the loss's, give "
                "the pair (mean, count). For a score such as an RMSE or an F1, give an object with "
                "compute() and reset(), as torchmetrics has. If you mean its mean over batches, "
                f"name it 'batch_{name}'."
            )
    return None

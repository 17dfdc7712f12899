"""Cuts a curve down to what a browser can draw, without losing its spikes."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy


def curve(steps: Sequence[float], values: Sequence[float], stretches: int) -> dict[str, Any]:
    """Of each stretch it keeps the lowest value, the highest, and the first that is not finite."""
    order = numpy.argsort(steps, kind="stable")
    x, y = numpy.asarray(steps)[order], numpy.asarray(values)[order]
    if len(x) <= 3 * stretches:
        return _points(x.tolist(), y.tolist())
    kept, middles, means = {0, len(x) - 1}, [], []
    for stretch in numpy.array_split(numpy.arange(len(x)), stretches):
        is_finite = numpy.isfinite(y[stretch])
        kept.update(stretch[~is_finite][:1].tolist())
        if len(sound := stretch[is_finite]):
            kept.update(sound[[y[sound].argmin(), y[sound].argmax()]].tolist())
            middles.append(round(x[sound].mean()))
            means.append(float((y[sound] / len(sound)).sum()))  # a plain sum could overflow
    chosen = sorted(kept)
    # Smoothing the extremes would give the middle of the range, which spikes pull far off.
    thinned = {"logged": len(x), "means": _points(middles, means)}
    return _points(x[chosen].tolist(), y[chosen].tolist()) | thinned


def _points(steps: Sequence[float], values: Sequence[float]) -> dict[str, Any]:
    return {
        "x": [int(step) if step % 1 == 0 else step for step in steps],
        "y": [float(f"{v:.8g}") if math.isfinite(v) else json.dumps(v) for v in values],
    }

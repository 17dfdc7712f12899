"""Reads metrics.jsonl, and cuts its curves, text and images down to what a page can show."""

import base64
import json
import math
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy

from regkit.runs.metrics import NOT_FINITE_TEXTS

_MOST_OF_A_NAME = 20
_MOST_CHARACTERS = 20_000
_PNG = b"\x89PNG\r\n\x1a\n"
Series = tuple[Sequence[float], Sequence[float]]
"""Steps and values."""


class History:
    """metrics.jsonl by name. It is read a line at a time, and a damaged line is skipped."""

    def __init__(self, path: Path) -> None:
        self.scalars: defaultdict[str, tuple[array[float], array[float]]] = defaultdict(
            lambda: (array("d"), array("d"))
        )
        """Steps and values."""
        self.samples: defaultdict[str, list[tuple[int, Any]]] = defaultdict(list)
        self.damaged_lines: list[int] = []
        if not path.exists():
            return
        with path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                try:
                    self._add(json.loads(line.decode()))
                except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
                    if line.endswith(b"\n"):  # a torn last line is what a crash leaves
                        self.damaged_lines.append(number)

    def _add(self, row: dict[str, Any]) -> None:
        step = row.pop("step")
        if not math.isfinite(step):
            raise ValueError(step)
        for name, value in row.items():
            if isinstance(value, float | int) or value in NOT_FINITE_TEXTS:
                steps, values = self.scalars[name]
                values.append(float(value))
                steps.append(step)
            elif isinstance(value, str) or (isinstance(value, dict) and "image" in value):
                self.samples[name].append((step, value))


def curve(steps: Sequence[float], values: Sequence[float], stretches: int) -> dict[str, Any]:
    """Downsample a curve to each stretch's lowest, highest and first non-finite value."""
    x, y = _by_step((steps, values))
    if len(x) <= 3 * stretches:
        return _points(x.tolist(), y.tolist())
    kept, middles, means = {0, len(x) - 1}, [], []
    for stretch in numpy.array_split(numpy.arange(len(x)), stretches):
        is_finite = numpy.isfinite(y[stretch])
        kept.update(stretch[~is_finite][:1].tolist())
        if len(finite := stretch[is_finite]):
            kept.update(finite[[y[finite].argmin(), y[finite].argmax()]].tolist())
            middles.append(round(x[finite].mean()))
            means.append(float((y[finite] / len(finite)).sum()))  # a plain sum could overflow
    chosen = sorted(kept)
    # Smoothing the extremes would give the middle of the range, which spikes pull far off.
    thinned = {"logged": len(x), "means": _points(middles, means)}
    return _points(x[chosen].tolist(), y[chosen].tolist()) | thinned


def mean_curve(runs: Sequence[Series], stretches: int) -> dict[str, Any]:
    """Return the mean curve of runs, with `std` and `n` at each step.

    A run counts from its first step to its last, while it is finite.
    Folds of unequal size log at different steps, so a run is interpolated between its own.
    """
    series = list(map(_by_step, runs))
    x = numpy.unique(numpy.concatenate([steps for steps, _ in series]))
    if all(len(steps) == 1 for steps, _ in series):  # such as tests, after stopping early
        x = x[-1:]
        series = [(x, values) for _, values in series]
    n, mean, squares = numpy.zeros((3, len(x)))
    with numpy.errstate(all="ignore"):
        for steps, values in series:  # Welford's method
            y = numpy.interp(x, steps, values)
            # A fold that ends a step before the others must not make the mean jump there.
            slack = numpy.median(numpy.diff(steps)) / 2 if len(steps) > 1 else 0
            counts = numpy.isfinite(y) & (x >= steps[0] - slack) & (x <= steps[-1] + slack)
            n += counts
            gap = y[counts] - mean[counts]
            mean[counts] += gap / n[counts]
            squares[counts] += gap * (y[counts] - mean[counts])
        std = numpy.sqrt(squares / numpy.maximum(n - 1, 1))
    made = curve(x.tolist(), numpy.where(n > 0, mean, math.nan).tolist(), stretches)
    for part in filter(None, [made, made.get("means")]):
        at = numpy.searchsorted(x, part["x"]).clip(max=len(x) - 1)
        part |= {"std": _points([], std[at].tolist())["y"], "n": n[at].astype(int).tolist()}
    return made


def first_not_finite(series: Series) -> int | None:
    x, y = _by_step(series)
    return next(map(int, x[~numpy.isfinite(y)]), None)


def _by_step(series: Series) -> tuple[Any, Any]:
    order = numpy.argsort(series[0], kind="stable")
    return numpy.asarray(series[0])[order], numpy.asarray(series[1])[order]


def _points(steps: Sequence[float], values: Sequence[float]) -> dict[str, Any]:
    return {
        "x": [int(step) if step % 1 == 0 else step for step in steps],
        "y": [float(f"{v:.8g}") if math.isfinite(v) else json.dumps(v) for v in values],
    }


def file_inside(folder: Path, relative: Any) -> Path | None:
    """Return the path if it is a regular file inside `folder` once links are followed, or None."""
    try:
        path = (folder / relative).resolve()
        return path if path.is_relative_to(folder.resolve()) and path.is_file() else None
    except (OSError, ValueError, TypeError, RuntimeError):
        return None


def embed(
    folder: Path, logged: Mapping[str, Sequence[tuple[int, Any]]], max_bytes: int
) -> dict[str, list[dict[str, Any]]]:
    """Return the logged text and images for the page. Images fill `max_bytes`, newest first."""
    chosen = [
        (name, *sample) for name, samples in logged.items() for sample in _evenly_spaced(samples)
    ]
    shown: dict[str, list[dict[str, Any]]] = {name: [] for name in logged}
    chosen.sort(key=lambda sample: sample[1])
    for name, step, value in reversed(chosen):
        if isinstance(value, str):
            cut = "\n[the rest is in metrics.jsonl]" * (len(value) > _MOST_CHARACTERS)
            sample = {"text": value[:_MOST_CHARACTERS] + cut}
        else:
            sample = _image(folder, value["image"], max_bytes)
            max_bytes -= len(sample.get("image", "")) * 3 // 4
        shown[name].insert(0, {"step": step} | sample)
    return shown


def _evenly_spaced(samples: Sequence[tuple[int, Any]]) -> list[tuple[int, Any]]:
    gaps, last = _MOST_OF_A_NAME - 1, len(samples) - 1
    return [samples[at] for at in sorted({last * gap // gaps for gap in range(gaps + 1)})]


def _image(folder: Path, relative: Any, max_bytes: int) -> dict[str, str]:
    if not (path := file_inside(folder, relative)):
        return {"missing": f"{relative} is not a file in the run folder."}
    try:
        if path.stat().st_size > max_bytes:
            return {"missing": f"{relative} is left out, to keep this page small."}
        content = path.read_bytes()
    except OSError as error:
        return {"missing": f"{relative} cannot be read: {error.strerror}."}
    if not content.startswith(_PNG):
        return {"missing": f"{relative} is not a PNG image."}
    return {"image": "data:image/png;base64," + base64.b64encode(content).decode()}

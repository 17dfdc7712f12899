"""Says which rows of which files a dataset's samples are, so that two datasets can be compared.

A built-in dataset has a method `origins(indices)`, which returns a list of `Origin`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy
from torch.utils.data import ConcatDataset, Subset

from regkit.components.permutation import Indices

_FILE_LENGTH = 2**40
"""The nominal length of each file, so that positions in a text do not depend on the tokenizer."""


class Origin(NamedTuple):
    """Ranges of rows or tokens in one source."""

    file: Path | None
    part: str
    """Tells apart the sources in one file, or names a source that is no file."""
    starts: Indices
    stops: Indices
    is_windows: bool = False
    """Whether the ranges are context windows, which shift a split's boundary by about one."""


Origins = list[Origin | None]
"""None stands for samples that have no known origin."""


def rows_in(file: Path | None, part: str, rows: Indices) -> Origins:
    return [Origin(file, part, rows, rows + 1)]


def stretches_in(
    files: Sequence[Path], part: str, starts: Any, stops: Any, total: int, is_windows: bool = False
) -> Origins:
    """Map ranges among `total` tokens or documents back to the files that were concatenated."""
    bounds = numpy.cumsum([0, *(Path(file).stat().st_size for file in files)]) / 1.0
    starts, stops = (each / total * bounds[-1] for each in (starts, stops))
    found: Origins = []
    for number, at in grouped(bounds.searchsorted((starts + stops) / 2, "right") - 1):
        first, last = bounds[number : number + 2]
        shares = (numpy.clip((each[at] - first) / (last - first), 0, 1) for each in (starts, stops))
        low, high = ((each * _FILE_LENGTH).astype("i8") for each in shares)
        found.append(Origin(Path(files[number]), part, low, high, is_windows))
    return found


def grouped(numbers: Indices) -> list[tuple[int, Indices]]:
    """Return each distinct number with the indices at which it occurs."""
    order = numpy.argsort(numbers, kind="stable")
    groups = numpy.split(order, numpy.flatnonzero(numpy.diff(numbers[order])) + 1)
    return [(int(numbers[places[0]]), places) for places in groups if len(places)]


def origins_of(dataset: Any, indices: Indices) -> Origins:
    """Return the samples' origins through any wrappers.

    A user's subclass may pick other rows, so its origins are unknown.
    """
    kind = type(dataset)
    if kind is Subset:
        chosen = dataset.indices
        if isinstance(chosen, Sequence):  # converting all of a long list would be slow
            inner = numpy.array([chosen[index] for index in indices.tolist()], "i8")
        else:
            inner = numpy.asarray(chosen, "i8")[indices]
        return origins_of(dataset.dataset, inner % len(dataset.dataset))
    if kind is ConcatDataset:
        starts = numpy.array([0, *dataset.cumulative_sizes])
        return [
            origin
            for number, at in grouped(starts.searchsorted(indices, "right") - 1)
            for origin in origins_of(dataset.datasets[number], indices[at] - starts[number])
        ]
    if kind.__module__.startswith("regkit.components.") and hasattr(kind, "origins"):
        return list(dataset.origins(indices))
    return [None]

"""Identifies the samples of built datasets, and keeps the training data's in the run folder."""

import io
import itertools
import os
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy
from torch.utils.data import Subset

from regkit.components.datasets.origins import origins_of
from regkit.components.permutation import Indices
from regkit.debug.hashing import fingerprint
from regkit.engine.data.fetching import Fetcher, declares, is_stream
from regkit.engine.data.forks import call_in_fork, holds_queue, unshare_files
from regkit.engine.holdings import walk
from regkit.experiment.inputs import fingerprint_of_file
from regkit.registry.errors import UserError
from regkit.runs.durable import replace_file
from regkit.runs.folder import RunFolder

FILE_NAME = "trained-on.npz"
_MOST_TRACED, _MOST_READ, _USUALLY_READ, _LEAST_READ, _AT_EACH_END = 2**18, 2**16, 2048, 8, 256
_USUAL_SECONDS, _MOST_SECONDS, _SECONDS_TO_ANSWER = 0.25, 1.5, 0.4
_SECONDS_FOR_RECORD, _OPENING = 0.03, 16


class Stretches(NamedTuple):
    """The parts of one source that a dataset takes, sorted and apart from each other."""

    content: int
    path: int
    """Hashes that name the source. A copy shares the first, and an edited file the second."""
    window: int
    """The length of a window of text, or 0 for whole rows."""
    starts: Indices
    stops: Indices


@dataclass(frozen=True)
class SampleSet:
    """What is known of a dataset's samples. Of a large one, it is both ends and a spread."""

    size: int
    """0 for a stream."""
    stretches: list[Stretches] = field(default_factory=list)
    is_traced: bool = False
    """Whether the stretches account for every sample that was looked at."""
    fingerprints: list[int] = field(default_factory=list)
    draws: bool = False
    """Whether a sample depends on the seed that it is loaded with."""
    opening: dict[int, tuple[float, int]] = field(default_factory=dict)
    """The first samples' first fields, as a leading number and a fingerprint. It is not stored."""


def _number(value: Any) -> int:
    return int(fingerprint(value), 16) >> 1


def _indices(size: int, most: int) -> Indices:
    """Return distinct indices, so that any first few have both ends and a spread."""
    ends = numpy.arange(min(size, _AT_EACH_END))
    spread = numpy.random.default_rng(0).choice(size, min(size, most), replace=False)
    mixed = numpy.stack([ends, size - 1 - ends, spread[: len(ends)]], 1).ravel()
    mixed = numpy.concatenate([mixed, spread[len(ends) :]])
    return mixed[numpy.sort(numpy.unique(mixed, return_index=True)[1])]


def traced(dataset: Any) -> SampleSet:
    """Find the files and rows that a dataset takes, without loading a sample."""
    if is_stream(dataset):
        return SampleSet(0)
    size = len(dataset)
    indices = numpy.arange(size) if size <= _MOST_TRACED else _indices(size, _MOST_READ)
    origins, stretches = origins_of(dataset, indices), []
    by_source: dict[Any, list[Any]] = {}
    for origin in filter(None, origins):
        by_source.setdefault((origin.file, origin.part), []).append(origin)
    for (file, part), own in by_source.items():
        starts, stops = (numpy.concatenate(each) for each in list(zip(*own, strict=True))[2:4])
        window = int((stops - starts).max()) * any(each.is_windows for each in own)
        starts, stops = numpy.sort(starts), numpy.sort(stops)
        is_apart = starts[1:] > stops[:-1]
        starts, stops = starts[numpy.r_[True, is_apart]], stops[numpy.r_[is_apart, True]]
        content = _number([file and fingerprint_of_file(file, blocks=32, block_bytes=4096), part])
        path = _number([file and os.path.realpath(file), part])
        stretches.append(Stretches(content, path, window, starts, stops))
    return SampleSet(size, stretches, None not in origins)


def with_fingerprints(
    sets: Mapping[str, SampleSet],
    fetchers: Mapping[str, Fetcher],
    affordable: int,
    is_undecided: Callable[[dict[str, SampleSet]], bool],
) -> dict[str, SampleSet]:
    """Load samples of these datasets in turn, in a fork, so that the run is left as it was.

    The reading is brief, unless the run can afford more samples or the result `is_undecided`.
    """
    # Rows settle most later comparisons, so their record needs few fingerprints.
    is_for_record = list(fetchers) == ["train"] and sets["train"].is_traced
    seconds = _SECONDS_FOR_RECORD if is_for_record else _USUAL_SECONDS

    def read() -> dict[str, SampleSet]:
        found = {name: replace(each, fingerprints=[], opening={}) for name, each in sets.items()}
        readers = [_read(fetcher, found, name) for name, fetcher in fetchers.items()]
        deadline, usual_end = time.monotonic() + _MOST_SECONDS, time.process_time() + seconds
        next_look = max(_LEAST_READ, affordable // max(1, len(readers)))
        for count, _ in enumerate(itertools.zip_longest(*readers), start=1):
            if time.monotonic() > deadline or count >= _MOST_READ:
                break
            if count >= next_look and (count >= _USUALLY_READ or time.process_time() > usual_end):
                if not is_undecided(found):
                    break
                next_look = 2 * count
        return found

    answer = call_in_fork(read, _MOST_SECONDS + _SECONDS_TO_ANSWER) if fetchers else None
    return answer or dict(sets)


def _read(fetcher: Fetcher, found: dict[str, SampleSet], name: str) -> Iterator[None]:
    """Add one fingerprint per iteration. Errors are ignored, since the run itself reports them."""
    dataset, fingerprints = fetcher.dataset, found[name].fingerprints
    fetcher.collate = lambda samples: samples[0]

    def load(index: int) -> int:
        _InputRecorder.first_input = None
        sample = fetcher.seeded_batch([index], 0)
        if index < _OPENING:
            with suppress(Exception):
                given = _fields(sample)[0]
                found[name].opening[index] = float(numpy.ravel(given)[0]), _number(given)
        return _InputRecorder.first_input or _number(_content(sample))

    with suppress(Exception):
        if holds_queue(fetcher):
            return
        unshare_files(fetcher)
        if is_stream(dataset):
            fetcher.seed(0, 0)
            for sample in () if declares(dataset, "unrepeatable") else dataset:
                fingerprints.append(_number(_content(sample)))
                yield
            return
        _wrap_transforms(dataset)
        first = None
        with suppress(Exception):
            first = load(0)  # under the dataset's own seeds, since it may build its data now
        # One seed for every sample, so that the same augmentation does not hide the same sample.
        fetcher.name, fetcher.base_seed = "", 0
        for index in _reading_order(dataset):
            with suppress(Exception):
                fingerprints.append(load(index))
            if index == 0:
                found[name] = replace(found[name], draws=fingerprints != [first])
            yield


def _reading_order(dataset: Any) -> Iterator[int]:
    """Yield distinct indices, with the first few cheaply."""
    usual = _indices(len(dataset), _USUALLY_READ)
    if isinstance(dataset, Subset) and len(dataset) > len(usual):
        # Two random splits of a large dataset meet soonest in its first rows.
        rows = numpy.asarray(dataset.indices)
        lowest = rows.argpartition(len(usual))[: len(usual)]
        usual = numpy.stack([usual, lowest[rows[lowest].argsort()]], 1).ravel()
    yield from dict.fromkeys(usual.tolist())
    more = _indices(len(dataset), _MOST_READ)
    yield from more[~numpy.isin(more, usual)].tolist()


class _InputRecorder:
    """Wraps a transform, and fingerprints the first array that a sample passes to any of them."""

    first_input: int | None = None

    def __init__(self, transform: Any) -> None:
        self._transform = transform

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transform, name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        given = next(iter([*arguments, *options.values()]), None)
        if _InputRecorder.first_input is None and any(map(_is_array, _fields(given))):
            _InputRecorder.first_input = _number(_content(given))
        return self._transform(*arguments, **options)


def _wrap_transforms(dataset: Any) -> None:
    for _, each in list(itertools.islice(walk({"": dataset}), 1000)):
        own = getattr(each, "__dict__", None)
        for name in ("transform", "transforms") if isinstance(own, dict) and own else ():
            if callable(held := vars(each).get(name)):
                vars(each)[name] = _InputRecorder(held)
            elif isinstance(held, list) and held and callable(held[0]):
                vars(each)[name] = [_InputRecorder(held[0]), *held[1:]]


def _fields(sample: Any) -> list[Any]:
    if isinstance(sample, Mapping):
        return list(sample.values())
    return list(sample) if isinstance(sample, list | tuple) and len(sample) < 16 else [sample]


def _is_array(value: Any) -> bool:
    if hasattr(value, "shape"):
        return any(size > 1 for size in value.shape)
    return hasattr(value, "getbands") or (isinstance(value, list) and len(value) > 1)


def _content(sample: Any) -> Any:
    """Return a sample's inputs, without a target, index or weight, which may differ for them."""
    fields = _fields(sample)
    if len(fields) == 2 and not isinstance(sample, Mapping) and _is_array(fields[0]):
        return fields[0]
    if not any(map(_is_array, fields)):
        return sample
    kept = [each for each in fields if _is_array(each) or isinstance(each, str)]
    return kept if kept[1:] else kept[0]


def save(run: RunFolder, samples: SampleSet) -> None:
    """Store hashes and row numbers, and nothing of the data. Differences compress well."""
    edges = [numpy.stack(each[3:], 1).ravel() for each in samples.stretches]
    numpy.savez_compressed(
        buffer := io.BytesIO(),
        facts=numpy.array([samples.size, samples.is_traced, samples.draws], "i8"),
        fingerprints=numpy.array(samples.fingerprints, "i8"),
        sources=numpy.array([(*each[:3], len(each.starts)) for each in samples.stretches], "i8"),
        edges=numpy.diff(numpy.concatenate([numpy.zeros(1, "i8"), *edges])),
    )
    replace_file(run.dir / FILE_NAME, buffer.getvalue())


def is_saved(run: RunFolder) -> bool:
    return (run.dir / FILE_NAME).exists()


def load(run: RunFolder) -> SampleSet:
    try:
        with numpy.load(run.dir / FILE_NAME, allow_pickle=False) as saved:
            edges, stretches = saved["edges"].cumsum().reshape(-1, 2), []
            for content, path, window, count in saved["sources"].tolist():
                stretches.append(Stretches(content, path, window, *edges[:count].T))
                edges = edges[count:]
            size, is_traced, draws = saved["facts"].tolist()
            return SampleSet(size, stretches, is_traced, saved["fingerprints"].tolist(), draws)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        fix = "Delete it to trust that the held-out data is new to that run."
        raise UserError(f"{run.dir / FILE_NAME} is damaged. {fix}") from None

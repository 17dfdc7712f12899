"""Refuses a `predict --input` that the run's dataset would augment, or fit itself to.

Both checks compare outcomes: what the model receives for a sample has to be the same whatever the
seed, and whatever other rows its file has.
"""

import copy
import functools
import itertools
import operator
import os
import shlex
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from regkit.config.component import Component, nested
from regkit.config.problems import dotted
from regkit.config.signatures import signature_of
from regkit.config.tree import Tree, walk
from regkit.debug.hashing import fingerprint
from regkit.engine.data.fetching import Fetcher, is_stream
from regkit.experiment.builder import PartBuilder
from regkit.experiment.excerpts import Excerpt, Rows, ways_to_cut
from regkit.kinds.contracts import Dataset
from regkit.kinds.cross_checks import is_built_in
from regkit.registry.errors import UserError
from regkit.runs.folder import RunFolder
from regkit.runs.text import show_path
from regkit.runtime import devices
from regkit.runtime.seeding import generators_restored, global_states, seed_all

_TARGETS = ("label", "labels", "target", "targets", "y", "id", "index")
_MOST_SAMPLES, _MOST_LOADS, _ENOUGH_ROWS = 4096, 1024, 16
_EXCERPT_SIZES = (256, 16, 2048)
"""The first that works is used. The others suit rows of many samples, and long windows."""
Sample = list[Tensor]
Inputs = Callable[[Any], Sample]
"""Returns the tensors that the model receives for a batch."""


def check_input(
    builder: PartBuilder, fetcher: Fetcher, inputs: Inputs, source: Path, run: RunFolder
) -> None:
    """Check data.test, which is the run's dataset with `source` as its path."""
    part = builder.parts["data"]["test"]
    split = next((name for name in ("test", "val") if run.config["data"][name]), "train")
    own = Tree(run.config, {}).get(key := ("data", split))
    datasets = [e for e in nested(part) if isinstance(e, Component) and e.kind is Dataset]
    with generators_restored():
        if _is_random(_built(builder, part) if is_stream(fetcher.dataset) else fetcher, inputs):
            transforms = (at for at, value in walk(own, key) if value and at[-1] == "transform")
            example = next((f", as with {dotted(at)}=null" for at in transforms), "")
            raise UserError(
                f"{dotted(key)} changes its samples at random, so {show_path(source)} would be "
                f"augmented. Leave out its random transforms{example}. If that is meant, name the "
                "dataset in place of --input: data.test=DATASET."
            )
        if all(map(is_built_in, datasets)):
            return
        reader, place = next(_places(datasets, source))
        earlier = (Path(v) for at, v in walk(own) if at[-1:] == (place,) and isinstance(v, str))
        files = (source, *earlier)
        try:
            if not _refits(functools.partial(_read, builder, part, inputs, source), files):
                return
            error = None
        except Exception as caught:
            error = caught
    if error is None or "unlabelled" not in signature_of(reader.factory).arguments:
        name = next(str(each.name) for each in datasets if not is_built_in(each)).rpartition("/")[2]
        at = (*reader.key[2:], place)
        overrides = [f"data.test=${{{dotted(key)}}}"] * (split != "test")
        overrides.append(f"data.test.{dotted(at)}={show_path(source)}")
        cause = (
            f"In '{name}', a sample depends on the other rows of its file"
            if error is None
            else f"regkit cannot test whether '{name}' fits itself to the file that it reads "
            f"(on an excerpt: {type(error).__name__}: {error})"
        )
        raise UserError(
            f"{cause}, so the model may misread {show_path(source)}. Have the dataset take the "
            "training data's mean, vocabulary or the like as an argument, or prepare the samples "
            "yourself for Run.predict. To read it as it is, replace --input by: "
            + shlex.join(overrides)
        ) from error


def _places(datasets: list[Component], source: Path) -> Iterator[tuple[Component, str]]:
    for dataset in datasets:
        for name, value in dataset.arguments.items():
            if any(isinstance(e, str | Path) and Path(e) == source for e in _listed(value)):
                yield dataset, name


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _built(builder: PartBuilder, part: Component) -> Fetcher:
    """Build a dataset that nothing else reads."""
    other = PartBuilder(builder.parts | {"data": {"test": part}}, builder.from_data)
    other.data, other.inherited = copy.copy(builder.data), builder.inherited
    return other.fetcher("test", other.part("data", "test"))


class _ModelCalled(BaseException):
    """Ends a task's `predict` with the arguments of its first call into the model."""


class _StandIn:
    """Passes for the model, or for a part or method of it, until it is called with tensors."""

    def __init__(self, original: Any) -> None:
        self.__wrapped__ = original  # for `inspect.signature`

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__wrapped__, name)
        return _StandIn(value) if callable(value) and not name.startswith("__") else value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _tensors([args, kwargs]):
            raise _ModelCalled(*args, kwargs)
        return self.__wrapped__(*args, **kwargs)


def model_inputs(predict: Callable[[Any, Any], object], model: Any, batch: Any) -> Sample:
    """Return the tensors that `predict(model, batch)` gives the model, which does not run."""
    received = [batch]
    with generators_restored(), suppress(Exception):  # the real prediction reports its own errors
        seed_all(devices.current(), "model inputs")
        try:
            predict(_StandIn(model), batch)
        except _ModelCalled as call:
            received = list(call.args)
    for number, each in enumerate(received):  # a whole batch still has its targets
        if isinstance(each, Mapping):
            received[number] = [value for name, value in each.items() if name not in _TARGETS]
        elif each is batch and isinstance(each, tuple | list):
            received[number] = list(each[:-1] or each)
    return [tensor.cpu() for tensor in _tensors(received)]


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    devices.map_tensors(lambda tensor: found.append(tensor) or tensor, value)  # type: ignore[func-returns-value]
    return found


def _samples(
    fetcher: Fetcher, inputs: Inputs, count: int, seed: int = 0, load: Any = operator.call
) -> list[Sample]:
    """Load the first samples, each as the model receives it. `load` calls what loads one."""
    fetcher.seed(seed)
    if is_stream(dataset := fetcher.dataset):
        return [inputs(fetcher.collate([each])) for each in itertools.islice(dataset, count)]
    indices = range(min(count, len(dataset)))
    return [inputs(load(functools.partial(fetcher.batch, [index]))) for index in indices]


def _is_random(fetcher: Fetcher, inputs: Inputs) -> bool:
    if getattr(fetcher.dataset, "draws_nothing", False) is True:
        return False

    start = copy.deepcopy(getattr(fetcher.dataset, "state_dict", lambda: None)())
    fetcher.seed(0)
    before, first = global_states(torch.device("cpu")), _samples(fetcher, inputs, 32)
    # A transform that draws may apply to few samples.
    repeats = (
        _MOST_LOADS // max(1, len(first)) if global_states(torch.device("cpu")) != before else 1
    )
    for seed in range(1, repeats + 1):
        if start is not None:
            fetcher.dataset.load_state_dict(copy.deepcopy(start))
        again = _samples(fetcher, inputs, 32, seed)
        if again and fingerprint(again) != fingerprint(first):
            return True
    return False


def _read(
    builder: PartBuilder,
    part: Component,
    inputs: Inputs,
    source: Path,
    rows: Rows,
    with_neighbours: bool,
    indices: Sequence[int],
) -> list[Sample]:
    """Return the samples of a dataset that reads some of `rows` in place of `source`."""
    with tempfile.TemporaryDirectory() as folder:
        excerpt = Excerpt(Path(folder), rows, indices)

        def moved(path: Path) -> Path:
            if with_neighbours:
                excerpt.copy_small_files(rows.source.parent if path == source else path)
            return excerpt.path(rows.source if path == source else path)

        def read() -> list[Sample]:
            fetcher = _built(builder, redirected)
            return _samples(fetcher, inputs, _MOST_SAMPLES, load=excerpt.supplying)

        redirected = _with_paths(part, moved)
        return excerpt.supplying(read)


def _refits(read: Callable[..., list[Sample]], files: Sequence[Path]) -> bool:
    """Test `files` until one has enough rows. Raise the first error if none can be tested."""
    errors: list[Exception] = []
    most_rows = 0
    for file in files:
        try:
            ways = ways_to_cut(file)
        except Exception as error:
            errors.append(error)
            continue
        for rows in ways:
            # A neighbour may be a cache, which makes the dataset ignore the excerpt.
            for with_neighbours, size in itertools.product((True, False), _EXCERPT_SIZES):
                read_rows = functools.partial(read, rows, with_neighbours)
                size = min(size, rows.size)
                try:
                    if _depends_on_later_rows(read_rows, size) or _depends_on_order(
                        read_rows, size
                    ):
                        return True
                except Exception as error:
                    errors.append(error)
                else:
                    most_rows = max(most_rows, size)
                    break
        if most_rows >= _ENOUGH_ROWS:
            break
    if not most_rows:
        raise errors[0] if errors else ValueError("it has no rows")
    return False


def _depends_on_later_rows(read: Callable[[Sequence[int]], list[Sample]], size: int) -> bool:
    """Return whether samples change when rows are appended. Raise if no excerpts would tell."""
    whole, is_tested = read(range(size)), False
    if len(whole) == _MOST_SAMPLES:
        raise ValueError(f"{size} rows give {_MOST_SAMPLES} samples or more")
    error: Exception = ValueError("fewer rows do not give fewer samples")
    shorter = [range(count) for count in sorted({2, 4, 16, size // 2, size - 1}) if count > 1]
    # A few rows at the start may have the largest value, or every category, by chance.
    for rows in (*shorter, range(2, 4), range(4, 6), range(6, 8)):
        if rows.stop >= size:
            continue
        try:
            few = read(rows)
            many = read(range(rows.start, min(size, 16))) if rows.start else whole
        except Exception as caught:  # it needs more rows
            error = caught
            continue
        if 0 < len(few) < len(many):
            is_tested = True
            if _have_changed(few, many, len(rows)):
                return True
    if not is_tested:
        raise error
    return False


def _have_changed(few: list[Sample], many: list[Sample], rows: int) -> bool:
    """Return whether `many` lacks samples of `few`, other than those where the file was cut."""
    if _is_same(few[-1], many[-1]) and not _is_same(few[0], many[0]):  # it reverses the rows
        few, many = few[::-1], many[::-1]
    found = [_is_among(sample, many, number) for number, sample in enumerate(few)]
    if not any(found):
        return len(few) >= min(rows, 4)
    before_the_cut = found[: len(found) - found[::-1].index(True)]
    # Where a sample is a group of rows, the group that was cut may be anywhere.
    return before_the_cut.count(False) > (2 * len(few) <= rows)


def _depends_on_order(read: Callable[[Sequence[int]], list[Sample]], size: int) -> bool:
    """Return whether reordering the first rows changes later samples.

    That shows values that are numbered as they first appear. It moves no later window.
    """
    count = min(8, size // 4)
    head = [number * (size - 1) // count for number in range(count)]
    rest = [index for index in range(size) if index not in head][:64]
    with suppress(Exception):  # it needs its rows in order
        later, first = len(read(rest)), read(head + rest)
        for turn in range(1, count):
            turned = read(head[turn:] + head[:turn] + rest)
            changed = (
                not (_is_among(sample, first, number) or _is_shifted_window(sample, first))
                for number, sample in reversed(list(enumerate(turned)))
            )
            # Some are far from the reordered rows, and they are more than those rows can give.
            far = sum(itertools.islice(changed, later // 2))
            if far and far + sum(changed) > len(first) - later:
                return True
    return False


def _with_paths(value: Any, moved: Callable[[Path], Path], name: str = "") -> Any:
    """Replace every path in a dataset's arguments, since any of them may be written to."""
    if isinstance(value, Component) and value.kind is Dataset:
        return replace(value, arguments=_with_paths(value.arguments, moved))
    if type(value) is dict:
        return {name: _with_paths(each, moved, str(name)) for name, each in value.items()}
    if type(value) is list:
        return [_with_paths(each, moved, name) for each in value]
    # A bare word, such as the split "train", may be a folder's name by chance.
    is_path = isinstance(value, str) and os.path.exists(value) and value.strip("./") != ""
    is_path = is_path and ("cache" in name or not value.isidentifier())
    return type(value)(moved(Path(value))) if is_path or isinstance(value, Path) else value


def _is_among(sample: Sample, many: list[Sample], likely: int) -> bool:
    return any(_is_same(sample, other) for other in (*many[likely : likely + 1], *many))


def _is_shifted_window(sample: Sample, windows: list[Sample]) -> bool:
    """Allow for a tokenizer that makes a token more or less where reordered rows meet."""
    if any(e.is_floating_point() or e.numel() < 2 or e.shape != sample[0].shape for e in sample):
        return False
    return sample[0].numpy().tobytes() in b"".join(each[0].numpy().tobytes() for each in windows)


def _is_same(one: Sample, other: Sample) -> bool:
    """Compare within rounding, and apart from padding to the file's longest row."""
    for short, long in zip(one, other, strict=False):
        if short.shape != long.shape:
            if short.ndim != long.ndim or short.ndim < 2 or short.shape[2:] != long.shape[2:]:
                return False
            short, long = sorted([short, long], key=lambda each: each.shape[1])
            if len(long[:, short.shape[1] :].unique()) > 1:
                return False
        start = long[:, : short.shape[1]] if short.ndim > 1 else long
        if not torch.allclose(short.double(), start.double(), 1e-5, 1e-6, equal_nan=True):
            return False
    return len(one) == len(other)

"""Refuses a `predict --input` that the run's dataset would augment, or fit itself to.

Both checks compare outcomes: a sample has to be the same whatever the seed, and whatever other
rows its file has.
"""

import copy
import functools
import itertools
import os
import random
import shlex
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from regkit.config.component import Component, nested
from regkit.config.problems import dotted
from regkit.config.signatures import signature_of
from regkit.config.tree import Tree, walk
from regkit.debug.hashing import fingerprint
from regkit.engine.data.fetching import Fetcher, is_stream
from regkit.experiment.builder import PartBuilder, is_built_in
from regkit.experiment.excerpts import Excerpt, ways_to_cut
from regkit.kinds.contracts import Dataset
from regkit.registry.errors import UserError
from regkit.runs.folder import RunFolder
from regkit.runs.text import show_path
from regkit.runtime.devices import map_tensors
from regkit.runtime.seeding import generators_restored

_TARGETS = ("label", "labels", "target", "targets", "y", "id", "index")
_MOST_SAMPLES, _MOST_LOADS = 4096, 1024
_EXCERPTS = (range(2), range(4, 6), range(16), range(256))
"""Each is compared with one that is four times as long. The last is for long windows."""
Sample = list[Tensor]


def check_input(builder: PartBuilder, fetcher: Fetcher, source: Path, run: RunFolder) -> None:
    """Check data.test, which is the run's dataset with `source` as its path."""
    part = builder.parts["data"]["test"]
    split = next((name for name in ("test", "val") if run.config["data"][name]), "train")
    own = Tree(run.config, {}).get(key := ("data", split))
    datasets = [e for e in nested(part) if isinstance(e, Component) and e.kind is Dataset]
    with generators_restored():
        if _is_random(_built(builder, part) if is_stream(fetcher.dataset) else fetcher):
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
        # An input of one row cannot show it, but the run's own file can.
        verdicts = (_refits(builder, part, source, file) for file in (source, *earlier))
        refits = next((each for each in verdicts if each is not None), None)
    if refits or (refits is None and "unlabelled" not in signature_of(reader.factory).arguments):
        name = next(str(each.name) for each in datasets if not is_built_in(each)).rpartition("/")[2]
        at = (*reader.key[2:], place)
        overrides = [f"data.test=${{{dotted(key)}}}"] * (split != "test")
        overrides.append(f"data.test.{dotted(at)}={show_path(source)}")
        cause = (
            f"In '{name}', a sample depends on the other rows of its file"
            if refits
            else f"regkit cannot test whether '{name}' fits itself to the file that it reads"
        )
        raise UserError(
            f"{cause}, so the model may misread {show_path(source)}. Have the dataset take the "
            "training data's mean, vocabulary or the like as an argument, or prepare the samples "
            "yourself for Run.predict. To read it as it is, replace --input by: "
            + shlex.join(overrides)
        )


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


def _samples(fetcher: Fetcher, count: int, seed: int = 0) -> list[Sample]:
    """Load the first samples, each as the tensors of its inputs."""
    fetcher.seed(seed)
    dataset = fetcher.dataset
    if is_stream(dataset):
        batches = (fetcher.collate([each]) for each in itertools.islice(dataset, count))
    else:
        batches = (fetcher.batch([index]) for index in range(min(count, len(dataset))))
    samples: list[Sample] = []
    for batch in batches:
        if isinstance(batch, Mapping):
            batch = [value for name, value in batch.items() if name not in _TARGETS]
        elif isinstance(batch, tuple | list):
            batch = list(batch[:-1] or batch)
        samples.append([])
        map_tensors(lambda tensor: samples[-1].append(tensor) or tensor, batch)  # type: ignore[func-returns-value]
    return samples


def _is_random(fetcher: Fetcher) -> bool:
    if getattr(fetcher.dataset, "draws_nothing", False) is True:
        return False

    def generators() -> str:
        return fingerprint([random.getstate(), numpy.random.get_state(), torch.get_rng_state()])

    start = copy.deepcopy(getattr(fetcher.dataset, "state_dict", lambda: None)())
    fetcher.seed(0)
    before, first = generators(), _samples(fetcher, 32)
    # A transform that draws may apply to few samples.
    repeats = _MOST_LOADS // max(1, len(first)) if generators() != before else 1
    for seed in range(1, repeats + 1):
        if start is not None:
            fetcher.dataset.load_state_dict(copy.deepcopy(start))
        again = _samples(fetcher, 32, seed)
        if again and fingerprint(again) != fingerprint(first):
            return True
    return False


def _refits(builder: PartBuilder, part: Component, source: Path, file: Path) -> bool | None:
    """Read excerpts of `file` in place of `source`, and compare. None means that none would do."""

    def read(indices: range, way: int) -> list[Sample]:
        with tempfile.TemporaryDirectory() as folder, suppress(Exception):  # it needs all its rows
            rows = ways_to_cut(file)[way]
            excerpt = Excerpt(Path(folder), file, rows, [i for i in indices if i < rows.size])
            excerpt.copy_small_files(file.parent)

            def moved(path: Path) -> Path:
                excerpt.copy_small_files(path := file if path == source else path)
                return excerpt.path(path)

            build = functools.partial(_built, builder, _with_paths(part, moved))
            return excerpt.supplying(lambda: _samples(build(), _MOST_SAMPLES))
        return []

    verdict = None
    for rows, by_files in itertools.product(_EXCERPTS, {False, os.path.isdir(file)}):
        if verdict is not None and rows == _EXCERPTS[-1]:
            break
        count, few = len(rows), read(rows, by_files)
        many = read(range(rows.start, rows.start + 4 * count), by_files) if few else []
        if not len(few) < len(many) < _MOST_SAMPLES:
            continue
        if not _are_among(few, many):
            return True
        # Tokens that are numbered as they first appear keep their numbers in a longer file.
        is_numbered = not any(tensor.is_floating_point() for tensor in few[0])
        if is_numbered and len(few) in (count, count + 1):
            later = read(range(rows.stop, rows.stop + count), by_files)
            if len(later) == len(few) and not _are_among(later, many, share=1):
                return True
        verdict = False
    return verdict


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


def _are_among(few: list[Sample], many: list[Sample], share: float = 0.5) -> bool:
    """Return whether that share of `few` is in `many`. The last windows of a series may differ."""
    found = [any(_is_same(sample, other) for other in many) for sample in few[:16]]
    return sum(found) >= share * len(found)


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

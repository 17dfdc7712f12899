"""Whatever the `datasets` library loads, as a table or as a stream."""

import copy
import functools
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy
from pydantic import NonNegativeInt

from regkit import Location, UserError, collate, require, suggest
from regkit.components.datasets.notes import agree_on_classes
from regkit.components.datasets.origins import Origin, Origins, grouped
from regkit.components.datasets.rows import Transforms
from regkit.components.hf.text_files import Context, Passage, Windows
from regkit.components.hf.token_store import TokenStore, in_batches, windows
from regkit.components.hf.tokenizer import Tokenized, Tokenizer, tokenizer_files
from regkit.components.tasks import IGNORED
from regkit.seeds import derive


def hf_dataset(
    source: Location,
    name: str | None = None,
    split: str = "train",
    files: Location | list[Location] | None = None,
    inputs: str | list[str] | None = None,
    target: str | None = None,
    classes: list[str | int] | None = None,
    transform: Transforms = None,
    tokenizer: Location | Tokenizer | None = None,
    context: Context = 512,
    packing: Literal["pack", "pad"] = "pack",
    streaming: bool = False,
    shuffle_buffer: NonNegativeInt = 0,
    options: dict[str, Any] | None = None,
    unlabelled: bool = False,
    *,
    run_seed: int = 0,
) -> Any:
    """`datasets.load_dataset(source, name, split=split, data_files=files, **options)`.

    `source` is a hub id, a folder, or a format such as `json` or `parquet`. A sample is a row; or,
    given columns, `inputs` after `transform`, with `target`. With a `tokenizer`, `inputs` is text:
    without a target it is cut into windows as by `tokenized-text`, and with one it is cut off at
    `context`. `classes` lists the target's names in the order of their labels. `shuffle_buffer`
    shuffles a stream, which then resumes by reading again from its start. `unlabelled` rows, for
    predictions, need no target.
    """
    rows = _load(source, name, split, files, streaming, options or {})
    inputs = inputs or ("text" if tokenizer else None)
    known = rows.column_names or list(next(iter(rows), ()))
    for column in filter(
        None, [*(inputs if isinstance(inputs, list) else [inputs]), None if unlabelled else target]
    ):
        if column not in known:
            raise UserError(f"{source} has no column '{column}'. {suggest(column, known)}")
    slices = [] if streaming else _slices(rows, split, [source, name, files, options, inputs])
    if tokenizer and not target and not streaming:
        return _TextTable(rows, str(inputs), tokenizer, context, packing, slices)
    if unlabelled and target:
        rows, shuffle_buffer = (
            rows.map(lambda _: {target: IGNORED}, remove_columns=[target] * (target in known)),
            0,
        )
    labels = Labels(rows, target, classes) if target else None
    to_sample = _RowToSample(
        inputs, labels, transform, Tokenized(tokenizer, context) if tokenizer else None
    )
    if not streaming:
        return _Table(rows, to_sample, slices)
    if shuffle_buffer:
        return _Stream(
            rows.shuffle(derive(run_seed, "stream"), buffer_size=shuffle_buffer), to_sample, packing
        )
    return _ResumableStream(rows, to_sample, packing)


def _is_saved_to_disk(source: str) -> bool:
    return any(os.path.exists(f"{source}/{file}") for file in ("dataset_dict.json", "state.json"))


def _load(source: str, name: Any, split: str, files: Any, streaming: bool, options: Any) -> Any:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would tell a host that no config names
    if not os.isatty(2):
        datasets.disable_progress_bars()
    files = files and {split.partition("[")[0]: files}
    try:
        if _is_saved_to_disk(source):
            saved = datasets.load_from_disk(source)
            rows = saved[split] if isinstance(saved, dict) else saved
            return rows.to_iterable_dataset() if streaming else rows
        return datasets.load_dataset(
            source, name, split=split, data_files=files, streaming=streaming, **options
        )
    except (OSError, ValueError, KeyError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"The dataset {source} cannot be loaded: {error.__cause__ or error}"
        ) from None


_Slices = list[tuple[str, int, int]]
"""For each part of a split such as `train[:10%]+test`: its source, and its first and last row."""


def _slices(rows: Any, split: str, identity: list[Any]) -> _Slices:
    """Return nothing if the library does not say how long the whole splits are."""
    from datasets import ReadInstruction

    source, _, files = identity[:3]
    if _is_saved_to_disk(source):
        return [(repr([identity, rows._fingerprint]), 0, len(rows))]  # noqa: SLF001
    try:
        sizes = {name: each.num_examples for name, each in rows.info.splits.items()}
        parts = ReadInstruction.from_spec(split).to_absolute(sizes)
    except (ValueError, AttributeError, AssertionError):
        return []
    # With `files`, the split's name is only a label for them.
    names = [repr([identity, sizes[p.splitname], "" if files else p.splitname]) for p in parts]
    found = [(name, part.from_, part.to) for name, part in zip(names, parts, strict=True)]
    return found if sum(stop - start for _, start, stop in found) == len(rows) else []


def _origins(slices: _Slices, indices: Any, count: int, is_windows: bool = False) -> Origins:
    """Spread `count` samples evenly over the rows, in 256ths of a row."""
    ends = 256 * numpy.cumsum([stop - start for _, start, stop in slices] or [0])
    starts, stops = ((each * (ends[-1] / count)).astype("i8") for each in (indices, indices + 1))
    found: Origins = [] if slices else [None]
    for number, at in grouped(ends.searchsorted(starts, "right")) if slices else ():
        source, shift = slices[number][0], 256 * slices[number][2] - ends[number]
        own_stops = numpy.minimum(stops[at], ends[number])
        found.append(Origin(None, source, starts[at] + shift, own_stops + shift, is_windows))
    return found


class Labels:
    """The target column. Named classes are numbered as in `classes`; numbers keep their values."""

    def __init__(self, rows: Any, column: str, classes: list[Any] | None) -> None:
        feature = (rows.features or {}).get(column)
        self.column, self.names = column, getattr(feature, "names", None)
        self.classes: list[Any] | None = classes or self.names
        is_discrete = any(kind in str(getattr(feature, "dtype", "")) for kind in ("string", "int"))
        values = set(rows.unique(column)) if is_discrete and hasattr(rows, "unique") else set()
        if None in values:
            raise UserError(f"A row has no value in '{column}'.")
        if values and not self.classes:
            last = max(values)
            self.classes = sorted(values) if isinstance(last, str) else list(range(last + 1))
        self._numbers = {name: number for number, name in enumerate(self.classes or ())}
        if self.classes and isinstance(self.classes[0], str):
            agree_on_classes(f"The column '{column}'", self.classes)
        for value in values:  # an unknown one is refused now, not at the first evaluation
            self(value)

    def __call__(self, value: Any) -> Any:
        if self.names and self.names != self.classes and value >= 0:
            value = self.names[value]
        if not isinstance(value, str):
            return value
        if not self.classes:
            raise UserError(f"'{self.column}' holds text. For a stream, list its classes.")
        if value not in self._numbers:
            hint = suggest(value, map(str, self.classes))
            raise UserError(f"'{self.column}' has '{value}', which is not in classes. {hint}")
        return self._numbers[value]


class _RowToSample:
    """Makes a sample of a row."""

    def __init__(
        self, inputs: Any, labels: Labels | None, transform: Any, text: Tokenized | None
    ) -> None:
        self.inputs, self.labels, self.text = inputs, labels, text
        self.target = labels.column if labels else None
        self.transforms = [*filter(None, transform if isinstance(transform, list) else [transform])]

    def __call__(self, row: dict[str, Any]) -> Any:
        columns = self.inputs if isinstance(self.inputs, list) else [self.inputs]
        for column in filter(None, [*columns, self.target]):
            if row[column] is None:
                raise UserError(f"A row has no value in '{column}'.")
        value: Any = [row[column] for column in columns] if self.inputs else row
        target = self.labels(row[self.labels.column]) if self.labels else None
        if self.text:
            tokens = self.text.tokenizer(*value, truncation=True, max_length=self.text.context)
            kept = ["input_ids", *["token_type_ids"] * (len(value) > 1)]
            return {name: tokens[name] for name in kept if name in tokens} | {"labels": target}
        value = value[0] if isinstance(self.inputs, str) else value
        if isinstance(value, list) and numpy.asarray(value).dtype.kind in "fiu":
            value = numpy.asarray(value)
            is_tokens = value.dtype.kind != "f" and isinstance(self.inputs, str)
            value = value if is_tokens else value.astype("f4")
        for transform in self.transforms:
            value = transform(value)
        return (value, target) if self.target else value


class _Shaped:
    def __init__(self, rows: Any, to_sample: _RowToSample) -> None:
        self.rows, self.to_sample = rows, to_sample
        self.collate = to_sample.text.collate if to_sample.text else collate
        if to_sample.labels and to_sample.labels.classes:
            self.classes, self.num_classes = to_sample.labels.classes, len(to_sample.labels.classes)
        self.pads_samples = bool(to_sample.target)
        if to_sample.text:
            for name in ("tokenizer", "vocab_size", "context", "encode", "decode"):
                setattr(self, name, getattr(to_sample.text, name))


class _Table(_Shaped):
    def __init__(self, rows: Any, to_sample: _RowToSample, slices: _Slices) -> None:
        super().__init__(rows, to_sample)
        self._slices = slices

    def origins(self, indices: Any) -> Origins:
        return _origins(self._slices, indices, len(self))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.to_sample(self.rows[int(index)])

    @functools.cached_property
    def labels(self) -> Any:
        """For the sampler `balanced`."""
        number = self.to_sample.labels
        return numpy.array(list(map(number, self.rows[number.column]))) if number else None

    @functools.cached_property
    def lengths(self) -> Any:
        """For the sampler `bucketed`."""
        if not self.to_sample.text:
            return None
        return numpy.array([len(self.to_sample(row)["input_ids"]) for row in self.rows])


class _TextTable(Windows):
    def __init__(
        self, rows: Any, column: str, tokenizer: Any, context: int, packing: Any, slices: _Slices
    ) -> None:
        super().__init__(tokenizer, context)
        self.pads_samples, self._slices = packing == "pad", slices
        texts = (text for batch in rows.iter(256) for text in batch[column] if text)
        self.store = TokenStore(
            [self.identity(), rows._fingerprint, column],  # noqa: SLF001
            in_batches(map(Passage, texts)),
            self.tokenize,
        )
        self.spans = windows(self.store.bounds, context, packing)

    def origins(self, indices: Any) -> Origins:
        return _origins(self._slices, indices, len(self), is_windows=True)


class _Stream(_Shaped):
    def __init__(self, rows: Any, to_sample: _RowToSample, packing: str) -> None:
        super().__init__(rows, to_sample)
        self.packing = packing
        self.pads_samples |= packing == "pad"
        self.waiting: list[int] = []
        """Tokens that have been read, and are in no window yet."""

    def set_epoch(self, epoch: int) -> None:
        self.rows.set_epoch(epoch)

    def _source(self) -> Iterator[Any]:
        self.waiting = []
        return (row for row in self.rows)

    def __iter__(self) -> Iterator[Any]:
        text, rows = self.to_sample.text, self._source()
        if not text or self.to_sample.target:
            yield from map(self.to_sample, rows)
            return
        least = text.context if self.packing == "pack" else 1
        while True:
            if len(self.waiting) < least and (row := next(rows, None)) is not None:
                if document := row[self.to_sample.inputs]:
                    before, after = text.marks
                    self.waiting = [*self.waiting, *before, *text.encode(document), *after]
            elif self.waiting:
                window, self.waiting = self.waiting[: text.context], self.waiting[text.context :]
                yield {"input_ids": window}
            else:
                return


class _ResumableStream(_Stream):
    _start: Any = None

    def set_epoch(self, epoch: int) -> None:
        """Not passed on, because `datasets` would shuffle the files, and lose its place in them."""

    def _source(self) -> Iterator[Any]:
        start, self._start = self._start, None
        self._reading = copy.deepcopy(self.rows)
        self.waiting = list(start["waiting"]) if start else []
        if start and start["rows"]:
            self._reading.load_state_dict(start["rows"])
        return (row for row in self._reading)

    def state_dict(self) -> dict[str, Any]:
        reading = getattr(self, "_reading", None)
        return self._start or {"rows": reading and reading.state_dict(), "waiting": self.waiting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start = state


def _check(
    inputs: Any, target: Any, tokenizer: Any, transform: Any, streaming: bool, shuffle_buffer: int
) -> None:
    require("datasets", *["transformers"] * bool(tokenizer), extra="hf", purpose="hf-dataset")
    if shuffle_buffer and not streaming:
        raise ValueError("shuffle_buffer is for streaming. A table is shuffled by data.sampler.")
    if tokenizer and (transform or (isinstance(inputs, list) and (not target or len(inputs) > 2))):
        raise ValueError("A tokenizer takes no transform, and one column, or two with a target.")
    if target and not (inputs or tokenizer):
        raise ValueError("With a target, say which columns are the inputs.")


def _files_read(
    source: Any, name: str | None, split: Any, files: Any, options: Any, tokenizer: Any
) -> dict[str, Any]:
    """List the split's local files. What is on the hub or at a URL is left out."""
    found: dict[str, Any] = {"source": None, "files": None, "options": None}
    source, options = source or "", options or {}
    splits = re.findall(r"(?:^|\+)\s*([\w.]+)", split or "")  # as in train[:10%]+test
    if files:
        named = files if isinstance(files, list) else [files]
        patterns = filter(os.path.isabs, (each.removeprefix("file://") for each in named))
        found["files"] = [file for each in patterns for file in _matching_files(each)]
    elif _is_saved_to_disk(source):
        folders = [Path(source), *(Path(source, each) for each in splits)]
        # Not the cache-*.arrow files, which `map` and `shuffle` write beside these.
        found["source"] = [file for each in folders for file in sorted(each.glob("data*.arrow"))]
    elif os.path.isabs(source):
        found["source"] = _files_of_splits(source, name, splits, options)
    elif "/" not in source and os.path.isdir(options.get("data_dir") or ""):
        found["options"] = _files_of_splits(source, name, splits, options)
    return found | {"tokenizer": tokenizer_files(tokenizer)}


def _matching_files(pattern: str) -> list[str]:
    matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    return sorted(filter(os.path.isfile, matches))


def _files_of_splits(source: str, name: str | None, splits: list[str], options: Any) -> list[str]:
    """Ask the library, since file names and a README's `configs` decide what a split holds."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    chosen = {key: options[key] for key in ("data_dir", "data_files") if key in options}
    by_split = datasets.load_dataset_builder(source, name, **chosen).config.data_files or {}
    wanted = by_split if "all" in splits else splits
    return [file for each in wanted for file in by_split.get(each, ()) if os.path.isabs(file)]


vars(hf_dataset).update(check_arguments=_check, files_read=_files_read, reads_lazily=True)

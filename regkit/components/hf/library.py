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
from regkit.components.datasets import globs
from regkit.components.datasets.metadata import NewRefusal, has_trained, waive_if_trained
from regkit.components.datasets.origins import Origin, Origins, grouped
from regkit.components.datasets.rows import Transforms
from regkit.components.hf import delimited
from regkit.components.hf.targets import Labels, has_numeric_names, labels_of
from regkit.components.hf.text_files import Context, Passage, Windows
from regkit.components.hf.token_store import TokenStore, in_batches, windows
from regkit.components.hf.tokenizer import Tokenized, Tokenizer, tokenizer_files
from regkit.components.tasks import IGNORED
from regkit.seeds import derive

_OTHER_LAYOUT = " For another delimiter, or lines above the header, add sep or skiprows to options."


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
    `context`. `classes` lists the target's names or numbers in the order of their labels. Without
    it, text targets are numbered in sorted order, so give other splits
    `classes: {_from_: data.train.classes}`. `_from_` can read classes and num_targets. A text's
    target that is a list of floats, of 0 and 1 or of classes becomes a float vector.
    `shuffle_buffer` shuffles a stream, which then resumes by reading again from its start.
    `unlabelled` rows, for predictions, need no target.
    """
    inputs = inputs or ("text" if tokenizer else None)
    columns = [inputs] if isinstance(inputs, str) else inputs or []
    texts = [*columns] if tokenizer else []
    if target and not unlabelled and has_numeric_names(classes):
        texts.append(target)
    rows = _load(source, name, split, files, streaming, options or {}, texts)
    known = rows.column_names or list(next(iter(rows), ()))
    needed = [*columns, *([target] if target and not unlabelled else [])]
    for column in needed:
        if column not in known:
            hint = suggest(column, known) + _OTHER_LAYOUT * (rows.info.builder_name == "csv")
            raise UserError(f"{source} has no column '{column}'. {hint}")
    if not streaming and (target or not tokenizer):  # a row without text makes no window
        _check_has_values(rows, needed)
    if tokenizer:
        _check_is_text(rows, columns)
    slices = [] if streaming else _slices(rows, split, [source, name, files, options, inputs])
    if tokenizer and not target and not streaming:
        return _TextTable(rows, str(inputs), tokenizer, context, packing, slices)
    if unlabelled and target:
        rows, shuffle_buffer = (
            rows.map(lambda _: {target: IGNORED}, remove_columns=[target] * (target in known)),
            0,
        )
    text = Tokenized(tokenizer, context) if tokenizer else None
    count_tokens = _RowToSample(inputs, None, None, text).count_tokens if text else None
    labels = labels_of(rows, target, classes, count_tokens) if target else None
    to_sample = _RowToSample(inputs, labels, transform, text)
    if not streaming:
        return _Table(rows, to_sample, slices)
    if shuffle_buffer:
        return _Stream(
            rows.shuffle(derive(run_seed, "stream"), buffer_size=shuffle_buffer), to_sample, packing
        )
    return _ResumableStream(rows, to_sample, packing)


def _is_saved_to_disk(source: str) -> bool:
    return any(os.path.exists(f"{source}/{file}") for file in ("dataset_dict.json", "state.json"))


def _load(
    source: str, name: Any, split: str, files: Any, streaming: bool, options: Any, texts: list[str]
) -> Any:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it would send telemetry
    if not os.isatty(2):
        datasets.disable_progress_bars()
    try:
        if _is_saved_to_disk(source):
            saved = datasets.load_from_disk(source)
            rows = saved[split] if isinstance(saved, dict) else saved
            return rows.to_iterable_dataset() if streaming else rows
        if files:
            patterns = _listed(files)
            if unmatched := [p for p in patterns if os.path.isabs(p) and not globs.matches(p)]:
                raise UserError(f"No file matches {unmatched[0]}.")
            options = options | {"data_files": {split.partition("[")[0]: patterns}}
        options = _with_literal_folders(source, options)
        if source == "csv" or os.path.isabs(source):
            options = options | _checked_csv_options(source, name, split, options, texts)
        return datasets.load_dataset(source, name, split=split, streaming=streaming, **options)
    except StopIteration:  # the JSON reader raises it for an empty file
        raise UserError(f"The dataset {files or source} has no rows.") from None
    except (OSError, EOFError, ValueError, KeyError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"The dataset {source} cannot be loaded: {error.__cause__ or error}"
        ) from None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _with_literal_folders(source: str, options: dict[str, Any]) -> dict[str, Any]:
    """Escape folders such as `exp [v2]`, since `datasets` takes every path for a glob."""
    base = source if os.path.isabs(source) else "" if "/" in source else os.getcwd()

    def literal(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: literal(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(literal, value))
        whole = os.path.join(base, value)
        escaped = globs.escaped(whole)
        return escaped if escaped != whole and globs.matches(whole) else value

    folder, files = options.get("data_dir") or "", options.get("data_files")
    if os.path.isabs(source) and glob.has_magic(source) and not files:
        readme = Path(source, "README.md")
        if not folder and readme.is_file() and re.search(rb"(?m)^configs:", readme.read_bytes()):
            raise UserError(
                f"`datasets` takes {source} for a glob, and so misses the files that its README "
                "lists. Move it to a path without brackets, * or ?, or name the dataset's files."
            )
        return options | {"data_dir": os.path.relpath(literal(folder), source)}  # must be relative
    if files:
        base = os.path.join(base, folder)
        return options | {"data_files": literal(files)}
    return options | {"data_dir": literal(folder)} if folder else options


def _config_of(source: str, name: str | None, options: dict[str, Any]) -> Any:
    """Return the builder's config, since file names and a README decide what a split holds."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    for_loading = ("num_proc", "keep_in_memory", "verification_mode", "save_infos")
    chosen = {key: value for key, value in options.items() if key not in for_loading}
    return datasets.load_dataset_builder(source, name, **chosen).config


def _split_names(split: str) -> list[str]:
    return re.findall(r"(?:^|\+)\s*([\w.]+)", split)  # as in train[:10%]+test


def _checked_csv_options(
    source: str, name: str | None, split: str, options: dict[str, Any], texts: list[str]
) -> dict[str, Any]:
    config = _config_of(source, name, options)
    is_csv = hasattr(config, "pd_read_csv_kwargs")
    files = delimited.local_files(config, _split_names(split)) if is_csv else []
    try:
        for file in () if has_trained() else files:  # the first attempt checked them
            delimited.check_rows(config, file, options)
    except NewRefusal as refusal:
        waive_if_trained(refusal)
    return delimited.text_options(config, files[0], texts) if files else {}


def _check_is_text(rows: Any, columns: list[str]) -> None:
    for column in columns:
        feature = (rows.features or {}).get(column)
        if feature is not None and "string" not in str(getattr(feature, "dtype", "")):
            raise UserError(f"A tokenizer takes text, and the column '{column}' holds {feature}.")


def _check_has_values(rows: Any, columns: list[str]) -> None:
    done = 0
    for batch in rows.with_format("arrow", columns).iter(2**16) if columns else ():
        for column in (each for each in columns if batch[each].null_count):
            number = done + batch[column].is_null().to_pylist().index(True) + 1
            message = f"Row {number} has no value in '{column}'. Mend or delete the row."
            if rows.info.builder_name == "csv":
                message += (
                    " If N/A or None is a value there, add keep_default_na: false to options."
                )
            waive_if_trained(NewRefusal(message))
            return
        done += len(batch)


_Slices = list[tuple[str, int, int]]
"""For each part of a split such as `train[:10%]+test`: its source, and its first and last row."""


def _slices(rows: Any, split: str, identity: list[Any]) -> _Slices:
    """Return the split's row ranges, or [] if the library does not know the full splits' sizes."""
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


class _RowToSample:
    """Makes a sample of a row."""

    def __init__(
        self, inputs: Any, labels: Labels | None, transform: Any, text: Tokenized | None
    ) -> None:
        self.inputs, self.labels, self.text = inputs, labels, text
        self.target = labels.column if labels else None
        self.transforms = [*filter(None, transform if isinstance(transform, list) else [transform])]

    def count_tokens(self, row: dict[str, Any]) -> int:
        return len(self(row)["input_ids"])

    def __call__(self, row: dict[str, Any]) -> Any:
        columns = _listed(self.inputs)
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


class _NoClasses(UserError, AttributeError):
    """Gives `_from_` a message, and makes `hasattr` return False."""


class _Shaped:
    def __init__(self, rows: Any, to_sample: _RowToSample) -> None:
        self.rows, self.to_sample = rows, to_sample
        self.collate = to_sample.text.collate if to_sample.text else collate
        if to_sample.labels and to_sample.labels.width:
            self.num_targets = to_sample.labels.width
        self.pads_samples = bool(to_sample.target)
        if to_sample.text:
            for name in ("tokenizer", "vocab_size", "context", "encode", "decode"):
                setattr(self, name, getattr(to_sample.text, name))

    @property
    def classes(self) -> list[Any]:
        if not (labels := self.to_sample.labels):
            raise AttributeError("classes")
        if not labels.classes:
            raise _NoClasses(
                f"regkit finds no classes in '{labels.column}': it is a stream's, or has floats, "
                "negative numbers or a few large ones. List its values in the dataset, as in "
                "classes: [-1, 0, 1]."
            )
        return labels.classes

    @property
    def num_classes(self) -> int:
        return len(self.classes)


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
        """Each row's label, for the sampler `balanced`."""
        number = self.to_sample.labels
        return numpy.array(list(map(number, self.rows[number.column]))) if number else None

    @functools.cached_property
    def lengths(self) -> Any:
        """Each row's number of tokens, for the sampler `bucketed`."""
        if not self.to_sample.text:
            return None
        return numpy.array(list(map(self.to_sample.count_tokens, self.rows)))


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
        """Do nothing, because `datasets` would shuffle the files and lose its place in them."""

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
    splits = _split_names(split or "")
    if files:
        patterns = filter(os.path.isabs, (e.removeprefix("file://") for e in _listed(files)))
        matches = (file for each in patterns for file in globs.matches(each))
        found["files"] = list(filter(os.path.isfile, matches))
    elif _is_saved_to_disk(source):
        folders = [Path(source), *(Path(source, each) for each in splits)]
        # Not the cache-*.arrow files, which `map` and `shuffle` write beside these.
        found["source"] = [file for each in folders for file in sorted(each.glob("data*.arrow"))]
    elif os.path.isabs(source):
        found["source"] = _files_of_splits(source, name, splits, options)
    elif "/" not in source and os.path.isdir(options.get("data_dir") or ""):
        found["options"] = _files_of_splits(source, name, splits, options)
    return found | {"tokenizer": tokenizer_files(tokenizer)}


def _files_of_splits(source: str, name: str | None, splits: list[str], options: Any) -> list[str]:
    chosen = {key: options[key] for key in ("data_dir", "data_files") if key in options}
    config = _config_of(source, name, _with_literal_folders(source, chosen))
    return delimited.local_files(config, splits)


vars(hf_dataset).update(check_arguments=_check, files_read=_files_read, reads_lazily=True)

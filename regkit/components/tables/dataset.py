"""The `csv` dataset."""

import dataclasses
import functools
import hashlib
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy
import torch
from pydantic import Field, FilePath, FiniteFloat

from regkit import UserError
from regkit.components.datasets.decoding import WrongEncoding, check_encoding
from regkit.components.datasets.memory import check_fits
from regkit.components.datasets.metadata import Inherited, inherited
from regkit.components.datasets.origins import Origins, rows_in
from regkit.components.datasets.rows import Rows, Transforms
from regkit.components.permutation import shuffled
from regkit.components.tables.cells import Cells
from regkit.components.tables.columns import (
    Categorical,
    Column,
    Fitted,
    Numeric,
    inputs_of,
    targets_of,
)
from regkit.components.tables.fitting import (
    STATISTICS,
    agree_with_run,
    began_with_guessed_encodings,
    fit,
    hash_with_fit,
    inherited_fit,
    load_fitted,
)
from regkit.components.tables.guessing import Choices
from regkit.components.tables.reading import Layout, read_table
from regkit.components.tables.table import TOO_LARGE, Table, Texts, name_key
from regkit.components.tasks import IGNORED
from regkit.files import checksum_of
from regkit.runtime import active

_log = logging.getLogger(__name__)
_MISSING = ["NA", "N/A", "#N/A", "NaN", "null", "?"]
Names = Annotated[list[str], Field(min_length=1)]


@dataclasses.dataclass
class _EncodedFile:
    """All rows of a file as numbers."""

    fitted: Fitted
    inputs: Any
    targets: Any
    ignored: dict[str, Texts]
    warnings: list[str]
    """The warnings to log once a dataset keeps this fit, since `kfold` replaces the first."""

    @functools.cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256(self.inputs.data)
        digest.update(self.targets.data)
        return digest.hexdigest()


_in_use: WeakValueDictionary[tuple[str, str], _EncodedFile] = WeakValueDictionary()
"""Encoded files by their read and fit options, so that the splits of one file read it once."""
_encoders: WeakKeyDictionary["Csv", Callable[[Any], _EncodedFile]] = WeakKeyDictionary()
"""Each dataset's `encode`. As an attribute, a spawned loader worker could not unpickle it."""


class Csv(Rows):
    """`(inputs, target)` from the rows of a CSV file, which may be gzipped, or a Parquet file.

    `features` are the inputs in order. By default they are all columns but the target and those in
    `ignore`, which predictions show as ids. Numbers are scaled by the training part, and text
    becomes one-hot inputs or class labels. `categorical` and `numeric` state a column's type.
    `scale_target` standardises the target, so the loss and `mae` are in those units.

    A missing or unreadable value is refused unless `fill` is mean, median, mode or a number, or
    maps columns to those. `mean` and `median` fill text with its mode. `missing` lists what marks a
    missing value besides an empty cell, in upper or lower case: by default NA, N/A, #N/A, NaN, null
    and ?. So `fill` also replaces a category named NA.

    Another file takes `fitted: {_from_: data.train.fitted}`. That replaces `features`, `ignore`,
    `categorical`, `numeric`, `fill`, `scale` and `scale_target`. `unknown: zeros` accepts a
    category that `fitted` lacks. `_from_` can read num_features, feature_names, num_classes,
    classes and num_targets. An `unlabelled` file, for predictions, needs no target column.

    `delimiter` and `decimal` are detected unless you set them. `encoding` is Python's name for one,
    such as cp1252. With `header: false` the columns are `column 1`, `column 2` and so on; a list
    gives them names.
    """

    def __init__(
        self,
        path: FilePath,
        target: str | Names,
        features: Names | None = None,
        ignore: Sequence[str] = (),
        categorical: Sequence[str] = (),
        numeric: Sequence[str] = (),
        split: Literal["all", "train", "val"] = "all",
        val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1,
        split_seed: int = 0,
        scale: Literal["standard", "min-max", "none"] = "standard",
        scale_target: bool = False,
        fill: FiniteFloat | str | dict[str, FiniteFloat | str] | None = None,
        missing: list[str] | None = None,
        fitted: FilePath | dict[str, Any] | None = None,
        unknown: Literal["refuse", "zeros"] = "refuse",
        delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None,
        decimal: Literal[".", ","] | None = None,
        encoding: str | None = None,
        transform: Transforms = None,
        unlabelled: bool = False,
        header: bool | Names = True,
    ) -> None:
        super().__init__(transform)
        path, targets = Path(path), [target] if isinstance(target, str) else target
        given = None if fitted is None else load_fitted(fitted)
        choices = Choices(
            targets, features, ignore, categorical, numeric, fill, scale, scale_target
        )
        given = _checked_fit(given, choices, path) if given else inherited_fit(targets[0])
        if unlabelled and not given:
            raise UserError(f"{path} is unlabelled, so it needs fitted: RUN/table-TARGET.json.")
        if missing is None:
            missing = given.missing if given else _MISSING
        marks = sorted({each.casefold() for each in missing})
        layout = Layout(delimiter, encoding, header, unlabelled)
        reading = repr((path, _version_of(path), layout, decimal, unknown, marks))

        source = inherited()

        def encode(rows: Any = None) -> _EncodedFile:
            """Read and encode the file, fitted on `rows` or by default on the split `train`."""
            cut = split != "all" and (val_fraction, split_seed)
            recipe = repr(given or (choices, source, cut if rows is None else hash(rows.tobytes())))
            if encoded := _in_use.get((reading, recipe)):
                return encoded
            known = given.features[0].name if given and unlabelled else targets[0]
            table = _read(path, layout, known, targets, given.width if given else None)
            cells, size = Cells(table, decimal, missing), len(table.lines)
            if rows is None:
                rows, _ = _split_rows(path, size, split, val_fraction, split_seed)
            made = given or _as_inherited(fit(cells, choices, rows), source)
            if header is False and not given:
                made.width = len(table.columns)
            labels = numpy.full(size, IGNORED) if unlabelled else targets_of(made, cells)
            ignored = _ignored_columns(made, cells)
            inputs = inputs_of(made, cells, unknown == "zeros")
            encoded = _EncodedFile(made, inputs, labels, ignored, cells.warnings)
            _in_use[reading, recipe] = _in_use[reading, repr(made)] = encoded
            return encoded

        def agree() -> None:
            while self._encoded.warnings:
                _log.warning(self._encoded.warnings.pop(0))
            is_training = split == "train" or not given
            agree_with_run(path, self._fitted, self._encoded.sha256, trains=is_training)

        encoded = encode()
        _, self._rows = _split_rows(path, len(encoded.targets), split, val_fraction, split_seed)
        self._path = path
        self._use(encoded)
        self._as_read = encoded.fitted, encoded.sha256  # before `fit_to` replaces them
        _encoders[self] = encode
        active.once_built(agree)
        self.feature_names = [
            f"{column.name}={category}" if category else column.name
            for column in self._fitted.features
            for category in getattr(column, "categories", [""])
        ]
        self.num_features, self.num_targets = len(self.feature_names), len(targets)
        self.shape = (self.num_features,)
        if fitted is None and split != "val" and not unlabelled:
            of_all = f" of {len(encoded.targets):,}" * (split != "all")
            _log.info(f"{path.name}: {len(self):,}{of_all} rows. {_described(self._fitted)}")

    def _use(self, encoded: _EncodedFile) -> None:
        self._encoded, self._fitted = encoded, encoded.fitted
        self.labels = encoded.targets[self._rows]

    @property
    def inputs(self) -> Any:
        return self._encoded.inputs[self._rows]

    def fit_to(self, indices: Sequence[int]) -> None:
        self._use(_encoders[self](self._rows[numpy.asarray(indices)]))

    def id_columns(self, indices: Sequence[int]) -> dict[str, list[str]]:
        rows = self._rows[numpy.asarray(indices)]
        return {name: texts.take(rows).to_pylist() for name, texts in self._encoded.ignored.items()}

    @property
    def target_scales(self) -> dict[str, list[float]]:
        numeric = (each for each in self._fitted.targets if isinstance(each, Numeric))
        return {each.name: [each.offset, each.scale] for each in numeric}

    @staticmethod
    def check_arguments(encoding: str | None, fill: Any, delimiter: str | None) -> None:
        if isinstance(fill, str) and fill not in STATISTICS:
            raise ValueError(
                f"fill is mean, median, mode or a number. For a text: fill: {{COLUMN: {fill}}}."
            )
        if delimiter in ('"', "\n", "\r"):
            raise ValueError(f"{delimiter!r} cannot be the delimiter. Leave it out to detect it.")
        check_encoding(encoding or "utf-8")

    @staticmethod
    def files_read(path: Path | None, fitted: Any) -> dict[str, Any]:
        return {"path": path, "fitted": fitted if isinstance(fitted, Path) else None}

    def hash_values(self) -> str:
        return hash_with_fit(*self._as_read)

    @property
    def fitted(self) -> dict[str, Any]:
        return dataclasses.asdict(self._fitted)

    @property
    def classes(self) -> list[str]:
        if self._fitted.classes is None:
            name = self._fitted.targets[0].name
            raise UserError(
                f"The target '{name}' is read as a quantity, so it has no classes. For regression, "
                "use task=regression and data.train.num_targets outputs. If its values are "
                f"classes: categorical: [{name}]."
            )
        return self._fitted.classes

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    def __len__(self) -> int:
        return len(self.labels)

    def origins(self, indices: Any) -> Origins:
        return rows_in(self._path, "rows", self._rows[indices])

    def columns(self, indices: Any) -> tuple[torch.Tensor, ...]:
        inputs = self._encoded.inputs[self._rows[indices]]
        return torch.from_numpy(inputs), torch.from_numpy(self.labels[indices])


def _version_of(path: Path) -> object:
    """Return what changes with the file. Two quick writes may leave the same times."""
    check_fits((stat := path.stat()).st_size, path, TOO_LARGE)
    is_recent = time.time() - stat.st_ctime < 3
    return checksum_of(path) if is_recent else (stat.st_ino, stat.st_size, stat.st_ctime_ns)


def _read(path: Path, layout: Layout, known: str, targets: list[str], width: int | None) -> Table:
    """Read the file. A run of an earlier release may still use the encodings that it guessed."""
    try:
        return read_table(path, layout, known, targets, width)
    except WrongEncoding:
        if layout.encoding is None and began_with_guessed_encodings(targets[0]):
            for encoding in ("cp1252", "utf-32", "utf-16-le", "utf-16-be"):
                with suppress(UserError):
                    guessed = dataclasses.replace(layout, encoding=encoding)
                    table = read_table(path, guessed, known, targets, width)
                    _log.warning(f"{path} is not UTF-8. This older run reads it as {encoding}.")
                    return table
        raise


def _as_inherited(own: Fitted, source: Inherited) -> Fitted:
    """Scale and number the columns as the run that the weights are from, where it has them all."""
    if "scaling" not in source.adopts or "fitted" not in source.encoding:
        return own
    theirs = load_fitted(source.encoding["fitted"])
    features = _same_columns(own.features, theirs.features) or own.features
    is_scaled = [[getattr(c, "scale", 1) != 1 for c in each.targets] for each in (own, theirs)]
    has_their_head = "targets" in source.adopts and is_scaled[0] == is_scaled[1]
    has_their_head &= set(own.classes or ()) <= set(theirs.classes or ())
    if has_their_head and (targets := _same_columns(own.targets, theirs.targets)):
        classes = own.classes and theirs.classes
        own = dataclasses.replace(own, targets=targets, classes=classes)
    return dataclasses.replace(own, features=features)


def _same_columns(own: list[Column], theirs: list[Column]) -> list[Column]:
    """Return `theirs` with our fills, or nothing if the names differ. New categories stay ours."""
    by_name = {name_key(column.name): column for column in own}
    if by_name.keys() != {name_key(column.name) for column in theirs}:
        return []
    columns: list[Column] = []
    for old in theirs:
        new = by_name[name_key(old.name)]
        is_known = set(getattr(new, "categories", ())) <= set(getattr(old, "categories", ()))
        fill: Any = old.fill if new.fill is None else new.fill
        is_adopted = is_known and type(new) is type(old)
        columns.append(dataclasses.replace(old, name=new.name, fill=fill) if is_adopted else new)
    return columns


def _ignored_columns(fitted: Fitted, cells: Cells) -> dict[str, Texts]:
    used = {name_key(column.name) for column in (*fitted.features, *fitted.targets)}
    return {name: each for name, each in cells.table.columns.items() if name_key(name) not in used}


@functools.lru_cache(maxsize=1)
def _split_rows(path: Path, size: int, split: str, fraction: float, seed: int) -> tuple[Any, Any]:
    """Return the rows to fit on, and the rows of this split."""
    rows = numpy.arange(size)
    if split == "all":
        return rows, rows
    if (count := max(1, round(size * fraction))) >= size:
        raise UserError(
            f"val_fraction={fraction} leaves none of the {size} rows of {path} to train on."
        )
    held_out = numpy.sort(shuffled(rows[:count], size, seed))
    training = numpy.delete(rows, held_out)
    return training, training if split == "train" else held_out


def _checked_fit(fitted: Fitted, choices: Choices, path: Path) -> Fitted:
    names = [column.name for column in fitted.targets]
    if list(map(name_key, names)) != list(map(name_key, choices.targets)):
        raise UserError(f"fitted was made for the target {', '.join(names)}. Use the same target.")
    unset = {"fill": None, "scale": "standard"}
    given = [
        f"'{name}'"
        for name, value in vars(choices).items()
        if name != "targets" and (value != unset[name] if name in unset else value)
    ]
    if given:
        raise UserError(
            f"With fitted, the training file decides {' and '.join(given)}. "
            f"Remove that from the dataset of {path.name} that has fitted."
        )
    return fitted


def _described(fitted: Fitted) -> str:
    shown = [
        f"{column.name} ({len(column.categories)} categories)"
        if isinstance(column, Categorical)
        else column.name
        for column in (*fitted.features, *fitted.targets)
    ]
    count = len(fitted.features)
    more = f" and {count - 12} more" if count > 12 else ""
    return f"Inputs: {', '.join(shown[:count][:12])}{more}. Target: {', '.join(shown[count:])}."

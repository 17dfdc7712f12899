"""The `csv` dataset."""

import codecs
import dataclasses
import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal
from weakref import WeakValueDictionary

import numpy
import torch
from pydantic import Field, FilePath, FiniteFloat

from regkit import UserError
from regkit.components.datasets.rows import Rows, Transforms
from regkit.components.permutation import shuffled
from regkit.components.tables.cells import Cells
from regkit.components.tables.columns import Categorical, Fitted, inputs_of, targets_of
from regkit.components.tables.fitting import STATISTICS, Choices, agree_with_run, fit, load_fitted
from regkit.components.tables.reading import name_key, read_table

_log = logging.getLogger(__name__)
_MISSING = ["NA", "N/A", "#N/A", "NaN", "null", "?"]
Names = Annotated[list[str], Field(min_length=1)]


@dataclasses.dataclass
class _EncodedFile:
    """All rows of a file as numbers."""

    fitted: Fitted
    inputs: Any
    targets: Any


_in_use: WeakValueDictionary[tuple[str, str], _EncodedFile] = WeakValueDictionary()
"""So that the splits of one file read it once. By how it was read, and how fitted."""


class Csv(Rows):
    """`(inputs, target)` from the rows of a CSV file with a header.

    Numbers are scaled by the training part, and text becomes one-hot inputs or class labels.
    A missing or unreadable value is refused unless `fill` is mean, median, mode or a number, or
    maps columns to those. Another file takes `fitted: {_from_: data.train.fitted}`.
    `_from_` can read num_features, feature_names, num_classes, classes and num_targets.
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
    ) -> None:
        super().__init__(transform)
        path, targets = Path(path), [target] if isinstance(target, str) else target
        given = None if fitted is None else load_fitted(fitted)
        if missing is None:
            missing = given.missing if given else _MISSING
        choices = Choices(
            targets, features, ignore, categorical, numeric, fill, scale, scale_target
        )
        given = given and _taken_over(given, choices)
        marks = sorted({each.casefold() for each in missing})
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        reading = repr((path, digest, delimiter, encoding, decimal, unknown, marks))
        recipe = repr(given or (choices, split != "all" and (val_fraction, split_seed)))
        encoded = _in_use.get((reading, recipe))
        if encoded is None:
            cells = Cells(read_table(path, targets[0], delimiter, encoding), decimal, missing)
            training, _ = _split_rows(path, len(cells.table.lines), split, val_fraction, split_seed)
            made = given or fit(cells, choices, training.tolist())
            encoded = _EncodedFile(
                made, inputs_of(made, cells, unknown == "zeros"), targets_of(made, cells)
            )
            _in_use[reading, recipe] = _in_use[reading, repr(made)] = encoded
        self._encoded, self._fitted = encoded, encoded.fitted
        arrays = (encoded.inputs, encoded.targets)
        _, own = _split_rows(path, len(encoded.targets), split, val_fraction, split_seed)
        agree_with_run(path, self._fitted, arrays, trains=fitted is None or split == "train")
        self.inputs, self.labels = (array[own] for array in arrays)
        self.feature_names = [
            f"{column.name}={category}" if category else column.name
            for column in self._fitted.features
            for category in getattr(column, "categories", [""])
        ]
        self.num_features, self.num_targets = len(self.feature_names), len(targets)
        self.shape = (self.num_features,)
        if fitted is None and split != "val":
            _log.info(f"{path.name}: {len(self):,} rows. {_described(self._fitted)}")

    @staticmethod
    def check_arguments(encoding: str | None, fill: Any, delimiter: str | None) -> None:
        if isinstance(fill, str) and fill not in STATISTICS:
            raise ValueError(
                f"fill is mean, median, mode or a number. For a text: fill: {{COLUMN: {fill}}}."
            )
        if delimiter in ('"', "\n", "\r"):
            raise ValueError(f"{delimiter!r} cannot be the delimiter. Leave it out to detect it.")
        try:
            codecs.lookup(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"'{encoding}' is no encoding. Try utf-8 or cp1252.") from None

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

    def columns(self, indices: Any) -> tuple[torch.Tensor, ...]:
        return torch.from_numpy(self.inputs[indices]), torch.from_numpy(self.labels[indices])


def _split_rows(path: Path, size: int, split: str, fraction: float, seed: int) -> tuple[Any, Any]:
    """The rows to fit on, and the rows of this split."""
    rows = numpy.arange(size)
    if split == "all":
        return rows, rows
    order, held_out = shuffled(rows, size, seed), max(1, round(size * fraction))
    if held_out >= size:
        raise UserError(
            f"val_fraction={fraction} leaves none of the {size} rows of {path} to train on."
        )
    training = numpy.sort(order[held_out:])
    return training, training if split == "train" else numpy.sort(order[:held_out])


def _taken_over(fitted: Fitted, choices: Choices) -> Fitted:
    names = [column.name for column in fitted.targets]
    if list(map(name_key, names)) != list(map(name_key, choices.targets)):
        raise UserError(f"fitted was made for the target {', '.join(names)}. Use the same target.")
    unset = {"fill": None, "scale": "standard"}
    for name, value in vars(choices).items():
        if name != "targets" and (value != unset[name] if name in unset else value):
            raise UserError(f"With fitted, the training file decides '{name}'. Set it only there.")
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

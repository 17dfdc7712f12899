"""How each column becomes numbers, in a form that is saved and applied to other files."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import numpy

from regkit import UserError, suggest
from regkit.components.tables.cells import Cells

_log = logging.getLogger(__name__)


@dataclass
class Numeric:
    """A value becomes (value - offset) / scale."""

    name: str
    offset: float = 0.0
    scale: float = 1.0
    fill: float | None = None
    type: Literal["numeric"] = "numeric"


@dataclass
class Categorical:
    """An input becomes one 0 or 1 for each category, and a target its place among them."""

    name: str
    categories: list[str]
    fill: str | None = None
    type: Literal["categorical"] = "categorical"


Column = Numeric | Categorical


@dataclass
class Fitted:
    features: list[Column]
    targets: list[Column]
    classes: list[str] | None
    missing: list[str]
    """What marks a missing value."""


def _note_gaps(cells: Cells, name: str, known: Collection[str], outcome: str) -> None:
    gaps = [cell for cell in cells.table.columns[name] if cell not in known]
    if gaps:
        _log.warning(f"{cells.first(name, gaps[0])}: '{gaps[0]}' {outcome} ({len(gaps)} in all).")


def _refuse_gap(cells: Cells, name: str, cell: str, is_target: bool, example: str) -> UserError:
    fix = "Mend or delete the row."
    if cells.table.is_unlabelled:
        fix = "Mend or delete the row: the model was trained with no `fill` for this column."
    elif not is_target:
        fix = f"Mend it, or say how to fill it in data.train: fill: {{{name}: {example}}}."
    if cell.casefold() not in cells.missing:
        what = f"'{cell}' is not a number"
        if not cells.table.is_unlabelled:
            fix += f" If the column holds categories: categorical: [{name}]."
    elif cell:
        what = f"'{cell}' marks a missing value"
        fix += " If it is a real value: missing: []."
    else:
        what = "the value is missing"
    return UserError(f"{cells.first(name, cell)}: {what}. {fix}")


def numbers_of(column: Numeric, cells: Cells, is_target: bool = False) -> Any:
    name = cells.table.find(column.name)
    known, values = cells.numbers(name), cells.table.columns[name]
    numbers = numpy.array(list(map(known.get, values)), "f8")  # a gap becomes NaN
    if (gaps := numpy.isnan(numbers)).any():
        if column.fill is None:
            raise _refuse_gap(cells, name, values[gaps.argmax()], is_target, "median")
        _note_gaps(cells, name, known, f"is filled with {column.fill}")
        numbers[gaps] = column.fill
    return (numbers - column.offset) / column.scale


def codes_of(
    column: Categorical, cells: Cells, is_target: bool = False, allow_unknown: bool = False
) -> Any:
    """Each row's place among the categories; -1 for an unknown one."""
    name = cells.table.find(column.name)
    values, present = cells.table.columns[name], set(cells.distinct(name))
    codes = {category: code for code, category in enumerate(column.categories)}
    for cell in dict.fromkeys(values):
        if cell not in present and column.fill is None:
            raise _refuse_gap(cells, name, cell, is_target, "mode")
        if cell in present and cell not in codes and not allow_unknown:
            fix = "" if is_target else " To read it as none of them: unknown: zeros."
            raise UserError(
                f"{cells.first(name, cell)}: the training file has no '{cell}'. "
                f"{suggest(cell, column.categories)}{fix}"
            )
    _note_gaps(cells, name, present, f"is filled with '{column.fill}'")
    if column.fill is not None:
        codes |= dict.fromkeys(set(values) - present, codes[column.fill])
    _note_gaps(cells, name, codes, "is an unknown category, and is read as zeros")
    return numpy.array([codes.get(cell, -1) for cell in values], "i8")


def inputs_of(fitted: Fitted, cells: Cells, allow_unknown: bool) -> Any:
    blocks = []
    for column in fitted.features:
        if isinstance(column, Numeric):
            blocks.append(numbers_of(column, cells)[:, None])
        else:
            codes = codes_of(column, cells, allow_unknown=allow_unknown)
            blocks.append(codes[:, None] == numpy.arange(len(column.categories)))
    return numpy.concatenate(blocks, axis=1, dtype="f4")


def targets_of(fitted: Fitted, cells: Cells) -> Any:
    read = [
        numbers_of(column, cells, True)
        if isinstance(column, Numeric)
        else codes_of(column, cells, True)
        for column in fitted.targets
    ]
    if fitted.classes and (read[0] == read[0].round()).all():
        return read[0].astype("i8")
    return (read[0] if len(read) == 1 else numpy.stack(read, axis=1)).astype("f4")

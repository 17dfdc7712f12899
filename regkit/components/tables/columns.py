"""How each column becomes numbers, in a form that is saved and applied to other files."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy

from regkit import UserError, suggest
from regkit.components.datasets.memory import check_fits
from regkit.components.tables.cells import Cells
from regkit.components.tables.table import in_threads, release_memory

_ROWS_AT_A_TIME = 2048
_TOO_WIDE = "Each category is an input, so ignore the columns that have many."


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
    """The texts that stand for a missing value."""
    width: int | None = None
    """The number of columns, if they are known only by their places."""


def _warn_of_gaps(cells: Cells, name: str, gaps: Any, outcome: str) -> None:
    if gaps.any():
        place, cell = cells.table.place(gaps.argmax(), name), cells.cell(name, gaps.argmax())
        cells.warnings.append(f"{place}: '{cell}' {outcome} ({gaps.sum()} in all).")


def describe_gap(cells: Cells, name: str, cell: str, is_target: bool, example: str) -> str:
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
    return f"{cells.first(name, cell)}: {what}. {fix}"


def numbers_of(column: Numeric, cells: Cells, is_target: bool = False) -> Any:
    name = cells.table.find(column.name)
    numbers = cells.numbers(name)
    if (gaps := numpy.isnan(numbers)).any():
        if column.fill is None:
            cell = cells.cell(name, gaps.argmax())
            raise UserError(describe_gap(cells, name, cell, is_target, "median"))
        _warn_of_gaps(cells, name, gaps, f"is filled with {column.fill}")
        numbers = numpy.where(gaps, column.fill, numbers)
    numbers = numbers - column.offset
    return numpy.divide(numbers, column.scale, out=numbers)


def codes_of(
    column: Categorical, cells: Cells, is_target: bool = False, allow_unknown: bool = False
) -> Any:
    """Return each row's index among the categories, or -1 for an unknown one."""
    name = cells.table.find(column.name)
    (distinct, places), present = cells.coded(name), set(cells.distinct(name))
    codes = {category: code for code, category in enumerate(column.categories)}
    for cell in distinct:
        if cell not in present and column.fill is None:
            raise UserError(describe_gap(cells, name, cell, is_target, "mode"))
        if cell in present and cell not in codes and not allow_unknown:
            fix = "" if is_target else " To read it as none of them: unknown: zeros."
            raise UserError(
                f"{cells.first(name, cell)}: the training file has no '{cell}'. "
                f"{suggest(cell, column.categories)}{fix}"
            )
    gaps = numpy.array([cell not in present for cell in distinct])[places]
    _warn_of_gaps(cells, name, gaps, f"is filled with '{column.fill}'")
    if column.fill is not None:
        codes |= dict.fromkeys(set(distinct) - present, codes[column.fill])
    found = numpy.array([codes.get(cell, -1) for cell in distinct], "i8")[places]
    _warn_of_gaps(cells, name, found < 0, "is an unknown category, and is read as zeros")
    return found


def inputs_of(fitted: Fitted, cells: Cells, allow_unknown: bool) -> Any:
    """Return the float32 matrix of inputs. This empties the table to make room for it."""
    rows, blocks = len(cells.table.lines), []
    width = sum(len(getattr(column, "categories", "1")) for column in fitted.features)
    what = f"{cells.table.file}, as {rows:,} rows of {width:,} inputs,"
    check_fits(5 * rows * (width - len(fitted.features)), what, _TOO_WIDE)
    for column in fitted.features:
        if isinstance(column, Numeric):
            scaled = cells.scaled.pop((column.name, column.offset, column.scale), None)
            scaled = numbers_of(column, cells).astype("f4") if scaled is None else scaled
            blocks.append(scaled[None])
        else:
            codes = codes_of(column, cells, allow_unknown=allow_unknown)
            blocks.append(codes == numpy.arange(len(column.categories))[:, None])
        cells.forget(cells.table.find(column.name))
    cells.table.columns.clear()
    release_memory()
    inputs = numpy.empty((rows, width), "f4")

    def transpose(start: int) -> None:
        part = slice(start, start + _ROWS_AT_A_TIME)  # small enough for the CPU's cache
        inputs[part] = numpy.concatenate([block[:, part] for block in blocks]).T

    in_threads(transpose, range(0, rows, _ROWS_AT_A_TIME))
    return inputs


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

"""Says which cells are missing, and reads numbers with a decimal point or a decimal comma."""

import functools
import math
import re
from collections.abc import Iterable

from regkit import UserError
from regkit.components.tables.reading import Table

_LARGEST = 3.4e38  # float32's
_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(?:\d*|[1-9]\d{{0,2}}([{group} '\u2019])\d{{3}}(?:\1\d{{3}})*)"
        rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?",
        re.ASCII,
    )
    for mark, group in (".,", ",.")
}


def parse_number(cell: str, mark: str) -> float | None:
    cell = cell.replace("\u2212", "-")
    if not (match := _PATTERNS[mark].fullmatch(cell)):
        return None
    number = float((cell.replace(match[1], "") if match[1] else cell).replace(mark, "."))
    return number if math.fabs(number) < _LARGEST else None


def _plain_numbers(cells: list[str]) -> dict[str, float] | None:
    """If all are as a program writes them, their values with a decimal point, ten times sooner."""
    if not re.fullmatch(r"[0-9.eE+-]+", "".join(cells)):
        return None
    try:
        numbers = dict(zip(cells, map(float, cells), strict=True))
    except ValueError:
        return None
    return numbers if max(map(abs, numbers.values())) < _LARGEST else None


def _decimal_mark_counts(cells: Iterable[str]) -> dict[str, int]:
    """For each decimal mark, the cells that are numbers only with that one."""
    counts = dict.fromkeys(".,", 0)
    for cell in cells:
        if "." in cell or "," in cell:
            fits = [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(cell)]
            if len(fits) == 1:
                counts[fits[0]] += 1
    return {mark: count for mark, count in counts.items() if count}


class Cells:
    def __init__(self, table: Table, decimal: str | None, missing: Iterable[str]) -> None:
        self.table, self.decimal = table, decimal
        self.missing = {"", *(each.casefold() for each in missing)}
        self._numbers: dict[str, dict[str, float]] = {}
        self._distinct: dict[str, list[str]] = {}

    def distinct(self, name: str) -> list[str]:
        """The values that are not missing, in the order of the file."""
        if name not in self._distinct:
            values = dict.fromkeys(self.table.columns[name])
            self._distinct[name] = [cell for cell in values if cell.casefold() not in self.missing]
        return self._distinct[name]

    def numbers(self, name: str) -> dict[str, float]:
        """The column's cells that are numbers, with their values."""
        if name not in self._numbers:
            self._numbers[name] = self._parse(name, self.distinct(name))
        return self._numbers[name]

    def _parse(self, name: str, distinct: list[str]) -> dict[str, float]:
        plain = _plain_numbers(distinct)
        # No plain number speaks for a decimal comma, so the first that speaks at all decides.
        is_clear = plain and any(_decimal_mark_counts([cell]) for cell in distinct if "." in cell)
        mark = self.decimal or ("." if is_clear else self._mark(name, distinct))
        if plain and mark == ".":
            return plain
        parsed = ((cell, parse_number(cell, mark)) for cell in distinct)
        return {cell: number for cell, number in parsed if number is not None}

    def first(self, name: str, cell: str) -> str:
        return self.table.place(self.table.columns[name].index(cell), name)

    @functools.cached_property
    def _file_mark_counts(self) -> dict[str, int]:
        return _decimal_mark_counts(
            {cell for column in self.table.columns.values() for cell in column}
        )

    def _mark(self, name: str, distinct: list[str]) -> str:
        if counts := _decimal_mark_counts(distinct):
            return max(counts, key=counts.__getitem__)
        marked = (cell for cell in distinct if "." in cell or "," in cell)
        doubtful = [cell for cell in marked if parse_number(cell, ".") is not None]
        if not doubtful:
            return "."
        if len(self._file_mark_counts) == 1:
            return next(iter(self._file_mark_counts))
        if self.table.delimiter == "," and not any("," in cell for cell in doubtful):
            return "."
        readings = " or ".join(f"{parse_number(doubtful[0], mark):g}" for mark in ".,")
        raise UserError(
            f"{self.first(name, doubtful[0])}: '{doubtful[0]}' may be {readings}. "
            'Set decimal to "." or ",".'
        )

"""Says which cells are missing, and reads numbers with a decimal point or a decimal comma."""

import functools
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy
import pyarrow
from pyarrow import compute

from regkit import UserError
from regkit.components.tables.table import Table, Texts, bytes_in

_LARGEST = 3.4e38  # float32's
_SEPARATORS = {".": ", '\u2019", ",": ". '\u2019"}
"""What may stand between the thousands, by decimal mark."""


def _pattern(mark: str) -> str:
    """Return a regex for numbers with this decimal mark, valid for both Python and pyarrow."""
    grouped = "|".join(rf"[1-9]\d{{0,2}}(?:[{each}]\d{{3}})+" for each in _SEPARATORS[mark])
    return rf"^[+-]?(?:(?:\d+|{grouped})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?$"


def _fits(texts: Texts, mark: str) -> Any:
    return compute.match_substring_regex(texts, _pattern(mark))


def _parsed(texts: Texts, mark: str) -> Any:
    """Parse the cells as numbers, with NaN where a cell is no number."""
    texts = compute.replace_substring(texts, "\u2212", "-")
    texts = compute.if_else(_fits(texts, mark), texts, None)
    for each in _SEPARATORS[mark]:
        texts = compute.replace_substring(texts, each, "")
    texts = compute.replace_substring(compute.ascii_ltrim(texts, "+"), mark, ".")
    numbers = numpy.asarray(texts.cast("f8"))
    return numpy.where(numpy.abs(numbers) < _LARGEST, numbers, numpy.nan)


def parse_number(cell: str, mark: str) -> float | None:
    if not re.search("[0-9]", cell):  # as most names are, and a call of pyarrow takes a while
        return None
    (number,) = _parsed(pyarrow.array([cell]), mark).tolist()
    return None if number != number else number


def _plain_numbers(texts: Texts) -> Any:
    """Parse plain decimal-point numbers ten times as fast, or return None if a cell is not one."""
    with suppress(pyarrow.ArrowInvalid):
        numbers = numpy.asarray(texts.cast("f8"))
        if numpy.count_nonzero(numpy.abs(numbers) < _LARGEST) == len(texts) - texts.null_count:
            return numbers
    return None


def _has(texts: Texts, character: str) -> bool:
    return any((bytes_in(chunk) == ord(character)).any() for chunk in texts.chunks)


def _decimal_mark_counts(texts: Texts) -> dict[str, int]:
    """Count, for each decimal mark, the distinct cells that are numbers only with that one."""
    point, comma = _fits(texts, "."), _fits(texts, ",")
    only = {".": compute.and_not(point, comma), ",": compute.and_not(comma, point)}
    counts = {mark: len(texts.filter(is_so).unique()) for mark, is_so in only.items()}
    return {mark: count for mark, count in counts.items() if count}


class Cells:
    def __init__(self, table: Table, decimal: str | None, missing: Iterable[str]) -> None:
        self.table, self.decimal = table, decimal if table.delimiter else "."
        self.missing = {"", *(each.casefold() for each in missing)}
        self._numbers: dict[str, Any] = {}
        self.scaled: dict[tuple[str, float, float], Any] = {}
        """Complete inputs by name, offset and scale, kept as float32 to halve their memory."""
        self._coded: dict[str, tuple[list[str], Any]] = {}
        self.warnings: list[str] = []

    def coded(self, name: str) -> tuple[list[str], Any]:
        """Return the distinct cells in file order, and each row's index among them."""
        if name not in self._coded:
            distinct = self.table.columns[name].unique()
            places = compute.index_in(self.table.columns[name], distinct)
            self._coded[name] = distinct.to_pylist(), numpy.asarray(places)
        return self._coded[name]

    def distinct(self, name: str, rows: Any = None) -> list[str]:
        """Return the distinct cells that are not missing, in file order. `rows` is a mask."""
        texts = self.table.columns[name]
        found = self.coded(name)[0] if rows is None else texts.filter(rows).unique().to_pylist()
        return [cell for cell in found if cell.casefold() not in self.missing]

    def among(self, name: str, cells: Iterable[str]) -> Any:
        """Return a mask of the rows that hold one of `cells`."""
        wanted = pyarrow.array(cells, pyarrow.string())
        return numpy.asarray(compute.is_in(self.table.columns[name], wanted))

    def cell(self, name: str, row: int) -> str:
        return str(self.table.columns[name][int(row)].as_py())

    def first(self, name: str, cell: str) -> str:
        return self.table.place(compute.index(self.table.columns[name], cell).as_py(), name)

    def numbers(self, name: str) -> Any:
        """Return each row's value, or NaN if it is missing or no number."""
        if name not in self._numbers:
            self._numbers[name] = self._parse(name)
        return self._numbers[name]

    def forget(self, name: str) -> None:
        """Free a column's cached numbers and codes."""
        self._numbers.pop(name, None)
        self._coded.pop(name, None)

    def _parse(self, name: str) -> Any:
        texts = self.table.columns[name]
        plain = None if self._may_miss_numbers else _plain_numbers(texts)
        if plain is None:
            texts = self._without_missing(texts)
            plain = _plain_numbers(texts)
        # Plain numbers never imply a decimal comma, so one unambiguous cell settles the mark.
        is_clear = plain is not None and (_decimal_mark_counts(texts[:100]) or not _has(texts, "."))
        mark = self.decimal or ("." if is_clear else self._decimal_mark(name, texts))
        return plain if plain is not None and mark == "." else _parsed(texts, mark)

    @functools.cached_property
    def _may_miss_numbers(self) -> bool:
        return any(re.search("[0-9]", each) for each in self.missing)

    def _without_missing(self, texts: Texts) -> Texts:
        marks = pyarrow.array(self.missing, pyarrow.string())
        return compute.if_else(compute.is_in(compute.utf8_lower(texts), marks), None, texts)

    @functools.cached_property
    def _marks_in_file(self) -> set[str]:
        marked = (t for t in self.table.columns.values() if _has(t, ".") or _has(t, ","))
        return {mark for texts in marked for mark in _decimal_mark_counts(texts)}

    def _decimal_mark(self, name: str, texts: Texts) -> str:
        if counts := _decimal_mark_counts(texts):
            return max(counts, key=counts.__getitem__)
        marked = texts.filter(compute.match_substring_regex(texts, "[.,]"))
        doubtful = marked.filter(~numpy.isnan(_parsed(marked, ".")))
        if not len(doubtful):
            return "."
        if len(self._marks_in_file) == 1:
            return next(iter(self._marks_in_file))
        has_comma = compute.any(compute.match_substring(doubtful, ",")).as_py()
        if self.table.delimiter == "," and not has_comma:
            return "."
        cell = doubtful[0].as_py()
        readings = " or ".join(f"{parse_number(cell, mark):g}" for mark in ".,")
        raise UserError(
            f'{self.first(name, cell)}: \'{cell}\' may be {readings}. Set decimal to "." or ",".'
        )

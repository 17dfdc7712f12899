"""Reads a CSV file, however it was saved, or a Parquet file into a `Table`."""

import csv
import functools
import io
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy
import pyarrow
import pyarrow.csv
from pyarrow import compute

from regkit import UserError, suggest
from regkit.components.datasets.decoding import (
    decode,
    is_gzip,
    is_parquet,
    reading_parquet,
    unpacked_blocks,
)
from regkit.components.datasets.memory import check_fits
from regkit.components.tables.cells import parse_number
from regkit.components.tables.table import (
    TOO_LARGE,
    Table,
    Texts,
    name_key,
    release_memory,
    tidied,
    tidy,
)

_log = logging.getLogger(__name__)
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 100
_TOTALS = ("total", "totals", "grand total", "sum")
_NO_HEADER = "If it has no header, set header: false."
_MEMORY_PER_BYTE = 3
_BLOCKS_PER_CHECK = 64
Row = tuple[int, list[str]]
"""A row's first line number, and its cells."""


@dataclass(frozen=True)
class Layout:
    """How the config says that a file is written."""

    delimiter: str | None
    encoding: str | None
    header: bool | Sequence[str]
    unlabelled: bool


def read_table(
    file: Path, layout: Layout, known: str, targets: Sequence[str], width: int | None
) -> Table:
    """Read a CSV or Parquet file. The header is the row that names the column `known`.

    `width` is the training file's number of columns, if that file has no header.
    """
    if is_parquet(file):
        return _read_parquet(file, layout)
    raw = _as_utf8(file, layout.encoding or "utf-8")
    if layout.header is True:
        delimiter, start = _find_header(file, raw, layout, known)
        if title := tidy("".join(itertools.islice(_lines(raw), start - 1))):
            _log.info(
                f"{file.name}: the header is row {start}. Passed over above it: {title[:80]!r}"
            )
        rows = _rows(file, raw, delimiter, start)
        header, first = next(rows)[1], next(rows, None)
        if first is None:
            raise UserError(f"{file} has a header and no rows.")
    else:
        delimiter, first = _find_first_row(file, raw, layout)
        header = _given_names(file, layout, len(first[1]), targets, width)
    body = _parse(raw, delimiter, first[0], header) or _parse_leniently(
        file, _rows(file, raw, delimiter, first[0]), header
    )
    del raw
    release_memory()
    return _table(Table(file, delimiter, body[0], is_unlabelled=layout.unlabelled), header, body[1])


def _read_parquet(file: Path, layout: Layout) -> Table:
    with reading_parquet(file) as opened:
        check_fits(opened.metadata.num_rows * opened.metadata.num_columns * 32, file, TOO_LARGE)
        found = opened.read()
    if not found.num_rows:
        raise UserError(f"{file} has no rows.")
    table = Table(file, None, numpy.arange(1, found.num_rows + 1), is_unlabelled=layout.unlabelled)
    for name, values in zip(found.column_names, found.columns, strict=True):
        try:
            texts = values.cast(pyarrow.string()).fill_null("")
        except pyarrow.ArrowException:  # lists or bytes, which can still be ignored
            texts = pyarrow.chunked_array([list(map(str, values.to_pylist()))])
        table.add(tidy(name), tidied(texts))
        kind = values.type.value_type if pyarrow.types.is_dictionary(values.type) else values.type
        if kind in (pyarrow.string(), pyarrow.large_string(), pyarrow.string_view()):
            table.typed_as_text.add(tidy(name))
        table.unnamed += [name] * name.startswith("__index_level_")
    return table


def _bytes_that_fit(file: Path) -> bytes:
    if not is_gzip(file):
        check_fits(_MEMORY_PER_BYTE * file.stat().st_size, file, TOO_LARGE)
        return file.read_bytes()
    unpacked = io.BytesIO()
    for number, block in enumerate(unpacked_blocks(file), start=1):
        unpacked.write(block)
        if number % _BLOCKS_PER_CHECK == 0:
            check_fits((_MEMORY_PER_BYTE - 1) * unpacked.tell(), f"The start of {file}", TOO_LARGE)
    check_fits((_MEMORY_PER_BYTE - 1) * unpacked.tell(), file, TOO_LARGE)
    return unpacked.getvalue()


def _as_utf8(file: Path, encoding: str) -> bytes:
    raw = _bytes_that_fit(file)
    if raw.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")) or raw[257:262] == b"ustar":
        raise UserError(f"{file} is a workbook or an archive, not text. Save or unpack it as CSV.")
    if encoding != "utf-8" or not raw.isascii() or 0 in raw[:2]:
        blocks, recoded = iter(functools.partial(io.BytesIO(raw).read, 2**18), b""), io.BytesIO()
        recoded.writelines(map(str.encode, decode(blocks, file, encoding)))
        raw = recoded.getvalue()
    raw = raw.rstrip(b"\x1a")  # DOS ends a file with Ctrl-Z
    if (place := raw.find(0)) >= 0:
        line = raw.count(b"\n", 0, place) + 1
        raise UserError(f"{file}, row {line} holds a NUL byte. Remove it, or set `encoding`.")
    return raw


def _as_one_cell(raw: Any) -> Any:
    """View the bytes as an array of one string, without a copy."""
    bounds = pyarrow.py_buffer(numpy.array([0, len(raw)], "i8"))
    return pyarrow.Array.from_buffers(
        pyarrow.large_string(), 1, [None, bounds, pyarrow.py_buffer(raw)]
    )


def _lines(raw: bytes) -> TextIO:
    return io.TextIOWrapper(io.BytesIO(raw), "utf-8", newline="")


def _rows(
    file: Path, raw: bytes, delimiter: str, start: int = 1, strict: bool = True
) -> Iterator[Row]:
    """Yield the rows that are not empty, from line `start` on."""
    lines, line = itertools.islice(_lines(raw), start - 1, None), start
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for row in reader:
            whole = "".join(row)
            is_tidy = whole.isascii() and whole.isprintable() and " " not in whole
            if any(cells := row if is_tidy else list(map(tidy, row))):
                yield line, cells
            line = reader.line_num + start
    except csv.Error as error:
        if strict:
            raise UserError(
                f"{file}, row {line}: {error}. Look for a stray quote; inside a quoted value, "
                'a quote is written "".'
            ) from None


def _fullest_rows(file: Path, raw: bytes, layout: Layout, within: int) -> list[tuple[str, Row]]:
    """Split the first rows by each possible delimiter, and sort them by their filled cells."""
    rows = [
        (delimiter, row)
        for delimiter in layout.delimiter or _DELIMITERS
        for row in itertools.islice(_rows(file, raw, delimiter, strict=False), within)
    ]
    if not rows:
        raise UserError(f"{file} is empty.")
    rows.sort(key=lambda each: (-sum(map(bool, each[1][1])), each[1][0]))
    if not (rows := [e for e in rows if len(e[1][1]) > 1 or layout.unlabelled]):
        raise UserError(f"{file} has only one column. Set delimiter to what separates its values.")
    return rows


def _find_header(file: Path, raw: bytes, layout: Layout, known: str) -> tuple[str, int]:
    """Return the delimiter and line of the fullest row that names `known`, as a title may too."""
    rows = _fullest_rows(file, raw, layout, _HEADER_WITHIN)
    for delimiter, (line, cells) in rows:
        if name_key(known) in map(name_key, cells):
            return delimiter, line
    cells = rows[0][1][1]
    if _has_number(cells):
        raise UserError(
            f"{file} has no header row with a column '{known}', and its first rows hold numbers. "
            f"If it has no header, set header: false and a target such as 'column {len(cells)}', "
            f"or give header its {len(cells)} names."
        )
    hint = suggest(known, filter(None, cells))
    raise UserError(f"{file} has no header row with a column '{known}'. {hint} {_NO_HEADER}")


def _find_first_row(file: Path, raw: bytes, layout: Layout) -> tuple[str, Row]:
    def start(delimiter: str) -> list[list[str]]:
        return [cells for _, cells in itertools.islice(_rows(file, raw, delimiter, 1, False), 20)]

    rows = _fullest_rows(file, raw, layout, 1)
    even = [each for each in rows if len(set(map(len, start(each[0])))) == 1] or rows
    # Commas between semicolons or tabs are decimal ones.
    delimiter, first = next((each for each in even if each[0] in ";\t"), even[0])
    has_numbers = list(map(_has_number, start(delimiter)))
    names = () if isinstance(layout.header, bool) else map(name_key, layout.header)
    is_named = 2 * len(set(map(name_key, first[1])).intersection(names)) > len(first[1])
    if is_named or (not has_numbers[0] and has_numbers[1:] and all(has_numbers[1:])):
        raise UserError(f"{file}, row {first[0]} looks like a header. Set header: true.")
    return delimiter, (first[0], first[1][: max(map(_width, start(delimiter)))])  # no empty tail


def _has_number(cells: list[str]) -> bool:
    return any(parse_number(cell, mark) is not None for cell in cells for mark in ".,")


def _given_names(
    file: Path, layout: Layout, count: int, targets: Sequence[str], width: int | None
) -> list[str]:
    if isinstance(layout.header, bool):
        names = [f"column {number + 1}" for number in range(width or count)]
    else:
        names = list(map(tidy, layout.header))
    if layout.unlabelled and count < len(names):
        names = [name for name in names if name_key(name) not in map(name_key, targets)]
    if count != len(names):
        whose = "the training file has" if isinstance(layout.header, bool) else "header names"
        raise UserError(f"{file} has {count} columns, and {whose} {len(names)}.")
    return names


def _parse(
    raw: bytes, delimiter: str, start: int, header: list[str]
) -> tuple[Any, list[Texts]] | None:
    """Parse with pyarrow, or return None if a row is ragged or not quoted as in RFC 4180.

    pyarrow says neither where such a row starts, nor that a quote is stray.
    """
    skipped = sum(len(line.encode()) for line in itertools.islice(_lines(raw), start - 1))
    body = memoryview(raw)[skipped:]
    if not delimiter.isascii() or delimiter == " ":
        return None
    if raw.find(b'"', skipped) >= 0:
        ends = rf"\x{ord(delimiter):02x}\r\n"
        cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"{ends}]*)'
        pattern = rf"\A{cell}(?:[{ends}]{cell})*\z"
        if not compute.match_substring_regex(_as_one_cell(body), pattern)[0].as_py():
            return None
    names = list(map(str, range(len(header))))
    try:
        found = pyarrow.csv.read_csv(
            pyarrow.py_buffer(body),
            pyarrow.csv.ReadOptions(column_names=names, block_size=2**22),
            pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pyarrow.string())
            ),
        )
    except pyarrow.ArrowInvalid:
        return None
    lines, columns = start + numpy.arange(found.num_rows), list(map(tidied, found.columns))
    empty = _rows_equal_to([""] * len(columns), columns)
    if len(empty):
        is_kept = numpy.isin(lines, lines[empty], invert=True)
        lines, columns = lines[is_kept], [each.filter(is_kept) for each in columns]
    return lines, columns


def _parse_leniently(file: Path, rows: Iterator[Row], header: list[str]) -> tuple[Any, list[Texts]]:
    """Parse with Python's reader, which takes ragged ends, quotes after spaces and line breaks."""
    width, lines, batches = _width(header), [], []
    while batch := list(itertools.islice(rows, 4096)):
        for line, cells in batch:
            if len(cells) < width or any(cells[len(header) :]):
                raise UserError(
                    f"{file}, row {line} has {len(cells)} values, and the header has {width}. "
                    "Quote a value that holds the delimiter, and delete a row that is not data."
                )
            cells[len(header) :] = [""] * (len(header) - len(cells))
            lines.append(line)
        columns = zip(*(cells for _, cells in batch), strict=True)
        batches.append([pyarrow.array(each, pyarrow.string()) for each in columns])
    return numpy.array(lines), list(map(pyarrow.chunked_array, zip(*batches, strict=True)))


def _width(header: list[str]) -> int:
    return max(number for number, name in enumerate(header, 1) if name)


def _rows_equal_to(cells: Sequence[str], columns: list[Texts]) -> Any:
    is_equal = True
    for cell, texts in zip(cells, columns, strict=False):
        is_equal = compute.and_(is_equal, compute.equal(texts, cell))
        if not compute.any(is_equal).as_py():
            return []
    return numpy.flatnonzero(is_equal)


def _table(table: Table, header: list[str], columns: list[Texts]) -> Table:
    file, lines = table.file, table.lines
    for row in _rows_equal_to(header[: _width(header)], columns):
        raise UserError(f"{file}, row {lines[row]} repeats the header. Delete it.")
    last = next(filter(None, (texts[-1].as_py() for texts in columns)))
    is_total = last.casefold().rstrip(":") in _TOTALS
    if is_total and all(compute.index(texts[:-1], last).as_py() < 0 for texts in columns):
        raise UserError(f"{file}, row {lines[-1]} is a '{last}' row, not a sample. Delete it.")
    for number, (name, texts) in enumerate(zip(header, columns, strict=True), 1):
        if name or compute.any(compute.not_equal(texts, "")).as_py():
            table.add(name or f"column {number}", texts)
            table.unnamed += [] if name else [f"column {number}"]
    return table

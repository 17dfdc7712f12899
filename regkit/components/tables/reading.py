"""Reads a CSV file, however it was saved, into named columns of text."""

import csv
import io
import itertools
import logging
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from regkit import UserError, suggest
from regkit.config.bom import encoding_from_bom

_log = logging.getLogger(__name__)
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 100
_TOTALS = ("total", "totals", "grand total", "sum")
# Invisible marks go, and full-width forms become ASCII. NFKC would also make 102 of ten squared.
_PLAIN = {0xFEFF: None, 0x200B: None} | {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}


def tidy(cell: str) -> str:
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell.translate(_PLAIN))
    return " ".join(cell.split())


def name_key(name: str) -> str:
    return tidy(name.replace("_", " ")).casefold()


@dataclass
class Table:
    file: Path
    delimiter: str
    columns: dict[str, Sequence[str]]
    lines: list[int]
    """Where each row starts in the file, as an editor or a spreadsheet counts."""
    unnamed: list[str]
    is_unlabelled: bool = False

    def find(self, name: str) -> str:
        """The column's name as this file spells it."""
        if name in self.columns:
            return name
        found = [each for each in self.columns if name_key(each) == name_key(name)]
        if len(found) != 1:
            raise UserError(f"{self.file} has no column '{name}'. {suggest(name, self.columns)}")
        return found[0]

    def place(self, row: int, name: str) -> str:
        return f"{self.file}, row {self.lines[row]}, column '{name}'"


def _decode(file: Path, encoding: str | None) -> str:
    raw = file.read_bytes()
    if raw.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
        raise UserError(f"{file} is a workbook or an archive, not text. Save or unpack it as CSV.")
    encoding = encoding or encoding_from_bom(raw, utf32=True)
    if encoding is None and raw[:200].count(0) > len(raw[:200]) // 10:
        is_little = raw[1:200:2].count(0) > raw[:200:2].count(0)
        encoding = "utf-16-le" if is_little else "utf-16-be"
    if encoding is None:
        with suppress(UnicodeDecodeError):
            return raw.decode()
        _log.warning(f"{file} is not UTF-8, so it is read as Windows-1252. `encoding` changes it.")
        encoding = "cp1252"
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UserError(
            f"Row {line} of {file} is not {encoding}. Set the dataset's encoding, or save the "
            "file as UTF-8."
        ) from None


def _rows(file: Path, text: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, each with the line that it starts on."""
    stream = io.StringIO(text, newline="")
    reader, line = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=strict), 1
    try:
        for row in reader:
            whole = "".join(row)
            is_tidy = whole.isascii() and whole.isprintable() and " " not in whole
            if any(cells := row if is_tidy else list(map(tidy, row))):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise UserError(
                f"{file}, row {line}: {error}. Look for a stray quote; inside a quoted value, "
                'a quote is written "".'
            ) from None


def _find_header(
    file: Path, text: str, delimiters: str, target: str, fewest: int
) -> tuple[str, int]:
    """The delimiter and line of the fullest row that names the target. A title may name it too."""
    rows = [
        (sum(map(bool, cells)), line, delimiter, cells)
        for delimiter in delimiters
        for line, cells in itertools.islice(_rows(file, text, delimiter, False), _HEADER_WITHIN)
    ]
    if not rows:
        raise UserError(f"{file} is empty.")
    rows.sort(key=lambda row: (-row[0], row[1]))
    for _, line, delimiter, cells in rows:
        if len(cells) >= fewest and name_key(target) in map(name_key, cells):
            return delimiter, line
    if rows[0][0] < fewest:
        raise UserError(f"{file} has only one column. Set delimiter to what separates its values.")
    hint = suggest(target, filter(None, rows[0][3]))
    raise UserError(f"{file} has no header row with a column '{target}'. {hint}")


def _check_row(file: Path, line: int, cells: list[str], header: list[str], width: int) -> None:
    if len(cells) < width or any(cells[len(header) :]):
        raise UserError(
            f"{file}, row {line} has {len(cells)} values, and the header has {width}. Quote a "
            "value that holds the delimiter, and delete a row that is not data."
        )
    if cells[:width] == header[:width]:
        raise UserError(f"{file}, row {line} repeats the header. Delete it.")


def read_table(
    file: Path, target: str, delimiter: str | None, encoding: str | None, unlabelled: bool = False
) -> Table:
    """The header is the row that names `target`, which in an unlabelled file is an input."""
    text = _decode(file, encoding).lstrip("\ufeff").rstrip("\x1a")  # DOS ends a file with Ctrl-Z
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{file}, row {line} holds a NUL byte. Remove it, or set the encoding.")
    delimiter, start = _find_header(file, text, delimiter or _DELIMITERS, target, 2 - unlabelled)
    lines = io.StringIO(text, newline="")
    if title := tidy("".join(itertools.islice(lines, start - 1))):
        _log.info(f"{file.name}: the header is row {start}. Passed over above it: {title[:80]!r}")
    (_, header), *body = _rows(file, "\n" * (start - 1) + lines.read(), delimiter, True)
    if not body:
        raise UserError(f"{file} has a header and no rows.")
    width = max(number for number, name in enumerate(header, 1) if name)
    for line, cells in body:
        _check_row(file, line, cells, header, width)
    last = next(filter(None, body[-1][1]))
    if last.casefold().rstrip(":") in _TOTALS and not any(last in row for _, row in body[:-1]):
        raise UserError(f"{file}, row {body[-1][0]} is a '{last}' row, not a sample. Delete it.")

    table = Table(file, delimiter, {}, [line for line, _ in body], [], unlabelled)
    columns = itertools.zip_longest(*(cells for _, cells in body), fillvalue="")
    for number, (name, values) in enumerate(zip(header, columns, strict=False), 1):
        if name in table.columns:
            raise UserError(f"{file} has two columns named '{name}'. Rename one.")
        if name or any(values):
            table.columns[name or f"column {number}"] = values
            table.unnamed += [] if name else [f"column {number}"]
    return table

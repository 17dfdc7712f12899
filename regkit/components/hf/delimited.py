"""Keeps pandas, which reads CSV and TSV files for `datasets`, from losing rows and texts."""

import csv
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow.csv

from regkit.components.datasets.metadata import NewRefusal

_SEPARATOR = re.compile("[\t\r\n]")
_HOW_TO_QUOTE = (
    "If a quote in this file is just a character, add quoting: 3 to the dataset's options. If "
    "quotes enclose values, add quoting: 0."
)
_TOO_WIDE = "has more values than the header. Quote a value with a delimiter."
_Row = tuple[int, list[str]]
"""The number of a row's first line, and its values."""


def local_files(config: Any, splits: Sequence[str]) -> list[str]:
    """List the files of these splits, without those on the hub or at a URL."""
    by_split = config.data_files or {}
    wanted = by_split if "all" in splits else splits
    return [file for each in wanted for file in by_split.get(each, ()) if os.path.isabs(file)]


def text_options(config: Any, file: str, texts: Sequence[str]) -> dict[str, Any]:
    """Return the options under which `N/A` and `007` in the columns `texts` stay as written."""
    import pandas

    if not texts or config.features:
        return {}
    options: dict[str, Any] = {"converters": dict.fromkeys(texts, str) | (config.converters or {})}
    if config.na_values or not (config.keep_default_na and config.na_filter):
        return options
    names = pandas.read_csv(file, **config.pd_read_csv_kwargs | {"nrows": 0, "chunksize": None})
    usual = [*pyarrow.csv.ConvertOptions().null_values, "None", "<NA>"]  # as in pandas
    gaps = {name: [""] if name in texts else usual for name in names}
    return options | {"keep_default_na": False, "na_values": gaps}


@contextmanager
def _lines_of(file: str, config: Any) -> Iterator[Iterator[str]]:
    import fsspec

    encoding = config.encoding or "utf-8-sig"
    how = {"compression": "infer", "encoding": encoding, "errors": "replace", "newline": ""}
    limit = csv.field_size_limit(2**31 - 1)
    try:
        with fsspec.filesystem("file").open(file, "rt", **how) as stream:
            yield stream
    finally:
        csv.field_size_limit(limit)


def check_rows(config: Any, file: str, given: Any) -> None:
    """Refuse a file in which pandas would join rows, drop quotes or shift the columns.

    A CSV file is read strictly by RFC 4180. TSV has no such standard, and many writers leave quotes
    as they are, so only `quoting` lets them enclose a tab or a line break.
    """
    if len(config.sep or "") != 1 or config.dialect or config.lineterminator:
        return
    checks_quotes = "quoting" not in given and config.quoting == csv.QUOTE_MINIMAL
    names = ("quotechar", "quoting", "escapechar", "doublequote", "skipinitialspace")
    dialect = {name: getattr(config, name) for name in names}
    skipped = config.skiprows if isinstance(config.skiprows, int) else 0

    def rows_in(lines: Iterator[str]) -> Iterator[_Row]:
        reader = csv.reader(lines, delimiter=config.sep, strict=checks_quotes, **dialect)
        line = skipped + 1
        try:
            for row in reader:
                if checks_quotes and config.sep == "\t" and any(map(_SEPARATOR.search, row)):
                    raise NewRefusal(
                        f"A quote in line {line} of {file} would join rows or columns. "
                        f"{_HOW_TO_QUOTE}"
                    )
                if len(row) > 1 or "".join(row).strip():  # pandas skips blank lines
                    yield line, row
                line = skipped + reader.line_num + 1
        except csv.Error:
            raise NewRefusal(f"Line {line} of {file} has a stray quote. {_HOW_TO_QUOTE}") from None

    with _lines_of(file, config) as lines:
        rows = rows_in(itertools.islice(lines, skipped, None))
        _check_widths(config, file, rows, reads_all=checks_quotes or config.index_col is False)
        for _ in rows if checks_quotes else ():
            pass


def _check_widths(config: Any, file: str, rows: Iterator[_Row], reads_all: bool) -> None:
    """Refuse a row with surplus values, for which pandas shifts the columns or drops the values."""
    header = (None if config.names else 0) if config.header == "infer" else config.header
    hides_lines = config.comment or config.skipfooter or not isinstance(config.skiprows or 0, int)
    if hides_lines or isinstance(header, list) or (config.names and config.usecols):
        return
    above = [row for _, row in itertools.islice(rows, 0 if header is None else header + 1)]
    if not (first := next(rows, None)):
        return
    width = len(config.names or (above[-1] if above else first[1]))
    rows = itertools.chain([first], rows)
    if len(first[1]) > width and config.index_col is not False:
        _check_row_names(config, f"Line {first[0]} of {file}", rows, width)
    elif reads_all and config.on_bad_lines == "error":
        for line, row in rows:
            if any(row[width:]):
                raise NewRefusal(f"Line {line} of {file} {_TOO_WIDE}")


def _check_row_names(config: Any, place: str, rows: Iterator[_Row], width: int) -> None:
    """Refuse surplus values that pandas would take for row names, unless they look like R's.

    R writes a distinct name at the start of each row.
    """
    widths, names, count, has_surplus = set(), set(), 0, False
    for _, row in rows:
        widths.add(len(row))
        names.add(hash(tuple(row[: len(row) - width])))
        count += 1
        has_surplus |= any(row[width:])
    if config.index_col is None and not has_surplus:
        raise NewRefusal(
            f"{place} ends with a delimiter and the header does not, which would move each value "
            "to the column before. Add index_col: false to the dataset's options."
        )
    if len(widths) > 1:
        raise NewRefusal(f"{place} {_TOO_WIDE}")
    if config.index_col is None and not 1 < count == len(names):
        raise NewRefusal(
            f"{place} {_TOO_WIDE} If each row starts with its name, add index_col: 0 to the "
            "dataset's options."
        )

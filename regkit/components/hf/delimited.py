"""Keeps pandas, which reads CSV and TSV files for `datasets`, from losing rows and texts."""

import csv
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow.csv

from regkit.components.datasets.notes import NewRefusal

_SEPARATOR = re.compile("[\t\r\n]")
_HOW_TO_QUOTE = (
    "If a quote in this file is just a character, add quoting: 3 to the dataset's options. If "
    "quotes enclose values, add quoting: 0."
)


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
    usual = [*pyarrow.csv.ConvertOptions().null_values, "None", "<NA>"]  # which are pandas' own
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
    with _lines_of(file, config) as lines:
        rest = itertools.islice(lines, skipped, None)
        reader = csv.reader(rest, delimiter=config.sep, strict=checks_quotes, **dialect)
        done = width = rows = 0
        try:
            for row in reader:
                if checks_quotes and config.sep == "\t" and any(map(_SEPARATOR.search, row)):
                    raise NewRefusal(
                        f"A quote in line {skipped + done + 1} of {file} would join rows or "
                        f"columns. {_HOW_TO_QUOTE}"
                    )
                if width and len(row) > width and (rows == 1 or config.index_col is False):
                    _check_long_row(config, f"Line {skipped + done + 1} of {file}", row[width:])
                width, rows = width or len(row), rows + bool(row)
                if rows > 1 and not checks_quotes and config.index_col is not False:
                    return
                done = reader.line_num
        except csv.Error:
            place = f"Line {skipped + done + 1} of {file}"
            raise NewRefusal(f"{place} has a stray quote. {_HOW_TO_QUOTE}") from None


def _check_long_row(config: Any, place: str, surplus: list[str]) -> None:
    """pandas takes the first column for an index, as in R's files, or else drops the surplus."""
    if config.header != "infer" or config.names or config.comment or config.on_bad_lines != "error":
        return
    if config.index_col is None and not any(surplus):
        raise NewRefusal(
            f"{place} ends with a delimiter and the header does not, which would move each value "
            "to the column before. Add index_col: false to the dataset's options."
        )
    if config.index_col is False and any(surplus):
        raise NewRefusal(
            f"{place} has more values than the header. Quote a value with a delimiter."
        )

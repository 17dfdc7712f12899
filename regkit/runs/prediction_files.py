"""Writes batches of columns as one file, in memory that does not grow with their number."""

import csv
import itertools
import json
import math
import pickle
import re
import struct
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy

from regkit.registry.errors import UserError
from regkit.runs.durable import writing
from regkit.runs.metrics import to_json_values

SUFFIXES = (".csv", ".jsonl", ".npz", ".safetensors")
Batches = Iterable[Mapping[str, Any]]
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMERAL = re.compile(r"[+-]?\d+(\.\d+)?")
_MOST_CSV_COLUMNS = 100_000
_COPIED_BYTES = 2**20


def write(batches: Batches, file: Path, shown_as: Path) -> int:
    """Write the batches, and return the number of rows.

    An OSError from `batches` is not reported as a failure to write.
    """
    writer = {".csv": _Csv, ".jsonl": _JsonLines}.get(file.suffix.lower(), _Arrays)
    rows, names = 0, None
    with writing(shown_as):
        sink = writer(file)
    try:
        for batch in batches:
            if (names := names or list(batch)) != list(batch):
                raise UserError(f"Row {rows} has the columns {list(batch)}, and the first {names}.")
            with writing(shown_as):
                sink.add(batch)
            rows += len(batch[names[0]])
        with writing(shown_as):
            sink.finish(rows)
    finally:
        with writing(shown_as):
            sink.stream.close()
    return rows


def _values(column: Any) -> Any:
    """Convert arrays to lists. A float32 gets the fewest digits that round-trip."""
    if isinstance(column, numpy.ndarray | numpy.generic):
        return (column.astype(str).astype(float) if column.dtype == "f4" else column).tolist()
    if isinstance(column, list | tuple):
        return list(map(_values, column))
    return {n: _values(each) for n, each in column.items()} if isinstance(column, dict) else column


def _uneven(name: str, what: str) -> UserError:
    return UserError(f"The rows of '{name}' {what}. Write a .jsonl file, or pad them in predict.")


class _JsonLines:
    def __init__(self, file: Path) -> None:
        self.stream = file.open("w", encoding="utf-8", errors="backslashreplace", newline="")

    def add(self, batch: Mapping[str, Any]) -> None:
        for row in zip(*map(_values, batch.values()), strict=True):
            try:
                text = json.dumps(_finite(dict(zip(batch, row, strict=True))))
            except TypeError as error:
                raise UserError(f"A prediction holds numbers, text and lists: {error}.") from None
            self.stream.write(f"{text}\n")

    def finish(self, rows: int) -> None:
        self.stream.flush()


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(each) for name, each in value.items()}
    return list(map(_finite, value)) if isinstance(value, list) else to_json_values({"": value})[""]


def _as_text(cell: Any) -> Any:
    """Return a CSV cell. Text that a spreadsheet would run as a formula is escaped."""
    if isinstance(cell, list | dict):
        return json.dumps(cell)
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMERAL.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


class _Csv(_JsonLines):
    def __init__(self, file: Path) -> None:
        super().__init__(file)
        self._writer = csv.writer(self.stream, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        self._shapes: dict[str, tuple[int, ...]] = {}

    def add(self, batch: Mapping[str, Any]) -> None:
        shapes = {name: getattr(column, "shape", (0,))[1:] for name, column in batch.items()}
        if not self._shapes:
            if sum(map(math.prod, shapes.values())) > _MOST_CSV_COLUMNS:
                raise UserError(f"That is over {_MOST_CSV_COLUMNS:,} columns. Write a .npz file.")
            places = ((n, at) for n, shape in shapes.items() for at in numpy.ndindex(shape))
            self._writer.writerow(_as_text(".".join([n, *map(str, at)])) for n, at in places)
            self._shapes = shapes
        blocks = []
        for name, column in batch.items():
            if shapes[name] != self._shapes[name]:
                raise _uneven(name, "differ in shape")
            if isinstance(column, numpy.ndarray):
                blocks.append(_values(column.reshape(len(column), -1)))
            else:
                blocks.append([[_as_text(cell)] for cell in _values(column)])
        self._writer.writerows(itertools.chain(*row) for row in zip(*blocks, strict=True))


@dataclass
class _Layout:
    dtype: numpy.dtype[Any]
    shape: tuple[int, ...]
    """The shape of one row."""

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


class _Arrays:
    """Writes .npz or .safetensors. Batches are spooled, as each column is stored in one piece.

    Both formats also need a column's size before its data.
    """

    def __init__(self, file: Path) -> None:
        self._file, self._is_npz = file, file.suffix.lower() == ".npz"
        self.stream = tempfile.TemporaryFile(dir=file.parent)  # noqa: SIM115
        self._layouts: dict[str, _Layout] = {}
        self._count = 0

    def add(self, batch: Mapping[str, Any]) -> None:
        arrays = {name: self._as_array(name, column) for name, column in batch.items()}
        for name, array in arrays.items():
            layout = self._layouts.setdefault(name, _Layout(array.dtype, array.shape[1:]))
            is_text = [each.kind in "US" for each in (layout.dtype, array.dtype)]
            if layout.shape != array.shape[1:] or is_text[0] != is_text[1]:
                raise _uneven(name, "differ in shape or type")
            layout.dtype = numpy.promote_types(layout.dtype, array.dtype)
        pickle.dump(arrays, self.stream)
        self._count += 1

    def _as_array(self, name: str, column: Any) -> Any:
        if isinstance(column, numpy.ndarray):
            return column
        if all(isinstance(cell, str) for cell in column):
            encoded = (cell.encode(errors="backslashreplace") for cell in column)
            return numpy.array(column if self._is_npz else list(encoded))
        try:
            if (array := numpy.array(column)).dtype.kind in "biuf":
                return array
        except ValueError:
            pass
        raise _uneven(name, "are not all text, or all numbers of one shape")

    def _batches(self) -> Iterator[dict[str, Any]]:
        self.stream.seek(0)
        return (pickle.load(self.stream) for _ in range(self._count))

    def _write_columns(self, body: IO[bytes], starts: dict[str, int]) -> None:
        done = 0
        for batch in self._batches():
            for name, array in batch.items():
                body.seek(starts[name] + done * self._layouts[name].row_bytes)
                body.write(array.astype(self._layouts[name].dtype).tobytes())
            done += len(array)

    def finish(self, rows: int) -> None:
        # The widest numbers first, which keeps each aligned.
        widths = {
            n: 1 if x.dtype.kind == "S" else x.dtype.itemsize for n, x in self._layouts.items()
        }
        names = sorted(widths, key=lambda name: -widths[name])
        ends = itertools.accumulate((rows * self._layouts[n].row_bytes for n in names), initial=0)
        spans = dict(zip(names, itertools.pairwise(ends), strict=True))
        (self._write_npz if self._is_npz else self._write_safetensors)(rows, spans)

    def _write_safetensors(self, rows: int, spans: dict[str, tuple[int, int]]) -> None:
        texts = [name for name, layout in self._layouts.items() if layout.dtype.kind == "S"]
        header: dict[str, Any] = {"__metadata__": {"utf8_columns": json.dumps(texts)}}
        for name, span in spans.items():
            dtype, shape = self._layouts[name].dtype, self._layouts[name].shape
            code = "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"
            code, shape = ("U8", (dtype.itemsize,)) if name in texts else (code, shape)
            header[name] = {"dtype": code, "shape": [rows, *shape], "data_offsets": span}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with self._file.open("wb") as body:
            start = body.write(struct.pack("<Q", len(text)) + text)
            self._write_columns(body, {name: start + span[0] for name, span in spans.items()})

    def _write_npz(self, rows: int, spans: dict[str, tuple[int, int]]) -> None:
        with (
            tempfile.TemporaryFile(dir=self._file.parent) as body,
            zipfile.ZipFile(self._file, "w") as archive,
        ):
            self._write_columns(body, {name: span[0] for name, span in spans.items()})
            for name, layout in self._layouts.items():
                # A ZipInfo has a fixed date, so equal predictions give equal files.
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    form = {"descr": layout.dtype.str, "fortran_order": False}
                    numpy.lib.format.write_array_header_1_0(
                        member, form | {"shape": (rows, *layout.shape)}
                    )
                    start, end = spans[name]
                    for place in range(body.seek(start), end, _COPIED_BYTES):
                        member.write(body.read(min(_COPIED_BYTES, end - place)))

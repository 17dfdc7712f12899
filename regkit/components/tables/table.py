"""A file as named columns of text."""

import unicodedata
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy
import pyarrow
from pyarrow import compute

from regkit import UserError, suggest

Texts = Any
"""A pyarrow `ChunkedArray` of strings, without nulls."""
TOO_LARGE = (
    "Save the inputs and the targets as .npy files, which the dataset `arrays` maps, or read it "
    "with `hf-dataset`."
)
# Drops invisible characters and makes full-width ones ASCII. NFKC would turn ten squared into 102.
_PLAIN = {0xFEFF: None, 0x200B: None} | {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}


def tidy(cell: str) -> str:
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell.translate(_PLAIN))
    return " ".join(cell.split())


def bytes_in(chunk: Any) -> Any:
    """Return the bytes of all cells end to end. For a sliced chunk they include other cells."""
    return numpy.frombuffer(chunk.buffers()[2] or b"", "u1")


def tidied(texts: Texts) -> Texts:
    def is_tidy(chunk: Any) -> bool:
        raw = bytes_in(chunk)
        return not len(raw) or (ord(" ") < raw.min() and raw.max() <= ord("~"))

    def tidy_chunk(chunk: Any) -> Any:
        if is_tidy(chunk) or is_tidy(chunk := compute.ascii_trim_whitespace(chunk)):
            return chunk
        coded = chunk.dictionary_encode()
        distinct = pyarrow.array(map(tidy, coded.dictionary.to_pylist()), pyarrow.string())
        return distinct.take(coded.indices)

    return pyarrow.chunked_array(map(tidy_chunk, texts.chunks), pyarrow.string())


def in_threads(work: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Map `work` over as many threads as pyarrow has. pyarrow and NumPy release the GIL."""
    with ThreadPoolExecutor(pyarrow.cpu_count()) as threads:
        return list(threads.map(work, items))


def release_memory() -> None:
    """Return pyarrow's freed memory to the system, so that NumPy can use it."""
    pyarrow.default_memory_pool().release_unused()


def name_key(name: str) -> str:
    return tidy(name.replace("_", " ")).casefold()


@dataclass
class Table:
    file: Path
    delimiter: str | None
    """None for Parquet."""
    lines: Any
    """Where each row starts in the file, as an editor or a spreadsheet counts."""
    columns: dict[str, Texts] = field(default_factory=dict)
    unnamed: list[str] = field(default_factory=list)
    is_unlabelled: bool = False
    typed_as_text: set[str] = field(default_factory=set)
    """The columns that a Parquet file says are text, whatever their cells look like."""

    def add(self, name: str, texts: Texts) -> None:
        if name in self.columns:
            raise UserError(f"{self.file} has two columns named '{name}'. Rename one.")
        self.columns[name] = texts

    def find(self, name: str) -> str:
        """Return the column's name as this file spells it."""
        if name in self.columns:
            return name
        found = [each for each in self.columns if name_key(each) == name_key(name)]
        if len(found) != 1:
            raise UserError(f"{self.file} has no column '{name}'. {suggest(name, self.columns)}")
        return found[0]

    def place(self, row: int, name: str) -> str:
        return f"{self.file}, row {self.lines[row]}, column '{name}'"

"""Copies some rows of a data file or folder, in its own format, into a temporary folder.

A dataset may write beside its file, so the folder holds only copies, and never a link.
"""

import itertools
import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy
import safetensors.torch
import torch

T = TypeVar("T")
_MOST_NEIGHBOURS, _MOST_BYTES, _MOST_SUBFOLDERS = 256, 2**24, 16
_OF_TEXT = (".json", ".jsonl", ".csv", ".tsv", ".txt")
_DATA = (".npy", ".npz", ".safetensors", ".pt", ".pth", ".parquet", *_OF_TEXT)
Writer = Callable[[Path, Sequence[int]], object]
"""Writes the rows with these indices to a path."""


class Rows(NamedTuple):
    source: Path
    size: int
    write: Writer
    files: frozenset[Path] = frozenset()
    """The files that are a folder's rows."""


class Excerpt:
    """Mirrors the user's paths below `root`, with only the rows `indices` of the source."""

    def __init__(self, root: Path, rows: Rows, indices: Sequence[int]) -> None:
        self._root, self._rows, self._indices = root, rows, indices
        rows.write(target := self.path(source := rows.source), indices)
        # A newer file would make the dataset rewrite a cache that it keeps somewhere else.
        os.utime(target, ns=(source.stat().st_atime_ns, source.stat().st_mtime_ns))

    def path(self, original: Path) -> Path:
        mirrored = self._root.joinpath(*Path(os.path.abspath(original)).parts[1:])
        mirrored.parent.mkdir(parents=True, exist_ok=True)
        return mirrored

    def copy_small_files(self, place: Path) -> None:
        """Copy the nearest files in `place`, except any that may be the source's cache."""
        left = _MOST_BYTES
        for file in itertools.islice(_nearest_first(place), _MOST_NEIGHBOURS):
            is_left_out = (
                file.name.startswith(f"{self._rows.source.stem}.") or file in self._rows.files
            )
            with suppress(OSError):
                if file.is_file() and not is_left_out and (size := file.stat().st_size) <= left:
                    left -= size
                    self._copy(file)

    def supplying(self, read: Callable[[], T]) -> T:
        """Call `read`, and again after copying each file that its error names as missing."""
        while True:
            try:
                return read()
            except Exception as error:
                named = re.findall(re.escape(str(self._root)) + "(/[^'\"\n]*)", str(error))
                # A message may go on after the path, as NumPy's "PATH not found." does.
                paths = [Path(each) for text in named for each in (text, text.split()[0])]
                missing = [p for p in paths if p.exists() and not self.path(p).exists()]
                if not missing:
                    raise
                if missing[0].is_dir():
                    self.path(missing[0]).mkdir()
                    self.copy_small_files(missing[0])
                else:
                    self._copy(missing[0])

    def _copy(self, file: Path) -> None:
        """Copy a file, cut to the same rows if it has as many as the source, as its labels do."""
        if not (target := self.path(file)).exists():
            with suppress(Exception):  # not a file of rows
                if file.suffix in _DATA:
                    _write_alongside(_file_rows(file), target, self._indices, self._rows.size)
            if not target.exists():
                shutil.copyfile(file, target)
            os.utime(target, ns=(file.stat().st_atime_ns, file.stat().st_mtime_ns))


def _write_alongside(rows: Rows, target: Path, indices: Sequence[int], size: int) -> None:
    """Write the rows that go with `indices` of `size` others, if there are as many.

    A text's first line counts as a header, so a text without one has a row less.
    """
    if abs(shift := rows.size - size) <= 1:
        rows.write(target, [0] * (shift > 0) + [index + shift for index in indices[shift < 0 :]])


def _nearest_first(place: Path) -> Iterator[Path]:
    queue = [place]
    for each in queue:
        yield each
        with suppress(OSError):  # not a folder
            entries = itertools.islice(each.iterdir(), _MOST_NEIGHBOURS)
            queue += sorted(entry for entry in entries if not entry.name.startswith("."))


def ways_to_cut(source: Path) -> list[Rows]:
    """Return the source's rows. A folder's are its many files, or the rows of its few files."""
    if not source.is_dir():
        return [_file_rows(source)]
    groups: dict[tuple[str, str], list[Path]] = defaultdict(list)
    for folder, subfolders, names in os.walk(source, followlinks=True):
        subfolders[:] = sorted(subfolders)[:_MOST_SUBFOLDERS]
        for name in sorted(names):
            groups[folder, Path(name).suffix].append(Path(folder, name))
    many = [files for files in groups.values() if len(files) > 2]
    tables: dict[Path, Rows] = {}
    for file in itertools.chain(*(files for files in groups.values() if len(files) <= 2)):
        with suppress(Exception):  # not a file of rows
            tables |= {file: _file_rows(file)} if file.suffix in _DATA else {}
    longest = max((rows.size for rows in tables.values()), default=0)

    def inside(target: Path, file: Path) -> Path:
        (path := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        return path

    def write_files(target: Path, indices: Sequence[int]) -> None:
        for file in (files[index] for files in many for index in indices if index < len(files)):
            shutil.copyfile(file, inside(target, file))

    def write_tables(target: Path, indices: Sequence[int]) -> None:
        for file, rows in tables.items():
            _write_alongside(rows, inside(target, file), indices, longest)

    by_files = Rows(
        source, max(map(len, many), default=0), write_files, frozenset(itertools.chain(*many))
    )
    return [rows for rows in (by_files, Rows(source, longest, write_tables)) if rows.size]


def _file_rows(source: Path) -> Rows:
    return Rows(source, *_size_and_writer(source))


def _size_and_writer(source: Path) -> tuple[int, Writer]:
    suffix = source.suffix.lower()
    if suffix == ".npy":
        return _content_rows(
            numpy.load(source, mmap_mode="r"), lambda rows, to: numpy.save(to, rows)
        )
    if suffix == ".npz":
        return _content_rows(dict(numpy.load(source)), lambda rows, to: numpy.savez(to, **rows))
    if suffix == ".safetensors":
        return _content_rows(safetensors.torch.load_file(source), safetensors.torch.save_file)
    if suffix in (".pt", ".pth"):
        return _content_rows(torch.load(source, "cpu", weights_only=True), torch.save)
    if suffix == ".json":
        content = json.loads(source.read_bytes())
        return _content_rows(content, lambda rows, to: to.write_text(json.dumps(rows)))
    if suffix == ".parquet":
        from pyarrow import parquet

        table = parquet.read_table(source)
        return len(table), lambda to, at: parquet.write_table(table.take(list(at)), to)
    with source.open("rb") as stream:
        start = stream.read(2**24)
    header, *rows = re.findall(rb"[^\r\n]*[\r\n]+|[^\r\n]+", start) or [b""]
    if b"\0" in start:
        header, rows = b"", re.findall(rb"(?s).{1,64}", start)
    elif not rows:  # one long line, which is cut between words
        header, rows = b"", re.findall(rb"(?s).{1,64}\S{0,64}\s*", start)
    return len(rows), lambda to, at: to.write_bytes(header + b"".join(rows[i] for i in at))


def _content_rows(content: Any, save: Callable[[Any, Path], object]) -> tuple[int, Writer]:
    """Return the rows of an array or a list, or of the longest columns of a mapping or a tuple."""

    def take(column: Any, indices: Sequence[int]) -> Any:
        return [column[i] for i in indices] if isinstance(column, list) else column[list(indices)]

    if not (isinstance(content, dict | tuple) or (isinstance(content, list) and len(content) <= 3)):
        return len(content), lambda to, at: save(take(content, at), to)
    columns = content if isinstance(content, dict) else dict(enumerate(content))
    has_rows = (n for n, c in columns.items() if isinstance(c, list) or getattr(c, "shape", None))
    sizes = {name: len(columns[name]) for name in has_rows}
    size = max(sizes.values(), default=0)

    def write(target: Path, indices: Sequence[int]) -> None:
        cut = {n: take(c, indices) if sizes.get(n) == size else c for n, c in columns.items()}
        save(cut if isinstance(content, dict) else type(content)(cut.values()), target)

    return size, write

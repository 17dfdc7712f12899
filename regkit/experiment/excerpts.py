"""Copies some rows of a data file or folder, in its own format."""

import itertools
import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy
import safetensors.torch
import torch

_BYTES_IN_A_ROW = 64
_MOST_BESIDE = 1000
_OF_ROWS = (".npy", ".npz", ".safetensors", ".pt", ".pth", ".parquet")
_OF_TEXT = (".json", ".jsonl", ".csv", ".tsv", ".txt")


def write_excerpt(source: Path, folder: Path, rows: range, by_files: bool) -> Path:
    """Write it into `folder`, with links to what is beside it. A folder's rows may be its files."""
    for other in itertools.islice(source.parent.iterdir(), _MOST_BESIDE):
        if other != source:
            (folder / other.name).symlink_to(other)
    if source.is_dir():
        _write_folder(source, folder / source.name, rows, by_files)
    else:
        _write_file(source, folder / source.name, rows)
    return folder / source.name


def _write_folder(source: Path, target: Path, rows: range, by_files: bool) -> None:
    target.mkdir()
    entries = sorted(source.iterdir())
    counts, seen = Counter(each.suffix for each in entries), Counter[str]()
    for entry in entries:
        is_one_of_many = counts[entry.suffix] > 2
        if entry.is_dir() and by_files:
            _write_folder(entry, target / entry.name, rows, by_files)
        elif entry.suffix in (*_OF_ROWS, *_OF_TEXT) and not (by_files or is_one_of_many):
            _write_file(entry, target / entry.name, rows)
        elif not (by_files and is_one_of_many) or seen[entry.suffix] in rows:
            (target / entry.name).symlink_to(entry)
        seen[entry.suffix] += 1


def _write_file(source: Path, target: Path, rows: range) -> None:
    suffix, part = source.suffix.lower(), slice(rows.start, rows.stop)
    if suffix == ".npy":
        numpy.save(target, numpy.load(source, mmap_mode="r")[part])
    elif suffix == ".npz":
        numpy.savez(target, **_rows_of(dict(numpy.load(source)), part))
    elif suffix == ".safetensors":
        safetensors.torch.save_file(_rows_of(safetensors.torch.load_file(source), part), target)
    elif suffix in (".pt", ".pth"):
        torch.save(_rows_of(torch.load(source, "cpu", weights_only=True), part), target)
    elif suffix == ".json":
        target.write_text(json.dumps(_rows_of(json.loads(source.read_bytes()), part)))
    elif suffix == ".parquet":
        from pyarrow import parquet

        parquet.write_table(parquet.read_table(source)[part], target)
    else:
        with source.open("rb") as stream:
            start = stream.read(2**24)
        header, *lines = start.splitlines(keepends=True)
        if b"\0" in start or not lines:
            target.write_bytes(start[_BYTES_IN_A_ROW * rows.start : _BYTES_IN_A_ROW * rows.stop])
        else:
            target.write_bytes(b"".join([header, *lines[part]]))


def _rows_of(content: Any, part: slice) -> Any:
    """Cut an array or a list of rows, or the longest columns of a mapping or a tuple."""
    is_columns = isinstance(content, dict | tuple)
    if not (is_columns or (isinstance(content, list) and len(content) <= 3)):
        return content[part].clone() if isinstance(content, torch.Tensor) else content[part]
    columns = content if isinstance(content, dict) else dict(enumerate(content))
    lengths = {
        name: len(each)
        for name, each in columns.items()
        if isinstance(each, list) or getattr(each, "ndim", 0) > 0
    }
    longest = [name for name, length in lengths.items() if length == max(lengths.values())]
    cut = {name: each[part] if name in longest else each for name, each in columns.items()}
    cut = {name: e.clone() if isinstance(e, torch.Tensor) else e for name, e in cut.items()}
    return cut if isinstance(content, dict) else type(content)(cut.values())

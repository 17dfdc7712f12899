"""The index of a sharded checkpoint's folder: which file holds which rows of each tensor."""

import json
from operator import index as whole
from pathlib import Path
from typing import Any, NamedTuple

from regkit.registry.errors import UserError

INDEX = "index.json"


class Entry(NamedTuple):
    shape: list[int]
    was_sharded: bool
    """Whether the tensor was sharded in the run. Otherwise it has one piece."""
    pieces: list[tuple[int, str]]
    """The first row and the file of each, in order."""


def to_json(outline: Any, entries: dict[str, Entry]) -> bytes:
    """Encode the index. Pieces refer to files by number, since a large run has a million."""
    files = sorted({file for entry in entries.values() for _, file in entry.pieces})
    numbers = {file: number for number, file in enumerate(files)}
    tensors = {
        name: [shape, was_sharded, [[row, numbers[file]] for row, file in pieces]]
        for name, (shape, was_sharded, pieces) in entries.items()
    }
    return json.dumps({"outline": outline, "files": files, "tensors": tensors}).encode()


def read(folder: Path) -> tuple[Any, dict[str, Entry]]:
    try:
        index = json.loads((folder / INDEX).read_bytes())
        files = [Path(name).name for name in index["files"]]
        return index["outline"], {
            name: Entry(
                [*map(whole, shape)], was_sharded, [(whole(r), files[n]) for r, n in pieces]
            )
            for name, (shape, was_sharded, pieces) in index["tensors"].items()
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{folder / INDEX} cannot be read: {error}") from None

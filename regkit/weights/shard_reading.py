"""Reads the tensors in one folder of a sharded checkpoint, for any number of ranks."""

from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from regkit.registry.errors import UserError
from regkit.runs import shard_index
from regkit.weights import shards


class ShardReader:
    """Reads a folder of shards, and opens only the files that have the requested rows."""

    def __init__(self, folder: Path, like: Any = None) -> None:
        """Open the index. Given `like`, an FSDP parameter, sharded tensors come back sharded."""
        self.outline, self.entries = shard_index.read(folder)
        self._folder, self._like = folder, like
        self._files: dict[str, Any] = {}

    def get_tensor(self, name: str) -> Tensor:
        """Return a tensor, as a view of its file if it was saved in one piece."""
        shape, was_sharded, pieces = self.entries[name]
        if was_sharded and self._like is not None:
            part = self._rows(name, shards.own_rows(self._like, shape[0]))
            return shards.from_own_part(part, self._like, shape)
        if len(pieces) == 1:
            return self._piece(name, pieces[0][1])
        return self._rows(name, range(shape[0]))

    def _rows(self, name: str, wanted: range) -> Tensor:
        shape, _, pieces = self.entries[name]
        ends = [*(row for row, _ in pieces[1:]), shape[0]]
        parts = [
            self._piece(name, file)[max(wanted.start - first, 0) : wanted.stop - first]
            for (first, file), end in zip(pieces, ends, strict=True)
            if first < wanted.stop and wanted.start < end
        ]
        rows = torch.cat(parts or [self._piece(name, pieces[0][1])[:0]])
        if list(rows.shape) != [len(wanted), *shape[1:]]:
            raise UserError(f"{self._folder} cannot be read: the pieces of {name} do not fit.")
        return rows

    def _piece(self, name: str, file: str) -> Tensor:
        try:
            if file not in self._files:
                self._files[file] = safetensors.safe_open(self._folder / file, "pt")
            return self._files[file].get_tensor(name)  # type: ignore[no-any-return]
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"{self._folder / file} cannot be read: {error}") from None

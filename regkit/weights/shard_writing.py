"""Has each rank write its own part of a checkpoint's file, with torch.distributed.checkpoint."""

import warnings
from collections import defaultdict
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from regkit.registry.errors import UserError
from regkit.runs import shard_index
from regkit.runs.durable import open_hashed
from regkit.runtime import world
from regkit.weights import shards
from regkit.weights.packing import Packed

Outline = tuple[Any, dict[str, shard_index.Entry]]
"""The contents of a folder's index, without the pieces."""
FILE_BYTES = 2**28
"""The size at which a new file starts, since torch's writer builds each file in memory first."""

# torch warns of this even when it is told that there is one process.
warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


class Piece(NamedTuple):
    rows: Tensor
    shape: torch.Size
    """The shape of the whole tensor."""
    first_row: int = 0


def own_pieces(packed: Packed) -> dict[str, Piece]:
    """Return the pieces that this rank writes.

    The ranks that hold the same rows take turns. Rank 0 writes what only it may have.
    """
    here, pieces = world.current(), {}
    bytes_assigned: dict[int, list[int]] = {}
    for name, tensor in sorted(packed.tensors.items()):
        ways, piece = 1, Piece(tensor, tensor.shape)
        if _is_saved_in_rows(tensor):
            ways = tensor.device_mesh.size(-1)  # type: ignore[attr-defined]
            start = shards.own_rows(tensor, len(tensor)).start
            piece = Piece(shards.local(tensor).detach(), tensor.shape, start)
        elif shards.is_dtensor(tensor):
            piece = Piece(shards.whole(tensor), tensor.shape)
        turn = 0
        if shards.is_dtensor(tensor) or name in packed.replicated:
            assigned = bytes_assigned.setdefault(ways, [0] * (here.size // ways))
            turn = assigned.index(min(assigned))
            assigned[turn] += tensor.numel() * tensor.itemsize
        if here.rank // ways == turn and (ways == 1 or len(piece.rows)):
            pieces[name] = piece
    return pieces


def _is_saved_in_rows(tensor: Tensor) -> bool:
    return shards.is_dtensor(tensor) and shards.is_cut_by_rows(tensor) and tensor.numel() > 0


def outline_of(packed: Packed) -> Outline:
    return packed.outline, {
        name: shard_index.Entry(list(tensor.shape), _is_saved_in_rows(tensor), [])
        for name, tensor in packed.tensors.items()
    }


def write(
    folder: Path, outline: Outline, pieces: dict[str, Piece], group: Any, checksums: dict[Path, str]
) -> None:
    """Write a folder of shards. All ranks call this with CPU pieces. Rank 0's `outline` is used."""
    if group is None:  # not catch_warnings, since this runs in a thread
        warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable")
    try:
        dcp.save(
            {name: piece.rows for name, piece in pieces.items()},
            storage_writer=_Writer(folder, outline, checksums),
            planner=_Planner(pieces),
            process_group=group,
            no_dist=group is None,
        )
    except dcp.CheckpointException as error:  # on every rank, whichever has failed
        raise next(iter(error.failures.values()))[0] from None


class _Planner(dcp.DefaultSavePlanner):
    """Plans the writing of host copies, for which torch's planner would need DTensors."""

    def __init__(self, pieces: dict[str, Piece]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._pieces = pieces

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for name, (rows, shape, first_row) in self._pieces.items():
            offsets = torch.Size([first_row, *[0] * len(shape)][: len(shape)])
            chunk = dcp.ChunkStorageMetadata(offsets, rows.shape)
            data = TensorWriteData(chunk, TensorProperties(rows.dtype), shape)
            index = MetadataIndex(name, offsets)
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._pieces[index.fqn].rows


class _HashingFileSystem(FileSystem):
    def __init__(self, checksums: dict[Path, str]) -> None:
        self._checksums = checksums

    def create_stream(self, path: Any, mode: str) -> AbstractContextManager[Any]:  # type: ignore[override]
        return open_hashed(Path(path), self._checksums)


class _Writer(dcp.HuggingFaceStorageWriter):
    def __init__(self, folder: Path, outline: Outline, checksums: dict[Path, str]) -> None:
        super().__init__(str(folder), save_distributed=True)
        self.fs, self.sync_files = _HashingFileSystem(checksums), False  # open_hashed syncs
        self.per_thread_copy_ahead = 0  # or it would open a stream on the first GPU
        self._folder, (self._outline, self._entries) = folder, outline

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        self.fqn_to_index_mapping = {}
        for plan in plans:
            total = 0
            for item in plan.items:
                self.fqn_to_index_mapping.setdefault(item.index.fqn, 1 + total // FILE_BYTES)
                total += item.tensor_storage_size() or 0
        self.fqn_to_index_mapping = self.fqn_to_index_mapping or None
        return super().prepare_global_plan(plans)

    def finish(self, metadata: dcp.Metadata, results: list[list[Any]]) -> None:
        """Write the index on rank 0. Without it, each rank of a resume would open every file."""
        pieces = defaultdict(list)
        for each in (result for of_rank in results for result in of_rank):
            first_row = each.index.offset[0] if each.index.offset else 0
            pieces[each.index.fqn].append((first_row, each.storage_data.relative_path))
        for name, entry in self._entries.items():
            size = getattr(metadata.state_dict_metadata.get(name), "size", None)
            if size != tuple(entry.shape):
                raise UserError(
                    f"The ranks differ in {name.lstrip('#')}, so they cannot share the writing. "
                    "Use trainer.checkpoint_format=plain."
                )
            entry.pieces.extend(sorted(pieces[name]))
        index = shard_index.to_json(self._outline, self._entries)
        with self.fs.create_stream(self._folder / shard_index.INDEX, "wb") as file:
            file.write(index)

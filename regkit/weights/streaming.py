"""Writes a safetensors file a tensor at a time, so that sharded state is never whole."""

import json
import struct
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from regkit.weights import shards


def _name_of(dtype: torch.dtype) -> str:
    sample = safetensors.torch.save({"x": torch.zeros(1, dtype=dtype)})
    return str(json.loads(sample[8 : 8 + struct.unpack("<Q", sample[:8])[0]])["x"]["dtype"])


def write_gathering(
    tensors: Mapping[str, Any], metadata: dict[str, str], path: Path | None
) -> None:
    """Every rank calls this, and only the one with a `path` writes."""
    # The widest first, which keeps each aligned. A stable sort keeps the ranks in step.
    names = sorted(tensors, key=lambda name: -shards.dtype_of(tensors[name]).itemsize)
    dtypes = {dtype: _name_of(dtype) for dtype in {shards.dtype_of(t) for t in tensors.values()}}
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in names:
        dtype = shards.dtype_of(tensors[name])
        start, end = end, end + shards.size_of(tensors[name]) * dtype.itemsize
        shape = shards.shape_of(tensors[name])
        header[name] = {"dtype": dtypes[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") if path else nullcontext() as file:
        if file:
            file.write(struct.pack("<Q", len(text)) + text)
        for name in names:
            tensor = shards.whole(tensors[name])
            if file:
                file.write(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy())

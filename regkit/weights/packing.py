"""Turns nested state into flat tensors and a JSON outline, and back. Nothing is pickled."""

import json
import os
import re
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import numpy
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from regkit.registry.errors import UserError
from regkit.runtime.devices import map_tensors
from regkit.weights import shards

_OUTLINE = "regkit.outline"
_PLACED = "_regkit_was_placed"
_MAPPINGS = {each.__name__: each for each in (dict, OrderedDict, Counter)}
_COLLECTIONS = {each.__name__: each for each in (tuple, set, frozenset)}
_FACTORIES = {each.__name__: each for each in (int, float, list, dict, set)}


@dataclass
class Packed:
    outline: Any = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """These share memory with the state that was packed."""

    _is_copied: bool = False

    def _tensor(self, tensor: Any, name: str | None = None) -> str:
        name = name or f"#{len(self.tensors)}"
        self.tensors[name] = tensor if shards.is_sharded(tensor) else tensor.detach()
        return name

    def describe(self, value: Any, path: str) -> Any:
        if isinstance(value, numpy.ndarray | numpy.generic) and not value.dtype.hasobject:
            raw = torch.from_numpy(numpy.frombuffer(bytearray(value.tobytes()), numpy.uint8))
            shape = value.shape if isinstance(value, numpy.ndarray) else None
            return {"array": [self._tensor(raw), value.dtype.str, shape]}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if shards.is_sharded(value):
            return {"tensor": self._tensor(value)}
        if isinstance(value, Tensor) and value.layout == torch.strided:
            node: dict[str, Any] = {"placed": True} if _was_placed(value) else {}
            if value.is_complex():
                return {"complex": self._tensor(torch.view_as_real(value.resolve_conj()))} | node
            return {"tensor": self._tensor(value)} | node
        if isinstance(value, dict):
            describe = self.describe
            pairs = [[describe(k, path), describe(v, f"{path}.{k}")] for k, v in value.items()]
            factory: Any = getattr(value, "default_factory", None)
            if factory in _FACTORIES.values():
                return {"defaultdict": [factory.__name__, pairs]}
            return {type(value).__name__ if type(value) in _MAPPINGS.values() else "dict": pairs}
        if isinstance(value, list | tuple | set | frozenset | deque):
            items = [self.describe(each, f"{path}.{i}") for i, each in enumerate(value)]
            if isinstance(value, deque):
                return {"deque": [items, value.maxlen]}
            tag = next((tag for tag, each in _COLLECTIONS.items() if isinstance(value, each)), None)
            return {tag: items} if tag else items
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, PurePath):
            return {"path": str(value)}
        raise UserError(
            f"{path} is a {type(value).__qualname__}, which a checkpoint cannot hold. Have "
            "state_dict() return tensors, arrays, numbers and text, in dicts, lists and tuples."
        )

    def unpack(self) -> Any:
        return self._restore(self.outline)

    def _restore(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._restore(each) for each in node]
        if not isinstance(node, dict):
            return node
        tag, content = next(iter(node.items()))
        if tag in ("tensor", "complex"):
            tensor = self.tensors[content]
            tensor = torch.view_as_complex(tensor) if tag == "complex" else tensor
            if node.get("placed"):
                setattr(tensor, _PLACED, True)
            return tensor
        if tag == "array":
            name, dtype, shape = content
            flat = self.tensors[name].numpy().view(dtype)
            return flat[0] if shape is None else flat.reshape(shape)
        if tag == "defaultdict":
            return defaultdict(_FACTORIES[content[0]], self._restore(content[1]))
        if tag == "deque":
            return deque(self._restore(content[0]), content[1])
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(self._restore(content)))
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](self._restore(content))
        return bytes.fromhex(content) if tag == "bytes" else Path(content)

    @property
    def is_sharded(self) -> bool:
        return any(map(shards.is_sharded, self.tensors.values()))

    def copied(self, buffers: dict[str, Tensor] | None = None) -> "Packed":
        """With tensors of its own on the CPU. Reusing `buffers` is much faster than allocating."""
        if self.is_sharded:  # where they are; what DeepSpeed holds cannot be copied
            kept = {
                n: t if shards.is_sharded(t) and not shards.is_dtensor(t) else t.detach().clone()
                for n, t in self.tensors.items()
            }
            return Packed(self.outline, kept)
        buffers = {} if buffers is None else buffers
        for name, tensor in self.tensors.items():
            old = buffers.get(name)
            if old is None or old.shape != tensor.shape or old.dtype != tensor.dtype:
                buffers[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            buffers[name].copy_(tensor)
        return Packed(self.outline, {name: buffers[name] for name in self.tensors}, True)

    def write(self, path: Path | None) -> None:
        """If it is sharded all ranks call this, and one has a path."""
        metadata = {"format": "pt", _OUTLINE: json.dumps(self.outline)}
        if self.is_sharded or path is None or not self._is_copied:
            write_gathering(self.tensors, metadata, path)
            return
        try:
            safetensors.torch.save_file(self.tensors, path, metadata)
        except safetensors.SafetensorError as error:
            if code := re.search(r"os error (\d+)|code: (\d+)", str(error)):
                number = int(code[1] or code[2])
                raise OSError(number, os.strerror(number)) from error
            raise
        # safetensors makes its files private, whatever the umask.
        path.chmod(path.parent.stat().st_mode & 0o666)

    @classmethod
    def read(cls, path: Path, lazily: bool = False) -> "Packed":
        try:
            with safetensors.safe_open(path, "pt") as file:
                outline = json.loads((file.metadata() or {}).get(_OUTLINE, "null"))
                names = file.keys()
                views = {name: file.get_tensor(name) for name in names}
            # A view would keep a file that is later deleted on the disk.
            return cls(
                outline,
                {n: t if lazily and t.nbytes > 2**16 else t.clone() for n, t in views.items()},
            )
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"{path} cannot be read: {error}") from None


def _was_placed(tensor: Tensor) -> bool:
    return not tensor.is_cpu or hasattr(tensor, _PLACED)


def placed_again(state: Any, device: torch.device) -> Any:
    """Unpacked state is on the CPU. This moves the tensors that were packed on a device."""

    def place(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device) if hasattr(tensor, _PLACED) else tensor

    return map_tensors(place, state)


def pack(state: Any, name: str = "state") -> Packed:
    packed = Packed()
    packed.outline = packed.describe(state, name)
    return packed


def _name_of(dtype: torch.dtype) -> str:
    sample = safetensors.torch.save({"x": torch.zeros(1, dtype=dtype)})
    return str(json.loads(sample[8 : 8 + struct.unpack("<Q", sample[:8])[0]])["x"]["dtype"])


def write_gathering(
    tensors: Mapping[str, Any], metadata: dict[str, str], path: Path | None
) -> None:
    """Writes a safetensors file a tensor at a time, so that sharded state is never whole.

    Every rank calls this, and only the one with a `path` writes.
    """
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

"""Turns nested state into flat tensors and a JSON outline, and back. Nothing is pickled."""

import copy
import enum
import functools
import json
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, cast

import numpy
import safetensors
import safetensors.torch
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch import Tensor, nn

from regkit.config import secrets
from regkit.registry.errors import UserError
from regkit.runs import checkpoints
from regkit.runs.durable import open_hashed
from regkit.runtime import devices
from regkit.weights import classes, shards, sparse
from regkit.weights.buffers import BufferPool, bytes_of
from regkit.weights.reading import remapping
from regkit.weights.shard_reading import ShardReader

_OUTLINE = "regkit.outline"
_PLACED = "_regkit_was_placed"
_SMALL_BYTES = 2**16
_MAPPINGS = {each.__name__: each for each in (dict, OrderedDict, Counter)}
_COLLECTIONS = {each.__name__: each for each in (tuple, set, frozenset)}
_FACTORIES = {each.__name__: each for each in (int, float, list, dict, set)}
_PLAIN = (*_MAPPINGS.values(), *_COLLECTIONS.values(), list)
_FROM_TEXT: dict[str, Any] = {
    "bytes": bytes.fromhex,
    "path": Path,
    "with_variables": secrets.joined_with_variables,
    "dtype_text": lambda text: getattr(torch, text.removeprefix("torch.")),
    "device_text": lambda text: torch.device(text) if text == "cpu" else devices.current(),
    "complex_text": complex,
}


@dataclass
class Packed:
    outline: Any = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """The flat tensors, which share memory with the state that was packed."""

    replicated: set[str] = field(default_factory=set)
    """The tensors that are equal on all ranks, so that any rank may write them."""
    by_path: bool = False
    """Whether tensors are named by their path, on which the ranks agree, and not by a count."""
    device: torch.device | None = None
    """`unpack` moves a large tensor here at once, if it was packed on a device."""

    _classes: dict[tuple[str, ...], Any] = field(default_factory=dict)

    def _tensor(self, tensor: Any, path: str) -> str:
        name = name_for(path) if self.by_path else f"#{len(self.tensors)}"
        while name in self.tensors:
            name += "'"
        self.tensors[name] = tensor if shards.is_sharded(tensor) else tensor.detach()
        return name

    def describe(self, value: Any, path: str) -> Any:
        """Return the value's JSON outline, and collect its tensors.

        A node's first key says what it is. Any others say more about its type or layout.
        """
        if isinstance(value, numpy.ndarray | numpy.generic) and not value.dtype.hasobject:
            return self._describe_array(value, path)
        if type(value) is str and path and "(progress)" not in path:  # regkit redacts its own
            pieces = secrets.split_at_variables(value)
            return {"with_variables": pieces} if pieces[1:] else value
        if value is None or type(value) in (bool, int, float, str):
            return value
        if shards.is_sharded(value):
            return {"tensor": self._tensor(value, path)}
        if isinstance(value, Tensor) and not (value.is_quantized or value.is_nested):
            return self._describe_tensor(value, path)
        if isinstance(value, dict | list | tuple | set | frozenset | deque):
            node = self._describe_container(value, path)
            if type(value) in _PLAIN or isinstance(value, defaultdict | deque):
                return node
            return {"instance": [classes.reference(value), node]}
        if isinstance(value, enum.Enum):
            return {"instance": [classes.reference(value), self.describe(value.value, path)]}
        if classes.is_record(type(value)):
            names = vars(value) if hasattr(value, "__dict__") else value.__dataclass_fields__
            fields = self.describe({name: getattr(value, name) for name in names}, path)
            return {"instance": [classes.reference(value), fields]}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, PurePath):
            return {"path": str(value)}
        if type(value) in (torch.dtype, torch.device, complex):
            return {f"{type(value).__name__}_text": str(value)}
        raise UserError(
            f"{path} is a {type(value).__qualname__}, which a checkpoint cannot hold. Have "
            "state_dict() return tensors, arrays, numbers and text, in dicts, lists, tuples and "
            "dataclasses."
        )

    def _describe_array(self, value: Any, path: str) -> Any:
        raw = torch.from_numpy(numpy.frombuffer(bytearray(value.tobytes()), numpy.uint8))
        shape = value.shape if isinstance(value, numpy.ndarray) else None
        node = {"array": [self._tensor(raw, path), value.dtype.str, shape]}
        if value.dtype.names:
            node["fields"] = self.describe(dtype_to_descr(value.dtype), "")
        return node | ({"fortran": True} if shape and numpy.isfortran(value) else {})

    def _describe_tensor(self, value: Tensor, path: str) -> Any:
        node: dict[str, Any]
        if value.layout is not torch.strided:
            parts = [self._describe_tensor(part, path) for part in sparse.parts_of(value.detach())]
            node = {"sparse": [sparse.form_of(value), parts]}
        elif value.is_complex():
            node = {"complex": self._tensor(torch.view_as_real(value.resolve_conj()), path)}
        else:
            node = {"tensor": self._tensor(value, path)}
        if value.layout is torch.strided and not value.is_contiguous():
            strides = value.stride()
            node["order"] = sorted(range(value.ndim), key=lambda axis: -strides[axis])
        flags = {
            "placed": _was_placed(value),
            "parameter": isinstance(value, nn.Parameter),
            "requires_grad": value.requires_grad and value.is_leaf,
        }
        return node | {name: True for name, is_so in flags.items() if is_so}

    def _describe_container(self, value: Any, path: str) -> Any:
        if isinstance(value, dict):
            describe = self.describe
            pairs = [
                [
                    k if type(k) is str and "://" not in k else describe(k, path),
                    describe(v, f"{path}.{k}"),
                ]
                for k, v in value.items()
            ]
            if not isinstance(value, defaultdict) or value.default_factory is None:
                return {type(value).__name__ if type(value) in _PLAIN else "dict": pairs}
            factory: Any = value.default_factory
            if factory in _FACTORIES.values():
                return {"defaultdict": [factory.__name__, pairs]}
            # The function cannot be stored, but what it makes can.
            return {"defaulting": [describe(factory(), f"{path}'s default"), pairs]}
        items = [self.describe(each, f"{path}.{i}") for i, each in enumerate(value)]
        if isinstance(value, deque):
            return {"deque": [items, value.maxlen]}
        tag = next((tag for tag, each in _COLLECTIONS.items() if isinstance(value, each)), None)
        return {tag: items} if tag else items

    def unpack(self) -> Any:
        return self._restore(self.outline)

    def unpack_each(self, key: str) -> Mapping[Any, Any]:
        """Return `unpack()[key]` as a mapping whose values are read on demand."""
        nodes = dict(dict(self.outline["dict"])[key]["dict"])
        return _OnDemand(nodes, lambda name: self._restore(nodes[name]))

    def _restore(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._restore(each) for each in node]
        if not isinstance(node, dict):
            return node
        tag, content = next(iter(node.items()))
        if tag in ("tensor", "complex", "sparse"):
            return self._restore_tensor(tag, content, node)
        if tag == "array":
            name, dtype, shape = content
            dtype = descr_to_dtype(self._restore(node["fields"])) if "fields" in node else dtype
            flat = self.tensors[name].numpy().view(dtype)
            order: Any = "F" if node.get("fortran") else "C"
            return flat[0] if shape is None else numpy.asarray(flat.reshape(shape), order=order)
        if tag == "defaultdict":
            return defaultdict(_FACTORIES[content[0]], self._restore(content[1]))
        if tag == "defaulting":
            default = functools.partial(copy.deepcopy, self._restore(content[0]))
            return defaultdict(default, self._restore(content[1]))
        if tag == "deque":
            return deque(self._restore(content[0]), content[1])
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(self._restore(content)))
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](self._restore(content))
        if tag == "instance":
            if (reference := tuple(content[0])) not in self._classes:
                self._classes[reference] = classes.find(*reference)
            return classes.instance(self._classes[reference], self._restore(content[1]))
        return _FROM_TEXT[tag](content)

    def refuse_undefined_enums(self) -> None:
        """Refuse an enum that `unpack` did not find, as its plain value would equal no member."""
        for (base, module, name), found in self._classes.items():
            if base == "Enum" and found is None:
                raise UserError(
                    f"The checkpoint holds a member of the enum {name}, which {module} does not "
                    "define now. Define it there, at the top level of a file that is imported "
                    "before the first step, and resume with --current-code."
                )

    def _restore_tensor(self, tag: str, content: Any, node: dict[str, Any]) -> Tensor:
        if tag == "sparse":
            tensor = sparse.from_parts(content[0], self._restore(content[1]))
        else:
            tensor = self.tensors[content]
            tensor = torch.view_as_complex(tensor) if tag == "complex" else tensor
        if order := node.get("order"):
            tensor = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)
        if self.device and node.get("placed") and tag != "sparse" and tensor.nbytes > _SMALL_BYTES:
            tensor = tensor.to(self.device)  # so that the host never has them all
        if node.get("parameter"):
            tensor = nn.Parameter(tensor, requires_grad=False)
        if node.get("requires_grad"):
            tensor.requires_grad_()
        if node.get("placed"):
            setattr(tensor, _PLACED, True)
        return tensor

    @property
    def is_sharded(self) -> bool:
        return any(map(shards.is_sharded, self.tensors.values()))

    def copied(self, buffers: BufferPool | None = None) -> "Packed":
        """Return a copy with its own tensors, on the CPU unless the state is sharded."""
        if self.is_sharded:  # clone on the same device; DeepSpeed's tensors cannot be copied
            kept = {
                n: t if shards.is_sharded(t) and not shards.is_dtensor(t) else t.detach().clone()
                for n, t in self.tensors.items()
            }
            return Packed(self.outline, kept, self.replicated)
        return Packed(self.outline, (buffers or BufferPool()).copy(self.tensors), self.replicated)

    def check_can_be_written(self, owner: str) -> None:
        for dtype in {shards.dtype_of(tensor) for tensor in self.tensors.values()}:
            try:
                _name_of(dtype)
            except (KeyError, ValueError, RuntimeError, safetensors.SafetensorError):
                raise UserError(
                    f"{owner} has a tensor of {dtype}, which safetensors cannot hold. Have "
                    "state_dict() convert it, or register the buffer with persistent=False."
                ) from None

    def write(self, path: Path | None, checksums: dict[Path, str] | None = None) -> None:
        """Write a safetensors file. For sharded state all ranks call this, and one has a path."""
        metadata = {"format": "pt", _OUTLINE: json.dumps(self.outline)}
        write_gathering(self.tensors, metadata, path, checksums)

    @classmethod
    def read(cls, path: Path, views: bool = False, like: Any = None) -> "Packed":
        """Open a safetensors file or a folder of shards. Tensors are read on demand.

        With `views`, a large one may be a view of its file, which then stays on the disk even if
        it is deleted. `like` is `ShardReader`'s.
        """
        file: Any
        try:
            if path.is_dir():
                file = ShardReader(path, like)
                outline, names = file.outline, file.entries
            else:
                file = safetensors.safe_open(path, "pt")
                outline = json.loads((file.metadata() or {}).get(_OUTLINE, "null"))
                names = dict.fromkeys(file.keys())
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"{path} cannot be read: {error}") from None
        get_tensor = file.get_tensor
        if views and like is not None and not path.is_dir():  # each rank keeps but a part of it
            get_tensor = remapping(path, lambda: safetensors.safe_open(path, "pt").get_tensor)

        def read(name: str) -> Any:
            tensor = get_tensor(name)
            is_own = shards.is_dtensor(tensor) or tensor.untyped_storage().resizable()
            return tensor if is_own or (views and tensor.nbytes > _SMALL_BYTES) else tensor.clone()

        return cls(outline, cast(Any, _OnDemand(names, read)))


class _OnDemand(Mapping[Any, Any]):
    def __init__(self, names: Collection[Any], read: Callable[[Any], Any]) -> None:
        self._names, self._read = names, read

    def __getitem__(self, name: Any) -> Any:
        if name not in self:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: Any) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[Any]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def read_parts(checkpoint: Path, like: Any = None) -> Mapping[str, Any]:
    """Return each part's state, by its name."""
    file = checkpoints.located(checkpoint, checkpoints.STATE)
    return Packed.read(file, views=True, like=like).unpack_each("parts")


def name_for(path: str) -> str:
    return f"#{path.encode('ascii', 'backslashreplace').decode()}"


def _was_placed(tensor: Tensor) -> bool:
    return not tensor.is_cpu or hasattr(tensor, _PLACED)


def restore_devices(state: Any, device: torch.device) -> Any:
    """Move to `device` the unpacked tensors that were on a device when they were packed."""

    def place(tensor: Tensor) -> Tensor:
        if not hasattr(tensor, _PLACED):
            return tensor
        moved = tensor.detach().to(device).requires_grad_(tensor.requires_grad)
        return nn.Parameter(moved, moved.requires_grad) if type(tensor) is nn.Parameter else moved

    return devices.map_tensors(place, state)


def pack(state: Any, name: str = "state", by_path: bool = False) -> Packed:
    packed = Packed(by_path=by_path)
    packed.outline = packed.describe(state, name)
    return packed


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    sample = safetensors.torch.save({"x": torch.zeros(1, dtype=dtype)})
    return str(json.loads(sample[8 : 8 + struct.unpack("<Q", sample[:8])[0]])["x"]["dtype"])


def write_gathering(
    tensors: Mapping[str, Any],
    metadata: dict[str, str],
    path: Path | None,
    checksums: dict[Path, str] | None = None,
) -> None:
    """Write a safetensors file a tensor at a time, so that sharded state is never whole.

    Every rank calls this, and only the one with a `path` writes. The library's own writer also
    puts the metadata in a random order, so that equal weights would give unequal files.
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
    with ExitStack() as stack:
        if path:
            opened = path.open("wb") if checksums is None else open_hashed(path, checksums)
            file = stack.enter_context(opened)
            file.write(struct.pack("<Q", len(text)) + text)
        for name in names:
            tensor = shards.whole(tensors[name])
            if path:
                file.write(bytes_of(tensor.cpu().contiguous()))

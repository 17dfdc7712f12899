"""Reads tensors from a safetensors or a torch.save file, without running anything in it."""

import pickle
import pickletools
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from regkit.registry.errors import UserError
from regkit.registry.names import suggest
from regkit.runs import shard_index
from regkit.weights.shard_reading import ShardReader

_USUAL_NESTS = ("state_dict", "model", "model_state_dict", "model_state", "module", "net")
_UNREADABLE = (OSError, RuntimeError, ValueError, EOFError, KeyError)
_MIN_BYTES = 32 * 2**20


class _Inert:
    """Stands for any object beside the weights, such as Lightning's hyperparameters."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def _stand_in(name: str) -> Any:
    if name.lower().endswith("dict"):
        return type("Mapping", (), {"__new__": lambda *_: OrderedDict()})
    return type("Inert", (_Inert,), {})


def _load(file: Path) -> Any:
    with file.open("rb") as stream:
        is_safetensors = stream.read(9)[8:] == b"{"
    if is_safetensors:
        with safetensors.safe_open(file, "pt") as opened:
            names = opened.keys()
            return {name: opened.get_tensor(name) for name in names if not name.startswith("#")}
    is_zip = zipfile.is_zipfile(file)
    foreign = (
        torch.serialization.get_unsafe_globals_in_checkpoint(file)
        if is_zip
        else _globals_in_old(file)
    )
    with torch.serialization.safe_globals([(_stand_in(name), name) for name in foreign]):
        return torch.load(file, "cpu", weights_only=True, mmap=is_zip)


def _globals_in_old(file: Path) -> set[str]:
    """Return the globals in a file from before torch 1.6: three small pickles, then the object."""
    with file.open("rb") as stream:
        opcodes = [pair[:2] for _ in range(4) for pair in pickletools.genops(stream)]
    names = {str(text).replace(" ", ".") for opcode, text in opcodes if opcode.name == "GLOBAL"}
    # torch prefers its own safe ones to a stand-in, and reads Python 2's names as today's.
    return {
        name.replace("__builtin__.", "builtins.").replace("copy_reg.", "copyreg.") for name in names
    }


def _is_state_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and any(isinstance(each, Tensor) for each in value.values())


def read_tensors(file: Path, key: str | None = None) -> dict[str, Tensor]:
    """Return a file's state dict as views of the file, which take memory only once read."""
    try:
        found = _load(file)
    except (*_UNREADABLE, pickle.UnpicklingError, safetensors.SafetensorError) as error:
        cause = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise UserError(
            f"{file} cannot be read as weights alone: {cause or type(error).__name__}"
        ) from None
    for part in key.split(".") if key else ():
        if not isinstance(found, Mapping) or part not in found:
            choices = map(str, found if isinstance(found, Mapping) else ())
            raise UserError(f"{file} has no '{part}'. {suggest(part, choices)}")
        found = found[part]
    while isinstance(found, Mapping) and not key:
        nest = next((name for name in _USUAL_NESTS if isinstance(found.get(name), Mapping)), None)
        if nest is None:
            break
        found = found[nest]
    if not _is_state_dict(found):
        nests = found if isinstance(found, Mapping) else {}
        inner = [str(name) for name, each in nests.items() if _is_state_dict(each)]
        fix = f"Set key to one of: {', '.join(inner)}." if inner else "Save model.state_dict()."
        raise UserError(f"{file} holds no state dict. {fix}")
    return {str(name): each for name, each in found.items() if isinstance(each, Tensor)}


def read_shapes(file: Path, key: str | None) -> dict[str, list[int]]:
    if not file.is_dir():
        return {name: list(tensor.shape) for name, tensor in read_tensors(file, key).items()}
    if key:
        raise UserError(f"{file} is a sharded checkpoint, which has no '{key}'. Remove key.")
    entries = shard_index.read(file)[1]
    return {name: entry.shape for name, entry in entries.items() if not name.startswith("#")}


def stream_tensors(file: Path, key: str | None, names: list[str]) -> Iterator[tuple[str, Tensor]]:
    def map_file() -> Callable[[str], Tensor]:
        if file.is_dir():
            return ShardReader(file).get_tensor
        return read_tensors(file, key).__getitem__

    get = remapping(file, map_file)
    return ((name, get(name)) for name in names)


def remapping(
    path: Path, map_file: Callable[[], Callable[[str], Tensor]]
) -> Callable[[str], Tensor]:
    """Return a reader that remaps the file at times, or one view would keep all of it in memory."""
    size = sum(each.stat().st_size for each in (path.iterdir() if path.is_dir() else [path]))
    limit, read, get = max(_MIN_BYTES, size // 16), 0, map_file()

    def get_tensor(name: str) -> Tensor:
        nonlocal get, read
        if read > limit:
            get, read = map_file(), 0
        read += (tensor := get(name)).nbytes
        return tensor

    return get_tensor

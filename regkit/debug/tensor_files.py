"""Saves and loads nests of tensors, without pickle."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from regkit.registry.errors import UserError
from regkit.runs.durable import replacing, writing
from regkit.weights.packing import Packed, pack


def save_tensors(values: Mapping[Any, Any], path: str | os.PathLike[str]) -> None:
    """Write tensors, arrays, numbers and text, in any nest under a dict, as a safetensors file."""
    if not isinstance(values, Mapping):
        raise UserError(
            f"save_tensors takes a dict and then a path, not a {type(values).__name__}. "
            "For a module, pass its state_dict()."
        )
    try:
        packed = pack(dict(values), "values")
    except UserError as error:
        what = str(error).partition(", which")[0]
        raise UserError(
            f"{what}. save_tensors takes dense tensors, arrays, numbers and text, in dicts, "
            "lists and tuples."
        ) from None
    # Under their own names, so that other readers of safetensors find them.
    for key, node in packed.outline["dict"]:
        is_usable = isinstance(key, str) and key[:1] not in ("", "#") and key != "__metadata__"
        if is_usable and isinstance(values[key], Tensor) and "tensor" in node:
            packed.tensors[key], node["tensor"] = packed.tensors.pop(node["tensor"]), key
    file = Path(path)
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as temporary:
        packed.copied().write(temporary)


def load_tensors(path: str | os.PathLike[str]) -> dict[Any, Any]:
    """Load what `save_tensors` wrote, or the tensors of any safetensors file, on the CPU."""
    packed = Packed.read(Path(path))
    described = packed.unpack() or {}
    if not isinstance(described, dict):
        raise UserError(f"{path} holds a {type(described).__name__}, not a dict of tensors.")
    named = {name: tensor for name, tensor in packed.tensors.items() if not name.startswith("#")}
    return described | named if packed.outline else dict(packed.tensors)

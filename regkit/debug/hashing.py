"""Hashes that depend on exact bytes, dtype and shape."""

import dataclasses
import hashlib
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def fingerprint(value: Any) -> str:
    """Of a tensor or any nest of them; equal in any process for equal contents."""
    digest = hashlib.blake2b(digest_size=8)
    _add(digest, value)
    return digest.hexdigest()


def _add(digest: Any, value: Any) -> None:
    if isinstance(value, Tensor):
        dense = value.detach().to_dense().resolve_conj().cpu().contiguous()
        digest.update(f"{dense.dtype}{tuple(dense.shape)}".encode())
        digest.update(dense.reshape(-1).view(torch.uint8).numpy())
    elif isinstance(value, Mapping):
        _add(digest, list(value.items()))
    elif isinstance(value, list | tuple):
        digest.update(b"[%d" % len(value))
        for each in value:
            _add(digest, each)
    elif value is None or isinstance(value, str | bytes | int | float):
        digest.update(repr(value).encode() + b",")
    elif dataclasses.is_dataclass(value):
        _add(
            digest, {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        )
    elif hasattr(value, "tobytes"):
        digest.update(str(getattr(value, "shape", "")).encode() + value.tobytes())
    elif hasattr(value, "__dict__"):
        _add(digest, vars(value))
    else:
        digest.update(pickle.dumps(value))

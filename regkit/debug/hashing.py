"""Hashes that depend on exact bytes, dtype and shape."""

import dataclasses
import functools
import hashlib
import pickle
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from regkit.weights import sparse
from regkit.weights.shards import is_dtensor, local, whole

_CHUNK = 2**20


def fingerprint(value: Any) -> str:
    """Hash a tensor, an array, a module's state or any nest of them, the same in any process.

    If a tensor is sharded, all ranks have to call this.
    """
    digest = hashlib.blake2b(digest_size=8)
    _add(digest, value)
    return digest.hexdigest()


def fingerprint_without_shards(value: Any) -> str:
    """Hash a value to compare ranks by. Sharded tensors are skipped, since ranks share them."""
    digest = hashlib.blake2b(digest_size=8)
    _add(digest, value, with_shards=False)
    return digest.hexdigest()


@torch.no_grad()
def checksums(tensor: Tensor) -> Tensor:
    """Return a checksum for each chunk of this rank's bytes, without leaving their device.

    Unlike torch's version counter, it notices a write through `.data`.
    """
    sums = []
    for part in sparse.parts_of(local(tensor.detach())):
        dense = (part.cpu() if part.device.type == "xla" else part).resolve_conj().contiguous()
        raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
        words = raw.view(torch.int32) if dense.itemsize >= 4 else raw
        factors = _random_factors(words.device, min(_CHUNK, 1 << len(words).bit_length()))
        sums += [(chunk * factors[: len(chunk)]).sum() for chunk in words.split(_CHUNK)]
    return torch.stack(sums)


@functools.cache
def _random_factors(device: torch.device, count: int) -> Tensor:
    """Return odd 64-bit numbers. With regular ones, a permuted mask could keep its checksum."""
    drawn = numpy.random.default_rng(0).integers(-(2**63), 2**63, count, dtype=numpy.int64)
    return torch.from_numpy(drawn | 1).to(device)


def _add(digest: Any, value: Any, parents: tuple[int, ...] = (), with_shards: bool = True) -> None:
    def add(part: Any) -> None:
        _add(digest, part, (*parents, id(value)), with_shards)

    if id(value) in parents or isinstance(value, weakref.ref):
        pass  # a link back to its owner, as in a tree or a graph of PyTorch Geometric
    elif is_dtensor(value) and not with_shards:
        pass
    elif isinstance(value, type):
        add(value.__qualname__)
    elif isinstance(value, Tensor) and value.is_nested:
        add(value.unbind())
    elif isinstance(value, Tensor) and value.layout is not torch.strided and value.numel() > 2**24:
        add([sparse.form_of(value), sparse.parts_of(value.detach())])  # too large dense
    elif isinstance(value, Tensor):
        dense = whole(value).cpu().to_dense().resolve_conj().resolve_neg().contiguous()
        digest.update(f"{dense.dtype}{tuple(dense.shape)}".encode())
        # Not reshape: a single element counts as contiguous with any stride, which view refuses.
        digest.update(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy())
    elif isinstance(value, numpy.ndarray | numpy.generic):
        digest.update(f"{value.dtype.descr}{value.shape}".encode())
        if value.dtype.hasobject:  # its bytes are addresses
            add(value.tolist())
        else:
            digest.update(value.tobytes())
    elif isinstance(value, nn.Module):
        add(value.state_dict(keep_vars=True))
    elif isinstance(value, Mapping):
        # A state dict comes back from a safetensors file in another order.
        is_flat = all(isinstance(k, str) and isinstance(v, Tensor) for k, v in value.items())
        add([(key, value[key]) for key in (sorted(value) if is_flat else value)])
    elif isinstance(value, set | frozenset):
        add(sorted(map(fingerprint, value)))
    elif isinstance(value, list | tuple):
        digest.update(b"[%d" % len(value))
        for each in value:
            add(each)
    elif value is None or isinstance(value, str | bytes | int | float):
        digest.update(repr(value).encode() + b",")
    elif dataclasses.is_dataclass(value):
        add({each.name: getattr(value, each.name) for each in dataclasses.fields(value)})
    elif hasattr(value, "tobytes"):
        digest.update(str(getattr(value, "shape", "")).encode() + value.tobytes())
    elif hasattr(value, "iloc"):  # pandas
        add(value.to_numpy())
    elif isinstance(value, Sequence) and not isinstance(value, range | deque):
        add(list(value))
    elif hasattr(value, "__dict__"):
        add(vars(value))
    else:
        digest.update(pickle.dumps(value))

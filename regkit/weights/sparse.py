"""A sparse tensor as a few dense ones, and back."""

from typing import Any

import torch
from torch import Tensor

from regkit.runtime.torch_private.dispatch import SPARSE_COO_PARTS

_BY_ROWS = ("crow_indices", "col_indices", "values")
_BY_COLUMNS = ("ccol_indices", "row_indices", "values")
_PARTS = {
    torch.sparse_coo: SPARSE_COO_PARTS,
    torch.sparse_csr: _BY_ROWS,
    torch.sparse_bsr: _BY_ROWS,
    torch.sparse_csc: _BY_COLUMNS,
    torch.sparse_bsc: _BY_COLUMNS,
}


def parts_of(tensor: Tensor) -> list[Tensor]:
    """Return the dense parts, which share the tensor's memory. A dense tensor is its only part."""
    names = _PARTS.get(tensor.layout)
    return [getattr(tensor, name)() for name in names] if names else [tensor]


def form_of(tensor: Tensor) -> list[Any]:
    layout = str(tensor.layout).removeprefix("torch.")
    return [layout, list(tensor.shape), tensor.is_sparse and tensor.is_coalesced()]


def from_parts(form: list[Any], parts: list[Tensor]) -> Tensor:
    layout, shape, is_coalesced = getattr(torch, form[0]), form[1], form[2]
    if layout is torch.sparse_coo:
        indices, values = parts
        return torch.sparse_coo_tensor(
            indices, values, shape, check_invariants=True, is_coalesced=is_coalesced
        )
    compressed, plain, values = parts
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=layout, check_invariants=True
    )

"""Joins samples into a batch."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from regkit.registry.errors import UserError


class Stacked(Sequence[Any]):
    """What `__getitems__` returns when it has read a whole batch with one indexing.

    It reads as a list of samples, as torch expects, and `collate` takes the batch as it is.
    """

    def __init__(self, columns: tuple[Tensor, ...]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, index: Any) -> Any:
        return _fields([column[index] for column in self.columns])


def _fields(values: Sequence[Tensor]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def collate(samples: Sequence[Any]) -> Any:
    """Do as torch's `default_collate`, but keep tuples, dataclasses, None and other objects."""
    if type(samples) is Stacked:
        return _fields(samples.columns)
    first = samples[0]
    if isinstance(first, Tensor):
        return _stack(samples)
    if isinstance(first, (tuple, list)):
        if len(sizes := set(map(len, samples))) > 1:
            raise _ragged(sizes)
        columns = list(map(collate, zip(*samples, strict=True)))
        return type(first)(*columns) if hasattr(first, "_fields") else type(first)(columns)
    if isinstance(first, numpy.ndarray | numpy.generic) and first.dtype.kind in "biufc":
        return _stack([torch.tensor(sample) for sample in samples])
    if isinstance(first, int | float):
        return torch.tensor(samples)
    if isinstance(first, Mapping):
        return {key: collate([sample[key] for sample in samples]) for key in first}
    if dataclasses.is_dataclass(first):
        batch = copy.copy(first)
        for field in dataclasses.fields(first):
            column = collate([getattr(sample, field.name) for sample in samples])
            object.__setattr__(batch, field.name, column)
        return batch
    return None if all(sample is None for sample in samples) else list(samples)


def _stack(tensors: Any) -> Tensor:
    try:
        return torch.stack(tensors)
    except RuntimeError:
        if len(shapes := {tuple(tensor.shape) for tensor in tensors}) > 1:
            raise _ragged(shapes) from None
        raise


def _ragged(sizes: set[Any]) -> UserError:
    shown = ", ".join(map(str, sorted(sizes)[:4]))
    return UserError(
        f"Samples of different sizes ({shown}) cannot be stacked. "
        "Give the dataset a collate(samples) method that pads them."
    )

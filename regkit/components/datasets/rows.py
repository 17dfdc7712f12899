"""The base of datasets whose samples are rows of arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from regkit import Stacked, Transform, UserError, collate

Transforms = Transform | list[Transform] | None


def collate_of(dataset: Any) -> Any:
    """Return the dataset's `collate`, also through the wrappers of `random_split` and `+`."""
    if hasattr(dataset, "collate"):
        return dataset.collate
    if isinstance(dataset, Subset):
        return collate_of(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        first, *others = map(collate_of, dataset.datasets)
        if len({getattr(each, "__func__", each) for each in (first, *others)}) > 1:
            raise UserError(
                "The parts of a ConcatDataset collate in different ways. Set `collate` on it."
            )
        return first
    return collate


class Rows:
    """Reads a batch with one indexing. Transforms apply, in order, to a sample's first field."""

    def __init__(self, transform: Any = None) -> None:
        listed = transform if isinstance(transform, list) else [transform]
        self.transforms: list[Callable[[Any], Any]] = [t for t in listed if t is not None]

    @property
    def draws_nothing(self) -> bool:
        return not self.transforms and type(self).__module__.startswith("regkit.components.")

    def columns(self, indices: Any) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([range(len(self))[index]])[0]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        first, *rest = self.columns(numpy.asarray(indices))
        if not self.transforms:
            return Stacked((first, *rest))
        samples = []
        for value, *others in zip(first, *rest, strict=True):
            for transform in self.transforms:
                value = transform(value)
            samples.append((value, *others) if others else value)
        return samples

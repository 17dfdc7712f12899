"""Several datasets as one."""

import bisect
import itertools
from typing import Annotated, Any, cast

import numpy
from pydantic import Field

from regkit import Dataset, UserError, collate

Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Mixture:
    """Each dataset's share of an epoch follows its weight; by default, its size.

    An epoch is as short as it can be with every sample in it, so smaller datasets repeat. The
    first dataset's `collate` is used. An attribute on which all agree can be read with `_from_`.
    """

    def __init__(
        self,
        datasets: Annotated[list[Dataset], Field(min_length=1)],
        weights: list[Weight] | None = None,
    ) -> None:
        self.datasets = cast(list[Any], datasets)
        for position, dataset in enumerate(self.datasets):
            if not hasattr(dataset, "__getitem__") or not getattr(dataset, "__len__", int)():
                raise UserError(f"Dataset {position} of the mixture is empty, or is a stream.")
        shares = weights or [len(dataset) for dataset in self.datasets]
        scale = max(len(d) / share for d, share in zip(self.datasets, shares, strict=True) if share)
        self.ends = list(itertools.accumulate(round(scale * share) for share in shares))
        self.collate = getattr(self.datasets[0], "collate", collate)
        if len({getattr(dataset, "vocabulary", None) for dataset in self.datasets}) > 1:
            raise UserError("The mixed texts have different vocabularies. Use unit=byte.")

    @staticmethod
    def check_arguments(datasets: list[Any], weights: list[float] | None) -> None:
        if not datasets:
            raise ValueError("A mixture needs at least one dataset.")
        if weights is not None and (len(weights) != len(datasets) or not any(weights)):
            raise ValueError(f"Give {len(datasets)} weights, one a dataset, not all of them 0.")

    def __len__(self) -> int:
        return self.ends[-1]

    def __getitem__(self, index: int) -> Any:
        source = bisect.bisect_right(self.ends, index)
        dataset = self.datasets[source]
        return dataset[(index - (self.ends[source - 1] if source else 0)) % len(dataset)]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("datasets", "reseed", "state_dict"):
            raise AttributeError(name)
        first, *others = values = [getattr(dataset, name) for dataset in self.datasets]
        if name in ("encode", "decode", "tokenizer"):
            return first
        if name in ("lengths", "labels", "targets"):  # one for each sample, which samplers read
            if any(each is None for each in values):
                raise AttributeError(name)
            counts = numpy.diff([0, *self.ends])
            return numpy.concatenate(list(map(numpy.resize, values, counts)))
        if isinstance(first, int | float | str | tuple | list) and all(o == first for o in others):
            return first
        raise AttributeError(f"The mixed datasets do not agree on '{name}'.")

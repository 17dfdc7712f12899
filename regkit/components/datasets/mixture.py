"""Several datasets as one."""

import bisect
import itertools
from typing import Annotated, Any, cast

import numpy
from pydantic import Field

from regkit import Dataset, UserError, collate
from regkit.components.permutation import Indices, shuffled

Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Mixture:
    """Each dataset's share of an epoch follows its weight; by default, its size.

    An epoch is as short as it can be with every sample in it, so smaller datasets repeat. Where
    only some of a dataset's samples fit once more, they take turns from epoch to epoch. The first
    dataset's `collate` is used. An attribute on which all agree can be read with `_from_`.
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
        self.starts = [0, *self.ends[:-1]]
        # Each dataset's places hold whole copies of it, and then these of its samples.
        self._extras = [
            shuffled(numpy.arange((end - start) % len(dataset)), len(dataset), 0)
            for dataset, start, end in zip(self.datasets, self.starts, self.ends, strict=True)
        ]
        self.collate = getattr(self.datasets[0], "collate", collate)
        self.pads_samples = any(
            getattr(dataset, "pads_samples", False) for dataset in self.datasets
        )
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
        dataset, extras = self.datasets[source], self._extras[source]
        if (place := index - (self.ends[source] - len(extras))) >= 0:
            return dataset[int(extras[place])]
        return dataset[(index - self.starts[source]) % len(dataset)]

    def vary_repeats(
        self, indices: Indices, epochs: Indices, seed: int, among: Indices | None = None
    ) -> Indices:
        """Each result is the place of a sample's first copy."""
        result = indices.copy()
        for source, (dataset, start) in enumerate(zip(self.datasets, self.starts, strict=True)):
            size, end = len(dataset), self.ends[source]
            is_here = (start <= indices) & (indices < end)
            places, passes = indices[is_here] - start, epochs[is_here]
            copies, extras = divmod(end - start, size)
            samples, is_extra = places % size, places >= copies * size
            turns, choices = samples[is_extra], None
            if among is not None:
                choices = among[(start <= among) & (among < start + size)] - start
                extra_places = among[(start + copies * size <= among) & (among < end)] - start
                turns, extras = extra_places.searchsorted(places[is_extra]), len(extra_places)
            turns = turns + passes[is_extra] * extras
            drawn = shuffled(
                turns, size if choices is None else max(1, len(choices)), seed + source
            )
            samples[is_extra] = drawn if choices is None else choices[drawn]
            if hasattr(type(dataset), "vary_repeats"):
                passes = passes * (copies + 1) + places // size
                samples = dataset.vary_repeats(samples, passes, seed + len(self.datasets), choices)
            result[is_here] = start + samples
        return result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("datasets", "reseed", "state_dict"):
            raise AttributeError(name)
        first, *others = values = [getattr(dataset, name) for dataset in self.datasets]
        if name in ("encode", "decode", "tokenizer"):
            return first
        if name in ("lengths", "labels", "targets"):  # one for each sample, which samplers read
            if any(each is None for each in values):
                raise AttributeError(name)
            parts = []
            for each, extras, start, end in zip(
                values, self._extras, self.starts, self.ends, strict=True
            ):
                parts += [
                    numpy.resize(each, end - start - len(extras)),
                    numpy.asarray(each)[extras],
                ]
            return numpy.concatenate(parts)
        if isinstance(first, int | float | str | tuple | list) and all(o == first for o in others):
            return first
        raise AttributeError(f"The mixed datasets do not agree on '{name}'.")

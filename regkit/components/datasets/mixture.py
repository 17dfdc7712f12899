"""Several datasets as one."""

import bisect
import copy
import itertools
from typing import Annotated, Any, cast

import numpy
from pydantic import Field, NonNegativeInt

from regkit import Dataset, UserError, debug
from regkit.components.datasets.metadata import has_trained
from regkit.components.datasets.origins import Origins, grouped, origins_of
from regkit.components.datasets.rows import collate_of
from regkit.components.permutation import Indices, shuffled
from regkit.seeds import generators_restored

Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def _collates_alike(dataset: Any, other: Any) -> bool:
    """Return whether `other` makes the same batch of a few samples as the dataset's own does."""
    if (own := collate_of(dataset)) == other:
        return True
    with generators_restored():
        samples = [dataset[index] for index in range(0, len(dataset), len(dataset) // 8 + 1)]
    batches = []
    for collate in (own, other):
        try:
            with generators_restored():
                batches.append(debug.fingerprint(collate(copy.deepcopy(samples))))
        except Exception:  # if both fail, the first batch reports it
            batches.append("")
    return batches[0] == batches[1]


class Mixture:
    """Each dataset's share of an epoch follows its weight; by default, its size.

    An epoch is as short as it can be with every sample in it, so smaller datasets repeat. Where
    only some of a dataset's samples fit once more, they take turns from epoch to epoch. If the
    datasets collate in different ways, `collate_with` is the number, from 0, of the one whose
    `collate` takes all samples. An attribute on which all agree can be read with `_from_`.
    """

    def __init__(
        self,
        datasets: Annotated[list[Dataset], Field(min_length=1)],
        weights: list[Weight] | None = None,
        collate_with: NonNegativeInt | None = None,
    ) -> None:
        self.datasets = cast(list[Any], datasets)
        for position, dataset in enumerate(self.datasets):
            if not hasattr(dataset, "__getitem__") or not getattr(dataset, "__len__", int)():
                raise UserError(f"Dataset {position} of the mixture is empty, or is a stream.")
        shares = weights or [len(dataset) for dataset in self.datasets]
        scale = max(len(d) / share for d, share in zip(self.datasets, shares, strict=True) if share)
        self.ends = list(itertools.accumulate(round(scale * share) for share in shares))
        self.starts = [0, *self.ends[:-1]]
        # Each dataset's index range holds whole copies of it, and then these extra samples.
        self._extras = [
            shuffled(numpy.arange((end - start) % len(dataset)), len(dataset), 0)
            for dataset, start, end in zip(self.datasets, self.starts, self.ends, strict=True)
        ]
        self.collate = collate_of(self.datasets[collate_with or 0])
        for position, dataset in enumerate(self.datasets if collate_with is None else ()):
            if not (_collates_alike(dataset, self.collate) or has_trained()):
                raise UserError(
                    f"Datasets 0 and {position} of the mixture collate in different ways, and a "
                    "batch has samples of both. Name the one whose `collate` is right for all, as "
                    f"with collate_with: {position}."
                )
        self.pads_samples = any(
            getattr(dataset, "pads_samples", False) for dataset in self.datasets
        )
        first, *others = (getattr(dataset, "vocabulary", None) for dataset in self.datasets)
        if any(each != first for each in others):
            raise UserError(
                "The mixed texts have different vocabularies. Give all the same or, for the "
                "dataset `text`, use unit=byte."
            )

    @staticmethod
    def check_arguments(
        datasets: list[Any], weights: list[float] | None, collate_with: int | None
    ) -> None:
        if not datasets:
            raise ValueError("A mixture needs at least one dataset.")
        if (collate_with or 0) >= len(datasets):
            raise ValueError(f"collate_with counts from 0, so it is at most {len(datasets) - 1}.")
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

    def origins(self, indices: Indices) -> Origins:
        """Return the origins of each index's first copy, since every epoch reads all of those."""
        found: Origins = []
        for source, at in grouped(numpy.searchsorted(self.ends, indices, "right")):
            dataset = self.datasets[source]
            found += origins_of(dataset, (indices[at] - self.starts[source]) % len(dataset))
        return found

    def vary_repeats(
        self, indices: Indices, epochs: Indices, seed: int, among: Indices | None = None
    ) -> Indices:
        """Rotate the repeated samples by epoch, and return the index of each one's first copy."""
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

"""The `kfold` dataset, for cross-validation."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy
from pydantic import Field, NonNegativeInt
from torch.utils.data import IterableDataset

from regkit import Dataset, UserError
from regkit.components.datasets.origins import Origins, origins_of
from regkit.components.datasets.rows import collate_of
from regkit.components.permutation import shuffled

_NOT_PER_SAMPLE = ("classes", "feature_names", "shape")


class KFold:
    """`val` is part number `fold`, from 0, of `folds` parts of `dataset`. `train` is the rest.

    With `stratify`, each part has its share of each class. What the dataset fits, as `csv` does its
    scaling, is fitted on the training parts alone. `_from_` reads the dataset's attributes.
    """

    def __init__(
        self,
        dataset: Dataset,
        split: Literal["train", "val"],
        folds: Annotated[int, Field(ge=2)] = 5,
        fold: NonNegativeInt = 0,
        stratify: bool = False,
        split_seed: int = 0,
    ) -> None:
        self.check_arguments(folds, fold)
        self.dataset: Any = dataset
        is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if not is_indexed or isinstance(dataset, IterableDataset):
            raise UserError("kfold picks samples by their index, so it cannot split a stream.")
        if hasattr(dataset, "vary_repeats"):
            raise UserError(
                "This dataset may repeat samples, which would then be on both sides of a fold. "
                "Put a kfold around each of the mixture's datasets instead."
            )
        if (size := len(dataset)) < folds:
            raise UserError(f"{size} samples cannot make {folds} folds.")
        order = shuffled(numpy.arange(size), size, split_seed)
        if stratify:
            order = order[numpy.argsort(_labels_of(dataset)[order], kind="stable")]
        is_held_out = numpy.arange(size) % folds == fold
        training = numpy.sort(order[~is_held_out])
        self._indices = training if split == "train" else numpy.sort(order[is_held_out])
        self.collate = collate_of(dataset)
        if hasattr(dataset, "fit_to"):
            dataset.fit_to(training.tolist())

    @staticmethod
    def check_arguments(folds: int, fold: int) -> None:
        if fold >= folds:
            raise ValueError(
                f"fold counts from 0, so with {folds} folds it is at most {folds - 1}."
            )

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[int(self._indices[index])]

    def _inner(self, indices: Sequence[int]) -> list[int]:
        return list(self._indices[numpy.asarray(indices)].tolist())

    def __getitems__(self, indices: Sequence[int]) -> Any:
        if hasattr(self.dataset, "__getitems__"):
            return self.dataset.__getitems__(self._inner(indices))
        return [self.dataset[index] for index in self._inner(indices)]

    def origins(self, indices: Any) -> Origins:
        return origins_of(self.dataset, self._indices[indices])

    def fit_to(self, indices: Sequence[int]) -> None:
        """Fit the inner dataset on these samples, for nested cross-validation."""
        if hasattr(self.dataset, "fit_to"):
            self.dataset.fit_to(self._inner(indices))

    def id_columns(self, indices: Sequence[int]) -> Any:
        has_own = hasattr(self.dataset, "id_columns")
        own = self.dataset.id_columns(self._inner(indices)) if has_own else {}
        return own or {"index": self._inner(indices)}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("dataset", "reseed", "state_dict"):
            raise AttributeError(name)
        value = getattr(self.dataset, name)
        is_rows = isinstance(value, list) or getattr(value, "ndim", 0) > 0
        if not is_rows or len(value) != len(self.dataset) or name in _NOT_PER_SAMPLE:
            return value
        return (
            [value[i] for i in self._indices] if isinstance(value, list) else value[self._indices]
        )


def _labels_of(dataset: Any) -> Any:
    found = getattr(dataset, "labels", getattr(dataset, "targets", None))
    labels = numpy.asarray(found)
    if labels.shape != (len(dataset),) or labels.dtype.kind == "f":
        raise UserError(
            "stratify needs a class for each sample, in the dataset's `labels` or `targets`. "
            "Give it that attribute, or set stratify: false."
        )
    return labels

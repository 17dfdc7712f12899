"""Arrays from .npy, .npz and .safetensors files."""

import math
import zipfile
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy
import safetensors.torch
import torch
from pydantic import Field, FilePath

from regkit import UserError, suggest
from regkit.components.datasets.origins import Origins, rows_in
from regkit.components.datasets.rows import Rows, Transforms
from regkit.components.permutation import shuffled

_SUFFIXES = (".npy", ".npz", ".safetensors")
_INPUT_NAMES = ("x", "input", "inputs", "features", "images", "data")


def _read(file: Path) -> dict[str, Any]:
    try:
        if file.suffix.lower() == ".safetensors":
            tensors = safetensors.torch.load_file(file).items()
            return {n: (t.float() if t.dtype == torch.bfloat16 else t).numpy() for n, t in tensors}
        if file.suffix.lower() == ".npy":
            return {file.stem: numpy.load(file, mmap_mode="r", allow_pickle=False)}
        with numpy.load(file, allow_pickle=False) as archive:
            return dict(archive)
    except (ValueError, EOFError, zipfile.BadZipFile, safetensors.SafetensorError) as error:
        raise UserError(f"{file} does not hold arrays of numbers: {error}") from None


def _choose(
    files: list[Path], keys: list[str] | None, unlabelled: bool
) -> list[tuple[str, Any, Path]]:
    found = [(*pair, file) for file in files for pair in _read(file).items()]
    names = [name for name, _, _ in found]
    if unlabelled and keys and keys[-1] not in names:
        keys = keys[:-1] if len(found) > 1 else None
    for key in keys or ():
        if key not in names:
            raise UserError(f"There is no array '{key}' in {files[0]}. {suggest(key, names)}")
    if keys:
        return [found[names.index(key)] for key in keys]
    if len(found) == len(files) or all(name.startswith("arr_") for name in names):
        return found
    if len(found) == 2 and sum(name.lower() in _INPUT_NAMES for name in names) == 1:
        return sorted(found, key=lambda pair: pair[0].lower() not in _INPUT_NAMES)
    raise UserError(
        f"{files[0]} holds {', '.join(names)}. Say which make a sample, inputs first: "
        f"keys=[{','.join(names[:2])}]"
    )


class Arrays(Rows):
    """A sample is a row of each array: `(inputs, labels)`, for two.

    `path` is one file or several; `keys` picks and orders the arrays in them. Floats arrive as
    float32 and integers as int64. A .npy file is mapped, not read into memory. An `unlabelled`
    file, for predictions, may lack the last of `keys`.
    """

    def __init__(
        self,
        path: FilePath | Annotated[list[FilePath], Field(min_length=1)],
        keys: list[str] | None = None,
        split: Literal["all", "train", "val"] = "all",
        val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1,
        split_seed: int = 0,
        transform: Transforms = None,
        unlabelled: bool = False,
    ) -> None:
        super().__init__(transform)
        named = _choose(
            [Path(each) for each in (path if isinstance(path, list) else [path])], keys, unlabelled
        )
        for name, array, _ in named:
            if array.ndim == 0 or array.dtype.kind not in "biuf":
                raise UserError(
                    f"'{name}' is {array.dtype}{list(array.shape)}, not rows of numbers."
                )
        if len({len(array) for _, array, _ in named}) > 1:
            lengths = ", ".join(f"'{name}' has {len(array)}" for name, array, _ in named)
            raise UserError(f"The arrays need the same number of rows, but {lengths}.")
        self.arrays = [array for _, array, _ in named]
        name, _, file = named[0]
        self._source = file, "" if file.suffix.lower() == ".npy" else name
        self.rows = None
        if split != "all":
            size = len(self.arrays[0])
            order = shuffled(numpy.arange(size), size, split_seed)
            held_out = max(1, round(size * val_fraction))
            self.rows = numpy.sort(order[:held_out] if split == "val" else order[held_out:])
        self.shape = self.arrays[0].shape[1:]
        self.num_features = math.prod(self.shape)
        self.num_targets = math.prod(self.arrays[-1].shape[1:])

    @staticmethod
    def check_arguments(path: Path | list[Path]) -> None:
        for file in path if isinstance(path, list) else [path]:
            if file.suffix.lower() not in _SUFFIXES:
                raise ValueError(f"{file.name} is none of {', '.join(_SUFFIXES)}.")

    @staticmethod
    def files_read(path: Path | list[Path] | None) -> dict[str, Any]:
        return {"path": path}

    @staticmethod
    def reads_lazily(path: Path | list[Path] | None) -> bool:
        files = path if isinstance(path, list) else [path]
        return any(file and Path(file).suffix.lower() == ".npy" for file in files)

    @property
    def labels(self) -> Any:
        return self.arrays[-1] if self.rows is None else self.arrays[-1][self.rows]

    @property
    def num_classes(self) -> int:
        if self.arrays[-1].dtype.kind == "f":
            raise UserError("The labels are floats, so they have no num_classes. Save integers.")
        return int(self.arrays[-1].max()) + 1

    def __len__(self) -> int:
        return len(self.arrays[0] if self.rows is None else self.rows)

    def origins(self, indices: Any) -> Origins:
        return rows_in(*self._source, indices if self.rows is None else self.rows[indices])

    def columns(self, indices: Any) -> tuple[torch.Tensor, ...]:
        rows = indices if self.rows is None else self.rows[indices]
        return tuple(
            torch.from_numpy(numpy.asarray(array[rows], "f4" if array.dtype.kind == "f" else "i8"))
            for array in self.arrays
        )

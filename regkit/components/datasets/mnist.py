"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Zalando Research)."""

import gzip
import hashlib
import zlib
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy
import torch
from pydantic import DirectoryPath, NonNegativeInt

from regkit import UserError
from regkit.components.datasets.origins import Origins, rows_in
from regkit.components.datasets.rows import Rows, Transforms
from regkit.files import cache_folder, download


def _file_names(split: str) -> tuple[str, str]:
    prefix = "t10k" if split == "test" else "train"
    return f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"


def _read_idx(file: Path) -> Any:
    try:
        raw = file.read_bytes()
        raw = gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw
        if raw[:3] != b"\0\0\x08":
            raise ValueError("it does not start like one")
        shape = numpy.frombuffer(raw, ">u4", raw[3], 4)
        return numpy.frombuffer(raw, "u1", offset=4 + 4 * raw[3]).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise UserError(f"{file} is not a whole IDX file ({error}). Fetch it again.") from None


class Mnist(Rows):
    """`(image, label)`: handwritten digits, 1x28x28, from 0 to 1.

    Read from `root` if given; otherwise downloaded from `url` into the cache. `val` is the last
    `val_size` training images, which `train` then leaves out.
    """

    NAME = "MNIST"
    URL = "https://ossci-datasets.s3.amazonaws.com/mnist"
    # The datasets' authors publish MD5 checksums.
    CHECKSUMS: ClassVar[dict[str, str]] = {
        "train-images-idx3-ubyte": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "train-labels-idx1-ubyte": "d53e105ee54ea40749a09fcbcd1e9432",
        "t10k-images-idx3-ubyte": "9fb629c4189551a2d022fa330f9573f3",
        "t10k-labels-idx1-ubyte": "ec29112dd5afa0611ce80d1b7f02629c",
    }
    num_classes, num_features, shape = 10, 784, (1, 28, 28)

    def __init__(
        self,
        root: DirectoryPath | None = None,
        split: Literal["train", "val", "test"] = "train",
        val_size: NonNegativeInt = 0,
        transform: Transforms = None,
        url: str | None = None,
    ) -> None:
        super().__init__(transform)
        files = [
            self._find(Path(root), n) if root else self._fetch(url, n) for n in _file_names(split)
        ]
        images, labels = map(_read_idx, files)
        if len(images) != len(labels) or (split != "test" and val_size >= len(labels)):
            raise UserError(
                f"There are {len(images)} images and {len(labels)} labels. They should be equally "
                f"many, and more than val_size, {val_size}."
            )
        cut = len(labels) - val_size
        rows = {"train": slice(cut), "val": slice(cut, None), "test": slice(None)}[split]
        self.images, self.labels = images[rows, None], labels[rows].astype("i8")
        self._file, self._first_row = files[0], rows.start or 0

    @classmethod
    def check_arguments(cls, root: Path | None, split: str, val_size: int) -> None:
        if split == "val" and not val_size:
            raise ValueError("split=val needs a val_size, and the same one in data.train.")
        try:
            for name in _file_names(split) if root else ():
                cls._find(Path(root or ""), name)
        except UserError as error:
            raise ValueError(str(error)) from None

    @classmethod
    def files_read(cls, root: Path | None, split: str) -> dict[str, Any]:
        names = _file_names(split)
        return {"root": [cls._find(Path(root), n) if root else cls._cache_file(n) for n in names]}

    def hash_values(self) -> str:
        """Hash the images and labels, which unpacking the files does not change."""
        return hashlib.sha256(self.images.tobytes() + self.labels.tobytes()).hexdigest()

    @classmethod
    def _cache_file(cls, name: str) -> Path:
        return cache_folder() / cls.NAME / f"{name}.gz"

    @classmethod
    def _find(cls, root: Path, name: str) -> Path:
        for folder in (root, root / cls.NAME / "raw"):  # the second is torchvision's layout
            for file in (folder / name, folder / f"{name}.gz"):
                if file.is_file():
                    return file
        raise UserError(f"{root} has no {name}.gz. Put it there, or set root to null to download.")

    def _fetch(self, url: str | None, name: str) -> Path:
        source = f"{(url or self.URL).rstrip('/')}/{name}.gz"
        try:
            return download(source, self._cache_file(name), self.CHECKSUMS[name], "md5")
        except UserError as error:
            raise UserError(f"{error} Set root to a folder that has the files.") from None

    def __len__(self) -> int:
        return len(self.labels)

    def origins(self, indices: Any) -> Origins:
        return rows_in(self._file, "", indices + self._first_row)

    def columns(self, indices: Any) -> tuple[torch.Tensor, ...]:
        images = self.images[indices].astype("f4") / numpy.float32(255)
        return torch.from_numpy(images), torch.from_numpy(self.labels[indices])


class FashionMnist(Mnist):
    """`(image, label)`: ten kinds of clothing, 1x28x28, from 0 to 1. It is read like `mnist`."""

    NAME = "FashionMNIST"
    URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
    CHECKSUMS: ClassVar[dict[str, str]] = {
        "train-images-idx3-ubyte": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "train-labels-idx1-ubyte": "25c81989df183df01b3e8a0aad5dffbe",
        "t10k-images-idx3-ubyte": "bef4ecab320f06d8554ea6380940ec79",
        "t10k-labels-idx1-ubyte": "bb300cfdad3c16e7a12a480ee83cd310",
    }

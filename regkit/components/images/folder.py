"""The `image-folder` dataset."""

import codecs
import hashlib
import logging
import os
import unicodedata
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy
from pydantic import DirectoryPath, Field, PositiveFloat
from torch import Tensor

from regkit import UserError, collate, suggest
from regkit.components.datasets.metadata import agree_on_classes, trained_metadata
from regkit.components.datasets.origins import Origins, rows_in
from regkit.components.datasets.rows import Transforms
from regkit.components.images.compose import Compose
from regkit.components.images.files import SUFFIXES, opened, to_rgb
from regkit.components.images.forms import Tiles, as_tensor, is_image, need_pillow
from regkit.components.images.tiling import collate_tiles
from regkit.components.permutation import shuffled
from regkit.components.tasks import IGNORED
from regkit.seeds import derive, generators_restored

_log = logging.getLogger(__name__)
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
_SYSTEM_FILES = ("thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r")
_METADATA_SUFFIXES = (
    ".txt",
    ".md",
    ".csv",
    ".tsv",
    ".json",
    ".xml",
    ".xlsx",
    ".ini",
    ".db",
    ".cache",
)
_OTHER_IMAGES = (".heic", ".heif", ".svg", ".eps", ".ps", ".pdf", ".xbm", ".xpm")


def _normalized_name(name: str) -> str:
    """Return the name in NFC, since macOS's decomposed accents would sort differently."""
    return unicodedata.normalize("NFC", name)


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            kept = [e for e in found if e.name[0] != "." and e.name.lower() not in _SYSTEM_FILES]
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from None
    return sorted(kept, key=lambda entry: _normalized_name(entry.name))


def _files(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:
        raise UserError(f"{folder} links to a folder that it is in. Remove the link.")
    for entry in _entries(folder):
        yield from _files(entry.path, (*above, real)) if entry.is_dir() else [entry.path]


def _is_image(file: str) -> bool:
    return os.path.splitext(file)[1].lower() in SUFFIXES


def class_folders(root: Path) -> dict[str, str]:
    entries = _entries(root)
    folders = {_normalized_name(entry.name): entry.path for entry in entries if entry.is_dir()}
    loose = next((e.name for e in entries if not e.is_dir() and _is_image(e.name)), None)
    if loose or not folders:
        what = f"holds {loose}, which is in no class" if loose else "has no folders"
        raise UserError(f"{root} {what}. Put each class's images in a folder: {root}/CLASS/1.jpg.")
    return folders


def _may_be_image(file: str) -> bool:
    """Return whether a file without an image's suffix is neither text nor known metadata."""
    suffix = os.path.splitext(file)[1].lower()
    if suffix in _METADATA_SUFFIXES:
        return False
    try:
        with open(file, "rb") as stream:
            start = codecs.getincrementaldecoder("utf-8")().decode(stream.read(4096))
    except (OSError, UnicodeError):
        return True
    return "\0" in start or suffix in _OTHER_IMAGES


def _images_in(folder: str, ignore: Sequence[str]) -> list[str]:
    files = list(_files(folder))
    others = [file for file in files if not _is_image(file)]
    others = [f for f in others if not any(fnmatch(os.path.basename(f), p) for p in ignore)]
    # A run that has already trained without these files keeps skipping them.
    if (unread := list(filter(_may_be_image, others))) and not trained_metadata("classes.json"):
        stem, suffix = os.path.splitext(os.path.basename(unread[0]))
        raise UserError(
            f"{unread[0]} may be an image, and image-folder does not read files of that name "
            f"({len(unread)} in {folder}). Convert such files to JPEG or PNG, or leave them out "
            f"with the dataset's ignore: ['{'*' + suffix if suffix else stem}']."
        )
    if not (images := list(filter(_is_image, files))):
        raise UserError(
            f"{folder} has no images ({', '.join(sorted(SUFFIXES))}). Add some, or remove it."
        )
    return images


def _part(files: list[str], split: str, fraction: float, seed: int) -> list[str]:
    if split == "all":
        return files
    order = shuffled(numpy.arange(len(files)), len(files), seed)
    held_out = min(max(1, round(len(files) * fraction)), len(files) - 1)
    return [files[i] for i in numpy.sort(order[:held_out] if split == "val" else order[held_out:])]


def _tensors(value: Any) -> Any:
    if isinstance(value, Tiles):
        return Tiles(list(map(_tensors, value.images)), value.rows, value.cols)
    return as_tensor(value) if is_image(value) or isinstance(value, numpy.ndarray) else value


class ImageFolder:
    """`(image, label)` from `root/CLASS/**/IMAGE`.

    It reads JPEG, PNG, BMP, GIF, TIFF, WebP, PNM, AVIF and JPEG 2000, and refuses an image over
    `max_megapixels`. `classes` are the names in the order of their labels; by default, the sorted
    folders.

    Transforms get an upright RGB picture, and what is still a picture after them becomes a tensor
    from 0 to 1. `val` is `val_fraction` of each class, which keeps at least one image for training.
    `scan` reads every file's header at the start. `_from_` can read num_classes, classes, shape and
    num_features. With `unlabelled`, for predictions, it takes every image below `root`, in any
    layout. A file that may be an image of another kind is refused, unless its name matches a glob
    in `ignore`.
    """

    reads_lazily = True

    def __init__(
        self,
        root: DirectoryPath,
        split: Literal["all", "train", "val"] = "all",
        val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1,
        split_seed: int = 0,
        classes: list[str] | None = None,
        transform: Transforms = None,
        max_megapixels: PositiveFloat = 200,
        scan: bool = True,
        unlabelled: bool = False,
        ignore: list[str] | None = None,
    ) -> None:
        self.root, folders = root, {} if unlabelled else class_folders(Path(root))
        found = {name: _images_in(folder, ignore or ()) for name, folder in folders.items()}
        self.classes = classes or list(found)
        self.num_classes, self.max_megapixels = len(self.classes), max_megapixels
        self.files: list[str] = []
        labels = []
        for name, files in found.items():
            if name not in self.classes:
                hint = suggest(name, self.classes)
                raise UserError(f"{root} has a folder '{name}', which is not in classes. {hint}")
            own = _part(files, split, val_fraction, derive(split_seed, name))
            self.files += own
            labels += [self.classes.index(name)] * len(own)
        if unlabelled:
            self.files = _images_in(str(root), ignore or ())
            labels = [IGNORED] * len(self.files)
        else:
            agree_on_classes(root, self.classes)
        self.labels = numpy.array(labels, "i8")
        listed = transform if isinstance(transform, list) else [transform]
        self.transform = Compose([each for each in listed if each is not None])
        for file in self.files if scan else ():
            with opened(file, max_megapixels):
                pass
        _log.info(
            f"{root} ({split}): {len(self):,} images" + f" in {len(found)} classes" * bool(found)
        )

    @staticmethod
    def check_arguments(root: Path, classes: list[str] | None, unlabelled: bool = False) -> None:
        need_pillow()
        if unlabelled:
            return
        if classes and len(set(classes)) < len(classes):
            raise ValueError("classes names one class twice. List each once.")
        try:
            names = list(class_folders(root))
        except UserError as error:
            raise ValueError(str(error)) from None
        if not classes and {name.lower() for name in names} <= _SPLIT_NAMES:
            raise ValueError(
                f"{root} holds {', '.join(names)}, which look like splits, not classes. "
                "Set root to one of them or, if they are classes, list them under classes."
            )

    @staticmethod
    def files_read(root: Path | None) -> dict[str, Any]:
        return {"root": root and list(filter(_is_image, _files(str(root))))}

    @property
    def shape(self) -> tuple[int, ...]:
        """The first sample's shape, after the transforms."""
        with generators_restored():
            image = self[0][0]
        return tuple((image.images[0] if isinstance(image, Tiles) else image).shape)

    @property
    def num_features(self) -> int:
        return int(numpy.prod(self.shape))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        with opened(self.files[index], self.max_megapixels) as image:
            picture = to_rgb(image)
        try:
            return _tensors(self.transform(picture)), int(self.labels[index])
        except Exception as error:
            error.add_note(f"while transforming {self.files[index]}")
            raise

    def origins(self, indices: Any) -> Origins:
        """Number the images by their paths, which holds when others are added or removed."""
        names = (os.fsencode(self.files[i].removeprefix(str(self.root))) for i in indices.tolist())
        hashes = b"".join(hashlib.blake2b(name, digest_size=8).digest() for name in names)
        return rows_in(None, os.path.realpath(self.root), numpy.frombuffer(hashes, "<i8") >> 2)

    def id_columns(self, indices: Sequence[int]) -> dict[str, list[str]]:
        return {"path": [os.path.relpath(self.files[index], self.root) for index in indices]}

    def collate(self, samples: Sequence[Any]) -> Any:
        images, labels = zip(*samples, strict=True)
        if isinstance(images[0], Tiles):
            return collate_tiles(images), collate(labels)
        if len(shapes := {tuple(i.shape) for i in images if isinstance(i, Tensor)}) > 1:
            raise UserError(
                f"The images differ in size ({', '.join(map(str, sorted(shapes)[:3]))}). "
                "End the transforms with one that gives them one size: {_name_: resize, size: 224}."
            )
        return collate(images), collate(labels)

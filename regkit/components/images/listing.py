"""Finds the classes and the image files below a folder."""

import logging
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from regkit import UserError
from regkit.components.images.files import SUFFIXES

_log = logging.getLogger(__name__)
_LITTER = ("thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r")


def _spelling(name: str) -> str:
    """macOS stores accents apart from their letters, which would sort differently."""
    return unicodedata.normalize("NFC", name)


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            kept = [e for e in found if e.name[0] != "." and e.name.lower() not in _LITTER]
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from None
    return sorted(kept, key=lambda entry: _spelling(entry.name))


def _files(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:
        raise UserError(f"{folder} links to a folder that it is in. Remove the link.")
    for entry in _entries(folder):
        yield from _files(entry.path, (*above, real)) if entry.is_dir() else [entry.path]


def _is_image(file: str) -> bool:
    return os.path.splitext(file)[1].lower() in SUFFIXES


def class_folders(root: Path) -> dict[str, str]:
    entries = _entries(root)
    folders = {_spelling(entry.name): entry.path for entry in entries if entry.is_dir()}
    loose = next((e.name for e in entries if not e.is_dir() and _is_image(e.name)), None)
    if loose or not folders:
        what = f"holds {loose}, which is in no class" if loose else "has no folders"
        raise UserError(f"{root} {what}. Put each class's images in a folder: {root}/CLASS/1.jpg.")
    return folders


def images_by_class(root: Path) -> dict[str, list[str]]:
    images, others = {}, []
    for name, folder in class_folders(root).items():
        files = list(_files(folder))
        images[name] = list(filter(_is_image, files))
        others += [file for file in files if not _is_image(file)]
        if not images[name]:
            raise UserError(
                f"{folder} has no images ({', '.join(sorted(SUFFIXES))}). Add some, or remove it."
            )
    if others:
        _log.warning(f"Passed over, as no known kind of image: {others[0]} ({len(others)} in all).")
    return images

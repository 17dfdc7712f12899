"""Atomic writes: after a crash, a file is either complete or unchanged."""

import errno
import hashlib
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from regkit.registry.errors import UserError

CANNOT_WRITE = "Cannot write "
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class StorageError(UserError):
    pass


def checksum_of(file: Path, algorithm: str = "sha256") -> str:
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return digest.hexdigest()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


class _HashedFile(io.BufferedWriter):
    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))
        self.digest = hashlib.sha256(usedforsecurity=False)

    def write(self, data: Any, /) -> int:
        self.digest.update(data)
        return super().write(data)


@contextmanager
def open_hashed(path: Path, checksums: dict[Path, str]) -> Iterator[io.BufferedWriter]:
    """Open a new file that is hashed as it is written, then sync it and add it to `checksums`."""
    with _HashedFile(path) as file:
        yield file
    sync(path)
    checksums[path] = file.digest.hexdigest()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError into a StorageError that names the path and the cause."""
    try:
        yield
    except OSError as error:
        is_in_run = any(os.path.exists(folder / "run.json") for folder in (path, *path.parents))
        then = "resume the run" if is_in_run else "repeat the command"
        fix = f" Free some space, then {then}." if error.errno in _NO_ROOM else ""
        raise StorageError(f"{CANNOT_WRITE}{path}: {error.strerror or error}.{fix}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path` if the block succeeds.

    It is in a folder of its own: safetensors writes under a random name first, and a crash would
    leave that file behind for good.
    """
    folder = _partial(path)
    shutil.rmtree(folder, ignore_errors=True)
    try:
        with writing(path):
            folder.unlink(missing_ok=True)
            folder.mkdir()
            yield folder / path.name
            put_in_place(folder / path.name, path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def replace_file(path: Path, content: bytes) -> None:
    temporary = _partial(path)
    try:
        with writing(path):
            temporary.write_bytes(content)
            put_in_place(temporary, path)
    finally:
        with suppress(OSError):  # this error would hide the original one
            temporary.unlink()


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def put_in_place(temporary: Path, path: Path) -> None:
    sync(temporary)
    temporary.replace(path)
    sync(path.parent)

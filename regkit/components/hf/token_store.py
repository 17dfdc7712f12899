"""Tokenized documents in a cache file, and the windows that are cut from them."""

import hashlib
import itertools
import logging
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy
from filelock import FileLock

from regkit import UserError
from regkit.files import cache_folder, replacing

Piece = tuple[list[int], bool]
"""Tokens, and whether they end a document."""
_VERSION = 1


class TokenStore:
    """Memory-mapped, so that it takes no memory and workers share it."""

    def __init__(self, identity: Iterable[object], pieces: Callable[[], Iterable[Piece]]) -> None:
        key = hashlib.sha256(repr([_VERSION, *identity]).encode()).hexdigest()[:32]
        self.file = cache_folder() / "tokens" / f"{key}.tokens"
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{self.file}.lock"):
            if not self._open():
                logging.getLogger(__name__).info(f"Tokenizing into {self.file}")
                self._write(pieces())
                self._open()

    def _write(self, pieces: Iterable[Piece]) -> None:
        ends, count = [0], 0
        with replacing(self.file) as partial, partial.open("wb") as stream:
            for tokens, is_last in pieces:
                stream.write(numpy.asarray(tokens, "<i4").tobytes())
                count += len(tokens)
                ends += [count] * is_last
            stream.write(numpy.asarray([*ends, len(ends)], "<i8").tobytes())

    def _open(self) -> bool:
        """The file has the tokens, then where each document starts, then how many those are."""
        size = self.file.stat().st_size if self.file.exists() else 0
        if size < 16:
            return False
        raw = numpy.memmap(self.file, "u1", "r")
        count = int(raw[-8:].view("<i8")[0])
        if not 0 < count < size // 8:
            return False
        self.tokens = raw[: -8 * (count + 1)].view("<i4")
        self.bounds = numpy.array(raw[-8 * (count + 1) : -8].view("<i8"))
        return bool(self.bounds[-1] == len(self.tokens))

    def document(self, number: int) -> Any:
        return numpy.array(self.tokens[self.bounds[number] : self.bounds[number + 1]], "i8")

    def __getstate__(self) -> dict[str, Any]:
        return {"file": self.file}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.file = state["file"]
        self._open()


def part_of(count: int, split: str, val_fraction: float, what: str) -> slice:
    """`val` is the end."""
    cut = count - max(1, round(count * val_fraction))
    if split != "all" and cut < 1:
        raise UserError(f"There are {count} {what}, too few for train and val. Use split=all.")
    return {"train": slice(0, cut), "val": slice(cut, count), "all": slice(0, count)}[split]


def windows(bounds: Any, context: int, packing: Literal["pack", "pad"]) -> Any:
    """Rows of (start, stop). A long document goes on in another, so no token is lost."""
    spans = [(bounds[0], bounds[-1])] if packing == "pack" else itertools.pairwise(bounds.tolist())
    found = []
    for start, stop in spans:
        starts = numpy.arange(start, stop, context)
        found.append(numpy.stack([starts, numpy.minimum(starts + context, stop)], 1))
    return numpy.concatenate([numpy.empty((0, 2), "i8"), *found])

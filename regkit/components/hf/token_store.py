"""Tokenized documents in a cache file, and the windows that are cut from them."""

import functools
import hashlib
import itertools
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, Literal, TypeVar

import numpy
from filelock import FileLock

from regkit import UserError
from regkit.components.datasets.metadata import NewRefusal, waive_if_trained
from regkit.components.hf.parallel import map_in_order
from regkit.files import cache_folder, replacing, writing

Piece = tuple[Any, bool]
"""Tokens, and whether they end a document."""
_Row = TypeVar("_Row")
_VERSION = 4
_SECONDS_BETWEEN_REPORTS = 5
_TOKENS_AT_A_TIME = 2**24
_log = logging.getLogger(__name__)
_uncached: dict[Path, Any] = {}
"""The tokens that a read-only cache could not store, so that a file is tokenized only once."""


def in_batches(rows: Iterable[_Row]) -> Iterator[list[_Row]]:
    rest = iter(rows)
    return iter(lambda: list(itertools.islice(rest, 256)), [])


class TokenStore:
    """Tokenized documents in a memory-mapped file, which takes no memory and is shared by workers.

    `identity` has all that decides the tokens. If the cache lacks them, `tokenize` gets each of
    `batches`, perhaps in another process.
    """

    def __init__(
        self,
        identity: Iterable[object],
        batches: Iterable[Sequence[_Row]],
        tokenize: Callable[[Sequence[_Row]], Iterable[Piece]],
    ) -> None:
        key = hashlib.sha256(repr([_VERSION, *identity]).encode()).hexdigest()[:32]
        self.file = cache_folder() / "tokens" / f"{key}.tokens"
        if self._open():
            return
        with ExitStack() as stack:
            if not _lock_for_writing(self.file, stack):
                _log.warning(f"{self.file.parent} cannot be written, so each start tokenizes anew.")
                with writing(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as stream:
                    _write(stream, batches, tokenize)
                    _uncached[self.file] = numpy.memmap(stream, "u1", "r")
            elif not self._open():  # another process may have written it meanwhile
                _log.info(f"Tokenizing into {self.file}")
                with replacing(self.file) as partial, partial.open("wb") as file:
                    _write(file, batches, tokenize)
        self._open()

    def _open(self) -> bool:
        """Map the cache file, and return whether it is complete.

        The file has the tokens, then the documents' bounds, then the number of bounds.
        """
        with suppress(OSError, ValueError, IndexError):  # it is missing, or cut short
            raw = _uncached.get(self.file)
            raw = numpy.memmap(self.file, "u1", "r") if raw is None else raw
            count = int(raw[-8:].view("<i8")[0])
            if 0 < count < len(raw) // 8:
                self.tokens = raw[: -8 * (count + 1)].view("<i4")
                self.bounds = numpy.array(raw[-8 * (count + 1) : -8].view("<i8"))
                return bool(self.bounds[-1] == len(self.tokens))
        return False

    def count_by_document(self, token: int) -> Any:
        counts = numpy.zeros(len(self.bounds) - 1, "i8")
        for start in range(0, len(self.tokens), _TOKENS_AT_A_TIME):
            places = numpy.flatnonzero(self.tokens[start : start + _TOKENS_AT_A_TIME] == token)
            numpy.add.at(counts, self.bounds.searchsorted(start + places, "right") - 1, 1)
        return counts

    def document(self, number: int) -> Any:
        return numpy.array(self.tokens[self.bounds[number] : self.bounds[number + 1]], "i8")

    def __getstate__(self) -> dict[str, Any]:
        return {"file": self.file, "uncached": _uncached.get(self.file)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.file = state["file"]
        if state["uncached"] is not None:
            _uncached[self.file] = state["uncached"]
        self._open()


def checked_store(
    identity: Sequence[object],
    batches: Callable[[], Iterable[Sequence[_Row]]],
    tokenize: Callable[[bool, Sequence[_Row]], Iterable[Piece]],
) -> TokenStore:
    """Tokenize strictly or, for a run that has trained on rows that are now refused, leniently."""
    try:
        return TokenStore(identity, batches(), functools.partial(tokenize, True))
    except NewRefusal as refusal:
        waive_if_trained(refusal)
    return TokenStore([*identity, "lenient"], batches(), functools.partial(tokenize, False))


def _lock_for_writing(file: Path, stack: ExitStack) -> bool:
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        if os.access(file.parent, os.W_OK):
            stack.enter_context(FileLock(f"{file}.lock"))
            return True
    return False


def _write(
    stream: IO[bytes],
    batches: Iterable[Sequence[_Row]],
    tokenize: Callable[[Sequence[_Row]], Iterable[Piece]],
) -> None:
    def packed(batch: Sequence[_Row]) -> tuple[Any, Any]:
        """Return the batch's tokens end to end, and where its documents end."""
        pieces = [(numpy.asarray(tokens, "<i4"), is_last) for tokens, is_last in tokenize(batch)]
        arrays, are_last = zip(*pieces, strict=True)
        return numpy.concatenate(arrays), numpy.cumsum(list(map(len, arrays)))[list(are_last)]

    def counted() -> Iterator[Sequence[_Row]]:
        done, reported = 0, time.monotonic()
        for batch in batches:
            if time.monotonic() - reported >= _SECONDS_BETWEEN_REPORTS:
                _log.info(f"Tokenizing: {done:,} texts so far")
                reported = time.monotonic()
            yield batch
            done += len(batch)

    bounds, count = [0], 0
    for tokens, ends in map_in_order(packed, counted()):
        stream.write(tokens.tobytes())
        bounds += (count + ends).tolist()
        count += len(tokens)
    stream.write(numpy.asarray([*bounds, len(bounds)], "<i8").tobytes())
    stream.flush()


def part_of(count: int, split: str, val_fraction: float, what: str) -> slice:
    """Return the slice of `count` samples that a split takes. `val` is the end."""
    if not count:
        waive_if_trained(NewRefusal(f"There are no {what}. Check that the files are not empty."))
    cut = count - max(1, round(count * val_fraction))
    if split != "all" and cut < 1:
        raise UserError(f"There are {count} {what}, too few for train and val. Use split=all.")
    return {"train": slice(0, cut), "val": slice(cut, count), "all": slice(0, count)}[split]


def windows(bounds: Any, context: int, packing: Literal["pack", "pad"]) -> Any:
    """Return each window's (start, stop). A long document gets several, so no token is lost."""
    spans = [(bounds[0], bounds[-1])] if packing == "pack" else itertools.pairwise(bounds.tolist())
    found = []
    for start, stop in spans:
        starts = numpy.arange(start, stop, context)
        found.append(numpy.stack([starts, numpy.minimum(starts + context, stop)], 1))
    return numpy.concatenate([numpy.empty((0, 2), "i8"), *found])

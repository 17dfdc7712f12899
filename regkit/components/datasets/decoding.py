"""Opens users' files, and decodes their text a block at a time."""

import codecs
import gzip
import io
import itertools
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import webencodings

from regkit import UserError

_BLOCK_BYTES = 2**18


class WrongEncoding(UserError):
    """A file's bytes are not text in the dataset's encoding."""


def _wrong_encoding(file: Path, line: int, encoding: str) -> WrongEncoding:
    return WrongEncoding(
        f"Line {line} of {file} is not {encoding}. Save the file as UTF-8, or set the dataset's "
        "`encoding`, as in encoding: cp1252 for most Windows files."
    )


def check_encoding(encoding: str) -> None:
    try:
        codecs.lookup(encoding)
    except LookupError:
        raise ValueError(f"'{encoding}' is not an encoding. Try utf-8 or cp1252.") from None


def read_blocks(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        yield from iter(lambda: stream.read(_BLOCK_BYTES), b"")


def _starts_with(file: Path, magic: bytes) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(magic)) == magic


def is_gzip(file: Path) -> bool:
    return _starts_with(file, b"\x1f\x8b")


def is_parquet(file: Path) -> bool:
    return _starts_with(file, b"PAR1")


def unpacked_blocks(file: Path) -> Iterator[bytes]:
    """Yield a file's bytes, or those that it holds if it is gzipped."""
    if not is_gzip(file):
        yield from read_blocks(file)
        return
    try:
        with gzip.open(file) as stream:
            yield from iter(lambda: stream.read(_BLOCK_BYTES), b"")
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{file} is not a whole gzip file: {error}") from None


@contextmanager
def reading_parquet(file: Path) -> Iterator[Any]:
    """Yield a `ParquetFile`, and turn its errors into a message."""
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(file) as opened:
            yield opened
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{file} is not a whole Parquet file: {error}") from None


def decode(blocks: Iterable[bytes], file: Path, encoding: str) -> Iterator[str]:
    """Yield each block's text. Under UTF-8 and UTF-16, a byte order mark overrides `encoding`."""
    if (name := codecs.lookup(encoding).name) in ("utf-8", "utf-16"):
        decoder = webencodings.IncrementalDecoder(name, errors="strict")
    else:
        decoder = codecs.getincrementaldecoder(name)()
    line, has_begun = 1, False
    for block in itertools.chain(blocks, [b""]):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            raise _wrong_encoding(file, line, encoding) from None
        if not has_begun:
            text = text.lstrip("\ufeff")
            has_begun = bool(text)
            if "\0" in text[:2]:  # UTF-32, and UTF-16 without a BOM, often decode without an error
                raise _wrong_encoding(file, line, encoding)
        line += text.count("\n")
        yield text


def read_lines(file: Path, encoding: str) -> Iterator[str]:
    """Yield the lines as a file that is opened in text mode does. It may be gzipped."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    unfinished: list[str] = []
    for text in itertools.chain(decode(unpacked_blocks(file), file, encoding), [None]):
        *ends, rest = newlines.decode(text or "", final=text is None).split("\n")
        for end in ends:
            yield "".join([*unfinished, end, "\n"])
            unfinished.clear()
        unfinished.append(rest)
    if last := "".join(unfinished):
        yield last

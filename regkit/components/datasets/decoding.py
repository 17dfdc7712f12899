"""Decodes users' text files a block at a time, for every dataset that has an `encoding`."""

import codecs
import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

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
        raise ValueError(f"'{encoding}' is no encoding. Try utf-8 or cp1252.") from None


def read_blocks(file: Path) -> Iterator[bytes]:
    with file.open("rb") as stream:
        yield from iter(lambda: stream.read(_BLOCK_BYTES), b"")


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
            if "\0" in text[:2]:  # UTF-32, and UTF-16 without a mark, often decode without an error
                raise _wrong_encoding(file, line, encoding)
        line += text.count("\n")
        yield text


def read_lines(file: Path, encoding: str) -> Iterator[str]:
    """Yield the lines as a file that is opened in text mode does."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    unfinished: list[str] = []
    for text in itertools.chain(decode(read_blocks(file), file, encoding), [None]):
        *ends, rest = newlines.decode(text or "", final=text is None).split("\n")
        for end in ends:
            yield "".join([*unfinished, end, "\n"])
            unfinished.clear()
        unfinished.append(rest)
    if last := "".join(unfinished):
        yield last

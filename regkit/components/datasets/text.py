"""Text as windows of characters or bytes, for next-token prediction."""

import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy
import torch
from pydantic import Field, FilePath, PositiveInt

from regkit import UserError
from regkit.components.datasets.decoding import check_encoding, decode, read_blocks
from regkit.components.datasets.memory import check_fits
from regkit.components.datasets.origins import Origins, stretches_in
from regkit.components.datasets.rows import Rows

Split = Literal["train", "val", "all"]
Fraction = Annotated[float, Field(gt=0, lt=1)]
_TOO_LARGE = (
    "Use a dataset that maps its file: `tokenized-text`, or for bytes `tokens` with dtype: uint8 "
    "and vocab_size: 256."
)


def _code_points(text: str) -> Any:
    return numpy.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


class _Windows(Rows):
    def __init__(
        self,
        files: list[Path],
        pieces: Callable[[], Iterable[str] | Iterable[bytes]],
        context: int,
        split: Split,
        val_fraction: float,
        stride: int | None = None,
        vocabulary: str | None = None,
    ) -> None:
        # `pieces` is read twice, so that only this split's tokens are ever in memory.
        super().__init__()
        self.context = context
        self.stride = stride or (1 if split == "train" else context)
        self.vocabulary: str | None = None
        self.vocab_size = 256
        count, is_seen, is_text = 0, numpy.zeros(sys.maxunicode + 1, bool), False
        for piece in pieces():
            count += len(piece)
            if isinstance(piece, str):
                is_seen[_code_points(piece)] = is_text = True
        if is_text:
            seen = "".join(map(chr, numpy.flatnonzero(is_seen)))
            self.vocabulary = "".join(sorted(set(vocabulary or seen)))
            self.vocab_size = len(self.vocabulary)
            self._check_known(seen)
        cut = int(count * (1 - val_fraction))
        part = {"train": range(cut), "val": range(cut, count), "all": range(count)}[split]
        self._files, self._first_token, self._count = files, part.start, count
        if len(part) <= context:
            raise UserError(
                f"The '{split}' part of the text has {len(part)} tokens, and a context of "
                f"{context} needs {context + 1}. Use more text or a shorter context."
            )
        kind = numpy.min_scalar_type(self.vocab_size if is_text else 255)
        check_fits(len(part) * kind.itemsize, "The text", _TOO_LARGE)
        self.tokens, start = numpy.empty(len(part), kind), 0
        for piece in pieces():
            own = piece[max(0, part.start - start) : max(0, part.stop - start)]
            place = max(0, start - part.start)
            self.tokens[place : place + len(own)] = self._tokens(own)
            start += len(piece)
        if start != count:
            raise UserError("The text changed while it was read. Run this again.")

    def _hash_tokens(self) -> str:
        """Hash this split's text, which other line endings do not change."""
        digest = hashlib.sha256(ascii(self.vocabulary).encode())
        digest.update(self.tokens.data)
        return digest.hexdigest()

    def _check_known(self, text: str) -> None:
        if unknown := sorted(set(text) - set(self.vocabulary or "")):
            raise UserError(
                f"The vocabulary lacks {', '.join(map(repr, unknown[:10]))}. "
                "Use only characters of the training text, or unit=byte."
            )

    def _tokens(self, content: str | bytes) -> Any:
        if self.vocabulary is None or isinstance(content, bytes):
            return numpy.frombuffer(content.encode() if isinstance(content, str) else content, "u1")
        known = _code_points(self.vocabulary)
        numbers = numpy.zeros(known[-1] + 1, numpy.min_scalar_type(self.vocab_size))
        numbers[known] = numpy.arange(len(known))
        return numbers.take(_code_points(content))

    def encode(self, text: str) -> list[int]:
        if self.vocabulary is not None:
            self._check_known(text)
        return list(self._tokens(text).tolist())

    def decode(self, tokens: Iterable[int]) -> str:
        if self.vocabulary is None:
            return bytes(tokens).decode(errors="replace")
        return "".join(self.vocabulary[token] for token in tokens)

    def __len__(self) -> int:
        return (len(self.tokens) - self.context - 1) // self.stride + 1

    def origins(self, indices: Any) -> Origins:
        starts = self._first_token + indices * self.stride
        return stretches_in(self._files, "", starts, starts + self.context, self._count, True)

    def columns(self, indices: Any) -> tuple[torch.Tensor, ...]:
        windows = self.tokens[indices[:, None] * self.stride + numpy.arange(self.context + 1)]
        return tuple(torch.from_numpy(w.astype("i8")) for w in (windows[:, :-1], windows[:, 1:]))


def _read_text(file: Path, encoding: str) -> Iterator[str]:
    """Yield the file's text in pieces, with LF for each CRLF."""
    held = ""
    for piece in decode(read_blocks(file), file, encoding):
        text = held + piece
        held = "\r" if text.endswith("\r") else ""  # the next piece may start with its LF
        yield text.removesuffix(held).replace("\r\n", "\n")
    yield held


class Text(_Windows):
    """`(tokens, next tokens)` windows over text files, joined in order.

    `val` is the last `val_fraction` of the text. A window starts at every token of `train`, and
    windows lie end to end otherwise, unless `stride` says. Characters are read with any BOM and
    CRLF removed; bytes are read as they are. A second file needs the first one's `vocabulary`.
    """

    def __init__(
        self,
        path: FilePath | Annotated[list[FilePath], Field(min_length=1)],
        context: PositiveInt = 64,
        split: Split = "all",
        val_fraction: Fraction = 0.1,
        unit: Literal["char", "byte"] = "char",
        stride: PositiveInt | None = None,
        vocabulary: str | None = None,
        encoding: str = "utf-8",
    ) -> None:
        files = [Path(each) for each in (path if isinstance(path, list) else [path])]
        size = sum(file.stat().st_size for file in files)  # an estimate that needs no reading
        share = {"train": 1 - val_fraction, "val": val_fraction, "all": 1}[split]
        check_fits(int(size * share), "The text", _TOO_LARGE)

        def pieces() -> Any:
            for file in files:
                yield from read_blocks(file) if unit == "byte" else _read_text(file, encoding)

        super().__init__(files, pieces, context, split, val_fraction, stride, vocabulary)

    @staticmethod
    def check_arguments(encoding: str) -> None:
        check_encoding(encoding)

    @staticmethod
    def files_read(path: Path | list[Path] | None) -> dict[str, Any]:
        return {"path": path}

    def hash_values(self) -> str:
        return self._hash_tokens()


class PythonDocs(_Windows):
    """Like `text`, over the English help topics that ship with CPython."""

    def __init__(
        self, context: PositiveInt = 64, split: Split = "all", val_fraction: Fraction = 0.1
    ) -> None:
        from pydoc_data.topics import topics

        # Topics repeat one another, which would put training text into the validation part.
        paragraphs = (
            " ".join(each.split()) for text in topics.values() for each in text.split("\n\n")
        )
        prose = [each for each in dict.fromkeys(paragraphs) if each[-1:] in (".", ":")]
        files = [Path(self.files_read()["topics"])]
        super().__init__(files, lambda: ["\n".join(prose)], context, split, val_fraction)

    @staticmethod
    def files_read() -> dict[str, Any]:
        import pydoc_data.topics

        return {"topics": pydoc_data.topics.__file__}

    def hash_values(self) -> str:
        return self._hash_tokens()

"""Text as windows of characters or bytes, for next-token prediction."""

import codecs
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy
import torch
from pydantic import Field, FilePath, PositiveInt

from regkit import UserError
from regkit.components.datasets.rows import Rows
from regkit.config.bom import encoding_from_bom

Split = Literal["train", "val", "all"]
Fraction = Annotated[float, Field(gt=0, lt=1)]


def _code_points(text: str) -> Any:
    return numpy.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


class _Windows(Rows):
    def __init__(
        self,
        content: str | bytes,
        context: int,
        split: Split,
        val_fraction: float,
        stride: int | None = None,
        vocabulary: str | None = None,
    ) -> None:
        super().__init__()
        self.context = context
        self.stride = stride or (1 if split == "train" else context)
        self.vocabulary: str | None = None
        self.vocab_size = 256
        if isinstance(content, str):
            self.vocabulary = "".join(sorted(set(vocabulary or content)))
            self.vocab_size = len(self.vocabulary)
        tokens = self._tokens(content)
        cut = int(len(tokens) * (1 - val_fraction))
        self.tokens = {"train": tokens[:cut], "val": tokens[cut:], "all": tokens}[split]
        if len(self.tokens) <= context:
            raise UserError(
                f"The '{split}' part of the text has {len(self.tokens)} tokens, and a context of "
                f"{context} needs {context + 1}. Use more text or a shorter context."
            )

    def _tokens(self, content: str | bytes) -> Any:
        if self.vocabulary is None or isinstance(content, bytes):
            return numpy.frombuffer(content.encode() if isinstance(content, str) else content, "u1")
        if unknown := sorted(set(content) - set(self.vocabulary)):
            raise UserError(
                f"The vocabulary lacks {', '.join(map(repr, unknown[:10]))}. "
                "Use only characters of the training text, or unit=byte."
            )
        ids = numpy.searchsorted(_code_points(self.vocabulary), _code_points(content))
        return ids.astype(numpy.min_scalar_type(self.vocab_size))

    def encode(self, text: str) -> list[int]:
        return list(self._tokens(text).tolist())

    def decode(self, tokens: Iterable[int]) -> str:
        if self.vocabulary is None:
            return bytes(tokens).decode(errors="replace")
        return "".join(self.vocabulary[token] for token in tokens)

    def __len__(self) -> int:
        return (len(self.tokens) - self.context - 1) // self.stride + 1

    def columns(self, indices: Any) -> tuple[torch.Tensor, ...]:
        windows = self.tokens[indices[:, None] * self.stride + numpy.arange(self.context + 1)]
        return tuple(torch.from_numpy(w.astype("i8")) for w in (windows[:, :-1], windows[:, 1:]))


def _read_text(file: Path, encoding: str) -> str:
    raw = file.read_bytes()
    if encoding == "utf-8":
        encoding = encoding_from_bom(raw) or encoding
    try:
        return raw.decode(encoding).removeprefix("\ufeff").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"Line {line} of {file} is not {encoding}. Set the dataset's encoding "
            "(cp1252 for most Windows files), or use unit=byte."
        ) from None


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
        content: str | bytes
        if unit == "byte":
            content = b"".join(file.read_bytes() for file in files)
        else:
            content = "".join(_read_text(file, encoding) for file in files)
        super().__init__(content, context, split, val_fraction, stride, vocabulary)

    @staticmethod
    def check_arguments(encoding: str) -> None:
        try:
            codecs.lookup(encoding)
        except LookupError:
            raise ValueError(f"'{encoding}' is no encoding. Try utf-8 or cp1252.") from None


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
        super().__init__("\n".join(prose), context, split, val_fraction)

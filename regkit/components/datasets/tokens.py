"""The `tokens` dataset: shards of token numbers, which are mapped and never read whole."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy
import torch
from pydantic import Field, NonNegativeInt, PositiveInt

from regkit import Location, UserError, require
from regkit.components.datasets import globs
from regkit.components.datasets.origins import Origin, Origins, grouped
from regkit.components.datasets.rows import Rows
from regkit.components.datasets.text import Fraction, Split
from regkit.components.hf.token_store import part_of
from regkit.components.hf.tokenizer import Tokenized, Tokenizer, tokenizer_files

Patterns = Path | Annotated[list[Path], Field(min_length=1)]
DType = Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"]


class _Shard(NamedTuple):
    file: Path
    dtype: str
    offset: int
    size: int
    modified: int
    """The modification time, so that a rewritten file is mapped again."""


@functools.lru_cache(maxsize=128)  # each holds a file descriptor
def _mapped(shard: _Shard) -> Any:
    tokens = numpy.memmap(shard.file, shard.dtype, "r", shard.offset, shard.size)
    start = tokens[:4096] if shard.file.suffix.lower() != ".npy" else tokens[:0]
    if len(start) >= 32 and start[1::2].max() < 4 and start[::2].max() >= 32:
        raise UserError(
            f"In {shard.file} every other {start.dtype.name} is about 0, so its tokens seem to be "
            "wider. Set the dataset's dtype, as to uint32."
        )
    return tokens


def _shard(file: Path, dtype: DType | None, header_bytes: int) -> _Shard:
    stat = file.stat()
    if file.suffix.lower() == ".npy":
        try:
            array = numpy.load(file, mmap_mode="r", allow_pickle=False)
        except (ValueError, EOFError) as error:
            raise UserError(f"{file} is not a whole .npy file: {error}") from None
        if array.ndim != 1 or array.dtype.kind not in "iu" or array.dtype != (dtype or array.dtype):
            wanted = f"a flat array of {dtype or 'integers'}"
            raise UserError(f"{file} holds {array.dtype}{list(array.shape)}, not {wanted}.")
        return _Shard(file, array.dtype.str, array.offset, len(array), stat.st_mtime_ns)
    kind = numpy.dtype(dtype or "uint16").newbyteorder("<")
    size, rest = divmod(stat.st_size - header_bytes, kind.itemsize)
    if rest or size < 0:
        raise UserError(
            f"{file} has {stat.st_size:,} bytes, which is not a whole number of {kind.name} "
            "tokens. Check dtype and header_bytes, and that the file is complete."
        )
    return _Shard(file, kind.str, header_bytes, size, stat.st_mtime_ns)


class Tokens(Rows):
    """`(tokens, next tokens)` windows of `context`, over flat .bin or .npy files of token numbers.

    `path` is a file, a glob or a list of those. A .bin file holds `dtype`, by default uint16 as
    nanoGPT's do, after `header_bytes` (1024 in llm.c's). Windows lie end to end within each file.
    Give `vocab_size`, or the `tokenizer`. `val` is the last `val_fraction` of the windows.
    """

    reads_lazily = True

    def __init__(
        self,
        path: Patterns,
        context: PositiveInt = 1024,
        dtype: DType | None = None,
        vocab_size: PositiveInt | None = None,
        tokenizer: Location | Tokenizer | None = None,
        header_bytes: NonNegativeInt = 0,
        split: Split = "all",
        val_fraction: Fraction = 0.1,
    ) -> None:
        super().__init__()
        self.check_arguments(path, vocab_size, tokenizer)
        self.context, self._text = context, Tokenized(tokenizer, context) if tokenizer else None
        if self._text:
            self.tokenizer = self._text.tokenizer
        self.vocab_size = vocab_size or len(self.tokenizer)
        shards = [_shard(file, dtype, header_bytes) for file in globs.files(path)]
        self._shards = [shard for shard in shards if shard.size > context]
        if not self._shards:
            raise UserError(
                f"No file of {path} has the {context + 1} tokens that a context of {context} needs."
            )
        _mapped(self._shards[0])  # for its check, before the model is built
        self._starts = numpy.cumsum([0, *((each.size - 1) // context for each in self._shards)])
        count = int(self._starts[-1])
        self._windows = range(count)[part_of(count, split, val_fraction, "windows")]

    @staticmethod
    def check_arguments(path: Path | list[Path], vocab_size: int | None, tokenizer: Any) -> None:
        globs.files(path)
        if tokenizer:
            require("transformers", extra="hf", purpose="A tokenizer")
        elif not vocab_size:
            raise ValueError("Give vocab_size or tokenizer, so that the tokens can be checked.")

    @staticmethod
    def files_read(path: Path | list[Path] | None, tokenizer: Any) -> dict[str, Any]:
        return {"path": path and globs.files(path), "tokenizer": tokenizer_files(tokenizer)}

    def encode(self, text: str) -> list[int]:
        return self._with_text().encode(text)

    def decode(self, tokens: Iterable[int]) -> str:
        return self._with_text().decode(tokens)

    def _with_text(self) -> Tokenized:
        if not self._text:
            raise UserError("To turn tokens into text, give the dataset 'tokens' its tokenizer.")
        return self._text

    def __len__(self) -> int:
        return len(self._windows)

    def origins(self, indices: Any) -> Origins:
        numbers, found = indices + self._windows.start, Origins()
        for source, at in grouped(self._starts.searchsorted(numbers, "right") - 1):
            starts = (numbers[at] - self._starts[source]) * self.context
            file = self._shards[source].file
            found.append(Origin(file, "tokens", starts, starts + self.context, True))
        return found

    def columns(self, indices: Any) -> tuple[torch.Tensor, ...]:
        numbers = indices + self._windows.start
        sources = self._starts.searchsorted(numbers, "right") - 1
        starts = (numbers - self._starts[sources]) * self.context
        rows = numpy.empty((len(numbers), self.context + 1), "i8")
        for row, source, start in zip(rows, sources, starts, strict=True):
            row[:] = _mapped(self._shards[source])[start : start + self.context + 1]
        if rows.min() < 0 or rows.max() >= self.vocab_size:
            row, place = numpy.argwhere((rows < 0) | (rows >= self.vocab_size))[0]
            raise UserError(
                f"Token number {starts[row] + place:,} of {self._shards[sources[row]].file} is "
                f"{rows[row, place]}, outside the vocabulary of {self.vocab_size:,}. Check the "
                "dataset's vocab_size or tokenizer, dtype and header_bytes."
            )
        return torch.from_numpy(rows[:, :-1].copy()), torch.from_numpy(rows[:, 1:].copy())

"""Datasets of tokens from text and JSONL files."""

import itertools
import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy
from pydantic import Field, FilePath

from regkit import Location, UserError, suggest
from regkit.components.datasets.decoding import read_lines
from regkit.components.datasets.origins import Origins, stretches_in
from regkit.components.datasets.text import Fraction, Split
from regkit.components.hf.token_store import Piece, TokenStore, part_of, windows
from regkit.components.hf.tokenizer import Tokenized, Tokenizer
from regkit.components.tasks import IGNORED
from regkit.files import checksum_of

Files = FilePath | Annotated[list[FilePath], Field(min_length=1)]
Context = Annotated[int, Field(ge=2)]
TooLong = Literal["refuse", "truncate", "drop"]
_CHARACTERS_AT_A_TIME = 2**20


def records(file: Path, encoding: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each line's object with its place in the file."""
    for number, line in enumerate(read_lines(file, encoding), start=1):
        if line.strip():
            place = f"Line {number} of {file}"
            try:
                record = json.loads(line)
            except ValueError as error:
                raise UserError(f"{place} is not JSON: {error}. Each line is one object.") from None
            yield place, record if isinstance(record, dict) else {}


def texts_in(file: Path, encoding: str, *fields: str) -> Iterator[list[str]]:
    for place, record in records(file, encoding):
        for name in fields:
            if not isinstance(record.get(name), str):
                raise UserError(f"{place} has no text in '{name}'. {suggest(name, record)}")
        yield [record[name] for name in fields]


def short_enough(lengths: Any, context: int, too_long: TooLong, what: str) -> Any:
    """Return the numbers of the samples that are kept."""
    if len(long := numpy.flatnonzero(lengths > context)):
        found = f"{len(long)} of {len(lengths)} {what}, from number {long[0] + 1} on, have over "
        found += f"{context} tokens"
        if too_long == "refuse":
            raise UserError(
                f"{found}. Raise context to {lengths.max()}, or set too_long to truncate or drop."
            )
        outcome = "dropped" if too_long == "drop" else "cut"
        logging.getLogger(__name__).info(f"{found}, and are {outcome}.")
    return numpy.flatnonzero((lengths <= context) | (too_long != "drop"))


def in_batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, size)), [])


class Windows(Tokenized):
    """Windows over documents in a `TokenStore`."""

    store: TokenStore
    spans: Any

    def pieces_of(self, documents: Iterable[str]) -> Iterator[Piece]:
        before, after = self.marks
        for batch in in_batches(documents, 256):
            yield from (([*before, *tokens, *after], True) for tokens in self.encode_all(batch))

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> dict[str, Any]:
        start, stop = self.spans[index]
        return {"input_ids": numpy.array(self.store.tokens[start:stop], "i8")}

    @property
    def lengths(self) -> Any:
        return self.spans[:, 1] - self.spans[:, 0]


class TokenizedText(Windows):
    """Windows of up to `context` tokens from text files, or from `field` in .jsonl files.

    A text file is one document, or with `documents: line` one a line. `pack` joins the documents
    and cuts that into windows. `pad` gives each its own, or several if it is long. `val` is the
    last `val_fraction` of the windows or, when padding, of the documents.
    """

    def __init__(
        self,
        path: Files,
        tokenizer: Location | Tokenizer,
        context: Context = 512,
        packing: Literal["pack", "pad"] = "pack",
        documents: Literal["file", "line"] = "file",
        field: str = "text",
        split: Split = "all",
        val_fraction: Fraction = 0.1,
        encoding: str = "utf-8",
    ) -> None:
        super().__init__(tokenizer, context)
        self.pads_samples = packing == "pad"
        files = path if isinstance(path, list) else [path]
        is_json = [file.suffix.lower() in (".jsonl", ".ndjson", ".json") for file in files]

        def pieces() -> Iterator[Piece]:
            for file, has_records in zip(files, is_json, strict=True):
                if has_records:
                    yield from self.pieces_of(text for (text,) in texts_in(file, encoding, field))
                elif documents == "line":
                    lines = (line.removesuffix("\n") for line in read_lines(file, encoding))
                    yield from self.pieces_of(filter(str.strip, lines))
                else:
                    yield from self._file_in_pieces(file, encoding)

        digests = [checksum_of(file) for file in files]
        self.store = TokenStore(
            [self.identity(), digests, is_json, documents, field, encoding], pieces
        )
        bounds, self._source = self.store.bounds, (files, field if any(is_json) else "")
        if packing == "pad":
            part = part_of(len(bounds) - 1, split, val_fraction, "documents")
            self.spans = windows(bounds[part.start : part.stop + 1], context, packing)
        else:
            spans = windows(bounds, context, packing)
            self.spans = spans[
                part_of(len(spans), split, val_fraction, f"windows of {context} tokens")
            ]

    def origins(self, indices: Any) -> Origins:
        starts, stops = self.spans[indices].T
        return stretches_in(*self._source, starts, stops, len(self.store.tokens), True)

    def _file_in_pieces(self, file: Path, encoding: str) -> Iterator[Piece]:
        """Encode the file in parts. Each starts at a line's first word, so no token is cut."""
        yield self.marks[0], False
        waiting: list[str] = []
        size = 0
        for line in read_lines(file, encoding):
            if size > _CHARACTERS_AT_A_TIME and line[0].isalnum():
                yield self.encode("".join(waiting)), False
                waiting, size = [], 0
            waiting.append(line)
            size += len(line)
        yield self.encode("".join(waiting)) + self.marks[1], True


class Completions(Tokenized):
    """Pairs of `prompt` and `completion` from .jsonl files. Only the completion counts in the loss.

    `template` lays out the prompt, as in `"Q: {prompt}\\nA:"`. A pair of more than `context` tokens
    is refused, unless `too_long` says to cut off its end or to drop it. `val` is the last pairs.
    `unlabelled` files, for predictions, need no completion.
    """

    pads_samples = True

    def __init__(
        self,
        path: Files,
        tokenizer: Location | Tokenizer,
        context: Context = 512,
        prompt: str = "prompt",
        completion: str = "completion",
        template: Annotated[str, Field(pattern=r"\{prompt\}")] = "{prompt}",
        too_long: TooLong = "refuse",
        split: Split = "all",
        val_fraction: Fraction = 0.1,
        encoding: str = "utf-8",
        unlabelled: bool = False,
    ) -> None:
        super().__init__(tokenizer, context)
        files, (before, after) = path if isinstance(path, list) else [path], self.marks
        fields = [prompt] if unlabelled else [prompt, completion]

        def pieces() -> Iterator[Piece]:
            pairs = (pair for file in files for pair in texts_in(file, encoding, *fields))
            for batch in in_batches(pairs, 256):
                prompts = self.encode_all([template.replace("{prompt}", p[0]) for p in batch])
                for first, second in zip(
                    prompts, self.encode_all([pair[-1] for pair in batch]), strict=True
                ):
                    yield before + first, True
                    yield [] if unlabelled else second + after, True

        digests = [checksum_of(file) for file in files]
        self.store = TokenStore([self.identity(), digests, *fields, template, encoding], pieces)
        bounds, self._source = self.store.bounds, (files, prompt)
        self.pairs = numpy.stack([bounds[:-1:2], bounds[1::2], bounds[2::2]], 1)
        lengths = self.pairs[:, 2] - self.pairs[:, 0]
        context = int(lengths.max(initial=0)) if unlabelled else context  # no prompt is cut
        self.pairs = self.pairs[short_enough(lengths, context, too_long, "pairs")]
        self.pairs = self.pairs[part_of(len(self.pairs), split, val_fraction, "pairs")]
        self.lengths = numpy.minimum(self.pairs[:, 2] - self.pairs[:, 0], context)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> dict[str, Any]:
        start, middle, _ = self.pairs[index]
        tokens = numpy.array(self.store.tokens[start : start + self.lengths[index]], "i8")
        return {
            "input_ids": tokens,
            "labels": numpy.where(numpy.arange(len(tokens)) < middle - start, IGNORED, tokens),
        }

    def origins(self, indices: Any) -> Origins:
        bounds = self.store.bounds[::2]
        pairs = bounds.searchsorted(self.pairs[indices, 0])
        return stretches_in(*self._source, pairs, pairs + 1, len(bounds) - 1)

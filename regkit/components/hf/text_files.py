"""Datasets of tokens from text files and files of rows."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy
from pydantic import Field

from regkit import Location, UserError, require
from regkit.components.datasets import globs
from regkit.components.datasets.decoding import read_lines
from regkit.components.datasets.metadata import began_in_old_release
from regkit.components.datasets.origins import Origins, stretches_in
from regkit.components.datasets.text import Fraction, Split
from regkit.components.hf.records import Record, Template, holds_records, read_records
from regkit.components.hf.token_store import (
    Piece,
    TokenStore,
    checked_store,
    in_batches,
    part_of,
    windows,
)
from regkit.components.hf.tokenizer import Tokenized, Tokenizer, tokenizer_files
from regkit.components.tasks import IGNORED
from regkit.files import checksum_of

Files = Path | Annotated[list[Path], Field(min_length=1)]
Context = Annotated[int, Field(ge=2)]
TooLong = Literal["refuse", "truncate", "drop"]
TemplateText = Annotated[str, Field(pattern=r"\{[^{}]+\}")]
_CHARACTERS_AT_A_TIME = 2**20
_MOST_SEARCHED, _MOST_NAMED = 200, 10
_log = logging.getLogger(__name__)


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
        _log.info(f"{found}, and are {outcome}.")
    return numpy.flatnonzero((lengths <= context) | (too_long != "drop"))


def report_unknown_tokens(
    dataset: Tokenized,
    count_by_row: Callable[[int], Any],
    rows: Any,
    records: Iterable[Record],
    target_of: Callable[[Record], str],
) -> None:
    """Warn of targets among `rows` in which the unknown token stands for some of their text."""
    tokenizer = dataset.tokenizer
    unknown = tokenizer.unk_token_id
    if unknown in (None, tokenizer.eos_token_id):  # as in GPT-2, which can write any bytes
        return
    counts = count_by_row(unknown)
    suspects = set(rows[counts[rows] > 0].tolist())
    places: list[str] = []
    words: Counter[str] = Counter()
    for number, record in zip(range(max(suspects, default=-1) + 1), records, strict=False):
        text = target_of(record) if number in suspects else ""
        if text and counts[number] > text.count(tokenizer.unk_token):
            places.append(record.place)
            if len(places) <= _MOST_SEARCHED:
                words.update(re.findall(r"\w+|\S", text.replace(tokenizer.unk_token, " ")))
    lost = [word[:20] for word, _ in words.most_common() if unknown in dataset.encode(word)]
    if lost:
        _log.warning(
            f"{len(places):,} of {len(rows):,} targets have text that the vocabulary cannot write, "
            f"so the model learns {tokenizer.unk_token} for it: "
            f"{', '.join(map(repr, lost[:_MOST_NAMED]))}. {places[0]} is the first. Put what is "
            "missing into the tokenizer's added_tokens, or use another tokenizer."
        )


class FromFiles(Tokenized):
    """A dataset whose `path` is a file, a glob, or a list of those."""

    @staticmethod
    def check_arguments(path: Files) -> None:
        require("transformers", extra="hf", purpose="A tokenizer")
        globs.files(path)

    @staticmethod
    def files_read(path: Any, tokenizer: Any, chat_template: Path | None) -> dict[str, Any]:
        # A dataset that has no argument `chat_template` gets None for it.
        files = tokenizer_files(tokenizer)
        return {
            "path": path and globs.files(path),
            "tokenizer": files,
            "chat_template": chat_template,
        }


class Passage(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    is_first: bool = True
    is_last: bool = True


class Windows(Tokenized):
    """Windows over documents in a `TokenStore`."""

    store: TokenStore
    spans: Any

    def tokenize(self, passages: Sequence[Passage]) -> Iterator[Piece]:
        before, after = self.marks
        encoded = self.encode_all([each.text for each in passages])
        for each, tokens in zip(passages, encoded, strict=True):
            yield before * each.is_first + tokens + after * each.is_last, each.is_last

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> dict[str, Any]:
        start, stop = self.spans[index]
        return {"input_ids": numpy.array(self.store.tokens[start:stop], "i8")}

    @property
    def lengths(self) -> Any:
        return self.spans[:, 1] - self.spans[:, 0]


class TokenizedText(Windows, FromFiles):
    """Windows of up to `context` tokens from text files, or from `field` in files of rows.

    Files of rows are .jsonl, .json or Parquet, and all but Parquet may be gzipped. Any other file
    is plain text. A text file is one document, or with `documents: line` one a line. `pack` joins
    the documents and cuts that into windows. `pad` gives each its own, or several if it is long.
    `val` is the last `val_fraction` of the windows or, when padding, of the documents.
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
        files = globs.files(path)
        have_rows = list(map(holds_records, files))

        def batches() -> Iterator[list[Passage]]:
            for file, has_rows in zip(files, have_rows, strict=True):
                if has_rows:
                    records = read_records([file], encoding)
                    yield from in_batches(Passage(each.text(field)) for each in records)
                elif documents == "line":
                    lines = (line.removesuffix("\n") for line in read_lines(file, encoding))
                    yield from in_batches(map(Passage, filter(str.strip, lines)))
                else:
                    yield from ([each] for each in _passages_of(file, encoding))

        digests = [checksum_of(file) for file in files]
        identity = [self.identity(), digests, have_rows, documents, field, encoding]
        self.store = TokenStore(identity, batches(), self.tokenize)
        bounds, self._source = self.store.bounds, (files, field if any(have_rows) else "")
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


def _passages_of(file: Path, encoding: str) -> Iterator[Passage]:
    """Yield the file in parts. Each starts at a line's first word, so no token is cut."""
    waiting: list[str] = []
    size, is_first = 0, True
    for line in read_lines(file, encoding):
        if size > _CHARACTERS_AT_A_TIME and line[0].isalnum():
            yield Passage("".join(waiting), is_first, is_last=False)
            waiting, size, is_first = [], 0, False
        waiting.append(line)
        size += len(line)
    yield Passage("".join(waiting), is_first)


class Completions(FromFiles):
    """Pairs of `prompt` and `completion`. Only the completion counts in the loss.

    A file is JSON Lines, a JSON array or Parquet, and JSON may be gzipped. `prompt` and
    `completion` name the row's fields. `template` lays out the prompt from any fields of the row,
    as in `"Q: {prompt} {input}\\nA:"`. Braces that hold no name stay as they are. A pair of more
    than `context` tokens is refused, unless `too_long` says to cut off its end or to drop it. `val`
    is the last pairs. `unlabelled` files, for predictions, need no completion.
    """

    pads_samples = True

    def __init__(
        self,
        path: Files,
        tokenizer: Location | Tokenizer,
        context: Context = 512,
        prompt: str = "prompt",
        completion: str = "completion",
        template: TemplateText = "{prompt}",
        too_long: TooLong = "refuse",
        split: Split = "all",
        val_fraction: Fraction = 0.1,
        encoding: str = "utf-8",
        unlabelled: bool = False,
    ) -> None:
        super().__init__(tokenizer, context)
        files, (before, after) = globs.files(path), self.marks
        layout = Template(template, "prompt", prompt, completion)
        is_old = began_in_old_release()  # which added BOS and EOS even to a text that had them

        def tokenize(is_strict: bool, records: Sequence[Record]) -> Iterator[Piece]:
            prompts = self.encode_all([layout.fill(each, is_strict) for each in records])
            answers = self.encode_all(["" if unlabelled else r.text(completion) for r in records])
            for first, second in zip(prompts, answers, strict=True):
                has_start = not is_old and first[: len(before)] == before
                has_end = not is_old and self.ends_with(second, after)
                yield before * (not has_start) + first, True
                yield [] if unlabelled else second + after * (not has_end), True

        digests = [checksum_of(file) for file in files]
        identity = ["completions", self.identity(), digests, layout, encoding, unlabelled, is_old]
        self.store = checked_store(
            identity, lambda: in_batches(read_records(files, encoding)), tokenize
        )
        bounds, self._source = self.store.bounds, (files, prompt)
        self.pairs = numpy.stack([bounds[:-1:2], bounds[1::2], bounds[2::2]], 1)
        lengths = self.pairs[:, 2] - self.pairs[:, 0]
        context = int(lengths.max(initial=0)) if unlabelled else context  # no prompt is cut
        kept = short_enough(lengths, context, too_long, "pairs")
        kept = kept[part_of(len(kept), split, val_fraction, "pairs")]
        is_idle = self.pairs[kept, 1] - self.pairs[kept, 0] >= context
        if is_idle.any() and not (unlabelled or is_old):
            _log.warning(f"{is_idle.sum()} are cut before their completion, and are dropped.")
            kept = kept[~is_idle]
        self.pairs, self.lengths = self.pairs[kept], numpy.minimum(lengths[kept], context)
        report_unknown_tokens(
            self,
            lambda token: self.store.count_by_document(token)[1::2],
            kept,
            read_records(files, encoding),
            lambda record: record.text(completion),
        )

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

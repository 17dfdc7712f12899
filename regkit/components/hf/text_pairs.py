"""The `text-pairs` dataset, for encoder-decoders."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy

from regkit import Location
from regkit.components.datasets import globs
from regkit.components.datasets.metadata import began_in_old_release
from regkit.components.datasets.origins import Origins, stretches_in
from regkit.components.datasets.text import Fraction, Split
from regkit.components.hf.generation import REFERENCES
from regkit.components.hf.records import Record, Template, read_records
from regkit.components.hf.text_files import (
    Context,
    Files,
    FromFiles,
    TemplateText,
    TooLong,
    report_unknown_tokens,
    short_enough,
)
from regkit.components.hf.token_store import Piece, checked_store, in_batches, part_of
from regkit.components.hf.tokenizer import Tokenizer
from regkit.files import checksum_of

# The store has four documents a pair. The texts are there as bytes, since a tokenizer may lose
# characters, and metrics have to see the target as it was written.
_SOURCE, _TARGET, _SOURCE_TEXT, _TARGET_TEXT = range(4)


class TextPairs(FromFiles):
    """Pairs of `source` and `target`, for the task `seq2seq`.

    A file is JSON Lines, a JSON array or Parquet, and JSON may be gzipped. `source` and `target`
    name the row's fields. `template` lays out the source from any fields of the row, as in
    `"summarize: {source}"`. Braces that hold no name stay as they are. A side of more than
    `context` tokens is refused, unless `too_long` says to cut it or to drop the pair. `val` is the
    last pairs. `unlabelled` files, for predictions, need no target.
    """

    pads_samples = True

    def __init__(
        self,
        path: Files,
        tokenizer: Location | Tokenizer,
        context: Context = 512,
        source: str = "source",
        target: str = "target",
        template: TemplateText = "{source}",
        too_long: TooLong = "refuse",
        split: Split = "all",
        val_fraction: Fraction = 0.1,
        encoding: str = "utf-8",
        unlabelled: bool = False,
    ) -> None:
        super().__init__(tokenizer, context)
        files = globs.files(path)
        layout = Template(template, "source", source, target)
        self._files, self._source = files, source
        is_old, end = began_in_old_release(), self.marks[1]

        def with_one_end(tokens: list[int]) -> list[int]:
            """Drop the end tokens that the tokenizer has added to a text that already had them."""
            text = tokens[: -len(end)]
            is_doubled = tokens[-len(end) :] == end and self.ends_with(text, end)
            return text if is_doubled and not is_old else tokens

        def tokenize(is_strict: bool, records: Sequence[Record]) -> Iterator[Piece]:
            laid_out = [layout.fill(each, is_strict) for each in records]
            sources = (
                [each.text(source) for each in records] if "{source}" in template else laid_out
            )
            targets = ["" if unlabelled else each.text(target) for each in records]
            for documents in zip(
                map(with_one_end, self.tokenizer(laid_out, verbose=False)["input_ids"]),
                map(with_one_end, self.tokenizer(text_target=targets, verbose=False)["input_ids"]),
                *([list(text.encode()) for text in side] for side in (sources, targets)),
                strict=True,
            ):
                yield from ((each, True) for each in documents)

        digests = [checksum_of(file) for file in files]
        identity = ["text-pairs", self.identity(), digests, layout, encoding, unlabelled, is_old]
        self.store = checked_store(
            identity, lambda: in_batches(read_records(files, encoding)), tokenize
        )
        lengths = numpy.diff(self.store.bounds).reshape(-1, 4)
        kept = short_enough(lengths[:, : _TARGET + 1].max(1), context, too_long, "pairs")
        self.pairs = kept[part_of(len(kept), split, val_fraction, "pairs")]
        self.lengths = numpy.minimum(lengths[self.pairs, _SOURCE], context)
        report_unknown_tokens(
            self,
            lambda token: self.store.count_by_document(token)[_TARGET::4],
            self.pairs,
            read_records(files, encoding),
            lambda record: record.text(target),
        )

    def __len__(self) -> int:
        return len(self.pairs)

    def _tokens(self, index: int, which: int) -> Any:
        tokens = self.store.document(4 * self.pairs[index] + which)
        if len(tokens) <= self.context:
            return tokens
        ending = len(tokens) - len(self.marks[1])  # the end stays, as in the tokenizer's truncation
        return numpy.delete(tokens, slice(ending - (len(tokens) - self.context), ending))

    def _text(self, index: int, which: int) -> str:
        return bytes(self.store.document(4 * self.pairs[index] + which).astype("u1")).decode()

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {
            "input_ids": self._tokens(index, _SOURCE),
            "labels": self._tokens(index, _TARGET),
            REFERENCES: self._text(index, _TARGET_TEXT),
        }

    def collate(self, samples: Sequence[dict[str, Any]]) -> dict[str, Any]:
        return super().collate(samples) | {REFERENCES: [each[REFERENCES] for each in samples]}

    def id_columns(self, indices: Sequence[int]) -> dict[str, list[str]]:
        return {self._source: [self._text(index, _SOURCE_TEXT) for index in indices]}

    def origins(self, indices: Any) -> Origins:
        pairs, count = self.pairs[indices], len(self.store.bounds) // 4
        return stretches_in(self._files, self._source, pairs, pairs + 1, count)

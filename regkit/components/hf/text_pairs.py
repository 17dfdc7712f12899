"""The `text-pairs` dataset, for encoder-decoders."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy
from pydantic import Field

from regkit import Location
from regkit.components.datasets.origins import Origins, stretches_in
from regkit.components.datasets.text import Fraction, Split
from regkit.components.hf.generation import REFERENCES
from regkit.components.hf.text_files import (
    Context,
    Files,
    TooLong,
    in_batches,
    short_enough,
    texts_in,
)
from regkit.components.hf.token_store import Piece, TokenStore, part_of
from regkit.components.hf.tokenizer import Tokenized, Tokenizer
from regkit.files import checksum_of

# The store has four documents a pair. The texts are there as bytes, since a tokenizer may lose
# characters, and metrics have to see the target as it was written.
_SOURCE, _TARGET, _SOURCE_TEXT, _TARGET_TEXT = range(4)


class TextPairs(Tokenized):
    """Pairs of `source` and `target` from .jsonl files, for the task `seq2seq`.

    `template` lays out the source, as in `"summarize: {source}"`. A side of more than `context`
    tokens is refused, unless `too_long` says to cut it or to drop the pair. `val` is the last
    pairs. `unlabelled` files, for predictions, need no target.
    """

    pads_samples = True

    def __init__(
        self,
        path: Files,
        tokenizer: Location | Tokenizer,
        context: Context = 512,
        source: str = "source",
        target: str = "target",
        template: Annotated[str, Field(pattern=r"\{source\}")] = "{source}",
        too_long: TooLong = "refuse",
        split: Split = "all",
        val_fraction: Fraction = 0.1,
        encoding: str = "utf-8",
        unlabelled: bool = False,
    ) -> None:
        super().__init__(tokenizer, context)
        files = path if isinstance(path, list) else [path]
        fields, self._source = [source] if unlabelled else [source, target], source

        def pieces() -> Iterator[Piece]:
            pairs = (pair for file in files for pair in texts_in(file, encoding, *fields))
            for batch in in_batches(pairs, 256):
                sources = [pair[0] for pair in batch]
                targets = ["" if unlabelled else pair[1] for pair in batch]
                laid_out = [template.replace("{source}", text) for text in sources]
                for documents in zip(
                    self.tokenizer(laid_out, verbose=False)["input_ids"],
                    self.tokenizer(text_target=targets, verbose=False)["input_ids"],
                    *([list(text.encode()) for text in side] for side in (sources, targets)),
                    strict=True,
                ):
                    yield from ((each, True) for each in documents)

        digests = [checksum_of(file) for file in files]
        identity = ["text-pairs", self.identity(), digests, fields, template, encoding]
        self.store, self._files = TokenStore(identity, pieces), files
        lengths = numpy.diff(self.store.bounds).reshape(-1, 4)
        kept = short_enough(lengths[:, : _TARGET + 1].max(1), context, too_long, "pairs")
        self.pairs = kept[part_of(len(kept), split, val_fraction, "pairs")]
        self.lengths = numpy.minimum(lengths[self.pairs, _SOURCE], context)

    def __len__(self) -> int:
        return len(self.pairs)

    def _tokens(self, index: int, which: int) -> Any:
        tokens = self.store.document(4 * self.pairs[index] + which)
        if len(tokens) <= self.context:
            return tokens
        ending = len(tokens) - len(self.marks[1])  # which stays, as when the tokenizer cuts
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

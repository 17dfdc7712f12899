"""The `chat` dataset."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy
from pydantic import FilePath

from regkit import Location, UserError
from regkit.components.datasets import globs
from regkit.components.datasets.origins import Origins, stretches_in
from regkit.components.datasets.text import Fraction, Split
from regkit.components.hf.conversations import ConversationReader, TrainOn
from regkit.components.hf.packed_rows import pack
from regkit.components.hf.records import Record, read_records
from regkit.components.hf.text_files import (
    Context,
    Files,
    FromFiles,
    TooLong,
    report_unknown_tokens,
    short_enough,
)
from regkit.components.hf.token_store import Piece, checked_store, in_batches, part_of
from regkit.components.hf.tokenizer import Tokenizer
from regkit.components.hf.turns import ChatTemplate
from regkit.components.tasks import IGNORED
from regkit.files import checksum_of

_log = logging.getLogger(__name__)


@contextmanager
def _errors_at(place: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise type(error)(f"{place}: {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(
            f"{place} does not fit the template ({type(error).__name__}: {error}). "
            "It needs a prompt. Tools and calls need names, and JSON as arguments."
        ) from None


class Chat(FromFiles):
    """Conversations with `messages`, and perhaps `system` and `tools`, for `causal-lm`.

    A file is JSON Lines, a JSON array or Parquet, in the form of transformers, OpenAI or ShareGPT.
    `field` is the key of the messages, and a row without it may have `conversations`. The messages
    go through the tokenizer's chat template, or the Jinja file `chat_template`, with
    `template_options` as its variables. A row's `chat_template_kwargs` override those. The export
    has `chat_template` too.

    The loss is on each turn of the `assistant` with its end, on the `last` one, or on `all` tokens.
    `packing` fills each row with conversations that do not attend to each other. One of more than
    `context` tokens is refused, unless `too_long` says to cut off its end or to drop it. One that
    is cut before any learned token is dropped. `val` is the last conversations. `unlabelled` ones
    are prompts, for predictions. A message's key that nothing reads is refused, unless it is in
    `ignore_keys`.
    """

    pads_samples = True

    def __init__(
        self,
        path: Files,
        tokenizer: Location | Tokenizer,
        context: Context = 2048,
        train_on: TrainOn = "assistant",
        packing: bool = False,
        field: str = "messages",
        chat_template: FilePath | None = None,
        template_options: dict[str, Any] | None = None,
        too_long: TooLong = "refuse",
        split: Split = "all",
        val_fraction: Fraction = 0.1,
        encoding: str = "utf-8",
        unlabelled: bool = False,
        ignore_keys: list[str] | None = None,
    ) -> None:
        super().__init__(tokenizer, context)
        if chat_template:  # on the tokenizer, so that the export has it
            self.tokenizer.chat_template = chat_template.read_text("utf-8-sig")
        if not self.tokenizer.chat_template:
            raise UserError(
                f"The tokenizer {self.tokenizer.name_or_path} has no chat template. Use an "
                "instruction-tuned model's, or set the dataset's chat_template to a Jinja file."
            )
        files = globs.files(path)
        chat = ChatTemplate(self.tokenizer, template_options or {}, train_on)

        reader = ConversationReader(
            field, tuple(ignore_keys or ()), None if unlabelled else train_on
        )

        def tokenize(is_strict: bool, records: Sequence[Record]) -> Iterator[Piece]:
            """Yield each conversation's tokens. A token outside the loss is stored as `~token`."""
            prompts, rendered = [], []
            for place, fields in records:
                with _errors_at(place):
                    talk = chat.fit_arguments(reader.read(fields, is_strict))
                    if is_strict:
                        chat.check_keys_are_used(talk)
                    if unlabelled:
                        prompts.append(chat.prompt(talk))
                    else:
                        rendered.append(chat.render(talk, is_strict))
            if unlabelled:
                yield from ((~numpy.array(each, "i4"), True) for each in self.encode_all(prompts))
                return
            encodings = chat.encode_all(rendered)
            for record, each, encoding in zip(records, rendered, encodings, strict=True):
                with _errors_at(record.place):
                    tokens, is_learned = chat.tokenize(each, encoding)
                tokens = numpy.array(tokens, "i4")
                yield numpy.where(is_learned, tokens, ~tokens), True

        digests = [checksum_of(file) for file in files]
        reading = template_options, reader, chat.is_old_run
        identity = ["chat", self.identity(), digests, reading, encoding]
        self.store = checked_store(
            identity, lambda: in_batches(read_records(files, encoding)), tokenize
        )
        self._source = files, field
        lengths = numpy.diff(self.store.bounds)
        self._longest = int(lengths.max(initial=0)) if unlabelled else context  # no prompt is cut
        kept = short_enough(lengths, self._longest, too_long, "conversations")
        cut = kept[lengths[kept] > self._longest]
        if idle := [n for n in cut if self.store.document(n)[:context].max() < 0]:
            _log.warning(f"{len(idle)} are cut before any token that is learned, and are dropped.")
            kept = numpy.setdiff1d(kept, idle)
        kept = kept[part_of(len(kept), split, val_fraction, "conversations")]
        report_unknown_tokens(
            self,
            self.store.count_by_document,
            kept,
            read_records(files, encoding),
            lambda record: reader.read(record.fields, False).learned_text(train_on),
        )
        lengths = numpy.minimum(lengths, self._longest)
        self.is_packed = packing and not unlabelled
        if not self.is_packed or not len(kept):
            self.conversations, self.row_starts = kept, numpy.arange(len(kept) + 1)
            self.lengths = lengths[kept]
            return
        rows = pack(lengths[kept].tolist(), context)
        self.conversations = kept[numpy.concatenate(rows)]
        self.row_starts = numpy.cumsum([0, *map(len, rows)])
        self.lengths = numpy.add.reduceat(lengths[self.conversations], self.row_starts[:-1])
        _log.info(
            f"{len(kept):,} conversations fill {len(rows):,} rows of {context:,} tokens to "
            f"{self.lengths.mean() / context:.0%}."
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        numbers = self.conversations[self.row_starts[index] : self.row_starts[index + 1]]
        documents = [self.store.document(number)[: self._longest] for number in numbers]
        stored = numpy.concatenate(documents)
        sample = {
            "input_ids": numpy.where(stored < 0, ~stored, stored),
            "labels": numpy.where(stored < 0, IGNORED, stored),
        }
        if self.is_packed:
            sample["position_ids"] = numpy.concatenate([numpy.arange(len(d)) for d in documents])
            sample["labels"][sample["position_ids"] == 0] = IGNORED  # a document's first token
        return sample

    def id_columns(self, indices: Sequence[int]) -> dict[str, Any]:
        return {"conversation": self.conversations[self.row_starts[list(indices)]] + 1}

    def origins(self, indices: Any) -> Origins:
        is_chosen = numpy.bincount(indices, minlength=len(self)) > 0
        numbers = self.conversations[is_chosen.repeat(numpy.diff(self.row_starts))]
        return stretches_in(*self._source, numbers, numbers + 1, len(self.store.bounds) - 1)

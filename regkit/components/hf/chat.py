"""The `chat` dataset."""

import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
from pydantic import FilePath

from regkit import Location, UserError
from regkit.components.datasets.origins import Origins, stretches_in
from regkit.components.datasets.text import Fraction, Split
from regkit.components.hf.packed_rows import pack
from regkit.components.hf.text_files import Context, Files, TooLong, records, short_enough
from regkit.components.hf.token_store import Piece, TokenStore, part_of
from regkit.components.hf.tokenizer import Tokenized, Tokenizer
from regkit.components.hf.turns import ChatTemplate, TrainOn, messages_in
from regkit.components.tasks import IGNORED
from regkit.files import checksum_of

_log = logging.getLogger(__name__)


class Chat(Tokenized):
    """Conversations from .jsonl files with `messages`, and perhaps `tools`, for `causal-lm`.

    They go through the tokenizer's chat template, or the Jinja file `chat_template`, with
    `template_options` as its variables. The loss is on each turn of the `assistant` with its end,
    on the `last` one, or on `all` tokens. `packing` fills each row with conversations that do not
    attend to each other. One of more than `context` tokens is refused, unless `too_long` says to
    cut off its end or to drop it. `val` is the last conversations. `unlabelled` ones are prompts,
    for predictions.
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
    ) -> None:
        super().__init__(tokenizer, context)
        if chat_template:  # on the tokenizer, so that the export has it
            self.tokenizer.chat_template = chat_template.read_text("utf-8-sig")
        if not self.tokenizer.chat_template:
            raise UserError(
                f"The tokenizer {self.tokenizer.name_or_path} has no chat template. Use an "
                "instruction-tuned model's, or set the dataset's chat_template to a Jinja file."
            )
        files = path if isinstance(path, list) else [path]
        chat = ChatTemplate(self.tokenizer, template_options or {})

        def stored(record: dict[str, Any]) -> Any:
            """A token that is not learned has its bits flipped, and so is negative."""
            messages, tools = messages_in(record, field), record.get("tools") or None
            tools = json.loads(tools) if isinstance(tools, str) else tools
            if unlabelled:
                return numpy.invert(chat.prompt(messages, tools))
            tokens, is_learned = chat.tokenize(messages, tools, train_on)
            return numpy.where(is_learned, tokens, numpy.invert(tokens))

        def pieces() -> Iterator[Piece]:
            for place, record in (each for file in files for each in records(file, encoding)):
                try:
                    yield stored(record), True
                except UserError as error:
                    raise UserError(f"{place}: {error}") from None
                except (ValueError, TypeError, KeyError, AttributeError) as error:
                    raise UserError(
                        f"{place} does not fit the template ({type(error).__name__}: {error}). "
                        "It needs a prompt. Tools and calls need names, and JSON as arguments."
                    ) from None

        special = self.tokenizer.special_tokens_map
        recipe = self.tokenizer.chat_template, special, template_options, train_on
        digests = [checksum_of(file) for file in files]
        identity = [self.identity(), digests, recipe, field, encoding, unlabelled]
        self.store, self._source = TokenStore(identity, pieces), (files, field)
        lengths = numpy.diff(self.store.bounds)
        self._longest = int(lengths.max(initial=0)) if unlabelled else context  # no prompt is cut
        kept = short_enough(lengths, self._longest, too_long, "conversations")
        cut = kept[lengths[kept] > self._longest]
        if idle := [n for n in cut if self.store.document(n)[:context].max() < 0]:
            _log.warning(f"{len(idle)} are cut before any token that is learned, and are dropped.")
            kept = numpy.setdiff1d(kept, idle)
        kept = kept[part_of(len(kept), split, val_fraction, "conversations")]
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
            sample["labels"][sample["position_ids"] == 0] = IGNORED  # nothing of its own precedes
        return sample

    def id_columns(self, indices: Sequence[int]) -> dict[str, Any]:
        return {"conversation": self.conversations[self.row_starts[list(indices)]] + 1}

    def origins(self, indices: Any) -> Origins:
        is_chosen = numpy.bincount(indices, minlength=len(self)) > 0
        numbers = self.conversations[is_chosen.repeat(numpy.diff(self.row_starts))]
        return stretches_in(*self._source, numbers, numbers + 1, len(self.store.bounds) - 1)

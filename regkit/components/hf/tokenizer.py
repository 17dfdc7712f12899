"""A tokenizer as a config declares it."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy
import torch
from pydantic import PositiveInt

from regkit import Location, UserError
from regkit.components.datasets.encoding import hash_tokens
from regkit.components.datasets.metadata import first_metadata
from regkit.components.hf.model import explained, padded_by_regkit, padding_of
from regkit.components.hf.packed_rows import collate_packed
from regkit.components.hf.targets import describe_uneven_floats
from regkit.components.tasks import IGNORED

Role = Literal["bos", "eos", "pad", "unk", "sep", "cls", "mask"]
_FILE_PATTERNS = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "tekken.json"),
    *("tokenizer.model*", "spiece.model", "spm.model", "sentencepiece*.model"),
    *("*.spm", "*.tiktoken", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)
_LOCATION_KEYS = re.compile(r"is_local|local_files_only|name_or_path|.*_file")
"""Matches the settings that differ between copies of one tokenizer, or when the hub is offline."""


def tokenizer_files(source: object) -> list[Path]:
    """List the tokenizer's own files, if `source` is a local folder. It may hold weights too."""
    if not (isinstance(source, str) and os.path.isabs(source)):
        return []
    return [file for pattern in _FILE_PATTERNS for file in sorted(Path(source).glob(pattern))]


@dataclass
class Token:
    """The options are those of `tokenizers.AddedToken`."""

    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


@dataclass
class Tokenizer:
    """`pad_to` fills the vocabulary with unused tokens, up to a size or to the source model's."""

    source: Location
    added_tokens: list[str | Token] = field(default_factory=list)
    special_tokens: dict[Role, str | Token] = field(default_factory=dict)
    pad_to: PositiveInt | Literal["model"] | None = None
    revision: str | None = None

    named_by = "source"

    @staticmethod
    def files_read(source: str | None) -> dict[str, Any]:
        return {"source": tokenizer_files(source)}

    def load(self) -> Any:
        import transformers

        def as_added(token: str | Token, **changes: bool) -> Any:
            options: Any = (
                dataclasses.asdict(Token(token) if isinstance(token, str) else token) | changes
            )
            return transformers.AddedToken(options.pop("content"), **options)

        with explained(self.source):
            made = transformers.AutoTokenizer.from_pretrained(self.source, revision=self.revision)
            size = self.pad_to
            if size == "model":
                config = transformers.AutoConfig.from_pretrained(
                    self.source, revision=self.revision
                )
                size = config.get_text_config().vocab_size
        special = {f"{r}_token": as_added(t, special=True) for r, t in self.special_tokens.items()}
        added = [as_added(token) for token in self.added_tokens]
        made.add_special_tokens(special)
        made.add_tokens(added)
        for token in (*special.values(), *added):
            _check_stays_whole(made, token)
        if size is not None:
            if self.pad_to != "model" and len(made) > size:
                raise UserError(f"pad_to is {size}, and the vocabulary already has {len(made)}.")
            unused = [f"<|unused-{number}|>" for number in range(len(made), size)]
            made.add_tokens(unused, special_tokens=True)
        return made


def _check_stays_whole(tokenizer: Any, token: Any) -> None:
    number = tokenizer.get_added_vocab().get(token.content)
    for text in (token.content, f"a {token.content} b"):
        ids = tokenizer.encode(text, add_special_tokens=False)
        if number is None or ids.count(number) < 1 or (text == token.content and len(ids) > 1):
            raise UserError(
                f"The added token {token.content!r} does not stay one token: {text!r} becomes "
                f"{tokenizer.convert_ids_to_tokens(ids)}. Change it, or its lstrip, rstrip or "
                "normalized."
            )


def _agree_with_run(source: str, tokenizer: Any) -> None:
    digest = hash_tokens(tokenizer)
    own = {"source": source, "size": len(tokenizer), "sha256": digest}
    saved, is_earlier = first_metadata("vocabulary.json", own)
    if saved["sha256"] != digest:
        whose = "this run so far" if is_earlier else "the first dataset"
        raise UserError(
            f"The tokenizer {source} ({own['size']:,} tokens) numbers its tokens differently from "
            f"that of {whose}, {saved['source']} ({saved['size']:,} tokens). Give all datasets "
            "the same one, as with tokenizer: ${data.train.tokenizer}."
        )


def _stacked_floats(rows: list[Any]) -> torch.Tensor:
    if len(lengths := set(map(len, rows))) > 1:
        raise UserError(describe_uneven_floats("labels", lengths))
    return torch.from_numpy(numpy.array(rows, "f4"))


class Tokenized:
    """The base of tokenized datasets. Samples have `input_ids`, and perhaps `labels`."""

    def __init__(self, tokenizer: Tokenizer | str, context: int) -> None:
        spec = Tokenizer(Location(tokenizer)) if isinstance(tokenizer, str) else tokenizer
        self.tokenizer, self.context = spec.load(), context
        self.vocab_size = len(self.tokenizer)
        padded_by_regkit.add(self.tokenizer)
        _agree_with_run(spec.source, self.tokenizer)

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        return list(
            self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
        )

    def decode(self, tokens: Iterable[int]) -> str:
        return str(self.tokenizer.decode(list(tokens)))

    @functools.cached_property
    def marks(self) -> tuple[list[int], list[int]]:
        """The tokens before and after a document: the tokenizer's own, and at least an EOS."""
        bare, marked = self.encode("a"), self.tokenizer.encode("a")
        start = next(at for at in range(len(marked)) if marked[at : at + len(bare)] == bare)
        end = self.tokenizer.eos_token_id
        return marked[:start], marked[start + len(bare) :] or ([] if end is None else [end])

    def ends_with(self, tokens: list[int], end: list[int]) -> bool:
        """Return whether `tokens` have `end`, and after it at most a little white space."""
        for stop in range(len(tokens), max(0, len(tokens) - 4), -1):
            if end and tokens[max(0, stop - len(end)) : stop] == end:
                return not self.decode(tokens[stop:]).strip()
        return False

    def identity(self) -> str:
        """Hash all that the tokenizer would save, and the versions of the code that runs it."""
        versions = list(map(importlib.metadata.version, ("transformers", "tokenizers")))
        digest = hashlib.sha256(f"{versions}{self.marks}".encode())
        with tempfile.TemporaryDirectory() as folder:
            self.tokenizer.save_pretrained(folder)
            for file in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
                content = file.read_bytes()
                if file.name == "tokenizer_config.json":
                    settings = json.loads(content).items()
                    content = repr(
                        [s for s in settings if not _LOCATION_KEYS.fullmatch(s[0])]
                    ).encode()
                digest.update(file.name.encode() + content)
        return digest.hexdigest()

    def collate(self, samples: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Pad the samples on the right, to the longest. Padding is masked and has no label."""
        if any("position_ids" in sample for sample in samples):
            return collate_packed(samples, padding_of(self.tokenizer))

        def padded(rows: list[Any], filler: int) -> torch.Tensor:
            tensors = [torch.as_tensor(row, dtype=torch.int64) for row in rows]
            return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler)

        tokens = [sample["input_ids"] for sample in samples]
        labels = [sample.get("labels", sample["input_ids"]) for sample in samples]
        batch = {
            "input_ids": padded(tokens, padding_of(self.tokenizer)),
            "attention_mask": padded([[1] * len(row) for row in tokens], 0),
        }
        if not hasattr(labels[0], "__len__"):
            batch["labels"] = torch.tensor(labels)
        elif any(len(row) and numpy.asarray(row).dtype.kind == "f" for row in labels):
            batch["labels"] = _stacked_floats(labels)
        else:
            batch["labels"] = padded(labels, IGNORED)
        if any("token_type_ids" in sample for sample in samples):
            types = [each.get("token_type_ids", [0] * len(each["input_ids"])) for each in samples]
            batch["token_type_ids"] = padded(types, self.tokenizer.pad_token_type_id)
        return batch

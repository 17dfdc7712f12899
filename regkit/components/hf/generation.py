"""Text from transformers' `generate`, for predictions and for metrics on text."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from regkit import UserError, require, suggest
from regkit.components.hf.model import padding_of
from regkit.components.hf.packed_rows import is_packed
from regkit.components.tasks import IGNORED

REFERENCES = "reference_texts"
"""In a batch, the targets as text. They are for metrics, and not for the model."""
_NEW_TOKENS = 128  # transformers' own default of 20 would cut most answers short
_COUNT_PADDING = {
    **dict.fromkeys(["min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["repetition_penalty", "encoder_repetition_penalty"], 1),
}
"""The options that take padding for a part of the prompt, each with the value that turns it off."""


class Generation:
    def __init__(self, options: Mapping[str, Any] | None, tokenizer: Any) -> None:
        self._options, self.tokenizer = dict(options or {}), tokenizer
        if "max_length" not in self._options:
            self._options.setdefault("max_new_tokens", _NEW_TOKENS)

    @staticmethod
    def check_arguments(generate: Mapping[str, Any] | None) -> None:
        if not generate:
            return
        require("transformers", extra="hf", purpose="generate")
        from transformers import GenerationConfig

        known = [name for name in vars(GenerationConfig()) if not name.startswith("_")]
        for name in generate.keys() - known:
            raise ValueError(f"generate has no option '{name}'. {suggest(name, known)}")
        if generate.get("num_return_sequences", 1) != 1 or generate.get("return_dict_in_generate"):
            raise ValueError("generate gives one text a sample. Remove the option for more.")

    def answer(self, model: Any, batch: Mapping[str, Any]) -> list[str]:
        """Return the text that an encoder-decoder generates for each input."""
        inputs = {name: each for name, each in batch.items() if name != "labels"}
        inputs.pop("decoder_input_ids", None)  # the target again
        if "attention_mask" not in inputs or not self._counts_padding(model, "encoder_"):
            return self.decode(self._generate(model, inputs))
        rows = zip(inputs["input_ids"], inputs["attention_mask"].bool(), strict=True)
        return _by_length(
            [row[mask] for row, mask in rows],
            lambda alike: self.decode(self._generate(model, {"input_ids": torch.stack(alike)})),
        )

    def continue_prompts(self, model: Any, batch: Mapping[str, Any]) -> list[str]:
        """Generate text from each prompt, which is all before a sample's last run of labels."""
        if is_packed(batch):
            raise UserError("A packed row has several prompts. Set the dataset's packing=false.")
        if not hasattr(model, "generate"):
            raise UserError(f"{type(model).__name__} has no generate method to predict text with.")
        tokens, prompts = batch["input_ids"], []
        masks = batch.get("attention_mask", torch.ones_like(tokens)).bool()
        for row, mask, labels in zip(tokens, masks, batch["labels"], strict=True):
            is_label = labels[mask] != IGNORED
            starts = (is_label[1:] & ~is_label[:-1]).nonzero()
            prompts.append(row[mask][: int(starts[-1]) + 1 if len(starts) else None])
        settings, longest = self._settings(model), max(map(len, prompts))
        limit = None if settings.get("max_new_tokens") else settings.get("max_length")
        if limit and limit <= longest:
            raise UserError(
                f"A prompt has {longest} tokens, which leaves no room within max_length={limit}. "
                "Give task.generate max_new_tokens in its place."
            )
        if limit or self._counts_padding(model) or self._cut_to_fit(model, longest):
            return _by_length(prompts, lambda alike: self._continue(model, alike))
        return self._continue(model, prompts)

    def _settings(self, model: Any) -> dict[str, Any]:
        own: Any = getattr(getattr(model, "generation_config", None), "to_diff_dict", dict)()
        return {**own, **self._options}

    def _counts_padding(self, model: Any, prefix: str = "") -> bool:
        settings = self._settings(model)
        usual = ((name, off) for name, off in _COUNT_PADDING.items() if name.startswith(prefix))
        return any(settings.get(name) not in (None, off) for name, off in usual)

    def _cut_to_fit(self, model: Any, length: int) -> dict[str, int]:
        """Return the option that ends a text at the model's last position, if it would pass it."""
        config = getattr(model, "config", None)
        positions = getattr(config, "max_position_embeddings", None)
        if not positions or getattr(config, "rope_parameters", None):
            return {}
        room = max(1, positions - length)
        return {"max_new_tokens": room} if room < (self._options.get("max_new_tokens") or 0) else {}

    def _continue(self, model: Any, prompts: list[Any]) -> list[str]:
        ones, padding = list(map(torch.ones_like, prompts)), padding_of(self._needed_tokenizer())
        inputs = {
            "input_ids": pad_sequence(prompts, True, padding, "left"),
            "attention_mask": pad_sequence(ones, True, 0, "left"),
        }
        length = inputs["input_ids"].shape[1]
        made = self._generate(model, inputs | self._cut_to_fit(model, length), pad_token_id=padding)
        return self.decode(made[:, length:])

    def decode(self, rows: Any) -> list[str]:
        return [self._needed_tokenizer().decode(row, skip_special_tokens=True) for row in rows]

    def _needed_tokenizer(self) -> Any:
        if not hasattr(self.tokenizer, "pad_token_id"):
            raise UserError("To generate text, the dataset needs a `tokenizer` of transformers.")
        return self.tokenizer

    def _generate(self, model: Any, inputs: Mapping[str, Any], **defaults: Any) -> Any:
        if "stop_strings" in self._options:
            defaults["tokenizer"] = self._needed_tokenizer()
        with torch.compiler.set_stance("force_eager"):  # each length would compile anew
            return model.generate(**defaults | self._options | dict(inputs))


def _by_length(rows: list[Any], generate: Callable[[list[Any]], list[str]]) -> list[str]:
    """Generate for the rows of each length together, so that none is padded."""
    texts: dict[int, str] = {}
    for length in sorted(set(map(len, rows))):
        alike = {number: each for number, each in enumerate(rows) if len(each) == length}
        texts.update(zip(alike, generate(list(alike.values())), strict=True))
    return [texts[number] for number in range(len(rows))]


class ExactMatch:
    """The share of texts that equal their target, apart from spaces at the ends."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.matches = self.count = 0

    def update(self, texts: Sequence[str], targets: Sequence[str]) -> None:
        self.matches += sum(a.strip() == b.strip() for a, b in zip(texts, targets, strict=True))
        self.count += len(texts)

    def merge_state(self, other: "ExactMatch") -> None:
        self.matches, self.count = self.matches + other.matches, self.count + other.count

    def compute(self) -> float:
        return self.matches / self.count


def update_with_texts(
    metrics: dict[str, Any], texts: list[str], targets: Sequence[str]
) -> dict[str, Any]:
    for metric in metrics.values():
        # BLEU and chrF take several references a text, and would take a string for its letters.
        second = list(inspect.signature(type(metric).update).parameters.values())[2:3]
        takes_several = any(str(each.annotation).count("Sequence[") > 1 for each in second)
        metric.update(texts, [[each] for each in targets] if takes_several else list(targets))
    return metrics

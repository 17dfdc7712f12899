"""Text from transformers' `generate`, for predictions and for metrics on text."""

import inspect
from collections.abc import Mapping, Sequence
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
        """An encoder-decoder's."""
        inputs = {name: each for name, each in batch.items() if name != "labels"}
        inputs.pop("decoder_input_ids", None)  # the target again
        return self.decode(self._generate(model, inputs))

    def continue_prompts(self, model: Any, batch: Mapping[str, Any]) -> list[str]:
        """A prompt is all that comes before a sample's last stretch of labels."""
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
        settings = (
            getattr(getattr(model, "generation_config", None), "to_diff_dict", dict)()
            | self._options
        )
        limit = None if settings.get("max_new_tokens") else settings.get("max_length")
        if limit and limit <= (longest := max(map(len, prompts))):
            raise UserError(
                f"A prompt has {longest} tokens, which leaves no room within max_length={limit}. "
                "Give task.generate max_new_tokens in its place."
            )
        if not limit and all(settings.get(n) in (None, e) for n, e in _COUNT_PADDING.items()):
            return self._continue(model, prompts)
        texts: dict[int, str] = {}
        for length in sorted(set(map(len, prompts))):
            alike = {number: each for number, each in enumerate(prompts) if len(each) == length}
            texts.update(zip(alike, self._continue(model, list(alike.values())), strict=True))
        return [texts[number] for number in range(len(prompts))]

    def _continue(self, model: Any, prompts: list[Any]) -> list[str]:
        ones, padding = list(map(torch.ones_like, prompts)), padding_of(self._needed_tokenizer())
        inputs = {
            "input_ids": pad_sequence(prompts, True, padding, "left"),
            "attention_mask": pad_sequence(ones, True, 0, "left"),
        }
        made = self._generate(model, inputs, pad_token_id=padding)
        return self.decode(made[:, inputs["input_ids"].shape[1] :])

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
            return model.generate(**inputs, **defaults | self._options)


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

"""Direct preference optimization (Rafailov et al., 2023), against a frozen reference model."""

import json
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, logsigmoid
from torch.nn.utils.rnn import pad_sequence

import regkit

IGNORED = -100
FIELDS = ("prompt", "chosen", "rejected")


@regkit.Dataset.register
class Preferences:
    """A user's `prompt` with a `chosen` and a `rejected` answer. `val` is the last tenth."""

    def __init__(
        self, path: Path, tokenizer: regkit.Location, split: Literal["train", "val", "all"] = "all"
    ) -> None:
        from transformers import AutoTokenizer

        self.tokenizer: Any = AutoTokenizer.from_pretrained(tokenizer)
        if not self.tokenizer.chat_template:
            raise regkit.UserError(f"{tokenizer} has no chat template. Use an instruct model.")
        rows = []
        for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), start=1):
            try:
                texts = [json.loads(line)[name] for name in FIELDS] if line.strip() else []
            except (ValueError, LookupError, TypeError):
                texts = [None]
            if not all(isinstance(text, str) for text in texts):
                wanted = f"a JSON object with the texts {', '.join(FIELDS)}"
                raise regkit.UserError(f"Line {number} of {path} is not {wanted}.")
            rows += [texts] if texts else []
        cut = len(rows) - max(1, len(rows) // 10)
        self.rows = {"train": rows[:cut], "val": rows[cut:], "all": rows}[split]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> list[tuple[Tensor, Tensor]]:
        """The tokens and labels of the chosen answer, then of the rejected one."""
        prompt, *answers = self.rows[index]
        asked = [{"role": "user", "content": prompt}]
        start, sides = self.tokenize(asked, add_generation_prompt=True), []
        for answer in answers:
            tokens = self.tokenize([*asked, {"role": "assistant", "content": answer}])
            # Only what they share, since a generation prompt may go on with a "<think>".
            shared = (tokens[: len(start)] == start[: len(tokens)]).cumprod(0).sum()
            sides.append((tokens, tokens.masked_fill(torch.arange(len(tokens)) < shared, IGNORED)))
        return sides

    def tokenize(self, messages: list[dict[str, str]], **options: bool) -> Tensor:
        encoded = self.tokenizer.apply_chat_template(messages, return_dict=True, **options)
        return torch.tensor(encoded["input_ids"])

    def collate(self, samples: list[Any]) -> tuple[Tensor, Tensor]:
        """All chosen answers, then all rejected ones. Padding at the end needs no mask."""
        tokens, labels = zip(*(sample[side] for side in (0, 1) for sample in samples), strict=True)
        return pad_sequence(list(tokens), True), pad_sequence(list(labels), True, IGNORED)


def log_likelihoods(model: nn.Module, tokens: Tensor, labels: Tensor) -> Tensor:
    logits = model(tokens, use_cache=False).logits[:, :-1].float()
    losses = cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), reduction="none")
    return -losses.view(len(tokens), -1).sum(1)


@regkit.Task.register
class Dpo(regkit.Task):
    """While the model equals the reference, and has no dropout, the loss is ln 2."""

    def __init__(self, reference: nn.Module, beta: float = 0.1) -> None:
        self.reference, self.beta = reference, beta

    def step(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> regkit.Output:
        gains = log_likelihoods(model, *batch) - log_likelihoods(self.reference, *batch)
        chosen, rejected = (self.beta * gains).chunk(2)
        margins = chosen - rejected
        metrics = {"margin": margins.mean(), "accuracy": (margins > 0).float().mean()}
        return regkit.Output(-logsigmoid(margins).mean(), metrics=metrics)

"""Samples text from a language model."""

from collections.abc import Iterator
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from regkit import Data, Step, UserError, dist, log
from regkit.components.tasks import logits_of
from regkit.weights import is_sharded


class Generate:
    """Logs a continuation of each prompt at every evaluation, or with `every_eval: false`, once.

    All are drawn in one batch, with data.train's `encode` and `decode`. By default the prompt is
    the first token of the training data. A temperature of 0 takes the likeliest token. Put this
    hook after `ema` to sample from the averaged weights.
    """

    def __init__(
        self,
        data: Data,
        prompts: list[Annotated[str, Field(min_length=1)]] | None = None,
        tokens: PositiveInt = 200,
        temperature: NonNegativeFloat = 0.8,
        top_k: PositiveInt | None = None,
        every_eval: bool = True,
    ) -> None:
        self.dataset = data.train
        if not hasattr(self.dataset, "encode") or not hasattr(self.dataset, "decode"):
            raise UserError("The hook 'generate' needs a data.train with encode and decode.")
        self.prompts = [list(self.dataset.encode(prompt)) for prompt in prompts or ()]
        if not self.prompts:
            sample = self.dataset[0]
            first = sample[0] if isinstance(sample, tuple | list) else sample
            self.prompts = [[int((first["input_ids"] if isinstance(first, dict) else first)[0])]]
        self.tokens, self.temperature, self.top_k = tokens, temperature, top_k
        self.every_eval = every_eval
        self.sampled_at: int | None = None

    def around_eval(self, step: Step) -> Iterator[None]:
        yield
        takes_part = dist.is_main() or any(map(is_sharded, step.model.parameters()))
        if step.number != self.sampled_at and (self.every_eval or step.is_export) and takes_part:
            self.sampled_at = step.number
            # Eagerly, since each length would compile anew.
            with torch.compiler.set_stance("force_eager"), step.autocast():
                texts = [self.dataset.decode(row) for row in self._continue(step.model)]
            for number, text in enumerate(texts):
                log("sample" if len(texts) == 1 else f"sample/{number}", text)

    @torch.no_grad()
    def _continue(self, model: Any) -> list[list[int]]:
        lengths = [len(prompt) for prompt in self.prompts]
        total = max(lengths) + self.tokens
        padded = [prompt + [-1] * (total - len(prompt)) for prompt in self.prompts]
        rows = torch.tensor(padded, device=dist.device())
        context = getattr(model, "context", None) or getattr(self.dataset, "context", total)
        # Rows move in step, and one with a longer prompt keeps its own tokens for longer.
        for end in range(min(lengths), total):
            logits = logits_of(model(rows[:, max(0, end - context) : end]))[:, -1]
            rows[:, end] = torch.where(rows[:, end] < 0, self._draw(logits), rows[:, end])
        return [row[: n + self.tokens] for row, n in zip(rows.tolist(), lengths, strict=True)]

    def _draw(self, logits: Tensor) -> Tensor:
        # A diverged model still gives text, so that the run ends with its metrics written.
        size = getattr(self.dataset, "vocab_size", None)
        logits = logits.float()[:, :size].nan_to_num(0, 1e4, -1e4)
        if self.temperature == 0:
            return logits.argmax(1)
        likeliest, tokens = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        drawn = torch.multinomial((likeliest / self.temperature).softmax(1), 1)
        return tokens.gather(1, drawn).squeeze(1)

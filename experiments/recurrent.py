"""A recurrent language model that carries its state from one window of a text to the next."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

import regkit


@regkit.Dataset.register
class EndToEnd:
    """The windows of a text that follow one another, each with its number."""

    def __init__(self, text: regkit.Dataset) -> None:
        self.text = cast(Any, text)
        self.vocab_size, self.gap = self.text.vocab_size, self.text.context // self.text.stride

    def __len__(self) -> int:
        return int(len(self.text) // self.gap)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return *self.text[index * self.gap], index


@regkit.Model.register
class Recurrent(nn.Module):
    def __init__(self, vocab_size: int, width: int = 128) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size)
        self.gru, self.width = nn.GRU(width, width, batch_first=True), width

    def forward(self, tokens: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        hidden, last = self.gru(self.embedding(tokens), state[None])
        return self.head(hidden), last[0]


@regkit.Task.register
class CarriedState:
    """Keeps each state under the window that it leads into, so the batch may be cut in any way."""

    def __init__(self) -> None:
        self.states: dict[int, Tensor] = {}

    def step(self, model: Recurrent, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        tokens, following, windows = batch
        states = self.states if model.training else {}  # an evaluation's windows are long instead
        empty = torch.zeros(model.width, device=tokens.device)
        logits, last = model(tokens, torch.stack([states.pop(n, empty) for n in windows.tolist()]))
        states.update(zip((windows + 1).tolist(), last.detach().float(), strict=True))
        return functional.cross_entropy(logits.flatten(0, 1), following.flatten())

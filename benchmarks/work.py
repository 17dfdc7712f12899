"""The small job that every contestant trains. It imports nothing but torch."""

import os

import torch
from torch import nn

DEVICE = os.environ.get("BENCH_DEVICE", "cpu")  # gpu.py sets it for its contestants
BATCH, RATE, MOMENTUM = 32, 0.01, 0.9
_draws = torch.Generator().manual_seed(0)
INPUTS = torch.randn(8192, 64, generator=_draws)
LABELS = torch.randint(10, (8192,), generator=_draws)


class Pairs(torch.utils.data.Dataset[tuple[torch.Tensor, torch.Tensor]]):
    def __len__(self) -> int:
        return len(INPUTS)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return INPUTS[index], LABELS[index]


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def optimizer_for(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=RATE, momentum=MOMENTUM)


class LossOnly:
    """A user's own task, which does just what the bare loop does."""

    def step(self, model: nn.Module, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

"""The parts that exp.yaml names. Their constructors' arguments are the config's keys."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

import regkit


@regkit.Dataset.register
class Spirals:
    """Points on interleaved spirals, each labelled with its arm."""

    def __init__(self, size: int, arms: int = 3, jitter: float = 0.02, seed: int = 0) -> None:
        self.arms, self.jitter = arms, jitter
        self.labels = torch.arange(size) % arms
        radius = torch.rand(size, generator=torch.Generator().manual_seed(seed))
        angle = 2 * torch.pi * (1.5 * radius + self.labels / arms)
        self.points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        # regkit seeds the global generators, so this augmentation survives any crash.
        return self.points[index] + self.jitter * torch.randn(2), self.labels[index]


@regkit.Model.register
class SmallNet(nn.Sequential):
    def __init__(self, classes: int, width: int = 64) -> None:
        hidden = nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        super().__init__(*hidden, nn.Linear(width, classes))


@regkit.Hook.register
class WeightNorm:
    """Adds the size of the weights to each row of metrics."""

    def on_metrics(self, step: regkit.Step, metrics: Mapping[str, float]) -> None:
        with regkit.weights.gathered(step.model):  # whole, also under FSDP and DeepSpeed
            weights = nn.utils.parameters_to_vector(step.model.parameters())
        regkit.log("weight_norm", weights.norm())

"""An operator of one's own that torch.compile can trace around, and a model that uses it."""

from typing import Any

import numpy
import torch
from torch import Tensor, nn

import regkit


@torch.library.custom_op("regkit_examples::snake", mutates_args=(), device_types="cpu")
def snake(inputs: Tensor) -> Tensor:
    """x + sin(x)². NumPy stands in for a kernel that the compiler cannot see into."""
    values = inputs.detach().contiguous().numpy()
    return torch.from_numpy(values + numpy.sin(values) ** 2)


@snake.register_fake
def snake_shape(inputs: Tensor) -> Tensor:
    """All that the compiler needs to know: the result's shape, dtype and strides."""
    return inputs.new_empty(inputs.shape)


def keep_inputs(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def snake_backward(ctx: Any, gradient: Tensor) -> Tensor:
    return gradient * (1 + torch.sin(2 * ctx.saved_tensors[0]))


snake.register_autograd(snake_backward, setup_context=keep_inputs)


@regkit.Model.register
class SnakeNet(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.hidden, self.head = nn.Linear(1, width), nn.Linear(width, 1)

    def forward(self, points: Tensor) -> Tensor:
        heights: Tensor = self.head(snake(self.hidden(points)))
        return heights


@regkit.Dataset.register
def wave(size: int, seed: int = 0) -> torch.utils.data.TensorDataset:
    """Points on sin(2x), for x between -3 and 3."""
    points = 6 * torch.rand(size, 1, generator=torch.Generator().manual_seed(seed)) - 3
    return torch.utils.data.TensorDataset(points, torch.sin(2 * points))

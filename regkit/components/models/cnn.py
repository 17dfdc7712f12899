"""A small convolutional network."""

import itertools
from collections.abc import Sequence

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from regkit.components.models.layers import ACTIVATIONS, Activation, Dropout


class CNN(nn.Module):
    """A convolution and a 2x2 max-pool for each of `channels`, then a hidden layer and `head`.

    `shape` is an image's channels, height and width. `hidden=0` leaves the hidden layer out.
    """

    def __init__(
        self,
        shape: tuple[PositiveInt, PositiveInt, PositiveInt],
        outputs: PositiveInt,
        channels: Sequence[PositiveInt] = (32, 64),
        kernel_size: PositiveInt = 3,
        hidden: NonNegativeInt = 128,
        activation: Activation = "relu",
        dropout: Dropout = 0.0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        widths = [shape[0], *channels]
        self.features = nn.Sequential()
        for before, after in itertools.pairwise(widths):
            self.features += nn.Sequential(
                nn.Conv2d(before, after, kernel_size, padding="same", bias=not batch_norm),
                nn.BatchNorm2d(after) if batch_norm else nn.Identity(),
                nn.MaxPool2d(2),
                ACTIVATIONS[activation](),
            )
        flat = widths[-1] * (shape[1] >> len(channels)) * (shape[2] >> len(channels))
        self.dense = nn.Sequential(nn.Flatten(), nn.Dropout(dropout))
        if hidden:
            self.dense += nn.Sequential(
                nn.Linear(flat, hidden), ACTIVATIONS[activation](), nn.Dropout(dropout)
            )
        self.head = nn.Linear(hidden or flat, outputs)

    @staticmethod
    def check_arguments(shape: tuple[int, int, int], channels: Sequence[int]) -> None:
        if not min(shape[1:]) >> len(channels):
            raise ValueError(
                f"{len(channels)} poolings leave nothing of {shape[1]}x{shape[2]} pixels. "
                "Use fewer channels entries."
            )

    def forward(self, images: Tensor) -> Tensor:
        outputs: Tensor = self.head(self.dense(self.features(images.to(self.head.weight.dtype))))
        return outputs

"""Transforms that change how a picture's values are held."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from pydantic import PositiveFloat
from torch import Tensor

from regkit import UserError
from regkit.components.images.files import to_rgb
from regkit.components.images.forms import ImageTransform, as_tensor, need_pillow

if TYPE_CHECKING:
    from PIL.Image import Image

ChannelMeans = float | tuple[float, ...]
Deviations = PositiveFloat | tuple[PositiveFloat, ...]


@dataclass
class ToRgb(ImageTransform):
    """Upright 8-bit RGB, with transparency over white. `image-folder` does this by itself."""

    def on_image(self, image: Image) -> Image:
        return to_rgb(image)


@dataclass
class ToTensor(ImageTransform):
    """A channels-first float tensor, from 0 to 1."""

    def on_any(self, value: Any) -> Tensor:
        return as_tensor(value)


@dataclass
class Normalize(ImageTransform):
    """(value - mean) / std as a tensor, for values in 0..1. Give one number, or one a channel."""

    mean: ChannelMeans
    std: Deviations

    @staticmethod
    def check_arguments(mean: ChannelMeans, std: Deviations) -> None:
        need_pillow()
        if len({len(each) for each in (mean, std) if isinstance(each, tuple)} - {1}) > 1:
            raise ValueError("mean and std differ in length. Give one number, or one a channel.")

    def on_any(self, value: Any) -> Tensor:
        tensor = as_tensor(value)
        mean, std = (torch.tensor(each).view(-1, 1, 1) for each in (self.mean, self.std))
        if counts := {len(mean), len(std)} - {1, tensor.shape[-3]}:
            raise UserError(
                f"normalize has values for {counts.pop()} channels, and the picture has "
                f"{tensor.shape[-3]}. Give one a channel, or put to-rgb before it."
            )
        return (tensor - mean) / std

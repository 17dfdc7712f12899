"""Transforms that resize, crop and flip."""

from __future__ import annotations

import math
import random
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from regkit.components.images.forms import ImageTransform, Interpolation, need_pillow, resized

if TYPE_CHECKING:
    from PIL.Image import Image

Probability = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Size = PositiveInt | tuple[PositiveInt, PositiveInt]


def _width_height(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[1], size[0])


def check_ranges(**ranges: tuple[float, float]) -> None:
    for name, (low, high) in ranges.items():
        if low > high:
            raise ValueError(f"{name} is [lowest, highest]. Write [{high}, {low}].")


@dataclass
class Resize(ImageTransform):
    """To `size`: a square's side, or [height, width]. With `keep_ratio`, the shorter side's."""

    size: Size
    keep_ratio: bool = False
    interpolation: Interpolation = "bilinear"

    @staticmethod
    def check_arguments(size: Size, keep_ratio: bool) -> None:
        need_pillow()
        if keep_ratio and not isinstance(size, int):
            raise ValueError("With keep_ratio, size is one number: the shorter side.")

    def on_image(self, image: Image) -> Image:
        width, height = _width_height(self.size)
        if self.keep_ratio:
            width, height = (side * width // min(image.size) for side in image.size)
        return resized(image, (width, height), self.interpolation)


@dataclass
class CenterCrop(ImageTransform):
    """The middle `size`: a square's side, or [height, width]. A smaller picture gets black bars."""

    size: Size

    def on_image(self, image: Image) -> Image:
        width, height = _width_height(self.size)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        return image.crop((left, top, left + width, top + height))


@dataclass
class RandomResizedCrop(ImageTransform):
    """A random part, with `scale` of the area and `ratio` of width to height, resized to `size`."""

    size: Size
    scale: tuple[Share, Share] = (0.08, 1.0)
    ratio: tuple[PositiveFloat, PositiveFloat] = (3 / 4, 4 / 3)
    interpolation: Interpolation = "bilinear"

    @staticmethod
    def check_arguments(scale: tuple[float, float], ratio: tuple[float, float]) -> None:
        need_pillow()
        check_ranges(scale=scale, ratio=ratio)

    def _part(self, width: int, height: int) -> tuple[int, int]:
        for _ in range(10):
            area = width * height * random.uniform(*self.scale)
            ratio = math.exp(random.uniform(*map(math.log, self.ratio)))
            part = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < part[0] <= width and 0 < part[1] <= height:
                return part
        # The picture is too elongated for that area, so take the largest part of an allowed ratio.
        return (
            max(1, min(width, round(height * self.ratio[1]))),
            max(1, min(height, round(width / self.ratio[0]))),
        )

    def on_image(self, image: Image) -> Image:
        width, height = self._part(*image.size)
        left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
        box = left, top, left + width, top + height
        return resized(image, _width_height(self.size), self.interpolation, box)


@dataclass
class Flip(ImageTransform):
    """Mirrors the picture with probability `p`."""

    p: Probability = 0.5
    direction: Literal["horizontal", "vertical"] = "horizontal"

    def on_any(self, value: Any) -> Any:
        if random.random() >= self.p:
            return value
        if isinstance(value, Tensor):
            return value.flip(-1 if self.direction == "horizontal" else -2)
        return super().on_any(value)

    def on_image(self, image: Image) -> Image:
        from PIL import ImageOps

        return ImageOps.mirror(image) if self.direction == "horizontal" else ImageOps.flip(image)


@dataclass
class BoundedResize(ImageTransform):
    """Keeps the ratio, with no side above `max_size` and, as far as that allows, below `min_size`.

    With `train`, the picture is first scaled up by a random factor from 1 to `max_scale`.
    """

    max_size: PositiveInt
    min_size: PositiveInt = 1
    train: bool = False
    max_scale: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 2.0
    interpolation: Interpolation = "bilinear"

    @staticmethod
    def check_arguments(min_size: int, max_size: int) -> None:
        need_pillow()
        if min_size > max_size:
            raise ValueError(f"min_size, {min_size}, is above max_size, {max_size}. Swap them.")

    def on_image(self, image: Image) -> Image:
        factor = random.uniform(1, self.max_scale) if self.train else 1
        factor = min(max(factor, self.min_size / min(image.size)), self.max_size / max(image.size))
        width, height = (max(1, round(side * factor)) for side in image.size)
        return resized(image, (width, height), self.interpolation)

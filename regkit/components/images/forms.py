"""The forms that a picture takes between transforms, and the base of the built-in ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy
import torch
from torch import Tensor

from regkit import UserError, require
from regkit.components.images.files import to_rgb

if TYPE_CHECKING:
    from PIL.Image import Image

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]


@dataclass
class Tiles:
    """Crops row by row, then the whole picture. In a batch, `images` is padded with zeros."""

    images: Any
    rows: Any
    cols: Any

    @property
    def mask(self) -> Tensor:
        """The mask of a batch's images that are not padding."""
        places = torch.arange(self.images.shape[1], device=self.images.device)
        mask: Tensor = places <= (self.rows * self.cols)[:, None]
        return mask


def need_pillow() -> None:
    require("PIL", extra="vision", purpose="Working with images")


def is_image(value: Any) -> bool:
    from PIL import Image

    return isinstance(value, Image.Image)


def as_image(value: Any) -> Image:
    """Convert a PIL image, a CxHxW tensor or an HxWxC array to a PIL image. Grey stays grey."""
    from PIL import Image

    if isinstance(value, Image.Image):
        is_plain = value.mode in ("RGB", "L") and not value.has_transparency_data
        return value if is_plain else to_rgb(value)
    array = value
    if isinstance(value, Tensor):
        array = (value.movedim(0, -1) if value.ndim == 3 else value).numpy()
    shape = array.shape if isinstance(array, numpy.ndarray) else ()
    if len(shape) < 2 or shape[2:] not in ((), (1,), (3,), (4,)):
        raise UserError(
            f"An image transform got a {type(value).__name__}{list(getattr(value, 'shape', ''))}. "
            "It takes a PIL image, a CxHxW tensor or an HxWxC array."
        )
    if array.dtype != numpy.uint8:
        white = 1 if array.dtype.kind in "fb" else 255
        if not (array.min() >= 0 and array.max() <= white):
            raise UserError(
                f"An image transform got values from {array.min():g} to {array.max():g}, not "
                f"within 0 to {white}. Put normalize, or a preset, after it."
            )
        array = (array * (255 / white)).round().astype("u1")
    return as_image(Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array))


def as_tensor(value: Any) -> Tensor:
    """Convert to a channels-first float tensor. Integers are scaled from 0..255 to 0..1."""
    if isinstance(value, Tensor) and value.is_floating_point():
        return value if value.ndim > 2 else value[None]
    is_float = isinstance(value, numpy.ndarray) and value.dtype.kind == "f"
    array = numpy.atleast_3d(value if is_float else numpy.asarray(as_image(value)))
    tensor = torch.from_numpy(array.transpose(2, 0, 1).astype("f4", order="C"))
    return tensor if is_float else tensor.div_(255)


def resized(
    image: Image,
    size: tuple[int, int],
    how: Interpolation,
    box: tuple[int, int, int, int] | None = None,
) -> Image:
    from PIL import Image

    return image.resize(size, Image.Resampling[how.upper()], box)


class ImageTransform:
    """Transforms a PIL image, an array, a tensor or each of `Tiles`. A tensor stays a tensor.

    Draws come from the global generators, which regkit seeds for each micro-batch.
    """

    check_arguments: ClassVar[Callable[..., None]] = staticmethod(need_pillow)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, Tiles):
            return replace(value, images=[self(image) for image in value.images])
        return self.on_any(value)

    def on_any(self, value: Any) -> Any:
        result = self.on_image(as_image(value))
        return as_tensor(result) if isinstance(value, Tensor) and is_image(result) else result

    def on_image(self, image: Image) -> Any:
        raise NotImplementedError

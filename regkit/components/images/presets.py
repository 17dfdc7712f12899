"""The whole preprocessing of well-known backbones, from a picture to a normalised tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import PositiveInt

from regkit.components.images import geometry
from regkit.components.images.files import to_rgb
from regkit.components.images.forms import ImageTransform, Interpolation
from regkit.components.images.values import ChannelMeans, Deviations, Normalize

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass
class _Preset(ImageTransform):
    size: PositiveInt = 224
    train: bool = False
    scale: tuple[geometry.Share, geometry.Share] = (0.9, 1.0)
    interpolation: Interpolation = "bicubic"
    mean: ChannelMeans = (0.48145466, 0.4578275, 0.40821073)
    std: Deviations = (0.26862954, 0.26130258, 0.27577711)

    CROPPED_TO: ClassVar[float | None] = None
    """The share of the shorter side that evaluation keeps. None squeezes all into a square."""

    @staticmethod
    def check_arguments(scale: tuple[float, float], mean: ChannelMeans, std: Deviations) -> None:
        Normalize.check_arguments(mean, std)
        geometry.check_ranges(scale=scale)

    def on_image(self, image: Image) -> Any:
        image, how = to_rgb(image), self.interpolation
        if self.train:
            image = geometry.RandomResizedCrop(self.size, self.scale, interpolation=how)(image)
        elif self.CROPPED_TO is None:
            image = geometry.Resize(self.size, False, how)(image)
        else:
            image = geometry.CenterCrop(self.size)(
                geometry.Resize(int(self.size / self.CROPPED_TO), True, how)(image)
            )
        return Normalize(self.mean, self.std)(image)


@dataclass
class Clip(_Preset):
    """CLIP's preprocessing: the middle square or, with `train`, a random crop of `scale`."""

    CROPPED_TO = 1.0


@dataclass
class Vit(_Preset):
    """The whole picture as a square, with CLIP's statistics; with `train`, a random crop."""


@dataclass
class Siglip(_Preset):
    """SigLIP's preprocessing: the whole picture as a square or, with `train`, a random crop."""

    interpolation: Interpolation = "bilinear"
    mean: ChannelMeans = 0.5
    std: Deviations = 0.5


@dataclass
class Imagenet(_Preset):
    """ResNet's preprocessing: 7/8 of the middle square or, with `train`, a random crop."""

    mean: ChannelMeans = (0.485, 0.456, 0.406)
    std: Deviations = (0.229, 0.224, 0.225)

    CROPPED_TO = 0.875

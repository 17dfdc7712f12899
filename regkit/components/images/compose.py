"""Applies transforms in order, whichever library they come from."""

import os
import random
from typing import Any

import numpy
from torch import Tensor

from regkit import Transform
from regkit.components.images.forms import ImageTransform, as_image, as_tensor, is_image

# Importing albumentations checks PyPI for updates, unasked by any config. A config reaches this
# module first, since its transforms are arguments of `compose` or `image-folder`.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")


class _Albumentations(ImageTransform):
    """Adapts an albumentations transform, which takes `image=` as an array and has its own RNGs."""

    def __init__(self, transform: Any) -> None:
        self.transform = transform

    def on_any(self, value: Any) -> Any:
        if hasattr(self.transform, "set_random_state"):  # older versions use the global RNGs
            # Not set_random_seed: it gives each member of a Compose the same draws.
            generator = numpy.random.default_rng(random.getrandbits(64))
            self.transform.set_random_state(generator, random.Random(random.getrandbits(64)))
        if isinstance(value, Tensor):
            array = as_tensor(value).movedim(0, -1).contiguous().numpy()
        else:
            array = numpy.array(as_image(value)) if is_image(value) else value
        result = self.transform(image=array)["image"]
        if isinstance(result, Tensor):
            return result
        if isinstance(value, Tensor):
            return as_tensor(result)
        return as_image(result) if result.dtype == numpy.uint8 else result


def _adapted(transform: Any) -> Any:
    packages = {base.__module__.partition(".")[0] for base in type(transform).__mro__}
    return _Albumentations(transform) if "albumentations" in packages else transform


class Compose:
    """Applies `transforms` in order. It lets any dataset use those of albumentations."""

    def __init__(self, transforms: list[Transform]) -> None:
        self.transforms = [_adapted(transform) for transform in transforms]

    def __call__(self, value: Any) -> Any:
        for transform in self.transforms:
            value = transform(value)
        return value

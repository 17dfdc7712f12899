"""Augmentation for scanned pages."""

from __future__ import annotations

import random
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

import numpy

from regkit import UserError, require
from regkit.components.images.forms import ImageTransform, as_image
from regkit.components.images.geometry import Probability

if TYPE_CHECKING:
    from PIL.Image import Image

_LONGEST_SIDE = 32766  # OpenCV's warps count pixels in 16 bits


@dataclass
class DocumentNoise(ImageTransform):
    """Makes a clean page look scanned. Each argument is one effect's probability.

    They apply in this order and keep the size; borders fill white. On dark text, erosion thickens
    the strokes and dilation thins them.
    """

    threshold: Probability = 0.05
    erosion: Probability = 0.1
    dilation: Probability = 0.1
    shear: Probability = 0.1
    shift_scale_rotate: Probability = 0.2
    grid: Probability = 0.1
    elastic: Probability = 0.1
    brightness_contrast: Probability = 0.2
    blur: Probability = 0.1
    noise: Probability = 0.1
    jpeg: Probability = 0.15

    @staticmethod
    def check_arguments() -> None:
        require("PIL", "cv2", extra="vision", purpose="document-noise")

    def on_image(self, image: Image) -> Image:
        import cv2

        from regkit.components.images import effects

        if max(image.size) > _LONGEST_SIDE:
            raise UserError(
                f"document-noise takes sides up to {_LONGEST_SIDE}, and got "
                f"{image.width}x{image.height}. Put bounded-resize before it."
            )
        page, draw = numpy.asarray(image), numpy.random.default_rng(random.getrandbits(64))
        # Loading runs on one thread, and a pool of OpenCV's would not survive a worker's fork.
        threads = cv2.getNumThreads()
        cv2.setNumThreads(1)
        try:
            for effect in fields(DocumentNoise):
                if draw.random() < getattr(self, effect.name):
                    page = getattr(effects, effect.name)(page, draw)
        finally:
            cv2.setNumThreads(threads)
        return as_image(page)

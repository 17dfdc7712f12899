"""Cuts a large picture into tiles, and joins tiled samples into a batch."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from pydantic import PositiveInt
from torch.nn.utils.rnn import pad_sequence

from regkit import collate
from regkit.components.images import forms

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass
class SplitImage(forms.ImageTransform):
    """Gives `.images`, `.rows` and `.cols`: square crops row by row, then the whole picture.

    The longer side is rounded up to whole tiles and capped at `max_size`; with `train`, its number
    of tiles is drawn from 1 to that cap. One tile comes alone, with 0 rows and columns.

    Later built-in transforms apply to each image. In a batch, `.images` has the shape (samples,
    most images, 3, tile, tile) and is padded with zeros. `.mask` marks the real images.
    """

    tile: PositiveInt = 364
    max_size: PositiveInt = 1456
    train: bool = False
    interpolation: forms.Interpolation = "lanczos"

    @staticmethod
    def check_arguments(tile: int, max_size: int) -> None:
        forms.need_pillow()
        if max_size % tile:
            fitting = max(1, round(max_size / tile)) * tile
            raise ValueError(f"max_size has to be whole tiles of {tile}, such as {fitting}.")

    def on_image(self, image: Image) -> forms.Tiles:
        tile, longer, most = self.tile, max(image.size), self.max_size // self.tile
        along = min(-(-longer // tile), most)
        if self.train and along > 1:
            along = random.randint(1, most)
        whole = forms.resized(image, (tile, tile), self.interpolation)
        if along == 1:
            return forms.Tiles([whole], 0, 0)
        cols, rows = (-(-along * side // longer) for side in image.size)
        sheet = forms.resized(image, (cols * tile, rows * tile), self.interpolation)
        crops = [
            sheet.crop((left, top, left + tile, top + tile))
            for top in range(0, sheet.height, tile)
            for left in range(0, sheet.width, tile)
        ]
        return forms.Tiles([*crops, whole], rows, cols)


def collate_tiles(samples: Sequence[forms.Tiles]) -> forms.Tiles:
    return forms.Tiles(
        pad_sequence([collate(sample.images) for sample in samples], batch_first=True),
        torch.tensor([sample.rows for sample in samples]),
        torch.tensor([sample.cols for sample in samples]),
    )

"""Opens image files, and turns any kind of picture into upright RGB."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy

from regkit import UserError

if TYPE_CHECKING:
    from PIL.Image import Image

# Not all that Pillow reads: for EPS it would start Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
SUFFIXES = frozenset(
    (
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
        *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2"),
    )
)


@contextmanager
def opened(file: str, max_megapixels: float) -> Iterator[Image]:
    """Open an image, reading only its header. Decoding errors inside the block name the file."""
    from PIL import Image, UnidentifiedImageError

    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    # Pillow's own limit is lower than ours. Keep one, since opening a GIF allocates memory.
    own_limit = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = int(min(max(500, max_megapixels), 1e9) * 1e6)
    limit = f"the limit is {max_megapixels:g}. Shrink it, or raise the dataset's max_megapixels."
    try:
        # Given a name, Pillow maps the file, and garbles an uncompressed TIFF that is rotated.
        with open(file, "rb") as stream, Image.open(stream, formats=formats) as image:
            if (megapixels := image.width * image.height / 1e6) > max_megapixels:
                raise UserError(
                    f"It is {image.width}x{image.height}, {megapixels:g} megapixels, and {limit}"
                )
            yield image
    except UserError as error:
        raise UserError(f"{file} is refused. {error}") from None
    except Image.DecompressionBombError:
        raise UserError(f"{file} is refused. It is over 1,000 megapixels, and {limit}") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        why = "not a known format" if isinstance(error, UnidentifiedImageError) else error
        raise UserError(f"{file} is not a readable image ({why}). Replace or delete it.") from None
    finally:
        Image.MAX_IMAGE_PIXELS = own_limit


def _eight_bits(image: Image) -> Image:
    """Scale to 8-bit grey. Pillow's own conversion clips at 255, which turns 16 bits white."""
    from PIL import Image

    values, white = numpy.asarray(image), 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise UserError(
            f"The picture's values run from {values.min()} to {values.max()}, not within 0 to "
            f"{white}. Save it with 8 or 16 bits."
        )
    grey = (values * numpy.float32(255 / white)).round().astype("u1")
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def to_rgb(image: Image) -> Image:
    from PIL import ExifTags, Image, ImageOps

    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # avoids a needless copy
        image = ImageOps.exif_transpose(image) or image
    if image.mode == "F" or image.mode.startswith("I"):
        image = _eight_bits(image)
    if image.has_transparency_data:
        layer = image.convert("LA") if image.mode == "La" else image
        layer = layer if layer.mode == "RGBA" else layer.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)  # with no further copy, as one may take 800 MB
    return image if image.mode == "RGB" else image.convert("RGB")

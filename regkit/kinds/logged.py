"""`regkit.log`, and the values that wait for the next row of metrics."""

import logging
import math
import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_buffers: list[list[tuple[str, Any]]] = []
_prefixes: list[str] = []
_PLACED = ("val/", "test/", "time/")


@dataclass(frozen=True)
class Image:
    """A logged picture, as loggers get it."""

    pixels: Any
    """A NumPy array of uint8: height, width, and 1, 3 or 4 channels."""


@dataclass(frozen=True)
class OfBatch:
    """Under `trainer.exact`, a value that was logged for one batch, and so on one rank."""

    value: Any
    order: tuple[int, ...]


def log(name: str, value: Any) -> None:
    """Log a scalar, text or an image from any part, on any rank.

    Scalars are averaged over the calls since the last logged step. While data.val is evaluated, the
    name gets `val/` in front, and likewise for the other datasets. An image is a tensor, an
    array or a PIL image. A batch of images becomes a grid. Black to white is 0 to 1 for floats and
    0 to 255 for integers, and the range is widened to any values beyond that.
    """
    if not isinstance(name, str) or name in ("", "step"):
        raise ValueError(f"{name!r} cannot be the name of a logged value.")
    if hasattr(value, "detach"):
        value = value.detach()
    if (getattr(value, "ndim", 0) > 1 and not _is_single(value)) or hasattr(value, "getbands"):
        value = _as_image(name, value)
    elif _is_single(value):
        value = value.reshape(()).clone() if hasattr(value, "clone") else value.item()
    elif not isinstance(value, str | numbers.Real | Image):
        raise TypeError(f"regkit.log('{name}', ...) takes a scalar, text or an image: {value!r}")
    if _prefixes and not name.startswith(_PLACED):
        name = f"{_prefixes[-1]}/{name.removeprefix('train/')}"
    if _buffers:
        _buffers[-1].append((name, value))
    else:
        logging.getLogger(__name__).debug("No run is active to log %s to.", name)


def _is_single(value: Any) -> bool:
    return hasattr(value, "shape") and all(size == 1 for size in value.shape)


def _as_image(name: str, value: Any) -> Image:
    import numpy

    is_tensor = hasattr(value, "is_floating_point")
    if hasattr(value, "getbands") and value.mode[0] not in "IF":  # which Pillow would clip
        value = value.convert("RGBA" if "A" in value.getbands() else "RGB")
    elif is_tensor:
        value = (value.float() if value.is_floating_point() else value).cpu().numpy()
    pixels = numpy.atleast_3d(numpy.asarray(value))
    first, last = (pixels.shape[axis] in (1, 3, 4) for axis in (-3, -1))
    if pixels.ndim == 3 and not (first or last):  # a batch of grey ones
        pixels, last = pixels[..., None], True
    elif first and (not last or (is_tensor and value.ndim > 2)):
        pixels, last = numpy.moveaxis(pixels, -3, -1), True
    if pixels.ndim > 4 or not last:
        raise ValueError(
            f"regkit.log('{name}', ...) got shape {tuple(value.shape)}. An image is HxW, "
            "or has 1, 3 or 4 channels first or last. A batch has one more dimension in front."
        )
    pixels = _as_bytes(pixels)
    return Image(_grid(pixels) if pixels.ndim == 4 else pixels)


def _as_bytes(pixels: Any) -> Any:
    """Scale to 0..255 without clipping, so that the output of a tanh keeps its negative half."""
    import numpy

    white = 1 if pixels.dtype.kind in "fb" else 255
    pixels = pixels.astype(numpy.float64)
    finite = pixels[numpy.isfinite(pixels)]
    low, high = finite.min(initial=0), finite.max(initial=white)
    scaled = numpy.nan_to_num((pixels - low) * (255 / (high - low)), posinf=255, neginf=0)
    return scaled.round().astype(numpy.uint8)


def _grid(images: Any) -> Any:
    """Tile the images row by row, about as wide as high, with a black line between neighbours."""
    import numpy

    count, height, width, channels = images.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    padded = numpy.pad(images, [(0, rows * columns - count), (0, 1), (0, 1), (0, 0)])
    cells = padded.reshape(rows, columns, height + 1, width + 1, channels).swapaxes(1, 2)
    return cells.reshape(rows * (height + 1), columns * (width + 1), channels)[:-1, :-1]


@contextmanager
def prefixed(prefix: str) -> Iterator[None]:
    """Prefix the names that are logged inside, to keep evaluation apart from training."""
    _prefixes.append(prefix)
    try:
        yield
    finally:
        _prefixes.pop()


@contextmanager
def collecting() -> Iterator[list[tuple[str, Any]]]:
    _buffers.append([])
    try:
        yield _buffers[-1]
    finally:
        _buffers.pop()


@contextmanager
def of_batch(*order: int) -> Iterator[None]:
    with collecting() as own:
        yield
    _buffers[-1] += [(name, OfBatch(value, order)) for name, value in own]

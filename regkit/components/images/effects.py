"""What printing, handling and scanning do to a page, on arrays of bytes, with OpenCV."""

from typing import Any

import cv2
import numpy
from numpy.random import Generator

_ON_WHITE: dict[str, Any] = {"borderMode": cv2.BORDER_CONSTANT, "borderValue": (255, 255, 255)}


def _bytes(values: Any) -> Any:
    return values.round().clip(0, 255).astype("u1")


def threshold(page: Any, _: Generator) -> Any:
    grey = page if page.ndim == 2 else cv2.cvtColor(page, cv2.COLOR_RGB2GRAY)
    binary = cv2.threshold(grey, 0, 255, cv2.THRESH_BINARY | cv2.THRESH_OTSU)[1]
    return binary if page.ndim == 2 else cv2.cvtColor(binary, cv2.COLOR_GRAY2RGB)


def _kernel(page: Any, draw: Generator) -> Any:
    # Strokes are about a five-hundredth of a page wide, and a wider kernel would erase them.
    side = max(2, round(max(page.shape[:2]) / 1000))
    return numpy.ones([(side, 1), (1, side), (side, side)][draw.integers(3)], "u1")


def erosion(page: Any, draw: Generator) -> Any:
    return cv2.erode(page, _kernel(page, draw))


def dilation(page: Any, draw: Generator) -> Any:
    # Blended, so that a hairline fades and does not vanish.
    return cv2.addWeighted(cv2.dilate(page, _kernel(page, draw)), 0.7, page, 0.3, 0)


def _warped(page: Any, matrix: Any) -> Any:
    return cv2.warpAffine(page, matrix, page.shape[1::-1], flags=cv2.INTER_LINEAR, **_ON_WHITE)


def shear(page: Any, draw: Generator) -> Any:
    height, width = page.shape[:2]
    # On a strip, the same angle would push the ends out of the picture.
    limits = numpy.minimum(1, [width / height, height / width])
    x, y = numpy.tan(numpy.radians(draw.uniform(-1, 1, 2) * (4, 1))) * limits
    return _warped(page, numpy.array([[1, x, -x * height / 2], [y, 1, -y * width / 2]]))


def shift_scale_rotate(page: Any, draw: Generator) -> Any:
    height, width = page.shape[:2]
    angle = draw.uniform(-3, 3) * min(width, height) / max(width, height)
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), angle, draw.uniform(0.87, 1.0))
    shift = draw.uniform(-0.02, 0.02, 2) * (width, height)
    return _warped(page, matrix + numpy.outer(shift, (0, 0, 1)))


def _remapped(page: Any, x: Any, y: Any) -> Any:
    return cv2.remap(page, x.astype("f4"), y.astype("f4"), cv2.INTER_LINEAR, **_ON_WHITE)


def grid(page: Any, draw: Generator) -> Any:
    def stretched(length: int) -> Any:
        knots = numpy.append(0, draw.uniform(0.85, 1.15, 5).cumsum())
        return numpy.interp(
            numpy.linspace(0, 5, length), range(6), knots / knots[-1] * (length - 1)
        )

    return _remapped(page, *numpy.meshgrid(stretched(page.shape[1]), stretched(page.shape[0])))


def elastic(page: Any, draw: Generator) -> Any:
    height, width = page.shape[:2]
    cell = max(height, width) / 24
    knots = draw.normal(0, cell / 25, (int(height / cell) + 2, int(width / cell) + 2, 2))
    moves = cv2.resize(knots.astype("f4"), (width, height), interpolation=cv2.INTER_CUBIC)
    x, y = numpy.arange(width, dtype="f4"), numpy.arange(height, dtype="f4")[:, None]
    return _remapped(page, x + moves[..., 0], y + moves[..., 1])


def brightness_contrast(page: Any, draw: Generator) -> Any:
    levels = (numpy.arange(256) - 128) * draw.uniform(0.7, 1.2) + 128 + draw.uniform(-30, 30)
    return cv2.LUT(page, _bytes(levels))


def blur(page: Any, draw: Generator) -> Any:
    sigma = draw.uniform(0.5, 1.0) * max(1, max(page.shape[:2]) / 1500)
    return cv2.GaussianBlur(page, (0, 0), sigma)


def noise(page: Any, draw: Generator) -> Any:
    return _bytes(page + draw.standard_normal(page.shape, numpy.float32) * draw.uniform(4, 16))


def jpeg(page: Any, draw: Generator) -> Any:
    ordered = page if page.ndim == 2 else cv2.cvtColor(page, cv2.COLOR_RGB2BGR)
    coded = cv2.imencode(".jpg", ordered, [cv2.IMWRITE_JPEG_QUALITY, int(draw.integers(15, 70))])[1]
    decoded: Any = cv2.imdecode(coded, cv2.IMREAD_UNCHANGED)
    return decoded if page.ndim == 2 else cv2.cvtColor(decoded, cv2.COLOR_BGR2RGB)

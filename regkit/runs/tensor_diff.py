"""Compares two safetensors files without torch, a slice at a time."""

import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regkit.registry.errors import UserError

_NUMPY_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "BOOL": "u1", "C64": "<c8"}
_NUMPY_TYPES |= {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)
}
_SLICE_BYTES = 2**24


def _open(file: Path) -> dict[str, tuple[str, list[int], Any]]:
    import numpy

    try:
        raw = numpy.memmap(file, "u1", "r")
        end = 8 + struct.unpack("<Q", bytes(raw[:8]))[0]
        header = json.loads(bytes(raw[8 : min(end, 10**8)]))
        header.pop("__metadata__", None)
        if max((each["data_offsets"][1] for each in header.values()), default=0) != len(raw) - end:
            raise ValueError("it is cut short")
        return {
            n: (t["dtype"], t["shape"], raw[end:][slice(*t["data_offsets"])])
            for n, t in header.items()
        }
    except (OSError, ValueError, KeyError, struct.error) as error:
        raise UserError(f"{file} cannot be read: {error}") from None


def _numbers(raw: Any, dtype: str) -> Any:
    values = raw.view(_NUMPY_TYPES[dtype])
    values = (values.astype("<u4") << 16).view("<f4") if dtype == "BF16" else values
    return values.astype("c16" if dtype == "C64" else "f8")


def _largest_gap(one: Any, other: Any, dtype: str) -> float | None:
    """None if the bytes are the same."""
    import numpy

    gaps = []
    for start in range(0, len(one), _SLICE_BYTES):
        first, second = one[start : start + _SLICE_BYTES], other[start : start + _SLICE_BYTES]
        if not numpy.array_equal(first, second):
            if dtype not in _NUMPY_TYPES:
                return math.inf
            first, second = _numbers(first, dtype), _numbers(second, dtype)
            differs = (first != second) & ~(numpy.isnan(first) & numpy.isnan(second))
            gap = numpy.abs(first[differs] - second[differs]).max(initial=0)
            gaps.append(math.inf if math.isnan(gap) else float(gap))
    return max(gaps, default=None)


def compare_tensors(first: Path, second: Path) -> Iterator[tuple[str, float | None, str]]:
    """Each name, its largest gap (None if it is the same), and that in words."""
    one, other = _open(first), _open(second)
    for name in one | other:
        if name not in one or name not in other:
            yield name, math.inf, f"only in the {'first' if name in one else 'second'}"
        elif one[name][:2] != other[name][:2]:
            yield name, math.inf, " -> ".join(f"{t[0]} {t[1]}" for t in (one[name], other[name]))
        else:
            gap = _largest_gap(one[name][2], other[name][2], one[name][0])
            yield name, gap, f"by up to {gap or 0:.3g}"

"""Compares two nests of tensors, or the speed of two functions."""

import dataclasses
import functools
import math
import numbers
import reprlib
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from regkit.runtime import devices
from regkit.weights.shards import whole

_MOST_SHOWN = 10


def diff(first: Any, second: Any, *, rtol: float = 0.0, atol: float = 0.0) -> dict[str, str]:
    """Return what differs between two state dicts, modules or nests, by path; empty if nothing.

    Shapes and dtypes have to agree, devices need not. NaN equals NaN.
    """
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"rtol and atol should be 0 or more; got {rtol} and {atol}.")
    return dict(_differences(first, second, "", rtol, atol))


def assert_same(first: Any, second: Any, *, rtol: float = 0.0, atol: float = 0.0) -> None:
    """Raise an AssertionError that names each path at which the two differ."""
    found = diff(first, second, rtol=rtol, atol=atol)
    lines = [f"{path or 'the value'}: {how}" for path, how in found.items()]
    if len(lines) > _MOST_SHOWN:
        lines[_MOST_SHOWN:] = [f"and {len(lines) - _MOST_SHOWN} more"]
    if lines:
        raise AssertionError("\n  ".join(["They differ at:", *lines]))


def _children(value: Any) -> tuple[str, Mapping[Any, Any]] | None:
    if isinstance(value, nn.Module):
        return "mapping", value.state_dict(keep_vars=True)
    if isinstance(value, Mapping):
        return "mapping", value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = dataclasses.fields(value)
        return type(value).__name__, {field.name: getattr(value, field.name) for field in fields}
    if isinstance(value, list | tuple | deque):
        keys = getattr(value, "_fields", range(len(value)))
        return "sequence", dict(zip(keys, value, strict=True))
    return None


def _differences(
    first: Any, second: Any, path: str, rtol: float, atol: float
) -> Iterator[tuple[str, str]]:
    left, right = _children(first), _children(second)
    if left and right and left[0] == right[0]:
        for key in {**left[1], **right[1]}:
            below = f"{path}[{key!r}]"
            if isinstance(key, str):
                below = f"{path}.{key}" if path else key
            if key in left[1] and key in right[1]:
                yield from _differences(left[1][key], right[1][key], below, rtol, atol)
            else:
                yield below, f"only in the {'first' if key in left[1] else 'second'}"
    elif left or right or _array_kind(first) != _array_kind(second):
        yield path, f"{type(first).__name__} against {type(second).__name__}"
    elif how := (_compare_arrays if _array_kind(first) else _compare)(first, second, rtol, atol):
        yield path, how


def _array_kind(value: Any) -> type | None:
    return next((kind for kind in (Tensor, numpy.ndarray) if isinstance(value, kind)), None)


def _compare(first: Any, second: Any, rtol: float, atol: float) -> str | None:
    if first == second:
        return None
    if isinstance(first, numbers.Real) and isinstance(second, numbers.Real):
        if math.isnan(first) and math.isnan(second):
            return None
        gap, allowed = abs(float(first) - float(second)), atol + rtol * abs(float(second))
        if (rtol or atol) and math.isfinite(second) and gap <= allowed:
            return None
    return f"{reprlib.repr(first)} against {reprlib.repr(second)}"


def _as_array(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    dense = whole(value).cpu().to_dense()
    # NumPy has neither bfloat16 nor float8.
    is_narrow = dense.is_floating_point() and dense.dtype != torch.float64
    return (dense.float() if is_narrow else dense).numpy(force=True)


def _compare_arrays(first: Any, second: Any, rtol: float, atol: float) -> str | None:
    if first.shape != second.shape:
        return f"shape {list(first.shape)} against {list(second.shape)}"
    if first.dtype != second.dtype:
        return f"{first.dtype} against {second.dtype}"
    left, right = numpy.atleast_1d(_as_array(first), _as_array(second))
    kind = left.dtype.kind
    # isclose goes through float64, where large integers that differ are equal.
    if kind in "fc" or (kind in "iu" and (rtol or atol)):
        wrong = ~numpy.isclose(left, right, rtol=rtol, atol=atol, equal_nan=True)
    else:
        wrong = left != right
    if not wrong.any():
        return None
    where = [int(index) for index in numpy.unravel_index(wrong.argmax(), wrong.shape)]
    how = f"{wrong.sum():,} of {wrong.size:,} values differ, first at {where}"
    if kind in "fciu":
        one, other = (a[wrong].astype(object if kind in "iu" else complex) for a in (left, right))
        how += f", by up to {abs(one - other).max():.3g}"
    return how


class Speeds(NamedTuple):
    """The median seconds of a call."""

    first: float
    second: float

    @property
    def speedup(self) -> float:
        """Above 1 if the second is faster."""
        return self.first / self.second

    def __str__(self) -> str:
        return (
            f"first {self.first * 1e3:.4g} ms, second {self.second * 1e3:.4g} ms: "
            f"the second is {self.speedup:.3g} times as fast"
        )


def compare_speed(
    first: Callable[..., Any],
    second: Callable[..., Any],
    *arguments: Any,
    warmup: int = 3,
    repeats: int = 20,
    check: bool = True,
    rtol: float = 1e-4,
    atol: float = 1e-6,
) -> Speeds:
    """Time both on `arguments`, waiting for the device, after checking that their results agree."""
    if warmup < 0 or repeats < 1:
        raise ValueError(f"warmup is 0 or more and repeats 1 or more; got {warmup} and {repeats}.")
    functions = (first, second)
    if check:
        # Copied, or two functions that fill one buffer would always agree.
        one, other = (
            devices.map_tensors(lambda t: t.detach().clone(), f(*arguments)) for f in functions
        )
        assert_same(one, other, rtol=rtol, atol=atol)
        del one, other
    seconds: tuple[list[float], list[float]] = ([], [])
    wait = functools.partial(devices.wait_for, devices.current())
    for turn in range(warmup + repeats):
        # Each goes first in turn, so that neither drift nor a warm cache favours one.
        for which in (turn % 2, 1 - turn % 2):
            wait()
            started = time.perf_counter()
            functions[which](*arguments)
            wait()
            seconds[which].append(time.perf_counter() - started)
    return Speeds(*(statistics.median(each[warmup:]) for each in seconds))

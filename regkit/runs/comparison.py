"""`regkit diff`: compares the inputs and the results of two runs."""

import difflib
import functools
import json
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

from regkit.config.differences import differences
from regkit.registry.errors import UserError
from regkit.registry.snapshot import Snapshot
from regkit.runs import checkpoints, shard_index
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.weights import weights_file

# These measure the machine, not the experiment.
_NOT_RESULTS = ("time/", "throughput/", "memory/")
_NOT_MEANS = ("val/", "test/", "lr", "epoch")
_MOST_TENSORS = 20
Row = dict[str, Any]
_NUMPY_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "BOOL": "u1", "C64": "<c8"}
_NUMPY_TYPES |= {f"{kind}{8 * n}": f"<{kind.lower()}{n}" for kind in "IU" for n in (1, 2, 4, 8)}
_SLICE_BYTES = 2**24


@dataclass
class Section:
    title: str
    lines: list[str]
    is_same: bool | None
    """None if there was nothing to compare."""


def compare(
    first: RunFolder, second: RunFolder, tolerance: float
) -> tuple[list[Section], list[Section]]:
    """Compare two runs, and return the sections on their inputs and those on their results."""
    attempts = [_last_attempt(run) for run in (first, second)]
    machines = [
        {n: a.get(n) for n in ("host", "nodes", "processes")} | a.get("hardware", {})
        for a in attempts
    ]
    versions = [each.get("versions", {}) for each in attempts]  # of the packages that each imported
    given = {
        "config": map(str, differences(first.config, second.config)),
        "code": _code(first, second),
        "versions": (str(each) for each in differences(*versions) if each.old and each.new),
        "hardware": map(str, differences(*machines)),
    }
    inputs = [Section(title, listed := list(lines), not listed) for title, lines in given.items()]
    return inputs, [_metrics(first, second, tolerance), _weights(first, second, tolerance)]


def _last_attempt(run: RunFolder) -> dict[str, Any]:
    return next((a for a in reversed(record_of(run).attempts) if "versions" in a), {})


def _code(first: RunFolder, second: RunFolder) -> Iterator[str]:
    one, other = (Snapshot.open(run.code_dir).files for run in (first, second))

    def lines(run: RunFolder, name: str) -> list[str]:
        file = (run.code_dir / name).resolve()
        is_there = file.is_relative_to(run.code_dir) and file.is_file()
        return file.read_text(encoding="utf-8", errors="replace").splitlines() if is_there else []

    for name in sorted(one | other):
        if one.get(name) != other.get(name):
            changes = list(
                difflib.unified_diff(lines(first, name), lines(second, name), n=1, lineterm="")
            )
            yield from (name, *(f"  {line}" for line in changes[2:]))


def _is_close(one: Any, other: Any, tolerance: float) -> bool:
    if isinstance(one, int | float) and isinstance(other, int | float):
        are_nan = math.isnan(one) and math.isnan(other)
        return one == other or abs(one - other) <= tolerance or are_nan
    return bool(one == other)


def _pairs(first: RunFolder, second: RunFolder) -> Iterator[tuple[str, Row, Row]]:
    """Yield a label and both runs' values for each common step, and then for the summary.

    A row has means over the steps since the previous row, so those are compared only if both runs
    logged the same previous step.
    """
    one, other = ({row["step"]: row for row in run.metrics} for run in (first, second))
    is_aligned = True
    left_out: set[str] = set()
    for step in sorted(one.keys() | other.keys()):
        if is_common := step in one and step in other:
            kept = {n: v for n, v in one[step].items() if is_aligned or n.startswith(_NOT_MEANS)}
            yield f"step {step}", kept, other[step]
            left_out = (left_out | one[step].keys()) - kept.keys()
        is_aligned = is_common
    if first.step == second.step:
        kept = {n: v for n, v in first.summary.items() if n not in left_out}
        yield "the summary", kept, second.summary


def _metrics(first: RunFolder, second: RunFolder, tolerance: float) -> Section:
    count = 0
    for place, one, other in _pairs(first, second):
        names = [n for n in one if n in other and n != "step" and not n.startswith(_NOT_RESULTS)]
        count += sum(not name.startswith("parameters/") for name in names)
        if apart := [name for name in names if not _is_close(one[name], other[name], tolerance)]:
            lines = [f"  {name}: {one[name]!r} -> {other[name]!r}" for name in apart[:8]]
            return Section("metrics", [f"they part at {place}", *lines], False)
    if first.step != second.step:
        ends = f"one is at step {first.step} and the other at {second.step}"
        return Section("metrics", [f"{ends}; their {count} common values are the same"], False)
    return Section(
        "metrics", [f"{count} values" if count else "none in common"], True if count else None
    )


def first_unequal(one: Row, other: Row) -> str:
    """Describe the first result that both rows have and that differs. Empty if there is none."""
    for name, value in one.items():
        is_result = isinstance(value, float) and name in other and not name.startswith(_NOT_RESULTS)
        if is_result and not _is_close(value, other[name], 0):
            return f"{name} at step {one['step']}, {value!r} against {other[name]!r}"
    return ""


def _comparable(first: RunFolder, second: RunFolder) -> tuple[str, list[Path]]:
    runs = first, second
    if all(run.status == "finished" and run.weights_file.is_file() for run in runs):
        return "final", [weights_file(run, "final") for run in runs]
    one, other = (checkpoints.saved_steps(run.checkpoints_dir) for run in runs)
    step = max(set(one) & set(other), default=0)
    folders = [checkpoints.folder_for(run.checkpoints_dir, step) for run in runs]
    files = [checkpoints.located(folder, checkpoints.WEIGHTS) for folder in folders]
    return f"step {step}", files if all(map(Path.exists, files)) else []


def _weights(first: RunFolder, second: RunFolder, tolerance: float) -> Section:
    which, files = _comparable(first, second)
    if not files:
        return Section("weights", ["no final weights and no checkpoint in common"], None)
    found = list(compare_tensors(*files))
    apart = [
        (gap, name, words)
        for name, gap, words in found
        if gap is not None and (gap > tolerance or not tolerance)
    ]
    if not apart:
        how = (
            "bit-identical" if all(gap is None for _, gap, _ in found) else f"within {tolerance:g}"
        )
        return Section("weights", [f"{which}: {len(found)} tensors, {how}"], True)
    lines = [f"  {name}: {words}" for _, name, words in sorted(apart, reverse=True)[:_MOST_TENSORS]]
    more = [f"  and {len(apart) - _MOST_TENSORS} more, by less"] * (len(apart) > _MOST_TENSORS)
    return Section(
        "weights", [f"{which}: {len(apart)} of {len(found)} tensors", *lines, *more], False
    )


class _Stored(NamedTuple):
    dtype: str
    shape: list[int]
    spans: list[tuple[Path, int, int]]
    """Where its bytes are: a file, an offset and a length for each piece."""

    def read(self) -> Any:
        import numpy

        pieces = (numpy.memmap(file, "u1", "r", at, n) for file, at, n in self.spans if n)
        if len(self.spans) == 1:
            return next(pieces, b"")
        return numpy.frombuffer(b"".join(map(bytes, pieces)), "u1")


def _open(path: Path) -> dict[str, _Stored]:
    if path.is_dir():
        in_file, found = functools.cache(_open), {}
        for name, entry in shard_index.read(path)[1].items():
            if not all(pieces := [in_file(path / file).get(name) for _, file in entry.pieces]):
                raise UserError(f"{path} cannot be read: a piece of {name} is missing.")
            spans = [piece.spans[0] for piece in pieces if piece]
            found[name] = _Stored(cast(_Stored, pieces[0]).dtype, entry.shape, spans)
        return found
    try:
        with path.open("rb") as file:
            end = 8 + struct.unpack("<Q", file.read(8))[0]
            header = json.loads(file.read(min(end - 8, 10**8)))
        header.pop("__metadata__", None)
        offsets = {name: each["data_offsets"] for name, each in header.items()}
        if max((stop for _, stop in offsets.values()), default=0) != path.stat().st_size - end:
            raise ValueError("it is cut short")
        return {
            name: _Stored(header[name]["dtype"], header[name]["shape"], [(path, end + a, b - a)])
            for name, (a, b) in offsets.items()
        }
    except (OSError, ValueError, KeyError, struct.error) as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def _numbers(raw: Any, dtype: str) -> Any:
    values = raw.view(_NUMPY_TYPES[dtype])
    values = (values.astype("<u4") << 16).view("<f4") if dtype == "BF16" else values
    return values.astype("c16" if dtype == "C64" else "f8")


def _largest_gap(one: Any, other: Any, dtype: str) -> float | None:
    """Return the largest absolute difference, or None if the bytes are the same."""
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
    """Yield each tensor's name, its largest difference (None if identical) and a description.

    The safetensors files, or folders of shards, are read without torch, a slice at a time.
    """
    one, other = _open(first), _open(second)
    for name in one | other:
        if name not in one or name not in other:
            yield name, math.inf, f"only in the {'first' if name in one else 'second'}"
        elif one[name][:2] != other[name][:2]:
            yield name, math.inf, " -> ".join(f"{t[0]} {t[1]}" for t in (one[name], other[name]))
        else:
            gap = _largest_gap(one[name].read(), other[name].read(), one[name].dtype)
            yield name, gap, f"by up to {gap or 0:.3g}"

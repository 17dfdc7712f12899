"""Reads metrics.jsonl by name, a line at a time, and goes on past a damaged line."""

import json
import math
from array import array
from collections import defaultdict
from pathlib import Path
from typing import Any

_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


class History:
    def __init__(self, path: Path) -> None:
        self.scalars: defaultdict[str, tuple[array[float], array[float]]] = defaultdict(
            lambda: (array("d"), array("d"))
        )
        """Steps and values."""
        self.samples: defaultdict[str, list[tuple[int, Any]]] = defaultdict(list)
        self.damaged_lines: list[int] = []
        if not path.exists():
            return
        with path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                try:
                    self._add(json.loads(line.decode()))
                except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
                    if line.endswith(b"\n"):  # a torn last line is what a crash leaves
                        self.damaged_lines.append(number)

    def _add(self, row: dict[str, Any]) -> None:
        step = row.pop("step")
        if not math.isfinite(step):
            raise ValueError(step)
        for name, value in row.items():
            if isinstance(value, float | int) or value in _NOT_FINITE:
                steps, values = self.scalars[name]
                values.append(float(value))
                steps.append(step)
            elif isinstance(value, str) or (isinstance(value, dict) and "image" in value):
                self.samples[name].append((step, value))

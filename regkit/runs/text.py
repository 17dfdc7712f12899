"""Formats numbers, tables and untrusted text for a terminal."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from regkit.registry.errors import without_escape_codes


def show_number(value: float) -> str:
    return str(int(value)) if value % 1 == 0 and abs(value) < 1e9 else f"{value:.4g}"


def show_value(value: Any) -> str:
    """Return a config's value as it would be typed."""
    return (
        value
        if isinstance(value, str)
        else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    )


def show_path(path: Path) -> str:
    """Return a path to show, relative to the working directory if it is inside that.

    A `./` keeps it from being read as an option, a home folder or, by zsh, a program.
    """
    text = str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
    return f"./{text}" if text.startswith(("-", "~", "=")) else text


def printable(text: str) -> str:
    """Remove escape codes, and escape the characters that the terminal's encoding lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return without_escape_codes(text).encode(encoding, "backslashreplace").decode(encoding)


def cell(value: Any) -> str:
    text = "-" if value is None else show_number(value) if type(value) is float else str(value)
    return printable(text).replace("\n", "\\n").replace("\t", " ")


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [[cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def headline(values: Mapping[str, Any], most: int = 16) -> tuple[dict[str, Any], list[str]]:
    """Return at most `most` values, preferring the usual metrics, and a note on the rest."""
    if len(values) <= most:
        return dict(values), []
    usual = ("lr", "epoch", "val/", "test/", "train/")
    kept = set(sorted(values, key=lambda name: not name.startswith(usual))[:most])
    note = [f"and {len(values) - most} more in metrics.jsonl"]
    return {name: value for name, value in values.items() if name in kept}, note

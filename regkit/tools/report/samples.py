"""Chooses the logged text and images to show, and embeds them."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_MOST_OF_A_NAME = 20
_MOST_CHARACTERS = 20_000
_PNG = b"\x89PNG\r\n\x1a\n"


def file_inside(folder: Path, relative: Any) -> Path | None:
    """None unless it is a plain file that lies in the folder once links are followed."""
    try:
        path = (folder / relative).resolve()
        return path if path.is_relative_to(folder.resolve()) and path.is_file() else None
    except (OSError, ValueError, TypeError, RuntimeError):
        return None


def embed(
    folder: Path, logged: Mapping[str, Sequence[tuple[int, Any]]], room: int
) -> dict[str, list[dict[str, Any]]]:
    """`room` is the bytes that images may take. The newest get it first."""
    chosen = [
        (name, *sample) for name, samples in logged.items() for sample in _sharded_init(samples)
    ]
    shown: dict[str, list[dict[str, Any]]] = {name: [] for name in logged}
    chosen.sort(key=lambda sample: sample[1])
    for name, step, value in reversed(chosen):
        if isinstance(value, str):
            cut = "\n[the rest is in metrics.jsonl]" * (len(value) > _MOST_CHARACTERS)
            sample = {"text": value[:_MOST_CHARACTERS] + cut}
        else:
            sample = _image(folder, value["image"], room)
            room -= len(sample.get("image", "")) * 3 // 4
        shown[name].insert(0, {"step": step} | sample)
    return shown


def _sharded_init(samples: Sequence[tuple[int, Any]]) -> list[tuple[int, Any]]:
    gaps, last = _MOST_OF_A_NAME - 1, len(samples) - 1
    return [samples[at] for at in sorted({last * gap // gaps for gap in range(gaps + 1)})]


def _image(folder: Path, relative: Any, room: int) -> dict[str, str]:
    if not (path := file_inside(folder, relative)):
        return {"missing": f"{relative} is not a file in the run folder."}
    try:
        if path.stat().st_size > room:
            return {"missing": f"{relative} is left out, to keep this page small."}
        content = path.read_bytes()
    except OSError as error:
        return {"missing": f"{relative} cannot be read: {error.strerror}."}
    if not content.startswith(_PNG):
        return {"missing": f"{relative} is not a PNG image."}
    return {"image": "data:image/png;base64," + base64.b64encode(content).decode()}

"""Writes metrics.jsonl."""

import struct
import zlib
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, BinaryIO

from regkit import Image
from regkit.runs.creation import file_name
from regkit.runs.durable import replace_file, writing
from regkit.runs.metrics import format_row


def _png(image: Image) -> bytes:
    def chunk(tag: bytes, body: bytes) -> bytes:
        return struct.pack(">I", len(body)) + tag + body + struct.pack(">I", zlib.crc32(tag + body))

    height, width, channels = image.pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, {1: 0, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in image.pixels))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


class JsonLines:
    """Appends each row to metrics.jsonl. An image goes to media/, and its path into the row."""

    def open(self, run: Any) -> None:
        self.run, self._path = run, run.metrics_file
        self._file: BinaryIO | None = None

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        row, uses = dict(values), Counter[str]()
        for name, image in values.items():
            if isinstance(image, Image):
                # `a/b` and `a-b` give one stem, as do `a` and `A` on some file systems.
                stem = file_name(name)
                uses[stem.casefold()] += 1
                stem += f"~{uses[stem.casefold()]}" * (uses[stem.casefold()] > 1)
                row[name] = self._store(step, stem, image)
        with writing(self._path):
            # Not before the first row, because a resume replaces the file.
            self._file = self._file or self._path.open("ab")
            self._file.write(format_row(step, row))
            self._file.flush()

    def close(self, status: str) -> None:
        if self._file:
            with suppress(OSError):  # `log` has reported it
                self._file.close()

    def _store(self, step: int, stem: str, image: Image) -> dict[str, str]:
        relative = f"media/{stem}-{step:08d}.png"
        with writing(self.run.dir / "media"):
            (self.run.dir / "media").mkdir(exist_ok=True)
        replace_file(self.run.dir / relative, _png(image))
        return {"image": relative}

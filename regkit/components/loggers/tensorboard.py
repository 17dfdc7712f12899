"""Writes TensorBoard's event files."""

import textwrap
from collections.abc import Mapping
from typing import Any

from regkit import Image, require


class TensorBoard:
    """Writes to tensorboard/ in the run folder. After a resume, each step shows once."""

    optional = True

    def __init__(self) -> None:
        self._writer: Any = None

    @staticmethod
    def check_arguments() -> None:
        require("tensorboard", "PIL", extra="tensorboard", purpose="The logger 'tensorboard'")

    def open(self, run: Any) -> None:
        self.run = run

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            suffix = f".attempt{len(self.run.read_record()['attempts'])}"
            folder = self.run.dir / "tensorboard"
            self._writer = SummaryWriter(
                folder, purge_step=step, flush_secs=10, filename_suffix=suffix
            )
        for name, value in values.items():
            if isinstance(value, Image):
                self._writer.add_image(name, value.pixels, step, dataformats="HWC")
            elif isinstance(value, str):  # indented, or it would be read as Markdown
                self._writer.add_text(name, textwrap.indent(value, "    "), step)
            else:
                self._writer.add_scalar(name, value, step)
        self._writer.flush()  # a resume will not write the rows before its checkpoint again

    def close(self, status: str) -> None:
        if self._writer:
            self._writer.close()

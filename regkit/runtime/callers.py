"""Finds the line of the user's code that is behind a call."""

import linecache
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from regkit.registry.errors import is_library_file
from regkit.runs.text import show_path

_PLUGINS = "regkit.registry.files."
_OUTER_LAYERS = "cli.", "sweeps.", "lifecycle.", "launchers."
_TOOLS = "tools.build_check.check", "tools.replay", "tools.verify"
_OUTERMOST = tuple(f"regkit.{name}" for name in (*_OUTER_LAYERS, *_TOOLS))
_RELAYS = ("__torch_function__", "handle_torch_function")


@dataclass(frozen=True)
class Line:
    file: str
    number: int

    def __str__(self) -> str:
        return f"{show_path(Path(self.file))}:{self.number}"

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def package_of(frame: FrameType) -> str:
    """Return the frame's top-level package; empty for a plugin, whose module is under regkit's."""
    module = _module_of(frame)
    return "" if module.startswith(_PLUGINS) else module.partition(".")[0]


def caller() -> FrameType:
    """Return the frame that called the calling function, skipping torch's function modes."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name in _RELAYS:
        frame = frame.f_back
    return frame


def users_line(error: BaseException | None = None) -> Line | None:
    """Return the user's innermost line, now or in `error`, or else an installed package's."""
    frames: Iterable[tuple[FrameType, int]] = traceback.walk_stack(sys._getframe())
    if error:
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    installed = None
    for frame, number in frames:
        package, file = package_of(frame), frame.f_code.co_filename
        if _module_of(frame).startswith(_OUTERMOST):
            break
        if package in ("torch", "regkit", *sys.stdlib_module_names) or file.startswith("<"):
            continue
        if not is_library_file(file):
            return Line(file, number)
        installed = installed or Line(file, number)
    return installed

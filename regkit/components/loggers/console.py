"""Shows progress in the terminal."""

import re
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from regkit import Image, UserError
from regkit.debug.shared_folder import SharedFolder
from regkit.runs.text import cell, headline, printable, show_number


def _numbers(values: Mapping[str, Any]) -> str:
    shown, note = headline({n: v for n, v in values.items() if not isinstance(v, str | Image)})
    cells = [f"{cell(name)} {show_number(value)}" for name, value in shown.items()]
    return "  ".join([*cells, *note])


def _print(text: str) -> None:
    print(printable(text) + "\n", end="", flush=True)


class Console:
    """A live bar on a terminal, with evaluations and text above it; otherwise a line a row."""

    def __init__(self, bar: bool = True) -> None:
        self.wants_bar = bar
        self.total: int | None = None
        self.progress: Any = None

    def open(self, run: Any) -> None:
        record, self.shared = run.read_record(), SharedFolder(run.dir)
        self.total = record.get("total_steps")
        if self.wants_bar and self.total and sys.stdout.isatty():
            self._start_bar(record.get("checkpoint") or 0)

    def _start_bar(self, step: int) -> None:
        from rich import progress
        from rich.table import Column

        self.progress = progress.Progress(
            progress.BarColumn(20),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn(
                "{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True)
            ),
            expand=True,
            auto_refresh=False,
        )
        self.task = self.progress.add_task("", total=self.total, completed=step)
        self._is_closed = threading.Event()
        self._drawer = threading.Thread(target=self._keep_drawing, name="regkit-bar", daemon=True)
        self._was_free = True
        self._draw()  # here, or the bar could begin in the middle of a line that is being logged
        self._drawer.start()

    def _keep_drawing(self) -> None:
        while not self._is_closed.wait(0.25):
            self._draw()

    def _draw(self) -> None:
        """Redraw the bar, or hide it while a debugger's prompt is open in any of the processes."""
        live = self.progress.live
        with suppress(OSError, UserError):
            is_free = self.shared.may_draw()
            if is_free and self._was_free:  # free twice in a row, so it hides while stepping
                live.refresh() if live.is_started else live.start(refresh=True)
            else:
                live.stop()
                self.shared.stop_drawing()
            self._was_free = is_free

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        if self.progress:
            # The loss first, because a narrow terminal cuts the end off.
            names = sorted(values, key=lambda name: name in ("lr", "epoch"))
            training = {n: values[n] for n in names if not n.startswith(("val/", "test/"))}
            self.progress.update(self.task, completed=step, description=_numbers(training) or None)
        while self.progress and not self.progress.live.is_started and self.shared.waiting():
            time.sleep(0.05)  # a loader worker has the prompt
        evaluated = any(name.startswith(("val/", "test/")) for name in values)
        if (evaluated or not self.progress) and (numbers := _numbers(values)):
            _print(f"step {step}{f'/{self.total}' if self.total else ''}  {numbers}")
        for name, value in values.items():
            if isinstance(value, str):
                _print(f"{cell(name)} at step {step}:\n" + re.sub(r"(?m)^", "  | ", value))

    def close(self, status: str) -> None:
        if self.progress:
            self._is_closed.set()
            self._drawer.join()
            self.progress.stop() if self.progress.live.is_started else None
            self.shared.stop_drawing()

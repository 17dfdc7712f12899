"""Runs the points of a sweep or a study on this machine, each in a process with its share of it."""

import logging
import signal
import time
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from regkit.launchers import requeue
from regkit.launchers.forkserver import Child, ForkServer
from regkit.runs import attempts
from regkit.runs.attempts import Ending
from regkit.runs.folder import OUTPUT, RunFolder, record_of
from regkit.runs.sweeps import Point, SweepFolder
from regkit.runs.text import show_number
from regkit.runtime import cancel, devices, machine, signals

_Key = TypeVar("_Key", bound=Hashable)
_log = logging.getLogger(__name__)


def share(items: Sequence[str], slot: int, slots: int) -> Sequence[str]:
    """Return a slot's share of the items. With fewer items than slots, assign them round-robin."""
    each = len(items) // slots
    return items[slot * each : (slot + 1) * each] if each else [items[slot % len(items)]]


class Processes(Generic[_Key]):
    """Runs up to `slots` programs at a time for the sweep or the study in `folder`."""

    def __init__(self, folder: Path, slots: int | None, source: ForkServer) -> None:
        self.folder, self.source, self.slots = folder, source, slots or 1
        self.running: dict[int, tuple[_Key, Child]] = {}
        """The point and its process, by slot."""
        self._has_forwarded = False
        if self.slots == 1 and (gpus := len(devices.visible()[1])) > 1:
            _log.info(f"One point runs at a time. With --jobs {gpus}, each GPU would run one.")

    @property
    def has_room(self) -> bool:
        return len(self.running) < self.slots and not signals.listener.received

    def launch(self, key: _Key, module: str, arguments: Sequence[object], output: Path) -> None:
        slot = min(set(range(self.slots)) - self.running.keys())
        cores = max(1, machine.usable_cores() // self.slots)
        variables: dict[str, object] = {machine.CORES_VARIABLE: cores, requeue.OFF_VARIABLE: 1}
        name, visible = devices.visible()
        if visible and self.slots > 1:
            variables[name] = ",".join(share(visible, slot, self.slots))
        threads = cores if self.slots > 1 else None
        child = self.source.start(
            module, arguments, variables=variables, threads=threads, output=output
        )
        self.running[slot] = (key, child)

    def poll(self) -> list[tuple[_Key, int]]:
        """Wait a moment, and return the points that have ended, with their exit statuses."""
        if signals.listener.received and not self._has_forwarded:
            self._has_forwarded = True
            for _, child in self.running.values():
                child.send_signal(signals.listener.received)
        time.sleep(0.005)
        ended = []
        for slot, (key, child) in list(self.running.items()):
            if (status := child.poll()) is not None:
                del self.running[slot]
                ended.append((key, status))
        if ended and (self.folder / cancel.REQUEST).exists():  # a point saw its own first
            signal.raise_signal(signal.SIGTERM)
        return ended


def record_if_killed(run: RunFolder, status: int) -> None:
    """Record the end of a run whose process has exited without doing so."""
    is_unexplained = status and run.status in ("dead", "queued")
    if is_unexplained and not record_of(run).submitted:
        cause = Ending("killed", f"It exited with status {status}.", max(0, -status) or None, 0)
        attempts.end(run, cause)


class Pool(Processes[int]):
    """Runs a sweep's points, which it knows by their numbers."""

    def __init__(self, sweep: SweepFolder, source: ForkServer) -> None:
        super().__init__(sweep.dir, sweep.record["jobs"], source)
        self.sweep = sweep

    def start(self, number: int, pause: float | None = None) -> None:
        output = self.sweep.folder_of(number) / OUTPUT
        self.launch(number, "regkit.sweeps.point", [self.sweep.dir, number, pause or 0], output)

    def wait(self) -> list[Point]:
        return [self._conclude(number, status) for number, status in self.poll()]

    def _conclude(self, number: int, status: int) -> Point:
        if run := self.sweep.point(number).run:
            record_if_killed(run, status)
        point = self.sweep.point(number)
        metric = self.sweep.record["metric"]
        result = "" if point.result is None else f", {metric} {show_number(point.result)}"
        how = point.status if point.run else "failed to start"
        _log.info(f"point {number} {how}{result}: {' '.join(point.overrides)}")
        return point

"""Runs a sweep's points on this machine, each in a process with its share of it."""

import logging
import signal
import time
from collections.abc import Sequence

from regkit.launchers import requeue
from regkit.launchers.forkserver import Child, ForkServer
from regkit.runs import attempts
from regkit.runs.attempts import Ending
from regkit.runs.folder import OUTPUT, record_of
from regkit.runs.sweeps import Point, SweepFolder
from regkit.runs.text import show_number
from regkit.runtime import cancel, devices, machine, signals

_log = logging.getLogger(__name__)


def share(items: Sequence[str], slot: int, slots: int) -> Sequence[str]:
    """With fewer items than slots, they are taken in turn."""
    each = len(items) // slots
    return items[slot * each : (slot + 1) * each] if each else [items[slot % len(items)]]


class Pool:
    def __init__(self, sweep: SweepFolder, source: ForkServer) -> None:
        self.sweep, self.source, self.slots = sweep, source, sweep.record["jobs"] or 1
        self.running: dict[int, tuple[int, Child]] = {}
        """The point and its process, by slot."""
        self._has_forwarded = False
        if self.slots == 1 and (gpus := len(devices.visible()[1])) > 1:
            _log.info(f"One point runs at a time. With --jobs {gpus}, each GPU would run one.")

    @property
    def has_room(self) -> bool:
        return len(self.running) < self.slots and not signals.listener.received

    def start(self, number: int) -> None:
        slot = min(set(range(self.slots)) - self.running.keys())
        cores = max(1, machine.usable_cores() // self.slots)
        variables: dict[str, object] = {machine.CORES_VARIABLE: cores, requeue.OFF_VARIABLE: 1}
        name, visible = devices.visible()
        if visible and self.slots > 1:
            variables[name] = ",".join(share(visible, slot, self.slots))
        child = self.source.start(
            "regkit.sweeps.point",
            [self.sweep.dir, number],
            variables=variables,
            threads=cores if self.slots > 1 else None,
            output=self.sweep.folder_of(number) / OUTPUT,
        )
        self.running[slot] = (number, child)

    def wait(self) -> list[Point]:
        """A moment. Returns the points that have ended."""
        if signals.listener.received and not self._has_forwarded:
            self._has_forwarded = True
            for _, child in self.running.values():
                child.send_signal(signals.listener.received)
        time.sleep(0.005)
        ended = []
        for slot, (number, child) in list(self.running.items()):
            if (status := child.poll()) is not None:
                del self.running[slot]
                ended.append(self._conclude(number, status))
        if ended and (self.sweep.dir / cancel.REQUEST).exists():  # a point saw its own first
            signal.raise_signal(signal.SIGTERM)
        return ended

    def stop(self, number: int) -> None:
        for each, child in self.running.values():
            if each == number:
                child.send_signal(signal.SIGTERM)

    def _conclude(self, number: int, status: int) -> Point:
        point = self.sweep.point(number)
        is_unexplained = status and point.status in ("dead", "queued")
        if point.run and is_unexplained and not record_of(point.run).submitted:
            cause = Ending("killed", f"It exited with status {status}.", max(0, -status) or None, 0)
            attempts.end(point.run, cause)
            point = self.sweep.point(number)
        metric = self.sweep.record["metric"]
        result = "" if point.result is None else f", {metric} {show_number(point.result)}"
        how = point.status if point.run else "failed to start"
        _log.info(f"point {number} {how}{result}: {' '.join(point.overrides)}")
        return point

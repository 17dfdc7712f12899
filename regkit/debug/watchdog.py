"""A thread on each rank that ends a run which has stopped making progress.

It also stands in for the collectives' time-out, because it knows when a debugger is open.
"""

import faulthandler
import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any, NoReturn

from regkit.debug.hangs import RankStatus, explain, is_deadlock
from regkit.debug.shared_folder import SharedFolder, read
from regkit.registry.errors import UserError
from regkit.runs import attempts
from regkit.runs.attempts import Ending
from regkit.runs.folder import RunFolder
from regkit.runtime import active, group, logs, signals, world

COLLECTIVE_SECONDS = 2 * 3600.0
"""Long enough for the main rank to prepare a large dataset while the others wait."""
DEADLOCK_SECONDS = 60.0
_watching: list["_Watch"] = []


class HangError(UserError):
    pass


class _Watch(threading.Thread):
    def __init__(self, run: RunFolder, timeout: float | None) -> None:
        super().__init__(name="regkit-watchdog", daemon=True)
        self.folder, self.timeout, self.shared = run, timeout, SharedFolder(run.dir)
        self.here, self.watched = world.current(), threading.current_thread()
        self.interval = min(timeout or DEADLOCK_SECONDS, DEADLOCK_SECONDS) / 4
        self.is_over, self.report = threading.Event(), ""
        self._heard: dict[int, tuple[str, float]] = {}

    def run(self) -> None:
        beats, since = -1, time.monotonic()
        while not self.is_over.wait(0 if beats < 0 else self.interval):
            own, now = RankStatus.of(self.watched, active.heartbeat.step), time.monotonic()
            is_excused = (
                own.state == "debugger" or _watching[-1] is not self or self.shared.waiting()
            )
            is_working = self.timeout is None and own.state == "running"
            if beats != active.heartbeat.count or is_excused or is_working:
                beats, since = active.heartbeat.count, now
            with suppress(OSError, UserError):  # a full disk is for the loop to report
                if _watching[-1] is self and (self.timeout or now > since):
                    self._tell(own, now - since)
                if now > since:
                    self._judge(now - since)

    def _tell(self, own: RankStatus, idle: float) -> None:
        news = {"idle": idle, "at": time.time(), "seen": asdict(own)}
        (self.shared.open() / f"pulse-{self.here.rank}").write_text(json.dumps(news))
        if self.timeout:
            # If the main thread keeps the GIL, only faulthandler's own thread can still say where.
            previous = getattr(self, "dump", None)
            self.dump = (self.shared.dir / f"stack-{self.here.rank}").open("w")
            faulthandler.dump_traceback_later(2.5 * self.interval, file=self.dump)
            previous and previous.close()

    def _hear(self, rank: int) -> tuple[RankStatus, float]:
        """Where a rank is, and for how long it has been idle, by this rank's clock."""
        text, now = read(self.shared.dir / f"pulse-{rank}"), time.monotonic()
        if rank not in self._heard or (text.endswith("}") and text != self._heard[rank][0]):
            self._heard[rank] = (text if text.endswith("}") else "", now)
        text, age = self._heard[rank][0], now - self._heard[rank][1]
        news: Any = json.loads(text) if text else {"idle": 0, "seen": {}}
        seen = RankStatus(**news["seen"])
        if not text or age > 2.5 * self.interval:
            stack = read(self.shared.dir / f"stack-{rank}").partition("\n")[2].split("\n\n")[-1]
            seen = replace(
                seen, state="silent" if self.timeout else "running", site="", stack=stack
            )
        return seen, news["idle"] + age

    def _judge(self, idle: float) -> None:
        seen, idles = zip(*map(self._hear, range(self.here.size)), strict=True)
        limit = self.timeout or COLLECTIVE_SECONDS
        limit = min(limit, DEADLOCK_SECONDS) if is_deadlock(list(seen)) else limit
        if min(idle, *idles) >= limit and all(each.state != "debugger" for each in seen):
            culprit, self.report = explain(list(seen), limit)
            if self.here.size == 1 and self.watched is threading.main_thread():
                signal.pthread_kill(self.watched.ident or 0, signal.SIGURG)
                if self.is_over.wait(5):
                    return
            self._end_process(Ending("error", self.report, rank=culprit, step=seen[culprit].step))

    def _end_process(self, ending: Ending) -> NoReturn:
        """A thread that waits in a collective cannot be interrupted."""
        try:
            logging.getLogger(__name__).error(ending.message, extra=logs.FILE_ONLY)
            if attempts.end(self.folder, ending) and not signals.is_supervised():
                print(ending, file=sys.__stderr__, flush=True)
        finally:
            os._exit(1)


@contextmanager
def watching(run: RunFolder, timeout: float | None = None) -> Iterator[None]:
    """Without a `timeout`, it acts only on ranks that wait for other ranks."""
    watch = _Watch(run, timeout)

    def interrupt(*_: object) -> None:
        if watch.report:
            raise HangError(watch.report)

    with ExitStack() as stack:
        if stack.enter_context(signals.handlers_restored([signal.SIGURG])):
            signal.signal(signal.SIGURG, interrupt)
        _watching.append(watch)
        watch.start()
        try:
            yield
        except BaseException:
            if watch.here.size > 1:  # from here on, nothing would end a wait for the others
                group.abandon()
            raise
        finally:
            watch.is_over.set()
            watch.join()
            _watching.pop()
            if dump := getattr(watch, "dump", None):
                faulthandler.cancel_dump_traceback_later()
                dump.close()

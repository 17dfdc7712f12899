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
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from regkit.debug.shared_folder import SharedFolder, read
from regkit.registry.errors import UserError, is_library_file
from regkit.runs import attempts
from regkit.runs.attempts import Ending
from regkit.runs.folder import RunFolder
from regkit.runtime import active, group, logs, signals, world

COLLECTIVE_SECONDS = 2 * 3600.0
"""Long enough for the main rank to prepare a large dataset while the others wait."""
DEADLOCK_SECONDS = 60.0
_watching: list["_WatchdogThread"] = []
_WAITS_FOR_RANKS = ("/torch/distributed/", "/runtime/collectives.py", "/strategies/ddp.py")
_DEBUGGERS = ("/bdb.py", "/pydevd")


@dataclass
class RankStatus:
    """Where a rank's main thread is."""

    step: int = 0
    state: str = "running"
    """running, collective, barrier or debugger; or silent, if it has stopped reporting."""
    site: str = ""
    stack: str = ""

    @classmethod
    def of(cls, thread: threading.Thread, step: int) -> "RankStatus":
        frames = traceback.extract_stack(sys._current_frames()[thread.ident or 0])
        starts = [
            at for at, f in enumerate(frames) if f.filename.endswith("experiment/experiment.py")
        ]
        frames = traceback.StackSummary.from_list(frames[starts[-1] + 1 if starts else 0 :])
        own = [at for at, frame in enumerate(frames) if not is_library_file(frame.filename)]
        state = "running"
        if any(part in frame.filename for frame in frames for part in _DEBUGGERS):
            state = "debugger"
        elif frames and any(part in frames[-1].filename for part in _WAITS_FOR_RANKS):
            below = frames[own[-1] + 1 :] if own else []
            state = "barrier" if any(frame.name == "barrier" for frame in below) else "collective"
        elif frames and _waits_in_torchs_ddp(frames):
            state = "collective"
        site = f"{Path(frames[own[-1]].filename).name}:{frames[own[-1]].lineno}" if own else ""
        stack = "".join(traceback.format_list(frames[own[0] if own else 0 :]))
        return cls(step, state, site, stack)


def _waits_in_torchs_ddp(frames: traceback.StackSummary) -> bool:
    """Return whether the rank may be waiting in torch's DDP.

    DDP has no frame of its own while the backward pass waits for the other ranks' gradients.
    """
    is_lightning = any("experiment/lightning/" in frame.filename for frame in frames)
    in_backward = is_lightning and frames[-1].name == "_engine_run_backward"
    in_ddp = frames[-1].filename.endswith("nn/parallel/distributed.py")
    return world.current().size > 1 and (in_backward or in_ddp)


def _rank_list(ranks: list[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks[:8]) + ", ..." * (len(ranks) > 8)


def is_deadlock(seen: list[RankStatus]) -> bool:
    """Return whether some ranks wait in a barrier and all others in another collective."""
    return {each.state for each in seen} == {"barrier", "collective"}


def explain(seen: list[RankStatus], seconds: float) -> tuple[int, str]:
    """Return the rank that most likely caused the hang, and the report."""
    at_barrier = [rank for rank, each in enumerate(seen) if each.state == "barrier"]
    behind = [rank for rank, each in enumerate(seen) if each.state in ("running", "silent")]
    missing = [rank for rank in range(len(seen)) if rank not in at_barrier]
    culprit = min(behind or missing or at_barrier, key=lambda rank: seen[rank].step)
    lines = [f"No progress for {seconds:g} s."]
    if at_barrier and missing:
        site = seen[at_barrier[0]].site
        lines[0] += (
            f" {f'The barrier at {site}' if site else 'A barrier'} has {_rank_list(at_barrier)}, "
            f"and is missing {_rank_list(missing)}."
        )
        if any("engine/evaluation.py" in seen[rank].stack for rank in at_barrier):
            lines[0] += " A task that calls collectives in evaluation needs whole_batch = True."
    elif len(behind) == len(seen) > 1 and len({each.step for each in seen}) == 1:
        lines[0] += " No rank is in a collective on the host, so they may be waiting for NCCL."
    elif behind:
        lines[0] += f" rank {culprit} is behind." * (len(seen) > 1)
    else:
        lines[0] += " All ranks wait in collectives that do not match."
    groups: dict[str, list[int]] = {}
    for rank, each in enumerate(seen):
        doing = {"running": "busy", "silent": "not answering"}.get(
            each.state, f"waiting in a {each.state}"
        )
        text = f"step {each.step}, {doing}" + f" at {each.site}" * bool(each.site)
        groups.setdefault(text, []).append(rank)
    lines += [f"  rank {', '.join(map(str, ranks))}: {text}" for text, ranks in groups.items()]
    if stack := seen[culprit].stack.rstrip():
        lines += [f"The stack of rank {culprit}:", stack]
    return culprit, "\n".join(lines)


class HangError(UserError):
    pass


class _WatchdogThread(threading.Thread):
    def __init__(self, run: RunFolder, timeout: float | None) -> None:
        super().__init__(name="regkit-watchdog", daemon=True)
        self.folder, self.timeout, self.shared = run, timeout, SharedFolder(run.dir)
        self.here, self.watched = world.current(), threading.current_thread()
        self.interval = min(timeout or DEADLOCK_SECONDS, DEADLOCK_SECONDS) / 4
        self.is_over, self.report = threading.Event(), ""
        self._last_read: dict[int, tuple[str, float]] = {}

    def run(self) -> None:
        beats, since, stack = -1, time.monotonic(), ""
        while not self.is_over.wait(0 if beats < 0 else self.interval):
            own, now = RankStatus.of(self.watched, active.heartbeat.step), time.monotonic()
            is_debugging = own.state == "debugger" or self.shared.waiting()
            is_paused = is_debugging or _watching[-1] is not self
            # NCCL's calls return at once, so a rank waits for them on some line that needs the GPU.
            may_wait = active.heartbeat.is_training and own.stack == stack
            is_working = self.timeout is None and own.state == "running" and not may_wait
            stack = own.stack
            if beats != active.heartbeat.count or is_paused or is_working:
                beats, since = active.heartbeat.count, now
            with suppress(OSError, UserError):  # a full disk is for the loop to report
                if _watching[-1] is self and (self.timeout or now > since):
                    self._write_status(own, now - since)
                if now > since:
                    self._fail_if_hung(now - since)

    def _write_status(self, own: RankStatus, idle: float) -> None:
        record = {"idle": idle, "at": time.time(), "seen": asdict(own)}
        (self.shared.open() / f"pulse-{self.here.rank}").write_text(json.dumps(record))
        if self.timeout:
            # If the main thread keeps the GIL, only faulthandler's own thread can still say where.
            previous = getattr(self, "dump", None)
            self.dump = (self.shared.dir / f"stack-{self.here.rank}").open("w")
            faulthandler.dump_traceback_later(2.5 * self.interval, file=self.dump)
            previous and previous.close()

    def _read_status(self, rank: int) -> tuple[RankStatus, float]:
        """Return a rank's status, and how long it has been idle by this rank's clock."""
        text, now = read(self.shared.dir / f"pulse-{rank}"), time.monotonic()
        if rank not in self._last_read or (text.endswith("}") and text != self._last_read[rank][0]):
            self._last_read[rank] = (text if text.endswith("}") else "", now)
        text, age = self._last_read[rank][0], now - self._last_read[rank][1]
        record: Any = json.loads(text) if text else {"idle": 0, "seen": {}}
        seen = RankStatus(**record["seen"])
        if not text or age > 2.5 * self.interval:
            stack = read(self.shared.dir / f"stack-{rank}").partition("\n")[2].split("\n\n")[-1]
            state = "silent" if self.timeout else "running"
            seen = replace(seen, state=state, site="", stack=stack)
        return seen, record["idle"] + age

    def _fail_if_hung(self, idle: float) -> None:
        seen, idles = zip(*map(self._read_status, range(self.here.size)), strict=True)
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
        """Record the ending and exit, since a thread in a collective cannot be interrupted."""
        try:
            logging.getLogger(__name__).error(ending.message, extra=logs.FILE_ONLY)
            if attempts.end(self.folder, ending) and not signals.is_supervised():
                print(ending, file=sys.__stderr__, flush=True)
        finally:
            os._exit(1)


@contextmanager
def watching(run: RunFolder, timeout: float | None = None) -> Iterator[None]:
    """Run a watchdog during the block.

    Without a `timeout`, it acts only on ranks that wait for others, or stay on one line.
    """
    watch = _WatchdogThread(run, timeout)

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
            if watch.here.size > 1:  # without the watchdog, a wait for the others would never end
                group.abandon()
            raise
        finally:
            watch.is_over.set()
            watch.join()
            _watching.pop()
            if dump := getattr(watch, "dump", None):
                faulthandler.cancel_dump_traceback_later()
                dump.close()

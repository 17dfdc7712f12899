"""What `breakpoint()` does in a run, and the debugger after a failure."""

import os
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from regkit.debug.shared_folder import SharedFolder
from regkit.kinds.schema import DebugConfig
from regkit.registry.errors import UserError, describe, user_traceback
from regkit.runtime import active, world


@dataclass
class _State:
    keys: DebugConfig = field(default_factory=DebugConfig)
    is_loader_worker: bool = False
    step: int = 0
    visits: Counter[str] = field(default_factory=Counter)
    """How often each line has been reached in this step."""


state = _State()


def reset() -> None:
    vars(state).update(vars(_State()))


def is_off() -> bool:
    return os.environ.get("PYTHONBREAKPOINT") == "0"


def hook(*, rank: int | Iterable[int] | None = None, header: str | None = None) -> None:
    here = world.current()
    ranks = None if rank is None else [rank] if isinstance(rank, int) else list(rank)
    if is_off():
        return
    if ranks and not any(0 <= each < here.size for each in ranks):
        raise UserError(f"breakpoint(rank={rank}): the ranks go from 0 to {here.size - 1}.")
    if ranks is None or here.rank in ranks:
        _stop_in(sys._getframe(1), header)


def stop_in_next_part(header: str) -> None:
    """Open the debugger at the next line of the user's code, or of any module's forward."""
    debugger = _debugger("the replayed step", header)
    debugger.skips_machinery = True
    debugger.set_trace(sys._getframe(1))


def _stop_in(frame: FrameType, header: str | None) -> None:
    site = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
    if not SharedFolder.here().has_passed(site):
        when = f" in step {active.heartbeat.step}" if active.heartbeat.step else ""
        when = " in a loader worker" if state.is_loader_worker else when
        # Last, because from here on the debugger steps into whatever runs.
        _debugger(site, header or f"Breakpoint{when}.").set_trace(frame)


def after_failure(error: BaseException) -> None:
    """Open the debugger if `debug.post_mortem` is set. A loader worker opens its own."""
    last = error.__traceback__
    is_failure = isinstance(error, Exception) and not is_quit(error)
    if not (state.keys.post_mortem and is_failure and last):
        return
    if hasattr(error, "worker_traceback") or hasattr(error, "was_debugged"):
        return
    while last.tb_next:
        last = last.tb_next
    site = (
        f"{type(error).__name__} in {Path(last.tb_frame.f_code.co_filename).name}:{last.tb_lineno}"
    )
    with suppress(UserError, OSError):  # a full disk, say, is the failure to report
        debugger = _debugger(
            site, describe(error) if isinstance(error, UserError) else user_traceback(error)
        )
        debugger.reset()
        debugger.interaction(None, error.__traceback__)


def is_quit(error: BaseException) -> bool:
    return type(error).__name__ == "BdbQuit"


def _debugger(site: str, header: str) -> Any:
    from regkit.debug import prompt  # pdb is slow to import

    if state.step != active.heartbeat.step:
        state.step, state.visits = active.heartbeat.step, Counter()
    state.visits[site] += 1
    who = f"worker {os.getpid()}" if state.is_loader_worker else f"step {state.step}"
    place = f"{site}, {who}, visit {state.visits[site]}"
    return prompt.make(state.keys.debugger, state.keys.wait.total_seconds(), site, place, header)

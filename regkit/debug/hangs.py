"""Says who waits for whom, from each rank's Python stack."""

import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path

from regkit.registry.errors import is_library_file

_WAITS_FOR_RANKS = ("/torch/distributed/", "/regkit/engine/strategies/ddp.py")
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
        site = f"{Path(frames[own[-1]].filename).name}:{frames[own[-1]].lineno}" if own else ""
        return cls(
            step, state, site, "".join(traceback.format_list(frames[own[0] if own else 0 :]))
        )


def _named(ranks: list[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks[:8]) + ", ..." * (len(ranks) > 8)


def is_deadlock(seen: list[RankStatus]) -> bool:
    """Some wait in a barrier that the others, who wait elsewhere, can never reach."""
    return {each.state for each in seen} == {"barrier", "collective"}


def explain(seen: list[RankStatus], seconds: float) -> tuple[int, str]:
    """The rank that is most to blame, and the report."""
    at_barrier = [rank for rank, each in enumerate(seen) if each.state == "barrier"]
    behind = [rank for rank, each in enumerate(seen) if each.state in ("running", "silent")]
    missing = [rank for rank in range(len(seen)) if rank not in at_barrier]
    culprit = min(behind or missing or at_barrier, key=lambda rank: seen[rank].step)
    lines = [f"No progress for {seconds:g} s."]
    if at_barrier and missing:
        site = seen[at_barrier[0]].site
        lines[0] += (
            f" The barrier at {site} has {_named(at_barrier)}, and is missing {_named(missing)}."
        )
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

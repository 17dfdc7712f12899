"""Each start of a run's processes is an attempt. This records how one begins and ends."""

import signal
import weakref
from dataclasses import asdict, dataclass
from typing import Any

from regkit.config.secrets import redact
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.migrations import RunRecord
from regkit.runs.mirror.state import FAILED_UPLOAD, state_of
from regkit.runs.run_json import RunJson

_STOPS = ("signal", "max_time", "paused", "quit")
_STATUS = {"finished": "finished"} | dict.fromkeys(_STOPS, "stopped")
_numbers: weakref.WeakKeyDictionary[RunFolder, int] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Ending:
    how: str
    """finished, one of `_STOPS`, error, diverged, refused, killed, or lost (a peer went)."""
    message: str = ""
    signal: int | None = None
    rank: int | None = None
    step: int | None = None

    @property
    def status(self) -> str:
        return _STATUS.get(self.how, "failed")

    @property
    def exit_status(self) -> int:
        if self.how == "signal":
            return 128 + (self.signal or 0)
        return {"finished": 0, "max_time": 0, "paused": 0, "refused": 2, "quit": 130}.get(
            self.how, 1
        )

    def __str__(self) -> str:
        name = signal.Signals(self.signal).name if self.signal else ""
        if self.how == "killed":
            return f"rank {self.rank} was killed by {name}." if name else self.message
        if self.how == "quit":
            return f"Quit in the debugger on rank {self.rank}"
        if self.how in ("signal", "max_time"):
            return f"Stopped by {name or 'trainer.max_time'}"
        return "Paused by its search" if self.how == "paused" else self.message


def bind_to_attempt(run: RunFolder, number: int) -> None:
    """Limit what this process records through `run` to that attempt, counted from 1.

    A node that was cut off may learn of its end long after the others have begun the next.
    """
    _numbers[run] = number


def queue(run: RunFolder) -> int:
    """Mark the run as waiting, and return the number of the attempt that will follow."""
    _numbers.pop(run, None)
    return RunJson(run.dir).queue()


def end(run: RunFolder, ending: Ending) -> bool:
    """Record how the attempt ended, and return whether this call did so.

    Only the first cause is kept, because the other ranks' errors follow from it.
    """
    # Read without the lock first, or hundreds of ranks would wait for it.
    own = _own_ending(run, record_of(run))
    if own and (own.how != "lost" or ending.how == "lost"):
        return False

    def status_after(record: RunRecord) -> str | None:
        if _is_settled(record, ending) or _is_past(run, record):
            return None
        if ending.how != "refused":
            return ending.status
        # Nothing ran, so the run is what it was.
        earlier = record.attempts if record.status == "queued" else record.attempts[:-1]
        return Ending(_last_real_ending(earlier)).status

    known = asdict(ending) | {"message": redact(ending.message) or None}
    ended = {name: value for name, value in known.items() if value is not None}
    return RunJson(run.dir).end_attempt(ended, status_after)


def _last_real_ending(attempts: list[dict[str, Any]]) -> str:
    earlier = [(each["ended"] or {}).get("how") for each in attempts]
    return str(next((how for how in reversed(earlier) if how != "refused"), "refused"))


def status_as_point(run: RunFolder) -> str:
    """Return the run's status, or `diverged` or `paused`, which in a sweep are results."""
    if (status := run.status) not in ("failed", "stopped"):
        return status
    how = _last_real_ending(record_of(run).attempts)
    return how if (status, how) in (("failed", "diverged"), ("stopped", "paused")) else status


def _is_settled(record: RunRecord, ending: Ending) -> bool:
    if record.requeued and ending.how in ("killed", "lost", "signal"):
        return True  # SLURM has ended the attempt in order to requeue it
    if not record.attempts or record.status == "queued":
        return False
    ended = record.attempts[-1]["ended"]
    return ended is not None and (ended["how"] != "lost" or ending.how == "lost")


def _is_past(run: RunFolder, record: RunRecord) -> bool:
    """Return whether the run has moved on from the attempt that this process belongs to."""
    begun = len(record.attempts) + (record.status == "queued" and not record.requeued)
    return bool(_numbers.get(run, begun) < begun)


def _ending_of(attempt: dict[str, Any]) -> Ending | None:
    ended = attempt["ended"]
    return ended and Ending(**{n: ended[n] for n in Ending.__annotations__ if n in ended})


def _own_ending(run: RunFolder, record: RunRecord) -> Ending | None:
    number = _numbers.get(run, 0)
    return _ending_of(record.attempts[number - 1]) if 0 < number <= len(record.attempts) else None


def last_ending(run: RunFolder) -> Ending | None:
    """Return how the last attempt ended, or None while the run waits or runs."""
    record = record_of(run)
    if _is_past(run, record):
        return _own_ending(run, record)
    is_waiting = record.status == "queued" and not record.requeued
    return None if is_waiting or not record.attempts else _ending_of(record.attempts[-1])


def last_error_line(run: RunFolder) -> str:
    """Return the last line of the run's ending message, which in a traceback is the exception."""
    return str(last_ending(run) or "").strip().rpartition("\n")[2]


def exit_status(run: RunFolder) -> int:
    """Return the exit status for a command that has waited for a run to end."""
    if run.status == "dead":
        return 1
    if run.status != "failed" and state_of(run.dir).error:
        return FAILED_UPLOAD
    ending = last_ending(run)
    if ending is None or ending.status != run.status:  # cancelled in the queue
        return 128 + signal.SIGTERM
    return ending.exit_status

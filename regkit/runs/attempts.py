"""Each start of a run's processes is an attempt. This records how one begins and ends."""

import signal
from dataclasses import asdict, dataclass
from typing import Any

from regkit.config.secrets import redact
from regkit.runs.folder import RunFolder, now, updating

_STATUS = {"finished": "finished", "signal": "stopped", "max_time": "stopped", "quit": "stopped"}


@dataclass(frozen=True)
class Ending:
    how: str
    """finished, signal, max_time, quit, error, refused, killed, or lost (another rank went)."""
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
        return {"finished": 0, "max_time": 0, "refused": 2, "quit": 130}.get(self.how, 1)

    def __str__(self) -> str:
        name = signal.Signals(self.signal).name if self.signal else ""
        if self.how == "killed":
            return f"rank {self.rank} was killed by {name}." if name else self.message
        if self.how == "quit":
            return f"Quit in the debugger on rank {self.rank}"
        if self.how in ("signal", "max_time"):
            return f"Stopped by {name or 'trainer.max_time'}"
        return self.message


def _close_abandoned(record: dict[str, Any]) -> None:
    if record["attempts"] and record["attempts"][-1]["ended"] is None:
        record["attempts"][-1]["ended"] = {"how": "killed"}


def queue(run: RunFolder) -> None:
    with updating(run) as record:
        _close_abandoned(record)
        record["status"] = "queued"
        for name in ("submitted", "job", "requeued"):
            record.pop(name, None)


def requeue(run: RunFolder, job: str) -> None:
    with updating(run) as record:
        record |= {"status": "queued", "job": record.get("job", job), "requeued": True}


def begin(run: RunFolder, facts: dict[str, Any]) -> None:
    with updating(run) as record:
        _close_abandoned(record)
        record["attempts"].append({"started": now(), **facts, "ended": None})
        record["status"] = "running"
        record.pop("requeued", None)


def end(run: RunFolder, ending: Ending) -> bool:
    """Record the first cause only: what the other ranks see afterwards follows from it."""
    with updating(run) as record:
        if record.get("requeued") and ending.how in ("killed", "lost", "signal"):
            return False  # SLURM clearing the way
        if not record["attempts"] or record["status"] == "queued":
            record["attempts"].append({"started": now(), "ended": None})
        attempt = record["attempts"][-1]
        if attempt["ended"] is not None and attempt["ended"]["how"] != "lost":
            return False
        known = asdict(ending) | {"message": redact(ending.message) or None, "at": now()}
        attempt["ended"] = {name: value for name, value in known.items() if value is not None}
        record["status"] = ending.status
        if ending.how == "refused":  # nothing ran, so the run is what it was
            earlier = [each["ended"]["how"] for each in record["attempts"]]
            last = next((how for how in reversed(earlier) if how != "refused"), "refused")
            record["status"] = Ending(last).status
    return True


def last_ending(run: RunFolder) -> Ending | None:
    """None while the run waits or runs."""
    record = run.read_record()
    is_waiting = record["status"] == "queued" and not record.get("requeued")
    if is_waiting or not record["attempts"] or not (ended := record["attempts"][-1]["ended"]):
        return None
    return Ending(**{name: ended[name] for name in Ending.__annotations__ if name in ended})


def exit_status(run: RunFolder) -> int:
    """Of a run that is over, for a command that has waited for it."""
    if run.status == "dead":
        return 1
    ending = last_ending(run)
    if ending is None or ending.status != run.status:  # cancelled in the queue
        return 128 + signal.SIGTERM
    return ending.exit_status

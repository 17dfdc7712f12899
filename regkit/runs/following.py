"""Reads a run's log, also while it grows."""

import time
from collections.abc import Iterator
from pathlib import Path

from regkit.registry.errors import UserError
from regkit.runs.folder import RunFolder, record_of


def log_of(run: RunFolder, rank: int | None) -> Path:
    """Return a rank's log file. Without a rank, prefer the redirected output to rank 0's log."""
    record = record_of(run)
    if rank is None:
        waits_in_sweep = record.in_sweep and not record.attempts
        is_redirected = record.prints_to_file or waits_in_sweep
        is_there = run.output_file.exists() or record.status == "queued"
        return run.output_file if is_redirected and is_there else run.log_file(0)
    ranks = max((attempt.get("processes", 0) for attempt in record.attempts), default=0)
    if ranks and rank >= ranks:
        raise UserError(f"There is no rank {rank}: the run's ranks go from 0 to {ranks - 1}.")
    return run.log_file(rank)


def read(run: RunFolder, log: Path, *, follow: bool, start: int = 0) -> Iterator[str]:
    """Yield the log's lines. With `follow`, go on until the run ends, through any requeue."""
    while True:
        is_last = not (follow and run.is_active())
        if log.exists():
            with log.open("rb") as file:  # NFS shows new lines only after reopening
                file.seek(start)
                for line in file:
                    if is_last or line.endswith(b"\n"):
                        start += len(line)
                        yield line.decode(errors="replace").rstrip("\r\n")
        if is_last:
            return
        time.sleep(0.2)

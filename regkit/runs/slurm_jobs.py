"""Asks SLURM's own programs about jobs. None of this needs sacct."""

import os
import re
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

from regkit.registry.errors import UserError

UNKNOWN = "UNKNOWN"
_QUEUE_CACHE_SECONDS = 2
_queues: dict[tuple[str, ...], tuple[float, dict[str, str] | None]] = {}


class SlurmError(UserError):
    @property
    def is_transient(self) -> bool:
        """Whether the controller is busy or restarting. The request may or may not have arrived."""
        return bool(re.search("timed out|Unable to contact|temporarily|Zero Bytes", str(self)))


def call(*command: str, environment: Mapping[str, str] = os.environ) -> str:
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            stdin=subprocess.DEVNULL,
            text=True,
            errors="replace",
            env=environment,
        )
    except FileNotFoundError:
        raise SlurmError(
            f"There is no {command[0]} on {os.uname().nodename}. Run this on a SLURM login node."
        ) from None
    if done.returncode:
        raise SlurmError(done.stderr.strip() or f"{command[0]} exited with {done.returncode}.")
    return done.stdout


def parse_id(job: str) -> tuple[str, list[str]]:
    """Return a job's number and cluster options. A job on another cluster is `id;cluster`."""
    number, _, cluster = job.partition(";")
    if not re.fullmatch(r"\d+(_\d+)?", number):
        raise SlurmError(f"{job!r} is not a SLURM job id, such as sbatch --parsable prints.")
    return number, [f"--clusters={cluster}"] if cluster else []


def state(job: str, record: Path) -> str | None:
    """Return a state such as RUNNING, None once the job has ended, or UNKNOWN if squeue fails."""
    states = _queue_of(job, record)
    return UNKNOWN if states is None else states.get(parse_id(job)[0])


def has_elements(array: str, record: Path) -> bool:
    """Return whether SLURM is known to have an element of this array left."""
    prefix = f"{parse_id(array)[0]}_"
    return any(name.startswith(prefix) for name in _queue_of(array, record) or ())


def _queue_of(job: str, record: Path) -> dict[str, str] | None:
    """Return the state of each job of the run's owner, or None if squeue fails.

    One squeue call is briefly cached for all the owner's runs, unless `record` was written since.
    """
    (_, where), written = parse_id(job), record.stat()
    command = ("squeue", *where, "--noheader", "--all", "--array", f"--user={written.st_uid}")
    asked, states = _queues.get(command, (0.0, None))
    if asked < max(written.st_mtime, time.time() - _QUEUE_CACHE_SECONDS):
        asked, states = time.time(), None
        # People filter their own squeue with these.
        unfiltered = {n: v for n, v in os.environ.items() if not n.startswith("SQUEUE_")}
        try:
            listing = call(*command, "--format=%i %A %T", environment=unfiltered)
            # A part of a heterogeneous job is listed as 12+1, and knows itself as 13.
            rows = re.findall(r"(?m)^(\S+) (\d+) (\w+)$", listing)
            states = {own if "+" in name else name: state for name, own, state in rows}
        except SlurmError:
            pass
        _queues[command] = (asked, states)
    return states


def facts(job: str) -> dict[str, str]:
    listing = call("scontrol", "--oneliner", "show", "job", job)
    # The first of each, as a comment or a path further on may look like a field.
    return dict(reversed(re.findall(r"(\w+)=(\S*)", listing.partition(" UserId=")[2])))


def cancel(jobs: list[str], *options: str) -> None:
    for cluster in {job.partition(";")[2] for job in jobs}:
        there = [parse_id(job) for job in jobs if job.partition(";")[2] == cluster]
        call("scancel", *options, *there[0][1], *(number for number, _ in there))
    _queues.clear()

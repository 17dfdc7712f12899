"""Requeues a run's SLURM batch job at the time limit and after preemption."""

import hashlib
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from regkit.registry.errors import UserError
from regkit.runs import slurm_jobs
from regkit.runs.attempts import Ending
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.run_json import RunJson
from regkit.runtime import signals, world
from regkit.runtime.patching import patched

MAX_REQUEUES = 20
OFF_VARIABLE = "REGKIT_NO_REQUEUE"
_PAUSES = (1, 3, 9)
_one_at_a_time, _requeued = threading.Lock(), threading.Event()
_log = logging.getLogger(__name__)


def _restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT") or 0)


def _limit(run: RunFolder) -> int:
    return int(run.config["launcher"].get("max_requeues", MAX_REQUEUES))


def _is_submitted_by_regkit(run: RunFolder) -> bool:
    record = record_of(run)
    job = (record.job or "").partition(";")[0]
    return bool(record.submitted) and job == world.job_id()


def at_start(run: RunFolder) -> None:
    """Turn requeuing off at `max_requeues`, since SLURM requeues a preempted job by itself."""
    if _restarts() and _is_submitted_by_regkit(run) and _restarts() >= _limit(run):
        try:
            slurm_jobs.call("scontrol", "update", f"JobId={world.job_id()}", "Requeue=0")
        except slurm_jobs.SlurmError as error:
            _log.warning(f"The job may be requeued more than max_requeues times: {error}")


@contextmanager
def on_time_limit(run: RunFolder) -> Iterator[None]:
    """On the main rank, requeue at the time limit's SIGTERM, since SLURM waits for no save."""

    def requeue_if_ending(first_signal: int) -> None:
        _try_to_requeue(run, Ending("signal", signal=first_signal), only_if_ending=True)

    _requeued.clear()
    with patched(signals.listener, "on_sigterm", requeue_if_ending):
        yield


def after(run: RunFolder, ending: Ending) -> None:
    """Requeue the job if SLURM stopped it. The main rank calls this after the checkpoint."""
    if job := _try_to_requeue(run, ending):
        RunJson(run.dir).requeue(job)


def _try_to_requeue(run: RunFolder, ending: Ending, only_if_ending: bool = False) -> str | None:
    """Requeue the job if the ending calls for it, with retries. Return its id if it is requeued."""
    job = world.job_id()
    is_from_slurm = ending.signal in (signal.SIGUSR1, signal.SIGTERM)
    if not job or not is_from_slurm or os.environ.get(OFF_VARIABLE):
        return None
    for pause in (*_PAUSES, None):
        try:
            with _one_at_a_time:
                if _requeued.is_set() or _requeue(run, ending, job, only_if_ending):
                    _requeued.set()
            break
        except slurm_jobs.SlurmError as error:
            if pause is None or not error.is_transient:
                _log.warning(f"The job could not be requeued: {error}")
                break
            time.sleep(pause)
    return job if _requeued.is_set() else None


def _requeue(run: RunFolder, ending: Ending, job: str, only_if_ending: bool) -> bool:
    facts = slurm_jobs.facts(job)
    if int(facts.get("Restarts", 0)) > _restarts():  # SLURM has done it already
        return True
    if only_if_ending and facts.get("JobState") == "RUNNING":  # a requeue would cut the save short
        return False
    if not _should_requeue(run, ending, facts):
        return False
    if _restarts() >= _limit(run):
        if not only_if_ending:
            _log.warning(f"Not requeued: that was done {_restarts()} times (max_requeues).")
        return False
    slurm_jobs.call("scontrol", "requeue", job)
    return True


def _should_requeue(run: RunFolder, ending: Ending, facts: dict[str, str]) -> bool:
    if facts.get("BatchFlag", "0") == "0":
        return False
    if facts.get("JobState") == "RUNNING":
        return ending.signal == signal.SIGUSR1 or facts.get("PreemptTime", "None") != "None"
    # It is ending, perhaps by scancel. The warning may have been too late, or never have come.
    was_warned = ending.signal == signal.SIGUSR1 or _is_submitted_by_regkit(run)
    is_preempted = facts.get("JobState") == "PREEMPTED"
    return is_preempted or (was_warned and facts.get("Reason") == "TimeLimit")


def command_digest(*command: Any) -> str:
    return hashlib.sha256(repr(command).encode()).hexdigest()[:16]


def remember(run: RunFolder, digest: str) -> None:
    """Record which command made this run, since a requeue reruns a user's script from the top."""
    if job := world.job_id():
        RunJson(run.dir).set_allocation(job, digest, _restarts())


def earlier_run(digest: str, out: Path | None) -> Path | None:
    """Return the run that this same command made before the job was requeued."""
    if not _restarts():
        return None
    job = world.job_id()
    folders = [out] if out else sorted(Path("runs").glob(f"*/*-job{job}-*"), key=lambda f: f.name)
    for folder in folders:
        try:
            made = RunJson(folder).read().allocation or {}
        except UserError:
            continue
        if (made.get("job"), made.get("command")) == (job, digest) and (
            out or made["restarts"] < _restarts()
        ):
            return folder
    return None

"""`regkit cancel`. It asks through a file, which reaches a run on any host. Imports no torch."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from regkit.runs import locks, slurm_jobs
from regkit.runs.durable import writing
from regkit.runs.folder import LAUNCHER_LOCK, RunFolder, active_job, is_live, record_of
from regkit.runs.migrations import RunRecord
from regkit.runs.run_json import RunJson
from regkit.runs.studies import StudyFolder, is_study
from regkit.runs.sweeps import SweepFolder, is_sweep
from regkit.runtime import signals

REQUEST = ".cancel"


@contextmanager
def listening_for_cancel(folder: Path) -> Iterator[None]:
    """Turn a request to cancel into a SIGTERM during the block."""
    is_over = threading.Event()

    def watch() -> None:
        while not is_over.wait(0.5):
            if (folder / REQUEST).exists() and signals.listener.is_installed:
                signals.listener.own_sigterms += 1
                os.kill(os.getpid(), signal.SIGTERM)
                return

    thread = threading.Thread(target=watch, name="regkit-cancel", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def waiting_job(run: RunFolder) -> str | None:
    """Return the run's submission if it still waits in a scheduler that regkit cannot query."""
    record = record_of(run)
    is_waiting = record.status == "queued" and record.submitted and not record.job
    return str(record.submitted) if is_waiting else None


def cancel(folder: Path, timeout: float) -> tuple[list[RunFolder], bool]:
    """Cancel a run, sweep or study. Return the active runs, and whether all ended in `timeout`."""
    sweep: SweepFolder | StudyFolder | None = None
    if is_study(folder):
        sweep = study = StudyFolder(folder)
        slurm_jobs.cancel(study.active_jobs(), "--state=PENDING")
        runs = list({run.dir: run for run in map(study.run_of, study.points()) if run}.values())
    else:
        sweep = points = SweepFolder(folder) if is_sweep(folder) else None
        runs = [p.run for p in points.points() if p.run] if points else [RunFolder(folder)]
    runs = [run for run in runs if run.is_active()]
    # The requests for these runs stay, so that each stops as soon as it starts.
    in_a_queue = {run.dir for run in runs if waiting_job(run)}

    def is_waiting(record: RunRecord) -> bool:
        is_queued = record.status == "queued" and not record.job
        return is_queued and bool(record.in_sweep or record.submitted)

    for run in (each for each in runs if not is_live(each)):
        RunJson(run.dir).mark_stopped(only_if=is_waiting)
    jobs = {run.dir: job for run in runs if (job := active_job(run))}
    # The sweep first, so that it does not take a point's end for a failure. A job gets its signal
    # from scancel, unless SLURM cannot be reached from here.
    folders = [*([sweep.dir] if sweep else []), *(run.dir for run in runs if run.dir not in jobs)]
    requests = [each / REQUEST for each in folders]
    for request in requests:
        with writing(request):
            request.touch()
    slurm_jobs.cancel(sweep.active_jobs() if isinstance(sweep, StudyFolder) else [*jobs.values()])
    deadline = time.monotonic() + timeout
    while any(r.is_active() for r in runs) or (sweep and locks.is_held(sweep.dir / LAUNCHER_LOCK)):
        if time.monotonic() > deadline:
            return runs, False
        time.sleep(0.2)
    for request in (each for each in requests if each.parent not in in_a_queue):
        request.unlink(missing_ok=True)
    for run in runs:
        RunJson(run.dir).mark_stopped(only_if=lambda now: now.status in ("queued", "running"))
    return runs, True

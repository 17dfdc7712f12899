"""What regkit records around a launcher that only submits: a single job, or an array."""

from collections.abc import Sequence
from typing import Any

from regkit.registry.errors import UserError
from regkit.runs import slurm_jobs
from regkit.runs.durable import writing
from regkit.runs.folder import RunFolder, updating


def _is_slurm(launcher: Any) -> bool:
    return getattr(launcher, "submits_to_slurm", False) is True


def _make_log_folder(run: RunFolder) -> None:
    with writing(run.output_file):
        run.output_file.parent.mkdir(exist_ok=True)  # SLURM would fail the job without a word


def get_ready(launcher: Any, run: RunFolder) -> None:
    _make_log_folder(run)
    if _is_slurm(launcher):
        log = run.output_file
        with updating(run) as record:  # where this job's part of the log begins, for --wait
            record["output_offset"] = log.stat().st_size if log.exists() else 0


def record_job(launcher: Any, run: RunFolder, job: str) -> None:
    with updating(run) as record:
        record["submitted"] = True
        if _is_slurm(launcher):
            slurm_jobs.parse_id(job := job.strip())
            record |= {"job": job, "prints_to_file": True}


def submit_array(launcher: Any, runs: Sequence[RunFolder], at_a_time: int | None) -> None:
    for run in runs:
        _make_log_folder(run)
    jobs = launcher.launch_array(runs, at_a_time)
    if isinstance(jobs, str) or len(jobs := list(jobs or ())) != len(runs):
        raise UserError(
            f"{type(launcher).__name__}.launch_array has to return a job id for each of its "
            f"{len(runs)} runs, and returned {jobs!r}. Cancel any jobs that it has submitted."
        )
    for run, job in zip(runs, jobs, strict=True):
        record_job(launcher, run, str(job))

"""Helpers for steering a job on the test cluster."""

import time
from pathlib import Path

from support import call, wait_for

import regkit
from regkit.runs import slurm_jobs

QUICK = "launcher=slurm", "launcher.time=1h"
HELD = "launcher.options.hold=true"


def job_of(folder):
    return regkit.Run(folder).read_record()["job"]


def facts(folder):
    return slurm_jobs.facts(job_of(folder))


def reach(folder, step):
    wait_for(Path(folder, f"fault-{step}").exists)


def release(folder, after=1.5):
    """Lets a waiting step end, once a signal has had time to arrive."""
    time.sleep(after)
    Path(folder, "go").touch()


def restart_now(job, restarts, folder):
    def is_pending():
        now = slurm_jobs.facts(job)
        return (now["JobState"], now["Restarts"]) == ("PENDING", str(restarts))

    wait_for(is_pending, 60)
    assert regkit.Run(folder).status == "queued"
    Path(folder, "go").unlink()
    time.sleep(2)  # SLURM fails a job that starts in the second in which it was last ended
    call(["scontrol", "update", f"JobId={job}", "StartTime=now"])


def until_over(folder):
    wait_for(lambda: not regkit.Run(folder).is_active())

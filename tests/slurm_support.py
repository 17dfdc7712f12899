"""Helpers for steering a job on the test cluster."""

from datetime import datetime, timedelta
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


def restart_now(job, restarts, folder):
    def is_pending():
        now = slurm_jobs.facts(job)
        return (now["JobState"], now["Restarts"]) == ("PENDING", str(restarts))

    wait_for(is_pending, 60)
    assert regkit.Run(folder).status == "queued"
    Path(folder, "go").unlink()
    # SLURM fails a job that starts in the second in which it was last ended.
    requeued = datetime.fromisoformat(slurm_jobs.facts(job)["SubmitTime"])
    wait_for(lambda: datetime.now() > requeued + timedelta(seconds=3))
    call(["scontrol", "update", f"JobId={job}", "StartTime=now"])


def until_over(folder):
    wait_for(lambda: not regkit.Run(folder).is_active())

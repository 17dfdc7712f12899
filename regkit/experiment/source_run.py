"""What a job that scores another run's weights, as `evaluate` does, takes from that run."""

import logging
import shlex
from pathlib import Path

from regkit.config.differences import differences
from regkit.kinds.cross_checks import takes_steps
from regkit.kinds.plan import Plan
from regkit.runs.folder import RunFolder, run_around
from regkit.runs.forks import copy_notes
from regkit.runs.text import show_path

_log = logging.getLogger(__name__)


def source_of(plan: Plan) -> RunFolder | None:
    """Return the run whose weights the job scores, if there is one."""
    job = plan.parts["job"]
    path = job.arguments.get("source")
    if takes_steps(job) or not isinstance(path, Path):
        return None
    return run_around(path)


def follow_source(run: RunFolder, plan: Plan) -> None:
    """On the main rank, before the data is built, so that it is scaled and numbered as it was."""
    if (source := source_of(plan)) is None:
        return
    job, folder = plan.parts["job"], source.dir
    copy_notes(source, run.dir, for_other_data=True)
    changed = [
        f"\n  {change}"
        for change in differences(source.config, plan.config)
        if change.key[0] == "model" or change.key[:2] == ("data", "train")
        if None not in (change.old, change.new)
    ]
    if changed:
        shown = shlex.quote(show_path(folder))
        _log.warning(
            f"{shown} was trained with other settings, so these scores may come from another "
            f"model, or from samples that it was trained on:{''.join(changed)}\n"
            "For its own settings: "
            f"regkit run {shown}/config.yaml job={job.name} job.source={shown}"
        )

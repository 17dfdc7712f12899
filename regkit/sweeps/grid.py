"""Starts the unfinished points of a sweep over a grid."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from regkit.experiment.run import Run
from regkit.launchers import forkserver
from regkit.lifecycle.preparing import prepare_resume
from regkit.lifecycle.submitting import submit_array
from regkit.registry.errors import UserError
from regkit.registry.plugins import code_from
from regkit.registry.snapshot import Snapshot
from regkit.runs.folder import is_live, updating
from regkit.runs.sweeps import Point, SweepFolder
from regkit.runtime.logs import each_message_once
from regkit.sweeps.pool import Pool


def launch(sweep: SweepFolder, launchers: dict[int, Any]) -> None:
    """`launchers` has each point to start. Those with equal launchers share a job array."""
    arrays: dict[str, list[Run]] = {}
    here: list[int] = []
    for number, launcher in launchers.items():
        if hasattr(launcher, "launch_array"):
            run = Run(sweep.folder_of(number))
            arrays.setdefault(repr(run.config["launcher"]), []).append(run)
        else:
            here.append(number)
    try:
        for runs in arrays.values():
            submit_array(launchers[int(runs[0].dir.name)], runs, sweep.record["jobs"])
        if here:
            _run_here(sweep, here[::-1])
    finally:
        _mark_unstarted(sweep, list(launchers))


def _run_here(sweep: SweepFolder, waiting: list[int]) -> None:
    with forkserver.opened() as source:
        pool = Pool(sweep, source)
        while pool.running or (waiting and pool.has_room):
            while waiting and pool.has_room:
                if sweep.point(number := waiting.pop()).status == "queued":  # not cancelled since
                    pool.start(number)
            pool.wait()


def _mark_unstarted(sweep: SweepFolder, numbers: list[int]) -> None:
    for run in (Run(sweep.folder_of(number)) for number in numbers):
        record = run.read_record()
        if record["status"] == "queued" and not record.get("submitted"):
            with updating(run) as record:
                record["status"] = "stopped"


@each_message_once()
def reopen(sweep: SweepFolder, overrides: Sequence[str]) -> dict[int, Any]:
    """Applies the overrides to the points that will go on, and returns their launchers."""
    keys = {text.partition("=")[0].lstrip("+~") for text in overrides}
    if swept := keys & {axis["key"].lstrip("+") for axis in sweep.record["axes"]}:
        raise UserError(f"{swept.pop()} is swept, so it cannot be set for all points.")
    extends = bool(keys & {"trainer.steps", "trainer.epochs"})
    prepared = {}
    with code_from(Snapshot.open(sweep.code_dir)):
        try:
            for point in sweep.points():
                if _is_under_way(point):
                    if overrides:
                        raise UserError(
                            f"It is {point.status}, so it would miss the overrides. "
                            "Wait for it, or cancel it."
                        )
                elif point.run and (extends or point.status != "finished"):
                    with ExitStack() as stack:
                        folder = sweep.folder_of(point.number)
                        prepared[point.number] = prepare_resume(folder, overrides, "loaded", stack)
        except UserError as error:
            for each in prepared.values():
                each.undo()
            raise UserError(
                f"Nothing was started, because of point {point.number}. {error}"
            ) from None
    if not prepared and any(not key.startswith("launcher") for key in keys):
        raise UserError(
            "Every point is finished, so the overrides would have no effect. "
            "Raise trainer.steps or trainer.epochs too, to go on."
        )
    return {number: each.launcher for number, each in prepared.items() if not each.is_finished}


def _is_under_way(point: Point) -> bool:
    """Not so one that a killed sweep left waiting, which looks queued now that we hold the lock."""
    if point.run is None or point.status not in ("queued", "running"):
        return False
    record = point.run.read_record()
    return bool(is_live(point.run) or record.get("submitted") or record.get("job"))

"""Starts a sweep, or continues one."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, chdir, suppress
from pathlib import Path
from typing import Any

from regkit.experiment.builder import PartBuilder
from regkit.experiment.data_fingerprints import FILE_NAME as FINGERPRINTS
from regkit.experiment.run import Run
from regkit.launchers import forkserver
from regkit.lifecycle import changes
from regkit.lifecycle.preparing import PlannedRun, Prepared, claim, create_or_claim, prepare_resume
from regkit.lifecycle.start import submit_array
from regkit.registry.errors import UserError, require
from regkit.registry.plugins import code_from
from regkit.registry.snapshot import Snapshot
from regkit.runs import attempts, creation
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.migrations import RunRecord
from regkit.runs.own_files import SWEEP_NAMES, refuse_taken
from regkit.runs.run_json import RunJson
from regkit.runs.sweeps import RECORD, SweepFolder, is_sweep
from regkit.runs.text import show_path
from regkit.runtime import cancel, signals, world
from regkit.runtime.cuda_guard import cuda_forbidden
from regkit.runtime.logs import each_message_once
from regkit.sweeps import repeating
from regkit.sweeps.creating import CheckedSweep, Settings, check_trial, space_of
from regkit.sweeps.pool import Pool

Ended = tuple[SweepFolder, int]
"""The sweep, and the signal that stopped it or 0."""


@cuda_forbidden()
def start(experiment: str, overrides: Sequence[str], out: Path | None, settings: Settings) -> Ended:
    _refuse_many_ranks()
    home, out = Path.cwd(), out and creation.local_path(out)
    checked = CheckedSweep(experiment, overrides, settings)
    name = checked.record["name"]
    folder = out or creation.default_folder(home, name, "sweep")
    if (folder / "run.json").exists():
        raise UserError(f"{folder} holds a single run. Choose another --out.")
    if not is_sweep(folder):
        launchers = {
            n: PartBuilder(plan.parts).part("launcher") for n, plan in enumerate(checked.plans)
        }
        for number, launcher in launchers.items():
            if hasattr(launcher, "preview_launch"):  # it may refuse
                launcher.preview_launch(PlannedRun(folder / str(number), checked.plans[number]))
        names = [*SWEEP_NAMES, *map(str, range(checked.record["trials"] or len(checked.plans)))]
        with ExitStack() as stack:
            if create_or_claim(folder, stack, checked.create, names, RECORD):
                return _run_remaining(SweepFolder(folder), launchers)
    return resume(folder, (), checked.settings, checked)


@cuda_forbidden()
def resume(
    folder: Path, overrides: Sequence[str], settings: Settings, repeat: CheckedSweep | None = None
) -> Ended:
    """Continue a sweep. `repeat` is its command, if given again, perhaps with more values."""
    _refuse_many_ranks()
    with ExitStack() as stack:
        claim(SweepFolder(folder).dir, stack)
        sweep = SweepFolder(folder)
        record, places = sweep.record, repeating.match(sweep, repeat) if repeat else []
        if record["trials"]:
            require("optuna", extra="optuna", purpose="A search")
            has_results = any(
                point.status in ("finished", "paused", "pruned") and point.result is not None
                for point in sweep.points()
            )
            if overrides or (has_results and settings.metric not in (None, record["metric"])):
                raise UserError("A search compares its trials, so their config and metric stay.")
        elif settings.trials:
            raise UserError(f"{folder} is a grid. --trials applies to a search.")
        _refuse_changed_data(sweep, overrides)
        if repeat and not record["trials"]:
            repeating.add_points(sweep, repeat, places)
        settings.apply_to(record)
        refuse_taken(sweep.dir, [*map(str, range(len(record["points"]), record["trials"] or 0))])
        if record["trials"]:
            drawn = sum("repeats" not in entry for entry in record["points"])
            _check_further_trials(sweep, drawn < record["trials"] or bool(settings.seeds))
        launchers = {} if record["trials"] else reopen(sweep, overrides)
        sweep.save()
        return _run_remaining(sweep, launchers)


@each_message_once()
def _refuse_changed_data(sweep: SweepFolder, overrides: Sequence[str]) -> None:
    """Check the points that `reopen` leaves out, since the sweep ranks them with the others."""
    by_data: dict[bytes, RunFolder] = {}  # one point stands for all that have read the same files
    for point in sweep.points():
        if point.run and (point.status == "finished" or sweep.record["trials"]):
            with suppress(FileNotFoundError):
                by_data.setdefault((point.run.dir / FINGERPRINTS).read_bytes(), point.run)
    with code_from(Snapshot.open(sweep.code_dir)):
        for run in by_data.values():
            changes.refuse_changed_data(run, overrides)


@each_message_once()
def _check_further_trials(search: SweepFolder, wants_more: bool) -> None:
    """Refuse a search whose trials would all fail on an unset variable and use up its budget."""
    points = search.points()
    is_open = any(point.status not in ("finished", "pruned", "diverged") for point in points)
    if is_open or wants_more:
        with code_from(Snapshot.open(search.code_dir)):
            for overrides in space_of(search).extremes():
                with chdir(Path.cwd()):  # a plugin may call os.chdir
                    check_trial(search, overrides)


def _run_remaining(sweep: SweepFolder, launchers: dict[int, Any]) -> Ended:
    trials = sweep.record["trials"]
    what = f"A search of {trials} trials" if trials else f"{len(launchers)} points to run"
    logging.getLogger(__name__).info(f"{what} in {show_path(sweep.dir)}")
    if trials:
        from regkit.sweeps.search import Search

        Search(sweep).run()
    else:
        launch(sweep, launchers)
    return sweep, signals.listener.received


def _refuse_many_ranks() -> None:
    if world.current().size > 1:
        raise UserError("A sweep starts its points itself. Run it once, without srun or torchrun.")


def launch(sweep: SweepFolder, launchers: dict[int, Any]) -> None:
    """Start each point in `launchers`. Those with equal launchers share a job array."""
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
    def is_unstarted(record: RunRecord) -> bool:
        return record.status == "queued" and not record.submitted

    for run_json in (RunJson(sweep.folder_of(number)) for number in numbers):
        if is_unstarted(run_json.read()):  # read before writing, since the disk may be full
            run_json.mark_stopped(only_if=is_unstarted)


@each_message_once()
def reopen(sweep: SweepFolder, overrides: Sequence[str]) -> dict[int, Any]:
    """Apply the overrides to the points that will go on, and return their launchers."""
    keys = {text.partition("=")[0].lstrip("+~") for text in overrides}
    if swept := keys & set(sweep.keys):
        raise UserError(f"{swept.pop()} is swept, so it cannot be set for all points.")
    prepared: dict[int, Prepared] = {}
    checked: dict[str, Any] = {}
    unchecked: dict[int, Any] = {}
    with code_from(Snapshot.open(sweep.code_dir)):
        try:
            for point in sweep.points():
                if not (point.run and changes.should_reopen_point(point, keys)):
                    continue
                # A point that never began was checked when it was made, and is again as it starts.
                launcher = repr(point.run.config["launcher"])
                if launcher in checked and not (overrides or record_of(point.run).attempts):
                    unchecked[point.number] = checked[launcher]
                    continue
                with ExitStack() as stack:
                    each = prepare_resume(point.run.dir, overrides, "loaded", stack)
                prepared[point.number] = each
                checked |= {} if each.is_finished else {launcher: each.launcher}
        except UserError as error:
            for each in prepared.values():
                each.undo()
            raise UserError(
                f"Nothing was started, because of point {point.number}. {error}"
            ) from None
    if not prepared and any(not key.startswith("launcher") for key in keys):
        raise UserError(
            "Every point is finished or has diverged, so the overrides would have no effect. "
            "Raise trainer.steps or trainer.epochs too, to go on."
        )
    for folder in map(sweep.folder_of, unchecked):
        (folder / cancel.REQUEST).unlink(missing_ok=True)
        attempts.queue(RunFolder(folder))
    launchers = {number: each.launcher for number, each in prepared.items() if not each.is_finished}
    return dict(sorted((launchers | unchecked).items()))

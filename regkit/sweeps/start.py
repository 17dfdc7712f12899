"""Starts a sweep, or continues one."""

import logging
import shlex
from collections.abc import Sequence
from contextlib import ExitStack, chdir
from pathlib import Path
from typing import Any

from regkit.experiment.builder import PartBuilder
from regkit.experiment.run import Run
from regkit.launchers import forkserver
from regkit.lifecycle import changes
from regkit.lifecycle.preparing import PlannedRun, claim, create_or_claim, prepare_resume
from regkit.lifecycle.start import submit_array
from regkit.registry.errors import UserError, require
from regkit.registry.plugins import code_from
from regkit.registry.snapshot import Snapshot
from regkit.runs import creation
from regkit.runs.migrations import RunRecord
from regkit.runs.own_files import SWEEP_NAMES, refuse_taken
from regkit.runs.run_json import RunJson
from regkit.runs.sweeps import RECORD, SweepFolder, is_sweep
from regkit.runs.text import show_path
from regkit.runtime import signals, world
from regkit.runtime.cuda_guard import cuda_forbidden
from regkit.runtime.logs import each_message_once
from regkit.sweeps.creating import CheckedSweep, Settings, check_trial, space_of
from regkit.sweeps.pool import Pool

Ended = tuple[SweepFolder, int]
"""With the signal that stopped it, or 0."""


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
                return _go(SweepFolder(folder), launchers)
    _refuse_if_another(SweepFolder(folder), checked)
    return resume(folder, (), checked.settings)


@cuda_forbidden()
def resume(folder: Path, overrides: Sequence[str], settings: Settings) -> Ended:
    _refuse_many_ranks()
    with ExitStack() as stack:
        claim(SweepFolder(folder).dir, stack)
        sweep = SweepFolder(folder)
        record = sweep.record
        if record["trials"]:
            require("optuna", extra="optuna", purpose="A search")
            has_results = any(
                point.status == "finished" and point.result is not None for point in sweep.points()
            )
            if overrides or (has_results and settings.metric not in (None, record["metric"])):
                raise UserError("A search compares its trials, so their config and metric stay.")
        elif settings.trials:
            raise UserError(f"{folder} is a grid. --trials applies to a search.")
        settings.apply_to(record)
        refuse_taken(sweep.dir, [*map(str, range(len(record["points"]), record["trials"] or 0))])
        _refuse_changed_data(sweep, overrides)
        if record["trials"]:
            _check_further_trials(sweep)
        launchers = {} if record["trials"] else reopen(sweep, overrides)
        sweep.save()
        return _go(sweep, launchers)


@each_message_once()
def _refuse_changed_data(sweep: SweepFolder, overrides: Sequence[str]) -> None:
    """Check the points that `reopen` leaves out, since the sweep ranks them with the others."""
    with code_from(Snapshot.open(sweep.code_dir)):
        for point in sweep.points():
            if point.run and (point.status == "finished" or sweep.record["trials"]):
                changes.refuse_changed_data(point.run, overrides)


@each_message_once()
def _check_further_trials(search: SweepFolder) -> None:
    """Refuse a search whose trials would all fail for a lost variable, and use up its budget."""
    points = search.points()
    is_open = any(point.status in ("unstarted", "queued", "stopped", "dead") for point in points)
    if is_open or len(points) < search.record["trials"]:
        with code_from(Snapshot.open(search.code_dir)):
            for overrides in space_of(search).extremes():
                with chdir(Path.cwd()):  # a plugin may call os.chdir
                    check_trial(search, overrides)


def _go(sweep: SweepFolder, launchers: dict[int, Any]) -> Ended:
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


def _refuse_if_another(sweep: SweepFolder, checked: CheckedSweep) -> None:
    is_search = bool(checked.record["trials"])
    is_same = (
        sweep.record["axes"] == checked.record["axes"]
        and bool(sweep.record["trials"]) == is_search
        and sweep.record.get("sampler") == checked.record.get("sampler")
        and not checked.code.edited_since(Snapshot.open(sweep.code_dir))
    )
    if is_same and is_search:
        is_same = checked.has_templates_of(sweep)
    elif is_same:
        found = []
        for point, plan in zip(sweep.points(), checked.plans, strict=True):
            if point.run:
                changes.keep_stored_defaults(point.run, plan)
                found += changes.config_changes(point.run, plan)
        is_same = not found or (
            not any(map(changes.is_another_experiment, found))
            and sweep.record["overrides"] == checked.record["overrides"]
        )
    if not is_same:
        raise UserError(
            f"{show_path(sweep.dir)} holds a sweep with other points, config or code. "
            "Choose another --out, or continue that one: "
            f"regkit resume {shlex.quote(show_path(sweep.dir))}"
        )
    for point, plan in () if is_search else zip(sweep.points(), checked.plans, strict=True):
        if point.run:
            changes.refuse_other_weights(point.run, plan)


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
    def is_unstarted(record: RunRecord) -> bool:
        return record.status == "queued" and not record.submitted

    for run_json in (RunJson(sweep.folder_of(number)) for number in numbers):
        if is_unstarted(run_json.read()):  # a look first, since the disk may be full
            run_json.mark_stopped(only_if=is_unstarted)


@each_message_once()
def reopen(sweep: SweepFolder, overrides: Sequence[str]) -> dict[int, Any]:
    """Apply the overrides to the points that will go on, and return their launchers."""
    keys = {text.partition("=")[0].lstrip("+~") for text in overrides}
    if swept := keys & set(sweep.keys):
        raise UserError(f"{swept.pop()} is swept, so it cannot be set for all points.")
    prepared = {}
    with code_from(Snapshot.open(sweep.code_dir)):
        try:
            for point in sweep.points():
                if changes.should_reopen_point(point, keys):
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
            "Every point is finished or has diverged, so the overrides would have no effect. "
            "Raise trainer.steps or trainer.epochs too, to go on."
        )
    return {number: each.launcher for number, each in prepared.items() if not each.is_finished}

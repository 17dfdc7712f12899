"""Starts a sweep, or continues one."""

import logging
import shlex
from collections.abc import Sequence
from contextlib import ExitStack, chdir, suppress
from pathlib import Path
from typing import Any

from regkit.config.differences import Difference, differences
from regkit.config.problems import ConfigError
from regkit.experiment import data_fingerprints
from regkit.experiment.builder import PartBuilder
from regkit.experiment.run import Run
from regkit.kinds.plan import Plan, check_experiment
from regkit.launchers import forkserver
from regkit.lifecycle.changes import (
    is_another_experiment,
    refuse_other_weights,
    with_todays_defaults,
)
from regkit.lifecycle.preparing import PlannedRun, claim, create_or_claim, prepare_resume
from regkit.lifecycle.start import submit_array
from regkit.registry.errors import UserError, require
from regkit.registry.plugins import code_from
from regkit.registry.snapshot import Snapshot
from regkit.runs import creation, exports
from regkit.runs.folder import RunFolder, is_live, updating
from regkit.runs.own_files import SWEEP_NAMES, refuse_taken
from regkit.runs.sweeps import RECORD, Point, SweepFolder, is_sweep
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
    return resume(folder, (), settings)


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
            is_left_out = point.status == "finished" or sweep.record["trials"]
            if is_left_out and point.run and (point.run.dir / data_fingerprints.FILE_NAME).exists():
                with suppress(ConfigError):  # its data may be gone
                    plan = check_experiment(point.run.config_file, overrides)
                    data_fingerprints.refuse_changed(point.run, plan.parts, overrides)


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
        and not checked.code.edited_since(Snapshot.open(sweep.code_dir))
    )
    if is_same and is_search:
        is_same = checked.has_templates_of(sweep)
    elif is_same:
        pairs = zip(sweep.points(), checked.plans, strict=True)
        changes = [c for p, plan in pairs if p.run for c in _differences(p.run, plan)]
        is_same = not changes or (
            not any(map(is_another_experiment, changes))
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
            refuse_other_weights(point.run, plan)


def _differences(run: RunFolder, plan: Plan) -> list[Difference]:
    """Compare two configs, apart from keys that a later regkit has added with their defaults."""
    changes = list(differences(run.config, plan.config))
    if changes and all(change.old is None for change in changes):
        return list(differences(with_todays_defaults(run), plan.config))
    return changes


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
    if swept := keys & set(sweep.keys):
        raise UserError(f"{swept.pop()} is swept, so it cannot be set for all points.")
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
                elif point.run and _goes_on(point.status, point.run, keys):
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


def _goes_on(status: str, run: RunFolder, overridden: set[str]) -> bool:
    lengths = {"trainer.steps", "trainer.epochs", "trainer.tokens"}
    if status == "diverged":  # it would again, unless a setting changes
        return any(not key.startswith("launcher") for key in overridden - lengths)
    if status != "finished" or overridden & lengths:
        return True
    return bool(exports.damage(run)) and exports.can_rewrite(run)


def _is_under_way(point: Point) -> bool:
    """Not so one that a killed sweep left waiting, which looks queued now that we hold the lock."""
    if point.run is None or point.status not in ("queued", "running"):
        return False
    record = point.run.read_record()
    return bool(is_live(point.run) or record.get("submitted") or record.get("job"))

"""Starts a sweep, or continues one."""

import logging
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from regkit.config.differences import differences
from regkit.experiment.builder import PartBuilder
from regkit.lifecycle.changes import is_another_experiment
from regkit.lifecycle.preparing import claim
from regkit.registry.errors import UserError, require
from regkit.registry.snapshot import Snapshot
from regkit.runs import creation
from regkit.runs.sweeps import SweepFolder, is_sweep
from regkit.runs.text import show_path
from regkit.runtime import signals, world
from regkit.runtime.cuda_guard import cuda_forbidden
from regkit.sweeps import grid
from regkit.sweeps.creating import CheckedSweep, Settings

Ended = tuple[SweepFolder, int]
"""With the signal that stopped it, or 0."""


@cuda_forbidden()
def start(experiment: str, overrides: Sequence[str], out: Path | None, settings: Settings) -> Ended:
    _refuse_many_ranks()
    checked = CheckedSweep(experiment, overrides, settings)
    name = checked.record["name"]
    folder = out.expanduser().resolve() if out else creation.default_folder(name, "sweep")
    if is_sweep(folder):
        _refuse_if_another(SweepFolder(folder), checked)
        return resume(folder, (), settings)
    if (folder / "run.json").exists():
        raise UserError(f"{folder} holds a single run. Choose another --out.")
    with ExitStack() as stack:
        creation.make_room(folder)
        claim(folder, stack)
        sweep = checked.create(folder)
        launchers = (PartBuilder(plan.parts).part("launcher") for plan in checked.plans)
        return _go(sweep, dict(enumerate(launchers)))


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
        launchers = {} if record["trials"] else grid.reopen(sweep, overrides)
        sweep.save()
        return _go(sweep, launchers)


def _go(sweep: SweepFolder, launchers: dict[int, Any]) -> Ended:
    trials = sweep.record["trials"]
    what = f"A search of {trials} trials" if trials else f"{len(launchers)} points to run"
    logging.getLogger(__name__).info(f"{what} in {show_path(sweep.dir)}")
    if trials:
        from regkit.sweeps.search import Search

        Search(sweep).run()
    else:
        grid.launch(sweep, launchers)
    return sweep, signals.listener.received


def _refuse_many_ranks() -> None:
    if world.current().size > 1:
        raise UserError("A sweep starts its points itself. Run it once, without srun or torchrun.")


def _refuse_if_another(sweep: SweepFolder, checked: CheckedSweep) -> None:
    is_search = bool(checked.record["trials"])
    is_same = (
        sweep.record["axes"] == checked.record["axes"]
        and bool(sweep.record["trials"]) == is_search
        and Snapshot.open(sweep.code_dir).files == checked.code.files
    )
    if is_same and is_search:
        is_same = checked.has_templates_of(sweep)
    elif is_same:
        pairs = zip(sweep.points(), checked.plans, strict=True)
        changes = [c for p, plan in pairs if p.run for c in differences(p.run.config, plan.config)]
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

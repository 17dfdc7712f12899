"""Compares a repeated `regkit sweep` with the sweep in its folder, and adds its new points."""

import functools
import shlex
from collections.abc import Iterable
from typing import NoReturn

from regkit.config.secrets import redact
from regkit.experiment.builder import PartBuilder
from regkit.lifecycle import changes
from regkit.lifecycle.preparing import PlannedRun
from regkit.registry.errors import UserError
from regkit.registry.snapshot import Snapshot
from regkit.runs import creation
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.own_files import refuse_taken
from regkit.runs.sweeps import Point, SweepFolder
from regkit.runs.text import show_path
from regkit.sweeps.creating import CheckedSweep, create_point


def match(sweep: SweepFolder, checked: CheckedSweep) -> list[int]:
    """Return the place in `checked` of each point of a stored grid, or refuse another sweep."""
    old, new = sweep.record, checked.record
    if bool(old["trials"]) != bool(new["trials"]):
        _refuse(sweep, ["it is a search" if old["trials"] else "it is a grid, and not a search"])
    if edited := checked.code.edited_since(Snapshot.open(sweep.code_dir)):
        _refuse(sweep, (f"{name} has been edited, added or deleted" for name in edited))
    if old["trials"]:
        if found := list(checked.differences_from_search(sweep)):
            _refuse(sweep, found)
        return []
    keys = SweepFolder(sweep.dir, new).keys
    if lost := [key for key in sweep.keys if key not in keys]:
        _refuse(sweep, [f"it sweeps {lost[0]}, and this command does not"])
    # A key that is swept only now gives an old point several candidates.
    candidates: dict[tuple[str, ...], list[int]] = {}
    for place, entry in enumerate(new["points"]):
        values = dict(zip(keys, _values(entry["overrides"]), strict=True))
        candidates.setdefault(tuple(values[key] for key in sweep.keys), []).append(place)
    fixed = [{text for text in r["overrides"] if _key(text) not in keys} for r in (old, new)]
    places = []
    for point in sweep.points():
        if not (free := candidates.get(_values(point.overrides))):
            _refuse(sweep, [f"this command lacks its point {shlex.join(point.overrides)}"])
        found_by_place = {n: _differences(point, checked, n, fixed[0] == fixed[1]) for n in free}
        place = min(free, key=lambda each: len(found_by_place[each]))
        if found_by_place[place]:
            _refuse(sweep, found_by_place[place])
        if point.run:
            changes.refuse_other_weights(point.run, checked.plans[place])
        free.remove(place)
        places.append(place)
    return places


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+")


def _values(overrides: list[str]) -> tuple[str, ...]:
    return tuple(text.partition("=")[2] for text in overrides)


def _differences(
    point: Point, checked: CheckedSweep, place: int, is_same_command: bool
) -> list[str]:
    """Return how a stored point's config differs from the command's point at `place`.

    A resume may have changed how a point runs, and the first command still continues it.
    """
    if point.run is None:
        return []
    changes.keep_stored_defaults(point.run, checked.plans[place])
    found = changes.config_changes(point.run, checked.plans[place])
    is_same = is_same_command and not any(map(changes.is_another_experiment, found))
    return [] if is_same else [f"{change} (in point {point.number})" for change in found]


def _refuse(sweep: SweepFolder, causes: Iterable[str]) -> NoReturn:
    folder, listing = show_path(sweep.dir), "".join(f"\n  {redact(each)}" for each in causes)
    raise UserError(
        f"{folder} holds a different sweep:{listing}\n"
        f"Choose another --out, or continue that one: regkit resume {shlex.quote(folder)}"
    )


def add_points(sweep: SweepFolder, checked: CheckedSweep, places: list[int]) -> None:
    """Number the points that `match` has left over after the old ones, and make their folders."""
    added = sorted(set(range(len(checked.plans))) - set(places))
    plans = {sweep.folder_of(n): checked.plans[at] for n, at in enumerate(added, len(places))}
    if not plans:
        return
    # A command that was killed here has left runs that never began, and that no point names.
    runs = (RunFolder(folder) for folder in plans if (folder / "run.json").exists())
    left = {run.dir for run in runs if record_of(run).in_sweep and not record_of(run).attempts}
    refuse_taken(sweep.dir, [folder.name for folder in plans if folder not in left])
    for folder, plan in plans.items():
        if hasattr(launcher := PartBuilder(plan.parts).part("launcher"), "preview_launch"):
            launcher.preview_launch(PlannedRun(folder, plan))  # it may refuse
    for folder, plan in plans.items():
        if not creation.create_atomically(folder, functools.partial(create_point, sweep, plan)):
            create_point(sweep, plan, folder)
    sweep.record |= {name: checked.record[name] for name in ("overrides", "axes")}
    sweep.record["points"] = [checked.record["points"][place] for place in (*places, *added)]
    sweep.save()

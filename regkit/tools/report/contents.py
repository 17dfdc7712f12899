"""Reads the runs and sweeps that some paths name, and groups and ranks them for the page."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from regkit.kinds.goal import Mode, lower_is_better
from regkit.registry.errors import UserError
from regkit.registry.names import suggest
from regkit.runs import groups
from regkit.runs.groups import Group, Grouping
from regkit.runs.members import Member, read_members
from regkit.runs.metrics import BEST, NOT_FINITE_AT, STEP_NUMBERS
from regkit.runs.records import differing, run_folders
from regkit.runs.sweeps import RECORD, SweepFolder, is_sweep, with_verdict
from regkit.tools.report import entry
from regkit.tools.report.entry import Entry, as_value
from regkit.tools.report.history import Series, mean_curve
from regkit.tools.report.studies import read_studies

_LONGEST_NAME = 60


@dataclass
class Contents:
    title: str
    runs: list[Entry] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    """The config keys that differ, with those that were swept or that a fork changed first."""
    tables: list[dict[str, Any]] = field(default_factory=list)
    sweeps: list[dict[str, Any]] = field(default_factory=list)
    means: list[dict[str, Any]] = field(default_factory=list)
    """For each set of runs that is averaged, its settings, best first."""
    goal: dict[str, Any] | None = None
    """What `--metric` ranks all runs by."""
    damage: list[str] = field(default_factory=list)
    """The problems that concern no single run."""


class Goal(NamedTuple):
    metric: str
    lower: bool


class _Sweep:
    """A sweep's record. Unlike `SweepFolder.points`, it leaves the points' own files to `entry`."""

    def __init__(self, folder: Path) -> None:
        sweep = SweepFolder(folder)
        record = sweep.record
        self.dir, self.is_search = folder, bool(record["trials"])
        self.goal, self.over = Goal(str(record["metric"]), sweep.lower_is_better), sweep.mean_over
        self.axes = [
            {"key": key, "is_log": bool(axis["is_log"])}
            for key, axis in zip(sweep.keys, record["axes"], strict=True)
        ]
        points = record["points"]
        self.values = [[text.partition("=")[2] for text in point["overrides"]] for point in points]
        self.verdicts = [point.get("verdict") for point in points]
        self.folders = [folder / str(number) for number in range(len(points))]

    def describe(self, entries: dict[Path, Entry]) -> dict[str, Any]:
        """Return the sweep's chart data, and set the statuses that only the sweep knows."""
        points = []
        for folder, values, verdict in zip(self.folders, self.values, self.verdicts, strict=True):
            run = entries[folder.resolve()]
            if self.is_search and not (folder / "run.json").exists():
                run.status, run.damage = "unstarted", []  # a trial makes its own folder
            run.status = with_verdict(run.status, verdict and str(verdict))
            points.append({"run": run.label, "values": values})
        return self.goal._asdict() | {"axes": self.axes, "points": points}


def gather(
    paths: Sequence[Path],
    mean_over: list[str] | None = None,
    metric: str | None = None,
    mode: Mode = "auto",
    url_of: Callable[[Path], str | None] = lambda folder: None,
) -> Contents:
    """Read the runs, sweeps and studies at or below `paths`.

    Without `mean_over` or `metric`, each sweep keeps its own. `url_of` names a mirror's copy.
    """
    # Not resolved, so that a link keeps the name that the user knows it by.
    roots = [Path(os.path.abspath(path.expanduser())) for path in paths]
    base = Path(
        os.path.commonpath([root.parent for root in roots if not url_of(root)] or [Path("/")])
    )

    def label(folder: Path) -> str:
        return url_of(folder) or str(folder.relative_to(base))

    title = ", ".join(map(label, roots[:3])) + f" and {len(roots) - 3} more" * (len(roots) > 3)
    contents = Contents(title)
    folders, sweeps = _find(roots, label, contents.damage)
    if not folders:
        named = ", ".join(map(str, paths))
        raise UserError(f"There is no run in {named}. Name a run, a sweep or a folder of runs.")
    members = dict(zip(folders, read_members(folders.values()), strict=True))
    contents.tables = read_studies(roots, members, label, contents.damage)
    goal = _chosen_goal(metric, mode, sweeps, list(members.values()))
    contents.goal = goal._asdict() if goal else None
    for sweep in sweeps:
        sweep.goal = goal or sweep.goal
    averaged = _to_average(members, sweeps, mean_over, goal)
    goals = {members[each.resolve()]: sweep.goal for sweep in sweeps for each in sweep.folders}
    reader = _Reader(label, len(members))
    for grouping, its_goal in averaged:
        contents.means.append(reader.means(grouping, its_goal, goals))
    for member in members.values():
        if member not in reader.entries:
            reader.run(member, [goal or goals.get(member)])
    entries = {real: reader.entries[member] for real, member in members.items()}
    contents.runs = list(entries.values())
    contents.keys = _varied_first(differing([run.config for run in contents.runs]), contents.runs)
    contents.sweeps = [{"label": label(each.dir)} | each.describe(entries) for each in sweeps]
    labels = {str(real): run.label for real, run in entries.items()}
    for run in contents.runs:
        keys = _varied_first((key for key in contents.keys if key in run.config), [run])
        run.config = {key: entry.as_text(run.config[key]) for key in keys}
        if run.parent:
            run.parent["run"] = labels.get(run.parent["run"], run.parent["run"])
    return contents


def _varied_first(keys: Iterable[str], runs: Iterable[Entry]) -> list[str]:
    varied = list(dict.fromkeys(key for run in runs for key in run.varied))
    return sorted(keys, key=lambda key: varied.index(key) if key in varied else len(varied))


def _names(settings: Sequence[Group], keys: list[str]) -> dict[Group, list[str]]:
    """Return each setting's `key=value` pairs, in the order of `keys`.

    One run from outside a sweep can add many keys to every name. Long names therefore keep only
    the swept keys, and those that tell a setting from one that is alike in the earlier keys.
    """
    keeps_all = all(len(group.name) <= _LONGEST_NAME for group in settings)
    names: dict[Group, list[str]] = {group: [] for group in settings}
    alike = [list(settings)]
    for key in keys:
        earlier, alike = alike, []
        for some in earlier:
            by_value = defaultdict(list)
            for group in some:
                by_value[group.shown.get(key)].append(group)
            alike += by_value.values()
            for group in (each for each in some if key in each.shown):
                if keeps_all or len(by_value) > 1 or key in group.members[0].swept:
                    names[group].append(f"{key}={group.shown[key]}")
    return names


def _find(
    roots: list[Path], label: Callable[[Path], str], damage: list[str]
) -> tuple[dict[Path, Path], list[_Sweep]]:
    """Return the run folders by their real paths, and the sweeps."""
    folders, sweeps = list(run_folders(roots)), []
    above = [f.parent for f in folders if any(f.parent.is_relative_to(root) for root in roots)]
    for folder in filter(is_sweep, dict.fromkeys([*roots, *above])):
        try:
            sweeps.append(_Sweep(folder))
        except (UserError, LookupError, TypeError, AttributeError) as error:
            damage.append(
                f"{label(folder / RECORD)} is damaged, so its charts are missing: {error}"
            )
    points = (each for sweep in sweeps for each in sweep.folders)  # with those that lack run.json
    return {each.resolve(): each for each in (*folders, *points)}, sweeps


def _chosen_goal(
    metric: str | None, mode: Mode, sweeps: list[_Sweep], members: list[Member]
) -> Goal | None:
    if metric is None:
        if mode != "auto":
            raise UserError("--mode says which way --metric ranks. Give --metric too.")
        return None
    name, names = metric.removeprefix(BEST), dict.fromkeys(n for m in members for n in m.summary)
    if name not in names and metric not in names:
        raise UserError(f"--metric: no run has '{name}'. {suggest(name, names)}")
    for sweep in sweeps if mode == "auto" else ():
        if sweep.goal.metric.removeprefix(BEST) == name:
            return Goal(metric, sweep.goal.lower)
    try:
        return Goal(metric, lower_is_better(name, mode))
    except ValueError as error:
        raise UserError(str(error).replace("the mode", "--mode")) from None


def _to_average(
    members: dict[Path, Member], sweeps: list[_Sweep], over: list[str] | None, goal: Goal | None
) -> list[tuple[Grouping, Goal | None]]:
    if over is None:
        return [
            (Grouping([members[each.resolve()] for each in sweep.folders], sweep.over), sweep.goal)
            for sweep in sweeps
            if sweep.over and sweep.folders
        ]
    if not over:
        return []
    everyone, of_sweeps = list(members.values()), {sweep.goal for sweep in sweeps}
    groups.check_keys(over, everyone)
    if not goal and len(of_sweeps) == 1:
        goal = of_sweeps.pop()
    elif not goal and (usual := groups.usual_metric(n for m in everyone for n in m.summary)):
        goal = Goal(usual, lower=True)
    return [(Grouping(everyone, over), goal)]


class _Reader:
    """Reads a setting's runs together, so that only their whole curves are in memory at a time."""

    def __init__(self, label: Callable[[Path], str], among: int) -> None:
        self.entries: dict[Member, Entry] = {}
        self._label, self._among = label, among

    def run(self, member: Member, goals: Sequence[Goal | None]) -> Mapping[str, Series]:
        ranking = list(dict.fromkeys(filter(None, goals)))
        watched = ranking[0].metric if ranking else ""
        run, scalars = entry.read(member.folder, self._label(member.folder), self._among, watched)
        run.varied += member.swept
        if member.status == "pruned":
            run.status = member.status
        if run.config:  # a swept key such as a study's `case` is in no config
            run.config = member.swept | run.config
        for metric, lower in ranking:
            with run.reading("metrics.jsonl"):
                member.add_result(metric, lower)
            if metric in member.summary:
                run.summary[metric] = as_value(member.summary[metric])
        if run.not_finite_at is not None:
            member.summary[NOT_FINITE_AT] = run.not_finite_at
        self.entries[member] = run
        return scalars

    def means(
        self, grouping: Grouping, goal: Goal | None, of_sweeps: dict[Member, Goal]
    ) -> dict[str, Any]:
        settings = {group: self._setting(group, goal, of_sweeps) for group in grouping.groups}
        ranked = groups.best_first(settings, *goal) if goal else settings
        names = _names(grouping.groups, _varied_first(grouping.keys, self.entries.values()))
        verdict = groups.verdict(grouping.groups, *goal) if goal else []
        return {
            "over": grouping.over,
            "caption": grouping.caption,
            "metric": goal.metric if goal else None,
            "verdict": [*verdict, *groups.hints(grouping.keys, grouping.over)],
            "settings": [settings[group] | {"pairs": names[group]} for group in ranked],
        }

    def _setting(
        self, group: Group, goal: Goal | None, of_sweeps: dict[Member, Goal]
    ) -> dict[str, Any]:
        logged = [self.run(member, [goal, of_sweeps.get(member)]) for member in group.members]
        stretches, metric = entry.stretches_among(self._among), goal.metric if goal else None
        results = dict.fromkeys(name for member in group.members for name in member.summary)
        means = {name: group.mean(name) for name in results if name not in STEP_NUMBERS}
        return {
            "members": [self.entries[member].label for member in group.members],
            "is_complete": group.is_complete(metric),
            "notes": group.notes(metric, lambda member: self.entries[member].label),
            "summary": {name: mean.mean for name, mean in means.items() if mean.n},
            "spread": {name: {"std": m.std, "n": m.n} for name, m in means.items() if m.n},
            "curves": {
                name: mean_curve([each[name] for each in logged if name in each], stretches)
                for name in dict.fromkeys(name for each in logged for name in each)
            },
        }

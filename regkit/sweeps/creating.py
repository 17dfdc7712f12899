"""Checks every point of a sweep, and makes its folder."""

import copy
import shlex
from collections.abc import Iterator, Sequence
from contextlib import chdir
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from regkit.config.compose import with_values
from regkit.config.differences import differences
from regkit.config.environment import CHECKS
from regkit.config.problems import ConfigError
from regkit.config.secrets import conceal, redact
from regkit.config.tree import Tree, walk
from regkit.config.yaml_files import tree_from_yaml, tree_to_yaml
from regkit.kinds.goal import Mode, lower_is_better
from regkit.kinds.lightning import runs_on_lightning
from regkit.kinds.plan import Plan, check_tree, snapshot_of
from regkit.registry.errors import UserError, require
from regkit.registry.names import suggest
from regkit.registry.snapshot import Snapshot
from regkit.runs import creation
from regkit.runs.durable import replace_file, writing
from regkit.runs.metrics import BEST
from regkit.runs.migrations import FORMAT
from regkit.runs.run_json import now
from regkit.runs.sweeps import SweepFolder
from regkit.runtime.logs import each_message_once
from regkit.sweeps.space import Axis, Composer, Space


@dataclass
class Settings:
    """The command's flags. None leaves one as it is."""

    jobs: int | None = None
    metric: str | None = None
    mode: Mode | None = None
    trials: int | None = None
    prune: bool | None = None
    mean_over: list[str] | None = None
    seeds: int | None = None

    def over(self, theirs: dict[str, Any]) -> "Settings":
        """Return these flags, filled in from a project's. Its direction is for its own metric."""
        if self.metric and theirs.get("metric") not in (None, self.metric):
            theirs = theirs | {"mode": None}
        return replace(self, **{n: v for n, v in theirs.items() if getattr(self, n) is None})

    def apply_to(self, record: dict[str, Any]) -> None:
        record |= {name: value for name, value in asdict(self).items() if value is not None}
        if self.mode in (None, "auto") and (self.metric or record.get("mode") in (None, "auto")):
            try:
                record["mode"] = "min" if lower_is_better(record["metric"], "auto") else "max"
            except ValueError as error:
                raise UserError(str(error).replace("the mode", "--mode")) from None
        if self.mean_over and record["trials"]:
            raise UserError(
                "--mean-over needs a grid, because a search runs each setting once. "
                "--seeds 3 runs its finalists with three seeds."
            )
        swept = [axis["key"].lstrip("+") for axis in record["axes"]]
        if self.seeds and not record["trials"]:
            raise UserError(f"--seeds is for a search. In a grid, add 'seed=range({self.seeds})'.")
        if self.seeds and "seed" in swept:
            raise UserError("--seeds sets the seed of the finalists, so seed cannot be swept too.")
        for key in self.mean_over or ():
            if key not in swept:
                raise UserError(f"--mean-over: '{key}' is not swept. {suggest(key, swept)}")


class CheckedSweep:
    def __init__(self, experiment: str, overrides: Sequence[str], settings: Settings) -> None:
        self.space = space = Space.of(experiment, overrides)
        self.settings = settings = settings.over(space.sweeper.settings)
        if space.sweeper.sampler and not settings.metric:
            raise UserError("The project has no optimized_metric. Name one: --metric val/loss")
        if trials := settings.trials:
            require("optuna", extra="optuna", purpose="A search with --trials")
        elif interval := next((axis for axis in space.axes if axis.is_interval), None):
            raise UserError(f"{interval.key} is an interval. Say how many to try: --trials 20.")
        self.points = space.extremes() if trials else space.grid()
        self._composer = Composer(experiment, space)
        self.plans = self._check_all()
        self.code = snapshot_of(self.plans)
        has_val = any(plan.data["val"] is not None or _has_loaders(plan) for plan in self.plans)
        self.record: dict[str, Any] = {
            "format": FORMAT,
            "name": self.plans[0].config["name"],
            "created": now(),
            "overrides": list(map(conceal, overrides)),
            "axes": [
                asdict(axis) | {"values": list(map(conceal, axis.values))} for axis in space.axes
            ],
            "metric": usual_metric(self.plans[0]),
            "points": [] if trials else [{"overrides": list(map(conceal, p))} for p in self.points],
            "jobs": None,
            "trials": None,
            "prune": True,
            "seed": self.plans[0].config["seed"],
        }
        if trials and any(map(_shares_cores, self.plans)):
            self.record["threads"] = 1  # or --jobs would change the last bits, and so the draws
        self.record |= {"sampler": space.sweeper.sampler} if space.sweeper.sampler else {}
        settings.apply_to(self.record)
        if self.record["metric"].removeprefix(BEST).startswith("val/") and not has_val:
            raise UserError(f"--metric is {self.record['metric']}, but there is no data.val.")

    @each_message_once()
    def _check_all(self) -> list[Plan]:
        plans, bad = [], []
        for number, point in enumerate(self.points):
            try:
                with chdir(Path.cwd()):  # a plugin may call os.chdir
                    plans.append(check_tree(self._composer.tree(point)))
                plans[-1].refuse_ignored()
                plans[-1].refuse_mirror("a sweep")
            except ConfigError as error:
                bad.append((f"point {number} ({' '.join(point)})", error))
        if bad:
            others = "".join(f"\n  {name}" for name, _ in bad[1:6]) + "\n  ..." * (len(bad) > 6)
            raise UserError(
                f"Nothing was started, because of {bad[0][0]}. {bad[0][1]}"
                + (
                    f"\n\n{len(bad) - 1} more of the {len(self.points)} points fail:{others}"
                    * bool(others)
                )
            )
        if any(hasattr(plan.parts["launcher"].factory, "prepare_once") for plan in plans):
            raise UserError("A sweep starts its points itself. Use launcher=local or slurm.")
        return plans

    def differences_from_search(self, search: SweepFolder) -> Iterator[str]:
        if search.record["axes"] != self.record["axes"]:
            old, new = (shlex.join(each["overrides"]) for each in (search.record, self.record))
            yield f"its draws are from other values: {old} -> {new}"
        elif (sampler := search.record.get("sampler")) != self.space.sweeper.sampler:
            yield f"hydra.sweeper.sampler: {sampler} -> {self.space.sweeper.sampler}"
        else:
            found: dict[str, None] = {}
            for number, tree in enumerate(self._composer.trees.values()):
                stored, today = _read_template(search, number), tree_from_yaml(self._template(tree))
                found |= dict.fromkeys(map(str, differences(stored.data, today.data)))
            yield from found

    def _template(self, tree: Tree) -> str:
        saved = without_secrets(tree)
        for plan in self.plans:
            saved.environment |= plan.config.get(CHECKS, {})
        return tree_to_yaml(saved)

    def create(self, folder: Path) -> None:
        sweep, git = SweepFolder(folder, self.record), creation.git_state(self.code)
        creation.store_code(self.code, sweep.code_dir)
        self.record["git"] = git
        if self.record["trials"]:
            self.record["templates"] = [list(map(conceal, named)) for named in self._composer.trees]
            for number, tree in enumerate(self._composer.trees.values()):
                with writing(file := template_file(sweep, number)):
                    file.parent.mkdir(exist_ok=True)
                replace_file(file, self._template(tree).encode())
        else:
            for number, plan in enumerate(self.plans):
                create_point(sweep, plan, sweep.folder_of(number))
        sweep.save()  # last, because this is what makes it a sweep's folder


def _shares_cores(plan: Plan) -> bool:
    """Return whether a point's number of threads would depend on --jobs."""
    is_submitted = hasattr(plan.parts["launcher"].factory, "launch_array")
    return plan.trainer.threads is None and not is_submitted


def without_secrets(tree: Tree) -> Tree:
    """Return a copy of a composed config that can be stored."""
    origins = {key: replace(at, label=redact(at.label)) for key, at in tree.origins.items()}
    saved = replace(tree, data=copy.deepcopy(tree.data), origins=origins, environment={})
    for key, text in walk(saved.data):
        if isinstance(text, str):
            saved.get(key[:-1])[key[-1]] = conceal(text)
    return saved


def _has_loaders(plan: Plan) -> bool:
    """Return whether a Lightning module or datamodule supplies the data."""
    return runs_on_lightning(plan.parts["job"]) and plan.data["train"] is None


def usual_metric(plan: Plan) -> str:
    val = plan.data["val"]
    if isinstance(val, dict) and val:
        return f"val/{next(iter(val))}/loss"
    return "val/loss" if val or _has_loaders(plan) else "train/loss"


def template_file(sweep: SweepFolder, number: int) -> Path:
    """Return the file of a search's config, before numbers are set and interpolations resolved."""
    return sweep.dir / "templates" / f"{number}.yaml"


def space_of(search: SweepFolder) -> Space:
    return Space([], [Axis(**axis) for axis in search.record["axes"]])


def check_trial(search: SweepFolder, overrides: list[str]) -> Plan:
    """Check a trial's config. After the drawn values, `overrides` may have a finalist's seed."""
    drawn = len(search.keys)
    named, numbers = space_of(search).split(overrides[:drawn])
    tree = _read_template(search, search.record["templates"].index(list(named)))
    if search.record["threads"] and tree.get(("trainer", "threads")) is None:
        numbers.insert(0, f"trainer.threads={search.record['threads']}")
    return check_tree(with_values(tree, [*numbers, *overrides[drawn:]]))


def _read_template(search: SweepFolder, number: int) -> Tree:
    try:
        return tree_from_yaml(template_file(search, number).read_text(encoding="utf-8"))
    except OSError as error:
        raise UserError(f"The search's config cannot be read: {error}") from None


def create_point(sweep: SweepFolder, plan: Plan, folder: Path) -> None:
    extra = {"git": sweep.record["git"], "in_sweep": True, "follows_length": plan.follows_length}
    creation.create(
        folder, plan.config["name"], plan.to_yaml(), Snapshot.open(sweep.code_dir), extra
    )

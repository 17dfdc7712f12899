"""Checks a whole study, and decides which of its points have to run, and why."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from regkit.config.problems import ConfigError
from regkit.config.tree import split_key, walk
from regkit.experiment.builder import PartBuilder
from regkit.experiment.run import Run
from regkit.kinds.goal import Mode, lower_is_better
from regkit.kinds.plan import Plan, snapshot_of
from regkit.lifecycle import changes, forking
from regkit.lifecycle.preparing import PlannedRun
from regkit.registry.errors import UserError, require
from regkit.runs import creation
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.metrics import BEST
from regkit.runs.migrations import FORMAT
from regkit.runs.run_json import RunJson, read_versioned
from regkit.runs.studies import PATHS, RECORD, BlockedError, Point, Stage, StudyFolder, is_study
from regkit.runs.text import show_path
from regkit.studies import tables
from regkit.studies.configs import (
    Wanted,
    hash_of,
    request_of,
    wanted_by,
    with_parent,
)
from regkit.studies.expanding import (
    as_override,
    expand,
    known_key,
    own_settings,
    values_of,
)
from regkit.studies.input_hashes import InputHashes
from regkit.studies.searching import UnusedError, halving_of, search_of
from regkit.studies.spec import StageSpec, read_study
from regkit.studies.templates import Templates, refuse_yaml_files
from regkit.studies.versions import OF_ANCESTOR, OF_PARENT, Versions, decides_result
from regkit.studies.work import is_done
from regkit.sweeps.creating import usual_metric
from regkit.sweeps.space import Space


@dataclass
class Decision:
    run: RunFolder | None = None
    """The run that fits, finished or not."""
    reason: str = ""
    """Why there is none, if there has been one. With `waits`, what it waits for."""
    waits: bool = False
    is_refused: bool = False
    facts: dict[str, Any] | None = None
    """Values to store in the run's run.json."""


class PlannedStudy(StudyFolder):
    """A study as today's files ask for it. Nothing is written, apart from in `scratch`."""

    def __init__(self, file: Path, out: Path, scratch: Path) -> None:
        spec, self._tree = read_study(file)
        record = {"format": FORMAT, "name": spec.name or file.stem, "file": str(file)}
        record["stamps"] = read_versioned(out / RECORD)["stamps"] if is_study(out) else {}
        super().__init__(out, record | {"stages": [], "tables": {}, "scripts": [], "jobs": []})
        self.decisions: dict[str, Decision] = {}
        self.templates = Templates()
        self.record["templates"] = self.templates.fingerprints
        self._scratch, self._versions = scratch, Versions(self, scratch)
        self._plans: dict[str, Plan] = {}
        """One plan for each set of code and files that is read."""
        self._firsts: dict[str, Plan] = {}
        self._today: dict[str, InputHashes] = {}
        self._configs: dict[str, tuple[str, dict[str, str]]] = {}
        """For a stand-in: the config of a point that has no run, and its `follows_length`."""
        self._has_children = {each.after for each in spec.stages.values()}
        for name, each in spec.stages.items():
            with self._locating_errors("stages", name):
                self._add_stage(name, each, spec.stages)
        for name, table in spec.tables.items():
            with self._locating_errors("tables", name):
                stage = self.stages[table.stage]
                keys = list(dict.fromkeys(key for each in stage.candidates for key in each.values))
                given = table.model_dump()
                for part in ("rows", "columns", "mean_over"):
                    given[part] = given[part] and [known_key(key, keys) for key in given[part]]
                self.record["tables"][name] = given
                tables.check(self, name)
                for metric in filter(None, [*table.metric, table.choose_by]):
                    self._refuse_missing_split(stage, metric)
        self.record["inputs"] = self._today
        self.code = snapshot_of(self._plans.values())
        self.record["git"] = creation.git_state(self.code)

    def run_of(self, point: Point) -> RunFolder | None:
        return decision.run if (decision := self.decisions.get(str(point))) else None

    def is_refused(self, point: Point) -> bool:
        return str(point) in self.decisions and self.decisions[str(point)].is_refused

    def refusal_of(self, point: Point) -> str:
        return self.decisions[str(point)].reason

    def digest(self) -> str:
        """Return a hash of all that a launch stores, apart from what it has found out."""
        asked = json.loads(self.encoded())
        for point in (point for stage in asked["stages"] for point in stage["points"]):
            del point["script"]
        return hash_of([asked["stages"], self.record["templates"], self.code.digests, self._today])

    def summary(self, most: int | None = 3) -> str:
        """Say what is left to do and why. `most` limits the reasons that a stage shows."""
        lines = []
        for name, stage in self.stages.items():
            verdicts = {point.name: self._verdict(point) for point in stage.points}
            counts = Counter(verdict for verdict, _ in verdicts.values())
            lines.append(f"{name}: {', '.join(f'{n} {each}' for each, n in counts.items())}")
            if most is None:
                left = ((point, *each) for point, each in verdicts.items() if each[0] != "done")
                lines += [f"  {point}: {what}{': ' * bool(why)}{why}" for point, what, why in left]
            else:
                reasons = Counter(why for what, why in verdicts.values() if what == "stale")
                lines += [f"  {n} because {why}" for why, n in reasons.most_common(most)]
        return "\n".join(lines)

    def _verdict(self, point: Point) -> tuple[str, str]:
        decision = self.decisions[str(point)]
        if decision.is_refused or is_done(self, point):
            return "done", ""
        if decision.waits:
            return "waiting", decision.reason.replace(" is missing", " comes first")
        if run := decision.run:
            search = search_of(self, point.stage, point.search or 0) if point.is_trial else None
            is_again = search and run.status == "failed" and search.has_failed()
            if search and search.is_settled(search.rounds[0], point) and not is_again:
                return "done", ""
            return "to resume", f"it is {run.status} at step {run.step}"
        return "stale" if decision.reason else "new", decision.reason

    @contextmanager
    def _locating_errors(self, *key: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            place = f"{'.'.join(key)} ({self._tree.origin(key).label})"
            raise UserError(f"Nothing was started, because of {place}. {error}") from None

    def _add_stage(self, name: str, spec: StageSpec, specs: dict[str, StageSpec]) -> None:
        options = spec.evaluate or spec.predict
        stage = Stage(name, spec.kinds[0], options.model_dump() if options else {}, spec.after)
        parent = self.stages[spec.after] if spec.after else None
        if parent and (spec.best or parent.search):
            metric = spec.best if isinstance(spec.best, str) else parent.metric
            is_own = metric == parent.metric
            lower = parent.lower_is_better if is_own else _is_lower(metric, "auto")
            stage.best = {"metric": metric, "lower": lower}
        expand(stage, spec, parent)
        self.stages[name] = stage
        stage.keeps = sorted(
            {s for each in specs.values() if each.after == name for s in _steps_taken_by(each)}
        )
        stage.passes_on = sorted(set(_keys_taken_from(name, specs)))
        for key in (*spec.sweep, *spec.search):
            parts = split_key(key.lstrip("+"))
            if parts[0] != "vars" and parts != ("trainer",) and not decides_result(parts):
                raise UserError(
                    f"{key} only says how a run is executed, so its values would all be one run. "
                    "Move it to `set`, or compare its values with regkit sweep."
                )
        if not spec.experiment:
            refuse_yaml_files(spec, specs)
        for point in stage.points if spec.experiment else ():
            self.templates.choose(stage, point, spec)
        first = self._check_ahead(stage, stage.points[0])
        if usual_metric(first.plan) == "train/loss":  # others may have data.val to be chosen by
            kinds = {
                each.template if spec.experiment else each.after: each for each in stage.points
            }
            others = (self._check_ahead(stage, each) for each in kinds.values())
            first = next((each for each in others if each.plan.data["val"]), first)
        stage.metric = spec.metric or usual_metric(first.plan)
        stage.lower_is_better = _is_lower(stage.metric, spec.mode)
        self._firsts[name] = first.plan
        self._refuse_missing_split(stage, stage.metric)
        if parent and stage.best:
            self._refuse_missing_split(parent, stage.best["metric"])
        if stage.search:
            require("optuna", extra="optuna", purpose="A search")
            stage.search["seed"] = first.plan.config["seed"]
            halving = halving_of(stage)
            most = halving.rounds()[-1].size if spec.prune else halving.trials
            if spec.finalists > most:
                raise UserError(
                    f"Only {most} of its trials run to their end. Ask for fewer finalists."
                )
            for extreme in Space([], halving.axes).extremes():
                self._check_ahead(stage, stage.points[0], values_of(extreme))
        for point in stage.points:
            self.decisions[str(point)] = self._decide(stage, point)
            if spec.comparable:
                point.data = ""
            elif point.data.endswith((OF_PARENT, OF_ANCESTOR)):
                theirs = self._example_parent(stage, point)
                origin = theirs.name if point.data.endswith(OF_PARENT) else theirs.data
                point.data = hash_of([point.data, origin])
        if stage.search:  # its trials are compared, whatever they do to the data
            firsts = {each.search: each.data for each in reversed(stage.points)}
            for point in stage.points:
                point.data = firsts[point.search]

    def _refuse_missing_split(self, stage: Stage, metric: str) -> None:
        plan, split = self._firsts[stage.name], metric.removeprefix(BEST).partition("/")[0]
        is_known = plan.parts["job"].name in ("train", "evaluate") and split in ("val", "test")
        if is_known and plan.data[split] is None:
            raise UserError(f"The stage {stage.name} has no data.{split}, so it logs no {metric}.")

    def _check(self, stage: Stage, point: Point, drawn: Any, parent: RunFolder | None) -> Wanted:
        number, values = point.template_for(drawn)
        template = None if number is None else self.templates.trees[number]
        try:
            wanted = wanted_by(stage, values, template, parent)
            if parent and wanted.fork:
                asked = changes.asked_for(parent, wanted.plan, wanted.overrides)
                forking.refuse_impossible(Run(parent.dir), wanted.plan, asked, wanted.fork)
                if wanted.fork > (steps := parent.config["trainer"].get("steps") or wanted.fork):
                    raise UserError(
                        f"It forks from step {wanted.fork}, and its parent has {steps}."
                    )
        except UserError as error:
            shown = " ".join(as_override(*each) for each in drawn.items()) or point.name
            kind = ConfigRefusal if isinstance(error, ConfigError) else UserError
            text = f"Its point {shown}: {error}"
            for scratch in (str(self._scratch), show_path(self._scratch)):
                text = text.replace(scratch, show_path(self.dir))
            raise kind(text) from None
        plan = wanted.plan
        point.data = self._versions.held_out_data(wanted)
        hashes = self._versions.hashes_of_files(plan)
        self._today[self._versions.reads(plan, hashes)] = self._versions.outside(hashes)
        point.script = self._script_for(stage, plan)
        if stage.name in self._has_children:
            self._configs[str(point)] = plan.to_yaml(), plan.follows_length
        self._plans.setdefault(repr([plan.config["plugins"], plan.references]), plan)
        return wanted

    def _script_for(self, stage: Stage, plan: Plan) -> int | None:
        if hasattr(factory := plan.parts["launcher"].factory, "prepare_once"):
            raise UserError("A study starts its points itself. Use launcher=local or slurm.")
        if not hasattr(factory, "script_for_study"):
            return None
        run, launcher = PlannedRun(self.dir, plan), PartBuilder(plan.parts).part("launcher")
        script, known = launcher.script_for_study(run, stage.name), self.record["scripts"]
        known += [] if script in known else [script]
        return int(known.index(script))

    def _check_ahead(self, stage: Stage, point: Point, drawn: Any = None) -> Wanted:
        """Check a point whose parent may not have run, on a folder with that parent's config."""
        if stage.search and drawn is None:
            drawn = values_of(Space([], halving_of(stage).axes).extremes()[0])
        try:
            parent = self.parent_of(point)
        except BlockedError:
            parent = self._stand_in(stage, point)
            # A stand-in has no checkpoint.
            stage = replace(stage, options=stage.options | {"checkpoint": None})
        return self._check(stage, point, drawn or {}, parent)

    def _example_parent(self, stage: Stage, point: Point) -> Point:
        """Return a point's parent or, if that is the best of several, the first of those."""
        name = str(point.after)
        name = name if point.group is None else stage.groups[point.group][int(name)]
        return self.stages[str(stage.after)].by_name[name]

    def _stand_in(self, stage: Stage, point: Point) -> RunFolder:
        parents, parent = self.stages[str(stage.after)], self._example_parent(stage, point)
        folder = self._scratch / str(parent)
        if not folder.exists():
            if run := self.run_of(parent):
                text = run.config_file.read_text(encoding="utf-8")
                self._configs[str(parent)] = text, record_of(run).follows_length
            elif str(parent) not in self._configs:
                self._check_ahead(parents, parent)
            config, follows_length = self._configs[str(parent)]
            folder.mkdir(parents=True)
            (folder / "config.yaml").write_text(config, encoding="utf-8")
            facts = {"status": "finished", "best": {"step": 0}, "follows_length": follows_length}
            RunJson(folder).create(parent.name, facts)
            RunFolder(folder).weights_file.touch()
        stand_in = RunFolder(folder)
        for _, value in walk(with_parent(point.set, stand_in)):
            if isinstance(value, str) and value.startswith(f"{stand_in.dir}/"):
                (path := Path(value)).parent.mkdir(parents=True, exist_ok=True)
                path.touch() if path.suffix else path.mkdir(exist_ok=True)
        return stand_in

    def _decide(self, stage: Stage, point: Point) -> Decision:
        try:
            parent, drawn = self.parent_of(point), {}
            if point.search is not None:
                drawn = search_of(self, stage.name, point.search).values(point)
        except UnusedError as error:
            return Decision(reason=str(error), is_refused=True)
        except BlockedError as error:
            self._check_ahead(stage, point)
            return Decision(reason=str(error), waits=True)
        request = request_of(self, point, drawn, parent)
        if known := self._as_requested(stage, point, request):
            return known
        try:
            wanted = self._check(stage, point, drawn, parent)
        except ConfigRefusal as error:
            if not point.is_trial:
                raise
            return Decision(reason=str(error), is_refused=True)
        hashes = self._versions.hashes(stage, wanted)
        found = self._versions.find(point, wanted, hashes)
        if isinstance(found, str):
            return Decision(reason=found)
        return Decision(found, facts=self._versions.to_remember(found, request, wanted, hashes))

    def _as_requested(self, stage: Stage, point: Point, request: str | None) -> Decision | None:
        """Reuse a finished run without checking its config, if all of its inputs are unchanged."""
        if not (request and (run := super().run_of(point))):
            return None
        facts = record.point if (record := self.finished_record(run)) else {}
        today = self._today.get(facts.get("reads", ""))
        data = facts.get("requests", {}).get(request)
        if today is None or data is None:
            return None
        old = self._versions.outside(facts["inputs"])
        is_same = old.keys() == today.keys() and all(digest for _, digest in old.values())
        if not is_same or any(self._versions.changed_inputs(old, today)):
            return None
        if any(self._versions.changes_since(run, stage)):
            return None
        point.data = data
        return Decision(run)


class ConfigRefusal(UserError):
    """The check refuses a point's config, which for a drawn trial is only a bad result."""


def _is_lower(metric: str, mode: Mode) -> bool:
    try:
        return lower_is_better(metric, mode)
    except ValueError as error:
        raise UserError(
            str(error).replace("the mode", "`mode`, in the stage that logs it,")
        ) from None


def _steps_taken_by(spec: StageSpec) -> Iterator[int]:
    """Yield the steps of the checkpoints that a stage needs of its parents."""
    given = [each.get("fork") for _, each in own_settings(spec)] if spec.forks else []
    given += [each.checkpoint for each in (spec.evaluate, spec.predict) if each]
    return (step for _, step in walk(given) if type(step) is int)


def _keys_taken_from(stage: str, specs: dict[str, StageSpec]) -> Iterator[str]:
    """Yield what later stages read from the config.yaml of a stage's runs."""
    for name, child in specs.items():
        if child.after == stage:
            text = repr([child.set, child.sweep, child.cases, child.search])
            yield from re.findall(r"\$\{after\.config\.([^}]+)\}", text)
            if not child.experiment:
                yield from (PATHS, *re.findall(r"\$\{(vars\.[^}]+)\}", text))
                yield from _keys_taken_from(name, specs)

"""Reads a study file, and refuses what is wrong with it apart from its experiments."""

import graphlib
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, NonNegativeInt, PositiveInt

from regkit.config.problems import ConfigError, Key
from regkit.config.tree import Tree
from regkit.config.yaml_files import read_yaml
from regkit.kinds.goal import Mode
from regkit.registry.errors import UserError
from regkit.registry.names import suggest
from regkit.runs.metrics import BEST
from regkit.runs.studies import TABLES

Keys = Annotated[
    list[str],
    BeforeValidator(lambda v: [v] if isinstance(v, str) else v),
    pydantic.WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
]
Overrides = dict[str, Any]


class _Flag:
    """Lets `true` stand for a section with its defaults."""

    @staticmethod
    def __get_pydantic_core_schema__(source: Any, handler: Any) -> Any:
        as_section = BeforeValidator(lambda value: {} if value is True else value)
        return as_section.__get_pydantic_core_schema__(source, handler)

    @staticmethod
    def __get_pydantic_json_schema__(schema: Any, handler: Any) -> Any:
        return {"anyOf": [{"const": True}, handler(schema)]}


class _Section(pydantic.BaseModel, extra="forbid"):
    pass


class EvaluateSpec(_Section):
    checkpoint: Literal["final", "best"] | NonNegativeInt | None = None


class PredictSpec(EvaluateSpec):
    input: str | None = None
    format: Literal["csv", "jsonl", "npz", "safetensors"] = "csv"


class StageSpec(_Section):
    experiment: str | None = None
    after: str | None = None
    best: bool | str = False
    set: Overrides = {}
    sweep: Overrides = {}
    cases: list[Overrides] | dict[str, Overrides] = []
    search: Overrides = {}
    trials: PositiveInt | None = None
    prune: bool = True
    finalists: PositiveInt = 1
    seeds: list[int] = []
    evaluate: Annotated[EvaluateSpec, _Flag] | None = None
    predict: Annotated[PredictSpec, _Flag] | None = None
    fork: PositiveInt | list[PositiveInt] | None = None
    metric: str | None = None
    mode: Mode = "auto"
    mean_over: Keys | None = None
    comparable: bool = False

    @property
    def forks(self) -> bool:
        cases = self.cases.values() if isinstance(self.cases, dict) else self.cases
        return self.fork is not None or any("fork" in each for each in (self.sweep, *cases))

    @property
    def kinds(self) -> list[str]:
        asked = {"evaluate": self.evaluate, "predict": self.predict, "fork": self.forks}
        return [name for name, each in asked.items() if each] or ["train"]


class TableSpec(_Section):
    stage: str
    rows: Keys = []
    columns: Keys = []
    metric: Keys
    mode: Mode = "auto"
    choose_by: str | None = None
    mean_over: Keys | None = None
    digits: NonNegativeInt | None = None


class StudySpec(_Section):
    name: str | None = None
    stages: Annotated[dict[str, StageSpec], pydantic.Field(min_length=1)]
    tables: dict[str, TableSpec] = {}


SPLIT = re.compile(r"(?<![a-z])(train|val|test)(id|idation)?(?![a-z])")


def split_of(metric: str) -> str | None:
    """Return the first split that a name has. Users' own loops also write `acc/test`."""
    found = SPLIT.search(metric.lower())
    return found[1] if found else None


def read_study(file: Path) -> tuple[StudySpec, Tree]:
    """Return the study with each stage after its parent, and the tree that knows its lines."""
    if not file.is_file():
        raise UserError(f"There is no study file {file}.")
    tree = read_yaml(file)
    if isinstance(tree.data, dict) and "stages" not in tree.data:
        raise UserError(f"{file} has no `stages`. If it is an experiment, use regkit run or sweep.")
    try:
        spec = StudySpec.model_validate(tree.data)
    except pydantic.ValidationError as error:
        for each in error.errors():
            tree.report(*_explained(tree, each))
        raise ConfigError(tree.problems) from None
    for section, names in (("stages", spec.stages), ("tables", spec.tables)):
        for name in names:
            if not re.fullmatch(r"\w[\w-]{0,59}", name) or (section, name) == ("stages", TABLES):
                tree.report((section, name), "This names a file. Use letters, digits, _ and -.")
    for name, stage in spec.stages.items():
        for key, message in _mistakes_in(stage, spec):
            tree.report(("stages", name, *key), message)
    for name, table in spec.tables.items():
        if table.stage not in spec.stages:
            tree.report(("tables", name, "stage"), _no_stage(table.stage, spec))
        if split_of(table.choose_by or "") == "test":
            tree.report(("tables", name, "choose_by"), _NEVER_BY_TEST)
        if any(each.startswith(BEST) and split_of(each) == "test" for each in table.metric):
            tree.report(("tables", name, "metric"), _NEVER_BY_TEST)
    parents = {name: [each.after] if each.after else [] for name, each in spec.stages.items()}
    try:
        order = [] if tree.problems else [*graphlib.TopologicalSorter(parents).static_order()]
    except graphlib.CycleError as error:
        tree.report(("stages",), f"These wait for each other: {' -> '.join(error.args[1])}.")
    if tree.problems:
        raise ConfigError(tree.problems)
    spec.stages = {name: spec.stages[name] for name in order}
    return spec, tree


_NEVER_BY_TEST = "Choosing by a test metric would make it no test. Choose by one such as val/loss."


def _no_stage(name: str, spec: StudySpec) -> str:
    return f"There is no stage '{name}'. {suggest(name, spec.stages)}"


def _explained(tree: Tree, error: Any) -> tuple[Key, str]:
    key: Key = ()
    for part in error["loc"]:  # which also names the members of a union
        key = (*key, part) if (*key, part) in tree.origins or error["type"] == "missing" else key
    if error["type"] != "extra_forbidden":
        return key, f"{error['msg']}."
    by_place: dict[Any, Any] = {
        ("stages", 3): StageSpec,
        ("tables", 3): TableSpec,
        ("stages", 4): PredictSpec,
    }
    known = by_place.get((str(key[0]), len(key)), StudySpec).model_fields
    hint = " An experiment's keys go under `set`." * (known is StageSpec.model_fields)
    return key, f"There is no such key. {suggest(str(key[-1]), known)}{hint}"


def _mistakes_in(stage: StageSpec, spec: StudySpec) -> list[tuple[Key, str]]:
    kind, given, found = stage.kinds[0], stage.model_fields_set, list[tuple[Key, str]]()
    if stage.after and stage.after not in spec.stages:
        found.append((("after",), _no_stage(stage.after, spec)))
    if len(stage.kinds) > 1:
        found.append(((), f"A stage is one of {' and '.join(stage.kinds)}. Make one for each."))
    if not stage.after and (stage.best or kind != "train"):
        found.append(((), "It needs `after`, with the stage whose runs it takes."))
    if kind == "train" and not stage.experiment:
        found.append(((), "It needs an `experiment`, or one of evaluate, predict and fork."))
    if kind in ("predict", "fork") and stage.experiment:
        found.append((("experiment",), f"With {kind}, the config is the parent's. Use `set`."))
    if stage.search and not stage.trials:
        found.append((("search",), "Say how many settings to try, as with trials: 30."))
    if stage.search and kind in ("evaluate", "predict"):
        found.append((("search",), "A search needs a stage that trains."))
    for name in () if stage.search else given & {"trials", "prune", "finalists", "seeds"}:
        found.append(
            ((name,), "This is for a `search`. For a grid over seeds: sweep: {seed: [0, 1]}")
        )
    if stage.finalists > 1 and not stage.seeds:
        found.append((("finalists",), "Give the `seeds` that each finalist is trained with."))
    for name, metric in (("metric", stage.metric), ("best", stage.best)):
        if isinstance(metric, str) and split_of(metric) == "test":
            found.append(((name,), _NEVER_BY_TEST))
    cases = stage.cases.values() if isinstance(stage.cases, dict) else stage.cases
    varied = [*stage.sweep, *stage.search, *{key for case in cases for key in case}]
    varied += ["seed"] * bool(stage.seeds) + ["fork"] * (stage.fork is not None)
    for key in {key for key in varied if varied.count(key) > 1 or key in stage.set}:
        is_default = varied.count(key) == 1 and any(key in case for case in cases)
        if not is_default:
            found.append(((), f"{key} is given in two places. Keep one."))
    return found

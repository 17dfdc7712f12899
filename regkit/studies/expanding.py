"""Turns a stage of the study file into its points, and gives them their names."""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from regkit.config.overrides import parse_override, quoted
from regkit.config.tree import walk
from regkit.registry.errors import UserError
from regkit.registry.names import suggest
from regkit.runs.studies import Point, Stage, data_of, settings
from regkit.runs.text import show_value
from regkit.studies.spec import StageSpec
from regkit.sweeps.space import Axis, axis_of, refuse_over_limit

Values = dict[str, Any]
_REPEATS = re.compile(r"(.*[._])?(seed|fold)")
_IS_SWEPT = re.compile(r"\s*(range|choice|glob|sort|shuffle|tag|interval|int|float)\(")
_LONGEST_NAME = 150


def as_override(key: str, value: Any) -> str:
    """Write a value of the study file in Hydra's grammar."""

    def written(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f"{name}:{written(each)}" for name, each in value.items()) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(written, value))}]"
        return quoted(f"={value}")[1:] if isinstance(value, str) else show_value(value)

    return key if key.startswith("~") else f"{key}={written(value)}"


def as_overrides(values: Mapping[str, Any]) -> list[str]:
    """Return the values as overrides. A section precedes its keys, or it would replace them."""
    return [as_override(key, values[key]) for key in sorted(values, key=lambda k: k.count("."))]


def _layered(*layers: Values) -> Values:
    """Merge layers of overrides. A later one wins, also where it gives a key inside a mapping."""
    found: Values = {}
    for layer in layers:
        inner = (k for key, each in layer.items() for k, _ in walk(each, (key.lstrip("+"),)))
        given = {".".join(map(str, each)) for each in inner}
        found = {key: each for key, each in found.items() if key.lstrip("+") not in given} | layer
    return found


def _axis(experiment: str | None, key: str, value: Any) -> Axis:
    if isinstance(value, str) and ("," in value or _IS_SWEPT.match(value)):
        return axis_of(experiment, f"{key}={value}")
    if not (values := value if isinstance(value, list) else [value]):
        raise UserError(f"{key} has no values, so the stage would have no points.")
    texts = [as_override(key, each).partition("=")[2] for each in values]
    if twice := next((each for each in texts if texts.count(each) > 1), None):
        raise UserError(f"{key} has the value {twice} twice, which would count that run twice.")
    return Axis(key, texts, is_numeric=all(type(each) in (int, float) for each in values))


def values_of(overrides: Iterable[str]) -> Values:
    return {text.partition("=")[0]: parse_override(text).value() for text in overrides}


def own_settings(spec: StageSpec) -> Iterator[tuple[Values, Values]]:
    """Yield what tells each setting from the others, and its overrides."""
    swept = spec.sweep | ({"fork": spec.fork} if isinstance(spec.fork, list) else {})
    columns, count = [], max(1, len(spec.cases))
    for axis in (_axis(spec.experiment, key, value) for key, value in swept.items()):
        if axis.is_interval:
            raise UserError(f"{axis.key} is an interval. Move it to `search`, and give `trials`.")
        columns.append([values_of([f"{axis.key}={each}"]) for each in axis.values])
        refuse_over_limit(count := count * len(axis.values))
    fixed = spec.set | ({"fork": spec.fork} if isinstance(spec.fork, int) else {})
    cases: list[tuple[Values, Values]]
    if isinstance(spec.cases, dict):
        cases = [({"case": name}, case) for name, case in spec.cases.items()]
    else:
        keys = dict.fromkeys(key for case in spec.cases for key in case)
        cases = [({key: case.get(key, "-") for key in keys}, case) for case in spec.cases]
    for (shown, case), chosen in itertools.product(
        cases or [({}, {})], itertools.product(*columns)
    ):
        varied = {key: value for each in chosen for key, value in each.items()}
        values = {key.lstrip("+"): each for key, each in (shown | varied).items()}
        yield values, _layered(fixed, case, varied)


def _parents(
    stage: Stage, spec: StageSpec, parent: Stage | None
) -> Iterator[tuple[Values, str | None, int | None]]:
    """Yield the values that a point inherits, with its `after` and its `group`."""
    if parent is None:
        yield {}, None, None
        return
    if not stage.best:
        yield from ((point.values, point.name, None) for point in parent.points)
        return

    def repeat_of(point: Point) -> str:
        return repr([point.values.get(key) for key in parent.mean_over])

    found = []
    by_data: dict[Any, list[list[Point]]] = {}
    for setting in settings(parent.candidates, parent.mean_over):
        setting.sort(key=repeat_of)  # cases may list their seeds in any order
        repeats = list(map(repeat_of, setting))
        search = None if spec.best else setting[0].search
        by_data.setdefault((data_of(setting), repr(repeats), search), []).append(setting)
    for number, group in enumerate(by_data.values()):
        stage.groups.append([point.name for setting in group for point in setting])
        if parent.search:  # one of each search's finalists will win
            group = [[point for point in each if point.values["finalist"] == 1] for each in group]
        for place, point in enumerate(group[0]):
            # What the settings of a group have in common is known before any has run.
            known = {k: v for k, v in point.values.items() if k != "finalist"}
            same = {k: v for k, v in known.items() if all(s[place].values[k] == v for s in group)}
            found.append((same, str(place), number))
    keys = set.intersection(*(set(same) for same, *_ in found))
    for same, after, number in found:
        yield {key: each for key, each in same.items() if key in keys}, after, number


def expand(stage: Stage, spec: StageSpec, parent: Stage | None) -> None:
    """Fill in the stage's points, and what is averaged over."""
    own = list(own_settings(spec))
    variants: list[Values] = [{}]
    if spec.search:
        axes = [_axis(spec.experiment, key, value) for key, value in spec.search.items()]
        stage.search = {"axes": list(map(asdict, axes)), "trials": spec.trials, "prune": spec.prune}
        stage.search["seed"] = 0  # until the config has been checked
        seeds: list[Values] = [{"seed": seed} for seed in spec.seeds] or [{}]
        variants = [{"trial": number} for number in range(spec.trials or 0)]
        variants += [{"finalist": n + 1} | seed for n in range(spec.finalists) for seed in seeds]
    taken = {*own[0][0], *variants[0], *variants[-1]}
    taken |= {key for key, each in spec.set.items() if "${after." not in repr(each)}

    def inherited(key: str) -> str:
        return f"{stage.after}.{key}" if key in taken else key

    cells = list(itertools.product(_parents(stage, spec, parent), own))
    refuse_over_limit(len(cells) * len(variants))
    for number, ((theirs, after, group), (shown, overrides)) in enumerate(cells):
        for variant in variants:
            values = {inherited(key): each for key, each in theirs.items()} | shown | variant
            seed = {"seed": variant["seed"]} if "seed" in variant else {}
            point = Point(stage.name, "", values, overrides | seed, after=after, group=group)
            point.search = number if spec.search else None
            stage.points.append(point)
    keys = list(dict.fromkeys(key for point in stage.points for key in point.values))
    passed_on = set(map(inherited, parent.mean_over)) if parent else set()
    stage.mean_over = [key for key in keys if key in passed_on or _REPEATS.fullmatch(key)]
    if spec.mean_over is not None:
        stage.mean_over = [known_key(key, keys) for key in spec.mean_over]
    _name(stage.points, keys)


def known_key(key: str, keys: list[str]) -> str:
    """Return the key of a stage that is meant, which may be written without its first parts."""
    found = [key] if key in keys else [each for each in keys if each.endswith(f".{key}")]
    if len(found) != 1:
        raise UserError(f"The stage does not vary '{key}'. {suggest(key, keys)}")
    return found[0]


def _name(points: list[Point], keys: list[str]) -> None:
    ends = [key.rpartition(".")[2] for key in keys]
    short = {k: end if ends.count(end) == 1 else k for k, end in zip(keys, ends, strict=True)}
    names = [_readable({short[key]: each for key, each in p.values.items()}) for p in points]
    counts: dict[str, int] = {}
    for name in names:  # a file system may ignore case
        counts[name.casefold()] = counts.get(name.casefold(), 0) + 1
    for point, name in zip(points, names, strict=True):
        is_unclear = counts[name.casefold()] > 1 or len(name.encode()) > _LONGEST_NAME
        digest = hashlib.sha256(repr(point.values).encode()).hexdigest()[:6]
        cut = name.encode()[:_LONGEST_NAME].decode(errors="ignore")
        point.name = f"{cut}-{digest}" if is_unclear else name
    if len({point.name for point in points}) < len(points):
        raise UserError("Two of its cases are the same, which would count that run twice.")


def _readable(values: Mapping[str, Any]) -> str:
    parts = (f"{key}={show_value(value)}" for key, value in values.items())
    return re.sub(r"[^\w.=,+-]+", "-", ",".join(parts)).strip(".-") or "run"

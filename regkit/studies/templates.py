"""Composes a study's experiments, once for each choice of YAML files, since that is slow."""

import functools
import itertools
import json
from typing import Any

from regkit.config.compose import group_options
from regkit.config.groups import COMPONENT_GROUPS
from regkit.config.secrets import conceal
from regkit.config.tree import Tree
from regkit.config.yaml_files import tree_to_yaml
from regkit.registry.errors import UserError
from regkit.runs.studies import Point, Stage
from regkit.studies.configs import (
    AFTER,
    fingerprint,
    is_within,
)
from regkit.studies.expanding import (
    as_overrides,
    own_settings,
    values_of,
)
from regkit.studies.searching import halving_of
from regkit.studies.spec import StageSpec
from regkit.sweeps.creating import without_secrets
from regkit.sweeps.space import compose_with_plugins


class Templates:
    """The composed configs. A point has its template's number, and the values to set in it."""

    def __init__(self) -> None:
        self.trees: list[Tree] = []
        self.texts: list[str] = []
        self.fingerprints: list[tuple[str, list[str]] | None] = []
        self._number_of = functools.cache(self._compose)

    def choose(self, stage: Stage, point: Point, spec: StageSpec) -> None:
        experiment = str(spec.experiment)
        late = [*spec.search, *(key for key, each in point.set.items() if AFTER.search(repr(each)))]
        early = {
            key: value
            for key, value in point.set.items()
            if key != "fork" and not any(is_within(key, each) for each in late)
            if type(value) not in (int, float, bool, str) or _is_group(experiment, key)
        }
        point.template = self._number_of(experiment, *as_overrides(early))
        axes = halving_of(stage).axes if spec.search else ()
        choices = [
            [f"{a.key}={each}" for each in a.values] for a in axes if _files_of(experiment, a.key)
        ]
        for chosen in map(values_of, itertools.product(*choices)) if choices else ():
            number = self._number_of(experiment, *as_overrides(early | chosen))
            point.templates[json.dumps(chosen)] = number
        for key in (key for key in late if key in point.set and _files_of(experiment, key)):
            if isinstance(point.set[key], str) and not point.set[key].endswith(f".{key}}}"):
                raise UserError(
                    f"{key} chooses a YAML file, which has to be known before its parent runs. "
                    "Name the files in `cases` or `sweep`."
                )
        point.set = _concealed({key: each for key, each in point.set.items() if key not in early})

    def _compose(self, experiment: str, *overrides: str) -> int:
        self.trees.append(tree := compose_with_plugins(experiment, overrides))
        self.texts.append(tree_to_yaml(without_secrets(tree)))
        self.fingerprints.append(fingerprint(tree_to_yaml(tree)))
        return len(self.trees) - 1


def refuse_yaml_files(spec: StageSpec, specs: dict[str, StageSpec]) -> None:
    """Refuse a group's YAML file in a stage that starts from its parent's config.

    A run's config.yaml knows no groups, so the name of a file would mean the built-in part.
    """
    first = spec
    while not first.experiment:
        first = specs[str(first.after)]
    for key, value in (pair for _, each in own_settings(spec) for pair in each.items()):
        is_part = key.lstrip("+") in ("optimizer", "scheduler", "task", "model")
        if is_part and value in _files_of(first.experiment, key):
            raise UserError(
                f"{key}={value} names a YAML file, and this stage starts from its parent's "
                f"config, which reads none. Write the file's content, as {key}: {{_name_: ...}}."
            )


@functools.cache
def _is_group(experiment: str, key: str) -> bool:
    key = key.lstrip("+")
    is_special = key.startswith("~") or key == "plugins" or "@" in key
    return (
        is_special or key.replace(".", "/") in COMPONENT_GROUPS or bool(_files_of(experiment, key))
    )


@functools.cache
def _files_of(experiment: str, key: str) -> list[str]:
    return group_options(experiment, key.lstrip("+"))


def _concealed(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _concealed(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_concealed, value))
    return conceal(value) if isinstance(value, str) else value

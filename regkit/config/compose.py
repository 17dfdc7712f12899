"""Turns an experiment and its overrides into one tree, with interpolations still in it."""

import copy
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from regkit.config.environment import CHECKS
from regkit.config.groups import COMPONENT_GROUPS, PRIMARY, Groups, as_appended
from regkit.config.hydra_values import HydraValues
from regkit.config.interpolation import detached
from regkit.config.limits import WRITTEN, SizeCounter, is_saved
from regkit.config.locations import SHIPPED, find_experiment
from regkit.config.overrides import apply_overrides, key_of, origin_of, parse_overrides
from regkit.config.problems import ConfigError, Origin, Problem
from regkit.config.project import (
    finalise_project,
    place_project,
    project_file,
    project_root,
    refuse_lightning_app,
    refuse_unloaded_variables,
    translate_override,
)
from regkit.config.stored_options import watching_store
from regkit.config.tree import NAMED_MAPPINGS, Tree, names_component, split_key, walk
from regkit.config.yaml_files import read_yaml
from regkit.registry.names import suggest

Source = str | os.PathLike[str] | Mapping[str, Any] | DictConfig
_MOST_INCLUDED = 500
_T = TypeVar("_T")


class _BoundedGroups(Groups):
    """Limits includes, since files that each include the next twice would keep Hydra busy."""

    def __init__(self, primary: Tree, file: Path | None, **options: bool) -> None:
        super().__init__(primary, file, **options)
        self.file = file
        self.counter = SizeCounter(primary.limits, "defaults list")
        self.loads = Counter[str]()

    def load_config(self, config_path: str) -> ConfigResult | None:
        loaded = super().load_config(config_path)
        self.loads[config_path] += 1
        if loaded and self.loads[config_path] == 1:
            source = self.tree(config_path)
            self.counter.add_all(source.origin(()), source.data)
        if self.loads.total() > 4 * _MOST_INCLUDED:  # Hydra asks for each up to four times
            self.counter.refuse(self.origin, f"{_MOST_INCLUDED} included files")
        return loaded


def compose_and_load(
    source: Source, overrides: Sequence[str], load_plugins: Callable[[Tree], _T]
) -> tuple[Tree, _T]:
    """Compose the config and load its plugins, and compose again if they stored new options."""
    home = Path.cwd()
    while True:
        with chdir(home):  # a plugin may call os.chdir
            tree, error = _compose_or_draft(source, overrides)
        with watching_store() as stored:
            loaded = load_plugins(tree)
        failures = [each for each in tree.problems if each.key[:1] == ("plugins",)]
        if stored and not failures:
            continue
        if error:
            raise ConfigError([*failures, *error.problems])
        return tree, loaded


def _compose_or_draft(source: Source, overrides: Sequence[str]) -> tuple[Tree, ConfigError | None]:
    try:
        return compose(source, overrides), None
    except ConfigError as error:
        if any(each.key == ("defaults",) for each in error.problems):
            with suppress(ConfigError):
                return compose(source, overrides, is_draft=True), error
        raise


def compose(source: Source, overrides: Sequence[str] = (), *, is_draft: bool = False) -> Tree:
    """Merge the experiment, its defaults list and the overrides into one tree.

    A draft leaves out the options that it cannot find, for use before the plugins are loaded.
    """
    file = None if isinstance(source, Mapping) else find_experiment(Path(source))
    primary = _as_primary(read_yaml(file) if file else _from_python(source))
    tree = replace(Tree.of({}, primary.origin(())), limits=primary.limits)
    texts = [overrides] if isinstance(overrides, str) else overrides
    parsed = parse_overrides(texts, tree.problems)
    groups = _BoundedGroups(primary, file, is_draft=is_draft)
    if project := project_file(primary):
        theirs = _as_primary(read_yaml(project))
        their_groups = _BoundedGroups(theirs, project, is_draft=is_draft, is_project=True)
        picks = [each for each in parsed if their_groups.group_exists(each.key_or_group)]
        remaining = _merge_or_refuse(tree, groups, [each for each in parsed if each not in picks])
        remaining += _merge_project(tree, Tree.of({}, theirs.origin(())), their_groups, picks)
    else:
        remaining = _merge_or_refuse(tree, groups, parsed)
        tree.hydra = _hydra_values(tree, file, groups.choices)
        if file:
            refuse_lightning_app(tree, file, groups.choices)
    tree.data.pop("hydra", None)
    if isinstance(tree.data.get(CHECKS), dict):
        tree.environment = tree.data.pop(CHECKS)
    tree.data.setdefault("name", file.stem if file else "experiment")
    _fill_defaults(tree)
    _apply(tree, remaining)
    _fill_defaults(tree)
    if project:
        refuse_unloaded_variables(tree, Path(project_root(project.parent), ".env"))
    return tree


def _as_primary(primary: Tree) -> Tree:
    if not isinstance(primary.data, dict):
        primary.report((), "A config is a mapping with keys such as model, data and task.")
        raise ConfigError(primary.problems)
    return primary


def _merge_project(
    tree: Tree, project: Tree, groups: _BoundedGroups, picks: list[Override]
) -> list[Override]:
    remaining = _merge_or_refuse(project, groups, picks)
    tree.hydra = _hydra_values(project, groups.file, groups.choices | groups.hydras_choices)
    tree.hydra.places = place_project(tree, project, project_root(project.origin(()).folder))
    tree.hydra.sweeper = project.get(("hydra", "sweeper")) or {}
    return remaining


def _apply(tree: Tree, overrides: list[Override]) -> None:
    apply_overrides(tree, [translate_override(tree, each) for each in overrides])
    finalise_project(tree)


def _merge_or_refuse(tree: Tree, groups: _BoundedGroups, parsed: list[Override]) -> list[Override]:
    try:
        remaining = _merge_groups(tree, groups, parsed)
    except ConfigError as error:
        raise ConfigError([*tree.problems, *error.problems]) from None
    except RecursionError:
        SizeCounter(tree.limits, "defaults list").refuse(
            groups.origin, f"{tree.limits.levels} levels. Does a file include itself? Take that out"
        )
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        message = str(error).partition("Config search path:")[0].strip().expandtabs(2)
        message = message.replace(PRIMARY, groups.file.name if groups.file else "the config")
        raise ConfigError(
            [*tree.problems, Problem(("defaults",), message, groups.origin)]
        ) from None
    for path in sorted(groups.stored.passed_over):
        group, _, name = path.replace("/", ".").rpartition(".")
        message = (
            f"{path} is both a registered name and an option that a plugin put into Hydra's "
            f"ConfigStore. For the registered part, write '{group}={{_name_:{name}}}'. For the "
            "option, store it under another name."
        )
        tree.problems.append(Problem(tuple(group.split(".")), message, groups.origin))
    return remaining


def _hydra_values(tree: Tree, file: Path | None, choices: dict[str, Any]) -> HydraValues:
    job_name = tree.get(("hydra", "job", "name")) or (file.stem if file else "experiment")
    run_folder = str(file.parent) if file and is_saved(file) else None
    return HydraValues(os.getcwd(), str(job_name), choices, run_folder)


def with_values(tree: Tree, overrides: Sequence[str]) -> Tree:
    """Return a copy with overrides that pick no group. This is much faster than composing."""
    changed = replace(
        tree, data=copy.deepcopy(tree.data), origins=dict(tree.origins), problems=[*tree.problems]
    )
    _apply(changed, parse_overrides(overrides, changed.problems))
    return changed


def group_options(experiment: str, key: str) -> list[str]:
    file = find_experiment(Path(experiment))
    primary, group = _as_primary(read_yaml(file)), key.replace(".", "/")
    project = project_file(primary)
    theirs = project and Groups(read_yaml(project), project, is_project=True)
    groups = theirs if theirs and theirs.group_exists(group) else Groups(primary, file)
    return groups.get_group_options(group, ObjectType.CONFIG)


def _from_python(config: Any) -> Tree:
    # A Hydra app may have changed into its output folder.
    folder = HydraConfig.get().runtime.cwd if HydraConfig.initialized() else os.getcwd()
    origin = Origin("the config given to regkit.run", Path(folder))
    data = detached(config, origin) if OmegaConf.is_config(config) else config
    SizeCounter(WRITTEN).add_all(origin, data)
    return Tree.of(data, origin)


def _merge_groups(tree: Tree, groups: Groups, overrides: list[Override]) -> list[Override]:
    """Merge the defaults list into `tree`, and return the overrides that are left to apply."""
    picks, values = _sort_overrides(tree, groups, overrides)
    defaults, unused = groups.defaults_list(picks)
    values = [v for v in values if not (v.is_delete() and v in picks and v not in unused)]
    if unused:
        # A group that the defaults list does not have needs no +.
        appended = [as_appended(pick) for pick in unused if pick not in values]
        picks = [pick for pick in picks if pick not in unused] + appended
        defaults, _ = groups.defaults_list(picks)

    for override in values:  # a registered name is a choice too, without a defaults list
        group, name = override.key_or_group.replace(".", "/"), override.value()
        if group in COMPONENT_GROUPS and isinstance(name, str) and not override.is_delete():
            groups.choices[group] = name

    picked = {pick.key_or_group for pick in picks if pick.is_add()}
    counter = SizeCounter(tree.limits, "defaults list")
    for default in defaults:
        path, key = default.config_path or "", split_key(default.package or "")
        source = groups.tree(path)
        counter.add_all(source.origin(()), source.data, len(key))
        tree.problems += [replace(each, key=(*key, *each.key)) for each in source.problems]
        part = source.branch(())
        if isinstance(part.data, dict):
            part.data.pop("defaults", None)
        if tree.make_parents(key, part.origin(())) is None or not (key or type(part.data) is dict):
            raise ValueError(f"{path} does not fit under '{default.package}'.")
        if key and names_component(part.data) and path.rpartition("/")[0] in picked:
            # A newly picked component drops the previous one's arguments.
            picked.remove(path.rpartition("/")[0])
            tree.put(key, part)
        else:
            tree.merge(key, part)
    return values


def _sort_overrides(
    tree: Tree, groups: Groups, overrides: list[Override]
) -> tuple[list[Override], list[Override]]:
    """Split the overrides into group picks for Hydra, and values to set. A bare name is both."""
    picks, values = [], []
    for override in overrides:
        group, value = override.key_or_group.replace(".", "/"), override.value()
        options = tree.presets[key_of(override)] = groups.get_group_options(group)
        chosen = value if isinstance(value, list) and value else [value]
        names_file = all(isinstance(each, str) and groups.has_yaml(group, each) for each in chosen)
        if names_file and not override.is_delete():
            pick = replace(override, key_or_group=group)
            picks.append(as_appended(pick) if pick.is_force_add() else pick)
        elif override.is_delete() or (group in COMPONENT_GROUPS and isinstance(value, str)):
            values.append(override)
            is_option = not isinstance(value, str) or re.fullmatch(r"[\w\- ]+", value)
            adds = override.is_add() or override.is_force_add()
            if is_option and not adds and groups.group_exists(override.key_or_group):
                picks.append(override)  # so that Hydra drops the file it would have used
        elif options and isinstance(value, str) and key_of(override) not in NAMED_MAPPINGS:
            message = f"'{value}' is not an option of this group. {suggest(value, options)}"
            tree.problems.append(Problem(key_of(override), message, origin_of(override)))
        else:
            values.append(override)
    return picks, values


def shipped_defaults() -> Tree:
    return read_yaml(SHIPPED / "conf" / "defaults.yaml")


def _fill_defaults(tree: Tree) -> None:
    """Add the shipped defaults where the config names no component of its own."""
    defaults = shipped_defaults()
    for key, value in walk(defaults.data):
        parent = tree.get(key[:-1])
        if not key or not isinstance(parent, dict):
            continue
        name = tree.spelling(key[:-1], key[-1])
        if name not in parent or (parent[name] is None and key[:-1] not in NAMED_MAPPINGS):
            tree.put(key, defaults.branch(key))
        elif (
            type(value) is str and type(parent[name]) is dict and not names_component(parent[name])
        ):
            tree.put((*key, "_name_"), defaults.branch(key))

"""Lets Hydra work out the defaults list over regkit's search path.

Hydra's public `compose` owns a global, refuses `.yml`, and forgets line numbers. This drives the
layer below it, and is the only place that touches `hydra._internal`.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.importlib_resources_config_source import (
    ImportlibResourcesConfigSource,
)
from hydra._internal.core_plugins.structured_config_source import StructuredConfigSource
from hydra._internal.defaults_list import Overrides, _create_defaults_list
from hydra.core.default_element import GroupDefault, ResultDefault
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override, OverrideType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from regkit.config.locations import group_folders, yaml_file, yaml_names
from regkit.config.problems import ConfigError, Origin, Problem
from regkit.config.stored_options import KIND_OF_GROUP, clashes_with_registered
from regkit.config.tree import Tree
from regkit.config.yaml_files import read_text, read_yaml

PRIMARY = "experiment_file"
COMPONENT_GROUPS = frozenset(KIND_OF_GROUP)


class _Source(ConfigSource):
    """Holds each config as a `Tree`; Hydra sees only its defaults list and header."""

    def __init__(self, path: str = "") -> None:
        super().__init__("regkit", f"file://{path}")
        self.trees: dict[str, Tree] = {}

    @staticmethod
    def scheme() -> str:
        return "file"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return False

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return []

    def header(self, config_path: str) -> str:
        return ""

    def tree(self, config_path: str) -> Tree:
        raise NotImplementedError

    def load_config(self, config_path: str) -> ConfigResult:
        data = self.tree(config_path).data
        defaults = data.get("defaults") if isinstance(data, dict) else None
        return ConfigResult(
            provider=self.provider,
            path=self.full_path(),
            config=OmegaConf.create({} if defaults is None else {"defaults": defaults}),
            header=self._get_header_dict(self.header(config_path)),
        )


class _Primary(_Source):
    def __init__(self, tree: Tree, file: Path | None) -> None:
        super().__init__(str(file or ""))
        self.primary, self.file = tree, file

    def is_config(self, config_path: str) -> bool:
        return config_path == PRIMARY

    def header(self, config_path: str) -> str:
        return read_text(self.file) if self.file else ""

    def tree(self, config_path: str) -> Tree:
        return self.primary


class _Folder(_Source):
    def file(self, config_path: str) -> Path:
        return (yaml_file(Path(self.path, config_path)) or Path()).resolve()

    def is_group(self, config_path: str) -> bool:
        return bool(self.list(config_path, None))

    def is_config(self, config_path: str) -> bool:
        return self.file(config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return yaml_names(Path(self.path, config_path))

    def header(self, config_path: str) -> str:
        return read_text(self.file(config_path))

    def tree(self, config_path: str) -> Tree:
        if config_path not in self.trees:
            self.trees[config_path] = read_yaml(self.file(config_path))
        return self.trees[config_path]


class _RegisteredNames(_Source):
    """Accepts any name as an option of a component's group. The checker looks it up later."""

    def __init__(self, origin: Origin) -> None:
        super().__init__()
        self.origin = origin

    def is_group(self, config_path: str) -> bool:
        return config_path in COMPONENT_GROUPS

    def is_config(self, config_path: str) -> bool:
        return self._split(config_path) is not None

    def _split(self, config_path: str) -> str | None:
        groups = (group for group in COMPONENT_GROUPS if config_path.startswith(f"{group}/"))
        return next((config_path[len(group) + 1 :] for group in groups), None)

    def tree(self, config_path: str) -> Tree:
        return Tree.of({"_name_": self._split(config_path)}, self.origin)


class _Stored(StructuredConfigSource):
    """Hydra's ConfigStore."""

    def __init__(self) -> None:
        super().__init__("schema", "structured://")
        self.passed_over: set[str] = set()

    def is_config(self, config_path: str) -> bool:
        if clashes_with_registered(config_path):
            self.passed_over.add(config_path)
            return False
        return super().is_config(config_path)


class _NotStoredYet(_RegisteredNames):
    """Stands in for any option that is not found, with an empty one."""

    def is_config(self, config_path: str) -> bool:
        return True

    def tree(self, config_path: str) -> Tree:
        return Tree.of({}, self.origin)


def _search_path(primary: Tree) -> Iterator[ConfigSource]:
    key = ("hydra", "searchpath")
    paths, origin = primary.get(key) or [], primary.origin(key)

    def refusal(message: str) -> ConfigError:
        return ConfigError([Problem(key, message, origin)])

    if not isinstance(paths, list) or not all(isinstance(each, str) for each in paths):
        raise refusal("It takes a list, such as [file://../conf, pkg://my_package.conf].")
    try:
        paths = list(OmegaConf.create(paths))
    except OmegaConfBaseException as error:
        raise refusal(str(error).splitlines()[0]) from None
    for path in map(str, paths):
        if path.startswith("pkg://"):
            yield ImportlibResourcesConfigSource("hydra.searchpath", path)
        else:
            yield _Folder(str(origin.folder / path.removeprefix("file://")))


def _is_hydras_own(default: Any) -> bool:
    path = f"{default.group}/" if hasattr(default, "group") else str(default.path)
    return path.lstrip("/").startswith("hydra/")


class Groups(ConfigRepository):
    def __init__(
        self, primary: Tree, file: Path | None, *, is_draft: bool = False, is_project: bool = False
    ) -> None:
        """Set up the search path. A Hydra project's lacks regkit's groups and registered names."""
        self.origin, self.is_draft = primary.origin(("defaults",)), is_draft
        self.stored = _Stored()
        self.choices: dict[str, Any] = {}
        """The option that each group has in the last defaults list."""
        self.hydras_choices: dict[str, Any] = {}
        """The same for Hydra's own groups, such as hydra/sweeper."""
        *folders, shipped = (_Folder(str(each)) for each in group_folders(file))
        self.sources = [
            _Primary(primary, file),
            *(folders[:1] if is_project else folders),
            *_search_path(primary),
            *[shipped] * (not is_project),
            self.stored,
            *[_RegisteredNames(self.origin)] * (not is_project),
            *[_NotStoredYet(self.origin)] * is_draft,
        ]

    def load_config(self, config_path: str) -> ConfigResult | None:
        loaded = super().load_config(config_path)
        if loaded and loaded.defaults_list:
            for each in filter(_is_hydras_own, loaded.defaults_list):
                if isinstance(each, GroupDefault):
                    self.hydras_choices[str(each.group).lstrip("/")] = each.value
            # regkit has its own run folder, logging and launchers.
            loaded.defaults_list = [d for d in loaded.defaults_list if not _is_hydras_own(d)]
        return loaded

    def has_yaml(self, group: str, option: Any) -> bool:
        source = self._find_object_source(f"{group}/{option}", ObjectType.CONFIG)
        return source is not None and not isinstance(source, _RegisteredNames)

    def tree(self, config_path: str) -> Tree:
        source = self._find_object_source(config_path, ObjectType.CONFIG)
        assert source is not None
        if isinstance(source, _Source):
            return source.tree(config_path)
        data = OmegaConf.to_container(source.load_config(config_path).config, enum_to_str=True)
        return Tree.of(data, Origin(f"{source.full_path()}/{config_path}", self.origin.folder))

    def defaults_list(self, picks: list[Override]) -> tuple[list[ResultDefault], list[Override]]:
        """Return the configs to merge, and the `picks` that the defaults list has no entry for."""
        overrides = Overrides(self, picks)
        with _current_hydra_rules():
            defaults, _ = _create_defaults_list(self, PRIMARY, overrides, False, self.is_draft)
        self.choices = dict(overrides.known_choices)
        used = {key for key, meta in overrides.override_metadata.items() if meta.used}
        used |= {f"~{key}" for key, deletion in overrides.deletions.items() if deletion.used}
        unused = [p for p in picks if not p.is_add() and p.get_key_element() not in used]
        if not unused and not self.is_draft:
            overrides.ensure_overrides_used()
        return defaults, unused


def as_appended(override: Override) -> Override:
    return dataclasses.replace(override, type=OverrideType.ADD)


@contextmanager
def _current_hydra_rules() -> Iterator[None]:
    base = version.VersionBase.instance()
    previous = base.version_base
    version.setbase(None)
    try:
        yield
    finally:
        base.version_base = previous

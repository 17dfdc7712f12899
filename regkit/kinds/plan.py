"""Checks a whole experiment. The result is everything needed to run it, with nothing built."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from regkit.config import environment
from regkit.config.build import Builder
from regkit.config.check import Checker
from regkit.config.component import Checked, Component, nested
from regkit.config.compose import Source, compose_and_load
from regkit.config.foreign_keys import explain_foreign_keys
from regkit.config.interpolation import Resolver
from regkit.config.problems import BROKEN, ConfigError, Key, Problem, dotted
from regkit.config.signatures import signature_of
from regkit.config.tree import Tree, walk
from regkit.config.yaml_files import to_yaml
from regkit.kinds import lightning
from regkit.kinds.contracts import Dataset
from regkit.kinds.cross_checks import (
    check_backends,
    cross_check,
    strategy_class,
    wants_function,
)
from regkit.kinds.ignored import (
    filled_in_variables,
    interpolated_keys,
    misspelled_members,
    unread_keys,
)
from regkit.kinds.rules import JOB_ARGUMENTS
from regkit.kinds.schema import DataConfig, DebugConfig, ExperimentConfig, TrainerConfig
from regkit.kinds.sources import (
    fetch_mirrored_sources,
    for_lightning_source,
    report_replaced_model,
    with_source_settings,
    without_missing_training_data,
)
from regkit.registry import plugins
from regkit.registry.errors import UserError
from regkit.registry.mixin import find_entry
from regkit.registry.names import is_reference
from regkit.registry.snapshot import Snapshot
from regkit.registry.sources import Sources, is_installed, reachable_from
from regkit.registry.table import Entry, Site
from regkit.runtime import active
from regkit.runtime.logs import FILE_ONLY

_SECTIONS: dict[Key, type] = {
    (): ExperimentConfig,
    ("trainer",): TrainerConfig,
    ("data",): DataConfig,
}


class LoadedPlugins(NamedTuple):
    resolver: Resolver
    located: list[str]
    """Where each of the config's plugins is."""
    all_loaded: bool


@dataclass
class Plan:
    parts: dict[str, Any]
    """The top-level keys, with a `Component` for each thing to build."""
    config: dict[str, Any]
    """What config.yaml holds."""
    references: list[str]
    tree: Tree
    interpolated: set[str]
    """The keys that another section reads through `${...}`."""
    follows_length: dict[str, str] = field(default_factory=dict)
    """The scheduler's keys that were written as `${trainer.steps}` or `${trainer.epochs}`."""

    @property
    def trainer(self) -> TrainerConfig:
        return cast(TrainerConfig, Builder().build(self.parts["trainer"]))

    def shard_counts(self, processes: int) -> tuple[int, int, int]:
        """Return the shard counts of the parameters, the gradients and the optimizer's state."""
        trainer, nodes = self.trainer, self.parts["launcher"].arguments.get("nodes", 1)
        return strategy_class(trainer, trainer.device).shard_counts(trainer, processes, nodes)  # type: ignore[no-any-return]

    @property
    def debug(self) -> DebugConfig:
        return DebugConfig(**self.parts["debug"].arguments)

    @property
    def data(self) -> dict[str, Any]:
        return dict(self.parts["data"].arguments)

    @property
    def job_asks_for(self) -> list[str]:
        arguments = signature_of(self.parts["job"].factory).arguments
        return [name for name in arguments if name in JOB_ARGUMENTS]

    @property
    def built_on_model(self) -> list[str]:
        """Which of the optimizer and the scheduler the job wants built, and not as factories."""
        asked = [name for name in ("optimizer", "scheduler") if name in self.job_asks_for]
        return [name for name in asked if not wants_function(self.parts["job"], name)]

    @property
    def needs_model(self) -> bool:
        is_wanted = "model" in self.job_asks_for or bool(self.built_on_model)
        return is_wanted and self.parts["model"] is not None

    @property
    def needs(self) -> list[str]:
        """Return the parts to assemble for the job."""
        return ["hooks"] + ["task"] * ("task" in self.job_asks_for) + ["model"] * self.needs_model

    def components(self) -> Iterator[Component]:
        return (each for each in nested(self.parts) if isinstance(each, Component))

    def refuse_ignored(self, is_new: bool = True) -> None:
        """Refuse what would have no effect. In a run that exists, only what an override adds."""
        found = [
            *unread_keys(self.parts, self.tree, self.interpolated),
            *filled_in_variables(self.parts, self.tree, self.interpolated),
            *misspelled_members(self.parts, self.tree),
        ]
        if problems := [each for each in found if is_new or each.origin.is_override]:
            raise ConfigError(problems)

    def refuse_mirror(self, what: str) -> None:
        if self.parts["mirror"]:
            message = f"A mirror holds one run, and {what} has many. Set it to null."
            raise ConfigError([Problem(("mirror",), message, self.tree.origin(("mirror",)))])

    def to_yaml(self) -> str:
        return to_yaml(self.config)

    def defined_in_script(self) -> list[Component]:
        """Return the parts that another process could not find, as no importable file has them."""
        return [part for part, site in _own_registrations(self.parts) if not _plugin_for(site)]


def snapshot_of(plans: Iterable[Plan]) -> Snapshot:
    return Snapshot.describe(sources_of_plans(plans))


def sources_of_plans(plans: Iterable[Plan]) -> Sources:
    """Return the user's code that these experiments can reach."""
    named: set[str] = set()
    for plan in plans:
        named.update(plan.config["plugins"], (each.rpartition(":")[0] for each in plan.references))
    found = map(plugins.source_of, sorted(named))
    return reachable_from(path for path in found if path and path.exists())


def check_experiment(
    source: Source, overrides: Sequence[str] = (), *, processes: int | None = None
) -> Plan:
    """Compose and check an experiment, and return its plan.

    `processes` is the number that is already running. Without it, the launcher decides.
    """
    return _check(*compose_and_load(source, overrides, load_plugins), processes)


def check_tree(tree: Tree, processes: int | None = None) -> Plan:
    return _check(tree, load_plugins(tree), processes)


def _check(tree: Tree, loaded: LoadedPlugins, processes: int | None, inherits: bool = True) -> Plan:
    resolver, located, all_loaded = loaded
    follows_length = {
        dotted(key): value[2:-1]
        for key, value in walk(tree.get(("scheduler",)), ("scheduler",))
        if value in ("${trainer.steps}", "${trainer.epochs}")
    }
    interpolated = interpolated_keys(tree)
    resolver.resolve()
    if inherits and (scoring := for_lightning_source(resolver)):
        return _check(scoring, load_plugins(scoring), processes)
    lightning.prepare(tree)
    checker = Checker(tree, trust_names=not all_loaded)
    checked, plain = checker.check(ExperimentConfig)
    parts = checked.arguments
    if inherits and (rest := without_missing_training_data(parts, resolver)):
        return _check(rest, load_plugins(rest), processes)
    if not tree.problems:
        fetch_mirrored_sources(parts, tree)
    if inherits and not tree.problems and (whole := with_source_settings(parts, plain, resolver)):
        return _check(whole, load_plugins(whole), processes, inherits=False)
    known = {key: signature_of(each).arguments for key, each in _SECTIONS.items()}
    explained = explain_foreign_keys(tree, known)
    cross_check(parts, tree, processes)
    tree.problems[:] = [each for each in tree.problems if each.key not in explained]
    raise_problems(tree)
    if device := check_backends(parts, tree):
        parts["trainer"].arguments["device"] = plain["trainer"]["device"] = device
    raise_problems(tree)
    for part, entry in _registered(parts):
        if entry.replaces_built_in:
            if part.key[0] == "model" and entry.loaded_by_regkit and located:
                report_replaced_model(parts, part, tree)
            logging.getLogger(__name__).info(
                f"{dotted(part.key)}: '{part.name}' from {entry.site} replaces the built-in part.",
                extra=FILE_ONLY if active.folder() else None,  # the launch has shown it
            )
    implied = (_plugin_for(site) for _, site in _own_registrations(parts))
    plain["plugins"] = list(dict.fromkeys([*located, *filter(None, implied)]))
    plain["name"] = str(plain["name"])
    lightning.leave_out_unset(plain, tree)
    config = resolver.saved(plain)
    environment.report_changes(tree, config)
    raise_problems(tree)
    config = environment.with_checks(config, {*resolver.concealed, *tree.environment})
    return Plan(parts, config, checker.references, tree, interpolated, follows_length)


def check_keys(tree: Tree, keys: Iterable[Key]) -> dict[Key, Checked]:
    """Check only these keys, so what the others name may be gone. Load the plugins first."""
    resolver, checked = Resolver(tree), {}
    for key in keys:
        annotation = (
            Dataset
            if key[0] == "data"
            else signature_of(ExperimentConfig).arguments[str(key[0])].annotation
        )
        resolver.resolve(key)
        if key == ("job",):
            lightning.prepare(tree)
        value, plain = Checker(tree).check(annotation, key)
        checked[key] = Checked(value, resolver.saved(plain, key))
        environment.report_changes(tree, checked[key].plain, key)
    raise_problems(tree)
    return checked


def load_plugins_of(source: Source) -> None:
    raise_problems(with_plugins(source))


def with_plugins(source: Source, overrides: Sequence[str] = ()) -> Tree:
    return compose_and_load(source, overrides, load_plugins)[0]


def raise_problems(tree: Tree) -> None:
    def in_reading_order(problem: Problem) -> tuple[bool, str, int]:
        file, _, line = problem.origin.label.rpartition(":")
        if problem.origin.is_override:
            return True, "", 0
        return False, file, int(line) if line.isdecimal() else 0

    if tree.problems:
        raise ConfigError(sorted(tree.problems, key=in_reading_order))


def load_plugins(tree: Tree) -> LoadedPlugins:
    """Load the config's plugins, before other keys are resolved, as one may add a resolver."""
    resolver = Resolver(tree)
    resolver.resolve(("plugins",))
    plugins.begin_experiment()
    listed = tree.get(("plugins",))
    entries: list[tuple[Key, Any]] = [(("plugins",), listed)]
    if isinstance(listed, list):
        entries = [(("plugins", position), each) for position, each in enumerate(listed)]
    located, all_loaded = [], True
    for key, plugin in entries:
        all_loaded &= plugin is not BROKEN
        if isinstance(plugin, str):
            try:
                located.append(plugins.locate(plugin, tree.origin(key).folder))
                plugins.load_plugin(located[-1])
            except UserError as error:
                tree.report(key, str(error))
                all_loaded = False
    return LoadedPlugins(resolver, located, all_loaded)


def _registered(parts: dict[str, Any]) -> Iterator[tuple[Component, Entry]]:
    """Yield each part that the config names by a registered name, with its registration."""
    for part in nested(parts):
        if isinstance(part, Component) and part.kind and part.name and not is_reference(part.name):
            yield part, find_entry(part.kind, part.name)


def _own_registrations(parts: dict[str, Any]) -> Iterator[tuple[Component, Site]]:
    """Yield the parts that the calling program registered itself, not through `plugins`."""
    for part, entry in _registered(parts):
        if not entry.loaded_by_regkit and not entry.is_built_in:
            yield part, entry.site


def _plugin_for(site: Site) -> str | None:
    """Return the module or file to import to repeat this registration, if there is one."""
    if site.module == "__main__" or site.code.co_name != "<module>" or not site.module_file:
        return None
    return site.module if is_installed(site.module.partition(".")[0]) else site.module_file

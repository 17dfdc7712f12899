"""Resolves `${...}` with OmegaConf, one value at a time, and keeps secrets out of what is saved."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra.core.utils import setup_globals
from omegaconf import Node, OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor
from omegaconf.resolvers import oc

from regkit.config.hydra_values import OUTPUT_DIR, HydraValues, set_resolver
from regkit.config.limits import WRITTEN, Limits, SizeCounter
from regkit.config.moved_keys import point_at_vars
from regkit.config.problems import BROKEN, MOST_SHOWN, ConfigError, Key, Origin, dotted
from regkit.config.secrets import is_secret
from regkit.config.tree import MISSING, Tree, walk
from regkit.registry.names import near_matches

_MOST_LOOKUPS = 1000
_LONGEST_CHAIN = 64
_READ_BEFORE_LAUNCH = ("name", "plugins", "launcher")
_FOLDER = f"${{hydra:{OUTPUT_DIR}}}"


def saved_form(value: Any, unresolved: dict[Key, str], key: Key = ()) -> Any:
    """What to write down so that resolving it gives `value` again."""
    if key in unresolved:
        return unresolved[key]
    if isinstance(value, dict):
        return {name: saved_form(each, unresolved, (*key, name)) for name, each in value.items()}
    if isinstance(value, list):
        return [saved_form(each, unresolved, (*key, i)) for i, each in enumerate(value)]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


@contextmanager
def _watching_secrets() -> Iterator[list[str]]:
    read: list[str] = []

    def env(name: str, *default: Any) -> str | None:
        if is_secret(name):
            read.append(name)
        return oc.env(name, *default)

    set_resolver("oc.env", env)
    try:
        yield read
    finally:
        set_resolver("oc.env", oc.env)


@contextmanager
def _bounded(text: str, origin: Origin, limits: Limits) -> Iterator[None]:
    """Stops one value while it grows. OmegaConf has no limit, and no hook but its visitor."""
    counter, visit = SizeCounter(limits, "interpolations"), GrammarVisitor.visitInterpolation
    lookups, refusals = 0, []

    def check(count: int) -> None:
        if count > _MOST_LOOKUPS:
            counter.refuse(origin, f"{_MOST_LOOKUPS:,} look-ups for one value")

    def counted(visitor: GrammarVisitor, ctx: Any) -> Any:
        nonlocal lookups
        lookups += 1
        try:
            check(lookups)
            found = visit(visitor, ctx)
            if OmegaConf.is_config(found):
                counter.add_all(origin, OmegaConf.to_container(found))
            else:
                counter.add_all(origin, str(found) if isinstance(found, Node) else found)
        except ConfigError as error:
            refusals.append(error)  # OmegaConf wraps it, and a resolver may swallow it
            raise
        return found

    check(text.count("${") - text.count("\\${"))
    GrammarVisitor.visitInterpolation = counted  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        GrammarVisitor.visitInterpolation = visit  # type: ignore[method-assign]
        if refusals:
            raise refusals[0] from None


def _read(config: Any, key: Key) -> Any:
    for part in key:
        config = config[part]
    if OmegaConf.is_config(config):
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    return config


def detached(config: Any, origin: Origin) -> Any:
    """A `DictConfig` as plain data. If it is part of a larger one, it is resolved against that."""
    data = OmegaConf.to_container(config, enum_to_str=True)
    if config._get_parent() is None:  # noqa: SLF001
        return data
    tree, counter = Tree(data, {}), SizeCounter(WRITTEN, "interpolations")
    with _watching_secrets() as secrets:
        for key, text in _interpolations(tree, ()):
            secrets.clear()
            try:
                with _bounded(text, origin, WRITTEN):
                    value = _read(config, key)
            except OmegaConfBaseException:
                continue  # the check reports it
            counter.add_all(origin, value, len(key))
            if not secrets:
                tree.get(key[:-1])[key[-1]] = saved_form(value, {})
    return data


def _interpolations(tree: Tree, within: Key) -> list[tuple[Key, str]]:
    nodes = walk(tree.get(within), within)
    return [(key, text) for key, text in nodes if isinstance(text, str) and "${" in text]


def _inside_folder(value: Any, key: Key, folder: str) -> dict[Key, str]:
    """The texts that hold the run's folder, written so that they are the same for every run."""
    # Backslashes in front of an interpolation are doubled, or the last would escape it.
    place = re.compile(rf"(\\*){re.escape(saved_form(folder, {}))}")
    return {
        at: place.sub(lambda found: found[1] * 2 + _FOLDER, saved_form(text, {}))
        for at, text in walk(value, key)
        if isinstance(text, str) and folder in text
    }


def _filled_in(text: str, read: dict[str, Any]) -> str:
    """For a text that is resolved again at each start: these values belong to the launch."""
    for path, value in read.items():
        text = text.replace(f"${{hydra:{path}}}", saved_form(str(value), {}))
    return text


class Resolver:
    """Replaces the interpolations in a tree by their values."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.unresolved: dict[Key, str] = {}
        """What is saved as an interpolation: secrets, and paths in the run's own folder."""
        self._hydra = tree.hydra or HydraValues()
        point_at_vars(tree)
        self._written = tree.branch(())
        self._resolved: set[Key] = set()
        self._config: Any = None
        self._counter = SizeCounter(tree.limits, "interpolations")

    def resolve(self, within: Key = ()) -> None:
        for key, value in walk(self.tree.get(within), within):
            if value == MISSING:
                self._break(key, f"This needs a value. Give one, such as {dotted(key)}=...")
        waiting = _interpolations(self._written, within)
        if waiting and self._config is None:
            self._config = self._create()
        self._resolve_all(waiting)

    def _resolve_all(self, waiting: list[tuple[Key, str]], depth: int = 0) -> None:
        for key, text in waiting:
            if key not in self._resolved:
                self._resolved.add(key)
                # What it refers to comes first, so that a random resolver is asked once.
                for target in self._written.references_at(key) if depth < _LONGEST_CHAIN else ():
                    self._resolve_all(_interpolations(self._written, target), depth + 1)
                self._resolve(key, text)

    def _create(self) -> Any:
        setup_globals()  # ${now:...} and Hydra's other resolvers
        usable = self._written.branch(())
        self._counter.add_all(usable.origin(()), usable.data)
        for key, value in walk(usable.data):
            if isinstance(value, str) and "${" in value:
                try:
                    with _bounded(value, usable.origin(key), self.tree.limits):
                        OmegaConf.create([value])
                except OmegaConfBaseException as error:
                    self._resolved.add(key)
                    self._break(key, f"{value} is no valid interpolation: {_first_line(error)}")
                    value = BROKEN
            if value is BROKEN:
                usable.get(key[:-1])[key[-1]] = MISSING
        return OmegaConf.create(usable.data)

    def _resolve(self, key: Key, text: str) -> None:
        with _watching_secrets() as secrets, self._hydra.resolving() as read:
            try:
                with _bounded(text, self.tree.origin(key), self.tree.limits):
                    value = _read(self._config, key)
            except (OmegaConfBaseException, RecursionError) as error:
                missing = isinstance(error, InterpolationToMissingValueError) or (
                    "Missing mandatory" in str(error)
                )
                # What it points at has been reported in its own place.
                self._break(key, None if missing else self._explain(text, error))
                self._store(key, MISSING)
                return
        folder = read.pop(OUTPUT_DIR, None)
        if folder and key[0] in _READ_BEFORE_LAUNCH:
            self._break(
                key,
                f"{key[0]} is read before the run has a folder, so it cannot use {_FOLDER}. "
                "Write a value that does not depend on it.",
            )
            self._store(key, MISSING)
            return
        self._counter.nodes -= 1  # the value takes the place of its text
        self._counter.characters -= len(text)
        self._counter.add_all(self.tree.origin(key), value, len(key))
        resolved = Tree.of(value, self.tree.origin(key))
        for at, origin in resolved.origins.items():
            resolved.origins[at] = Origin(origin.label, self._first_written((*key, *at)).folder)
        self.tree.put(key, resolved)
        for problem in resolved.problems:
            self.tree.report(key, problem.message)
        if secrets:
            self.unresolved[key] = _filled_in(text, read)
        elif not resolved.problems:
            inside = _inside_folder(resolved.data, key, folder) if folder else {}
            if folder and not inside:  # a resolver has made something else of the folder
                inside = {key: _filled_in(text, read)}
            self.unresolved |= inside
            self._store(key, saved_form(resolved.data, inside, key))

    def _store(self, key: Key, value: Any) -> None:
        node = self._config
        for part in key[:-1]:
            node = node[part]
        node[key[-1]] = value

    def _first_written(self, key: Key) -> Origin:
        """`root: ${vars.root}` is relative to where `vars.root` was given."""
        for _ in range(_LONGEST_CHAIN):
            for length in range(1, len(key) + 1):
                if (target := self._written.reference_at(key[:length])) is not None:
                    key = (*target, *key[length:])
                    break
            else:
                break
        return self._written.origin(key)

    def _explain(self, text: str, error: BaseException) -> str:
        message = f"{text} cannot be resolved: {_first_line(error)}."
        absent = re.search(r"Interpolation key '(.+)' not found", message)
        if absent and len(self.tree.problems) < MOST_SHOWN:
            keys = [dotted(key) for key, _ in walk(self._written.data)]
            if matches := near_matches(absent[1], keys):
                message += f" Did you mean ${{{matches[0]}}}?"
        return message

    def _break(self, key: Key, message: str | None) -> None:
        self.tree.get(key[:-1])[key[-1]] = BROKEN
        if message:
            self.tree.report(key, message)


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".")

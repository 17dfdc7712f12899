"""Resolves `${...}` with OmegaConf, one value at a time, and keeps secrets out of what is saved."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hydra.core.utils import setup_globals
from omegaconf import Node, OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor
from omegaconf.resolvers import oc

from regkit.config import secrets
from regkit.config.environment import variables_in
from regkit.config.hydra_values import OUTPUT_DIR, HydraValues
from regkit.config.limits import WRITTEN, Limits, SizeCounter
from regkit.config.moved_keys import point_at_vars
from regkit.config.problems import BROKEN, MOST_SHOWN, ConfigError, Key, Origin, dotted
from regkit.config.tree import MISSING, Tree, names_component, walk
from regkit.registry.names import near_matches

_MOST_LOOKUPS = 1000
_LONGEST_CHAIN = 64
_READ_BEFORE_LAUNCH = ("name", "plugins", "launcher")
_FOLDER = f"${{hydra:{OUTPUT_DIR}}}"
_OPENING = "\ue000"
"""Stands for `${` while a value is resolved, and is in no real text."""


def saved_form(value: Any, unresolved: dict[Key, str], key: Key = ()) -> Any:
    """Return the form to save, so that resolving it gives `value` again."""
    if key in unresolved:
        return unresolved[key]
    if isinstance(value, dict):
        return {name: saved_form(each, unresolved, (*key, name)) for name, each in value.items()}
    if isinstance(value, list):
        return [saved_form(each, unresolved, (*key, i)) for i, each in enumerate(value)]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


@contextmanager
def _environment(env: Callable[..., str | None]) -> Iterator[None]:
    OmegaConf.register_new_resolver("oc.env", env, replace=True)
    try:
        yield
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)


@contextmanager
def _recording_variables(
    checked: Collection[str] = (), may_lack_url: bool = False
) -> Iterator[set[str]]:
    """Yield the variables that are read, and whose values may not be stored."""
    hidden: set[str] = set()

    def env(name: str, *default: Any) -> str | None:
        is_plain = secrets.is_plain(os.environ.get(name, "0"))  # an unset one gives its default
        if secrets.is_secret(name) or name in checked or not is_plain:
            hidden.add(name)
        if may_lack_url and name.startswith(secrets.URL_VARIABLE):
            default = (f"${{oc.env:{name}}}",)
        return oc.env(name, *default)

    with _environment(env):
        yield hidden


def _is_storable(value: Any, hidden: set[str], origin: Origin) -> bool:
    """Return whether a value that was read from the `hidden` variables may be saved as it is.

    The result is tested, since `/scratch/${oc.env:USER}` is a path too, and `oc.decode` may give a
    list of numbers.
    """
    texts = (each for _, each in walk(value) if isinstance(each, str))
    is_plain = not hidden or all(secrets.is_plain(text, origin.folder) for text in texts)
    return is_plain and not any(map(secrets.is_secret, hidden))


def _with_variables_left_in(config: Any, key: Key, value: Any, hidden: set[str]) -> Any:
    """Return the saved form of `value`, with all resolved but the hidden variables.

    It is None where a resolver has made something else of them.
    """

    def env(name: str, *default: Any) -> str | None:
        if name not in hidden:
            return oc.env(name, *default)
        texts = ("null" if each is None else repr(str(each)) for each in default)
        return f"{_OPENING}oc.env:{','.join([name, *texts])}}}".replace(
            repr(_OPENING)[1:-1], _OPENING
        )

    with suppress(OmegaConfBaseException):
        with _environment(env):
            marked = Tree({0: saved_form(_read(config, key), {})}, {})
        for at, text in walk(marked.data):
            if isinstance(text, str):
                marked.get(at[:-1])[at[-1]] = re.sub(rf"(\\*){_OPENING}", r"\1\1${", text)
        if _read(OmegaConf.create(marked.data), (0,)) == value:
            return marked.data[0]
    return None


@contextmanager
def _bounded(text: str, origin: Origin, limits: Limits) -> Iterator[None]:
    """Enforce the size limits while one value is resolved.

    OmegaConf has no limit of its own, and no hook but its visitor.
    """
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
    """Return a `DictConfig` as plain data, resolved against its parent config if it has one."""
    data = OmegaConf.to_container(config, enum_to_str=True)
    if config._get_parent() is None:  # noqa: SLF001
        return data
    tree, counter = Tree(data, {}), SizeCounter(WRITTEN, "interpolations")
    for key, text in _interpolations(tree, ()):
        try:
            with _recording_variables() as hidden, _bounded(text, origin, WRITTEN):
                value = _read(config, key)
        except OmegaConfBaseException:
            continue  # the check reports it
        counter.add_all(origin, value, len(key))
        saved = saved_form(value, {})
        if not _is_storable(value, hidden, origin):
            with _bounded(text, origin, WRITTEN):
                saved = _with_variables_left_in(config, key, value, hidden) or text
        tree.get(key[:-1])[key[-1]] = saved
    return data


def _interpolations(tree: Tree, within: Key) -> list[tuple[Key, str]]:
    nodes = walk(tree.get(within), within)
    return [(key, text) for key, text in nodes if isinstance(text, str) and "${" in text]


def _inside_folder(saved: Any, key: Key, folder: str) -> dict[Key, str]:
    """Return the texts that hold the run's folder, with an interpolation in the folder's place."""
    # Backslashes in front of an interpolation are doubled, or the last would escape it.
    place = re.compile(rf"(\\*){re.escape(saved_form(folder, {}))}")
    return {
        at: place.sub(lambda found: found[1] * 2 + _FOLDER, text)
        for at, text in walk(saved, key)
        if isinstance(text, str) and place.search(text)
    }


def _filled_in(text: str, read: dict[str, Any]) -> str:
    """Fill in the `${hydra:...}` values of the launch, in a text that each start resolves again."""
    for path, value in read.items():
        text = text.replace(f"${{hydra:{path}}}", saved_form(str(value), {}))
    return text


class Resolver:
    """Replaces the interpolations in a tree by their values."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.unresolved: dict[Key, str] = {}
        """What is saved as an interpolation: variables, and paths in the run's own folder."""
        self.concealed: set[str] = set()
        """The secrets that `saved` has put in the place of text that was given as it is."""
        self._hydra = tree.hydra or HydraValues()
        point_at_vars(tree)
        self.written = tree.branch(())
        """The tree as it was before anything was resolved."""
        self._resolved: set[Key] = set()
        self._config: Any = None
        self._counter = SizeCounter(tree.limits, "interpolations")

    def resolve(self, within: Key = ()) -> None:
        for key, value in walk(self.tree.get(within), within):
            if value == MISSING:
                self._set_broken(key, f"This needs a value. Give one, such as {dotted(key)}=...")
        waiting = _interpolations(self.written, within)
        if waiting and self._config is None:
            self._config = self._create()
        self._resolve_all(waiting)

    def _resolve_all(self, waiting: list[tuple[Key, str]], depth: int = 0) -> None:
        for key, text in waiting:
            if key not in self._resolved:
                self._resolved.add(key)
                # What it refers to comes first, so that a random resolver is asked once.
                for target in self.written.references_at(key) if depth < _LONGEST_CHAIN else ():
                    self._resolve_all(_interpolations(self.written, target), depth + 1)
                self._resolve(key, text)

    def _create(self) -> Any:
        setup_globals()  # ${now:...} and Hydra's other resolvers
        usable = self.written.branch(())
        self._counter.add_all(usable.origin(()), usable.data)
        for key, value in walk(usable.data):
            if isinstance(value, str) and "${" in value:
                try:
                    with _bounded(value, usable.origin(key), self.tree.limits):
                        OmegaConf.create([value])
                except OmegaConfBaseException as error:
                    self._resolved.add(key)
                    self._set_broken(
                        key, f"{value} is not a valid interpolation: {_first_line(error)}"
                    )
                    value = BROKEN
            if value is BROKEN:
                usable.get(key[:-1])[key[-1]] = MISSING
        return OmegaConf.create(usable.data)

    def _resolve(self, key: Key, text: str) -> None:
        checked = self.tree.environment.keys()
        # A resume may not need an init's source, and a key that uses `vars` is resolved by itself.
        with (
            _recording_variables(checked, key[0] in ("init", "vars")) as hidden,
            self._hydra.resolving() as read,
        ):
            try:
                with _bounded(text, self.tree.origin(key), self.tree.limits):
                    value = _read(self._config, key)
            except (OmegaConfBaseException, RecursionError) as error:
                missing = isinstance(error, InterpolationToMissingValueError) or (
                    "Missing mandatory" in str(error)
                )
                # What it points at has been reported in its own place.
                self._set_broken(key, None if missing else self._explain(text, error))
                self._store(key, MISSING)
                return
        folder = read.pop(OUTPUT_DIR, None)
        if folder and key[0] in _READ_BEFORE_LAUNCH:
            self._set_broken(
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
        if resolved.problems:
            return
        saved = saved_form(resolved.data, {})
        # What a saved config reads at each start stays so, even if it is a path or a default now.
        is_storable = _is_storable(resolved.data, hidden, self.tree.origin(key))
        if is_storable := is_storable and checked.isdisjoint(hidden):
            hidden.clear()
        else:
            with self._hydra.resolving(), _bounded(text, self.tree.origin(key), self.tree.limits):
                saved = _with_variables_left_in(self._config, key, value, hidden)
        for name in hidden:
            secrets.watch(name)
        inside = _inside_folder(saved, key, folder) if folder else {}
        if (saved is None and hidden) or (folder and not inside):
            # A resolver has transformed the value, so the original text is saved.
            inside = {key: self._naming_variables(key, _filled_in(text, read))}
        elif hidden:
            inside = {at: each for at, each in walk(saved, key) if variables_in(each)} | inside
        self.unresolved |= inside
        if is_storable:
            self._store(key, saved_form(resolved.data, inside, key))

    def _naming_variables(self, key: Key, text: str) -> str:
        """Spell out each reference to a key that is one variable, so that this key is checked."""
        for target in self.written.references_at(key):
            if secrets.INTERPOLATION.fullmatch(saved := self.unresolved.get(target, "")):
                text = text.replace(f"${{{dotted(target)}}}", saved)
        return text

    def saved(self, plain: Any, key: Key = ()) -> Any:
        """Return what config.yaml holds for a checked value. Nothing in it may be secret."""
        if key[:1] == ("plugins",) or key[-1:] == ("_name_",):  # these name code that exists
            return saved_form(plain, {})
        raw = self.tree.get(key)
        if key in self.unresolved and not (isinstance(raw, str) and names_component(plain)):
            text, is_text = self.unresolved[key], isinstance(raw, str) and isinstance(plain, str)
            if is_text and os.path.isabs(plain) and not raw.startswith(("/", "~")):
                text = f"{saved_form(str(self.tree.origin(key).folder), {})}/{text}"
            return self._conceal(text)
        if isinstance(plain, dict):
            for name in (each for each in plain if "://" in str(each)):
                if secrets.conceal(name) != name:
                    self.tree.report(key, "A key holds a secret, and is saved. Make it a value.")
            return {name: self.saved(each, (*key, name)) for name, each in plain.items()}
        if isinstance(plain, list):
            return [self.saved(each, (*key, i)) for i, each in enumerate(plain)]
        text = saved_form(plain, {})
        if isinstance(plain, str) and key[0] != "trainer" and not secrets.is_plain(plain):
            return self._conceal(text)  # as after `token=$TOKEN`, which the shell has filled in
        return text

    def _conceal(self, text: str) -> str:
        saved = secrets.conceal(text)
        added = set(variables_in(saved)) - set(variables_in(text))
        self.concealed |= {name for name in added if not name.startswith(secrets.URL_VARIABLE)}
        return saved

    def _store(self, key: Key, value: Any) -> None:
        node = self._config
        for part in key[:-1]:
            node = node[part]
        node[key[-1]] = value

    def _first_written(self, key: Key) -> Origin:
        """Return the origin of the value that `key` refers to, following its references.

        A path in `root: ${vars.root}` is relative to where `vars.root` was given.
        """
        for _ in range(_LONGEST_CHAIN):
            for length in range(1, len(key) + 1):
                if (target := self.written.reference_at(key[:length])) is not None:
                    key = (*target, *key[length:])
                    break
            else:
                break
        return self.written.origin(key)

    def _explain(self, text: str, error: BaseException) -> str:
        message = f"{text} cannot be resolved: {_first_line(error)}."
        if f"variable '{secrets.URL_VARIABLE}" in message:
            return (
                "A run does not store the credentials or the query of a URL. Give the whole URL "
                "again as an override of this key, or repeat the command that started the run."
            )
        absent = re.search(r"Interpolation key '(.+)' not found", message)
        if absent and len(self.tree.problems) < MOST_SHOWN:
            keys = [dotted(key) for key, _ in walk(self.written.data)]
            if matches := near_matches(absent[1], keys):
                message += f" Did you mean ${{{matches[0]}}}?"
        return message

    def _set_broken(self, key: Key, message: str | None) -> None:
        self.tree.get(key[:-1])[key[-1]] = BROKEN
        if message:
            self.tree.report(key, message)


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".")

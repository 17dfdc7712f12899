"""Checks a resolved config against annotations. It imports components, and builds none."""

import collections.abc as abc
import logging
import typing
from datetime import timedelta
from typing import Any, NamedTuple

from omegaconf import DictConfig, ListConfig

from regkit.config import annotations, live, scalars
from regkit.config.arguments import Arguments
from regkit.config.component import (
    Checked,
    Component,
    FromData,
    implements,
    kind_of,
    nested,
    rules_of,
)
from regkit.config.lookup import find_named, find_target, hydra_target
from regkit.config.problems import BROKEN, Key, dotted
from regkit.config.signatures import signature_of
from regkit.config.tree import LISTS_BY_NAME, NAME_KEYS, NAMED_MAPPINGS, Tree, names_component, walk
from regkit.registry.errors import UnknownNameError, UserError
from regkit.registry.mixin import RegistryMixin
from regkit.registry.names import is_reference, suggest
from regkit.registry.plugins import is_path


class Verbatim(dict[str, Any]):
    """An annotation for a mapping whose contents are not checked."""


class Section:
    """A record of regkit's own keys, which no other class can stand in for."""


class _Passing(NamedTuple):
    """How an argument reaches its constructor: Hydra's `_convert_` and `_recursive_`."""

    as_containers: bool = False
    is_built: bool = True


_FAILED = Checked(BROKEN, None)
_PLAIN_ONLY = ("name", "seed", "plugins", "trainer", "debug", "mirror")
_CONVERSIONS = ("none", "partial", "object", "all")
_log = logging.getLogger(__name__)


def is_broken(value: Any) -> bool:
    return any(each is BROKEN for each in nested(value))


class Checker:
    """Checks values against annotations, and collects every mistake in `tree.problems`."""

    def __init__(self, tree: Tree, *, trust_names: bool = False) -> None:
        self.tree = tree
        self.trust_names = trust_names
        """A plugin failed, so an unknown name may well be one of its own."""
        self.references: list[str] = []
        """Each `file.py:Attr` and `package.module:Attr` that was imported."""
        self._arguments = Arguments(tree, self.value)
        self._passing: dict[Key, _Passing] = {}

    def check(self, annotation: Any, key: Key = ()) -> Checked:
        checked = self.value(annotation, self.tree.get(key), key)
        self._arguments.point_out_misplaced()
        return checked

    def _fail(self, key: Key, message: str) -> Checked:
        self.tree.report(key, message.strip())
        return _FAILED

    def value(self, annotation: Any, raw: Any, key: Key) -> Checked:
        target = annotations.bare(annotation)
        if raw is BROKEN:
            return _FAILED
        if target is Verbatim and isinstance(raw, dict):
            return Checked(raw, raw)
        if live.is_live(raw) and not (kind_of(target) or annotations.is_union(target)):
            return self._live(target, raw, key)
        if isinstance(raw, dict) and "_from_" in raw:
            if len(raw) > 1 or not isinstance(raw["_from_"], str):
                return self._fail(key, "Write _from_ alone: {_from_: data.train.num_classes}.")
            return Checked(FromData(key, raw["_from_"], annotation), raw)
        if not self._passing_at(key).is_built and any(names_component(v) for _, v in walk(raw)):
            return self._unbuilt(raw, key)
        if annotations.is_union(target):
            checked = self._union(typing.get_args(target), raw, key)
        elif target is Any or target is object or isinstance(target, typing.TypeVar):
            checked = self._anything(raw, key)
        elif kind := kind_of(target):
            checked = self.component(kind, raw, key)
        elif annotations.container(target) in annotations.SEQUENCES:
            checked = self._sequence(target, raw, key)
        elif annotations.container(target) in (*annotations.MAPPINGS, Verbatim):
            checked = self._mapping(target, raw, key)
        elif names_component(raw) and isinstance(target, type) and issubclass(target, Section):
            checked = self._section(target, raw, key)
        elif names_component(raw) and annotations.is_record(target) and hasattr(target, "named_by"):
            # An override has added keys to what was a bare name.
            given = {target.named_by: raw.get("_name_"), **raw}
            checked = self._record(target, {k: v for k, v in given.items() if k != "_name_"}, key)
        elif names_component(raw) and target not in (int, float, bool, str, timedelta):
            checked = self.component(None, raw, key)
        elif annotations.is_record(target):
            checked = self._record(target, raw, key)
        else:
            return self._scalar(annotation, raw, key)
        return self._constrain(annotation, checked, key)

    def _passing_at(self, key: Key) -> _Passing:
        while self._passing and key and key not in self._passing:
            key = key[:-1]
        return self._passing.get(key, _Passing())

    def _unbuilt(self, raw: Any, key: Key) -> Checked:
        """Check a value under `_recursive_: false`, whose components regkit does not build.

        The constructor may hand such a node to Hydra's `instantiate`, so `_target_` is made
        importable.
        """
        if isinstance(raw, list):
            return self._sequence(list, raw, key)
        checked, at = self._mapping(dict, raw, key), (*key, "_target_")
        if isinstance(target := raw.get("_target_"), str):
            try:
                name, _ = find_target(None, target, self.tree.origin(at).folder)
            except UserError as error:  # no mistake yet, as the constructor may never build it
                _log.warning(f"{dotted(at)} is passed on as it is written. {error}")
                return checked
            self.references.append(name)
            checked.value["_target_"] = importable = hydra_target(name)
            checked.plain["_target_"] = name if is_path(name.rpartition(":")[0]) else importable
        return checked

    def _live(self, annotation: Any, name: str, key: Key) -> Checked:
        try:
            value = live.find(name)
        except UserError as error:
            return self._fail(key, str(error))
        is_plain = annotation in (int, float, bool, str, timedelta) or key[0] in _PLAIN_ONLY
        if is_plain or annotations.is_path_type(annotation):
            expected = annotations.show_annotation(annotation)
            return self._fail(key, f"Expected {expected}, got a {type(value).__name__}.")
        return Checked(value, name)

    def _constrain(self, annotation: Any, checked: Checked, key: Key) -> Checked:
        """Apply `Annotated[...]` constraints to a container or a union."""
        plain = not any(isinstance(v, Component | FromData) for v in nested(checked.value))
        is_annotated = typing.get_origin(annotation) is typing.Annotated
        if is_annotated and plain and checked.value is not None and not is_broken(checked.value):
            constrained: Any = typing.Annotated[(type(checked.value), *annotation.__metadata__)]
            try:
                return Checked(scalars.validate(constrained, checked.value), checked.plain)
            except ValueError as error:
                return self._fail(key, str(error))
        return checked

    def _scalar(self, annotation: Any, raw: Any, key: Key) -> Checked:
        if is_broken(raw):
            return _FAILED
        folder = self.tree.origin(key).folder
        try:
            if annotations.container(annotation) in (abc.Callable, type):
                raise scalars.ForeignTypeError
            value = scalars.convert(annotation, raw, folder)
        except ValueError as error:
            return self._fail(key, str(error))
        except scalars.ForeignTypeError:
            wanted = annotations.container(annotation)
            if isinstance(raw, dict | list) and wanted not in (abc.Callable, type):
                if self._passing_at(key).as_containers:  # which may stand in for any class
                    return self._anything(raw, key)
                if wanted in (DictConfig, ListConfig):
                    return self._fail(
                        key,
                        f"This argument is annotated as a {wanted.__name__}, and would get a plain "
                        f"{type(raw).__name__}. Add `_convert_: none` to its component.",
                    )
            if not (isinstance(raw, str) and is_reference(raw)):
                expected = annotations.show_annotation(annotation)
                return self._fail(
                    key,
                    f"Expected {expected}, got {raw!r}. Name an object as "
                    "package.module:Attr, or build one with {_name_: package.module:Class, ...}.",
                )
            try:
                name, value = find_named(None, raw, folder)
            except UserError as error:
                return self._fail(key, str(error))
            self.references.append(name)
            return Checked(value, name)
        try:
            return Checked(value, raw if isinstance(value, timedelta) else scalars.to_plain(value))
        except scalars.NotPlainError:
            return Checked(value, raw)

    def _anything(self, raw: Any, key: Key) -> Checked:
        if names_component(raw):
            return self.component(None, raw, key)
        if isinstance(raw, dict):
            return self._mapping(dict, raw, key)
        return self._sequence(list, raw, key) if isinstance(raw, list) else Checked(raw, raw)

    def _sequence(self, annotation: Any, raw: Any, key: Key) -> Checked:
        is_by_name = isinstance(raw, dict) and not names_component(raw)
        if is_by_name and key in LISTS_BY_NAME:
            entries = self._mapping(dict[str, typing.get_args(annotation)[0] | None], raw, key)  # type: ignore[misc]
            return Checked(list(filter(None, entries.value.values())), entries.plain)
        if not isinstance(raw, list):
            return self._fail(key, f"Expected a list, got {raw!r}. Write it as [a, b].")
        members = typing.get_args(annotation) or (Any, ...)
        is_tuple = annotations.container(annotation) is tuple
        if not is_tuple or members[-1] is ...:
            members = members[:1] * len(raw)
        if len(members) != len(raw):
            return self._fail(key, f"Expected {len(members)} values, got {len(raw)}.")
        items = [self.value(members[i], each, (*key, i)) for i, each in enumerate(raw)]
        values = [item.value for item in items]
        return Checked(tuple(values) if is_tuple else values, [item.plain for item in items])

    def _mapping(self, annotation: Any, raw: Any, key: Key) -> Checked:
        if not isinstance(raw, dict):
            return self._fail(key, f"Expected a mapping, got {raw!r}. Write it as {{key: value}}.")
        key_type, value_type = typing.get_args(annotation) or (Any, Any)
        values, plains = {}, {}
        for name, each in raw.items():
            if key in NAMED_MAPPINGS:
                if each is False:
                    plains[name] = False
                    continue
                each = {} if each is None or each is True else each
                if isinstance(each, dict) and not names_component(each):
                    each = {"_name_": name, **each}
            converted = str(name) if key_type is str else self.value(key_type, name, key).value
            values[converted], plains[name] = self.value(value_type, each, (*key, name))
        return Checked(values, plains)

    def _union(self, members: tuple[Any, ...], raw: Any, key: Key) -> Checked:
        if raw is None and type(None) in members:
            return Checked(None, None)

        # Use the first member that accepts the value, or else report the likeliest one's error.
        problems, start = self.tree.problems, len(self.tree.problems)
        ranked = sorted(
            (member for member in members if member is not type(None)),
            key=lambda member: annotations.mismatch_rank(member, raw),
        )
        for member in ranked:
            checked = self.value(member, raw, key)
            if len(problems) == start:
                return checked
            del problems[start:]
        return self.value(ranked[0], raw, key)

    def _record(self, record: type, raw: Any, key: Key) -> Checked:
        if not isinstance(raw, dict):
            keys = ", ".join(signature_of(record).arguments)
            return self._fail(key, f"Expected a mapping with keys among: {keys}. Got {raw!r}.")
        component = Component(key, None, None, record)
        component.gets_containers = self._passing_at(key).as_containers
        return self._arguments.fill(component, raw)

    def _section(self, record: type, raw: Any, key: Key) -> Checked:
        known = signature_of(record).arguments
        self._fail(
            (*key, next(name for name in NAME_KEYS if name in raw)),
            f"{dotted(key) or 'The config'} holds regkit's own keys, and names no class. "
            f"Remove this, and use: {', '.join(known)}.",
        )
        return self._record(record, {name: raw[name] for name in raw if name in known}, key)

    def component(self, kind: type[RegistryMixin] | None, raw: Any, key: Key) -> Checked:
        what = kind.__name__ if kind else "component"
        name_key = next((k for k in NAME_KEYS if isinstance(raw, dict) and k in raw), None)
        at, name = ((*key, name_key), raw[name_key]) if name_key else (key, raw)
        if name is BROKEN:
            return _FAILED
        if not isinstance(name, str):
            choices = suggest("", sorted(kind.registered_names())) if kind else ""
            got = f"Say which {what} this is" if isinstance(raw, dict) else f"Got {raw!r}. Name one"
            return self._fail(at, f"{got}: {{_name_: ..., argument: value}}. {choices}")
        find = find_target if name_key == "_target_" else find_named
        try:
            if not (is_live := live.is_live(name)):
                name, factory = find(kind, name, self.tree.origin(at).folder)
            elif rules_of(kind).takes_first and not live.is_constructor(live.find(name)):
                raise UserError(
                    f"regkit builds the {what.lower()} itself. Give its class and arguments: "
                    "{'_name_': torch.optim.SGD, 'lr': 0.1}; or a function that makes one."
                )
            else:
                name, factory = live.constructor(name)
        except UserError as error:
            if self.trust_names and isinstance(error, UnknownNameError):
                return _FAILED
            presets = self.tree.presets.get(key)
            files = f"\nOptions in YAML files: {', '.join(presets)}." if presets else ""
            return self._fail(key if at not in self.tree.origins else at, f"{error}{files}")
        self.references += [] if is_live else filter(is_reference, [name])
        if not callable(factory):
            return self._fail(at, f"'{name}' is {factory!r}, not a class or a function.")
        methods = rules_of(kind).methods
        if isinstance(factory, type) and methods and not implements(factory, kind):
            self._fail(
                at, f"'{name}' is not a valid {what}: it has no method {' or '.join(methods)}."
            )
        given = {k: v for k, v in raw.items() if k != name_key} if name_key else {}
        component = Component(key, kind, name, factory)
        passing = self._take_passing(component, given, inherits=name_key == "_target_")
        if given.pop("_partial_", False) and not rules_of(kind).takes_first:
            component.partial = True
        _, plain = self._arguments.fill(component, given)
        special_keys = {"_name_": name} | ({"_partial_": True} if component.partial else {})
        special_keys |= {"_convert_": "none"} if passing.as_containers else {}
        special_keys |= {} if passing.is_built else {"_recursive_": False}
        return Checked(component, special_keys | plain)

    def _take_passing(
        self, component: Component, given: dict[Any, Any], inherits: bool
    ) -> _Passing:
        """Pop `_convert_` and `_recursive_` from `given`, and record them for the arguments."""
        key, inherited = component.key, self._passing_at(component.key)
        convert = given.pop("_convert_", "none" if inherits and inherited.as_containers else "all")
        if convert is not BROKEN and str(convert).lower() not in _CONVERSIONS:
            hint = suggest(str(convert), _CONVERSIONS)
            self._fail((*key, "_convert_"), f"Hydra has no conversion {convert!r}. {hint}")
        recursive = given.pop("_recursive_", True)
        if not isinstance(recursive, bool) and recursive is not BROKEN:
            self._fail((*key, "_recursive_"), f"Expected true or false, got {recursive!r}.")
        component.gets_containers = isinstance(convert, str) and convert.lower() == "none"
        passing = _Passing(component.gets_containers, recursive is not False)
        if passing != _Passing() or inherited != _Passing():
            extras = rules_of(component.kind).extras  # regkit reads these itself
            for name in {*given, *signature_of(component.factory).arguments}:
                is_own = name in given and name not in extras
                self._passing[(*key, name)] = passing if is_own else _Passing()
        return passing

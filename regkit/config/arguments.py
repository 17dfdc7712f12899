"""Matches the keys that a config gives a component with its constructor's signature."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from regkit.config import scalars
from regkit.config.annotations import is_record, needs_resolving, show_annotation
from regkit.config.component import Checked, Component, FromData, nested, rules_of
from regkit.config.containers import tag_as_container
from regkit.config.problems import BROKEN, MOST_SHOWN, Key, dotted
from regkit.config.signatures import REQUIRED, Argument, signature_of
from regkit.config.tree import Tree
from regkit.registry.names import near_matches, suggest


class Arguments:
    def __init__(self, tree: Tree, check_value: Callable[[Any, Any, Key], Checked]) -> None:
        self.tree, self.value = tree, check_value
        self._known: list[Key] = []
        self._unknown: set[Key] = set()

    def point_out_misplaced(self) -> None:
        """Say which other component takes each unknown key, once everything is checked."""
        for problem in self.tree.problems[:MOST_SHOWN]:
            known = dict.fromkeys(self._known)
            elsewhere = [at for at in known if problem.key and at[-1] == problem.key[-1]]
            if problem.key in self._unknown and elsewhere:
                problem.message += f"\nIt may belong at {' or '.join(map(dotted, elsewhere[:3]))}."

    def fill(self, component: Component, given: dict[Any, Any]) -> Checked:
        rules, key = rules_of(component.kind), component.key
        signature = signature_of(component.factory)
        arguments = {n: a for n, a in signature.arguments.items() if n not in rules.supplied}
        first = next(iter(arguments.values()), None)
        given, plain = dict(given), dict[Any, Any]()
        if "_args_" in given:
            plain["_args_"] = self._by_position(component, given.pop("_args_"), given)
        taken = given | component.arguments
        if first and rules.may_take_first and _is_applied_directly(component, first, taken):
            component.partial = True
            del arguments[first.name]
        elif rules.method_arguments and _is_the_method(component, arguments, taken):
            component.is_method = True
            arguments = dict(list(arguments.items())[len(rules.method_arguments) :])
        elif first and rules.takes_first:
            del arguments["optimizer" if "optimizer" in arguments else first.name]
        extras = {name: each for name, each in rules.extras.items() if name not in arguments}
        self._known += [(*key, name) for name in (*arguments, *extras)]

        owner = f"'{component.name}'" if component.name else dotted(key) or "The config"
        unknown = []
        for name, raw in given.items():
            at = (*key, name)
            if name in extras:
                component.extras[name], plain[name] = self.value(extras[name], raw, at)
            elif name in signature.arguments and name not in arguments:
                self.tree.report(at, f"regkit supplies '{name}' to {owner} itself. Remove it here.")
            elif name not in arguments and signature.others is not None:
                component.arguments[name], plain[name] = self.value(signature.others, raw, at)
            elif name not in arguments:
                unknown.append(str(name))
                self._unknown.add(at)
                noun = "argument" if component.name else "key"
                hint = suggest(str(name), [*arguments, *extras])
                self.tree.report(at, f"{owner} has no {noun} '{name}'. {hint}")

        misspelled = {match for name in unknown for match in near_matches(name, arguments)[:1]}
        written: dict[Any, Any] = {}
        for name, argument in arguments.items():
            at = (*key, name)
            if name in component.by_position:
                continue
            if name in given or (argument.default is not REQUIRED and name not in rules.offered):
                if checked := self._argument(argument, given, at):
                    component.arguments[name], written[name] = checked
            elif name not in rules.offered and not component.partial:
                component.arguments[name] = BROKEN
                if name not in misspelled:
                    shown = f" ({show_annotation(argument.annotation)})" * (
                        argument.annotation is not Any
                    )
                    self.tree.report(
                        at, f"{owner} needs '{name}'{shown}. Add it, or pass {dotted(at)}=..."
                    )
        self._run_own_checks(component)
        if component.gets_containers:
            _tag_containers(component, taken.keys(), written)
        return Checked(component, written | plain)

    def _by_position(self, component: Component, values: Any, named: dict[Any, Any]) -> list[Any]:
        """Check Hydra's `_args_`, and return it as it is saved."""
        signature, key = signature_of(component.factory), (*component.key, "_args_")
        if refusal := _refuse_positional(component, values, named):
            if values is not BROKEN:
                self.tree.report(key, refusal)
            # So that what it was meant to give is not reported as missing too.
            count = len(values) if isinstance(values, list) else None
            names = tuple(name for name in signature.positional[:count] if name not in named)
            component.by_position = names
            component.arguments |= dict.fromkeys(names, BROKEN)
            return []
        names = component.by_position = signature.positional[: len(values)]
        expected = [signature.arguments[name].annotation for name in names]
        expected += [signature.rest] * (len(values) - len(names))
        checked = [self.value(expected[i], raw, (*key, i)) for i, raw in enumerate(values)]
        component.arguments |= {name: checked[i].value for i, name in enumerate(names)}
        if rest := [each.value for each in checked[len(names) :]]:
            component.arguments["_args_"] = rest
        return [each.plain for each in checked]

    def _argument(self, argument: Argument, given: dict[Any, Any], key: Key) -> Checked | None:
        """Check an argument. Return None to leave an unsavable default to the constructor."""
        default = argument.default
        if is_record(type(default)) and argument.name not in given:
            try:
                return self.value(type(default), scalars.to_plain(_fields_of(default)), key)
            except scalars.NotPlainError:
                return None
        plain: Any = REQUIRED
        with suppress(scalars.NotPlainError):
            plain = scalars.to_plain(default)
        if plain is REQUIRED:
            if argument.name not in given:
                return None
            return self.value(argument.annotation, given[argument.name], key)
        raw = given.get(argument.name, plain)
        # A default is taken as it is, whatever its annotation says, unless it needs resolving.
        if repr(raw) == repr(plain) and (raw is None or not needs_resolving(argument.annotation)):
            return Checked(default, plain)
        return self.value(argument.annotation, raw, key)

    def _run_own_checks(self, component: Component) -> None:
        for at, message in rules_of(component.kind).check(component):
            self.tree.report((*component.key, *at), message.strip())
        check = getattr(component.factory, "check_arguments", None)
        if check is None:
            return
        values = {name: component.arguments.get(name) for name in signature_of(check).arguments}
        if not any(each is BROKEN or isinstance(each, FromData) for each in nested(values)):
            try:
                check(**values)
            except ValueError as error:
                self.tree.report(component.key, str(error).strip())


def _refuse_positional(component: Component, values: Any, named: dict[Any, Any]) -> str | None:
    signature, rules = signature_of(component.factory), rules_of(component.kind)
    if not isinstance(values, list):
        return f"Expected a list of positional arguments, got {values!r}. Write it as [a, b]."
    names = signature.positional[: len(values)]
    if values and (rules.takes_first or set(names) & set(rules.supplied)):
        return f"regkit passes arguments of its own to '{component.name}'. Give the others by name."
    if len(values) > len(names) and signature.rest is None:
        listed = f" ({', '.join(names)})" * bool(names)
        return f"'{component.name}' takes {len(names)} by position{listed}, and got {len(values)}."
    if twice := [name for name in names if name in named]:
        return f"This gives '{twice[0]}' by position, and it is given by name too. Keep one."
    return None


def _tag_containers(component: Component, given: Iterable[Any], written: dict[Any, Any]) -> None:
    arguments, known = component.arguments, signature_of(component.factory).arguments
    for name in arguments.keys() & given:
        if name == "_args_":
            arguments[name] = list(map(tag_as_container, arguments[name]))
        # An optimizer's lists go into its state, and torch tells them from numbers by their type.
        elif not (rules_of(component.kind).takes_first and isinstance(arguments[name], list)):
            arguments[name] = tag_as_container(arguments[name])
    for name in written.keys() - given:
        # If it were saved, a default would come back as a container, which it is not in Hydra.
        if type(arguments[name]) in (dict, list) and not needs_resolving(known[name].annotation):
            del written[name]


def _fields_of(value: Any) -> Any:
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    return {f.name: _fields_of(getattr(value, f.name)) for f in dataclasses.fields(value) if f.init}


def _is_the_method(component: Component, arguments: dict[str, Argument], given: Any) -> bool:
    """Return whether a function is the kind's method, as `loss(model, batch)` is for a task."""
    rules = rules_of(component.kind)
    required = [name for name, each in arguments.items() if each.default is REQUIRED]
    first = set(required[: len(rules.method_arguments)]) - {*given, *rules.offered}
    return not isinstance(component.factory, type) and len(first) == len(rules.method_arguments)


def _is_applied_directly(component: Component, first: Argument, given: dict[Any, Any]) -> bool:
    """Return whether a function is itself the transform, as `def flip(image, p=0.5)` is."""
    if not inspect.isfunction(component.factory) or first.name in given:
        return False
    returns = str(component.factory.__annotations__.get("return"))
    return first.default is REQUIRED and "Callable" not in returns

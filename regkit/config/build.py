"""Calls the constructors of a checked config."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from regkit.config import scalars
from regkit.config.check import Checker
from regkit.config.component import Component, FromData, nested, rules_of
from regkit.config.containers import AsDictConfig, AsListConfig, as_container
from regkit.config.problems import Origin, dotted
from regkit.config.signatures import signature_of
from regkit.config.tree import Tree
from regkit.registry.errors import UserError, add_plain_dict_hint


class Builder:
    """Builds a checked config. Subclasses supply `_from_` values and what a kind needs besides."""

    def read(self, source: str) -> Any:
        raise UserError(f"{source} cannot be read here.")

    def offers(self, kind: type | None) -> Mapping[str, Callable[[], Any]]:
        return {}

    def finish(self, component: Component, made: Any) -> Any:
        return made

    def build(self, value: Any) -> Any:
        if isinstance(value, Component):
            return self._component(value)
        if isinstance(value, FromData):
            return self._from_data(value)
        if isinstance(value, AsDictConfig | AsListConfig):
            return as_container(self.build(value.copy()))
        if type(value) in (list, tuple):
            return type(value)(map(self.build, value))
        if type(value) is dict:
            return {name: self.build(each) for name, each in value.items()}
        return value

    def _component(self, component: Component) -> Any:
        signature = signature_of(component.factory).arguments
        arguments = self.build(component.arguments)
        for name, offer in self.offers(component.kind).items():
            if name in signature and name not in arguments:
                arguments[name] = offer()
        leading = [
            arguments.pop(name)
            for name, each in signature.items()
            if (each.positional_only and name in arguments) or name in component.by_position
        ]
        leading += arguments.pop("_args_", ())
        made = functools.partial(component.factory, *leading, **arguments)
        waits = component.partial or component.is_method or rules_of(component.kind).takes_first
        try:
            built = made if waits else made()
        except (AttributeError, ValueError) as error:
            is_given_dict = any(type(each) is dict for each in nested(component.arguments))
            if is_given_dict and not component.gets_containers:
                add_plain_dict_hint(error, dotted(component.key))
            raise
        return self.finish(component, built)

    def _from_data(self, wanted: FromData) -> Any:
        value = self.read(wanted.source)
        try:
            plain = scalars.to_plain(value)
        except scalars.NotPlainError:
            return value
        if wanted.annotation is Any:
            return value
        tree = Tree.of(plain, Origin(wanted.source, Path.cwd()))
        checked = Checker(tree).check(wanted.annotation)
        if tree.problems:
            raise UserError(
                f"{dotted(wanted.key)} is read from {wanted.source}. {tree.problems[0].message}"
            )
        return self.build(checked.value)

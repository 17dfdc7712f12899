"""Picks parameters and modules by name pattern or module type."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from regkit.registry.errors import UserError
from regkit.registry.names import lookup_key, suggest

Patterns = str | list[str] | None


def listed(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns or ())


def matches(name: str, pattern: str) -> bool:
    """Return whether the pattern matches the name, or that of a module above it.

    A leading `*.` may match nothing.
    """
    patterns = (pattern, pattern[2:]) if pattern.startswith("*.") else (pattern,)
    return any(fnmatchcase(name, each) or fnmatchcase(name, f"{each}.*") for each in patterns)


def _is_a(module: Any, type_name: str) -> bool:
    pattern = lookup_key(type_name.rpartition(".")[2])
    return any(fnmatchcase(lookup_key(base.__name__), pattern) for base in type(module).__mro__)


class Selection:
    """`match` holds glob patterns for names, `type` for module classes. Given both, both apply."""

    _is_config_record = True

    def __init__(self, match: Patterns = None, type: Patterns = None) -> None:
        self.match, self.type = listed(match), listed(type)

    @staticmethod
    def check_arguments(match: Patterns, type: Patterns) -> None:
        if not match and not type:
            raise ValueError("Say what this applies to: match (a name pattern), type, or both.")

    def __str__(self) -> str:
        given = (("match", self.match), ("type", self.type))
        return " ".join(f"{key}={','.join(patterns)}" for key, patterns in given if patterns)

    def modules(self, model: Any) -> Iterator[tuple[str, Any]]:
        for name, module in model.named_modules():
            named = not self.match or any(fnmatchcase(name, each) for each in self.match)
            if named and (not self.type or any(_is_a(module, each) for each in self.type)):
                yield name, module

    def parameters(self, model: Any) -> dict[str, Any]:
        """Return the selected parameters by name, and refuse a pattern that matches none.

        A tied parameter is found under any of its names.
        """
        named = dict(model.named_parameters(remove_duplicate=False))
        by_type = {each: self._names_within(model, each) for each in self.type}
        for each, names in by_type.items():
            if not names:
                types = sorted({type(module).__name__ for module in model.modules()})
                raise UserError(
                    f"type '{each}' matches no module with parameters. {suggest(each, types)}"
                )
        by_name = {each: {n for n in named if matches(n, each)} for each in self.match}
        for each, names in by_name.items():
            if not names:
                raise UserError(f"'{each}' matches no parameter. {suggest(each, named)}")
        chosen = set(named)
        for found in filter(None, (by_type, by_name)):
            chosen &= set().union(*found.values())
        if not chosen:
            raise UserError(f"{self} matches no parameter: none fits both.")
        return {name: parameter for name, parameter in named.items() if name in chosen}

    @staticmethod
    def _names_within(model: Any, type_name: str) -> set[str]:
        return {
            name
            for prefix, module in model.named_modules(remove_duplicate=False)
            if _is_a(module, type_name)
            for name, _ in module.named_parameters(prefix, remove_duplicate=False)
        }


class ParameterGroup(Selection):
    """An entry under an optimizer's `groups`: what it selects, and the options for those."""

    def __init__(self, match: Patterns = None, type: Patterns = None, **options: Any) -> None:
        super().__init__(match, type)
        self.options = options

"""A mistake in a config, and where it was written."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from regkit.registry.errors import UserError

Key = tuple[str | int, ...]
MOST_SHOWN = 50


class _Broken:
    def __repr__(self) -> str:
        return "BROKEN"

    def __deepcopy__(self, memo: object) -> "_Broken":
        return self


BROKEN = _Broken()
"""Takes the place of a value whose mistake has been reported, so that it is reported once."""


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


@dataclass(frozen=True)
class Origin:
    label: str
    folder: Path
    """What relative paths written here are relative to."""

    @classmethod
    def in_file(cls, file: Path, line: int | None = None) -> "Origin":
        shown = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
        return cls(f"{shown}:{line}" if line else str(shown), file.parent)

    @classmethod
    def in_override(cls, text: str) -> "Origin":
        return cls(f"override {text[:200]}{'...' * (len(text) > 200)}", Path.cwd())

    @property
    def is_override(self) -> bool:
        return self.label.startswith("override ")


@dataclass
class Problem:
    key: Key
    message: str
    origin: Origin

    def __str__(self) -> str:
        place = f"{dotted(self.key)} ({self.origin.label})" if self.key else self.origin.label
        return f"{place}\n{textwrap.indent(self.message, '    ')}"


class ConfigError(UserError, ValueError):
    """Everything that is wrong with a config."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        distinct: dict[str, Problem] = {}
        for problem in problems:  # a file that fails to import is one mistake, however often named
            is_of_file = " failed to import: " in problem.message
            distinct.setdefault(problem.message if is_of_file else str(problem), problem)
        self.problems = list(distinct.values())
        count = len(self.problems)
        heading = f"The config has {count} mistake{'s' if count > 1 else ''}"
        heading += f". The first {MOST_SHOWN}:" if count > MOST_SHOWN else ":"
        super().__init__("\n\n".join([heading, *map(str, self.problems[:MOST_SHOWN])]))

    def __reduce__(self) -> tuple[type, tuple[list[Problem]]]:
        return ConfigError, (self.problems,)

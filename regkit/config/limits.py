"""Limits the size of a config, also as aliases, includes and interpolations expand it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from regkit.config.problems import ConfigError, Origin, Problem


@dataclass(frozen=True)
class Limits:
    mebibytes: int = 1
    levels: int = 64
    nodes: int = 100_000


WRITTEN = Limits()
_SAVED = Limits(mebibytes=32, levels=96, nodes=400_000)


def is_saved(file: Path) -> bool:
    return file.name == "config.yaml" and (file.parent / "run.json").is_file()


def limits_of(file: Path) -> Limits:
    """Return the file's limits. A saved config gets higher ones, as it is larger than its input."""
    return _SAVED if is_saved(file) else WRITTEN


class SizeCounter:
    """Counts a config as it grows, and refuses it before it can fill the memory."""

    def __init__(self, limits: Limits, cause: str = "") -> None:
        self.limits = limits
        self.subject = f"With its {cause}, the config" if cause else "The config"
        self.nodes = self.characters = 0

    def add(self, origin: Origin, depth: int, characters: int = 0) -> None:
        """Count one node, and raise if the config is then over a limit."""
        self.nodes += 1
        self.characters += characters
        if depth > self.limits.levels:
            self.refuse(origin, f"{self.limits.levels} levels. Nest it less, and not in itself")
        if self.nodes > self.limits.nodes:
            self.refuse(origin, f"{self.limits.nodes:,} nodes. Keep data in files of its own")
        if self.characters > self.limits.mebibytes * 2**20:
            self.refuse(origin, f"{self.limits.mebibytes} MiB. Keep data in files of its own")

    def add_all(self, origin: Origin, value: Any, depth: int = 0) -> None:
        self.add(origin, depth, len(value) if isinstance(value, str) else 0)
        if isinstance(value, Mapping):
            for name, child in value.items():
                self.characters += len(str(name))
                self.add_all(origin, child, depth + 1)
        elif isinstance(value, list | tuple):
            for child in value:
                self.add_all(origin, child, depth + 1)

    def refuse(self, origin: Origin, limit: str) -> NoReturn:
        raise ConfigError([Problem((), f"{self.subject} is over the limit of {limit}.", origin)])

"""Runs' configs by dotted key, and the keys in which they differ."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from regkit.config.limits import Room, limits_of
from regkit.config.problems import ConfigError, Key, Origin, dotted
from regkit.registry.errors import UserError
from regkit.runs.folder import RunFolder


def settings_of(run: RunFolder) -> dict[str, Any]:
    """A component's name is the value of its own key, as in an override."""
    config, file = run.config, run.config_file
    try:
        Room(limits_of(file), "aliases expanded").take_all(Origin(file.name, run.dir), config)
    except ConfigError as error:
        raise UserError(f"{file} cannot be read. {error.problems[0].message}") from None
    return {dotted(key): value for key, value in _leaves(config, ())}


def _leaves(node: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    if isinstance(node, list) and any(isinstance(each, dict) for each in node):
        node = dict(enumerate(node))
    if isinstance(node, dict):
        for name, each in node.items():
            yield from _leaves(each, key if name == "_name_" else (*key, name))
    else:
        yield key, node


def differing(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """An empty one could not be read, and has no say."""
    known = list(filter(None, settings))
    keys = dict.fromkeys(key for each in known for key in each)
    return [key for key in keys if len({repr(each.get(key)) for each in known}) > 1]

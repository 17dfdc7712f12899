"""Configs as dotted keys, and the keys in which they differ."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from regkit.config.problems import Key, dotted

_MOST_NODES = 100_000


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)


def flatten(config: Any) -> dict[str, str]:
    if not isinstance(config, dict):
        raise ValueError("it is not a mapping")
    leaves = list(islice(_leaves(config, ()), _MOST_NODES + 1))  # aliases can expand for ever
    if len(leaves) > _MOST_NODES:
        raise ValueError(f"it has over {_MOST_NODES:,} values")
    return {dotted(key): as_text(value) for key, value in leaves}


def _leaves(node: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    if isinstance(node, dict) and node:
        for name, value in node.items():
            yield from _leaves(value, key if name == "_name_" else (*key, name))
    elif isinstance(node, list | tuple) and any(isinstance(v, dict | list | tuple) for v in node):
        for position, value in enumerate(node):
            yield from _leaves(value, (*key, position))
    else:
        yield key, node


def differing(configs: Sequence[dict[str, str]]) -> list[str]:
    """An empty config is one that could not be read, and has no say."""
    known = [config for config in configs if config]
    keys = dict.fromkeys(key for config in known for key in config)
    return [key for key in keys if len({config.get(key, "null") for config in known}) > 1]

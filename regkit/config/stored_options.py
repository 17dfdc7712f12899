"""The options that plugins put into Hydra's ConfigStore."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hydra.core.config_store import ConfigStore

from regkit.config.component import RULES
from regkit.registry.mixin import RegistryMixin, find_entry

KIND_OF_GROUP = {
    "model": "Model",
    "task": "Task",
    "optimizer": "Optimizer",
    "scheduler": "Scheduler",
    "launcher": "Launcher",
    "job": "Job",
    "init": "InitScheme",
    "profiler": "Profiler",
    "data/train": "Dataset",
    "data/val": "Dataset",
    "data/test": "Dataset",
    "data/sampler": "Sampler",
}
_from_plugins: set[str] = set()


@contextmanager
def watching_store() -> Iterator[set[str]]:
    """Yield a set that afterwards holds the options stored in the block, as group/name."""
    before, added = dict(_stored(ConfigStore.instance().repo)), set[str]()
    yield added
    now = _stored(ConfigStore.instance().repo)
    added.update(path for path, node in now if before.get(path) is not node)
    _from_plugins.update(added)


def _stored(group: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, node in group.items():
        if isinstance(node, dict):
            yield from _stored(node, f"{prefix}{name}/")
        else:
            yield prefix + name.removesuffix(".yaml"), node


def clashes_with_registered(path: str) -> bool:
    """Return whether a plugin's stored option has the name of a registered part, which wins.

    A plugin that imports a project with its own `optimizer/adam` must not change `adam`.
    """
    group, _, name = path.rpartition("/")
    for kind in RULES if path in _from_plugins else ():
        if kind and issubclass(kind, RegistryMixin) and kind.__name__ == KIND_OF_GROUP.get(group):
            with suppress(KeyError):
                return bool(find_entry(kind, name))
    return False

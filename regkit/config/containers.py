"""Hydra's `_convert_: none`: arguments that arrive as a `DictConfig` or a `ListConfig`."""

from typing import Any

from omegaconf import OmegaConf

from regkit.config.interpolation import saved_form


class AsDictConfig(dict[Any, Any]):
    """A checked mapping that the constructor gets as a `DictConfig`."""


class AsListConfig(list[Any]):
    """A checked list that the constructor gets as a `ListConfig`."""


def tag_as_container(value: Any) -> Any:
    if type(value) is dict:
        return AsDictConfig(value)
    return AsListConfig(value) if type(value) is list else value


def as_container(built: Any) -> Any:
    return OmegaConf.create(_escaped(built), flags={"allow_objects": True})


def _escaped(value: Any) -> Any:
    """Escape each `${`. The values are resolved already, so one that is left is plain text."""
    if type(value) is dict:
        return {name: _escaped(each) for name, each in value.items()}
    if type(value) in (list, tuple):
        return [_escaped(each) for each in value]
    return saved_form(value, {}) if type(value) is str else value

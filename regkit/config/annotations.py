"""Inspects type annotations."""

import collections.abc as abc
import dataclasses
import typing
from datetime import timedelta
from pathlib import PurePath
from typing import Any

from regkit.config.component import kind_of
from regkit.config.tree import names_component

SEQUENCES = (list, tuple, abc.Sequence, abc.MutableSequence, abc.Iterable, abc.Collection)
MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)


def bare(annotation: Any) -> Any:
    """Strip any `Annotated[...]`, `NewType` or type alias from around an annotation."""
    while True:
        if typing.get_origin(annotation) is typing.Annotated:
            annotation = typing.get_args(annotation)[0]
        elif isinstance(annotation, typing.NewType):
            annotation = annotation.__supertype__
        elif type(annotation).__name__ == "TypeAliasType":
            annotation = annotation.__value__
        else:
            return annotation


def is_path_type(annotation: Any) -> bool:
    return isinstance(bare(annotation), type) and issubclass(bare(annotation), PurePath)


def container(annotation: Any) -> Any:
    annotation = bare(annotation)
    return typing.get_origin(annotation) or annotation


def is_record(annotation: Any) -> bool:
    return isinstance(annotation, type) and (
        dataclasses.is_dataclass(annotation) or getattr(annotation, "_is_config_record", False)
    )


def needs_resolving(annotation: Any) -> bool:
    target = bare(annotation)
    if is_path_type(target) or kind_of(target) or target is timedelta:
        return True
    return typing.get_origin(target) is not typing.Literal and any(
        map(needs_resolving, typing.get_args(target))
    )


def mismatch_rank(member: Any, raw: Any) -> int:
    """Rank a union's member: the lowest is the likeliest to be what `raw` was meant as."""
    if isinstance(raw, list) != (container(member) in SEQUENCES):
        return 4
    if container(member) in MAPPINGS:
        if not isinstance(raw, dict) or names_component(raw):
            return 4
        return 0 if all(isinstance(each, dict) for each in raw.values()) else 3
    if is_path_type(member) and isinstance(raw, str) and "://" not in raw:
        return 0
    if bare(member) is timedelta and isinstance(raw, str) and not raw.isdecimal():
        return 0
    is_text = isinstance(raw, str) and isinstance(member, type) and issubclass(member, str)
    is_its_record = isinstance(raw, dict) and is_record(member)
    return 1 if bare(member) is type(raw) or is_text or is_its_record else 2


def show_annotation(annotation: Any) -> str:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return show_annotation(members[0])
    if origin is typing.Literal:
        return " | ".join(map(repr, members))
    if is_union(annotation):
        return " | ".join(map(show_annotation, members))
    if origin is not None and members and origin is not abc.Callable:
        return f"{origin.__name__}[{', '.join(map(show_annotation, members))}]"
    shown = {type(None): "None", ...: "...", timedelta: "duration"}
    return shown.get(annotation) or str(getattr(annotation, "__name__", annotation))


def is_union(annotation: Any) -> bool:
    return typing.get_origin(annotation) in (typing.Union, type(int | str))

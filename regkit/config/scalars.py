"""Converts one value by its annotation, and back to something that YAML can hold."""

import enum
import functools
import glob
import os
import re
import typing
from datetime import timedelta
from pathlib import Path, PurePath
from typing import Any

import pydantic

from regkit.config.annotations import bare, is_path_type, show_annotation
from regkit.registry.names import suggest

_UNITS = {"d": 86400, "h": 3600, "min": 60, "ms": 0.001, "m": 60, "s": 1}
_AMOUNT = re.compile(rf"\s*(\d+(?:\.\d+)?)\s*({'|'.join(_UNITS)})\s*")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")

_FILE_ENDING = re.compile(r"\.(safetensors|pth?|ckpt|bin|jsonl?|csv|txt|parquet|gz)$")


class NotPlainError(Exception):
    pass


class ForeignTypeError(Exception):
    """No plain value can become an instance of this annotation."""


def parse_duration(text: Any) -> timedelta:
    if isinstance(text, str):
        if clock := _CLOCK.fullmatch(text):
            days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
            return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
        if text.strip() and not _AMOUNT.sub("", text.lower()):
            amounts = _AMOUNT.findall(text.lower())
            return timedelta(seconds=sum(float(n) * _UNITS[unit] for n, unit in amounts))
    raise ValueError(
        f"Expected a duration, got {text!r}. Give a unit (30s, 90m, 1h30m, 2d) "
        'or a quoted "1:30:00".'
    )


class Location(str):
    """An annotation for a path if the text looks like one, and otherwise a URL or a hub name."""


def _locate(text: Any, folder: Path) -> str:
    if type(text) is not str or not text:
        raise ValueError(f"Expected a path, a URL or a name on the model hub, got {text!r}.")
    path = folder / os.path.expanduser(text)
    is_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text) and not _FILE_ENDING.search(text)
    if "://" in text or (is_name and not (folder / text.partition("/")[0]).exists()):
        return text
    # A run that has been launched may not need it again.
    if not (path.exists() or glob.has_magic(text) or (folder / "run.json").exists()):
        hint = suggest(path.name, sorted(each.name for each in path.parent.glob("*")))
        raise ValueError(f"There is no {path}. {hint.partition('Choices')[0]}")
    return str(path.resolve())


def convert(annotation: Any, value: Any, folder: Path) -> Any:
    """Convert a value to its annotated type, or raise a ValueError with a message for the user."""
    try:
        return _convert(annotation, value, folder)
    except OverflowError:
        raise ValueError(f"{value!r} is too large.") from None
    except OSError as error:
        raise ValueError(f"This cannot be a path: {error.strerror}.") from None


def _convert(annotation: Any, value: Any, folder: Path) -> Any:
    target = bare(annotation)
    if target is Location:
        return _locate(value, folder)
    if target is timedelta:
        value = parse_duration(value)
    elif is_path_type(target):
        if type(value) not in (str, int) or value == "":
            raise ValueError(f"Expected a path, got {value!r}.")
        if re.match(r"\w[\w+.-]+://", str(value)):
            raise ValueError("This is a URL, and the argument takes a path on a file system.")
        value = (folder / os.path.expanduser(str(value))).resolve()
    elif target in (int, float) and isinstance(value, bool):
        raise ValueError(f"Expected {target.__name__}, got {value!r}.")
    elif isinstance(target, enum.EnumType) and isinstance(value, str):
        value = target.__members__.get(value, value)
    return value if type(value) is annotation else validate(annotation, value)


def validate(annotation: Any, value: Any) -> Any:
    try:
        adapter = _cached_adapter(annotation)
    except TypeError:  # unhashable
        adapter = _adapter(annotation)
    try:
        return adapter.validate_python(value)
    except pydantic.ValidationError as error:
        raise ValueError(_explain(annotation, value, error.errors()[0])) from None


def _adapter(annotation: Any) -> "pydantic.TypeAdapter[Any]":
    try:
        return pydantic.TypeAdapter(annotation)
    except pydantic.PydanticUserError:
        raise ForeignTypeError from None


_cached_adapter = functools.cache(_adapter)


def _explain(annotation: Any, value: Any, error: Any) -> str:
    target, problem = bare(annotation), error["type"]
    if problem == "literal_error":
        hint = suggest(str(value), map(str, typing.get_args(target)))
        return f"{value!r} is not allowed here. {hint}"
    if problem in ("path_not_file", "path_not_directory"):
        what = "file" if problem == "path_not_file" else "folder"
        nearby = sorted(each.name for each in value.parent.glob("*"))
        return f"There is no {what} {value}. {suggest(value.name, nearby).partition('Choices')[0]}"
    if target is str and isinstance(value, int | float):
        return f"Expected text, got {value!r}. Put it in quotes."
    if problem.endswith(("_type", "_parsing")) or problem == "int_from_float":
        return f"Expected {show_annotation(annotation)}, got {value!r}."
    where = "".join(f"{part}: " for part in error["loc"])
    cause = error["msg"].removeprefix("Value error, ").replace("Input should", "It should")
    return f"{where}{cause}" + f", got {value!r}." * (not cause.endswith((".", "?")))


def to_plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return to_plain(value.value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}".rstrip("0").rstrip(".") + "s"
    if type(value) in (list, tuple):
        return [to_plain(each) for each in value]
    if type(value) is dict and all(type(name) in (str, int) for name in value):
        return {name: to_plain(each) for name, each in value.items()}
    raise NotPlainError

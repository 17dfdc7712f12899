"""Finds runs, and reads them as flat records: to filter, to sort, and for a DataFrame."""

import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from regkit.config.limits import SizeCounter, limits_of
from regkit.config.problems import ConfigError, Key, Origin, dotted
from regkit.registry.errors import UserError
from regkit.registry.names import lookup_key, suggest
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.metrics import BEST, from_json_values, result_of
from regkit.runs.mirror.fetching import RECORDS, opened
from regkit.runs.notebook import html_table

Record = dict[str, Any]
CONFIG = "config."
FACTS = ("run", "name", "status", "step", "total_steps", "job", "created", "changed", "problem")
_MOST_SHOWN = 60
_FROM = "._from_"
_ENTRY = re.compile(r"config\.(hooks|loggers)\.[^.]+")
_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}


def settings_of(run: RunFolder) -> dict[str, Any]:
    """Return the config by dotted key. A component's key holds its name, as in an override."""
    config, file = run.config, run.config_file
    try:
        SizeCounter(limits_of(file), "aliases expanded").add_all(Origin(file.name, run.dir), config)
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
    """Return the keys whose values differ. Empty settings could not be read, and are ignored."""
    known = list(filter(None, settings))
    keys = dict.fromkeys(key for each in known for key in each)
    return [key for key in keys if len({repr(each.get(key)) for each in known}) > 1]


def run_folders(roots: Iterable[Path]) -> Iterator[Path]:
    seen: set[str] = set()
    for root in roots:
        if not root.is_dir():
            raise UserError(f"There is no folder {root}. Name one that holds runs.")
        for parent, folders, files in os.walk(root, followlinks=True):
            real = os.path.realpath(parent)
            is_new, is_run = real not in seen, "run.json" in files
            seen.add(real)
            goes_deeper = is_new and not is_run and "pyvenv.cfg" not in files
            visible = (name for name in folders if goes_deeper and not name.startswith("."))
            folders[:] = sorted(visible, key=lambda name: (len(name), name))
            if is_new and is_run:
                yield Path(parent)


def read(folder: Path, with_config: bool = True) -> Record:
    try:
        run = RunFolder(folder)
        stored = record_of(run)
        submitted = stored.submitted if isinstance(stored.submitted, str) else None
        record = {
            "run": str(folder),
            "name": stored.name,
            "status": run.status if stored.status in ("queued", "running") else stored.status,
            "step": stored.step,
            "total_steps": stored.total_steps,
            "job": stored.job or (stored.attempts or [{}])[-1].get("job_id") or submitted,
            "created": str(stored.created),
            "changed": (folder / "run.json").stat().st_mtime,
        }
        record = record | from_json_values(stored.summary) | record
        for key, value in settings_of(run).items() if with_config else ():
            if key.endswith(_FROM):
                key = key.removesuffix(_FROM)
                value = stored.from_data.get(value, {"_from_": value})
            record[CONFIG + key] = value
        return record
    except (UserError, OSError, KeyError, TypeError, AttributeError) as error:
        cause = (
            error if isinstance(error, UserError) else f"{folder}/run.json cannot be read: {error}."
        )
        return {"run": str(folder), "status": "damaged", "problem": str(cause)}


class Records(list[Record]):
    """A list that a notebook shows as a table, with the config keys that differ."""

    def _repr_html_(self) -> str:
        names = dict.fromkeys(name for record in self for name in record)
        results = [n for n in names if n not in FACTS and not n.startswith((CONFIG, "parameters/"))]
        columns = ["run", "status", "step", *differing_keys(self), *results][:_MOST_SHOWN]
        rows = (map(record.get, columns) for record in self[:_MOST_SHOWN])
        caption = f"The first {_MOST_SHOWN} of {len(self):,} runs" * (len(self) > _MOST_SHOWN)
        return html_table([name.removeprefix(CONFIG) for name in columns], rows, caption)


def load_runs(*folders: str | os.PathLike[str]) -> list[Record]:
    """Return a flat dict for each run below the folders (by default `runs`) or URLs, oldest first.

    It has `run`, `status`, `step` and the like, the summary's values, and `config.<dotted key>`.
    """
    with opened(folders or ["runs"], RECORDS) as places:
        found = [places.with_urls(read(each)) for each in run_folders(places.folders)]
    return Records(sorted(found, key=lambda record: record.get("created", "")))


def add_best_values(records: list[Record], metric: str, lower: bool | None) -> None:
    """Add the column `metric` to each record, if it has the form `best:NAME`."""
    if not metric.startswith(BEST) or any(metric in record for record in records):
        return
    name = metric.removeprefix(BEST)
    if records and column_named(name, records) != name:
        raise UserError(f"{BEST} takes a metric, and '{name}' is a config key.")
    if lower is None:
        raise UserError(
            f"Is a lower '{name}' better, or a higher? Its name does not say. "
            f"Rank with: regkit report DIR --metric {metric} --mode min|max"
        )
    for record in records:
        record[metric] = result_of(Path(record["run"]), record, metric, lower)


def column_named(name: str, records: Iterable[Record]) -> str:
    names = {each: None for record in records for each in record}
    if found := next((each for each in (name, CONFIG + name) if each in names), None):
        return found
    raise UserError(
        f"No run has '{name}'. {suggest(name, [n.removeprefix(CONFIG) for n in names])}"
    )


def _value_of(text: str) -> Any:
    if inside := re.fullmatch(r"\[([^][]*)\]", text):
        return [_value_of(each.strip()) for each in inside[1].split(",") if each.strip()]
    for convert in (int, float):
        with suppress(ValueError):
            return convert(text)
    return {"true": True, "false": False, "null": None}.get(text.lower(), text)


def matching(records: list[Record], condition: str) -> list[Record]:
    if not (parts := re.fullmatch(r"(.+?)\s*(!=|<=|>=|==?|<|>)\s*(.*)", condition, re.DOTALL)):
        raise UserError(
            f"'{condition}' is not a condition. Write one like seed=1 or 'val/loss<0.5'."
        )
    column, comparison, text = column_named(parts[1], records), parts[2], parts[3]
    wanted = _value_of(text)
    if comparison in _COMPARISONS and type(wanted) not in (int, float):
        raise UserError(f"'{condition}': {comparison} compares with a number.")
    # Spelling is loose, as for a registered name, unless that would merge run-1-1 with run-11.
    is_spelled_out = any(record.get(column) == text for record in records)

    def holds(value: Any) -> bool:
        if comparison in _COMPARISONS:
            return isinstance(value, int | float) and _COMPARISONS[comparison](value, wanted)
        if isinstance(wanted, bool) and _ENTRY.fullmatch(column):
            is_equal = bool(value) == wanted
        elif isinstance(value, str):
            is_equal = value == text if is_spelled_out else lookup_key(value) == lookup_key(text)
        else:
            is_equal = value == wanted or (value != value and wanted != wanted)
        return bool(is_equal != (comparison == "!="))

    return [record for record in records if holds(record.get(column))]


def differing_keys(records: list[Record]) -> list[str]:
    return differing([{n: v for n, v in r.items() if n.startswith(CONFIG)} for r in records])

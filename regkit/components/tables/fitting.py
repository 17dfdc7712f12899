"""Learns what each column of a training file is and its scaling, and keeps that with the run."""

import dataclasses
import hashlib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy
from pydantic import TypeAdapter, ValidationError

from regkit import UserError
from regkit.components.datasets.metadata import (
    OWN,
    first_metadata,
    inherited_metadata,
    trained_metadata,
)
from regkit.components.tables.cells import Cells, parse_number
from regkit.components.tables.columns import (
    Categorical,
    Column,
    Fitted,
    Numeric,
    describe_gap,
    numbers_of,
)
from regkit.components.tables.guessing import (
    AmbiguousColumn,
    Choices,
    Fill,
    is_numeric,
    refusal,
    row_counter,
)
from regkit.components.tables.table import in_threads, name_key

STATISTICS = ("mean", "median", "mode")
_MAX_NUMBERED_CLASSES = 1000
_SHARE = "fitted: {_from_: data.train.fitted}"


def _in_order(categories: set[str]) -> list[str]:
    numbers = {each: parse_number(each, ".") for each in categories}
    return sorted(categories, key=lambda each: (numbers[each] is None, numbers[each] or 0, each))


def _nothing_to_learn(cells: Cells, name: str) -> UserError:
    return UserError(
        f"{cells.table.place(0, name)}: '{cells.cell(name, 0)}' cannot be read, nor can "
        "any training row of this column. Mend the column, or leave it out."
    )


def _categorical(cells: Cells, name: str, rows: Any, fill: Fill | None) -> Categorical:
    # Use the whole file, since a rare category may occur only in the validation part.
    categories = set(cells.distinct(name))
    if fill in STATISTICS:
        distinct, places = cells.coded(name)
        tally = zip(distinct, numpy.bincount(places[rows], minlength=len(distinct)), strict=True)
        counts = {cell: count for cell, count in tally if count and cell in categories}
        if not counts:
            raise _nothing_to_learn(cells, name)
        fill = max(sorted(counts), key=counts.__getitem__)
    if fill is None:
        return Categorical(name, _in_order(categories))
    fill = fill if isinstance(fill, str) else f"{fill:g}"
    return Categorical(name, _in_order(categories | {fill}), fill)


def _mean(values: Any) -> float:
    """Return the mean from an exact sum, as `math.fsum` gives, so that all machines agree."""
    parts = []
    for start in range(0, len(values), 2**16):
        rest = values[start : start + 2**16].copy()
        while largest := max(rest.max(), -rest.min()):
            # Adding this rounds off so many bits that what is left adds up without rounding.
            large = math.ldexp(1.0, math.frexp(largest)[1] + 17)
            high = rest + large
            high -= large
            parts.append(high.sum())
            rest -= high
    return math.fsum(parts) / len(values)


def _statistic(name: str, values: Any) -> float:
    if name == "mode":
        distinct, counts = numpy.unique(values, return_counts=True)
        return float(distinct[counts.argmax()])
    return _mean(values) if name == "mean" else float(numpy.median(values))


def _numeric(cells: Cells, name: str, rows: Any, fill: Fill | None, scale: str) -> Numeric:
    seen = cells.numbers(name).take(rows)
    seen = seen[~gaps] if (gaps := numpy.isnan(seen)).any() else seen
    if not len(seen):
        raise _nothing_to_learn(cells, name)
    if isinstance(fill, str):
        if fill not in STATISTICS:
            raise UserError(
                f"Column '{name}' holds numbers, so '{fill}' cannot fill it. "
                "Give mean, median, mode or a number."
            )
        fill = _statistic(fill, seen)
    if scale == "none":
        return Numeric(name, fill=fill)
    low, high = float(seen.min()), float(seen.max())
    if scale == "min-max" or low == high:
        return Numeric(name, low, high - low or 1.0, fill)
    seen -= (mean := _mean(seen))
    return Numeric(name, mean, math.sqrt(_mean(numpy.square(seen, out=seen))) or 1.0, fill)


def _feature_names(cells: Cells, choices: Choices, targets: list[str]) -> list[str]:
    table = cells.table
    left_out = {*map(table.find, choices.ignore), *targets}
    if choices.features is not None:
        names = list(dict.fromkeys(map(table.find, choices.features)))
        if clash := next((name for name in names if name in left_out), None):
            raise UserError(f"'{clash}' is a target or is ignored. Take it out of features.")
        return names
    if not (names := [name for name in table.columns if name not in left_out]):
        raise UserError(f"{table.file} has no column left to use as an input.")
    return names


def _classes(cells: Cells, targets: list[Column], is_scaled: bool) -> list[str] | None:
    for target in targets:
        if isinstance(target, Categorical):
            if len(targets) > 1 or is_scaled:
                raise UserError(
                    f"'{target.name}' holds classes, so it has to be the only target, "
                    "without scale_target."
                )
            return target.categories
    # Small whole numbers keep their values, so they serve both classification and regression.
    values = cells.numbers(targets[0].name)
    values = values[~numpy.isnan(values)]
    if len(targets) > 1 or is_scaled or (values != numpy.floor(values)).any():
        return None
    is_small = values.min() >= 0 and values.max() < _MAX_NUMBERED_CLASSES
    return list(map(str, range(int(values.max()) + 1))) if is_small else None


def _first_gap(cells: Cells, name: str, is_number: bool) -> str | None:
    if is_number:
        gaps = numpy.isnan(cells.numbers(name))
        if gaps.all():
            raise _nothing_to_learn(cells, name)
        return cells.cell(name, gaps.argmax()) if gaps.any() else None
    return next((cell for cell in cells.coded(name)[0] if cell.casefold() in cells.missing), None)


def fit(cells: Cells, choices: Choices, rows: Any) -> Fitted:
    """Decide each column's type, fill and scaling. `rows` are the training rows."""
    find = cells.table.find
    categorical, numeric = set(map(find, choices.categorical)), set(map(find, choices.numeric))
    if both := sorted(categorical & numeric):
        raise UserError(f"'{both[0]}' is under both categorical and numeric. Keep one.")
    target_names = list(map(find, choices.targets))
    feature_names = _feature_names(cells, choices, target_names)
    if isinstance(choices.fill, Mapping):
        fills: dict[str, Fill | None] = {find(name): each for name, each in choices.fill.items()}
    else:
        fills = dict.fromkeys(feature_names, choices.fill)
    if filled := [name for name in target_names if name in fills]:
        raise UserError(f"'{filled[0]}' is a target, which is never made up. Take it out of fill.")

    # A run with checkpoints goes on as it began, since a resume cannot change its columns.
    learnt = trained_metadata(_metadata_name(target_names[0]))
    for column in (*learnt["features"], *learnt["targets"]) if learnt else ():
        if column["type"] == "numeric":  # earlier releases read Parquet's text as a CSV's
            cells.table.typed_as_text.discard(column["name"])

    def decide(name: str) -> Column | list[AmbiguousColumn]:
        is_target, fill, ambiguous = name in target_names, fills.get(name), []
        if name in cells.table.unnamed and choices.features is None and not is_target:
            message = (
                f"In {cells.table.file}, {name} has values and no header, as a saved index does. "
                f"Name it, or leave it out: ignore: [{name}]."
            )
            return [AmbiguousColumn(message, name, "ignore")]
        is_number, is_stated = name in numeric, name in numeric or name in categorical
        try:
            is_number = (
                is_number
                if is_stated
                else is_numeric(cells, name, is_target, guards_text=not learnt)
            )
        except AmbiguousColumn as problem:
            ambiguous.append(problem)
        is_kept = not is_target and all(each.choice != "ignore" for each in ambiguous)
        if is_kept and fill is None and (gap := _first_gap(cells, name, is_number)) is not None:
            message = describe_gap(cells, name, gap, False, "median" if is_number else "mode")
            ambiguous.append(AmbiguousColumn(message, name, "fill"))
        if ambiguous or not is_number:
            return ambiguous or _categorical(cells, name, rows, fill)
        if is_target:
            return _numeric(cells, name, rows, None, "standard" if choices.scale_target else "none")
        is_chosen = is_stated or choices.features or learnt or len(feature_names) == 1
        if not is_chosen and (counter := row_counter(cells, name)):
            return [counter]
        column = _numeric(cells, name, rows, fill, choices.scale)
        if not numpy.isnan(cells.numbers(name)).any():
            cells.scaled[name, column.offset, column.scale] = numbers_of(column, cells).astype("f4")
            cells.forget(name)
        return column

    decided = in_threads(decide, [*feature_names, *target_names])
    if ambiguous := [problem for each in decided if isinstance(each, list) for problem in each]:
        raise refusal(ambiguous, choices)
    features, targets = decided[: len(feature_names)], decided[len(feature_names) :]
    classes = _classes(cells, targets, choices.scale_target)
    return Fitted(features, targets, classes, sorted(cells.missing - {""}))


def load_fitted(source: Path | dict[str, Any]) -> Fitted:
    reader = TypeAdapter(Fitted)
    try:
        if isinstance(source, dict):
            return reader.validate_python(source)
        return reader.validate_json(Path(source).read_bytes())
    except ValidationError as error:
        raise UserError(
            f"fitted is not what a csv dataset saves ({error.errors()[0]['msg']}). "
            f"Give a run's table-TARGET.json, or {_SHARE}."
        ) from None


def _comparable_fit(content: dict[str, Any]) -> list[Any]:
    """List the columns without their headers' spelling, which saving the file again may change."""
    columns = (*content["features"], *content["targets"])
    return [column | {"name": name_key(column["name"])} for column in columns]


def _is_same_fit(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Compare two fits, with each scale in the float32 that the model's inputs have."""
    first, second = (
        [
            column | {"scale": numpy.float32(column.get("scale", 1))}
            for column in _comparable_fit(each)
        ]
        for each in (one, other)
    )
    return first == second


def _metadata_name(target: str) -> str:
    return "table-" + re.sub(r"\W+", "-", name_key(target))[:50] + ".json"


def inherited_fit(target: str) -> Fitted | None:
    saved = inherited_metadata(_metadata_name(target))
    return load_fitted(saved) if saved else None


def began_with_guessed_encodings(target: str) -> bool:
    """Return whether the run's fit is from a release that guessed a file's encoding."""
    saved = inherited_metadata(_metadata_name(target)) or trained_metadata(_metadata_name(target))
    return bool(saved and saved.get("guesses_encoding", True))


def hash_with_fit(fitted: Fitted, values_sha256: str) -> str:
    """Hash a file's scaled values with their scaling, since each can change without the other."""
    described = ascii([_comparable_fit(dataclasses.asdict(fitted)), fitted.classes, values_sha256])
    return hashlib.sha256(described.encode()).hexdigest()


def agree_with_run(file: Path, fitted: Fitted, values_sha256: str, trains: bool) -> None:
    """Refuse a file whose fit or values differ from those that the run has stored.

    `trains` says that this is the training file, so its values may not change.
    """
    ours = dataclasses.asdict(fitted) | {"file": str(file), "values_sha256": values_sha256}
    ours["guesses_encoding"] = False
    name = _metadata_name(fitted.targets[0].name)
    if inherited := inherited_metadata(name):
        if not _is_same_fit(inherited, ours):
            raise UserError(
                f"{file} would be scaled and numbered otherwise than the model has learnt. "
                "Remove its `fitted`."
            )
        name = OWN + name
    saved, is_earlier = first_metadata(name, ours)
    is_same_file = saved["file"] == ours["file"]
    has_same_values = saved["values_sha256"] == ours["values_sha256"]
    has_same_fit = _is_same_fit(saved, ours)
    if has_same_fit and (has_same_values or not (trains or is_same_file)):
        return
    if is_earlier:
        other = "" if is_same_file else f" If it is not the training file, give it {_SHARE}."
        raise UserError(
            f"{file} does not hold the values that this run has trained on so far (see {name} in "
            f"its folder). Put the old file back, or start a new run.{other}"
        )
    why = "with other settings than data.train" if is_same_file else f"apart from {saved['file']}"
    raise UserError(
        f"{file} would be scaled and numbered {why}, so the model would misread it. "
        f"Give its dataset {_SHARE}."
    )

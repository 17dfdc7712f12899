"""Learns what each column of a training file is and its scaling, and keeps that with the run."""

import dataclasses
import hashlib
import math
import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from regkit import UserError
from regkit.components.datasets.notes import OWN, first_note, inherited_note
from regkit.components.tables.cells import Cells, parse_number
from regkit.components.tables.columns import Categorical, Column, Fitted, Numeric
from regkit.components.tables.reading import name_key

Fill = float | str
STATISTICS = ("mean", "median", "mode")
_MOST_NUMBERED_CLASSES = 1000
_MOST_GUESSED_CATEGORIES = 1000
_QUANTITY = re.compile(r"(?:[A-Z]{3} )?\W*\d.*")  # $5, 12 kg, 40%, 2024-01-31
_MARKUP = re.compile(r"\x1b\[[\d;]*m|</?\w+ ?/?>|&#?\w+;|^[*'\"]+|[*'\".,;]+$")
_CODE = re.compile(r"0\d+")
_SHARE = "fitted: {_from_: data.train.fitted}"


@dataclass
class Choices:
    """What the config says about the columns."""

    targets: Sequence[str]
    features: Sequence[str] | None
    ignore: Sequence[str]
    categorical: Sequence[str]
    numeric: Sequence[str]
    fill: Fill | Mapping[str, Fill] | None
    scale: str
    scale_target: bool


def _is_numeric(cells: Cells, name: str, is_target: bool) -> bool:
    """Refuses where a guess could be wrong."""

    def unsure(cell: str, why: str, other: str = "") -> UserError:
        ignore = "" if is_target else f" To leave it out: ignore: [{name}]."
        return UserError(
            f"{cells.first(name, cell)}: '{cell}' {why}. {other}To read the column as categories, "
            f"as written: categorical: [{name}].{ignore}"
        )

    values, distinct, numbers = cells.table.columns[name], cells.distinct(name), cells.numbers(name)
    as_numbers = f"To read it as numbers: numeric: [{name}]. "
    if code := next(filter(_CODE.fullmatch, numbers), None):
        raise unsure(code, "starts with a zero, as a code does", as_numbers)
    if numbers:
        if len(numbers) < len(distinct):
            present = sum(cell.casefold() not in cells.missing for cell in values)
            if 2 * sum(cell in numbers for cell in values) < present:
                raise unsure(next(iter(numbers)), "is a number among text", as_numbers)
        return True
    if not distinct:
        raise UserError(f"Column '{name}' of {cells.table.file} has no values: ignore: [{name}].")
    if 2 * sum(bool(_QUANTITY.fullmatch(cell)) for cell in distinct) > len(distinct):
        example = next(filter(_QUANTITY.fullmatch, distinct))
        raise unsure(example, "looks like an amount or a date", "Save it as a plain number. ")
    if len(distinct) > min(max(20, len(values) // 2), _MOST_GUESSED_CATEGORIES):
        raise unsure(distinct[0], f"is one of {len(distinct)} different texts, like an id")
    spellings: dict[str, str] = {}
    for cell in distinct:
        if (other := spellings.setdefault(_MARKUP.sub("", cell).casefold() or cell, cell)) != cell:
            raise unsure(cell, f"is nearly the same as '{other}'", "Spell them alike. ")
    return False


def _in_order(categories: set[str]) -> list[str]:
    numbers = {each: parse_number(each, ".") for each in categories}
    return sorted(categories, key=lambda each: (numbers[each] is None, numbers[each] or 0, each))


def _nothing_to_learn(cells: Cells, name: str) -> UserError:
    return UserError(
        f"{cells.table.place(0, name)}: '{cells.table.columns[name][0]}' cannot be read, nor can "
        "any training row of this column. Mend the column, or leave it out."
    )


def _categorical(cells: Cells, name: str, rows: Sequence[int], fill: Fill | None) -> Categorical:
    # From the whole file: a rare category may fall in the validation part alone.
    categories = set(cells.distinct(name))
    if fill in STATISTICS:
        values = cells.table.columns[name]
        counts = Counter(values[row] for row in rows if values[row] in categories)
        if not counts:
            raise _nothing_to_learn(cells, name)
        fill = max(sorted(counts), key=counts.__getitem__)
    if fill is None:
        return Categorical(name, _in_order(categories))
    fill = fill if isinstance(fill, str) else f"{fill:g}"
    return Categorical(name, _in_order(categories | {fill}), fill)


def _numeric(
    cells: Cells, name: str, rows: Sequence[int], fill: Fill | None, scale: str
) -> Numeric:
    known, values = cells.numbers(name), cells.table.columns[name]
    seen = [number for row in rows if (number := known.get(values[row])) is not None]
    if not seen:
        raise _nothing_to_learn(cells, name)
    # Exact sums, so that no machine or library version fits another last bit.
    mean = statistics.fmean(seen)
    if isinstance(fill, str):
        if fill not in STATISTICS:
            raise UserError(
                f"Column '{name}' holds numbers, so '{fill}' cannot fill it. "
                "Give mean, median, mode or a number."
            )
        fill = mean if fill == "mean" else float(getattr(statistics, fill)(sorted(seen)))
    low, high = min(seen), max(seen)
    if scale == "none":
        return Numeric(name, fill=fill)
    if scale == "min-max" or low == high:
        return Numeric(name, low, high - low or 1.0, fill)
    deviation = math.sqrt(statistics.fmean([(each - mean) ** 2 for each in seen]))
    return Numeric(name, mean, deviation or 1.0, fill)


def _feature_names(cells: Cells, choices: Choices, targets: list[str]) -> list[str]:
    table = cells.table
    left_out = {*map(table.find, choices.ignore), *targets}
    if choices.features is not None:
        names = list(dict.fromkeys(map(table.find, choices.features)))
        if clash := next((name for name in names if name in left_out), None):
            raise UserError(f"'{clash}' is a target or is ignored. Take it out of features.")
        return names
    names = [name for name in table.columns if name not in left_out]
    if unnamed := next((name for name in names if name in table.unnamed), None):
        raise UserError(
            f"In {table.file}, {unnamed} has values and no header, as a saved index does. "
            f"Name it, or leave it out: ignore: [{unnamed}]."
        )
    if not names:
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
    values = cells.numbers(targets[0].name).values()
    if len(targets) > 1 or is_scaled or not all(value.is_integer() for value in values):
        return None
    is_small = min(values) >= 0 and max(values) < _MOST_NUMBERED_CLASSES
    return list(map(str, range(int(max(values)) + 1))) if is_small else None


def fit(cells: Cells, choices: Choices, rows: Sequence[int]) -> Fitted:
    """`rows` are the training part."""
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

    def column(name: str, scale: str) -> Column:
        if name in numeric or (
            name not in categorical and _is_numeric(cells, name, name in target_names)
        ):
            return _numeric(cells, name, rows, fills.get(name), scale)
        return _categorical(cells, name, rows, fills.get(name))

    features = [column(name, choices.scale) for name in feature_names]
    targets = [column(n, "standard" if choices.scale_target else "none") for n in target_names]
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
    """Without the spelling of the headers, which saving the file again may change."""
    columns = (*content["features"], *content["targets"])
    return [column | {"name": name_key(column["name"])} for column in columns]


def _note_name(target: str) -> str:
    return "table-" + re.sub(r"\W+", "-", name_key(target))[:50] + ".json"


def inherited_fit(target: str) -> Fitted | None:
    note = inherited_note(_note_name(target))
    return load_fitted(note) if note else None


def agree_with_run(file: Path, fitted: Fitted, arrays: tuple[Any, ...], trains: bool) -> None:
    """`trains`: this is known to be the training file, so its values may not change."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.data)
    ours = dataclasses.asdict(fitted) | {"file": str(file), "values_sha256": digest.hexdigest()}
    name = _note_name(fitted.targets[0].name)
    if inherited := inherited_note(name):
        if _comparable_fit(inherited) != _comparable_fit(ours):
            raise UserError(
                f"{file} would be scaled and numbered otherwise than the model has learnt. "
                "Remove its `fitted`."
            )
        name = OWN + name
    saved, is_earlier = first_note(name, ours)
    is_same_file = saved["file"] == ours["file"]
    has_same_values = saved["values_sha256"] == ours["values_sha256"]
    has_same_fit = _comparable_fit(saved) == _comparable_fit(ours)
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

"""Works out whether a column holds numbers or categories, and names all that are ambiguous."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy
from pyarrow import compute

from regkit import UserError
from regkit.components.tables.cells import Cells
from regkit.components.tables.table import name_key

Fill = float | str
_MAX_GUESSED_CATEGORIES = 1000
_MOST_SHOWN = 20
_QUANTITY = re.compile(r"(?:[A-Z]{3} )?\W*\d.*")  # $5, 12 kg, 40%, 2024-01-31
LIST_AS_TEXT = re.compile(r"""\[\s*[-\d.'"].*\]|-?[\d.]+([,;|] ?-?[\d.]+)+""", re.DOTALL)
"""Matches `[0.1, 0.9]`, `['a', 'b']` and `0,5`."""
_MARKUP = re.compile(r"\x1b\[[\d;]*m|</?\w+ ?/?>|&#?\w+;|^[*'\"]+|[*'\".,;]+$")
_BARE = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z_][a-z_0-9]*", re.IGNORECASE | re.ASCII)
_LETTERED_CODE = re.compile(r"[^\W\d_].*\d.*|[A-Z]{1,3}")  # PC 17599, V57.1, XL
_SUFFIXED = re.compile(r"\d+(?:[A-Za-z]+|\+)")  # 12A, 5more, 3+
_GAP = re.compile(r"#.*|\W+|n\W?[ad]\W?|none|nil|unk(nown)?|missing|blank|not .*", re.IGNORECASE)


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


class AmbiguousColumn(UserError):
    """A column that needs a decision, with the likeliest one."""

    def __init__(
        self, message: str, name: str, choice: Literal["ignore", "categorical", "fill"]
    ) -> None:
        super().__init__(message)
        self.name, self.choice = name, choice


def _is_like_id(cells: Cells, name: str) -> bool:
    most = min(max(20, len(cells.table.lines) // 2), _MAX_GUESSED_CATEGORIES)
    return len(cells.distinct(name)) > most


def _first_code(cells: Cells, name: str) -> str | None:
    """Return the first whole number that has a leading zero, if any."""
    numbers = cells.numbers(name)
    whole = cells.table.columns[name].filter(numbers == numpy.floor(numbers))
    zeros = whole.filter(compute.starts_with(whole, "0")).unique().to_pylist()
    return next((cell for cell in zeros if re.fullmatch(r"0\d+", cell)), None)


def _real_text(cells: Cells, name: str, texts: list[str]) -> str | None:
    """Return a text among numbers that is a real value, and no typo, error or missing value."""
    words = [text for text in texts if not _GAP.fullmatch(text)]
    numbers = cells.numbers(name)
    if (numbers > numpy.floor(numbers)).any():  # measurements, or codes such as V57.1
        return next(filter(_LETTERED_CODE.fullmatch, words), None)
    if len(words) > 2 or cells.among(name, words).sum() > len(words):
        return words[0]
    return next((w for w in words if _LETTERED_CODE.fullmatch(w) or _SUFFIXED.fullmatch(w)), None)


def is_numeric(cells: Cells, name: str, is_target: bool, guards_text: bool) -> bool:
    """Return whether a column holds numbers. Raise `AmbiguousColumn` if a guess could be wrong."""

    def unsure(cell: str, why: str, other: str = "", is_useless: bool = False) -> AmbiguousColumn:
        ignore = "" if is_target else f" To leave it out: ignore: [{name}]."
        return AmbiguousColumn(
            f"{cells.first(name, cell)}: '{cell}' {why}. {other}To read the column as categories, "
            f"as written: categorical: [{name}].{ignore}",
            name,
            "ignore"
            if not is_target and (is_useless or _is_like_id(cells, name))
            else "categorical",
        )

    numbers = cells.numbers(name)
    is_number = ~numpy.isnan(numbers)
    as_numbers = f"To read it as numbers: numeric: [{name}]. "
    if name in cells.table.typed_as_text and is_number.any():
        if (fractions := numbers > numpy.floor(numbers)).any() and not cells.distinct(
            name, ~is_number
        ):
            raise unsure(
                cells.cell(name, fractions.argmax()), "is a number saved as text", as_numbers
            )
        if _is_like_id(cells, name):
            why = f"is one of {len(cells.distinct(name))} different texts, like an id"
            raise unsure(cells.distinct(name)[0], why, as_numbers)
        return False
    if code := _first_code(cells, name):
        raise unsure(code, "starts with a zero, as a code does", as_numbers)
    if is_number.any():
        texts = [] if is_number.all() else cells.distinct(name, ~is_number)
        if texts and is_number.sum() < cells.among(name, texts).sum():
            raise unsure(cells.cell(name, is_number.argmax()), "is a number among text", as_numbers)
        if texts and guards_text and not is_target and (text := _real_text(cells, name, texts)):
            why = "is text among numbers, as in a column of codes, so it is not filled"
            raise unsure(text, why, f"To take such text for a gap: numeric: [{name}]. ")
        return True
    if not (distinct := cells.distinct(name)):
        message = f"Column '{name}' of {cells.table.file} has no values: ignore: [{name}]."
        raise UserError(message) if is_target else AmbiguousColumn(message, name, "ignore")
    if 2 * sum(bool(_QUANTITY.fullmatch(cell)) for cell in distinct) > len(distinct):
        example = next(filter(_QUANTITY.fullmatch, distinct))
        why = "looks like an amount or a date"
        raise unsure(example, why, "Save it as a plain number. ", len(distinct) > 20)
    if is_target and guards_text and (text := next(filter(LIST_AS_TEXT.fullmatch, distinct), "")):
        raise unsure(text, "looks like a list", "Give each target a column of its own. ")
    if _is_like_id(cells, name):
        raise unsure(distinct[0], f"is one of {len(distinct)} different texts, like an id")
    spellings: dict[str, str] = {}
    for cell in distinct:
        if (other := spellings.setdefault(_MARKUP.sub("", cell).casefold() or cell, cell)) != cell:
            raise unsure(cell, f"is nearly the same as '{other}'", "Spell them alike. ")
    return False


def row_counter(cells: Cells, name: str) -> AmbiguousColumn | None:
    """Find a column that numbers the rows, even if they were shuffled or some were dropped."""
    numbers = cells.numbers(name)
    spread = numbers.max() - numbers.min()
    if len(numbers) < 10 or not 1 <= (spread + 1) / len(numbers) <= 2 or (numbers % 1).any():
        return None
    # Fewer measurements could all differ by chance.
    is_counter = len(numbers) >= 30 or set(numpy.diff(numbers)) in ({1}, {-1})
    if not is_counter or numpy.bincount((numbers - numbers.min()).astype("i8")).max() > 1:
        return None
    return AmbiguousColumn(
        f"Column '{name}' of {cells.table.file} only counts the rows, like an id. To leave it "
        f"out: ignore: [{name}]. To use it as an input: numeric: [{name}].",
        name,
        "ignore",
    )


def _listed(names: Sequence[str]) -> str:
    """Format names as a list in the syntax of overrides."""
    quoted = (n if _BARE.fullmatch(n) else json.dumps(n, ensure_ascii=False) for n in names)
    return f"[{','.join(quoted)}]"


def refusal(ambiguous: list[AmbiguousColumn], choices: Choices) -> UserError:
    """Return an error that lists the ambiguous columns, and an override with likely choices."""
    named = {
        key: [each.name for each in ambiguous if each.choice == key]
        for key in ("ignore", "categorical", "fill")
    }
    settings = {
        key: _listed([*getattr(choices, key), *named[key]])
        for key in ("ignore", "categorical")
        if named[key]
    }
    if choices.features is not None and named["ignore"]:
        del settings["ignore"]
        left_out = set(map(name_key, named["ignore"]))
        settings["features"] = _listed([n for n in choices.features if name_key(n) not in left_out])
    if named["fill"] and isinstance(choices.fill, Mapping):
        keys = (re.sub(r"[][\\(){}:=, ]", r"\\\g<0>", name) for name in named["fill"])
        settings["fill"] = "{" + ",".join(f"{key}:median" for key in keys) + "}"
    elif named["fill"]:
        settings["fill"] = "median"
    override = "data.train={" + ",".join(f"{key}:{each}" for key, each in settings.items()) + "}"
    messages = list(map(str, ambiguous))
    count = len({each.name for each in ambiguous})
    lines = [f"{count} columns need a decision:"] * (count > 1)
    lines += [f"{'  ' * (count > 1)}{message}" for message in messages[:_MOST_SHOWN]]
    lines += [f"  and {len(messages) - _MOST_SHOWN} more"] * (len(messages) > _MOST_SHOWN)
    lines += [f"For a table at data.train, one way to settle this: {shlex.quote(override)}"]
    return UserError("\n".join(lines))

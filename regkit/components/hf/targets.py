"""Turns the target column of an `hf-dataset` into what a model takes as its labels."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy

from regkit import UserError, suggest
from regkit.components.datasets import metadata
from regkit.components.datasets.encoding import adopt
from regkit.components.datasets.metadata import NewRefusal
from regkit.components.tables.guessing import LIST_AS_TEXT
from regkit.components.tasks import IGNORED

Row = dict[str, Any]
_ROWS_LOOKED_AT = 1000
"""How many rows are inspected in a stream, or to count tokens. Later rows must match them."""
_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?")
_WHOLE_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.0*)?")
_MAX_SPARSE_CLASSES = 2**16
"""Larger integers are amounts or codes, unless a tenth of the numbers below them occur too."""


def has_numeric_names(classes: list[Any] | None) -> bool:
    """Return whether a CSV's targets have to stay text, since `1.10` is not the class `1.1`."""
    names = (each for each in classes or () if isinstance(each, str))
    return any(map(_NUMBER.fullmatch, names)) and not metadata.began_in_old_release()


def labels_of(
    rows: Any, column: str, classes: list[Any] | None, count_tokens: Callable[[Row], int] | None
) -> "Labels":
    """Return the converter from the column's values to labels.

    `count_tokens` is given if the inputs are text. Otherwise a list stays as it is.
    """
    feature = (rows.features or {}).get(column)
    if count_tokens and any(isinstance(row[column], list) for row in itertools.islice(rows, 1)):
        return ListLabels(rows, column, classes, count_tokens)
    kinds = ("string", "int", "bool", *["float"] * bool(classes))
    is_discrete = any(kind in str(getattr(feature, "dtype", "")) for kind in kinds)
    values = set(rows.unique(column)) if is_discrete and hasattr(rows, "unique") else set()
    return Labels(column, getattr(feature, "names", None), classes, values)


class Labels:
    """Gives each row's value its place in `classes`. Without those, a number keeps its value.

    If all classes are numbers, a number in the column is one of them. Otherwise it is the place.
    """

    width: int | None = None
    """How many floats a row's label has, if it is a list of those."""

    def __init__(
        self, column: str, names: list[str] | None, classes: list[Any] | None, values: set[Any]
    ) -> None:
        self.column, self.names = column, names
        if None in values:
            raise UserError(f"A row has no value in '{column}'.")
        self._keeps_numbers = metadata.began_in_old_release()
        self._is_stated = bool(classes or names)
        self.classes: list[Any] | None = classes or names or self._classes_among(values)
        known = list(map(str, self.classes or ()))
        self._by_name = {name: place for place, name in enumerate(known)}
        self._are_numbers = all(map(_NUMBER.fullmatch, known))
        self._by_number: dict[float, int] = {}
        self._ambiguous: dict[float, str] = {}
        for place, name in enumerate(known):
            number = (float(name) if "." in name else int(name)) if self._are_numbers else place
            if (first := self._by_number.setdefault(number, place)) != place:
                self._ambiguous[number] = f"{known[first]!r} or {name!r}"
        if self.classes and isinstance(self.classes[0], str):
            metadata.agree_on_classes(f"The column '{column}'", self.classes)
        try:
            self._check(values)
        except NewRefusal as refusal:
            metadata.waive_if_trained(refusal)
            self._keeps_numbers = True

    def _classes_among(self, values: set[Any]) -> list[Any] | None:
        last = max(values, default=None)
        if last is None or isinstance(last, str):
            return sorted(values) or None
        if isinstance(last, bool):
            return None if self._keeps_numbers else ["false", "true"]
        is_small = last < max(_MAX_SPARSE_CLASSES, 10 * len(values))
        is_place = is_small and min(values - {IGNORED}, default=0) >= 0
        return list(range(last + 1)) if is_place or self._keeps_numbers else None

    def _check(self, values: set[Any]) -> None:
        """Refuse now what would otherwise fail, or be wrong, at some later step."""
        for value in values:
            self._number(value)
        spellings: dict[str, str] = {}
        for name in () if self._is_stated else map(str, self.classes or ()):
            if not name.strip():
                raise NewRefusal(f"A row has no value in '{self.column}'. Mend or delete the row.")
            plain = unicodedata.normalize("NFKC", name).strip().rstrip(".")
            other = spellings.setdefault(plain.casefold() if plain[1:] else name.strip(), name)
            if other != name:
                raise NewRefusal(
                    f"'{self.column}' has {name!r} and {other!r}, which are nearly the same. Spell "
                    "them alike or, if they differ, list all names in the dataset's classes."
                )
            if LIST_AS_TEXT.fullmatch(name):
                raise NewRefusal(
                    f"'{self.column}' has the text {name!r:.40}, which would be one class. Save "
                    "lists as JSON Lines or Parquet. For a decimal comma, add decimal: ',' to "
                    "options. If it is a name, list the names in the dataset's classes."
                )
        if self.names and values == {-1}:
            raise NewRefusal(
                f"'{self.column}' is -1 in every row, so this split has no labels. Choose another "
                "split or, for predictions, set unlabelled: true."
            )
        if not (self._keeps_numbers or adopt("classes", self.classes, metadata.inherited())):
            self._agree_on_numbers()

    def _agree_on_numbers(self) -> None:
        """Refuse a dataset that maps numbers to other labels than the run's first dataset does.

        A split without `classes` keeps its numbers, so it does not match one that renumbers them.
        """
        moved = [[number, place] for number, place in self._by_number.items() if number != place]
        if (
            metadata.first_metadata("class-numbers.json", {"moved": moved}).content["moved"]
            != moved
        ):
            raise UserError(
                f"The numbers in '{self.column}' would be other labels than in the run's first "
                "dataset. Give all datasets the same classes, as with "
                "classes: {_from_: data.train.classes}."
            )

    def __call__(self, value: Any) -> Any:
        return self._number(value)

    def _number(self, value: Any) -> Any:
        if self.names and isinstance(value, int) and value >= 0:  # a ClassLabel
            if self.names == self.classes:
                return value
            value = self.names[value]
        if isinstance(value, str):
            if not self.classes:
                raise UserError(f"'{self.column}' holds text. For a stream, list its classes.")
            if value in self._by_name:
                return self._by_name[value]
            whole = int(value.partition(".")[0]) if _WHOLE_NUMBER.fullmatch(value) else None
            if whole == IGNORED:
                return IGNORED
            if whole is None or not self._are_numbers or whole not in self._by_number:
                hint = suggest(value, self._by_name)
                raise UserError(f"'{self.column}' has '{value}', which is not in classes. {hint}")
            return self._place_of(whole)  # pandas writes 1 as 1.0, and Excel 1.0 as 1
        if self._keeps_numbers or not isinstance(value, int | float):
            return value
        if isinstance(value, bool):
            spellings = (f"{value}", f"{value}".lower(), f"{value}".upper())
            if name := next(filter(self._by_name.__contains__, spellings), None):
                return self._by_name[name]
            value = int(value)
        if not self.classes:
            return value
        if value == IGNORED or self.names:  # a ClassLabel has -1 for a row without a label
            return IGNORED
        return self._place_of(value)

    def _place_of(self, value: float) -> int:
        if value in self._ambiguous:
            raise NewRefusal(
                f"'{self.column}' has the number {value}, which could be the class "
                f"{self._ambiguous[value]}. Save the column as text, spelled as in classes."
            )
        if value not in self._by_number:
            known = self.classes or []
            raise NewRefusal(
                f"'{self.column}' has {value}, and the classes {known[:20]} stand for "
                f"{', '.join(f'{each:g}' for each in list(self._by_number)[:20])}. List the "
                f"column's own numbers in classes. A row without a label needs {IGNORED}."
            )
        return self._by_number[value]


class ListLabels(Labels):
    """Labels that are lists: `floats`, a set of `classes`, or a `sequence` of per-token labels.

    The first two become float vectors, which transformers' regression and multi-label losses need.
    """

    def __init__(
        self,
        rows: Any,
        column: str,
        classes: list[Any] | None,
        count_tokens: Callable[[Row], int],
    ) -> None:
        feature = (rows.features or {}).get(column)
        inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)
        names, is_table = getattr(inner, "names", None), hasattr(rows, "unique")

        def lists() -> Iterable[Any]:
            own = rows.select_columns([column])
            batches = own.iter(1024) if is_table else own.take(_ROWS_LOOKED_AT).iter(1024)
            return (each for batch in batches for each in batch[column] if each is not None)

        first_rows = itertools.islice(rows, _ROWS_LOOKED_AT)
        is_per_token = all(len(row[column] or ()) == count_tokens(row) for row in first_rows)
        self.kind, self.width, values = _kind_of(column, lists(), classes, names, is_per_token)
        named = {each for each in values if isinstance(each, str)} if is_table else set()
        if self.kind == "floats" and values and not classes:
            classes = list(range(self.width or 0))
        super().__init__(column, names if self.kind == "classes" else None, classes, named)
        if self.kind == "classes":
            self(list(values))  # so that an unknown class is refused now
            self.width = len(self.classes or ())

    def __call__(self, value: Any) -> Any:
        if self.kind == "sequence":
            return list(map(self._number, value)) if isinstance(value, list) else value
        if None in value:
            raise UserError(f"A list in '{self.column}' has a gap: {value!r:.60}. Mend the row.")
        if self.kind == "floats":
            if len(value) != self.width:
                raise UserError(describe_uneven_floats(self.column, {len(value), self.width or 0}))
            return numpy.array(value, "f4")
        numbers, count = list(map(self._number, value)), len(self.classes or ())
        if wrong := [each for each in numbers if each not in range(count)]:
            raise UserError(f"'{self.column}' has the label {wrong[0]}, and {count} classes.")
        return numpy.isin(numpy.arange(count), numbers).astype("f4")


def describe_uneven_floats(column: str, lengths: set[int]) -> str:
    return (
        f"The lists in '{column}' have from {min(lengths)} to {max(lengths)} numbers. Give each "
        "row one number for each of the model's outputs."
    )


def _kind_of(
    column: str,
    lists: Iterable[Any],
    classes: Any,
    names: Any,
    is_per_token: bool,
) -> tuple[Literal["floats", "classes", "sequence"], int | None, set[Any]]:
    """Return the kind, the width of `floats`, and the distinct values if they name classes."""
    lengths: set[int] = set()
    values: set[Any] = set()
    has_floats = has_repeats = False
    for each in lists:
        if None in each:
            raise UserError(f"A list in '{column}' has a gap: {each!r:.60}. Mend the row.")
        if each and not isinstance(each[0], str | int | float):
            return "sequence", None, set()
        distinct = set(each)
        lengths.add(len(each))
        has_floats |= any(isinstance(value, float) for value in each)
        has_repeats |= len(distinct) < len(each)
        if not has_floats or values <= {0, 1}:
            values |= distinct
    width = max(lengths, default=0)
    is_even, is_binary = len(lengths) == 1, values <= {0, 1}
    if has_floats and is_even:
        return "floats", width, values if is_binary else set()
    if has_floats:
        raise UserError(describe_uneven_floats(column, lengths))
    if is_per_token:
        return "sequence", None, values
    if is_binary and is_even and width > 1 and not names and len(classes or range(width)) == width:
        return "floats", width, values
    is_text = any(isinstance(value, str) for value in values)
    if is_text and has_repeats:
        raise UserError(
            f"A list in '{column}' repeats a name, so it is not a set of classes, and the lists do "
            "not have a label for each token either. Name each class once, or give one label for "
            "each token, the tokenizer's special ones included."
        )
    is_dense = bool(values) and not is_text and 0 <= min(values) <= max(values) < 2 * len(values)
    if is_dense and not (classes or names or has_repeats or is_even):  # unlike a text's tokens
        metadata.waive_if_trained(
            NewRefusal(
                f"The lists in '{column}' look like sets of classes. Give the dataset classes: "
                f"{list(range(max(values) + 1))}, or else give one label for each token."
            )
        )
    is_set = is_text or ((classes or names) and not has_repeats)
    return "classes" if is_set else "sequence", None, values

"""Turns the target column of an `hf-dataset` into what a model takes as its labels."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy

from regkit import UserError, suggest
from regkit.components.datasets.notes import agree_on_classes

Row = dict[str, Any]
_ROWS_LOOKED_AT = 1000
"""In a stream, and for the number of tokens. Later rows are held to what these show."""


def labels_of(
    rows: Any, column: str, classes: list[Any] | None, count_tokens: Callable[[Row], int] | None
) -> "Labels":
    """`count_tokens` is given if the inputs are text. Otherwise a list stays as it is."""
    feature = (rows.features or {}).get(column)
    if count_tokens and any(isinstance(row[column], list) for row in itertools.islice(rows, 1)):
        return ListLabels(rows, column, classes, count_tokens)
    is_discrete = any(kind in str(getattr(feature, "dtype", "")) for kind in ("string", "int"))
    values = set(rows.unique(column)) if is_discrete and hasattr(rows, "unique") else set()
    return Labels(column, getattr(feature, "names", None), classes, values)


class Labels:
    """One value a row. Named classes are numbered as in `classes`; numbers keep their values."""

    width: int | None = None
    """How many floats a row's label has, if it is a list of those."""

    def __init__(
        self, column: str, names: list[str] | None, classes: list[Any] | None, values: set[Any]
    ) -> None:
        self.column, self.names = column, names
        self.classes: list[Any] | None = classes or names
        if None in values:
            raise UserError(f"A row has no value in '{column}'.")
        if values and not self.classes:
            last = max(values)
            self.classes = sorted(values) if isinstance(last, str) else list(range(last + 1))
        self._numbers = {name: number for number, name in enumerate(self.classes or ())}
        if self.classes and isinstance(self.classes[0], str):
            agree_on_classes(f"The column '{column}'", self.classes)
        for value in values:  # an unknown one is refused now, not at the first evaluation
            self._number(value)

    def __call__(self, value: Any) -> Any:
        return self._number(value)

    def _number(self, value: Any) -> Any:
        if self.names and self.names != self.classes and isinstance(value, int) and value >= 0:
            value = self.names[value]
        if not isinstance(value, str):
            return value
        if not self.classes:
            raise UserError(f"'{self.column}' holds text. For a stream, list its classes.")
        if value not in self._numbers:
            hint = suggest(value, map(str, self.classes))
            raise UserError(f"'{self.column}' has '{value}', which is not in classes. {hint}")
        return self._numbers[value]


class ListLabels(Labels):
    """A list a text: `floats`, a set of `classes`, or a `sequence` such as a label for each token.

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
                raise UserError(uneven_floats(self.column, {len(value), self.width or 0}))
            return numpy.array(value, "f4")
        numbers, count = list(map(self._number, value)), len(self.classes or ())
        if wrong := [each for each in numbers if each not in range(count)]:
            raise UserError(f"'{self.column}' has the label {wrong[0]}, and {count} classes.")
        return numpy.isin(numpy.arange(count), numbers).astype("f4")


def uneven_floats(column: str, lengths: set[int]) -> str:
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
        raise UserError(uneven_floats(column, lengths))
    if is_per_token:
        return "sequence", None, values
    if is_binary and is_even and width > 1 and not names and len(classes or range(width)) == width:
        return "floats", width, values
    is_text = any(isinstance(value, str) for value in values)
    if is_text and has_repeats:
        raise UserError(
            f"A list in '{column}' repeats a name, so it is no set of classes, and the lists do "
            "not have a label for each token either. Name each class once, or give one label for "
            "each token, the tokenizer's special ones included."
        )
    is_set = is_text or ((classes or names) and not has_repeats)
    return "classes" if is_set else "sequence", None, values

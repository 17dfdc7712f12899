"""The target column of a dataset from the `datasets` library."""

from typing import Any

from regkit import UserError, suggest
from regkit.components.datasets.notes import agree_on_classes


class Labels:
    """Named classes are numbered by their place in `classes`. Numbers keep their values."""

    def __init__(self, rows: Any, column: str, classes: list[str] | None) -> None:
        feature = (rows.features or {}).get(column)
        self.column, self.names = column, getattr(feature, "names", None)
        self.classes: list[Any] | None = classes or self.names
        is_discrete = any(kind in str(getattr(feature, "dtype", "")) for kind in ("string", "int"))
        values = set(rows.unique(column)) if is_discrete and hasattr(rows, "unique") else set()
        if None in values:
            raise UserError(f"A row has no value in '{column}'.")
        if values and not self.classes:
            last = max(values)
            self.classes = sorted(values) if isinstance(last, str) else list(range(last + 1))
        self._numbers = {name: number for number, name in enumerate(self.classes or ())}
        if self.classes and isinstance(self.classes[0], str):
            agree_on_classes(f"The column '{column}'", self.classes)
        for value in values:  # an unknown one is refused now, not at the first evaluation
            self(value)

    def __call__(self, value: Any) -> Any:
        if self.names and self.names != self.classes and value >= 0:
            value = self.names[value]
        if not isinstance(value, str):
            return value
        if not self.classes:
            raise UserError(f"'{self.column}' holds text. For a stream, list its classes.")
        if value not in self._numbers:
            hint = suggest(value, map(str, self.classes))
            raise UserError(f"'{self.column}' has '{value}', which is not in classes. {hint}")
        return self._numbers[value]

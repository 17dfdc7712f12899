"""Reads the rows of JSON Lines, a JSON array or Parquet, and lays out their fields as text."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow

from regkit import UserError, suggest
from regkit.components.datasets.decoding import is_parquet, read_lines, reading_parquet
from regkit.components.datasets.metadata import NewRefusal

_FORMS = "The file has to be one object a line, one array of objects, or Parquet."
_PLACEHOLDER = re.compile(r"\{\{([^{}]+)\}\}|\{([^{}]+)\}")
_LIKE_A_FIELD = re.compile(r"""(?! *["'\\])(?!.*[,:] )(?=.*[^\W\d]).+""")
"""Matches what has a letter, as `2nd/input:.1f` does, unless it is JSON, a list or LaTeX."""


class Record(NamedTuple):
    place: str
    fields: dict[str, Any]

    def text(self, name: str) -> str:
        text = self.fields.get(name)
        if not isinstance(text, str):
            hint = suggest(name, self.fields)
            hint = f"It has {text!r:.40} there." if name in self.fields else hint
            raise UserError(f"{self.place} has no text in '{name}'. {hint}")
        if problem := broken_character(text):
            raise UserError(f"{self.place}: {problem}")
        return text


def broken_character(text: str) -> str | None:
    """Describe half of a surrogate pair, which JSON can hold and no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return f"{text[error.start]!a} is half of a character, as of a cut emoji. Delete it."
    return None


def holds_records(file: Path) -> bool:
    """Return whether a file that might also be plain text is named or formed as one of rows."""
    name = file.name.lower().removesuffix(".gz")
    return name.endswith((".jsonl", ".ndjson", ".json")) or is_parquet(file)


def read_records(files: Iterable[Path], encoding: str) -> Iterator[Record]:
    """Yield the rows of the files in order. A file's content, not its name, decides its form."""
    for file in files:
        for place, row in _parquet_rows(file) if is_parquet(file) else _json_rows(file, encoding):
            if not isinstance(row, dict):
                raise UserError(f"{place} of {file} is {row!r:.40}, not an object. {_FORMS}")
            yield Record(f"{place} of {file}", row)


def _json_rows(file: Path, encoding: str) -> Iterator[tuple[str, Any]]:
    def parse(text: str, first_line: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            line = first_line + text.rstrip().count("\n", 0, error.pos)
            problem = f"{error.msg} (column {error.colno})"
        except (ValueError, RecursionError) as error:
            line, problem = first_line, str(error)
        raise UserError(f"Line {line} of {file} is not JSON: {problem}. {_FORMS}")

    lines, is_first = read_lines(file, encoding), True
    for number, line in enumerate(lines, start=1):
        if is_first and line.lstrip().startswith("["):
            rows = parse("".join(itertools.chain([line], lines)), number)
            yield from ((f"Item {at}", row) for at, row in enumerate(rows, start=1))
        elif line.strip():
            is_first = False
            yield f"Line {number}", parse(line.rstrip("\n"), number)


def _parquet_rows(file: Path) -> Iterator[tuple[str, Any]]:
    with reading_parquet(file) as table:
        kind = pyarrow.struct(table.schema_arrow)
        rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            yield f"Row {number}", dict.fromkeys(row) | _as_in_json(row, kind)


def _as_in_json(value: Any, kind: Any) -> Any:
    """Undo what Parquet does to JSON, such as giving each object the keys of all, with nulls."""
    if isinstance(value, dict) and pyarrow.types.is_struct(kind):
        return {k: _as_in_json(v, kind.field(k).type) for k, v in value.items() if v is not None}
    if isinstance(value, list) and pyarrow.types.is_map(kind):
        return {key: _as_in_json(each, kind.item_type) for key, each in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_in_json(each, kind.value_type) for each in value]
    if isinstance(value, str) and getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads(value)
    return value


class Template(NamedTuple):
    """Text in which `{name}` is a row's field, and `{{name}}` is `{name}` as written."""

    text: str
    alias: str
    """The name that stands for `field`, such as `prompt`."""
    field: str
    answer: str
    """The field that the model has to write, and so may not read."""

    def fill(self, record: Record, is_strict: bool) -> str:
        def filled(match: re.Match[str]) -> str:
            escaped, name = match.groups()
            if self.alias in (escaped, name):
                return match[0].replace(f"{{{self.alias}}}", record.text(self.field))
            if escaped:
                return match[0][1:-1] if _LIKE_A_FIELD.fullmatch(escaped) else match[0]
            value = None if name == self.answer else record.fields.get(name)
            if isinstance(value, str):
                return record.text(name)
            if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
                return json.dumps(value)
            if is_strict and name in record.fields and name != self.answer:
                raise NewRefusal(
                    f"{record.place} has no text in '{name}', which the template names. It has "
                    f'{value!r:.40} there. For no text, write "".'
                )
            if not is_strict or not _LIKE_A_FIELD.fullmatch(name):
                return match[0]
            if name == self.answer:
                raise NewRefusal(
                    f"The template has {match[0]}, which would show the model its answer. End the "
                    "template where the answer begins."
                )
            raise NewRefusal(
                f"{record.place} has no field '{name}', which the template names. "
                f"{suggest(name, record.fields)} For the braces themselves, write {{{match[0]}}}."
            )

        text = _PLACEHOLDER.sub(filled, self.text)
        if f"{{{self.alias}}}" not in self.text and not any(
            name in record.fields for _, name in _PLACEHOLDER.findall(self.text)
        ):
            raise UserError(f"The template names no field of the rows. Add {{{self.alias}}}.")
        return text

"""Keeps what was fitted with the run, and holds later files and attempts to it."""

import dataclasses
import hashlib
import re
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from regkit import UserError
from regkit.components.datasets.notes import first_note
from regkit.components.tables.columns import Fitted
from regkit.components.tables.reading import name_key

_SHARE = "fitted: {_from_: data.train.fitted}"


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


def _meaning(content: dict[str, Any]) -> list[Any]:
    """Without the spelling of the headers, which saving the file again may change."""
    columns = (*content["features"], *content["targets"])
    return [column | {"name": name_key(column["name"])} for column in columns]


def agree_with_run(file: Path, fitted: Fitted, arrays: tuple[Any, ...], trains: bool) -> None:
    """`trains`: this is known to be the training file, so its values may not change."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.data)
    ours = dataclasses.asdict(fitted) | {"file": str(file), "values_sha256": digest.hexdigest()}
    name = "table-" + re.sub(r"\W+", "-", name_key(fitted.targets[0].name))[:50] + ".json"
    saved, is_earlier = first_note(name, ours)
    is_same_file = saved["file"] == ours["file"]
    has_same_values = saved["values_sha256"] == ours["values_sha256"]
    if _meaning(saved) == _meaning(ours) and (has_same_values or not (trains or is_same_file)):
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

"""Turns what a task or a model gives for a batch into named columns, with a row for each sample."""

from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from regkit.config.signatures import signature_of
from regkit.registry.errors import UserError

Columns = dict[str, Any]
"""Each is a NumPy array of numbers, or a list."""
_WRITE_PREDICT = "Give the task a predict(model, batch) that returns a tensor or a dict of columns."


def predict(task: Any, model: Any, batch: Any, size: int, targets: Mapping[str, Any]) -> Columns:
    if hasattr(task, "predict"):
        asked = signature_of(task.predict).arguments.keys() & {"classes", "target_scales"}
        result = task.predict(model, batch, **{name: targets.get(name) for name in asked})
        columns = named(result)
    else:
        columns = _outputs(model, batch)
    if not columns:
        raise UserError(f"The prediction has no columns. {_WRITE_PREDICT}")
    return {str(name): as_column(str(name), value, size) for name, value in columns.items()}


def named(result: Any) -> dict[str, Any]:
    if type(result) is tuple and all(isinstance(each, Tensor) and each.ndim for each in result):
        return {f"prediction.{number}": each for number, each in enumerate(result)}
    return dict(result) if isinstance(result, Mapping) else {"prediction": result}


def with_ids(made: Columns, dataset: Any, indices: range) -> Columns:
    """Put the columns that tell these samples apart, if the dataset has any, in front."""
    carried = dataset.id_columns(indices).items() if hasattr(dataset, "id_columns") else ()
    ids = {"input/" * (n in made) + n: as_column(n, rows, len(indices)) for n, rows in carried}
    return ids | made


def _outputs(model: Any, batch: Any) -> dict[str, Any]:
    if isinstance(batch, Mapping):
        taken = signature_of(model.forward)
        names = [n for n in batch if n != "labels" and (taken.others or n in taken.arguments)]
        if not names:
            raise UserError(
                f"The model's forward takes none of {', '.join(batch)}. {_WRITE_PREDICT}"
            )
        output = model(**{name: batch[name] for name in names})
    elif type(batch) in (tuple, list) and len(batch) > 2:
        raise UserError(
            f"It is not clear which of a batch's {len(batch)} parts are inputs. {_WRITE_PREDICT}"
        )
    else:
        output = model(batch[0] if type(batch) in (tuple, list) else batch)
    if isinstance(output, Mapping):  # without a loss, or a cache of keys and values
        return {n: each for n, each in output.items() if isinstance(each, Tensor) and each.ndim}
    if isinstance(output, tuple):
        return {f"output.{number}": each for number, each in enumerate(output)}
    return {"output": output}


def _plain(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    is_half = value.dtype in (torch.bfloat16, torch.float16)
    return (value.float() if is_half else value).numpy(force=True)


def as_column(name: str, value: Any, size: int) -> Any:
    value = _plain(value)
    is_rows = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    if not is_rows or len(value) != size:
        found = f"has {len(value)} rows" if is_rows else f"is a single {type(value).__name__}"
        raise UserError(
            f"The column '{name}' {found}, for a batch of {size} samples. It needs a row for each. "
            + _WRITE_PREDICT
        )
    if isinstance(value, numpy.ndarray):
        return value if value.dtype.kind in "biuf" else value.tolist()
    rows = list(map(_plain, value))
    if all(isinstance(each, int | float | numpy.number | numpy.bool_) for each in rows):
        return numpy.array(rows)
    is_even = all(isinstance(each, numpy.ndarray) and each.shape == rows[0].shape for each in rows)
    return numpy.stack(rows) if is_even else rows

"""A metric to improve, for early stopping and for keeping the best checkpoint."""

import math
import re
from collections.abc import Mapping
from typing import Any, Literal

from regkit.registry.errors import UserError
from regkit.registry.names import suggest

Mode = Literal["auto", "min", "max"]
_LOWER = {"loss", "error", "err", "perplexity", "ppl", "mae", "mse", "rmse", "wer", "cer", "fid"}
_HIGHER = {"accuracy", "acc", "auroc", "auc", "f1", "precision", "recall", "r2", "bleu", "iou"}
_OF_ONE_BATCH = {"batch", "codebook", "std", "max", "min"}


def _words_of(metric: str) -> set[str]:
    return set(re.split(r"[^a-z0-9]+", metric.rpartition("/")[2].lower()))


def is_score(metric: str) -> bool:
    """Return whether the name is that of a score of the whole data, such as `rmse` or `f1`."""
    words = _words_of(metric)
    return bool(words & (_LOWER | _HIGHER)) and not words & _OF_ONE_BATCH


def lower_is_better(metric: str, mode: Mode) -> bool:
    if mode != "auto":
        return mode == "min"
    words = _words_of(metric)
    if bool(words & _LOWER) == bool(words & _HIGHER):
        raise ValueError(f"Is a lower '{metric}' better, or a higher? Set the mode to min or max.")
    return bool(words & _LOWER)


def read_metric(metrics: Mapping[str, Any], name: str, asker: str) -> float | None:
    """Return the value, or None if the row has none of its split. Refuse a misspelled name."""
    prefix = "val/" if name.startswith("val_") else name.partition("/")[0] + "/"
    if name == "val/loss" and name not in metrics:  # with several val sets, the first one's
        name = next((n for n in metrics if re.fullmatch("val/.+/loss", n)), name)
    if name in metrics:
        return float(metrics[name])
    if prefix in ("val/", "train/") and any(other.startswith(prefix) for other in metrics):
        raise UserError(f"{asker} watches '{name}', which is not logged. {suggest(name, metrics)}")
    return None


class Goal:
    """A metric to improve. Under the mode `auto`, its name says whether lower is better."""

    def __init__(self, metric: str, mode: Mode = "auto") -> None:
        self.metric = metric
        self.lower = lower_is_better(metric, mode)

    def read(self, metrics: Mapping[str, Any], watcher: str = "A hook") -> float | None:
        """Return the metric's value in this row, or None. `watcher` is named in an error."""
        return read_metric(metrics, self.metric, watcher)

    def improves(self, value: float, best: float | None, by: float = 0.0) -> bool:
        """Return whether `value` beats `best` by more than `by`. NaN never does."""
        if math.isnan(value):
            return False
        return best is None or (value < best - by if self.lower else value > best + by)

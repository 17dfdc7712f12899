"""`regkit log`: sends runs that have ended to a logger, as if it had been there all along."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy

from regkit.config.build import Builder
from regkit.config.compose import compose
from regkit.config.tree import Tree, names_component, walk
from regkit.experiment.run import Run
from regkit.kinds.contracts import Logger
from regkit.kinds.logged import Image
from regkit.kinds.plan import check_keys
from regkit.registry.errors import UserError, require
from regkit.registry.mixin import find_entry
from regkit.runs.records import run_folders

_STATUS = {"finished": "finished", "stopped": "stopped"}


def send(folder: Path, name: str, overrides: Sequence[str]) -> Iterator[tuple[Run, int | None]]:
    """Yield each run at or below `folder` with its number of rows, or None if it is active."""
    if (name := find_entry(Logger, name).name) in ("jsonl", "console"):
        raise UserError(f"The rows come from metrics.jsonl, so '{name}' has them already.")
    for text in overrides:
        if not text.lstrip("+").startswith(f"loggers.{name}"):
            raise UserError(f"'{text}' is not for the logger. Write loggers.{name}.ARGUMENT=VALUE.")
    if not (runs := list(map(Run, run_folders([folder.expanduser()])))):
        raise UserError(f"There is no run in {folder}.")
    for run in runs:
        yield run, None if run.is_active() else _replay(run, _logger_for(run, name, overrides))


def _logger_for(run: Run, name: str, overrides: Sequence[str]) -> Any:
    """Build the logger with the run's arguments for it. None of the run's code is imported."""
    own = run.config["loggers"].get(name)
    own = own if isinstance(own, dict) and own.get("_name_") == name else {}
    plain = {k: v for k, v in own.items() if not any(names_component(n) for _, n in walk(v))}
    tree: Tree = compose({"loggers": {name: plain or True}}, overrides)
    return Builder().build(check_keys(tree, [("loggers",)])["loggers",].value[name])


def _replay(run: Run, logger: Any) -> int:
    rows, status = run.metrics, "failed"
    getattr(logger, "open", lambda run: None)(run)
    try:
        for row in rows:
            step = row.pop("step")
            values = {n: _image(run, v) if isinstance(v, dict) else v for n, v in row.items()}
            logger.log(step, {name: each for name, each in values.items() if each is not None})
        status = _STATUS.get(run.status, "failed")
    finally:
        getattr(logger, "close", lambda status: None)(status)
    return len(rows)


def _image(run: Run, entry: dict[str, str]) -> Image | None:
    if not (file := run.dir / "media" / Path(entry["image"]).name).is_file():
        return None
    require("PIL", package="pillow", purpose="Sending images")
    from PIL import Image as Pictures

    with Pictures.open(file) as picture:
        return Image(numpy.atleast_3d(numpy.array(picture)))

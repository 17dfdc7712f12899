"""Makes the user's ModelCheckpoint end with the files that an uninterrupted run would have."""

import functools
import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from regkit.experiment.lightning.attributes import inherits
from regkit.experiment.lightning.private import Internals
from regkit.runs.folder import RunFolder
from regkit.runtime.patching import patched


class OwnCheckpoints:
    """Lets ModelCheckpoint overwrite the files that an attempt wrote after the resumed step.

    Otherwise it would avoid their names, and leave a stale `best.ckpt` beside `best-v1.ckpt`.
    """

    def __init__(self, stack: ExitStack, inside: Internals, run: RunFolder) -> None:
        self._inside, trainer = inside, inside.trainer
        self._journal = run.log_file(0).with_name("lightning-checkpoints.jsonl")
        self._callbacks = [each for each in trainer.callbacks if inherits(each, "ModelCheckpoint")]
        self._stale: set[str] = set()
        for callback in self._callbacks:
            exists = functools.partial(self._exists, callback.file_exists)
            stack.enter_context(patched(callback, "file_exists", exists))
        save = functools.partial(self._save, trainer.save_checkpoint)
        stack.enter_context(patched(trainer, "save_checkpoint", save))

    def _save(self, save: Callable[..., None], filepath: Any, *rest: Any, **options: Any) -> None:
        if self._inside.trainer.is_global_zero:
            with self._journal.open("a") as journal:
                print(json.dumps([str(filepath), self._inside.trainer.global_step]), file=journal)
        self._stale.discard(str(filepath))
        save(filepath, *rest, **options)

    def _exists(self, exists: Callable[..., bool], filepath: Any, trainer: Any) -> bool:
        return bool(
            exists(filepath, trainer)
            and trainer.strategy.broadcast(str(filepath) not in self._stale)
        )

    def find_stale_files(self) -> None:
        """Find the files written after the resumed step, once callbacks and step are restored."""
        written: dict[str, int] = {}
        for line in self._journal.read_text().splitlines() if self._journal.exists() else ():
            with suppress(ValueError):  # a kill truncated this line
                written.update([json.loads(line)])
        self._stale = {p for p, step in written.items() if step > self._inside.trainer.global_step}
        for each in self._callbacks:
            self._stale -= {*each.best_k_models, each.best_model_path, each.last_model_path}


def moved(state: Any, old: str, new: Path) -> Any:
    """Return a callback's state with its paths in the run folder's new place."""
    if isinstance(state, dict):
        return {moved(key, old, new): moved(each, old, new) for key, each in state.items()}
    is_inside = isinstance(state, str) and Path(state).is_relative_to(old)
    return str(new / Path(state).relative_to(old)) if is_inside else state

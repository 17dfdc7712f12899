"""Gives `predict` and `evaluate` a DataModule or a module as the fit has left it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from regkit.engine.data.fetching import fingerprint_of
from regkit.experiment.assembly import Parts, load_saved
from regkit.experiment.lightning.state import datamodule_state
from regkit.registry.errors import UserError
from regkit.runs.weights import Saved
from regkit.runtime.patching import patched
from regkit.runtime.seeding import generators_restored


@contextmanager
def as_after_fit(
    source: Any, model: Any, saved: Saved, datamodule_config: Any, stage: str | None = None
) -> Iterator[None]:
    """Make `source.setup` run for `stage`, or else for the stage that it is called with.

    As in a script, it runs for "fit" first: on the run's own data, or if validation needs that. A
    saved state is loaded before each `setup`, which may scale its data by it, and after the last.
    """
    is_module = hasattr(source, "training_step")
    state = None if is_module else datamodule_state(saved, source, model)
    is_same = saved.run and saved.run.config["job"].get("datamodule") == datamodule_config
    setup, has_run = source.setup, False

    def load() -> str:
        """Load any saved state, and return the fingerprint of what the DataModule then has."""
        if state:
            source.load_state_dict(copy.deepcopy(state))
        return fingerprint_of(state and source.state_dict())

    def set_up_fit(is_needed: bool) -> None:
        before = None
        with suppress(Exception):  # Lightning loads after `setup`, so this may need what that makes
            before = load()
        # A saved state stands in for training data that is gone.
        with generators_restored(), suppress(*[OSError] * bool(state and not is_needed)):
            setup(stage="fit")
        if is_module:
            load_saved(Parts(model), saved)
        elif state and not is_same and before not in (None, fingerprint_of(source.state_dict())):
            raise UserError(
                "The DataModule's `setup` replaces the state that the run has saved, so the "
                "validation data would be prepared otherwise than in training. Let `setup` keep "
                "what load_state_dict has set."
            )

    def set_up(**given: Any) -> None:
        nonlocal has_run
        wanted = stage or given["stage"]
        if not has_run and (wanted == "validate" or (is_same and not is_module)):
            set_up_fit(is_needed=wanted == "validate")
        with suppress(Exception):  # as above
            load()
        has_run = True
        setup(stage=wanted)
        load()

    with patched(source, "setup", set_up):
        yield

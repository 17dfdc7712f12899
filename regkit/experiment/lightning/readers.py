"""Gives `predict` and `evaluate` a DataModule or a module as the fit has left it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from regkit.experiment.assembly import Parts, load_saved
from regkit.experiment.lightning.state import datamodule_state
from regkit.runs.weights import Saved
from regkit.runtime.patching import patched
from regkit.runtime.seeding import generators_restored


def _could_load(datamodule: Any, state: Any) -> bool:
    try:
        datamodule.load_state_dict(state)
    except Exception:  # Lightning calls it after `setup`, so it may need what that makes
        return False
    return True


@contextmanager
def as_after_fit(
    source: Any, model: Any, saved: Saved, datamodule_config: Any, stage: str | None = None
) -> Iterator[None]:
    """Make `source.setup` run for `stage`, or else for the stage that it is called with.

    It runs for "fit" first if validation needs that, or if no saved state has what the fit set up.
    The state is loaded before `setup`, which may scale its data by it, and again afterwards.
    """
    is_module = hasattr(source, "training_step")
    state = None if is_module else datamodule_state(saved, source, model)
    is_same = saved.run and saved.run.config["job"].get("datamodule") == datamodule_config
    setup, has_run = source.setup, False

    def set_up(**given: Any) -> None:
        nonlocal has_run
        wanted = stage or given["stage"]
        is_ready = is_module or (_could_load(source, state) if state else not is_same)
        if not has_run and (wanted == "validate" or not is_ready):
            with generators_restored():
                setup(stage="fit")
            if is_module:
                load_saved(Parts(model), saved)
            elif state:
                source.load_state_dict(state)
        has_run = True
        setup(stage=wanted)
        if state:
            source.load_state_dict(state)

    with patched(source, "setup", set_up):
        yield

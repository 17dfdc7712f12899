"""regkit runs PyTorch experiments that are written down, not scripted."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from regkit import debug, dist, weights
    from regkit.config.problems import ConfigError
    from regkit.config.scalars import Location
    from regkit.engine.loop import Loop
    from regkit.engine.step import JobStep
    from regkit.experiment.run import Run
    from regkit.kinds.contracts import (
        Dataset,
        Hook,
        InitScheme,
        Job,
        Launcher,
        Logger,
        Model,
        Optimizer,
        Profiler,
        Sampler,
        Scheduler,
        Task,
        Transform,
    )
    from regkit.kinds.logged import Image, log
    from regkit.kinds.records import Data, Output, Step
    from regkit.kinds.selection import Selection
    from regkit.lifecycle.start import RunError, run
    from regkit.registry.errors import UserError
    from regkit.registry.mixin import RegistryMixin
    from regkit.registry.names import suggest
    from regkit.runs.records import load_runs
    from regkit.runtime.collate import collate

__all__ = [
    "ConfigError",
    "Data",
    "Dataset",
    "Hook",
    "Image",
    "InitScheme",
    "Job",
    "JobStep",
    "Launcher",
    "Location",
    "Logger",
    "Loop",
    "Model",
    "Optimizer",
    "Output",
    "Profiler",
    "RegistryMixin",
    "Run",
    "RunError",
    "Sampler",
    "Scheduler",
    "Selection",
    "Step",
    "Task",
    "Transform",
    "UserError",
    "collate",
    "debug",
    "dist",
    "load_runs",
    "log",
    "run",
    "suggest",
    "weights",
]

# Imported on first use, so that `import regkit` needs only the standard library.
_HOMES = {
    "config.problems": ("ConfigError",),
    "config.scalars": ("Location",),
    "engine.loop": ("Loop",),
    "engine.step": ("JobStep",),
    "kinds.logged": ("Image", "log"),
    "kinds.records": ("Data", "Output", "Step"),
    "kinds.selection": ("Selection",),
    "lifecycle.start": ("RunError", "run"),
    "registry.errors": ("UserError",),
    "registry.mixin": ("RegistryMixin",),
    "registry.names": ("suggest",),
    "experiment.run": ("Run",),
    "runs.records": ("load_runs",),
    "runtime.collate": ("collate",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'regkit' has no attribute '{name}'")
        if name in ("debug", "dist", "weights"):
            return importlib.import_module(f"regkit.{name}")
        home = next((home for home, names in _HOMES.items() if name in names), "kinds.contracts")
        globals()[name] = getattr(importlib.import_module(f"regkit.{home}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__

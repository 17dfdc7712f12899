"""regkit runs PyTorch experiments that are written down, not scripted."""

import importlib
import itertools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from regkit import (
        debug as debug,
        dist as dist,
        files as files,
        seeds as seeds,
        weights as weights,
    )
    from regkit.config.problems import ConfigError as ConfigError
    from regkit.config.scalars import Location as Location
    from regkit.engine.loop import Loop as Loop
    from regkit.engine.step import JobStep as JobStep
    from regkit.experiment.run import Run as Run
    from regkit.kinds.contracts import (
        Dataset as Dataset,
        Hook as Hook,
        InitScheme as InitScheme,
        Job as Job,
        Launcher as Launcher,
        Logger as Logger,
        Model as Model,
        Optimizer as Optimizer,
        Profiler as Profiler,
        Sampler as Sampler,
        Scheduler as Scheduler,
        Task as Task,
        Transform as Transform,
    )
    from regkit.kinds.goal import Goal as Goal
    from regkit.kinds.logged import Image as Image, log as log
    from regkit.kinds.records import Data as Data, Output as Output, Step as Step
    from regkit.kinds.selection import Selection as Selection
    from regkit.kinds.timeline import progress as progress
    from regkit.lifecycle.start import RunError as RunError, run as run
    from regkit.registry.errors import (
        DivergedError as DivergedError,
        UserError as UserError,
        require as require,
    )
    from regkit.registry.mixin import RegistryMixin as RegistryMixin
    from regkit.registry.names import suggest as suggest
    from regkit.runs.records import load_runs as load_runs
    from regkit.runtime.collate import Stacked as Stacked, collate as collate

# Imported on first use, so that `import regkit` needs only the standard library.
_MODULES = ("debug", "dist", "files", "seeds", "weights")
_HOMES = {
    "config.problems": ("ConfigError",),
    "config.scalars": ("Location",),
    "engine.loop": ("Loop",),
    "engine.step": ("JobStep",),
    "kinds.contracts": (
        *("Dataset", "Hook", "InitScheme", "Job", "Launcher", "Logger", "Model", "Optimizer"),
        *("Profiler", "Sampler", "Scheduler", "Task", "Transform"),
    ),
    "kinds.goal": ("Goal",),
    "kinds.logged": ("Image", "log"),
    "kinds.records": ("Data", "Output", "Step"),
    "kinds.selection": ("Selection",),
    "kinds.timeline": ("progress",),
    "lifecycle.start": ("RunError", "run"),
    "registry.errors": ("DivergedError", "UserError", "require"),
    "registry.mixin": ("RegistryMixin",),
    "registry.names": ("suggest",),
    "experiment.run": ("Run",),
    "runs.records": ("load_runs",),
    "runtime.collate": ("Stacked", "collate"),
}

if not TYPE_CHECKING:
    __all__ = sorted([*_MODULES, *itertools.chain(*_HOMES.values())])

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'regkit' has no attribute '{name}'")
        if name in _MODULES:
            return importlib.import_module(f"regkit.{name}")
        home = next(home for home, names in _HOMES.items() if name in names)
        globals()[name] = getattr(importlib.import_module(f"regkit.{home}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__

"""Provides the values of `${hydra:...}` when no Hydra app is running."""

import functools
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationResolutionError

OUTPUT_DIR = "runtime.output_dir"


@dataclass
class HydraValues:
    cwd: str = field(default_factory=os.getcwd)
    job_name: str = "experiment"
    choices: dict[str, Any] = field(default_factory=dict)
    run_folder: str | None = None
    """Set if the config is a run's own config.yaml."""
    places: dict[str, str] = field(default_factory=dict)
    """With `hydra_project`, where each of the project's top-level keys has gone."""
    sweeper: dict[str, Any] = field(default_factory=dict)
    """That project's `hydra.sweeper`."""

    @property
    def output_dir(self) -> str:
        """The run's folder, or an empty temporary one while the run has none yet."""
        return self.run_folder or os.path.realpath(_placeholder_folder(os.getpid()).name)

    @contextmanager
    def resolving(self) -> Iterator[dict[str, Any]]:
        """Install the `hydra` resolver, and yield a dict that gets each value it reads, by path."""
        read: dict[str, Any] = {}

        def resolve(path: str, *, _root_: Any) -> Any:
            if HydraConfig.initialized() and not self.run_folder:
                return _from_app(path)
            read[path] = self._value(str(path), _root_)
            return read[path]

        OmegaConf.register_new_resolver("hydra", resolve, replace=True)
        try:
            yield read
        finally:
            OmegaConf.register_new_resolver("hydra", _from_app, replace=True)

    def _value(self, path: str, root: Any) -> Any:
        if path == OUTPUT_DIR:
            return self.output_dir
        if path == "runtime.cwd":
            return self.cwd
        if path != "job.name" and path.split(".")[:2] != ["runtime", "choices"]:
            raise InterpolationResolutionError(
                f"regkit has no '{path}'. It gives runtime.cwd, runtime.output_dir (the run's "
                "folder), runtime.choices and job.name"
            )
        if self.run_folder:
            raise InterpolationResolutionError(
                f"a run's config.yaml does not record {path}. Write the value itself"
            )
        known = {"job": {"name": self.job_name}, "runtime": {"choices": self.choices}}
        return OmegaConf.select(OmegaConf.create(known, parent=root), path)


def _from_app(path: str) -> Any:
    settings: Any = HydraConfig.get()
    return OmegaConf.select(settings, path)


@functools.cache
def _placeholder_folder(process: int) -> "tempfile.TemporaryDirectory[str]":
    """Return this process's placeholder for the run folder, which it removes at exit."""
    return tempfile.TemporaryDirectory(prefix="regkit-output-dir-", ignore_cleanup_errors=True)

"""`regkit.Run`: a run folder that can also give its model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from regkit.runs.folder import RunFolder
from regkit.runs.weights import reported_weights

if TYPE_CHECKING:
    from torch import nn


class Run(RunFolder):
    """Opens any run folder: `.dir`, `.status`, `.step`, `.summary`, `.config`, `.metrics`."""

    def load_model(self, checkpoint: Literal["final", "best"] | int = "final") -> "nn.Module":
        """Return the bare module on the CPU, in eval mode. This runs the run's stored code."""
        from regkit.experiment.prediction import load_model  # looking at a run needs no torch

        with self._own_code():
            return load_model(self, checkpoint)

    def predict(
        self, dataset: Any, checkpoint: Literal["final", "best"] | int | None = None
    ) -> dict[str, Any]:
        """Return the columns that `regkit predict` would write: tensors, and lists for text."""
        from regkit.experiment.prediction import predict_in_memory

        with self._own_code():
            return predict_in_memory(self, reported_weights(self, checkpoint), dataset)

    @contextmanager
    def _own_code(self) -> Iterator[None]:
        from regkit.config import live
        from regkit.debug.installing import install_builtins
        from regkit.registry.plugins import equivalent_code_from
        from regkit.registry.snapshot import Snapshot

        objects = vars(self).get("_live", {})
        with (
            install_builtins(),
            equivalent_code_from(Snapshot.open(self.code_dir)),
            live.available(objects),
        ):
            yield

"""`regkit.Run`: a run folder that can also give its model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from regkit.registry.errors import UserError
from regkit.runs.folder import RunFolder
from regkit.runs.forks import fork_of
from regkit.runs.weights import reported_weights, weights_file

if TYPE_CHECKING:
    from torch import nn


class Run(RunFolder):
    """Opens any run folder: `.dir`, `.status`, `.step`, `.summary`, `.config`, `.metrics`."""

    def load_model(self, checkpoint: Literal["final", "best"] | int = "final") -> "nn.Module":
        """The bare module on the CPU, in eval mode. This runs the code that the run has stored."""
        # Not at the top, because looking at a run needs no torch.
        from regkit.experiment.builder import PartBuilder
        from regkit.experiment.script_parts import refuse_edited_parts
        from regkit.kinds.plan import check_experiment, check_model
        from regkit.runtime.seeding import generators_restored
        from regkit.weights.adapters import without_adapters
        from regkit.weights.modules import load_weights

        if self.config["model"] is None:
            raise UserError(f"{self.dir} has no `model` in its config to load the weights into.")
        file = weights_file(self, checkpoint)
        recorded = self.read_record().get("from_data", {})
        with self._own_code(), generators_restored():
            parts, reads = check_model(self.config_file)
            refuse_edited_parts(self, parts)
            builder = PartBuilder(parts, recorded)
            if reads - recorded.keys():  # such as a tensor, which run.json does not hold
                builder = PartBuilder(
                    check_experiment(self.config_file).parts, recorded, fork_of(self)
                )
                builder.build_data()
            with builder.sharing_no_weights():
                model = builder.model("export" if file == self.weights_file else "checkpoint", self)
        model = load_weights(model, file)
        return without_adapters(model, merge=True).eval()  # type: ignore[no-any-return]

    def predict(
        self, dataset: Any, checkpoint: Literal["final", "best"] | int | None = None
    ) -> dict[str, Any]:
        """The columns that `regkit predict` would write: tensors, and lists for text."""
        from regkit.experiment.prediction import predict_in_memory

        with self._own_code():
            return predict_in_memory(self, reported_weights(self, checkpoint), dataset)

    @contextmanager
    def _own_code(self) -> Iterator[None]:
        from regkit.config import live
        from regkit.debug.installing import install_builtins
        from regkit.registry.plugins import code_like
        from regkit.registry.snapshot import Snapshot

        objects = vars(self).get("_live", {})
        with install_builtins(), code_like(Snapshot.open(self.code_dir)), live.available(objects):
            yield

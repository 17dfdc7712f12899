"""The records that parts exchange."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(slots=True)
class Output:
    """What a task makes of one micro-batch."""

    loss: Tensor
    """A mean over this micro-batch."""
    weight: float | Tensor | None = None
    """How many things it is a mean over, such as tokens. By default, the samples; for the result
    of torch's `cross_entropy` or `nll_loss`, what that has divided by."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """Means over `weight` or else over the samples, pairs of a mean and its own weight, or objects
    with `compute()` and `reset()`."""
    finite_when_empty: bool = False
    """Even at a weight of 0 the gradients are finite, as for a sum over a clamped count. On an
    accelerator, that saves masking them for a weight that is a tensor."""
    reduction: Literal["mean", "sum"] = "mean"
    """With `sum`, the loss is a sum over the samples, and micro-batches and ranks add up."""


@dataclass
class Data:
    """The built datasets. `val` and `test` are None, a dataset, or datasets by name."""

    train: Any = None
    val: Any = None
    test: Any = None


@dataclass(slots=True)
class Requests:
    """What this rank's hooks and job have asked for in a step."""

    stop: bool = False
    skip: bool = False
    save: bool = False


class Step:
    """What a hook sees of a step. A request made on one rank holds for all."""

    def __init__(self, number: int, model: Any, optimizer: Any, requests: Requests) -> None:
        self.number = number
        """The first step is 1."""
        self.model = model
        self.optimizer = optimizer
        self.is_export = False
        """True in the last `around_eval`, which wraps the test and the export."""
        self._requests = requests

    @property
    def indices(self) -> Sequence[int]:
        """The samples of this step, over all ranks. For a stream, their positions in it."""
        return ()

    @property
    def loss(self) -> Tensor | None:
        """The mean loss of the latest update over all ranks, once it is known."""
        return None

    @property
    def weight(self) -> Tensor | None:
        """What that loss is a mean over: the sum of `Output.weight`, such as the step's tokens."""
        return None

    @property
    def modules(self) -> Sequence[Any]:
        """Every module that the job trains."""
        return ()

    @property
    def optimizers(self) -> Sequence[Any]:
        """Every optimizer in the job's state. `optimizer` is the one that is being stepped."""
        return ()

    @property
    def gradients(self) -> Sequence[Tensor]:
        """In `before_update`, those that the update will use; if sharded, this rank's parts."""
        return ()

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the context in which a hook's own forward pass has the run's precision."""
        return nullcontext()

    def is_finite(self) -> bool:
        """Return whether the loss and gradients are finite. All ranks call it in `before_update`.

        Under fp16 the loss scaler looks after the gradients, so only the loss counts.
        """
        raise NotImplementedError

    def explain_non_finite(self) -> str:
        """Name the first non-finite ranks, samples and modules. All call it in `before_update`."""
        raise NotImplementedError

    def stop(self) -> None:
        """Make this step the last. The run is evaluated, exported and counts as finished."""
        self._requests.stop = True

    def skip(self) -> None:
        """Leave out this step's update. It still counts as a step."""
        self._requests.skip = True

    def save(self) -> None:
        """Write a checkpoint after this step."""
        self._requests.save = True

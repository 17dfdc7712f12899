"""The kinds of parts. Inheriting from one is optional: having its methods is enough."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from regkit.registry.mixin import RegistryMixin
from regkit.registry.table import Entry

if TYPE_CHECKING:
    from torch import Tensor, nn

    from regkit.kinds.records import Output


class Kind(RegistryMixin):
    @classmethod
    def _registry_entries(cls) -> dict[str, Entry]:
        from regkit.registry.plugins import load_entry_points

        load_entry_points()
        return super()._registry_entries()


class Dataset(Kind):
    """A torch-style dataset. It may bring `collate(samples)` and `__getitems__(indices)`."""


class Sampler(Kind):
    """Says which samples each step holds."""

    def indices(self, step: int) -> Sequence[int]:
        """A pure function of the seed and of `step`, the number of steps before this one."""
        raise NotImplementedError


class Transform(Kind):
    """A callable that a dataset applies to its samples."""


class Model(Kind):
    """An `nn.Module`."""


class InitScheme(Kind):
    """Sets a model's first weights."""

    def apply(self, model: Any) -> nn.Module | None:
        """Change `model` in place, or return a replacement."""
        raise NotImplementedError


class Task(Kind):
    """Turns a model and a batch into a loss, in training and in evaluation."""

    whole_batch: bool = False
    """The loss needs all of a step's samples at once, so there is no accumulation."""

    def step(self, model: Any, batch: Any) -> Output | Tensor:
        raise NotImplementedError


class Optimizer(Kind):
    """A torch optimizer: its first argument takes the parameters."""

    if TYPE_CHECKING:
        # An argument annotated with this kind arrives as a function.
        def __call__(self, parameters: Any) -> Any: ...


class Scheduler(Kind):
    """A torch scheduler: its first argument takes the optimizer."""

    if TYPE_CHECKING:

        def __call__(self, optimizer: Any) -> Any: ...


class Hook(Kind):
    """Has any of around_run, around_step, around_eval, before_update and on_metrics."""


class Profiler(Kind):
    """A hook that measures, and leaves the result alone."""


class Logger(Kind):
    """Receives the metrics, on the main rank."""

    def open(self, run: Any) -> None:
        pass

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def close(self, status: str) -> None:
        pass


class Launcher(Kind):
    """Starts, or submits, the processes of a prepared run folder."""

    def launch(self, run: Any) -> str | None:
        """Returns once the ranks have ended; or, having only submitted them, returns any text."""
        raise NotImplementedError


class Job(Kind):
    """A function that a run calls on every rank."""


KINDS: tuple[type[Kind], ...] = tuple(Kind.__subclasses__())


class Strategies(RegistryMixin):
    """The values of `trainer.strategy`. Not public. `engine.strategies.base` has the contract."""

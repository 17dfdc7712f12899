"""The modules and parameters that a task names in `trains`, as one module."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from regkit.registry.errors import UserError
from regkit.registry.names import suggest
from regkit.weights.modules import load_state
from regkit.weights.packing import read_parts
from regkit.weights.shards import first_dtensor


def names_trained_by(task: Any) -> tuple[str, ...]:
    names = getattr(task, "trains", ())
    return (names,) if isinstance(names, str) else tuple(names)


def _places(task: Any, seen: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any, str]]:
    """A label, an owner and an attribute for each; also in a task that this one wraps."""
    yield from ((name, task, name) for name in names_trained_by(task))
    children = dict(task.named_children()) if isinstance(task, nn.Module) else {}
    for name, inner in (getattr(task, "__dict__", {}) | children).items():
        if hasattr(type(inner), "step") and all(inner is not each for each in (task, *seen)):
            for label, owner, attribute in _places(inner, (task, *seen)):
                yield f"{name}_{label}", owner, attribute


class TaskWeights(nn.Module):
    part_name = "(task)"
    """In a checkpoint."""

    def __init__(self, task: Any) -> None:
        super().__init__()
        self._places = list(_places(task))
        for label, owner, name in self._places:
            value = getattr(owner, name, None)
            if not isinstance(value, nn.Module | nn.Parameter):
                found = f"a {type(value).__name__}" if hasattr(owner, name) else "missing"
                hint = "" if hasattr(owner, name) else suggest(name, vars(owner))
                raise UserError(
                    f"The task trains '{name}', which is {found}. Its constructor has to make "
                    f"that an nn.Module or an nn.Parameter. {hint}"
                )
            setattr(self, label, value)

    @classmethod
    def of(cls, task: Any) -> "TaskWeights | None":
        return cls(task) if any(_places(task)) else None

    def hand_back(self) -> None:
        """After placement, which on XLA replaces a parameter."""
        for label, owner, name in self._places:
            setattr(owner, name, getattr(self, label))

    @contextmanager
    def attached_to(self, model: nn.Module) -> Iterator[None]:
        """Inside, they are the model's, under names such as `task.loss.weight`."""
        name = "task" + "_" * hasattr(model, "task")
        model.add_module(name, self)
        try:
            yield
        finally:
            delattr(model, name)

    def load(self, checkpoint: Path) -> None:
        parts = read_parts(checkpoint, first_dtensor([self]))
        if self.part_name not in parts:
            raise UserError(f"The task trains weights of its own, and {checkpoint} has none.")
        load_state(self, parts[self.part_name], f"The task's part of {checkpoint}")

"""The modules and parameters that a task names in `trains`, as one module."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from regkit.registry.errors import UserError
from regkit.registry.names import suggest


def names_trained_by(task: Any) -> tuple[str, ...]:
    names = getattr(task, "trains", ())
    return (names,) if isinstance(names, str) else tuple(names)


def _member(owner: Any, name: str) -> Any:
    if isinstance(owner, list | tuple | Mapping):
        items = owner.items() if isinstance(owner, Mapping) else enumerate(owner)
        return {str(key): each for key, each in items}.get(name)
    return getattr(owner, name, None)


def _places(task: Any, seen: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any, str]]:
    """Yield a label, an owner and a name for each trained member, also of a wrapped task."""
    for path in names_trained_by(task):
        *outer, name = path.split(".")
        yield path.replace(".", "_"), functools.reduce(_member, outer, task), name
    children = dict(task.named_children()) if isinstance(task, nn.Module) else {}
    for name, inner in (getattr(task, "__dict__", {}) | children).items():
        if hasattr(type(inner), "step") and all(inner is not each for each in (task, *seen)):
            for label, owner, attribute in _places(inner, (task, *seen)):
                yield f"{name}_{label}", owner, attribute


def _replace(owner: Any, name: str, value: Any) -> None:
    if _member(owner, name) is value:
        return
    if isinstance(owner, dict):
        owner[next(key for key in owner if str(key) == name)] = value
    elif isinstance(owner, list):
        owner[int(name)] = value
    else:
        setattr(owner, name, value)


class TaskWeights(nn.Module):
    part_name = "(task)"
    """The name under which a checkpoint stores these weights."""

    def __init__(self, task: Any) -> None:
        super().__init__()
        self._places = list(_places(task))
        for label, owner, name in self._places:
            value = _member(owner, name)
            if type(value) is Tensor and value.requires_grad and value.is_leaf:
                value.__class__ = nn.Parameter  # in place, since other attributes may hold it too
            if not isinstance(value, nn.Module | nn.Parameter):
                found = "missing" if value is None else f"a {type(value).__name__}"
                hint = suggest(name, getattr(owner, "__dict__", ())) if value is None else ""
                raise UserError(
                    f"The task trains '{name}', which is {found}. Its constructor has to make "
                    f"that an nn.Module or an nn.Parameter. {hint}"
                )
            setattr(self, label, value)

    @classmethod
    def of(cls, task: Any) -> "TaskWeights | None":
        return cls(task) if any(_places(task)) else None

    def write_back_to_task(self) -> None:
        """Give the task its members back after placement, which on XLA replaces a parameter."""
        for label, owner, name in self._places:
            _replace(owner, name, getattr(self, label))

    @contextmanager
    def attached_to(self, model: nn.Module) -> Iterator[None]:
        """Attach these weights to the model inside the block, as in `task.loss.weight`."""
        name = "task" + "_" * hasattr(model, "task")
        model.add_module(name, self)
        try:
            yield
        finally:
            delattr(model, name)

"""The table of a run's state: each part that a checkpoint holds, and how it goes back there."""

import enum
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from regkit.engine import migrations
from regkit.engine.attributes.changes import Attributes
from regkit.engine.attributes.contents import is_value
from regkit.engine.attributes.data_edits import DataEdits
from regkit.engine.holdings import has_methods
from regkit.registry.errors import UserError
from regkit.runtime import devices
from regkit.weights.modules import load_state
from regkit.weights.packing import restore_devices
from regkit.weights.task_weights import TaskWeights

# Names in parentheses are checkpoint format.
PROGRESS, POSITION, SCALER = "(progress)", "(data)", "(scaler)"
ATTRIBUTES = "(attributes)"
SINCE_CONSTRUCTOR = "(attributes since the constructor)"
"""For readers of a Lightning run, whose other attributes count from the start of training."""


class Role(enum.Enum):
    WEIGHTS = enum.auto()
    """The job's modules, and what the task trains."""
    TASK = enum.auto()
    """The task's own `state_dict`."""
    TRAINING = enum.auto()
    """Optimizers, schedulers, the scaler, progress, the position in the data, the job's own."""
    CONFIGURED = enum.auto()
    """The `state_dict` of a hook, a logger or a dataset, which a resume may have added."""


@dataclass
class Row:
    name: str
    role: Role
    part: Any

    def _has_own(self, method: str) -> bool:
        own = getattr(type(self.part), method, None)
        return callable(own) and own is not getattr(nn.Module, method)

    @property
    def is_saved(self) -> bool:
        """Whether the part has a `state_dict` to save. `Attributes` saves all of any other part."""
        return self.role is Role.WEIGHTS or self._has_own("state_dict")

    def state(self) -> Any:
        if self._has_own("state_dict"):
            return self.part.state_dict()
        return self.part.state_dict(keep_vars=True)  # which shows what DeepSpeed has sharded

    def load(self, saved: Any) -> None:
        if isinstance(self.part, nn.Module) and not self._has_own("load_state_dict"):
            load_state(self.part, saved, f"The checkpoint's {self.name}")
        elif has_methods(self.part, "load_state_dict"):
            self.part.load_state_dict(restore_devices(saved, devices.current()))
        else:
            migrations.load_plain_value(self.part, restore_devices(saved, devices.current()))


class StateTable:
    """Has a row for each part, and the attributes that change on any of them."""

    def __init__(
        self,
        job_state: Mapping[str, Any],
        modules: list[nn.Module],
        holders: Mapping[str, Any],
        stateful: Mapping[str, Any],
        engine: Mapping[str, Any] | None = None,
        data_edits: DataEdits | None = None,
        can_rewind: bool = False,
        attributes: Callable[..., Attributes] = Attributes,
    ) -> None:
        """Record the parts as they have been built.

        `modules` are the trained ones, `holders` the task and the hooks, and `stateful` the
        config's parts that have a `state_dict`. `engine` has regkit's own parts, and what a
        strategy saves in place of a part of `job_state`.
        """
        for name in (name for name, part in job_state.items() if is_value(part)):
            raise UserError(
                f"state['{name}'] is a {type(job_state[name]).__name__}, which cannot be restored "
                "in place. Put the value in a dict."
            )
        weights = {name: part for name, part in job_state.items() if isinstance(part, nn.Module)}
        weights |= {each.part_name: each for each in modules if isinstance(each, TaskWeights)}
        weights |= {f"(module {number})": each for number, each in enumerate(modules)}
        rows = [Row(name, Role.WEIGHTS, part) for name, part in weights.items()]
        rows += [Row(n, Role.TRAINING, part) for n, part in {**job_state, **(engine or {})}.items()]
        for name, part in stateful.items():
            rows.append(Row(name, Role.TASK if name.startswith("task") else Role.CONFIGURED, part))
        first_rows = {id(row.part): row for row in reversed(rows)}
        self.rows = [row for row in rows if first_rows[id(row.part)] is row]
        weights = {row.name: row.part for row in self.rows if row.role is Role.WEIGHTS}
        roots = {name: each for name, each in weights.items() if not isinstance(each, TaskWeights)}
        self.attributes = attributes(
            {**roots, **holders, **job_state},
            weights,
            [row.part for row in self.rows if row.is_saved and row.role is not Role.WEIGHTS],
            [name for name, part in job_state.items() if not has_methods(part, "state_dict")],
            data_edits.datasets if data_edits else (),
            can_rewind,
            data_edits=data_edits,
        )

    def load(
        self, saved: Mapping[str, Any], roles: Collection[Role], is_trusted: bool = True
    ) -> None:
        """Restore the rows of these roles, and the attributes of the modules and the task.

        A model whose weights are in a file of their own has to be loaded first. A checkpoint that
        is not trusted can name no function, so loading it runs no code of its choice.
        """
        for row in self.rows:
            if row.role in roles and row.name in saved:
                row.load(saved[row.name])
        self.load_attributes(saved, [*self.attributes.modules, "task"], is_trusted)

    def load_attributes(
        self, saved: Mapping[str, Any], roots: Collection[str] | None, is_trusted: bool = True
    ) -> None:
        """Restore these roots, or all of them for a resume."""
        attributes, device = self.attributes, devices.current()
        if ATTRIBUTES in saved:
            attributes.load_state_dict(
                restore_devices(saved[ATTRIBUTES], device), roots, is_trusted
            )
        elif migrations.IMPLICIT in saved:
            parts = {n: p for n, p in attributes.roots.items() if roots is None or n in roots}
            states = restore_devices(saved[migrations.IMPLICIT], device)
            migrations.load_implicit(states, parts | dict(attributes.modules))

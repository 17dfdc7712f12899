"""Fails a run in the step that makes state which a resume would lose.

The checks of an ordinary step compare only types and identities, which needs no device. Whatever
they miss is found as the next checkpoint is gathered, before it is written.
"""

import itertools
import logging
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from regkit.debug.hashing import checksums
from regkit.engine.attributes.changes import Attributes
from regkit.engine.attributes.contents import attributes_set_by
from regkit.engine.holdings import is_scalar, parameters_of
from regkit.engine.hooks import Hooks
from regkit.registry.errors import UserError
from regkit.runtime.torch_private.dataloader import version_of
from regkit.runtime.torch_private.modules import (
    buffer_table,
    loads_in_its_own_way,
    member_tables,
    persistent_buffers,
)
from regkit.weights.shards import is_sharded, local, shape_of

PUT_IN_EVAL_MODE = "_put_in_eval_mode"
"""Marks a task's frozen BatchNorm whose mode regkit has chosen."""
_MOST_HOLDERS = 256
_chain = itertools.chain.from_iterable
_log = logging.getLogger(__name__)


class StateGuard:
    def __init__(self, attributes: Attributes) -> None:
        self._attributes = attributes
        self._modules = {
            path: part
            for name, module in attributes.modules.items()
            for path, part in module.named_modules(prefix=name)
        }
        self._classes = {path: type(part) for path, part in self._modules.items()}
        self._weights = _weights_of(self._modules)
        self._members = [t.values() for m in self._modules.values() for t in member_tables(m)]
        self._member_ids = list(map(id, _chain(self._members)))
        self._next_handle, self._torch_hooks = RemovableHandle.next_id, 0
        self._checked_types: set[int] = set()
        holders = [node.value for node in attributes.built.values() if node.attributes is not None]
        modules = [each for each in holders if isinstance(each, nn.Module)]
        objects = modules + [e for e in holders if not isinstance(e, nn.Module)][:_MOST_HOLDERS]
        self._attribute_values = [vars(o).values() for o in objects if hasattr(o, "__dict__")]
        self._attribute_values += [buffer_table(each).values() for each in modules]
        self._containers: list[Any] = [each.values() for each in objects if type(each) is dict]
        self._containers += [each for each in objects if type(each) in (list, deque)]
        self._watched_hooks: set[str] = set()
        self._steps = 0
        self._scan()

    def start(self, hooks: Hooks) -> None:
        """Start to watch the hooks. Call this once the checkpoint has been loaded."""
        self._hooks, self._is_first_step = hooks, True
        self._watch_hooks()

    def before_forward(self) -> None:
        if self._is_first_step:
            self._attributes.torch_hooks.drop_repeated()

    def after_step(self) -> None:
        self.before_forward()
        self._is_first_step = False
        self._steps += 1
        if (ids := list(map(id, _chain(self._members)))) != self._member_ids:
            self._member_ids = ids
            self.check_structure()
        if RemovableHandle.next_id != self._next_handle:
            self._next_handle = RemovableHandle.next_id
            self._torch_hooks = len(self._attributes.torch_hooks.added())
        if self._hash_of_types() not in self._checked_types:
            self._scan()
        if self._attributes.lost:
            self._watch_hooks()

    def _watch_hooks(self) -> None:
        attributes = self._attributes
        for name in {*attributes.lost, *attributes.resumed_incomplete} - self._watched_hooks:
            self._watched_hooks.add(name)
            self._hooks.watch(attributes.roots[name], _HookWatch(name, attributes))

    def _hash_of_types(self) -> int:
        newest = [type(next(reversed(each), None)) for each in self._containers]
        return hash((*map(type, _chain(self._attribute_values)), *newest, self._torch_hooks))

    def _scan(self) -> None:
        self.check_structure()
        self._attributes.scan()
        self._checked_types.add(self._hash_of_types())

    def check_frozen_norms(self) -> None:
        """Refuse a momentum encoder in eval mode, whose BatchNorm would never get statistics.

        Call this after the attributes' `state_dict`, which finds the tensors that have changed.
        """
        if self._steps < 2:  # until then, the model may have had no statistics to copy
            return
        nodes = self._attributes.built.values()
        changed = {id(node.value) for node in nodes if node.has_changed}
        for node in (each for each in nodes if isinstance(each.value, nn.Module)):
            norms = [e for e in node.value.modules() if vars(e).get(PUT_IN_EVAL_MODE)]
            buffers = [b for each in norms if not each.training for b in each.buffers()]
            is_stale = buffers and changed.isdisjoint(map(id, buffers))
            is_task = node.value is self._attributes.roots.get("task")
            if (
                is_stale
                and not is_task
                and not changed.isdisjoint(map(id, node.value.parameters()))
            ):
                raise UserError(
                    f"The weights of {node.path} change, but it is in eval mode because it is "
                    "frozen, so its BatchNorm keeps the statistics that it was built with. Call "
                    ".train() on it in the task's constructor, as for MoCo's key encoder. If this "
                    "is meant, call .eval() there."
                )

    def check_structure(self) -> None:
        now = {
            path: part
            for name, module in self._attributes.modules.items()
            for path, part in module.named_modules(prefix=name)
        }
        before, weights = self._weights, _weights_of(now)
        changed = [path for path, kind in self._classes.items() if type(now.get(path)) is not kind]
        changed += [p for p in before | weights if not _is_alike(before.get(p), weights.get(p))]
        if changed:
            raise UserError(
                f"This step has replaced, added or removed {changed[0]}. A resume or load_model "
                "builds the model as it was, so the weights would not fit or would mean something "
                "else. Build the final structure in the constructor or an init scheme, and switch "
                "it with an attribute or a mask."
            )


def _weights_of(modules: Mapping[str, nn.Module]) -> dict[str, tuple[Any, Any]]:
    """Return each parameter with its shape, and each saved buffer's shape, by path."""
    found: dict[str, tuple[Any, Any]] = {}
    for path, module in modules.items():
        for name, each in module.named_parameters(recurse=False):
            found[f"{path}.{name}"] = each, shape_of(each)
        for name, buffer in persistent_buffers(module):
            found[f"{path}.{name}"] = None, None if loads_in_its_own_way(module) else buffer.shape
    return found


def _is_alike(before: tuple[Any, Any] | None, now: tuple[Any, Any] | None) -> bool:
    if before is None or now is None:
        return False
    # FSDP puts other parameters in place while it has gathered them.
    return (before[0] is now[0] or is_sharded(before[0])) and before[1] == now[1]


@dataclass
class _HookWatch:
    """Fails a hook that holds unsavable state, if that hook changes the training."""

    name: str
    attributes: Attributes
    first_step: int | None = None

    @contextmanager
    def refusing_changes(self, step: Any) -> Iterator[None]:
        if (why := self.attributes.lost.get(self.name)) is None:
            yield
            return
        self.first_step = self.first_step or step.number
        # Comparing values waits for the device, so later steps compare only version counters.
        by_value = step.number == self.first_step
        before = self._what_training_reads(step, by_value)
        yield
        if self._what_training_reads(step, by_value) != before:
            raise UserError(f"{self.name} changes the training, and {why}")

    def _what_training_reads(self, step: Any, by_value: bool) -> list[Any]:
        modules = [part for each in self.attributes.modules.values() for part in each.modules()]
        parameters = parameters_of(step.optimizers)
        parameters += [p for each in modules for p in each.parameters(recurse=False)]
        tensors = [local(t) for p in parameters for t in (p, p.grad) if t is not None]
        found: list[Any] = [(version_of(each), each.requires_grad) for each in tensors]
        found += [checksums(each).tolist() for each in tensors if by_value]
        found.append(step.stop_and_skip_requests())
        settings = [v for each in step.optimizers for g in each.param_groups for v in g.values()]
        for module in modules:
            # A hook changes these attributes merely by calling the module.
            own = attributes_set_by(type(module).forward)
            settings += [value for name, value in vars(module).items() if name not in own]
        return found + [repr(each) for each in settings if is_scalar(each)]

    def reset_if_incomplete(self) -> bool:
        """Put the hook back as it was built, if a resume may have left it without its file."""
        if self.name not in self.attributes.resumed_incomplete:
            return False
        self.attributes.resumed_incomplete.remove(self.name)
        self.attributes.reset_members([self.name])
        _log.info(
            f"{self.name} cannot go on without what checkpoints leave out, so it starts anew."
        )
        return True

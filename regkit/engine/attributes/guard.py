"""Fails a run in the step that makes state which a resume would lose.

The checks of an ordinary step compare only types and identities, which needs no device. Whatever
they miss is found as the next checkpoint is gathered, before it is written.
"""

import functools
import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from regkit.debug.hashing import checksums
from regkit.engine.attributes import contents
from regkit.engine.attributes.changes import Attributes, cannot_keep, is_hook
from regkit.engine.holdings import is_regkits, is_scalar, is_users_code, parameters_of, walk
from regkit.engine.hooks import Hooks
from regkit.registry.errors import UserError
from regkit.runtime.torch_private import dispatch
from regkit.runtime.torch_private.dataloader import version_of
from regkit.runtime.torch_private.modules import (
    buffer_table,
    loads_in_its_own_way,
    member_tables,
    persistent_buffers,
)
from regkit.weights.shards import is_sharded, local, shape_of

_MOST_HOLDERS = 256
_chain = itertools.chain.from_iterable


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
        self.torch_hooks = TorchHooks(attributes, self._modules)
        self._checked_types: set[int] = set()
        holders = [node.value for node in attributes.built.values() if node.attributes is not None]
        modules = [each for each in holders if isinstance(each, nn.Module)]
        objects = modules + [e for e in holders if not isinstance(e, nn.Module)][:_MOST_HOLDERS]
        self._attribute_values = [vars(o).values() for o in objects if hasattr(o, "__dict__")]
        self._attribute_values += [buffer_table(each).values() for each in modules]
        self._containers: list[Any] = [each.values() for each in objects if type(each) is dict]
        self._containers += [each for each in objects if type(each) in (list, deque)]
        self._watched_hooks: set[str] = set()
        self._scan()

    def before_forward(self) -> None:
        self.torch_hooks.watch_new()

    def after_step(self, hooks: Hooks) -> None:
        if (ids := list(map(id, _chain(self._members)))) != self._member_ids:
            self._member_ids = ids
            self.check_structure()
        if self._hash_of_types() not in self._checked_types:
            self._scan()
        self.torch_hooks.after_step()
        self._attributes.note_flags()
        # A hook that only looks may hold what cannot be kept. The watch fails one that does more.
        for path, (root, kind) in self._attributes.lost.items():
            if is_hook(root) and root not in self._watched_hooks and kind != "RemovableHandle":
                self._watched_hooks.add(root)
                watch = functools.partial(self._only_looking, root, cannot_keep(path, kind), [])
                hooks.watch(self._attributes.roots[root], watch)

    def _hash_of_types(self) -> int:
        newest = [type(next(reversed(each), None)) for each in self._containers]
        return hash((*map(type, _chain(self._attribute_values)), *newest))

    def _scan(self) -> None:
        self.check_structure()
        self._attributes.scan()
        self._checked_types.add(self._hash_of_types())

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

    @contextmanager
    def _only_looking(self, hook: str, why: str, first: list[int], step: Any) -> Iterator[None]:
        if not first:
            first.append(step.number)
        # Comparing values waits for the device, so after one step the version counters must do.
        by_value = step.number == first[0]
        before = self._what_training_reads(step, by_value)
        yield
        if self._what_training_reads(step, by_value) != before:
            raise UserError(f"{hook} changes the training, and {why}")

    def _what_training_reads(self, step: Any, by_value: bool) -> list[Any]:
        parameters = parameters_of(step.optimizers)
        parameters += [p for each in self._attributes.modules.values() for p in each.parameters()]
        tensors = [local(t) for p in parameters for t in (p, p.grad) if t is not None]
        found: list[Any] = [(version_of(each), each.requires_grad) for each in tensors]
        found += [checksums(each).tolist() for each in tensors if by_value]
        tables = [group for each in step.optimizers for group in each.param_groups]
        tables += [vars(each) for each in self._modules.values()]
        found.append(step.requests_that_steer())
        return found + [repr(v) for each in tables for v in each.values() if is_scalar(v)]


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


class TorchHooks:
    """Refuses a torch hook that a step leaves on the model, if it changes a value.

    A resume would not have it. The exception is a hook that an attempt's first step sets up behind
    a flag or a handle, since the first step after a resume sets it up again.
    """

    def __init__(self, attributes: Attributes, modules: Mapping[str, nn.Module]) -> None:
        self._attributes, self._modules = attributes, modules
        self._built = {key: (label, table) for label, table, key in self._all()}
        self._next_id = self._next_id_at_end = RemovableHandle.next_id
        self._lasting: dict[int, str] = {}
        self._watched: set[Any] = set()
        self._writers: set[str] = set()
        self._set_up: set[str] = set()
        self._expected: list[str] = []
        self._steps = 0

    def _all(self) -> Iterator[tuple[str, dict[int, Any], int]]:
        for path, module in self._modules.items():
            for table, key in contents.torch_hooks_of(module):
                yield f"{contents.function_of(table[key]).__qualname__} on {path}", table, key

    def watch_new(self) -> None:
        """Before the forward pass, start to watch the hooks that have not been seen yet."""
        if RemovableHandle.next_id == self._next_id:
            return
        self._next_id = RemovableHandle.next_id
        for label, table, key in list(self._all()):
            if key not in self._built and label not in self._watched:
                self._watch(label, table, key)

    def _watch(self, label: str, table: dict[int, Any], key: int) -> None:
        hook = table[key]
        self._watched.add(label)
        if not is_users_code(contents.function_of(hook)) or hasattr(hook, "watched_hook"):
            return

        def watched(*arguments: Any) -> Any:
            before = _versions(arguments)
            result = hook(*arguments)
            is_replaced = result is not None and result is not arguments[-1]
            if is_replaced or _versions(arguments) != before:
                self._writers.add(label)
            return result

        table[key] = torch.compiler.disable(watched)
        vars(table[key]).update(hook=contents.function_of(hook), watched_hook=hook)

    def after_step(self) -> None:
        self._steps += 1
        if RemovableHandle.next_id != self._next_id_at_end or self._writers - self._set_up:
            self._next_id_at_end = RemovableHandle.next_id
            self._check_lasting()
        missing = set(self._expected) - set(self._lasting.values()) if self._steps == 1 else ()
        if missing:
            raise UserError(
                f"The torch hook {min(missing)} was in place at the checkpoint, and has not been "
                f"registered again. {_HOOK_FIX}"
            )

    def _check_lasting(self) -> None:
        attributes, lasting = self._attributes, {}
        for label, table, key in list(self._all()):
            if key in self._built:
                continue
            lasting[key] = label
            if key not in self._lasting:
                self._leave_out_flags(contents.function_of(table[key]))
                self._watch(label, table, key)
                kinds = {kind for _, kind in attributes.lost.values()}
                is_guarded = attributes.flags_left_out or "RemovableHandle" in kinds
                if self._steps == 1 and is_guarded and not self._holds_new_data(table[key]):
                    self._set_up.add(label)
            if label in self._writers - self._set_up:
                raise UserError(
                    f"The torch hook {label} changes a value and outlasts the step that "
                    f"registered it, so a resume would lose it. {_HOOK_FIX}"
                )
        self._lasting = lasting
        self._writers &= self._set_up

    def _leave_out_flags(self, function: Any) -> None:
        """Have a resume register the hook again, by forgetting the flag that marks it."""
        attributes, owner = self._attributes, function.__qualname__.partition(".")[0]
        modules = [node for node in attributes.built.values() if isinstance(node.value, nn.Module)]
        attributes.leave_out_flags(modules, only_new=True)
        for name, part in attributes.roots.items():
            if name in attributes.built and any(k.__name__ == owner for k in type(part).__mro__):
                attributes.leave_out_flags([attributes.built[name]])

    def _holds_new_data(self, hook: Any) -> bool:
        """Return whether it has a tensor of this step, which a later set-up would make anew."""
        built = {id(node.value) for node in self._attributes.built.values()}
        held = walk({"": getattr(hook, "watched_hook", hook)}, _is_users_object)
        data = (each for _, each in held if contents.has_data(each))
        return any(id(each) not in built and not isinstance(each, nn.Parameter) for each in data)

    def state_dict(self) -> dict[str, list[str]]:
        removed = [label for key, (label, table) in self._built.items() if key not in table]
        return {"removed": removed, "expected": sorted(self._writers & {*self._lasting.values()})}

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        self._expected = state["expected"]
        for key, (label, table) in self._built.items():
            if label in state["removed"]:
                table.pop(key, None)


_HOOK_FIX = (
    "Register it in the model's constructor or an init scheme, or in each step's around_step and "
    "remove it after the yield."
)


def _is_users_object(value: Any) -> bool:
    return not (isinstance(value, nn.Module) or is_regkits(value))


def _versions(arguments: Any) -> list[int]:
    tensors = [each for each in dispatch.tree_leaves(arguments) if isinstance(each, Tensor)]
    tensors += [p.grad for p in tensors if isinstance(p, nn.Parameter) and p.grad is not None]
    return [version_of(each) for each in tensors if not each.is_inference()]

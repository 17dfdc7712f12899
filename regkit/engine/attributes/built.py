"""Records the objects that a run's parts hold before the first step, and can put them back."""

import copy
import functools
import queue
import random
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from regkit.engine import holdings
from regkit.engine.attributes import contents
from regkit.engine.attributes.names import Names
from regkit.engine.attributes.torch_hooks import TorchHooks
from regkit.engine.holdings import parameters_of, walk
from regkit.engine.schedulers import is_optimizer, is_scheduler
from regkit.registry.errors import UserError
from regkit.runtime.torch_private.modules import buffer_persistence
from regkit.weights.modules import saved_buffers
from regkit.weights.shards import is_sharded, shape_of

ABSENT = object()
WRAPPERS = (FunctionType, MethodType, CellType, functools.partial)
_BYTES_FOR_REWINDING = 2**28
_GLOBAL_RNGS = {
    "(torch)": torch.default_generator,
    "(numpy)": numpy.random.random.__self__,  # type: ignore[attr-defined]
    "(python)": random.random.__self__,  # type: ignore[attr-defined]
}
_METRIC_INTERNALS = {"distributed_available_fn", "_forward_cache", "_computed"}
_OPTIMIZER_INTERNALS = ("_optimizer_", "_opt_called", "_zero_grad", "_warned")


@dataclass(slots=True)
class Built:
    """An object as it was before the first step."""

    path: str
    value: Any
    root: str
    holder: "Built | None" = None
    """The nearest object that has this one in an attribute, perhaps inside containers."""
    attribute: str = ""
    items: list[tuple[Any, Any]] | None = None
    attributes: dict[str, Any] | None = None
    """None if the walk has not looked inside."""
    fingerprint: Any = None
    shape: list[int] | None = None
    address: int | None = None
    original: Any = None
    """A copy of its data, for going back to an earlier checkpoint."""
    has_changed: bool = False
    kind: type | None = None


class BuiltObjects:
    def __init__(
        self,
        roots: Mapping[str, Any],
        modules: Mapping[str, nn.Module],
        with_state_dict: Collection[Any] = (),
        saved_whole: Collection[str] = (),
        datasets: Collection[Any] = (),
        can_rewind: bool = False,
    ) -> None:
        """Record the parts in `roots`, the model first. `modules` have their weights saved.

        `with_state_dict` are the parts whose own `state_dict` is saved too. The roots in
        `saved_whole` count as changed from the start.
        """
        first_names = {id(part): name for name, part in reversed(list(roots.items()))}
        self.roots = {
            name: part
            for name, part in roots.items()
            if first_names[id(part)] == name and part is not None and not is_scheduler(part)
        }
        self.modules, self._saved_whole = modules, saved_whole
        # An optional hook is saved through a wrapper, which has it as `part`.
        self._declared = {id(e) for p in with_state_dict for e in (p, getattr(p, "part", p))}
        self._in_modules = {id(part) for each in modules.values() for part in each.modules()}
        self._closed = {
            id(each): each for each in (*datasets, *filter(is_scheduler, roots.values()))
        }
        self._cleared: dict[int, Any] = {}
        self._sharded: dict[int, set[str]] = {}
        self.built: dict[str, Built] = {}
        elsewhere = self._saved_elsewhere()
        claimed = set(map(id, [*elsewhere.values(), *self.roots.values()]))
        for root in self.roots:
            self._add_root(root, claimed)
        built = {path: node.value for path, node in self.built.items()}
        self._all_modules = {p: each for p, each in built.items() if isinstance(each, nn.Module)}
        optimizers = {p: each for p, each in built.items() if is_optimizer(each)}
        self.torch_hooks = TorchHooks(self._all_modules | optimizers)
        self._on_tensors = {
            p: contents.tensor_attributes_of(t) for p, t in (built | elsewhere).items()
        }
        self._on_tensors = {path: each for path, each in self._on_tensors.items() if each}
        self._requires_grad = self._current_requires_grad(elsewhere)
        self._names = Names(set(map(type, built.values())))
        if can_rewind:
            self._copy_originals()

    def _saved_elsewhere(self) -> dict[str, Any]:
        """Return the objects that other parts of a checkpoint restore, as they are now."""
        found = dict(_GLOBAL_RNGS)
        for name, module in self.modules.items():
            tensors = (*module.named_parameters(), *saved_buffers(module).items())
            found |= {f"{name}.{inner}": each for inner, each in tensors}
        for name, part in ((n, part) for n, part in self.roots.items() if is_optimizer(part)):
            is_torchs = getattr(type(part), "state_dict", None) is torch.optim.Optimizer.state_dict
            own = {f"{name}.param_groups": part.param_groups}
            if is_torchs:
                own[f"{name}.state"] = part.state
            elif id(part) in self._declared:
                own[f"{name}.state_dict()"] = part.state_dict()
            parameters = set(map(id, parameters_of([part])))  # an optimizer does not save them
            held = walk(own, longest=numpy.inf)
            found |= {path: each for path, each in held if id(each) not in parameters}
        return found

    def _left_to_state_dict(self, owner: Any, found: Mapping[str, Any]) -> set[str]:
        """Return the attributes that a part's `state_dict` or `load_state_dict` names."""
        if id(owner) not in self._declared or is_optimizer(owner):
            return set()
        saves, loads = (
            contents.names_in(type(owner), n) for n in ("state_dict", "load_state_dict")
        )
        if saves & loads & found.keys():
            return saves | loads
        # The part loads indirectly, and restoring its other attributes might break that.
        return saves | {name for name, each in found.items() if not isinstance(each, nn.Module)}

    def _enters(self, value: Any, root: str) -> bool:
        if id(value) in self._closed or contents.is_value(value) or contents.has_data(value):
            return False
        if isinstance(value, queue.Queue):  # a hook's queue most likely feeds a thread
            return not is_hook(root)
        if holdings.is_regkit_object(value) or holdings.holds_os_resource(value, self._cleared):
            return False
        if contents.is_plain_table(value):
            return False
        is_container = contents.items_of(value) is not None
        return is_container or isinstance(value, WRAPPERS) or contents.is_made_of_attributes(value)

    def _attributes(self, owner: Any) -> dict[str, Any]:
        if type(owner) in (list, tuple, dict, set, deque):
            return {}
        found = contents.attributes_of(owner) | contents.class_attributes_of(owner)
        skipped = self._left_to_state_dict(owner, found)
        if holdings.is_metric(owner):
            skipped |= _METRIC_INTERNALS
        elif is_optimizer(owner):
            skipped |= {name for name in found if name.startswith(_OPTIMIZER_INTERNALS)}
        skipped |= {f"__class__.{name}" for name in skipped}
        if not isinstance(owner, nn.Module):
            return {name: value for name, value in found.items() if name not in skipped}
        parameters = dict(owner.named_parameters(recurse=False, remove_duplicate=False))
        # weight_norm and spectral_norm recompute `weight` in each forward pass.
        skipped |= {
            name.rpartition("_")[0] for name in parameters if name.endswith(("_g", "_orig"))
        }
        if id(owner) in self._in_modules:
            skipped |= {n for n, is_saved in buffer_persistence(owner).items() if is_saved}
            skipped |= parameters.keys()
        # FSDP puts other parameters in their place while it has gathered them.
        sharded = {name for name, each in parameters.items() if is_sharded(each)}
        skipped |= self._sharded.setdefault(id(owner), sharded)
        return {name: value for name, value in found.items() if name not in skipped}

    def _members(self, owner: Any) -> dict[Any, Any]:
        items = () if isinstance(owner, set) else contents.items_of(owner) or ()
        found = dict(items) | self._attributes(owner)
        if isinstance(owner, nn.Module):
            if id(owner) not in self._in_modules:
                found |= {n: p for n, p in owner.named_parameters(recurse=False) if is_sharded(p)}
            hooks = enumerate(contents.torch_hooks_of(owner))
            found |= {f"(hook {number})": hook.function for number, hook in hooks}
        return found

    def _add_root(self, root: str, claimed: set[int]) -> None:
        """Record what this root holds, apart from the objects that others have claimed."""

        entered: set[int] = set()
        places: dict[int, tuple[Built, str]] = {}
        for path, value in walk(
            {root: self.roots[root]}, lambda each: id(each) in entered, numpy.inf, self._members
        ):
            if id(value) in claimed and path != root:
                continue
            while path in self.built:  # a key has a dot in it
                path += "'"
            node = self.built[path] = Built(path, value, root, *places.get(id(value), (None, "")))
            node.has_changed = root in self._saved_whole
            if not isinstance(value, Tensor | type) and self._enters(value, root):
                entered.add(id(value))
                node.kind = type(value)
                node.items, node.attributes = contents.items_of(value), self._attributes(value)
                for name, member in self._members(value).items():
                    if name in node.attributes or node.holder is None:
                        places.setdefault(id(member), (node, str(name)))
                    else:
                        places.setdefault(id(member), (node.holder, node.attribute))
            elif self._can_be_compared(node):
                node.fingerprint = self._fingerprint(value)
                node.shape, node.address = _shape_of(value), address_of(value)
        claimed |= {id(node.value) for node in self.built.values()}

    def _fingerprint(self, value: Any) -> Any:
        return contents.fingerprint_of(value)

    def _can_be_compared(self, node: Built) -> bool:
        value = node.value
        if contents.has_data(value) or contents.is_plain_table(value):
            return True
        is_closed = id(value) in self._closed or holdings.is_regkit_object(value) or callable(value)
        return _user_holds(node) and not (
            is_closed or holdings.holds_os_resource(value, self._cleared)
        )

    def _current_requires_grad(self, elsewhere: Mapping[str, Any]) -> dict[str, bool]:
        tensors = {path: node.value for path, node in self.built.items()} | dict(elsewhere)
        return {
            p: t.requires_grad for p, t in tensors.items() if isinstance(t, Tensor) and t.is_leaf
        }

    def _copy_originals(self) -> None:
        room = _BYTES_FOR_REWINDING
        for node in self.built.values():
            size = getattr(node.value, "nbytes", 0)
            if (
                node.fingerprint
                and can_be_kept(node)
                and not is_sharded(node.value)
                and size <= room
            ):
                room -= size
                keep_original(node)

    def _known(self, elsewhere: Mapping[str, Any]) -> dict[str, Any]:
        return dict(elsewhere) | {path: node.value for path, node in self.built.items()}

    def _classes(self) -> dict[str, str]:
        parts = {name: part for name, part in self.roots.items() if name not in self.modules}
        return {name: type(part).__qualname__ for name, part in parts.items()}

    def _has_new_data(self, node: Built) -> bool:
        if node.fingerprint is None:
            return False
        # An object that has changed once need not be hashed again.
        is_kept = node.has_changed and can_be_kept(node)
        has_changed = is_kept or self._fingerprint(node.value) != node.fingerprint
        node.has_changed |= has_changed
        return has_changed

    def reset_members(self, roots: Collection[str]) -> None:
        """Put the items and attributes of these roots back as they were built."""
        for node in self.built.values():
            if node.root not in roots or node.attributes is None:
                continue
            now = self._attributes(node.value)
            for name in holdings.attributes_of(node.value).keys() & now.keys():
                if name not in node.attributes:
                    delattr(node.value, name)
            for name, value in node.attributes.items():
                if name != "training" and now.get(name, ABSENT) is not value:
                    contents.set_attribute(node.value, name, value)
            if node.items is not None and not isinstance(node.value, tuple):
                contents.set_items(node.value, node.items)

    def rewind(self, roots: Collection[str], to_be_loaded: Collection[str]) -> None:
        """Put these roots back as they were built, before an earlier checkpoint is loaded."""
        self.reset_members(roots)
        self.torch_hooks.remove_added()
        for node in self.built.values():
            if node.root not in roots or node.path in to_be_loaded or not self._has_new_data(node):
                continue
            restore_original(node)
            if node.original is None and contents.has_data(node.value):
                raise UserError(
                    f"{node.path} has changed only since the best checkpoint, and is too large to "
                    "have been copied. Resume with trainer.test_on=final, and score the best "
                    "checkpoint with job=evaluate job.checkpoint=best."
                )


def can_be_kept(node: Built) -> bool:
    return contents.has_data(node.value) or isinstance(node.value, list | dict | set | deque)


def keep_original(node: Built) -> None:
    data: Any = contents.items_of(node.value) or contents.data_of(node.value)
    is_tensor = isinstance(data, Tensor)
    node.original = data.detach().to("cpu", copy=True) if is_tensor else copy.deepcopy(data)


def restore_original(node: Built) -> None:
    if node.original is not None:
        is_table = contents.items_of(node.value) is not None
        (contents.set_items if is_table else contents.set_data)(node.value, node.original)


def _shape_of(value: Any) -> list[int] | None:
    if isinstance(value, Tensor):
        return list(shape_of(value))
    return list(value.shape) if isinstance(value, numpy.ndarray) else None


def address_of(value: Any) -> int | None:
    is_dense = isinstance(value, Tensor) and value.layout is torch.strided
    is_plain = is_dense and (value.is_cpu or value.is_cuda) and not is_sharded(value)
    return value.data_ptr() if is_plain and contents.has_data(value) else None


def _user_holds(node: Built) -> bool:
    """Return whether the user's own code holds this object, and not a library's."""
    if node.holder is None or isinstance(node.holder.value, WRAPPERS):
        return True
    is_private = contents.is_private_to_library(node.holder.value, node.attribute)
    kind = type(node.holder.value)
    return not is_private and (holdings.is_users_code(kind) or kind in (dict, list))


def is_hook(root: str) -> bool:
    return root.startswith(("hooks.", "profiler."))

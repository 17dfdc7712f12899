"""State that no `state_dict` has: what changed on a module or an optimizer since it was built.

That is a mode, what is trainable, an attribute such as a dropout rate, and the weights of a module
that a task or a hook holds. Only changes are saved, so a frozen teacher takes no room, and new
code or overrides still decide the rest.
"""

import copy
import itertools
import logging
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from regkit.engine.holdings import (
    LONGEST_CONTAINER,
    has_methods,
    is_metric,
    is_users_class,
    modules_held_by,
)
from regkit.engine.modes import set_modes
from regkit.registry.errors import UserError
from regkit.runtime import collectives, world
from regkit.runtime.torch_private.modules import count_hooks, persistent_buffers
from regkit.weights import sparse
from regkit.weights.modules import saved_buffers
from regkit.weights.packing import pack
from regkit.weights.shards import assign, first_dtensor, is_sharded, local

_MODULES_OWN = {*vars(nn.Module()), "_trained_names"}
_OPTIMIZERS_OWN = {"state", "param_groups", "defaults"}
_TORCHS_OWN = ("_optimizer_", "_opt_called", "_zero_grad", "_warned", "_step_")
_CONTAINERS = (list, dict, set, deque)
_DEEPSPEEDS = ("ds_", "applied_pre_backward", "pre_bwd_fn", "post_bwd_fn")
_CHUNK = 2**20
_log = logging.getLogger(__name__)


@torch.no_grad()
def _checksum(tensor: Tensor) -> tuple[Any, ...]:
    """Computed on its device. torch's version counter would miss a write through `.data`."""
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return (id(tensor),)
    sums = []
    for part in sparse.parts_of(local(tensor)):
        dense = (part.cpu() if part.device.type == "xla" else part).resolve_conj().contiguous()
        raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
        words = raw.view(torch.int32) if dense.itemsize >= 4 else raw
        odd = torch.arange(1, 2 * min(len(words), _CHUNK) + 1, 2, device=words.device)
        sums += [(chunk * odd[: len(chunk)]).sum() for chunk in words.split(_CHUNK)]
    return tensor.dtype, tensor.shape, *torch.stack(sums).tolist()


class _Same:
    """Equal only for the same object, which it keeps alive so that its id is not reused."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _mark(value: Any, depth: int = 4) -> Any:
    """Marks are equal as long as the value has not changed."""
    if value is None or isinstance(value, bool | int | float | str):
        return repr(value)
    if isinstance(value, nn.Parameter) or is_sharded(value):  # another name for a weight
        return "a parameter"
    if isinstance(value, Tensor):
        return _checksum(value)
    if has_methods(value, "tobytes"):
        return hash(value.tobytes())
    if not isinstance(value, (tuple, *_CONTAINERS)):
        return _Same(value)
    if isinstance(value, set) or not depth:
        return len(value), _Same(value)
    items = value.items() if isinstance(value, dict) else enumerate(value)
    spread = itertools.islice(items, 0, None, len(value) // LONGEST_CONTAINER + 1)
    return len(value), [(key, _mark(each, depth - 1)) for key, each in spread]


def _attributes(owner: Any) -> dict[str, Any]:
    if not isinstance(owner, nn.Module):
        own = getattr(owner, "__dict__", {}).items()
        return {n: v for n, v in own if n not in _OPTIMIZERS_OWN and not n.startswith(_TORCHS_OWN)}
    persistent = dict(persistent_buffers(owner))
    found = {n: b for n, b in owner.named_buffers(recurse=False) if n not in persistent}
    found |= {n: v for n, v in vars(owner).items() if n not in _MODULES_OWN}
    # weight_norm and its kind work out `weight` anew in each forward pass.
    derived = {name.rpartition("_")[0] for name, _ in owner.named_parameters(recurse=False)}
    return {n: v for n, v in found.items() if not (n.startswith(_DEEPSPEEDS) or n in derived)}


def _is_helper(value: Any) -> bool:
    """A plain object, such as a config, whose attributes count as its holder's do."""
    kind = type(value)
    is_config = kind.__name__.endswith(("Config", "Namespace"))
    is_plain = hasattr(value, "__dict__") and not isinstance(value, nn.Module | Tensor | type)
    return is_plain and not is_metric(value) and (is_config or is_users_class(kind))


def _overwrite(current: Any, saved: Any) -> bool:
    """In place, so that whatever shares it sees the change. False if that cannot be done."""
    if isinstance(current, Tensor) and isinstance(saved, Tensor):
        fits = (current.shape, current.dtype) == (saved.shape, saved.dtype)
        if fits := fits and current.layout is torch.strided and 0 not in current.stride():
            current.copy_(saved)
        return fits
    if isinstance(current, numpy.ndarray) and isinstance(saved, numpy.ndarray):
        if fits := current.shape == saved.shape:
            current[...] = saved
        return fits
    if fits := isinstance(current, _CONTAINERS) and isinstance(saved, _CONTAINERS):
        current.clear()
        current.update(saved) if isinstance(current, dict | set) else current.extend(saved)
    return fits


class _Changes:
    """Of one module with its submodules, or of one optimizer."""

    def __init__(self, label: str, root: Any, saved_elsewhere: set[int] | None = None) -> None:
        """With `saved_elsewhere`, it is a held module, whose other tensors count too."""
        self.label, self.root, self._saved_elsewhere = label, root, saved_elsewhere
        self._flags = self._current_flags()
        self._built = {path: _attributes(owner) for path, owner in self._owners().items()}
        self._marks = {
            path: {name: _mark(value) for name, value in attributes.items()}
            for path, attributes in self._built.items()
        }
        self._checksums = {name: _checksum(each) for name, each in self.weights().items()}
        self._structure, self._hook_count = self._current_structure(), self._count_hooks()
        self._has_warned = world.current().rank > 0

    def _owners(self) -> dict[str, Any]:
        if not isinstance(self.root, nn.Module):
            return {"": self.root}
        modules = {name: part for name, part in self.root.named_modules() if not is_metric(part)}
        helpers: dict[int, tuple[str, Any]] = {}
        for path, module in modules.items():
            for name, value in vars(module).items():
                if name not in _MODULES_OWN and _is_helper(value):
                    helpers.setdefault(id(value), (f"{path}.{name}".lstrip("."), value))
        return modules | dict(helpers.values())

    def _modules(self) -> dict[str, nn.Module]:
        return dict(self.root.named_modules()) if isinstance(self.root, nn.Module) else {}

    def _current_structure(self) -> dict[str, Any]:
        return {
            path: (type(part), [name for name, _ in part.named_parameters(recurse=False)])
            for path, part in self._modules().items()
        }

    def _count_hooks(self) -> int:
        return sum(map(count_hooks, self._modules().values()))

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(message)

    def _warn_if_rebuilt(self) -> None:
        then, now = self._structure, self._current_structure()
        for path in (path for path in then | now if then.get(path) != now.get(path)):
            self._warn(
                f"{'.'.join(filter(None, [self.label, path]))} has another class or other "
                "parameters than it was built with, and a resume builds it as before. Make that "
                "change in the model's constructor or an init scheme, and switch it with a flag."
            )

    def _current_flags(self) -> dict[str, bool]:
        """A submodule's `training`, and a parameter's `requires_grad`."""
        if not isinstance(self.root, nn.Module):
            return {}
        flags = {name: part.training for name, part in self.root.named_modules()}
        return flags | {name: p.requires_grad for name, p in self.root.named_parameters()}

    def weights(self) -> dict[str, Tensor]:
        if self._saved_elsewhere is None:
            return {}
        named = [*self.root.named_parameters(), *saved_buffers(self.root).items()]
        return {name: each for name, each in named if id(each) not in self._saved_elsewhere}

    def forget_start(self) -> None:
        """For a module that a resume does not build alike, so that all of it is saved."""
        self._flags, self._checksums = {}, {}

    def _changed_weights(self) -> dict[str, Tensor]:
        weights, before = self.weights(), self._checksums
        names = [n for n in weights if n not in before or before[n] != _checksum(weights[n])]
        if self._saved_elsewhere is not None and first_dtensor([self.root]) is not None:
            weights = dict([*self.root.named_parameters(), *saved_buffers(self.root).items()])
            names = sorted(set().union(*collectives.gather(names)))  # of any rank's shard
        for name in names:
            before.pop(name, None)  # it need not be read again
        return {name: weights[name].detach() for name in names}

    def _changed_attributes(self, path: str, owner: Any, was_hooked: bool) -> dict[str, Any]:
        before, changed = self._marks.get(path, {}), {}
        for name, value in _attributes(owner).items():
            # A new flag then most likely says that the hooks are in place, which is not restored.
            is_new = name not in before and not hasattr(type(owner), name)
            is_state = not (was_hooked and is_new and type(value) is bool)
            if is_state and (name not in before or before[name] != _mark(value)):
                changed[name] = value
        try:
            pack(changed, ".".join(filter(None, [self.label, path])))
        except (UserError, RecursionError) as error:
            # All or nothing, or a cache might come back with its length and without its content.
            public = [value for name, value in changed.items() if name[0] != "_"]
            if any(isinstance(value, int | float | Tensor) for value in public):
                self._warn(
                    f"{str(error).partition(', which')[0]}, so a resume will not restore "
                    f"{', '.join(changed)} there. If they matter, give it get_extra_state()."
                )
            return {}
        return changed

    def state_dict(self) -> dict[str, Any]:
        flags = {n: v for n, v in self._current_flags().items() if self._flags.get(n) != v}
        self._warn_if_rebuilt()
        was_hooked = self._count_hooks() > self._hook_count
        changes = (
            (p, self._changed_attributes(p, o, was_hooked)) for p, o in self._owners().items()
        )
        attributes = {path: changed for path, changed in changes if changed}
        in_place = [
            (path, name)
            for path, changed in attributes.items()
            for name, value in changed.items()
            if self._built.get(path, {}).get(name) is value
        ]
        state = {"flags": flags, "attributes": attributes, "in_place": in_place}
        state["weights"] = self._changed_weights()
        return {name: each for name, each in state.items() if each}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        owners, weights = self._owners(), self.weights()
        for name, saved in state.get("weights", {}).items():
            if name not in weights or weights[name].shape != saved.shape:
                raise UserError(
                    f"The checkpoint has a changed {self.label}.{name}, which no longer fits it."
                )
            assign(weights[name], saved)
        if flags := state.get("flags"):
            for name, parameter in self.root.named_parameters():
                parameter.requires_grad_(flags.get(name, parameter.requires_grad))
            set_modes([(m, flags.get(name, m.training)) for name, m in self.root.named_modules()])
        for path, attributes in state.get("attributes", {}).items():
            for name, value in attributes.items() if path in owners else ():
                is_in_place = (path, name) in state.get("in_place", ())
                if not (is_in_place and _overwrite(getattr(owners[path], name, None), value)):
                    setattr(owners[path], name, value)


class ImplicitState:
    """A part of the checkpoint. Its keys are paths such as `model` and `task.teacher`."""

    def __init__(self, trained: Mapping[str, Any], holders: Mapping[str, Any]) -> None:
        """`trained` has the job's modules and optimizers, and `holders` the task and the hooks."""
        self._holders = holders
        self._modules = {n: part for n, part in trained.items() if isinstance(part, nn.Module)}
        self._trained_ids = {
            id(each)
            for module in self._modules.values()
            for each in (*module.modules(), *module.parameters(), *module.buffers())
        }
        self._tracked = {name: _Changes(name, part) for name, part in trained.items()}
        self._tracked |= {path: self._track(path, module) for path, module in self._held().items()}
        self._built = set(self._tracked)
        self._originals: dict[str, tuple[str, str] | None] = {}
        """For a held module that a step has made: the trained module that it is a copy of."""
        self._has_warned = world.current().rank > 0

    def _held(self) -> dict[str, nn.Module]:
        return {
            path: module
            for name, part in self._holders.items()
            for path, module in modules_held_by(name, part, depth=2).items()
            if id(module) not in self._trained_ids and not is_metric(module)
        }

    def _track(self, path: str, module: nn.Module) -> _Changes:
        """Weights that the holder's own `state_dict` has are left to that."""
        holder = self._holder_of(path)[0]
        own = pack(holder.state_dict(), path).tensors if has_methods(holder, "state_dict") else {}
        saved = {t.data_ptr() for t in map(local, own.values()) if t.is_cpu or t.is_cuda}
        tensors = [*module.parameters(), *module.buffers()] if saved else []
        covered = {
            id(t) for t in tensors if t.layout is torch.strided and local(t).data_ptr() in saved
        }
        return _Changes(path, module, self._trained_ids | covered)

    def _holder_of(self, path: str) -> tuple[Any, str]:
        name = max((n for n in self._holders if f"{path}.".startswith(f"{n}.")), key=len)
        return self._holders[name], path[len(name) + 1 :]

    def _original_of(self, path: str, module: nn.Module) -> tuple[str, str] | None:
        def form(each: nn.Module) -> list[Any]:
            return [type(each), *((name, p.shape) for name, p in each.named_parameters())]

        wanted = form(module)
        for name, root in self._modules.items():
            for inner, part in root.named_modules():
                if type(part) is type(module) and form(part) == wanted:
                    return name, inner
        return None

    def state_dict(self) -> dict[str, Any]:
        held = self._held()
        for path, module in held.items():
            if path not in self._tracked or self._tracked[path].root is not module:
                self._tracked[path] = self._track(path, module)
                self._originals[path] = self._original_of(path, module)
                if self._originals[path] or path in self._built:
                    self._tracked[path].forget_start()
        states = {path: each.state_dict() for path, each in self._tracked.items()}
        for path, original in self._originals.items():
            is_attribute = self._holder_of(path)[1].isidentifier()
            if original and is_attribute and path in held and self._tracked[path].weights():
                states[path]["copy_of"] = original
            elif path not in self._built and "weights" in states.pop(path) and path in held:
                self._warn_of_lost_module(path)
        return {path: state for path, state in states.items() if state}

    def _warn_of_lost_module(self, path: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                f"{path} was made during the run, so a resume would lose it. "
                "Make it in the constructor, or have its holder's state_dict return its state."
            )

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for path, state in states.items():
            if "copy_of" in state and any(path.startswith(f"{n}.") for n in self._holders):
                name, inner = self._originals[path] = state["copy_of"]
                module = copy.deepcopy(self._modules[name].get_submodule(inner))
                setattr(*self._holder_of(path), module)
                self._tracked[path] = _Changes(path, module, self._trained_ids)
                self._tracked[path].forget_start()
            if path in self._tracked:
                self._tracked[path].load_state_dict(state)

"""Activation checkpointing that leaves the result as it is.

torch's own runs a forward pass twice, and restores only its own RNGs. BatchNorm would then count a
batch twice, and a layer that keeps state or draws from NumPy would get a wrong gradient. So the
second pass gets copies of the earlier state, and the 1st, 2nd, 4th, ... call compares the outputs.
"""

import copy
import random
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from regkit.debug.hashing import checksums
from regkit.engine.strategies import layers
from regkit.kinds.logged import collecting
from regkit.kinds.selection import Selection, listed
from regkit.registry.errors import UserError
from regkit.registry.names import suggest
from regkit.runtime.seeding import generators_restored, get_states, set_states
from regkit.runtime.torch_private import dispatch
from regkit.runtime.torch_private.dataloader import version_of
from regkit.runtime.torch_private.modules import buffer_table, parameter_table, persistent_buffers
from regkit.weights.shards import is_dtensor, is_sharded, local

_INTERNALS = {name for name in vars(nn.Module()) if not name.startswith(("training", "_forward_"))}
_MOST_COPIED = 2**18
"""A larger tensor that no checkpoint saves is taken for a table, such as a mask."""
_calls = WeakKeyDictionary[nn.Module, int]()
_RNGS = torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState


def chosen_modules(model: nn.Module, choice: bool | str | list[str]) -> list[nn.Module]:
    """Return the outermost modules that `trainer.activation_checkpointing` names."""
    if isinstance(choice, bool):
        return list(layers.repeated_blocks(model)) if choice else []
    found = [each for _, each in Selection(type=choice).modules(model)] if choice else []
    found = list(filter(layers.can_be_called, found))
    inner = {part for each in found for part in each.modules() if part is not each}
    return [each for each in found if each not in inner]


def refuse_unmatched(model: nn.Module, choice: bool | str | list[str]) -> None:
    types = sorted({type(each).__name__ for each in model.modules() if layers.can_be_called(each)})
    for each in [choice] if isinstance(choice, bool) else listed(choice):
        if each and not chosen_modules(model, each):
            cause = f"no module is a {each}. {suggest(str(each), types)}"
            if each is True:
                cause = f"the model has no repeated blocks. Name some of: {', '.join(types)}."
            raise UserError(f"trainer.activation_checkpointing: {cause}")


def recompute(model: nn.Module, modules: list[nn.Module]) -> None:
    if fresh := [each for each in modules if wrapper_of(each) is None]:
        layers.turn_off_kv_cache(model)
    for module in fresh:
        module.forward = _Recomputed(module, module.forward, torch.compiler.disable(_call))


def wrapper_of(module: nn.Module) -> "_Recomputed | None":
    return wrapper if isinstance(wrapper := vars(module).get("forward"), _Recomputed) else None


@dataclass(eq=False)
class _Recomputed:
    module: nn.Module
    forward: Callable[..., Any]
    call: Callable[..., Any]
    """The compiler must not trace the saving of state. `forward` is compiled by itself."""
    compiled: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(self, args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"compiled": None}  # or a copy would call the original's


def _call(wrapper: _Recomputed, args: Any, kwargs: dict[str, Any]) -> Any:
    module, forward = wrapper.module, wrapper.compiled or wrapper.forward
    if not torch.is_grad_enabled() or dispatch.is_in_func_transform():
        return forward(*args, **kwargs)
    is_real = not dispatch.has_modes()  # and no trial, whose tensors may have no values
    _calls[module] = _calls.get(module, 0) + is_real
    is_checked = is_real and _calls[module].bit_count() == 1
    before, inputs = _EarlierState(module), _tensors_in([args, kwargs])
    arguments = [(args, kwargs), _with_own_containers((args, kwargs))]
    samples: list[list[Tensor]] = []

    def run(*_: Any) -> Any:
        given, named = arguments.pop(0) if arguments[1:] else _with_own_containers(arguments[0])
        fixed = _fixed_state(module) if is_checked and samples else []
        result = forward(*given, **named)
        if is_checked:
            samples.append([_some_values(each) for each in _tensors_in(result)])
            _refuse_other_result(module, samples[0], samples[-1], fixed)
        return result

    versions = list(map(version_of, inputs))
    with set_checkpoint_early_stop(not is_checked):
        # torch finds the device, whose RNG it restores, in the inputs.
        contexts = nullcontext(), before
        result = checkpoint(run, *inputs, use_reentrant=False, context_fn=lambda: contexts)
    if versions != list(map(version_of, inputs)):
        raise _refusal(module, "it changes its input in place")
    return result


def _tensors_in(value: Any) -> list[Tensor]:
    return [each for each in dispatch.tree_leaves(value) if isinstance(each, Tensor)]


def _with_own_containers(value: Any) -> Any:
    """Copy the containers, since the caller may add to one afterwards, as a DenseNet does."""
    if type(value) in (list, tuple):
        return type(value)(map(_with_own_containers, value))
    if type(value) is dict:
        return {name: _with_own_containers(each) for name, each in value.items()}
    return value


def _some_values(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided or tensor.is_nested or not tensor.is_floating_point():
        return torch.zeros(0)
    flat = local(tensor.detach()).flatten()
    return flat[:: len(flat) // 4096 | 1].clone()


def _fixed_state(root: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Return the checksums of the tensors of which a second pass gets no copy."""
    held = (each for module in root.modules() for each in vars(module).values())
    tensors = [*root.parameters(), *(each for each in (*root.buffers(), *held) if _is_large(each))]
    whole = (each for each in tensors if not is_sharded(each) and each.layout is torch.strided)
    return [(e, checksums(e)) for e in whole if e.untyped_storage().size() and not e.requires_grad]


def _refuse_other_result(
    module: nn.Module, first: list[Tensor], again: list[Tensor], fixed: list[tuple[Tensor, Tensor]]
) -> None:
    def is_same(one: Tensor, other: Tensor) -> bool:
        if one.shape != other.shape:
            return False
        tolerance = max(1e-5, 2 * torch.finfo(one.dtype).eps)  # for kernels that do not repeat
        one, other = (each.double().nan_to_num(0, 0, 0) for each in (one.cpu(), other.cpu()))
        return bool((one - other).norm() <= tolerance * one.norm())

    if len(first) != len(again) or not all(map(is_same, first, again)):
        raise _refusal(module, "a second forward pass gives another output, so it has other state")
    if not all(checksums(tensor).equal(before) for tensor, before in fixed):
        raise _refusal(module, "it changes a frozen parameter or a large tensor in each pass")


def _refusal(module: nn.Module, cause: str) -> UserError:
    return UserError(
        f"{type(module).__name__} cannot be recomputed, since {cause}. Give "
        "trainer.activation_checkpointing other module classes, or keep that state in a buffer."
    )


class _EarlierState:
    """Gives a module, inside the block, copies of the state that it had when this was made.

    It may be entered again, as each backward pass through one graph does.
    """

    def __init__(self, root: nn.Module) -> None:
        self._rngs = get_states()
        self._states = {each: _state_of(each) for each in root.modules()}

    def __enter__(self) -> None:
        self._undo = ExitStack()
        self._undo.enter_context(collecting())
        self._undo.enter_context(generators_restored())
        set_states({name: self._rngs[name] for name in ("python", "numpy")})
        for module, (attributes, buffers, parameters) in self._states.items():
            self._undo.enter_context(_replaced(vars(module), attributes, _INTERNALS))
            self._undo.enter_context(_replaced(buffer_table(module), buffers, ()))
            # `functional_call` swaps them for one call. What FSDP swaps is left to it.
            table = parameter_table(module)
            if any(
                table.get(n) is not p and not is_dtensor(table.get(n))
                for n, p in parameters.items()
            ):
                self._undo.enter_context(_replaced(table, parameters, list(table)))
            self._states[module] = _state_of(module)

    def __exit__(self, *_: Any) -> None:
        self._undo.close()


def _state_of(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """Copy its attributes with its forward hooks, its buffers, and the table of its parameters."""
    attributes = {name: _copied(e) for name, e in vars(module).items() if name not in _INTERNALS}
    saved = {name: each.clone() for name, each in persistent_buffers(module)}
    buffers = {n: saved[n] if n in saved else _copied(e) for n, e in buffer_table(module).items()}
    return (
        attributes,
        buffers,
        {n: e for n, e in parameter_table(module).items() if not is_dtensor(e)},
    )


def _is_large(value: Any) -> bool:
    return type(value) is Tensor and value.numel() > _MOST_COPIED


def _copied(value: Any) -> Any:
    if isinstance(value, list | dict | set | deque):
        return copy.copy(value)
    if type(value) is Tensor and not (value.requires_grad or _is_large(value)):
        return value.clone()
    return copy.deepcopy(value) if isinstance(value, _RNGS) else value


@contextmanager
def _replaced(table: dict[str, Any], new: dict[str, Any], kept: Collection[str]) -> Iterator[None]:
    def put(values: dict[str, Any]) -> None:
        for name in table.keys() - kept - values.keys():
            del table[name]
        table.update(values)

    now = dict(table)
    put(new)
    try:
        yield
    finally:
        put(now)

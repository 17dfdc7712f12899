"""Activation checkpointing that leaves the result as it is.

torch's own runs a forward pass twice, and restores only its own RNGs. BatchNorm would then count a
batch twice, and a layer that keeps state or draws from NumPy would get a wrong gradient.
"""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from regkit.engine.strategies import layers
from regkit.kinds.logged import collecting
from regkit.kinds.selection import Selection, listed
from regkit.registry.errors import UserError
from regkit.registry.names import suggest
from regkit.runtime.seeding import generators_restored, get_states, set_states
from regkit.runtime.torch_private.modules import buffer_table, persistent_buffers

_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}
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

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.forward(*args, **kwargs)
        return self.call(self, args, kwargs)


def _call(wrapper: _Recomputed, args: Any, kwargs: dict[str, Any]) -> Any:
    before = _AsBefore(wrapper.module)
    return checkpoint(
        lambda *_: wrapper.forward(*args, **kwargs),
        *args,
        *kwargs.values(),  # torch finds the device, whose RNG it restores, in these
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), before),
    )


class _AsBefore:
    """Inside, a module has copies of the state that it had when this was made.

    It may be entered again, as each backward pass through one graph does.
    """

    def __init__(self, root: nn.Module) -> None:
        self._rngs = get_states()
        self._attributes = {each: _attributes_of(each) for each in root.modules()}
        self._buffers = {each: _buffers_of(each) for each in self._attributes if buffer_table(each)}

    def __enter__(self) -> None:
        self._undo = ExitStack()
        self._undo.enter_context(collecting())
        self._undo.enter_context(generators_restored())
        set_states({name: self._rngs[name] for name in ("python", "numpy")})
        for module, attributes in self._attributes.items():
            self._undo.enter_context(_replaced(vars(module), attributes, _TORCHS_OWN))
            self._attributes[module] = _attributes_of(module)
        for module, buffers in self._buffers.items():
            self._undo.enter_context(_replaced(buffer_table(module), buffers, frozenset()))
            self._buffers[module] = _buffers_of(module)

    def __exit__(self, *_: Any) -> None:
        self._undo.close()


def _attributes_of(module: nn.Module) -> dict[str, Any]:
    return {name: _copied(value) for name, value in vars(module).items() if name not in _TORCHS_OWN}


def _buffers_of(module: nn.Module) -> dict[str, Any]:
    """A buffer that is not persistent is taken for a table, such as a mask, and is not copied."""
    return buffer_table(module) | {name: each.clone() for name, each in persistent_buffers(module)}


def _copied(value: Any) -> Any:
    if type(value) in (list, dict, set):
        return value.copy()
    return copy.deepcopy(value) if isinstance(value, _RNGS) else value


@contextmanager
def _replaced(table: dict[str, Any], new: dict[str, Any], kept: frozenset[str]) -> Iterator[None]:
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

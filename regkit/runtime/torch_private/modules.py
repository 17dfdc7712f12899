"""`nn.Module`'s tables, and what its methods and `nn.init` call."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from regkit.runtime.patching import patched

PARSE_TO = torch._C._nn._parse_to
"""The function that `Module.to` passes its arguments to."""
BatchNorm = nn.modules.batchnorm._BatchNorm
"""The base of all of them."""


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In a few kernels on a GPU."""
    torch._foreach_copy_(targets, sources)


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Assigning here runs no registration hook and no check."""
    return module._parameters


def has_buffers(module: nn.Module) -> bool:
    """Also if they are still None."""
    return bool(module._buffers)


def persistent_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    """The module's own, without making a state dict."""
    own = module.named_buffers(recurse=False)
    return [(name, each) for name, each in own if name not in module._non_persistent_buffers_set]


def wrapping_trunc_normal(wrap: Callable[..., Any]) -> AbstractContextManager[None]:
    """Inside, `trunc_normal_` under any imported name calls `wrap(original, tensor, ...)`."""
    original = nn.init._no_grad_trunc_normal_
    return patched(nn.init, "_no_grad_trunc_normal_", lambda *a, **k: wrap(original, *a, **k))


def registered_members(module: nn.Module) -> dict[str, Any]:
    """Return its own submodules, parameters and buffers, with those that are None or repeated."""
    return {**module._modules, **module._parameters, **module._buffers}


def member_tables(module: nn.Module) -> list[dict[str, Any]]:
    """Return the live tables of its submodules and of its parameters."""
    return [module._modules, module._parameters]


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def buffer_persistence(module: nn.Module) -> dict[str, bool]:
    return {name: name not in module._non_persistent_buffers_set for name in module._buffers}


def loads_in_its_own_way(module: nn.Module) -> bool:
    """Return whether it may resize a buffer as it loads it, as a quantization observer does."""
    own = type(module)._load_from_state_dict
    return own not in (nn.Module._load_from_state_dict, BatchNorm._load_from_state_dict)


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Return the live tables of the torch hooks on a module and on its own parameters."""
    tables: list[Any] = [module._forward_pre_hooks, module._forward_hooks]
    tables += [module._backward_pre_hooks, module._backward_hooks]
    for parameter in module._parameters.values():
        if parameter is not None:
            tables += [parameter._backward_hooks, parameter._post_accumulate_grad_hooks]
    return [table for table in tables if table]


def hook_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the attributes in which torch keeps the module's hooks and their options."""
    return {
        name: value
        for name, value in vars(module).items()
        if name.startswith(("_forward_", "_backward_")) and isinstance(value, dict) and value
    }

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


def count_hooks(module: nn.Module) -> int:
    """On the module and on its own parameters."""
    tables = [module._forward_hooks, module._forward_pre_hooks, module._backward_hooks]
    tables += [each._backward_hooks or {} for each in module.parameters(recurse=False)]
    return sum(map(len, tables))


def registered_members(module: nn.Module) -> dict[str, Any]:
    """Return its own submodules, parameters and buffers, with those that are None or repeated."""
    return {**module._modules, **module._parameters, **module._buffers}

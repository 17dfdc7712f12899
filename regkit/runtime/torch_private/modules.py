"""`nn.Module`'s tables, and what its methods and `nn.init` call."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from regkit.runtime.patching import patched

_ACCUMULATED = "register_post_accumulate_grad_hook"
COMPILERS = ("torch._dynamo", "torch._inductor", "torch.fx", "torch.jit")
"""The packages whose wrappers and modules hold generated code."""
PARSE_TO = torch._C._nn._parse_to
"""The function that `Module.to` passes its arguments to."""
BatchNorm = nn.modules.batchnorm._BatchNorm
"""The base class of all batch norm layers."""


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target, in a few kernels on a GPU."""
    torch._foreach_copy_(targets, sources)


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return the live table of parameters. Assigning to it runs no hook and no check."""
    return module._parameters


def has_buffers(module: nn.Module) -> bool:
    """Return whether the module has buffers of its own, even ones that are still None."""
    return bool(module._buffers)


def persistent_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Return the module's own persistent buffers, without making a state dict."""
    own = module.named_buffers(recurse=False)
    return [(name, each) for name, each in own if name not in module._non_persistent_buffers_set]


def wrapping_trunc_normal(wrap: Callable[..., Any]) -> AbstractContextManager[None]:
    """Make `trunc_normal_`, under any imported name, call `wrap(original, tensor, ...)`."""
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


@dataclass
class RegisteredHook:
    table: dict[int, Any]
    key: int
    options: dict[str, Any]
    """What `register_like` needs to put it in the same place."""

    @property
    def function(self) -> Any:
        return self.table.get(self.key)


def registered_hooks(module: Any) -> Iterator[RegisteredHook]:
    """Yield the torch hooks on a module and on its own parameters, or on an optimizer's step."""
    if not isinstance(module, nn.Module):
        for when in ("pre", "post"):
            table = vars(module).get(f"_optimizer_step_{when}_hooks", {})
            how: dict[str, Any] = {"on": None, "method": f"register_step_{when}_hook", "with": {}}
            yield from (RegisteredHook(table, key, how) for key in list(table))
        return
    backward = "full_backward" if module._is_full_backward_hook else "backward"
    tables: list[tuple[str | None, str, Any]] = [
        (None, "register_forward_pre_hook", module._forward_pre_hooks),
        (None, "register_forward_hook", module._forward_hooks),
        (None, "register_full_backward_pre_hook", module._backward_pre_hooks),
        (None, f"register_{backward}_hook", module._backward_hooks),
    ]
    for name, each in module._parameters.items():
        if each is not None and (each._backward_hooks or each._post_accumulate_grad_hooks):
            tables.append((name, "register_hook", each._backward_hooks))
            tables.append((name, _ACCUMULATED, each._post_accumulate_grad_hooks))
    for parameter, method, table in tables:
        for key in list(table or ()):
            keywords = {
                "with_kwargs": key in module._forward_pre_hooks_with_kwargs
                or key in module._forward_hooks_with_kwargs,
                "always_call": key in module._forward_hooks_always_called,
                "prepend": parameter is None and key > min(table) and key == next(iter(table)),
            }
            options = {name: True for name, is_set in keywords.items() if is_set}
            yield RegisteredHook(table, key, {"on": parameter, "method": method, "with": options})


def register_like(module: Any, function: Any, options: dict[str, Any]) -> Any:
    owner: Any = module if options["on"] is None else getattr(module, options["on"])
    if options["on"] is None:
        return getattr(owner, options["method"])(function, **options["with"])
    was_trained = owner.requires_grad  # a frozen parameter keeps its hooks, and takes no new one
    handle = getattr(owner.requires_grad_(), options["method"])(function)
    owner.requires_grad_(was_trained)
    return handle


def hook_attributes(module: nn.Module) -> dict[str, Any]:
    """Return the attributes in which torch keeps the module's hooks and their options."""
    return {
        name: value
        for name, value in vars(module).items()
        if name.startswith(("_forward_", "_backward_")) and isinstance(value, dict) and value
    }


def is_compiled(module: nn.Module) -> bool:
    return getattr(module, "_compiled_call_impl", None) is not None or hasattr(module, "_orig_mod")

"""What compiled blocks, activation checkpointing and `sync_batchnorm` look for in a model."""

import inspect
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from regkit.registry.errors import UserError
from regkit.runtime.torch_private.modules import BatchNorm

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def can_be_called(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield containers' outermost members that have layers inside and a sibling of their class."""
    counts = Counter(map(type, module.children()))
    for child in module.children():
        is_repeated = isinstance(module, CONTAINERS) and counts[type(child)] > 1
        if is_repeated and can_be_called(child) and next(child.children(), None) is not None:
            yield child
        else:
            yield from repeated_blocks(child)


def turn_off_kv_cache(model: nn.Module) -> None:
    """Turn off the key-value cache, unless a call asks for it, as `generate` does.

    transformers fills it by default. Each block would then compile anew, and add to it again when
    it is recomputed.
    """

    def without_cache(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        asks = any(kwargs.get(name) is not None for name in ("use_cache", "past_key_values"))
        return None if asks or len(args) > 1 else (args, kwargs | {"use_cache": False})

    for each in model.modules():
        is_whole = hasattr(each, "can_generate") and getattr(each.config, "use_cache", False)
        if is_whole and "use_cache" in inspect.signature(each.forward).parameters:
            each.register_forward_pre_hook(without_cache, with_kwargs=True)


def synchronize_batch_norm(model: nn.Module) -> None:
    """Turn each BatchNorm into a SyncBatchNorm in place.

    torch's converter makes new layers, without the old ones' hooks and attributes.
    """
    for name, layer in model.named_modules():
        if isinstance(layer, BatchNorm) and not isinstance(layer, nn.SyncBatchNorm):
            if type(layer).forward is not BatchNorm.forward:
                raise UserError(
                    f"trainer.sync_batchnorm would drop the forward method of {name}, a "
                    f"{type(layer).__name__}. Convert it in an init scheme, with its library's "
                    "own function."
                )
            layer.__class__ = nn.SyncBatchNorm
            vars(layer)["process_group"] = None

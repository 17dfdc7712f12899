"""A module's weights as a plain safetensors file, under the bare module's own names."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from regkit.registry.errors import UserError
from regkit.runtime.torch_private.modules import loads_in_its_own_way
from regkit.weights import adapters, shards
from regkit.weights.packing import Packed, pack


def _bare(name: str) -> str:
    return name.replace("_orig_mod.", "")


def _fits_safetensors(value: Any) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout is torch.strided
    return is_dense and value.dtype != torch.complex128 and not value.is_quantized


def _fingerprint(frozen: dict[str, Any]) -> str:
    """Hash the weights in name order, since peft's `target_parameters` reorder them in forward."""
    return adapters.sampled_fingerprint({name: frozen[name] for name in sorted(frozen, key=_bare)})


def pack_weights(module: nn.Module) -> Packed:
    """Pack a module's weights, with a tied one under each name, as `load_state_dict` needs."""
    state = {_bare(name): value for name, value in module.state_dict(keep_vars=True).items()}
    if adapters.has_adapters(module):
        frozen = adapters.frozen_of(module)
        state = {name: value for name, value in state.items() if name not in frozen}
        state[adapters.FROZEN] = _fingerprint(frozen)
    others = {name: value for name, value in state.items() if not _fits_safetensors(value)}
    packed = pack(others or None, "model")
    packed.tensors |= {
        name: value if shards.is_sharded(value) else value.detach()
        for name, value in state.items()
        if name not in others
    }
    packed.replicated = {name for name, each in state.items() if isinstance(each, nn.Parameter)}
    return packed


def load_weights(module: nn.Module, file: Path) -> nn.Module:
    """Load a file's weights and return their module: the bare one, if the file has no adapters."""
    like = shards.first_dtensor([module])
    copies, views = (Packed.read(file, views, like) for views in (False, True))
    # A parameter is copied into. A module may keep anything else just as it gets it.
    parameters = {_bare(name) for name, _ in module.named_parameters(remove_duplicate=False)}
    saved = {
        name: (views if name in parameters else copies).tensors[name]
        for name in copies.tensors
        if not name.startswith("#")
    }
    saved |= copies.unpack() or {}
    if adapters.FROZEN in saved and adapters.has_adapters(module):
        named = module.named_parameters(remove_duplicate=False)
        base = {name: parameter for name, parameter in named if name not in saved}
        in_own_order = adapters.sampled_fingerprint(base)  # as version 0.2 has stored it
        if saved.pop(adapters.FROZEN) not in (_fingerprint(base), in_own_order):
            raise UserError(f"{file} holds adapters for other base weights than the model has now.")
        vars(module)["_trained_names"] = set(saved)
        saved |= base
    elif adapters.FROZEN in saved:
        raise UserError(f"{file} holds adapters only. Build the model with the same lora.")
    elif like is not None and adapters.has_adapters(module):
        raise UserError(f"{file} has no adapters. Under FSDP, build the model without lora for it.")
    else:
        module = adapters.without_adapters(module, merge=False)
    load_state(module, saved, str(file))
    return module


def load_state(module: nn.Module, saved: dict[str, Any], source: str) -> None:
    state = module.state_dict(keep_vars=True)
    sharded = {name: value for name, value in state.items() if shards.is_sharded(value)}
    names = {_bare(name): name for name in state}
    saved = {_bare(name): value for name, value in saved.items()}
    resizable = {
        _bare(f"{path}.{name}").lstrip(".")
        for path, part in module.named_modules()
        if loads_in_its_own_way(part)
        for name, _ in part.named_buffers(recurse=False)
    }
    problems = [f"{name} is missing from it" for name in names if name not in saved]
    problems += [f"{name} is not in the model" for name in saved if name not in names]
    for name in filter(saved.__contains__, names):
        own, theirs = state[names[name]], saved[name]
        has_shape = isinstance(own, Tensor) and not nn.parameter.is_lazy(own)
        if has_shape and shards.shape_of(own) != theirs.shape and name not in resizable:
            problems.append(
                f"{name} is {list(theirs.shape)} there and {list(shards.shape_of(own))} here"
            )
        state[names[name]] = theirs  # in place, to keep the state dict's version metadata
    if problems:
        more = f"\n  and {len(problems) - 8} more" if len(problems) > 8 else ""
        raise UserError("\n  ".join([f"{source} does not fit this model:", *problems[:8]]) + more)
    for name, own in sharded.items():
        shards.assign(own, state.pop(name))
    module.load_state_dict(state, strict=not sharded)


def saved_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the persistent buffers. The others are caches, whose size may differ between ranks."""
    saved = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers() if name in saved}

"""A model that peft has wrapped: its checkpoints hold the adapters, and its export has none."""

import copy
import hashlib
import math
import sys
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from regkit.runtime import collectives
from regkit.runtime.torch_private.modules import parameter_table
from regkit.weights import shards

FROZEN = "(frozen weights)"
"""In a file of adapters, the fingerprint of what they were trained on."""
BASE_DTYPE = "frozen_weights_dtype"
"""An attribute of a model that was built in half precision only because it will be frozen."""
_skeletons: weakref.WeakKeyDictionary[nn.Module, nn.Module] = weakref.WeakKeyDictionary()


def has_adapters(model: Any) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def load_adapters(model: nn.Module, folder: Path) -> None:
    """Load a folder in peft's format into a model that has the same adapters."""
    peft = sys.modules["peft"]
    peft.set_peft_model_state_dict(model, peft.load_peft_weights(str(folder), device="cpu"))


def frozen_of(model: nn.Module) -> dict[str, Tensor]:
    """What is built again, and not stored. Anything that has been trained is stored for good."""
    named = dict(model.named_parameters(remove_duplicate=False))
    trained = vars(model).setdefault("_trained_names", set())
    trained.update(name for name, parameter in named.items() if parameter.requires_grad)
    return {name: parameter for name, parameter in named.items() if name not in trained}


def sampled_fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Enough to tell another base model, at no cost to speak of. Shards need all ranks."""
    starts = [_own_start(each) for each in tensors.values()]
    if like := [each for each in tensors.values() if shards.is_dtensor(each)][:1]:
        of_ranks = collectives.gather(starts)[: like[0].device_mesh.size(-1)]  # type: ignore[attr-defined]
        starts = list(map(b"".join, zip(*of_ranks, strict=True)))
    return hashlib.sha256(b"".join(starts)).hexdigest()


def _own_start(tensor: Tensor) -> bytes:
    """What this rank has of the first 256 elements."""
    rows_before = shards.own_rows(tensor, len(tensor)).start if shards.is_dtensor(tensor) else 0
    count = max(0, 256 - rows_before * math.prod(tensor.shape[1:]))
    return shards.local(tensor.detach()).flatten()[:count].cpu().float().numpy().tobytes()


def keep_skeleton(model: nn.Module) -> None:
    """Before FSDP takes over the model, after which it cannot be copied."""
    if has_adapters(model):
        _skeletons[model] = _twin(
            model, lambda parameter: torch.empty_like(parameter, device="meta")
        )


def _twin(model: nn.Module, data_for: Callable[[Tensor], Tensor]) -> Any:
    twins: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    twins |= {id(p): nn.Parameter(data_for(p), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, twins)


def without_adapters(model: Any, merge: bool | None = None) -> Any:
    """The bare module. It shares what merging does not change, and leaves `model` as it is.

    Of a sharded model it has the sharded weights, and cannot be called. All ranks take part.
    """
    if not has_adapters(model):
        return model
    dtype = vars(model.get_base_model()).get(BASE_DTYPE)  # or it would run only in autocast
    cast = {p for name, p in model.named_parameters() if dtype and ".modules_to_save." in name}
    merges = vars(model).get("merges_on_export", True) if merge is None else merge
    adapted = {p for name, p in model.named_parameters() if merges and ".base_layer." in name}

    def data_for(parameter: Tensor) -> Tensor:
        data = parameter.detach().to(dtype) if parameter in cast else parameter.detach()
        return data.clone() if parameter in adapted else data  # peft merges in place

    if model not in _skeletons:
        twin = _twin(model, data_for)
        return twin.merge_and_unload(safe_merge=True) if merges else twin.unload()
    weights = dict(model.named_parameters(remove_duplicate=False))
    live: dict[Tensor, Tensor] = {
        p: weights[name] for name, p in _skeletons[model].named_parameters()
    }
    twin = _twin(_skeletons[model], lambda parameter: data_for(live[parameter]))
    for name, buffer in model.named_buffers(remove_duplicate=False):
        owner, _, attribute = name.rpartition(".")
        setattr(twin.get_submodule(owner), attribute, buffer)
    if not merges:
        return twin.unload()
    for name, layer in list(twin.named_modules()):
        if isinstance(layer, sys.modules["peft"].tuners.tuners_utils.BaseTunerLayer):
            _merge_sharded(layer)
            twin.set_submodule(name, layer.get_base_layer())
    return twin.merge_and_unload()  # which is left with the modules that are trained in full


def _merge_sharded(layer: Any) -> None:
    """One layer is whole at a time."""
    places = [
        (parameter_table(owner), name, parameter)
        for owner in layer.modules()
        for name, parameter in owner.named_parameters(recurse=False)
    ]
    for table, name, parameter in places:
        table[name] = nn.Parameter(shards.whole(parameter), requires_grad=False)
    layer.merge(safe_merge=True)
    for table, name, parameter in places:
        table[name] = nn.Parameter(shards.cut_like(parameter, table[name].data), False)

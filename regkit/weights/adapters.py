"""A model that peft has wrapped: its checkpoints hold the adapters, and its export has none."""

import copy
import hashlib
import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

FROZEN = "(frozen weights)"
"""In a file of adapters, the fingerprint of what they were trained on."""
BASE_DTYPE = "frozen_weights_dtype"
"""An attribute of a model that was built in half precision only because it will be frozen."""


def has_adapters(model: Any) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def frozen_of(model: nn.Module) -> dict[str, Tensor]:
    """What is built again, and not stored. Anything that has been trained is stored for good."""
    named = dict(model.named_parameters(remove_duplicate=False))
    trained = vars(model).setdefault("_trained_names", set())
    trained.update(name for name, parameter in named.items() if parameter.requires_grad)
    return {name: parameter for name, parameter in named.items() if name not in trained}


def sampled_fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Enough to tell another base model, at no cost to speak of."""
    starts = (each.detach().flatten()[:256].cpu().float().numpy() for each in tensors.values())
    return hashlib.sha256(b"".join(start.tobytes() for start in starts)).hexdigest()


def without_adapters(model: Any, merge: bool | None = None) -> Any:
    """The bare module. It shares what merging does not change, and leaves `model` as it is."""
    if not has_adapters(model):
        return model
    twins: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    twins |= {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()}
    if dtype := vars(model.get_base_model()).get(BASE_DTYPE):  # or it would run only in autocast
        named = model.named_parameters()
        whole = [p for name, p in named if ".modules_to_save." in name]
        twins |= {id(p): nn.Parameter(p.detach().to(dtype), p.requires_grad) for p in whole}
    twin = copy.deepcopy(model, twins)
    if vars(model).get("merges_on_export", True) if merge is None else merge:
        return twin.merge_and_unload(safe_merge=True)  # which writes to clones
    return twin.unload()

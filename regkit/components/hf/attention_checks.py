"""Checks, by changing tokens, that a language model attends only to the tokens that it may."""

import weakref
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from regkit import UserError
from regkit.components.hf.packed_rows import as_model_needs, is_packed, uses_flash_attention
from regkit.components.tasks import logits_of, taken_by

_isolating: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_causal: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def check_isolation(model: nn.Module, batch: Mapping[str, Any]) -> None:
    """Check, once per model, that changing one document does not change the next one's logits.

    Some models, such as Bloom, ignore the boundaries between documents.
    """
    # Fake tensors have no values to compare.
    if not is_packed(batch) or model in _isolating or type(batch["input_ids"]) is not Tensor:
        return
    device = batch["input_ids"].device
    positions, results = torch.tensor([[*range(8), *range(8)]] * 2, device=device), []
    for first in (1, 2) if taken_by(model, {"position_ids": positions}) else ():
        tokens = torch.tensor([[first] * 8 + [*range(3, 11)]] * 2, device=device)
        inputs = {"input_ids": tokens, "position_ids": positions, "use_cache": False}
        results.append(_logits(model, as_model_needs(model, inputs)).view(2, 16, -1)[:, 8:])
    if not results or _differ(model, results[0], results[1]):
        raise UserError(
            f"{type(model).__name__} lets the documents of a packed row attend to each other. Set "
            "the dataset's packing=false, and data.sampler=bucketed to save padding."
        )
    _isolating.add(model)


def check_causality(model: nn.Module, batch: Any) -> None:
    """Check, once per transformers model, that later tokens do not change earlier logits."""
    if model in _causal or getattr(model, "main_input_name", None) != "input_ids":
        return
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else batch
    if type(tokens := tokens[0] if isinstance(tokens, tuple | list) else tokens) is not Tensor:
        return
    inputs = ({"input_ids": torch.tensor([[2, 3, n, n]], device=tokens.device)} for n in (2, 3))
    one, other = (_logits(model, each)[:, :2] for each in inputs)
    if _differ(model, one, other):
        raise UserError(
            f"{type(model).__name__} sees the tokens that it should predict, so it would learn to "
            "copy them. Give an encoder model.config.is_decoder=true, or train it with "
            "model.auto=masked-lm task=hf."
        )
    _causal.add(model)


def _logits(model: nn.Module, inputs: Mapping[str, Any]) -> Tensor:
    """Return the logits, with the same dropout on each call and the step's RNG state unchanged."""
    options = {name: each for name, each in inputs.items() if name == "position_ids"}
    options |= {"use_cache": False} if hasattr(model, "config") and is_packed(inputs) else {}
    device = inputs["input_ids"].device
    # A fresh model's leak is so small that half precision may round it away.
    is_float32 = all(each.dtype is torch.float32 for each in model.parameters())
    is_exact = is_float32 and not uses_flash_attention(model)
    with (
        torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type),
        torch.compiler.set_stance("force_eager"),
        torch.autocast(device.type, enabled=False) if is_exact else nullcontext(),
        torch.no_grad(),
    ):
        return logits_of(model(inputs["input_ids"], **options))


def _differ(model: nn.Module, one: Tensor, other: Tensor) -> bool:
    """Return whether two sets of logits differ by more than rounding explains.

    Only in a mixture of experts does the rounding depend on the other tokens.
    """
    has_experts = any("expert" in name for name, _ in model.named_parameters())
    rounding = 4 * torch.finfo(one.dtype).eps if has_experts else 0
    return bool((one - other).abs().max() > max(rounding, 1e-5) * one.abs().max())

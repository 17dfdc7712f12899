"""A model that peft has wrapped: its checkpoints hold the adapters, and its export has none."""

import copy
import functools
import hashlib
import json
import math
import re
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from regkit.runtime import collectives
from regkit.runtime.patching import patched
from regkit.runtime.torch_private.modules import parameter_table
from regkit.weights import shards
from regkit.weights.reading import read_shapes

FROZEN = "(frozen weights)"
"""In a file of adapters, the fingerprint of what they were trained on."""
BASE_DTYPE = "frozen_weights_dtype"
"""An attribute of a model that was built in half precision only because it will be frozen."""
_skeletons: weakref.WeakKeyDictionary[nn.Module, nn.Module] = weakref.WeakKeyDictionary()
_first_adapters: weakref.WeakKeyDictionary[nn.Module, dict[str, Tensor]] = (
    weakref.WeakKeyDictionary()
)
_SAVED_WHOLE = re.compile(r"base_model\.model\.(.*)\.modules_to_save\.default\.")


@dataclass
class Origin:
    """Says how a model differs from its source."""

    new: Collection[str] = ()
    """The names of the parameters that were not loaded."""
    added_tokens: range = range(0)
    """The tokenizer's last tokens, which the source has not been trained on."""
    has_grown: bool = False
    """Whether the embeddings were resized, for lack of spare rows for the added tokens."""
    has_source: bool = False


class Extras(NamedTuple):
    """What `lora` saves beside the adapters without being asked."""

    modules: list[str]
    tokens: int
    """How many added tokens have their rows trained."""


_origins: weakref.WeakKeyDictionary[nn.Module, Origin] = weakref.WeakKeyDictionary()
_stored: list[Extras | None] = [Extras([], 0)]


def origin_of(model: nn.Module) -> Origin:
    return _origins.setdefault(model, Origin())


def record_source(model: nn.Module, not_loaded: set[str], name: str | None = None) -> None:
    """Record which parameters no source has loaded.

    `name` is what peft is to call the base, where that is no longer the model's `source`.
    """
    origin = origin_of(model)
    origin.new = not_loaded & set(origin.new) if origin.has_source else not_loaded
    origin.has_source = True
    if name is not None and "name_or_path" in vars(model):
        vars(model)["name_or_path"] = name


@contextmanager
def as_stored_in(file: Path | None) -> Iterator[None]:
    """Wrap the building of a run's model, which has to fit this checkpoint or export, if any."""
    _stored.append(_stored_extras(file) if file else None)
    try:
        yield
    finally:
        _stored.pop()


def extras_for(needed: Extras) -> Extras:
    return _stored[-1] or needed


def _stored_extras(file: Path) -> Extras:
    if (beside := file.parent / "adapter/adapter_config.json").exists():
        config = json.loads(beside.read_bytes())
        rows = config.get("trainable_token_indices") or ()
        rows = next(iter(rows.values())) if isinstance(rows, dict) else rows
        return Extras(config["modules_to_save"] or [], len(rows))
    shapes = read_shapes(file, None)
    modules = {found[1] for found in map(_SAVED_WHOLE.match, shapes) if found}
    counts = (shape[0] for name, shape in shapes.items() if ".trainable_tokens_delta" in name)
    return Extras(sorted(modules), next(counts, 0))


def has_adapters(model: Any) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def load_adapters(model: nn.Module, folder: Path) -> None:
    """Load a folder in peft's format into a model that has the same adapters."""
    peft = sys.modules["peft"]
    saved = peft.load_peft_weights(str(folder), device="cpu")
    for name in saved if _first_adapters.get(model) else ():  # which were saved at twice the rank
        if found := re.search(r"\.lora_([AB])\.", name):
            saved[name] = saved[name].chunk(2, "AB".index(found[1]))[0]
    peft.set_peft_model_state_dict(model, saved)


def record_initial_adapters(model: nn.Module) -> None:
    """Record the initial adapters, for an init that has subtracted them from the base's weights."""
    matrices = ((n, p) for n, p in model.named_parameters() if re.search(r"\.lora_[AB]\.", n))
    _first_adapters[model] = {name: each.detach().to("cpu", copy=True) for name, each in matrices}


def save_adapters(model: Any, folder: Path, state: dict[str, Tensor]) -> None:
    """Write peft's format, for the base as its source has it. `state` has whole tensors."""
    config = model.active_peft_config
    if first := _first_adapters.get(model):
        # The update is BA less what it was at first, which is an adapter of twice the rank.
        for name, start in first.items():
            is_down, start = ".lora_A." in name, start.to(state[name])
            state[name] = torch.cat([state[name], start if is_down else -start], int(not is_down))
        factor = 2**0.5 if config.use_rslora else 2
        config = replace(
            config,
            init_lora_weights=True,
            r=2 * config.r,
            lora_alpha=factor * config.lora_alpha,
            rank_pattern={name: 2 * each for name, each in config.rank_pattern.items()},
            alpha_pattern={name: factor * each for name, each in config.alpha_pattern.items()},
        )
    with patched(model.base_model, "peft_config", {"default": config}):
        # "auto" would ask the model hub whether the embeddings have been resized.
        has_embeddings = bool(grown_layers(model))
        model.save_pretrained(folder, save_embedding_layers=has_embeddings, state_dict=state)


def grown_layers(model: Any) -> list[nn.Module]:
    """Return the embeddings to save whole, if they have new rows or biases that stay frozen."""
    if not origin_of(bare := model.get_base_model()).has_grown:
        return []
    layers = list(filter(None, (bare.get_input_embeddings(), bare.get_output_embeddings())))
    names = [name for each in layers for name, _ in each.named_parameters()]
    has_frozen = any("lora_" in name or name.endswith("base_layer.bias") for name in names)
    return layers if has_frozen else []


def left_out_of_adapters(model: Any) -> set[str]:
    kept = {parameter for each in grown_layers(model) for parameter in each.parameters()}
    return {
        n for n, p in frozen_of(model).items() if p not in kept and ".modules_to_save." not in n
    }


def frozen_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters that a resume rebuilds. One that was ever trained is always stored."""
    named = dict(model.named_parameters(remove_duplicate=False))
    trained = vars(model).setdefault("_trained_names", set())
    trained.update(name for name, parameter in named.items() if parameter.requires_grad)
    return {name: parameter for name, parameter in named.items() if name not in trained}


def sampled_fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Hash the start of each tensor, a cheap test for another base model. Shards need all ranks."""
    starts = [_own_start(each) for each in tensors.values()]
    if like := [each for each in tensors.values() if shards.is_dtensor(each)][:1]:
        of_ranks = collectives.gather(starts)[: like[0].device_mesh.size(-1)]  # type: ignore[attr-defined]
        starts = list(map(b"".join, zip(*of_ranks, strict=True)))
    return hashlib.sha256(b"".join(starts)).hexdigest()


def _own_start(tensor: Tensor) -> bytes:
    """Return this rank's share of the first 256 elements, as bytes."""
    rows_before = shards.own_rows(tensor, len(tensor)).start if shards.is_dtensor(tensor) else 0
    count = max(0, 256 - rows_before * math.prod(tensor.shape[1:]))
    return shards.local(tensor.detach()).flatten()[:count].cpu().float().numpy().tobytes()


def keep_meta_copy(model: nn.Module) -> None:
    """Keep a meta copy of a peft model. Call this before FSDP, after which it cannot be copied."""
    if has_adapters(model):
        _skeletons[model] = _copy_with(
            model, lambda parameter: torch.empty_like(parameter, device="meta")
        )


def _copy_with(model: nn.Module, data_for: Callable[[Tensor], Tensor]) -> Any:
    twins: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    twins |= {id(p): nn.Parameter(data_for(p), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, twins)


def without_adapters(model: Any, merge: bool | None = None) -> Any:
    """Return the bare module, which shares what merging does not change. `model` stays as it is.

    Merged weights are in float32 and on the CPU. Of a sharded model it has the sharded weights, and
    cannot be called. All ranks take part.
    """
    if not has_adapters(model):
        return model
    merges = vars(model).get("merges_on_export", True) if merge is None else merge
    if model not in _skeletons:
        twin = _copy_with(model, Tensor.detach)
        for layer in filter(_is_adapted, twin.modules()):
            device = next(layer.parameters()).device
            layer.merge = functools.partial(_merge_onto_host, layer, layer.merge, device)
        return twin.merge_and_unload(safe_merge=True) if merges else twin.unload()
    weights = dict(model.named_parameters(remove_duplicate=False))
    live: dict[Tensor, Tensor] = {
        p: weights[name] for name, p in _skeletons[model].named_parameters()
    }
    twin = _copy_with(_skeletons[model], lambda parameter: live[parameter].detach())
    for name, buffer in model.named_buffers(remove_duplicate=False):
        owner, _, attribute = name.rpartition(".")
        setattr(twin.get_submodule(owner), attribute, buffer)
    if not merges:
        return twin.unload()
    for name, layer in list(twin.named_modules()):
        if _is_adapted(layer):
            _merge_sharded(layer)
            if not name.endswith(".token_adapter"):  # which its wrapper takes out
                twin.set_submodule(name, layer.get_base_layer())
    return twin.merge_and_unload()  # only the fully trained modules are left to unwrap


def _is_adapted(layer: nn.Module) -> bool:
    return isinstance(layer, sys.modules["peft"].tuners.tuners_utils.BaseTunerLayer)


def _merge_dtype(parameter: Tensor) -> torch.dtype:
    """Return float32 for half precision, in which most of a small update would round away."""
    is_half = parameter.dtype in (torch.bfloat16, torch.float16)
    return torch.float32 if is_half else parameter.dtype


def in_one_dtype(model: nn.Module) -> nn.Module:
    """Make a model callable whose base is in half precision, and whose merged weights are not."""
    return model.float() if any(_merge_dtype(p) != p.dtype for p in model.parameters()) else model


def _merge_onto_host(
    layer: Any, merge: Callable[..., None], device: Any, *rest: Any, **options: Any
) -> None:
    """Merge into a copy, as peft works in place, then move it to the CPU to free the device."""
    for parameter in layer.get_base_layer().parameters():
        parameter.data = parameter.data.to(device, _merge_dtype(parameter), copy=True)
    merge(*rest, **options)
    layer.get_base_layer().cpu()


def _merge_sharded(layer: Any) -> None:
    """Gather one layer, merge its adapters, and shard it again."""
    places = [
        (parameter_table(owner), name, parameter)
        for owner in layer.modules()
        for name, parameter in owner.named_parameters(recurse=False)
    ]
    for table, name, parameter in places:
        table[name] = nn.Parameter(
            shards.whole(parameter).to(_merge_dtype(parameter), copy=True), False
        )
    layer.merge(safe_merge=True)
    for table, name, parameter in places:
        table[name] = nn.Parameter(shards.cut_like(parameter, table[name].data), False)

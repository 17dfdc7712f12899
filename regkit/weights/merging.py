"""Merges a run's LoRA adapters into its weights, without building its model or running its code."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from regkit.config.tree import names_component, walk
from regkit.registry.errors import UserError
from regkit.runs import exports
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.text import show_path
from regkit.runs.weights import Saved
from regkit.weights.reading import read_shapes, stream_tensors

_OF_WRAPPERS = re.compile(
    r"^base_model\.model\.|_orig_mod\.|\.(base_layer|modules_to_save\.default)(?=\.)"
    r"|(?<=_[AB])\.default"
)
_DOWN = re.compile(r"(.*)\.lora_(A\.weight|embedding_A)")


def holds_adapters(saved: Saved) -> bool:
    """Return whether this is a run's checkpoint of a model that peft has wrapped."""
    names = read_shapes(saved.file, None) if saved.run and saved.is_checkpoint else {}
    return any(name.startswith("base_model.model.") and ".lora_" in name for name in names)


def merged_weights(run: RunFolder, saved: Saved, model: nn.Module) -> dict[str, Tensor]:
    """Return the bare model's weights for a checkpoint of adapters, or an export without them.

    The base is the run's export, less any adapters that were merged into that. `model` only tells
    which square layers are transformers' Conv1D, whose weights are transposed.
    """
    folder = run.dir / "adapter"
    parts = (part for _, part in walk([run.config["model"], run.config["init"]]))
    loras = [part for part in parts if names_component(part) and part["_name_"] == "lora"]
    is_plain = len(loras) == 1 and set(loras[0]["options"]) <= {"use_rslora", "bias"}
    if not (is_plain and record_of(run).status == "finished" and folder.is_dir()):
        shown, step = show_path(run.dir), saved.step if saved.is_checkpoint else "final"
        raise UserError(
            f"{show_path(saved.file)} needs that run's own model to merge its adapters. Save "
            f"them merged, and give that file as the source: torch.save(regkit.Run({shown!r})"
            f".load_model({step!r}).state_dict(), 'merged.pt')"
        )
    exports.refuse_damaged(run.weights_file)
    settings = json.loads((folder / "adapter_config.json").read_bytes())
    weights, final = _read(run.weights_file), _read(folder / "adapter_model.safetensors")
    wanted = _read(saved.file) if saved.is_checkpoint else final
    weights |= {n: each for n, each in wanted.items() if n in weights}
    for name, rows in wanted.items():
        if found := re.fullmatch(r"(.*)\.token_adapter\.trainable_tokens_delta(\.default)?", name):
            _put_rows(weights, found[1], rows, settings["trainable_token_indices"], model)
    is_merged = loras[0]["export"] == "merge"
    is_conv1d = {name: type(each).__name__ == "Conv1D" for name, each in model.named_modules()}
    for found in filter(None, map(_DOWN.fullmatch, wanted)):
        weight = weights[name := f"{found[1]}.weight"]
        may_transpose = is_conv1d.get(found[1], settings["fan_in_fan_out"])
        layer = settings | {"fan_in_fan_out": may_transpose}
        change = _change(wanted, found[0], weight, layer)
        if is_merged:
            change -= _change(final, found[0], weight, layer)
        weights[name] = (weight.float() + change).to(weight.dtype)
    return weights


def _put_rows(
    weights: dict[str, Tensor], layer: str, rows: Tensor, by_layer: Any, model: nn.Module
) -> None:
    """Write the trained rows of added tokens, also into each weight that is tied to theirs."""
    named = dict(model.named_parameters(remove_duplicate=False))
    own = named.get(f"{layer}.weight")
    for name in {f"{layer}.weight", *(name for name, each in named.items() if each is own)}:
        if name in weights:
            weights[name] = weights[name].clone()
            weights[name][next(iter(by_layer.values()))] = rows.to(weights[name].dtype)


def _read(file: Path) -> dict[str, Tensor]:
    names = [name for name in read_shapes(file, None) if not name.startswith("#")]
    return {_OF_WRAPPERS.sub("", name): each for name, each in stream_tensors(file, None, names)}


def _change(
    adapters: Mapping[str, Tensor], down: str, weight: Tensor, settings: dict[str, Any]
) -> Tensor:
    """Return what merging adds to a weight. `down` is the name of its adapter's first matrix."""
    scale = settings["lora_alpha"] / settings["r"] ** (0.5 if settings["use_rslora"] else 1)
    up = "_B".join(down.rsplit("_A", 1))
    change: Tensor = adapters[up].float().flatten(1) @ adapters[down].float().flatten(1) * scale
    is_conv1d = settings["fan_in_fan_out"] and change.T.shape == weight.shape
    return (change.T if is_conv1d or down.endswith("_A") else change).reshape(weight.shape)

"""Writes a run's final weights, in each form that applies."""

import logging
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from regkit.runs import exports
from regkit.runs.folder import RunFolder
from regkit.runtime import world
from regkit.weights.adapters import (
    has_adapters,
    left_out_of_adapters,
    save_adapters,
    without_adapters,
)
from regkit.weights.modules import pack_weights
from regkit.weights.packing import pack
from regkit.weights.shards import whole
from regkit.weights.ties import state_to_save


def pin_base(model: Any) -> None:
    """Have adapter/ name a base in another run by a path that outlives that run's extension."""
    for config in model.peft_config.values() if has_adapters(model) else ():
        if link := exports.link_for_archive(Path(config.base_model_name_or_path or "")):
            config.base_model_name_or_path = str(link)


def export(
    model: nn.Module, run: RunFolder, step: int, tokenizer: Any = None, attributes: Any = None
) -> None:
    """Write the weights, and adapter/ and hf/ where they apply.

    `attributes` are the model's changed ones, if the last checkpoint may not have them.
    """
    bare = without_adapters(model)
    packed = pack_weights(bare)
    state = model.state_dict() if has_adapters(model) else {}
    if state and packed.is_sharded:
        left_out = left_out_of_adapters(model)
        state = {n: whole(each) for n, each in state.items() if n not in left_out}
    if world.current().rank:  # it is sharded
        packed.write(None)
        return
    with exports.creating(run, step) as folder:
        weights = folder / run.weights_file.name
        (packed if packed.is_sharded else packed.copied()).write(weights)
        if attributes is not None:
            pack(attributes).copied().write(folder / exports.ATTRIBUTES)
        if has_adapters(model):
            save_adapters(model, folder / "adapter", state)
            if hasattr(tokenizer, "save_pretrained"):  # by which peft grows the embeddings
                tokenizer.save_pretrained(folder / "adapter")
        transformers = sys.modules.get("transformers.modeling_utils")
        if transformers and isinstance(bare, transformers.PreTrainedModel):
            if packed.is_sharded or next(model.parameters()).device.type == "xla":
                _save_configs(bare, folder / "hf")
                shutil.copy(weights, folder / "hf")
            else:
                with _deepspeed_quiet():
                    bare.save_pretrained(folder / "hf", state_dict=state_to_save(bare))
            if has_adapters(model) and any(p.dtype is torch.float32 for p in bare.parameters()):
                bare.config.dtype = torch.float32  # or loading would round the merged weights
                bare.config.save_pretrained(folder / "hf")
            if hasattr(tokenizer, "save_pretrained"):
                tokenizer.save_pretrained(folder / "hf")


@contextmanager
def _deepspeed_quiet() -> Iterator[None]:
    """Silence DeepSpeed, which transformers imports if installed, and which warns without a GPU."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logging.getLogger("DeepSpeed").addFilter(is_error)
    try:
        yield
    finally:
        logging.getLogger("DeepSpeed").removeFilter(is_error)


def _save_configs(model: Any, folder: Path) -> None:
    """Write the configs that `save_pretrained` would. Servers pick the model's class by them."""
    model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)

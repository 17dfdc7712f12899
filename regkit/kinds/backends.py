"""Checks that a device, a strategy and the other parts can work together. Nothing falls back."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from regkit.config.build import Builder
from regkit.config.component import Component, nested
from regkit.config.problems import Key
from regkit.config.tree import Tree
from regkit.kinds.schema import TrainerConfig
from regkit.registry.errors import UserError, require

_NOT_ELEMENTWISE = {"Adafactor", "LBFGS", "Muon", "SparseAdam"}
"""Of torch's, transformers' and regkit's own classes, under whatever name the config has."""


def deepspeed_config(trainer: TrainerConfig, processes: int) -> dict[str, Any]:
    """The user's, with what `trainer` states filled in."""
    own = trainer.deepspeed.config
    try:
        config = json.loads(own.read_bytes()) if isinstance(own, Path) else copy.deepcopy(own or {})
        zero = config.setdefault("zero_optimization", {})
        zero = config["zero_optimization"] = {n: v for n, v in zero.items() if v != "auto"}
    except (ValueError, AttributeError) as error:
        raise UserError(f"{own} is no DeepSpeed config: {error}") from None
    for name in config.keys() & {"optimizer", "scheduler"}:
        raise UserError(f"DeepSpeed's config has '{name}'. Remove it, and use regkit's `{name}`.")
    if "bfloat16" in config and "bf16" not in config:  # an older spelling
        config["bf16"] = config.pop("bfloat16")
    micro = trainer.micro_batch_size or max(1, trainer.batch_size // processes)
    accumulation = max(1, trainer.batch_size // micro // processes)
    stated = {
        # The batch size itself, but for a job without steps, where that need not divide evenly.
        "train_batch_size": micro * accumulation * processes,
        "train_micro_batch_size_per_gpu": micro,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0.0,  # regkit clips, after it has weighted the gradients
    }
    for name, value in stated.items():
        if config.get(name, "auto") != "auto":
            key = (
                "clip_grad_norm"
                if name == "gradient_clipping"
                else "batch_size or micro_batch_size"
            )
            raise UserError(
                f'DeepSpeed\'s config has {name}. Make it "auto", and set trainer.{key}.'
            )
        config[name] = value
    for name in ("bf16", "fp16", *(config.keys() & {"bfloat16", "amp", "torch_autocast"})):
        section, is_on = config.setdefault(name, {}), trainer.precision == name
        if not isinstance(section, dict):
            raise UserError(f'DeepSpeed\'s {name} has to be like {{"enabled": "auto"}}.')
        if section.get("enabled", "auto") not in ("auto", is_on):
            raise UserError(
                f'DeepSpeed\'s {name}.enabled contradicts trainer.precision. Make it "auto".'
            )
        section["enabled"] = is_on
    if "nvme" in json.dumps(
        [each.get("device") for each in zero.values() if isinstance(each, dict)]
    ):
        raise UserError("regkit cannot checkpoint state that is offloaded to nvme. Use cpu.")
    stage = trainer.deepspeed.stage
    if zero.setdefault("stage", stage or 2) not in ([stage] if stage else [1, 2, 3]):
        raise UserError(
            f"DeepSpeed's config has ZeRO stage {zero['stage']}. State 1, 2 or 3, once."
        )
    return {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False} | config


def check_backends(parts: dict[str, Any], tree: Tree) -> str | None:
    """For a config with no other mistake. Returns the device that the launcher implies."""
    trainer: TrainerConfig = Builder().build(parts["trainer"])
    implied: str | None = getattr(parts["launcher"].factory, "device", None)
    if implied and trainer.device not in ("auto", implied):
        tree.report(("trainer", "device"), f"launcher={parts['launcher'].name} runs on {implied}.")
    for key, message in _conflicts(parts, trainer, implied or trainer.device):
        tree.report(key, message)
    for name in {"fsdp", "deepspeed"} - {trainer.strategy}:
        for key, origin in tree.origins.items():
            if key[:2] == ("trainer", name) and key[2:] and origin.label.startswith("override "):
                tree.report(key, f"This has no effect without trainer.strategy={name}.")
    return implied


def _conflicts(
    parts: dict[str, Any], trainer: TrainerConfig, device: str
) -> Iterator[tuple[Key, str]]:
    strategy = trainer.strategy
    try:
        if device == "xla":
            require("torch_xla", extra="xla", purpose="The device xla")
    except UserError as error:
        yield ("trainer", "device"), str(error)
    try:
        if strategy == "deepspeed":
            require("deepspeed", extra="deepspeed", purpose="This strategy")
            deepspeed_config(trainer, 1)
    except UserError as error:
        yield ("trainer", "strategy"), str(error)
    if device == "xla" and trainer.compile:
        yield ("trainer", "compile"), "XLA compiles every step by itself. Set this to false."
    if trainer.precision == "fp16" and (device == "xla" or strategy != "ddp"):
        yield (
            ("trainer", "precision"),
            f"{'xla' if device == 'xla' else strategy} takes fp32 or bf16.",
        )
    if strategy == "ddp":
        return
    if device in ("xla", "mps"):
        yield ("trainer", "strategy"), f"{strategy} does not run on {device}."
    for hook in parts["hooks"].values() if strategy == "deepspeed" else ():
        if hook.name == "nan-guard" and hook.arguments["action"] == "skip":
            yield hook.key, "DeepSpeed cannot skip an update. Use action: stop, or fsdp."
    for part in (each for each in nested(parts) if isinstance(each, Component)):
        classes = {each.__name__ for each in getattr(part.factory, "__mro__", ())}
        if "Optimizer" in classes and classes & _NOT_ELEMENTWISE:
            yield part.key, f"'{part.name}' needs whole tensors, and {strategy} cuts them up."
        elif strategy in getattr(part.factory, "refuses_strategies", ()):
            yield part.key, f"'{part.name}' does not work with trainer.strategy={strategy}."

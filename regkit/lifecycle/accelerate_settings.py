"""Turns what `accelerate launch` passes on in the environment into `trainer` keys."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from regkit.config.compose import Source, compose, shipped_defaults
from regkit.config.interpolation import Resolver
from regkit.config.overrides import quoted
from regkit.config.tree import Tree, split_key
from regkit.kinds.schema import TrainerConfig
from regkit.registry.errors import UserError
from regkit.runtime import world

_UNSET_VALUES = ("", "false", "none", "no", "default", "auto", "0")
_IGNORED = {
    # Each has no effect on a result, and accelerate sets it even if the file does not.
    *("FSDP_VERSION", "FSDP_BACKWARD_PREFETCH", "FSDP_STATE_DICT_TYPE", "FSDP_USE_ORIG_PARAMS"),
    *("FSDP_CPU_RAM_EFFICIENT_LOADING", "FSDP_SYNC_MODULE_STATES", "ACCELERATE_CONFIG_DS_FIELDS"),
    *("ACCELERATE_DEEPSPEED_ZERO3_INIT", "ACCELERATE_LOG_LEVEL"),
}
_log = logging.getLogger(__name__)


class _Variables:
    """Holds accelerate's variables. `take` removes each, so what is left has no counterpart."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.left = {
            name: value
            for name, value in environment.items()
            if name.startswith(("ACCELERATE_", "FSDP_")) and name not in _IGNORED
            if value.lower() not in _UNSET_VALUES
            or (name, value) == ("FSDP_RESHARD_AFTER_FORWARD", "false")
        }

    def take(self, name: str, *among: str) -> str | None:
        value = self.left.get(name)
        is_known = value is not None and (not among or value.lower() in among)
        return self.left.pop(name) if is_known else None


def _settings(variables: _Variables) -> Iterator[tuple[str, Any]]:
    take = variables.take
    yield "precision", take("ACCELERATE_MIXED_PRECISION", "fp16", "bf16")
    # For MULTI_CPU, accelerate starts only one process. With a host file it uses mpirun, which
    # regkit refuses.
    yield "device", take("ACCELERATE_USE_CPU") and "cpu"
    backend = take("ACCELERATE_DYNAMO_BACKEND", "inductor", "aot_eager", "eager")
    yield "compile", backend and backend.lower()
    limit = take("ACCELERATE_GRADIENT_CLIPPING")
    yield "clip_grad_norm", limit and (float(limit) or None)
    take("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1")
    if take("ACCELERATE_USE_FSDP"):
        yield from _fsdp(variables)
    if take("ACCELERATE_USE_DEEPSPEED"):
        yield from _deepspeed(variables)


def _fsdp(variables: _Variables) -> Iterator[tuple[str, Any]]:
    take = variables.take
    yield "strategy", "fsdp"
    names = "FSDP_SHARDING_STRATEGY", "FSDP_RESHARD_AFTER_FORWARD"
    ways = [
        str(take(name, "true", "full_shard", "hybrid_shard", "1", "4")).lower() for name in names
    ]
    yield "fsdp.shard_over", "node" if {"hybrid_shard", "4"} & set(ways) else None
    policy = take("FSDP_AUTO_WRAP_POLICY", "transformer_based_wrap", "size_based_wrap") or ""
    classes, size = take("FSDP_TRANSFORMER_CLS_TO_WRAP"), take("FSDP_MIN_NUM_PARAMS")
    yield "fsdp.wrap", classes and [name.strip() for name in classes.split(",")]
    yield "fsdp.min_parameters", int(float(size)) if size and "size" in policy.lower() else None
    yield "fsdp.activation_checkpointing", take("FSDP_ACTIVATION_CHECKPOINTING") and True
    yield "fsdp.cpu_offload", take("FSDP_OFFLOAD_PARAMS") and True


def _deepspeed(variables: _Variables) -> Iterator[tuple[str, Any]]:
    take = variables.take
    stage, file = take("ACCELERATE_DEEPSPEED_ZERO_STAGE"), take("ACCELERATE_DEEPSPEED_CONFIG_FILE")
    if not (stage or file):  # stage 0 shards nothing, as ddp does
        return
    yield "strategy", "deepspeed"
    yield ("deepspeed.config", file) if file else ("deepspeed.stage", int(stage or 0))
    with suppress(OSError, ValueError, AttributeError):  # for the check to report
        own = json.loads(Path(file).read_bytes()) if file else {}
        if isinstance(limit := own.get("gradient_clipping"), float | int) and limit:
            yield "clip_grad_norm", limit
        for name in ("bf16", "fp16"):
            yield "precision", name if own.get(name, {}).get("enabled") is True else None
    for what in () if file else ("optimizer", "param"):
        device = take(f"ACCELERATE_DEEPSPEED_OFFLOAD_{what.upper()}_DEVICE")
        yield f"deepspeed.config.zero_optimization.offload_{what}.device", device


def _refuse_unapplied(variables: _Variables, tree: Tree) -> None:
    """Refuse a setting that would change the result, unless the experiment says the same."""
    Resolver(tree).resolve(("trainer",))
    trainer = given if isinstance(given := tree.get(("trainer",)), dict) else {}
    precision = variables.left.get("ACCELERATE_MIXED_PRECISION")
    if precision and "precision" not in trainer:
        raise UserError(
            f"accelerate's mixed_precision is {precision}, which regkit does not apply. Set "
            "trainer.precision=bf16, and for fp8 also trainer.strategy=accelerate and "
            "'trainer.accelerate.fp8={}'."
        )
    steps = variables.take("ACCELERATE_GRADIENT_ACCUMULATION_STEPS") or ""
    batch, micro = (
        trainer.get("batch_size") or TrainerConfig().stride,
        trainer.get("micro_batch_size"),
    )
    if trainer.get("batch_tokens"):  # which says what an update holds, whatever the passes
        return
    micro = None if micro == "auto" else micro
    if not steps.isdecimal() or not isinstance(micro or batch, int):
        return
    passes = int(steps) * world.current().size
    if not micro or batch != micro * passes:
        micro = micro or batch
        raise UserError(
            f"accelerate's gradient_accumulation_steps is {steps}, but trainer.batch_size is a "
            f"whole update's, over all processes. For {steps} passes of {micro} samples on each "
            f"process, set: trainer.micro_batch_size={micro} trainer.batch_size={micro * passes}"
        )


def with_accelerates_settings(
    source: Source, overrides: Sequence[str], is_new: bool = True
) -> list[str]:
    """Return the overrides, plus one for each key in accelerate's config but not the experiment."""
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    if "ACCELERATE_MIXED_PRECISION" not in os.environ:  # which `accelerate launch` always sets
        return overrides
    variables, tree, added = _Variables(os.environ), compose(source, overrides, is_draft=True), []
    settings = {key: value for key, value in _settings(variables) if value is not None}
    strategy = tree.get(("trainer", "strategy")) or settings.get("strategy")
    for key, value in settings.items():
        *parents, last = ("trainer", *split_key(key))
        section = tree.get(tuple(parents))
        if isinstance(section, dict) and last in section:
            if section[last] != value and (section[last], value) != (True, "inductor"):
                _log.warning(
                    f"trainer.{key} is {json.dumps(section[last])} in the experiment and "
                    f"{json.dumps(value)} in accelerate's config. The experiment's is used."
                )
        elif parents[1:2] in ([], [strategy]):
            is_text = isinstance(value, str) and not value.isidentifier()
            text = f"trainer.{key}={value}".replace("'", "")
            added.append(quoted(f"trainer.{key}={value}") if is_text else text)
    here, launcher = world.current(), tree.get(("launcher",))
    if here.size > 1 and here.nodes == 1 and launcher == shipped_defaults().get(("launcher",)):
        added.append(f"launcher.processes={here.size}")  # for a plain resume
    if is_new:
        _refuse_unapplied(variables, tree)
    if added:
        _log.info(f"From accelerate's config: {' '.join(added)}")
    if variables.left:
        shown = ", ".join(f"{name}={value}" for name, value in sorted(variables.left.items()))
        _log.warning(
            f"These of accelerate's settings have no counterpart, and are not used: {shown}."
        )
    return [*overrides, *added]

"""Makes the Trainer from `job.trainer`, from regkit's own keys, and from the ranks that run."""

import importlib
import logging
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from regkit.experiment.lightning.private import Internals, nothing
from regkit.kinds.batch_layout import BatchLayout
from regkit.kinds.lightning import PACKAGES
from regkit.kinds.schema import TrainerConfig
from regkit.kinds.timeline import epochs_in
from regkit.registry.errors import UserError
from regkit.runtime import devices, group, world
from regkit.runtime.patching import environment, patched
from regkit.runtime.seeding import generators_restored
from regkit.weights.adapters import has_adapters


def module_in(model: Any) -> Any:
    """Return the LightningModule, around which peft may have put a wrapper."""
    return model.get_base_model() if has_adapters(model) else model


def package_of(module: Any) -> Any:
    """Return `lightning.pytorch` or `pytorch_lightning`, whose classes do not mix."""
    for kind in type(module).__mro__:
        for name in PACKAGES if kind.__name__ == "LightningModule" else ():
            if kind.__module__.startswith(f"{name}."):
                return importlib.import_module(name)
    raise UserError(f"The job takes a LightningModule, and {type(module).__name__} is not one.")


def counterparts(
    ours: TrainerConfig, written: set[str], layout: BatchLayout | None, steps: int | None
) -> dict[str, Any]:
    """Return the Trainer's arguments for regkit's keys. `written` names those that are set.

    `layout` is None if the loaders decide the batches. `steps` cuts the last epoch short.
    """
    accumulated = layout.count // layout.processes if layout else 1
    found = {
        "max_steps": steps if ours.steps is None else ours.steps,
        "max_epochs": ours.epochs and math.ceil(ours.epochs),
        "accumulate_grad_batches": accumulated if accumulated > 1 else None,
        "gradient_clip_val": ours.clip_grad_norm,
        "precision": {"bf16": "bf16-mixed", "fp16": "16-mixed"}.get(ours.precision),
        "sync_batchnorm": ours.sync_batchnorm or None,
        "log_every_n_steps": ours.log_every if "log_every" in written else None,
    }
    found = {name: value for name, value in found.items() if value is not None}
    if isinstance(ours.eval_every, int):
        found |= {"val_check_interval": ours.eval_every, "check_val_every_n_epoch": None}
    elif ours.eval_every and (epochs := epochs_in(ours.eval_every)) < 1:
        found["val_check_interval"] = float(epochs)
    elif ours.eval_every:
        found["check_val_every_n_epoch"] = int(epochs)
    return found


def make_trainer(
    stack: ExitStack, package: Any, partial: Any, ours: dict[str, Any], folder: Path
) -> Internals:
    """Build the Trainer from `partial`, which is `job.trainer`, with `ours` overriding it.

    Closing `stack` undoes the global settings that this makes.
    """
    given, here, device = partial.keywords | ours, world.current(), devices.current()
    if "val_check_interval" in ours and ours.get("check_val_every_n_epoch", 1) is None:
        given["val_check_interval"] *= given.get("accumulate_grad_batches", 1)  # it counts batches
    callbacks = _listed(given.get("callbacks"))
    for name, kind in {
        "enable_checkpointing": "Checkpoint",
        "enable_progress_bar": "ProgressBar",
    }.items():
        if given.get(name) is None:  # regkit has its own, so Lightning adds none
            given[name] = any(isinstance(e, getattr(package.callbacks, kind)) for e in callbacks)
    if given.get("logger") is None:  # config.yaml has the hyperparameters, without secrets
        given["enable_autolog_hparams"] = False
    given["default_root_dir"] = given.get("default_root_dir") or str(folder)
    given |= {"callbacks": callbacks, "devices": [device.index] if device.type == "cuda" else 1}
    given["num_nodes"] = here.nodes if here.nodes * here.local_size == here.size else 1
    if isinstance(given.get("accelerator", ""), str):
        given["accelerator"] = device.type
    if given.get("strategy", "auto") == "auto" and here.size > 1:
        given["strategy"] = "ddp"
    cluster = importlib.import_module(f"{package.__name__}.plugins.environments").ClusterEnvironment
    plugins = [each for each in _listed(given.get("plugins")) if not isinstance(each, cluster)]
    given["plugins"] = [*plugins, type("Ranks", (_Ranks, cluster), {})()]
    if getattr(given.get("strategy"), "cluster_environment", None):
        given["strategy"].cluster_environment = None

    stack.enter_context(environment())  # which seed_everything writes to
    stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    if given.get("deterministic") is not None:
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
    is_stock = partial.func.__module__.startswith(PACKAGES)
    with generators_restored(), _without_notices(package):
        trainer = (package.Trainer if is_stock else partial.func)(**given)
    if hasattr(trainer.strategy, "parallel_devices"):
        # A rank that SLURM has given its own GPU does not see the others.
        trainer.strategy.parallel_devices = [device] * (here.size // given["num_nodes"])
        stack.enter_context(group.process_group())
    elif here.size > 1:
        raise UserError(f"job.trainer.strategy is for one process, and there are {here.size}.")
    inside = Internals(trainer)
    stack.enter_context(inside.without_idle_work())
    inside.leave_launching_to_regkit()
    stack.enter_context(inside.wrapped("signals", nothing))
    stack.enter_context(inside.wrapped("share_sigterm", nothing))
    stack.enter_context(inside.wrapped("prepare_data", _with_rngs_restored))
    stack.enter_context(inside.wrapped("find_checkpoint", _only_if_named))
    return inside


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] * (value is not None)


def _with_rngs_restored(prepare_data: Any) -> None:
    """Call `prepare_data`, and restore the RNGs.

    Otherwise `setup` would split the data differently on each rank, and once it is cached.
    """
    with generators_restored(devices.current()):
        prepare_data()


def _only_if_named(find: Any, stage: Any, path: Any, *rest: Any, **options: Any) -> Any:
    """Look for a checkpoint only if one is named, or Lightning would seek its SLURM requeue's."""
    return path and find(stage, path, *rest, **options)


def _without_notices(package: Any) -> Any:
    """Silence Lightning's list of accelerators and its advertisements."""
    return patched(logging.getLogger(f"{package.__name__}.utilities.rank_zero"), "info", nothing)


class _Ranks:
    """A ClusterEnvironment for the ranks that regkit has started, however it did so."""

    creates_processes_externally = True
    main_address, main_port = "", 0  # the process group exists already
    set_world_size = set_global_rank = detect = staticmethod(nothing)

    def world_size(self) -> int:
        return world.current().size

    def global_rank(self) -> int:
        return world.current().rank

    def local_rank(self) -> int:
        return world.current().local_rank

    def node_rank(self) -> int:
        return world.current().node_rank

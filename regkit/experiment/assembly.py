"""Builds and places a run's parts, and loads what another run has saved into them.

Training, `predict`, `evaluate`, `load_model` and the build check all come through here.
"""

import functools
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from regkit.components.hf.model import restore_generation_configs
from regkit.engine.modes import modes_of, set_modes
from regkit.engine.state import ATTRIBUTES, SINCE_CONSTRUCTOR, Role, StateTable
from regkit.engine.strategies.base import Strategy
from regkit.experiment.builder import PartBuilder, listed
from regkit.experiment.held_modules import place_held_modules, recording_train_calls
from regkit.experiment.optional_part import OptionalPart
from regkit.kinds.cross_checks import strategy_class
from regkit.kinds.lightning import runs_on_lightning
from regkit.kinds.schema import TrainerConfig
from regkit.registry.errors import UserError
from regkit.runs import checkpoints, exports
from regkit.runs.folder import RunFolder, record_of
from regkit.runs.weights import Saved, saved_with
from regkit.runtime import accelerate_state, devices
from regkit.runtime.device_choice import choose_together, mention_idle_gpus
from regkit.runtime.seeding import generators_restored
from regkit.weights.adapters import has_adapters, in_one_dtype, load_adapters, without_adapters
from regkit.weights.modules import load_state, load_weights
from regkit.weights.packing import Packed, read_parts
from regkit.weights.reading import read_shapes
from regkit.weights.sharded_init import ShardedInit
from regkit.weights.shards import assign, first_dtensor, shape_of
from regkit.weights.task_weights import TaskWeights

_IN_PEFT = "model.base_model.model"


@dataclass
class Parts:
    """Holds what `assemble` has built. A part that was not needed is None."""

    model: Any = None
    task: Any = None
    trained: TaskWeights | None = None
    """What the task names in `trains`."""
    hooks: dict[str, Any] = field(default_factory=dict)
    """The hooks and profilers, by config key."""
    task_state: dict[str, Any] = field(default_factory=dict)
    """The task and its arguments that have a `state_dict`, by their names in a checkpoint."""
    strategy: Any = None
    held_parameters: int = 0
    """The number of frozen parameters that the task and the hooks hold."""

    @property
    def holders(self) -> dict[str, Any]:
        """Return the task and the hooks, which may hold modules of their own."""
        hooks = self.hooks.items()
        unwrapped = {n: each.part if isinstance(each, OptionalPart) else each for n, each in hooks}
        return {"task": self.task} | unwrapped


def enter_device(stack: ExitStack, trainer: TrainerConfig, is_spmd: bool) -> torch.device:
    """Choose this rank's device, and set torch up for it until `stack` closes."""
    device = choose_together(trainer.device, is_spmd)
    mention_idle_gpus(device)
    stack.enter_context(generators_restored())
    stack.enter_context(devices.using(device, trainer))
    stage = strategy_class(trainer, device.type).zero_stage(trainer)
    stack.enter_context(accelerate_state.describing_run(device, trainer.precision, stage))
    return device


def assemble(
    builder: PartBuilder,
    needs: Collection[str],
    strategy_for: Callable[[Any], Strategy] | None = None,
    *,
    saved: Saved | None = None,
    run: RunFolder | None = None,
    resumes: bool = False,
) -> Parts:
    """Build the `needs` among model, task, hooks and profiler, once the data is built.

    `strategy_for` gets the task, and returns the strategy that places the parts. Without one, the
    model stays on the CPU. `saved` is loaded into the parts. Otherwise they are `run`'s own, and
    with `resumes` the caller is about to load one of its checkpoints.
    """
    parts, sharded_init = Parts(), ShardedInit()
    sharing = builder.sharing_no_weights if saved else nullcontext
    in_train_mode: list[nn.Module] = []
    if "task" in needs:
        with sharing(), recording_train_calls(in_train_mode):
            parts.task = builder.task(sharded_init)
        parts.trained = TaskWeights.of(parts.task)
        parts.task_state = {n: p for n, p in builder.stateful().items() if n.startswith("task")}
    if "hooks" in needs:
        with recording_train_calls(in_train_mode):
            parts.hooks |= {f"hooks.{n}": builder.part("hooks", n) for n in builder.parts["hooks"]}
    if "profiler" in needs:
        parts.hooks |= {f"profiler.{n}": p for n, p in enumerate(listed(builder.part("profiler")))}
    strategy = parts.strategy = strategy_for(parts.task) if strategy_for else None
    if strategy:
        place = functools.partial(strategy.place_held, built_with=sharded_init)
        datasets = [dataset for _, dataset in builder.datasets()]
        # A reader of a run builds the task the way that run did.
        origin = saved.run if saved else run
        freezes_all = origin is not None and record_of(origin).freezes_task
        parts.held_parameters = place_held_modules(
            parts.holders, parts.trained, place, not saved, datasets, freezes_all, in_train_mode
        )
        in_train_mode.clear()
        sharded_init.restore_rest()
        strategy.watch(parts.holders)
    is_apart = saved and strategy and "model" in needs and _has_half_precision_base(builder, saved)
    exported_adapters = saved.exported_adapters if saved and is_apart else None
    if saved and saved.state and exported_adapters:
        # Autocast would round merged weights, and with that most of a small update away.
        saved = saved_with(checkpoints.located(saved.state, checkpoints.WEIGHTS))
    if "model" in needs:
        with strategy.building() if strategy else nullcontext(), sharing():
            if saved:
                form: Any = "checkpoint" if saved.is_checkpoint else "export"
                parts.model = builder.model(form, saved.run)
            else:
                parts.model = builder.model("checkpoint" if resumes else None, run)
    adapters = None
    drops_adapters = saved and not saved.is_checkpoint and has_adapters(parts.model)
    if saved and drops_adapters:
        # An export has no adapters, but the checkpoint names the attributes as with them.
        load_saved(Parts(parts.model), saved, weights=False)
        in_one_dtype(parts.model)
        if adapters := saved.left_out_adapters:
            load_weights(parts.model, saved.file)  # into the base, which the wrapper shares
            load_adapters(parts.model, adapters)
        parts.model = without_adapters(parts.model, merge=bool(adapters))
    for module in (parts.model, parts.trained):
        if strategy and module is not None:
            strategy.prepare(module)
    if parts.trained:
        parts.trained.write_back_to_task()
    if saved:
        name = saved.run and (saved.run.config["task"] or {}).get("_name_")
        is_same_task = parts.task is not None and name in (None, builder.parts["task"].name)
        attributes = ["model"] * (not drops_adapters) + ["task"] * is_same_task
        load_saved(parts, saved, attributes=attributes, is_model_loaded=bool(adapters))
    if exported_adapters and has_adapters(parts.model):  # a hook may have swapped those in
        load_adapters(parts.model, exported_adapters)
    return parts


def _has_half_precision_base(builder: PartBuilder, saved: Saved) -> bool:
    """Return whether the model is built with adapters, in the half precision that the run had."""
    if not (saved.run and builder.has_adapters):
        return False
    config, precision = saved.run.config, builder.parts["trainer"].arguments["precision"]
    is_half = precision != "fp32" or (config["model"] or {}).get("dtype") == "bfloat16"
    return is_half and precision == config["trainer"].get("precision")


def load_saved(
    parts: Parts,
    saved: Saved,
    *,
    weights: bool = True,
    attributes: Collection[str] = ("model", "task"),
    trained: Callable[[str], bool] | None = None,
    is_trusted: bool = True,
    is_model_loaded: bool = False,
    kept: Collection[str] = (),
) -> None:
    """Load a checkpoint or an export into the model and the task. Every reader of a run calls this.

    `weights` are all of the model's and of those that the task trains. Without them, `trained` may
    choose among the task's by name, and gets those that fit. `attributes` says whose other state is
    restored. Modes, `requires_grad` and the model's attributes in `kept` stay as they were built.
    """
    since_constructor = attributes_since_constructor(saved, parts.model)
    if since_constructor is not None:  # first, since `setup` may have added layers
        _load_table(
            parts, {ATTRIBUTES: since_constructor}, {"model"} & {*attributes}, is_trusted, kept
        )
    if weights and not is_model_loaded:
        parts.model = load_weights(parts.model, saved.file)
    if weights and saved.run:
        restore_generation_configs(parts.model, saved.run)
    if since_constructor is not None:
        return
    own = parts.trained.state_dict(keep_vars=True) if parts.trained else {}
    chosen = [name for name in own if weights or (trained and trained(f"task.{name}"))]
    stateful = dict(parts.task_state) if "task" in attributes else {}
    if not (saved.state and checkpoints.located(saved.state, checkpoints.STATE).exists()):
        if saved.state and (chosen or stateful):
            raise UserError(
                f"The task's own state was in {saved.state}, which is gone. Restore it."
            )
        if chosen and not saved.run:
            raise UserError(f"The task trains weights of its own, and {saved.file} has none.")
        return
    modules: list[nn.Module] = [each for each in (parts.model, parts.trained) if each is not None]
    state = read_parts(saved.state, first_dtensor(modules))
    if parts.trained and weights:
        if TaskWeights.part_name not in state:
            raise UserError(f"The task trains weights of its own, and {saved.state} has none.")
        load_state(parts.trained, state[TaskWeights.part_name], f"The task's part of {saved.state}")
    elif chosen:
        _load_fitting({name: own[name] for name in chosen}, state.get(TaskWeights.part_name, {}))
    _load_table(parts, state, attributes, is_trusted, kept)


def attributes_since_constructor(saved: Saved, model: nn.Module) -> Any:
    """Return what has changed on the model of a Lightning run, or None for any other."""
    if saved.run and (file := saved.file.with_name(exports.ATTRIBUTES)).exists():
        return Packed.read(file).unpack()
    if saved.run and _has_final_attributes(saved, saved.run, model):
        return Packed.read(saved.run.dir / exports.ATTRIBUTES).unpack()
    has_state = saved.state and checkpoints.located(saved.state, checkpoints.STATE).exists()
    is_lightning = saved.run is None or runs_on_lightning(saved.run.config["job"])
    if saved.state and has_state and is_lightning:
        return read_parts(saved.state).get(SINCE_CONSTRUCTOR)
    return None


def _has_final_attributes(saved: Saved, run: RunFolder, model: nn.Module) -> bool:
    """Return whether these are a finished fit's best weights, and fit its final attributes.

    `test_on: best` without a `keep_best` of its own stands for Lightning's `ckpt_path="best"`. That
    replaces only the weights, unless the module loads more itself.
    """
    if not (run.dir / exports.ATTRIBUTES).exists():
        return False
    trainer = run.config["trainer"]
    if trainer.get("test_on") != "best" or "keep_best" in trainer:
        return False
    loader = getattr(getattr(model, "on_load_checkpoint", None), "__module__", "")
    return (
        loader.endswith("core.hooks")
        and (record_of(run).best or {}).get("step") == saved.step
        and read_shapes(saved.file, None) == read_shapes(run.weights_file, None)
    )


def _load_table(
    parts: Parts,
    state: Mapping[str, Any],
    attributes: Collection[str],
    is_trusted: bool,
    kept: Collection[str],
) -> None:
    modules: list[nn.Module] = [each for each in (parts.model, parts.trained) if each is not None]
    # A run with adapters has saved the attributes under the wrapper's names.
    entries = state.get(ATTRIBUTES, {})
    is_wrapped = not has_adapters(parts.model) and any(p.startswith(_IN_PEFT) for p in entries)
    root = _IN_PEFT if is_wrapped else "model"
    for name in kept:
        entries.get(root, {}).get("attributes", {}).pop(name, None)
    table = StateTable(
        {root: parts.model} if "model" in attributes else {},
        [parts.trained] if parts.trained and "task" in attributes else [],
        {"task": parts.task} if "task" in attributes else {},
        dict(parts.task_state) if "task" in attributes else {},
    )
    modes = modes_of(modules)
    wants_gradients = [(p, p.requires_grad) for module in modules for p in module.parameters()]
    renamed: Any = {ATTRIBUTES: entries} if entries else {}
    table.load(ChainMap(renamed, cast(Any, state)), [Role.TASK], is_trusted)
    set_modes(modes)
    for parameter, flag in wants_gradients:
        parameter.requires_grad = flag  # unlike the method, this works on a lazy one


@torch.no_grad()
def _load_fitting(own: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    """Copy the tensors whose name and shape match. The others belong to a new head."""
    for name, tensor in own.items():
        if isinstance(saved.get(name), Tensor) and saved[name].shape == shape_of(tensor):
            assign(tensor, saved[name])

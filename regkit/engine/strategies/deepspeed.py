"""DeepSpeed's ZeRO."""

import copy
import functools
import importlib
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from regkit.config.component import ArgumentProblem
from regkit.engine.modes import has_modes
from regkit.engine.settings import RunSettings
from regkit.engine.strategies.sharded import Sharded
from regkit.kinds.schema import TrainerConfig
from regkit.registry.errors import UserError, require
from regkit.runtime import collectives, devices, world
from regkit.runtime.patching import environment
from regkit.weights import shards
from regkit.weights.modules import saved_buffers


class DeepSpeed(Sharded):
    takes_one_module = True
    can_repeat = writes_shards = False

    @classmethod
    def check(cls, trainer: TrainerConfig, device: str) -> Iterator[ArgumentProblem]:
        try:
            require("deepspeed", extra="deepspeed", purpose="This strategy")
            _config(trainer, 1)
        except UserError as error:
            yield ("strategy",), str(error)
        yield from super().check(trainer, device)

    @classmethod
    def shard_counts(cls, trainer: TrainerConfig, ranks: int, nodes: int) -> tuple[int, int, int]:
        stage = _config(trainer, ranks)["zero_optimization"]["stage"]
        return ranks if stage > 2 else 1, ranks if stage > 1 else 1, ranks

    @classmethod
    def zero_stage(cls, trainer: TrainerConfig) -> int:
        return int(_config(trainer, 1)["zero_optimization"]["stage"])

    def __init__(self, settings: RunSettings) -> None:
        self.config = _config(settings.trainer, world.current().size)
        self.stage = self.config["zero_optimization"]["stage"]
        self.forward_is_collective = self.stage == 3
        kind, local_rank = settings.device.type, settings.device.index or world.current().local_rank
        super().__init__(settings)
        variables = {
            "DS_ACCELERATOR": kind,
            "LOCAL_RANK": str(local_rank if kind == "cpu" else settings.device.index),
        }
        self._undo.enter_context(environment(**variables))
        self._undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "`torch.distributed.*deprecated")  # DeepSpeed's calls
        self.deepspeed: Any = importlib.import_module("deepspeed")
        logging.getLogger("DeepSpeed").setLevel(logging.WARNING)
        if (found := self.deepspeed.get_accelerator().device_name()) != kind:
            raise UserError(
                f"DeepSpeed was imported for {found}, and the run is on {kind}. Set "
                f"DS_ACCELERATOR={kind}."
            )
        # On the CPU it would compile for minutes, to do what gloo does.
        self.deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self.deepspeed.init_distributed(dist_init_required=False)
        # What DeepSpeed would leave behind for the next run in this process.
        self._undo.callback(setattr, self.deepspeed.comm.comm, "cdb", None)
        self._undo.callback(setattr, self.deepspeed.utils.groups, "_WORLD_GROUP", None)
        self._undo.callback(setattr, nn.functional, "linear", nn.functional.linear)
        self._engine: Any = None
        self._has_reduced = False
        self._trained: list[Any] = []
        self._optimizer: PortableOptimizer | None = None

    def _place_module(self, module: nn.Module) -> None:
        for part in reversed(list(module.modules())) if self.stage == 3 else ():  # children first
            if any(not hasattr(p, "ds_id") for p in part.parameters(recurse=False)):
                self._sharded_init.restore(part.parameters())
                self.deepspeed.zero.Init(module=part, config_dict_or_path=self.config)
        self._sharded_init.restore_rest()
        module.to(self.settings.device)
        collectives.broadcast_tensors(list(saved_buffers(module).values()))

    def _set_up_optimizers(self) -> None:
        modules, optimizers = self.modules, self.optimizers
        if len(modules) != 1 or len(optimizers) > 1:
            raise UserError(
                "DeepSpeed trains one model with one optimizer. Use trainer.strategy=fsdp."
            )
        optimizer = next(iter(optimizers), None)
        if has_modes(optimizer):
            raise UserError(
                f"{type(optimizer).__name__}.eval() would change only DeepSpeed's copy of the "
                "weights, not those that are evaluated. Use trainer.strategy=fsdp."
            )
        if optimizer is None and self.stage < 3:
            return
        groups = [list(group["params"]) for group in optimizer.param_groups] if optimizer else []
        if optimizer and not isinstance(optimizer, torch.optim.Adagrad):
            optimizer.state.clear()  # ZeRO gives it other parameters
        engine = self._engine = self.deepspeed.initialize(
            model=modules[0], optimizer=optimizer, config=self.config
        )[0]
        if optimizer and engine.optimizer.optimizer is not optimizer:
            raise UserError(
                f"DeepSpeed has replaced the {type(optimizer).__name__}, so no schedule would "
                "reach it. Choose another."
            )
        if optimizer:
            self._optimizer = PortableOptimizer(
                optimizer, groups, engine.optimizer, self.deepspeed.utils
            )
        self._trained = [p for group in groups for p in group]

    def warn_of_unused_parameters(self) -> None:
        """Do nothing, since ZeRO keeps the gradients elsewhere and gives unused weights zeros."""

    def for_checkpoint(self, part: Any) -> Any:
        return self._optimizer if self._optimizer and part is self._optimizer.inner else part

    def _backward(self, loss: Any, is_last: bool) -> None:
        if self._has_reduced:
            raise UserError(
                "DeepSpeed takes one step.backward for each micro-batch. Add the losses and call "
                "it once, inside `for batch in step`."
            )
        engine, self._has_reduced = self._engine, is_last
        engine.set_gradient_accumulation_boundary(is_last)
        # What engine.forward would have arranged, had the task called that and not the model.
        engine.optimizer.clear_backward_seen_flag()
        loss.register_hook(lambda _: engine._backward_prologue())
        engine.backward(loss, scale_wrt_gas=False)
        if not is_last:
            engine.step()  # which only counts the micro-batch

    def gradients(self, optimizers: Sequence[Any]) -> list[Tensor]:
        if not self._trained:
            return []
        if hasattr(self._trained[0], "ds_id"):
            return [
                self._engine.optimizer._get_fp32_grad_state_partition(p, False)[0]
                for p in self._trained
            ]
        if self._engine.optimizer.cpu_offload:  # its copies to the host may still be under way
            devices.wait_for(self.settings.device)
        held = (p for p in self._trained if p._hp_mapping is not None)
        return [p._hp_mapping.get_lp_grad_fragment(p._index_in_param_group) for p in held]

    def step(self, optimizer: Any, *closure: Any) -> None:
        self._engine.step()
        self._has_reduced = False

    def recover_from_failed_pass(self) -> None:
        self._engine.empty_partition_cache()

    def skip(self) -> None:
        raise UserError("DeepSpeed cannot skip an update. Use nan-guard's action: stop, or fsdp.")

    def zero_grad(self) -> None:
        """Do nothing, since DeepSpeed's own step has zeroed the gradients."""


def _config(trainer: TrainerConfig, processes: int) -> dict[str, Any]:
    """Return the user's DeepSpeed config, with what `trainer` states filled in."""
    own = trainer.deepspeed.config
    try:
        config = json.loads(own.read_bytes()) if isinstance(own, Path) else copy.deepcopy(own or {})
        zero = config.setdefault("zero_optimization", {})
        zero = config["zero_optimization"] = {n: v for n, v in zero.items() if v != "auto"}
    except (ValueError, AttributeError) as error:
        raise UserError(f"{own} is not a DeepSpeed config: {error}") from None
    for name in config.keys() & {"optimizer", "scheduler"}:
        raise UserError(f"DeepSpeed's config has '{name}'. Remove it, and use regkit's `{name}`.")
    if "bfloat16" in config and "bf16" not in config:  # an older spelling
        config["bf16"] = config.pop("bfloat16")
    micro = trainer.given_micro_batch or max(1, trainer.stride // processes)
    accumulation = max(1, trainer.stride // micro // processes)
    stated = {
        # The batch size itself, but for a job without steps, where that need not divide evenly.
        "train_batch_size": micro * accumulation * processes,
        "train_micro_batch_size_per_gpu": micro,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0.0,  # regkit clips, after it has weighted the gradients
    }
    for name, value in stated.items():
        agreeing = trainer.clip_grad_norm if "clipping" in name else value
        if config.get(name, "auto") not in ("auto", agreeing):
            key = "clip_grad_norm" if "clipping" in name else "batch_size or micro_batch_size"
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


_SCALARS = {"step", "mu_product", "eta", "mu"}
"""The keys of torch's scalar state, which has the shape of a scalar parameter's state."""


def _is_per_element(key: str, value: Any, parameter: Any) -> bool:
    is_like = isinstance(value, Tensor) and value.shape == shards.shape_of(parameter)
    return is_like and key not in _SCALARS


class PortableOptimizer:
    """The optimizer's state by parameter, as torch would have it without ZeRO."""

    def __init__(self, inner: Any, groups: list[list[Any]], zero: Any, utils: Any) -> None:
        self.inner, self.groups, self.zero, self.utils = inner, groups, zero, utils
        self.step, self.parameters = inner.step, [p for group in groups for p in group]
        self.is_stage_3 = hasattr(zero, "sub_group_to_group_id")

    @property
    def param_groups(self) -> Any:
        return self.inner.param_groups

    def _flat(self) -> list[tuple[int, Tensor]]:
        """Return the flat tensors that the optimizer updates, each with the number of its group."""
        if not self.is_stage_3:
            return list(enumerate(self.zero.single_partition_of_fp32_groups))
        return [
            (self.zero.sub_group_to_group_id[n], flat)
            for n, flat in enumerate(self.zero.fp32_partitioned_groups_flat)
        ]

    def _link(self) -> None:
        """Link the state to the parameters again. DeepSpeed does it when only one group has any."""
        if not self.is_stage_3:
            self.zero._hp_optimizer_states_linked = False
            self.zero._lazy_init_hp_params_optimizer_state()

    def state_dict(self) -> dict[str, Any]:
        self._link()
        flats = dict(self._flat())
        samples = {number: self.inner.state.get(flat, {}) for number, flat in flats.items()}
        state, groups = {}, []
        for number, (options, members) in enumerate(
            zip(self.param_groups, self.groups, strict=True)
        ):
            first = sum(map(len, self.groups[:number]))
            groups.append(options | {"params": list(range(first, first + len(members)))})
            for index, parameter in enumerate(members if samples[number] else (), start=first):
                fetch = functools.partial(self.utils.safe_get_full_optimizer_state, parameter)
                state[index], shape = dict(samples[number]), shards.shape_of(parameter)
                for key, value in samples[number].items():
                    if _is_per_element(key, value, flats[number]):
                        whole = functools.partial(fetch, key)
                        state[index][key] = shards.Remote(shape, torch.float32, whole)
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        samples: list[dict[str, Any]] = []
        spread: set[str] = set()
        for options, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
            options.update({name: value for name, value in theirs.items() if name != "params"})
            held = [index for index in theirs["params"] if index in saved["state"]]
            largest = max(held, key=lambda i: shards.size_of(self.parameters[i]), default=-1)
            samples.append(sample := saved["state"].get(largest, {}))
            spread |= {k for k in sample if _is_per_element(k, sample[k], self.parameters[largest])}
        for number, flat in self._flat():
            device = flat.device if self.param_groups[number].get("fused") else "cpu"
            state = self.inner.state[flat] = {}
            for key, value in samples[number].items():
                if key in spread:
                    state[key] = torch.zeros_like(flat)
                elif isinstance(value, Tensor):
                    state[key] = value.to(device, copy=True)
                else:
                    state[key] = copy.deepcopy(value)
        self._link()
        for index, state in saved["state"].items():
            parameter = self.parameters[index]
            for key in sorted(state.keys() & spread):
                if self.is_stage_3:
                    self.utils.safe_set_local_optimizer_state(
                        parameter, shards.zero3_part(parameter, state[key]), key
                    )
                else:
                    self.utils.safe_set_full_optimizer_state(parameter, state[key], key)

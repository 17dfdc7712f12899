"""DeepSpeed's ZeRO."""

import importlib
import logging
import os
import warnings
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from regkit.engine.evaluation import saved_buffers
from regkit.engine.gradients import Gradients
from regkit.engine.settings import RunSettings
from regkit.engine.strategies.deepspeed_state import PortableOptimizer
from regkit.engine.strategies.sharded import Sharded, ShardedGradients
from regkit.kinds.backends import deepspeed_config
from regkit.registry.errors import UserError
from regkit.runtime import collectives, devices, world


class Zero(Sharded):
    def __init__(self, settings: RunSettings) -> None:
        self.config = deepspeed_config(settings.trainer, world.current().size)
        self.stage = self.config["zero_optimization"]["stage"]
        self.forwards_in_step = self.stage == 3
        kind, local_rank = settings.device.type, settings.device.index or world.current().local_rank
        super().__init__(settings)
        variables = {
            "DS_ACCELERATOR": kind,
            "LOCAL_RANK": str(local_rank if kind == "cpu" else settings.device.index),
        }
        self._undo.enter_context(mock.patch.dict(os.environ, variables))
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
        self._optimizer: PortableOptimizer | None = None

    def _place(self, module: nn.Module) -> None:
        for part in reversed(list(module.modules())) if self.stage == 3 else ():  # children first
            if any(not hasattr(p, "ds_id") for p in part.parameters(recurse=False)):
                self._sharded_init.restore(part.parameters())
                self.deepspeed.zero.Init(module=part, config_dict_or_path=self.config)
        self._sharded_init.restore_rest()
        module.to(self.settings.device)
        collectives.broadcast_tensors(list(saved_buffers(module).values()))

    def gradients(self, optimizers: list[Any], modules: list[nn.Module]) -> Gradients:
        if len(modules) != 1 or len(optimizers) > 1:
            raise UserError(
                "DeepSpeed trains one model with one optimizer. Use trainer.strategy=fsdp."
            )
        optimizer = next(iter(optimizers), None)
        if optimizer is None and self.stage < 3:
            return Gradients(self.settings, optimizers, modules)
        groups = [list(group["params"]) for group in optimizer.param_groups] if optimizer else []
        if optimizer and not isinstance(optimizer, torch.optim.Adagrad):
            optimizer.state.clear()  # ZeRO gives it other parameters
        engine = self.deepspeed.initialize(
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
        gradients = _ZeroGradients(self.settings, optimizers, modules)
        gradients.engine, gradients.trained = engine, [p for group in groups for p in group]
        return gradients

    def for_checkpoint(self, part: Any) -> Any:
        return self._optimizer if self._optimizer and part is self._optimizer.inner else part


class _ZeroGradients(ShardedGradients):
    engine: Any
    trained: list[Any]
    can_repeat = False

    def _run_backward(self, loss: Tensor, is_last: bool) -> None:
        engine = self.engine
        engine.set_gradient_accumulation_boundary(is_last)
        # What engine.forward would have arranged, had the task called that and not the model.
        engine.optimizer.clear_backward_seen_flag()
        loss.register_hook(lambda _: engine._backward_prologue())
        engine.backward(loss, scale_wrt_gas=False)
        if not is_last:
            engine.step()  # which only counts the micro-batch

    def own(self, optimizers: Sequence[Any]) -> list[Tensor]:
        if hasattr(self.trained[0], "ds_id"):
            return [
                self.engine.optimizer._get_fp32_grad_state_partition(p, False)[0]
                for p in self.trained
            ]
        if self.engine.optimizer.cpu_offload:  # its copies to the host may still be under way
            devices.wait_for(self.settings.device)
        held = (p for p in self.trained if p._hp_mapping is not None)
        return [p._hp_mapping.get_lp_grad_fragment(p._index_in_param_group) for p in held]

    def stepper(self, optimizer: Any) -> Any:
        return self.engine.step

    def skip(self) -> None:
        raise UserError("DeepSpeed cannot skip an update. Use nan-guard's action: stop, or fsdp.")

    def drop(self) -> None:
        """The engine has."""

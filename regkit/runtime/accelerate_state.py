"""Makes accelerate's global state describe the run, without importing accelerate.

Left alone, it ignores SLURM, and on the CPU each rank takes itself for the only one.
"""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from regkit.runtime import collectives, group, world
from regkit.runtime.patching import patched

_MODULE = "accelerate.state"
_TYPES = {"cuda": "MULTI_GPU", "xpu": "MULTI_XPU"}
_LAUNCHERS = (
    "ACCELERATE_USE_",
    "ACCELERATE_DEEPSPEED_",
    "ACCELERATE_DYNAMO_",
    "ACCELERATE_GRADIENT_",
    "FSDP_",
)
"""The settings of `accelerate launch` that have become `trainer` keys."""
_BYPASS = "ACCELERATE_BYPASS_DEVICE_MAP"
"""Without it, accelerate gives DDP the local rank as its device, even in a task with one GPU."""


@contextmanager
def describing_run(device: torch.device, precision: str, zero_stage: int | None) -> Iterator[None]:
    with ExitStack() as stack:
        hidden = {n: os.environ.pop(n) for n in list(os.environ) if n.startswith(_LAUNCHERS)}
        stack.callback(os.environ.update, hidden)
        if device.index not in (None, world.current().local_rank) and _BYPASS not in os.environ:
            os.environ[_BYPASS] = "true"
            stack.callback(os.environ.pop, _BYPASS, None)
        patch_state = functools.partial(_patch_state, stack, device, precision, zero_stage)
        if _MODULE in sys.modules:
            patch_state(sys.modules[_MODULE])
        else:
            sys.meta_path.insert(0, finder := _AfterImport(patch_state))
            stack.callback(sys.meta_path.remove, finder)
        yield


class _AfterImport:
    def __init__(self, then: Callable[[Any], None]) -> None:
        self._then, self._is_looking = then, False

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != _MODULE or self._is_looking:
            return None
        with patched(self, "_is_looking", True):
            spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_patch(module: Any) -> None:
            execute(module)
            self._then(module)

        spec.loader.exec_module = execute_and_patch
        return spec


def _patch_state(
    stack: ExitStack,
    device: torch.device,
    precision: str,
    zero_stage: int | None,
    state: Any,
) -> None:
    here, partial, whole = world.current(), state.PartialState, state.AcceleratorState
    had_accelerator = bool(whole._shared_state)
    # In place, because each instance's __dict__ is the shared one.
    for shared in (each._shared_state for each in (partial, whole, state.GradientState)):
        stack.callback(shared.update, dict(shared))
        stack.callback(shared.clear)
    whole._shared_state.clear()
    if here.size > 1:
        group.join()
    kind = _TYPES.get(device.type, "MULTI_CPU") if here.size > 1 else "NO"
    true_state = {
        "_cpu": device.type == "cpu",
        "backend": {"NO": None, "MULTI_GPU": "nccl", "MULTI_XPU": "xccl"}.get(kind, "gloo"),
        "device": device,
        "debug": False,
        # Under FSDP this stays plain data parallelism. Only DeepSpeed is reported.
        "distributed_type": state.DistributedType(kind),
        "num_processes": here.size,
        "process_index": here.rank,
        "local_process_index": here.local_rank,
        "fork_launched": False,
    }
    partial._shared_state.update(true_state)

    def with_true_state(self: Any, *_: Any, **__: Any) -> None:
        """Fill in the run's state, also after the reset that TrainingArguments does."""
        self.__dict__ = self._shared_state
        self.__dict__.update(true_state | self.__dict__)

    construct, usual = whole.__init__, precision.replace("fp32", "no")

    def with_runs_settings(
        self: Any, mixed_precision: Any = None, *rest: Any, **options: Any
    ) -> None:
        """Apply the run's settings only on first use, so a job can make its own Accelerator."""
        if whole._shared_state:
            construct(self, mixed_precision, *rest, **options)
            return
        from accelerate.utils import DeepSpeedPlugin, TorchDynamoPlugin

        options |= {"dynamo_plugin": options.get("dynamo_plugin") or TorchDynamoPlugin()}
        construct(self, mixed_precision or usual, *rest, **options | {"_from_accelerator": True})
        if zero_stage:
            self.deepspeed_plugins = DeepSpeedPlugin(zero_stage=zero_stage, zero3_init_flag=False)
            self.deepspeed_plugins.set_mixed_precision(usual)
            self.distributed_type = state.DistributedType.DEEPSPEED
            partial._shared_state["distributed_type"] = self.distributed_type

    stack.enter_context(patched(partial, "__init__", with_true_state))
    stack.enter_context(patched(whole, "__init__", with_runs_settings))
    # While datasets are built, the other ranks wait for the main one in regkit's barrier.
    stack.enter_context(patched(partial, "wait_for_everyone", lambda _: collectives.barrier()))
    if had_accelerator:  # a plugin has made one as it was imported
        whole()

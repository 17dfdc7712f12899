"""The private parts of torch that make a step cheaper, each behind a public fallback."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_run_backward = getattr(torch.autograd.graph, "_engine_run_backward", None)
_set_grad_enabled: Any = getattr(torch._C, "_set_grad_enabled", None)
_fused_sgd = getattr(torch, "_fused_sgd_", None)
_SGD_OPTIONS = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def stepper(optimizer: Any) -> Callable[[], Any]:
    """`optimizer.step`. While nothing listens, without the wrappers for hooks and profilers."""
    module = sys.modules["torch.optim.optimizer"]
    listeners = [
        getattr(owner, f"{prefix}_{when}_hooks", None)
        for owner, prefix in ((optimizer, "_optimizer_step"), (module, "_global_optimizer"))
        for when in ("pre", "post")
    ]
    is_profiling = getattr(torch.autograd, "_profiler_enabled", None)
    own = vars(optimizer).get("step")  # a scheduler puts a wrapper there, and so may a user
    if (
        None in listeners
        or is_profiling is None
        or _set_grad_enabled is None
        or not type(optimizer).__module__.startswith("torch.optim.")
        or optimizer.defaults.get("differentiable")
    ):
        return lambda: optimizer.step()
    bare = inspect.unwrap(type(optimizer).step)
    is_sgd = type(optimizer) is torch.optim.SGD
    is_torchs = own is None or hasattr(own, "_wrapped_by_lr_sched")

    def step() -> Any:
        if (
            any(listeners)
            or is_profiling()
            or not is_torchs
            or vars(optimizer).get("step") is not own
        ):
            return optimizer.step()
        before = torch.is_grad_enabled()
        _set_grad_enabled(False)
        try:
            return None if is_sgd and _step_fused_sgd(optimizer) else bare(optimizer)
        finally:
            _set_grad_enabled(before)

    return step


def _step_fused_sgd(optimizer: Any) -> bool:
    """Calls the kernel as SGD would, without sorting by device. False if the case is not plain."""
    group, *others = optimizer.param_groups
    if others or not group["fused"] or not group["momentum"] or _fused_sgd is None:
        return False
    parameters, gradients, buffers = group["params"], [], []
    for parameter in parameters:
        gradient, buffer = parameter.grad, optimizer.state.get(parameter, {}).get("momentum_buffer")
        if buffer is None or type(gradient) is not Tensor or not gradient.is_cpu:
            return False
        gradients.append(gradient)
        buffers.append(buffer)
    options = {name: group[name] for name in _SGD_OPTIONS}
    _fused_sgd(parameters, gradients, buffers, is_first_step=False, **options)
    return True


def backward(loss: Tensor) -> None:
    """`loss.backward()` for a scalar. Its argument checks show in a small step on the CPU."""
    is_plain = type(loss) is Tensor and loss.is_cpu and loss.dtype is torch.float32
    if _run_backward is None or not (is_plain and loss.requires_grad):
        loss.backward()
    else:
        ones = (_ONE.clone(),)
        _run_backward((loss,), ones, False, False, (), allow_unreachable=True, accumulate_grad=True)

"""The backward pass, optimizers, schedulers and loss scaling."""

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from regkit.runtime.patching import patched

_ONE = torch.ones((), dtype=torch.float32, device="cpu")
_OPTIMIZER_MODULE: Any = sys.modules["torch.optim.optimizer"]


def backward(loss: Tensor) -> None:
    """Do `loss.backward()`, without its argument checks where they are known to pass."""
    if type(loss) is Tensor and loss.is_cpu and loss.dtype is torch.float32 and loss.requires_grad:
        torch.autograd.graph._engine_run_backward(
            (loss,), (_ONE.clone(),), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
    else:
        loss.backward()


def step(optimizer: Any) -> None:
    """Do `optimizer.step()`, without torch's wrappers while no hook or profiler needs them."""
    own = vars(optimizer).get("step")  # a scheduler puts a wrapper there, and so may a user
    if (
        (bare := _without_torchs_wrappers(type(optimizer).step)) is None
        or not type(optimizer).__module__.startswith("torch.optim.")
        or not (own is None or _is_schedulers_wrapper(own))
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _OPTIMIZER_MODULE._global_optimizer_pre_hooks
        or _OPTIMIZER_MODULE._global_optimizer_post_hooks
        or torch.autograd._profiler_enabled()
        or optimizer.defaults.get("differentiable")
    ):
        optimizer.step()
        return
    before = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)
    try:
        bare(optimizer)
    finally:
        torch._C._set_grad_enabled(before)


@functools.cache
def _without_torchs_wrappers(function: Any) -> Any:
    """Unwrap a function, or return None if any of its layers is not torch's."""

    def is_foreign(each: Any) -> bool:
        return not getattr(each, "__globals__", {}).get("__name__", "").startswith("torch.")

    bare = inspect.unwrap(function, stop=is_foreign)
    return None if is_foreign(bare) else bare


def _is_schedulers_wrapper(function: Any) -> bool:
    # functools.wraps copies a marker attribute to a user's wrapper, but not the code.
    return getattr(function, "__globals__", None) is vars(torch.optim.lr_scheduler)


def compiled_backward_without_autocast() -> AbstractContextManager[Any]:
    """Stop torch.compile from assuming that backward runs under the forward pass's autocast."""
    from torch._functorch import config

    return config.patch(backward_pass_autocast="off")  # type: ignore[no-any-return]


def failing_at_recompile_limit() -> AbstractContextManager[Any]:
    """Make torch.compile raise after too many shapes, where it would go on uncompiled."""
    from torch._dynamo import config

    return config.patch(fail_on_recompile_limit_hit=True)  # type: ignore[no-any-return]


def mark_as_stepped(optimizer: Any) -> None:
    """Keep a scheduler from warning if the first update is skipped."""
    optimizer._opt_called = True


def overflow_flags(scaler: torch.amp.GradScaler, optimizer: Any) -> dict[Any, Tensor]:
    """Return the flags by device, after `unscale_`. `step` and `update` read this same dict."""
    return scaler._found_inf_per_device(optimizer)


def _by_device_and_dtype(tensors: Sequence[Tensor]) -> Iterable[list[Tensor]]:
    """Group the tensors so that a GPU needs a few kernels for each group, whatever its length."""
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.device, tensor.dtype].append(tensor)
    return groups.values()


def scale_each(tensors: Sequence[Tensor], factor: float | Tensor) -> None:
    for group in _by_device_and_dtype(tensors):
        own: Any = factor.to(group[0].device) if isinstance(factor, Tensor) else factor
        if group[0].is_cpu and group[0].itemsize < 4 and not isinstance(own, Tensor):
            own = torch.tensor(own, device="cpu")  # a number would be rounded to their dtype
        torch._foreach_mul_(group, own)


def sum_of_squares(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return the sum of all squared values on `device`, computed in float32 at least."""
    total = torch.zeros((), device=device)
    for group in _by_device_and_dtype(tensors):
        norms = torch._foreach_norm(group, 2, torch.promote_types(group[0].dtype, torch.float32))
        total += torch.stack(norms).square().sum().to(device, non_blocking=True)
    return total


def flag_non_finite(tensors: Sequence[Tensor], flag: Tensor, one: Tensor) -> None:
    """Set `flag` to 1 if any value is not finite, in one kernel for float32 on one device."""
    torch._amp_foreach_non_finite_check_and_unscale_(list(tensors), flag, one)


@contextmanager
def fused_adam_on(shard_of: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Pass local shards to Adam's fused kernels during the block, which gives the same values.

    For lists of DTensors, working out the kernel's sharding takes time quadratic in their number.
    """

    def on_shards(kernel: Callable[..., None]) -> Callable[..., None]:
        return lambda *lists, **options: kernel(*([*map(shard_of, e)] for e in lists), **options)

    with (
        patched(torch, "_fused_adam_", on_shards(torch._fused_adam_)),
        patched(torch, "_fused_adamw_", on_shards(torch._fused_adamw_)),
    ):
        yield

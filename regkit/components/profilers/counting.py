"""Counts the FLOPs of a step while it runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.flop_counter import FlopCounterMode

from regkit.runtime.torch_private.dispatch import (
    FLASH_ATTENTION_ON_CPU,
    TorchDispatchMode,
)


def _shape_with_heads(value: Any, heads: int) -> Any:
    """Return a 4D tensor's shape with `heads` heads, and any other value unchanged.

    torch 2.9's formulas refuse fewer heads for keys than for queries, which cost the same.
    """
    has_heads = isinstance(value, Tensor) and value.ndim == 4
    return (value.shape[0], heads, *value.shape[2:]) if has_heads else value


class _Counter(TorchDispatchMode):
    """Applies the formulas of torch's FlopCounterMode to each operator that is dispatched.

    That class itself would change the step's result: it decomposes operators, which rounds
    differently, and it makes a compiled model run eagerly.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self.flops = self.optimizers_at_work = 0
        self.formulas = dict(FlopCounterMode(display=False).flop_registry)
        for on_cpu, on_gpu in FLASH_ATTENTION_ON_CPU.items():  # torch has none for the CPU
            self.formulas.setdefault(on_cpu, self.formulas[on_gpu])

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        formula = self.formulas.get(getattr(func, "overloadpacket", func))
        if formula and not self.optimizers_at_work:
            if "_scaled_dot_product" in str(func):
                args = [_shape_with_heads(each, args[0].shape[1]) for each in args]
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        return result

    def pause(self, *_: Any) -> None:
        self.optimizers_at_work += 1

    def resume(self, *_: Any) -> None:
        self.optimizers_at_work -= 1


@contextmanager
def counting_flops() -> Iterator[_Counter]:
    """Count the FLOPs inside the block, except an optimizer's own, such as Muon's."""
    counter = _Counter()
    with (
        register_optimizer_step_pre_hook(counter.pause),
        register_optimizer_step_post_hook(counter.resume),
        counter,
    ):
        yield counter

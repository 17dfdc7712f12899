"""BatchNorm's running statistics, as one process would leave them after a pass.

Every micro-batch starts from the statistics that the pass began with. The update is linear, so what
each changed can then be applied in the step's order. That needs no hook, and so works compiled too.
It relies on each call being counted in `num_batches_tracked`, and on one momentum for the pass.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from regkit.kinds.batch_layout import BatchLayout
from regkit.registry.errors import UserError
from regkit.runtime import collectives
from regkit.runtime.patching import patched
from regkit.runtime.torch_private.modules import BatchNorm, copy_each

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def has_running_statistics(module: nn.Module) -> bool:
    return isinstance(module, BatchNorm) and all(
        getattr(module, name) is not None for name in STATISTICS
    )


def momentum_fixed(while_true: Callable[[], bool]) -> AbstractContextManager[None]:
    def set_attribute(layer: Any, name: str, value: Any) -> None:
        if name == "momentum" and vars(layer).get(name, value) != value and while_true():
            raise UserError(
                "trainer.exact is not supported when a BatchNorm's momentum changes inside `for "
                "batch in step`. Change it between passes, or set trainer.exact=false."
            )
        super(BatchNorm, layer).__setattr__(name, value)

    return patched(BatchNorm, "__setattr__", set_attribute)


class RunningStatistics:
    """Collects the changes to BatchNorm's statistics in one pass over the micro-batches."""

    def __init__(self, modules: Mapping[str, nn.Module], device: torch.device) -> None:
        self._paths = [path for path, each in modules.items() if has_running_statistics(each)]
        self._layers: list[Any] = [modules[path] for path in self._paths]
        self._device = device
        self._at_start = [each.clone() for each in self._buffers()]
        self._rows = [self._row(self._at_start)] if self._layers else []
        """The statistics at the start, and after each of this rank's micro-batches."""

    def _buffers(self) -> list[Tensor]:
        return [getattr(layer, name).data for name in STATISTICS for layer in self._layers]

    def _row(self, buffers: Sequence[Tensor]) -> Tensor:
        floats, counts = buffers[: -len(self._layers)], buffers[-len(self._layers) :]
        parts = torch.cat(list(floats)), torch.stack(list(counts))
        return torch.cat([each.to(self._device, torch.float64) for each in parts])

    def end_micro_batch(self) -> None:
        if self._layers:
            self._rows.append(self._row(buffers := self._buffers()))
            copy_each(buffers, self._at_start)

    def check_calls_are_counted(self) -> None:
        """Refuse a layer that updates its statistics without counting. This waits for a GPU.

        A subclass that calls `functional.batch_norm` itself may do so.
        """
        if len(self._rows) < 2:
            return
        sizes = [layer.running_mean.numel() for layer in self._layers]
        has_changed = (torch.stack(self._rows[1:]) != self._rows[0]).any(0).cpu()
        means, counts = has_changed[: sum(sizes)].split(sizes), has_changed[-len(sizes) :]
        for path, moved, is_counted in zip(self._paths, means, counts, strict=True):
            if moved.any() and not is_counted:
                raise UserError(
                    f"trainer.exact is not supported when {path} updates its statistics without "
                    "counting. Have it add 1 to num_batches_tracked each time, or set "
                    "trainer.exact=false."
                )

    def apply_in_order(self, layout: BatchLayout) -> None:
        """Apply all ranks' changes in the step's order. All call this, and get the same result."""
        if not self._layers:
            return
        shares = [len(layout.positions(rank)) for rank in range(layout.processes)]
        padding = self._rows[:1] * (1 + max(shares) - len(self._rows))
        by_rank = collectives.all_gather_rows(torch.stack(self._rows + padding))
        changes = [rows[1 : 1 + n] - rows[0] for rows, n in zip(by_rank, shares, strict=True)]
        result, buffers = self._after(by_rank[0, 0], torch.cat(changes)), self._buffers()
        parts = zip(result.split([each.numel() for each in buffers]), buffers, strict=True)
        copy_each(buffers, [part.view(buffer.shape) for part, buffer in parts])

    def _after(self, start: Tensor, changes: Tensor) -> Tensor:
        """Return the statistics after these changes, applied in turn.

        Each change was made from `start`, and would also have decayed the offset so far.
        """
        layers = self._layers
        sizes = [layer.running_mean.numel() for layer in layers] * 2
        layer_of = (torch.arange(len(sizes)) % len(layers)).repeat_interleave(torch.tensor(sizes))
        momentum = torch.tensor(
            [-1.0 if m.momentum is None else m.momentum for m in layers], dtype=torch.float64
        )
        layer_of, momentum = (t.to(self._device, non_blocking=True) for t in (layer_of, momentum))
        before, counted = start.split([sum(sizes), len(layers)])
        moves, calls = changes.split([sum(sizes), len(layers)], dim=1)
        # Integers, as cumsum has no deterministic kernel for floats on a GPU.
        counts = counted + calls.long().cumsum(0)
        # Without a momentum, BatchNorm keeps the plain mean over all its calls.
        is_mean, divisor = momentum < 0, counts.clamp(min=1)
        gains = torch.where(is_mean, (counted + calls) / divisor, 1)[:, layer_of]
        decays = torch.where(is_mean, calls / divisor, 1 - (1 - momentum) ** calls)[:, layer_of]
        offset = torch.zeros_like(before)
        for move, decay in zip(moves * gains, decays, strict=True):
            offset += move - decay * offset
        return torch.cat([before + offset, counts[-1]])

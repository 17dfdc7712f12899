"""The default strategy: every rank has the whole model, and gradients are all-reduced in buckets.

DistributedDataParallel would regroup its buckets after each start, which changes the order of the
sum and so the bits of a resumed run. It would also hide the model's own methods behind a wrapper,
and need to be told about unused parameters.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

import torch
import torch.distributed as distributed
from torch import Tensor, nn

from regkit.engine.holdings import parameters_of
from regkit.engine.settings import RunSettings
from regkit.engine.strategies.base import Strategy
from regkit.registry.errors import UserError
from regkit.runtime import collectives
from regkit.runtime.torch_private.dataloader import version_of
from regkit.runtime.torch_private.distributed import splitting_backend


class DDP(Strategy):
    on_device: ClassVar[dict[str, str]] = {"xla": "regkit.engine.strategies.xla:XLA"}
    when_exact = "regkit.engine.strategies.exact:Exact"
    takes_token_batches = True

    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        self._buckets: dict[tuple[int, ...], GradientBuckets] = {}
        self._overlaps = False

    def _compile_whole(self, module: nn.Module, backend: str) -> None:
        """Compile a graph for each bucket, since one graph yields its gradients only at its end."""
        is_alone = self.settings.layout.processes == 1
        split = backend if is_alone else splitting_backend(backend, collectives.BUCKET_BYTES)
        self._compile(module, split)

    def start(self, optimizers: list[Any], plain: bool = False) -> None:
        super().start(optimizers)
        # Any other job may edit a gradient through `.data` after its bucket has gone.
        # With SyncBatchNorm, ranks could send a bucket on different sides of its collectives.
        self._overlaps = plain and len(optimizers) == 1 and not self._syncs_statistics

    def _backward(self, loss: Tensor | None, is_last: bool) -> None:
        if is_last and self.settings.layout.processes > 1 and self._overlaps:
            buckets = self._buckets_for(self.optimizers)
            with buckets.overlapping() if buckets else nullcontext():
                super()._backward(loss, is_last)
        else:
            super()._backward(loss, is_last)

    def _all_reduce(self, optimizers: Sequence[Any], totals: Tensor) -> Tensor:
        if buckets := self._buckets_for(optimizers):
            return buckets.finish(totals, self._overlaps)
        collectives.reduce_tensors([totals])  # every parameter is frozen for now
        return totals

    def _buckets_for(self, optimizers: Sequence[Any]) -> "GradientBuckets | None":
        trained = {id(p) for p in parameters_of(optimizers) if p.requires_grad}
        parameters = [p for p in self._parameters if id(p) in trained]
        if not parameters:
            return None
        key = tuple(map(id, parameters))  # it changes when a hook freezes or unfreezes a layer
        if key not in self._buckets:
            self._buckets[key] = GradientBuckets(parameters)
        return self._buckets[key]

    def close(self) -> None:
        for each in self._buckets.values():
            each.close()


class GradientBuckets:
    """All but the last bucket are all-reduced while the backward pass goes on."""

    def __init__(self, parameters: list[Tensor]) -> None:
        """Cut `parameters`, which are in the order of their use, into buckets."""
        # Gradients arrive roughly in reverse. The last bucket waits for the update.
        self.buckets = collectives.buckets(reversed(parameters), collectives.BUCKET_BYTES)
        self._parameters = [parameter for bucket in self.buckets for parameter in bucket]
        self._sizes = [[parameter.numel() for parameter in bucket] for bucket in self.buckets]
        self._all_used = torch.ones(
            len(self._parameters), dtype=torch.float32, device=self.buckets[-1][0].device
        )
        self._sent: list[tuple[Tensor, Any]] = []
        self._missing: list[set[int]] | None = None
        self._is_stale = False
        self._as_sent: list[tuple[Tensor, Tensor, int]] = []
        """The sent buckets' parameters, each with its gradient and that one's version."""
        self._handles = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._arrived, number))
            for number, bucket in enumerate(self.buckets[:-1])
            for parameter in bucket
        ]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _arrived(self, number: int, parameter: Tensor) -> None:
        if number < len(self._sent):
            self._is_stale = True  # a second backward pass, or reentrant checkpointing
        elif self._missing is not None:
            self._missing[number].discard(id(parameter))
            # Always in order, which is the one thing that all ranks agree on.
            while len(self._sent) < len(self._missing) and not self._missing[len(self._sent)]:
                self._send()

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """Send each bucket once it is full, during the last backward pass before an update."""
        self._missing = [set(map(id, bucket)) for bucket in self.buckets[:-1]]
        try:
            yield
        finally:
            self._missing = None
        self._send_all_but_last()

    def _send_all_but_last(self) -> None:
        while len(self._sent) < len(self.buckets) - 1:
            self._send()

    def _send(self) -> None:
        flat, bucket = self._next_bucket(), self.buckets[len(self._sent)]
        self._as_sent += [(p, p.grad, version_of(p.grad)) for p in bucket if p.grad is not None]
        self._sent.append((flat, distributed.all_reduce(flat, async_op=True)))

    def _next_bucket(self, *extra: Tensor) -> Tensor:
        bucket = self.buckets[len(self._sent)]
        if any(p.grad is not None and p.grad.is_sparse for p in bucket):
            raise UserError("Sparse gradients work in one process only. Use sparse=False.")
        parts = [p.new_zeros(p.numel()) if p.grad is None else p.grad.reshape(-1) for p in bucket]
        flat = torch.cat([*parts, *extra])
        return flat.to(torch.promote_types(flat.dtype, torch.float32))

    @torch.no_grad()
    def finish(self, totals: Tensor, may_have_sent: bool) -> Tensor:
        """Put the sums in `.grad`, and return the sum of `totals`, which travel with them."""
        self._send_all_but_last()
        self._is_stale |= any(p.grad is not g or version_of(g) != v for p, g, v in self._as_sent)
        # If any rank sent a bucket too early, all ranks have to send theirs again.
        if may_have_sent and self._sent and collectives.all_reduce_max([int(self._is_stale)])[0]:
            for _, work in self._sent:
                work.wait()
            self._sent = []
            self._send_all_but_last()
        self._is_stale, self._as_sent = False, []
        used, flags = [p.grad is not None for p in self._parameters], self._all_used
        if not all(used):
            flags = torch.tensor(used, dtype=torch.float32).to(flags.device, non_blocking=True)
        distributed.all_reduce(last := self._next_bucket(flags, totals.to(flags.device)))
        for _, work in self._sent:
            work.wait()
        sums = [*(flat for flat, _ in self._sent), last]
        tail = last[-len(used) - len(totals) :].real
        # A parameter that no rank used keeps no gradient, as in one process.
        used_anywhere = iter(used if all(used) else tail[: len(used)].tolist())
        for bucket, sizes, flat in zip(self.buckets, self._sizes, sums, strict=True):
            for parameter, part in zip(bucket, flat[: sum(sizes)].split(sizes), strict=True):
                if next(used_anywhere):
                    parameter.grad = _shaped_like(parameter, part)
        self._sent = []
        return tail[len(used) :].float()


def _shaped_like(parameter: Tensor, flat: Tensor) -> Tensor:
    gradient = flat.view(parameter.shape)
    if parameter.is_contiguous() and parameter.dtype == flat.dtype:
        return gradient
    return torch.empty_like(parameter).copy_(gradient)

"""Adds up the ranks' gradients, in buckets that are sent while the backward pass goes on.

DistributedDataParallel would regroup its buckets after each start, which changes the order of the
sum and so the bits of a resumed run. It would also hide the model's own methods behind a wrapper,
and need to be told about unused parameters.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from regkit.registry.errors import UserError
from regkit.runtime import collectives


class GradientBuckets:
    def __init__(self, parameters: list[Tensor]) -> None:
        # Gradients arrive roughly in reverse. The last bucket waits for the update.
        self.buckets = collectives.buckets(reversed(parameters), collectives.BUCKET_BYTES)
        self._parameters = [parameter for bucket in self.buckets for parameter in bucket]
        self._sizes = [[parameter.numel() for parameter in bucket] for bucket in self.buckets]
        self._all_used = torch.ones(
            len(parameters), dtype=torch.float32, device=self.buckets[-1][0].device
        )
        self._sent: list[tuple[Tensor, Any]] = []
        self._missing: list[set[int]] | None = None
        self._is_stale = False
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
        """Around the last backward pass before an update."""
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
        flat = self._next_bucket()
        self._sent.append((flat, distributed.all_reduce(flat, async_op=True)))

    def _next_bucket(self, *extra: Tensor) -> Tensor:
        bucket = self.buckets[len(self._sent)]
        if any(p.grad is not None and p.grad.is_sparse for p in bucket):
            raise UserError("Sparse gradients work in one process only. Use sparse=False.")
        parts = [p.new_zeros(p.numel()) if p.grad is None else p.grad.reshape(-1) for p in bucket]
        flat = torch.cat([*parts, *extra])
        return flat.to(torch.promote_types(flat.dtype, torch.float32))

    @torch.no_grad()
    def finish(self, totals: Tensor) -> Tensor:
        """Leaves the sums in `.grad`. Returns the sum of `totals`, which travel with them."""
        if self._sent and collectives.all_reduce_max([int(self._is_stale)])[0]:
            for _, work in self._sent:
                work.wait()
            self._sent = []
        self._is_stale = False
        self._send_all_but_last()
        used, flags = [p.grad is not None for p in self._parameters], self._all_used
        if not all(used):
            flags = torch.tensor(used, dtype=torch.float32).to(flags.device, non_blocking=True)
        collectives.sum_now(last := self._next_bucket(flags, totals.to(flags.device)))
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

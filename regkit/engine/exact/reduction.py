"""Finishes the pairwise tree across the ranks, a bucket of gradients at a time."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from regkit.engine.exact.tree import Gradients, PairwiseSum, Subtree, as_real, subtrees_of
from regkit.kinds.batch_layout import BatchLayout
from regkit.runtime import collectives
from regkit.runtime.torch_private.dataloader import version_of


class _Exchange:
    """An all-to-all gives each rank one slice of every subtree. It sums that, and all gather it."""

    def __init__(self, own: Sequence[Subtree], bucket: list[Tensor], layout: BatchLayout) -> None:
        """Start the all-to-all. `own` is only read."""
        self.bucket, self._ranks = bucket, layout.processes
        self._sizes, like = [as_real(key).numel() for key in bucket], as_real(bucket[0])
        width = -(-sum(self._sizes) // self._ranks)
        padding, merged = like.new_zeros(width * self._ranks - sum(self._sizes)), PairwiseSum()
        for start, size, gradients in own:
            flat = torch.cat([*(_flat(gradients, key) for key in bucket), padding])
            merged.append(start, size, {bucket[0]: flat.view(self._ranks, width)})
        rows = [each.gradients[bucket[0]] for each in merged.subtrees]
        sent = torch.stack(rows, dim=1).view(-1, width) if rows[1:] else rows[0]
        by_rank = [subtrees_of(layout.positions(rank)) for rank in range(self._ranks)]
        self._spans = [span for each in by_rank for span in each]
        self._result = like.new_empty(len(self._spans), width)
        counts = list(map(len, by_rank)), [len(rows)] * self._ranks
        self._work: Any = distributed.all_to_all_single(self._result, sent, *counts, async_op=True)

    def gather(self) -> None:
        self._work.wait()
        tree, key = PairwiseSum(), self.bucket[0]
        for span, row in zip(self._spans, self._result, strict=True):
            tree.append(*span, {key: row})
        own = tree.total()[key]
        self._result = own.new_empty(self._ranks, len(own))
        self._work = distributed.all_gather(list(self._result), own, async_op=True)

    def sums(self) -> Gradients:
        self._work.wait()
        parts = self._result.view(-1)[: sum(self._sizes)].split(self._sizes)
        sums = {key: torch.empty_like(key) for key in self.bucket}
        for whole, part in zip(map(as_real, sums.values()), parts, strict=True):
            whole.copy_(part.view(whole.shape))
        return sums


def _flat(gradients: Gradients, key: Tensor) -> Tensor:
    if key in gradients:
        return as_real(gradients[key]).reshape(-1)
    # Adding -0.0 changes no bit, while -0.0 + 0.0 is 0.0.
    return as_real(key).new_full([as_real(key).numel()], -0.0)


class Reduction:
    """Sums one pass over all ranks. Each element is summed alone, so the buckets change no bit."""

    def __init__(self, layout: BatchLayout, overlapped: Sequence[Tensor]) -> None:
        """Send all but one bucket of `overlapped`, which is in order of use, during backward."""
        self.own, self.layout = PairwiseSum(), layout
        self._buckets = collectives.buckets(reversed(overlapped), collectives.BUCKET_BYTES)[:-1]
        self._early: list[_Exchange] = []
        self._as_sent: list[tuple[Tensor, Tensor, int]] = []
        self.is_stale = False
        """Whether a gradient changed after it was sent, as under reentrant checkpointing."""

    @contextmanager
    def overlapping(self, position: int) -> Iterator[None]:
        """Send each bucket once it is full, during a backward pass of the last micro-batch."""
        missing = [set(bucket) for bucket in self._buckets]

        def arrived(number: int, parameter: Tensor) -> None:
            if parameter.grad is not None and not parameter.grad.is_sparse:
                missing[number].discard(parameter)
            # Always in order, which is the one thing that all ranks agree on.
            while len(self._early) < len(missing) and not missing[len(self._early)]:
                leaf: Any = {each: each.grad for each in self._buckets[len(self._early)]}
                self._as_sent += [(key, each, version_of(each)) for key, each in leaf.items()]
                self._send([*self.own.subtrees, Subtree(position, 1, leaf)])

        with ExitStack() as hooks:
            for number, bucket in enumerate(self._buckets):
                for each in (each for each in bucket if each.requires_grad):
                    hook = functools.partial(arrived, number)
                    hooks.enter_context(each.register_post_accumulate_grad_hook(hook))
            yield

    @torch.no_grad()
    def _send(self, own: Sequence[Subtree]) -> None:
        self._early.append(_Exchange(own, self._buckets[len(self._early)], self.layout))
        if len(self._early) > 1:
            self._early[-2].gather()

    def check_sent(self) -> None:
        """Set `is_stale` if a sent gradient has changed. Call this while it is still in `.grad`."""
        self.is_stale |= any(p.grad is not g or version_of(g) != v for p, g, v in self._as_sent)
        self._as_sent.clear()

    @torch.no_grad()
    def send_rest(self) -> None:
        """Catch up with the ranks that have sent more, ahead of any other collective."""
        while len(self._early) < len(self._buckets):
            self._send(self.own.subtrees)
        if self._early:
            self._early[-1].gather()

    @torch.no_grad()
    def finish(self, keys: Sequence[Tensor], is_any_stale: bool) -> Gradients:
        """Return the whole tree's sums. `keys` are those that any rank has, in one order."""
        sums: Gradients = {}
        if self.layout.processes == 1:
            sums = self.own.total()
            # Some kernels round by the alignment, so none may be a view into a larger tensor.
            views = (key for key, each in sums.items() if each.storage_offset())
            return sums | {key: torch.empty_like(key).copy_(sums[key]) for key in views}
        while self._early:
            if is_any_stale:
                self._early.pop().sums()
            else:
                self._free(self._early[-1].bucket)
                sums |= self._early.pop().sums()
        rest = [key for key in keys if key not in sums]
        for bucket in collectives.buckets(rest, collectives.BUCKET_BYTES):
            exchange = _Exchange(self.own.subtrees, bucket, self.layout)
            self._free(bucket)
            exchange.gather()
            sums |= exchange.sums()
        return {key: sums[key] for key in keys}

    def _free(self, bucket: list[Tensor]) -> None:
        for subtree in self.own.subtrees:
            for key in bucket:
                subtree.gradients.pop(key, None)

"""Sums gradients over one fixed pairwise tree, whose leaves are a step's micro-batches in order.

Floating-point addition is not associative, so the tree may not depend on who holds which leaf.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as distributed
from torch import Tensor

from regkit.kinds.batch_layout import BatchLayout
from regkit.runtime import collectives

Gradients = dict[Tensor, Tensor]
"""By parameter. One that a micro-batch has not used is left out."""


class Subtree(NamedTuple):
    start: int
    size: int
    gradients: Gradients


class PairwiseSum:
    """Takes neighbouring subtrees from left to right, and adds in their tensors' own memory."""

    def __init__(self) -> None:
        self.subtrees: list[Subtree] = []

    def append(self, start: int, size: int, gradients: Gradients) -> None:
        """Merges two siblings as soon as both are there, as a binary counter carries."""
        while self.subtrees and self.subtrees[-1].size == size and start % (2 * size):
            left = self.subtrees.pop()
            start, size, gradients = left.start, 2 * size, add_into(left.gradients, gradients)
        self.subtrees.append(Subtree(start, size, gradients))

    def total(self) -> Gradients:
        """Unless the leaves number a power of two, what is left is added from the right."""
        total: Gradients = {}
        while self.subtrees:
            total = add_into(self.subtrees.pop().gradients, total)
        return total


def add_into(left: Gradients, right: Gradients) -> Gradients:
    """Empties `right`, so that its memory is freed."""
    while right:
        key, value = right.popitem()
        if key in left:
            _real(left[key]).add_(_real(value))
        else:
            left[key] = value
    return left


def _real(tensor: Tensor) -> Tensor:
    """A complex `add_` multiplies by 1 + 0j first, which can change the sign of a zero."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


@functools.cache
def subtrees_of(positions: range) -> list[tuple[int, int]]:
    """The start and size of each subtree that these micro-batches leave."""
    tree = PairwiseSum()
    for position in positions:
        tree.append(position, 1, {})
    return [(each.start, each.size) for each in tree.subtrees]


def most_copies(layout: BatchLayout) -> int:
    """How many copies of the gradient a rank holds at a time, with the one that is being made."""
    shares = map(layout.positions, range(layout.processes))
    return 1 + max(len(subtrees_of(share[:done])) for share in shares for done in range(len(share)))


def all_reduce(own: PairwiseSum, keys: Sequence[Tensor], layout: BatchLayout) -> Gradients:
    """The whole tree's sums, on every rank. `keys` are those that any rank has, in one order."""
    sums: Gradients = {}
    if layout.processes == 1:
        sums = own.total()
        # Some kernels round by the alignment, so none may be a view into a larger tensor.
        return sums | {key: _copied(key, v) for key, v in sums.items() if v.storage_offset()}
    for bucket in collectives.buckets(keys, collectives.BUCKET_BYTES):
        sizes = [_real(key).numel() for key in bucket]
        flat = _all_reduce_bucket(own, bucket, sum(sizes), layout)
        for key, part in zip(bucket, flat.split(sizes), strict=True):
            sums[key] = torch.empty_like(key)
            _real(sums[key]).copy_(part.view(_real(key).shape))
    return sums


def _copied(key: Tensor, value: Tensor) -> Tensor:
    return torch.empty_like(key).copy_(value)


def _all_reduce_bucket(
    own: PairwiseSum, bucket: list[Tensor], size: int, layout: BatchLayout
) -> Tensor:
    """An all-to-all gives each rank one slice of every subtree. It sums that; all gather it."""
    ranks, like = layout.processes, _real(bucket[0])
    width, count = -(-size // ranks), len(own.subtrees)
    padding = like.new_zeros(width * ranks - size)
    pieces = (
        piece
        for subtree in own.subtrees
        for piece in (*(_take(subtree.gradients, key) for key in bucket), padding)
    )
    sent = torch.cat(list(pieces)).view(count, ranks, width).transpose(0, 1).reshape(-1, width)
    by_rank = [subtrees_of(layout.positions(rank)) for rank in range(ranks)]
    spans = [span for each in by_rank for span in each]
    received = like.new_empty(len(spans), width)
    distributed.all_to_all_single(
        received, sent.contiguous(), list(map(len, by_rank)), [count] * ranks
    )
    tree = PairwiseSum()
    for span, row in zip(spans, received, strict=True):
        tree.append(*span, {like: row})
    return collectives.all_gather_rows(tree.total()[like]).view(-1)[:size]


def _take(gradients: Gradients, key: Tensor) -> Tensor:
    if key in gradients:
        return _real(gradients.pop(key)).reshape(-1)
    # Adding -0.0 changes no bit, while -0.0 + 0.0 is 0.0.
    return _real(key).new_full([_real(key).numel()], -0.0)

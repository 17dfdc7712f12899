"""Sums gradients over one fixed pairwise tree, whose leaves are a step's micro-batches in order.

Floating-point addition is not associative, so the tree may not depend on who holds which leaf.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from regkit.kinds.batch_layout import BatchLayout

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
        """Add a subtree, and merge siblings once both are there, as a binary counter carries."""
        while self.subtrees and self.subtrees[-1].size == size and start % (2 * size):
            left = self.subtrees.pop()
            start, size, gradients = left.start, 2 * size, add_into(left.gradients, gradients)
        self.subtrees.append(Subtree(start, size, gradients))

    def total(self) -> Gradients:
        """Return the sum. Unless the leaves number a power of two, add the rest from the right."""
        total: Gradients = {}
        while self.subtrees:
            total = add_into(self.subtrees.pop().gradients, total)
        return total


def add_into(left: Gradients, right: Gradients) -> Gradients:
    """Add `right` to `left` in place, and empty `right` so that its memory is freed."""
    while right:
        key, value = right.popitem()
        if key in left:
            as_real(left[key]).add_(as_real(value))
        else:
            left[key] = value
    return left


def as_real(tensor: Tensor) -> Tensor:
    """View a complex tensor as real: its `add_` multiplies by 1 + 0j, so -0.0 may become 0.0."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


@functools.cache
def subtrees_of(positions: range) -> list[tuple[int, int]]:
    """Return the start and size of each subtree that these micro-batches leave."""
    tree = PairwiseSum()
    for position in positions:
        tree.append(position, 1, {})
    return [(each.start, each.size) for each in tree.subtrees]


def most_copies(layout: BatchLayout) -> int:
    """Count the copies of the gradient that a rank holds at most, with the one being computed."""
    shares = map(layout.positions, range(layout.processes))
    return 1 + max(len(subtrees_of(share[:done])) for share in shares for done in range(len(share)))

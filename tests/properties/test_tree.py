"""The sum over micro-batches has one value, however they are dealt."""

import math

import torch
from hypothesis import strategies as st
from property_support import for_all

from regkit.engine.exact.tree import PairwiseSum, most_copies
from regkit.kinds.batch_layout import BatchLayout

KEY = torch.zeros(64)
layouts = st.integers(1, 70).flatmap(
    lambda count: st.integers(1, count).map(lambda ranks: BatchLayout(count, 1, ranks))
)


def by_recursion(leaves):
    """The left half is the largest power of two that leaves something for the right."""
    if len(leaves) == 1:
        return leaves[0]
    half = 2 ** (len(leaves) - 1).bit_length() // 2
    return by_recursion(leaves[:half]) + by_recursion(leaves[half:])


@for_all(layouts, st.integers(0, 2**31), examples=100)
def test_any_ranks_give_the_same_tree(layout, seed):
    leaves = torch.randn(layout.count, 64, generator=torch.Generator().manual_seed(seed)).exp()
    whole, held = PairwiseSum(), 0
    for rank in range(layout.processes):
        own = PairwiseSum()
        for position in layout.positions(rank):
            assert layout.rank_of(position) == rank
            held = max(held, len(own.subtrees) + 1)
            own.append(position, 1, {KEY: leaves[position].clone()})
        for subtree in own.subtrees:
            whole.append(*subtree)
    assert whole.total()[KEY].equal(by_recursion(leaves))
    share = math.ceil(layout.count / layout.processes)
    assert held == most_copies(layout) <= max(1, 2 * math.log2(share))
    if layout.processes == 1 or (share.bit_count() == 1 and layout.count % layout.processes == 0):
        assert held <= 1 + math.log2(share)

"""Through the readers that ranks use, with datasets whose samples are their own numbers."""

import pytest
from hypothesis import strategies as st
from property_support import for_all

import regkit
from regkit.components.samplers import Shuffle
from regkit.engine.data.fetching import EvalLayout, EvalReader, Fetcher, StepReader
from regkit.kinds.batch_layout import BatchLayout, steps_in


class Numbers(list):
    collate = list
    draws_nothing = True


def fetcher(size):
    return Fetcher("train", Numbers(range(size)), [], 0)


def trained_on(size, split, seed, steps):
    ranks = [
        StepReader(fetcher(size), Shuffle(size, split.batch_size, seed), split, rank)
        for rank in range(split.processes)
    ]
    batches = [batch for step in steps for rank in ranks for batch in rank.read(step).batches]
    assert set(map(len, batches)) == {split.micro_batch_size}
    return [sample for batch in batches for sample in batch]


@for_all(
    st.integers(1, 300), *[st.integers(1, 6)] * 3, st.integers(0, 2**70), st.booleans(), examples=40
)
def test_each_sample_once_an_epoch(size, micro, accumulated, processes, seed, is_late):
    batch = micro * accumulated * processes
    first = size * 10**6 * is_late  # a step at which an epoch begins
    steps = range(first, first + steps_in(2, size, batch))
    order = trained_on(size, BatchLayout.of(batch, micro, processes), seed, steps)
    assert 2 * size <= len(order) < 2 * size + batch
    assert sorted(order[:size]) == sorted(order[size : 2 * size]) == list(range(size))
    assert order == trained_on(size, BatchLayout.of(batch, None, 1), seed, steps)


@for_all(st.integers(1, 24), st.integers(1, 8), st.integers(1, 6))
def test_a_batch_that_cannot_be_dealt_evenly_is_refused(batch, micro, processes):
    if batch in range(0, 25, micro * processes):
        assert (
            len(BatchLayout.of(batch, micro, processes).positions(0)) * micro * processes == batch
        )
    else:
        with pytest.raises(regkit.UserError, match=f"batch_size {batch} "):
            BatchLayout.of(batch, micro, processes)


@for_all(st.integers(1, 60), st.integers(1, 9), st.integers(1, 5), st.booleans())
def test_each_sample_once_an_evaluation(size, chunk, ranks, together):
    seen = []
    for rank in range(ranks):
        layout = EvalLayout(chunk, None, rank, ranks, together)
        reader, (number, stride) = EvalReader(fetcher(size), layout), layout.first_and_stride
        while loaded := reader.read(number):
            seen += loaded.batches[0]
            number += stride
    assert sorted(seen) == list(range(size))

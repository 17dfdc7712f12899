import collections
import tracemalloc

import numpy
import pytest

import regkit
from regkit.components.permutation import shuffled
from regkit.components.samplers import Balanced, Bucketed, Shuffle


def drawn(sampler, steps):
    return [index for step in range(steps) for index in sampler.indices(step)]


def test_the_order_is_fixed_for_good():
    """Stored runs resume through it."""
    assert Shuffle(10, 12, 0).indices(0) == [3, 7, 1, 8, 4, 2, 5, 9, 6, 0, 0, 1]


def test_any_step_directly_and_another_order_for_each_seed_and_epoch():
    sampler = Shuffle(100, 100, 0)
    assert sampler.indices(5000) == Shuffle(100, 100, 0).indices(5000) != sampler.indices(5001)
    assert sampler.indices(0) != Shuffle(100, 100, 1).indices(0)


def test_small_permutations_are_equally_likely():
    orders = shuffled(numpy.arange(4 * 48_000), 4, 0).reshape(-1, 4)
    counts = collections.Counter(map(tuple, orders.tolist()))
    assert len(counts) == 24
    assert min(counts.values()) > 1800 and max(counts.values()) < 2200


def test_a_billion_rows_take_no_memory():
    tracemalloc.start()
    indices = Shuffle(10**9, 64, 0).indices(10**7)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * 2**20
    assert len(set(indices)) == 64 and 10**8 < max(indices) < 10**9


class Labelled(list):
    labels = lengths = property(list)


def test_balanced_draws_classes_equally_and_reaches_every_sample():
    dataset = Labelled([0] * 90 + [5] * 7 + [9] * 3)
    order = drawn(Balanced(dataset, 9, 0), 30)
    assert collections.Counter(dataset[index] for index in order) == {0: 90, 5: 90, 9: 90}
    assert set(order) == set(range(100))


def test_bucketed_groups_lengths_and_drops_nothing():
    dataset = Labelled(numpy.random.default_rng(0).integers(1, 200, 400).tolist())
    sampler = Bucketed(dataset, 8, 0)
    assert sorted(drawn(sampler, 50)) == list(range(400))
    lengths = numpy.array(dataset)[drawn(sampler, 50)].reshape(50, 8)
    assert numpy.ptp(lengths, axis=1).mean() < 10
    assert lengths[:, 0].tolist() != sorted(lengths[:, 0])


def test_a_missing_attribute_is_named():
    with pytest.raises(regkit.UserError, match="`lengths`, with one value for each of its 2"):
        Bucketed([1, 2], 1, 0)


@pytest.mark.parametrize(("size", "pool"), [(480, 50), (403, 50), (101, 3), (5, 50)])
def test_whole_epochs_of_bucketed_have_the_samples_that_shuffle_has(size, pool):
    dataset = Labelled(numpy.random.default_rng(0).integers(1, 200, size).tolist())
    for epochs in (1, 2, 3):
        steps = -(-epochs * size // 8)
        bucketed = drawn(Bucketed(dataset, 8, 0, pool), steps)
        assert sorted(bucketed) == sorted(drawn(Shuffle(size, 8, 0), steps))

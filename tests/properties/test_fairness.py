"""Over many epochs, each sample is drawn as often as its weight says."""

from collections import Counter

import numpy
import pytest

import regkit

SEEDS = range(12)


class Named:
    """Stored by class, as a folder of images is."""

    def __init__(self, source, size, random):
        self.source, self.lengths = source, random.integers(1, 200, size)
        self.labels = numpy.sort(numpy.arange(size) % 2)

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return self.source, int(index)


def random_mixture(seed):
    random = numpy.random.default_rng(seed)
    sizes, shares = random.integers(8, 90, 3), random.integers(1, 4, 3)
    parts = [Named(source, size, random) for source, size in enumerate(sizes)]
    return regkit.Dataset.load("mixture", datasets=parts, weights=shares.tolist()), sizes, shares


def draw(name, dataset, steps, seed, batch_size=8):
    size = {"size": len(dataset)} if name == "shuffle" else {}
    sampler = regkit.Sampler.load(name, dataset=dataset, batch_size=batch_size, seed=seed, **size)
    return [[dataset[index] for index in sampler.indices(step)] for step in range(steps)]


def counts_of(batches):
    return Counter(sample for batch in batches for sample in batch)


@pytest.mark.parametrize("name", ["shuffle", "bucketed"])
@pytest.mark.parametrize("seed", SEEDS)
def test_each_sample_of_a_mixture_gets_its_share(name, seed):
    mixture, sizes, shares = random_mixture(seed)
    steps = 40 * len(mixture) // 8
    counts = counts_of(draw(name, mixture, steps, seed))
    for source, (size, share) in enumerate(zip(sizes, shares, strict=True)):
        expected = steps * 8 * share / shares.sum() / size
        drawn = [counts[source, index] for index in range(size)]
        assert drawn == pytest.approx([expected] * size, rel=0.07)


@pytest.mark.parametrize("seed", SEEDS)
def test_balanced_favours_no_sample_of_a_mixture_within_its_class(seed):
    mixture, sizes, _ = random_mixture(seed)
    counts = counts_of(draw("balanced", mixture, 60 * len(mixture) // 8, seed))
    by_class = Counter()
    for source, part in enumerate(mixture.datasets):
        for label in (0, 1):
            drawn = [
                counts[source, index]
                for index in range(sizes[source])
                if part.labels[index] == label
            ]
            assert max(drawn) <= 1.07 * min(drawn)
            by_class[label] += sum(drawn)
    assert abs(by_class[0] - by_class[1]) <= 1


def test_a_mixture_inside_a_mixture_is_fair_too():
    random = numpy.random.default_rng(0)
    a, b, c = (Named(source, size, random) for source, size in enumerate((30, 20, 90)))
    inner = regkit.Dataset.load("mixture", datasets=[a, b], weights=[1, 1])
    outer = regkit.Dataset.load("mixture", datasets=[inner, c], weights=[1, 1])
    counts = counts_of(draw("shuffle", outer, 200 * 180 // 8, 0))
    assert [counts[1, index] for index in range(20)] == pytest.approx([450] * 20, rel=0.07)


def test_read_in_order_a_mixture_favours_no_end_of_a_dataset():
    random = numpy.random.default_rng(0)
    parts = [Named(0, 1500, random), Named(1, 1000, random)]
    mixture = regkit.Dataset.load("mixture", datasets=parts, weights=[1, 1])
    samples = [mixture[index] for index in range(1500, 3000)]
    assert mixture.labels[1500:].tolist() == [parts[1].labels[index] for _, index in samples]
    assert mixture.labels[1500:].mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_bucketed_repeats_no_more_than_shuffle_and_still_saves_padding(is_mixed, seed):
    random = numpy.random.default_rng(seed)
    dataset = random_mixture(seed)[0] if is_mixed else Named(0, random.integers(50, 300), random)
    parts = getattr(dataset, "datasets", [dataset])
    steps, found = 10 * min(50, len(dataset) // 8), {}
    for name in ("shuffle", "bucketed"):
        batches = draw(name, dataset, steps, seed)
        repeats = [len(batch) - len(set(batch)) for batch in batches]
        longest = [max(parts[source].lengths[index] for source, index in b) for b in batches]
        found[name] = numpy.array([sum(repeats), max(repeats), sum(longest) + 1])
    assert (found["bucketed"] <= found["shuffle"] - [0, 0, 1]).all()

"""regkit seeds the RNG objects that a dataset or a transform holds."""

import copy
import functools
import pickle
import random
from types import SimpleNamespace

import numpy
import pytest
import torch
from support import add_parts, assert_same_run, assert_same_weights, resume, train, train_by_cli
from torch.utils.data import ConcatDataset, Subset

import regkit
from regkit.engine.data.fetching import EvalLayout, Fetcher
from regkit.engine.data.streams import EvalStream, StepStream
from regkit.kinds.batch_layout import BatchLayout

SHORT = "trainer={steps:12,eval_every:4}", "model.classes=3"
TWO, STOP = "trainer.workers=2", "hooks.fault.at={7:SIGTERM}"


def torch_generator(seed):
    generator = torch.Generator()
    generator.seed() if seed is None else generator.manual_seed(seed)
    return generator


MAKERS = [
    random.Random,
    numpy.random.default_rng,
    numpy.random.RandomState,
    numpy.random.Philox,
    lambda seed: numpy.random.RandomState(numpy.random.PCG64(seed)),
    torch_generator,
]


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), generator=generator, dtype=torch.float64).item()
    if isinstance(generator, numpy.random.BitGenerator):
        return generator.random_raw() / 2**64
    return float(generator.random())


class Drawing:
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.function()

    def collate(self, samples):
        return samples


class Noise:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self):
        return draw(self.generator)


class SlottedNoise:
    __slots__ = ("generator",)
    __init__, __call__ = Noise.__init__, Noise.__call__


class LazyNoise:
    generator = None

    def __init__(self, make, seed):
        self.make, self.seed = make, seed

    def __call__(self):
        self.generator = self.generator or self.make(self.seed)
        return draw(self.generator)


def read(dataset, steps, indices=(0, 1)):
    """Return the draws of each step, as one process that begins at the first of them sees them."""
    fetcher = Fetcher("train", dataset, [], 0)
    return [fetcher.seeded_batch(indices, step, 0) for step in steps]


def assert_decided_by_the_step(build, indices=(0, 1)):
    whole = read(build(), range(4), indices)
    assert read(build(), [3, 1], indices) == [whole[3], whole[1]]
    assert len({each for batch in whole for each in batch}) == 4 * len(indices)


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize("make", MAKERS)
def test_the_step_decides_the_draws_of_each_kind_of_generator(make, seed):
    assert_decided_by_the_step(lambda: Drawing(Noise(make(seed))))
    assert_decided_by_the_step(lambda: Drawing(LazyNoise(make, seed)))


@pytest.mark.parametrize("make", MAKERS)
def test_the_seed_that_a_generator_was_given_still_matters(make):
    for noise in (lambda seed: Noise(make(seed)), lambda seed: LazyNoise(make, seed)):
        assert read(Drawing(noise(1)), [0]) != read(Drawing(noise(2)), [0])


@pytest.mark.parametrize("make", MAKERS)
def test_generators_that_were_built_in_an_equal_state_stay_in_step(make):
    unseeded = make(None)
    for noises in (
        [Noise(make(seed)) for seed in (0, 0, 1)],
        [LazyNoise(make, seed) for seed in (0, 0, 1)],
        [Noise(unseeded), Noise(copy.deepcopy(unseeded)), Noise(make(None))],
    ):
        dataset = Drawing(lambda noises=noises: [noise() for noise in noises])
        for [(image, mask, other)] in read(dataset, range(3), [0]):
            assert image == mask != other


def deeply(generator):
    holder = SimpleNamespace(inner={"list": [Noise(generator)]})
    for _ in range(10):
        holder = SimpleNamespace(inner=holder)

    def function():
        found = holder
        while not isinstance(found, dict):
            found = found.inner
        return found["list"][0]()

    return function


def on_class(generator):
    return type("Shared", (Noise,), {"generator": generator, "__init__": lambda self: None})()


def in_module(generator):
    globals()["MODULES_GENERATOR"] = generator
    return lambda: draw(MODULES_GENERATOR)  # noqa: F821


@pytest.mark.parametrize(
    "hold",
    [
        SlottedNoise,
        deeply,
        on_class,
        in_module,
        lambda generator: generator.random,
        lambda generator: lambda own=generator: draw(own),
    ],
)
@pytest.mark.parametrize("make", MAKERS[:2])
def test_a_generator_is_found_wherever_it_is_held(make, hold):
    assert_decided_by_the_step(lambda: Drawing(hold(make(0))))


@pytest.mark.parametrize(
    "noise", [lambda seed: Noise(random.Random(seed)), lambda _: LazyNoise(MAKERS[1], 0)]
)
def test_each_of_many_concatenated_datasets_is_seeded(noise):
    def build():
        return Subset(ConcatDataset([Drawing(noise(seed)) for seed in range(300)]), [700, 1100])

    assert_decided_by_the_step(build)


def test_a_million_rows_are_not_searched():
    looked_at = set()

    class Row:
        @property
        def __class__(self):
            looked_at.add(id(self))
            return Row

    def build():
        dataset = Drawing(deeply(random.Random(0)))
        dataset.rows, dataset.nested = rows, nested
        return dataset

    rows = [Row() for _ in range(1_000_000)]
    nested = [[[Row() for _ in range(10)] for _ in range(200)] for _ in range(200)]
    Fetcher("train", build(), [], 0)
    assert len(looked_at) < 20_000
    assert_decided_by_the_step(build)


class Permuted(Drawing):
    def __init__(self, order_of):
        self.generator, self.order_of = numpy.random.default_rng(3), order_of
        self.missing, self.empty, self.rows, self.is_shuffled = None, [], list(range(100)), False
        self.cached = functools.cache(self.permutation)

    def permutation(self, *_):
        return self.generator.permutation(100).tolist()

    def __getitem__(self, index):
        return self.order_of(self, index)[index], self.generator.random()


def into_none(self, _):
    self.missing = self.missing or self.permutation()
    return self.missing


def into_empty_list(self, _):
    if not self.empty:
        self.empty.extend(self.permutation())
    return self.empty


def behind_flag(self, _):
    if not self.is_shuffled:
        self.is_shuffled = True
        self.generator.shuffle(self.rows)
    return self.rows


@pytest.mark.parametrize("is_second", [False, True])
@pytest.mark.parametrize(
    "order_of", [into_none, into_empty_list, behind_flag, lambda self, _: self.cached()]
)
def test_data_that_is_built_at_first_use_does_not_move(order_of, is_second):
    def batches(steps):
        dataset = Permuted(order_of)
        if not is_second:
            return read(dataset, steps)
        both = ConcatDataset([Permuted(order_of), dataset])
        return read(both, steps, (4, 5))

    expected = numpy.random.default_rng(3).permutation(100).tolist()[:2]
    whole = batches(range(3))
    assert [[row for row, _ in batch] for batch in whole] == [expected] * 3
    assert batches([2]) == whole[2:]


@pytest.mark.parametrize(
    ("order_of", "words"),
    [
        (lambda self, _: self.generator.shuffle(self.rows) or self.rows, "changes data.train.rows"),
        (lambda self, index: self.cached(index), "keeps what it draws"),
    ],
)
def test_a_dataset_that_keeps_later_draws_is_refused(order_of, words):
    with pytest.raises(regkit.UserError, match=words):
        read(Permuted(order_of), [0])


def test_data_that_a_used_generator_builds_in_a_late_step_is_refused():
    dataset = Permuted(lambda self, index: into_empty_list(self, index) if index else self.rows)
    fetcher = Fetcher("train", dataset, [], 0)
    for step in range(10):
        fetcher.seeded_batch([0], step, 0)
    with pytest.raises(regkit.UserError, match="keeps what it draws"):
        fetcher.seeded_batch([1], 10, 0)


def test_a_generator_that_each_sample_makes_anew_keeps_its_draws():
    class Remaking(Drawing):
        def __getitem__(self, index):
            self.function = random.Random(index)
            return self.function.random()

    both = ConcatDataset([Remaking(random.Random(9)), Remaking(random.Random(9))])
    assert read(both, range(3), [5]) == [[random.Random(1).random()]] * 3


def test_a_cache_and_a_saved_counter_are_let_through():
    class Counting(Drawing):
        def __init__(self):
            self.generator, self.count, self.cache = random.Random(0), 0, {}

        def __getitem__(self, index):
            self.count += 1
            return self.count, self.cache.setdefault(index, index) + self.generator.random()

        def state_dict(self):
            return self.count, self.generator.getstate()

        def load_state_dict(self, state):
            self.count = state[0]
            self.generator.setstate(state[1])

    assert [count for batch in read(Counting(), range(5)) for count, _ in batch] == [*range(1, 11)]


def test_a_transform_that_a_hook_puts_in_is_seeded():
    def after_edit(steps_before):
        fetcher = Fetcher("train", dataset := Drawing(Noise(random.Random(0))), [], 0)
        dataset.function = Noise(numpy.random.default_rng(1))
        return [fetcher.seeded_batch([0], step, 0) for step in range(3 - steps_before, 4)][-1]

    assert after_edit(0) == after_edit(3)


def test_a_pickled_fetcher_draws_the_same():
    fetcher = Fetcher("train", Drawing(Noise(numpy.random.default_rng(5))), [], 0)
    expected = fetcher.seeded_batch([0], 1, 0)
    assert pickle.loads(pickle.dumps(fetcher)).seeded_batch([0], 1, 0) == expected


class Rows:
    def __init__(self, keeps=lambda draw: True):
        self.keeps, self.generator = keeps, random.Random(0)

    def collate(self, samples):
        return samples

    def rows(self, generator):
        return (row for row in range(200) if self.keeps(generator.random()))


class SeedingInPlace(Rows):
    def __iter__(self):
        self.generator.seed(0)
        return self.rows(self.generator)


class SeedingInAHelper(Rows):
    def __iter__(self):
        return self.from_the_start()

    def from_the_start(self):
        self.generator.seed(0)
        yield from self.rows(self.generator)


class DrawingOn(Rows):
    def __iter__(self):
        return self.rows(self.generator)

    def collate(self, samples):
        return self.generator.random() and samples


class MakingAnew(Rows):
    def __iter__(self):
        self.made = random.Random(0)
        return self.rows(self.made)


@pytest.mark.parametrize("kind", [SeedingInPlace, SeedingInAHelper, DrawingOn, MakingAnew])
def test_a_split_that_a_stream_draws_in_each_pass_does_not_move(kind):
    reference = random.Random(0)
    expected = [row for row in range(200) if reference.random() < 0.2]
    fetcher = Fetcher("val", kind(lambda draw: draw < 0.2), [], 0)
    for _ in range(2):
        stream = EvalStream(fetcher, EvalLayout(4, None, 0, 1, together=False))
        with fetcher.generators.restored():
            batches = list(filter(None, map(stream.read, range(50))))
        assert [row for loaded in batches for row in loaded.batches[0]] == expected


def test_a_split_of_a_shuffled_stream_of_datasets_does_not_move():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"row": range(64)}).to_iterable_dataset(num_shards=4)
    held_out = rows.shuffle(seed=1, buffer_size=16).take(8)
    expected = [each["row"] for each in held_out]
    stream = EvalStream(Fetcher("val", held_out, [], 0), EvalLayout(8, None, 0, 1, together=False))
    assert stream.read(0).batches[0]["row"].tolist() == expected


def test_the_shares_of_a_stream_that_splits_by_rank_keep_their_common_shuffle():
    class Sharded(Rows):
        splits_by_rank = True

        def __iter__(self):
            return iter(self.generator.sample(range(16), 16)[self.keeps :: 2])

    seen = []
    for rank in range(2):
        stream = StepStream(Fetcher("train", Sharded(rank), [], 0), BatchLayout(16, 8, 2), rank, 0)
        seen += stream._read_step(0, [rank], with_fingerprint=False)[0]
    assert sorted(seen) == list(range(16))


NOISY = """
    def noisy(row, label, generator):
        return row + generator.normal(), label

    @regkit.Dataset.register
    class Noisy(Rows):
        def __init__(self, is_lazy: bool = False):
            super().__init__(augment=False)
            self.generator = None if is_lazy else numpy.random.default_rng(regkit.dist.rank())

        def __getitem__(self, index):
            self.generator = self.generator or numpy.random.default_rng(os.getpid())
            return noisy(*super().__getitem__(index), self.generator)

    @regkit.Dataset.register
    class NoisyStream(ResumableStream):
        def __init__(self, is_lazy: bool = False):
            super().__init__()
            self.generator = None if is_lazy else numpy.random.default_rng(0)

        def __iter__(self):
            self.generator = self.generator or numpy.random.default_rng(0)
            return (noisy(*sample, self.generator) for sample in super().__iter__())

    @regkit.Dataset.register
    class RarelyNoisyStream(NoisyStream):
        def __iter__(self):
            for row, label in ResumableStream.__iter__(self):
                yield row + self.generator.normal() * (self.position == 20), label

    @regkit.Dataset.register
    class NoisyCollate(NoisyStream):
        __iter__ = ResumableStream.__iter__

        def collate(self, samples):
            self.generator = self.generator or numpy.random.default_rng(0)
            for row, _ in samples:
                row += self.generator.normal() + random.random()
            return regkit.collate(samples)
    """


def noisy(name, is_lazy):
    return [f"data.{split}={{_name_:{name},is_lazy:{is_lazy}}}" for split in ("train", "val")]


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("name", ["noisy", "noisy-collate"])
def test_workers_and_a_resume_change_nothing(name, is_lazy, capfd):
    add_parts(NOISY)
    keys = *SHORT, *noisy(name, is_lazy)
    unbroken = train(*keys)
    assert_same_run(unbroken, train(*keys, TWO))
    assert_same_run(unbroken, resume(train(*keys, STOP)))
    assert "Warning" not in capfd.readouterr().err


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("name", ["noisy-stream", "rarely-noisy-stream"])
def test_a_stream_whose_state_leaves_out_its_generator_is_read_again(name, capfd):
    add_parts(NOISY)
    keys = *SHORT, *noisy(name, False)
    unbroken = train(*keys)
    assert_same_run(unbroken, train(*keys, TWO))
    assert_same_run(unbroken, resume(train(*keys, STOP)))
    assert "the state of an RNG" in capfd.readouterr().err


@pytest.mark.usefixtures("project")
def test_a_resume_is_refused_if_a_stream_cannot_return_to_its_first_draws():
    add_parts(NOISY)
    stopped = train(*SHORT, *noisy("noisy-stream", True), STOP)
    with pytest.raises(regkit.UserError, match="make its RNG in the constructor"):
        resume(stopped)


SAMPLER = """
    @regkit.Sampler.register
    class Own:
        def __init__(self):
            self.generator, self.epoch = numpy.random.default_rng(0), -1

        def indices(self, step):
            epoch, place = divmod(step, 6)
            {draw}
                self.epoch, self.order = {epoch}, {generator}.permutation(48)
            return self.order[8 * place : 8 * place + 8]
    """


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("draw", ["if True:", "if epoch != self.epoch:"])
def test_a_sampler_that_depends_on_earlier_steps_is_refused(draw):
    add_parts(SAMPLER.format(draw=draw, epoch="epoch", generator="self.generator"))
    with pytest.raises(regkit.UserError, match=r"data\.sampler gives other indices"):
        train(*SHORT, "data.sampler=own")


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    ("draw", "epoch", "generator"),
    [
        ("if epoch != self.epoch:", "epoch", "numpy.random.default_rng(epoch)"),
        ("while self.epoch < epoch:", "self.epoch + 1", "self.generator"),
    ],
)
def test_a_sampler_that_finds_its_place_is_let_through(draw, epoch, generator):
    add_parts(SAMPLER.format(draw=draw, epoch=epoch, generator=generator))
    keys = *SHORT, "data.sampler=own"
    assert_same_run(train(*keys), resume(train(*keys, STOP)))


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("name", ["noisy", "noisy-stream"])
def test_the_number_of_processes_changes_nothing_under_exact(name):
    add_parts(NOISY)
    keys = *SHORT, *noisy(name, False), "trainer.exact=true", "trainer.micro_batch_size=4"
    assert_same_run(train(*keys), train_by_cli(*keys, "launcher.processes=2"))


@pytest.mark.usefixtures("project")
def test_a_stream_of_an_older_run_resumes_with_its_own_draws(monkeypatch):
    add_parts(
        """
        @regkit.Dataset.register
        class Shuffled(Stream):
            def __init__(self):
                super().__init__()
                self.generator = random.Random(0)

            def __iter__(self):
                return (self.rows[index] for index in self.generator.sample(range(50), 50))
        """
    )
    keys = *SHORT, "data.train=shuffled"
    with monkeypatch.context() as older:
        older.setattr("regkit.engine.data.streams.Position", lambda draws, **known: known)
        unbroken, stopped = train(*keys), train(*keys, STOP)
    assert_same_weights(unbroken, resume(stopped))

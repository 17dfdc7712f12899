"""A resume keeps what hooks have changed in the data, and what loading counts, or is refused."""

import random
from pathlib import Path

import numpy
import pytest
from support import add_parts, assert_same_run, assert_same_weights, column, resume, train

import regkit
from regkit.engine.data.fetching import Fetcher
from regkit.engine.data.watching import Watch

pytestmark = pytest.mark.usefixtures("project")
SHORT = "trainer={steps:12,eval_every:3,log_every:1}", "model.classes=3"
STOPS, TWO = "hooks.fault.at={5:SIGTERM,8:SIGTERM}", "trainer.workers=2"
EDITABLE = """
    import multiprocessing, types, pandas

    class Gain:
        def __init__(self, gain=1):
            self.gain = gain

    @regkit.Dataset.register
    class Editable(Rows):
        shared = 1

        def __init__(self):
            super().__init__()
            type(self).shared, self.transform, self.strong = 1, Gain(), Gain(2)
            self.length, self.file, self.is_open, self.frame = 4, None, False, None
            self.order, self.weights = list(range(50)), torch.ones(50)
            self.records = [{"gain": 1} for _ in range(300)]
            self.objects, self.large = [Gain() for _ in range(50)], numpy.ones(10**5)
            self.epoch = multiprocessing.Value("i", 1)
            self.cache, self.is_cached = numpy.zeros((10**5, 4), "f4"), numpy.zeros(10**5, bool)

        def __getitem__(self, index):
            if not self.is_open:
                self.file, self.is_open = open("exp.yaml"), True
            self.file.tell()
            row, label = super().__getitem__(self.order[index])
            if not self.is_cached[index]:
                self.cache[index], self.is_cached[index] = index / 50, True
            row = (row + torch.tensor(self.cache[index])) * (torch.arange(4) < self.length)
            gain = self.shared * self.transform.gain * self.records[index]["gain"]
            gain *= self.objects[index].gain * float(self.large[12_347]) * self.epoch.value
            gain *= 1 if self.frame is None else len(self.frame)
            return row * gain * self.weights[index], label

    @regkit.Hook.register
    class Edit:
        def __init__(self, data):
            self.data = data

        def around_step(self, step):
            data = self.data.train
            BEFORE
            yield
            AFTER
"""
KEYS = *SHORT, "data.train=editable", "data.val=editable", "hooks.edit=true"


def add_edit(before="pass", after="pass"):
    add_parts(EDITABLE.replace("BEFORE", before).replace("AFTER", after))


def assert_resumes(*keys):
    unbroken = train(*keys)
    assert_same_run(unbroken, resume(resume(train(*keys, STOPS))))
    return unbroken


@pytest.mark.parametrize(
    "edit",
    [
        "data.length = 2",
        "self.data.val.length = 2",
        "type(data).shared = 2",
        "data.transform.gain = 3; data.epoch.value = 2",
        "data.transform = Gain(3)",
        "data.transform = data.strong",
        "data.order.reverse(); data.weights[:25] = 0",
        "data.large[12_347] = 2",
        "[each.update(gain=2) for each in data.records]",
        "[setattr(each, 'gain', 2) for each in data.objects]",
    ],
)
def test_an_edit_that_is_made_once_resumes(edit):
    add_edit(f"if step.number == 3: {edit}")
    assert_resumes(*KEYS)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("first", ["data.weights", "torch.ones(50)"])
def test_a_hook_goes_on_sharing_a_tensor_with_the_dataset(first, workers):
    add_edit(f"if step.number == 1: self.own = data.weights = {first}", "self.own.mul_(0.9)")
    assert_resumes(*KEYS, f"trainer.workers={workers}")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_hook_that_reads_samples_may_open_the_datasets_file(workers):
    add_edit("regkit.log('label', data[step.number][1]); data.length = 3")
    assert_resumes(*KEYS, f"trainer.workers={workers}")


def test_a_cache_that_loading_fills_is_not_saved():
    add_edit()
    run = train(*KEYS)
    assert (run.checkpoints_dir / "step-00000012/state.safetensors").stat().st_size < 50_000


@pytest.mark.parametrize(("reads", "workers"), [(2, 0), (40, 1)])
def test_what_a_hooks_reads_cache_is_no_edit(reads, workers):
    add_edit(
        f"[data[(step.number + i) % 50] for i in range({reads})]",
        "if step.number == 3: data.transform = Gain(3)",
    )
    add_parts(
        """
        @regkit.Dataset.register
        class Caching(Editable):
            def __init__(self):
                super().__init__()
                self.frames, self.decoded, self.transform = {}, [None] * 50, None
                self.number, self.shard = -1, None

            def __getitem__(self, index):
                self.transform = self.transform or Gain()
                if index not in self.frames:
                    self.frames[index] = pandas.DataFrame([index])
                    self.decoded[index] = torch.ones(10_000)
                if self.number != index // 3:
                    self.number, self.shard = index // 3, pandas.DataFrame([index // 3])
                row, label = super().__getitem__(index)
                return row + int(self.shard.iloc[0, 0]), label
        """
    )
    run = assert_resumes(*KEYS, "data.train=caching", f"trainer.workers={workers}")
    assert (run.checkpoints_dir / "step-00000012/state.safetensors").stat().st_size < 50_000


def test_a_cache_that_has_grown_long_is_not_compared_item_by_item():
    watch = Watch("cache", cache := {})
    cache |= dict.fromkeys(range(5000))
    watch.refresh()
    cache |= {-1: None, -2: None}
    assert watch.changes() == ["cache"]


def test_an_edit_that_cannot_be_kept_has_to_be_made_in_every_step():
    add_edit("if step.number <= Edit.last: data.frame = pandas.DataFrame([1] * step.number)")
    add_parts("Edit.last = 99")
    assert_resumes(*KEYS)
    add_parts("Edit.last = 5")
    with pytest.raises(regkit.UserError, match=r"data\.train\.frame has been changed.*DataFrame"):
        train(*KEYS)
    with pytest.raises(regkit.UserError, match=r"data\.train\.frame was changed"):
        resume(train(*KEYS, STOPS))


def test_other_validation_data_starts_without_the_edits():
    add_edit("if step.number == 3: self.data.val.size = 5")
    keys = *SHORT, "hooks.edit=true", "data.val.fetched=read"
    stopped = train(*keys, "hooks.fault.at={5:SIGTERM}")
    Path("read").unlink()
    resume(stopped, "data.val.size=9")
    assert set(Path("read").read_text().split()) == set(map(str, range(9)))


@pytest.mark.parametrize("name", ["stream", "resumable-stream"])
@pytest.mark.parametrize("step", [3, 5])
def test_an_edit_of_a_stream_resumes(name, step):
    add_edit(after=f"if step.number == {step}: data.rows.augment = False")
    assert_resumes(*SHORT, f"data.train={name}", "hooks.edit=true")


def test_a_resume_is_refused_if_an_edit_has_moved_a_streams_samples():
    add_edit("if step.number == 3: data.least = 1")
    add_parts(
        """
        @regkit.Dataset.register
        class Filtered(Stream):
            least = 0

            def __iter__(self):
                return (each for each in super().__iter__() if each[1] >= self.least)
        """
    )
    with pytest.raises(regkit.UserError, match="other samples than it did before"):
        resume(train(*SHORT, "data.train=filtered", "hooks.edit=true", STOPS))


def add_counting(built, used):
    add_parts(
        f"""
        @regkit.Dataset.register
        class Counting(Rows):
            def __init__(self):
                super().__init__(augment=False)
                self.calls, self.cache = 0, {{}}
                {built}

            def __getitem__(self, index):
                row, label = super().__getitem__(index)
                {used}
                return row, label
        """
    )
    return *SHORT, "data.train=counting", "data.val=counting"


@pytest.mark.parametrize("built", ["pass", "self.rng = random.Random(0)"])
@pytest.mark.parametrize("gain", ["self.calls / 50", "(1 + self.calls // 70)"])
def test_a_counter_counts_each_sample_once_and_resumes(built, gain):
    draw = "hasattr(self, 'rng') and self.rng.random()"
    keys = add_counting(
        built, f"self.calls += 1; row *= {gain}; regkit.log('n', self.calls); {draw}"
    )
    assert column(assert_resumes(*keys), "n")[:3] == [4.5, 12.5, 20.5]


@pytest.mark.parametrize(
    ("built", "used", "words"),
    [
        (
            "self.visits = torch.zeros(50)",
            "row += self.visits[index].add_(1)",
            "changes data.train",
        ),
        (
            "self.n = __import__('itertools').count()",
            "row += next(self.n)",
            r"changes data\.train\.n",
        ),
        ("self.last = 0", "row, self.last = row + self.last, row", r"changes data\.train\.last"),
        (
            "pass",
            "index in self.cache or self.cache.update({index: torch.rand(4)}); "
            "row += self.cache[index]",
            "keeps random draws in data.train.cache",
        ),
    ],
)
def test_other_state_that_changes_the_samples_is_refused(built, used, words):
    keys = add_counting(built, used)
    with pytest.raises(regkit.UserError, match=words):
        train(*keys)
    add_parts("Counting.unrepeatable = True")
    assert train(*keys).status == "finished"


@pytest.mark.parametrize("empty", ["dict.fromkeys(range(50))", "[None] * 50"])
def test_a_cache_may_hold_draws_that_have_their_own_seed(empty):
    draw = "random.seed(index); self.cache[index] = random.random()"
    used = f"if self.cache[index] is None: {draw}\n{' ' * 16}row += self.cache[index]"
    assert_resumes(*add_counting(f"self.cache = {empty}", used))


def test_a_cache_of_one_shard_is_no_counter():
    load = "self.number, self.shard = index // 9, torch.full((4,), index // 9)"
    used = f"if self.number != index // 9: {load}\n{' ' * 16}row += self.shard + torch.rand(4)"
    assert_resumes(*add_counting("self.number, self.shard = -1, None", used))


@pytest.mark.parametrize("make", ["random.Random", "numpy.random.default_rng"])
@pytest.mark.parametrize("drawn_from", ["self.rng", "rng"])
def test_a_stream_whose_rng_has_no_seed_repeats(make, drawn_from):
    add_parts(
        f"""
        @regkit.Dataset.register
        class Unseeded:
            def __init__(self):
                self.rng = {make}()

            def __iter__(self):
                rng = {make}()
                for _ in range(20):
                    regkit.log("drawn", drawn := {drawn_from}.random())
                    yield torch.full((4,), drawn), 0
        """
    )
    keys = *SHORT, "data.train=unseeded", "data.val=unseeded"
    run = assert_resumes(*keys)
    assert_same_weights(run, train(*keys, TWO))
    assert len(set(column(run, "drawn"))) == 12
    assert column(run, "drawn") != column(train(*keys, "seed=1"), "drawn")


@pytest.mark.parametrize("make", [random.Random, numpy.random.default_rng])
def test_a_stream_keeps_its_own_long_seed(make):
    class Seeded:
        rng = make(2**127 + 1)

        def __iter__(self):
            yield self.rng.random()

    assert list(Fetcher("train", Seeded(), [], 0).dataset) == [make(2**127 + 1).random()]

"""Loader workers change nothing, or say why they would."""

import functools
import multiprocessing
import pickle
from collections import Counter
from pathlib import Path

import pytest
import torch
from support import add_parts, assert_same_run, column, resume, train

import regkit
from regkit.engine.data import workers as loader_workers
from regkit.engine.data.sending import Sender

pytestmark = pytest.mark.usefixtures("project")
TWO, STOP = "trainer.workers=2", "hooks.fault.at={7:SIGTERM}"
SHORT = "trainer={steps:12,eval_every:null}", "model.classes=3"


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ("data.noise = step.number / 10", "data.train.noise"),
        ("data.inner.offsets[3] += 1", "data.train.inner.offsets"),
        ("data.inner.shifts += 1", "data.train.inner.shifts"),
        ("data.order.reverse()", "data.train.order"),
        ("type(data).gain = step.number", "data.train.gain"),
        ("[each.update(gain=step.number) for each in data.records]", "data.train.records.0.gain"),
    ],
)
def test_workers_see_what_a_hook_edits(edit, named, capsys):
    add_parts(
        f"""
        import types

        @regkit.Dataset.register
        class Editable(Rows):
            gain = 1

            def __init__(self):
                super().__init__()
                type(self).gain, self.records = 1, [{{"gain": 1}} for _ in range(300)]
                self.noise, self.order = 0.0, list(range(50))
                self.inner = types.SimpleNamespace(offsets=numpy.zeros(4, "f4"))
                self.inner.shifts = torch.zeros(4)

            def __getitem__(self, index):
                row, label = super().__getitem__(self.order[index])
                row = row + torch.tensor(self.inner.offsets) + self.inner.shifts
                row = row * self.gain * self.records[index]["gain"]
                return row + self.noise * torch.randn(4), label

        @regkit.Hook.register
        class Curriculum:
            def __init__(self, data):
                self.data = data

            def around_step(self, step):
                data = self.data.train
                if step.number % 4 == 0:
                    {edit}
                yield
        """
    )
    keys = *SHORT, "data.train=editable", "hooks.curriculum=true"
    assert_same_run(train(*keys), train(*keys, TWO))
    assert capsys.readouterr().err.count(f"{named} has been changed") == 1


@pytest.mark.parametrize(
    ("made", "used", "named"),
    [
        ("0", "setattr(self, 'own', self.own + 1) or self.own", "data.train.own"),
        ("torch.zeros(50)", "self.own[index].add_(1)", "data.train.own"),
    ],
)
def test_state_in_getitem_is_refused_by_name(made, used, named):
    add_parts(
        f"""
        @regkit.Dataset.register
        class Stateful(Rows):
            def __init__(self):
                super().__init__()
                self.own = {made}

            def __getitem__(self, index):
                row, label = super().__getitem__(index)
                return row + ({used}), label
        """
    )
    with pytest.raises(regkit.UserError, match=f"Loading changes {named}"):
        train(*SHORT, "data.train=stateful", TWO)


def test_a_cache_is_no_state(capfd):
    add_parts(
        """
        @regkit.Dataset.register
        class Cached(Rows):
            def __init__(self):
                super().__init__(augment=False)
                self.cache, self.file = {}, None

            def __getitem__(self, index):
                self.file = self.file or open("exp.yaml")
                return self.cache.setdefault(index, super().__getitem__(index))
        """
    )
    assert_same_run(train(*SHORT, "data.train=cached"), train(*SHORT, "data.train=cached", TWO))
    assert "Warning" not in capfd.readouterr().err


@pytest.mark.parametrize("name", ["seeks", "lines"])
def test_workers_do_not_share_the_offset_of_an_open_file(name):
    Path("rows.txt").write_text("".join(f"{number:07d}\n" for number in range(20_000)))
    add_parts(
        """
        def sample(line):
            return torch.full((4,), int(line) / 2e4), int(line) % 3

        @regkit.Dataset.register
        class Seeks:
            def __init__(self):
                self.file = open("rows.txt", "rb", buffering=0)
            def __len__(self):
                return 20_000
            def __getitem__(self, index):
                self.file.seek(8 * index)
                time.sleep(0.0002)
                return sample(self.file.read(8))

        FILE = open("rows.txt", "rb", buffering=64)

        @regkit.Dataset.register
        class Lines:
            def __iter__(self):
                FILE.seek(0)
                return map(sample, FILE)
        """
    )
    keys = *SHORT, f"data.train={name}", "trainer.batch_size=64"
    assert_same_run(train(*keys), train(*keys, TWO))


def test_a_connection_that_workers_would_share_is_refused_by_name():
    add_parts(
        """
        import socket

        @regkit.Dataset.register
        class Connected(Rows):
            def __init__(self):
                super().__init__()
                self.link = socket.socketpair()
        """
    )
    with pytest.raises(regkit.UserError, match=r"data\.train\.link\.0 is open"):
        train("data.train=connected", TWO)


IDS = """
    def with_id(number):
        return torch.tensor([number, 0.0, 0, 0]), number % 3

    @regkit.Task.register
    class NotingIds:
        def step(self, model, batch):
            with open("ids" if model.training else "val-ids", "a") as file:
                print(*batch[0][:, 0].int().tolist(), file=file)
            return nn.functional.cross_entropy(model(batch[0] / 96), batch[1])

    @regkit.Dataset.register
    class SelfShuffling:
        def __iter__(self):
            return map(with_id, random.SystemRandom().sample(range(96), 96))

    @regkit.Dataset.register
    class Buffered:
        "Its state forgets what waits in its buffer, as a shuffled stream of `datasets` does."
        position = 0

        def __iter__(self):
            waiting = []
            while self.position < 96 or waiting:
                while self.position < 96 and len(waiting) < 10:
                    waiting.append(self.position)
                    self.position += 1
                yield with_id(waiting.pop(self.position * 7 % len(waiting)))

        def state_dict(self):
            return self.position

        def load_state_dict(self, state):
            self.position = state

    @regkit.Dataset.register
    class Shards:
        splits_by_worker = True

        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
            for number in range(first, 96, stride):
                with open("read", "a") as file:
                    print(number, file=file)
                yield with_id(number)
"""


def noted(name="ids"):
    numbers = list(map(int, Path(name).read_text().split()))
    Path(name).unlink()
    return numbers


def train_on(name, *keys):
    return train(*SHORT, "task=noting-ids", f"data.train={name}", *keys)


def test_a_stream_that_shuffles_by_itself_is_refused_where_it_would_lose_samples():
    add_parts(IDS)
    for keys in (["self-shuffling"], ["rows", "data.val=self-shuffling"]):
        with pytest.raises(regkit.UserError, match="other samples in each loader worker"):
            train_on(*keys, TWO)
    stopped = train_on("self-shuffling", STOP)
    with pytest.raises(regkit.UserError, match="other samples than it did before the checkpoint"):
        resume(stopped)
    add_parts("SelfShuffling.unrepeatable = True")
    assert resume(stopped, current_code=True).status == "finished"


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_that_loses_samples_is_not_trusted(workers, capfd):
    add_parts(IDS)
    run = resume(train_on("buffered", STOP, f"trainer.workers={workers}"))
    assert sorted(noted()) == list(range(96))
    assert capfd.readouterr().err.count("loses samples through its load_state_dict") == 1
    assert_same_run(run, train_on("buffered"))


def test_a_stream_that_splits_by_worker_is_read_once_and_resumes():
    add_parts(IDS)
    unbroken = train_on("shards", "trainer.workers=3")
    assert sorted(noted()) == sorted(noted("read")) == list(range(96))
    stopped = train_on("shards", "trainer.workers=3", STOP)
    with pytest.raises(regkit.UserError, match=r"resume with trainer\.workers=3, not 2"):
        resume(stopped, TWO)
    assert_same_run(unbroken, resume(stopped))
    assert sorted(noted()) == list(range(96))
    noted("val-ids")
    train_on("rows", "data.val=shards", TWO)
    assert Counter(noted("val-ids")) == Counter(range(96))


def test_an_edited_stream_is_refused_with_workers_and_resumes_without():
    add_parts(
        """
        @regkit.Hook.register
        class Toggle:
            def __init__(self, data):
                self.data = data

            def around_step(self, step):
                self.data.train.rows.augment = step.number % 2 == 0
                yield
        """
    )
    keys = *SHORT, "data.train=resumable-stream", "hooks.toggle=true"
    with pytest.raises(regkit.UserError, match=r"data\.train\.rows\.augment has been changed"):
        train(*keys, TWO)
    assert_same_run(train(*keys), resume(train(*keys, STOP)))


def test_a_stream_that_an_edit_has_moved_is_not_resumed_elsewhere():
    add_parts(
        """
        @regkit.Dataset.register
        class Filtered(Stream):
            every = 1

            def __iter__(self):
                return (s for n, s in enumerate(super().__iter__()) if n % self.every == 0)

        @regkit.Hook.register
        class Thin:
            def __init__(self, data):
                self.data = data

            def around_step(self, step):
                self.data.train.every = 1 if step.number < 2 else 3
                yield
        """
    )
    run = train(*SHORT, "data.train=filtered", "hooks.thin=true", STOP)
    with pytest.raises(regkit.UserError, match=r"had changed data\.train\.every"):
        resume(run)


def test_what_a_stream_logs_does_not_depend_on_workers():
    add_parts(
        """
        @regkit.Dataset.register
        class Telling(Stream):
            def __iter__(self):
                for number, sample in enumerate(super().__iter__()):
                    regkit.log("number", number)
                    yield sample
        """
    )
    run = train(*SHORT, "data.train=telling", "trainer.log_every=1", TWO)
    assert column(run, "number")[:3] == [3.5, 11.5, 19.5]


def test_an_empty_validation_stream_is_found_before_training():
    with pytest.raises(regkit.UserError, match=r"data\.val has no samples"):
        train("data.val={_name_:stream,size:0}", out="out")
    assert regkit.Run("out").step == 0


@pytest.mark.parametrize(
    ("value", "where"),
    [
        ("next(COUNTER)", "data.train"),
        ("next(COUNTER)", "data.val"),
        ("float(next(COUNTER) > 24)", "data.train"),
    ],
)
def test_state_that_no_attribute_shows_is_refused(value, where):
    add_parts(
        f"""
        import itertools
        COUNTER = itertools.count()

        @regkit.Dataset.register
        class Counting(Rows):
            def __getitem__(self, index):
                return torch.full((4,), {value} / 9), 0
        """
    )
    with pytest.raises(regkit.UserError, match=f"samples of {where} depend on what was loaded"):
        train(*SHORT, f"{where}=counting", TWO)


def test_an_edit_of_one_item_in_a_large_array_is_refused():
    add_parts(
        """
        @regkit.Dataset.register
        class Large(Rows):
            def __init__(self):
                super().__init__()
                self.table = numpy.zeros(10**6)

            def __getitem__(self, index):
                row, label = super().__getitem__(index)
                return row + float(self.table[12_347]), label

        @regkit.Hook.register
        class Edit:
            def __init__(self, data):
                self.data = data

            def around_step(self, step):
                self.data.train.table[12_347] = step.number > 9
                yield
        """
    )
    with pytest.raises(regkit.UserError, match="an edit that the loader workers have not seen"):
        train(*SHORT, "data.train=large", "hooks.edit=true", TWO)


def test_samples_that_no_seed_decides_are_only_warned_of(capfd):
    add_parts(
        """
        @regkit.Dataset.register
        class Unseeded(Rows):
            def __getitem__(self, index):
                return torch.full((4,), random.Random().random()), 0
        """
    )
    assert train(*SHORT, "data.train=unseeded", TWO).status == "finished"
    assert capfd.readouterr().err.count("gives other samples for the same indices") == 1


def test_a_view_travels_without_the_rest_of_its_storage_and_as_it_reads():
    view, lazy = torch.randn(10**5, 4)[7:12, 1:3], torch.tensor([1 + 2j]).conj()
    sent, conjugated = pickle.loads(pickle.dumps(Sender().pickled((view, lazy))))
    assert sent.equal(view) and sent.stride() == view.stride()
    assert sent.untyped_storage().nbytes() < 100 and conjugated.item() == 1 - 2j


def test_a_stream_of_what_cannot_be_pickled():
    add_parts(
        """
        @regkit.Dataset.register
        class Raw(Stream):
            def __iter__(self):
                return ((each for each in sample) for sample in super().__iter__())

            def collate(self, samples):
                return regkit.collate(list(map(tuple, samples)))
        """
    )
    assert_same_run(train(*SHORT, "data.train=raw"), train(*SHORT, "data.train=stream"))


def test_workers_that_stay_silent_are_named(monkeypatch, capsys):
    add_parts(
        """
        @regkit.Dataset.register
        class Slow(Rows):
            def __getitem__(self, index):
                time.sleep(0.03)
                return super().__getitem__(index)
        """
    )
    monkeypatch.setattr(loader_workers, "PATIENCE_SECONDS", 0.05)
    keys = "trainer.steps=2", "model.classes=3"
    assert_same_run(train(*keys, "data.train=slow", TWO), train(*keys))
    assert "No batch has come from the loader workers" in capsys.readouterr().err


@pytest.fixture
def start_method():
    before = multiprocessing.get_start_method(allow_none=True)
    yield functools.partial(multiprocessing.set_start_method, force=True)
    multiprocessing.set_start_method(before, force=True)


SCALED = """
    @regkit.Dataset.register
    class Scaled(Rows):
        shared = 1

        def __init__(self, has_lambda: bool = False):
            super().__init__()
            type(self).shared, self.own = 1, 1
            self.function = (lambda row: row) if has_lambda else None

        def __getitem__(self, index):
            row, label = super().__getitem__(index)
            return row * self.shared * self.own, label

    @regkit.Hook.register
    class Rescale:
        def __init__(self, data, name: str):
            self.data, self.name = data, name

        def around_step(self, step):
            data = self.data.train
            if step.number == 4:
                setattr(data if self.name == "own" else type(data), self.name, 2)
            yield
    """


def test_workers_are_forked_after_a_library_has_used_multiprocessing(start_method):
    start_method(None)
    multiprocessing.RLock()  # as tqdm does; Python 3.14 then reports forkserver as chosen
    add_parts(SCALED)
    keys = *SHORT, "data.train={_name_:scaled,has_lambda:true}", "hooks.rescale.name=shared"
    assert_same_run(train(*keys), train(*keys, TWO))


def test_spawned_workers_see_an_edit_or_refuse_it(start_method):
    start_method("spawn")
    add_parts(SCALED)
    keys, one = (*SHORT, "data.train=scaled"), "trainer.workers=1"
    edit = "hooks.rescale.name=own"
    assert_same_run(train(*keys, edit), train(*keys, edit, one))
    with pytest.raises(regkit.UserError, match=r"data\.train\.shared has been changed on its"):
        train(*keys, "hooks.rescale.name=shared", one)


def test_a_dataset_that_cannot_reach_a_spawned_worker_is_refused(start_method):
    start_method("spawn")
    add_parts(SCALED)
    with pytest.raises(regkit.UserError, match=r"(?s)need data\.train.*pickled.*lambda"):
        train(*SHORT, "data.train={_name_:scaled,has_lambda:true}", TWO)

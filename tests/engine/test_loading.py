import itertools
import json
import os
import time
from pathlib import Path

import pytest
import torch
from support import add_parts, assert_same_run, resume, train

import regkit

pytestmark = pytest.mark.usefixtures("project")

NOTING_TASK = """
    @regkit.Task.register
    class Noting:
        def step(self, model, batch):
            if model.training:
                print(json.dumps(batch[0].tolist()), file=open("batches", "a"))
            return nn.functional.cross_entropy(model(batch[0]), batch[1])
"""


def fetched():
    indices = list(map(int, Path("fetched").read_text().split()))
    Path("fetched").unlink()
    return indices


@pytest.mark.on_device
@pytest.mark.parametrize("dataset", ["rows", "stream", "resumable-stream"])
def test_workers_and_stops_change_nothing(dataset):
    settings = (
        f"data.train={dataset}",
        f"data.val={dataset}",
        "model.classes=3",
        "trainer.micro_batch_size=4",
    )
    run = train(*settings)
    assert_same_run(run, train(*settings, "trainer.workers=1"))
    # Steps 7 and 13 span the end of a pass.
    stopped = train(*settings, "trainer.workers=3", "hooks.fault.at={6:SIGTERM,13:SIGTERM}")
    assert resume(stopped, "trainer.workers=0").step == 13
    assert_same_run(run, resume(stopped, "trainer.workers=2"))


@pytest.mark.on_device
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_arrive_on_the_device_and_workers_pin_them(workers, device, monkeypatch):
    arrived, were_pinned, to = [], [], torch.Tensor.to

    def noting_to(tensor, *arguments, **options):
        if tensor.is_cpu and tensor.shape == (5, 4):
            were_pinned.append(tensor.is_pinned())
        return to(tensor, *arguments, **options)

    @regkit.Task.register
    class Placed:
        def step(self, model, batch):
            arrived.append({each.device.type for each in (*batch, *model.parameters())})
            return model(batch[0]).mean()

    monkeypatch.setattr(torch.Tensor, "to", noting_to)
    sizes = "data.val.size=5", "trainer={steps:3,batch_size:5}"  # three steps and one evaluation
    train("task=placed", *sizes, f"trainer.workers={workers}")
    assert arrived == [{device}] * 4
    assert were_pinned == ([] if device == "cpu" else [workers > 0] * 4)


@pytest.mark.on_device
def test_workers_take_an_expanded_tensor_from_collate():
    add_parts(
        """
        @regkit.Dataset.register
        class Expanding(Rows):
            def collate(self, samples):
                rows, labels = torch.utils.data.default_collate(samples)
                return rows[:, :1].expand(-1, 4), labels
        """
    )
    keys = "data.train=expanding", "data.val=null", "trainer.steps=3"
    assert_same_run(train(*keys, "trainer.workers=1"), train(*keys))


@pytest.mark.on_device
@pytest.mark.timeout(30)
def test_a_batch_that_the_rank_cannot_receive_fails_the_run():
    add_parts(
        """
        def run_out_of_files():
            raise OSError(24, "Too many open files")

        class Handle:
            def __reduce__(self):
                return run_out_of_files, ()

        @regkit.Dataset.register
        class WithHandle(Rows):
            def collate(self, samples):
                batch = torch.utils.data.default_collate(samples)
                return batch if regkit.progress().step < 2 else [*batch, Handle()]
        """
    )
    with pytest.raises(regkit.UserError, match="A batch cannot be received"):
        train("data.train=with-handle", "data.val=null", "trainer.workers=1")


def test_a_stream_stopped_exactly_at_its_end():
    settings = "data.train={_name_:resumable-stream,size:16}", "model.classes=3"
    assert_same_run(train(*settings), resume(train(*settings, "hooks.fault.at={2:SIGTERM}")))


def test_a_large_reduction_in_a_dataset_gives_the_same_bits_in_a_worker():
    add_parts(
        """
        @regkit.Dataset.register
        class Summing(Rows):
            def __getitem__(self, index):
                return torch.randn(200_000).sum().expand(4) / 400, index % 3
        """
    )
    settings = "data.train=summing", "trainer={threads:2,steps:2}"
    assert_same_run(train(*settings), train(*settings, "trainer.workers=1"))


def test_a_sample_is_augmented_anew_each_epoch():
    add_parts(NOTING_TASK)
    train("task=noting", "data.train.size=1", "trainer={steps:4,batch_size:1,workers:2}")
    assert len(set(Path("batches").read_text().splitlines())) == 4


def test_reseed_reaches_transforms_and_logs_come_back_from_workers():
    add_parts(
        """
        @regkit.Transform.register
        class Jitter:
            def reseed(self, seed): self.generator = numpy.random.default_rng(seed)
            def __call__(self, row):
                regkit.log("jitter", amount := self.generator.random())
                return row + amount

        @regkit.Dataset.register
        class Transformed(Rows):
            def __init__(self, transform: regkit.Transform):
                super().__init__()
                self.transforms = [transform, Jitter()]
            def __getitem__(self, index):
                row, label = super().__getitem__(index)
                return self.transforms[0](self.transforms[1](row)), label
        """
    )
    dataset = "data.train={_name_:transformed,transform:jitter}"
    run = train(dataset)
    assert len({row["jitter"] for row in run.metrics}) == len(run.metrics)
    assert_same_run(run, train(dataset, "trainer.workers=2"))


def test_resuming_deep_in_a_billion_rows_fetches_only_what_is_left():
    huge = "data.train={_name_:rows,size:1_000_000_000,fetched:fetched}"
    run = train(huge, "hooks.journal=true", "hooks.fault.at={17:SIGTERM}")
    assert len(fetched()) == 17 * 8
    resume(run)
    steps = json.loads((run.dir / "samples.json").read_text())
    assert fetched() == [index for step in steps[17:] for index in step]


@pytest.mark.parametrize(("name", "first"), [("stream", 0), ("resumable-stream", 16)])
def test_a_stream_resumes_from_its_state_or_says_it_fast_forwards(name, first, capsys):
    dataset = f"data.train={{_name_:{name},fetched:fetched}}"
    run = train(dataset, "model.classes=3", "trainer.steps=5", "hooks.fault.at={3:SIGTERM}")
    fetched()
    resume(run)
    assert fetched() == list(range(first, 40))
    assert ("fast-forwarded by reading 24 samples" in capsys.readouterr().err) == (first == 0)


def test_a_stream_that_splits_itself_by_worker_loses_nothing():
    add_parts(
        NOTING_TASK
        + """
    @regkit.Dataset.register
    class ByWorker(torch.utils.data.IterableDataset):
        num_classes = 3
        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            share = slice(worker.id, None, worker.num_workers) if worker else slice(None)
            return ((torch.full([4], float(n)), 0) for n in range(20)[share])
    """
    )
    train("task=noting", "data.train=by-worker", "trainer={steps:5,workers:3}")
    batches = map(json.loads, Path("batches").read_text().splitlines())
    assert [row[0] for batch in batches for row in batch] == [*range(20)] * 2


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["data.train={_name_:stream,size:0}"], "no more samples"),
        (["data.train=stream", "trainer={steps:null,epochs:1}"], "no known length"),
        (["data.train=stream", "data.sampler=balanced"], "cannot choose"),
        (["data.train.size=0"], "has no samples"),
    ],
)
def test_data_that_cannot_work(overrides, words):
    with pytest.raises(regkit.UserError, match=words):
        train("model.classes=3", *overrides)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loading_error_keeps_its_type_and_names_the_sample(workers):
    with pytest.raises(OSError, match="while loading sample 33 of data.train"):  # noqa: RUF043
        train("data.train.bad_index=33", f"trainer.workers={workers}")


def test_a_batch_that_cannot_leave_its_worker_does_not_hang():
    add_parts("Rows.collate = lambda self, samples: lambda: samples")
    with pytest.raises(regkit.UserError, match="cannot send this batch"):
        train("trainer.workers=1")


def test_a_sampler_of_ones_own():
    add_parts(
        """
        @regkit.Sampler.register
        class InOrder:
            def __init__(self, size, batch_size: int): self.size, self.batch_size = size, batch_size
            def indices(self, step):
                return (torch.arange(self.batch_size) + step * self.batch_size) % self.size
        """
    )
    train("data.sampler=in-order", "data.train.fetched=fetched", "trainer.steps=7")
    assert fetched() == [*range(50), *range(6)]
    with pytest.raises(regkit.UserError, match="gave 3 samples"):
        train("data.sampler={_name_:in-order,batch_size:3}")


def test_a_worker_that_hangs_in_the_fork_is_started_again(monkeypatch):
    fork, forks = os.fork, itertools.count()

    def hangs_once():
        is_first = next(forks) == 0
        if (pid := fork()) == 0 and is_first:
            time.sleep(120)
        return pid

    monkeypatch.setattr("regkit.experiment.sample_sets.call_in_fork", lambda *arguments: None)
    monkeypatch.setattr(os, "fork", hangs_once)
    monkeypatch.setattr("regkit.engine.data.workers.START_SECONDS", 2)
    monkeypatch.setattr(torch.utils.data._utils, "MP_STATUS_CHECK_INTERVAL", 0.5)
    run = train("trainer.workers=1")
    assert "did not start" in run.log_file(0).read_text()
    assert_same_run(run, train())

"""The dataset `tokens`, the scheduler `wsd`, and `trainer.tokens`."""

import resource
from pathlib import Path

import numpy
import pytest
import torch
from support import assert_same_run, assert_same_weights, cli, mistakes, resume, train, write

import regkit


def load(path="*.bin", **options):
    return regkit.Dataset.load(
        "tokens", path=Path(path), **{"context": 4, "vocab_size": 500} | options
    )


def test_windows_lie_end_to_end_within_each_shard():
    numpy.arange(10, dtype="u2").tofile("a.bin")
    numpy.arange(2, dtype="u2").tofile("b.bin")
    numpy.arange(300, 305, dtype="u2").tofile("c.bin")
    numpy.save("d.npy", numpy.arange(400, 405, dtype=">i4"))
    tokens = regkit.Dataset.load(
        "tokens", path=[Path("*.bin"), Path("d.npy")], context=4, vocab_size=500
    )
    starts = [0, 4, 300, 400]
    assert [x.tolist() for x, _ in tokens] == [list(range(s, s + 4)) for s in starts]
    assert all(y.equal(x + 1) for x, y in tokens)
    parts = [load(split=split, val_fraction=0.3) for split in ("train", "val")]
    assert [[int(x[0]) for x, _ in part] for part in parts] == [[0, 4], [300]]


def test_a_start_reads_nothing_and_many_shards_need_few_descriptors():
    for number in range(400):
        with open(f"{number:03}.bin", "wb") as file:
            file.truncate(2**28 + 2)  # 100 GB of holes in all
    before, limits = (
        resource.getrusage(resource.RUSAGE_SELF),
        resource.getrlimit(resource.RLIMIT_NOFILE),
    )
    tokens = load(context=1024)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before.ru_minflt < 2000
    assert len(tokens) == 400 * 2**17
    resource.setrlimit(resource.RLIMIT_NOFILE, (350, limits[1]))
    try:
        assert tokens.columns(numpy.arange(400) * 2**17)[0].shape == (400, 1024)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_file_that_is_not_what_the_config_says():
    numpy.arange(100, 200, dtype="u4").tofile("a.bin")
    with pytest.raises(regkit.UserError, match="seem to be wider"):
        load()
    with pytest.raises(regkit.UserError, match=r"Token number 50 of a\.bin is 150, outside.* 150"):
        list(load(dtype="uint32", vocab_size=150))
    assert int(load(dtype="uint32", header_bytes=8)[0][0][0]) == 102
    with pytest.raises(regkit.UserError, match="not a whole number of uint32"):
        load(dtype="uint32", header_bytes=2)
    numpy.save("a.npy", numpy.zeros((9, 9), "u2"))
    with pytest.raises(regkit.UserError, match=r"uint16\[9, 9\], not a flat array"):
        load("a.npy")


@pytest.fixture
def experiment():
    (numpy.arange(999, dtype="u2") ** 2 % 17).tofile("train.bin")
    write(
        "exp.yaml",
        """
        data:
          train: {_name_: tokens, path: "*.bin", context: 8, vocab_size: 17}
        model: {_name_: gpt, vocab_size: {_from_: data.train.vocab_size}, context: 8, layers: 1,
                heads: 1, width: 4}
        task: causal-lm
        scheduler: {_name_: wsd, warmup_steps: 2, decay_steps: 3}
        trainer: {tokens: 3e2, batch_size: 4, log_every: 1, threads: 1, device: cpu}
        """,
    )


def test_a_length_in_tokens_is_rounded_up_and_can_be_extended(experiment):
    run = train("scheduler.decay_steps=0")
    assert run.step == 10
    longer = train("scheduler.decay_steps=0", "trainer.steps=13")
    assert_same_run(resume(run, "trainer.tokens=416", "trainer.workers=1"), longer)
    assert "not both" in mistakes("trainer={steps:1,tokens:1}")["trainer.steps"]
    assert "names no files" in mistakes("data.train.path=none/*.bin")["data.train"]


def test_tokens_of_samples_without_a_fixed_length_are_not_counted(project):
    with pytest.raises(regkit.UserError, match="whose samples all have `context` tokens"):
        train("trainer.tokens=100")


@pytest.mark.parametrize(
    ("shape", "theirs"), [("linear",) * 2, ("cosine",) * 2, ("sqrt", "1-sqrt")]
)
def test_wsd_decays_as_that_of_transformers(shape, theirs):
    from transformers import get_wsd_schedule

    def rates(make):
        scheduler = make(optimizer := torch.optim.SGD([torch.zeros(1)], 2.0))
        return [
            (scheduler.get_last_lr()[0], optimizer.step(), scheduler.step())[0] for _ in range(12)
        ]

    wsd = regkit.Scheduler.get_value_from_registry("wsd")
    found = rates(lambda optimizer: wsd(optimizer, 12, 5, 2, 0.2, shape))
    expected = rates(lambda o: get_wsd_schedule(o, 2, 5, 12, decay_type=theirs, min_lr_ratio=0.1))
    assert found == pytest.approx([1, 2, *expected[2:]])  # regkit's warm-up wastes no step


def test_a_cooldown_from_a_milestone_equals_a_run_of_that_length(experiment):
    train("trainer={steps:16,keep_every:4,keep_last:1}", out="long")
    cli("fork", "long", "--step=4", "trainer.tokens=224", "--out", "cooldown")
    short = train("trainer.steps=7")
    assert regkit.Run("cooldown").metrics == short.metrics
    assert_same_weights("cooldown", short)

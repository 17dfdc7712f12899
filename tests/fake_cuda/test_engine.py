"""Steps, ranks and sweeps."""

import json
from pathlib import Path

import pytest
from support import assert_same_run, assert_same_weights, cli, train, train_by_cli

pytestmark = [pytest.mark.fake_cuda, pytest.mark.usefixtures("probed")]
TWO = "launcher.processes=2"
# Step 3 is plain: it logs no row and saves nothing, and the checks of the first steps are over.
SHORT = "trainer={steps:5,log_every:4,clip_grad_norm:0.5}", "hooks.probe=true"
STRATEGIES = {
    "ddp": ["trainer.micro_batch_size=2"],
    "fp16": ["trainer.precision=fp16"],
    "exact": ["trainer={exact:true,micro_batch_size:2}"],
    "fsdp": ["trainer={strategy:fsdp,checkpoint_format:sharded,fsdp:{wrap:Sequential}}"],
    "accelerate": ["trainer.strategy=accelerate"],
}


def probe(run, rank=0):
    return json.loads(Path(getattr(run, "dir", run), f"probe-{rank}.json").read_text())


@pytest.mark.parametrize(
    "keys",
    [
        "trainer.precision=fp32",
        "trainer={precision:bf16,micro_batch_size:2,workers:1}",
        "trainer.precision=fp16",
        "hooks.ema=true",
    ],
)
def test_a_plain_step_never_waits_for_the_gpu(keys):
    found = probe(train(*SHORT, keys))
    assert found["operators"]["linear"] >= 2
    assert found["syncs"] == {}


def test_a_step_that_logs_a_row_does_wait():
    assert probe(train(*SHORT, "trainer.log_every=1"))["syncs"]


@pytest.mark.parametrize("name", STRATEGIES)
def test_two_ranks_agree_with_one_and_resume_to_the_same_bits(name):
    keys = *SHORT, *STRATEGIES[name], "optimizer.eps=1e-3"
    keys += () if name == "exact" else ("model.dropout=0", "data.train.augment=false")
    two = train_by_cli(*keys, TWO)
    for rank in range(2):
        found = probe(two, rank)
        assert (found["device"], found["current"], found["syncs"]) == (f"cuda:{rank}", rank, {})
    assert_same_weights(two, train(*keys), {"exact": 0, "fp16": 1e-3}.get(name, 1e-5))
    stopped = train_by_cli(*keys, TWO, "hooks.fault.at={3:SIGTERM}", expect=143)
    cli("resume", stopped.dir)
    assert_same_run(stopped, two)


def test_two_ranks_predict_what_one_does():
    run = train(*SHORT)
    cli("predict", run.dir, "--out", "one.jsonl")
    cli("predict", run.dir, TWO, "trainer.eval_batch_size=8", "--out", "two.jsonl")
    assert len(Path("one.jsonl").read_text().splitlines()) == 21
    assert Path("one.jsonl").read_text() == Path("two.jsonl").read_text()


def test_a_sweep_gives_each_point_a_gpu_of_its_own():
    cli("sweep", "exp.yaml", *SHORT, "optimizer.lr=1e-2,1e-3", "--jobs", 2, "--out", "sweep")
    assert [probe(f"sweep/{point}")["visible"] for point in range(2)] == ["0", "1"]
    assert_same_run("sweep/0", train(*SHORT))

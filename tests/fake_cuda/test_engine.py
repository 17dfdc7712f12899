"""Steps, ranks and sweeps."""

import json
from pathlib import Path

import pytest
from support import (
    assert_same_run,
    assert_same_weights,
    cli,
    fake_gpus,
    finish_all,
    free_port,
    spawn,
    train,
    train_by_cli,
)

import regkit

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


@pytest.mark.parametrize(
    "keys", ["trainer.strategy=ddp", "trainer.strategy=fsdp", "trainer.fsdp.cpu_offload=true"]
)
def test_averaging_clipping_and_ema_cost_no_more_for_more_parameters(keys):
    keys = keys, *SHORT, "hooks.ema=true", "trainer.micro_batch_size=4"
    keys += ("trainer.strategy=fsdp",) * ("offload" in keys[0])

    def cost(layers):
        model = f"model={{_name_:mlp,inputs:4,outputs:3,hidden:{[4] * layers}}}"
        found = probe(train(*keys, model))
        calls = [found["operators"].get(name) for name in ("mul_", "lerp_", "linalg_vector_norm")]
        own = [n for line, n in found["syncs"].items() if line.startswith(("base.", "sharded."))]
        return calls, sum(own)

    assert cost(1) == cost(3)


def test_a_checkpoint_waits_once_for_each_file_and_not_for_each_tensor():
    syncs = probe(train(*SHORT, "trainer.checkpoint_every=3"))["syncs"]
    assert not [line for line in syncs if line.endswith("copy_")]
    assert [count for line, count in syncs.items() if line.endswith("synchronize")] == [2]


@pytest.mark.timeout(30)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_the_run_fails_if_the_thread_that_pins_dies(monkeypatch):
    monkeypatch.setattr("regkit.engine.data.workers.PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr("torch.accelerator.set_device_index", None)  # its first call
    with pytest.raises(regkit.UserError, match="thread that pins"):
        train("trainer.workers=1")


def test_accelerate_under_srun_where_each_task_sees_one_gpu():
    keys = *SHORT, "trainer.strategy=accelerate"
    job = {"SLURM_JOB_ID": 1, "SLURM_STEP_ID": 0, "SLURM_NTASKS": 2, "MASTER_PORT": free_port()}
    own = "SLURM_PROCID", "SLURM_LOCALID", "CUDA_VISIBLE_DEVICES"
    command = "run", "exp.yaml", *keys, "--out", "out"
    finish_all([spawn(*command, variables=job | dict.fromkeys(own, rank)) for rank in range(2)])
    assert [probe("out", rank)["device"] for rank in range(2)] == ["cuda:0", "cuda:0"]


@pytest.mark.parametrize(("gpus", "processes"), [(8, 1), (1, 1), (2, 2)])
def test_one_process_mentions_the_gpus_that_it_leaves_idle(gpus, processes):
    keys = "trainer.steps=1", f"launcher.processes={processes}"
    said = spawn("run", "exp.yaml", *keys, variables=fake_gpus(gpus)).finish()
    assert said.count("GPUs") == said.count("1 of the 8 GPUs") == (gpus == 8)


def test_a_sweep_of_one_point_at_a_time_mentions_the_gpus():
    assert "--jobs 2" in cli("sweep", "exp.yaml", "trainer.steps=1", "seed=0,1")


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

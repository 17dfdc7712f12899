import os
from contextlib import nullcontext

import pytest

import regkit
from regkit.runtime.devices import index_among
from regkit.runtime.world import World, first_host, from_environment, idle_tasks, tasks_per_node

BATCH = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "5"}
SRUN = BATCH | {
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "4",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "2",
    "SLURM_NNODES": "3",
    "SLURM_TASKS_PER_NODE": "2(x2),1",
    "SLURM_JOB_NODELIST": "gpu[03-04],cpu1",
}


# Later versions of SLURM are simulated, since Debian 12 and conda-forge have only 22.05.
@pytest.mark.parametrize("step", [None, "-5", "4294967291"])  # SLURM 26.05 numbers the batch step
def test_a_batch_script_is_one_process(step, monkeypatch):
    for name, value in (BATCH | ({"SLURM_STEP_ID": step} if step else {})).items():
        monkeypatch.setenv(name, value)
    assert (from_environment(), idle_tasks()) == (World(), 4)
    torchrun = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    assert from_environment(os.environ | torchrun) == World(1, 2, 1, 2, launched=True)


@pytest.mark.parametrize(
    ("name", "binding", "is_unbound"),
    [
        ("SLURM_GPU_BIND", "none", True),
        ("SLURM_GPU_BIND", "verbose,none", True),
        ("SLURM_TRES_BIND", "gres/gpu:none", True),
        ("SLURM_TRES_BIND", "gres/nic:closest+gres/gpu:verbose,none", True),
        ("SLURM_TRES_BIND", "gres/gpu:closest+gres/nic:none", False),
    ],
)
def test_unbound_gpus_beyond_the_jobs_are_refused(name, binding, is_unbound, monkeypatch):
    for each, value in (SRUN | {"SLURM_GPUS_ON_NODE": "2", name: binding}).items():
        monkeypatch.setenv(each, value)
    assert index_among(2, "cuda") == 0
    with pytest.raises(regkit.UserError, match="sees 8 GPUs") if is_unbound else nullcontext():
        assert index_among(8, "cuda") == 0


def test_srun():
    assert from_environment(SRUN) == World(4, 5, 0, 1, 2, 3, True, "gpu03", 10_217)


def test_torchrun_inside_srun_wins():
    torchrun = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4", "MASTER_PORT": "9"}
    assert from_environment(SRUN | {"SLURM_NTASKS": "2", "SLURM_PROCID": "1"} | torchrun) == World(
        5, 8, 1, 4, 1, 2, True, None, 9
    )


@pytest.mark.parametrize(("rank", "words"), [("2", "rank 2 of 2"), ("x", "RANK is 'x'")])
def test_impossible_variables(rank, words):
    with pytest.raises(regkit.UserError, match=words):
        from_environment({"RANK": rank, "WORLD_SIZE": "2"})


def test_slurms_lists():
    hosts = ["a", "a,b", "n[007,9-11]", "r[1-2]n[3,4].lan,z"]
    assert list(map(first_host, hosts)) == ["a", "a", "n007", "r1n3.lan"]
    assert tasks_per_node("2(x3),1") == [2, 2, 2, 1]


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"WORLD_SIZE": "8"}, "WORLD_SIZE is 8, but srun says tasks=5"),
        ({"WORLD_SIZE": "5", "RANK": "0"}, "RANK is 0, but srun says rank=4"),
        ({"WORLD_SIZE": "4", "RANK": "0", "LOCAL_WORLD_SIZE": "4"}, "5 tasks, .* counts 1 node"),
    ],
)
def test_variables_that_contradict_srun(extra, words):
    with pytest.raises(regkit.UserError, match=words):
        from_environment(SRUN | extra)

"""Takes each release from git history, and runs it beside today's code on this machine.

Both go through the command line only. Experiments and plugins come from the release's tree, but
for probes.py.
"""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, call, free_port, write

RELEASES = [
    "1eac4b6",  # 0.1.0
]

HERE = Path(__file__).parent
FILES = (
    "tests/fixtures/exp.yaml",
    "tests/fixtures/parts.py",
    "tests/fixtures/sharded.yaml",
    "tests/fixtures/sharded.py",
    "experiments/gan.yaml",
    "experiments/gan.py",
)
# A run stops at step 7: between two rows, after an evaluation, and in its second epoch.
STOP = {"STOP_AFTER": "6"}
COMMON = (
    "plugins=[parts.py,sharded.py,gan.py,probes.py] loggers.stopper=true"
    " trainer={steps:14,log_every:3,eval_every:5,threads:1,device:cpu}"
)
SGD = "optimizer={_name_:sgd,lr:0.1,momentum:0.9,weight_decay:0.01}"
# Dividing by a power of two is exact, and would hide a change in the order of operations.
ACCUMULATE = "trainer={batch_size:18,micro_batch_size:3,clip_grad_norm:0.3}"
HOOKS = "hooks={noise:true,ema:{decay:0.8}} trainer={workers:2,keep_best:val/loss}"
TWO = f"launcher.processes=2 {ACCUMULATE}"
WEIGHTED = "task=weighted model.norm=true"
SHARDED = f"sharded.yaml model.width=37 {TWO}"
GPT2 = "{n_layer:1,n_embd:12,n_head:2,n_positions:8,vocab_size:7,bos_token_id:0,eos_token_id:0}"

# The slowest come first, so that two test processes end together.
SCENARIOS = {
    "lora": (
        f"run exp.yaml model={{_name_:hf,auto:causal-lm,model_type:gpt2,config:{GPT2}}}"
        " init={_name_:lora,rank:3,dropout:0.2,targets:[c_attn,c_fc]} task=causal-lm"
        " data.train=sentences data.train.size=30 data.val=sentences data.val.size=5"
    ),
    "deepspeed-2": f"run {SHARDED} trainer.strategy=deepspeed trainer.deepspeed.stage=2",
    "deepspeed-3": f"run {SHARDED} trainer.strategy=deepspeed trainer.deepspeed.stage=3 {SGD}",
    "fsdp": f"run {SHARDED} trainer.strategy=fsdp",
    "plain": "run exp.yaml data.test={_name_:rows,size:11}",
    "accumulation": f"run exp.yaml {WEIGHTED} {ACCUMULATE} {SGD}",
    # The gain makes the first steps overflow, so the scaler has changed before the stop.
    "fp16": (
        f"run exp.yaml task={{_name_:weighted,as_tensor:false,gain:30}} {ACCUMULATE}"
        " trainer.precision=fp16"
    ),
    "hooks-ema-workers": f"run exp.yaml {HOOKS}",
    "two-ranks": f"run exp.yaml {TWO} {WEIGHTED} {SGD}",
    "two-ranks-hooks": f"run exp.yaml {TWO} {WEIGHTED} {HOOKS}",
    "two-ranks-own-job": f"run exp.yaml {TWO} job=two-passes",
    "gan": "run gan.yaml data.train.size=100 trainer={batch_size:18,micro_batch_size:6}",
    "stream": "run exp.yaml data.train=stream model.classes=3 trainer.micro_batch_size=4",
    "stream-state": "run exp.yaml data.train=resumable-stream model.classes=3 trainer.workers=2",
    "sweep": "sweep exp.yaml trainer.steps=4,11,13 --jobs=1",
}

# Stand-ins for SLURM. srun drops its options, and starts the command as two tasks.
SLURM = {
    "sbatch": "echo 1",
    "squeue": "true",
    "scontrol": "true",
    "srun": """
        while [[ $1 == --* ]]; do shift; done
        export SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_NTASKS=2
        SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
        SLURM_PROCID=0 SLURM_LOCALID=0 "$@"
        status=$?
        wait $! && exit $status
    """,
}


class Project:
    """A folder of experiments, in which the code of any tree can run."""

    def __init__(self, folder, release, forkserver):
        self.dir, self.release, self.forkserver = folder, release, forkserver
        for file in (HERE / "probes.py", *(release / name for name in FILES)):
            shutil.copy(file, folder)

    def environment(self, tree, variables):
        imports = write(self.dir / "imports.jsonl", "")
        own = {"PYTHONPATH": str(tree), "IMPORTS_FILE": str(imports), "HF_HUB_OFFLINE": "1"}
        return os.environ | own | variables

    def regkit(self, tree, *arguments, expect=0, **variables):
        output = self.dir / "output.log"
        order = [arguments, self.dir, self.environment(tree, variables), output]
        print(json.dumps(order, default=str), file=self.forkserver.stdin, flush=True)
        status = int(self.forkserver.stdout.readline())
        assert status == expect, output.read_text()

    def start(self, command, out, tree=None, **options):
        """Under the release by default. The command's own overrides win over the common ones."""
        verb, experiment, *overrides = command.split()
        arguments = verb, experiment, *COMMON.split(), *overrides, "--out", out
        self.regkit(tree or self.release, *arguments, **options)
        return self.dir / out

    def assert_imported(self, tree, command):
        """The last command's launcher, ranks and workers all ran this tree's regkit."""
        seen = read_lines(self.dir / "imports.jsonl")
        ranks, workers = 2 if TWO in command else 1, 2 if "workers" in command else 0
        assert {each["file"] for each in seen} == {str(tree / "regkit/__init__.py")}
        for rank in range(ranks):
            assert len({each["pid"] for each in seen if each["rank"] == rank}) >= 1 + workers


def read_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def record(run):
    return json.loads((run / "run.json").read_text())


def runs_in(folder):
    return sorted(file.parent for file in folder.rglob("run.json"))


def ends(folder):
    return [(record(run)["status"], record(run)["step"]) for run in runs_in(folder)]


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).numpy().tobytes()


def assert_same_bits(run, expected):
    ours, theirs = (record(e) | {"rows": read_lines(e / "metrics.jsonl")} for e in (run, expected))
    if (expected / "adapter").exists():  # 0.1.0's last evaluation had the adapters twice
        for each in (ours, theirs):
            del each["summary"]["val/loss"], each["rows"][-1]["val/loss"], each["best"]
    for key in ("status", "step", "summary", "best", "rows"):
        assert ours.get(key) == theirs.get(key), key

    last = f"checkpoints/step-{record(expected)['step']:08d}"
    exports = [file.relative_to(expected) for file in expected.glob("*/*.safetensors")]
    for name in ("model.safetensors", f"{last}/model.safetensors", *exports):
        ours, theirs = load_file(run / name), load_file(expected / name)
        assert ours.keys() == theirs.keys(), name
        assert [key for key in ours if bits(ours[key]) != bits(theirs[key])] == [], name

    # This file's layout may change, so look for the optimizer's and EMA's tensors under any name.
    ours, theirs = (
        Counter(bits(t) for t in load_file(each / last / "state.safetensors").values() if t.ndim)
        for each in (run, expected)
    )
    assert theirs
    # 0.1.0 overwrote rank 1's running mean and variance with rank 0's in each evaluation.
    config = (run / "config.yaml").read_text()
    corrected = [(8,)] * 2 if "norm: true" in config and "processes: 2" in config else []
    assert [shape for _, shape, _ in theirs - ours] in ([], corrected), "state.safetensors"


def assert_went_on_from_the_stop(run):
    """Starting over would end on the same bits."""
    assert record(run)["attempts"][-1].get("from_step") == 7


@pytest.fixture(scope="session")
def forkserver():
    command = [sys.executable, "-P", HERE / "forkserver.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as one:
        yield one


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    commit, tree = request.param, tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        pytest.fail(
            f"Release {commit} is not in this checkout's git history. In a shallow clone, run "
            f"`git fetch --unshallow`. git said: {archive.stderr.decode().strip()}",
            pytrace=False,
        )
    subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
    return tree


@pytest.fixture
def project(tmp_path, release, forkserver):
    return Project(tmp_path, release, forkserver)


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_stored_config_and_a_stopped_run_give_the_same_bits(project, name):
    command = SCENARIOS[name]
    unbroken = project.start(command, "unbroken")
    project.assert_imported(project.release, command)
    assert {status for status, _ in ends(unbroken)} == {"finished"}

    for number, expected in enumerate(runs_in(unbroken)):
        from_config = project.dir / f"from-config-{number}"
        project.regkit(ROOT, "run", expected / "config.yaml", "--out", from_config)
        project.assert_imported(ROOT, command)
        assert_same_bits(from_config, expected)

    stopped = project.start(command, "stopped", expect=143, **STOP)
    project.assert_imported(project.release, command)
    in_sweep = [("finished", 4), ("stopped", 7), ("stopped", 0)]
    assert ends(stopped) == (in_sweep if name == "sweep" else [("stopped", 7)])
    project.regkit(ROOT, "resume", stopped)
    project.assert_imported(ROOT, command)
    for resumed, expected in zip(runs_in(stopped), runs_in(unbroken), strict=True):
        assert_same_bits(resumed, expected)
    assert_went_on_from_the_stop(stopped / "1" if name == "sweep" else stopped)


def test_repeating_the_first_command_continues_a_stopped_run(project):
    command = SCENARIOS["plain"]
    unbroken = project.start(command, "unbroken")
    stopped = project.start(command, "stopped", expect=143, **STOP)
    project.start(command, "stopped", tree=ROOT)
    project.assert_imported(ROOT, command)
    assert_same_bits(stopped, unbroken)
    assert_went_on_from_the_stop(stopped)


def test_a_checkpoint_of_bfloat16_weights_goes_on_in_float32(project):
    command = SCENARIOS["lora"].replace("init=", "+vars.unused=") + " trainer.precision=bf16"
    unbroken = project.start(command, "unbroken")
    stopped = project.start(command, "stopped", expect=143, **STOP)
    project.regkit(ROOT, "resume", stopped)
    assert_went_on_from_the_stop(stopped)
    ours, theirs = (load_file(run / "model.safetensors") for run in (stopped, unbroken))
    assert {each.dtype for each in theirs.values()} == {torch.bfloat16}
    assert {each.dtype for each in ours.values()} == {torch.float32}
    torch.testing.assert_close(ours, theirs, check_dtype=False, rtol=0, atol=0.03)


@pytest.mark.parametrize("state", ["queued", "requeued"])
def test_the_sbatch_script_runs_after_an_upgrade(project, monkeypatch, state):
    for name, text in SLURM.items():
        write(project.dir / "bin" / name, f"#!/bin/bash\n{text}\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(project.dir / "bin"), prepend=os.pathsep)
    command = f"run exp.yaml {TWO}"
    unbroken = project.start(command, "unbroken")
    job = project.start(
        f"run exp.yaml {ACCUMULATE} launcher=slurm launcher.tasks_per_node=2", "job"
    )

    def run_script(tree, expect=0, **variables):
        variables["MASTER_PORT"] = str(free_port())
        call(["bash", job / "job.sbatch"], expect, env=project.environment(tree, variables))
        project.assert_imported(tree, command)

    if state == "requeued":
        run_script(project.release, expect=143, **STOP)
        assert ends(job) == [("stopped", 7)]
    run_script(ROOT, SLURM_RESTART_COUNT=str(int(state == "requeued")))
    assert_same_bits(job, unbroken)
    if state == "requeued":
        assert_went_on_from_the_stop(job)

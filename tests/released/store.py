"""Stores a release's run folders as a fixture: `python tests/released/store.py COMMIT`.

The archive has a project, and for each scenario the folders `stopped` and `unbroken`. Write it once
for each release, and never again.
"""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import textwrap
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROJECT, PYTHON = "/home/user/project", "/home/user/venv/bin/python"
"""What the archive has in place of the paths of the machine that wrote it."""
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

HF = (
    f"model={{_name_:hf,auto:causal-lm,model_type:gpt2,config:{GPT2}}} task=causal-lm"
    " data.train=sentences data.train.size=30 data.val=sentences data.val.size=5"
)
SBATCH = f"run exp.yaml {ACCUMULATE} launcher=slurm launcher.tasks_per_node=2"
TABLE = "_name_:csv,path:table.csv,target:kind"

SCENARIOS = {
    "lora": f"run exp.yaml {HF} init={{_name_:lora,rank:3,dropout:0.2,targets:[c_attn,c_fc]}}",
    "deepspeed-2": f"run {SHARDED} trainer.strategy=deepspeed trainer.deepspeed.stage=2",
    "deepspeed-3": f"run {SHARDED} trainer.strategy=deepspeed trainer.deepspeed.stage=3 {SGD}",
    "fsdp": f"run {SHARDED} trainer.strategy=fsdp",
    "plain": (
        "run exp.yaml data.test={_name_:rows,size:11} trainer={checkpoint_every:5,keep_last:3}"
    ),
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
    "table": (
        f"run exp.yaml data.train={{{TABLE},split:train,ignore:[id]}}"
        " model={_name_:mlp,hidden:[5],outputs:3}"
        " +model.inputs={_from_:data.train.num_features} data.val=null"
        f" data.val={{{TABLE},split:val,fitted:{{_from_:data.train.fitted}}}}"
    ),
    "hf-bf16": f"run exp.yaml {HF} trainer.precision=bf16",
    "sweep": "sweep exp.yaml trainer.steps=4,11,13 --jobs=1",
    "search": "sweep exp.yaml optimizer.lr=interval(0.003,0.03) --trials=2 --no-prune",
    "sbatch-queued": SBATCH,
    "sbatch-requeued": SBATCH,
}
SINCE_FORMAT_2 = {
    "fsdp-sharded": f"{SCENARIOS['fsdp']} trainer.checkpoint_format=sharded",
    "exact": f"run exp.yaml {TWO} {WEIGHTED} trainer.exact=true",
    "lightning": "run lit.yaml plugins=[probes.py]",
    "fork": "fork plain/unbroken --step=5 scheduler=linear seed=3",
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


def replace_in_records(folder, replacements):
    """In all text files but a checkpoint's and the code's, which have checksums."""
    for pattern in ("*.json", "*.yaml", "*.log", "*.sbatch"):
        for file in folder.rglob(pattern):
            if "checkpoints" not in file.parts:
                text = file.read_text()
                for old, new in replacements.items():
                    text = text.replace(str(old), str(new))
                file.write_text(text)


def with_stand_in_slurm(folder):
    """Returns the variables under which a job.sbatch runs as a plain script."""
    folder.mkdir(exist_ok=True)
    for name, text in SLURM.items():
        (folder / name).write_text(f"#!/bin/bash\n{textwrap.dedent(text)}\n")
        (folder / name).chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    return {"PATH": f"{folder}:{os.environ['PATH']}", "MASTER_PORT": str(port)}


def write_project(tree, project):
    project.mkdir()
    for file in (HERE / "probes.py", HERE / "lit.py", HERE / "lit.yaml"):
        shutil.copy(file, project)
    for name in FILES:
        shutil.copy(tree / name, project)
    draw, rows = random.Random(0), ["id,size,colour,kind"]
    for number in range(60):
        size, colour = draw.gauss(50, 20), draw.choice(["red", "green", "blue"])
        rows.append(f"{number},{size:.1f},{colour},{'abc'[(size > 40) + (colour == 'red')]}")
    (project / "table.csv").write_text("\n".join([*rows, ""]))


def store(tree, project, name, command):
    """Returns the arguments of the command, without its --out."""

    def call(*words, expect=0, **variables):
        variables |= {"PYTHONPATH": str(tree), "RELEASE_TREE": str(tree), "HF_HUB_OFFLINE": "1"}
        variables |= with_stand_in_slurm(tree / "bin") | {"GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(words, cwd=project, env=os.environ | variables, capture_output=True)
        assert done.returncode == expect, (done.stdout + done.stderr).decode()

    verb, source, *overrides = command.split()
    arguments = [verb, source, *(COMMON.split() if verb != "fork" else ()), *overrides]
    shell = ["sh", "-c", 'COMMAND_PID=$$ exec "$@"', "sh"]
    regkit = [*shell, sys.executable, "-P", "-m", "regkit", *arguments, "--out"]
    if command == SBATCH:
        for out in ("unbroken", "stopped"):
            call(*regkit, f"{name}/{out}")
        call("bash", f"{name}/unbroken/job.sbatch")
        if name == "sbatch-requeued":
            call("bash", f"{name}/stopped/job.sbatch", expect=143, **STOP)
    else:
        call(*regkit, f"{name}/unbroken")
        call(*regkit, f"{name}/stopped", expect=143, **STOP)
    return arguments


def without_owner(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if "__pycache__" in member.name else member


def main(commit):
    with tempfile.TemporaryDirectory() as scratch:
        tree, project = Path(scratch, "release"), Path(scratch, "project")
        tree.mkdir()
        archive = subprocess.check_output(["git", "-C", HERE.parents[1], "archive", commit])
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
        write_project(tree, project)
        is_first = not (tree / "regkit/lifecycle/forking.py").exists()
        scenarios, commands = SCENARIOS | ({} if is_first else SINCE_FORMAT_2), {}
        for name, command in scenarios.items():
            print(name, flush=True)
            commands[name] = store(tree, project, name, command)
        (project / "commands.json").write_text(json.dumps(commands, indent=2))
        venv = Path(PYTHON).parents[1]
        paths = {project: PROJECT, sys.executable: PYTHON, sys.prefix: venv, tree: venv / "src"}
        replace_in_records(project, paths)
        with tarfile.open(HERE / f"{commit}.tar.xz", "w:xz") as stored:
            stored.add(project, ".", filter=without_owner)


if __name__ == "__main__":
    main(sys.argv[1])

"""What needs no cluster. tests/slurm has the rest."""

import os
from datetime import timedelta

import pytest
from support import cli, mistakes

from regkit.launchers import slurm

pytestmark = pytest.mark.usefixtures("project")


def test_a_dry_run_prints_the_script_and_creates_nothing():
    resources = "{_name_:slurm,nodes:2,gpus_per_node:'a100:4',cpus_per_task:3,memory:64G,time:26h}"
    options = "launcher.options={mail_type:END,exclusive:true,signal:null}"
    script = cli("run", "exp.yaml", f"launcher={resources}", options, "--dry-run", "--out", "50%")
    assert [
        line.removeprefix("#SBATCH --") for line in script.splitlines() if "#SBATCH" in line
    ] == [
        "job-name=exp",
        "nodes=2",
        "ntasks-per-node=4",
        "gpus-per-node=a100:4",
        "cpus-per-task=3",
        "mem=64G",
        "time=1-02:00:00",
        "requeue",
        f"output={os.getcwd()}/50%%/logs/output.log",
        "open-mode=append",
        "mail-type=END",
        "exclusive",
    ]
    assert sorted(os.listdir()) == ["exp.yaml", "parts.py"]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("launcher.time=3600", "Give a unit"),
        ("launcher.memory=64", "such as 64G"),
        ("launcher.gpus_per_node=a100", "4, or a100:4"),
        ("launcher.nodes=3", "evenly to 3 processes"),
        ("launcher.options.gres='tmp:9,gpu:a100:3'", "evenly to 3 processes"),
        ("launcher.options.gpus=4", "all but one GPU"),
        ("launcher.options.time=5", "launcher.time"),
        ("launcher.options.J=x", "long name"),
        ("launcher.options.array=1-3", "regkit sweep"),
        ("launcher.partition='a\nrm -r'", "line break"),
        ("launcher={time:1m,warning:2m}", "shorter than time"),
    ],
)
def test_mistakes(override, words):
    overrides = ["launcher=slurm", override]
    assert words in "".join(mistakes(*overrides).values())


def test_a_folder_that_slurm_cannot_name_and_a_host_without_slurm(monkeypatch):
    assert "line break" in cli("run", "exp.yaml", "launcher=slurm", "--out", "a\nb", expect=2)
    assert sorted(os.listdir()) == ["exp.yaml", "parts.py"]
    monkeypatch.setenv("PATH", "")
    assert "There is no sbatch" in cli("run", "exp.yaml", "launcher=slurm", expect=2)


def test_spellings():
    assert slurm.ranges([5, 0, 1, 2, 7, 8]) == "0-2,5,7-8"
    assert slurm.duration(timedelta(seconds=59.5)) == "00:01:00"


def test_cores_follow_the_workers_and_gpus_stay_visible_to_each_other():
    def script(*overrides):
        return cli("run", "exp.yaml", "launcher=slurm", *overrides, "--dry-run")

    text = script("trainer.workers=3", "launcher.options={gpus:4,ntasks-per-gpu:1}")
    assert "#SBATCH --cpus-per-gpu=4\n#" in text and "#SBATCH --gpu-bind=none" in text
    text = script("trainer.workers=3")
    assert "#SBATCH --cpus-per-task=4\n#" in text and "OMP_NUM_THREADS:-1}" in text
    for own in ("exclusive:true", "cpus-per-gpu:8", "cpus-per-task:null"):
        text = script("trainer.workers=3", f"launcher.options={{{own}}}")
        assert "cpus-per-task" not in text and "gpu-bind" not in text

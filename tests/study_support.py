"""A small project for studies, and ways to see what a command has run."""

import csv
import os
import random
import shutil
import time
from pathlib import Path

import yaml
from support import cli, spawn, wait_for, write

PRETRAIN = {"experiment": "exp.yaml", "sweep": {"seed": [0, 1]}}
FINETUNE = {
    "experiment": "exp.yaml",
    "after": "pretrain",
    "set": {
        "seed": "${after.config.seed}",
        "init": {"_name_": "pretrained", "source": "${after.dir}"},
    },
}
SEARCH = {"experiment": "exp.yaml", "search": {"optimizer.lr": "tag(log,interval(1e-4,1))"}}


def write_project():
    write("shift.txt", "0.1")
    write("lib/__init__.py", "")
    write("lib/unused.py", "NUMBER = 1")
    write("lib/computed.py", "SCALE = 1")
    write(
        "lib/data.py",
        """
        import importlib, os, signal, time
        from pathlib import Path
        import torch

        def points(shift: Path, kind: str = "birds", seed: int = 0):
            scale = importlib.import_module(".computed", __package__).SCALE
            drawn = torch.randn(64, 2, generator=torch.Generator().manual_seed(seed)) * scale
            score = drawn.prod(1) if kind == "birds" else drawn.sum(1)
            return torch.utils.data.TensorDataset(drawn, (score > float(shift.read_text())).long())

        class Trap:
            '''Acts on a file named for the seed and the step, which is no part of the config.'''

            def __init__(self, seed: int):
                self.seed = seed

            def before_update(self, step):
                if (file := Path(f"fail-{self.seed}-{step.number}")).exists():
                    raise RuntimeError("as asked")
                if (file := Path(f"wait-{self.seed}-{step.number}")).exists():
                    Path("waiting").touch()
                    while file.exists():
                        time.sleep(0.02)
        """,
    )
    write(
        "exp.yaml",
        """
        vars: {dataset: birds}
        data:
          train: &data {_target_: lib.data.points, shift: shift.txt, kind: "${vars.dataset}"}
          val: {<<: *data, seed: 1}
          test: {<<: *data, seed: 2}
        model: {_name_: mlp, inputs: 2, hidden: [8], outputs: 2}
        task: classification
        optimizer: {_name_: sgd, lr: 0.1}
        hooks: {trap: {_target_: lib.data.Trap, seed: "${seed}"}}
        seed: 0
        trainer: {steps: 9, batch_size: 16, eval_every: 1, checkpoint_every: 2, threads: 1}
        """,
    )


def write_study(tables=None, **stages):
    text = yaml.safe_dump({"stages": stages, "tables": tables or {}}, sort_keys=False)
    Path("paper.yaml").write_text(text)


def study(*arguments, out="out", expect=0):
    return cli("study", "paper.yaml", "--out", out, *arguments, expect=expect)


def versions(out="out"):
    """Every run that the study has ever made, with the number of its attempts."""
    files = Path(out).glob("*/.versions/[!.]*/run.json")
    return {file.parent: file.read_text().count('"started"') for file in files}


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def table(name, out="out"):
    with open(f"{out}/tables/{name}.csv") as file:
        return list(csv.DictReader(file))


def all_tables(out):
    return {file.name: file.read_bytes() for file in Path(out, "tables").iterdir()}


def soak(kill_something, wait_for_end, *arguments):
    """Kill a study with a search at random moments. KILLS and SEED choose how often, and when."""
    rng, kills = random.Random(os.environ.get("SEED", "0")), int(os.environ.get("KILLS", 3))
    tuning = FINETUNE | SEARCH | {"trials": 4, "best": True}
    cooling = {"after": "pretrain", "fork": 3, "set": {"optimizer.lr": 0.01}}
    tables = {name: {"stage": name, "metric": "test/loss"} for name in ("tune", "cool")}
    write_study(tables, pretrain=PRETRAIN | {"sweep": {"seed": [0]}}, tune=tuning, cool=cooling)
    study("--jobs", "2", *arguments, out="whole")
    while kills:
        shutil.rmtree("out", ignore_errors=True)
        while kills and not (
            Path("out/tables").exists() and all_tables("out") == all_tables("whole")
        ):
            before = sum(versions().values())
            command = spawn(
                "study", "paper.yaml", "--out", "out", "--jobs", rng.choice("12"), *arguments
            )
            goal = before + rng.randint(0, 3)  # of attempts that have begun
            wait_for(lambda: command.poll() is not None or sum(versions().values()) >= goal, 200)  # noqa: B023
            time.sleep(rng.random() ** 2)
            kills -= kill_something(rng, command)
            wait_for_end(command)
        study(*arguments)
        assert all_tables("out") == all_tables("whole")

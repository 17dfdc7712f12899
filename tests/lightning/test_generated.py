"""Each generated Lightning program equals a plain `Trainer.fit`, unbroken and after a SIGKILL."""

import json
import os
import random
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from support import assert_same_run, cli, finish_all, free_port, spawn, spawn_script, weights

import regkit

LOADERS = ("shuffle", "drop last", "weighted", "subset", "generator", "in place")
LOADERS += ("episodes", "stream", "endless", "several")
CALLBACKS = ("stop", "checkpoint", "swa", "average", "accumulate", "unfreeze", "prune", "rates")
CALLBACKS += ("curriculum", "counts")


def draw_program(rng):
    pick, processes = rng.choice, rng.choice([1, 1, 2])
    data = {"loader": pick(LOADERS), "draws": pick([None, "global", "own"]), "val": pick([1, 1, 2])}
    data |= {"workers": pick([0, 0, 0, 2]), "persistent": pick([False, True])}
    model = {"schedule": pick([None, "epoch", "step", "plateau"]), "manual": rng.random() < 0.2}
    model |= {"hooks": pick([False, True]), "syncs": pick([False, True])}
    model["late_head"] = rng.random() < 0.2
    trainer = {"accelerator": "cpu", "log_every_n_steps": pick([1, 2, 3])}
    trainer |= pick([{"max_epochs": 3}, {"max_epochs": 4, "max_steps": 11}])
    options = {
        "accumulate_grad_batches": [2, 3],
        "gradient_clip_val": [0.5],
        "val_check_interval": [2, 3],
        "check_val_every_n_epoch": [2],
        "num_sanity_val_steps": [0, -1],
        "limit_train_batches": [3, 4],
        "reload_dataloaders_every_n_epochs": [1, 2],
        "precision": ["bf16-mixed", "64-true"],
    }
    trainer |= {name: pick(values) for name, values in options.items() if rng.random() < 0.25}
    chosen = {name for name in CALLBACKS if rng.random() < 0.2}

    # What Lightning itself refuses, or fails on.
    if model["manual"]:
        chosen -= {"swa", "accumulate", "unfreeze"}
        trainer |= {"accumulate_grad_batches": 1, "gradient_clip_val": None}
    if "accumulate" in chosen:
        trainer["accumulate_grad_batches"] = 1
    if "swa" in chosen:
        chosen -= {"prune", "unfreeze", "accumulate", "average"}
        chosen -= {"swa"} if data["loader"] == "stream" or "max_steps" in trainer else set()
        trainer.pop("reload_dataloaders_every_n_epochs", None)
    if chosen & {"swa", "average", "prune"}:
        model["late_head"] = False
        chosen -= {"prune"} if "average" in chosen else set()
    if processes > 1:
        trainer["strategy"] = "ddp_find_unused_parameters_true" if "unfreeze" in chosen else "ddp"
        trainer["use_distributed_sampler"] = data["loader"] != "episodes"
    callbacks = [*sorted(chosen), "kill"]
    program = {"data": data, "model": model, "trainer": trainer, "callbacks": callbacks}
    return program | {"seed": rng.randrange(100), "processes": processes}


def run_plainly(program):
    shutil.copy(Path(__file__).with_name("drawn.py"), ".")
    Path("program.json").write_text(json.dumps(program))
    ranks = [{}]
    if (size := program["processes"]) > 1:
        shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        ranks = [shared | {"LOCAL_RANK": rank} for rank in range(size)]
    finish_all([spawn_script("drawn.py", "program.json", variables=each) for each in ranks])
    return torch.load("plain.pt")


def write_experiment(program, every):
    callbacks = {"_target_": "drawn.make_callbacks", "names": program["callbacks"]}
    job = {"_name_": "lightning", "datamodule": {"_target_": "drawn.Data"} | program["data"]}
    config = {
        "seed": program["seed"],
        "model": {"_target_": "drawn.Net"} | program["model"],
        "job": job | {"trainer": program["trainer"] | {"callbacks": callbacks}},
        "data": {"may_overlap": False},
        "trainer": {"threads": 1, "checkpoint_every": every},
        "launcher": {"processes": program["processes"]},
    }
    config["job"]["trainer"]["logger"] = {"_target_": "drawn.Record"}
    Path("exp.yaml").write_text(yaml.safe_dump(config))


def assert_as_plain(run, plain):
    torch.testing.assert_close(weights(run), plain["weights"], rtol=0, atol=0)
    rows = {row["step"]: row for row in run.metrics}
    for step, logged in plain["rows"].items():
        # Lightning puts what follows the last update, if that was mid-accumulation, a step later.
        own = {n: v for n, v in logged.items() if not n.startswith("lr-")}
        if step <= run.step and own:
            assert own.items() <= rows[step].items(), step
    assert plain["test"].items() <= run.summary.items()


def check(program, rng):
    print(program)
    plain = run_plainly(program)
    write_experiment(program, every=rng.choice([1, 1, 2, 3]))
    cli("run", "exp.yaml", "--out", "unbroken")
    assert_as_plain(regkit.Run("unbroken"), plain)
    for batch in sorted(rng.sample(range(plain["batches"]), 2)):
        print("killed at", batch)
        killed = spawn("run", "exp.yaml", "--out", "killed", variables={"KILL_AT": batch})
        killed.finish(-9 if program["processes"] == 1 else 1)
    assert not re.search(r"(?m)^(rank \d: )?Warning:", cli("resume", "killed"))
    assert_same_run("unbroken", "killed")
    assert (
        regkit.Run("killed").read_record()["best"] == regkit.Run("unbroken").read_record()["best"]
    )


@pytest.mark.parametrize("number", range(int(os.environ.get("FITS", 12))))
def test_it_equals_the_plain_trainer(number):
    rng = random.Random(f"{os.environ.get('SEED', 0)} {number}")
    check(draw_program(rng), rng)

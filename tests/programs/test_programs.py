"""Each generated program equals a hand-written loop, or is refused with a fix that makes it so."""

import importlib.util
import json
import math
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from support import spawn, weights
from torch.optim import lr_scheduler

import regkit

FILE = Path(__file__).with_name("program_parts.py")
SPEC = importlib.util.spec_from_file_location("reference_parts", FILE)
parts = importlib.util.module_from_spec(SPEC)
SPEC.loader.exec_module(parts)
BATCH = 12
SCHEDULERS = {
    None: lambda optimizer: lr_scheduler.ConstantLR(optimizer, 1.0),
    "step-lr": lambda optimizer: lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5),
    "exponential-lr": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, gamma=0.7),
}
ARGUMENTS = {"step-lr": {"step_size": 2, "gamma": 0.5}, "exponential-lr": {"gamma": 0.7}}


def draw_program(rng):
    pick, processes = rng.choice, rng.choice([1, 1, 1, 2, 3])
    micro = pick([None, *(n for n in (1, 2, 3, 4, 6) if BATCH % (n * processes) == 0)])
    data = {"_name_": "parts.py:samples", "rare": pick([False, True])}
    # Without seeds of their own, the validation samples are the first training samples.
    seeds = pick([(1, 2)] * 5 + [(None, None)])
    length = pick([{"steps": 5}, {"epochs": 3}])
    config = {
        "seed": rng.randrange(1000),
        "model": {
            "_name_": "parts.py:model",
            "kind": pick(["mlp", "zero-head", "norm", "attention", "recurrent"]),
        },
        "task": {
            "_name_": "parts.py:Task",
            "loss": pick(list(parts.LOSSES)),
            "penalty": rng.random() < 0.25,
        },
        "data": {
            "train": data | {"size": pick([24, 36]), "seed": seeds[0]},
            "val": data | {"size": BATCH, "seed": seeds[1]},
        },
        "optimizer": {"_name_": "sgd", "lr": 0.1, "momentum": pick([0.0, 0.9])},
        "hooks": {"witness": {"_name_": "parts.py:Witness", "kill_at": pick([None] * 3 + [1, 4])}},
        "launcher": {"processes": processes},
        "trainer": length
        | {"batch_size": BATCH, "micro_batch_size": micro, "workers": pick([0, 0, 0, 2])}
        | {"clip_grad_norm": pick([None, 0.3]), "checkpoint_every": 3}
        | {"device": "cpu", "threads": 1},
    }
    if name := pick(list(SCHEDULERS)):
        config["scheduler"] = {"_name_": name} | ARGUMENTS[name]
    if kind := pick([None, "looks", "warms up", "normalises", "skips"]):
        config["hooks"]["steering"] = {"_name_": "parts.py:Steering", "kind": kind}
    if penalty := pick([None, None, None, "inside", "after"]):
        config["job"] = {"_name_": "parts.py:job", "penalty": penalty}
    return config


def apply_fix(config, message):
    """Do what the message says, and return a name for that."""
    task, trainer = config["task"], config["trainer"]
    if "trainer.scheduler_interval=epoch" in message:
        trainer["scheduler_interval"] = "epoch"
        return "scheduler_interval"
    if "data.may_overlap" in message:
        assert config["data"]["train"]["seed"] is None, message
        config["data"]["train"]["seed"], config["data"]["val"]["seed"] = 1, 2
        return "held-out data"
    assert "depend on how the batch is cut" in message, message
    if 'reduction="sum"' in message and not task.get("fix"):
        task["fix"] = "sum"
    elif "weight=N" in message and task["loss"] in parts.DENOMINATORS and not task.get("fix"):
        task["fix"] = "weight"
    else:
        # The advice on a weight ends in this too, for a loss that has no denominator.
        assert "whole_batch" in message and task.get("fix") != "whole_batch", message
        task["fix"], trainer["micro_batch_size"] = "whole_batch", None
    return task["fix"]


def run_program(config, out):
    """Return the message of a refusal, or None once the run has finished."""
    Path("exp.yaml").write_text(yaml.safe_dump(config))
    if config["launcher"]["processes"] == 1 and not config["hooks"]["witness"]["kill_at"]:
        try:
            regkit.run("exp.yaml", out=out)
        except regkit.UserError as error:
            return str(error)
        return None
    process = spawn("run", "exp.yaml", "--out", out)
    if (status := process.poll(200)) == 2:
        return " ".join(process.output.split())
    if config["hooks"]["witness"]["kill_at"]:
        assert status != 0 and Path(out, "killed").exists(), process.output
        process = spawn("resume", out)
    process.finish()
    return None


def by_hand(config, steps):
    """Return the weights and the validation loss. `steps` has each step's indices."""
    trainer, task = config["trainer"], config["task"]
    train, val = (
        parts.samples(each["size"], each["rare"], each["seed"]) for each in config["data"].values()
    )
    model = parts.model(config["model"]["kind"])
    optimizer = torch.optim.SGD(model.parameters(), 0.1, config["optimizer"]["momentum"])
    scheduler = SCHEDULERS[config.get("scheduler", {}).get("_name_")](optimizer)
    steering = parts.Steering(config["hooks"].get("steering", {}).get("kind"))

    def loss_on(rows):
        batch = torch.utils.data.default_collate(rows)
        loss = parts.LOSSES[task["loss"]](model(batch[0]), *batch)
        return loss + task["penalty"] * parts.penalty_on(model)

    for number, indices in enumerate(steps, 1):
        optimizer.zero_grad()
        loss = loss_on([train[index] for index in indices])
        (loss + ("job" in config) * parts.penalty_on(model)).backward()
        if not steering.steer(model):
            torch.nn.utils.clip_grad_norm_(
                model.parameters(), trainer["clip_grad_norm"] or math.inf
            )
            optimizer.step()
        if "steps" in trainer or number * BATCH % len(train) == 0:
            scheduler.step()
    return model.state_dict(), loss_on(val).item()


@pytest.mark.parametrize("number", range(int(os.environ.get("PROGRAMS", 60))))
def test_a_program_equals_its_loop_or_is_refused(number, record_property):
    shutil.copy(FILE, "parts.py")
    config, fixes = draw_program(random.Random(f"{os.environ.get('SEED', 0)} {number}")), []
    while message := run_program(config, out := f"run-{len(fixes)}"):
        fixes.append(apply_fix(config, message))
    print(yaml.safe_dump(config), fixes)
    size, trainer, run = config["data"]["train"]["size"], config["trainer"], regkit.Run(out)
    count = trainer.get("steps") or trainer["epochs"] * size // BATCH
    steps = [json.loads(Path(out, f"samples-{n + 1}").read_text()) for n in range(count)]
    assert run.step == count
    assert "could not be tested" not in run.log_file(0).read_text()
    assert sorted(index for step in steps[: size // BATCH] for index in step) == [*range(size)]
    assert config["data"]["val"]["seed"] is not None, "it was validated on training samples"
    expected, val_loss = by_hand(config, steps)
    torch.testing.assert_close(weights(run), expected, rtol=1e-4, atol=2e-5)
    assert run.summary["val/loss"] == pytest.approx(val_loss, rel=1e-4)
    record_property("program", "refused, and equal after the fix" if fixes else "equal")

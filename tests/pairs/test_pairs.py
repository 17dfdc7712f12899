"""Each pair of features gives the unbroken run's bits through a resume, or the check refuses it.

A seed adds two older features to each pair, and chooses the step at which it is interrupted.
"""

import itertools
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from support import (
    FIXTURES,
    assert_same_run,
    assert_same_weights,
    cli,
    mistakes,
    resume,
    train,
    train_by_cli,
)

from regkit.lifecycle import start

SEED = os.environ.get("SEED", "0")
SHORT = "plugins=[parts.py,pairs.py]", "model=tiny-net", "trainer.steps=12"
TWO = "launcher.processes=2"
FOLD = "data.{0}={{_name_:kfold,split:{0},dataset:{1}}}"
FEATURES = {
    "exact": ["trainer.exact=true", "trainer.micro_batch_size=2"],
    "fork": [],
    "predict": [],
    "kfold": [],
    "trains": ["task=headed"],
    "sharded": ["trainer.checkpoint_format=sharded", TWO],
    "fsdp": ["trainer.strategy=fsdp", "trainer.fsdp.wrap=Linear", TWO],
    "lightning": ["job=lightning", "model=lit-net", "~task", "~optimizer", "~scheduler"],
    "accelerate": ["trainer.strategy=accelerate", TWO],
    "lora": ["init={_name_:lora,rank:2,dropout:0.1}"],
    "ema": ["hooks.ema.decay=0.8"],
    "stream": [],
    "workers": ["trainer.workers=2"],
}
OLDER = [
    ["trainer.precision=bf16"],
    ["trainer.micro_batch_size=2"],
    ["trainer.clip_grad_norm=0.5"],
    ["model.norm=true"],
    ["hooks.nan-guard=true"],
    ["hooks.early-stop.patience=9"],
    ["trainer.eval_every=1"],
    [TWO],
]
REFUSED = {
    ("exact", "fsdp"): "trainer.exact",
    ("exact", "accelerate"): "trainer.exact",
    ("kfold", "stream"): "data.train.dataset",
    ("trains", "lightning"): "task",
    ("exact", "lightning"): "trainer.exact",
    ("fsdp", "lightning"): "trainer.strategy",
    ("lightning", "accelerate"): "trainer.strategy",
}
PAIRS = [pair for pair in itertools.combinations(FEATURES, 2) if pair != ("fsdp", "accelerate")]


@pytest.fixture(autouse=True)
def _parts(project):
    shutil.copy(FIXTURES / "pairs.py", project)


def overrides_of(pair, draws):
    rows = draws.choice(["stream", "resumable-stream"]) if "stream" in pair else "rows"
    data = [f"data.train={rows}"]
    if "kfold" in pair:
        data = [FOLD.format(split, rows) for split in ("train", "val")]
    chosen = [FEATURES[name] for name in pair] + draws.sample(OLDER, 2)
    keys = dict.fromkeys([*SHORT, *data, *itertools.chain(*chosen)])
    return [key for key in keys if not (key == "~task" and "trains" in pair)]


def predictions(run):
    cli("predict", run.dir, "--out", file := Path(run.dir.name + ".jsonl"))
    return file.read_text().splitlines()


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_a_pair_resumes_to_the_unbroken_bits_or_is_refused(pair):
    draws = random.Random(f"{SEED} {pair}")
    keys, at = overrides_of(pair, draws), draws.randrange(1, 12)
    print(*keys, f"stopped at {at}")
    if pair in REFUSED:
        assert REFUSED[pair] in mistakes(*keys)
        return
    stop = f"hooks.fault.at={{{at}:SIGTERM}}"
    if TWO in keys:
        unbroken, stopped = train_by_cli(*keys), train_by_cli(*keys, stop, expect=143)
    else:
        unbroken, stopped = train(*keys), train(*keys, stop)
    assert (stopped.status, stopped.step) == ("stopped", at)
    if "fork" in pair:
        fork = start.fork(stopped.dir, ["~hooks.fault"], None, Path("fork"))
        assert not fork.error
        assert_same_run(fork.run, unbroken)
    # Under `exact`, the number of processes is no part of the result either.
    others = [f"launcher.processes={1 if TWO in keys else 2}"] * ("exact" in pair)
    cli("resume", stopped.dir, *others) if TWO in keys or others else resume(stopped)
    assert_same_run(stopped, unbroken)
    if "predict" in pair:
        assert len(rows := predictions(unbroken)) > 5
        assert predictions(stopped) == rows


def test_lora_trains_a_lightning_module_as_it_does_a_plain_one():
    keys = *SHORT, *FEATURES["lora"], "scheduler={_name_:step-lr,step_size:3,gamma:0.8}"
    keys += "init.dropout=0", "model.dropout=0", "data.train.augment=false", "data.train.size=48"
    plain, lit = train(*keys), train(*keys, *FEATURES["lightning"])
    assert_same_weights(lit, plain, 1e-5)
    assert lit.summary["val/loss"] == pytest.approx(plain.summary["val/loss"], abs=1e-5)
    assert lit.predict([(torch.ones(4), 0)])["prediction"].shape == (1, 3)

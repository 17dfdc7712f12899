"""`--mean-over` and `best:`, on run folders that are written directly."""

import csv
import io
import json
import math
import re

import numpy
import pytest
from report_support import data_of, make_grid, make_run, write_report
from support import add_parts, cli, train


def means(*arguments):
    return {each["setting"]: each for each in json.loads(cli("runs", *arguments, "--json"))}


def test_folds_and_seeds_of_separate_runs_are_one_setting():
    scores = numpy.random.default_rng(0).uniform(size=(2, 3, 5))
    for (model, seed, fold), score in numpy.ndenumerate(scores):
        config = {
            "name": f"try-{seed}",
            "launcher": {"_name_": "slurm" if fold else "local"},
            "seed": seed,
            "vars": {"fold": fold},
            "data": {"train": {"fold": fold, "folds": 5}, "val": {"path": f"/v1/fold{fold}.csv"}},
            "model": [{"_name_": "=mlp", "depth": 1}, {"_name_": "cnn", "kernel": 3}][model],
        }
        make_run(f"runs/{model}{seed}{fold}", [{"val/accuracy": score}], config)
    flags = "--mean-over=seed,vars.fold", "--sort=val/accuracy"
    found = means(*flags)
    for name, own in zip(["model==mlp", "model=cnn"], scores, strict=True):
        parts = [found[name][f"val/accuracy.{part}"] for part in ("mean", "std", "count")]
        assert parts == pytest.approx([own.mean(), own.std(ddof=1), 15])
    assert len(found) == 2
    output = cli("runs", *flags)
    assert "(and so over data.train.fold, data.val.path)" in output
    assert f"Best: {['model==mlp', 'model=cnn'][scores.mean((1, 2)).argmax()]}, with" in output
    rows = csv.DictReader(io.StringIO(cli("runs", *flags, "--csv")))
    assert {row["config.model"] for row in rows} == {"'=mlp", "cnn"}


def test_runs_whose_code_differs_are_not_averaged(project):
    for seed in range(3):
        if seed == 2:
            add_parts("EDITED = True")
        train(f"seed={seed}", "trainer.steps=1")
    assert sorted(each["count"] for each in means("--mean-over=seed").values()) == [1, 2]
    assert "--mean-over seed,code" in cli("runs", "--mean-over=seed")
    assert [each["count"] for each in means("--mean-over=seed,code").values()] == [3]


def test_runs_that_differ_in_more_stay_apart():
    for seed in (1, 2):
        make_run(f"runs/{seed}", [{"val/loss": 1.0}], {"seed": seed, "depth": seed})
    fork = {"parent": {"run": "/runs/1", "step": 5}}
    make_run("runs/fork", [{"val/loss": 0.5}], {"seed": 1, "depth": 1}, **fork)
    make_run("runs/again", [{"val/loss": 1.0}], {"seed": 2, "depth": 2})
    found = {name: each["notes"] for name, each in means("--mean-over=seed").items()}
    assert found == {"depth=1 parent.step=5": "", "depth=1": "", "depth=2": "1 repeated"}
    assert "It has fewer runs than another setting" in cli("runs", "--mean-over=seed")


def test_a_setting_with_a_bad_run_is_shown_and_does_not_win():
    def point(lr, seed):
        # No interpolation can be read off `noise`, which a resolver might compute from the seed.
        config = {"lr": lr, "seed": seed, "noise": 7 * seed + 100}
        run = {"rows": [{"val/loss": lr + seed / 10}], "config": config}
        faults = {
            1: run | {"status": "failed"},
            2: run | {"rows": [{"val/loss": math.nan}]},
            3: None,
            4: run | {"summary": {"val/loss": 4.2, "not_finite_at_step": 1}},
        }
        return faults.get(lr, run) if seed == 2 else run

    make_grid("s", {"lr": [1, 2, 3, 4, 5], "seed": [0, 1, 2]}, point)
    output = cli("runs", "s")
    assert [re.split("  +", line) for line in output.split("\n\n")[1].splitlines()[2:]] == [
        ["5", "3", "5.1 +- 0.1"],
        ["1", "2 of 3", "1.05 +- 0.07071", "1 failed (s/2)"],
        ["2", "2 of 3", "2.05 +- 0.07071", "1 not finite (s/5)"],
        ["3", "2 of 3", "3.05 +- 0.07071", "1 damaged (s/8)"],
        ["4", "3", "4.1 +- 0.1", "1 not finite (s/11)"],
    ]
    assert "Best: lr=5, with val/loss 5.1 +- 0.1 over 3 runs.\nlr=1 has val/loss 1.05" in output
    assert [each["count"] for each in means("s", "--mean-over=seed").values()] == [3] * 5
    assert means("s", "--mean-over=seed", "--status=finished")["lr=1"]["notes"] == "1 filtered out"
    assert "No setting is best" in cli("runs", "s", "--mean-over=seed", "--where=lr<3")
    assert "Best: s/0\n" in cli("runs", "s", "--mean-over=none")


def test_a_point_that_a_resume_has_changed_is_another_setting():
    def point(seed):
        changes = [{"diff": ["trainer.steps: 1 -> 2"]}] * (seed == 2)
        config = {"seed": seed, "trainer": {"steps": 1 + len(changes)}}
        return {"rows": [{"val/loss": 1.0}], "config": config, "changes": changes}

    make_grid("s", {"seed": [0, 1, 2]}, point)
    counts = {name: each["count"] for name, each in means("s", "--mean-over=seed").items()}
    assert counts == {"trainer.steps=1": 2, "trainer.steps=2": 1}


def test_a_sweep_over_folds_alone_says_how_to_average_them():
    make_grid("s", {"vars.fold": [0, 1]}, lambda fold: {"rows": [{"val/loss": 1.0 + fold}]})
    assert "To average over the folds: --mean-over vars.fold" in cli("runs", "s")
    assert "Result: val/loss 1.5 +- 0.7071 over 2" in cli("runs", "s", "--mean-over=vars.fold")


def test_best_ranks_by_the_best_finite_value():
    curves = {"late": [0.1, 0.2, 0.6], "peak": [math.nan, 0.9, 0.3], "nan": [math.nan, math.inf]}
    for name, values in curves.items():
        make_run(f"runs/{name}", [{"val/accuracy": value} for value in values])
    records = json.loads(cli("runs", "--sort=best:val/accuracy", "--json"))
    ranked = [(each["run"], each["best:val/accuracy"]) for each in records]
    assert ranked == [("runs/peak", 0.9), ("runs/late", 0.6), ("runs/nan", "NaN")]
    runs = data_of(write_report("runs", metric="best:val/accuracy", mode="min"))["runs"]
    assert [run["summary"]["best:val/accuracy"] for run in runs] == ["NaN", 0.1, 0.3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--mean-over=sead"], "Did you mean 'seed'"),
        (["--mean-over=seed=0,1"], "--mean-over takes keys"),
        (["--mean-over=seed", "--sort=created"], "Sort by a metric or a config key"),
        (["--sort=best:score"], "Is a lower 'score' better"),
    ],
)
def test_mistakes_are_refused(arguments, message):
    make_run("runs/a", [{"score": 1.0}])
    assert message in cli("runs", *arguments, expect=2)


def test_the_format_of_checkpoints_is_no_setting(project):
    for seed, kind in enumerate(["plain", "sharded"]):
        train(f"seed={seed}", f"trainer.checkpoint_format={kind}", out=f"runs/{kind}")
    (setting,) = json.loads(cli("runs", "--mean-over", "seed", "--json"))
    assert setting["count"] == 2

import os
import re
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy
import optuna
import pytest
from support import add_parts, assert_same_run, cli, spawn, train, wait_for, write

import regkit
from regkit.runs.run_json import RunJson
from regkit.runs.sweeps import SweepFolder
from regkit.sweeps import start
from regkit.sweeps.creating import CheckedSweep, Settings

pytestmark = pytest.mark.usefixtures("project")


def points(*overrides, **settings):
    return [" ".join(p) for p in CheckedSweep("exp.yaml", overrides, Settings(**settings)).points]


def statuses(folder="out"):
    return [point.status for point in SweepFolder(Path(folder)).points()]


def test_hydras_grammar():
    assert points("optimizer.lr=1e-3,1e-2", "seed=range(2)", "trainer.steps=3") == [
        f"optimizer.lr={lr} seed={seed}" for lr in (0.001, 0.01) for seed in (0, 1)
    ]
    write("model/big.yaml", "{_name_: tiny, width: 16}")
    write("model/7.yaml", "{_name_: tiny, width: 7}")
    assert points("model=glob(*,exclude='7')") == ["model=big"]
    sweep = CheckedSweep(
        "exp.yaml", ["model=big,tiny", "optimizer.betas=[0.1,0.2],[0.3,0.4]"], Settings()
    )
    found = [(p.config["model"]["width"], p.config["optimizer"]["betas"][0]) for p in sweep.plans]
    assert found == [(16, 0.1), (16, 0.3), (8, 0.1), (8, 0.3)]
    assert points("name='a,b',c") == ["name='a,b'", "name=c"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["seed=range(a)"], "Hydra cannot read"),
        (["seed=1"], "Nothing is swept"),
        (["seed=1,2", "seed=3"], "given twice"),
        (["seed=range(0)"], "no values"),
        (["seed=shuffle(range(10000000000))"], "over the limit of 10,000"),
        (["seed=range(101)", "model.width=range(1,101)"], "10,100 points"),
        (["optimizer.lr=interval(0,1)"], "--trials"),
        (["optimizer.lr=tag(log,interval(0,1))"], "above 0"),
    ],
)
def test_refusals(overrides, words):
    with pytest.raises(regkit.UserError, match=words):
        points(*overrides)


def test_a_bad_point_is_named_and_a_dry_run_lists(project):
    output = cli("sweep", "exp.yaml", "seed=0,1", "trainer.micro_batch_size=4,3", expect=2)
    assert "point 1 (seed=0 trainer.micro_batch_size=3)" in output
    assert "1 more of the 4 points fail:\n  point 3" in output
    assert cli("sweep", "exp.yaml", "seed=4,5", "--dry-run") == "0  seed=4\n1  seed=5\n"
    assert not Path("runs").exists()


def test_a_crashed_point_fails_alone_and_resume_needs_only_the_folder(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    add_parts(
        """
        @regkit.Hook.register
        class Where:
            def around_run(self, run):
                print("sees", os.environ["CUDA_VISIBLE_DEVICES"], "in", os.getpid())
                yield
        """
    )
    swept = "optimizer.lr=1e-4,1e-2", "hooks.fault.at={1:save},{6:SIGKILL}", "hooks.where=true"
    output = cli("sweep", "exp.yaml", *swept, "--jobs=2", "--out", "out", expect=1)
    assert statuses() == ["finished", "failed"] * 2
    assert re.findall(r"(?m)^(\d)  ", output)[:2] == ["2", "0"]
    assert "Best: out/2\n2 failed" in output
    seen = [re.search(r"sees (\S+) in (\d+)", cli("logs", f"out/{n}")).groups() for n in range(4)]
    assert [gpus for gpus, _ in seen[:2]] == ["4,5", "6,7"]
    assert len({pid for _, pid in seen}) == 4

    unbroken = train()
    shutil.move("out", "moved")
    finished = Path("moved/0/run.json").read_bytes()
    write("parts.py", "broken {")
    Path("exp.yaml").unlink()
    assert "is swept" in cli("resume", "moved", "optimizer.lr=1", expect=2)
    assert "val/accuracy" in cli("resume", "moved", "--metric=val/accuracy")
    assert Path("moved/0/run.json").read_bytes() == finished
    assert_same_run("moved/3", unbroken)
    cli("resume", "moved", "trainer.steps=22")
    assert [point.run.step for point in SweepFolder(Path("moved")).points()] == [22] * 4


def test_an_interrupted_sweep_goes_on_with_the_same_command():
    command = "sweep", "exp.yaml", "seed=range(3)", "hooks.fault.at={6:wait}", "--out", "out"
    sweep = spawn(*command)
    wait_for(Path("out/0/fault-6").exists)
    assert statuses() == ["running", "queued", "queued"]
    assert "still running" in cli("resume", "out", expect=2)
    assert "out/1 is stopped" in cli("cancel", "out/1")
    os.kill(sweep.pid, signal.SIGTERM)
    for number in range(3):
        Path(f"out/{number}/go").touch()
    assert "To continue: regkit resume out" in sweep.finish(143)
    assert statuses()[1:] == ["stopped"] * 2
    assert "model.width: 8 -> 3" in cli(*command, "model.width=3", expect=2)
    cli(*command)
    assert_same_run("out/0", train())
    assert statuses() == ["finished"] * 3


def test_a_sweep_over_seeds_and_folds_names_a_setting_by_its_best_values():
    add_parts(
        """
        import random

        @regkit.Job.register
        def dip(loop, x: float, fold: int):
            for step in loop.steps():
                regkit.log("error", 10 - x if step.number == 3 else x + fold + random.random())
        """
    )
    write("exp.yaml", """
        plugins: [parts.py]
        vars: {fold: 0}
        job: {_name_: dip, x: 0, fold: "${vars.fold}"}
        trainer: {steps: 3, log_every: 1}
    """)  # fmt: skip
    command = "sweep", "exp.yaml", "job.x=1,4", "seed=0,1", "vars.fold=0,1", "--metric=best:error"
    assert "Did you mean 'vars.fold'" in cli(*command, "--mean-over=vars.fodl", expect=2)
    assert "needs a grid" in cli(*command, "--mean-over=seed", "--trials=2", expect=2)
    output = cli(*command, "--out", "out")
    assert "Best: job.x=1 vars.fold=0, with" in output
    assert "To average over the folds: --mean-over seed,vars.fold" in output
    best = [min(row["error"] for row in regkit.Run(f"out/{n}").metrics) for n in range(4)]
    result = f"best:error {numpy.mean(best):.4g} +- {numpy.std(best, ddof=1):.4g} over 4 runs"
    assert f"Best: job.x=1, with {result}" in cli("resume", "out", "--mean-over=seed,vars.fold")
    assert result in cli("runs", "out")
    assert "Best: out/4" in cli("resume", "out", "--mean-over=none", "--metric=error")

    cli(*command, "--trials=1", "--out", "search")
    rows = [row["error"] for row in regkit.Run("search/0").metrics]
    (trial,) = trials("search")
    assert trial.value == min(rows) < rows[-1]
    assert list(trial.intermediate_values.values()) == list(numpy.minimum.accumulate(rows))


def test_points_of_two_processes():
    cli("sweep", "exp.yaml", "launcher.processes=1,2", "trainer.micro_batch_size=4", "--out", "out")
    assert [regkit.Run(f"out/{n}").read_record()["attempts"][0]["processes"] for n in "01"] == [
        1,
        2,
    ]


def bowl(*space):
    """Write an experiment without a model, and return the command for a search of it."""
    add_parts(
        """
        import random

        @regkit.Job.register
        def bowl(run, loop, x: float, n: int, shape: str):
            for step in loop.steps():
                regkit.log("error", x * x + n + random.random() / step.number)
                assert not Path("broken").exists(), f"x is {x}"
                if (fault := Path(f"{run.dir.name}-{step.number}")).exists():
                    fault.unlink()
                    time.sleep(120) if step.number == 1 else os.kill(os.getpid(), 9)
        """
    )
    write("exp.yaml", """
        plugins: [parts.py]
        vars: {x: 1}
        job: {_name_: bowl, x: "${vars.x}", n: 0, shape: a}
        trainer: {steps: 9, log_every: 1}
    """)  # fmt: skip
    return "sweep", "exp.yaml", "vars.x=tag(log,interval(0.01,1))", *space, "--metric=error"


def test_a_search_repeats_for_any_jobs_and_through_kills():
    command = *bowl("job.n=int(interval(0,3))", "job.shape=choice(a,b)"), "--trials=12", "--seeds=2"
    expected = cli(*command, "--jobs=2", "--out", "whole").partition("\n\n")[2]
    steps = sorted(point.run.step for point in SweepFolder(Path("whole")).points())
    assert steps == [1] * 9 + [3] + [9] * 4
    assert len(re.findall(r"(?m) 2 +[\d.]+ \+- ", expected)) == 2
    assert re.search(r"Best: vars.x=.* over 2 runs", expected)
    best = optuna_study("whole").best_trial
    assert best.value == regkit.Run(f"whole/{best.number}").summary["error"]
    assert [trial.state.name for trial in trials("whole")].count("PRUNED") == 10
    winner = regkit.Run(f"whole/{best.number}")
    assert winner.config["trainer"]["threads"] == 1
    assert regkit.run(winner.config_file).metrics == winner.metrics

    write(f"{best.number}-5", "")  # a kill of that trial alone
    waits = write("10-1", "")
    search = spawn(*command, "--out", "out")
    wait_for(lambda: not waits.exists())
    search.kill()
    wait_for(lambda: statuses()[9:] == ["paused", "dead", "unstarted"])
    for file in ("exp.yaml", "parts.py"):
        Path(file).unlink()
    assert cli("resume", "out").partition("\n\n")[2] == expected

    pruned = regkit.Run(f"out/{statuses().index('pruned')}")
    cli("resume", pruned.dir)
    assert (pruned.status, pruned.step) == ("finished", 9)
    assert "point " not in cli("resume", "out", "--seeds=1").partition("\n\n")[0]


def test_a_search_stops_when_its_first_trials_fail_alike_and_tries_them_again():
    broken, command = write("broken", ""), (*bowl(), "--trials=6", "--out", "out")
    assert "failed alike: AssertionError: x is" in cli(*command, expect=1)
    assert statuses() == ["failed"] * 5 + ["unstarted"]
    assert "job.n: 0 -> 1" in cli(*command, "job.n=1", expect=2)
    broken.unlink()
    cli("resume", "out")
    assert sorted(statuses()) == ["finished"] * 2 + ["pruned"] * 4


def test_a_repeat_with_more_values_adds_only_the_new_points():
    def sweep(*overrides, expect=0):
        return cli("sweep", "exp.yaml", *overrides, "--metric=error", "--out", "out", expect=expect)

    bowl()
    sweep("seed=1,2")
    before = [Path(f"out/{n}/run.json").read_bytes() for n in "01"]
    assert "1 points to run" in sweep("seed=range(3)")
    assert "Best: job.n=0, with" in sweep("job.n=1,0", "seed=range(3)", "--jobs=2")
    found = [
        (p.run.config["job"]["n"], p.run.config["seed"]) for p in SweepFolder(Path("out")).points()
    ]
    assert found == [(0, 1), (0, 2), (0, 0), (1, 0), (1, 1), (1, 2)]
    assert [Path(f"out/{n}/run.json").read_bytes() for n in "01"] == before
    assert "lacks its point job.n=0 seed=2" in sweep("job.n=0,1", "seed=0,1,3", expect=2)
    assert "job.shape: 'a' -> 'b'" in sweep("job.n=0,1", "seed=range(4)", "job.shape=b", expect=2)
    add_parts("EDITED = True")
    assert "parts.py has been edited" in sweep("job.n=0,1", "seed=range(4)", expect=2)
    assert statuses() == ["finished"] * 6


def test_a_resume_checks_only_one_of_the_points_that_never_began():
    Path("out").mkdir()
    CheckedSweep("exp.yaml", ["seed=range(4)"], Settings()).create(Path("out").resolve())
    with mock.patch.object(start, "prepare_resume", wraps=start.prepare_resume) as check:
        assert list(start.reopen(SweepFolder(Path("out")), ())) == [0, 1, 2, 3]
    assert check.call_count == 1


def test_a_sweep_ranks_by_the_last_value_under_test_on_best():
    worst = "trainer={test_on:best,keep_best_mode:max}", "data.test=${data.val}"
    cli("sweep", "exp.yaml", "seed=range(1)", *worst, "--out", "out")
    (point,) = SweepFolder(Path("out")).points()
    assert point.result == point.run.metrics[-1]["val/loss"] != point.run.summary["val/loss"]
    assert f"Result: val/loss {point.result:.4g} over" in cli("runs", "out")


def test_a_search_checks_the_ends_of_its_intervals():
    with pytest.raises(regkit.UserError, match=r"optimizer.lr=-1.0\)"):
        points("optimizer.lr=interval(-1,1)", trials=3)
    with pytest.raises(regkit.UserError, match=r"trainer.batch_size=2.5\)"):
        points("trainer.batch_size=interval(2,2.5)", trials=3)


def test_resume_starts_the_points_that_a_killed_sweep_left_waiting():
    sweep = spawn("sweep", "exp.yaml", "seed=1,0", "hooks.fault.at={6:wait}", "--out", "out")
    wait_for(Path("out/0/fault-6").exists)
    sweep.kill()
    wait_for(lambda: statuses() == ["dead", "stopped"])  # the second never began
    for number in "01":
        Path(f"out/{number}/go").touch()
    assert "2 points to run" in cli("resume", "out")
    assert_same_run("out/1", train())


def test_overrides_that_a_point_would_miss_are_refused_and_change_nothing():
    cli("sweep", "exp.yaml", "seed=0,1", "--out", "out")
    assert "no effect" in cli("resume", "out", "optimizer.lr=1", expect=2)
    with RunJson(regkit.Run("out/1").dir).editing_as_stored() as record:
        record |= {"status": "queued", "submitted": True}
    assert "point 1. It is queued" in cli("resume", "out", "trainer.steps=30", expect=2)
    first = regkit.Run("out/0")
    assert (first.status, first.config["trainer"]["steps"]) == ("finished", 20)
    assert "changes" not in first.read_record()


def optuna_study(folder):
    backend = optuna.storages.journal.JournalFileBackend(f"{folder}/study.journal")
    storage = optuna.storages.JournalStorage(backend)
    return optuna.load_study(study_name="sweep", storage=storage)


def trials(folder="out"):
    return optuna_study(folder).trials


def test_a_trial_that_runs_out_of_time_counts_with_its_last_value():
    endless = "trainer={steps:1000000,max_time:2s,log_every:1}", "--metric=train/loss"
    output = cli("sweep", "exp.yaml", "seed=0,1", *endless, "--trials=1", "--out", "out")
    assert [trial.value for trial in trials()] == [regkit.Run("out/0").summary["train/loss"]]
    assert "To continue" not in output


def test_a_cancelled_search_keeps_its_trial_open_even_if_that_stops_first():
    endless = "trainer={steps:1000000,checkpoint_every:null}"
    sweep = spawn("sweep", "exp.yaml", "seed=0,1", endless, "--trials=3", "--out", "out")
    wait_for(lambda: Path("out/0/metrics.jsonl").exists())
    # Held, so that it next looks when its trial has already ended.
    os.kill(sweep.pid, signal.SIGSTOP)
    cli("cancel", "out", "--timeout=0", expect=1)
    wait_for(lambda: not regkit.Run("out/0").is_active())
    os.kill(sweep.pid, signal.SIGCONT)
    sweep.finish(143)
    assert [trial.state.name for trial in trials()] == ["RUNNING", "WAITING", "WAITING"]


def test_a_drawn_point_that_is_refused_says_where_the_cause_is():
    space = "trainer.batch_size=int(interval(64,128))", "trainer.micro_batch_size=64"
    output = cli("sweep", "exp.yaml", *space, "--trials=1", "--out", "out", expect=1)
    assert "point 0 failed to start" in output
    assert "For the cause: cat out/0/logs/output.log" in output
    assert "micro_batch_size" in Path("out/0/logs/output.log").read_text()


def test_a_trial_that_cannot_write_uses_up_none_of_a_searchs_trials():
    add_parts(
        """
        @regkit.Hook.register
        class FillsTheDisk:
            def around_run(self, run):
                if Path("full").exists():
                    import resource
                    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))
                yield
        """
    )
    full, keys = write("full", ""), ("hooks.fills-the-disk=true", "model.width=512")
    space = "optimizer.lr=interval(0.01,0.1)", "--trials=2"
    cli("sweep", "exp.yaml", *keys, *space, "--out", "search", expect=1)
    full.unlink()
    cli("resume", "search")
    assert [each["status"] for each in regkit.load_runs("search")] == ["finished"] * 2

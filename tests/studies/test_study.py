"""Each point equals the command that it stands for, and a repeat redoes only what has changed."""

import shutil
import statistics
from pathlib import Path

import pytest
from study_support import (
    FINETUNE,
    PRETRAIN,
    SEARCH,
    all_tables,
    edit,
    study,
    table,
    versions,
    write_study,
)
from support import assert_same_run, cli, spawn, train, wait_for, write

import regkit

ONE = {"experiment": "exp.yaml"}


def test_each_kind_of_stage_gives_what_its_own_command_gives():
    grid = {"vars.dataset": ["birds", "cars"], "optimizer.lr": [1e-4, 0.3]}
    write_study(
        {"main": {"stage": "finetune", "columns": "dataset", "metric": "test/loss"}},
        pretrain=PRETRAIN,
        finetune=FINETUNE | {"sweep": grid},
        score={"after": "finetune", "best": True, "evaluate": True, "set": {"data.test.seed": 7}},
        guess={"after": "pretrain", "predict": True},
        cool={"after": "pretrain", "cases": [{"fork": 3, "trainer.steps": 5, "optimizer.lr": 0}]},
    )
    assert "[18/18]" in study("--jobs", "2")
    first, losses = train("seed=1", "trainer.keep_every=3"), {}
    assert_same_run("out/pretrain/seed=1", first)
    init = f"init={{_name_:pretrained,source:{first.dir}}}"
    tuned = train("seed=1", init, "vars.dataset=cars", "optimizer.lr=0.3")
    assert_same_run("out/finetune/seed=1,dataset=cars,lr=0.3", tuned)
    keys = "job=evaluate", f"job.source={tuned.dir}", "data.test.seed=7"
    scored = regkit.run(tuned.config_file, keys).summary
    assert regkit.Run("out/score/seed=1,dataset=cars").summary == scored
    cli("predict", first.dir, "--out", "guess.csv")
    assert Path("out/guess/seed=1/predictions.csv").read_text() == Path("guess.csv").read_text()
    cli("fork", first.dir, "--step=3", "trainer.steps=5", "optimizer.lr=0", "--out", "fork")
    assert_same_run("out/cool/seed=1,fork=3,steps=5,lr=0", "fork")
    for seed in (0, 1):
        losses[seed] = regkit.Run(f"out/finetune/seed={seed},dataset=cars,lr=0.3").summary
    cars, values = table("main")[1], [each["test/loss"] for each in losses.values()]
    assert (float(cars["mean"]), float(cars["std"])) == (
        statistics.fmean(values),
        statistics.stdev(values),
    )
    assert (cars["n"], cars["chosen"], cars["best"]) == ("2", "optimizer.lr=0.3", "0")
    made = versions()
    assert "score: 4 done" in study() and versions() == made
    assert len(regkit.load_runs("out")) == 18
    means = cli("runs", "out/finetune", "--mean-over", "seed")
    assert "Best:" not in means and "only its tables name a best" in means


def test_a_repeat_redoes_what_is_stale_and_says_why_and_an_earlier_setting_finds_its_runs():
    write_study(pretrain=ONE, finetune=FINETUNE)
    study()
    original = Path("out/finetune/run").resolve()

    def new_runs(*said):
        before, output = versions(), study()
        assert all(each in output for each in said) and before.items() <= versions().items()
        return sorted(each.parts[1] for each in versions().keys() - before.keys())

    edit("lib/unused.py", "1", "2")
    edit("exp.yaml", "checkpoint_every: 2", "checkpoint_every: 3")
    assert new_runs("pretrain: 1 done") == []
    write_study(pretrain=ONE | {"set": {"trainer.eval_every": 3}}, finetune=FINETUNE)
    assert new_runs("because trainer.eval_every: 1 -> 3", "finetune/run is kept") == ["pretrain"]
    write_study(pretrain=ONE | {"set": {"optimizer.lr": 0.2}}, finetune=FINETUNE)
    assert new_runs("its parent pretrain/run has another result") == ["finetune", "pretrain"]
    write_study(pretrain=ONE, finetune=FINETUNE)
    assert new_runs() == [] and Path("out/finetune/run").resolve() == original
    for file, why in (("shift.txt", "has changed"), ("lib/computed.py", "was edited")):
        edit(file, "1", "3")
        assert f"run: stale: {file} {why}" in study("--dry-run")
        edit(file, "3", "1")
    edit("shift.txt", "1", "3")
    assert new_runs("because shift.txt has changed") == ["finetune", "pretrain"]
    edit("shift.txt", "3", "1")
    assert new_runs() == [] and Path("out/finetune/run").resolve() == original
    # The point gets another name, and one of the two values is what it had.
    write_study(pretrain=ONE | {"sweep": {"seed": [0, 1]}}, finetune=FINETUNE)
    assert new_runs() == ["finetune", "pretrain"]
    assert Path("out/finetune/seed=0").resolve() == original
    assert not Path("out/finetune/run").exists()
    cli("resume", "out/finetune/seed=0", "trainer.steps=10")
    assert new_runs("trainer.steps: 10 -> 9") == ["finetune"]


def test_other_code_of_the_same_name_and_a_parents_other_files_make_a_point_stale():
    for folder, number in (("a", 1), ("b", 2)):
        write(f"{folder}/jobs.py", f"def make(run): (run.dir / 'made.txt').write_text('{number}')")
    write(
        "read.py",
        "from pathlib import Path\ndef read(of: Path): return (of / 'made.txt').read_text()",
    )
    write("read.yaml", "job: {_name_: 'read.py:read', of: null}")
    reading = {"experiment": "read.yaml", "after": "make", "set": {"job.of": "${after.dir}"}}
    write_study(make={"experiment": "make.yaml"}, read=reading)
    for folder, number in (("a", "1"), ("b", "2")):
        write("make.yaml", f"job: {folder}/jobs.py:make")
        study()
        assert regkit.Run("out/read/run").summary["result"] == number


def test_a_failure_blocks_only_its_children_and_shows_in_its_cell():
    main = {"stage": "finetune", "metric": "test/loss"}
    write_study({"main": main}, pretrain=PRETRAIN, finetune=FINETUNE)
    Path("fail-1-5").touch()
    assert "finetune/seed=1 is blocked: pretrain/seed=1 is failed" in study(expect=1)
    assert regkit.Run("out/finetune/seed=0").status == "finished"
    assert [table("main")[0][name] for name in ("n", "problem")] == ["1", "1 missing"]
    assert "RuntimeError: as asked" in cli("runs", "out")
    Path("fail-1-5").unlink()
    edit("lib/data.py", "drawn.prod(1)", "broken {")
    shutil.move("paper.yaml", "gone.yaml")
    assert "edit its files" in cli("resume", "out", "--seeds", 3, expect=2)
    cli("resume", "out")
    assert [table("main")[0][name] for name in ("n", "problem")] == ["2", ""]


def test_cancel_stops_a_study_and_no_stale_result_is_served_meanwhile():
    write_study(
        {"main": {"stage": "finetune", "metric": "test/loss"}}, pretrain=ONE, finetune=FINETUNE
    )
    study()
    edit("exp.yaml", "lr: 0.1", "lr: 0.2")
    Path("wait-0-5").touch()
    running = spawn("study", "paper.yaml", "--out", "out")
    wait_for(Path("waiting").exists)
    assert not Path("out/finetune/run").exists() and table("main")[0]["mean"] == ""
    assert "still running" in study(expect=2)
    cancelling = spawn("cancel", "out")
    wait_for(Path("out/.cancel").exists)
    Path("wait-0-5").unlink()
    cancelling.finish(), running.finish(143)
    study()
    assert_same_run("out/pretrain/run", train())


def test_a_search_gives_the_same_tables_for_any_jobs_and_through_a_kill():
    search = SEARCH | {"trials": 6, "finalists": 2, "seeds": [0, 1]}
    write_study({"main": {"stage": "search", "metric": "test/loss"}}, search=search)
    assert "4 pruned" in study(out="whole")
    assert len(versions("whole")) == 6 + 2  # a finalist's first seed is its trial
    winner = regkit.Run("whole/search/finalist=1,seed=0")
    assert_same_run(winner, train(f"optimizer.lr={winner.config['optimizer']['lr']}"))
    Path("wait-0-6").touch()
    killed = spawn("study", "paper.yaml", "--out", "out", "--jobs", "2")
    wait_for(Path("waiting").exists)
    killed.kill()
    wait_for(lambda: not any(regkit.Run(each).is_active() for each in versions()))
    Path("wait-0-6").unlink()
    study("--jobs", "2")
    assert all_tables("out") == all_tables("whole")
    assert table("main")[0]["chosen"].startswith("optimizer.lr=")
    made = versions()
    assert "search: 10 done" in study() and versions() == made


def test_a_search_stops_when_its_first_trials_fail_alike_and_a_repeat_tries_them_again():
    write_study(search=SEARCH | {"trials": 5})
    Path("fail-0-1").touch()
    assert "have all failed alike: RuntimeError: as asked" in study("--jobs", "2", expect=1)
    Path("fail-0-1").unlink()
    assert "3 pruned" in study("--jobs", "2")


@pytest.mark.parametrize(
    ("stage", "tables", "message"),
    [
        ({"set": {"optimizer.lrr": 1}}, None, "stages.last (paper.yaml:8)"),
        ({"set": {"seed": "${after.config.sed}"}}, None, "Did you mean 'seed'?"),
        ({"sweep": {"trainer.workers": [0, 1]}}, None, "would all be one run"),
        ({"after": "frist"}, None, "There is no stage 'frist'. Did you mean 'first'?"),
        ({"swep": {}}, None, "Did you mean 'sweep'?"),
        ({"best": "test/loss"}, None, "Choosing by a test metric"),
        ({"experiment": None, "fork": 50}, None, "step 50"),
        ({"experiment": None, "fork": 2, "set": {"model.hidden": [3]}}, None, "A fork cannot"),
        ({"sweep": {"vars.dataset": ["birds", "cars"]}}, {}, "changes the held-out data"),
        ({}, {"rows": "optimizer.lr"}, "does not vary 'optimizer.lr'"),
        ({}, {"choose_by": "test/loss"}, "Choosing by a test metric"),
        ({}, {"choose_by": "loss/test"}, "Choosing by a test metric"),
        ({"set": {"data.test": None}}, {}, "has no data.test"),
    ],
)
def test_a_mistake_in_any_stage_is_refused_before_anything_starts(stage, tables, message):
    tables = tables is not None and {"main": {"stage": "last", "metric": "test/loss"} | tables}
    write_study(tables, first=PRETRAIN, last=ONE | {"after": "first"} | stage)
    assert message in study(expect=2)
    assert not Path("out").exists()


def test_the_users_own_files_in_the_folder_are_not_written_over():
    write_study({"main": {"stage": "first", "metric": "test/loss"}}, first=ONE)
    write("out/tables/main.md", "mine")
    assert "holds main.md, which regkit would write over" in study(expect=2)

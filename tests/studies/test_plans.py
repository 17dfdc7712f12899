"""What a study's points ask for, and which of them count as the same."""

import os
import shutil
from pathlib import Path

import pytest
from study_support import FINETUNE, SEARCH, edit, study, table, versions, write_study
from support import cli, spawn_script, write

import regkit
from regkit.runs.studies import StudyFolder
from regkit.studies import input_hashes, tables
from regkit.studies.input_hashes import InputHasher
from regkit.studies.searching import search_of
from regkit.studies.start import planned, store
from regkit.studies.typesetting import Cell, Table

ONE = {"experiment": "exp.yaml"}


def stages_of(out="out"):
    with planned(Path("paper.yaml"), Path(out)) as plan:
        return plan.stages


def stamp_of_content(path):
    return InputHasher({}).of_path(path)


def test_a_later_layer_wins_and_a_shared_run_counts_once():
    cases = {
        "scratch": {"init": None, "seed": 0},
        "own": {"optimizer": {"_name_": "sgd", "lr": 0.5}},
    }
    tuning = FINETUNE | {"set": FINETUNE["set"] | {"optimizer.lr": 0.2}, "cases": cases}
    write_study(
        {"main": {"stage": "tune", "rows": "case", "metric": "test/loss"}},
        pretrain=ONE | {"sweep": {"seed": "0,1"}},
        tune=tuning,
        part=FINETUNE | {"best": True, "cases": [{"init.ignore": ["head.*"]}]},
    )
    study("--jobs", "2")
    rates = [regkit.Run(f"out/tune/seed=1,case={c}").config["optimizer"]["lr"] for c in cases]
    assert rates == [0.2, 0.5]
    assert regkit.Run(next(Path("out/part").glob("seed=1*"))).config["init"]["ignore"] == ["head.*"]
    assert [each["n"] for each in table("main")] == ["1", "2"]


def test_a_child_gets_its_parents_config_of_today():
    edit("exp.yaml", "dataset: birds", "dataset: birds, rate: 0.25")
    write_study(
        first=ONE,
        score={"after": "first", "evaluate": True},
        tune=ONE | {"after": "first", "set": {"optimizer.lr": "${after.config.vars.rate}"}},
    )
    study()
    before = regkit.Run("out/score/run").summary
    edit("exp.yaml", "rate: 0.25", "rate: 0.5")
    assert "first/run" in study() and regkit.Run("out/tune/run").config["optimizer"]["lr"] == 0.5
    shutil.copy("shift.txt", "v1.txt")
    edit("exp.yaml", "shift.txt", "v1.txt")
    write("shift.txt", "2")
    study()
    assert regkit.Run("out/score/run").summary == before


def test_data_beside_the_runs_a_folder_that_fills_and_an_extension_are_all_seen():
    write("out/data/shift.txt", "0.1")
    Path("extra").mkdir()
    edit("exp.yaml", "shift.txt", "out/data/shift.txt, more: extra")
    edit("lib/data.py", "shift: Path,", "shift: Path, more: str,")
    write_study(
        {"main": {"stage": "a", "metric": "test/loss"}}, a=ONE | {"sweep": {"seed": [0, 1]}}
    )
    study()
    results = table("main")
    cli("resume", "out/a/seed=0", "trainer.steps=20")
    cli("resume", "out")
    assert table("main") == results
    edit("out/data/shift.txt", "1", "3")
    assert "a: 2 stale" in study("--dry-run")
    edit("out/data/shift.txt", "3", "1")
    assert "a: 2 done" in study("--dry-run")
    write("extra/new.txt", "1")
    assert "a: 2 stale" in study("--dry-run")


@pytest.mark.parametrize("name", ["large", "many/37", "linked/file", "_raw/file"])
@pytest.mark.parametrize("path", ["data", "data/*"])
def test_any_edit_in_a_folder_of_ordinary_size_changes_its_stamp(name, path):
    write("data/large", "0" * 2**20)
    for each in ("elsewhere/file", "data/_raw/file", *(f"data/many/{n}" for n in range(200))):
        write(each, "0")
    Path("data/linked").symlink_to("../elsewhere")
    Path("data/circle").symlink_to(".")
    before, content = stamp_of_content(Path(path).absolute()), Path("data", name).read_bytes()
    place = len(content) // 8
    Path("data", name).write_bytes(content[:place] + b"1" + content[place + 1 :])
    assert stamp_of_content(Path(path).absolute()) not in (before, "")


def test_one_byte_of_large_data_is_seen_and_untouched_data_is_read_once(monkeypatch):
    edit("exp.yaml", "shift.txt", "shift.txt, more: large.bin")
    edit("lib/data.py", "shift: Path,", "shift: Path, more: Path,")
    with open("large.bin", "wb") as file:
        file.truncate(600_000_000)
    write_study(a=ONE)
    study()
    with monkeypatch.context() as patch:
        read = []
        patch.setattr(input_hashes, "checksum_of", lambda file: read.append(file.name) or "")
        stages_of()
    assert set(read) == {"shift.txt"}
    os.utime("large.bin", (0, 0))
    assert "a: 1 done" in study("--dry-run")
    with open("large.bin", "r+b") as file:
        file.seek(100_000)
        file.write(b"1")
    assert "a: 1 stale" in study("--dry-run")


def test_data_that_is_too_large_to_read_goes_by_its_times():
    with open("huge.bin", "wb") as file:
        file.truncate(2**40)
    before = stamp_of_content(Path("huge.bin").absolute())
    os.utime("huge.bin", (0, 0))
    assert stamp_of_content(Path("huge.bin").absolute()) not in (before, "")


def test_a_point_that_nan_guard_stops_is_a_result():
    guarded = {"set": {"hooks.nan-guard": True}, "sweep": {"optimizer.lr": [0.1, 1e30]}}
    write_study({"main": {"stage": "a", "metric": "test/loss"}}, a=ONE | guarded)
    study()
    assert (table("main")[0]["n"], table("main")[0]["problem"]) == ("1", "1 diverged")


def test_a_fork_follows_its_parents_whole_checkpoint_and_a_diverged_parent_is_a_result():
    averaged = ONE | {"set": {"hooks.ema": {"_name_": "ema", "decay": 0.9}}}
    cooling = {"after": "trunk", "sweep": {"fork": "range(3,4)"}, "set": {"hooks.ema.decay": 0.5}}
    rest = {
        "wild": ONE | {"set": {"optimizer.lr": 1e30}},
        "score": {"after": "wild", "evaluate": True},
    }
    write_study(
        {"main": {"stage": "score", "metric": "test/loss"}}, trunk=averaged, cool=cooling, **rest
    )
    study()
    assert table("main")[0]["problem"] == "1 diverged"
    assert "diverged" in cli("runs", "out")
    made = versions()
    edit("paper.yaml", "decay: 0.9", "decay: 0.1")
    study()
    assert sorted(each.parts[1] for each in versions().keys() - made.keys()) == ["cool", "trunk"]


def test_held_out_data_differs_by_its_file_and_by_the_parent_that_writes_it():
    for name in ("cifar10.txt", "cifar100.txt"):
        write(name, "0.1")
    write_study(
        files=ONE | {"sweep": {"data.val.shift": ["cifar10.txt", "cifar100.txt"]}},
        made=ONE | {"after": "files", "set": {"data.val.shift": "${after.dir}/shift.txt"}},
        score={"after": "made", "evaluate": True},
    )
    assert [len({p.data for p in stage.points}) for stage in stages_of("cifar").values()] == [2] * 3


def test_a_datamodules_numbers_may_change_its_held_out_data():
    write(
        "lit.py",
        """
        from lightning import LightningModule

        class Net(LightningModule): ...

        class Data:
            def __init__(self, noise: float = 0.1, batch_size: int = 8): ...
        """,
    )
    write(
        "lit.yaml",
        """
        model: lit.py:Net
        job: {_name_: lightning, datamodule: {_target_: lit.Data}, trainer: {max_epochs: 1}}
        """,
    )
    sweeps = {"noise": [0.1, 2.0], "batch_size": [8, 16]}
    write_study(
        **{
            k: {"experiment": "lit.yaml", "sweep": {f"job.datamodule.{k}": v}}
            for k, v in sweeps.items()
        }
    )
    assert [len({p.data for p in stage.points}) for stage in stages_of().values()] == [2, 1]


def test_a_point_keeps_the_micro_batch_that_it_has_found():
    write("fail-0-5", "")
    write_study(a=ONE | {"set": {"trainer.micro_batch_size": "auto"}})
    study(expect=1)
    Path("fail-0-5").unlink()
    assert "a: 1 to resume" in study()
    assert list(versions().values()) == [2] and "a: 1 done" in study("--dry-run")
    assert "changes" not in regkit.Run("out/a/run").read_record()


def test_each_search_has_a_child():
    searching = SEARCH | {"trials": 4, "sweep": {"model.hidden": [[4], [8]]}}
    write_study(tune=searching, score={"after": "tune", "evaluate": True})
    assert len(stages_of()["score"].points) == 2


def test_a_trial_that_once_ran_to_its_end_is_no_finalist_if_it_is_pruned_today():
    write_study(tune=SEARCH | {"trials": 4, "prune": False})
    study("--jobs", "2")
    write_study(tune=SEARCH | {"trials": 4})
    with planned(Path("paper.yaml"), Path("out")) as plan:
        search = search_of(plan, "tune", 0)
        assert set(map(str, search.members(2))) == set(map(str, search.members(1)))


def test_a_search_draws_yaml_files():
    write("optimizer/sgd.yaml", "{_name_: sgd, momentum: 0.9}")
    write("optimizer/heavy.yaml", "{_name_: sgd, momentum: 0.5}")
    search = {"optimizer": ["sgd", "heavy"], "optimizer.lr": [0.02]}
    write_study(a=ONE | {"search": search, "trials": 3, "prune": False})
    study("--jobs", "2")
    found = [regkit.Run(each).config["optimizer"] for each in versions()]
    assert {(each["momentum"], each["lr"]) for each in found} == {(0.9, 0.02), (0.5, 0.02)}


def test_forks_are_searched_and_ranked_by_their_own_steps():
    forks = {"after": "trunk", "fork": 6}
    write_study(
        {"main": {"stage": "wild", "metric": "best:val/loss"}},
        trunk=ONE,
        tune=forks | {"search": SEARCH["search"], "trials": 4},
        wild=forks | {"set": {"optimizer.lr": 100}},
    )
    study("--jobs", "2")
    rungs = (regkit.Run(each).read_record()["rungs"] for each in Path("out/tune").glob("trial=*"))
    assert [each[0]["step"] for each in rungs] == [7] * 4
    own = [row["val/loss"] for row in regkit.Run("out/wild/run").metrics if row["step"] > 6]
    assert (
        float(table("main")[0]["mean"])
        == min(own)
        > regkit.Run("out/trunk/run").summary["val/loss"]
    )


def test_a_search_whose_promoted_trials_fail_is_tried_again_and_a_diverged_parent_ends_one():
    write("fail-0-8", "")
    wild = ONE | {"set": {"optimizer.lr": 1e30, "seed": 1}}
    write_study(
        {"main": {"stage": "tune", "metric": "test/loss"}},
        tune=SEARCH | {"trials": 4},
        wild=wild,
        later=SEARCH | {"trials": 4, "after": "wild"},
        score={"after": "wild", "best": True, "evaluate": True},
    )
    assert "has failed" in study("--jobs", "2", expect=1)
    assert table("main")[0]["problem"] == "1 missing"
    Path("fail-0-8").unlink()
    assert "later: 5 diverged\nscore: 1 diverged" in study("--jobs", "2")
    assert table("main")[0]["n"] == "1"


def test_each_search_has_its_own_best_finalist():
    folds = SEARCH | {
        "trials": 4,
        "finalists": 2,
        "seeds": [0],
        "sweep": {"data.train.seed": [3, 4]},
    }
    write_study(
        {"main": {"stage": "a", "metric": "val/loss"}}, a=folds, b={"after": "a", "evaluate": True}
    )
    losses = {(0, 1): 1.0, (0, 2): 2.0, (1, 1): 4.0, (1, 2): 3.5}
    with planned(Path("paper.yaml"), Path("out")) as plan:
        plan.result = lambda point, *_: losses[point.search, point.values["finalist"]]
        plan.status_of, plan.run_of = lambda _: "finished", lambda _: None
        assert tables.compute(plan, "main").cells[0].values == [1.0, 3.5]
        plan.run_of = lambda point: point.values["finalist"]
        assert [plan.parent_of(each) for each in plan.stages["b"].points] == [1, 2]


def test_no_table_mixes_data_or_takes_a_run_that_was_changed():
    write("fail-1-1", "")
    write("cache/raw.txt", "")
    edit("exp.yaml", "shift.txt", "shift.txt, more: cache")
    edit("lib/data.py", "shift: Path,", "shift: Path, more: Path,")
    write_study(
        {"main": {"stage": "a", "metric": "test/loss"}}, a=ONE | {"sweep": {"seed": [0, 1]}}
    )
    study(expect=1)
    Path("fail-1-1").unlink()
    write("shift.txt", "0.9")
    cli("resume", "out", expect=1)
    assert table("main")[0]["n"] == "1"
    write("shift.txt", "0.1")
    write("cache/processed.txt", "")
    cli("resume", "out")
    cli("resume", "out/a/seed=0", "trainer.steps=20")
    assert tables.compute(StudyFolder(Path("out")), "main").cells[0].problem == "1 changed"


def test_a_file_counts_wherever_it_was_imported_from_and_by_whom_and_through_a_kill():
    write("cloned/vendored.py", "FACTOR = 1")
    write("lib/augment.py", "SCALE = 1")
    write(
        "lib/late.py",
        """
        import importlib, os, signal, sys, torch

        class Rows(torch.utils.data.TensorDataset):
            def __init__(self):
                super().__init__(torch.randn(64, 2), torch.randint(2, [64]))

            def __getitem__(self, index):
                if torch.multiprocessing.parent_process():
                    importlib.import_module(".augment", __package__)
                return super().__getitem__(index)

        class Die:
            def before_update(self, step):
                sys.path.insert(0, "cloned")
                import vendored
                if step.number == 5:
                    os.kill(os.getpid(), signal.SIGKILL)
        """,
    )
    late = {"hooks.die": {"_target_": "lib.late.Die"}, "trainer.workers": 1}
    late["data.train"] = {"_target_": "lib.late.Rows"}
    write_study(a=ONE | {"set": late})
    study(expect=1)
    assert "a: 1 to resume" in study("--dry-run")
    edit("cloned/vendored.py", "1", "2")
    edit("lib/augment.py", "1", "2")
    said = study("--dry-run")
    assert "cloned/vendored.py was edited" in said and "lib/augment.py was edited" in said


def test_a_parents_adapter_counts_beside_its_weights():
    write_study(a=ONE)
    study()
    before = InputHasher({}).of_run(regkit.Run("out/a/run"), "final")
    write("out/a/run/adapter/adapter_model.safetensors", "")
    assert InputHasher({}).of_run(regkit.Run("out/a/run"), "final") != before


def test_a_mean_that_blew_up_leaves_the_others_their_digits():
    shown = Table(
        "main", [], [], ["loss"], [], [Cell("loss", [v], 1, {}, "") for v in (0.335, 4.333, 1.8e10)]
    )
    assert [shown.parts(each)[0] for each in shown.cells] == ["0.335", "4.333", "1.8e+10"]


@pytest.mark.parametrize(
    ("child", "message"),
    [
        ({"evaluate": True, "sweep": {"vars.dataset": ["birds", "cars"]}}, "filled in at launch"),
        ({"fork": 3, "set": {"scheduler": "cosine"}}, "names a YAML file"),
    ],
)
def test_what_a_parents_config_cannot_follow_is_refused(child, message):
    write("scheduler/cosine.yaml", "{_name_: cosine, warmup_steps: 2}")
    write_study(a=ONE, b=child | {"after": "a"})
    with pytest.raises(regkit.UserError, match=message):
        stages_of()


def test_names_that_end_alike_keep_their_own_directions():
    names = [f"val_{each}/dataloader_idx_0" for each in ("loss", "acc")]
    write_study(
        {"main": {"stage": "a", "metric": names}}, a=ONE | {"metric": names[0], "mode": "min"}
    )
    with planned(Path("paper.yaml"), Path("out")) as plan:
        assert [tables._is_lower(each, plan, "main") for each in names] == [True, False]


def test_best_is_planned_for_uneven_cases_and_forks_for_epochs():
    cases = [{"data.val": None, "optimizer.lr": 0.1, "seed": 0}]
    cases += [
        {"optimizer.lr": lr, "seed": s} for lr, seeds in ((1, (0, 1)), (2, (1, 0))) for s in seeds
    ]
    write_study(
        a=ONE | {"cases": cases, "set": {"trainer.steps": None, "trainer.epochs": 3}},
        b={"after": "a", "best": True, "evaluate": True},
        c={"after": "a", "fork": 4, "set": {"optimizer.lr": 0.5}},
    )
    a, b, c = stages_of().values()
    assert a.metric == "val/loss" and list(map(len, b.groups)) == [1, 4]
    assert [each.values for each in b.points][1:] == [{"data.val": "-", "seed": n} for n in (0, 1)]
    assert "a.optimizer.lr" in c.points[0].values


def test_points_that_start_together_share_their_run_and_a_resume_gets_todays_unused_code():
    write("fail-0-5", "")
    write_study(a=ONE | {"cases": {name: {} for name in "abcd"}})
    with planned(Path("paper.yaml"), Path("out")) as plan:
        plan.dir.mkdir()
        store(plan, None, None)
    write(
        "together.py",
        """
        import multiprocessing, time
        from pathlib import Path
        from regkit.registry.plugins import code_from
        from regkit.registry.snapshot import Snapshot
        from regkit.runs.studies import StudyFolder
        from regkit.studies import point, versions

        study, create = StudyFolder(Path("out")), versions.Versions.create
        versions.Versions.create = lambda *given: time.sleep(2) or create(*given)
        with code_from(Snapshot.open(study.launch_dir / "code")):
            for each in study.points()[:2]:
                multiprocessing.get_context("fork").Process(
                    target=point._find_or_create, args=(study, each, {}, None)
                ).start()
        """,
    )
    spawn_script("together.py").finish()
    (run,) = versions()
    study(expect=1)
    Path("fail-0-5").unlink()
    edit("lib/unused.py", "1", "2")
    study()
    assert next(run.glob("code/**/unused.py")).read_text().strip() == "NUMBER = 2"
    assert "a: 4 done" in study("--dry-run")

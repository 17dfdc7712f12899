import math
import os
import re
import shutil
import sys
from pathlib import Path

import numpy
import pytest
from report_support import (
    MARKUP,
    PIXEL,
    data_of,
    make_run,
    make_study,
    make_sweep,
    runs_of,
    write_report,
)
from support import REGKIT, call, cli, resume, train, write

from regkit.tools.report import history


def test_the_command_imports_no_torch_and_nothing_from_the_run():
    make_run("runs/a", [{"train/loss": 2.0}], {"plugins": ["code/parts.py"]})
    write("runs/a/code/parts.py", "open('imported', 'w')")
    write("runs/b/run.json", "{")
    output = call([sys.executable, "-X", "importtime", *REGKIT[1:], "report", "runs", "--out=x/r"])
    assert "Wrote x/r: 2 runs" in output
    assert re.search(r"runs/b: .*run.json cannot be read", output)
    assert not re.search(r"\| +torch$", output, re.MULTILINE)
    assert not Path("imported").exists()
    assert data_of("x/r")["runs"][0]["curves"] == {"train/loss": {"x": [1], "y": [2.0]}}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "There is no folder"),
        (["a/media"], "There is no run in a/media"),
        (["a", "--mean-over=sead"], "no run has the key 'sead'. Did you mean 'seed'"),
        (["a", "--metric=best:loss"], "no run has 'loss'"),
        (["a", "--out", "a"], "Name a file: --out a/report.html"),
        (["a", "--out", "a/run.json"], "a run's own"),
        (["a", "--out", "/dev/null/r.html"], "Cannot write /dev/null/r.html"),
    ],
)
def test_mistakes_are_refused(arguments, message):
    make_run("a")
    assert message in cli("report", *arguments, expect=2)


def test_a_real_restart_is_marked_where_it_went_on(project):
    with pytest.raises(ZeroDivisionError):
        train("hooks.fault.at={10:raise}", "debug.timing=true", out="out")
    resume("out")
    run = runs_of("out")["out"]
    assert run["restarts"] == [{"step": 8, "after": "ZeroDivisionError: planned fault"}]
    assert "in before_update" in run["failures"][0]["text"]
    assert {"data", "forward", "backward", "update"} <= {span["name"] for span in run["timing"]}
    assert (run["status"], run["damage"]) == ("finished", [])


def test_a_real_sweep_is_found_in_a_folder_of_runs(project):
    cli("sweep", "exp.yaml", "optimizer.lr=0.1,0.01", "trainer.steps=3", "--out", "runs/s")
    data = data_of(write_report("runs", "runs/s/0"))
    assert data["keys"] == ["optimizer.lr"]
    assert len(data["runs"]) == 2
    assert data["sweeps"][0]["points"][1] == {"run": "runs/s/1", "values": ["0.01"]}
    assert data_of(write_report("runs/s/0"))["sweeps"] == []


def test_points_without_a_run_are_listed():
    make_run("s/0")
    points = [{"overrides": ["lr=1"], "verdict": "pruned"}, {"overrides": ["lr=2"]}]
    make_sweep("s", "lr", [], points=points, trials=5)
    assert [run["status"] for run in runs_of("s").values()] == ["finished", "unstarted"]
    make_run("t/0", status="stopped")
    make_sweep("t", "lr", [], points=points, trials=5)
    assert [run["status"] for run in runs_of("t").values()] == ["pruned", "unstarted"]
    make_sweep("s", "lr", [1, 2])
    assert [run["status"] for run in runs_of("s").values()] == ["finished", "damaged"]
    write("s/sweep.json", '{"format": 1}')
    data = data_of(write_report("s"))
    assert "s/sweep.json is damaged" in data["damage"][0]
    assert len(data["runs"]) == 1


def test_a_study_has_its_keys_first_its_pruned_trials_and_its_damage_named():
    points = [{"case": "one", "lr": 1}, {"case": "other", "lr": 2}]
    make_study("runs/out", points, [0.5, "paused"], rows=["case"])
    for path, tables in [("runs", 1), ("runs/out/all", 0)]:
        data = data_of(write_report(path))
        assert data["keys"] == ["case", "lr", "a"]
        assert [run["status"] for run in data["runs"]] == ["finished", "pruned"]
        assert len(data["tables"]) == tables
    record = Path("runs/out/study.json").read_text()
    for text in ("{", '{"format": 1}', record.replace('"rows": ["case"]', '"rows": ["gone"]')):
        write("runs/out/study.json", text)
        data = data_of(write_report("runs"))
        assert "runs/out/study.json" in data["damage"][0]
        assert (len(data["runs"]), data["tables"]) == (2, [])


def test_only_differing_keys_are_shown():
    make_run("a", config={"seed": 1, "model": {"_name_": "mlp", "sizes": [1, 2]}})
    make_run("b", config={"seed": 1, "model": {"_name_": "gpt"}, "init": None})
    (make_run("c") / "config.yaml").unlink()
    assert runs_of("a", "b", "c")["a"]["config"] == {"model": "mlp", "model.sizes": "[1, 2]"}


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("run.json", "[]", "run.json cannot be read"),
        ("run.json", '{"format": 9}', "Upgrade regkit"),
        ("run.json", '{"format": 1, "attempts": [3]}', "run.json cannot be read"),
        ("config.yaml", "&a [*a]", "not a mapping"),
        ("config.yaml", "a: &a [*a]", "config.yaml cannot be read"),
        ("config.yaml", "a: !!python/object/apply:os.getcwd []", "config.yaml cannot be read"),
        ("metrics.jsonl", '{\n[]\n{"step": "a"}\n{"step": 1, "x": 1}\n{"st', "with 2 more"),
    ],
)
def test_damage_costs_only_its_own_part(file, text, message):
    for name in "ab":
        make_run(name, [{"x": 1}])
    write(f"a/{file}", text)
    runs = runs_of("a", "b")
    assert message in runs["a"]["damage"][0]
    assert runs["a"]["curves"] == runs["b"]["curves"] == {"x": {"x": [1], "y": [1.0]}}
    assert runs["b"]["damage"] == []


def test_a_dead_run_shows_the_end_of_its_log():
    make_run("a", status="running")
    write("a/logs/output.log", "early\n" + "line\n" * 100 + "out of memory\n")
    run = runs_of("a")["a"]
    assert run["status"] == "dead"
    assert run["failures"][-1]["text"] == "line\n" * 39 + "out of memory"


def test_images_come_only_from_inside_the_run():
    outside = Path("outside.png").resolve()
    outside.write_bytes(PIXEL)
    bad = ["../outside.png", str(outside), "media/link.png", "pipe", "run.json", "\0", 3, "gone"]
    make_run("a", [{"seen": {"image": path}} for path in ["media/dot.png", *bad]])
    Path("a/media/link.png").symlink_to(outside)
    os.mkfifo("a/pipe")
    shown = runs_of("a")["a"]["samples"]["seen"]
    assert ["image" in sample for sample in shown] == [True] + [False] * len(bad)


def test_samples_are_spread_and_the_newest_images_get_the_room():
    logged = {"seen": [(step, {"image": "media/dot.png"}) for step in range(100)]}
    shown = history.embed(make_run("a"), logged, max_bytes=3 * len(PIXEL))["seen"]
    assert (len(shown), shown[0]["step"]) == (20, 0)
    assert [sample["step"] for sample in shown if "image" in sample] == [93, 99]


def test_markup_survives_as_data():
    make_run("a", [{MARKUP: MARKUP}])
    assert runs_of("a")["a"]["samples"] == {MARKUP: [{"step": 1, "text": MARKUP}]}
    shutil.move("a", "<i>")
    assert "<title>&lt;i&gt;" in write_report("<i>").read_text(encoding="utf-8")


def test_a_mean_curve_is_of_the_runs_that_are_finite_at_each_step():
    runs = [([2, 4, 6], [1.0, 2.0, 4.0]), ([2, 6, 8], [3.0, 7.0, 9.0]), ([2, 4], [8.0, math.nan])]
    at_steps = [[1, 3, 8], [2, 5], [4, 7], [9]]
    curve = history.mean_curve(runs, 50)
    assert (curve["x"], curve["n"]) == ([2, 4, 6, 8], [3, 2, 2, 1])
    assert curve["y"] == pytest.approx([numpy.mean(each) for each in at_steps])
    assert curve["std"][:3] == pytest.approx([numpy.std(each, ddof=1) for each in at_steps[:3]])
    folds = history.mean_curve([([8, 16, 23], [1.0] * 3), ([8, 16, 24], [3.0] * 3)], 50)
    assert (folds["x"], folds["y"]) == ([8, 16, 23, 24], [2] * 4)
    tests = history.mean_curve([([5], [1.0]), ([9], [2.0])], 50)
    assert (tests["x"], tests["y"], tests["n"]) == ([9], [1.5], [2])
    steps = numpy.arange(1000.0)
    thinned = history.mean_curve([(steps, steps), (steps, 3 * steps)], 50)
    for part in (thinned, thinned["means"]):
        assert part["std"] == pytest.approx(2**0.5 * numpy.array(part["x"]))


def test_the_first_step_that_is_not_finite_comes_from_the_summary_or_the_metrics():
    make_run("old", [{"train/loss": value} for value in (1.0, math.inf, 1.0)])
    make_run("weights", [{"train/loss": 1.0}], summary={"not_finite_at_step": 1})
    make_run("fp16", [{"train/loss": 1.0, "train/grad_norm": math.inf}])
    runs = runs_of("old", "weights", "fp16").values()
    assert [run["not_finite_at"] for run in runs] == [2, 1, None]
    assert [len(run["failures"]) for run in runs] == [1, 1, 0]


def test_thinning_a_million_points_keeps_spikes_and_nans():
    values = numpy.random.default_rng(0).uniform(1, 2, 1_000_000)
    odd = {123_457: 90.0, 123_458: -90.0, 123_459: math.nan, 777_777: math.inf}
    values[list(odd)] = list(odd.values())
    curve = history.curve(numpy.arange(1e6), values, 2000)
    kept = dict(zip(curve["x"], curve["y"], strict=True))
    assert [kept[step] for step in odd] == [90, -90, "NaN", "Infinity"]
    assert (curve["x"][0], curve["x"][-1]) == (0, 999_999)
    assert len(kept) < 4010
    assert curve["means"]["y"] == pytest.approx([1.5] * 2000, abs=0.08)

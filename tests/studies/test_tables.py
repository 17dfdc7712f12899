"""Tables of made-up results, held to pandas and SciPy."""

import itertools
import random
from pathlib import Path

import pandas
import pytest
from scipy import stats
from study_support import table

from regkit.runs.folder import RunFolder
from regkit.runs.run_json import RunJson
from regkit.runs.studies import StudyFolder
from regkit.studies import tables

MAIN = {"stage": "all", "rows": [], "columns": [], "metric": ["test/accuracy"], "mode": "auto"}
MAIN |= {"choose_by": None, "mean_over": None, "digits": None}


def written(rows, /, **spec):
    """Each row has a point's values, its `val` and `test` accuracy, and perhaps a `status`."""
    points = []
    for number, row in enumerate(rows):
        values = {k: v for k, v in row.items() if k not in ("val", "test", "status")}
        own = {"name": str(number), "values": values, "data": row.get("dataset", "")}
        points.append(own | {"stage": "all", "set": {}})
    stage = {"name": "all", "kind": "train", "options": {}, "after": None, "mean_over": ["seed"]}
    record = {"launch": 1, "stages": [stage | {"points": points}], "tables": {"main": MAIN | spec}}
    study = StudyFolder(Path("out"), record)
    for point, row in zip(study.points(), rows, strict=True):
        if (status := row.get("status", "finished")) != "missing":
            (folder := Path("out/all/.versions", point.name)).mkdir(parents=True)
            summary = {"val/accuracy": row["val"], "test/accuracy": row["test"]}
            facts = {"status": status, "summary": summary}
            if status == "diverged":
                facts |= {"status": "failed", "attempts": [{"ended": {"how": "diverged"}}]}
            RunJson(folder).create("", facts)
            study.link(point, RunFolder(folder))
    tables.write(study)
    return table("main")


@pytest.mark.parametrize("number", range(6))
def test_a_cell_is_the_mean_of_the_setting_that_validation_chooses(number):
    rng, seeds = random.Random(number), range(2 + 2 * number)
    grid = itertools.product("abc", ["birds", "cars"], [0.1, 0.01], seeds)
    rows = [dict(zip(["model", "dataset", "lr", "seed"], each, strict=True)) for each in grid]
    for row in rows:
        row |= {"val": rng.random(), "test": rng.gauss("abc".index(row["model"]), 0.7)}
    found = written(rows, rows=["model"], columns=["dataset"])
    frame = pandas.DataFrame(rows)
    for dataset, of_dataset in frame.groupby("dataset"):
        results = {
            model: each[each.lr == each.groupby("lr").val.mean().idxmax()].test
            for model, each in of_dataset.groupby("model")
        }
        *_, second, first = sorted(results, key=lambda model: results[model].mean())
        is_close = stats.ttest_ind(results[first], results[second], equal_var=False).pvalue > 0.05
        for cell in (each for each in found if each["dataset"] == dataset):
            own = results[model := cell["model"]]
            numbers = [float(cell[name]) for name in ("mean", "std", "n")]
            assert numbers == pytest.approx([own.mean(), own.std(), len(seeds)])
            assert cell["best"] == str(int(model == first))
            assert cell["within_noise"] == str(int(is_close and model in (first, second)))


def test_a_cell_with_a_gap_says_so_and_cannot_be_the_best():
    def runs(model, test, *statuses):
        return [
            {"model": model, "seed": seed, "val": 0, "test": test, "status": status}
            for seed, status in enumerate(statuses)
        ]

    rows = runs("a", 0.9, "finished", "diverged") + runs("b", 0.8, "finished", "missing")
    rows += runs("c", 0.5, "finished", "finished") + runs("d", 0.4, "failed", "failed")
    found = [(each["n"], each["best"], each["problem"]) for each in written(rows, rows=["model"])]
    gaps = [
        ("1", "0", "1 diverged"),
        ("1", "0", "1 missing"),
        ("2", "1", ""),
        ("0", "0", "2 failed"),
    ]
    assert found == gaps
    assert "0.9000 (n=1, 1 diverged)" in Path("out/tables/main.md").read_text()


def test_datasets_in_rows_are_not_ranked_and_text_stays_text():
    names = itertools.product(["=a_b & 5%", "c|d"], ["x", "y"])
    rows = [{"dataset": d, "model": m, "val": 0, "test": n / 10} for n, (d, m) in enumerate(names)]
    found = written(rows, rows=["dataset"], columns=["model"])
    assert [each["best"] for each in found] == ["0", "1", "0", "1"]
    assert found[0]["dataset"] == "'=a_b & 5%"
    assert (
        r"=a\_b \& 5\% & 0.0000 (n=1) & \textbf{0.1000}" in Path("out/tables/main.tex").read_text()
    )
    assert r"| c\|d " in Path("out/tables/main.md").read_text()


def test_noise_is_judged_as_scipy_does_for_few_seeds():
    rng = random.Random(0)
    for _ in range(300):
        one, other = ([rng.gauss(m, 1) for _ in range(rng.randint(2, 4))] for m in (0, 3))
        is_close = stats.ttest_ind(one, other, equal_var=False).pvalue > 0.05
        assert tables._are_within_noise(one, other) == is_close


@pytest.mark.parametrize(
    ("spec", "best"),
    [
        ({"metric": ["test/accuracy", "test/loss"], "mode": "min", "rows": ["lr"]}, "0.8"),
        ({"mode": "min", "choose_by": "val/accuracy"}, "0.2"),
    ],
)
def test_mode_is_for_the_tables_one_quantity_or_for_silent_names(spec, best):
    rows = [{"lr": 1, "val": 0.1, "test": 0.2}, {"lr": 2, "val": 0.9, "test": 0.8}]
    found = written(rows, **spec)
    assert [each["mean"] for each in found if each["best"] == "1" or len(found) == 1] == [best]

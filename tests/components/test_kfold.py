import json
import re
from pathlib import Path

import numpy
import pytest
import torch
from support import assert_same_run, mistakes, resume, train, train_by_cli, write

import regkit


class Numbers(list):
    labels = numpy.array([0] * 17 + [1] * 6)


@pytest.mark.parametrize("stratify", [False, True])
def test_the_parts_are_disjoint_and_cover_everything(stratify):
    def part(fold, split):
        options = {"folds": 3, "fold": fold, "split": split, "stratify": stratify}
        return regkit.Dataset.load("kfold", dataset=Numbers(range(23)), **options)

    held_out = [list(part(fold, "val")) for fold in range(3)]
    assert sorted(numpy.concatenate(held_out)) == list(range(23))
    assert sorted(map(len, held_out)) == [7, 8, 8]
    for fold, own in enumerate(held_out):
        assert sorted([*own, *part(fold, "train")]) == list(range(23))
        assert part(fold, "val").labels.tolist() == Numbers.labels[own].tolist()
        assert not stratify or part(fold, "val").labels.sum() == 2


@pytest.mark.usefixtures("project")
def test_nothing_is_fitted_on_the_held_out_fold():
    values = [n**2 for n in range(20)]
    write("t.csv", "id,x,y\n" + "".join(f"{n},{x},{'ab'[n % 2]}\n" for n, x in enumerate(values)))
    table = "{_name_:csv,path:t.csv,target:y,ignore:[id]}"
    fold = f"{{_name_:kfold,dataset:{table},folds:4,fold:1,stratify:true,split:"
    keys = [f"data.train={fold}train}}", f"data.val={fold}val}}", "trainer.micro_batch_size=4"]
    keys += ["model={_name_:mlp,inputs:{_from_:data.train.num_features},outputs:2}"]
    run = train(*keys)
    inner = regkit.Dataset.load("csv", path=Path("t.csv"), target="y", ignore=["id"])
    val = regkit.Dataset.load("kfold", dataset=inner, split="val", folds=4, fold=1, stratify=True)
    held_out = list(map(int, run.predict(val)["id"]))
    rest = numpy.delete(values, held_out)
    (column,) = json.loads((run.dir / "table-y.json").read_text())["features"]
    assert (column["offset"], column["scale"]) == pytest.approx((rest.mean(), rest.std()))
    expected = (torch.tensor(values)[held_out] - rest.mean()) / rest.std()
    torch.testing.assert_close(torch.cat([row for row, _ in val]), expected.float())
    assert_same_run(run, resume(train(*keys, "trainer.workers=2", "hooks.fault.at={7:SIGTERM}")))
    assert train_by_cli(*keys, "launcher.processes=2").summary == pytest.approx(run.summary)

    keys += ["data.may_overlap=false"]
    assert "or the splits overlap" in mistakes(*keys, "data.val.fold=2")["data.val.fold"]
    assert "data.train's too" in mistakes(*keys, "data.val.split=train")["data.val.split"]
    assert "at most 3" in str(mistakes(*keys, "data.train.fold=4"))


def test_the_log_names_only_the_fill_that_is_used(project, capsys):
    write("t.csv", "x,y\n" + "".join(f"{x},{n % 2}\n" for n, x in enumerate([1, 2, "", 9, 30, 70])))
    table = "{_name_:csv,path:t.csv,target:y,fill:mean}"
    data = [
        f"data.{s}={{_name_:kfold,folds:2,split:{s},dataset:{table}}}" for s in ("train", "val")
    ]
    run = train(*data, "model={_name_:mlp,inputs:1,outputs:2}", "trainer.steps=1")
    (column,) = json.loads((run.dir / "table-y.json").read_text())["features"]
    assert re.findall(r"is filled with (\S+)", capsys.readouterr().err) == [str(column["fill"])]

import csv
import io
import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import REGKIT, add_parts, call, cli, train, train_by_cli, weights, write

import regkit
from regkit.runs.comparison import compare_tensors

pytestmark = pytest.mark.usefixtures("project")


def listed(*arguments):
    return re.findall(r"(?m)^runs/(\w+) ", cli("runs", *arguments))


def test_runs_filters_sorts_and_exports():
    good = train("name='=SUM(A1)'", out="runs/good")
    train("optimizer.lr=0", out="runs/idle")
    train("optimizer=sgd", "hooks.fault.at={2:SIGTERM}", out="runs/halted")
    write("runs/broken/run.json", '{"format": 1}')
    assert listed("--status=stopped", "--status=damaged") == ["halted", "broken"]
    assert listed("--where", "optimizer=AdamW", "--where", "optimizer.lr=1e-2") == ["good"]
    assert listed("--where", f"val/loss>{good.summary['val/loss']}") == ["idle"]
    assert listed("--sort=val/loss")[:2] == listed("--sort=val/accuracy")[:2] == ["good", "idle"]
    assert listed("--sort=val/loss", "--reverse")[:2] == ["idle", "good"]
    assert "Did you mean 'optimizer.lr'" in cli("runs", "--where", "optimiser.lr=1", expect=2)
    header = cli("runs", "--status=finished", "-d").split()
    assert header[4:7] == ["name", "optimizer.lr", "val/loss"]

    records = {Path(record["run"]).name: record for record in json.loads(cli("runs", "--json"))}
    assert records == {Path(record["run"]).name: record for record in regkit.load_runs()}
    assert (records["good"]["config.model"], records["good"]["config.model.width"]) == (
        "tiny-net",
        8,
    )
    (row,) = csv.DictReader(io.StringIO(cli("runs", "runs/good", "--csv")))
    assert (row["name"], float(row["val/loss"])) == ("'=SUM(A1)", good.summary["val/loss"])


def test_diff():
    settings = "trainer.micro_batch_size=2", "debug.timing=true"
    first, two = train(*settings, out="a"), train_by_cli(*settings, "launcher.processes=2")
    output = cli("diff", "a", train(*settings, "trainer.workers=1").dir)
    assert "config: differs\n  trainer.workers: 0 -> 1\ncode: same" in output
    assert "6 tensors, bit-identical" in output
    assert "processes: 1 -> 2" in cli("diff", "a", two.dir, expect=1)
    assert "within 1e-05" in cli("diff", "a", two.dir, "--tolerance=1e-5")

    add_parts("EDITED = True")
    other = train(*settings, "hooks.fault.at={7:skip}", out="b")
    output = call([sys.executable, "-X", "importtime", *REGKIT[1:], "diff", "a", "b"], expect=1)
    assert not re.search(r"\| +(torch|hydra)$", output, re.MULTILINE)
    assert "+EDITED = True" in output
    assert "they part at step 9\n    train/loss" in output
    gap = (weights(first)["head.bias"] - weights(other)["head.bias"]).abs().max()
    assert f"head.bias: by up to {gap:.3g}" in output
    stopped = train(*settings, "hooks.fault.at={16:SIGTERM}")
    output = cli("diff", "a", stopped.dir, expect=1)
    assert "one is at step 20 and the other at 16" in output
    assert "step 16: 6 tensors, bit-identical" in output


def test_tensors_of_any_type():
    half, nan = torch.tensor([1.0, 2.0]).bfloat16(), torch.tensor([torch.nan, 1])
    save_file({"half": half, "nan": nan, "shape": torch.ones(1), "same": nan.clone()}, "a")
    save_file(
        {
            "half": half + 0.5,
            "nan": torch.ones(2),
            "shape": torch.ones(2),
            "same": nan,
            "new": half,
        },
        "b",
    )
    found = {name: gap for name, gap, _ in compare_tensors(Path("a"), Path("b"))}
    assert found == {"half": 0.5, "same": None} | dict.fromkeys(["nan", "shape", "new"], torch.inf)


def test_completion():
    def complete(words):
        count = len(words.split()) - 1
        variables = {
            "_REGKIT_COMPLETE": "complete_bash",
            "COMP_WORDS": words,
            "COMP_CWORD": str(count),
        }
        return cli(env=os.environ | variables).split()

    write("experiments/fast.yaml", "")
    assert complete("regkit sw") == ["sweep"]
    assert complete("regkit run fa") == ["fashion_cnn", "fashion_mlp", "fast"]
    assert complete("regkit check exp") == ["exp.yaml", "experiments/"]


def test_a_new_project_runs_at_once(monkeypatch):
    cli("new", "my project")
    assert "already has" in cli("new", "my project", expect=2)
    monkeypatch.chdir("my project")
    assert sorted(os.listdir()) == [
        ".gitignore",
        "exp.schema.json",
        "exp.yaml",
        "paper.schema.json",
        "paper.yaml",
        "parts.py",
        "test_exp.py",
    ]
    assert "weight_norm" in cli("run", "exp.yaml")
    assert "1 passed" in call([sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"])


def test_conditions_read_as_overrides_do():
    add_parts("""
        @regkit.Dataset.register
        def sized():
            rows = torch.utils.data.TensorDataset(torch.zeros(4, 4), torch.zeros(4).long())
            rows.inputs = 4
            return rows
        """)
    model = "model={_name_:mlp,inputs:{_from_:data.train.inputs},hidden:[4],outputs:3}"
    short = "trainer.steps=1"
    train(short, "name=v1-1", "seed=9007199254740993", "hooks.ema=true", out="runs/a")
    train(short, "name=v11", "seed=9007199254740992", model, "data={train:sized}", out="runs/b")
    assert listed("--where=hooks.ema=true") == listed("--where=name=v1-1") == ["a"]
    assert listed("--where=seed=9007199254740993") == ["a"]
    assert listed("--where=hooks.ema=false") == listed("--where=model.inputs=4") == ["b"]
    assert listed("--where=optimizer.betas=[9e-1, 0.999]") == ["a", "b"]
    assert listed("--where=optimizer.betas=[,]") == []


def test_diff_leaves_out_means_over_other_steps():
    train("trainer.log_every=2", out="a"), train("trainer.log_every=5", out="b")
    assert "metrics: same" in cli("diff", "a", "b")
    train("trainer.log_every=5", "optimizer.weight_decay=0.5", out="c")
    assert re.search(r"they part at step \d+\n    val/loss", cli("diff", "a", "c", expect=1))


def test_the_starter_project_runs_sharded(monkeypatch):
    cli("new", "fresh")
    monkeypatch.chdir("fresh")
    one = train("trainer.steps=2")
    two = train_by_cli("trainer={steps:2,strategy:fsdp,exact:false}", "launcher.processes=2")
    assert two.summary["weight_norm"] == pytest.approx(one.summary["weight_norm"], rel=1e-5)


def test_runs_show_as_tables_in_a_notebook():
    from xml.etree import ElementTree

    from IPython.core.formatters import DisplayFormatter

    def cells(value):
        table = ElementTree.fromstring(DisplayFormatter().format(value)[0]["text/html"])
        return [["".join(each.itertext()) for each in row] for row in table.iter("tr")]

    run, _ = train("name='<b>$a$'", out="runs/a"), train("seed=1", out="runs/b")
    assert ["val/loss", f"{run.summary['val/loss']:.4g}"] in cells(run)
    header, *rows = cells(regkit.load_runs())
    assert header[:5] == ["run", "status", "step", "name", "seed"]
    assert sorted(row[:5] for row in rows)[0] == ["runs/a", "finished", "20", "<b>$a$", "0"]

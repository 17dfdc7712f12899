"""A run that takes its weights from another reads the data as that one did, or says so."""

import json

import pytest
import torch
from support import train, write

pytestmark = pytest.mark.usefixtures("project")
LINEAR = "model={_name_:mlp,inputs:1,hidden:[4],outputs:1}", "task=regression"


def table(name, sizes):
    write(name, "\n".join(["size,price", *(f"{x},{3 * x + 0.5}" for x in sizes)]))
    return [f"data.{split}={{_name_:csv,path:{name},target:price}}" for split in ("train", "val")]


@pytest.mark.parametrize("inside", ["", "model.safetensors", "checkpoints/step-00000012"])
def test_evaluate_scales_a_table_as_the_source_did(inside):
    source = train(*LINEAR, *table("a.csv", [1.5, 7, 2, 4]), "trainer.steps=12")
    sizes = [40.5, 90, 60]
    job = "job=evaluate", f"job.source={source.dir / inside}"
    scored = train(*LINEAR, *table("b.csv", sizes), *job)
    (column,) = json.loads((source.dir / "table-price.json").read_text())["features"]
    inputs = (torch.tensor(sizes)[:, None] - column["offset"]) / column["scale"]
    errors = source.load_model()(inputs)[:, 0] - (3 * torch.tensor(sizes) + 0.5)
    assert scored.summary["val/mae"] == pytest.approx(errors.abs().mean().item())


def test_evaluate_names_settings_that_differ_from_the_sources(capsys):
    data = table("a.csv", [1.5, 7, 2, 4])
    source = train(*LINEAR, *data, "model.activation=tanh")
    job = "job=evaluate", f"job.source={source.dir}"
    train(*LINEAR, *data, *job, "model.activation=tanh")
    assert "other settings" not in capsys.readouterr().err
    train(*LINEAR, *data, *job)
    assert "model.activation: 'tanh' -> 'relu'" in capsys.readouterr().err


def test_pretrained_says_when_a_table_is_scaled_anew(capsys):
    source = train(*LINEAR, *table("a.csv", [1.5, 7, 2, 4]))
    other = (
        *LINEAR,
        *table("b.csv", [40.5, 90, 60]),
        f"init={{_name_:pretrained,source:{source.dir}}}",
    )
    train(*other)
    assert "another scaling" in capsys.readouterr().err
    train(
        *other,
        *(f"data.{split}.fitted={source.dir}/table-price.json" for split in ("train", "val")),
    )
    assert "another scaling" not in capsys.readouterr().err

import numpy
import pytest
import torch
import torchmetrics
from support import add_parts, train
from torch import nn
from torch.nn import functional

import regkit


def test_regression_does_not_broadcast():
    x = numpy.random.default_rng(0).normal(size=(200, 2))
    numpy.savez("d.npz", x=x, y=x @ [2, -3])
    config = {
        "data": {
            split: {"_name_": "arrays", "path": "d.npz", "split": split}
            for split in ("train", "val")
        },
        "model": {
            "_name_": "mlp",
            "inputs": 2,
            "outputs": {"_from_": "data.train.num_targets"},
            "hidden": [],
        },
        "task": {"_name_": "regression", "metrics": {"r2": {"_target_": "torchmetrics.R2Score"}}},
        "optimizer": {"_name_": "sgd", "lr": 0.1},
        "trainer": {"steps": 100},
    }
    run = regkit.run(config)
    assert run.load_model().head.weight[0].tolist() == pytest.approx([2, -3], abs=1e-3)
    assert run.summary["val/mae"] < 1e-3 and run.summary["val/r2"] > 0.999
    with pytest.raises(regkit.UserError, match=r"gives \[32, 2\], and the targets are \[32\]"):
        regkit.run(config, ["model.outputs=2"])


def test_causal_lm_takes_three_forms_of_batch():
    model, task = nn.Embedding(5, 5), regkit.Task.load("causal-lm")
    tokens = torch.tensor([[1, 2, 3, 4]])
    expected = functional.cross_entropy(model(tokens[0, :-1]), tokens[0, 1:])
    for batch in (tokens, (tokens[:, :-1], tokens[:, 1:]), {"input_ids": tokens}):
        output = task.step(model, batch)
        assert torch.allclose(output.loss, expected) and output.weight == 3
    masked = task.step(model, {"input_ids": tokens, "labels": torch.full_like(tokens, -100)})
    assert masked.loss == masked.weight == 0


def test_gpt_is_causal():
    model = regkit.Model.load("gpt", vocab_size=9, layers=2, width=16)
    one, other = model(torch.tensor([[1, 2, 3, 4], [1, 2, 8, 8]]))
    assert torch.allclose(one[:2], other[:2]) and not torch.allclose(one[3], other[3])


def test_metric_objects_cover_the_whole_evaluation_and_nothing_else(project):
    add_parts(
        """
        import torchmetrics

        @regkit.Task.register
        class Scored(regkit.Task):
            def __init__(self):
                self.auroc = torchmetrics.AUROC("multiclass", num_classes=3)
            def step(self, model, batch):
                logits = model(batch[0])
                self.auroc.update(logits.detach().softmax(1), batch[1])
                loss = nn.functional.cross_entropy(logits, batch[1])
                return regkit.Output(loss, metrics={"auroc": self.auroc})
        """
    )
    built_in = "task.metrics={auroc:{_name_:'torchmetrics:AUROC',task:multiclass,num_classes:3}}"
    for override in ("task=scored", built_in):
        run = train(override, "trainer.log_every=7", "trainer.steps=22")
        rows = regkit.Dataset.load("rows", size=21, augment=False)
        inputs, labels = torch.utils.data.default_collate([rows[i] for i in range(21)])
        scores = run.load_model()(inputs).softmax(1)
        expected = torchmetrics.functional.auroc(scores, labels, "multiclass", num_classes=3)
        assert run.summary["val/auroc"] == pytest.approx(float(expected))


def test_classification_calls_a_traced_model_by_its_arguments_names():
    model, rows = nn.Linear(2, 3), torch.randn(4, 2)
    batch = {"input": rows, "id": torch.arange(4), "labels": torch.tensor([0, 1, 2, 0])}
    output = regkit.Task.load("classification").step(torch.jit.trace(model, rows), batch)
    assert output.loss == functional.cross_entropy(model(rows), batch["labels"])


def test_classification_says_where_the_classes_go():
    batch = torch.randn(4, 15, 3), torch.zeros(4, 15).long()
    with pytest.raises(regkit.UserError, match="classes on dimension 1"):
        regkit.Task.load("classification").step(nn.Identity(), batch)


def test_a_task_that_needs_gradients_in_evaluation_is_told_how(project):
    add_parts(
        """
        @regkit.Task.register
        def slope(model, batch):
            rows = batch[0].requires_grad_()
            (slopes,) = torch.autograd.grad(model(rows).sum(), rows, create_graph=True)
            return slopes.square().mean()

        regkit.Task.register_value(torch.enable_grad()(slope), "mended")
        """
    )
    with pytest.raises(RuntimeError, match="enable_grad"):
        train("task=slope")
    assert train("task=mended").summary["val/loss"] > 0

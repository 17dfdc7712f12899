"""Empty micro-batches, ignored labels, and losses that stop being finite."""

import pytest
import torch
from support import add_parts, assert_same_weights, train, train_by_cli, weights
from torch.nn import functional

import regkit

pytestmark = pytest.mark.usefixtures("project")
MASKED = (
    "data={train:masked,val:masked,sampler:in-order}",
    "model={_name_:'torch.nn:Linear',in_features:4,out_features:3}",
    "optimizer={_name_:sgd,lr:0.1,momentum:0.9}",
    "scheduler=constant",
    "trainer={steps:4,batch_size:4,micro_batch_size:1}",
)


@pytest.fixture(autouse=True)
def _masked(project):
    add_parts(
        """
        @regkit.Dataset.register
        def masked():
            rows = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
            labels = [0, -100, 1, 2, -100, -100, 1, 0, -100, -100, -100, -100, 2, 2, -100, 1]
            return torch.utils.data.TensorDataset(rows, torch.tensor(labels))

        @regkit.Sampler.register
        class InOrder:
            def indices(self, step):
                return range(4 * step, 4 * step + 4)

        class OnDevice(torch.Tensor):
            "regkit does not read a subclass, so it takes the path of a tensor on a GPU."

        @regkit.Task.register
        class MaskedMean:
            def __init__(self, weight: str):
                unread = lambda count: count.as_subclass(OnDevice)
                self.convert = {"number": int, "tensor": torch.clone, "unread": unread}[weight]

            def step(self, model, batch):
                is_kept = batch[1] >= 0
                losses = nn.functional.cross_entropy(
                    model(batch[0]), batch[1].clamp(min=0), reduction="none"
                )
                loss = (losses * is_kept).sum() / is_kept.sum()
                return regkit.Output(loss, self.convert(is_kept.sum()))
        """
    )


def by_hand(steps_when_empty=False):
    model = train(*MASKED, "trainer.steps=0").load_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    rows, labels = regkit.Dataset.load("masked").tensors
    for x, y in zip(rows.split(4), labels.split(4), strict=True):
        optimizer.zero_grad(set_to_none=False)
        if (y >= 0).any():
            functional.cross_entropy(model(x[y >= 0]), y[y >= 0]).backward()
        if (y >= 0).any() or steps_when_empty:
            optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("weight", ["number", "tensor", "unread", None])
def test_an_empty_micro_batch_contributes_nothing(weight, size):
    task = [f"task={{_name_:masked-mean,weight:{weight}}}"] if weight else []
    run = train(*MASKED, *task, f"trainer.micro_batch_size={size}")
    torch.testing.assert_close(weights(run), dict(by_hand(weight == "unread")))
    assert "not_finite_at_step" not in run.summary


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_on_two_processes(strategy):
    task = "task={_name_:masked-mean,weight:tensor}"
    run = train_by_cli(*MASKED, task, "launcher.processes=2", f"trainer.strategy={strategy}")
    torch.testing.assert_close(weights(run), dict(by_hand()))


def test_ignored_labels_count_in_no_metric():
    f1 = "task.metrics.f1={_name_:'torchmetrics:F1Score',task:multiclass,num_classes:3}"
    run = train(*MASKED, f1)
    rows, labels = regkit.Dataset.load("masked").tensors
    logits, labels = run.load_model()(rows[labels >= 0]), labels[labels >= 0]
    accuracy = pytest.approx(float((logits.argmax(1) == labels).float().mean()))
    assert (run.summary["val/accuracy"], run.summary["val/f1"]) == (accuracy, accuracy)
    assert run.summary["val/loss"] == pytest.approx(functional.cross_entropy(logits, labels).item())


def test_ignored_labels_of_a_sequence_weigh_by_their_number():
    add_parts(
        """
        @regkit.Dataset.register
        def tagged():
            labels = torch.randint(3, (16, 5)).masked_fill(torch.rand(16, 5) < 0.5, -100)
            return torch.utils.data.TensorDataset(torch.randn(16, 4, 5), labels)
        """
    )
    model = "model={_name_:'torch.nn:Conv1d',in_channels:4,out_channels:3,kernel_size:1}"
    keys = *MASKED, "data={train:tagged,val:tagged}", model
    one, four = (train(*keys, f"trainer.micro_batch_size={size}") for size in (1, 4))
    assert_same_weights(one, four, 1e-6)
    assert one.summary["val/accuracy"] == pytest.approx(four.summary["val/accuracy"])


def test_a_negative_weight_is_refused_as_a_tensor_too():
    add_parts(
        """
        @regkit.Task.register
        class Negative:
            def step(self, model, batch):
                return regkit.Output(model(batch[0]).sum(), torch.tensor(-1.0))
        """
    )
    with pytest.raises(regkit.UserError, match="It is a count"):
        train("task=negative")

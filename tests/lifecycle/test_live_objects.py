"""`regkit.run` with a dict of objects, as in a notebook."""

import copy
import os
import signal

import pytest
import torch
from support import assert_same_run, cli
from torch import nn
from torch.nn import functional

import regkit

ROWS = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
PAIRS = torch.utils.data.TensorDataset(ROWS, ROWS[:, :3].argmax(1))


def config(**more):
    torch.manual_seed(0)
    return {
        "model": nn.Linear(4, 3),
        "data": {"train": PAIRS, "val": list(PAIRS), "may_overlap": True},
        "task": lambda net, pair: functional.cross_entropy(net(pair[0]), pair[1]),
        "optimizer": {"_name_": torch.optim.SGD, "lr": 0.1},
        "trainer": {"steps": 5, "batch_size": 16, "threads": 1, "device": "cpu"},
    } | more


def test_the_objects_train_as_in_a_hand_written_loop():
    given = config()
    model = copy.deepcopy(given["model"])
    run, optimizer = regkit.run(given), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        given["task"](model, PAIRS.tensors).backward()
        optimizer.step()
    torch.testing.assert_close(given["model"].state_dict(), model.state_dict())
    torch.testing.assert_close(run.predict(PAIRS)["output"], model(ROWS))
    assert run.load_model() is not given["model"]
    assert "<live data.train: TensorDataset of length 16>" in run.read_record()["live"]
    assert run.config["optimizer"]["_name_"] == "torch.optim.sgd:SGD"


def test_a_class_takes_checked_arguments_and_objects():
    class Net(nn.Sequential):
        def __init__(self, width: int, activation, first: nn.Module):
            super().__init__(first, activation(), nn.Linear(width, 3))

    node = {"_name_": Net, "width": 2, "activation": nn.Tanh, "first": nn.Linear(4, 2)}
    assert isinstance(regkit.run(config(model=node)).load_model()[1], nn.Tanh)
    with pytest.raises(regkit.ConfigError, match="Expected int, got a Tensor"):
        regkit.run(config(model=node | {"width": ROWS}))


def test_it_goes_on_with_its_objects_and_not_from_its_folder():
    class Stop:
        def around_step(self, step):
            yield
            if step.number == 2:
                os.kill(os.getpid(), signal.SIGTERM)

    assert regkit.run(config(hooks={"stop": Stop()}), out="out").status == "stopped"
    assert "call regkit.run with the objects and the same `out`" in cli("resume", "out", expect=2)
    assert_same_run(regkit.run(config(hooks={"stop": Stop()}), out="out"), regkit.run(config()))
    with pytest.raises(regkit.UserError, match="cannot tell whether"):
        regkit.run(config(hooks={"stop": Stop()}), out="out")
    with pytest.raises(regkit.UserError, match="the run folder does not hold it"):
        regkit.Run("out").load_model()


def test_what_cannot_be_done_with_them_is_refused(tmp_path):
    with pytest.raises(regkit.UserError, match="new processes, which cannot get <live"):
        regkit.run(config(), ["launcher.processes=2"])
    with pytest.raises(regkit.ConfigError, match="builds the optimizer itself"):
        regkit.run(config(optimizer=torch.optim.SGD([torch.zeros(1)], 0.1)))
    assert not (tmp_path / "runs").exists()


def test_a_prediction_leaves_the_callers_task_alone():
    class Scaling:
        trains = ("scale",)

        def __init__(self):
            self.scale = nn.Parameter(torch.ones(()))

        def step(self, model, batch):
            return functional.cross_entropy(self.scale * model(batch[0]), batch[1])

    run = regkit.run(config(task=(task := Scaling())), ["trainer.keep_every=1"])
    trained = task.scale.item()
    run.predict(PAIRS, 1)
    assert task.scale.item() == trained != 1

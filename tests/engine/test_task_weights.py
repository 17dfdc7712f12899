"""A task's `trains`."""

import json
from pathlib import Path

import pytest
import torch
from support import (
    add_parts,
    assert_same_run,
    assert_same_weights,
    cli,
    mistakes,
    resume,
    train,
    train_by_cli,
    weights,
)

import regkit
from regkit.runs.run_json import RunJson

pytestmark = pytest.mark.usefixtures("project")
KEYS = "task=headed", "model.dropout=0", "data.train.augment=false", "trainer.micro_batch_size=4"


@pytest.fixture(autouse=True)
def _headed(project):
    add_parts(
        """
        @regkit.Task.register
        class Headed:
            trains = ("loss", "scale")

            def __init__(self, scaled: bool = True):
                self.loss, self.scale = nn.Linear(3, 3), nn.Parameter(torch.ones(()))
                self.loss.weight.data, self.loss.bias.data = torch.eye(3), torch.zeros(3)
                if not scaled:
                    self.trains, self.scale = ("loss",), 1

            def predict(self, model, batch):
                return self.scale * self.loss(model(batch[0]))

            def step(self, model, batch):
                return nn.functional.cross_entropy(self.predict(model, batch), batch[1])

        @regkit.Task.register
        class HeadedModule(nn.Module):
            trains, predict, step = Headed.trains, Headed.predict, Headed.step

            def __init__(self):
                super().__init__()
                Headed.__init__(self)
        """
    )


@pytest.mark.parametrize("name", ["headed", "headed-module"])
def test_they_train_as_in_a_hand_written_loop_and_stay_out_of_the_export(name):
    groups = "optimizer={_name_:sgd,lr:0.1,groups:[{match:task.scale,lr:0.01}]}"
    keys = *KEYS[1:], f"task={name}", groups, "scheduler=constant", "hooks.journal=true"
    run, model = train(*keys), train(*keys, "trainer.steps=0").load_model()
    task, rows = regkit.Task.load("headed"), regkit.Dataset.load("rows", augment=False)
    most = [*model.parameters(), *task.loss.parameters()]
    optimizer = torch.optim.SGD([{"params": most}, {"params": [task.scale], "lr": 0.01}], 0.1)
    for indices in json.loads((run.dir / "samples.json").read_text()):
        optimizer.zero_grad()
        task.step(model, regkit.collate([rows[index] for index in indices])).backward()
        optimizer.step()
    torch.testing.assert_close(weights(run), dict(model.state_dict()))
    everything = regkit.collate([rows[index] for index in range(50)])
    torch.testing.assert_close(run.predict(rows)["prediction"], task.predict(model, everything))
    assert (run.summary["parameters/trainable"], run.summary["parameters/frozen"]) == (96, 0)
    assert_same_run(run, resume(train(*keys, "hooks.fault.at={7:SIGTERM}")))
    scored = train(f"task={name}", "job=evaluate", f"job.source={run.dir}")
    assert scored.summary["val/loss"] == pytest.approx(run.summary["val/loss"])


@pytest.mark.parametrize("keys", [[], ["task.scaled=false", "trainer.strategy=fsdp"]])
def test_on_two_processes(keys):
    stopped = train_by_cli(
        *KEYS, *keys, "launcher.processes=2", "hooks.fault.at={7:SIGTERM}", expect=143
    )
    cli("resume", stopped.dir)
    assert_same_weights(stopped, train(*KEYS, *keys[:1]), 1e-5)


HOLDING = """
    class Criterion:
        def __init__(self):
            self.heads = [nn.Linear(3, 3)]
            self.heads[0].weight.data, self.heads[0].bias.data = torch.eye(3), torch.zeros(3)

    @regkit.Task.register
    class Holding:
        def __init__(self, trains: tuple[str, ...] = (), frozen: bool = False):
            self.trains, self.criterion = trains, Criterion()
            self.criterion.heads[0].requires_grad_(not frozen)
            self.scales = {"logits": torch.tensor(2.0, requires_grad=not frozen)}

        def step(self, model, batch):
            logits = self.scales["logits"] * self.criterion.heads[0](model(batch[0]))
            return nn.functional.cross_entropy(logits, batch[1])
"""


def test_what_wants_gradients_is_refused_at_any_depth_and_both_fixes_work():
    add_parts(HOLDING)
    keys = *KEYS[1:], "optimizer={_name_:sgd,lr:0.1}", "scheduler=constant", "hooks.journal=true"
    with pytest.raises(regkit.UserError, match="requires_grad_\\(False\\)") as refusal:
        train(*keys, "task=holding")
    assert "trains = ('criterion.heads.0', 'scales.logits')" in str(refusal.value)
    rows = regkit.Dataset.load("rows", augment=False)
    for fix in ("trains:[criterion.heads.0,scales.logits]", "frozen:true"):
        run = resume(train(*keys, f"task={{_name_:holding,{fix}}}", "hooks.fault.at={7:SIGTERM}"))
        model = train(*keys, "trainer.steps=0").load_model()
        task = regkit.Task.load("holding", frozen=fix == "frozen:true")
        own = [*task.criterion.heads[0].parameters(), task.scales["logits"]]
        optimizer = torch.optim.SGD([*model.parameters(), *own], 0.1)
        for indices in json.loads((run.dir / "samples.json").read_text()):
            optimizer.zero_grad()
            task.step(model, regkit.collate([rows[index] for index in indices])).backward()
            optimizer.step()
        torch.testing.assert_close(weights(run), dict(model.state_dict()))


def test_a_run_from_before_that_rule_goes_on_with_its_teacher_frozen():
    add_parts(
        """
        @regkit.Task.register
        class Taught:
            def __init__(self):
                self.teacher = TinyNet().requires_grad_(Path("unfrozen").exists())

            def step(self, model, batch):
                return (model(batch[0]) - self.teacher(batch[0])).square().mean()
        """
    )
    unbroken, stopped = train("task=taught"), train("task=taught", "hooks.fault.at={7:SIGTERM}")
    Path("unfrozen").touch()
    with pytest.raises(regkit.UserError, match="wants gradients"):
        resume(stopped)
    with RunJson(stopped.dir).editing_as_stored() as record:
        del record["freezes_task"]
    cli("fork", stopped.dir, "--out", "fork")
    assert_same_weights("fork", unbroken)
    assert_same_run(resume(stopped), unbroken)


@pytest.mark.parametrize("base", ["object", "nn.Module"])
def test_dropout_follows_the_model_and_a_teacher_stays_in_eval_mode(base):
    add_parts(
        f"""
        import types

        @regkit.Task.register
        class Corrupting({base}):
            def __init__(self):
                super().__init__()
                self.helper = types.SimpleNamespace(drop=nn.Dropout(1.0))
                self.teacher = TinyNet().requires_grad_(False)

            def step(self, model, batch):
                modes = {{
                    "dropped": (self.helper.drop(batch[0]) == 0).float().mean(),
                    "teacher": float(self.teacher.body.training),
                    "own": float(getattr(self, "training", model.training)),
                }}
                return regkit.Output(model(batch[0]).square().mean(), metrics=modes)
        """
    )
    summary = train("task=corrupting").summary
    assert [summary[f"train/{name}"] for name in ("dropped", "own", "teacher")] == [1, 1, 0]
    assert [summary[f"val/{name}"] for name in ("dropped", "own", "teacher")] == [0, 0, 0]


def test_mistakes():
    assert "trains only the model" in mistakes(*KEYS, "trainer.strategy=deepspeed")["task"]
    with pytest.raises(regkit.UserError, match="'scale' is in none"):
        train(*KEYS, "trainer.strategy=fsdp")
    add_parts("Headed.trains = 'los', 'scale'")
    with pytest.raises(regkit.UserError, match=r"'los', which is missing.*Did you mean 'loss'"):
        train(*KEYS)

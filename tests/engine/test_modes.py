"""Evaluating calls the user's own train() and eval(), and changes no weight."""

import pytest
import torch
from support import (
    add_parts,
    assert_same_run,
    assert_same_weights,
    resume,
    train,
    train_by_cli,
    weights,
)

import regkit

pytestmark = pytest.mark.usefixtures("project")
STOP = "hooks.fault.at={7:SIGTERM}"


@pytest.fixture(autouse=True)
def _modal(project):
    add_parts(
        """
        class Adapter(nn.Linear):
            "Merges its update into the weight for evaluation, in one of three usual ways."
            def __init__(self, how):
                super().__init__(4, 3)
                self.weight.requires_grad_(False)
                self.how, self.merged = how, None
                self.up = nn.Parameter(torch.randn(3, 4))

            def train(self, mode=True):
                if self.how == "cache":
                    self.merged = None if mode else (self.weight + self.up).detach()
                elif mode == bool(self.merged):
                    change = self.up.detach() * (-1 if mode else 1)
                    if self.how == "in-place":
                        self.weight.data += change
                    else:
                        self.weight.data = self.weight.data + change
                    self.merged = not mode
                return super().train(mode)

            def forward(self, rows):
                if self.how == "cache" and self.merged is not None:
                    return rows @ self.merged.T
                is_merged = self.how != "cache" and self.merged
                return rows @ (self.weight if is_merged else self.weight + self.up).T

        @regkit.Model.register
        def adapted(how: str):
            return nn.Sequential(Adapter(how))

        @regkit.Model.register
        class Observing(TinyNet):
            "Its buffer follows every batch, in any mode, and each rank's own."
            def __init__(self, always: bool = True):
                super().__init__()
                self.always = always
                self.register_buffer("scale", torch.ones(()))

            def forward(self, rows):
                if self.always or self.training:
                    self.scale.lerp_(rows.abs().max(), 0.1)
                return super().forward(rows / self.scale)

        @regkit.Optimizer.register
        class Averaging(torch.optim.SGD):
            "As schedule-free optimizers do, it evaluates at another point than it trains at."
            def __init__(self, params, lr: float = 0.1):
                super().__init__(params, lr)
                self.param_groups[0]["training"] = False

            def step(self):
                assert self.param_groups[0]["training"]
                self.param_groups[0]["has_stepped"] = True
                super().step()

            @torch.no_grad()
            def switch(self, training):
                group = self.param_groups[0]
                if group["training"] != training and group.get("has_stepped"):
                    for parameter in group["params"]:
                        parameter.mul_(1 / 0.7 if training else 0.7)
                group["training"] = training

            def train(self):
                self.switch(True)

            def eval(self):
                self.switch(False)
        """
    )


def val_loss_of(model):
    rows = regkit.Dataset.load("rows", size=21, augment=False)
    inputs, labels = regkit.collate([rows[index] for index in range(21)])
    return pytest.approx(torch.nn.functional.cross_entropy(model(inputs), labels).item(), rel=1e-5)


@pytest.mark.parametrize("hooks", [[], ["hooks.ema=true"]])
@pytest.mark.parametrize("how", ["cache", "in-place", "replaced"])
def test_a_model_that_merges_for_evaluation(how, hooks):
    keys = f"model={{_name_:adapted,how:{how}}}", *hooks
    often = train(*keys, "trainer.eval_every=2")
    assert_same_weights(often, train(*keys, "trainer.eval_every=null"))
    assert often.summary["val/loss"] == val_loss_of(often.load_model())
    start = weights(train(*keys, "trainer.steps=0"))
    assert weights(often)["0.weight"].equal(start["0.weight"])
    assert not weights(often)["0.up"].equal(start["0.up"])


def test_what_a_forward_pass_changes_in_evaluation_is_undone():
    often = train("model=observing", "trainer.eval_every=1")
    assert_same_weights(often, train("model={_name_:observing,always:false}"))


def test_each_rank_gets_its_own_buffers_back():
    keys = "model={_name_:observing,always:false}", "launcher.processes=2", "trainer.steps=6"
    keys += ("trainer.loss_per_micro_batch=true",)
    assert_same_weights(*(train_by_cli(*keys, f"trainer.eval_every={n}") for n in (1, 9)))


def test_an_optimizer_with_modes():
    run = train("optimizer=averaging", "trainer.steps=23", "trainer.keep_last=9")
    plain = train("optimizer={_name_:sgd,lr:0.1,fused:false}", "trainer.steps=23")
    torch.testing.assert_close(weights(run), {n: 0.7 * w for n, w in weights(plain).items()})
    assert run.read_record()["best"]["value"] == val_loss_of(run.load_model("best"))
    stopped = train("optimizer=averaging", "trainer.steps=23", STOP)
    assert stopped.read_record()["best"]["value"] == val_loss_of(stopped.load_model("best"))
    assert_same_run(run, resume(stopped))
    assert_same_weights(run, train("optimizer=averaging", "trainer={steps:23,eval_every:null}"))


def test_only_a_frozen_submodule_stays_in_the_eval_mode_that_it_was_built_in(capsys):
    add_parts(
        """
        @regkit.Model.register
        def probe():
            frozen = nn.BatchNorm1d(4).requires_grad_(False).eval()
            return nn.Sequential(frozen, nn.BatchNorm1d(4).eval(), nn.Linear(4, 3))
        """
    )
    final = weights(train("model=probe"))
    assert (final["0.num_batches_tracked"], final["1.num_batches_tracked"]) == (0, 20)
    assert "switched to train mode: 1. " in capsys.readouterr().err


def test_a_model_that_comes_in_eval_mode_as_a_whole_trains_as_a_whole():
    add_parts(
        """
        @regkit.Model.register
        def loaded():
            return nn.Sequential(nn.BatchNorm1d(4, affine=False), nn.Linear(4, 3)).eval()
        """
    )
    assert weights(train("model=loaded"))["0.num_batches_tracked"] == 20


@pytest.mark.parametrize("trains", [(), ("centre",)])
def test_a_tasks_module_that_keeps_a_running_mean(trains):
    add_parts(
        f"""
        class Centre(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("mean", torch.zeros(3), persistent=False)

            def forward(self, logits):
                self.mean.lerp_(logits.detach().mean(0), 0.5 if self.training else 0.1)
                return logits - self.mean

        @regkit.Task.register
        class Centred:
            trains = {trains}

            def __init__(self):
                self.centre = Centre()

            def step(self, model, batch):
                return nn.functional.cross_entropy(self.centre(model(batch[0])), batch[1])
        """
    )
    assert_same_weights(
        resume(train("task=centred", STOP)), train("task=centred", "trainer.eval_every=99")
    )

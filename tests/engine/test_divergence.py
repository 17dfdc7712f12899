"""A run that goes NaN fails before it saves, and programs that only look so go on."""

import math

import pytest
from support import add_parts, cli, resume, train, train_by_cli

import regkit
from regkit.runs import checkpoints


@pytest.fixture(autouse=True)
def _parts(project):
    add_parts(
        """
        @regkit.Model.register
        class WithSpare(TinyNet):
            def __init__(self):
                super().__init__()
                self.spare = nn.Parameter(torch.zeros(2))
                self.barred = nn.Parameter(torch.full((2,), -torch.inf))
                self.register_buffer("mean", torch.zeros(2))
                self.register_buffer("unset", torch.full((2,), torch.nan))

        @regkit.Hook.register
        class Poison:
            def __init__(self, target: str, at: int = 7, value: float = torch.nan, rank: int = 0):
                self.target, self.at, self.value, self.rank = target, at, value, rank

            def around_step(self, step):
                yield
                if step.number == self.at and regkit.dist.rank() == self.rank:
                    step.model.state_dict()[self.target][0] = self.value

        @regkit.Task.register
        class NanLoss:
            def __init__(self, first: int, last: int = 99):
                self.steps = range(first, last + 1)

            def step(self, model, batch):
                loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
                return loss + (torch.nan if regkit.progress().step in self.steps else 0)
        """
    )


def poison(target, **more):
    keys = [f"hooks.poison.{name}={value}" for name, value in {"target": target, **more}.items()]
    return "model=with-spare", *keys


@pytest.mark.parametrize(
    ("keys", "step", "named"),
    [
        (poison("head.bias"), 8, "train/loss"),  # found by a save
        (poison("spare", at=6), 6, "the weight spare"),  # by a row
        (poison("spare", at=10, value="inf"), 10, "the weight spare"),  # by an evaluation
        (poison("barred"), 8, "the weight barred"),
        (poison("mean"), 8, "the buffer mean"),
        (["task={_name_:nan-loss,first:7}"], 15, "train/loss"),
        (["task={_name_:nan-loss,first:7}", "trainer.precision=fp16"], 15, "train/loss"),
        (["task={_name_:nan-loss,first:13}", "trainer.eval_every=null"], 20, "train/loss"),
    ],
)
def test_it_fails_and_keeps_its_finite_checkpoint(keys, step, named):
    with pytest.raises(regkit.UserError, match=f"diverged: at step {step}, {named} is not finite"):
        train(*keys, "trainer.keep_last=1", "trainer.keep_best=null", out="run")
    run = regkit.Run("run")
    first = next((row["step"] for row in run.metrics if math.isnan(row["train/loss"])), step)
    assert (run.status, run.summary["not_finite_at_step"]) == ("failed", first)
    assert run.metrics[-1]["step"] == step
    assert checkpoints.saved_steps(run.checkpoints_dir) == [(step - 1) // 4 * 4]
    assert not run.weights_file.exists()


def test_a_stop_signal_saves_no_nan_and_a_resume_can_mend_the_run():
    with pytest.raises(regkit.UserError, match="checkpoint of step 5 is kept"):
        train(*poison("spare"), "hooks.fault.at={7:SIGTERM}", out="run")
    mended, twin = resume("run", "hooks.poison.at=99"), train(*poison("spare", at=99))
    assert (mended.metrics, mended.summary) == (twin.metrics, twin.summary)


@pytest.mark.parametrize("probe", ["nn.Linear(1, 1)", "nn.Parameter(torch.ones(1))"])
def test_weights_that_are_frozen_between_updates_or_in_no_module_are_watched(probe):
    add_parts(
        f"""
        @regkit.Job.register
        def with_probe(loop):
            probe = {probe}
            weight = getattr(probe, "bias", probe)
            optimizer = torch.optim.SGD([weight], 0.1)
            for step in loop.steps({{"probe": probe, "optimizer": optimizer}}):
                probe.requires_grad_(True)
                for _ in step:
                    step.backward(weight.sum() * (torch.nan if step.number == 5 else 1))
                step.update(optimizer)
                probe.requires_grad_(False)
        """
    )
    with pytest.raises(regkit.UserError, match="diverged: at step 5"):
        train("job=with-probe", "~model", "~task", "~optimizer", "~scheduler")


def test_one_ranks_weights_fail_all_ranks_without_a_restart():
    keys = "launcher.processes=2", "launcher.max_restarts=2"
    run = train_by_cli(*poison("spare", rank=1), *keys, expect=1)
    assert [each["ended"]["how"] for each in run.read_record()["attempts"]] == ["diverged"]


@pytest.mark.parametrize(
    ("keys", "warned_at"),
    [
        (poison("mean", value="inf"), None),
        (["task={_name_:nan-loss,first:7,last:12}"], 9),
        (["task={_name_:nan-loss,first:8,last:9}", "trainer.precision=fp16"], 9),
        (["task={_name_:nan-loss,first:8,last:19}", "hooks.nan-guard.action=skip"], 9),
        ([*poison("spare"), "trainer.check_finite=false"], 9),
    ],
)
def test_these_go_on(keys, warned_at):
    run = train(*keys)
    assert run.status == "finished"
    assert run.summary.get("not_finite_at_step") == warned_at


def test_a_sweep_shows_a_diverged_point_and_tries_it_again_only_with_another_setting():
    output = cli("sweep", "exp.yaml", *poison("spare", at="7,99"), "--out", "sweep")
    assert "diverged" in output
    assert "Best: sweep/1" in output
    point = regkit.Run("sweep/0")
    cli("resume", "sweep")
    cli("resume", "sweep", "trainer.steps=22")
    assert len(point.read_record()["attempts"]) == 1
    cli("resume", "sweep", "trainer.check_finite=false")
    assert point.status == "finished"

"""What a job or a hook may do that a hand-written loop would not mind."""

import functools

import pytest
import torch
from support import add_parts, cli, train, train_by_cli, weights

import regkit

pytestmark = pytest.mark.usefixtures("project")
TWO = "launcher.processes=2"


def add_job(before_update="pass", after_update="pass"):
    add_parts(
        f"""
        if regkit.dist.world_size() > 1:
            regkit.runtime.collectives.BUCKET_BYTES = 16

        @regkit.Job.register
        def own(loop, model, data, task, optimizer, plain: bool = False):
            for step in loop.steps({{"model": model, "optimizer": optimizer}}, plain=plain):
                for batch in step:
                    step.backward(task.step(model, batch))
                {before_update}
                step.update(optimizer)
                {after_update}
        """
    )


@pytest.mark.parametrize(("gradient", "plain"), [("grad", True), ("grad.data", False)])
def test_a_gradient_that_the_job_edits_counts_as_edited(gradient, plain):
    add_job(f"model.head.weight.{gradient}.zero_()")
    keys = "job=own", "~scheduler", f"job.plain={plain}", "optimizer=sgd"
    run, start = train_by_cli(*keys, TWO), train(*keys, "trainer.steps=0")
    assert weights(run)["head.weight"].equal(weights(start)["head.weight"])
    assert not weights(run)["head.bias"].equal(weights(start)["head.bias"])


def test_a_break_on_one_rank_is_named():
    add_job(after_update="if regkit.dist.rank() and step.number == 2: break")
    assert "at different places" in cli(
        "run", "exp.yaml", "job=own", "~scheduler", "job.plain=true", TWO, expect=1
    )


def test_an_optimizer_whose_parameters_are_all_frozen_for_now():
    add_job("model.requires_grad_(step.number != 2)", "model.requires_grad_(True)")
    keys = "job=own", "~scheduler", "trainer.micro_batch_size=4", "optimizer=sgd", "trainer.steps=2"
    assert train_by_cli(*keys, TWO).status == "finished"


def test_a_skip_after_the_update_is_refused():
    add_job(after_update="step.skip()")
    with pytest.raises(regkit.UserError, match="was called after the update"):
        train("job=own", "~scheduler")


def test_a_wrapper_around_an_optimizers_class_is_called(monkeypatch):
    calls, step = [], torch.optim.SGD.step
    wrapper = functools.wraps(step)(lambda self: (calls.append(1), step(self)))
    monkeypatch.setattr(torch.optim.SGD, "step", wrapper)
    train("optimizer=sgd")
    assert len(calls) == 20

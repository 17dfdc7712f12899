"""Mixed precision in jobs that take their own steps."""

import pytest
import torch
from support import add_parts, assert_same_weights, train

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.on_device
def test_a_forward_pass_sees_an_update_from_within_its_micro_batch():
    add_parts(
        """
        @regkit.Job.register
        def twice(loop, model, data, optimizer):
            for step in loop.steps({"model": model, "optimizer": optimizer}):
                for rows, _ in step:
                    with torch.no_grad():
                        model(rows)
                    step.backward((before := model(rows).float()).mean())
                    step.update(optimizer)
                    moved = (before - model(rows)).mean()
            return {"moved": moved}
        """
    )
    settings = "optimizer={_name_:sgd,lr:1}", "scheduler=constant", "model.dropout=0"
    run = train(
        "job=twice", "~task", "~scheduler", "trainer.precision=bf16", "trainer.steps=1", *settings
    )
    assert run.summary["moved"] > 0.3


@pytest.mark.on_device
@pytest.mark.parametrize("name", ["adamw", "rmsprop"])
def test_an_overflow_in_one_optimizer_leaves_out_the_whole_update(name):
    add_parts(
        """
        @regkit.Job.register
        def two(loop, model, data, optimizer: regkit.Optimizer):
            body, head = optimizer(model.body), optimizer(model.head)
            moves = []
            for step in loop.steps({"model": model, "body": body, "head": head}):
                before = [each.detach().clone() for each in model.parameters()]
                for rows, _ in step:
                    step.backward(model(rows).float().mean() / 1000)
                for module in [[model.head], [model.head, model.body], []][step.number - 1]:
                    next(module.parameters()).grad[0] = torch.nan
                step.update(body, head)
                moves.append(sum(not a.equal(b) for a, b in zip(before, model.parameters())))
            return {"moves": moves}
        """
    )
    settings = f"optimizer={name}", "trainer.clip_grad_norm=1", "trainer.steps=3"
    run = train("job=two", "~task", "~scheduler", "trainer.precision=fp16", *settings)
    assert run.summary["moves"] == [0, 0, len(list(run.load_model().parameters()))]
    assert 0 < run.summary["train/grad_norm"] < 1


@pytest.mark.on_device
def test_a_step_that_counts_for_nothing_changes_nothing_in_fp16():
    add_parts(
        """
        @regkit.Task.register
        class Weightless:
            def step(self, model, batch):
                return regkit.Output(model(batch[0]).mean(), weight=0 if model.training else 1)
        """
    )
    runs = [
        train("task=weightless", "trainer.precision=fp16", f"trainer.steps={n}") for n in (0, 2)
    ]
    torch.testing.assert_close(*(run.load_model().state_dict() for run in runs), rtol=0, atol=0)


@pytest.mark.on_device(fake=False)
def test_a_compiled_region_that_is_kept_in_fp32_gets_fp32_gradients():
    add_parts(
        """
        @regkit.Model.register
        class Precise(nn.Linear):
            def __init__(self):
                super().__init__(4, 3)

            def forward(self, rows):
                with torch.autocast(rows.device.type, enabled=False):
                    return super().forward(rows)
        """
    )
    torch.compiler.reset()
    keys = "model=precise", "optimizer={_name_:sgd,lr:1}", "trainer.steps=5"
    compiled = train(*keys, "trainer={precision:bf16,compile:aot_eager}")
    assert_same_weights(compiled, train(*keys), 1e-6)

"""The loop on torch's meta device, which takes the branches that a GPU takes.

Its tensors have no values, so the first read of one fails, as does mixing them with the CPU's.
"""

import pytest
import torch
from support import add_parts, cli

ON_META = "trainer.log_every=4", "trainer.eval_every=null", "trainer.checkpoint_every=null"
EXACT = "task=counted", "trainer.micro_batch_size=2", "trainer.exact=true"


@pytest.fixture(autouse=True)
def _on_meta(project):
    add_parts(
        """
        from regkit.runtime import devices, seeding

        devices.choose = lambda *_: torch.device("meta")
        devices.module_of = seeding.module_of = lambda _: torch
        import regkit.runtime.machine
        regkit.runtime.machine.module_of = devices.module_of

        @regkit.Task.register
        class Counted:
            def step(self, model, batch):
                output = regkit.Task.load("classification").step(model, batch)
                regkit.log("logged", output.loss)
                return regkit.Output(output.loss, (batch[1] > 0).sum(), output.metrics)
        """
    )


def step_of_first_read(*overrides):
    output = cli("run", "exp.yaml", *ON_META, *overrides, expect=1)
    assert "meta tensor" in output, output
    return int(output.partition("failed at step ")[2].partition(":")[0])


@pytest.mark.parametrize(
    "settings",
    [
        ["trainer.clip_grad_norm=1", "hooks.ema=true"],
        ["task=counted", "trainer.micro_batch_size=2", "optimizer={_name_:sgd,lr:1,momentum:0.9}"],
        ["task=counted", "trainer.micro_batch_size=2", "launcher.processes=2"],
        [*EXACT, "model.norm=true", "trainer.clip_grad_norm=1"],
        [*EXACT, "model.norm=true", "launcher.processes=2"],
    ],
)
def test_nothing_is_read_from_the_device_before_a_logged_step(settings):
    if "launcher.processes=2" in settings and torch.__version__ < "2.13":
        pytest.skip("an older torch may have no collectives on the meta device")
    assert step_of_first_read(*settings) == 4


def test_but_nan_guard_reads_in_every_step():
    assert step_of_first_read("hooks.nan-guard=true") == 1


def test_a_tasks_tensors_and_modules_are_placed_at_any_depth():
    add_parts(
        """
        import types

        @regkit.Task.register
        class Holding:
            def __init__(self):
                self.gain = nn.Parameter(torch.ones(3), requires_grad=False)
                layer = nn.Linear(3, 3).requires_grad_(False)
                layer.shift = torch.ones(3)
                self.inner = types.SimpleNamespace(table={"pair": (1, self.gain)}, layers=[layer])

            def step(self, model, batch):
                layer, gain = self.inner.layers[0], self.inner.table["pair"][1]
                assert gain is self.gain
                assert {each.device.type for each in (gain, layer.weight, layer.shift)} == {"meta"}
                return layer(model(batch[0]) * gain + layer.shift).mean()
        """
    )
    assert step_of_first_read("task=holding") == 4

import copy

import pytest
import torch
from torch import nn

from regkit.engine import shortcuts


@pytest.mark.parametrize("layout", ["one group", "two groups", "a gradient missing", "two dtypes"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": True},
        {"weight_decay": 0.1},
        {"maximize": True},
        {"dampening": 0.5},
        {"momentum": 0},
        {"lr": torch.tensor(0.05)},
        {"nesterov": True, "weight_decay": 0.1, "maximize": True},
    ],
)
def test_sgd_gives_the_bits_of_torchs_own(options, layout):
    torch.manual_seed(0)
    parameters = [nn.Parameter(torch.randn(shape)) for shape in ((37, 5), (3,), ())]
    if layout == "two dtypes":
        parameters[1].data = parameters[1].data.double()
    groups = [{"params": parameters}]
    if layout == "two groups":
        groups = [{"params": parameters[:1]}, {"params": parameters[1:], "weight_decay": 0.3}]
    ours, torchs = (
        torch.optim.SGD(copy.deepcopy(groups), **{"lr": 0.1, "momentum": 0.9} | options, fused=True)
        for _ in range(2)
    )
    step = shortcuts.stepper(ours)
    held = [[p for group in each.param_groups for p in group["params"]] for each in (ours, torchs)]
    for number in range(5):
        for position, (one, other) in enumerate(zip(*held, strict=True)):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
            if layout == "a gradient missing" and (number, position) == (2, 1):
                one.grad = other.grad = None
        for group in (*ours.param_groups, *torchs.param_groups):
            group["lr"] = group["lr"] * 0.9
        step()
        torchs.step()
    torch.testing.assert_close(*held, rtol=0, atol=0)
    torch.testing.assert_close(*(o.state_dict()["state"] for o in (ours, torchs)), rtol=0, atol=0)
    if layout == "one group" and "momentum" not in options:
        assert shortcuts._step_fused_sgd(ours), "the comparison did not reach the shortcut"

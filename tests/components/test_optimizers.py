import functools
import math

import pytest
import torch
from support import add_parts, assert_same_run, column, resume, train, weights
from torch import nn

import regkit
from regkit.experiment.optimizers import make_optimizer
from regkit.registry.names import lookup_key

pytestmark = pytest.mark.usefixtures("project")
INTERRUPT = "hooks.fault.at={7:SIGTERM}"


def test_all_of_torch_is_registered():
    def classes(module, base):
        found = (each for each in vars(module).values() if isinstance(each, type))
        return {lookup_key(c.__name__) for c in found if issubclass(c, base) and c is not base}

    def names(kind):
        return set(map(lookup_key, kind.registered_names() + kind.registered_aliases()))

    schedulers = torch.optim.lr_scheduler
    assert classes(torch.optim, torch.optim.Optimizer) == names(regkit.Optimizer)
    assert classes(schedulers, schedulers.LRScheduler) - names(regkit.Scheduler) == {"lrscheduler"}


@pytest.mark.parametrize(
    "name", sorted(set(regkit.Optimizer.registered_names()) - {"sparse-adam", "lbfgs"})
)
def test_each_optimizer_learns_and_resumes(name):
    rate = {"adadelta": 5, "sgd": 0.3, "asgd": 0.3, "adagrad": 0.1}.get(name, 0.03)
    overrides = f"optimizer={name}", f"optimizer.lr={rate}", "trainer.micro_batch_size=4"
    run = train(*overrides)
    assert run.summary["val/loss"] < train("trainer.steps=0").summary["val/loss"]
    assert_same_run(run, resume(train(*overrides, INTERRUPT)))


def test_lbfgs_gets_its_closure():
    whole_set = "data.train={size:8,augment:false}", "model.dropout=0", "scheduler=constant"
    settings = (
        *whole_set,
        "optimizer={_name_:lbfgs,max_iter:3,lr:0.5}",
        "trainer.micro_batch_size=4",
    )
    model = train(*settings, "trainer.steps=0").load_model()
    rows = regkit.Dataset.load("rows", augment=False)
    inputs, labels = torch.utils.data.default_collate([rows[index] for index in range(8)])
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, lr=0.5)

    def closure():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        return loss

    optimizer.step(closure), optimizer.step(closure)
    run = resume(train(*settings, "trainer.steps=2", "hooks.fault.at={1:SIGTERM}"))
    torch.testing.assert_close(weights(run), model.state_dict(), rtol=0, atol=1e-4)


def test_sparse_adam():
    add_parts(
        """
        @regkit.Model.register
        class Table(nn.Embedding):
            def __init__(self): super().__init__(4, 3, sparse=True)
            def forward(self, rows): return super().forward(rows[:, :3].argmax(1))
        """
    )
    losses = column(train("model=table", "optimizer=sparse-adam", "optimizer.lr=0.2"), "val/loss")
    assert losses[-1] < losses[0]


def test_groups_combine():
    add_parts(
        """
        @regkit.Job.register
        def groups(model, optimizer):
            names = {id(p): name for name, p in model.named_parameters()}
            return {names[id(p)]: [g["lr"], g["weight_decay"]]
                    for g in optimizer.param_groups for p in g["params"]}
        """
    )
    rules = "[{match:head,lr:1},{match:'*.bias',weight_decay:0},{type:LayerNorm,weight_decay:0}]"
    summary = train("job=groups", f"optimizer.groups={rules}").summary
    assert {name: value for name, value in summary.items() if "/" not in name} == {
        "body.0.weight": [0.01, 0.01],
        "body.0.bias": [0.01, 0],
        "body.1.weight": [0.01, 0],
        "body.1.bias": [0.01, 0],
        "head.weight": [1, 0.01],
        "head.bias": [1, 0],
    }
    with pytest.raises(regkit.UserError, match=r"groups\.0: 'tail' matches no parameter"):
        train("optimizer.groups=[{match:tail,lr:1}]")


def test_a_group_with_a_zero_rate_stays_put():
    start, end = (
        weights(train("trainer.steps=0")),
        weights(train("optimizer.groups=[{match:head,lr:0}]")),
    )
    assert {name for name in start if torch.equal(start[name], end[name])} == {
        "head.weight",
        "head.bias",
    }


@pytest.mark.parametrize(
    ("scheduler", "rates"),
    [
        ("constant", [1] * 6),
        ("{_name_:constant,warmup_steps:4}", [0.25, 0.5, 0.75, 1, 1, 1]),
        ("{_name_:linear,warmup_steps:2}", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("{_name_:linear,total_steps:2,min_lr:0.5}", [1, 0.75, 0.5, 0.5, 0.5, 0.5]),
        ("cosine", [(1 + math.cos(math.pi * n / 6)) / 2 for n in range(6)]),
        ("{_name_:step-lr,step_size:2,gamma:0.5}", [1, 1, 0.5, 0.5, 0.25, 0.25]),
        ("{_name_:multi-step-lr,milestones:[4],gamma:0.5}", [1, 1, 1, 1, 0.5, 0.5]),
        ("{_name_:lambda-lr,lr_lambda:'parts.py:root'}", [n**0.5 for n in range(6)]),
        (
            "{_name_:sequential-lr,milestones:[2],schedulers:["
            "{_name_:constant,warmup_steps:2},{_name_:exponential-lr,gamma:0.5}]}",
            [0.5, 1, 1, 0.5, 0.25, 0.125],
        ),
        (
            "{_name_:reduce-on-plateau,patience:0,factor:0.5,threshold:1e9,threshold_mode:abs}",
            [1, 1, 1, 1, 0.5, 0.5],
        ),
    ],
)
def test_rates_step_by_step_and_through_a_stop(scheduler, rates):
    add_parts("def root(step): return step**0.5")
    settings = "optimizer.lr=1", "trainer={steps:6,log_every:1,eval_every:2,micro_batch_size:4}"
    run = resume(train(*settings, f"scheduler={scheduler}", "hooks.fault.at={3:SIGTERM}"))
    assert column(run, "lr") == pytest.approx(rates)


def test_one_cycle_gets_the_length_of_the_run():
    run = train("scheduler={_name_:one-cycle-lr,max_lr:1}", "trainer.log_every=1")
    assert column(run, "lr").index(1) == 5
    assert run.summary["lr"] < 1e-5


@pytest.mark.parametrize("sparse", [False, True])
def test_sgd_matches_torchs_with_a_late_parameter_and_a_step_hook(sparse):
    def final_weights(make):
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Embedding(3, 2, sparse=sparse), nn.Linear(2, 1)])
        optimizer, heard = make(model), []
        for number in range(4):
            rows = model[0](torch.tensor([1]))
            (model[1](rows) if number else rows).sum().backward()
            if number == 3:
                optimizer.register_step_post_hook(lambda *_: heard.append(True))
            optimizer.step()
            optimizer.zero_grad()
        assert heard == [True]
        return model.state_dict()

    sgd = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    torch.testing.assert_close(
        final_weights(lambda model: make_optimizer(sgd, [], model)),
        final_weights(lambda model: sgd(model.parameters())),
    )

import math
from pathlib import Path

import pytest
from support import add_parts, assert_same_run, column, mistakes, resume, train

pytestmark = pytest.mark.usefixtures("project")
EACH_STEP = "trainer.log_every=1"
STAGES = "_name_:sequential-lr,milestones:[4,10],schedulers:[constant,linear,cosine]"


def test_a_stage_gets_its_own_length():
    linear = [1 - step / 6 for step in range(6)]
    cosine = [(1 + math.cos(math.pi * step / 10)) / 2 for step in range(10)]
    rates = column(train(f"scheduler={{{STAGES}}}", EACH_STEP), "lr")
    assert rates == pytest.approx([0.01 * each for each in [1] * 4 + linear + cosine])


def test_a_stage_keeps_a_length_that_is_set():
    stages = "[constant,{_name_:linear,total_steps:40}]"
    run = train(f"scheduler={{_name_:sequential-lr,milestones:[10],schedulers:{stages}}}")
    assert run.summary["lr"] == pytest.approx(0.01 * (1 - 9 / 40))
    wrong = "scheduler={_name_:sequential-lr,milestones:[],schedulers:[constant,linear]}"
    assert "Give 1 rising milestones" in mistakes(wrong)["scheduler"]


@pytest.mark.parametrize(
    "scheduler",
    [
        "{_name_: one-cycle-lr, max_lr: 0.1}",
        "{_name_: cosine-annealing-lr, T_max: '${trainer.steps}'}",
        "{_name_: polynomial-lr, total_iters: '${trainer.steps}', power: 2}",
        "{_name_: sequential-lr, milestones: [4], schedulers: [constant, cosine]}",
        "{_name_: chained-scheduler, schedulers: [linear, {_name_: exponential-lr, gamma: 0.9}]}",
        "by-lambda",
    ],
)
def test_after_an_extension_every_step_has_the_longer_schedules_rate(scheduler):
    add_parts(
        """
        @regkit.Scheduler.register
        def by_lambda(optimizer, total_steps: int):
            return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / total_steps)

        @regkit.Hook.register
        class Beta:
            def before_update(self, step):
                regkit.log("beta", step.optimizer.param_groups[0]["betas"][0])
        """
    )
    config = Path("exp.yaml")
    config.write_text(config.read_text().replace("{_name_: cosine, warmup_steps: 3}", scheduler))
    keys = EACH_STEP, "hooks.beta=true"
    extended = resume(
        resume(train(*keys, "trainer.steps=8"), "trainer.steps=12"), "trainer.steps=20"
    )
    longer = train(*keys)
    for name in ("lr", "beta"):
        assert column(extended, name)[12:] == column(longer, name)[12:]


def test_a_length_that_stays_is_pointed_out(capsys):
    resume(train("scheduler={_name_:cosine-annealing-lr,T_max:20}"), "trainer.steps=30")
    assert "pass scheduler.T_max=30 too" in capsys.readouterr().err


def test_a_scheduler_that_takes_the_count_gets_it():
    add_parts(
        """
        @regkit.Scheduler.register
        class Counted:
            def __init__(self, optimizer):
                self.optimizer = optimizer
            def step(self, epoch):
                self.optimizer.param_groups[0]["lr"] = 0.01 / (1 + epoch)
            def state_dict(self):
                return {}
            def load_state_dict(self, state):
                pass
        """
    )
    run = train("scheduler=counted", EACH_STEP)
    assert column(run, "lr") == [0.01 / step for step in range(1, 21)]
    assert_same_run(
        run, resume(train("scheduler=counted", EACH_STEP, "hooks.fault.at={7:SIGTERM}"))
    )


@pytest.mark.parametrize(
    ("scheduler", "is_warned"),
    [
        ("{_name_:step-lr,step_size:2}", True),
        ("{_name_:step-lr,step_size:20}", False),
        ("{_name_:cosine-annealing-lr,T_max:10}", False),
        ("{_name_:cosine,total_steps:10}", True),
    ],
)
def test_a_rate_that_collapses_early_is_warned_of(scheduler, is_warned, capsys):
    train(f"scheduler={scheduler}", "trainer={steps:60,eval_every:null,checkpoint_every:null}")
    assert capsys.readouterr().err.count("The learning rate has fallen") == is_warned


@pytest.mark.parametrize("order", [1, -1])
def test_chained_schedulers_multiply(order):
    members = ",".join(["{_name_:linear-lr,start_factor:0.2,total_iters:4}", "cosine"][::order])
    run = train(f"scheduler={{_name_:chained-scheduler,schedulers:[{members}]}}", EACH_STEP)
    factors = [min(1, 0.2 * (n + 1)) * (1 + math.cos(math.pi * n / 20)) / 2 for n in range(20)]
    assert column(run, "lr") == pytest.approx([0.01 * each for each in factors])

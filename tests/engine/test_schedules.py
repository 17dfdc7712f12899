import math
from pathlib import Path

import pytest
from support import add_parts, assert_same_run, check, cli, column, mistakes, resume, train

import regkit
from regkit.lifecycle import start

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


OWN = """
    from torch.optim import lr_scheduler
    import math

    @regkit.Scheduler.register
    def wave(optimizer, length: int = 8):
        return lr_scheduler.LambdaLR(optimizer, lambda n: 1 + math.cos(math.pi * n / length))

    @regkit.Scheduler.register
    def line(optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / 8)

    @regkit.Scheduler.register
    def told(optimizer, total_steps: int, warmup_steps: int = 2, floor: float = 0.1):
        return lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / total_steps)

    @regkit.Scheduler.register
    def half_told(optimizer, total_steps: int, warmup_epochs: float = 0.5):
        return told(optimizer, total_steps)

    @regkit.Scheduler.register
    class Watcher:
        def __init__(self, optimizer, factor: float = 0.5): ...
        def step(self, loss): ...

    @regkit.Job.register
    def own_schedule(loop, model, data, task, optimizer, length: int = 8):
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, length or loop.total_steps)
        for step in loop.steps({"model": model, "optimizer": optimizer, "rates": scheduler}):
            for batch in step:
                step.backward(task.step(model, batch))
            step.update(optimizer)
"""
EIGHT = "trainer={steps:8,log_every:1,eval_every:null}"
FIXED = "{_name_:cosine-annealing-lr,T_max:8}"


def staged(milestone, *stages):
    listed = ",".join(stages)
    return f"scheduler={{_name_:sequential-lr,milestones:[{milestone}],schedulers:[{listed}]}}"


@pytest.mark.parametrize(
    ("key", "words"),
    [
        (f"scheduler={FIXED}", "climb again from step 10. To stretch it, add scheduler.T_max=16"),
        ("scheduler={_name_:cosine-annealing-lr,T_max:6}", "climb again from step 9"),
        ("scheduler=wave", "climb again from step 10"),
        (staged(2, "linear", "{_name_:cosine-annealing-lr,T_max:6}"), "Raise its"),
        ("job=own-schedule ~scheduler", "climb again from step 10"),
        ("scheduler=line", "below 0"),
        ("scheduler={_name_:cosine,total_steps:8}", "be 0 after step 8"),
        ("scheduler={_name_:one-cycle-lr,max_lr:0.1,total_steps:8}", "ends after step 9"),
    ],
)
def test_an_extension_that_outgrows_the_schedule_is_refused(key, words):
    add_parts(OWN)
    run = train(EIGHT, *key.split())
    before = run.config, run.metrics, run.status
    with pytest.raises(regkit.UserError, match=words):
        resume(run, "trainer.steps=16")
    assert (run.config, run.metrics, run.status) == before


@pytest.mark.parametrize(
    "key",
    [
        "scheduler={_name_:step-lr,step_size:3}",
        "scheduler={_name_:cosine-annealing-warm-restarts,T_0:8}",
        "scheduler={_name_:cosine-annealing-lr,T_max:15}",
        "scheduler={_name_:wave,length:3}",
        "scheduler={_name_:constant,warmup_steps:12}",
        "scheduler={_name_:cosine,total_steps:8,min_lr:0.001}",
        staged(10, "{_name_:exponential-lr,gamma:0.5}", "{_name_:exponential-lr,gamma:0.9}"),
    ],
)
def test_an_extension_that_fits_the_schedule_equals_the_longer_run(key):
    add_parts(OWN)
    extended = resume(train(EIGHT, key), "trainer.steps=16")
    assert column(extended, "lr") == column(train(EIGHT, key, "trainer.steps=16"), "lr")


def test_each_fix_for_an_outgrown_schedule_works():
    run = train(EIGHT, f"scheduler={FIXED}")
    with pytest.raises(regkit.UserError, match="climb again"):
        start.fork(run.dir, ["trainer={steps:16,batch_size:4}"], None, Path("fork"))
    assert not Path("fork").exists()
    fork = start.fork(run.dir, ["trainer={steps:16,check_schedule:false}"], None, Path("fork"))
    assert column(fork.run, "lr")[-1] > 0.009
    rates = column(resume(run, "trainer.steps=16", "scheduler.T_max=16"), "lr")[8:]
    assert rates == pytest.approx([0.005 * (1 + math.cos(math.pi * n / 16)) for n in range(8, 16)])


def test_an_outgrown_schedule_is_counted_in_its_own_unit():
    keys = "trainer={epochs:2,scheduler_interval:epoch}", "data.train.size=16"
    run = train(*keys, "scheduler={_name_:cosine-annealing-lr,T_max:2}")
    with pytest.raises(regkit.UserError, match=r"from epoch 4\. .* scheduler\.T_max=5"):
        resume(run, "trainer.epochs=5")


@pytest.mark.parametrize(
    "key",
    [
        "scheduler={_name_:multi-step-lr,milestones:[5,8]}",
        "scheduler={_name_:exponential-lr,gamma:0.9}",
        "scheduler={_name_:cosine-annealing-lr,T_max:'${trainer.epochs}'}",
        "scheduler={_name_:cosine,total_steps:'${trainer.epochs}'}",
        "scheduler={_name_:'torch.optim.lr_scheduler:LinearLR'}",
        "scheduler={_name_:chained-scheduler,schedulers:[cosine,{_name_:step-lr,step_size:2}]}",
        staged(2, "constant", "cosine"),
        "scheduler=line",
        "scheduler=half-told",
    ],
)
def test_a_run_in_epochs_has_to_say_what_its_scheduler_counts(key):
    add_parts(OWN)
    assert "trainer.scheduler_interval=epoch" in str(mistakes("trainer.epochs=10", key))
    for interval in ("step", "epoch"):
        check("trainer.epochs=10", key, f"trainer.scheduler_interval={interval}")
    check("trainer.epochs=10", key, "job=evaluate")


@pytest.mark.parametrize(
    "scheduler",
    [
        "constant",
        "{_name_:wsd,warmup_steps:10,decay_steps:5}",
        "reduce-on-plateau",
        "{_name_:one-cycle-lr,max_lr:0.1}",
        "{_name_:one-cycle-lr,max_lr:1,epochs:10,steps_per_epoch:{_from_:trainer.steps_per_epoch}}",
        "{_name_:cosine-annealing-lr,T_max:{_from_:trainer.total_steps}}",
        "{_name_:chained-scheduler,schedulers:[cosine,{_name_:constant,warmup_steps:5}]}",
        "told",
        "watcher",
    ],
)
def test_a_scheduler_that_plainly_counts_steps_needs_no_interval(scheduler):
    add_parts(OWN)
    check("trainer.epochs=10", f"scheduler={scheduler}")


def test_a_length_in_steps_is_refused_for_a_scheduler_that_counts_epochs():
    key = "scheduler={_name_:cosine-annealing-lr,T_max:{_from_:trainer.total_steps}}"
    assert "counts steps" in mistakes(key, "trainer.scheduler_interval=epoch")["scheduler.T_max"]


def test_a_jobs_own_scheduler_needs_the_interval_too():
    add_parts(OWN)
    keys = "job=own-schedule", "~scheduler", "trainer.epochs=1"
    with pytest.raises(regkit.UserError, match="the job's CosineAnnealingLR may count epochs"):
        train(*keys, out="out")
    assert train(*keys, "trainer.scheduler_interval=step", out="out").status == "finished"
    assert train(*keys, "job.length=0").status == "finished"


@pytest.mark.parametrize("key", ["scheduler=constant", f"scheduler={{{STAGES}}}"])
def test_a_job_that_also_advances_the_scheduler_is_refused(key):
    add_parts(
        """
        @regkit.Job.register
        def twice(loop, model, data, task, optimizer, scheduler):
            for step in loop.steps({"model": model, "optimizer": optimizer, "rates": scheduler}):
                for batch in step:
                    step.backward(task.step(model, batch))
                step.update(optimizer)
                if regkit.progress().ends_epoch:
                    scheduler.step()
        """
    )
    with pytest.raises(regkit.UserError, match="which the loop advances too"):
        train("job=twice", key)


def test_a_stored_run_without_an_interval_goes_on_and_a_forks_new_scheduler_needs_one():
    keys = "trainer={epochs:2,scheduler_interval:step}", "scheduler={_name_:step-lr,step_size:5}"
    run = train(*keys, "hooks.fault.at={7:SIGTERM}")
    run.config_file.write_text(run.config_file.read_text().replace("scheduler_interval: step", ""))
    assert_same_run(resume(run), train(*keys))
    new = "scheduler={_name_:exponential-lr,gamma:0.5}", "trainer.epochs=3"
    assert "scheduler_interval=epoch" in cli("fork", run.dir, *new, "--out", "fork", expect=2)


def test_a_decay_that_does_not_fit_is_refused():
    key = "scheduler={_name_:wsd,warmup_steps:5,decay_steps:16}"
    with pytest.raises(regkit.UserError, match="decay_steps to 15 or less"):
        train(key)
    assert train(key, "trainer=debug").status == "finished"


@pytest.mark.parametrize("key", ["scheduler=reduce-on-plateau", "hooks.early-stop=true"])
def test_what_watches_validation_needs_evaluations(key):
    assert "Set trainer.eval_every" in str(mistakes(key, "trainer.eval_every=null"))
    check(key, "trainer={eval_every:null,epochs:2}")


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

import json

import pytest
import sharding_checks as checks
from sharding_checks import TWO
from support import (
    add_parts,
    assert_same_run,
    assert_same_weights,
    cli,
    mistakes,
    spawn_script,
    train,
    train_by_cli,
    write,
)

DEEPSPEED = "trainer.strategy=deepspeed"


@pytest.fixture(autouse=True)
def _sharded(project):
    checks.use_sharded_project()


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_it_matches_one_process_and_resumes(stage):
    checks.check_resumes(DEEPSPEED, f"trainer.deepspeed.stage={stage}")


@pytest.mark.parametrize("stage", [2, 3])
def test_the_weights_api_and_nan_guard(stage):
    checks.check_weights_api(DEEPSPEED, f"trainer.deepspeed.stage={stage}")
    checks.check_nan_guard(DEEPSPEED, f"trainer.deepspeed.stage={stage}")


def test_activation_checkpointing_keeps_the_bits_of_stage_3():
    keys = DEEPSPEED, "trainer.deepspeed.stage=3", TWO
    recomputed = train_by_cli(*keys, "trainer.activation_checkpointing=true")
    assert_same_run(train_by_cli(*keys), recomputed)


def test_offloading_and_a_second_run_in_one_process():
    write(
        "twice.py",
        """
        import regkit, torch
        offload = "trainer.deepspeed.config.zero_optimization.offload_optimizer.device=cpu"
        for stage in (2, 3):
            settings = ["trainer.strategy=deepspeed", f"trainer.deepspeed.stage={stage}", offload]
            regkit.run("exp.yaml", [*settings, "trainer.steps=4"], f"stage-{stage}")
        assert torch.nn.functional.linear is torch._C._nn.linear
        """,
    )
    spawn_script("twice.py").finish()
    for stage in (2, 3):
        assert_same_weights(f"stage-{stage}", train("trainer.steps=4"), 1e-5)


def test_a_json_of_ones_own_in_bf16():
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": "auto"}
    config = {"train_batch_size": "auto", "bf16": {"enabled": "auto"}, "zero_optimization": zero}
    write("zero.json", json.dumps(config))
    settings = TWO, DEEPSPEED, "trainer.deepspeed.config=zero.json", "trainer.precision=bf16"
    run = train_by_cli(*settings)
    assert run.summary["val/loss"] == pytest.approx(train().summary["val/loss"], rel=0.05)
    stopped = train_by_cli(*settings, "hooks.fault.at={7:SIGTERM}", expect=143)
    cli("resume", stopped.dir)
    assert_same_run(stopped, run)


def test_a_plain_checkpoint_goes_on_under_zero_with_sgd():
    sgd = "optimizer={_name_:sgd,lr:0.1,momentum:0.9}"
    stopped = train(sgd, "hooks.fault.at={7:SIGTERM}")
    cli("resume", stopped.dir, TWO, DEEPSPEED)
    assert_same_weights(stopped, train(sgd), 1e-5)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("{train_batch_size:64}", "set trainer.batch_size"),
        ("{bf16:{enabled:true}}", "contradicts trainer.precision"),
        ("{bfloat16:{enabled:true}}", "contradicts trainer.precision"),
        ("{torch_autocast:{enabled:true}}", "contradicts trainer.precision"),
        ("{bf16:true}", "has to be like"),
        ("{optimizer:{type:Adam}}", "regkit's `optimizer`"),
        ("{zero_optimization:{stage:0}}", "1, 2 or 3"),
    ],
)
def test_things_are_stated_once(config, words):
    assert words in mistakes(DEEPSPEED, f"trainer.deepspeed.config={config}")["trainer.strategy"]


def test_an_optimizer_with_counters_of_its_own_resumes():
    with open("sharded.py", "a") as file:
        file.write(
            """
@regkit.Optimizer.register
class Counting(torch.optim.Optimizer):
    def __init__(self, params, lr: float = 0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                if not state:
                    state.update(step=0, fade=torch.ones(1), total=torch.zeros_like(p))
                state["step"] += 1
                state["fade"] *= 0.9
                state["total"] += p.grad
                p -= group["lr"] * state["fade"].item() * state["total"] / state["step"]
"""
        )
    settings = "optimizer=counting", "trainer.steps=6"
    stopped = train_by_cli(*settings, DEEPSPEED, "hooks.fault.at={3:SIGTERM}", expect=143)
    cli("resume", stopped.dir)
    assert_same_weights(stopped, train(*settings), 1e-5)


def test_stage_3_scores_a_run_on_two_processes():
    source = train("trainer.steps=2")
    job = "job=evaluate", f"job.source={source.dir}"
    scored = train_by_cli(TWO, DEEPSPEED, "trainer.deepspeed.stage=3", *job)
    assert scored.summary["val/loss"] == pytest.approx(source.summary["val/loss"], rel=1e-5)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_an_empty_micro_batch_contributes_nothing(stage):
    checks.check_empty_micro_batches(DEEPSPEED, f"trainer.deepspeed.stage={stage}")


def test_an_optimizer_with_modes_is_refused():
    add_parts(
        """
        @regkit.Optimizer.register
        class Modal(torch.optim.SGD):
            def train(self): pass
            def eval(self): pass
        """
    )
    assert "Modal.eval() would change" in cli(
        "run", "exp.yaml", DEEPSPEED, "optimizer=modal", expect=2
    )


def test_accelerate_reports_the_stage():
    checks.check_accelerates_state(DEEPSPEED, "trainer.deepspeed.stage=3", precision="no", stage=3)


def test_a_second_backward_pass_is_refused():
    add_parts("""
        def penalised(loop, model, task, optimizer):
            for step in loop.steps({"model": model, "optimizer": optimizer}):
                for batch in step:
                    step.backward(task.step(model, batch))
                step.backward(next(model.parameters()).sum())
                step.update(optimizer)
    """)
    output = cli("run", "exp.yaml", DEEPSPEED, "job=parts.py:penalised", "~scheduler", expect=1)
    assert "Add the losses" in output


def test_a_trial_that_fails_in_the_forward_pass_does_no_harm():
    checks.check_failed_trial(DEEPSPEED, "trainer.deepspeed.stage=3")

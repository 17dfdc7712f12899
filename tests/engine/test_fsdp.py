import pytest
import sharding_checks as checks
import torch
from sharding_checks import TWO
from support import (
    add_parts,
    assert_same_run,
    assert_same_weights,
    cli,
    mistakes,
    resume,
    train,
    train_by_cli,
    weights,
)

import regkit

FSDP = "trainer.strategy=fsdp"


@pytest.fixture(autouse=True)
def _sharded(project):
    checks.use_sharded_project()


def test_it_matches_one_process_and_resumes_anywhere():
    one = checks.check_resumes(FSDP, others=["hooks.ema=true"])
    cli("resume", "other", "launcher.processes=4", "trainer.fsdp.shard_over=2")
    assert_same_weights(one, "other", 1e-5)


def test_wrapping_by_size_with_activation_checkpointing():
    keys = "trainer.fsdp={wrap:null,min_parameters:1000,activation_checkpointing:true}"
    _, two = checks.check_against_one_process(
        FSDP, keys, others=["optimizer={_name_:sgd,lr:0.1,momentum:0.9}"]
    )
    assert "in turn: 3 Block" in two.log_file(0).read_text()


@pytest.mark.on_device
def test_a_sharded_weights_norm_can_be_logged():
    add_parts(
        """
        @regkit.Hook.register
        class Norms:
            def around_step(self, step):
                yield
                regkit.log("sharded", step.model.blocks[0].linear.weight.norm())
                regkit.log("whole", regkit.weights.whole(step.model.blocks[0].linear.weight).norm())
        """
    )
    row = train(FSDP, "hooks.norms=true", "trainer.steps=2", "data.val=null").metrics[-1]
    assert row["sharded"] == pytest.approx(row["whole"])


@pytest.mark.on_device
def test_on_one_process_it_resumes_and_leaves_no_process_group():
    run = train(FSDP)
    assert_same_weights(run, train(), 1e-5)
    assert_same_run(run, resume(train(FSDP, "hooks.fault.at={7:SIGTERM}")))
    assert not torch.distributed.is_initialized()


def test_an_optimizer_over_replaced_parameters_is_refused():
    add_parts(
        """
        @regkit.Job.register
        def early(loop, optimizer: regkit.Optimizer):
            module = nn.Linear(2, 2)
            for _ in loop.steps({"module": module, "optimizer": optimizer(module)}):
                pass
        """
    )
    with pytest.raises(regkit.UserError, match=r"call loop\.prepare on it before"):
        train(FSDP, "job=early", "~task", "~scheduler", "trainer.fsdp.wrap=null")


def test_the_groups_that_torch_makes_outlast_a_breakpoint():
    add_parts(
        """
        @regkit.Job.register
        def timeout(loop):
            backend = torch.distributed.new_group([0])._get_backend(torch.device("cpu"))
            return backend.options._timeout.days
        """
    )
    assert (
        train(FSDP, "job=timeout", "~init", "~model", "~task", "~optimizer", "~scheduler").summary[
            "result"
        ]
        >= 1
    )


def test_the_weights_api():
    checks.check_weights_api(FSDP)


def test_nan_guard_stops_and_skips():
    checks.check_nan_guard(FSDP)
    run = train_by_cli(
        TWO, FSDP, "hooks={poison:true,nan-guard:{action:skip}}", "trainer.precision=bf16"
    )
    assert run.summary["nan-guard/skipped"] == 1
    assert all(each.isfinite().all() for each in weights(run).values())


def test_checkpoints_are_sharded_by_default_and_the_fused_kernel_gets_no_dtensor(monkeypatch):
    kernel, given = torch._fused_adamw_, []
    monkeypatch.setattr(
        torch, "_fused_adamw_", lambda *a, **k: given.append(type(a[0][0])) or kernel(*a, **k)
    )
    run = train(FSDP, "optimizer=adamw", "trainer.steps=2")
    assert set(given) == {torch.Tensor}
    assert (run.dir / "checkpoints/step-00000002/model/index.json").exists()


def test_no_rank_holds_the_whole_model():
    """400 MB of weights, through building, a checkpoint, the export and a resume."""
    with open("sharded.py", "a") as file:
        file.write(
            """
import psutil, resource
AT_IMPORT = psutil.Process().memory_info().rss

@regkit.Job.register
def idle(loop, model):
    for step in loop.steps({"model": model}):
        pass
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"peak": max(regkit.dist.gather(peak - AT_IMPORT))}

@regkit.Model.register
def large():
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(96)))
"""
        )
    run = train_by_cli(
        FSDP,
        "launcher.processes=4",
        "job=idle",
        "~task",
        "~optimizer",
        "~scheduler",
        "model=large",
        "init=normal",
        "trainer={steps:1,fsdp:{wrap:Linear}}",
        "trainer.checkpoint_format=plain",  # or the host's copies, which a GPU does not hold, count
    )
    assert run.summary["peak"] < 0.75 * run.weights_file.stat().st_size


def test_what_cannot_work_is_refused_by_name():
    found = mistakes(
        FSDP,
        "hooks={tensor-stats:true,sync-check:true}",
        "optimizer=lbfgs",
        "trainer.precision=fp16",
    )
    assert found.keys() == {
        "hooks.tensor-stats",
        "hooks.sync-check",
        "optimizer",
        "trainer.precision",
    }
    assert "no effect" in mistakes("trainer.fsdp.wrap=Block")["trainer.fsdp.wrap"]
    assert "[xla]" in mistakes("launcher=xla", "trainer.device=auto")["trainer.device"]
    with pytest.raises(regkit.UserError, match="Did you mean 'Block'"):
        train(FSDP, "trainer.fsdp.wrap=Blok")


def test_a_refusal_follows_the_class_and_not_its_name():
    with open("sharded.py", "a") as file:
        file.write(
            """
@regkit.Optimizer.register
class Factored(torch.optim.Adafactor): ...

@regkit.Optimizer.register
class Trusting(torch.optim.SGD):
    refuses_strategies = ("fsdp",)
"""
        )
    for name in ("factored", "muon", "torch.optim:Adafactor"):
        assert "needs whole tensors" in mistakes(FSDP, f"optimizer={name}")["optimizer"]
    assert "does not work with" in mistakes(FSDP, "optimizer=trusting")["optimizer"]


def test_a_sharded_hf_export_has_the_same_configs():
    pytest.importorskip("transformers")
    config = {"n_layer": 1, "n_embd": 8, "n_head": 1, "vocab_size": 160, "n_positions": 8}
    experiment = {
        "data": {"train": {"_name_": "python-docs", "split": "train", "context": 8}},
        "model": {"_name_": "hf", "model_type": "gpt2", "auto": "causal-lm", "config": config},
        "task": "causal-lm",
        "trainer": {"steps": 1, "batch_size": 2},
    }
    plain, sharded = regkit.run(experiment), regkit.run(experiment, [FSDP])
    for name in ("hf/config.json", "hf/generation_config.json"):
        assert (sharded.dir / name).read_text() == (plain.dir / name).read_text()


def test_a_trial_that_fails_in_the_forward_pass_does_no_harm():
    checks.check_failed_trial(FSDP)

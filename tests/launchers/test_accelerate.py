import sys

import pytest
import sharding_checks
from support import (
    add_parts,
    assert_same_run,
    assert_same_weights,
    call,
    cli,
    free_port,
    resume,
    spawn_script,
    train,
    train_by_cli,
    weights,
    write,
)

import regkit
from regkit.lifecycle.accelerate_settings import with_accelerates_settings

pytestmark = pytest.mark.usefixtures("project")
TWO = "launcher.processes=2"


def test_its_config_fills_what_the_experiment_leaves_unset():
    write(
        "accelerate.yaml",
        f"""
        compute_environment: LOCAL_MACHINE
        distributed_type: FSDP
        mixed_precision: bf16
        num_processes: 2
        main_process_ip: 127.0.0.1
        main_process_port: {free_port()}
        dynamo_config: {{dynamo_backend: EAGER}}
        fsdp_config:
          fsdp_version: 2
          fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
          fsdp_transformer_layer_cls_to_wrap: Linear,LayerNorm
          fsdp_reshard_after_forward: true
          fsdp_offload_params: true
          fsdp_ignored_modules: head
        """,
    )
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file=accelerate.yaml"]
    keys = "trainer.compile=false", "trainer.steps=3"
    output = call([*launch, "-m", "regkit", "run", "exp.yaml", *keys, "--out", "out"])
    assert output.count("From accelerate's config: trainer.precision=bf16") == 1
    assert 'trainer.compile is false in the experiment and "eager" in accelerate' in output
    assert "are not used: FSDP_IGNORED_MODULES=head." in output
    cli("resume", "out", "trainer.steps=5")
    assert regkit.Run("out").read_record()["attempts"][-1]["processes"] == 2
    trainer = regkit.Run("out").config["trainer"]
    assert (trainer["precision"], trainer["strategy"]) == ("bf16", "fsdp")
    assert trainer["fsdp"]["wrap"] == ["Linear", "LayerNorm"] and trainer["fsdp"]["cpu_offload"]


def test_its_deepspeed_settings(monkeypatch):
    settings = {
        "MIXED_PRECISION": "no",
        "USE_DEEPSPEED": "true",
        "DEEPSPEED_ZERO_STAGE": "3",
        "GRADIENT_CLIPPING": "0.5",
        "DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "cpu",
        "DEEPSPEED_OFFLOAD_PARAM_DEVICE": "none",
    }
    for name, value in settings.items():
        monkeypatch.setenv(f"ACCELERATE_{name}", value)
    assert with_accelerates_settings("exp.yaml", []) == [
        "trainer.clip_grad_norm=0.5",
        "trainer.strategy=deepspeed",
        "trainer.deepspeed.stage=3",
        "trainer.deepspeed.config.zero_optimization.offload_optimizer.device=cpu",
    ]
    assert train("trainer.strategy=ddp").config["trainer"]["clip_grad_norm"] == 0.5


def test_settings_that_would_change_the_result_are_refused(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1")
    earlier = train("trainer.steps=1", "trainer.micro_batch_size=4")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    fix = "trainer.micro_batch_size=8 trainer.batch_size=32"
    with pytest.raises(regkit.UserError, match=fix):
        train()
    assert train(*fix.split(), "trainer.steps=1").status == "finished"
    assert resume(earlier, "trainer.steps=2").step == 2
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp8")
    with pytest.raises(regkit.UserError, match="mixed_precision is fp8"):
        train(*fix.split())


def test_its_state_is_the_runs():
    sharding_checks.check_accelerates_state("trainer.precision=bf16", precision="bf16", stage=None)


def test_it_is_imported_only_when_used_and_reset_after_a_run():
    add_parts(
        """
        @regkit.Job.register
        def own():
            from accelerate import Accelerator
            return {"precision": Accelerator(mixed_precision="no").mixed_precision == "no"}
        """
    )
    write(
        "script.py",
        """
        import sys, regkit
        regkit.run("exp.yaml")
        assert "accelerate" not in sys.modules
        assert regkit.run("exp.yaml", ["job=own", "trainer.precision=bf16"]).summary["precision"]
        from accelerate import Accelerator, PartialState
        assert not PartialState._shared_state
        assert Accelerator(mixed_precision="bf16").mixed_precision == "bf16"
        """,
    )
    spawn_script("script.py").finish()


def test_the_strategy_matches_one_process_and_resumes():
    add_parts(
        """
        @regkit.Model.register
        class WithSpare(TinyNet):
            def __init__(self):
                super().__init__()
                self.spare = nn.Parameter(torch.ones(2))

        @regkit.Task.register
        def uneven(model, batch):
            assert type(model) is WithSpare
            is_kept = batch[1] > 0
            loss = nn.functional.cross_entropy(model(batch[0])[is_kept], batch[1][is_kept])
            return regkit.Output(loss, is_kept.sum())
        """
    )
    keys = "model=with-spare", "task=uneven", "trainer={micro_batch_size:2,clip_grad_norm:0.5}"
    ours = *keys, "trainer.strategy=accelerate"
    one, two = train(*keys), train_by_cli(*ours, TWO)
    assert_same_weights(one, two, 1e-5)
    assert_same_weights(one, train(*ours), 1e-5)
    assert weights(two)["spare"].tolist() == [1, 1]
    stopped = train_by_cli(*ours, TWO, "hooks.fault.at={7:SIGTERM}", expect=143)
    cli("resume", stopped.dir)
    assert_same_run(stopped, two)
    compressed = train_by_cli(*ours, TWO, "trainer.accelerate.comm_hook=fp16")
    assert (
        1e-6 < (weights(compressed)["head.weight"] - weights(one)["head.weight"]).abs().max() < 1e-2
    )

"""What has to hold under FSDP and under DeepSpeed alike."""

import json
import shutil
from pathlib import Path

import pytest
from support import (
    FIXTURES,
    add_parts,
    assert_same_run,
    assert_same_weights,
    cli,
    column,
    resume,
    train,
    train_by_cli,
)

TWO = "launcher.processes=2"


def use_sharded_project():
    shutil.copy(FIXTURES / "sharded.py", ".")
    shutil.copy(FIXTURES / "sharded.yaml", "exp.yaml")


def check_against_one_process(*strategy, others=()):
    one, two = train(*others), train_by_cli(TWO, *strategy, *others)
    assert_same_weights(one, two, 1e-5)
    for name in ("train/loss", "train/grad_norm", "val/loss", "lr", "parameters/total"):
        assert two.summary[name] == pytest.approx(one.summary[name], rel=1e-4)
    assert column(two, "val/count") == [5, 5]
    assert "not trained" not in two.log_file(0).read_text()
    return one, two


def check_resumes(*strategy, others=()):
    """To the same bits; and from that checkpoint, unsharded on one process."""
    one, two = check_against_one_process(*strategy, others=others)
    stopped = train_by_cli(TWO, *strategy, *others, "hooks.fault.at={7:SIGTERM}", expect=143)
    for name in ("plain", "other"):
        shutil.copytree(stopped.dir, name)
    cli("resume", stopped.dir)
    assert_same_run(stopped, two)
    assert_same_weights(one, resume("plain", "launcher.processes=1", "trainer.strategy=ddp"), 1e-5)
    return one


def check_weights_api(*strategy):
    train("seed=3", "trainer.steps=0", out="start")
    load = "{_name_:pretrained,source:start,ignore:blocks.0}"
    frozen = f"init=[{load},{{_name_:freeze,match:blocks.0.norm}}]"
    one, two = check_against_one_process(*strategy, others=[frozen, "hooks.surgery=true"])
    assert (column(two, "rows"), column(two, "hash")) == ([263], column(one, "hash"))
    assert two.summary["parameters/frozen"] == 2 * 263


def check_nan_guard(*strategy):
    hooks = "hooks={poison:true,nan-guard:true}"
    output = cli("run", "exp.yaml", TWO, *strategy, hooks, expect=1)
    assert output.count("Step 3 has values that are not finite") == 1


def check_empty_micro_batches(*strategy):
    """At random, so that the ranks differ in what they have."""
    add_parts(
        """
        @regkit.Task.register
        class PartlyEmpty:
            def __init__(self, inner: regkit.Task):
                self.inner = inner

            def step(self, model, batch):
                output = self.inner.step(model, batch)
                count = output.weight * (torch.rand(()) < 0.85 or not model.training)
                return regkit.Output(output.loss * count / count, count, output.metrics)
        """
    )
    task = "task={_name_:partly-empty,inner:counting-lm}"
    one, _ = check_against_one_process(*strategy, others=[task])
    assert "not_finite_at_step" not in one.summary
    assert one.summary["train/loss"] != train().summary["train/loss"]


def check_accelerates_state(*keys, precision, stage):
    add_parts(
        """
        import logging

        @regkit.Dataset.register
        def guarded():
            from accelerate import PartialState
            with PartialState().main_process_first():
                return Rows()

        @regkit.Hook.register
        class Asking:
            def before_update(self, step):
                from accelerate import Accelerator, PartialState
                from accelerate.logging import get_logger
                from accelerate.state import AcceleratorState

                AcceleratorState._reset_state(True)  # as TrainingArguments does
                state, rank = AcceleratorState(), PartialState().process_index
                ranks = Accelerator().gather(torch.tensor([rank])).tolist()
                stage = state.deepspeed_plugin and state.deepspeed_plugin.zero_stage
                seen = [ranks, state.num_processes, str(state.device), state.mixed_precision, stage]
                get_logger("own").logger.addHandler(logging.FileHandler("said"))
                get_logger("own").warning(json.dumps(seen))
        """
    )
    own = "data={train:guarded,val:null}", "model=tiny", "task=classification", "init=null"
    train_by_cli(TWO, *own, "optimizer=sgd", "hooks.asking=true", "trainer.steps=1", *keys)
    said = Path("said").read_text()
    assert json.loads(said[said.rindex("[[") :]) == [[0, 1], 2, "cpu", precision, stage]
    assert said.count("[[") == 1


def check_failed_trial(*strategy):
    """The trial of the loss comes before the hook, without which a block raises."""
    add_parts(
        """
        @regkit.Hook.register
        class Arming:
            is_armed = False

            def around_run(self, run):
                forward = Block.forward
                Block.forward = lambda *given: forward(*given) if self.is_armed else 1 / 0
                yield
                Block.forward = forward

            def around_step(self, step):
                self.is_armed = True
                yield
        """,
        "sharded.py",
    )
    _, two = check_against_one_process(*strategy, others=["hooks.arming=true"])
    assert "a trial raised ZeroDivisionError" in two.log_file(0).read_text()

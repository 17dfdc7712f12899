"""Overlap, compiled blocks and torch's settings, on any strategy."""

import json
from pathlib import Path

import pytest
import sharding_checks as checks
import torch
from sharding_checks import TWO
from support import add_parts, assert_same_weights, cli, mistakes, train, train_by_cli
from torch import nn
from torch.nn.utils import rnn

import regkit
from regkit.engine.strategies import layers
from regkit.runtime import devices

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.parametrize("compile", ["false", "aot_eager"])
def test_buckets_leave_while_the_backward_pass_goes_on(compile):
    add_parts(
        """
        import torch.distributed as distributed
        from regkit.runtime import collectives

        collectives.BUCKET_BYTES = 17_000
        EVENTS, all_reduce = [], distributed.all_reduce

        def noting(tensor, *args, **options):
            EVENTS.extend(["sent"] * bool(options.get("async_op")))
            return all_reduce(tensor, *args, **options)

        @torch.library.custom_op("test::noted", mutates_args=())
        def noted(rows: torch.Tensor, is_backward: bool) -> torch.Tensor:
            EVENTS.extend(["layer"] * is_backward)
            Path(f"events-{regkit.dist.rank()}").write_text(json.dumps(EVENTS))
            return rows.clone()

        noted.register_fake(lambda rows, _: torch.empty_like(rows))
        noted.register_autograd(lambda _, gradient: (noted(gradient, True), None))
        distributed.all_reduce = noting

        @regkit.Model.register
        class Deep(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList(nn.Linear(n, 64) for n in (4, *[64] * 7))

            def forward(self, rows):
                for layer in self.layers:
                    rows = noted(layer(rows), False).tanh()
                return rows
        """
    )
    groups = "optimizer={_name_:sgd,lr:0.1,groups:[{match:'*.bias',lr:0.2}]}"
    keys = "model=deep", groups, "trainer={steps:1,micro_batch_size:4}", "scheduler=constant"
    two = train_by_cli(TWO, *keys, "data.val=null", f"trainer.compile={compile}")
    events = json.loads(Path("events-0").read_text())
    assert events.count("layer") == 8
    assert events.count("sent") >= 4, events  # before the first layer's gradient was worked out
    cli("run", "exp.yaml", *keys, "--out", "one")
    assert_same_weights(two, "one", 1e-6)


@pytest.mark.parametrize("keys", [[], [TWO], [TWO, "trainer.strategy=fsdp"]], ids=str)
def test_each_repeated_block_is_compiled_and_nothing_else(keys):
    checks.use_sharded_project()
    with open("sharded.py", "a") as file:
        file.write(
            """
from torch._dynamo.utils import counters

@regkit.Hook.register
class Graphs:
    def around_step(self, step):
        yield
        compiled = [name for name, m in step.model.named_modules() if m._compiled_call_impl]
        regkit.log("compiled", " ".join(compiled))
        regkit.log("graphs", counters["stats"]["unique_graphs"])
"""
        )
    short = "trainer.steps=2", "data.val=null"
    blocks = "trainer={compile_blocks:true,compile:aot_eager}", "hooks.graphs=true"
    run = train_by_cli(*keys, *short, *blocks)
    assert run.metrics[-1]["compiled"] == "blocks.0 blocks.1 blocks.2"
    assert run.metrics[-1]["graphs"] == 1
    assert_same_weights(run, train(*short), 1e-5)


@pytest.mark.on_device
def test_a_model_without_blocks_is_compiled_whole_and_matmul_precision_is_put_back():
    seen = []

    @regkit.Hook.register
    class Asking:
        def before_update(self, step):
            is_compiled = step.model._compiled_call_impl is not None
            seen.append((torch.get_float32_matmul_precision(), is_compiled))

    keys = "trainer={compile_blocks:true,compile:eager,matmul_precision:high,steps:1}"
    assert "no repeated blocks" in train(keys, "hooks.asking=true").log_file(0).read_text()
    assert seen == [("high", True)]
    assert torch.get_float32_matmul_precision() == "highest"


def test_sync_batchnorm_converts_in_place_and_refuses_what_it_would_break():
    model, rows = nn.Sequential(nn.Linear(3, 3), norm := nn.BatchNorm1d(3)), torch.randn(5, 3)
    expected = model(rows)
    layers.synchronize_batch_norm(model)
    assert model[1] is norm and type(norm) is nn.SyncBatchNorm
    assert vars(norm).keys() == vars(nn.SyncBatchNorm(3)).keys()
    assert torch.equal(model(rows), expected)

    class WithActivation(nn.BatchNorm1d):
        def forward(self, rows):
            return super().forward(rows).relu()

    with pytest.raises(regkit.UserError, match="drop the forward method of 0, a WithActivation"):
        layers.synchronize_batch_norm(nn.Sequential(WithActivation(3)))
    key = "trainer.sync_batchnorm=true"
    assert "needs GPUs" in cli("run", "exp.yaml", TWO, key, expect=2)
    assert "trainer.sync_batchnorm" in mistakes(key, "trainer={exact:true,micro_batch_size:2}")


@pytest.mark.on_device
def test_sync_batchnorm_on_one_process_is_batch_norm():
    keys = "model.norm=true", "trainer.workers=1"
    assert_same_weights(train(*keys, "trainer.sync_batchnorm=true"), train(*keys), 1e-4)


@pytest.mark.on_device
def test_a_packed_sequence_moves(device):
    train("trainer.steps=1")
    packed = rnn.pack_sequence([torch.ones(1, 2), torch.ones(3, 2)], enforce_sorted=False)
    target = torch.device("meta" if device == "cpu" else "cuda:0")
    (moved,) = devices.place_batch([packed], target)
    assert [each.device for each in moved] == [target, torch.device("cpu"), target, target]

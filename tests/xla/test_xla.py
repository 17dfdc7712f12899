"""On XLA's CPU device. Every run has a process of its own, as the runtime starts only once."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from support import (
    ROOT,
    add_parts,
    ask,
    assert_gone,
    assert_same_run,
    assert_same_weights,
    call,
    cli,
    column,
    in_terminal,
    mistakes,
    release,
    resume,
    spawn,
    spawn_script,
    train,
    train_by_cli,
    wait_for,
    weights,
    write,
)

import regkit

pytestmark = pytest.mark.usefixtures("project")
XLA = "trainer.device=xla"
SPMD = XLA, "launcher=xla", "launcher.spmd=true"
EVERY_STEP = "model.dropout=0", "trainer={log_every:1,micro_batch_size:4,clip_grad_norm:1}"
PARTS = """
    @regkit.Hook.register
    class Facts:
        def on_metrics(self, step, metrics):
            import torch_xla.debug.metrics as counters
            regkit.log("compiles", counters.metric_data("CompileTime")[0])

    @regkit.Task.register
    class Sharding:
        def step(self, model, batch):
            import torch_xla
            if model.training:
                Path("spec").write_text(torch_xla._XLAC._get_xla_sharding_spec(batch[0]))
            return nn.functional.cross_entropy(model(batch[0]), batch[1])

    @regkit.Model.register
    def tied():
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        model[2].weight = model[0].weight
        return model

    @regkit.Job.register
    def ranks(run):
        dist = regkit.dist
        rows = torch.full((1,), dist.rank() + 1.0, device=dist.device(), requires_grad=True)
        (gathered := dist.gather_tensor(rows)).sum().backward()
        dist.reduce_tensors(total := [rows.detach().clone()])
        dist.barrier()
        values = [each.tolist() for each in (gathered, rows.grad, *total)]
        return {"facts": [dist.backend(), dist.gather(dist.rank()), *values]}
"""


@pytest.fixture(params=["single", "spmd"])
def how(request, monkeypatch):
    add_parts(PARTS)
    monkeypatch.setenv("CPU_NUM_DEVICES", "2" if request.param == "spmd" else "1")
    return SPMD if request.param == "spmd" else (XLA,)


def test_it_follows_the_cpu_and_a_checkpoint_moves_both_ways(how):
    plain, run = train(*EVERY_STEP), train_by_cli(*how, *EVERY_STEP)
    for name in ("train/loss", "val/loss", "val/accuracy"):
        assert column(run, name) == pytest.approx(column(plain, name), abs=1e-4)
    moved = train(*EVERY_STEP, "hooks.fault.at={6:SIGTERM,13:SIGTERM}")
    cli("resume", moved.dir, *how, expect=143)
    assert_same_weights(plain, resume(moved, "trainer.device=cpu", "launcher=local"), 1e-4)


def test_resume_with_dropout_is_bit_identical(how):
    settings = *how, "trainer.workers=1", "hooks.ema=true"
    stopped = train_by_cli(*settings, "hooks.fault.at={7:SIGTERM}", expect=143)
    cli("resume", stopped.dir)
    assert_same_run(stopped, train_by_cli(*settings))


def test_a_tasks_tensors_are_placed_and_resume():
    add_parts(
        """
        @regkit.Task.register
        class Centring:
            def __init__(self):
                self.centre, self.queue = torch.zeros(3), [torch.zeros(3)]

            def step(self, model, batch):
                logits = model(batch[0])
                if model.training:
                    self.centre.lerp_(logits.detach().mean(0), 0.5)
                    self.queue = [self.queue[-1], logits.detach()[0]]
                return nn.functional.cross_entropy(logits - self.centre - self.queue[0], batch[1])
        """
    )
    stopped = train_by_cli(XLA, "task=centring", "hooks.fault.at={7:SIGTERM}", expect=143)
    cli("resume", stopped.dir)
    assert_same_run(stopped, train_by_cli(XLA, "task=centring"))


def test_fp32_is_not_left_to_a_tpus_default_of_bfloat16():
    add_parts(
        """
        @regkit.Job.register
        def precision(run):
            import torch_xla.backends
            return torch_xla.backends.get_mat_mul_precision()
        """
    )
    Path("look.yaml").write_text("plugins: [parts.py]\njob: precision\ntrainer: {device: xla}")
    for given, expected in (("null", "highest"), ("medium", "default")):
        cli("run", "look.yaml", f"trainer.matmul_precision={given}", "--out", given)
        assert regkit.Run(given).summary["result"] == expected


def test_the_compile_count_stops_growing(how):
    usual = "trainer={steps:60,log_every:10,eval_every:null,checkpoint_every:null}"
    counts = column(train_by_cli(*how, usual, "hooks.facts=true", "task=sharding"), "compiles")
    assert counts[1:5] == counts[:4]
    assert ("devices=[2,1]" in Path("spec").read_text()) == (how == SPMD)


def test_tied_weights_bf16_timing_the_guard_and_the_profiler():
    add_parts(PARTS)
    tools = "debug.timing_sync=true", "profiler=torch", "hooks.nan-guard=true"
    run = train_by_cli(XLA, "model=tied", "trainer.precision=bf16", *tools)
    assert weights(run)["0.weight"].equal(weights(run)["2.weight"])
    gap = abs(run.summary["val/loss"] - train("model=tied").summary["val/loss"])
    assert 1e-5 < gap < 0.05
    assert run.summary["time/forward"] > 0
    assert next(run.dir.glob("profile/*.xla/**/*.xplane.pb")).stat().st_size


def test_two_ranks_of_the_local_launcher():
    add_parts(PARTS)
    two = XLA, "launcher.processes=2"
    assert_same_weights(train_by_cli(*two, *EVERY_STEP), train(*EVERY_STEP), 1e-4)
    assert train_by_cli(*two, "job=ranks").summary["facts"] == ["xla", [0, 1], [1, 2], [2], [3]]


def test_launch_spawns_a_child_that_loads_plugins_and_hears_signals():
    settings = "trainer.device=auto", "launcher=xla", "hooks.fault.at={6:wait}"
    launcher = spawn("run", "exp.yaml", *settings, "--out", "out")
    wait_for(lambda: Path("out/fault-6").exists() or launcher.poll() is not None)
    parent = psutil.Process(launcher.pid)
    family = parent.children(recursive=True)
    rank = psutil.Process(regkit.Run("out").read_record()["attempts"][0]["pid"])
    assert "multiprocessing.spawn" in " ".join(rank.cmdline())
    assert not any("_XLAC" in each.path for each in parent.memory_maps())
    os.kill(launcher.pid, signal.SIGTERM)
    release("out")
    assert "the last checkpoint is step 6" in launcher.finish(143)
    assert_gone(family)
    cli("resume", "out")
    assert_same_run("out", train_by_cli(XLA))


def test_the_tpu_script_and_a_failure(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    script = [ROOT / "launch/tpu-vm.sh", "exp.yaml", XLA, "hooks.fault.at={3:raise}"]
    assert call(script, expect=1).count("ZeroDivisionError: planned fault") == 1


def test_a_breakpoint_in_the_spawned_child(debugged):
    terminal = in_terminal("run", "exp.yaml", XLA, "launcher=xla", "hooks.stops=true")
    terminal.expect(r"\(Pdb rank 0\) ")
    ask(terminal, "p step.loss.device.type", "'xla'")
    terminal.sendline("continue")
    terminal.finish()


def test_what_is_impossible_is_refused(monkeypatch):
    assert "one for each device" in mistakes("launcher=xla", "launcher.processes=3")["launcher"]
    assert "runs on xla" in mistakes("launcher=xla")["trainer.device"]
    monkeypatch.setenv("CPU_NUM_DEVICES", "2")
    assert "threads of one process" in cli("run", "exp.yaml", XLA, "launcher=xla", expect=2)
    assert "evenly over 2" in cli("run", "exp.yaml", *SPMD, "trainer.micro_batch_size=1", expect=2)


def test_xlas_own_sum_over_one_replica_keeps_the_values(monkeypatch):
    monkeypatch.setenv("XLA_ALWAYS_ALLREDUCE", "1")
    program = """
        import torch, torch_xla
        from regkit.runtime import xla
        device = xla.start(spmd=False)
        tensors = [torch.full((2,), value, device=device) for value in (3.0, 4.0)]
        xla.sum_replicas(tensors)
        assert all("all-reduce" in torch_xla._XLAC._get_xla_tensors_hlo([t]) for t in tensors)
        xla.cut()
        assert [each.tolist() for each in tensors] == [[3, 3], [4, 4]]
        """
    spawn_script(write("program.py", program)).finish()


def test_on_a_host_of_four_chips_ranks_take_one_each():
    """Only the choice is tested: what would start the TPU's runtime is replaced."""
    program = """
        import os, pytest, regkit
        from unittest import mock
        from torch_xla import runtime
        from torch_xla._internal import pjrt, tpu
        from regkit.runtime import xla

        class Taken(Exception):
            pass

        def take(*place):
            raise Taken(*place)

        def taken(**variables):
            with mock.patch.dict(os.environ, variables), pytest.raises(Taken) as caught:
                xla.start(spmd=False)
            return caught.value.args

        runtime.device_type, tpu.num_available_chips = lambda: "TPU", lambda: 4
        pjrt.initialize_singleprocess = pjrt.initialize_multiprocess = take
        assert taken() == ()
        assert taken(RANK="6", WORLD_SIZE="8", LOCAL_WORLD_SIZE="4") == (2, 4)
        with pytest.raises(regkit.UserError, match="4 chips, and there are 2"):
            taken(RANK="0", WORLD_SIZE="2")
        """
    spawn_script(write("program.py", program)).finish()


def test_a_run_that_does_not_ask_for_it_imports_none_of_it():
    program = "import sys, regkit; regkit.run('exp.yaml'); print('torch_xla' in sys.modules)"
    assert call([sys.executable, "-c", program]).split()[-1] == "False"

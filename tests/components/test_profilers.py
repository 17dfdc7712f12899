import csv
import gc
import gzip
import json
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch
from support import add_parts, assert_same_weights, column, resume, train, train_by_cli

import regkit
from regkit.components import nvml
from regkit.components.profilers import throughput
from regkit.components.profilers.throughput import known_peak
from regkit.runtime import usage

pytestmark = pytest.mark.usefixtures("project")
ALL = "profiler=[{_name_:torch,ranks:all,shapes:true,memory:true},memory,throughput]"
# Of one sample through tiny-net: the first layer's input needs no gradient.
SAMPLE_FLOPS = 2 * (2 * 4 * 8 + 3 * 8 * 3)


def files(run, pattern="*"):
    return sorted(path.name for path in (run.dir / "profile").glob(pattern))


def events(path):
    return json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]


def timeline(run, rank=0):
    with open(run.dir / f"profile/memory-attempt1-rank{rank}.csv") as file:
        return list(csv.DictReader(file))


def step_flops(run):
    last = run.summary
    return last["throughput/tflops"] * 1e12 * last["throughput/step_seconds"]


@pytest.mark.on_device(fake=False)
@pytest.mark.parametrize("extra", ["model.norm=true", "trainer.compile=aot_eager"])
def test_profilers_leave_the_result_alone(extra):
    profiled = train(ALL, extra)
    assert_same_weights(profiled, train(extra))
    assert step_flops(profiled) == pytest.approx(8 * SAMPLE_FLOPS)


def test_counting_flops_keeps_a_model_compiled():
    @regkit.Model.register
    class Telltale(torch.nn.Linear):
        def __init__(self):
            super().__init__(4, 3)

        def forward(self, rows):
            return super().forward(rows) * (1 if torch.compiler.is_compiling() else torch.nan)

    run = train("profiler=throughput", "model=telltale", "trainer={compile:eager,steps:4}")
    assert run.summary["train/loss"] < 10


def test_all_at_once_on_two_ranks():
    add_parts("""
        @regkit.Hook.register
        class Hoard:
            not_checkpointed = ("kept",)

            def before_update(self, step):
                if regkit.dist.rank() == 1 and step.number == 10:
                    self.kept = torch.ones(2**25)
    """)
    run = train_by_cli(ALL, "launcher.processes=2", "hooks.hoard=true")
    assert_same_weights(run, train("trainer.micro_batch_size=4"))
    assert files(run, "trace*") == [f"trace-steps4-6-attempt1-rank{n}.json.gz" for n in (0, 1)]
    assert step_flops(run) == pytest.approx(8 * SAMPLE_FLOPS)
    main, other = ([float(row["host_rss_mib"]) for row in timeline(run, n)] for n in (0, 1))
    assert run.summary["memory/host_rss_mib"] == pytest.approx(other[-1], abs=20)
    assert other[-1] > main[-1] + 64


@pytest.mark.on_device(fake=False)
def test_windows_are_recorded_and_a_resume_adds_its_own(device):
    run = train("profiler={_name_:torch,wait:1,warmup:1,active:2,repeat:2}", "trainer.steps=7")
    first = run.dir / "profile/trace-steps3-4-attempt1-rank0.json.gz"
    assert any(event.get("cat") == "kernel" for event in events(first)) == (device == "cuda")
    on_host = [event for event in events(first) if event.get("cat") != "gpu_user_annotation"]
    names = [event.get("name", "") for event in on_host]
    assert [n for n in names if n.startswith("ProfilerStep")] == [
        "ProfilerStep#3",
        "ProfilerStep#4",
    ]
    assert names.count("aten::addmm") == 4
    resume(run, "trainer.steps=30")
    windows = ("10-11-attempt2", "14-15-attempt2", "3-4-attempt1", "7-7-attempt1")
    assert files(run, "trace*") == [f"trace-steps{each}-rank0.json.gz" for each in windows]


@pytest.mark.on_device(fake=False)
def test_the_table_has_what_is_asked_for_and_no_event_is_kept(device):
    kept = []

    @regkit.Hook.register
    class Census:
        def before_update(self, step):
            if step.number == 8:
                event = torch.autograd.profiler_util.FunctionEvent
                kept.append(sum(type(each) is event for each in gc.get_objects()))

    asked = "shapes:true,stacks:true,flops:true,memory:true"
    run = train(
        f"profiler={{_name_:torch,top:999,{asked}}}", "hooks.census=true", "trainer.eval_every=10"
    )
    heading, *lines = (run.dir / "profile" / files(run, "operators*")[0]).read_text().splitlines()
    assert "MFLOP" in heading and "self host MiB" in heading
    (position,) = [i for i, line in enumerate(lines) if "aten::addmm [[8], [8, 4], [4, 8]]" in line]

    def cell(title):
        return lines[position][: heading.index(title) + len(title)].split()[-1]

    assert (cell("MFLOP"), cell("calls")) == ("0.002", "3")
    if device == "cpu":
        assert cell("self host MiB") == "0.001"
    else:
        assert float(cell("self device MiB")) > 0 and float(cell("self device ms")) > 0
    assert any("parts.py" in line for line in lines[position + 1 : position + 9])
    assert not [line for line in lines if line[:16].strip() and "parts.py" in line]
    assert kept == [0]


def test_a_failure_keeps_the_trace_so_far():
    with pytest.raises(ZeroDivisionError):
        train("profiler=torch", "hooks.fault={at:{5:raise}}", out="out")
    assert files(regkit.Run("out"), "trace*") == ["trace-steps4-5-attempt1-rank0.json.gz"]
    assert not torch.autograd._profiler_enabled()


def test_a_window_that_cannot_be_recorded_is_reported():
    run = train("profiler=torch", "trainer.steps=3")
    assert "recorded nothing" in run.log_file(0).read_text()
    with pytest.raises(regkit.UserError, match="rank 1, and the last rank is 0"):
        train("profiler={_name_:torch,ranks:[1]}")
    with pytest.raises(regkit.UserError, match="overlap"):
        train("profiler=[torch,torch]")


@pytest.mark.on_device(fake=False)
def test_gpu_figures_are_given_or_absent_with_a_notice(device):
    run, on_gpu = train("profiler=[memory,throughput]"), device == "cuda"
    of_gpu = [
        *(f"memory/device_{name}_mib" for name in ("allocated", "peak_allocated")),
        *(f"memory/device_{name}_mib" for name in ("reserved", "peak_reserved")),
        "throughput/gpu_joules",
    ]
    assert {name for name in run.summary if name.startswith(("memory/", "throughput/"))} == {
        *(f"memory/host_{name}_mib" for name in ("rss", "peak_rss", "virtual")),
        *(["memory/host_shared_mib"] if sys.platform == "linux" else []),
        *(f"throughput/{name}" for name in ("step_seconds", "samples_per_second", "tflops")),
        *(of_gpu if on_gpu else []),
    }
    log = run.log_file(0).read_text()
    absent = {n for n in ("device figures", "CUDA snapshot", "MFU", "energy") if f"no {n}" in log}
    assert absent == ({"MFU"} if on_gpu else {"device figures", "CUDA snapshot", "MFU", "energy"})
    assert len(files(run, "snapshot*")) == (2 if on_gpu else 0)
    assert [row["step"] for row in timeline(run) if row["event"] == "step"] == [
        str(n) for n in range(1, 21)
    ]


@pytest.mark.on_device(fake=False)
def test_running_out_of_memory_writes_a_snapshot(monkeypatch, device):
    """On the CPU with a stand-in for CUDA's allocator, and torch's own page maker."""
    switches = []
    if device == "cpu":
        monkeypatch.setattr(usage, "has_snapshots", lambda device: True)
        monkeypatch.setattr(
            torch.cuda.memory, "_record_memory_history_impl", lambda on, **_: switches.append(on)
        )
        monkeypatch.setattr(
            torch.cuda.memory, "_snapshot", lambda: {"segments": [], "device_traces": []}
        )

    @regkit.Hook.register
    class Greedy:
        def before_update(self, step):
            if step.number == 5:
                if device == "cpu":
                    raise torch.OutOfMemoryError("full")
                torch.empty(2**40, device=device)  # 4 TiB

    with pytest.raises(torch.OutOfMemoryError):
        train("profiler=memory", "hooks.greedy=true", out="out")
    run = regkit.Run("out")
    assert files(run, "*.html") == [
        f"{n}-attempt1-rank0.html" for n in ("out-of-memory", "snapshot")
    ]
    assert len(files(run, "*.pickle")) == 2
    assert switches == (["all", None] if device == "cpu" else [])
    assert (timeline(run)[-1]["step"], timeline(run)[-1]["event"]) == ("5", "out-of-memory")


def test_rates_leave_out_the_warm_up_and_evaluations(monkeypatch):
    """On a clock of its own, and with a stand-in for NVML's driver that draws 300 W."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(throughput, "time", clock)
    monkeypatch.setattr(nvml, "uuid_of", lambda device: "GPU-1")
    for name in ("nvmlInit", "nvmlShutdown", "nvmlDeviceGetHandleByUUID"):
        monkeypatch.setattr(pynvml, name, lambda *_: None)
    monkeypatch.setattr(
        pynvml, "nvmlDeviceGetTotalEnergyConsumption", lambda _: 5 + clock.now * 3e5
    )

    @regkit.Task.register
    class Slow:
        def step(self, model, batch):
            clock.now += 100 if not model.training or clock.now < 200 else 0.5
            return regkit.Output(model(batch[0]).square().mean(), weight=torch.tensor(40))

    run = train("task=slow", "profiler={_name_:throughput,flops:1e12,peak_tflops:8}")
    expected = {"samples_per_second": 16, "tokens_per_second": 80, "tflops": 2, "mfu": 0.25}
    for name, value in expected.items():
        assert set(column(run, f"throughput/{name}")) == {value}
    assert run.summary["throughput/gpu_joules"] == pytest.approx(300 * clock.now)


@pytest.mark.on_device
def test_attention_counts_and_the_optimizer_does_not(device):
    shape = "model={width:16,layers:1,heads:2}"
    common = [shape, "trainer={steps:3,eval_samples:2}", "~hooks.generate", "profiler=throughput"]
    others = ["optimizer=muon", "scheduler=constant", f"trainer.device={device}"]
    run = regkit.run("quickstart", [*common, *others])
    model, batch = run.load_model(), run.config["trainer"]["batch_size"]
    sizes = {"tokens": model.context, "width": 16, "vocab_size": model.head.out_features}
    estimate = regkit.debug.transformer_flops(batch=batch, backward=True, **sizes)
    scores_again = 2 * batch * model.context**2 * 16  # in the fused kernel's backward pass
    assert step_flops(run) == pytest.approx(estimate + scores_again)
    rates = [run.summary[f"throughput/{name}_per_second"] for name in ("tokens", "samples")]
    assert rates[0] / rates[1] == pytest.approx(model.context)


def test_a_peak_is_known_only_for_a_whole_gpu_in_half_precision():
    assert known_peak("NVIDIA H100 PCIe", "bf16") < known_peak("NVIDIA H100 80GB HBM3", "bf16")
    assert known_peak("NVIDIA A100-SXM4-40GB", "fp32") is None
    assert known_peak("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16") is None
    assert known_peak("NVIDIA RTX A1000", "bf16") is None


def test_the_custom_operator_trains_in_one_compiled_graph():
    torch.compiler.reset()
    run = regkit.run("custom_op", ["trainer={compile:aot_eager,steps:200}"])
    assert run.summary["val/loss"] < 0.05
    traced = torch._dynamo.explain(run.load_model())(torch.zeros(3, 1))
    assert traced.graph_count == 1 and "regkit_examples.snake" in traced.graphs[0].code
    torch.library.opcheck(
        torch.ops.regkit_examples.snake,
        (torch.randn(3, 2, requires_grad=True).T,),
        test_utils=("test_schema", "test_faketensor"),
    )
    points = torch.randn(4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(torch.ops.regkit_examples.snake, points)

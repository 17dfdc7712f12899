import os
from types import SimpleNamespace

import pynvml
import pytest
import torch
from support import add_parts, assert_same_weights, cli, column, train, train_by_cli, weights

import regkit
from regkit.components import nvml

pytestmark = pytest.mark.usefixtures("project")


def statistics_of(tensor):
    values = tensor.detach().double()
    found = {"l1": values.abs().sum(), "l2": values.norm(), "nonzero": values.count_nonzero()}
    for prefix, each in (("", values), ("abs_", values.abs())):
        found |= {prefix + name: getattr(each, name)() for name in ("min", "max", "mean")}
        found[prefix + "std"] = each.std(correction=0)
    return pytest.approx({name: float(value) for name, value in found.items()}, rel=1e-4, abs=1e-6)


def logged(run, prefix):
    return {n.removeprefix(prefix): v for n, v in run.summary.items() if n.startswith(prefix)}


def test_all_three_work_with_true_and_leave_the_result_alone():
    run = train(
        *(f"hooks.{name}=true" for name in ("tensor-stats", "sync-check", "gpu-idle-check"))
    )
    assert_same_weights(run, train())
    steps = [row["step"] for row in run.metrics if "gradients/head.bias/l2" in row]
    assert steps == list(range(3, 20, 3))
    log = run.log_file(0).read_text()
    assert "nothing to compare" in log and "nothing to check on cpu" in log


def test_tensor_stats_cover_all_micro_batches_and_ranks():
    add_parts("""
        @regkit.Hook.register
        class Witness:
            def around_step(self, step):
                self.seen = []
                note = lambda module, inputs, output: self.seen.append(output.detach())
                with step.model.body.register_forward_hook(note):
                    yield

            def before_update(self, step):
                seen = regkit.dist.gather_tensor(torch.cat(self.seen))
                if regkit.dist.is_main():
                    grad = step.model.head.weight.grad
                    regkit.debug.save_tensors({"out": seen, "grad": grad}, "seen")
    """)
    run = train_by_cli(
        "hooks.tensor-stats={parameters:head,gradients:'*.weight',activations:body}",
        "hooks.witness=true",
        "trainer={steps:6,eval_every:6,micro_batch_size:2}",
        "launcher.processes=2",
    )
    seen = regkit.debug.load_tensors("seen")
    assert logged(run, "activations/body/") == statistics_of(seen["out"])
    assert logged(run, "gradients/head.weight/") == statistics_of(seen["grad"])
    assert logged(run, "parameters/head.bias/") == statistics_of(weights(run)["head.bias"])
    assert not logged(run, "parameters/body") and not logged(run, "gradients/head.bias")


def test_tensor_stats_fetch_once_for_a_logged_step(monkeypatch):
    fetches = []
    for name in ("tolist", "item", "__float__", "cpu", "numpy"):
        real = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor, name, lambda *a, real=real, **k: fetches.append(1) or real(*a, **k)
        )
    train()
    without = len(fetches)
    train("hooks.tensor-stats={parameters:'*',gradients:'*',activations:'*',every:6}")
    assert len(fetches) - 2 * without == 3


def test_tensor_stats_see_into_a_compiled_model():
    hook = "hooks.tensor-stats={activations:head,stats:[l2]}"
    run = train(hook, "trainer.compile=eager")
    assert column(run, "activations/head/l2") == column(train(hook), "activations/head/l2")
    assert logged(run, "activations/").keys() == {"head/l2"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("activations:haed", "activations: 'haed' matches no module.*head"),
        ("gradients:tail", "gradients: 'tail' matches no parameter"),
        ("every:4", "multiple of trainer.log_every"),
        ("stats:[median]", "median"),
    ],
)
def test_tensor_stats_refuse_what_would_log_nothing(arguments, message):
    with pytest.raises(regkit.UserError, match=message):
        train(f"hooks.tensor-stats={{{arguments}}}")


DRIFT = """
    @regkit.Hook.register
    class Drift:
        def around_step(self, step):
            yield
            if step.number == 6 and regkit.dist.rank() == 0:
                step.model.head.bias.data[0] += 1e-6
"""


def test_sync_check_names_the_tensor_and_the_odd_rank():
    add_parts(DRIFT)
    hooks = ("hooks.sync-check.every=4", "hooks.drift=true", "model.norm=true")
    output = cli(
        "run", "exp.yaml", *hooks, "launcher.processes=3", "trainer.batch_size=12", expect=1
    )
    assert output.count("differ after step 8. They agreed after step 4.") == 1
    assert "head.bias: rank 0 differs from rank 1" in output and "body." not in output


def test_sync_check_can_warn_and_looks_before_the_export():
    add_parts(DRIFT)
    hooks = ("hooks.sync-check={action:warn,buffers:true}", "hooks.drift=true", "model.norm=true")
    output = cli("run", "exp.yaml", *hooks, "launcher.processes=2", "trainer.steps=7")
    first, last = output.split("differ after step 7")
    assert "body.1.running_mean" in first and "head.bias" not in first and "head.bias" in last


def test_gpu_idle_check_refuses_before_the_model_is_built(monkeypatch):
    """With stand-ins for the device's books and for NVML's driver."""
    gib = 2**30
    monkeypatch.setattr(torch.cpu, "mem_get_info", lambda _: (40 * gib, 80 * gib), raising=False)
    monkeypatch.setattr(torch.cpu, "memory_reserved", lambda _: 10 * gib, raising=False)
    monkeypatch.setattr(nvml, "uuid_of", lambda device: "GPU-1")
    for name in ("nvmlInit", "nvmlShutdown", "nvmlDeviceGetHandleByUUID"):
        monkeypatch.setattr(pynvml, name, lambda *_: None)
    users = [SimpleNamespace(pid=pid, usedGpuMemory=29 * gib) for pid in (os.getpid(), 7)]
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda _: users)
    with pytest.raises(regkit.UserError, match=r"30.0 of 80.0 GiB .*, by process 7 \(29.0 GiB\)\."):
        train("hooks.gpu-idle-check=true", "model.width=-1")
    assert train("hooks.gpu-idle-check.max_used_gib=31").status == "finished"

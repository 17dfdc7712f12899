"""`regkit check --build`."""

import gc
import gzip
import itertools
import json
import os
import re
import textwrap
from pathlib import Path

import pytest
import torch
import yaml
from support import add_parts, check, cli, spawn_script, train, write
from torch._subclasses.fake_tensor import FakeTensor

from regkit.registry.errors import UserError
from regkit.tools.build_check.check import check_build
from regkit.tools.build_check.report import report

pytestmark = pytest.mark.usefixtures("project")
MLP = ["model=mlp", "model.inputs=4", "model.hidden=[16]", "model.outputs=3"]
MLP_SIZE = 4 * 16 + 16 + 16 * 3 + 3


def with_model(forward="pass", init="pass", *overrides):
    """Checks a linear layer, with these lines before its call and after its making."""
    init, forward = (textwrap.indent(textwrap.dedent(text), " " * 8) for text in (init, forward))
    add_parts(
        "@regkit.Model.register\nclass Own(nn.Module):\n    def __init__(self):\n"
        f"        super().__init__()\n        self.layer = nn.Linear(4, 3)\n{init}\n"
        f"    def forward(self, x):\n{forward}\n        return self.layer(x)\n"
    )
    return check_build("exp.yaml", ["model=own", "trainer.device=cuda", *overrides])


def line_of(text):
    lines = Path("parts.py").read_text().splitlines()
    return f"parts.py:{next(n for n, line in enumerate(lines, 1) if text in line)}"


def test_the_command_prints_the_config_and_the_report_and_creates_nothing():
    before = set(os.listdir())
    output = cli("check", "exp.yaml", *MLP, "--build")
    assert yaml.safe_load(output) == check(*MLP)
    assert f"{MLP_SIZE} total" in output
    assert re.search(r"model.head +Linear +float32\[8, 16\] +float32\[8, 3\] +51", output)
    assert output.endswith("# The check passed.\n")
    assert set(os.listdir()) - {"__pycache__"} == before


def test_a_mismatch_names_the_module_and_the_batch():
    output = cli("check", "exp.yaml", *MLP, "model.inputs=5", "--build", expect=1)
    assert "model.layers.0, Linear(in_features=5, out_features=16" in output
    assert "was given float32[8, 4]" in output
    assert "A batch of data.train is (float32[8, 4], int64[8])" in output
    assert output.count("Traceback") == 1
    assert "mlp.py" in output
    assert "fake_tensor.py" not in output


def test_a_mismatch_in_the_validation_data_alone():
    add_parts("regkit.Dataset.register_value(lambda: [(torch.ones(6), 0)] * 2, 'wide')")
    with pytest.raises(RuntimeError, match=r"data.val is \(float32\[2, 6\]"):
        check_build("exp.yaml", [*MLP, "data.val=wide"])


def test_labels_and_tokens_that_the_model_has_no_room_for():
    with pytest.raises(UserError, match="label 2, and the model gives 2 classes"):
        check_build("exp.yaml", [*MLP, "model.outputs=2", "trainer.batch_size=48"])
    with pytest.raises(UserError, match="index 9, and the embedding has 7 rows"):
        with_model("self.table(torch.arange(5) + 5)", "self.table = nn.Embedding(7, 2)")


def test_the_figures_are_those_of_the_arithmetic():
    findings = check_build("exp.yaml", [*MLP, "trainer.micro_batch_size=2"])
    # The first layer's input needs no gradient, which saves one of its three products.
    assert findings.flops == 2 * 2 * (2 * 4 * 16 + 3 * 16 * 3)
    assert "4.35 kFLOP for a step of 8 samples" in report(findings)
    memory = findings.memory()
    assert memory["parameters"] == memory["gradients"] == 4 * MLP_SIZE
    assert memory["optimizer state"] == 8 * MLP_SIZE + 4 * 4  # and a counter for each tensor
    assert check_build("exp.yaml", [*MLP, "optimizer=sgd"]).memory()["optimizer state"] == 0


def test_activations_follow_the_micro_batch_the_precision_and_checkpointing():
    add_parts("""
        from torch.utils.checkpoint import checkpoint

        @regkit.Model.register
        class Deep(nn.Linear):
            def __init__(self, recompute: bool = False):
                super().__init__(4, 3)
                self.recompute = recompute

            def ten(self, x):
                for _ in range(10):
                    x = x.cuda().tanh()
                return x

            def forward(self, x):
                x = super().forward(x)[..., None].repeat(1, 1, 10_000)
                for _ in range(10):
                    if self.recompute:
                        x = checkpoint(self.ten, x, use_reentrant=False)
                    else:
                        x = self.ten(x)
                return x.mean(2)
    """)

    def tensors_kept(*overrides):
        return check_build("exp.yaml", ["model=deep", *overrides]).activations / (
            8 * 3 * 10_000 * 4
        )

    assert 100 <= tensors_kept() <= 104
    assert 25 <= tensors_kept("trainer.micro_batch_size=2") <= 26
    assert 50 <= tensors_kept("trainer.precision=bf16") <= 53
    assert 19 <= tensors_kept("model.recompute=true") <= 24


def peak_bytes(overrides, device):
    """The most that the tensors of a run take at once."""
    if device == "cuda":
        train(*overrides)  # cuBLAS allocates its workspaces once, and the estimate leaves them out
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        train(*overrides)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    run = train(*overrides, "profiler={_name_:torch,wait:0,warmup:0,memory:true}")
    (trace,) = run.dir.glob("profile/trace*")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    changes = sorted((e["ts"], e["args"]["Bytes"]) for e in events if e.get("name") == "[memory]")
    weights = sum(each.nbytes for each in run.load_model().parameters())  # older than the trace
    return weights + max(itertools.accumulate(size for _, size in changes))


@pytest.mark.on_device(fake=False)
def test_the_memory_estimate_is_near_what_a_run_allocates(device):
    """The second step's second micro-batch meets both optimizer state and gradients."""
    add_parts("regkit.Dataset.register_value(lambda: torch.ones(16, 65).long(), 'tokens')")
    gpt = ["model=gpt", "model={vocab_size:64,layers:2}", "task=causal-lm"]
    # A checkpoint's buffer is in host memory, which the estimate leaves out.
    sizes = "trainer={steps:2,batch_size:16,micro_batch_size:8,checkpoint_every:null}"
    overrides = [*gpt, "data.train=tokens", "~data.val", sizes]
    output = cli("check", "exp.yaml", *overrides, "--build")
    assert output.endswith("# The check passed.\n")
    estimate = float(re.search(r"total +([\d.]+) MiB", output)[1]) * 2**20
    assert estimate == pytest.approx(peak_bytes(overrides, device), rel=0.1)


def test_memory_is_per_device():
    whole = check_build("exp.yaml", [*MLP, "trainer.batch_size=2"]).memory()
    many = ["launcher=slurm", "launcher.gpus_per_node=4", "trainer.device=cuda"]
    assert check_build("exp.yaml", [*MLP, *many]).memory() == whole
    sharded = check_build("exp.yaml", [*MLP, *many, "trainer.strategy=fsdp"]).memory()
    assert sharded == {n: size if n == "activations" else size // 4 for n, size in whole.items()}


def test_gpu_code_passes_is_recorded_and_leaves_no_trace():
    owners = torch, torch.cuda, torch.utils, torch.nn.init, torch.autocast, FakeTensor
    with_model()  # which imports what it needs
    before = [dict(vars(owner)) for owner in owners]
    Path("parts.py").write_text(Path("parts.py").read_text().replace("Own", "Earlier"))
    add_parts("SCALE = torch.ones(4, device='cuda' if torch.cuda.is_available() else 'nowhere')")
    init = """
        assert torch.cuda.get_device_capability() >= (8, 0) and torch.cuda.get_device_name(0)
        assert torch.cuda.get_device_properties(0).total_memory == torch.cuda.mem_get_info()[1]
        torch.cuda.set_device(0)
        self.layer.cuda()
        self.twin = nn.Linear(4, 3).to("cuda:1", torch.bfloat16)
        assert self.twin.weight.dtype == torch.bfloat16
        self.draws = torch.Generator(device="cuda").manual_seed(1)
        assert isinstance(self.draws, torch.Generator)
        with torch.device("cuda"):
            self.norm = nn.LayerNorm(4)
    """
    forward = """
        assert x.is_cuda and x.device.type == "cuda"
        x = x.pin_memory().cuda(non_blocking=True) * SCALE
        x = x + torch.randn(4, device=x.device, generator=self.draws)
        x = self.norm(x.to(torch.device("cuda"))) + torch.tensor([1.0], device=0)
        with torch.autocast("cuda"), torch.cuda.stream(torch.cuda.Stream()):
            assert self.layer(x).dtype == torch.float16
        torch.cuda.synchronize()
    """
    findings = with_model(forward, init)
    assert findings.is_whole
    wanted = "SCALE =", "layer.cuda", "cuda:1", "Generator(device", "non_blocking", "synchronize"
    assert set(map(line_of, wanted)) <= set(map(str, findings.cuda_uses))
    assert f"{line_of('layer.cuda')}  " in report(findings)
    assert [dict(vars(owner)) for owner in owners] == before
    assert type(torch.ones(1)) is torch.Tensor
    assert not torch.overrides._get_current_function_mode_stack()


def test_what_constructors_commonly_do():
    init = """
        import copy
        rates = torch.linspace(0, 0.5, 3)
        assert rates.tolist() == [0, 0.25, 0.5] and rates[1].item() == rates.numpy()[1] == 0.25
        self.large = nn.Linear(2048, 2048)
        nn.init.trunc_normal_(self.large.weight)
        nn.init.orthogonal_(self.layer.weight)
        self.copy, self.tied = copy.deepcopy(self.large), nn.Linear(2048, 2048)
        self.tied.weight = self.large.weight
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8), 2, None, False)
        self.rnn, self.norm = nn.LSTM(4, 4), nn.BatchNorm1d(4, momentum=None)
        self.to(torch.float64).float()
        assert self.tied.weight is self.large.weight and self.copy.weight is not self.large.weight
    """
    findings = with_model("x = self.norm(self.rnn(self.encoder(x[None]))[0][0])", init)
    assert findings.is_whole, findings.unchecked
    assert not findings.guesses


def test_what_depends_on_the_data_alone_is_really_computed():
    forward = """
        keep = torch.arange(len(x)) % 2 == 0
        assert len(self.layer(x)[keep]) == len(keep.nonzero()) == keep.sum() == len(x) // 2
        assert x.abs().max() > 0
    """
    findings = with_model(forward)
    assert findings.is_whole
    assert not findings.guesses


def test_a_branch_on_the_weights_is_guessed_and_reported():
    forward = """
        total = torch.zeros(())
        total += self.layer(x).sum()
        assert torch.isfinite(total).all() and not torch.isnan(total).any()
        print(f"{total:.2f}", total.item())
        if total > 0:
            x = x[:, :2]
    """
    findings = with_model(forward)
    assert findings.is_whole
    assert f"the other branch at {line_of('if total > 0')}" in report(findings)


def test_a_guess_does_not_excuse_a_mismatch():
    with pytest.raises(RuntimeError, match=r"was given float32.8, 2"):
        with_model("x = x * 2 if self.layer(x).isnan().any() else x[:, :2]")


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        ("x[self.layer(x)[:, 0] > 0]  # here", "depends on values"),
        ("x = x[:, : int(self.layer(x).argmax())]  # here", "got a made-up value"),
        ("assert self.layer(x).std() > 0  # here", "got a made-up value"),
        ("while not self.layer.bias[0] > 0: pass  # here", "it loops on a value"),
        ("torch.cuda.ipc_collect()  # here", "needs a real GPU"),
    ],
)
def test_where_fake_tensors_cannot_go(forward, reason):
    findings = with_model(forward)
    text = report(findings)
    assert reason in text
    assert line_of("# here") in text
    assert "forward" not in "".join(findings.checked)
    assert text.endswith("The check is incomplete: see above.")
    assert findings.memory()["gradients"] == 4 * 15
    assert findings.memory()["activations"] is None


@pytest.mark.parametrize(
    ("name", "modules", "left_out"),
    [
        ("quickstart", ["model"], "hooks"),
        ("gan", ["model", "job.discriminator"], "what the job 'gan' does after its first step"),
        ("distill", ["model", "task.teacher"], "later batches"),
        ("custom_op", ["model"], "compilation"),
    ],
)
def test_shipped_experiments(name, modules, left_out):
    findings = check_build(name)
    assert findings.is_whole
    assert list(findings.modules) == modules
    assert left_out in report(findings).partition("Not checked")[2]
    parameters = [p for module in findings.modules.values() for p in module.parameters()]
    assert findings.memory()["parameters"] == sum(4 * p.numel() for p in parameters)
    assert findings.gradients == sum(4 * p.numel() for p in parameters if p.requires_grad)


def test_a_mismatch_in_a_job_of_ones_own_leaves_no_mode_behind():
    with pytest.raises(RuntimeError, match=r"job.discriminator.layers.0") as caught:
        check_build("gan", ["job.discriminator.inputs=3", "trainer.precision=bf16"])
    assert caught.traceback  # which keeps the job's generators alive
    assert not torch.is_autocast_enabled("cpu")
    assert not torch._C._len_torch_dispatch_stack()


def test_jobs_that_cannot_be_held_to_one_step_are_not_run():
    add_parts("""
        @regkit.Job.register
        def loopless(model):
            Path("ran").touch()

        @regkit.Job.register
        def writing(loop, run):
            (run.dir / "ran").touch()
    """)
    assert "takes no `loop`" in report(check_build("exp.yaml", ["job=loopless"]))
    assert "it uses run.dir" in report(
        check_build("exp.yaml", ["job=writing", "~model", "~task", "~optimizer", "~scheduler"])
    )
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "overrides",
    [
        "job=evaluate",
        "optimizer=lbfgs",
        "optimizer=muon",
        "optimizer=sgd optimizer.momentum=0.9",
        "hooks.ema=true",
    ],
)
def test_other_settings(overrides):
    findings = check_build("exp.yaml", [*MLP, *overrides.split()])
    assert findings.is_whole
    assert not findings.guesses
    assert "evaluation on val" in findings.checked


def test_xla_is_not_started(monkeypatch):
    write("installed/torch_xla.py", "raise SystemExit('the check has imported torch_xla')")
    monkeypatch.syspath_prepend("installed")
    assert check_build("exp.yaml", [*MLP, "trainer.device=xla"]).is_whole


def test_a_part_that_reads_weights_itself():
    run = train(*MLP, "trainer.steps=1", out="earlier")
    torch.save(run.load_model().state_dict(), "earlier.pt")
    init = """
        self.earlier = regkit.Run("earlier").load_model()
        self.earlier.load_state_dict(torch.load("earlier.pt", map_location="cuda"))
    """
    findings = with_model("self.earlier(x)", init)
    assert findings.is_whole, findings.unchecked


def test_pretrained_weights_are_not_fetched():
    source = "init.source=http://127.0.0.1:1/weights.safetensors"
    findings = check_build("exp.yaml", [*MLP, "init=pretrained", source])
    assert findings.is_whole
    assert "the weights to be loaded" in report(findings)


def test_seven_billion_parameters_with_lora_take_under_two_gigabytes():
    pytest.importorskip("peft")
    write("llama/config.json", '{"model_type": "llama"}')  # the defaults are Llama 2's 7B
    add_parts("regkit.Dataset.register_value(lambda: torch.ones(8, 2048).long(), 'tokens')")
    script = """
        import resource
        from regkit.tools.build_check.check import check_build
        from regkit.tools.build_check.report import report

        model = ["model=hf", "model.auto=causal-lm", "model.source=./llama", "init=lora"]
        data = ["data.train=tokens", "~data.val", "task=causal-lm"]
        print(report(check_build("exp.yaml", model + data)))
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    output = spawn_script(write("measure.py", script)).finish()
    assert "6,742,609,920 total  4,194,304 trainable" in output
    assert "The check passed." in output
    assert int(output.split()[-1]) * (1024 if os.uname().sysname == "Linux" else 1) < 2e9

"""Deterministic kernels by default, and float32 that is float32."""

import json
import os
import pickle
import warnings
from pathlib import Path

import pytest
import torch
from support import add_parts, assert_same_run, train, train_by_cli
from torch.nn import functional

import regkit
from regkit.components.tasks import Classification
from regkit.runtime import kernels
from regkit.runtime.torch_private.dispatch import TorchDispatchMode
from regkit.runtime.torch_private.optim import scale_each

pytestmark = pytest.mark.usefixtures("project")
aten = torch.ops.aten


def settings():
    return {
        "mode": torch.get_deterministic_debug_mode(),
        "flash": os.environ.get("FLASH_ATTENTION_DETERMINISTIC"),
        "benchmark": torch.backends.cudnn.benchmark,
        "tf32": [torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32],
    }


def settings_in_a_run(*overrides):
    seen = []

    @regkit.Hook.register
    class Look:
        def before_update(self, step):
            seen.append(settings())

    before = settings(), warnings.showwarning, warnings.simplefilter
    train("hooks.look=true", "trainer.steps=1", *overrides)
    assert (settings(), warnings.showwarning, warnings.simplefilter) == before
    return seen[0]


def test_the_default_is_deterministic_and_true_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert settings_in_a_run() == {"mode": 1, "flash": "1", "benchmark": False, "tf32": [0, 0]}
    traded = settings_in_a_run("trainer={deterministic:false,matmul_precision:high}")
    assert traded == {"mode": 0, "flash": None, "benchmark": True, "tf32": [1, 1]}
    assert settings_in_a_run("trainer.matmul_precision=highest")["tf32"] == [0, 0]


def test_the_key_wins_over_torchs_setting_for_all_back_ends(monkeypatch, request):
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.fp32_precision
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", before))
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    matmul.fp32_precision = "tf32"
    with kernels.float32_precision("highest", torch.device("cpu")):
        assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "ieee")
        with kernels.float32_precision("high", torch.device("cpu")):
            assert cudnn.allow_tf32


def test_a_run_within_a_run_does_not_wrap_the_kernels_again():
    gpu = torch.device("cuda")
    outer, inner = (kernels.deterministic(gpu, is_strict=False) for _ in range(2))
    with warnings.catch_warnings(action="error"), outer, inner:
        assert torch.are_deterministic_algorithms_enabled()


def test_torchmetrics_counts_without_a_table_of_samples_by_classes():
    metrics = pytest.importorskip("torchmetrics.functional.classification")
    guesses, labels = torch.randint(50, (2, 64))
    expected = metrics.multiclass_confusion_matrix(guesses, labels, 50)
    with kernels.deterministic(torch.device("cpu"), is_strict=True), Operators() as operators:
        assert metrics.multiclass_confusion_matrix(guesses, labels, 50).equal(expected)
    assert "bincount.default" in operators.names and "repeat.default" not in operators.names


def test_gradients_in_half_precision_are_scaled_by_the_whole_factor():
    gradient = torch.randn(1000).bfloat16()
    expected = gradient * (1 / 3)
    scale_each([gradient], 1 / 3)
    assert gradient.equal(expected)


def test_what_the_users_code_has_asked_of_torch_stays():
    torch.set_float32_matmul_precision("high")
    torch.set_deterministic_debug_mode("error")
    try:
        seen = settings_in_a_run()
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.set_deterministic_debug_mode("default")
    assert (seen["mode"], seen["tf32"]) == (2, [1, 1])


UNPOOLS = """
    import logging, warnings

    @regkit.Model.register
    class Unpools(TinyNet):
        def __init__(self, classes: int):
            super().__init__(classes)
            warnings.simplefilter("ignore")
            logging.captureWarnings(True)

        def forward(self, inputs):
            pooled = torch.nn.functional.max_pool1d(inputs[:, None], 1, return_indices=True)
            return super().forward(torch.nn.functional.max_unpool1d(*pooled, 1)[:, 0])
"""


@pytest.mark.parametrize("processes", [1, 2])
def test_an_operator_without_a_deterministic_kernel_trains_and_is_named_once(processes):
    """This one has none on the CPU either."""
    add_parts(UNPOOLS)
    model = "model={_name_:unpools,classes:3}"
    run = train_by_cli(model, f"launcher.processes={processes}")
    (name,) = json.loads((run.dir / "run.json").read_text())["nondeterministic"]
    logs = "".join(file.read_text() for file in (run.dir / "logs").glob("rank*"))
    assert run.status == "finished" and name.startswith("max_unpooling2d")
    assert logs.count(name) == logs.count("may differ in its last bits") == 1


def test_exact_does_not_go_on_with_such_an_operator():
    add_parts(UNPOOLS)
    keys = "model={_name_:unpools,classes:3}", "trainer={exact:true,micro_batch_size:4}"
    run = train_by_cli(*keys, expect=1)
    assert "does not have a deterministic" in run.read_record()["attempts"][0]["ended"]["message"]


def test_other_warnings_are_still_shown_and_an_ordinary_run_records_nothing():
    @regkit.Hook.register
    class Warns:
        def before_update(self, step):
            pickle.dumps(warnings.simplefilter)  # as a pool's initializer is
            warnings.simplefilter("error")
            warnings.filters.pop(0)
            warnings.warn("mine", stacklevel=1)

    with pytest.warns(UserWarning, match="mine"):
        run = train("hooks.warns=true")
    assert "nondeterministic" not in run.read_record()


@pytest.mark.parametrize("compiled", [False, True])
def test_the_backward_pass_of_a_gpus_attention_runs_in_the_strict_mode(compiled):
    """The operator is CUDA's own, with kernels that note what the real ones read."""
    modes, states = [], [torch.zeros((), dtype=torch.long)] * 2

    def forward(query, key, value, *_, **__):
        return value * 2, query.new_zeros(1, 1, 32), *(each.clone() for each in states)

    def backward(gradient, query, key, value, bias, *_, **__):
        modes.append(torch.get_deterministic_debug_mode())
        return torch.zeros_like(query), torch.zeros_like(key), gradient * 2, bias

    def attend(x):
        return aten._scaled_dot_product_efficient_attention(x, x, x, None, True)[0].sum()

    inputs = torch.ones(1, 1, 4, 8, requires_grad=True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
        library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
        with kernels.deterministic(torch.device("cuda"), is_strict=False):
            (torch.compile(attend, backend="aot_eager") if compiled else attend)(inputs).backward()
            assert torch.get_deterministic_debug_mode() == 1
            assert not torch.backends.cuda.cudnn_sdp_enabled()
        attend(inputs).backward()
    assert modes == [2, 0] and inputs.grad.unique().tolist() == [4]


@pytest.mark.on_device
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_attention_over_long_rows_repeats_by_default(device, precision):
    Path("text.txt").write_text("".join(map(chr, range(33, 98))) * 200)
    model = f"model={{layers:1,heads:2,width:32,context:{1024 if device == 'cuda' else 16}}}"
    trainer = f"trainer={{steps:3,batch_size:2,device:{device},precision:{precision}}}"
    keys = "vars.path=text.txt", "~hooks.generate", "data.val=null", "scheduler=null"
    first, second = (regkit.run("shakespeare_char", [*keys, model, trainer]) for _ in range(2))
    assert_same_run(first, second)
    assert "nondeterministic" not in first.read_record()


class Operators(TorchDispatchMode):
    def __init__(self):
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("weights", [None, [1.0, 2.0, 0.5]])
def test_labels_for_each_position_avoid_the_kernel_that_is_not_deterministic(weights):
    logits, labels = torch.randn(2, 3, 4, 5), torch.randint(3, (2, 4, 5))
    labels[0, 1] = -100
    task = Classification(label_smoothing=0.1, class_weights=weights)
    with Operators() as operators:
        loss = task.step(torch.nn.Identity(), [logits, labels]).loss
    expected = functional.cross_entropy(logits, labels, task.class_weights, label_smoothing=0.1)
    torch.testing.assert_close(loss, expected)
    assert "nll_loss_forward.default" in operators.names
    assert "nll_loss2d_forward.default" not in operators.names
    with pytest.raises(RuntimeError, match="size"):
        task.step(torch.nn.Identity(), [logits, labels.mT])

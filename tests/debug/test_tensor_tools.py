import mmap
import sys
import traceback
import types
from collections import namedtuple
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import add_parts, call, train_by_cli
from torch import nn

import regkit
from regkit import debug


def test_importing_it_needs_no_torch():
    script = (
        "import sys, regkit; regkit.debug.linear_flops(1, 2, 3); regkit.debug.named('a', print); "
        "regkit.debug.guarded; assert 'torch' not in sys.modules"
    )
    call([sys.executable, "-c", script])
    assert all(callable(getattr(debug, name)) for name in debug.__all__)


def test_a_fingerprint_depends_on_bytes_dtype_and_shape_alone():
    zeros = torch.zeros(2, 3)
    different = [zeros, -zeros, zeros.int(), zeros.view(3, 2), zeros.bfloat16(), zeros.half()]
    different += [zeros.numpy(), zeros.int().numpy(), torch.zeros(0), torch.tensor(0.0)]
    assert len(set(map(debug.fingerprint, different))) == len(different)
    grid = torch.arange(6.0).view(2, 3)
    for view in (grid.T, grid[1:, 1], grid[1]):
        assert debug.fingerprint(view) == debug.fingerprint(torch.tensor(view.tolist()))


def test_a_module_has_the_fingerprint_of_its_saved_weights():
    model = nn.Linear(2, 2)
    save_file(model.state_dict(), "weights")
    assert debug.fingerprint(model) == debug.fingerprint(load_file("weights"))
    model.bias.data[0] += 1e-6
    assert debug.fingerprint(model) != debug.fingerprint(load_file("weights"))


def test_diff_says_how_each_entry_differs():
    ones, nan = torch.ones(2, 2), torch.tensor([torch.nan])
    first = {"same": nan, "shape": ones, "dtype": ones, "value": ones, "gone": 1}
    second = {"same": nan, "shape": ones[0], "dtype": ones.bfloat16(), "new": 1}
    second["value"] = torch.tensor([[1, 1], [1.5, 1]])
    assert debug.diff(first, second) == {
        "shape": "shape [2, 2] against [2]",
        "dtype": "torch.float32 against torch.bfloat16",
        "value": "1 of 4 values differ, first at [1, 0], by up to 0.5",
        "gone": "only in the first",
        "new": "only in the second",
    }
    assert not debug.diff(ones, second["value"], atol=0.5)
    assert debug.diff(torch.tensor(2**60), torch.tensor(2**60 + 1))
    assert debug.diff(2**60, 2**60 + 1)
    assert debug.diff(ones, ones.numpy()) == {"": "Tensor against ndarray"}
    assert debug.diff(nn.Linear(2, 2), nn.Linear(2, 2)).keys() == {"weight", "bias"}


def test_assert_same_names_the_path():
    pair = namedtuple("pair", "left right")

    def nest(value):
        return {"a": [0, pair("x", regkit.Output(numpy.array([value]), float("nan")))]}

    debug.assert_same(nest(1.0), nest(1.0))
    with pytest.raises(AssertionError, match=r"a\[1\]\.right\.loss: 1 of 1 values"):
        debug.assert_same(nest(1.0), nest(2.0))


def test_tensor_bytes_counts_shared_storage_once():
    big = torch.zeros(100)
    nest = {"views": [big[:1], big.view(10, 10), big.numpy()[5:]], "own": numpy.zeros(3)[:1]}
    nest["cycle"] = nest
    assert debug.tensor_bytes(nest) == 400 + 24
    assert debug.tensor_bytes([torch.eye(4).to_sparse(), torch.zeros(9, device="meta")]) == 80
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    assert debug.tensor_bytes(model) == 64
    model(torch.ones(4)).sum().backward()
    assert debug.tensor_bytes(model) == 128


def test_memory_report_sees_what_clear_caches_frees(capsys):
    with debug.memory_report("filling") as growth:
        pages = mmap.mmap(-1, 2**26, mmap.MAP_PRIVATE)  # malloc could reuse resident ones
        cycle = [torch.frombuffer(pages, dtype=torch.uint8).fill_(1)]
        del pages
        cycle.append(cycle)
    assert growth["host_rss"] > 48 * 2**20
    assert "filling, in MiB" in capsys.readouterr().err
    with debug.memory_report() as growth:
        del cycle
        debug.clear_caches()
    assert growth["host_rss"] < -48 * 2**20


def test_tensor_files_keep_types_and_need_no_pickle():
    half = torch.randn(2, 3).bfloat16()
    values = {"half": half, "tied": half.T, "#1": half[0], "array": numpy.arange(3, dtype="u2")}
    values["nest"] = {3: (torch.tensor(1j), "text", None)}
    debug.save_tensors(values, "new/values.safetensors")
    debug.assert_same(debug.load_tensors("new/values.safetensors"), values)
    assert torch.equal(load_file("new/values.safetensors")["half"], half)
    save_file({"plain": half}, "plain")
    debug.assert_same(debug.load_tensors("plain"), {"plain": half})
    with pytest.raises(regkit.UserError, match=r"values\.a\.0 is a object\. save_tensors takes"):
        debug.save_tensors({"a": [object()]}, "bad")
    torch.save(values, "pickled")
    with pytest.raises(regkit.UserError, match="cannot be read"):
        debug.load_tensors("pickled")


def test_guarded_carries_on_or_raises(caplog):
    @debug.guarded
    def invert(number):
        return 1 / number

    assert [invert(0), invert(2), invert(0)] == [None, 0.5, None]
    assert caplog.text.count("invert failed") == 2
    with pytest.raises(KeyError), debug.guarded(reraise=True):
        raise KeyError
    with pytest.raises(KeyboardInterrupt), debug.guarded():
        raise KeyboardInterrupt
    assert not list(Path().iterdir())


def test_guarded_writes_a_file_for_each_rank_and_failure(project):
    add_parts("""
        @regkit.Hook.register
        class Plot:
            @regkit.debug.guarded("../my plot")
            def before_update(self, step):
                raise OSError(f"no display at {step.number} on {regkit.dist.rank()}")
    """)
    run = train_by_cli("hooks.plot=true", "trainer.steps=3", "launcher.processes=2")
    assert len(list((run.dir / "errors").iterdir())) == 6
    text = (run.dir / "errors/_my_plot-rank1-2.txt").read_text()
    assert "in before_update" in text and "no display at 2 on 1" in text


def test_named_shows_in_a_traceback():
    assert debug.named("parse", int)("11", base=2) == 3
    with pytest.raises(ValueError) as caught:
        debug.named("shard 3", int)("x")
    assert traceback.extract_tb(caught.tb)[-1].name == "shard 3"


def test_find_modules_takes_classes_and_names():
    model = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Sequential(nn.Linear(1, 1), nn.ReLU()))
    assert debug.find_modules(model, nn.Linear) == {"1.0": model[1][0]}
    assert list(debug.find_modules(model, nn.ReLU, "Conv*")) == ["0", "1.1"]
    with pytest.raises(TypeError, match="classes or their names"):
        debug.find_modules(model, nn.ReLU())


def test_compare_speed_leaves_out_the_warm_up_and_checks_results(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(
        "regkit.debug.comparing.time", type("", (), {"perf_counter": lambda: clock[0]})
    )

    def costing(*seconds):
        left = list(seconds)

        def function(tensor):
            clock[0] += left.pop(0)
            return tensor * 2

        return function

    slow, fast = costing(99, 99, 99, 6), costing(99, 99, 99, 2)
    speeds = debug.compare_speed(slow, fast, torch.ones(2), warmup=2, repeats=1)
    assert (*speeds, speeds.speedup) == (6, 2, 3)
    buffer = torch.zeros(2)
    with pytest.raises(AssertionError, match="2 of 2 values differ"):
        debug.compare_speed(lambda: buffer.fill_(1), lambda: buffer.fill_(2))


def test_a_fingerprint_follows_a_link_to_a_parent_once():
    def tree(leaf):
        root = types.SimpleNamespace(kind=dict)
        root.child = types.SimpleNamespace(parent=root, leaf=leaf)
        return root

    assert regkit.debug.fingerprint(tree(1)) == regkit.debug.fingerprint(tree(1))
    assert regkit.debug.fingerprint(tree(1)) != regkit.debug.fingerprint(tree(2))

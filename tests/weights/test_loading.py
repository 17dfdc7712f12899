import argparse
import copy
import functools
import hashlib
import http.server
import json
import os
import shutil
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import assert_same_run, assert_same_weights, mistakes, resume, train, weights
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import regkit
from regkit.weights import freeze, load_pretrained, no_init
from regkit.weights.lazy_init import init_unless_loaded


class Net(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64))
        self.head = nn.Linear(64, classes)


class Draws(TorchDispatchMode):
    """Counts the random numbers that are really drawn."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.uniform_, torch.ops.aten.normal_):
            self.count += args[0].numel()
        return func(*args, **(kwargs or {}))


def test_no_init_draws_nothing_and_restores_torch_after_an_error():
    before = dict(vars(nn.init))
    with Draws() as draws, pytest.raises(ZeroDivisionError), no_init():
        nn.init.trunc_normal_(nn.Linear(64, 64, bias=False).weight)
        nn.Embedding(64, 64, padding_idx=0)
        raise ZeroDivisionError
    assert draws.count == 0
    assert vars(nn.init) == before
    assert nn.Linear(64, 64).weight.std().item() == pytest.approx(0.072, abs=0.01)


def test_a_constructor_that_seeds_gets_the_draws_that_it_expects():
    def build():
        torch.manual_seed(0)
        return nn.Linear(64, 64).weight, torch.randn(4)

    with init_unless_loaded():
        nn.Linear(64, 64)
        postponed = build()
    torch.testing.assert_close(postponed, build(), rtol=0, atol=0)


def test_what_is_read_or_not_loaded_gets_its_usual_init():
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    try:
        with init_unless_loaded():
            scaled, cut = nn.Linear(64, 64), nn.Linear(64, 64)
            scaled.weight.data.mul_(10)
            nn.init.trunc_normal_(cut.weight, std=0.02, a=-0.03, b=0.03)
            padded = nn.Embedding(64, 64, padding_idx=1)
            normed = nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))
            twin = copy.deepcopy(original := nn.Linear(64, 64))
            seen = nn.Linear(64, 64).weight.detach().numpy().copy()
            half = nn.Linear(64, 64)
            half.weight.data[:32].copy_(torch.ones(32, 64))
    finally:
        torch.use_deterministic_algorithms(False)
    assert scaled.weight.std().item() == pytest.approx(0.72, abs=0.1)
    assert 0.029 < cut.weight.abs().max() <= 0.03
    assert (padded.weight[1] == 0).all() and padded.weight.std().item() == pytest.approx(1, abs=0.1)
    assert torch.equal(twin.weight, original.weight)
    for usual in (normed.weight, twin.weight, torch.tensor(seen), half.weight[32:]):
        assert usual.std().item() == pytest.approx(0.072, abs=0.01)
    assert (half.weight[:32] == 1).all()


class AttributeDict(dict):
    pass


class Hostile:
    def __reduce__(self):
        return shutil.copy, ("w", "ran")


def save_sharded(state):
    os.mkdir("w")
    shards = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(state)}
    for shard in set(shards.values()):
        save_file({n: t for n, t in state.items() if shards[n] == shard}, f"w/{shard}")
    Path("w/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


FORMS = {
    "safetensors": (lambda state: save_file(state, "w"), {}),
    "sharded": (save_sharded, {}),
    "old-format": (lambda state: torch.save(state, "w", _use_new_zipfile_serialization=False), {}),
    "ddp-compiled": (
        lambda state: torch.save({"model": prefixed("_orig_mod.module.", state)}, "w"),
        {},
    ),
    "lightning": (
        lambda state: torch.save(
            {
                "state_dict": prefixed("net.", state),
                "hyper_parameters": AttributeDict(args=argparse.Namespace(lr=1), x=Hostile()),
            },
            "w",
        ),
        {"strip_prefix": "net"},
    ),
    "old-lightning": (
        lambda state: torch.save(
            {"state_dict": state, "hparams": argparse.Namespace(lr=1, x=Hostile())},
            "w",
            _use_new_zipfile_serialization=False,
        ),
        {},
    ),
    "key": (lambda state: torch.save({"a": {"ema": state}}, "w"), {"key": "a.ema"}),
    "renamed": (
        lambda state: save_file(
            {
                n.replace("body.1.weight", "body.1.gamma").replace("body", "old.he"): t
                for n, t in state.items()
            },
            "w",
        ),
        {"rename": {"old.he": "body", "he": "never"}},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_file(form):
    state, (save, options) = Net().state_dict(), FORMS[form]
    save(state)
    with Draws() as draws, init_unless_loaded():
        report = load_pretrained(model := Net(), "w", **options)
    assert report.is_complete
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert draws.count < 64 * 64
    assert not Path("ran").exists()


def test_the_report_and_the_refusals():
    state = Net().state_dict()
    save_file(
        {n: t for n, t in state.items() if n != "body.0.bias"} | {"extra": torch.ones(1)}, "w"
    )
    report = load_pretrained(Net(5), "w", ignore=["body.1", "head.bias"])
    assert (report.loaded, report.missing, report.unexpected) == (
        ["body.0.weight"],
        ["body.0.bias"],
        ["extra"],
    )
    assert report.mis_shaped == ["head.weight ([3, 64] there, [5, 64] here)"]
    assert load_pretrained(Net(), "w", only="head").loaded == ["head.bias", "head.weight"]
    save_file(prefixed("net.", state), "prefixed")
    Path("text").write_text("version https://git-lfs.github.com/spec/v1")
    torch.save({"ema": state}, "nested")
    for model, source, options, words in [
        (Net(), "prefixed", {}, "Nothing in .* fits(?s:.*)strip_prefix: net"),
        (nn.ModuleDict({"net": Net()}), "w", {}, "rename: {'': net}"),
        (Net(), "w", {"ignore": "haed"}, "matches no name"),
        (Net(), "w", {"sha256": "0" * 64}, "checksum"),
        (Net(), "text", {}, "cannot be read as weights"),
        (Net(), "nested", {}, "Set key to one of: ema"),
    ]:
        with pytest.raises(regkit.UserError, match=words):
            load_pretrained(model, source, **options)


def test_a_url_is_fetched_once_and_checked():
    save_file(Net().state_dict(), "w.safetensors")
    digest = hashlib.sha256(Path("w.safetensors").read_bytes()).hexdigest()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=".")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/w.safetensors?download=1"
        with pytest.raises(regkit.UserError, match="checksum"):
            load_pretrained(Net(), url, sha256="0" * 64)
        assert not list(Path("cache").rglob("*.safetensors"))
        assert load_pretrained(Net(), url, sha256=digest).is_complete
        server.shutdown()
    assert load_pretrained(Net(), url).is_complete


def test_freeze_with_exceptions():
    frozen = freeze(Net(), exceptions=[{"type": "LayerNorm"}, {"match": "head"}])
    assert frozen == ["body.0.weight", "body.0.bias"]


@pytest.mark.usefixtures("project")
def test_load_then_freeze_in_a_run_whose_source_is_later_gone():
    base = train("model.norm=true", out="base")
    before = weights(base)
    assert_same_weights(
        base,
        train(
            "model.norm=true",
            "trainer.steps=0",
            "init={_name_:pretrained,source:base/checkpoints/step-00000020}",
        ),
    )
    settings = (
        "model.norm=true",
        "seed=1",
        "init=[{_name_:pretrained,source:base},{_name_:freeze,match:body}]",
    )
    unbroken, stopped = train(*settings), train(*settings, "hooks.fault.at={9:SIGTERM}")
    changed = [
        name for name, tensor in weights(unbroken).items() if not torch.equal(tensor, before[name])
    ]
    assert sorted(changed) == ["head.bias", "head.weight"]
    state = regkit.debug.load_tensors(unbroken.dir / "checkpoints/step-00000020/state.safetensors")
    assert len(state["parts"]["optimizer"]["state"]) == 2
    os.rename("base", "gone")
    assert_same_run(resume(stopped), unbroken)
    assert torch.equal(unbroken.load_model().head.bias, weights(unbroken)["head.bias"])
    assert "There is no" in mistakes("init={_name_:pretrained,source:gone/modle.pt}")["init.source"]

import math

import pytest
import torch
from support import add_parts, train, weights
from torch import nn

import regkit
from regkit.tools.build_check.check import check_build

load = regkit.InitScheme.load


@pytest.mark.parametrize(
    ("name", "arguments", "std", "bound"),
    [
        ("uniform", {"low": -1, "high": 1}, 3**-0.5, 1),
        ("normal", {"std": 0.5}, 0.5, math.inf),
        ("truncated-normal", {"std": 0.1}, 0.088, 0.2),
        ("xavier-uniform", {}, (2 / 500) ** 0.5, (6 / 500) ** 0.5),
        ("xavier-normal", {"gain": 2}, 2 * (2 / 500) ** 0.5, math.inf),
        ("kaiming-uniform", {}, (2 / 200) ** 0.5, (6 / 200) ** 0.5),
        ("kaiming-normal", {"mode": "fan_out"}, (2 / 300) ** 0.5, math.inf),
        ("orthogonal", {}, 300**-0.5, 1),
    ],
)
def test_distributions(name, arguments, std, bound):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(200, 300), nn.LayerNorm(300))
    load(name, **arguments).apply(model)
    weight = model[0].weight.detach()
    assert float(weight.std()) == pytest.approx(std, rel=0.02)
    assert weight.abs().max() <= bound * 1.0001
    assert (weight.abs().max() > 3 * std) == (bound == math.inf or name == "orthogonal")
    assert not model[0].bias.any() and model[1].weight.eq(1).all()


def test_gpt2_scales_the_residual_projections_and_keeps_ties():
    model = regkit.Model.load("gpt", vocab_size=50, layers=8, width=64)
    load("gpt2", std=0.1).apply(model)
    block = model.blocks[3]
    stds = [
        float(m.weight.detach().std())
        for m in (block.up_proj, block.down_proj, block.attention.out_proj)
    ]
    assert stds == pytest.approx([0.1, 0.025, 0.025], rel=0.05)
    assert model.head.weight is model.tokens.weight
    with pytest.raises(regkit.UserError, match="Set residual"):
        load("gpt2").apply(nn.Linear(2, 2))


def rules(*entries):
    return ["trainer.steps=0", f"init={{_name_:rules,rules:[{','.join(entries)}]}}"]


def test_rules_apply_in_order_and_are_logged(project):
    run = train(
        *rules(
            "{type:Linear,scheme:{_name_:constant,value:1}}",
            "{match:head,scheme:{_name_:constant,value:2}}",
            "{match:'*.bias',type:Linear,scheme:{_name_:constant,value:3}}",
        )
    )
    assert {name: value.unique().tolist() for name, value in weights(run).items()} == {
        "body.0.weight": [1],
        "body.0.bias": [3],
        "body.1.weight": [1],
        "body.1.bias": [0],
        "head.weight": [2],
        "head.bias": [3],
    }
    assert "rule 2 (match=head): Constant set head.weight, head.bias" in run.log_file(0).read_text()


def test_a_rule_finds_a_tied_weight_under_either_name():
    from regkit.components.init_schemes import Rule

    model = regkit.Model.load("gpt", vocab_size=5, layers=1, width=8)
    Rule(load("constant", value=4), match="head").apply(model)
    assert model.head.weight is model.tokens.weight and model.tokens.weight.eq(4).all()


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (
            "{match:haed.weight,scheme:normal}",
            "rule 1 .* matches no parameter. Did you mean 'head.weight'",
        ),
        ("{type:Conv2d,scheme:normal}", "type 'Conv2d' matches no module"),
        ("{match:head.bias,scheme:orthogonal}", r"cannot fill head.bias, of shape \[3\]"),
    ],
)
def test_a_rule_that_cannot_apply_is_an_error(project, rule, words):
    with pytest.raises(regkit.UserError, match=words):
        train(*rules(rule))


def test_schemes_may_replace_and_freeze(project):
    add_parts(
        """
        @regkit.InitScheme.register
        class Wrap:
            def apply(self, model):
                return nn.Sequential(model.requires_grad_(False), nn.Linear(3, 3))
        """
    )
    run = train("init=[constant,wrap]")
    assert not run.load_model()[0].head.weight.any()
    counts = [run.summary[f"parameters/{name}"] for name in ("total", "trainable", "frozen")]
    assert counts == [95, 12, 83]
    assert "head.1.weight" in weights(train(*rules("{match:head,scheme:wrap}")))


class ChannelGain(nn.Module):
    """A norm layer that its name does not give away."""

    def __init__(self):
        super().__init__()
        self.g, self.b = nn.Parameter(torch.ones(1, 4, 1, 1)), nn.Parameter(torch.zeros(1, 4, 1, 1))


class PreNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.out_proj = nn.Linear(4, 1)


def bag():
    parts = {
        "embed": nn.Embedding(10, 4, padding_idx=-1),
        "bags": nn.EmbeddingBag(10, 4, padding_idx=2),
        "head": nn.Linear(4, 10),
        "wrapped": PreNorm(),
        "fixed": nn.Embedding.from_pretrained(torch.rand(3, 4)),
        "layer": nn.LayerNorm([2, 2]),
        "rms": nn.RMSNorm([2, 2]),
        "gain": ChannelGain(),
    }
    parts["head"].weight = parts["embed"].weight
    return nn.ModuleDict(parts)


def changed_by(scheme):
    model = bag()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    scheme.apply(model)
    assert not model.embed.weight[9].any() and not model.bags.weight[2].any()
    after = model.state_dict()
    return {name.split(".")[0] for name in before if not before[name].equal(after[name])}


@pytest.mark.parametrize("name", ["xavier-uniform", "orthogonal", "normal", "gpt2"])
def test_a_fill_keeps_padding_rows_frozen_vectors_and_norms(name):
    assert changed_by(load(name)) == {"embed", "bags", "head", "wrapped"}


@pytest.mark.parametrize(
    ("selection", "changed"),
    [
        ({"match": "*"}, {"embed", "bags", "head", "wrapped"}),
        ({"type": "Embedding"}, {"embed", "head"}),
        ({"match": ["fixed", "bags"]}, {"fixed", "bags"}),
        ({"match": "fix*"}, {"fixed"}),
        ({"type": "LayerNorm"}, {"layer"}),
        ({"match": "head.weight"}, {"embed", "head"}),
    ],
)
def test_a_rule_fills_frozen_vectors_and_norms_only_if_it_names_them(selection, changed):
    from regkit.components.init_schemes import Rule

    assert changed_by(Rule(load("normal"), **selection)) == changed


def test_check_build_reads_no_values_to_find_norms(project):
    add_parts(
        """
        @regkit.Model.register
        class Gained(nn.Module):
            def __init__(self):
                super().__init__()
                self.gain, self.head = nn.Parameter(torch.ones(1, 4)), nn.Linear(4, 3)
            def forward(self, x):
                return self.head(x * self.gain)
        """
    )
    keys = "model=gained", "init=normal"
    findings = check_build("exp.yaml", keys)
    assert findings.is_whole and not findings.guesses
    assert weights(train(*keys, "trainer.steps=0"))["gain"].eq(1).all()


def test_a_norm_stays_where_the_only_matrix_is_frozen():
    model = nn.Sequential(nn.Embedding.from_pretrained(torch.rand(3, 4)), nn.LayerNorm(4))
    before = model[0].weight.clone()
    load("normal").apply(model)
    assert model[0].weight.equal(before) and model[1].weight.eq(1).all()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize("dim", [0, 1, None])
def test_a_weight_under_weight_norm_gets_the_fill(wrap, dim):
    model = nn.Sequential(wrap(nn.Linear(200, 300), dim=dim))
    load("normal", std=0.5).apply(model)
    assert not model(torch.zeros(200)).any()
    assert model(torch.eye(200)).std().item() == pytest.approx(0.5, rel=0.02)

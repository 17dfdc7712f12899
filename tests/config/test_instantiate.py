"""`_args_`, `_recursive_` and `_convert_`, held to `hydra.utils.instantiate`."""

import functools
import sys

import hydra
import pytest
import yaml
from omegaconf import DictConfig, ListConfig
from support import add_parts, check, mistakes, train, write

import regkit
from regkit.config.build import Builder
from regkit.kinds.plan import check_experiment

CLASSES = """
    from omegaconf import DictConfig

    class Box:
        def __init__(self, first=0, sizes=[1], *rest, typed: DictConfig | None = None, **others):
            self.got = first, sizes, rest, typed, others

    def job(value): ...
"""
BOX = "_target_: boxes.Box"


def described(value):
    """With each type, as a DictConfig equals a dict."""
    if isinstance(value, functools.partial):
        return "partial", described(value())
    if isinstance(value, dict | DictConfig):
        return type(value).__name__, {name: described(value[name]) for name in value}
    if isinstance(value, list | tuple | ListConfig):
        return type(value).__name__, [described(each) for each in value]
    return ("Box", described(value.got)) if hasattr(value, "got") else value


@pytest.mark.parametrize(
    "node",
    [
        f"_convert_: none, a: {{b: [1, {{{BOX}, c: {{d: 1}}}}]}}, typed: {{e: 2}}",
        f"_convert_: none, sizes: [1], a: {{{BOX}, _convert_: all, b: {{{BOX}, c: [1]}}}}",
        f"_convert_: none, _args_: [{{a: 1}}, [2], [3], {{{BOX}}}]",
        "_convert_: partial, _args_: [[1]], sizes: {a: 2}, _partial_: true",
        f"_convert_: none, _recursive_: false, a: [{{{BOX}, _args_: [1]}}], _args_: [{{{BOX}}}]",
        f"_convert_: all, _recursive_: false, a: {{{BOX}, _recursive_: true}}",
        f"_convert_: all, a: {{{BOX}, _recursive_: false, b: {{{BOX}}}}}, c: {{{BOX}}}",
    ],
)
def test_arguments_arrive_as_in_hydra_from_the_saved_config_too(node, tmp_path, monkeypatch):
    write("boxes.py", CLASSES)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "boxes", raising=False)
    node = yaml.safe_load(f"{{{BOX}, {node}}}")
    expected = described(hydra.utils.instantiate(node))
    plan = check_experiment({"job": {"_target_": "boxes.job", "value": node}})
    again = check_experiment(write("saved.yaml", plan.to_yaml()))
    assert again.config == plan.config
    for each in (plan, again):
        assert described(Builder().build(each.parts["job"].arguments["value"])) == expected


def test_reading_a_dict_by_attribute_says_what_to_add(project):
    add_parts(
        """
        class Early(torch.nn.Linear):
            def __init__(self, shape):
                super().__init__(shape.n_feats, 2)
                self.text = shape.text

        class Late(torch.nn.Linear):
            def __init__(self, shape):
                super().__init__(1, 2)
                self.shape = shape

            def forward(self, points):
                return self.shape.n_feats
        """
    )
    early = r"model={_target_:parts.Early,shape:{n_feats:3,text:'\${x}'}}"
    with pytest.raises(AttributeError, match=r"Set model\._convert_=none"):
        train(early)
    with pytest.raises(AttributeError, match="Add `_convert_: none`"):
        train(early.replace("Early", "Late"))
    model = Builder().build(
        check_experiment("exp.yaml", [early, "model._convert_=none"]).parts["model"]
    )
    assert (model.in_features, model.text) == (3, "${x}")


@pytest.mark.parametrize(
    ("override", "key", "words"),
    [
        ("model={_target_:torch.nn.Linear,_args_:[1,x]}", "model._args_.1", "Expected int"),
        ("model={_target_:torch.nn.Linear,_args_:3}", "model._args_", "Write it as [a, b]"),
        ("model={_target_:torch.nn.ReLU,_args_:[1,2]}", "model._args_", "takes 1 by position"),
        ("model={_target_:torch.nn.ReLU,_args_:[1],inplace:1}", "model._args_", "by name too"),
        ("optimizer._args_=[0.1]", "optimizer._args_", "Give the others by name"),
        ("model._recursive_=never", "model._recursive_", "true or false"),
        ("job={_target_:boxes.Box,typed:{a:1}}", "job.typed", "_convert_: none"),
    ],
)
def test_mistakes_in_hydras_keys(project, override, key, words):
    write("boxes.py", CLASSES)
    found = mistakes(override)
    assert list(found) == [key]
    assert words in found[key]


def test_a_secret_in_args_is_not_saved(project, monkeypatch):
    write("boxes.py", CLASSES)
    monkeypatch.setenv("MY_TOKEN", "hunter22")
    run = regkit.run({"job": {"_target_": "boxes.job", "_args_": ["${oc.env:MY_TOKEN}"]}})
    assert run.config["job"]["_args_"] == ["${oc.env:MY_TOKEN}"]
    both = check("+vars.url=${hydra:job.name}/${oc.env:MY_TOKEN}")["vars"]["url"]
    assert both == "exp/${oc.env:MY_TOKEN}"

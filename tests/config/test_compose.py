import sys
from pathlib import Path

import hydra
import pytest
from omegaconf import OmegaConf
from support import call, check, mistakes, write

import regkit
from regkit.config.compose import compose

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.parametrize(
    "overrides",
    [("optimizer=sgd", "optimizer.momentum=0.5"), ("optimizer.momentum=0.5", "optimizer=SGD")],
)
def test_another_name_replaces_the_whole_node(overrides):
    optimizer = check(*overrides)["optimizer"]
    assert (optimizer["_name_"], optimizer["lr"], optimizer["momentum"]) == ("sgd", 0.001, 0.5)


def test_arguments_need_no_plus_even_under_a_bare_name():
    config = check("task.label_smoothing=0.1", "data.train.size=9", "launcher.max_restarts=1")
    assert config["task"]["label_smoothing"] == 0.1
    assert config["data"]["train"]["size"] == 9
    assert config["launcher"] == {"_name_": "local", "processes": 1, "max_restarts": 1}


def test_hooks_as_lists_and_mappings():
    with open("exp.yaml", "a") as file:
        file.write("hooks: [journal, {early-stop: {patience: 9}}, {_name_: ema, decay: 0.5}, ema]")
    hooks = check()["hooks"]
    assert [each["_name_"] for each in hooks.values()] == ["journal", "early-stop", "ema", "ema"]
    hooks = check("hooks.EarlyStop.min_delta=1", "hooks.ema=false", "~hooks.journal")["hooks"]
    assert (hooks["early-stop"]["patience"], hooks["early-stop"]["min_delta"]) == (9, 1)
    assert hooks["ema"] is hooks["journal"] is False
    assert list(check("hooks=[ema]")["hooks"]) == ["ema"]
    assert check("hooks.slow={_name_:ema,decay:1}")["hooks"]["slow"]["decay"] == 1


def test_a_shipped_preset_keeps_the_other_settings():
    trainer = check("trainer=debug", "trainer.log_every=2")["trainer"]
    assert (trainer["steps"], trainer["batch_size"], trainer["log_every"]) == (10, 8, 2)
    assert check("launcher=all-devices")["launcher"]["processes"] == "auto"


def test_a_group_file_replaces_the_component_and_beside_beats_conf():
    write("conf/model/wide.yaml", "{_name_: mlp, inputs: 4, outputs: 3}")
    assert "classes" not in check("model=wide")["model"]
    write("model/wide.yml", "_name_: tiny\nwidth: 99\nheight: 1")
    assert "model/wide.yml:3" in mistakes("model=wide")["model.height"]
    assert "Options in YAML files: wide" in mistakes("model=wied")["model"]


@pytest.fixture
def app():
    write(
        "conf/config.yaml",
        """
        defaults:
          - base
          - model: small
          - optimizer: fast
          - data@data.train: few
          - optional local: default
          - override hydra/job_logging: disabled
          - _self_
        hydra: {run: {dir: hydra-out}, job: {chdir: true}}
        name: app
        model: {dropout: 0.1}
        """,
    )
    write("conf/base.yaml", "{task: classification, trainer: {steps: 2}, seed: 1}")
    write("conf/model/small.yaml", "{_name_: tiny, width: 2}")
    write("conf/model/big.yaml", "defaults: [small]\nwidth: 20\nnorm: true")
    write("conf/optimizer/fast.yaml", "{_name_: sgd, lr: 1.0}")
    write("conf/data/few.yaml", "{_name_: rows, size: 5}")
    write("conf/data/many.yaml", "{_name_: rows, size: 500}")
    write(
        "conf/experiment/long.yaml",
        """
        # @package _global_
        defaults:
          - override /model: big
        trainer: {steps: 7}
        seed: ${trainer.steps}
        """,
    )


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["model=big", "model.width=5"],
        ["+experiment=long"],
        ["+experiment=long", "model=small", "++trainer.workers=1"],
        ["data@data.train=many", "~model.dropout"],
    ],
)
def test_composition_agrees_with_hydra(app, overrides):
    with hydra.initialize_config_dir(str(Path("conf").resolve()), version_base="1.3"):
        expected = OmegaConf.to_container(hydra.compose("config", overrides))
    tree = compose("conf/config.yaml", overrides)
    assert not tree.problems
    del tree.data["data"]["sampler"]
    assert {key: tree.data[key] for key in expected} == expected


def test_registered_names_are_options_in_a_defaults_list(app):
    config = check(
        "plugins=[parts.py]", "optimizer=adam", "experiment=long", source="conf/config.yaml"
    )
    assert (config["optimizer"]["lr"], config["seed"], config["model"]["width"]) == (0.001, 7, 20)
    write(
        "conf/other.yaml", "defaults: [base, {model: tiny}, {optimizer: '???'}, {data/train: rows}]"
    )
    config = check("plugins=[parts.py]", "optimizer=sgd", source="conf/other.yaml")
    assert (config["model"]["_name_"], config["optimizer"]["_name_"]) == ("tiny-net", "sgd")
    assert "You must specify 'optimizer'" in mistakes(source="conf/other.yaml")["defaults"]


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Hydra 1.3's own @hydra.main fails there")
def test_inside_a_hydra_app(app):
    program = write(
        "app.py",
        """
        import hydra, regkit
        import parts

        @hydra.main(config_path="conf", config_name="config", version_base="1.3")
        def main(cfg):
            run = regkit.run(cfg, ["trainer=debug", "+vars.job=${hydra:job.name}"], out="run")
            model = type(run.load_model()).__name__
            print("result", run.status, run.step, run.config["vars"], model)

        main()
        """,
    )
    output = call([sys.executable, program, "+data.train.fetched=fetched"])
    assert "result finished 10 {'job': 'app'} TinyNet" in output
    assert Path("fetched").exists()
    assert regkit.Run("hydra-out/run").load_model().head.in_features == 2


def test_part_of_a_dictconfig_sees_its_parent():
    whole = OmegaConf.create({"n": 3, "exp": OmegaConf.load("exp.yaml")})
    whole.exp.trainer.steps = "${n}"
    assert regkit.run(whole.exp).step == 3


def test_a_copied_node_can_be_overridden():
    write("exp.yaml", Path("exp.yaml").read_text().replace("train: rows", "train: ${data.val}"))
    data = check("data.train.size=4")["data"]
    assert (data["train"]["size"], data["train"]["augment"], data["val"]["size"]) == (4, False, 21)


def test_a_random_resolver_is_asked_once():
    write(
        "dice.py",
        "import random\nfrom omegaconf import OmegaConf\n"
        "OmegaConf.register_new_resolver('dice', lambda: random.getrandbits(60), replace=True)",
    )
    config = check("plugins=[parts.py,dice.py]", "name=n${seed}", "seed=${dice:}")
    assert config["name"] == f"n{config['seed']}"


def test_objects_in_a_dict_are_refused():
    assert "plain values" in mistakes(source={"job": "builtins:dict", "model": object()})["model"]

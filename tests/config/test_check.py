import enum
import re
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Literal

import pytest
import torch
import yaml
from support import add_parts, check, mistakes, resume, train, write

import regkit
from regkit.kinds.plan import check_experiment

pytestmark = pytest.mark.usefixtures("project")


def test_all_mistakes_come_together_with_place_and_suggestion():
    write(
        "exp.yaml",
        """
        plugins: [parts.py]
        model: {_name_: tiny-net, widht: 3, dropout: high}
        data:
          train: rowz
          val: {_name_: text}
        task: ???
        optimizer:
          lr: ${trainer.stesp}
          weight_decay: -1
        trainer: {steps: 10, precision: fp61}
        shceduler: cosine
        """,
    )
    found = mistakes("trainer.batch_size=0", "+model.depth=2", "steps=3")
    expected = {
        "model.widht": r"exp.yaml:2\).*Did you mean 'width'",
        "model.dropout": r"exp.yaml:2\).*Expected float, got 'high'",
        "data.train": r"exp.yaml:4\).*Did you mean 'rows'",
        "data.val.path": r"exp.yaml:5\).*'text' needs 'path'",
        "task": r"exp.yaml:6\).*needs a value",
        "optimizer.lr": r"exp.yaml:8\).*Did you mean \$\{trainer.steps\}",
        "optimizer.weight_decay": r"exp.yaml:9\).*0 or more",
        "trainer.precision": r"exp.yaml:10\).*Did you mean 'fp16'",
        "shceduler": r"exp.yaml:11\).*Did you mean 'scheduler'",
        "trainer.batch_size": r"override trainer.batch_size=0\).*greater than 0",
        "model.depth": r"override \+model.depth=2\).*no argument 'depth'",
        "steps": r"override steps=3\).*belong at trainer.steps",
    }
    assert found.keys() == expected.keys()
    for key, pattern in expected.items():
        assert re.search(pattern, found[key], re.DOTALL), found[key]


def test_checking_builds_nothing_and_a_refused_run_makes_no_folder(project):
    add_parts("Rows.__init__ = TinyNet.__init__ = lambda self, **arguments: 1 / 0")
    check()
    with pytest.raises(regkit.ConfigError):
        train("seed=-1", out="out")
    assert sorted(path.name for path in project.iterdir()) == ["exp.yaml", "parts.py"]


@pytest.mark.parametrize(
    ("override", "key", "words"),
    [
        ("model.width=true", "model.width", "Expected int, got True"),
        ("model.width=1.5", "model.width", "Expected int"),
        ("optimizer.lr=nan", "optimizer.lr", "0 or more"),
        ("optimizer.betas=[0.9,1.5]", "optimizer.betas", "below 1"),
        ("optimizer.betas=[0.9]", "optimizer.betas", "Expected 2 values"),
        ("optimizer.groups=[{match:head,rl:1}]", "optimizer.groups.0.rl", "has no 'rl'"),
        ("optimizer.groups=[{lr:1}]", "optimizer.groups.0", "Say what this applies to"),
        ("trainer.micro_batch_size=3", "trainer.micro_batch_size", "8 cannot be cut"),
        ("launcher.processes=3", "trainer.batch_size", "8 cannot be dealt evenly to 3"),
        ("trainer.steps=null", "trainer.steps", "how long to train"),
        ("trainer.max_time=3600", "trainer.max_time", "Give a unit"),
        ("trainer.keep_best=val/score", "trainer.keep_best", "keep_best_mode"),
        ("trainer=debgu", "trainer", "Did you mean 'debug'"),
        ("trainer.steps.x=1", "trainer.steps.x", "holds no 'x'"),
        ("~model", "model", "needs a model"),
        ("~data.train.nothing", "data.train.nothing", "nothing here to delete"),
        ("model.classes={_from_:data.test.n}", "model.classes", "Choices: data.train, data.val"),
        ("data.train.size={_from_:data.val.size}", "data.train.size", "not built yet"),
        ("model={_name_:gpt,vocab_size:9,width:10}", "model", "multiple of heads"),
        ("model={width:3,_name_:7}", "model._name_", "Say which Model"),
        ("model=adamw", "model", "registered as: Optimizer"),
        ("task=parts.py:Rows", "task", "no method step"),
        ("hooks.emma=true", "hooks.emma", "Did you mean 'ema'"),
        ("job.model=3", "job.model", "regkit supplies 'model'"),
        ("vars.nothing=1", "vars.nothing", "start with +"),
        ("seed=1,2", "seed", "sweep"),
        ("seed", "", "key=value"),
        ("plugins=[parts.py,prats.py]", "plugins.1", "Did you mean 'parts.py'"),
    ],
)
def test_one_mistake_gives_one_message(override, key, words):
    found = mistakes(override)
    assert list(found) == [key], found
    assert words in found[key]


def test_watching_validation_needs_validation_data():
    assert "no data.val" in mistakes("data.val=null", "hooks.early-stop=true")["hooks.early-stop"]


def test_long_intervals_and_a_zero_rate_are_legal():
    run = train(
        "scheduler.warmup_steps=1000",
        "optimizer.lr=0",
        *(f"trainer.{what}_every=999" for what in ("log", "eval", "checkpoint")),
    )
    assert [(row["step"], row["lr"], "val/loss" in row) for row in run.metrics] == [(20, 0, True)]


def test_a_hook_that_would_never_run_is_refused():
    add_parts(
        """
        @regkit.Hook.register
        class Typo:
            def on_metric(self, step, metrics): ...
            def around_step(self, step): ...
        """
    )
    with pytest.raises(regkit.ConfigError) as caught:
        check("hooks.typo=true")
    assert "Did you mean on_metrics?" in str(caught.value)
    assert "around_step needs one `yield`" in str(caught.value)


class Colour(enum.Enum):
    RED = "r"


@dataclass
class Inner:
    where: Path
    rate: float = 1.0


def test_arguments_arrive_as_plain_values_of_their_annotated_types(project):
    received = {}

    @regkit.Transform.register
    def scale(value, by: float = 1):
        return value * by

    @regkit.Job.register
    def probe(
        rate: float,
        count: int,
        shape: tuple[int, ...],
        wait: timedelta,
        colour: Colour,
        inner: Inner,
        transforms: list[regkit.Transform],
        layer: torch.nn.Module,
        dtype: torch.dtype,
        free,
        text: str,
        mode: Literal["a", "b"] = "a",
        untyped=(1, 2),
        sloppy: int = None,  # noqa: RUF013
    ):
        received.update(locals())

    write(
        "sub/job.yaml",
        """
        job:
          _name_: probe
          rate: 1
          count: 1e3
          shape: [1, 2]
          wait: 1h30m
          colour: RED
          inner: {where: data/x}
          transforms: [{_name_: scale, by: 3}]
          layer: {_target_: torch.nn.Linear, in_features: 2, out_features: 1, _init_: constant}
          dtype: torch:bfloat16
          free: {list: [1, {_target_: fractions.Fraction, numerator: 3}]}
          text: data/x
        """,
    )
    first = regkit.run("sub/job.yaml")
    for source in ("sub/job.yaml", first.dir / "config.yaml"):
        assert regkit.run(source).config == first.config
        assert (
            repr([received[n] for n in ("rate", "count", "shape", "untyped")])
            == "[1.0, 1000, (1, 2), (1, 2)]"
        )
        assert received["wait"] == timedelta(minutes=90)
        assert received["colour"] is Colour.RED
        assert received["inner"] == Inner(project / "sub/data/x")
        assert received["transforms"][0](2) == 6
        assert not received["layer"].weight.any()
        assert received["dtype"] is torch.bfloat16
        assert (received["free"], type(received["free"])) == ({"list": [1, 3]}, dict)
        assert (received["text"], received["sloppy"]) == ("data/x", None)


def test_the_saved_config_has_every_default_and_reads_back_the_same():
    run = train(
        "hooks=[ema]", "loggers.console=false", r"+vars.odd='\${literal} 1e-3'", "+vars.n='1e3'"
    )
    config = yaml.safe_load((run.dir / "config.yaml").read_text())
    assert config["model"]["width"] == 8
    assert config["optimizer"]["betas"] == [0.9, 0.999]
    assert config["hooks"]["ema"]["decay"] == 0.999
    assert config["trainer"]["keep_last"] == 2
    assert config["vars"]["n"] == "1e3"
    assert check(source=run.dir / "config.yaml") == config


def test_from_is_recorded_and_a_wrong_attribute_is_named():
    assert train().read_record()["from_data"] == {"data.train.num_classes": 3}
    with pytest.raises(regkit.UserError, match="Did you mean 'num_classes'"):
        train("model.classes={_from_:data.train.n_classes}")


def test_secrets_reach_the_part_and_never_the_folder(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "hunter2-hunter2")
    monkeypatch.setenv("TOKENIZER_NAME", "public-value")
    add_parts(
        """
        @regkit.Job.register
        def fetch(url: str, tokenizer: str):
            regkit.log("note", url)
            raise OSError(f"cannot open {url}")
        """
    )
    write(
        "exp.yaml",
        """
        plugins: [parts.py]
        vars: {token: "${oc.env:HUB_TOKEN}"}
        job: {_name_: fetch, url: "u?t=${vars.token}", tokenizer: "${oc.env:TOKENIZER_NAME}"}
        """,
    )
    with pytest.raises(OSError, match="t=hunter2-hunter2"):
        train(out="out")
    stored = b"".join(path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    assert b"hunter2" not in stored
    assert b"public-value" not in stored
    monkeypatch.setenv("HUB_TOKEN", "rotated-value")
    with pytest.raises(OSError, match="t=rotated-value"):
        regkit.run("out/config.yaml")


def test_a_part_that_the_job_never_builds_is_named(project, caplog):
    add_parts(
        """
        @regkit.Job.register
        def own_loss(loop, model, optimizer):
            for step in loop.steps({"model": model, "optimizer": optimizer}):
                for rows, _ in step:
                    step.backward(model(rows).square().mean())
                step.update(optimizer)
        """
    )
    check_experiment("exp.yaml", ["job=evaluate", "optimizer.lr=1"]).refuse_ignored()
    with pytest.raises(regkit.ConfigError, match="leave this out: '~task'") as caught:
        train("job=own-loss")
    assert [each.key for each in caught.value.problems] == [("task",), ("scheduler",)]
    run = train("job=own-loss", "~task", "~scheduler", "data.val=null", "trainer.steps=1")
    assert regkit.run(run.config).status == "finished"  # which has every default
    with pytest.raises(regkit.ConfigError, match="no argument `scheduler`"):
        resume(run, "trainer.steps=2", "scheduler.warmup_steps=1")


def test_a_key_that_reaches_the_job_in_another_way_is_let_through():
    write("jobs.py", "def given(lr): ...\ndef reads(run): return run.config['optimizer']['lr']")
    given = '{job: {_name_: "jobs.py:given", lr: "${optimizer.lr}"}, optimizer: {lr: 0.5}}'
    assert regkit.run(write("given.yaml", given)).status == "finished"
    for overrides in (["optimizer.eps=0.1"], ["init=freeze"]):
        with pytest.raises(regkit.ConfigError, match="would have no effect"):
            regkit.run("given.yaml", overrides)
    reads = write("reads.yaml", '{job: "jobs.py:reads", optimizer: {lr: 0.5}}')
    assert regkit.run(reads).summary["result"] == 0.5
    with pytest.raises(regkit.ConfigError, match="no argument `optimizer`"):
        regkit.run(write("fixed.yaml", given.replace("${optimizer.lr}", "1")))


def test_a_file_that_fails_to_import_is_one_mistake_with_one_traceback(project):
    (project / "broken.py").write_text("import not_installed\n")
    named = "model={_target_:broken.Net}", "data.train={_name_:kfold,dataset:{_target_:broken.A}}"
    found = [text for text in mistakes(*named).values() if "not_installed" in text]
    assert [text.count("Traceback") for text in found] == [1]


def test_a_task_function_may_call_its_arguments_anything(project):
    add_parts("""
        @regkit.Task.register
        def loss(net, x, scale: float = 2.0):
            return scale * nn.functional.cross_entropy(net(x[0]), x[1])
    """)
    own = train("task={_name_:loss,scale:1.0}")
    assert own.summary["val/loss"] == pytest.approx(train().summary["val/loss"])

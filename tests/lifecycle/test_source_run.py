"""Whatever reads a run gets all of it, or is refused with the line that settles it."""

import json
import re
import shlex
import shutil
import time
from pathlib import Path

import numpy
import pytest
import torch
from PIL import Image
from support import (
    add_parts,
    assert_same_run,
    cli,
    column,
    resume,
    train,
    train_by_cli,
    weights,
    write,
)

import regkit
from regkit.lifecycle import start

LINEAR = "model={_name_:mlp,inputs:1,hidden:[4],outputs:1}", "task=regression"


@pytest.fixture(autouse=True)
def _data_without_arguments(project):
    """So that `data={...}` can name other datasets."""
    config = Path("exp.yaml").read_text().replace("{_from_: data.train.num_classes}", "3")
    write("exp.yaml", re.sub(r"val: \{_name_: rows.*", "val: held-out", config))
    add_parts("@regkit.Dataset.register\ndef held_out():\n    return Rows(21, augment=False)")


def table(name, sizes):
    write(name, "\n".join(["size,price", *(f"{x},{3 * x + 0.5}" for x in sizes)]))
    return [f"data.{split}={{_name_:csv,path:{name},target:price}}" for split in ("train", "val")]


@pytest.mark.parametrize("inside", ["", "model.safetensors", "checkpoints/step-00000012"])
def test_evaluate_scales_a_table_as_the_source_did(inside):
    source = train(*LINEAR, *table("a.csv", [1.5, 7, 2, 4]), "trainer.steps=12")
    sizes = [40.5, 90, 60]
    job = "job=evaluate", f"job.source={source.dir / inside}"
    scored = train(*LINEAR, *table("b.csv", sizes), *job)
    (column,) = json.loads((source.dir / "table-price.json").read_text())["features"]
    inputs = (torch.tensor(sizes)[:, None] - column["offset"]) / column["scale"]
    errors = source.load_model()(inputs)[:, 0] - (3 * torch.tensor(sizes) + 0.5)
    assert scored.summary["val/mae"] == pytest.approx(errors.abs().mean().item())


def scoring(run):
    return "job=evaluate", f"job.source={getattr(run, 'dir', run)}"


def starting_from(run, options=""):
    """Return the overrides of a run that keeps the weights that it loads."""
    source = getattr(run, "dir", run)
    return (
        f"init={{_name_:pretrained,source:{source}{options}}}",
        "optimizer.lr=0",
        "trainer.steps=1",
    )


def fork(run, *overrides):
    outcome = start.fork(run.dir, overrides, None, Path(f"fork-{len(list(Path().iterdir()))}"))
    if outcome.error or outcome.ending.exit_status:
        raise outcome.error or regkit.UserError(str(outcome.ending))
    return outcome.run


def loss(run):
    return pytest.approx(run.summary["val/loss"], rel=1e-5)


def refusal(words, call, *arguments):
    with pytest.raises(regkit.UserError, match=words) as caught:
        call(*arguments)
    return str(caught.value)


# The model's config.

MLP = "model={_name_:mlp,inputs:4,hidden:[8],outputs:3}"


@pytest.mark.parametrize("other", [[MLP, "model.activation=tanh"], ["model.norm=true"]])
def test_evaluate_builds_the_sources_model(other):
    source = train(*other)
    scored = train(*scoring(source))
    assert scored.summary["val/loss"] == loss(source)
    assert scored.config["model"] == source.config["model"]


def test_evaluate_refuses_an_override_of_the_model_and_its_fix_works():
    source = train(MLP, "model.activation=tanh")
    message = refusal("'tanh' -> 'gelu'", train, MLP, "model.activation=gelu", *scoring(source))
    fix = shlex.split(message.rpartition("on purpose: ")[2])
    scored = train(MLP, "model.activation=gelu", *scoring(source), *fix)
    assert scored.summary["val/loss"] != loss(source)


def test_each_point_of_a_sweep_scores_its_own_sources_model():
    runs = [train(MLP, f"model.activation={name}", out=name) for name in ("tanh", "gelu")]
    cli("sweep", "exp.yaml", "job=evaluate", "job.source=tanh,gelu", "--out", "sweep")
    assert [regkit.Run(f"sweep/{n}").summary["val/loss"] for n in (0, 1)] == list(map(loss, runs))


def test_evaluate_takes_adapters_and_the_tasks_arguments():
    base = train(out="base")
    source = train(
        f"init=[{{_name_:pretrained,source:{base.dir}}},{{_name_:lora,rank:2,alpha:64}}]",
        "task.label_smoothing=0.3",
    )
    for which in ("final", 20):
        assert train(*scoring(source), f"job.checkpoint={which}").summary["val/loss"] == loss(
            source
        )


def test_evaluate_finds_the_model_in_a_project_that_has_moved():
    Path("old").mkdir()
    Path("old/net.py").write_text(re.sub(r"@regkit.*", "", Path("parts.py").read_text()))
    source = train("model={_name_:'old/net.py:TinyNet',width:5}")
    Path("old").rename("new")
    scored = train("model={_name_:'new/net.py:TinyNet'}", *scoring(source))
    assert scored.summary["val/loss"] == loss(source)


def test_pretrained_fills_in_what_the_config_leaves_out_of_the_model():
    source = train(MLP, "model.activation=tanh")
    assert train(MLP, *starting_from(source)).summary["val/loss"] == loss(source)
    for other in (["model.activation=relu"], ["init.weights_only=true"]):
        assert train(MLP, *starting_from(source), *other).config["model"]["activation"] == "relu"


@pytest.mark.parametrize("options", ["hidden=[64]", "options={gain:3.0,shift:1.0}"])
def test_an_argument_that_the_config_leaves_out_is_taken_whole(options):
    add_parts("""
    @regkit.Model.register
    class Gained(nn.Linear):
        def __init__(self, hidden: list[int] = [8], options: dict = {"gain": 2.0, "shift": 1.0}):
            super().__init__(4, 3)
            self.gain, self.shift = options["gain"] / hidden[0], options.get("shift", 0)

        def forward(self, rows):
            return super().forward(rows + self.shift) * self.gain
    """)
    source = train("model=gained", f"model.{options}")
    for reader in (scoring(source), starting_from(source)):
        assert train("model=gained", *reader).summary["val/loss"] == loss(source)


# An experiment file that is not quite what the source ran.

TEXT = """
    vars: {path: a.txt, unit: char}
    data:
      train: {_name_: text, path: "${vars.path}", split: train, context: "${model.context}"}
      val: {_name_: text, path: "${vars.path}", split: val, context: "${model.context}"}
    model: {_name_: gpt, vocab_size: 256, context: 4, layers: 1, heads: 1, width: 8}
    task: causal-lm
    trainer: {steps: 3, batch_size: 4}
"""


@pytest.fixture
def texts():
    write("exp.yaml", TEXT)
    write("a.txt", "the cat sat on a mat " * 40)
    write("b.txt", "a hat on the most cats " * 40)


@pytest.mark.parametrize("how", ["vars", "model", "arguments", "task"])
def test_evaluate_with_the_experiment_file_follows_the_sources_overrides(texts, how):
    if how == "vars":
        write("exp.yaml", TEXT.replace("split:", 'unit: "${vars.unit}", split:'))
    write(
        "more.py", LATE.replace("@regkit", "import regkit\n    from torch import nn\n    @regkit")
    )
    Path("more.py").write_text(Path("more.py").read_text().replace("(batch[0]),", "(batch[0]).mT,"))
    overrides = {
        "vars": ["vars.unit=byte"],
        "model": ["model.context=8"],
        "arguments": both("unit=byte"),
        "task": ["plugins=[more.py]", "task=late", "trainer.steps=18"],
    }[how]
    source = train(*overrides)
    assert train(*scoring(source)).summary["val/loss"] == loss(source)
    expected = regkit.run(source.config_file, [*scoring(source), "data.val.path=b.txt"], "other")
    assert train(*scoring(source), "data.val.path=b.txt").summary["val/loss"] == loss(expected)


def test_a_dataset_that_the_command_adds_interpolates_the_sources_settings(texts):
    test = "data.test={_name_:text,path:b.txt,context:'${model.context}'}"
    scored = train(*scoring(train("model.context=8")), test)
    assert scored.config["data"]["test"]["context"] == 8


def test_a_file_that_names_other_held_out_data_is_scored_on_it(texts):
    source = train("model.context=8")
    expected = regkit.run(source.config_file, [*scoring(source), "data.val.path=b.txt"], "other")
    write("exp.yaml", TEXT.replace('"${vars.path}", split: val', "b.txt, split: val"))
    write("domain.yaml", TEXT.replace("a.txt", "b.txt"))
    for file in ("exp", "domain"):
        scored = regkit.run(f"{file}.yaml", scoring(source), f"by-{file}")
        assert scored.summary["val/loss"] == loss(expected)


@pytest.mark.parametrize("override", ["vars.path=b.txt", "data.val.context=2"])
def test_held_out_data_that_may_be_either_is_refused_and_both_fixes_work(texts, override):
    source = train(override)
    write("exp.yaml", TEXT.replace('val, context: "${model.context}"', "val, context: 4"))
    message = refusal("config.yaml as the experiment", train, *scoring(source))
    fix = shlex.split(re.search("add: (.*)", message)[1])
    assert train(*scoring(source), *fix).summary["val/loss"] != loss(source)
    own = regkit.run(source.config_file, scoring(source), "own")
    assert own.summary["val/loss"] == loss(source)


def test_a_plugins_model_of_a_built_in_name_is_the_sources_or_is_refused(texts):
    plugin = """
        import regkit
        from torch import nn

        @regkit.Model.register
        def gpt(vocab_size: int, **others):
            return nn.Embedding(vocab_size, vocab_size)
    """
    plugins = f"plugins=[{write('own.py', plugin)}]"
    own, built_in = train(plugins), train()
    assert train(*scoring(own)).summary["val/loss"] == loss(own)
    refusal("had the built-in 'gpt'", train, plugins, *scoring(built_in))


# The task's trained parts, and changed attributes.

ANNEALED = """
    @regkit.Model.register
    class Annealed(TinyNet):
        temperature = 1.0

        def forward(self, rows):
            if self.training and torch.is_grad_enabled() and self.head.weight.requires_grad:
                self.temperature *= 0.9
            return super().forward(rows) / self.temperature

    @regkit.Task.register
    class Headed:
        trains = ("head",)

        def __init__(self, outputs: int = 3):
            self.head, self.seen = nn.Linear(3, outputs), 0

        def step(self, model, batch):
            self.seen += model.training
            return nn.functional.cross_entropy(self.head(model(batch[0])), batch[1])

        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

        def around_pass(self, name):
            yield
            regkit.log("seen", self.seen)
"""
HEADED = "model=annealed", "task=headed"


def test_every_reader_gets_the_tasks_parts_and_changed_attributes():
    add_parts(ANNEALED)
    source = train(*HEADED)
    assert source.load_model().temperature == pytest.approx(0.9**20)
    assert source.load_model(16).temperature == pytest.approx(0.9**16)
    tuned = train(*HEADED, "seed=1", *starting_from(source), "trainer.steps=0")
    scored = train(*HEADED, "seed=1", *scoring(source.weights_file))
    for reader in (scored, train(*HEADED, *scoring(scored)), tuned):
        assert (reader.summary["val/loss"], reader.summary["seen"]) == (loss(source), 20)
    assert tuned.load_model().temperature == pytest.approx(0.9**20)
    longer = train(*HEADED, "seed=1", *starting_from(source), "trainer.steps=20")
    torch.testing.assert_close(weights(resume(tuned, "trainer.steps=20")), weights(longer))


def test_what_pretrained_has_set_outlives_the_source():
    add_parts(ANNEALED)
    source = train(*HEADED, out="source")
    frozen = "init=[{_name_:pretrained,source:source},{_name_:freeze,match:head}]"
    unbroken, stopped = train(*HEADED, frozen), train(*HEADED, frozen, "hooks.fault.at={9:SIGTERM}")
    assert weights(unbroken)["head.bias"].equal(weights(source)["head.bias"])
    shutil.rmtree("source")
    assert_same_run(resume(stopped), unbroken)
    assert unbroken.load_model().temperature == pytest.approx(0.9**20)


def test_a_task_may_start_afresh_or_with_a_new_head():
    add_parts(ANNEALED)
    source = train(*HEADED)
    for other in (["init.ignore=task"], ["init.weights_only=true"], ["task.outputs=5"]):
        tuned = train(*HEADED, *starting_from(source), *other)
        assert tuned.summary["seen"] == 1
        assert tuned.summary["val/loss"] != loss(source)
    shutil.rmtree(source.checkpoints_dir)
    refusal("is gone(?s:.*)ignore: task", train, *HEADED, *starting_from(source))
    refusal("is gone", train, *HEADED, *scoring(source))


def test_the_test_of_the_best_checkpoint_has_its_task_and_attributes():
    add_parts(ANNEALED)
    best = "trainer.test_on=best", "trainer.keep_best_mode=min", "data.test=${data.val}"
    run = train(*HEADED, *best, "optimizer.lr=0.3")
    assert run.summary["tested_step"] < 20
    assert run.summary["test/loss"] == loss(run)


def test_an_argument_that_differs_from_the_sources_outweighs_its_changed_attribute():
    add_parts(
        ANNEALED
        + """
    @regkit.Model.register
    class Heated(Annealed):
        def __init__(self, start: float = 1.0):
            super().__init__()
            self.temperature = start
    """
    )
    keys = "model=heated", *starting_from(train("model=heated"))
    assert train(*keys).load_model().temperature == pytest.approx(0.9**21)
    assert train(*keys, "model.start=0.5").load_model().temperature == pytest.approx(0.45)


def adapted(base, options=""):
    lora = f"{{_name_:lora,rank:2,targets:[body.0],train_also:head{options}}}"
    return f"init=[{{_name_:pretrained,source:{base.dir}}},{lora}]"


@pytest.mark.parametrize("ema", ["false", "true"])
def test_every_reader_gets_the_adapters_that_an_export_leaves_out(ema):
    pytest.importorskip("peft")
    base = train("trainer.steps=2")
    merged, source = (train(adapted(base, e), f"hooks.ema={ema}") for e in ("", ",export:unload"))
    for reader in (scoring(source), (*starting_from(source), "trainer.steps=0")):
        assert train(*reader).summary["val/loss"] == loss(source)
    torch.testing.assert_close(source.load_model().state_dict(), merged.load_model().state_dict())


def test_pretrained_takes_a_checkpoint_of_adapters_and_its_attributes():
    pytest.importorskip("peft")
    add_parts(ANNEALED.replace(" and self.head.weight.requires_grad", ""))
    source = train("model=annealed", adapted(train("model=annealed", "trainer.steps=2")))
    for which in ("final", "best", 16):
        init = starting_from(source, f",checkpoint:{which}")
        tuned, expected = (
            train("model=annealed", *init),
            source.load_model(which),
        )
        torch.testing.assert_close(tuned.load_model().state_dict(), expected.state_dict())
        assert tuned.load_model().temperature == pytest.approx(0.9 * expected.temperature)


@pytest.mark.parametrize("options", ["{}", "{use_rslora:true,bias:all}", "{use_dora:true}"])
def test_pretrained_merges_as_peft_does_or_refuses(options):
    pytest.importorskip("transformers")
    add_parts("""
    @regkit.Model.register
    class Mixed(nn.Module):
        def __init__(self):
            from transformers.pytorch_utils import Conv1D

            super().__init__()
            self.table, self.conv = nn.Embedding(4, 4), nn.Conv2d(1, 4, 2)
            self.square, self.head = Conv1D(4, 4), nn.Linear(4, 3)

        def forward(self, rows):
            hidden = self.conv(rows.view(-1, 1, 2, 2)).flatten(1) + self.table(rows.argmax(1))
            return self.head(self.square(hidden))
    """)
    lora = f"init={{_name_:lora,rank:2,targets:[table,conv,square,head],options:{options}}}"
    source = train("model=mixed", lora)
    keys = "model=mixed", *starting_from(source, ",checkpoint:16")
    if "dora" in options:
        exec(re.search("the source: (.*)", refusal("own model", train, *keys))[1])
        keys = "model=mixed", *starting_from("merged.pt")
    torch.testing.assert_close(weights(train(*keys)), dict(source.load_model(16).state_dict()))


def test_pretrained_refuses_a_transformers_model_of_another_architecture(texts):
    pytest.importorskip("transformers")
    config = "vocab_size:256,n_positions:8,n_embd:8,n_layer:1,n_head:1"
    data = *both("context=4"), *both("unit=byte")
    plain, relu = (
        train(*data, f"model={{_name_:hf,auto:causal-lm,model_type:gpt2,config:{{{config}{e}}}}}")
        for e in ("", ",activation_function:relu")
    )

    def built_on(run):
        return *data, f"model={{_name_:hf,auto:causal-lm,source:{run.dir}/hf}}"

    source = train(*built_on(relu))
    keys = *built_on(plain), *starting_from(source)
    fix = re.search("that run's: (.*)", refusal("activation_function: relu", train, *keys))[1]
    assert train(*keys, *fix.split()).summary["val/loss"] == loss(source)
    assert train(*built_on(plain), *starting_from(plain)).summary["val/loss"] == loss(plain)


LATE = """
    @regkit.Task.register
    class Late:
        steps, shift = 0, 0.0

        def step(self, model, batch):
            self.steps += model.training
            if self.steps > 17:
                self.shift = 10.0
            return nn.functional.cross_entropy(model(batch[0]), batch[1]) + self.shift
"""


def test_a_tasks_plain_attributes_are_those_of_the_step_that_is_read():
    add_parts(LATE)
    run = train("task=late", "trainer.test_on=best", "data.test=${data.val}")
    assert run.summary["test/loss"] == loss(run)
    assert run.summary["val/loss"] < 10
    assert train("task=late", *scoring(run), "job.checkpoint=best").summary["val/loss"] == loss(run)
    final = pytest.approx(column(run, "val/loss")[-1])
    assert train("task=late", *scoring(run)).summary["val/loss"] == final
    assert train("task=late", *starting_from(run), "trainer.steps=0").summary["val/loss"] == final
    assert train(*scoring(run)).summary["val/loss"] == final
    assert train(*scoring(run), "task=classification").summary["val/loss"] < 10  # another task


# Scaling, classes and vocabulary.


@pytest.mark.parametrize("inside", ["", "model.safetensors", "checkpoints/step-00000012"])
def test_pretrained_scales_a_table_as_the_source_did(inside):
    source = train(*LINEAR, *table("a.csv", [1.5, 7, 2, 4]), "trainer.steps=12")
    other = *LINEAR, *table("b.csv", [40.5, 90, 60])
    tuned = train(*other, *starting_from(source.dir / inside))
    inputs = (torch.tensor([[40.5], [90], [60]]) - 3.625) / numpy.std([1.5, 7, 2, 4])
    errors = source.load_model()(inputs.float())[:, 0] - torch.tensor([122, 270.5, 180.5])
    assert tuned.summary["val/mae"] == pytest.approx(errors.abs().mean().item())
    assert fork(tuned, "trainer.steps=2").summary["val/mae"] == tuned.summary["val/mae"]


def test_another_dropout_keeps_the_scaling_of_the_targets():
    keys = *LINEAR, *both("scale_target=true")
    source = train(*table("a.csv", [1.5, 7, 2, 4]), *keys)
    other = *table("b.csv", [40.5, 90, 60]), *keys, *starting_from(source)
    assert train(*other, "model.dropout=0.1").summary["val/loss"] == loss(train(*other))


def test_evaluate_needs_no_training_data():
    fitted = "data.val.fitted={_from_:data.train.fitted}"
    source = train(*labelled("a.csv", "size,colour,kind", ANIMALS), fitted)
    Path("a.csv").rename("b.csv")
    for number, more in enumerate(([], ["data.train=null"])):
        keys = [*scoring(source), "data.val.path=b.csv", *more]
        assert regkit.run(source.config_file, keys, f"{number}").summary["val/loss"] == loss(source)


def labelled(name, header, rows, outputs="{_from_:data.train.num_classes}"):
    write(name, "\n".join([header, *rows]))
    dataset = f"{{_name_:csv,path:{name},target:{header.rpartition(',')[2]}}}"
    model = f"model={{_name_:mlp,inputs:{{_from_:data.train.num_features}},outputs:{outputs}}}"
    return f"data={{train:{dataset},val:{dataset}}}", model


ANIMALS = ["1.5,red,ant", "7,blue,bee", "4,green,cat", "9,red,cat"]


def test_pretrained_keeps_columns_categories_and_classes_of_which_a_table_has_some():
    source = train(*labelled("a.csv", "size,colour,kind", ANIMALS))
    fewer = labelled("b.csv", "colour,size,kind", ["red,9,cat", "blue,7,bee"])
    tuned = train(*fewer, *starting_from(source))
    size = (torch.tensor([[9.0], [7]]) - 5.375) / numpy.std([1.5, 7, 4, 9])
    scores = source.load_model()(torch.cat([size, torch.eye(3)[[2, 0]]], 1).float())
    expected = torch.nn.functional.cross_entropy(scores, torch.tensor([2, 1]))
    assert tuned.summary["val/loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_other_classes_need_no_option_unless_a_loaded_head_would_mix_them_up():
    source = train(*labelled("a.csv", "size,colour,kind", ANIMALS))
    for names in ("x y z z", "x y y y", "ant bee cat dog", "bee cat dog eel"):
        rows = [f"{row[:-3]}{name}" for row, name in zip(ANIMALS, names.split(), strict=True)]
        tuned = train(*labelled("b.csv", "size,colour,kind", rows), *starting_from(source))
        assert tuned.read_record()["targets"]["classes"] == sorted(set(names.split()))
    shifted = labelled("b.csv", "size,colour,kind", ["1,red,bee", "2,blue,cat", "3,green,dog"])
    message = refusal("'bee' has the label 0 here and 1", train, *shifted, *starting_from(source))
    tuned = train(*shifted, *starting_from(source), f"init.ignore={message.rpartition(': ')[2]}")
    assert tuned.status == "finished"
    recoloured = [row.replace("blue", "white") for row in ANIMALS]
    other = labelled("c.csv", "size,colour,kind", recoloured)
    refusal("column 'colour'", train, *other, *starting_from(source))


def test_images_of_some_classes_keep_the_sources_labels():
    for name, shade in {"all/a": 0, "all/b": 128, "all/c": 255, "some/c": 255}.items():
        Path(name).mkdir(parents=True)
        Image.new("L", (2, 2), shade).save(f"{name}/1.png")
    model = "model={_name_:mlp,inputs:12,outputs:{_from_:data.train.num_classes}}"
    source = train("data={train:{_name_:image-folder,root:all},val:null}", model)
    expected = -source.load_model()(torch.ones(1, 12)).log_softmax(1)[0, 2].item()
    some = "data={train:{_name_:image-folder,root:some},val:{_name_:image-folder,root:some}}"
    for reader in (scoring(source), starting_from(source)):
        assert train(some, model, *reader).summary["val/loss"] == pytest.approx(expected, rel=1e-4)


def text(name, content, size="{_from_:data.train.vocab_size}"):
    dataset = f"{{_name_:text,path:{write(name, content)},context:4}}"
    model = f"model={{_name_:gpt,vocab_size:{size},context:4,layers:1,width:8,heads:1}}"
    return f"data={{train:{dataset},val:{dataset}}}", model, "task=causal-lm"


def text_loss(model, vocabulary, content):
    tokens = torch.tensor([vocabulary.index(each) for each in content])
    expected = torch.nn.functional.cross_entropy(model(tokens[None, :-1])[0], tokens[1:])
    return pytest.approx(expected.item(), rel=1e-4)


def test_every_reader_numbers_a_text_as_the_source_did():
    source = train(*text("old.txt", "bdcez" * 9))
    expected, fewer = text_loss(source.load_model(), "bcdez", "dcezd"), text("new.txt", "dcezd")
    paths = "data.train.path=new.txt", "data.val.path=new.txt"
    assert train(*fewer, *scoring(source)).summary["val/loss"] == expected
    assert train(*fewer, *starting_from(source)).summary["val/loss"] == expected
    assert (
        fork(source, *paths, "optimizer.lr=0", "trainer.steps=21").summary["val/loss"] == expected
    )
    dataset = regkit.Dataset.load("text", path=Path("new.txt"), context=4)
    refusal("token 0 of the vocabulary is 'c' here", source.predict, dataset)

    others = text("new.txt", "abdce" * 9)
    refusal("'a' here and 'b' there", train, *others, *scoring(source))
    refusal("'a' here and 'b' there", fork, source, *paths, "trainer.steps=21")
    fixed = text("new.txt", "abdce" * 9, size=5)
    message = refusal("'a' here and 'b' there", train, *fixed, *starting_from(source))
    ignore = f"init.ignore={message.rpartition(': ')[2]}"
    assert train(*fixed, *starting_from(source), ignore).status == "finished"


@pytest.mark.parametrize("lora", ["", ",{_name_:lora,rank:2}"])
def test_a_text_with_new_characters_keeps_what_was_learnt_of_the_old(lora):
    source = train(*text("old.txt", "bdcez" * 9))
    init = f"init=[{{_name_:pretrained,source:{source.dir}}}{lora}]"
    tuned = train(*text("new.txt", "abdce" * 9), init, "optimizer.lr=0", "trainer.steps=1")
    assert tuned.read_record()["targets"]["vocabulary"] == "abcdez"
    tokens = torch.tensor([[0, 2, 1, 3]])
    for model in (tuned.load_model(), tuned.load_model(1)):
        torch.testing.assert_close(model(tokens + 1)[..., 1:], source.load_model()(tokens))


def test_words_that_the_source_lacks_become_its_unknown_token():
    add_parts("""
    @regkit.Dataset.register
    class Words:
        def __init__(self, text: str, vocabulary: list[str] | None = None):
            self.vocabulary = vocabulary or ["<unk>", *sorted(set(text))]
            self.tokens = torch.tensor([max(0, "".join(e[0] for e in self.vocabulary).find(x))
                                        for x in text])

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return self.tokens[:-1], self.tokens[1:]

    @regkit.Dataset.register
    class OwnWords(Words):
        def __init__(self, text: str):
            super().__init__(text)
    """)
    keys = *text("unused.txt", "a", size=5)[1:], "data={train:{_name_:words,text:bcdeb},val:null}"
    source = train(*keys)
    expected = text_loss(source.load_model(), "<bcde", "<cde<")
    other = *keys, *scoring(source), "data.val={_name_:words,text:acdea}"
    assert train(*other).summary["val/loss"] == expected
    forked = fork(source, other[-1], "data.train.text=acdea", "optimizer.lr=0", "trainer.steps=21")
    assert forked.summary["val/loss"] == expected
    refusal("an argument `vocabulary`", train, *other, "data.val._name_=own-words")


SHIFTED = """
    @regkit.Dataset.register
    class Shifted(Rows):
        def __init__(self, by: float = 0.0, mean=None):
            super().__init__(augment=False)
            self.number, self.tensor = by, torch.tensor([by, by])
            self.mean = by if mean is None else mean

        def __getitem__(self, index):
            row, label = super().__getitem__(index)
            return row - torch.as_tensor(self.mean).mean(), label
"""


@pytest.mark.parametrize("form", ["number", "tensor"])
def test_evaluate_does_not_fit_a_dataset_of_the_users_again(form):
    add_parts(SHIFTED)
    data = f"data={{train:shifted,val:{{_name_:shifted,mean:{{_from_:data.train.{form}}}}}}}"
    source = train(data, "data.train.by=2")
    assert train(data, *scoring(source)).summary["val/loss"] == loss(source)


def test_a_model_keeps_the_statistics_that_it_has_read_from_the_sources_data():
    add_parts(
        SHIFTED
        + """
    @regkit.Model.register
    class Centring(TinyNet):
        def __init__(self, mean: float):
            super().__init__()
            self.mean = mean

        def forward(self, rows):
            return super().forward(rows - self.mean)
    """
    )
    keys = "model={_name_:centring,mean:{_from_:data.train.number}}", "data.train=shifted"
    source, other = train(*keys, "data.train.by=2"), "data.train.by=0.5"
    for reader in (
        train(*keys, other, *scoring(source)),
        train(*keys, other, *starting_from(source)),
        fork(source, other, "optimizer.lr=0", "trainer.steps=21"),
    ):
        assert reader.summary["val/loss"] == loss(source)


# Weights that are missing.


def test_missing_weights_are_refused_unless_they_are_ignored_or_a_new_head():
    state = weights(train())
    keys = "init={_name_:pretrained,source:w.pt}", "trainer.steps=0"
    for kept in ("body", "head", "body.0 head"):
        torch.save({n: t for n, t in state.items() if n.startswith(tuple(kept.split()))}, "w.pt")
        fix = []
        if kept != "body":
            fix = [f"init.ignore={refusal('has no weights', train, *keys).rpartition(': ')[2]}"]
        name = "body.0.bias" if "body" in kept else "head.bias"
        assert weights(train(*keys, *fix))[name].equal(state[name])
    torch.save({name.replace("head", "fc"): tensor for name, tensor in state.items()}, "w.pt")
    refusal("rename", train, *keys)
    assert train(*keys, "model.classes=5").status == "finished"
    torch.save(state, "w.pt")
    refusal("mis-shaped: body", train, *keys, "model.width=9")


def test_a_run_that_began_with_missing_weights_goes_on():
    torch.save({n: t for n, t in weights(train()).items() if "body.1" not in n}, "w.pt")
    run = train("init=[{_name_:pretrained,source:w.pt,ignore:body.1},lora]", "trainer.steps=4")
    # Earlier releases needed no `ignore`.
    run.config_file.write_text(
        run.config_file.read_text().replace("ignore: body.1", "ignore: null")
    )
    assert resume(run, "trainer.steps=5").step == 5


# Seeds and splits.

HALVES = """
    def halves(split: str, by: str = "global", seed: int = 0, run_seed: int = 0):
        seeds = {"argument": seed, "run": run_seed}
        generator = torch.Generator().manual_seed(seeds[by]) if by in seeds else None
        parts = torch.utils.data.random_split(Rows(augment=False), [30, 20], generator)
        return parts[split == "val"]
"""


def halves(options):
    sides = (
        f"{each}:{{_name_:'parts.py:halves',split:{each},{options}}}" for each in ("train", "val")
    )
    return f"data={{{','.join(sides)},may_overlap:false}}"


@pytest.mark.parametrize("by", ["global", "run"])
def test_a_random_split_stays_for_every_reader(by):
    add_parts(HALVES)
    data = halves(f"by:{by}")
    source = train(data, "seed=1")
    tuned = train(data, "seed=2", *starting_from(source))
    readers = [
        tuned,
        train(data, *scoring(source)),
        train(data, "seed=3", *starting_from(tuned)),
        fork(source, "seed=4", "optimizer.lr=0", "trainer.steps=21"),
        resume(train(data, "seed=2", *starting_from(source)), "trainer.steps=2"),
    ]
    assert [each.summary["val/loss"] for each in readers] == [loss(source)] * len(readers)


def test_the_data_seed_is_that_of_the_nearest_run_with_the_same_data():
    add_parts(HALVES)
    table_keys = *split_table(), "model.hidden=[4,4]"
    first = train(*table_keys, "seed=7")
    few = halves("by:run"), "model={_name_:mlp,inputs:4,hidden:[4,4],outputs:3}", "trainer.steps=0"
    init = starting_from(first, ",ignore:layers.0")[0]
    tuned = [train(*few, init, f"seed={seed}") for seed in (1, 2)]
    for seed, run in enumerate(tuned, start=1):
        alone = train(*few, f"seed={seed}", *starting_from(run, ",weights_only:true"))
        assert alone.summary["val/loss"] == loss(run)
    back = train(*table_keys, *starting_from(tuned[0], ",ignore:layers.0"))
    assert back.read_record()["inherited"]["data_seed"] == 7


def test_on_two_processes_and_in_a_replay():
    add_parts(HALVES + ANNEALED)
    keys = halves("by:global"), "task=headed"
    source = train(*keys, "seed=1")
    tuned = train_by_cli(*keys, *starting_from(source), "launcher.processes=2")
    assert tuned.summary["val/loss"] == loss(source)
    exact = "trainer.exact=true", "trainer.micro_batch_size=8", "trainer.log_every=1"
    run = train(*keys, starting_from(source)[0], *exact, "trainer.steps=6")
    for step in (1, 6):
        cli("replay", run.dir, "--step", step)


def both_splits(dataset):
    sides = (f"{each}:{{{dataset},split:{each}}}" for each in ("train", "val"))
    return f"data={{{','.join(sides)},may_overlap:false}}"


def split_table(path="t.csv", rows=range(40), wrapper=False):
    write(path, "\n".join(["size,price", *(f"{n * 7 % 41 + 0.5},{n % 5 + 0.5}" for n in rows)]))
    dataset = f"_name_:csv,path:{path},target:price"
    dataset = f"_name_:kfold,dataset:{{{dataset}}}" if wrapper else dataset
    return both_splits(dataset), *LINEAR


def both(setting):
    return f"data.train.{setting}", f"data.val.{setting}"


@pytest.mark.parametrize("setting", ["split_seed=1", "val_fraction=0.5", "fold=1", "seed=1"])
def test_another_split_of_the_same_data_is_refused_with_the_overrides_that_undo_it(setting):
    add_parts(HALVES)
    is_users = setting == "seed=1"
    data = [halves("by:argument")] if is_users else split_table(wrapper="fold" in setting)
    source = train(*data)
    refusal("in another place", fork, source, *both(setting), "trainer.steps=21")
    for reader in (scoring(source), starting_from(source)):
        message = refusal("in another place", train, *data, *reader, *both(setting))
        fix = shlex.split(re.search("For its split: (.*)", message)[1])
        assert train(*data, *reader, *both(setting), *fix).summary["val/loss"] == loss(source)
    meant = fork(source, *both(setting), "trainer.steps=21", "data.may_overlap=true")
    assert meant.status == "finished"


def test_a_split_that_the_config_leaves_out_comes_from_the_source():
    data = split_table(wrapper=True)
    source = train(*data, *both("fold=3"))
    for reader in (scoring(source), starting_from(source)):
        assert train(*data, *reader).summary["val/loss"] == loss(source)


def test_overlap_is_found_through_copies_edits_wrappers_and_ancestors():
    source = train(*split_table(), out="source")
    init = starting_from(source)
    refusal("in another place", train, *split_table("copy.csv"), *both("split_seed=1"), *init)
    refusal("the same rows", train, *split_table(wrapper=True), *init)
    between = train(*LINEAR, *table("other.csv", [1.5, 7, 2]), *init)
    moved = *split_table(), *both("split_seed=1")
    refusal("samples that source was", train, *moved, *starting_from(between))
    whole = train(*split_table(), "data.train.split=all", "data.val=null")
    refusal("the same rows", train, *split_table(), *starting_from(whole))
    refusal("has changed since", train, *split_table(rows=range(1, 40)), *init)


def test_overlap_is_found_file_by_file(texts):
    joined, single = train("vars.path=[a.txt,b.txt]"), train()
    refusal("the same rows", train, *starting_from(joined))
    refusal("the same rows", train, "vars.path=[b.txt,a.txt]", *starting_from(single))
    for paths in ("b.txt", "[a.txt,b.txt]"):
        assert train(f"vars.path={paths}", *starting_from(single)).status == "finished"


def test_arrays_with_other_labels_keep_their_split():
    rows = numpy.random.default_rng(0).normal(size=(40, 4))
    for name, array in {"x": rows, "y": rows[:, 0] > 0, "z": rows[:, 1] > 0}.items():
        numpy.save(name, array if name == "x" else array.astype(int))

    def arrays(labels):
        return both_splits(f"_name_:arrays,path:[x.npy,{labels}.npy]")

    other = arrays("z"), *starting_from(train(arrays("y")))
    refusal("the same rows", train, *other, *both("split_seed=1"))
    assert train(*other).status == "finished"


def test_folds_that_are_stratified_by_another_target_overlap():
    write("t.csv", "\n".join(["x,a,b", *(f"{n}.5,k{n % 2},k{n % 3}" for n in range(40))]))

    def folds(target):
        inner = f"{{_name_:csv,path:t.csv,features:[x],target:{target}}}"
        dataset = f"_name_:kfold,stratify:true,dataset:{inner}"
        model = "model={_name_:mlp,inputs:1,outputs:3}"
        return both_splits(dataset), model

    init = starting_from(train(*folds("a")))
    refusal("in another place", train, *folds("b"), *init)
    assert train(*folds("a"), *init).status == "finished"


def test_a_teacher_gets_its_scaling_and_its_split():
    add_parts("""
    @regkit.Task.register
    class Taught:
        def __init__(self, teacher: regkit.Model):
            self.teacher = teacher.requires_grad_(False).eval()

        def step(self, model, batch):
            errors = self.teacher(batch[0]).flatten() - batch[1].flatten()
            regkit.log("teacher", errors.abs().mean())
            return (model(batch[0]) - self.teacher(batch[0])).square().mean()
    """)
    source = train(*split_table())
    teacher = f"_name_:mlp,inputs:1,hidden:[4],outputs:1,_init_:{starting_from(source)[0][5:]}"
    task = f"task={{_name_:taught,teacher:{{{teacher}}}}}"
    refusal("in another place", train, *split_table(), task, *both("split_seed=1"))
    other = *LINEAR, *table("b.csv", [40.5, 90, 60])
    expected = train(*other, *scoring(source)).summary["val/mae"]
    assert train(*other, task).summary["val/teacher"] == pytest.approx(expected)


def test_a_run_that_has_taken_an_ancestors_path_is_no_ancestor():
    tuned = train(*split_table(), *starting_from(train(*split_table(), out="base")))
    shutil.rmtree("base")
    time.sleep(1)  # run.json has whole seconds
    train(*split_table(), *both("split_seed=1"), out="base")
    assert train(*split_table(), *scoring(tuned)).summary["val/loss"] == loss(tuned)


def test_a_fork_reports_none_of_its_parents_metrics_as_its_own():
    source = train(*split_table(), "data.test=${data.val}")
    keys = "data.train.split=all", "data.val=null", "data.test=null", "trainer.steps=22"
    for run in (forked := fork(source, *keys), resume(forked, "trainer.steps=23")):
        assert "train/loss" in run.summary
        assert not [name for name in run.summary if name.startswith(("val/", "test/"))]


def test_held_out_data_that_the_source_has_not_seen_is_accepted():
    add_parts("def drawn(split: str, seed: int):\n    return Rows(10 + seed)")
    source = train(*split_table(), *both("val_fraction=0.3"))
    other = *split_table("other.csv", range(50, 80)), *both("split_seed=1")
    for keys in (other, (*split_table(), *both("val_fraction=0.2"))):
        for reader in (scoring(source), starting_from(source)):
            assert train(*keys, *reader).status == "finished"
    table_part = "_name_:csv,path:t.csv,target:price,split:"
    folds = (
        f"data.train={{_name_:kfold,split:train,dataset:{{{table_part}train}}}}",
        "data.val=null",
    )
    folded = train(*LINEAR, *folds)
    assert train(
        *LINEAR,
        *folds,
        "data.may_overlap=false",
        f"data.test={{{table_part}val}}",
        *scoring(folded),
    ).summary["test/loss"]
    keys = *split_table(), *scoring(source), "data.val.split=train"
    refusal("may_overlap", train, *keys)
    on_training_data = train(*keys, "data.may_overlap=true")
    assert on_training_data.summary["val/loss"] != loss(source)

    drawn = "{_name_:'parts.py:drawn',split:"
    data = f"data={{train:{drawn}train,seed:0}},val:{drawn}val,seed:1}}}}", "model.classes=3"
    scored = train(*data, "data.val.seed=2", *scoring(train(*data)))
    assert scored.config["data"]["val"]["seed"] == 2


def test_evaluate_refuses_the_runs_scale_for_data_that_scales_itself():
    add_parts("""
        from pathlib import Path

        class Series(torch.utils.data.TensorDataset):
            def __init__(self, path: Path, seed: int = 0, std: float | None = None):
                values = torch.randn(32, 4, generator=torch.Generator().manual_seed(seed))
                self.std = std or float(path.read_text())
                super().__init__(values * float(path.read_text()) / self.std)

        def in_units(model, batch, std: float):
            return (std * batch[0]).abs().mean() + 0 * model(batch[0]).sum()
    """)
    write("a.txt", "1")
    write("b.txt", "7")
    text = """
        vars: {path: PATH}
        data:
          train: {_name_: "parts.py:Series", path: "${vars.path}"}
          val: {_name_: "parts.py:Series", path: "${vars.path}", seed: 1}
        model: {_name_: "torch.nn:Linear", in_features: 4, out_features: 1}
        task: {_name_: "parts.py:in_units", std: {_from_: data.train.std}}
        trainer: {steps: 1, device: cpu}
    """
    run = regkit.run(write("a.yaml", text.replace("PATH", "a.txt")))
    other, job = write("b.yaml", text.replace("PATH", "b.txt")), scoring(run)
    for file, more in (other, []), ("a.yaml", ["vars.path=b.txt"]):
        with pytest.raises(regkit.ConfigError, match="may be scaled by the new one's"):
            regkit.run(file, [*job, *more])
    own_scale = "job.source=null", starting_from(run)[0]
    for fix in ["data.val.std={_from_:data.train.std}"], own_scale:
        scored = regkit.run(other, [*job, *fix])
        assert scored.summary["val/loss"] == pytest.approx(7 * run.summary["val/loss"])

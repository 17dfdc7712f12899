"""With real models from the hub."""

import json
import pydoc_data.topics
import shutil
import sys
from collections import UserList
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import (
    FIXTURES,
    assert_same_run,
    assert_same_weights,
    cli,
    column,
    mistakes,
    resume,
    train,
    weights,
    write,
)
from torch.utils._python_dispatch import TorchDispatchMode

import regkit
from regkit.components.hf.packed_rows import collate_packed

GPT2 = "distilbert/distilgpt2"
TEXT = "".join(pydoc_data.topics.topics.values())[:20_000]
TINY = f"""
    data:
      train: &text
        {{_name_: tokenized-text, path: text.txt, tokenizer: {GPT2}, context: 16, split: train}}
      val: {{<<: *text, tokenizer: '${{data.train.tokenizer}}', split: val}}
    model:
      {{_name_: hf, auto: causal-lm, model_type: gpt2,
       config: {{n_layer: 1, n_embd: 8, n_head: 2}}}}
    task: causal-lm
    trainer: {{steps: 3, batch_size: 2, eval_samples: 2, threads: 1, device: cpu}}
"""


@pytest.fixture
def tiny():
    write("text.txt", TEXT)
    write("exp.yaml", TINY)


def test_lora_finetune_learns_and_its_exports_give_the_same_logits(tiny):
    import peft
    import transformers

    short = "trainer={steps:6,batch_size:2,eval_every:1,eval_samples:4}", "scheduler=constant"
    windows = "data.train.context=32", "data.val.context=32", "hooks.generate.tokens=2"
    run = regkit.run("lora_finetune", ["vars.path=text.txt", *short, *windows])
    assert column(run, "val/loss")[-1] < column(run, "val/loss")[0]
    assert (run.dir / "checkpoints/step-00000006/model.safetensors").stat().st_size < 3e6
    tokens = transformers.AutoTokenizer.from_pretrained(run.dir / "hf")(
        "A class has", return_tensors="pt"
    )
    load = transformers.AutoModelForCausalLM.from_pretrained
    merged, base = load(run.dir / "hf")(**tokens).logits, load(GPT2)
    assert not torch.allclose(merged, base(**tokens).logits, atol=0.1)
    unmerged = peft.PeftModel.from_pretrained(base, run.dir / "adapter").eval()
    torch.testing.assert_close(merged, unmerged(**tokens).logits, rtol=1e-4, atol=1e-3)


@pytest.mark.slow
def test_an_adapter_keeps_its_base_when_that_run_is_extended(tiny):
    import peft

    def logits(run):
        model = peft.AutoPeftModelForCausalLM.from_pretrained(run.dir / "adapter")
        return model(torch.tensor([[1, 2, 3]])).logits

    base = train("optimizer.lr=0.1", "scheduler=constant", out="base")
    notes = write("base/hf/notes.txt", "mine")
    keys = (
        "model={_name_:hf,auto:causal-lm,source:./base/hf,model_type:null,config:null}",
        "init=lora",
    )
    run = train(*keys)
    before = logits(run)
    resume(base, "trainer.steps=6")
    assert torch.equal(logits(run), before)
    merged = resume(run, "trainer.steps=4").load_model()(torch.tensor([[1, 2, 3]])).logits
    torch.testing.assert_close(logits(run), merged, atol=1e-4, rtol=0)
    assert notes.read_text() == "mine"
    Path("base/hf/model.safetensors").write_bytes(b"")
    with pytest.raises(regkit.UserError, match="damaged: hf/model"):
        train(*keys)


def test_a_hub_id_loads_into_a_module_of_ones_own():
    import transformers

    config = transformers.AutoConfig.from_pretrained(GPT2)
    with regkit.weights.no_init():
        model = transformers.GPT2LMHeadModel(config)
    report = regkit.weights.load_pretrained(model, GPT2, ignore="*.attn.bias")
    assert report.is_complete, report
    theirs = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    torch.testing.assert_close(model.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.usefixtures("project")
def test_lora_on_any_model_resumes_merges_and_knows_its_base():
    base = train(out="base")
    lora = "{_name_:lora,rank:2,dropout:0.2,train_also:head}"
    settings = (
        f"init=[{{_name_:pretrained,source:base}},{lora}]",
        "hooks.ema=true",
        "trainer.micro_batch_size=4",
    )
    run = train(*settings)
    assert weights(run).keys() == weights(base).keys()
    assert not torch.equal(weights(run)["body.0.weight"], weights(base)["body.0.weight"])
    assert torch.equal(weights(run)["body.0.bias"], weights(base)["body.0.bias"])
    scored = train("job=evaluate", f"job.source={run.dir}", settings[0])
    assert scored.summary["val/loss"] == pytest.approx(run.summary["val/loss"], abs=1e-6)
    cli("run", "exp.yaml", *settings, "launcher.processes=2", "--out", "two")
    assert_same_weights("two", run)
    unloaded = train(settings[0], "init.1.export=unload")
    assert torch.equal(weights(unloaded)["body.0.weight"], weights(base)["body.0.weight"])
    assert not torch.equal(unloaded.load_model(20).body[0].weight, weights(base)["body.0.weight"])

    stopped = train(*settings, "hooks.fault.at={9:SIGTERM}")
    assert not any(
        "base_layer" in name
        for name in load_file(stopped.dir / "checkpoints/step-00000009/model.safetensors")
    )
    with pytest.raises(regkit.UserError, match="other base weights"):
        resume(stopped, f"init.0.source={train('seed=5').dir}")
    assert_same_run(resume(stopped), run)
    Path("base").rename("gone")
    torch.testing.assert_close(run.load_model().state_dict(), weights(run))


def test_added_tokens_grow_the_embeddings_and_reach_the_export(tiny):
    import transformers

    tokens = "added_tokens:['<tool>',{content:'<end>',lstrip:true}],special_tokens:{pad:'<pad>'}"
    run = train(
        f"data.train.tokenizer={{source:{GPT2},{tokens},pad_to:50304}}", "trainer.precision=bf16"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.dir / "hf")
    assert (len(tokenizer), tokenizer.pad_token) == (50304, "<pad>")
    assert tokenizer.tokenize("a<tool> <end>") == ["a", "<tool>", " <end>"]
    Path("text.txt").unlink()
    for model in (
        run.load_model(),
        transformers.AutoModelForCausalLM.from_pretrained(run.dir / "hf"),
    ):
        assert (model.lm_head.weight.shape[0], model.dtype) == (50304, torch.float32)
        assert model.lm_head.weight is model.transformer.wte.weight


def test_checkpointed_gradients_and_the_models_own_loss_change_nothing(tiny):
    plain = train()
    assert_same_weights(plain, train("model.gradient_checkpointing=true"), 1e-6)
    assert train("task=hf").summary["val/loss"] == pytest.approx(plain.summary["val/loss"])


def test_text_classification_from_a_library_dataset(tiny):
    rows = [
        {"text": "good " * (n + 1) if n % 2 else "bad", "mood": ["sad", "glad"][n % 2]}
        for n in range(8)
    ]
    write("rows.jsonl", "\n".join(map(json.dumps, rows)))
    data = f"{{_name_:hf-dataset,source:json,files:rows.jsonl,target:mood,tokenizer:{GPT2}}}"
    run = train(
        f"data.train={data}",
        f"data.val={data}",
        "data.may_overlap=true",
        "model.auto=sequence-classification",
        "model.classes={_from_:data.train.classes}",
        "model.config.pad_token_id=0",
        "task=hf",
        "trainer.steps=20",
        "optimizer.lr=0.05",
    )
    assert run.summary["val/accuracy"] == 1
    exported = json.loads((run.dir / "hf/config.json").read_text())
    assert exported["id2label"] == {"0": "glad", "1": "sad"}
    assert exported["label2id"] == {"glad": 0, "sad": 1}


def test_mistakes(tiny, monkeypatch):
    assert "AutoModelForCausalLM" in mistakes("model.auto=casual-lm")["model"]
    assert "either source" in mistakes(f"model.source={GPT2}")["model"]
    with pytest.raises(regkit.UserError, match="Did you mean 'n_layer'"):
        train("model.config.n_layers=2")
    with pytest.raises(regkit.UserError, match=r"ends in 'q_proj'.*c_attn"):
        train("init={_name_:lora,targets:q_proj}")
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "[hf]'" in mistakes("init=lora")["init"]


def test_small_updates_reach_every_weight_under_bf16(tiny):
    keys = "trainer={precision:bf16,steps:5}", "optimizer.lr=1e-5", "scheduler=constant"
    start, run = weights(train(*keys, "trainer.steps=0")), train(*keys)
    name = "transformer.h.0.mlp.c_fc.weight"
    assert (weights(run)[name] != start[name]).float().mean() > 0.99
    state = load_file(run.checkpoints_dir / "step-00000005/state.safetensors")
    assert torch.bfloat16 not in {tensor.dtype for tensor in state.values()}
    assert weights(train(*keys, "model.dtype=bfloat16"))[name].dtype is torch.bfloat16


def test_only_the_frozen_base_under_lora_is_bfloat16(tiny):
    run = train("trainer.precision=bf16", "init={_name_:lora,targets:c_attn,train_also:ln_f}")
    trained = load_file(run.checkpoints_dir / "step-00000003/model.safetensors")
    assert {each.dtype for name, each in trained.items() if name[0] not in "#("} == {torch.float32}
    assert {each.dtype for each in weights(run).values()} == {torch.bfloat16, torch.float32}


STOPPED = "plugins=[parts.py]", "hooks.fault.at={2:SIGTERM}"


@pytest.mark.parametrize(
    "keys",
    [
        ["model={_name_:hf,auto:causal-lm,source:source}"],
        ["init={_name_:pretrained,source:source}"],
    ],
    ids=["source", "scheme"],
)
@pytest.mark.slow
def test_the_generation_config_reaches_the_export_through_a_resume(keys, tiny):
    shutil.copy(FIXTURES / "parts.py", ".")
    shutil.copytree(train().dir / "hf", "source")
    write("source/generation_config.json", '{"eos_token_id": [7, 9]}')
    for run in (train(*keys), resume(train(*keys, *STOPPED))):
        exported = json.loads((run.dir / "hf/generation_config.json").read_text())
        assert exported["eos_token_id"] == [7, 9, 50256]  # and the tokenizer's own
    stopped = train(*keys, *STOPPED)
    for model in (run.load_model(), stopped.load_model(stopped.step)):
        assert model.generation_config.eos_token_id == [7, 9, 50256]
    checkpoint = f"init={{_name_:pretrained,source:{stopped.dir},checkpoint:{stopped.step}}}"
    assert train(checkpoint).load_model().generation_config.eos_token_id == [7, 9, 50256]


def test_a_runs_embeddings_need_its_tokenizer_and_may_grow(tiny):
    def added(*tokens):
        return (
            f"data.train.tokenizer={{source:{GPT2},added_tokens:{list(tokens)}}}",
            "data.val=null",
        )

    source = train(*added("<a>"), out="source")
    init = "init={_name_:pretrained,source:source}", "trainer.steps=0"
    old, new = (weights(e)["lm_head.weight"] for e in (source, train(*added("<a>", "<b>"), *init)))
    torch.testing.assert_close(new, torch.cat([old, old.mean(0, keepdim=True)]))
    by_model = "model={_name_:hf,auto:causal-lm,source:./source/hf,model_type:null,config:null}"
    for reader in (init, [by_model]):
        with pytest.raises(regkit.UserError, match="numbers its tokens differently"):
            train(*added("<b>"), *reader)


def test_under_the_pretrained_scheme_only_what_is_not_loaded_is_initialised(tiny):
    drawn = []

    class Draws(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if torch.Tag.nondeterministic_seeded in func.tags and torch.is_tensor(args[0]):
                drawn.append(args[0].numel())
            return func(*args, **(kwargs or {}))

    shutil.copytree(train().dir / "hf", "source")
    model = "model={_name_:hf,auto:causal-lm,source:source,pretrained:false}"
    init = "init={_name_:pretrained,source:source,ignore:'*.c_fc'}"
    with Draws():
        run = train(model, init, "trainer.steps=0", "data.val=null")
    assert 0 < sum(drawn) < 50257
    spread = weights(run)["transformer.h.0.mlp.c_fc.weight"].std().item()
    assert spread == pytest.approx(0.02, rel=0.3)


def test_causal_lm_keeps_the_auxiliary_loss_and_the_positions():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 20}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(
        **sizes, **heads, output_router_logits=True, router_aux_loss_coef=0.5, initializer_range=0.5
    )
    model, tokens = transformers.MixtralForCausalLM(config).eval(), torch.randint(20, (2, 6))
    batch = {"input_ids": tokens, "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]] * 2)}
    expected = model(**batch, labels=tokens, use_cache=False).loss  # so the documents stay apart
    assert not expected.isclose(model(tokens, labels=tokens).loss)
    torch.testing.assert_close(regkit.Task.load("causal-lm").step(model, batch).loss, expected)


def test_weights_that_do_not_fit_are_refused_unless_they_are_a_new_heads(tiny):
    source = train("trainer.steps=1").dir / "hf"

    def load(auto="causal-lm", **arguments):
        return regkit.Model.load("hf", source=str(source), auto=auto, **arguments)

    for config, module in (
        ({"n_positions": 20}, "transformer.wpe"),
        ({"n_layer": 2}, "transformer.h.1"),
    ):
        with pytest.raises(regkit.UserError, match=rf"from_scratch: \[{module}\]"):
            load(config=config)
        load(config=config, from_scratch=[module])
    with pytest.raises(regkit.UserError, match=r"from_scratch: \[lm_head\]"):
        load(config={"tie_word_embeddings": False})
    load("sequence-classification", classes=["a", "b", "c"]).save_pretrained(
        source := Path("three")
    )
    load("sequence-classification", classes=["a", "b"])


def test_a_stored_lora_run_on_weights_that_do_not_fit_goes_on(tiny):
    source = train("trainer.steps=1").dir / "hf"
    model = f"model={{_name_:hf,auto:causal-lm,source:{source},config:{{n_positions:20}}}}"
    run = train(model, "init={_name_:lora,targets:c_attn}", "model.from_scratch=transformer.wpe")
    text = run.config_file.read_text()
    run.config_file.write_text(text.replace("from_scratch: transformer.wpe", "from_scratch: null"))
    assert resume(run, "trainer.steps=4").load_model(4)


def test_causal_lm_refuses_inputs_that_the_model_would_not_see():
    task, model = regkit.Task.load("causal-lm"), torch.nn.Embedding(9, 9)
    batch = {"input_ids": torch.tensor([[1, 2, 3, 4]])}
    usual = {"position_ids": torch.arange(4)[None], "token_type_ids": torch.zeros(1, 4)}
    assert task.step(model, batch | usual).loss == task.step(model, batch).loss
    for name in usual:
        with pytest.raises(regkit.UserError, match=f"has {name}, which Embedding.forward does not"):
            task.step(model, batch | {name: torch.tensor([[0, 1, 0, 1]])})


@pytest.mark.parametrize(
    "names", ["input_ids", "input_ids position_ids", "input_ids position_ids use_cache"]
)
def test_a_task_of_ones_own_has_to_keep_packed_documents_apart(tiny, names):
    def task(model, batch):
        return model(**{name: batch[name] for name in [*names.split(), "labels"]}).loss

    class Packed(UserList):
        def collate(self, samples):
            return collate_packed(samples, 0)

    rows = Packed([{"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 0, 1]}] * 2)
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 9}
    model = {"_name_": "hf", "auto": "causal-lm", "model_type": "gpt2", "config": sizes}
    config = {"model": model, "task": task, "data": {"train": rows}}
    config["trainer"] = {"steps": 1, "batch_size": 2}
    is_whole = "use_cache" in names
    with nullcontext() if is_whole else pytest.raises(regkit.UserError, match="attend to each"):
        regkit.run(config)


def test_sentence_pairs_keep_their_token_types():
    import transformers

    bert = "google-bert/bert-base-uncased"
    rows = [{"a": "a cat", "b": "it sat down", "y": 0}, {"a": "dogs", "b": "bark", "y": 1}]
    write("rows.jsonl", "\n".join(map(json.dumps, rows)))
    columns = {"inputs": ["a", "b"], "target": "y"}
    pairs = regkit.Dataset.load(
        "hf-dataset", source="json", files="rows.jsonl", tokenizer=bert, **columns
    )
    theirs = transformers.AutoTokenizer.from_pretrained(bert)(
        ["a cat", "dogs"], ["it sat down", "bark"], padding=True
    )
    assert (
        pairs.collate([pairs[0], pairs[1]])["token_type_ids"].tolist() == theirs["token_type_ids"]
    )


def test_an_encoder_decoder_does_not_see_the_completion():
    import transformers

    t5 = "google-t5/t5-small"
    rows = [
        {"prompt": "one two three", "completion": "four"},
        {"prompt": "a", "completion": "b c d"},
    ]
    write("rows.jsonl", "\n".join(map(json.dumps, rows)))
    pairs = regkit.Dataset.load("completions", path=Path("rows.jsonl"), tokenizer=t5)
    config = transformers.AutoConfig.from_pretrained(t5, num_layers=1, num_decoder_layers=1)
    model = transformers.T5ForConditionalGeneration(config).eval()
    prompts, answers = ([row[key] for row in rows] for key in ("prompt", "completion"))
    theirs = pairs.tokenizer(prompts, text_target=answers, padding=True, return_tensors="pt")
    theirs["labels"][theirs["labels"] == config.pad_token_id] = -100
    batch = pairs.collate([pairs[0], pairs[1]])
    output = regkit.Task.load("hf").step(model, batch)
    torch.testing.assert_close(output.loss, model(**theirs).loss)
    assert output.weight == (theirs["labels"] != -100).sum()
    with pytest.raises(regkit.UserError, match="Use task=seq2seq"):
        regkit.Task.load("causal-lm").step(model, batch)

"""Set-ups of `lora` that are too rare for the generated test to draw."""

import peft
import pytest
import torch
import transformers
from support import assert_same_weights, resume, train, train_by_cli, weights, write
from tiny_models import make_source

import regkit

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("experiment")]
ADDS, TIED = "vars.added=[new]", {"tie_word_embeddings": True}
AUTO = transformers.AutoModelForCausalLM
TOKENS = torch.tensor([[7, 16, 8, 9, 1]])


@pytest.fixture
def experiment():
    write("rows.jsonl", '{"prompt": "b", "completion": "new c d"}\n' * 2)
    write(
        "exp.yaml",
        """
        vars: {added: []}
        data:
          train: &rows {_name_: completions, path: rows.jsonl,
                        tokenizer: {source: ./base, added_tokens: "${vars.added}"}}
          val: *rows
          may_overlap: true
        model: {_name_: hf, source: ./base, auto: causal-lm}
        init: {_name_: lora, rank: 2}
        task: causal-lm
        optimizer: {_name_: adamw, lr: 0.05}
        trainer: {steps: 2, batch_size: 2, threads: 1, device: cpu}
        """,
    )


def assert_each_way_has_its_score(run):
    tokens = TOKENS.masked_fill(TOKENS == 16, 16 if run.config["vars"]["added"] else 2)
    base = AUTO.from_pretrained("base")
    base.resize_token_embeddings(max(base.config.vocab_size, int(tokens.max()) + 1))
    on_base = peft.PeftModel.from_pretrained(base, run.dir / "adapter")
    exported = AUTO.from_pretrained(run.dir / "hf")
    for model in (on_base, exported, run.load_model(), run.load_model(run.step)):
        loss = model.eval()(input_ids=tokens, labels=tokens).loss.item()
        assert loss == pytest.approx(run.summary["val/loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings", "keys"),
    [
        ("gpt2", {}, [ADDS, "init.train_also=lm_head"]),
        ("llama", TIED, [ADDS, "init.targets=[q_proj,lm_head]"]),
        ("llama", TIED, ["init.options={target_modules:[lm_head,q_proj]}"]),
        ("llama", TIED, ["init.options={target_modules:'.*(q_proj|lm_head)'}"]),
        ("llama", TIED, ["init.train_also=embed_tokens", "init.options.ensure_weight_tying=true"]),
        ("gpt2", {}, ["init.targets=all-linear", "init.options.lora_bias=true"]),
        ("mixtral", {}, ["init.options={target_parameters:[mlp.experts.gate_up_proj]}"]),
    ],
)
def test_each_way_of_loading_has_the_score_after_a_resume(kind, settings, keys):
    make_source(kind, **settings)
    assert_each_way_has_its_score(resume(train(*keys), "trainer.steps=3"))


@pytest.mark.parametrize(
    "keys",
    [
        ["init.train_also=[wte,lm_head]", "hooks.ema=true"],
        ["init.options.init_lora_weights=pissa"],
        ["init.export=unload"],
    ],
)
def test_a_small_update_survives_a_base_in_bfloat16(keys):
    make_source("gpt2").bfloat16().save_pretrained("base")
    keys = *keys, "trainer.precision=bf16", "optimizer.lr=1e-4"
    run, name = train(*keys), "transformer.h.0.attn.c_attn.weight"
    scored = train(*keys, "job=evaluate", f"job.source={run.dir}")
    assert scored.summary["val/loss"] == run.summary["val/loss"]
    if "pissa" not in keys[0]:  # which rounds what it leaves of the base
        base = AUTO.from_pretrained("base", dtype=torch.float32)
        merged = peft.PeftModel.from_pretrained(base, run.dir / "adapter").merge_and_unload()
        loaded = [run.load_model()] + [AUTO.from_pretrained(run.dir / "hf")] * (
            "unload" not in keys[0]
        )
        for model in loaded:
            torch.testing.assert_close(
                model.get_parameter(name), merged.get_parameter(name), rtol=0, atol=1e-7
            )
            assert model(TOKENS.clamp(max=15)).logits.isfinite().all()


def test_a_run_is_scored_in_another_precision_or_without_lora_and_in_its_own_dtype():
    make_source("llama")
    for trained, scored in (
        ([], ["trainer.precision=bf16"]),
        (["trainer.precision=bf16"], ["init=null"]),
        (["model.dtype=bfloat16"], []),
    ):
        run = train(*trained)
        found = train(*trained, *scored, "job=evaluate", f"job.source={run.dir}").summary
        assert found["val/loss"] == pytest.approx(run.summary["val/loss"], rel=0.02 * bool(scored))


def test_a_heads_new_bias_is_in_the_adapters():
    source = make_source("phi")
    torch.nn.init.normal_(source.lm_head.bias, mean=2)
    source.save_pretrained("base")
    assert_each_way_has_its_score(train(ADDS))


def test_added_tokens_are_trained_in_rows_that_the_source_had_spare():
    before = make_source("llama", vocab_size=24).state_dict()
    run = resume(train(ADDS), "trainer.steps=3")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert (weights(run)[name] != before[name]).any(1).nonzero().tolist() == [[16]]
    assert_each_way_has_its_score(run)


def test_added_tokens_and_a_module_in_full_are_exported_under_fsdp():
    make_source("llama", **TIED)
    keys = ADDS, "init.train_also=norm", "optimizer={_name_:sgd,lr:0.1}"
    sharded = train_by_cli(*keys, "launcher.processes=2", "trainer.strategy=fsdp")
    assert_same_weights(sharded, train(*keys), 1e-5)
    assert_each_way_has_its_score(sharded)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["init.targets=lm_head", "init.options.ensure_weight_tying=true"], "on a tied weight"),
        (["init.options.lora_bias=true"], "no bias to merge"),
        (["init.options.use_qalora=true"], "with the option use_qalora"),
        ([ADDS, "init.targets=lm_head", "init.options.init_lora_weights=pissa"], "added tokens"),
    ],
)
def test_what_would_fail_in_the_export_is_refused_before_the_first_step(keys, cause):
    make_source("llama", **TIED)
    with pytest.raises(regkit.UserError, match=cause):
        train(*keys, out="run")
    assert regkit.Run("run").step == 0

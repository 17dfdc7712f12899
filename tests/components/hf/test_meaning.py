"""The model learns what the user meant, and gives the same for a sample alone as in a batch."""

import json
import math
import runpy
from pathlib import Path

import peft
import pytest
import torch
import transformers
import transformers.modeling_flash_attention_utils as flash
from support import assert_same_weights, cli, resume, train, weights, write
from tiny_models import make_source, make_tokenizer
from torch.nn.functional import scaled_dot_product_attention
from torchmetrics import MeanSquaredError

import regkit
from regkit.components.hf.generation import Generation
from regkit.components.hf.packed_rows import checked_step, collate_packed
from regkit.components.language_tasks import CausalLM, OwnLoss
from regkit.components.lora import Lora
from regkit.weights.adapters import without_adapters

pytestmark = pytest.mark.filterwarnings("ignore")
CLASSIFIER = transformers.AutoModelForSequenceClassification


@pytest.fixture
def classifying():
    rows = [{"text": "b c d e f", "label": "good"}, {"text": "g", "label": "bad"}]
    write("rows.jsonl", "\n".join(map(json.dumps, rows)))
    write(
        "exp.yaml",
        """
        data:
          train: {_name_: hf-dataset, source: json, files: ./rows.jsonl, inputs: text,
                  target: label, tokenizer: ./base}
        model: {_name_: hf, source: ./base, auto: sequence-classification,
                classes: {_from_: data.train.classes}}
        task: hf
        optimizer: {_name_: sgd, lr: 0.1}
        trainer: {steps: 2, batch_size: 2, threads: 1, device: cpu}
        """,
    )


@pytest.fixture
def modelling():
    words = torch.randint(7, 16, (4000,), generator=torch.Generator().manual_seed(0))
    write("text.txt", make_tokenizer().decode(words))
    write(
        "exp.yaml",
        """
        data: {train: {_name_: tokenized-text, path: text.txt, tokenizer: ./base, context: 16}}
        model: {_name_: hf, source: ./base, auto: causal-lm}
        task: causal-lm
        optimizer: {_name_: adamw, lr: 0.02}
        trainer: {steps: 2, batch_size: 16, threads: 1, device: cpu}
        """,
    )


@pytest.mark.usefixtures("classifying")
def test_a_trained_head_keeps_the_order_of_its_classes():
    source = make_source("bert", auto=CLASSIFIER, id2label={0: "GOOD", 1: "BAD"})
    with pytest.raises(regkit.UserError, match=r'classes: \["good", "bad"\]'):
        train()
    with pytest.raises(regkit.UserError, match=r'classes: \["good", "bad"\]'):
        train("model.classes=null")
    run, tokens = train("data.train.classes=[good,bad]", "optimizer.lr=0"), torch.tensor([[7, 8]])
    exported = CLASSIFIER.from_pretrained(run.dir / "hf")
    assert exported.config.id2label == {0: "good", 1: "bad"}
    torch.testing.assert_close(exported(tokens).logits, source(tokens).logits)
    make_source("bert", auto=CLASSIFIER, id2label={0: "sport", 1: "politics"})
    assert train().status == "finished"


@pytest.mark.usefixtures("classifying")
def test_an_exported_classifier_and_its_tokenizer_agree_on_the_padding():
    make_source("gpt2", pad_token_id=9)
    folder = train().dir / "hf"
    model, tokenizer = (
        CLASSIFIER.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    together = model(**tokenizer(["b c d", "g"], padding=True, return_tensors="pt")).logits
    torch.testing.assert_close(together[1:], model(**tokenizer("g", return_tensors="pt")).logits)
    assert_same_weights(folder.parent, train("model.config={pad_token_id:0}"))


@pytest.mark.usefixtures("classifying")
def test_pretrained_goes_on_with_adapters_of_the_same_shape():
    make_source("llama")
    first, tokens = train("init=lora"), torch.tensor([[7, 8]])
    keys = f"init=[{{_name_:lora,rank:%d}},{{_name_:pretrained,source:'{first.dir}/adapter'}}]"
    again = resume(train(keys % 8, "optimizer.lr=0"), "trainer.steps=3")
    assert again.load_model()(tokens).logits.equal(first.load_model()(tokens).logits)
    with pytest.raises(regkit.UserError, match="have r=8, and `lora` has 4"):
        train(keys % 4)
    with_norm = train("init={_name_:lora,train_also:norm}")
    with pytest.raises(regkit.UserError, match="the same targets and train_also"):
        train((keys % 8).replace(str(first.dir), str(with_norm.dir)))
    with pytest.raises(regkit.UserError, match="changes the base"):
        train("init={_name_:lora,export:unload,options:{init_lora_weights:pissa}}")


@pytest.mark.usefixtures("classifying")
def test_an_adapter_names_the_weights_that_it_was_trained_on():
    make_source("llama")
    first, tokens = train(), torch.tensor([[7, 8]])
    run = train(f"init=[{{_name_:pretrained,source:'{first.dir}'}},{{_name_:lora}}]")
    loaded = peft.AutoPeftModel.from_pretrained(run.dir / "adapter")
    torch.testing.assert_close(loaded(tokens).logits, run.load_model()(tokens).logits)


@pytest.mark.usefixtures("classifying")
def test_several_labels_have_their_own_probabilities_and_scores_need_a_problem_type():
    make_source("bert")
    rows = [{"text": "b c d", "label": ["x", "y"]}, {"text": "g", "label": ["y"]}]
    write("rows.jsonl", "\n".join(map(json.dumps, rows)))
    write("new.jsonl", '{"text": "g"}')
    run = train()
    cli("predict", run.dir, "--input", "new.jsonl", "--out", "found.jsonl")
    found = json.loads(Path("found.jsonl").read_text())
    expected = run.load_model()(torch.tensor([[12]])).logits.sigmoid()[0].tolist()
    assert [found["probability/x"], found["probability/y"]] == pytest.approx(expected, abs=1e-5)
    write("rows.jsonl", '{"text": "b", "label": [2.5, 0.5]}\n{"text": "c", "label": [0.1, 3.0]}')
    with pytest.raises(regkit.UserError, match="problem_type"):
        train("model.classes=null")


def test_whole_numbers_for_one_output_are_scores_and_soft_labels_reach_a_metric_as_they_are():
    tokens, task = torch.tensor([[7, 8], [9, 10]]), OwnLoss({"mse": MeanSquaredError()})
    model = make_source("bert", auto=CLASSIFIER, num_labels=1)
    output = task.step(model, {"input_ids": tokens, "labels": torch.tensor([1, 5])})
    assert output.metrics.keys() == {"mse"} and output.metrics["mse"].compute() == output.loss
    kind = {"num_labels": 2, "problem_type": "multi_label_classification"}
    model, labels = make_source("bert", auto=CLASSIFIER, **kind), torch.tensor([[0.9, 0.4]] * 2)
    task.metrics["mse"].reset()
    found = task.step(model, {"input_ids": tokens, "labels": labels}).metrics["mse"].compute()
    torch.testing.assert_close(found, (model(tokens).logits.sigmoid() - labels).square().mean())


def test_whole_floats_are_classes_and_other_labels_are_refused():
    model, batch = make_source("bert", auto=CLASSIFIER), {"input_ids": torch.tensor([[7], [9]])}
    found = OwnLoss().step(model, batch | {"labels": torch.tensor([1.0, 0.0])}).loss
    assert found == model(**batch, labels=torch.tensor([1, 0])).loss
    for wrong in (0.5, 2, -1):
        with pytest.raises(regkit.UserError, match=f"A label is {wrong}, and the head"):
            OwnLoss().step(model, batch | {"labels": torch.tensor([1, wrong])})


def test_a_model_without_a_mask_takes_padding_on_the_right_alone():
    model, tokens = torch.nn.Embedding(9, 9), torch.tensor([[3, 4, 5, 0]])
    batch = {"input_ids": tokens, "attention_mask": (tokens > 0).long()}
    assert CausalLM().step(model, batch).loss == CausalLM().step(model, tokens[:, :3]).loss
    with pytest.raises(regkit.UserError, match="padded on the left"):
        CausalLM().step(model, {name: each.flip(1) for name, each in batch.items()})


def test_adapters_hold_the_statistics_that_training_has_changed():
    write(
        "net.py",
        """
        from collections import OrderedDict
        import torch
        from torch import nn

        def make():
            torch.manual_seed(0)
            layers = OrderedDict(a=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), b=nn.Linear(4, 2))
            return nn.Sequential(layers)

        def rows():
            return [(torch.randn(4) + 3, n % 2) for n in range(8)]
        """,
    )
    write(
        "exp.yaml",
        """
        data: {train: {_target_: net.rows}}
        model: {_target_: net.make}
        init: {_name_: lora, rank: 2}
        task: classification
        trainer: {steps: 2, batch_size: 8}
        """,
    )
    run, inputs = resume(train(), "trainer.steps=4"), torch.ones(2, 4)
    base = runpy.run_path("net.py")["make"]()
    loaded = peft.PeftModel.from_pretrained(base, run.dir / "adapter").eval()
    torch.testing.assert_close(loaded(inputs), run.load_model()(inputs))
    assert run.load_model().norm.weight.equal(torch.ones(4))


def test_weights_that_the_source_has_apart_stay_apart():
    """As flan-t5's, whose config says that they are tied."""
    source = make_source("t5", tokenizer={"pad_token": "<pad>"})
    source.lm_head.weight = torch.nn.Parameter(torch.randn_like(source.lm_head.weight))
    source.save_pretrained("base")
    write("rows.jsonl", '{"source": "b c", "target": "d e"}')
    write(
        "exp.yaml",
        """
        data: {train: {_name_: text-pairs, path: rows.jsonl, tokenizer: ./base}}
        model: {_name_: hf, source: ./base, auto: seq2seq-lm}
        task: seq2seq
        trainer: {steps: 4, batch_size: 1, threads: 1, device: cpu}
        """,
    )
    whole = train()
    assert_same_weights(whole, resume(train("trainer.steps=2"), "trainer.steps=4"))
    torch.testing.assert_close(dict(whole.load_model().state_dict()), weights(whole))
    adds = "data.train.tokenizer={source:./base,added_tokens:[new]}"
    with pytest.raises(regkit.UserError, match="would tie embeddings"):
        train(adds)
    make_source("t5", tokenizer={"pad_token": "<pad>"})
    with pytest.raises(regkit.UserError, match="Take the head out"):
        train(adds, "init={_name_:lora,train_also:lm_head}")
    assert train(adds, "init=lora").status == "finished"


def test_merging_copies_one_layer_at_a_time(monkeypatch):
    model = Lora(targets=["q_proj", "v_proj", "up_proj"]).apply(make_source("llama"))
    live, merge, copies = (
        {each.data_ptr() for each in model.parameters()},
        peft.tuners.lora.Linear.merge,
        [],
    )

    def counting(layer, *arguments, **options):
        copies.append(layer.base_layer.weight.data_ptr() not in live)
        waiting = [e for e in twins[0].modules() if hasattr(e, "lora_A") and not e.merged]
        assert sum(each.base_layer.weight.data_ptr() not in live for each in waiting) == 1
        merge(layer, *arguments, **options)

    def noting(twin, **options):
        twins.append(twin)
        return merge_all(twin, **options)

    twins, merge_all = [], peft.LoraModel.merge_and_unload
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", counting)
    monkeypatch.setattr(peft.LoraModel, "merge_and_unload", noting)
    without_adapters(model)
    assert copies == [True] * 3


@pytest.mark.usefixtures("classifying")
@pytest.mark.slow
def test_verify_loads_each_export():
    make_source("llama")
    keys = "init=lora", "data.train.tokenizer={source:./base,added_tokens:[new]}"
    keys += ("trainer.precision=bf16",)  # in which a new head is not of the base's dtype
    lines = cli("verify", "exp.yaml", *keys).splitlines()
    for way in ("load_model", "hf/", "adapter/ on its base"):
        assert any("same" in each and f"against {way}" in each for each in lines)


@pytest.mark.parametrize("task", ["causal-lm", "hf"])
@pytest.mark.usefixtures("modelling")
def test_an_encoder_is_refused_as_a_causal_model(task):
    make_source("bert")
    with pytest.raises(regkit.UserError, match="sees the tokens that it should predict"):
        train(f"task={task}")
    assert train(f"task={task}", "model.config={is_decoder:true}").status == "finished"


@pytest.mark.usefixtures("modelling")
def test_a_masked_model_cannot_read_noise_off_its_input():
    make_source("bert")
    keys = "model.auto=masked-lm", "task=hf", "trainer={steps:60,log_every:10,micro_batch_size:8}"
    # A tenth of the labelled tokens are left as they are, and the rest tell nothing.
    assert train(*keys).summary["train/loss"] > 0.8 * math.log(9)


@pytest.mark.parametrize("task", ["hf", "seq2seq"])
@pytest.mark.usefixtures("modelling")
def test_an_encoder_decoder_is_refused_on_plain_text(task):
    make_source("bart")
    with pytest.raises(regkit.UserError, match="would read the very text"):
        train("model.auto=masked-lm", f"task={task}")


def test_a_texts_masks_in_an_evaluation_do_not_depend_on_its_batch():
    model, tokenizer = make_source("bert"), make_tokenizer(pad_token="<pad>")
    texts, task = [[*range(7, 16)] * 3, [*range(15, 7, -1)] * 2], OwnLoss(run_tokenizer=tokenizer)

    def total(rows):
        batch = dict(tokenizer.pad({"input_ids": rows}, return_tensors="pt"))
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        output = task.step(model, batch | {"labels": labels})
        return output.loss * output.weight

    torch.testing.assert_close(total(texts), total(texts[:1]) + total(texts[1:]))
    assert total(texts) > 0


def test_a_batch_that_is_masked_already_is_left_alone():
    model, tokenizer = make_source("bert"), make_tokenizer(pad_token="<pad>")
    rows = [{"input_ids": list(range(7, 16))}] * 20
    batch = dict(transformers.DataCollatorForLanguageModeling(tokenizer)(rows))
    assert OwnLoss(run_tokenizer=tokenizer).step(model, batch).loss == model(**batch).loss
    with pytest.raises(regkit.UserError, match="show its labels"):
        OwnLoss().step(model, batch | {"labels": batch["input_ids"]})


@pytest.mark.parametrize(
    "options", [{"max_length": 9}, {"max_new_tokens": 6, "repetition_penalty": 9.0}]
)
def test_generated_text_does_not_depend_on_the_batch(options):
    model, tokenizer = make_source("gpt2"), make_tokenizer(pad_token="b")
    prompts = [[8], [9, 10, 11, 12, 13, 14], [10], [12, 9]]
    batch = dict(tokenizer.pad({"input_ids": prompts}, return_tensors="pt"))
    batch["labels"] = torch.full_like(batch["input_ids"], -100)
    alone = [model.generate(torch.tensor([each]), **options)[0, len(each) :] for each in prompts]
    texts = CausalLM(options, run_tokenizer=tokenizer).predict(model, batch)
    assert texts == [tokenizer.decode(each, skip_special_tokens=True) for each in alone]


def test_an_encoders_padding_is_not_taken_for_its_text():
    model, tokenizer = make_source("t5"), make_tokenizer(pad_token="<pad>")
    options = {"max_new_tokens": 4, "encoder_repetition_penalty": 30.0}
    prompts = [[8], [9, 10, 11, 12, 13, 14], [10], [12, 9]]
    batch = dict(tokenizer.pad({"input_ids": prompts}, return_tensors="pt"))
    alone = [model.generate(torch.tensor([each]), **options)[0] for each in prompts]
    texts = Generation(options, tokenizer).answer(model, batch)
    assert texts == tokenizer.batch_decode(alone, skip_special_tokens=True)


def test_a_text_ends_at_the_models_last_position():
    model, tokenizer = make_source("gpt2", n_positions=9), make_tokenizer(pad_token="<pad>")
    prompts = [[8], [9, 10, 11, 12, 13, 14]]
    batch = dict(tokenizer.pad({"input_ids": prompts}, return_tensors="pt"))
    batch["labels"] = torch.full_like(batch["input_ids"], -100)
    alone = [model.generate(torch.tensor([each]), max_length=9)[0, len(each) :] for each in prompts]
    texts = CausalLM(run_tokenizer=tokenizer).predict(model, batch)
    assert texts == tokenizer.batch_decode(alone, skip_special_tokens=True)


@pytest.fixture
def with_flash(monkeypatch):
    """transformers' own code around flash attention, on plain kernels."""

    def dense(query, key, value, **_):
        assert query.dtype is torch.bfloat16
        heads = (each.transpose(1, 2) for each in (query, key, value))
        return scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).contiguous()

    def by_document(query, key, value, cu_seqlens_q, **_):
        parts = (each.tensor_split(cu_seqlens_q[1:-1].tolist()) for each in (query, key, value))
        return torch.cat([dense(*(e[None] for e in each))[0] for each in zip(*parts, strict=True)])

    kernels = (dense, by_document, None, None, None), (lambda **_: {}, None)
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_, **__: kernels)


@pytest.mark.parametrize("task", [CausalLM, OwnLoss])
@pytest.mark.usefixtures("with_flash")
def test_packed_rows_stay_apart_under_flash_attention(task):
    model = make_source("llama", initializer_range=0.8)
    documents = torch.randint(7, 16, (4, 6), generator=torch.Generator().manual_seed(0))
    positions = torch.arange(6).repeat(2)
    rows = [
        {
            "input_ids": row,
            "position_ids": positions,
            "labels": row.masked_fill(positions == 0, -100),
        }
        for row in documents.view(2, 12)
    ]
    expected, batch = model(documents, labels=documents).loss, collate_packed(rows, 0)
    model.config._attn_implementation_internal = "flash_attention_2"

    class Own:
        def step(self, model, batch):
            return model(**batch).loss

    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(task().step(model, batch).loss, expected, rtol=0.01, atol=0)
        with pytest.raises(regkit.UserError, match="join the rows"):
            checked_step(Own(), model, batch)

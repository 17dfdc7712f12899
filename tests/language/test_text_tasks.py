"""Text in, and text or a label out."""

import csv
import json
from pathlib import Path

import pytest
import tiny_models
import torch
import torchmetrics.functional as measures
import transformers
from support import add_parts, cli, mistakes, train, train_by_cli, write

import regkit

T5, BERT = "google-t5/t5-small", "distilbert/distilbert-base-uncased"
PAIRS = [
    ("The house is wonderful.", "Das Haus ist wunderbar."),
    ("I am here.", "Ich bin {hier}."),
    ("Thank you very much for your help today.", "Vielen Dank für Ihre Hilfe heute."),
    ("Good morning.", "Guten Morgen."),
    ("The cat sleeps.", "Die Katze schläft ein."),
]
PREFIX = "translate English to German: "


@pytest.fixture
def translation():
    write("pairs.jsonl", "\n".join(json.dumps({"source": a, "target": b}) for a, b in PAIRS))
    write(
        "exp.yaml",
        f"""
        data:
          train: &pairs
            {{_name_: text-pairs, path: pairs.jsonl, tokenizer: {T5},
             template: '{PREFIX}{{source}}'}}
          val: *pairs
          may_overlap: true
        model: {{_name_: hf, source: {T5}, auto: seq2seq-lm}}
        task:
          _name_: seq2seq
          generate: {{max_new_tokens: 14}}
          metrics:
            bleu: {{_name_: "torchmetrics.text:SacreBLEUScore"}}
            wer: {{_name_: "torchmetrics.text:WordErrorRate"}}
        optimizer: {{_name_: sgd, lr: 0}}
        trainer: {{steps: 0, batch_size: 2, eval_batch_size: 2, threads: 1, device: cpu}}
        """,
    )


@pytest.mark.slow
def test_each_pair_counts_once_in_metrics_on_generated_text(translation):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    model, texts, losses, count = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5), [], 0, 0
    for source, target in PAIRS:
        batch = tokenizer(PREFIX + source, text_target=target, return_tensors="pt")
        losses += model(**batch).loss.item() * batch["labels"].numel()
        count += batch["labels"].numel()
        made = model.generate(batch["input_ids"], max_new_tokens=14)[0]
        texts.append(tokenizer.decode(made, skip_special_tokens=True))
    targets = [target for _, target in PAIRS]
    expected = {
        "val/loss": losses / count,
        "val/exact_match": sum(map(str.__eq__, texts, targets)) / 5,
        "val/bleu": measures.text.sacre_bleu_score(texts, [[each] for each in targets]).item(),
        "val/wer": measures.text.word_error_rate(texts, targets).item(),
    }
    assert all(0 < each < 3 for each in expected.values())
    two, one_each = "launcher.processes=2", "trainer={exact:true,micro_batch_size:1}"
    sharded = "trainer.strategy=fsdp", "trainer.fsdp.wrap=T5Block"
    for run in (train_by_cli(two), train_by_cli(two, one_each), train_by_cli(two, *sharded)):
        assert {name: run.summary[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    write("new.jsonl", "\n".join(json.dumps({"source": source}) for source, _ in PAIRS))
    cli("predict", run.dir, "--input", "new.jsonl", "--out", "out.csv")
    with open("out.csv", encoding="utf-8-sig") as file:
        rows = [(row["source"], row["prediction"]) for row in csv.DictReader(file)]
    assert rows == [(source, text) for (source, _), text in zip(PAIRS, texts, strict=True)]


def test_a_cut_side_keeps_its_end_and_mistakes_are_named(translation):
    options = {"path": Path("pairs.jsonl"), "tokenizer": T5, "context": 5, "too_long": "truncate"}
    pairs = regkit.Dataset.load("text-pairs", **options)
    cut = pairs.tokenizer(PAIRS[2][0], text_target=PAIRS[2][1], truncation=True, max_length=5)
    assert all(pairs[2][name].tolist() == cut[name] for name in ("input_ids", "labels"))
    assert "Did you mean 'num_beams'" in mistakes("task.generate.num_beam=2")["task"]
    assert "out of step" in mistakes("trainer.strategy=deepspeed")["task"]
    with pytest.raises(regkit.UserError, match="need an encoder-decoder"):
        train("model={_name_:gpt,vocab_size:8}", "task=causal-lm")


@pytest.mark.parametrize(("task", "no", "yes"), [("hf", "no", "yes"), ("classification", "0", "1")])
def test_a_text_classifier_gets_its_f1_from_a_csv(task, no, yes):
    words = ["good", "bad", "fine", "poor", "so so"]
    rows = [
        (f"a {words[n % 5]} film" + "!" * (n % 3), yes if n % 5 in (0, 2) or n == 3 else no)
        for n in range(23)
    ]
    write("t.csv", "\n".join(["text,liked", *map(",".join, rows)]))
    write(
        "exp.yaml",
        f"""
        data:
          train: &table {{_name_: hf-dataset, source: csv, files: t.csv, target: liked,
                         tokenizer: {BERT}}}
          val: *table
          may_overlap: true
        model: {{_name_: hf, auto: sequence-classification, model_type: distilbert,
                config: {{dim: 16, hidden_dim: 8, n_layers: 1, n_heads: 1,
                         initializer_range: 0.2}}}}
        task:
          _name_: {task}
          metrics:
            f1: {{_name_: "torchmetrics:F1Score", task: binary}}
            macro: {{_name_: "torchmetrics:F1Score", task: multiclass, num_classes: 2,
                    average: macro}}
        optimizer: {{lr: 0.01}}
        trainer: {{steps: 40, batch_size: 8, threads: 1, device: cpu}}
        """,
    )
    run = train()
    write("new.csv", "\n".join(["text", *(text for text, _ in rows)]))
    cli("predict", run.dir, "--input", "new.csv", "--out", "out.jsonl")
    guesses = [
        str(json.loads(line)["prediction"]) for line in Path("out.jsonl").read_text().splitlines()
    ]
    pairs = list(zip(guesses, (label for _, label in rows), strict=True))
    wrong = sum(guess != label for guess, label in pairs)
    scores = [2 * (n := pairs.count((name, name))) / (2 * n + wrong) for name in (no, yes)]
    assert 0.5 < scores[1] < 1
    assert run.summary["val/f1"] == pytest.approx(scores[1])
    assert run.summary["val/macro"] == pytest.approx(sum(scores) / 2)


def test_classification_gives_a_model_its_entries_or_the_mapping():
    class ByName(torch.nn.Module):
        def forward(self, scores):
            return scores

    class Whole(torch.nn.Module):
        def forward(self, batch):
            return batch["scores"]

    task = regkit.Task.load("classification")
    batch = {"scores": torch.eye(3), "label": torch.tensor([0, 1, 1]), "id": ["a", "b", "c"]}
    for model in (ByName(), Whole()):
        assert task.step(model, batch).metrics["accuracy"] == pytest.approx(2 / 3)
    with pytest.raises(regkit.UserError, match="needs numbers under 'labels'"):
        task.step(ByName(), {"scores": torch.eye(3)})


def test_a_dataset_of_ones_own_needs_only_its_tokenizer(project):
    add_parts(
        """
        @regkit.Dataset.register
        class Words(list):
            def __init__(self):
                from transformers import AutoTokenizer
                self.tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
                self.tokenizer.add_tokens(["<x>"])
                super().__init__([torch.tensor(self.tokenizer.encode("a <x> b"))] * 8)
        """
    )
    model = "model={_name_:hf,auto:causal-lm,model_type:gpt2,config:{n_layer:1,n_embd:4,n_head:1}}"
    run = train("data={train:words,val:null}", model, "task=causal-lm", "trainer.steps=1")
    assert run.load_model().lm_head.out_features == 50258


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("prompts", [(3, 5), (8, 8)], ids=["answers", "no label"])
def test_logits_are_left_out_where_no_row_has_a_label(kind, prompts):
    auto, sizes = tiny_models.MODELS[kind]
    model = auto.from_config(transformers.AutoConfig.for_model(kind, vocab_size=16, **sizes))
    tokens, places = torch.randint(16, (2, 8)), torch.arange(8)
    mask = (places < torch.tensor([[6], [8]])).long()
    labels = tokens.masked_fill((places < torch.tensor(prompts)[:, None]) | (mask == 0), -100)
    batch, widths = {"input_ids": tokens, "attention_mask": mask, "labels": labels}, []
    model.lm_head.register_forward_hook(lambda *call: widths.append(call[-1].shape[1]))

    def gradients(loss):
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    task = regkit.Task.get_value_from_registry("causal-lm")
    few = gradients(task().step(model, batch).loss)
    assert widths[-1] == (5 if prompts[0] == 3 else 1)
    torch.testing.assert_close(few, gradients(task(all_logits=True).step(model, batch).loss))
    assert widths[-1] == 8
    if prompts[0] == 3:
        torch.testing.assert_close(few, gradients(model(**batch).loss))

"""A drawn fine-tuning takes the updates of transformers' or TRL's trainer, and has its score."""

import json
import os
import random
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import trl
import yaml
from support import resume, train, write
from tiny_models import WORDS, make_source

import regkit

pytestmark = pytest.mark.filterwarnings("ignore")
RATE, STEPS, CLASSES = 0.1, 3, ["no", "perhaps", "yes"]
AUTO = {
    "causal-lm": transformers.AutoModelForCausalLM,
    "seq2seq-lm": transformers.AutoModelForSeq2SeqLM,
    "sequence-classification": transformers.AutoModelForSequenceClassification,
}
TARGETS = {"llama": "q_proj", "gpt2": "c_attn", "bert": "query", "bart": "q_proj", "t5": "q"}
EMBEDDINGS = {"llama": "embed_tokens", "gpt2": "wte", "bert": "word_embeddings"}
NORMS = {
    "llama": "input_layernorm",
    "gpt2": "ln_f",
    "bert": "LayerNorm",
    "bart": "final_layer_norm",
    "t5": "final_layer_norm",
}
OPTIONS = [{}] * 3 + [{"use_dora": True}, {"use_rslora": True}, {"bias": "all"}]
OPTIONS += [{"init_lora_weights": each} for each in ("pissa", "pissa_niter_1", "olora")]


def draw(rng):
    pick, kind = rng.choice, rng.choice(["llama", "llama", "gpt2", "bert", "bart", "t5"])
    form = {"bert": "classes", "bart": "text-pairs", "t5": "text-pairs"}.get(kind)
    form = form or pick(["completions", "chat", "classes"])
    drawn = {"kind": kind, "form": form, "tied": rng.random() < 0.6, "adds": rng.random() < 0.35}
    drawn["tied"] |= form == "text-pairs"  # or transformers fails to resize them
    drawn["pad"] = "<pad>" if kind in ("bert", "bart", "t5") else pick([None, "<pad>", "<end>"])
    drawn |= {"side": pick(["left", "right"]), "packs": form == "chat" and rng.random() < 0.5}
    lora = {"rank": 2, "alpha": 4, "targets": [TARGETS[kind]], "train_also": []}
    lora |= {"options": pick(OPTIONS), "export": pick(["merge", "merge", "unload"])}
    layers = [*filter(None, [EMBEDDINGS.get(kind)])] + ["lm_head"] * (form != "classes")
    if "init_lora_weights" in lora["options"]:
        lora["export"] = "merge"
    elif "use_dora" in lora["options"] and form == "text-pairs":
        pass  # DoRA divides by the norm of the padding's row, which is 0
    elif rng.random() < 0.45 and (layer := pick(layers)):
        lora[pick(["targets", "train_also"])].append(layer)
    if form == "text-pairs" and "lm_head" in lora["targets"] + lora["train_also"]:
        drawn["adds"] = False  # which is refused
    lora["train_also"] += [NORMS[kind]] * (rng.random() < 0.2)
    return drawn | {"lora": lora if rng.random() < 0.85 else None}


def draw_rows(rng, drawn):
    words = ["a", *WORDS[7:], *["<new>", "<newer>"] * 2 * drawn["adds"]]

    def text():
        return " ".join(rng.choices(words, k=rng.randint(1, 6)))

    rows = [{"prompt": text(), "completion": text(), "label": CLASSES[n % 3]} for n in range(6)]
    for row in rows if drawn["form"] == "chat" else ():
        turns = zip(["user", "assistant"], [row.pop("prompt"), row.pop("completion")], strict=True)
        row["messages"] = [{"role": role, "content": content} for role, content in turns]
        del row["label"]
    return rows


def auto_of(drawn):
    return {"classes": "sequence-classification", "text-pairs": "seq2seq-lm"}.get(
        drawn["form"], "causal-lm"
    )


def write_experiment(drawn, rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tokenizer = {"source": "./base", "added_tokens": ["<new>", "<newer>"] * drawn["adds"]}
    data = {"_name_": drawn["form"], "path": "rows.jsonl", "tokenizer": tokenizer}
    model = {"_name_": "hf", "source": "./base", "auto": auto_of(drawn)}
    if drawn["form"] == "classes":
        data = {"_name_": "hf-dataset", "source": "json", "files": "./rows.jsonl"}
        data |= {"tokenizer": tokenizer, "inputs": "prompt", "target": "label"}
        model["classes"] = {"_from_": "data.train.classes"}
    data |= {"source": "prompt", "target": "completion"} if drawn["form"] == "text-pairs" else {}
    packed = data | {"packing": True, "context": 200} if drawn["packs"] else data
    config = {
        "plugins": ["start.py"],
        "data": {"train": packed, "val": dict(data), "may_overlap": True},
        "model": model,
        "init": drawn["lora"] and {"_name_": "lora"} | drawn["lora"],
        "task": {"classes": "hf", "text-pairs": "seq2seq"}.get(drawn["form"], "causal-lm"),
        "optimizer": {"_name_": "sgd", "lr": RATE, "momentum": 0, "weight_decay": 0},
        "hooks": {"start": True},
        "trainer": {"steps": STEPS - 1, "batch_size": 6, "threads": 1, "device": "cpu"},
    }
    Path("exp.yaml").write_text(yaml.safe_dump(config))
    write(
        "start.py",
        """
        import regkit, torch

        @regkit.Hook.register
        class Start:
            def around_step(self, step):
                if step.number == 1:
                    torch.save(step.model.state_dict(), "start.pt")
                yield
        """,
    )


def samples_of(rows, drawn, tokenizer):
    def ids(text):
        return tokenizer(text)["input_ids"]

    for row in rows:
        if drawn["form"] == "chat":
            made = tokenizer.apply_chat_template(row["messages"], return_assistant_tokens_mask=True)
            pairs = zip(made["input_ids"], made["assistant_masks"], strict=True)
            yield made["input_ids"], [token if is_on else -100 for token, is_on in pairs]
        elif drawn["form"] == "completions":
            prompt, answer = ids(row["prompt"]), ids(row["completion"] + " <end>")
            yield prompt + answer, [-100] * len(prompt) + answer
        elif drawn["form"] == "text-pairs":
            yield ids(row["prompt"]), ids(row["completion"])
        else:
            yield ids(row["prompt"]), CLASSES.index(row["label"])


@torch.no_grad()
def score(model, samples):
    """The mean over the labels, with each sample alone."""
    total = count = 0
    for tokens, labels in samples:
        labels = torch.tensor([labels])
        loss = model.eval()(input_ids=torch.tensor([tokens]), labels=labels).loss
        total, count = total + loss * (labels != -100).sum(), count + (labels != -100).sum()
    return float(total / count)


def load_base(drawn, source, tokenizer):
    options = {"num_labels": 3} if drawn["form"] == "classes" else {}
    model = AUTO[auto_of(drawn)].from_pretrained(source, **options)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    if drawn["form"] == "classes":
        model.config.pad_token_id = tokenizer.pad_token_id
    return model


def train_with_trainer(drawn, rows, samples, tokenizer):
    """Start from regkit's first weights, since heads and adapters are drawn at random."""
    model = load_base(drawn, "base", tokenizer)
    if lora := drawn["lora"]:
        whole, inputs = [*lora["train_also"]], EMBEDDINGS.get(drawn["kind"])
        if drawn["form"] == "classes":
            whole += ["classifier", "bert.pooler.dense"] if drawn["kind"] == "bert" else ["score"]
        covered = {inputs, "lm_head"} & {*whole, *lora["targets"]}
        if covered and drawn["form"] != "classes":
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
            model.config.tie_word_embeddings = drawn["form"] == "text-pairs"
        embeddings = {model.get_input_embeddings(), model.get_output_embeddings()}
        if model.config.tie_word_embeddings and not covered and drawn["form"] != "classes":
            embeddings = {model.get_input_embeddings()}
        layers = [name for name, each in model.named_modules() if each in embeddings]
        added = {
            n: [16, 17] for n in layers if n.rpartition(".")[2] not in covered and drawn["adds"]
        }
        config = peft.LoraConfig(
            r=2,
            lora_alpha=4,
            target_modules=lora["targets"],
            modules_to_save=whole,
            trainable_token_indices=added or None,
            **lora["options"],
        )
        model = peft.get_peft_model(model, config)
    model.load_state_dict(torch.load("start.pt"))
    usual = {"max_steps": STEPS, "per_device_train_batch_size": 6, "learning_rate": RATE}
    usual |= {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0}
    usual |= {"use_cpu": True, "save_strategy": "no", "report_to": []}
    # TRL gets the rows as they are in the file. It reads the head's weights, so none is wrapped.
    if drawn["form"] == "chat" and type(model.lm_head) is torch.nn.Linear:
        plain = {"bf16": False, "gradient_checkpointing": False, "loss_type": "nll"}
        arguments = trl.SFTConfig(**usual, **plain, assistant_only_loss=True)
        dataset = datasets.Dataset.from_list(rows)
        trl.SFTTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer).train()
        return model
    arguments = transformers.TrainingArguments(**usual, remove_unused_columns=False)
    collator = transformers.DataCollatorForSeq2Seq
    collator = transformers.DataCollatorWithPadding if drawn["form"] == "classes" else collator
    dataset = [{"input_ids": tokens, "labels": labels} for tokens, labels in samples]
    transformers.Trainer(model, arguments, collator(tokenizer), dataset).train()
    return model


@pytest.mark.parametrize("number", range(int(os.environ.get("TUNINGS", 10))))
def test_it_equals_the_trainer_and_each_way_of_loading_has_its_score(number):
    rng = random.Random(f"{os.environ.get('SEED', 0)} {number}")
    print(drawn := draw(rng))
    rows, padding = (
        draw_rows(rng, drawn),
        {"pad_token": drawn["pad"], "padding_side": drawn["side"]},
    )
    make_source(drawn["kind"], tokenizer=padding, tie_word_embeddings=drawn["tied"])
    write_experiment(drawn, rows)
    run = resume(train(), f"trainer.steps={STEPS}")

    tokenizer = transformers.AutoTokenizer.from_pretrained("base", padding_side="right")
    tokenizer.add_tokens(["<new>", "<newer>"] * drawn["adds"])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    samples = list(samples_of(rows, drawn, tokenizer))
    loaded = {"the Trainer": train_with_trainer(drawn, rows, samples, tokenizer)}
    loaded |= {"load_model": run.load_model(), "checkpoint": run.load_model(STEPS)}
    sources = {"pretrained": run.dir}
    if drawn["lora"]:
        base = load_base(drawn, "base", tokenizer)
        loaded["adapter/"] = peft.PeftModel.from_pretrained(base, run.dir / "adapter")
        sources["pretrained from adapter/"] = run.dir / "adapter"
    if not drawn["lora"] or drawn["lora"]["export"] == "merge":
        loaded["hf/"] = AUTO[auto_of(drawn)].from_pretrained(run.dir / "hf")
    scores = {name: score(model, samples) for name, model in loaded.items()}
    alone = "trainer.eval_batch_size=1"
    scores["evaluate"] = train("job=evaluate", f"job.source={run.dir}", alone).summary["val/loss"]
    for name, source in sources.items():
        keys = f"init={{_name_:pretrained,source:'{source}'}}", "optimizer.lr=0", "trainer.steps=1"
        try:
            scores[name] = train(*keys).summary["val/loss"]
        except regkit.UserError as error:
            assert name == "pretrained" and "needs that run's own model" in str(error)
    assert scores == pytest.approx(dict.fromkeys(scores, run.summary["val/loss"]), rel=2e-4)

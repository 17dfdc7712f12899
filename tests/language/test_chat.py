"""The dataset `chat`, with SmolLM2's tokenizer, and the shipped experiments that fine-tune."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
from support import assert_same_run, cli, column, resume, train, train_by_cli, write

import regkit
from regkit.components.hf.packed_rows import pack

SMOL, END = "HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>"
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {}}}
CALL = {"type": "function", "function": {"name": "weather", "arguments": '{"town": "Köln"}'}}
WITH_TOOLS = {
    "tools": [WEATHER],
    "messages": [
        {"role": "user", "content": "How is the weather?"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": "rain"},
        {"role": "assistant", "content": [{"type": "text", "text": "It rains 🌧"}]},
        {"role": "user", "content": "It rains 🌧"},
        {"role": "assistant", "content": "Yes."},
    ],
}
MARKED = """{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}
{{- ' ' + m.content }}
{%- for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}
{{- '<|im_end|>' }}{% endgeneration %}{% else %} {{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}
{%- endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"""
UNMARKED = re.sub(r"\{% (end)?generation %\}", "", MARKED)


def said(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


def save(records, path="chat.jsonl"):
    return write(path, "\n".join(map(json.dumps, records)))


def load(*records, template=None, **options):
    options |= {"chat_template": write("t.jinja", template)} if template else {}
    return regkit.Dataset.load("chat", path=save(records), **{"tokenizer": SMOL} | options)


def learned(dataset, index=0):
    text = dataset.decode(token if token >= 0 else 0 for token in dataset[index]["labels"])
    return list(filter(None, text.split("<|endoftext|>")))


def test_an_unmarked_template_learns_each_answer_with_its_end():
    talk = said("One?", "One?", "Two?", "Zwei é\nB")
    dataset = load(talk)
    assert learned(dataset) == [f"One?{END}", f"Zwei é\nB{END}"]
    expected = dataset.tokenizer.apply_chat_template(talk["messages"], return_dict=True)
    assert dataset[0]["input_ids"].tolist() == expected["input_ids"]
    assert learned(load(talk, train_on="last")) == [f"Zwei é\nB{END}"]
    assert load(talk, train_on="all")[0]["labels"].tolist() == expected["input_ids"]
    talk["messages"][3]["weight"] = 0
    assert learned(load(talk)) == [f"One?{END}"]


@pytest.mark.parametrize(
    "template",
    [
        MARKED,
        UNMARKED,
        MARKED.replace("{{- '<|im_end|>' }}{% endgeneration %}", "{%- endgeneration %}<|im_end|>"),
    ],
    ids=["marked", "unmarked", "end outside the marks"],
)
def test_the_masks_are_those_that_transformers_reads_from_marks(template):
    dataset, messages = load(WITH_TOOLS, template=template), json.loads(json.dumps(WITH_TOOLS))
    messages = messages["messages"]
    messages[1]["content"], messages[3]["content"] = "", "It rains 🌧"
    messages[1]["tool_calls"][0]["function"]["arguments"] = {"town": "Köln"}
    expected = dataset.tokenizer.apply_chat_template(
        messages,
        tools=[WEATHER],
        chat_template=MARKED,
        return_dict=True,
        return_assistant_tokens_mask=True,
    )
    assert dataset[0]["input_ids"].tolist() == expected["input_ids"]
    assert (dataset[0]["labels"] >= 0).tolist() == list(map(bool, expected["assistant_masks"]))
    assert '{"town": "Köln"}}</call>' + END in learned(dataset)[0]


@pytest.mark.parametrize(
    ("before", "after", "last"),
    [
        ("{{ '<think></think>' * (loop.last and m.role == 'assistant') }}", "", "<think></think>"),
        ("", "{% if not add_generation_prompt %}<repo_name>{% endif %}", ""),
    ],
)
def test_a_template_that_writes_the_last_turn_differently(before, after, last):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}" + before + "{{ m.content }}"
        "<|im_end|>{% endfor %}{{ '<|im_start|>assistant\\n' * add_generation_prompt }}" + after
    )
    first, second = learned(load(said("a", "b c", "d", "e"), template=template))
    assert first == f"b c{END}" and second.startswith(f"{last}e{END}")


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (WITH_TOOLS, "does not write tool calls"),
        (said("a", "b") | {"tools": [WEATHER]}, "does not list the tools"),
        (said("a"), "no turn of the assistant"),
        ({"conversations": []}, "no list of messages in 'messages'"),
        ({"messages": [{"role": "gpt", "content": "a"}]}, "has the role 'gpt'"),
        (said("a", 5), "has no text in 'content'"),
    ],
)
def test_what_would_be_lost_is_refused_with_its_line(record, words):
    with pytest.raises(regkit.UserError, match=f"Line 2 of .*{words}"):
        load(said("a", "b"), record)


PLAIN = (
    "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.role }}: {{ m.content }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant: <think>{% endif %}"
)


def test_a_template_without_an_end_whose_prompt_opens_a_thought():
    assert learned(load(said("a", "b", "c", "d"), template=PLAIN)) == [" b<|im_start|>", f" d{END}"]
    talk = said("In French?", "Oui")
    talk["messages"].insert(0, {"role": "system", "content": "Answer in French"})
    with pytest.raises(regkit.UserError, match="does not write the system's turn"):
        load(talk, template=PLAIN)


def test_a_tokenizer_without_a_template_and_a_long_conversation():
    with pytest.raises(regkit.UserError, match="has no chat template"):
        load(said("a", "b"), tokenizer="distilbert/distilgpt2")
    records = said("a", "b"), said("a", "b " * 50)
    with pytest.raises(regkit.UserError, match=r"1 of 2 conversations, from number 2"):
        load(*records, context=50)
    assert len(load(*records, context=50, too_long="drop")) == 1
    assert len(load(records[0], said("a " * 50, "b"), context=50, too_long="truncate")) == 1
    assert len(load(said("a " * 50), context=50, unlabelled=True)[0]["input_ids"]) > 50
    assert len(load(*records, context=50, too_long="truncate")[1]["labels"]) == 50


def test_packing_fills_the_rows_and_loses_nothing():
    lengths = torch.randint(1, 101, (500,), generator=torch.Generator().manual_seed(0)).tolist()
    rows = pack(lengths, 100)
    assert sorted(each for row in rows for each in row) == list(range(500))
    assert max(sum(lengths[each] for each in row) for row in rows) == 100
    rooms = [100] * 500
    for length in sorted(lengths, reverse=True):  # first fit
        rooms[next(at for at, room in enumerate(rooms) if room >= length)] -= length
    assert len(rows) <= 500 - rooms.count(100)


@pytest.fixture
def experiment(project):
    save([said(f"{n} " * (n % 4), "yes " * (1 + n % 5), *["so", "ok"] * (n % 2)) for n in range(9)])
    write(
        "exp.yaml",
        f"""
        plugins: [parts.py]
        data:
          train: &chat
            {{_name_: chat, path: chat.jsonl, tokenizer: {SMOL}, context: 150, packing: true}}
          val: {{<<: *chat, packing: false}}
          test: *chat
          may_overlap: true
        model:
          _name_: hf
          auto: causal-lm
          model_type: llama
          config: {{vocab_size: 49152, hidden_size: 8, intermediate_size: 8, num_hidden_layers: 1,
                   num_attention_heads: 2, num_key_value_heads: 2, initializer_range: 0.5}}
        task: causal-lm
        trainer: {{steps: 4, batch_size: 2, micro_batch_size: 1, threads: 1, device: cpu}}
        """,
    )


@pytest.mark.parametrize("task", ["causal-lm", "hf"])
@pytest.mark.slow
def test_the_packed_loss_is_each_conversations_own(experiment, task):
    run = train(f"task={task}", "trainer={steps:1,eval_batch_size:3}")
    model, alone = (
        run.load_model(),
        regkit.Dataset.load("chat", path=Path("chat.jsonl"), tokenizer=SMOL),
    )
    batches = [alone.collate([alone[index]]) for index in range(9)]
    counts = torch.stack([(batch["labels"] >= 0).sum() for batch in batches])
    losses = torch.stack([model(**batch).loss for batch in batches])
    expected = pytest.approx(((losses * counts).sum() / counts.sum()).item(), rel=1e-6)
    assert run.summary["test/loss"] == expected and run.summary["val/loss"] == expected


@pytest.mark.slow
def test_the_export_stops_where_a_turn_ends(experiment):
    other = "data.train={tokenizer:{source:" + SMOL + ",special_tokens:{eos:'<repo_name>'}}}"
    keys = "model.config.eos_token_id=0", "data={val:null,test:null}", "trainer.precision=bf16"
    stops = json.loads((train(other, *keys).dir / "hf/generation_config.json").read_text())
    assert load(said("a", "b")).decode(stops["eos_token_id"]) == f"<|endoftext|><repo_name>{END}"


@pytest.mark.parametrize(
    "model",
    [
        "{_name_:hf,auto:causal-lm,model_type:bloom,config:{vocab_size:49152,hidden_size:8,n_head:2,"
        "n_layer:1}}",
        "{_name_:gpt,vocab_size:49152,context:150,layers:1,heads:1,width:4}",
    ],
    ids=["bloom", "gpt"],
)
def test_a_model_that_attends_across_conversations_is_refused(experiment, model):
    with pytest.raises(regkit.UserError, match="attend to each other"):
        train(f"model={model}", "trainer.precision=bf16")


@pytest.mark.slow
def test_packed_rows_hold_through_a_resume_workers_and_processes(experiment):
    keys = "trainer.exact=true", "model.config.attention_dropout=0.3", "data.val=null"
    stop = "hooks.fault.at={2:SIGTERM}", "launcher.processes=2", "trainer.workers=1"
    stopped = train_by_cli(*keys, *stop, expect=143)
    assert_same_run(resume(stopped, "launcher.processes=1"), train(*keys))
    assert "The check passed" in cli("check", "exp.yaml", "--build")


@pytest.mark.slow
def test_chat_finetune_learns_and_predicts_what_generate_gives():
    import transformers

    save([said(f"What is {n}?", f"Beep {n}.") for n in range(6)])
    short = "trainer={steps:4,batch_size:1,eval_every:1}", "optimizer.lr=2e-3"
    run = regkit.run("chat_finetune", ["vars.path=chat.jsonl", "vars.context=90", *short])
    assert column(run, "val/loss")[-1] < 0.7 * column(run, "val/loss")[0]
    asked = [said("What is 7?"), said("Hi", "Hello", "And what is the next number after 41?", "?")]
    few = "task.generate={max_new_tokens:5}", "trainer.eval_batch_size=2"
    cli("predict", run.dir, "--input", save(asked, "new.jsonl"), *few, "--out", "out.jsonl")
    cli("predict", run.dir, "--input", "new.jsonl", "task=hf", *few, "--out", "by-hf.jsonl")
    assert Path("by-hf.jsonl").read_text() == Path("out.jsonl").read_text()
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.dir / "hf")
    model = transformers.AutoModelForCausalLM.from_pretrained(run.dir / "hf")
    for record, line in zip(asked, Path("out.jsonl").read_text().splitlines(), strict=True):
        prompt = tokenizer.apply_chat_template(
            record["messages"][:3],
            add_generation_prompt=True,
            return_dict=True,
            return_tensors="pt",
        )
        made = model.generate(**prompt, max_new_tokens=5)[0, prompt["input_ids"].shape[1] :]
        assert json.loads(line)["prediction"] == tokenizer.decode(made, skip_special_tokens=True)


@pytest.mark.slow
def test_dpo_starts_at_ln_2_and_learns_the_preference():
    save([{"prompt": f"Say {n}", "chosen": "Beep.", "rejected": "Boop!"} for n in range(5)])
    short = "trainer={steps:2,batch_size:1,micro_batch_size:1}", "optimizer.lr=1e-3"
    run = regkit.run("dpo", ["vars.path=chat.jsonl", *short])
    assert column(run, "train/loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert run.summary["val/loss"] < 0.68 and run.summary["val/accuracy"] == 1

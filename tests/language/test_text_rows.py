"""The forms of files, templates and the token cache of `chat`, `completions` and `text-pairs`."""

import gzip
import json
import logging
import os
import pickle
import re
import shutil
import signal
from importlib.metadata import distribution
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet
from support import write

import regkit
from regkit.components.hf import token_store
from regkit.components.hf.parallel import map_in_order
from regkit.components.hf.tokenizer import Token, Tokenizer
from regkit.runtime import active

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content | trim }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
    "</s>{% endgeneration %}{% else %}{{ m.content }}</s>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
UNMARKED = TEMPLATE.replace("{% generation %}", "").replace("{% endgeneration %}", "")


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """A tokenizer with a token for each ASCII character."""
    import tokenizers
    import transformers

    vocabulary = {each: n for n, each in enumerate(["<unk>", "<s>", "</s>", *map(chr, range(128))])}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    made.decoder = tokenizers.decoders.Fuse()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    folder = tmp_path_factory.mktemp("letters")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, chat_template=UNMARKED, **special
    ).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def load(letters):
    def load(name, rows, **options):
        if not isinstance(rows, Path):
            rows = Path(write("rows.jsonl", "\n".join(map(json.dumps, rows))))
        return regkit.Dataset.load(name, path=rows, **{"tokenizer": letters} | options)

    return load


def shown(dataset):
    """Return each sample's text, and the text that is learned."""
    samples = [dataset[index] for index in range(len(dataset))]
    pairs = [(each["input_ids"], each.get("labels", each["input_ids"])) for each in samples]
    return [(dataset.decode(tokens), dataset.decode(own[own >= 0])) for tokens, own in pairs]


def said(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def calling(**arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return [*said("go"), {"role": "assistant", "tool_calls": [call]}]


def saved_as(form, rows):
    file, lines = Path(f"rows.{form}"), "".join(f"{json.dumps(row)}\n" for row in rows)
    if form == "parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    else:
        content = (lines if "jsonl" in form else json.dumps(rows, indent=2)).encode("utf-8-sig")
        file.write_bytes(gzip.compress(content) if "gz" in form else content)
    return file


@pytest.mark.parametrize("form", ["json", "json.gz", "jsonl.gz", "parquet"])
def test_each_form_of_a_file_gives_the_same_samples(load, form):
    rows = [
        {"prompt": "01234", "completion": "b", "messages": calling(town="Ulm")},
        {"prompt": "c", "completion": "N/A", "messages": calling(day=2)},
    ]
    file = saved_as(form, rows)
    assert shown(load("completions", file)) == [("01234b</s>", "b</s>"), ("cN/A</s>", "N/A</s>")]
    pairs = load("text-pairs", file, source="prompt", target="completion")
    assert shown(pairs) == [("01234", "b"), ("c", "N/A")]
    assert shown(load("tokenized-text", file, field="prompt"))[0][0] == "01234</s>c</s>"
    assert [learned for _, learned in shown(load("chat", file))] == [
        json.dumps({"name": "f", "arguments": each}) + "</s>"
        for each in ({"town": "Ulm"}, {"day": 2})
    ]
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(regkit.UserError, match=r"is not (a whole|JSON)"):
        load("chat", file)


def test_a_bad_row_is_named_by_its_place(load):
    rows = [{"prompt": "a", "completion": "b"}, {"prompt": "a", "completion": None}]
    for form, place in (("json", "Item"), ("parquet", "Row"), ("jsonl.gz", "Line")):
        with pytest.raises(regkit.UserError, match=f"{place} 2 of .* no text in 'completion'"):
            load("completions", saved_as(form, rows))
    cut = [{"prompt": "a", "completion": "\ud83d", "messages": said("a", "\ud83d")}]
    for name in ("completions", "chat"):
        with pytest.raises(regkit.UserError, match=r"Line 1 of .*half of a character"):
            load(name, cut)


def test_sharegpt_and_a_rows_system_prompt_read_as_transformers_messages(load):
    call = {"name": "f", "arguments": {"n": 1}}
    turns = [
        ("human", "go"),
        ("function_call", json.dumps(call)),
        ("observation", "2"),
        ("gpt", "2!"),
    ]
    row = {"system": "Be brief.", "conversations": [{"from": a, "value": b} for a, b in turns]}
    messages = [{"role": "system", "content": "Be brief."}, *calling(n=1)]
    messages += [{"role": "tool", "content": "2"}, {"role": "assistant", "content": "2!"}]
    dataset = load("chat", [row, {"system": "Be brief.", "messages": messages}])
    text = dataset.tokenizer.apply_chat_template(messages, tokenize=False)
    assert shown(dataset) == [(text, f"{json.dumps(call)}</s>2!</s>")] * 2
    with pytest.raises(regkit.UserError, match="'system' differs from its system message"):
        load("chat", [{"system": "Be long.", "messages": messages}])


@pytest.mark.parametrize(
    ("key", "out"), [("loss_mask", 0), ("train", False), ("loss", False), ("masked", True)]
)
def test_the_keys_that_leave_a_turn_out(load, key, out):
    messages = said("a", "wrong", "b", "right")
    for message, value in zip(messages, [out, out, out, not out], strict=True):
        message[key] = value
    for template in (TEMPLATE, UNMARKED):
        dataset = load("chat", [{"messages": messages}], chat_template=write("t.jinja", template))
        assert shown(dataset)[0][1] == "right</s>"
    for value, words in ((not out, "learns a turn of the user"), ([0, 1], "Use 0, 1")):
        messages[0][key] = value
        with pytest.raises(regkit.UserError, match=words):
            load("chat", [{"messages": messages}])


def test_a_key_is_refused_unless_something_reads_it(load):
    tool = {"role": "tool", "content": "2", "name": "f", "tool_call_id": "7", "refusal": None}
    assert load("chat", [{"id": 1, "messages": [*calling(), tool, said("", "b")[1]]}])
    plain, rows = (
        shown(load("chat", [{"messages": said("a", "b")}])),
        [{"messages": said("a", "b")}],
    )
    rows[0]["messages"][0]["name"] = "Ann"  # the template has the word, but only for calls
    mentions = write("t.jinja", UNMARKED.replace("c.function |", "c.function.name |"))
    with active.rebuilding():  # a stored run goes on, and its tokens let no new run through
        assert shown(load("chat", rows, chat_template=mentions)) == plain
    with pytest.raises(regkit.UserError, match=r"Line 1 of .*ignore_keys: \[name\]"):
        load("chat", rows, chat_template=mentions)
    assert shown(load("chat", rows, ignore_keys=["name"])) == plain
    uses = write("t.jinja", UNMARKED.replace("{{ m.role }}", "{{ m.name or m.role }}"))
    assert shown(load("chat", rows, chat_template=uses))[0][0].startswith("<s>Ann:a")
    for_others = write(
        "t.jinja",
        UNMARKED.replace("{% generation %}", "").replace(
            "{{ m.content | trim }}", "{{ m.name or '' }}{{ m.content }}"
        ),
    )
    assert shown(load("chat", rows, chat_template=for_others)) == plain


def test_a_rows_own_variables_reach_the_template(load):
    rows = [{"messages": said("a", "b"), "chat_template_kwargs": {"day": d}} for d in ("Mo", None)]
    dataset = load("chat", rows, chat_template=write("t.jinja", "{{ day or '' }}" + UNMARKED))
    assert [text[:3] for text, _ in shown(dataset)] == ["Mo<", "<s>"]


def test_a_template_names_any_field(load):
    row = {"instruction": "Say {input}", "input": "kite", "max words": 2, "output": "KITE"}
    template = "{instruction}|{input}|{max words}|{{input}}"
    pairs = load("text-pairs", [row], template=template, target="output")
    assert shown(pairs) == [(template.format(**row), "KITE")]

    def prompt(template):
        own = {"prompt": "instruction", "completion": "output", "template": template}
        return shown(load("completions", [row], **own))[0][0].removesuffix("KITE</s>")

    assert (
        prompt('{{prompt}} {"a": {"b": 1}} {} {input}') == '{Say {input}} {"a": {"b": 1}} {} kite'
    )
    for wrong, words in (("{inptu}", "Did you mean 'input'"), ("{output}", "its answer")):
        with pytest.raises(regkit.UserError, match=words):
            prompt("{prompt}" + wrong)
    with pytest.raises(regkit.UserError, match="names no field"):
        prompt('{"a": 1}')


def test_workers_give_the_tokens_and_masks_of_transformers(load, monkeypatch, caplog):
    monkeypatch.setenv("REGKIT_CORES", "3")
    monkeypatch.setattr(token_store, "_SECONDS_BETWEEN_REPORTS", 0)
    forks, fork = [], os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())
    talks = [said(*[f"{{{n}}}", "ab "[: 1 + n % 3]] * (1 + n % 2)) for n in range(2100)]
    with caplog.at_level(logging.INFO, "regkit"):
        dataset = load("chat", [{"messages": each} for each in talks])
    assert len(forks) == 3 and "2,048 texts so far" in caplog.text
    expected = dataset.tokenizer.apply_chat_template(
        talks, chat_template=TEMPLATE, return_dict=True, return_assistant_tokens_mask=True
    )
    samples = [dataset[index] for index in range(len(dataset))]
    assert [each["input_ids"].tolist() for each in samples] == expected["input_ids"]
    assert [(each["labels"] >= 0).tolist() for each in samples] == expected["assistant_masks"]
    talks[300] = said("no answer")
    with pytest.raises(regkit.UserError, match=r"Line 301 of .*no turn of the assistant"):
        load("chat", [{"messages": each} for each in talks])


def test_workers_outlast_a_sigterm_to_the_whole_job(monkeypatch):
    def work(number):
        os.kill(os.getpid(), signal.SIGTERM if os.getpid() != parent else 0)
        return number

    monkeypatch.setenv("REGKIT_CORES", "2")
    parent = os.getpid()
    assert list(map_in_order(work, range(20))) == list(range(20))


def test_the_cache_follows_a_tokenizers_settings_but_not_its_place(load, letters):
    import transformers

    words = {word: n for n, word in enumerate(["<s>", "<pad>", "</s>", "<unk>", "▁", "a", "b"])}
    for language in ("fra_Latn", "deu_Latn"):
        made = transformers.NllbTokenizer(vocab=words, merges=[], tgt_lang=language)
        made.save_pretrained(language)
        pairs = load("text-pairs", [{"source": "a", "target": "b"}], tokenizer=language)
        assert pairs[0]["labels"].tolist() == made(text_target="b")["input_ids"]
    rows = [{"prompt": "a", "completion": "b"}]
    copy = load("completions", rows, tokenizer=shutil.copytree(letters, "copy"))
    assert copy.store.file == load("completions", rows).store.file


def test_a_cache_that_cannot_be_written(load, monkeypatch):
    rows = [{"prompt": "a", "completion": "b"}]
    file = load("completions", rows).store.file
    Path(f"{file}.lock").unlink(missing_ok=True)
    Path(f"{file}.lock").mkdir()  # which stops root too, as permissions would not
    assert shown(load("completions", rows)) == [("ab</s>", "b</s>")]
    monkeypatch.setenv("REGKIT_CACHE", str(file))
    sent = pickle.dumps(load("completions", rows))
    token_store._uncached.clear()  # as in a spawned loader worker
    assert shown(pickle.loads(sent)) == [("ab</s>", "b</s>")]


@pytest.mark.parametrize("name", ["text-pairs", "completions", "chat"])
def test_targets_that_the_vocabulary_cannot_write_are_counted_and_named(load, name, caplog):
    pairs = [("é", "fine"), ("a", "<unk>"), ("a", "5 €"), ("a", "in Köln, €")]
    keys = ["source", "target", "prompt", "completion"]
    rows = [dict(zip(keys, each * 2, strict=True)) | {"messages": said(*each)} for each in pairs]
    load(name, rows[:2])
    assert "cannot write" not in caplog.text
    for _ in ("tokenized", "cached"):
        caplog.clear()
        load(name, rows)
        assert "2 of 4 targets" in caplog.text and "'€', 'Köln'. Line 3 of" in caplog.text


def test_a_key_is_refused_at_any_depth(load):
    part = {"type": "text", "text": "b", "annotations": []}
    assert shown(load("chat", [{"messages": said("a", [part, part])}]))[0][1] == "bb</s>"
    in_call, in_function, stamped = calling(weight=0), calling(), calling()
    assert load("chat", [{"messages": in_call}])  # an argument may have any name
    in_call[1]["tool_calls"][0]["train"] = False
    in_function[1]["tool_calls"][0]["function"]["weight"] = 0
    stamped[1]["tool_calls"][0]["time"] = 5
    in_part = said("a", [part | {"weight": 0}, part])
    cases = [(in_part, "weight"), (in_call, "train"), (in_function, "weight"), (stamped, "time")]
    for messages, key in cases:
        with pytest.raises(regkit.UserError, match=rf"ignore_keys: \[{key}\]"):
            load("chat", [{"messages": messages}])
        assert load("chat", [{"messages": messages}], ignore_keys=[key])
    with pytest.raises(regkit.UserError, match="the type 'reasoning'"):
        load("chat", [{"messages": said("a", [part | {"type": "reasoning"}])}])


def test_a_dropped_text_is_found_though_it_occurs_elsewhere(load):
    drops = UNMARKED.replace("in messages", "in messages if m.role != 'system'")
    for answer in ("b", " trimmed "):
        rows = [{"system": "Rules.\n```", "messages": said("```py\nx\n```", answer)}]
        with pytest.raises(regkit.UserError, match="does not write the system's turn"):
            load("chat", rows, chat_template=write("t.jinja", drops))
    lists = "{{ tools | tojson }}" + UNMARKED.replace("c.function | tojson", "''")
    rows = [{"tools": [{"name": "f"}], "messages": calling()}]
    with pytest.raises(regkit.UserError, match="does not write tool calls"):
        load("chat", rows, chat_template=write("t.jinja", lists))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("{{ m.content | trim }}", "{% endgeneration %}Bot: {% generation %}{{ m.content }}"),
        ("</s>{% endgeneration %}", "</s> {% endgeneration %}"),
        ("{% for m", "{{ messages | length }}{% for m"),
    ],
)
def test_leaving_a_turn_out_keeps_the_marks_of_the_others(load, old, new):
    def learned(messages, **options):
        template = write("t.jinja", TEMPLATE.replace(old, new))
        return shown(load("chat", [{"messages": messages}], chat_template=template, **options))[0][
            1
        ]

    one, messages = learned(said("a", "X")), said("a", "1", "b", "2", "c", "3")
    assert learned(messages, train_on="last") == one.replace("X", "3")
    messages[3]["weight"] = 0
    assert learned(messages) == one.replace("X", "1") + one.replace("X", "3")


def test_a_template_refuses_gaps_and_odd_names(load):
    row = {"prompt": "p", "completion": "c", "nan": float("nan"), "null": None, "1st/x": "1"}
    for name in ("nan", "null", "2nd_input", "meta/x", "Question (text)"):
        with pytest.raises(regkit.UserError, match=r"has no (text in|field) '"):
            load("completions", [row], template=f"{{prompt}}{{{name}}}")
        with active.rebuilding():
            assert name in shown(load("completions", [row], template=f"{{prompt}}{{{name}}}"))[0][0]
    literal = r"{yes, no} {a: 1} \frac{1}{\pi}"
    dataset = load("completions", [row], template="{1st/x}{{2nd}}" + literal)
    assert shown(dataset)[0][0] == "1{2nd}" + literal + "c</s>"


def test_a_pair_that_is_cut_before_its_completion_is_dropped(load):
    rows = [{"prompt": prompt, "completion": "xy"} for prompt in ("abcd", "abc")]
    assert shown(load("completions", rows, context=4, too_long="truncate")) == [("abcx", "x")]


@pytest.mark.parametrize("name", ["text-pairs", "completions", "chat", "tokenized-text"])
def test_a_path_may_be_a_glob(load, name):
    Path("exp [v2]").mkdir()
    files = [Path(f"exp [v2]/a{n}.jsonl") for n in "12"]
    for file in files:
        row = dict.fromkeys(["source", "target", "prompt", "completion", "text"], file.stem)
        write(file, json.dumps(row | {"messages": said("a", file.stem)}))
    text = str(shown(load(name, Path("exp [v2]/a*.jsonl"))))
    assert text.index("a1") < text.index("a2")
    with pytest.raises(ValueError, match="names no files"):
        load(name, Path("b*.jsonl"))
    with pytest.raises(regkit.UserError, match="There are no "):
        load(name, [])


@pytest.fixture
def by_trl(load, letters):
    """Load a row under one of TRL's templates, with its control words as special tokens."""

    def by_trl(name, row, **options):
        file = Path(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja"))
        words = re.findall(r"<\|\w+\|?>|<\w+\|>|<\uff5c.+?\uff5c>", file.read_text("utf-8"))
        added = [Token(each, special=True) for each in sorted(set(words))]
        tokenizer = Tokenizer(letters, added)
        return load("chat", [row], chat_template=file, tokenizer=tokenizer, **options)

    return by_trl


def with_a_call(text="", **keys):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"c": "Rome"}'}}
    row = {"messages": said("Q", text, "R", "A")}
    row["messages"][1] |= {"tool_calls": [call]} | keys
    row["messages"][2] |= {"role": "tool", "tool_call_id": "1"}
    return row


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("phi4_mini", "A<|end|>B<|end|></s>"),
        ("gptoss", "<|channel|>final<|message|>A<|end|><|channel|>final<|message|>B<|return|>"),
        ("olmo3_instruct", "A<|im_end|>B</s>"),
    ],
)
def test_the_last_turn_may_end_differently(by_trl, name, expected):
    assert shown(by_trl(name, {"messages": said("Q", "A", "R", "B")}))[0][1] == expected


def test_an_earlier_turn_that_ends_with_a_special_token_learns_its_end(by_trl):
    row = {"messages": said("Q", "A<|im_start|>", "R", "B")}
    assert shown(by_trl("olmo3_instruct", row))[0][1] == "A<|im_start|><|im_end|>B</s>"


def test_a_turns_text_is_learned_wherever_it_is_written(by_trl, load):
    text, learned = shown(by_trl("gemma4", with_a_call("Rome ")))[0]
    assert text.endswith("<tool_response|>Rome<turn|>\nA<turn|>\n")
    assert learned.endswith("<tool_call|>Rome<turn|>A<turn|>")
    assert (
        "Wait" not in shown(by_trl("gemma4", with_a_call("Wait", weight=0), train_on="all"))[0][1]
    )
    content = "{{ m.content | trim }}"
    outside = TEMPLATE.replace("{% generation %}" + content, content + "{% generation %}")
    with pytest.raises(regkit.UserError, match="marks leave out the text of message 2"):
        load("chat", [{"messages": said("a", "b")}], chat_template=write("t.jinja", outside))


def test_arguments_are_text_for_a_template_that_cannot_write_a_mapping(by_trl, load):
    assert '```json\n{"c": "Rome"}\n```' in shown(by_trl("deepseekv3", with_a_call()))[0][1]
    for form in ("c.function.arguments", "c.function.arguments | tojson"):
        template = UNMARKED.replace("c.function | tojson", "c.function.name }}{{ " + form)
        dataset = load("chat", [with_a_call()], chat_template=write("t.jinja", template))
        assert shown(dataset)[0][1] == 'f{"c": "Rome"}</s>A</s>'


@pytest.mark.parametrize("thinks", [True, False])
def test_a_samples_prompt_is_the_one_for_new_inputs(by_trl, thinks):
    row = {"messages": said("Q", "A", "R", "B")} | ({} if thinks else {"system": "/no_think"})
    dataset = by_trl("smollm3", row)
    text, learned = shown(dataset)[0]
    assert learned == "A<|im_end|>\nB<|im_end|>\n"
    assert text == shown(by_trl("smollm3", row, unlabelled=True))[0][0] + "B<|im_end|>\n"


def test_a_text_that_has_its_marks_gets_no_second_ones(load, letters):
    import transformers

    made = transformers.AutoTokenizer.from_pretrained(letters)
    made.add_bos_token = made.add_eos_token = True
    made.save_pretrained("marking")
    rows = [{"prompt": "<s>p", "completion": each} for each in ("a", "a</s>", "a</s>\n", "</s>a")]
    answers = ["a</s>", "a</s>", "a</s>\n", "</s>a</s>"]
    dataset = load("completions", rows, tokenizer="marking")
    assert shown(dataset) == [(f"<s>p{each}", each) for each in answers]
    pairs = load("text-pairs", rows, tokenizer="marking", source="prompt", target="completion")
    assert [target for _, target in shown(pairs)] == [f"<s>{each}" for each in answers]


def test_an_old_run_keeps_its_tokens_beside_a_new_one(by_trl, load, monkeypatch):
    def learned():
        datasets = (
            load("completions", [{"prompt": "p", "completion": "a</s>"}]),
            by_trl("smollm3", {"messages": said("Q", "A")}),
            by_trl("gemma4", with_a_call("Wait")),
        )
        return [shown(each)[0][1] for each in datasets]

    new = learned()
    for module in ("text_files", "turns"):
        monkeypatch.setattr(f"regkit.components.hf.{module}.began_in_old_release", lambda: True)
    old = learned()
    assert old == [
        new[0] + "</s>",
        f"<|im_start|>assistant\n{new[1]}",
        new[2].replace("Wait<turn|>", ""),
    ]
    assert all(a != b for a, b in zip(old, new, strict=True))

import json
from pathlib import Path

import pytest
import torch
from support import assert_same_run, resume, train, write

import regkit
from regkit.components.hf import text_files
from regkit.components.hf.tokenizer import Token, Tokenizer
from regkit.experiment import overlap, sample_sets

GPT2, END = "distilbert/distilgpt2", "<|endoftext|>"
LINES = ["one two three four five six", "é", "seven eight"]


def load(name, path, **options):
    return regkit.Dataset.load(name, path=Path(path), **{"tokenizer": GPT2, "context": 4} | options)


def texts(dataset):
    return [dataset.decode(dataset[index]["input_ids"]) for index in range(len(dataset))]


def write_records(path, records):
    write(path, "\n".join(map(json.dumps, records)) + "\n\n")


def test_packing_and_padding_lose_no_token(monkeypatch):
    write_records("a.jsonl", [{"text": line} for line in LINES])
    packed = load("tokenized-text", "a.jsonl")
    assert "".join(texts(packed)) == END.join(LINES) + END
    parts = [load("tokenized-text", "a.jsonl", split=split) for split in ("train", "val")]
    assert texts(parts[0]) + texts(parts[1]) == texts(packed)
    Path("a.txt").write_bytes("\r\n".join(LINES).encode("utf-16"))
    padded = load("tokenized-text", "a.txt", packing="pad", documents="line")
    assert texts(padded) == [
        "one two three four",
        f" five six{END}",
        f"é{END}",
        f"seven eight{END}",
    ]
    batch = padded.collate([padded[0], padded[2]])
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 1], [1, 1, 0, 0]]
    assert batch["labels"][1, 2:].tolist() == [-100, -100]
    monkeypatch.setattr(text_files, "_CHARACTERS_AT_A_TIME", 1)
    whole = load("tokenized-text", "a.txt")
    assert whole.store.tokens.tolist() == whole.encode("\n".join(LINES) + END)


def test_the_cache_follows_the_text_and_the_tokenizer_and_survives_damage():
    write("a.txt", "one <x> two")
    first = load("tokenized-text", "a.txt").store.file
    written = first.stat().st_mtime_ns
    assert load("tokenized-text", "a.txt", context=8).store.file.stat().st_mtime_ns == written
    assert load("tokenized-text", "a.txt", tokenizer=Tokenizer(GPT2, ["<x>"])).store.file != first
    first.write_bytes(first.read_bytes()[:-5])
    assert "".join(texts(load("tokenized-text", "a.txt"))) == f"one <x> two{END}"
    write("a.txt", "two")
    assert texts(load("tokenized-text", "a.txt")) == [f"two{END}"]


def test_only_the_completion_is_a_label():
    write_records(
        "a.jsonl",
        [{"prompt": "one", "completion": " two"}, {"prompt": LINES[0], "completion": "!"}],
    )
    with pytest.raises(regkit.UserError, match=r"1 of 2 pairs.*number 2.*too_long"):
        load("completions", "a.jsonl")
    pairs = load("completions", "a.jsonl", template="{prompt}:", too_long="drop")
    assert texts(pairs) == [f"one: two{END}"]
    assert pairs[0]["labels"].tolist() == [-100, -100, *pairs.encode(f" two{END}")]
    assert texts(load("completions", "a.jsonl", too_long="truncate")) == [f"one two{END}"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'{"text": "a"}\n{"txet": "b"}', "Line 2 .* no text in 'text'"),
        (b"[\n", "Line 1 .* not JSON"),
        (b"\n\xe9", "Line 2 .* not utf-8"),
    ],
)
def test_bad_files(content, words):
    Path("a.jsonl").write_bytes(content)
    with pytest.raises(regkit.UserError, match=words):
        load("tokenized-text", "a.jsonl")


def test_tokenizers_that_cannot_be():
    with pytest.raises(regkit.UserError, match="does not stay one token"):
        Tokenizer(GPT2, ["b c", Token("a b")]).load()
    with pytest.raises(regkit.UserError, match="already has 50257"):
        Tokenizer(GPT2, pad_to=100).load()


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    "how", ["streaming:false", "streaming:true", "streaming:true,shuffle_buffer:5"]
)
def test_a_library_dataset_resumes_to_the_same_bits(how):
    rows = torch.randn(21, 4, generator=torch.Generator().manual_seed(0))
    for name, part in (("a", rows[:9]), ("b", rows[9:])):
        write_records(
            f"{name}.jsonl", [{"x": row.tolist(), "y": int(row[:3].argmax())} for row in part]
        )
    data = f"{{_name_:hf-dataset,source:json,files:[a.jsonl,b.jsonl],inputs:x,target:y,{how}}}"
    settings = f"data.train={data}", f"data.val={data}", "model.classes=3"
    stopped = train(*settings, "hooks.fault.at={9:SIGTERM}", "trainer.workers=1")
    assert_same_run(resume(stopped), train(*settings))
    assert ("fast-forwarded" in stopped.log_file(0).read_text()) == ("shuffle" in how)


@pytest.mark.parametrize("packing", ["pack", "pad"])
def test_a_stream_of_text_equals_the_table_from_any_place(packing):
    write_records("a.jsonl", [{"text": line} for line in LINES])
    options = {
        "source": "json",
        "files": str(Path("a.jsonl").resolve()),
        "tokenizer": GPT2,
        "context": 3,
        "packing": packing,
    }
    table, stream = (
        regkit.Dataset.load("hf-dataset", streaming=s, **options) for s in (False, True)
    )
    expected = [table[index]["input_ids"].tolist() for index in range(len(table))]
    states = [(sample["input_ids"], stream.state_dict()) for sample in stream]
    assert [tokens for tokens, _ in states] == expected
    for done, (_, state) in enumerate(states, start=1):
        stream.load_state_dict(state)
        assert [sample["input_ids"] for sample in stream] == expected[done:]


def moods(path, *names, **options):
    write_records(path, [{"text": "a " * n + "b", "mood": name} for n, name in enumerate(names)])
    files = str(Path(path).resolve())
    own = {"source": "json", "files": files, "target": "mood", "tokenizer": GPT2}
    return regkit.Dataset.load("hf-dataset", **own | options)


@pytest.mark.parametrize("streaming", [False, True])
def test_classes_number_the_labels(streaming):
    rows = moods("a.jsonl", "sad", "glad", classes=["mad", "sad", "glad"], streaming=streaming)
    assert [row["labels"] for row in rows] == [1, 2]
    with pytest.raises(regkit.UserError, match="'sad', which is not in classes"):
        list(moods("a.jsonl", "sad", classes=["glad"], streaming=streaming))


def test_classes_renumber_a_class_label():
    import datasets

    rows = datasets.Dataset.from_dict({"x": [0.5, 1.5], "y": ["b", "c"]}).class_encode_column("y")
    rows.save_to_disk("saved")
    options = {"inputs": "x", "target": "y", "classes": ["a", "b", "c"]}
    assert list(regkit.Dataset.load("hf-dataset", source="saved", **options)) == [
        (0.5, 1),
        (1.5, 2),
    ]


@pytest.mark.usefixtures("project")
def test_splits_that_would_number_classes_or_tokens_differently_are_refused():
    for name, labels in (("train", "abc"), ("val", "bc")):
        write_records(f"{name}.jsonl", [{"x": [0.0] * 4, "y": y, "text": y} for y in labels])
    rows = "data.{0}={{_name_:hf-dataset,source:json,files:{0}.jsonl,inputs:x,target:y}}"
    settings = rows.format("train"), rows.format("val"), "model.classes=3", "trainer.steps=1"
    with pytest.raises(regkit.UserError, match=r"\['b', 'c'\], and data.train has \['a', 'b', 'c'"):
        train(*settings)
    assert train(*settings, "data.val.classes={_from_:data.train.classes}").status == "finished"
    text = "data.{}={{_name_:tokenized-text,path:train.jsonl,tokenizer:{}}}"
    larger = f"{{source:{GPT2},added_tokens:['<x>']}}"
    with pytest.raises(regkit.UserError, match=r"50,257 tokens.*differently.*50,258 tokens"):
        train(text.format("train", larger), text.format("val", GPT2))


def test_a_mixture_has_the_tokenizer_and_what_samplers_read():
    first, second = moods("a.jsonl", "sad", "glad", "sad"), moods("b.jsonl", "glad", "sad")
    mixed = regkit.Dataset.load("mixture", datasets=[first, second], weights=[1, 1])
    assert (mixed.tokenizer, mixed.classes) == (first.tokenizer, ["glad", "sad"])
    assert mixed.lengths.tolist() == [len(mixed[n]["input_ids"]) for n in range(6)]
    assert mixed.labels.tolist() == [mixed[n]["labels"] for n in range(6)]
    assert mixed.labels[:5].tolist() == [1, 0, 1, 0, 1]


@pytest.mark.usefixtures("project")
def test_slices_of_a_library_dataset_may_not_share_a_row():
    write_records("a.jsonl", [{"x": [n, 0.5, 1, 2], "y": n % 3} for n in range(100)])

    def run(*splits):
        rows = "_name_:hf-dataset,source:json,files:a.jsonl,inputs:x,target:y"
        pairs = zip(("train", "val"), splits, strict=True)
        data = (f"data.{name}={{{rows},split:'{split}'}}" for name, split in pairs)
        return train(*data, "data.may_overlap=false", "trainer.steps=1")

    assert run("train[:40]+train[50:]", "train[40%:50%]").status == "finished"
    with pytest.raises(regkit.UserError, match=r"10\.0% of it is the same rows"):
        run("train[:40]+train[49:]", "train[40%:50%]")


@pytest.mark.parametrize(
    ("name", "options"),
    [("tokenized-text", {}), ("tokenized-text", {"packing": "pad"}), ("completions", {})],
)
def test_the_splits_of_a_tokenized_file_are_apart(name, options):
    write_records("a.jsonl", [dict.fromkeys(["text", "prompt", "completion"], "a b")] * 50)
    whole, training, held_out = (
        sample_sets.traced(load(name, "a.jsonl", split=split, context=8, **options))
        for split in ("all", "train", "val")
    )
    assert [overlap._shared_part(each, held_out) for each in (whole, training)] == [1, 0]

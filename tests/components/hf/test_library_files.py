"""`hf-dataset` on delimited files, lists of targets and folders that look like globs."""

import csv
import json
from pathlib import Path

import numpy
import pytest
import torch
from support import write

import regkit
from regkit.runtime import active

WORDS = ["[UNK]", "[PAD]", "a", "b", "c"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    import tokenizers
    import transformers

    made = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]")
    )
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    folder = tmp_path_factory.mktemp("words")
    transformers.PreTrainedTokenizerFast(tokenizer_object=made, pad_token="[PAD]").save_pretrained(
        folder
    )
    return str(folder)


def load(source, file, **options):
    files = file and str(Path(file).resolve())
    return regkit.Dataset.load("hf-dataset", source=source, files=files, **options)


def table(content, tokenizer, streaming=False, **options):
    file = write(f"{len(list(Path().iterdir()))}.tsv", content)
    own = {"target": "label", "tokenizer": tokenizer, "classes": ["no", "yes"]}
    rows = load("csv", file, options={"sep": "\t"} | options, streaming=streaming, **own).rows
    return [(row["label"], row["text"]) for row in rows]


@pytest.mark.parametrize(
    "texts", [['"An open quote', "plain", 'a closing one"', "last"], ["a", '"Hi" she said', "b"]]
)
def test_a_stray_quote_is_refused_with_the_option_that_reads_every_row(tokenizer, texts):
    content = "label\ttext\n" + "".join(f"yes\t{text}\n" for text in texts)
    with pytest.raises(regkit.UserError, match=r"ine [23] of .*quoting: 3"):
        table(content, tokenizer)
    assert table(content, tokenizer, quoting=3) == [("yes", text) for text in texts]
    with active.rebuilding():  # a stored run goes on as it began
        assert table(content, tokenizer) == table(content, tokenizer, quoting=0)


@pytest.mark.parametrize(("sep", "streaming"), [("\t", False), (",", True)])
def test_every_text_of_a_well_quoted_file_arrives_as_written(tokenizer, sep, streaming):
    texts = ["N/A", "null", "007", 'a "b"', "two\nlines", "one\nthen, more", "x" * 200_000]
    with open("written", "w", newline="") as file:
        rows = [("no", text, "NA" if number else 1.5) for number, text in enumerate(texts)]
        csv.writer(file, delimiter=sep).writerows([("label", "text", "unused"), *rows])
    found = table(Path("written").read_text(), tokenizer, streaming, sep=sep, chunksize=2)
    assert found == [("no", text) for text in texts]


@pytest.mark.filterwarnings("ignore:Length of header")
def test_gaps_and_shifted_columns_are_refused_before_any_sample(tokenizer):
    with pytest.raises(regkit.UserError, match="Row 3 has no value in 'text'"):
        table("label\ttext\nyes\ta\nno\tb\nno\t\n", tokenizer)
    content = "text\tlabel\na\tyes\t\nb\tno\t\n"
    with pytest.raises(regkit.UserError, match="index_col: false"):
        table(content, tokenizer)
    assert table(content, tokenizer, index_col=False) == [("yes", "a"), ("no", "b")]
    with pytest.raises(regkit.UserError, match=r"Line 4 of .* more values than the header"):
        table(content + "c\tno\tyes\n", tokenizer, index_col=False)


def batch_of(targets, tokenizer, texts=("a", "a b c b", "b c"), **options):
    rows = ({"text": text, "y": each} for text, each in zip(texts, targets, strict=True))
    file = write(f"{len(list(Path().iterdir()))}.jsonl", "\n".join(map(json.dumps, rows)))
    dataset = load("json", file, target="y", tokenizer=tokenizer, **options)
    return dataset, dataset.collate(list(dataset))["labels"]


HOT = [[1, 0, 1], [0, 0, 0], [0, 1, 0]]
SCORES = [[0.9, 0.4], [1, 0], [-100.0, 2.5]]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("targets", "classes", "expected"),
    [
        (SCORES, None, SCORES),
        (HOT, None, HOT),
        (HOT, [*"xyz"], HOT),
        ([["z", "x"], [], ["y"]], [*"xyz"], HOT),
        ([[2, 0], [], [1]], [*"xyz"], HOT),
    ],
)
def test_lists_for_a_whole_text_become_floats(tokenizer, targets, classes, expected, streaming):
    dataset, labels = batch_of(targets, tokenizer, classes=classes, streaming=streaming)
    torch.testing.assert_close(labels, torch.tensor(expected, dtype=torch.float32))
    assert dataset.num_targets == len(expected[0])


def test_named_labels_are_sorted_and_labels_for_each_token_stay_integers(tokenizer):
    dataset, labels = batch_of([["z", "x"], [], ["y"]], tokenizer)
    assert (dataset.classes, labels.tolist()) == ([*"xyz"], HOT)
    padded = torch.tensor([[1, -100, -100, -100], [0, 1, 1, 0], [1, 0, -100, -100]])
    for targets in ([[1], [0, 1, 1, 0], [1, 0]], [["O"], [*"BOOB"], [*"OB"]]):
        torch.testing.assert_close(batch_of(targets, tokenizer)[1], padded)
    even = batch_of(HOT, tokenizer, texts=["a b c"] * 3)[1]
    torch.testing.assert_close(even, torch.tensor(HOT))


@pytest.mark.parametrize(
    ("targets", "words"),
    [
        ([[0.5], [0.5, 1.0], [1.5]], "from 1 to 2 numbers"),
        ([[0.5], [None], [1.5]], "has a gap"),
        ([["O", "O"], ["B"], ["O"]], "repeats a name"),
    ],
)
def test_lists_without_a_meaning_are_refused(tokenizer, targets, words):
    with pytest.raises(regkit.UserError, match=words):
        batch_of(targets, tokenizer)


def test_a_list_of_class_labels_is_a_set_of_classes_for_a_text_only(tokenizer):
    import datasets

    rows = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "tags": [[2, 0], [], [1]]})
    tags = datasets.Sequence(datasets.ClassLabel(names=[*"xyz"]))
    rows.cast_column("tags", tags).save_to_disk("saved")
    dataset = load("saved", None, target="tags", tokenizer=tokenizer)
    assert (dataset.classes, dataset.collate(list(dataset))["labels"].tolist()) == ([*"xyz"], HOT)
    assert load("saved", None, inputs="text", target="tags")[0] == ("a", [2, 0])


def test_globs_in_a_folder_that_looks_like_one(monkeypatch):
    from regkit.components.hf.library import hf_dataset

    for folder, start in (("exp [v2]", 0), ("exp v", 50)):  # which the first matches as a glob
        Path(folder, "data").mkdir(parents=True)
        for number in (0, 1):
            write(f"{folder}/data/train-{number}.jsonl", json.dumps({"x": start + number}))
            numpy.full(3, start + number, "u2").tofile(f"{folder}/{number}.bin")
    monkeypatch.chdir("exp [v2]")
    tokens = regkit.Dataset.load("tokens", path=Path("*.bin").resolve(), context=2, vocab_size=99)
    assert [tokens[n][0].tolist() for n in range(len(tokens))] == [[0, 0], [1, 1]]
    pattern, expected = str(Path("data/*.jsonl").resolve()), [{"x": 0}, {"x": 1}]
    assert list(load("json", pattern)) == expected
    assert list(load("json", "data/train-1.jsonl", streaming=True)) == expected[1:]
    assert list(load("json", None, options={"data_dir": "data"})) == expected
    assert list(load("json", None, options={"data_files": "data/*.jsonl"})) == expected
    assert list(load(str(Path("data").resolve()), None)) == expected
    files = sorted(map(str, Path("data").resolve().iterdir()))
    assert hf_dataset.files_read("json", None, "train", pattern, None, None)["files"] == files
    with pytest.raises(regkit.UserError, match="No file matches"):
        load("json", "data/*.csv")
    with pytest.raises(regkit.UserError, match="has no rows"):
        load("json", write("empty.jsonl", ""))

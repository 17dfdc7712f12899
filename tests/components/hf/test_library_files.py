"""`hf-dataset` on delimited files, lists of targets and folders that look like globs."""

import csv
import json
from pathlib import Path

import numpy
import pytest
import torch
from support import train, write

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
    options = {"sep": sep, "chunksize": 2} | ({"quoting": 0} if sep == "\t" else {})
    found = table(Path("written").read_text(), tokenizer, streaming, **options)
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


@pytest.mark.parametrize(
    ("targets", "classes", "expected"),
    [
        ([1, 0, 1], [1, 0], [0, 1, 0]),
        ([1, 0, 1], ["1", "0"], [0, 1, 0]),
        ([1, 0, -100], ["no", "yes"], [1, 0, -100]),
        ([1, 3, 2], [1, 2, 3], [0, 2, 1]),
        (["1", "3", "2"], [1, 2, 3], [0, 2, 1]),
        ([-1, 1, 0], [-1, 0, 1], [0, 2, 1]),
        (["A", "a", "."], None, [1, 2, 0]),
        ([1, 5, 3], None, [1, 5, 3]),
        ([True, False, True], None, [1, 0, 1]),
        ([True, False, True], ["True", "False"], [0, 1, 0]),
        ([1.0, 0.0, 1.0], [0, 1], [1, 0, 1]),
        ([1.0, 0.0, 1.0], None, [1.0, 0.0, 1.0]),
        ([[3, 1], [], [2]], [1, 2, 3], [[1.0, 0, 1], [0, 0, 0], [0, 1, 0]]),
    ],
)
def test_a_label_is_its_values_place_in_classes(tokenizer, targets, classes, expected):
    labels = batch_of(targets, tokenizer, classes=classes)[1]
    torch.testing.assert_close(labels, torch.tensor(expected))


@pytest.mark.parametrize(
    ("targets", "classes", "words"),
    [
        ([1, 2, 3], [*"xyz"], "has 3, .* stand for 0, 1, 2"),
        ([0, 1, -1], [*"xy"], "without a label needs -100"),
        ([0.5, 1.0, 0.0], [0, 1], "has 0.5"),
        ([-1, 0, 1], None, r"as in classes: \[-1, 0, 1\]"),
        ([0.0, 1.0, 1.0], None, "List its values"),
        ([[0], [0, 1], [2]], None, r"classes: \[0, 1, 2\]"),
        (["[0.1, 0.9]", "[1, 0]", "[1, 0]"], None, "would be one class"),
        (["pos", "neg", " Pos."], None, "nearly the same"),
        (["a", "", "b"], None, "no value in 'y'"),
    ],
)
def test_labels_that_are_no_classes_are_refused(tokenizer, targets, classes, words):
    with pytest.raises(regkit.UserError, match=words):
        batch_of(targets, tokenizer, classes=classes)[0].classes  # noqa: B018


def test_minus_one_in_a_class_label_is_no_label():
    import datasets

    for name, labels in (("some", [1, -1]), ("none", [-1, -1])):
        rows = datasets.Dataset.from_dict({"x": [0.5, 1.5], "y": labels})
        rows.cast_column("y", datasets.ClassLabel(names=["1", "2"])).save_to_disk(name)
    assert list(load("some", None, inputs="x", target="y")) == [(0.5, 1), (1.5, -100)]
    with pytest.raises(regkit.UserError, match="unlabelled: true"):
        load("none", None, inputs="x", target="y")
    assert len(load("none", None, inputs="x", target="y", unlabelled=True)) == 2


@pytest.mark.usefixtures("project")
def test_splits_agree_on_numbers_and_an_old_run_keeps_its_own(monkeypatch):
    write("a.jsonl", "\n".join(json.dumps({"x": [0.5] * 4, "y": y}) for y in (0, 1)))
    rows = "{_name_:hf-dataset,source:json,files:a.jsonl,inputs:x,target:y}"
    settings = [
        f"data.train={rows}",
        f"data.val={rows}",
        "data.may_overlap=true",
        "trainer.steps=1",
    ]
    for split in ("train", "val"):
        with pytest.raises(regkit.UserError, match="Give all datasets the same classes"):
            train(*settings, f"data.{split}.classes=[1,0]")
    run = train(*settings, "data.train.classes=[1,0]", "data.val.classes=[1,0]")
    monkeypatch.setattr(active, "folder", lambda: run.dir)

    def labels():
        with active.rebuilding():
            return [y for _, y in load("json", "a.jsonl", inputs="x", target="y", classes=[1, 0])]

    assert labels() == [1, 0]
    record = json.loads((run.dir / "run.json").read_text())
    del record["freezes_task"]  # as version 0.2.0 stored it
    write(run.dir / "run.json", json.dumps(record))
    assert labels() == [0, 1]


def test_a_list_in_a_cell_is_no_class_of_the_dataset_csv():
    write("b.csv", "x,y\n" + "".join(f"{n % 3}.5,['{name}']\n" for n, name in enumerate("ab" * 5)))
    with pytest.raises(regkit.UserError, match="looks like a list"):
        regkit.Dataset.load("csv", path=Path("b.csv"), target="y")


def test_a_csv_follows_rfc_4180_and_a_tsv_quotes_no_separator_unasked(tokenizer):
    content = 'label,text\nno,"Hi, Bob\nthanks"\nyes,z\n'
    assert table(content, tokenizer, sep=",") == [("no", "Hi, Bob\nthanks"), ("yes", "z")]
    for rows in ('yes\t"a\tb\nno\tc\td\nno\te\tf 5"\n', 'yes\t"a\tb 5"\n'):
        with pytest.raises(regkit.UserError, match=r"line 2 .*quoting: 3"):
            table("label\ttext\ttitle\n" + rows, tokenizer)


def test_texts_stay_as_written_without_default_gaps(tokenizer):
    assert table("label\ttext\nno\t007\n", tokenizer, keep_default_na=False) == [("no", "007")]


def csv_labels(values, classes, **options):
    content = "x,y\n" + "".join(f"0.5,{each}\n" for each in values)
    file = write(f"{len(list(Path().iterdir()))}.csv", content)
    return [y for _, y in load("csv", file, inputs="x", target="y", classes=classes, **options)]


def test_classes_that_look_like_numbers_stay_apart(tokenizer):
    codes = ["1.1", "1.10", "1.2"]
    assert csv_labels(codes, codes) == csv_labels(codes, codes, streaming=True) == [0, 1, 2]
    assert csv_labels(["01", "1"], ["1", "01"]) == [1, 0]
    assert csv_labels([1, 2, -100], ["1", "2", "other"]) == [0, 1, -100]
    assert csv_labels(["1.0", "0.0"], ["1", "0"]) == [0, 1]
    with pytest.raises(regkit.UserError, match=r"'1\.10', which is not in classes"):
        csv_labels(codes, ["1.1", "1.2"])
    with pytest.raises(regkit.UserError, match=r"could be the class '1\.1' or '1\.10'"):
        batch_of([1.1, 1.2, 1.1], tokenizer, classes=codes)
    ids = [2**60, 2**60 + 1, 2**60 + 2]
    assert batch_of(ids, tokenizer, classes=ids)[1].tolist() == [0, 1, 2]


def test_a_few_large_integers_are_no_places_of_classes(tokenizer):
    dataset, labels = batch_of([250_000, 70_000, 3], tokenizer)
    assert labels.tolist() == [250_000, 70_000, 3]
    with pytest.raises(regkit.UserError, match="a few large ones"):
        dataset.classes  # noqa: B018
    assert batch_of([21_840, 0, 3], tokenizer)[0].num_classes == 21_841


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("label,text\nyes,a, b\nno,c\n", {}),
        ("label,text\nyes,a, b\nno,c\n", {"quoting": 3, "header": 0, "on_bad_lines": "skip"}),
        ("yes,a, b\nno,c\n", {"names": ["label", "text"]}),
        ("label,text\nyes,a, b\nno,c, d\nyes,e, f\n", {}),
        ("label,text\nyes,a, b\n", {}),
        ("label,text\nyes,a\nno,b\nyes,c, d\n", {"chunksize": 2}),
    ],
)
def test_an_unquoted_delimiter_is_no_row_name(tokenizer, content, options):
    with pytest.raises(regkit.UserError, match=r"Line \d of .* more values than the header"):
        table(content, tokenizer, sep=",", **options)


def test_rs_row_names_are_read(tokenizer):
    content = 'label,text,note\n"1",yes,a,\n\n"2",no,b,c\n'
    assert table(content, tokenizer, sep=",") == [("yes", "a"), ("no", "b")]
    assert table("label,text\n1,yes,a\n", tokenizer, sep=",", index_col=0) == [("yes", "a")]

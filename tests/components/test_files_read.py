"""Each built-in dataset declares the files that it reads, and no others."""

import os
from pathlib import Path

import pytest
from support import write

import regkit
from regkit.components.hf.library import hf_dataset
from regkit.components.hf.tokenizer import tokenizer_files
from regkit.config.lookup import find_named
from regkit.kinds.catalog import _OWN

WRAPPERS = {"kfold", "mixture", "lightning-data"}


def names(files):
    return [os.path.relpath(file) for file in files]


def hf_files(source, split="train", files=None, **options):
    found = hf_dataset.files_read(source, None, split, files, options, None)
    return names(file for listed in found.values() for file in listed or ())


def test_every_built_in_dataset_declares_its_files():
    for name in _OWN[regkit.Dataset].keys() - WRAPPERS:
        assert find_named(regkit.Dataset, name, Path.cwd())[1].files_read, name


def test_a_tokenizers_folder_counts_without_its_weights():
    for name in ("tokenizer.json", "merges.txt", "README.md", "model.safetensors", "config.json"):
        write(f"model/{name}", "")
    folder = os.path.abspath("model")
    assert names(tokenizer_files(folder)) == ["model/tokenizer.json", "model/merges.txt"]
    assert tokenizer_files("model") == []  # a name on the hub


def test_hf_dataset_lists_the_local_files_of_its_split():
    datasets = pytest.importorskip("datasets")
    for name in ("train-0.jsonl", "train-1.jsonl", "test.jsonl"):
        write(f"rows/{name}", '{"x": 1}\n{"x": 2}\n')
    folder, train = os.path.abspath("rows"), ["rows/train-0.jsonl", "rows/train-1.jsonl"]
    assert hf_files(folder) == train
    assert hf_files(folder, "train[:50%]+test") == [*train, "rows/test.jsonl"]
    assert hf_files("json", files=f"{folder}/train-*") == train
    assert hf_files("json", "test", data_dir=folder) == ["rows/test.jsonl"]
    assert hf_files("owner/name") == hf_files("json", files="http://127.0.0.1/a.jsonl") == []

    rows = datasets.Dataset.from_dict({"x": [1, 2]})
    datasets.DatasetDict(train=rows, test=rows).save_to_disk("saved")
    datasets.load_from_disk("saved").map(lambda row: row)
    assert list(Path("saved/train").glob("cache-*"))
    assert hf_files(os.path.abspath("saved")) == ["saved/train/data-00000-of-00001.arrow"]

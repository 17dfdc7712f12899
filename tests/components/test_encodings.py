"""Datasets read UTF-8, and UTF-16 with a BOM. Other bytes need `encoding`."""

import csv
import tarfile
from pathlib import Path

import pytest
import store
from support import FIXTURES, assert_same_weights, cli, resume, train

import regkit
from regkit.components.datasets import decoding

TABLE = "size,town,kind\n1.5,Oslo,a\n2.5,Köln,b\n"


def read_table(**options):
    return regkit.Dataset.load("csv", path=Path("a"), target="kind", **options).feature_names


def read_text(**options):
    dataset = regkit.Dataset.load("text", path=Path("a"), context=2, **options)
    return dataset.decode(dataset.tokens)


def read_lines(encoding="utf-8"):
    return list(decoding.read_lines(Path("a"), encoding))


@pytest.mark.parametrize("read", [read_table, read_text, read_lines])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be", "utf-32"])
def test_another_encoding_is_refused_until_it_is_named(read, encoding):
    Path("a").write_bytes(TABLE.encode())
    expected = read()
    Path("a").write_bytes(TABLE.encode(encoding))
    line = 3 if encoding == "cp1252" else r"\d"
    with pytest.raises(regkit.UserError, match=rf"Line {line} of a is not utf-8.*`encoding`"):
        read()
    assert read(encoding=encoding) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("block_bytes", [1, 2, 3, 7, 100])
@pytest.mark.parametrize("end", ["", "\r", "\n"])
def test_lines_are_those_of_a_file_in_text_mode(encoding, block_bytes, end, monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", block_bytes)
    Path("a").write_bytes(f"é\r\n🌧x\r\r\n\na\u2028b{end}".encode(encoding))
    with open("a", encoding=encoding) as stream:
        assert read_lines() == list(stream)


@pytest.fixture
def stored():
    """Release 642db6a wrote these runs, on files in Windows-1252, UTF-16 without a BOM and UTF-32.

    `short` has 4 steps and `long` has 6. expected.csv is what `short` predicted for train.csv.
    """
    with tarfile.open(FIXTURES / "guessed-encodings.tar.xz") as archive:
        archive.extractall(filter="data")
    store.replace_in_records(Path(), {store.PROJECT: Path.cwd()})


def column_of(file, name):
    with open(file, encoding="utf-8-sig") as stream:
        return [row[name] for row in csv.DictReader(stream)]


def test_a_run_that_relied_on_a_guessed_encoding_predicts_and_resumes(stored):
    cli("predict", "short", "--input", "train.csv", "--out", "new.csv")
    assert column_of("new.csv", "prediction") == column_of("expected.csv", "prediction")
    assert_same_weights(resume("short", "trainer.steps=6"), regkit.Run("long"), tolerance=1e-5)


def test_a_new_run_guesses_no_encoding(stored):
    with pytest.raises(regkit.UserError, match=r"train\.csv is not utf-8"):
        train()
    Path("train.csv").rename("windows.csv")
    Path("train.csv").write_bytes(Path("windows.csv").read_text("cp1252").encode())
    run = train("data.val.encoding=utf-16-be", "data.test.encoding=utf-32")
    arguments = ("--input", "windows.csv", "--out", "new.csv", "data.test.encoding=null")
    assert "windows.csv is not utf-8" in cli("predict", run.dir, *arguments, expect=2)

import gzip
import json
import math
import random
import re
import shlex
import statistics
from pathlib import Path

import pyarrow
import pytest
import torch
from pyarrow import parquet
from support import assert_same_run, cli, mistakes, resume, train, write

import regkit
from regkit.components.tables.dataset import Csv
from regkit.registry.errors import UserError

CLEAN = "size,town,kind\n1.5,Köln,b\n-2.25,Oslo,a\n1200,Köln,b\n"


def read(content, target="kind", **options):
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return Csv(Path("t.csv"), target, **options)


def flowers(name="t.csv", count=90, shift=0):
    draw = random.Random(count)
    rows = [
        f"{draw.gauss(i % 3 * 40 + shift, 5):.2f},{draw.choice(['red', 'blue'])},{'abc'[i % 3]}"
        for i in range(count)
    ]
    return write(name, "\n".join(["size,colour,kind", *rows]))


@pytest.fixture
def experiment():
    flowers()
    write(
        "exp.yaml",
        """
        data:
          train: {_name_: csv, path: t.csv, target: kind, split: train}
          val: {_name_: csv, path: t.csv, target: kind, split: val}
        model:
          _name_: mlp
          inputs: {_from_: data.train.num_features}
          outputs: {_from_: data.train.num_classes}
        task: classification
        trainer: {steps: 4, batch_size: 8, log_every: 2, eval_every: 2}
        """,
    )


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.encode(each) for each in ("utf-8-sig", "utf-16")),
        *(CLEAN.replace("\n", each) for each in ("\r\n", "\r", "\n\n,,\n", ",,\n")),
        *(CLEAN.replace(",", each) for each in ("\t", "|", " , ")),
        CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200,00"),
        CLEAN.replace("1200", '"1,200"').replace("-", "\u2212"),
        CLEAN.replace("size,town,kind", " Size ,TOWN\xa0,Kind"),
        CLEAN.replace("ö", "o\u0308", 1),
        f'Kind,by town,\n"Made" in May; draft\n\n{CLEAN}',
        CLEAN.replace("1.5", "\uff11\uff0e\uff15"),
        f"sep=;\n{CLEAN.replace(',', ';')}",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(content):
    table = read(content, scale="none")
    assert table.inputs.tolist() == [[1.5, 1, 0], [-2.25, 0, 1], [1200, 1, 0]]
    assert [name.lower() for name in table.feature_names] == ["size", "town=köln", "town=oslo"]
    assert (table.labels.tolist(), table.classes) == ([1, 0, 1], ["a", "b"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\n" + CLEAN.replace("-2.25", ""), "row 5, column 'size': the value is missing"),
        (CLEAN.replace("-2.25", "2..5"), "row 3, column 'size': '2..5' is not a number"),
        (CLEAN.replace("-2.25", "1e99"), "'1e99' is not a number"),
        (CLEAN.replace("Oslo", "n/a"), "row 3, column 'town': 'n/a' marks a missing value"),
        (CLEAN.replace(",a", ","), "row 3, column 'kind'.*delete the row"),
        (CLEAN.replace("Oslo", "KÖLN"), "nearly the same as 'Köln'"),
        (CLEAN.replace("Oslo", "Köln."), "nearly the same as 'Köln'"),
        (CLEAN.replace("Oslo", "<b>Köln</b>&nbsp;"), "nearly the same as 'Köln'"),
        (CLEAN.replace("Oslo", "Os\0lo"), "row 3 holds a NUL"),
        (CLEAN.replace("Oslo", "7"), "'7' is a number among text"),
        (CLEAN.replace("1200", "0120"), "'0120' starts with a zero"),
        (CLEAN.replace("Oslo", "Oslo,NO"), "row 3 has 4 values, and the header has 3"),
        (CLEAN.replace("Oslo,", ""), "row 3 has 2 values"),
        (CLEAN.replace(",a", ',"a'), "row 3.*stray quote"),
        (CLEAN.replace("kind", "kinds"), "Did you mean 'kinds'"),
        (CLEAN.replace("town", "size"), "two columns named 'size'"),
        (CLEAN.replace("size", ""), r"ignore: \[column 1\]"),
        (CLEAN + CLEAN, "row 5 repeats the header"),
        (CLEAN + "Total,,\n", "row 5 is a 'Total' row"),
        ("x;kind\n1.234;a\n", "'1.234' may be 1.234 or 1234"),
        ("x,kind\n$5,a\n$7,b\n", "looks like an amount"),
        ("x,kind\n" + "".join(f"id{i},a\n" for i in range(30)), "30 different texts"),
        ("x,kind\n", "no rows"),
        ("\n", "is empty"),
        (b"PK\3\4...", "Save or unpack it as CSV"),
    ],
)
def test_what_is_in_doubt_is_refused_with_its_place(content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_the_config_settles_what_is_in_doubt():
    content = "id;x;zip;month;land;kind\nu;1.234;010;01;NA;a\nv;2.000;9;12;SE;b\n"
    options = {"categorical": ["ZIP"], "numeric": ["month"], "missing": [], "scale": "none"}
    table = read(content, decimal=",", ignore=["id"], **options)
    assert table.feature_names == ["x", "zip=9", "zip=010", "month", "land=NA", "land=SE"]
    assert table.inputs[0].tolist() == [1234, 0, 1, 1, 1, 0]
    assert read(content, features=["month", "x"], decimal=".", **options).inputs[1].tolist() == [
        12,
        2,
    ]
    with pytest.raises(UserError, match="Take it out of features"):
        read(content, features=["x", "kind"])


@pytest.mark.parametrize(
    ("fill", "row"),
    [("mean", [4, 1, 0]), ("median", [2, 1, 0]), ({"X": -1, "c": "other"}, [-1, 0, 0, 1])],
)
def test_gaps_are_filled_as_the_config_says(fill, row, caplog):
    table = read("x,c,kind\n1,m,a\n2,m,a\n9,n,b\noops,,b\n", fill=fill, scale="none")
    assert table.inputs[3].tolist() == row
    assert "row 5, column 'x': 'oops' is filled" in caplog.text


def test_the_split_is_seeded_and_only_its_training_part_is_fitted():
    def part(split, **options):
        return Csv(flowers(), "kind", ["size"], split=split, val_fraction=0.3, **options).inputs

    raw, held_out = part("train", scale="none"), part("val", scale="none")
    assert len(held_out) == 27
    assert sorted([*raw.flat, *held_out.flat]) == sorted(part("all", scale="none").flat)
    assert part("val") == pytest.approx((held_out - raw.mean()) / raw.std(), abs=1e-5)
    scaled = part("train", scale="min-max")
    assert (scaled.min(), scaled.max()) == (0, 1)
    assert part("val", scale="none", split_seed=1).tolist() != held_out.tolist()


def test_the_splits_of_a_file_read_it_once_until_it_changes(caplog):
    content = "x,kind\n1,a\n,b\n3,a\n4,b\n"
    first = read(content, fill="mean", split="train")
    others = read(content, fill="mean", split="val"), read(content, fitted=first.fitted)
    assert [len(each) for each in (first, *others)] == [3, 1, 4]
    assert caplog.text.count("is filled") == 1
    edited = read(content.replace("4", "9"), fitted=first.fitted)
    assert edited.inputs[3] > others[1].inputs[3]


def test_numbers_as_targets_keep_their_values():
    content = "x,stars,price\n1,1,10.5\n2,3,20.5\n"
    stars = read(content, "stars")
    assert (stars.labels.tolist(), stars.num_classes, stars[0][1].dtype) == ([1, 3], 4, torch.int64)
    assert read(content, "stars", categorical=["stars"]).labels.tolist() == [0, 1]
    assert read(content, "price", scale_target=True).labels.tolist() == [-1, 1]
    both = read(content, ["price", "stars"])
    assert (both.labels.tolist(), both.num_targets) == ([[10.5, 1], [20.5, 3]], 2)
    with pytest.raises(UserError, match="task=regression"):
        _ = read(content, "price").num_classes


def test_another_file_is_read_as_the_training_file_was():
    fitted = read("x,c,kind\n0,m,a\n4,n,b\n", fill="mean").fitted
    other = read("KIND;c;x;extra\nb;n;6;z\nb;n;;z\n", fitted=fitted)
    assert (other.inputs.tolist(), other.labels.tolist()) == ([[2, 0, 1], [0, 0, 1]], [1, 1])
    assert read("x,c,kind\n2,new,a\n", fitted=fitted, unknown="zeros").inputs.tolist() == [
        [0, 0, 0]
    ]
    with pytest.raises(UserError, match=r"row 2, column 'c'.*unknown: zeros"):
        read("x,c,kind\n2,new,a\n", fitted=fitted)
    with pytest.raises(UserError, match="has no 'z'"):
        read("x,c,kind\n2,m,z\n", fitted=fitted, unknown="zeros")
    with pytest.raises(UserError, match="the training file decides 'scale'"):
        read("x,c,kind\n2,m,a\n", fitted=fitted, scale="none")


def test_a_test_file_has_to_share_the_scaling_and_the_run_keeps_it(experiment):
    test = f"data.test={{_name_:csv,path:{flowers('test.csv', 30, shift=100)},target:kind}}"
    with pytest.raises(UserError, match=r"_from_: data\.train\.fitted"):
        train(test)
    run = train(test, "data.test.fitted={_from_:data.train.fitted}")
    file = run.dir / "table-kind.json"
    saved = json.loads(file.read_text())
    assert saved["classes"] == ["a", "b", "c"]
    assert 35 < saved["features"][0]["offset"] < 45
    assert Csv(Path("test.csv"), "kind", fitted=file).inputs[:, 0].min() > 1


def test_a_resume_takes_a_file_saved_anew_and_refuses_other_values(experiment):
    unbroken, run = train("trainer.steps=6"), train()
    text = Path("t.csv").read_text()
    write("t.csv", text[:-1] + "a")  # one label, which no scaling shows
    with pytest.raises(UserError, match="does not hold the values"):
        resume(run, "trainer.steps=6")
    Path("t.csv").write_text(text.replace(",", ";").replace("size", "SIZE"), "utf-16")
    assert_same_run(resume(run, "trainer.steps=6"), unbroken)


def test_a_file_may_be_mended_before_the_first_checkpoint(experiment):
    flowers("test.csv").write_text("size,colour,kind\n1,green,a\n")
    test = "data.test={_name_:csv,path:test.csv,target:kind,fitted:{_from_:data.train.fitted}}"
    with pytest.raises(UserError, match="has no 'green'"):
        train(test, out="run")
    write("t.csv", Path("t.csv").read_text().replace("red", "green"))
    assert train(test, out="run").status == "finished"


def test_check_refuses_bad_options(experiment):
    assert "mean, median" in mistakes("data.train.fill=average")["data.train"]
    assert "not an encoding" in mistakes("data.train.encoding=klingon")["data.train"]


def test_tabular_classifies_and_regresses():
    given = [f"vars.path={flowers()}", "trainer.steps=80"]
    assert regkit.run("tabular", [*given, "vars.target=kind"]).summary["val/accuracy"] > 0.9
    regression = ["task=regression", "model.outputs=1", "data.train.scale_target=true"]
    assert regkit.run("tabular", [*given, "vars.target=size", *regression]).summary["val/mae"] < 0.3


@pytest.mark.parametrize("form", ["gzip", "parquet"])
def test_other_forms_of_a_file(form):
    if form == "gzip":
        content = gzip.compress(CLEAN.encode("utf-16"))
    else:
        columns = {"size": [1.5, -2.25, 1200], "town": ["Köln", "Oslo", "Köln"], "kind": [*"bab"]}
        parquet.write_table(pyarrow.table(columns | {"list": [[1], [], None]}), "t.parquet")
        content = Path("t.parquet").read_bytes()
    table, plain = read(content, features=["size", "town"]), read(CLEAN)
    assert (table.fitted, table.inputs.tolist()) == (plain.fitted, plain.inputs.tolist())
    with pytest.raises(UserError, match="is not a whole"):
        read(content[:-9])


def test_text_in_a_parquet_file_stays_text():
    def read_parquet(codes, **options):
        parquet.write_table(pyarrow.table({"code": codes, "kind": [*"bab"]}), "t.parquet")
        return read(Path("t.parquet").read_bytes(), **options)

    for codes in (
        ["80331", "10115", "80331"],
        pyarrow.array(["01067", "9", "9"]).dictionary_encode(),
    ):
        assert read_parquet(codes).inputs.sum(1).tolist() == [1, 1, 1]
    assert read_parquet(["80331", "01067", "80331"]).feature_names == ["code=01067", "code=80331"]
    assert read_parquet([80331, 10115, 80331]).feature_names == ["code"]
    with pytest.raises(UserError, match="is a number saved as text"):
        read_parquet(["1.5", "2", "3"])
    assert read_parquet(["1.5", "2", "3"], numeric=["code"]).feature_names == ["code"]


def test_a_place_counts_empty_lines_and_line_breaks_in_values():
    for town, row in (("Köln", 6), ('"Kö\nln"', 7)):
        content = f"size,town,kind\n\n1,{town},b\n,,\n2,Oslo,a\n?,Oslo,a\n"
        with pytest.raises(UserError, match=f"row {row}, column 'size'"):
            read(content)


def test_the_scaling_has_the_bits_of_exact_sums():
    draw = random.Random(0)
    values = [draw.gauss(0, 10.0 ** draw.randint(-9, 9)) for _ in range(40_000)]
    (column,) = read("x,kind\n" + "".join(f"{each!r},a\n" for each in values)).fitted["features"]
    mean = statistics.fmean(values)
    deviation = math.sqrt(statistics.fmean([(each - mean) * (each - mean) for each in values]))
    assert (column["offset"], column["scale"]) == (mean, deviation)


def test_a_resume_accepts_a_scaling_that_was_rounded_otherwise(experiment):
    run = train()
    saved = json.loads((note := run.dir / "table-kind.json").read_text())
    saved["features"][0]["scale"] = math.nextafter(saved["features"][0]["scale"], 0)
    note.write_text(json.dumps(saved))
    assert "Finished at step 6" in cli("resume", run.dir, "trainer.steps=6")


def test_a_file_without_a_header():
    content = "b;1,5;7\na;2,5;9\n"
    with pytest.raises(UserError, match=r"header: false and a target such as 'column 3'"):
        read(content)
    by_place = read(content, "column 1", header=False, scale="none")
    named = read(content.replace("\n", ";\n"), header=["kind", "x", "y"], scale="none")
    assert by_place.inputs.tolist() == named.inputs.tolist() == [[1.5, 7], [2.5, 9]]
    new = {"target": "column 1", "header": False, "fitted": by_place.fitted, "unlabelled": True}
    for row in ("3,5;8", "a;3,5;8"):
        assert read(row, **new).inputs.tolist() == [[3.5, 8]]
    with pytest.raises(UserError, match="has 4 columns, and the training file has 3"):
        read("a;3;8;1", **new)
    for content in ("p,q\n1,a\n2,b\n", "x,kind\nm,a\n"):
        with pytest.raises(UserError, match="row 1 looks like a header"):
            read(content, header=["x", "kind"])


def passengers():
    rows = [
        f'{n},"Name, {n}",{20 + n % 7 if n % 5 else ""},{f"PC {n}" if n % 4 == 0 else 900 + 3 * n},'
        f"0{n % 3},{'ab'[n % 2]}"
        for n in range(1, 61)
    ]
    return "\n".join(["Id,Full name,Age,Ticket,Zip,kind", *rows])


def test_all_columns_in_doubt_are_named_with_an_override_that_settles_them(experiment):
    with pytest.raises(UserError, match="5 columns need a decision") as refusal:
        read(passengers())
    (override,) = shlex.split(str(refusal.value).rpartition("settle this: ")[2])
    assert override == 'data.train={ignore:[Id,"Full name",Ticket],categorical:[Zip],fill:median}'
    run = train(override, "data.val.fitted={_from_:data.train.fitted}")
    assert run.status == "finished"


@pytest.mark.parametrize(
    ("values", "is_counter"),
    [
        (range(12, 0, -1), True),
        ([n * 7 % 41 for n in range(40)], True),
        ([n for n in range(60) if n % 5], True),
        ([n % 39 for n in range(40)], False),
        ([n * n for n in range(40)], False),
        ([n + 0.5 for n in range(40)], False),
    ],
)
def test_a_column_that_counts_the_rows_needs_a_decision(values, is_counter):
    content = "n,x,kind\n" + "".join(f"{each},0.5,a\n" for each in values)
    assert read(content, numeric=["n"]).num_features == 2
    if is_counter:
        with pytest.raises(UserError, match=r"only counts the rows.*ignore: \[n\]"):
            read(content)
    else:
        assert read(content).num_features == 2


@pytest.mark.parametrize("texts", [["5more"], ["3+"], ["XL"], ["more", "more"]])
def test_codes_among_whole_numbers_are_categories(texts):
    content = "x,kind\n" + "".join(f"{each},a\n" for each in [2, 3, 4, 2, "unknown", *texts])
    with pytest.raises(UserError, match=re.escape("'data.train={categorical:[x]}'")):
        read(content, fill="median")


def test_the_override_adds_to_a_mapping_of_fills(experiment):
    with pytest.raises(UserError) as refusal:
        read("x,Age (years),kind\n" + "1,,a\n,3,b\n2,4,a\n" * 4, fill={"x": 0})
    override = shlex.split(str(refusal.value).rpartition("settle this: ")[2])
    assert train("data.train.fill={x:0}", *override, "data.val=null").status == "finished"


def test_fill_leaves_a_column_of_codes_alone_unless_a_run_has_trained_with_it(experiment):
    options = {"features": ["Ticket"], "fill": "median"}
    with pytest.raises(UserError, match=r"row 5, column 'Ticket': 'PC 4' is text among numbers"):
        read(passengers(), **options)
    keys = "data.train={features:[Ticket],fill:median,numeric:[Ticket]}", "data.val=null"
    run = train(*keys)
    run.config_file.write_text(
        run.config_file.read_text().replace("numeric: [Ticket]", "numeric: []")
    )
    assert run.config["data"]["train"]["numeric"] == [] and resume(run, "trainer.steps=6").step == 6


@pytest.mark.parametrize(
    ("name", "options", "words"), [("csv", {"target": "y"}, "`arrays`"), ("text", {}, "`tokens`")]
)
def test_a_file_past_the_memory_is_refused_unread(name, options, words):
    with open("huge", "wb") as file:
        file.truncate(10**13)
    with pytest.raises(UserError, match=f"GB of memory, and .* are free.*{words}"):
        regkit.Dataset.load(name, path=Path("huge"), **options)

import csv
import functools
import json
import pickle
import shlex
import textwrap
import tracemalloc
from pathlib import Path

import numpy
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file
from support import add_parts, cli, torchrun, train, write

import regkit
from regkit.lifecycle import start
from regkit.runs import prediction_files
from regkit.runs.run_json import RunJson

pytestmark = pytest.mark.usefixtures("project")
SIZES = numpy.linspace(1, 9, 30)
TABLE = "{_name_:csv,path:table.csv,ignore:[id,prediction],"


def predict(run, out, *overrides, source=None, checkpoint=None):
    outcome = start.predict(run.dir, overrides, Path(out), source and Path(source), checkpoint)
    if outcome.error or outcome.ending.exit_status:
        raise outcome.error or regkit.UserError(str(outcome.ending))
    return Path(out)


def rows_of(file):
    with file.open(newline="") as stream:
        return list(csv.DictReader(stream))


def on_table(target, other, outputs, *overrides):
    lines = [f"{n:03},x,{x},{['small', '=big'][int(x > 5)]},{100 * x}" for n, x in enumerate(SIZES)]
    write("table.csv", "\n".join(["id,prediction,size,kind,price", *lines]))
    data = f"{TABLE.replace(']', f',{other}]')}target:{target},val_fraction:0.3,split:"
    model = f"model={{_name_:mlp,inputs:1,hidden:[8],outputs:{outputs}}}"
    return train(f"data.train={data}train}}", f"data.val={data}val}}", model, *overrides)


def scaled(run, name, sizes):
    (column,) = json.loads((run.dir / f"table-{name}.json").read_text())["features"]
    return torch.tensor((numpy.array(sizes) - column["offset"]) / column["scale"]).float()[:, None]


def test_classes_by_name_with_the_ignored_columns_in_every_format():
    run = on_table("kind", "price", 2)
    rows = rows_of(predict(run, "out.csv"))
    names = [
        "id",
        "input/prediction",
        "price",
        "prediction",
        "probability/=big",
        "probability/small",
    ]
    assert list(rows[0]) == names
    ids = [row["id"] for row in rows]
    assert len(ids) == 9 and ids == sorted(ids) and all(len(each) == 3 for each in ids)
    scores = run.load_model()(scaled(run, "kind", SIZES[list(map(int, ids))])).softmax(1).detach()
    chosen = [["=big", "small"][each] for each in scores.argmax(1)]
    assert [row["prediction"] for row in rows] == [each.replace("=", "'=") for each in chosen]
    assert len(set(chosen)) == 2
    written = numpy.array([row["probability/small"] for row in rows], "f4")
    numpy.testing.assert_allclose(written, scores[:, 1], atol=1e-6)

    lines = list(map(json.loads, predict(run, "out.jsonl").read_text().splitlines()))
    arrays, tensors = (
        numpy.load(predict(run, "out.npz")),
        load_file(predict(run, "out.safetensors")),
    )
    texts = [bytes(row).rstrip(b"\0").decode() for row in tensors["prediction"]]
    assert (
        [line["prediction"] for line in lines] == arrays["prediction"].tolist() == texts == chosen
    )
    in_json = numpy.array([line["probability/small"] for line in lines], "f4")
    for each in (in_json, arrays["probability/small"], tensors["probability/small"]):
        assert each.tobytes() == written.tobytes()
    assert not list(Path().glob(".out*.work"))


def test_an_input_without_labels_gets_the_runs_scaling_and_the_files_units():
    scale = "data.train.scale_target=true", "data.val.scale_target=true"
    run = on_table("price", "kind", 1, "task=regression", *scale)
    Path("table.csv").unlink()
    rows = rows_of(predict(run, "out.csv", source=write("new.csv", "size\n7\n2\n")))
    (price,) = json.loads((run.dir / "table-price.json").read_text())["targets"]
    expected = run.load_model()(scaled(run, "price", [7, 2])) * price["scale"] + price["offset"]
    assert [float(row["prediction"]) for row in rows] == pytest.approx(expected.flatten().tolist())
    assert price["scale"] > 100
    with pytest.raises(regkit.UserError, match="data that the run reads"):
        predict(run, "new.csv", source="new.csv")


def test_loose_images_get_their_paths_and_the_runs_classes():
    for name, shade in {"in/b/1": 255, "in/a/1": 0, "new/z": 0, "new/deep/y": 255}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), shade).save(f"{name}.png")
    data = "data={train:{_name_:image-folder,root:in},val:null}"
    run = train(data, "model={_name_:mlp,inputs:12,outputs:2}")
    rows = rows_of(predict(run, "out.csv", source="new"))
    assert [(row["path"], row["prediction"]) for row in rows] == [
        ("deep/y.png", "b"),
        ("z.png", "a"),
    ]


@pytest.mark.parametrize("data", ["rows", "stream"])
def test_the_same_file_on_any_number_of_processes(data):
    run = train(f"data.test={{_name_:{data},size:37}}", "trainer.eval_samples=5", out="run")
    expected = predict(run, "one.npz").read_bytes()
    assert len(numpy.load("one.npz")["prediction"]) == 37
    if data == "rows":
        torchrun(2, "-m", "regkit", "predict", "run", "trainer.strategy=fsdp", "--out", "more.npz")
    else:
        cli("predict", "run", "launcher.processes=3", "trainer.workers=1", "--out", "more.npz")
    assert Path("more.npz").read_bytes() == expected


def test_without_predict_it_is_the_models_output_at_the_checkpoint():
    add_parts(
        """
        @regkit.Task.register
        def plain(model, batch):
            return nn.functional.cross_entropy(model(batch[0]), batch[1])
        """
    )
    run, rows = train("task=plain", "hooks.ema=true"), torch.randn(11, 4)
    for checkpoint in ("final", 20):
        expected = run.load_model(checkpoint)(rows)
        torch.testing.assert_close(run.predict(rows, checkpoint), {"output": expected})
    assert list(rows_of(predict(run, "out.csv"))[0]) == ["output.0", "output.1", "output.2"]


def test_a_failure_leaves_the_old_file():
    run, old = train(out="run"), write("out.csv", "old")
    output = cli("predict", "run", "data.val.bad_index=17", "--out", old, "--force", expect=1)
    assert "while loading sample 17 of data.val" in output and "Cannot write" not in output
    assert old.read_text() == "old" and not list(Path().glob(".out*.work"))
    for arguments, words in {
        ("out.txt",): "ends in one of",
        ("out.csv", "optimizer.lr=1"): "no part in a prediction",
        ("out.csv", "data.val=null"): "Give --input",
        ("run/model.safetensors",): "a run's own",
        ("run/adapter/adapter_model.safetensors",): "a run's own",
    }.items():
        with pytest.raises(regkit.UserError, match=words):
            predict(run, *arguments)


def test_uneven_rows_need_json_lines():
    add_parts(
        """
        @regkit.Task.register
        class Uneven:
            step = regkit.Task.load("classification").step

            def predict(self, model, batch):
                return {"found": [torch.arange(int(label)) for label in batch[1]]}
        """
    )
    run = train("task=uneven", "trainer.steps=1")
    lines = predict(run, "out.jsonl").read_text().splitlines()
    assert {tuple(json.loads(line)["found"]) for line in lines} == {(), (0,), (0, 1)}
    with pytest.raises(regkit.UserError, match=r"Write a \.jsonl file"):
        predict(run, "out.npz")


@pytest.mark.parametrize("suffix", prediction_files.SUFFIXES)
def test_memory_stays_flat(suffix):
    def peak(count):
        batches = ({"text": ["x" * 5000] * 10, "value": numpy.zeros(10)} for _ in range(count))
        tracemalloc.start()
        prediction_files.write(batches, Path(f"out{suffix}"), Path())
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(200) < 2 * peak(10)


def test_an_input_goes_through_the_runs_wrapper_and_is_read_whole():
    add_parts(
        """
        @regkit.Dataset.register
        class Negated(torch.utils.data.Subset):
            def __init__(self, dataset: regkit.Dataset):
                super().__init__(dataset, range(len(dataset)))

            def __getitems__(self, indices):
                return [(-self.dataset[i][0], 0) for i in indices]

        @regkit.Dataset.register
        class Own(Rows):
            def __init__(self, path: str, split: str = "train"):
                super().__init__(len(numpy.load(path)) // (1 + (split != "every")), False)

        @regkit.Dataset.register
        class Fitting(Own):
            def fit_to(self, indices): ...
        """
    )
    numpy.save("x.npy", rows := numpy.random.default_rng(0).standard_normal((10, 4), "f4"))
    numpy.save("y.npy", numpy.zeros(10, int))
    run = train("data.val={_name_:negated,dataset:{_name_:arrays,path:[x.npy,y.npy]}}")
    run_on = functools.partial(predict, run, "out.npz")
    expected = dict(numpy.load(run_on()))["probability/0"]
    numpy.savez("new.npz", x=rows, y=numpy.zeros(10, int))
    assert (numpy.load(run_on(source="new.npz"))["probability/0"] == expected).all()

    own = "data.val={_name_:own,path:x.npy}"
    with pytest.raises(regkit.UserError, match="may leave out a part"):
        run_on(own, source="x.npy")
    assert len(numpy.load(run_on(own, "data.val.split=every", source="x.npy"))["prediction"]) == 10
    with pytest.raises(regkit.UserError, match="has not kept that fit"):
        run_on("data.val={_name_:fitting,path:x.npy}", source="x.npy")
    with pytest.raises(regkit.UserError, match="data that the run reads"):
        predict(run, "new.npz", "data.val={_name_:own,path:new.npz}")
    with pytest.raises(regkit.UserError, match=r"give its \.dataset"):
        run.predict(torch.utils.data.DataLoader(rows))


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_text_is_read_with_the_runs_vocabulary(is_recorded):
    write("a.txt", "abcd" * 9)
    keys = "data.train={_name_:text,path:a.txt,context:2}", "data.val=null", "task=causal-lm"
    model = "model={_name_:'torch.nn:Embedding',num_embeddings:4,embedding_dim:4}"
    run = train(*keys, model, "trainer.steps=1")
    if not is_recorded:  # as in the first release
        with RunJson(run.dir).editing_as_stored() as record:
            del record["targets"]
    output = numpy.load(predict(run, "out.npz", source=write("new.txt", "dcd")))["output"]
    assert torch.tensor(output[0]).equal(run.load_model().weight[[3, 2]])


def test_a_sweep_is_told_apart_from_its_points():
    cli("sweep", "exp.yaml", "seed=0,1", "trainer.steps=1", "--out", "sweep")
    assert "It is a sweep" in cli("predict", "sweep", "--out", "out.csv", expect=2)


def on_arrays(dataset, *overrides):
    """Train on data.train alone, and return the run and 40 new rows, which new.npy holds."""
    rows = numpy.random.default_rng(0).standard_normal((100, 4), "f4")
    numpy.save("x.npy", rows[:60])
    numpy.save("y.npy", numpy.arange(60) % 3)
    numpy.save("new.npy", rows[60:])
    data = f"data={{train:{dataset},val:null}}"
    run = train(data, "model.classes=3", "trainer.steps=2", *overrides)
    return run, torch.tensor(rows[60:])


def assert_predicts(file, run, inputs):
    expected = run.load_model()(inputs).softmax(1)[:, 0].detach()
    numpy.testing.assert_allclose(numpy.load(file)["probability/0"], expected, atol=1e-6)


TRANSFORMS = """
    def noise(row):
        return row + torch.randn_like(row)

    def rare(row):
        return -row if random.random() < 0.01 else row

    class OwnNoise:
        def __init__(self):
            self.rng = numpy.random.default_rng()

        def __call__(self, row):
            return row + self.rng.random()

    def double(row):
        return -row if random.random() < 0 else 2 * row
"""


@pytest.mark.parametrize("transform", ["noise", "rare", "OwnNoise"])
def test_an_input_is_not_augmented(transform):
    add_parts(TRANSFORMS)
    run, rows = on_arrays(f"{{_name_:arrays,path:[x.npy,y.npy],transform:'parts.py:{transform}'}}")
    with pytest.raises(regkit.UserError, match=r"as with data\.train\.transform=null"):
        predict(run, "out.npz", source="new.npy")
    assert_predicts(
        predict(run, "out.npz", "data.train.transform=null", source="new.npy"), run, rows
    )


def test_an_input_goes_through_transforms_that_are_not_random():
    add_parts(TRANSFORMS)
    run, rows = on_arrays("{_name_:arrays,path:[x.npy,y.npy],transform:'parts.py:double'}")
    assert_predicts(predict(run, "out.npz", source="new.npy"), run, 2 * rows)


READERS = """
    import pickle

    def read(path):
        if path.is_dir():
            return numpy.stack([numpy.load(file) for file in sorted(path.iterdir())])
        return {
            ".npy": numpy.load,
            ".npz": lambda file: numpy.load(file)["x"],
            ".csv": lambda file: numpy.loadtxt(file, delimiter=",", skiprows=1, ndmin=2),
            ".json": lambda file: json.loads(file.read_text()),
            ".pt": lambda file: torch.load(file)["x"],
            ".pkl": lambda file: pickle.loads(file.read_bytes()),
        }[path.suffix](path)

    def own(path: Path, scale: str = "fixed"):
        x = torch.tensor(numpy.asarray(read(path), "f4"))
        x = {"fixed": x / 2, "centred": x - x.mean(0), "largest": x / x.abs().max()}[scale]
        return torch.utils.data.TensorDataset(x, (x[:, 0] > x[:, 0].median()).long())
"""


def save_as(suffix, rows):
    path = Path(f"input{suffix}")
    if not suffix:
        path.mkdir()
    {
        "": lambda: [numpy.save(path / f"{n:02}.npy", row) for n, row in enumerate(rows)],
        ".npy": lambda: numpy.save(path, rows),
        ".npz": lambda: numpy.savez(path, x=rows, names=numpy.arange(4)),
        ".csv": lambda: numpy.savetxt(path, rows, delimiter=",", header="a,b,c,d"),
        ".json": lambda: path.write_text(json.dumps(rows.tolist())),
        ".pt": lambda: torch.save({"x": rows}, path),
        ".pkl": lambda: path.write_bytes(pickle.dumps(rows.numpy())),
    }[suffix]()
    return path


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".csv", ".json", ".pt", ""])
def test_a_dataset_may_read_an_input_unless_it_fits_itself_to_it(suffix):
    add_parts(READERS)
    run, rows = on_arrays("{_name_:'parts.py:own',path:x.npy}")
    source = save_as(suffix, rows)
    assert_predicts(predict(run, "out.npz", source=source), run, rows / 2)
    for scale in ("centred", "largest"):
        with pytest.raises(regkit.UserError, match="depends on the other rows"):
            predict(run, "out.npz", f"data.train.scale={scale}", source=source)


@pytest.mark.parametrize("form", [(".npy", 1), (".pkl", 40)])
def test_the_runs_own_file_decides_for_an_input_that_has_no_excerpts(form):
    add_parts(READERS)
    run, rows = on_arrays("{_name_:'parts.py:own',path:x.npy}")
    source = save_as(form[0], rows := rows[: form[1]])
    assert_predicts(predict(run, "out.npz", source=source), run, rows / 2)
    with pytest.raises(regkit.UserError, match="depends on the other rows"):
        predict(run, "out.npz", "data.train.scale=centred", source=source)
    Path("x.npy").unlink()
    with pytest.raises(regkit.UserError, match=r"cannot test.*(Error|fewer rows)") as caught:
        predict(run, "out.npz", source=source)
    fix = shlex.split(str(caught.value).rpartition(" by: ")[2])
    assert_predicts(predict(run, "out.npz", *fix), run, rows / 2)


@pytest.mark.parametrize("order", ["fixed", "sorted", "first"])
def test_a_vocabulary_that_is_made_from_the_input_is_refused(order):
    add_parts(
        """
        def words(path: Path, order: str):
            lines = [line.split() for line in path.read_text().splitlines()]
            seen = list(dict.fromkeys(word for line in lines for word in line))
            known = {"fixed": list(map(str, range(99))), "sorted": sorted(seen), "first": seen}
            rows = [torch.tensor([1 + known[order].index(word) for word in line]) for line in lines]
            return [(row, 0) for row in nn.utils.rnn.pad_sequence(rows, batch_first=True)]
        """
    )
    lines = [" ".join(str((n * 37 + k) % 99) for k in range(1 + n // 4)) for n in range(40)]
    write("a.txt", "\n".join(lines))
    data = f"data={{train:{{_name_:'parts.py:words',path:a.txt,order:{order}}},val:null}}"
    model = "model={_name_:'torch.nn:EmbeddingBag',num_embeddings:100,embedding_dim:3}"
    run, source = train(data, model, "trainer.steps=1"), write("b.txt", "\n".join(lines[1:]))
    if order == "fixed":
        assert len(numpy.load(predict(run, "out.npz", source=source))["prediction"]) == 39
    else:
        with pytest.raises(regkit.UserError, match="depends on the other rows"):
            predict(run, "out.npz", source=source)


CACHED = """
    def cached(path: Path, when: str, cache_dir: Path | None = None, centred: bool = False):
        file = path / "rows.npy" if path.is_dir() else path
        cache = (cache_dir or file.parent) / f"{file.stem}.cache"
        is_old = not cache.exists() or cache.stat().st_mtime < file.stat().st_mtime
        if {"missing": not cache.exists(), "old": is_old, "always": True}[when]:
            cache.parent.mkdir(exist_ok=True)
            x = torch.tensor(numpy.load(file))
            torch.save(x - centred * x.mean(0), cache)
        return [(row, 0) for row in torch.load(cache)]
"""


@pytest.mark.parametrize("when", ["missing", "old", "always"])
@pytest.mark.parametrize("place", ["beside", "inside", "argument"])
def test_a_datasets_cache_is_left_whole_and_hides_no_fit(when, place):
    add_parts(CACHED)
    more = ",cache_dir:kept" * (place == "argument")
    run, rows = on_arrays(f"{{_name_:'parts.py:cached',path:x.npy,when:{when}{more}}}")
    (trained_on,) = Path().rglob("*.cache")
    written_at = trained_on.stat().st_mtime_ns
    Path("folder").mkdir()
    numpy.save("folder/rows.npy", rows)
    numpy.save("one.npy", rows[:1])
    source = "folder" if place == "inside" else "new.npy"
    assert_predicts(predict(run, "out.npz", source=source), run, rows)
    assert_predicts(predict(run, "out.npz", source="one.npy"), run, rows[:1])
    assert trained_on.stat().st_mtime_ns == written_at
    assert sorted(len(torch.load(each)) for each in Path().rglob("*.cache")) == [1, 40, 60]
    with pytest.raises(regkit.UserError, match="depends on the other rows"):
        predict(run, "out.npz", "data.train.centred=true", source=source)


TABLES = """
    def table(path: Path, how: str):
        x = torch.tensor(numpy.load(path))
        y = torch.zeros(len(x), dtype=torch.long)
        codes = {}
        if how == "fillna":
            x = torch.where(x.isnan(), x.nanmean(0), x)
        elif how == "factorize":
            x[:, 3] = torch.tensor([codes.setdefault(v > 0, len(codes)) for v in x[:, 3].tolist()])
        elif how == "shuffled":
            x = x[torch.randperm(len(x))]
        elif how == "filtered":
            x = x[x[:, 0] > 0]
        elif how in ("differences", "oldest_first"):
            x = x.flip(0) if how == "oldest_first" else x
            x = x.diff(dim=0, prepend=x[:1])
        elif how == "windows":
            x = x[:, 0].unfold(0, 4, 1)
        elif how == "labels_beside":
            y = torch.tensor(numpy.loadtxt(path.with_suffix(".labels.txt"), int, ndmin=1))
            assert len(y) == len(x)
        elif how == "saved_mean":
            if not (saved := path.with_name("mean.pt")).exists():
                torch.save(x.mean(0), saved)
            x = x - torch.load(saved)
        return list(zip(x.nan_to_num(), y))
"""


@pytest.mark.parametrize("gap", [0, 21, 37])
def test_one_gap_that_is_filled_from_the_input_is_refused(gap):
    add_parts(TABLES)
    run, rows = on_arrays("{_name_:'parts.py:table',path:x.npy,how:fillna}")
    assert_predicts(predict(run, "out.npz", source="new.npy"), run, rows)
    rows[gap, 1] = torch.nan
    with pytest.raises(regkit.UserError, match="depends on the other rows"):
        predict(run, "out.npz", source=save_as(".npy", rows))


@pytest.mark.parametrize("categories", [[0, 1] * 20, [0] * 20 + [1] * 20, [0, 1, 1]])
def test_categories_that_are_numbered_as_they_appear_are_refused(categories):
    add_parts(TABLES)
    run, rows = on_arrays("{_name_:'parts.py:table',path:x.npy,how:factorize}")
    rows = rows[: len(categories)]
    rows[:, 3] = torch.tensor(categories)
    with pytest.raises(regkit.UserError, match="depends on the other rows"):
        predict(run, "out.npz", source=save_as(".npy", rows))


@pytest.mark.parametrize(
    "how",
    [
        "shuffled",
        "filtered",
        "differences",
        "oldest_first",
        "windows",
        "labels_beside",
        "saved_mean",
    ],
)
def test_a_dataset_that_fits_nothing_to_the_input_runs(how):
    add_parts(TABLES)
    write("x.labels.txt", "1\n" * 60)
    write("new.labels.txt", "1\n" * 40)
    run, _ = on_arrays(f"{{_name_:'parts.py:table',path:x.npy,how:{how}}}")
    expected = predict(run, "as-is.npz", "data.test=${data.train}", "data.test.path=new.npy")
    assert predict(run, "out.npz", source="new.npy").read_bytes() == expected.read_bytes()


@pytest.mark.parametrize("stride", [1, 64])
def test_windows_of_a_text_run_whatever_the_length_of_its_lines(stride):
    add_parts(
        """
        def windows(path: Path, stride: int):
            return [(row, 0) for row in torch.tensor(list(path.read_bytes())).unfold(0, 64, stride)]
        """
    )
    words = " ".join(str(n**3) for n in range(350 if stride > 1 else 50))
    write("a.txt", words)
    data = f"data={{train:{{_name_:'parts.py:windows',path:a.txt,stride:{stride}}},val:null}}"
    model = "model={_name_:'torch.nn:EmbeddingBag',num_embeddings:256,embedding_dim:3}"
    run = train(data, model, "trainer.steps=1")
    for width in (40, 60, 72, 10_000):
        source = write("b.txt", textwrap.fill(words, width))
        rows = numpy.load(predict(run, "out.npz", source=source))["prediction"]
        assert len(rows) == (len(words) - 64) // stride + 1


def test_only_what_the_model_receives_is_compared():
    add_parts(
        """
        def triples(path: Path):
            x = torch.tensor(numpy.load(path))
            return list(zip(x, x[:, 0].argsort().argsort() % 3, x - x.mean(0)))

        @regkit.Task.register
        class Picking:
            def __init__(self, part: int = 0):
                self.part = part

            def step(self, model, batch):
                return nn.functional.cross_entropy(model(batch[0]), batch[1])

            def predict(self, model, batch):
                return {"probability/0": model(batch[self.part]).softmax(1)[:, 0], "y": batch[1]}
        """
    )
    run, rows = on_arrays("{_name_:'parts.py:triples',path:x.npy}", "task=picking")
    assert_predicts(predict(run, "out.npz", source="new.npy"), run, rows)
    with pytest.raises(regkit.UserError, match="depends on the other rows"):
        predict(run, "out.npz", "task.part=2", source="new.npy")


def test_the_refusal_shows_why_an_excerpt_cannot_be_read():
    add_parts(
        """
        def strict(path: Path):
            if len(x := torch.tensor(numpy.load(path))) not in (40, 60):
                raise ValueError("a row is missing")
            return [(row, 0) for row in x]
        """
    )
    run, _ = on_arrays("{_name_:'parts.py:strict',path:x.npy}")
    with pytest.raises(regkit.UserError, match=r"(?s)cannot test.*a row is missing"):
        predict(run, "out.npz", source="new.npy")


def test_an_input_that_lists_hidden_files_is_tested_on_several_processes():
    add_parts(
        """
        def listing(path: Path):
            files = [path.parent / ".rows" / name for name in path.read_text().split()]
            return [(torch.tensor(numpy.load(file)), 0) for file in files]
        """
    )
    Path(".rows").mkdir()
    for number, row in enumerate(rows := torch.randn(20, 4)):
        numpy.save(f".rows/{number}.npy", row)
    write("a.txt", "\n".join(f"{number}.npy" for number in range(20)))
    run, _ = on_arrays("{_name_:'parts.py:listing',path:a.txt}")
    cli("predict", run.dir, "launcher.processes=2", "--input", "a.txt", "--out", "out.npz")
    assert_predicts("out.npz", run, rows)

"""Held-out data that holds training samples is refused, and other data is not."""

import re
import time
from pathlib import Path

import numpy
import pytest
import torch
from PIL import Image
from support import add_parts, assert_same_run, cli, mistakes, resume, train, write

import regkit
from regkit.components.datasets.mixture import Mixture
from regkit.experiment import overlap, sample_sets

PARTS = """
from torch.utils.data import Subset, TensorDataset, random_split

@regkit.Task.register
def any_batch(model, batch):
    return sum(each.sum() for each in model.parameters())

@regkit.Dataset.register
def blobs(size: int, width: int = 4):
    return TensorDataset(torch.randn(size, width), torch.randint(2, (size,)))

@regkit.Dataset.register
def noisy(size: int, form: str = "pair", grid: bool = False):
    x = torch.linspace(0, 1, size) if grid else torch.rand(size, 1 if form == "pair" else 4)
    y = 2 * x + torch.randn_like(x)
    if form == "dict":
        return [{"x": a, "y": b} for a, b in zip(x, y)]
    return TensorDataset(x, y, *[torch.ones(size)] * (form == "weighted"))

@regkit.Dataset.register
def histories(size: int):
    return TensorDataset(torch.randn(50, 100)[:size, : 100 - size], torch.ones(size))

@regkit.Dataset.register
def bits(size: int, width: int):
    return TensorDataset(torch.randint(2, (size, width)).float(), torch.randint(2, (size,)))

@regkit.Dataset.register
def resplit(size: int, side: int, seed: int = 0):
    return random_split(blobs(size), [0.9, 0.1], torch.Generator().manual_seed(seed))[side]

@regkit.Dataset.register
def cut(dataset: regkit.Dataset, start: int, stop: int, copies: int = 1):
    return torch.utils.data.ConcatDataset([Subset(dataset, range(start, stop))] * copies)

@regkit.Dataset.register
class Fresh:
    def __init__(self, size: int, centres: int = 1, own: bool = False):
        self.size, self.centres = size, centres
        self.rng = numpy.random.default_rng(0) if own else None

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return (self.rng or numpy.random).normal(size=4) + index % self.centres, index

@regkit.Dataset.register
class Augmented(Rows):
    def __init__(self, noise: float):
        super().__init__(augment=False)
        self.transform = lambda row: row + noise * torch.randn(4)

    def __getitem__(self, index):
        return {"row": self.transform(super().__getitem__(index)[0]), "weight": random.random()}

@regkit.Dataset.register
class Endless(torch.utils.data.IterableDataset):
    def __init__(self, seed: int | None = None):
        self.seed = seed

    def __iter__(self):
        generator = None if self.seed is None else torch.Generator().manual_seed(self.seed)
        while True:
            yield from torch.randn(100, 4, generator=generator)
"""


@pytest.fixture(autouse=True)
def _files(project):
    add_parts(PARTS)
    write(
        "exp.yaml",
        """
        plugins: [parts.py]
        model: tiny-net
        task: any-batch
        optimizer: {_name_: sgd, lr: 0.1}
        trainer: {steps: 2, batch_size: 4, eval_samples: 8, threads: 1, device: cpu}
        """,
    )
    rng = numpy.random.default_rng(0)
    x, y = rng.normal(size=(200, 4)), rng.integers(2, size=200)
    numpy.savez("d.npz", x=x, y=y, x_test=rng.normal(size=(200, 4)))
    lines = ["a,b,y", *(f"{a:.5f},{b:.5f},{n}" for (a, b, _, _), n in zip(x, y, strict=True))]
    write("t.csv", "\n".join(lines))
    write("head.csv", "\n".join(lines[:41]))
    for name in "ab":
        write(f"{name}.txt", "".join(rng.choice(list("abcdefgh"), 3000)))
    rng.integers(50, size=3000).astype("u2").tofile("t.bin")
    for number in range(40):
        Path("photos", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(rng.integers(256, size=(3, 3, 3), dtype="u1"))
        picture.save(f"photos/{'ab'[number % 2]}/{number}.png")


def part(name, *arguments):
    return f"{{{','.join([f'_name_:{name}', *arguments])}}}"


def arrays(*arguments, inputs="x"):
    return part("arrays", "path:d.npz", f"keys:[{inputs},y]", *arguments)


def table(*arguments, path="t.csv"):
    return part("csv", f"path:{path}", "target:y", *arguments)


def fold(dataset, split):
    return part("kfold", f"dataset:{dataset}", f"split:{split}")


def cut(dataset, start, stop, copies=1):
    return part("cut", f"dataset:{dataset}", f"start:{start}", f"stop:{stop}", f"copies:{copies}")


def mixed(*datasets, weights="null"):
    return part("mixture", f"datasets:[{','.join(datasets)}]", f"weights:{weights}")


def text(path, split, context=8):
    return part("text", f"path:{path}", f"split:{split}", f"context:{context}")


def tokens(split, context):
    return part("tokens", "path:t.bin", "vocab_size:50", f"split:{split}", f"context:{context}")


def photos(split):
    return part("image-folder", "root:photos", f"split:{split}")


def sized(name, *arguments):
    return part(name, "size:400", *arguments), part(name, "size:100", *arguments)


FITTED, BLOBS = "fitted:{_from_:data.train.fitted}", part("blobs", "size:500")
OVERLAPPING = {
    "a prefix": sized("blobs"),
    "a prefix of bits": sized("bits", "width:14"),
    "a few samples": (part("rows", "size:30", "fetched:log"), part("rows", "size:5")),
    "another random split": [
        part("resplit", "size:500000", f"side:{n}", f"seed:{n}") for n in (0, 1)
    ],
    "slices that meet": (cut(BLOBS, 0, 420), cut(BLOBS, 400, 500)),
    "oversampled": (cut(BLOBS, 0, 500, copies=3), cut(BLOBS, 400, 500)),
    "other transforms": (part("augmented", "noise:1"), part("augmented", "noise:0")),
    "streams": (part("endless", "seed:0"),) * 2,
    "one row": (cut(arrays(), 0, 101), cut(arrays(), 100, 200)),
    "a mixture": (mixed(arrays(), arrays(inputs="x_test")), arrays("split:val")),
    "folds": (fold(arrays(), "train"), arrays("split:val")),
    "copied rows": (table(), table(FITTED, path="head.csv")),
    "a file among others": (text("[a.txt,b.txt]", "train"), text("a.txt", "all")),
    "folds of windows": [fold(text("a.txt", "train"), split) for split in ("train", "val")],
    "tokens": (mixed(tokens("all", 16)), tokens("val", 8)),
    "images": (mixed(photos("all")), photos("val")),
    **{f"other noise, {n}": sized("noisy", f"form:{n}") for n in ("pair", "dict", "weighted")},
}
APART = {
    **{f"{n} bits": sized("bits", f"width:{n}") for n in (1, 3)},
    **{
        f"{n} bits, drawn apart": (
            sized("bits", f"width:{n}")[0],
            part("bits", "size:100", f"width:{n}", "_seed_:1"),
        )
        for n in (7, 9, 12)
    },
    "a random split": [part("resplit", "size:50000", f"side:{n}") for n in (0, 1)],
    "other noise on a grid": [part("noisy", f"size:{n}", "grid:true") for n in (401, 101)],
    "later days of some series": [part("histories", f"size:{n}") for n in (50, 40)],
    "drawn at each read": sized("fresh"),
    "drawn from its own RNG": sized("fresh", "own:true"),
    "drawn around centres": sized("fresh", "centres:100"),
    "streams": (part("endless"),) * 2,
    "slices": (cut(arrays(), 0, 100, copies=2), cut(arrays(), 100, 200)),
    "other arrays of a file": (arrays(), arrays(inputs="x_test")),
    "no weight": (mixed(arrays(), arrays(inputs="x_test"), weights="[0,1]"), arrays("split:val")),
    "folds of the training part": (fold(arrays("split:train"), "train"), arrays("split:val")),
    "a smaller share": (arrays("split:train", "val_fraction:0.3"), arrays("split:val")),
    "joined texts": (text("[a.txt,b.txt]", "train"), text("[a.txt,b.txt]", "val", 16)),
    "another context": (tokens("train", 64), tokens("val", 7)),
    "images": (photos("train"), photos("val")),
}


@pytest.mark.parametrize("name", OVERLAPPING)
def test_shared_samples_are_refused(name):
    key = ("data.val", "data.test", "data.val.second")[list(OVERLAPPING).index(name) % 3]
    trained, held_out = OVERLAPPING[name]
    with pytest.raises(regkit.UserError, match=f"{key} holds samples of data.train"):
        train(f"data.train={trained}", f"{key}={held_out}")


@pytest.mark.parametrize("name", APART)
def test_other_samples_and_natural_duplicates_run(name):
    trained, held_out = APART[name]
    assert train(f"data.train={trained}", f"data.val={held_out}").status == "finished"


@pytest.mark.parametrize("values", [4, 30, 300, 3000, 100_000])
def test_draws_from_one_distribution_never_count_as_overlap(values):
    rng = numpy.random.default_rng(values)
    for _ in range(200):
        sizes, skew = rng.integers(10, 1500, 2), rng.uniform(1, 4)
        drawn = ((rng.random(size) ** skew * values).astype(int).tolist() for size in sizes)
        sets = (sample_sets.SampleSet(len(each), fingerprints=each) for each in drawn)
        assert not overlap._match(*sets).is_overlap


def test_a_config_shows_some_overlaps_before_the_queue():
    for trained, held_out in [
        (table(), table(FITTED)),
        (table(), table(FITTED, "split:val")),
        (table("split:train"), table(FITTED, "split:val", "split_seed:1")),
    ]:
        assert mistakes(f"data.train={trained}", f"data.test={held_out}")


PREFIX = [f"data.{s}={each}" for s, each in zip(("train", "val"), sized("blobs"), strict=True)]


def test_the_fix_gives_other_samples_to_every_reader():
    output = cli("run", "exp.yaml", *PREFIX, "launcher.processes=2", expect=2)
    assert "data.val holds" in cli("check", "exp.yaml", *PREFIX, "--build", expect=2)
    assert train(*PREFIX, "data.may_overlap=true").status == "finished"
    keys = *PREFIX, re.search(r"add: (\S+)", output)[1], "task=classification"
    run = train(*keys, "trainer.eval_samples=null")
    scored = train(*keys, "trainer.eval_samples=null", "job=evaluate", f"job.source={run.dir}")
    assert scored.summary["val/loss"] == run.summary["val/loss"]


def test_a_resume_checks_new_held_out_data_and_an_older_run_goes_on(capsys):
    run = train(PREFIX[0])
    with pytest.raises(regkit.UserError, match=r"data\.val holds"):
        resume(run, PREFIX[1], "trainer.steps=3")
    assert resume(run, PREFIX[1], "trainer.steps=3", "data.may_overlap=true").step == 3
    old = train(*PREFIX, "data.may_overlap=true")
    (old.dir / sample_sets.FILE_NAME).unlink()
    old.config_file.write_text(old.config_file.read_text().replace("may_overlap: true", ""))
    assert resume(old, "trainer.steps=3").step == 3
    assert "goes on as it began" in capsys.readouterr().err


def test_an_earlier_runs_samples_are_found_in_other_files_and_code():
    def tuned(source, *keys):
        return train(f"init={{_name_:pretrained,source:{source.dir}}}", *keys)

    first = train(f"data.train={table()}", out="first")
    second = tuned(first, f"data.train={cut(BLOBS, 0, 400)}")
    other = f"data.train={arrays(inputs='x_test')}"
    with pytest.raises(regkit.UserError, match="samples that first was trained on"):
        tuned(
            first,
            f"data.train={table(path='head.csv')}",
            f"data.test={table(FITTED)}",
            "data.train.split=train",
        )
    with pytest.raises(regkit.UserError, match="was trained on: 50 of the 150"):
        tuned(tuned(second, other), other, f"data.val={cut(BLOBS, 350, 500)}")
    assert tuned(second, other, f"data.val={cut(BLOBS, 400, 500)}").status == "finished"
    write(first.dir / sample_sets.FILE_NAME, "cut off")
    with pytest.raises(regkit.UserError, match="is damaged"):
        tuned(first, other, f"data.val={BLOBS}")


def test_the_check_leaves_no_trace(monkeypatch):
    add_parts("""
    @regkit.Dataset.register
    class Counting(Rows):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return torch.randn(4) + self.reads / self.size, super().__getitem__(index)[1]
    """)
    keys = "data.train=counting", "data.val={_name_:counting,size:37}", "task=classification"
    checked = train(*keys, "data.train.fetched=checked")
    monkeypatch.setattr(overlap, "refuse_overlap", lambda *arguments: None)
    assert_same_run(checked, train(*keys, "data.train.fetched=plain"))
    assert Path("checked").read_text() == Path("plain").read_text()


@pytest.mark.parametrize("micro_batch_size", [4, 2])
def test_the_checks_take_nothing_from_another_process(micro_batch_size):
    queue, seen = torch.multiprocessing.SimpleQueue(), []
    for number in range(40):
        queue.put(float(number))

    class Fed(torch.utils.data.IterableDataset):
        def __init__(self):
            self.queue = queue

        def __iter__(self):
            while not self.queue.empty():
                yield torch.tensor([self.queue.get()])

    def task(model, batch):
        seen.extend(batch.flatten().tolist())
        return model(batch).mean()

    parts = {"model": torch.nn.Linear(1, 1), "data": {"train": Fed()}, "task": task}
    regkit.run(
        parts | {"trainer": {"steps": 2, "batch_size": 4}},
        [f"trainer.micro_batch_size={micro_batch_size}"],
    )
    assert seen == list(range(8))


def test_huge_and_stuck_datasets_take_bounded_time(monkeypatch):
    add_parts("""
    @regkit.Dataset.register
    class Stuck(Rows):
        def __getitem__(self, index):
            time.sleep(60 * (os.getpid() != int(os.environ["TESTS_PID"])))
            return super().__getitem__(index)
    """)
    monkeypatch.setenv("TESTS_PID", str(torch.multiprocessing.current_process().pid))
    started = time.monotonic()
    train("data.train=stuck", "data.val=stuck")
    with pytest.raises(regkit.UserError, match=r"data\.val holds"):
        train(f"data.train={part('rows', f'size:{10**12}')}", "data.val=rows")
    assert time.monotonic() - started < 30


@pytest.mark.parametrize("processes", [1, 2])
def test_eval_samples_is_a_fixed_spread(processes):
    add_parts("""
    @regkit.Dataset.register
    def ordered():
        return [torch.tensor([float(n >= 500), n]) for n in range(1000)]

    @regkit.Dataset.register
    class SizedStream:
        def __len__(self):
            return 1000

        def __iter__(self):
            return iter(ordered())

    @regkit.Task.register
    def shares(model, batch):
        regkit.log("second", batch[:, 0].mean())
        regkit.log("index", batch[:, 1].mean())
        return any_batch(model, batch)
    """)
    keys = "data={train:ordered,val:ordered,test:sized-stream,may_overlap:true}", "task=shares"
    keys += (
        "trainer={eval_samples:101,eval_batch_size:1}",
        f"launcher.processes={processes}",
        f"seed={processes}",
    )
    cli("run", "exp.yaml", *keys, "--out=out")
    summary = regkit.Run("out").summary
    assert summary["val/second"] == pytest.approx(0.5, abs=0.01)
    assert summary["val/index"] == pytest.approx(summary["test/index"])


def test_a_mixture_refuses_a_second_way_to_collate():
    class Doubled(list):
        def collate(self, samples):
            return 2 * torch.stack(samples)

    class Alike(list):
        def collate(self, samples):
            return torch.stack(samples)

    rows = list(torch.ones(3, 2))
    with pytest.raises(regkit.UserError, match="collate_with: 1"):
        Mixture([rows, torch.utils.data.Subset(Doubled(rows), [0, 1])])
    assert Mixture([rows, Doubled(rows)], collate_with=1).collate(rows).sum() == 12
    assert Mixture([rows, Alike(rows)]).collate(rows).sum() == 6

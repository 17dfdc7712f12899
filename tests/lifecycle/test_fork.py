import json
from pathlib import Path

import pytest
from support import (
    add_parts,
    assert_same_run,
    assert_same_weights,
    cli,
    column,
    resume,
    train,
    write,
)

import regkit
from regkit.lifecycle import start

pytestmark = pytest.mark.usefixtures("project")
KEPT = "trainer={keep_every:6,log_every:1,micro_batch_size:2}", "hooks.journal=true"


def fork(parent, *overrides, step=12, out=None):
    out = out or Path(f"fork-{len(list(Path().glob('fork-*')))}")
    outcome = start.fork(parent.dir, overrides, step, Path(out))
    if outcome.error:
        raise outcome.error
    return outcome.run


def samples(run):
    return [index for step in json.loads((run.dir / "samples.json").read_text()) for index in step]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("data", ["rows", "resumable-stream"])
def test_with_no_override_it_ends_on_the_parents_bits_and_leaves_it_alone(data):
    parent = train(*KEPT, "hooks.ema=true", f"data.train={data}", "model.classes=3")
    before = contents(parent.dir)
    Path("parts.py").unlink()
    child = fork(parent, "trainer.workers=2")
    assert_same_run(child, parent)
    assert child.read_record()["attempts"][0]["from_step"] == 12
    assert child.read_record()["parent"]["run"] == str(parent.dir)
    assert child.load_model("best") and contents(parent.dir) == before


def test_a_cooldown_starts_at_the_fork_and_holds_through_a_resume_and_another_fork(capsys):
    parent = train(*KEPT, "scheduler=constant")
    keys = "scheduler=linear", "trainer.steps=22"
    child = fork(parent, *keys)
    said = capsys.readouterr().err
    assert "data position, at sample 96" in said.partition("Afresh:")[0]
    assert "the scheduler" in said.partition("Afresh:")[2]
    assert column(child, "lr") == pytest.approx([0.01] * 12 + [n / 1000 for n in range(10, 0, -1)])
    assert samples(child)[:160] == samples(parent)
    assert_same_run(child, resume(fork(parent, *keys, "hooks.fault.at={15:SIGTERM}")))
    assert_same_run(child, fork(child, step=18))
    assert column(resume(child, "trainer.steps=32"), "lr")[22] == pytest.approx(0.005)


@pytest.mark.parametrize("data", ["rows", "resumable-stream"])
def test_another_batch_size_goes_on_in_the_same_order(data):
    add_parts(
        """
        @regkit.Task.register
        class Noting:
            def step(self, model, batch):
                if model.training:
                    with open("labels", "a") as file:
                        print(*batch[1].tolist(), file=file)
                return nn.functional.cross_entropy(model(batch[0]), batch[1])
        """
    )
    parent = train(*KEPT, "task=noting", f"data.train={data}", "model.classes=3")
    labels = Path("labels").read_text().split()
    Path("labels").unlink()
    child = fork(parent, "trainer={batch_size:10,steps:18}")
    assert Path("labels").read_text().split() == labels[90:150]
    length = "epochs:3" if data == "rows" else "steps:18"
    stopped = fork(parent, f"trainer={{batch_size:10,{length}}}", "hooks.fault.at={14:SIGTERM}")
    assert_same_run(child, resume(stopped, "trainer.workers=2"))


def test_other_data_starts_at_its_beginning_and_another_seed_draws_anew():
    parent = train(*KEPT)
    child = fork(parent, "data.train.size=32", "trainer.epochs=2")
    assert (child.step, sorted(samples(child)[96:128])) == (20, list(range(32)))
    reseeded = samples(fork(parent, "seed=1"))
    assert reseeded[:96] == samples(parent)[:96]
    assert reseeded[96:] == samples(train(*KEPT, "seed=1"))[96:]


def test_what_a_sampler_caches_for_a_hook_is_not_passed_on():
    add_parts(
        """
        @regkit.Sampler.register
        class Cached:
            def __init__(self, size: int, batch_size: int, seed: int):
                self.size, self.batch_size, self.seed, self.order = size, batch_size, seed, None

            def indices(self, step):
                if self.order is None:
                    self.order = numpy.random.default_rng(self.seed).permutation(self.size)
                return numpy.roll(self.order, step)[: self.batch_size]
        """
    )
    keys = *KEPT, "data.sampler=cached"
    reseeded = samples(fork(train(*keys), "seed=1"))
    assert reseeded[96:] == samples(train(*keys, "seed=1"))[96:]


def test_another_table_is_scaled_as_the_parents():
    for name, shift in (("a.csv", 0), ("b.csv", 100)):
        write(name, "x,y\n" + "".join(f"{n + shift},{'pq'[n % 2]}\n" for n in range(16)))
    keys = "data={train:{_name_:csv,path:a.csv,target:y},val:null}", "trainer.keep_every=6"
    parent = train(*keys, "model={_name_:mlp,inputs:1,outputs:2}")
    child = fork(parent, "data.train.path=b.csv", "hooks.fault.at={14:SIGTERM}")
    assert json.loads((child.dir / "own-table-y.json").read_text())["features"][0]["offset"] == 7.5
    write("b.csv", Path("b.csv").read_text().replace("101", "99"))
    with pytest.raises(regkit.UserError, match="does not hold the values"):
        resume(child)


def test_a_tracker_starts_a_run_of_its_own():
    add_parts(
        """
        @regkit.Logger.register
        class Tracker:
            id = None

            def open(self, run):
                self.run, self.id = run, self.id or run.dir.name

            def log(self, step, values):
                (self.run.dir / "id").write_text(self.id)

            def state_dict(self):
                return self.id

            def load_state_dict(self, state):
                self.id = state
        """
    )
    child = fork(train(*KEPT, "loggers.tracker=true"), "hooks.fault.at={14:SIGTERM}", out="child")
    assert (resume(child).dir / "id").read_text() == "child"


def test_the_command_on_two_processes_is_safe_to_repeat():
    parent = train(*KEPT, "trainer.micro_batch_size=4", out="parent")
    keys = "launcher.processes=2", "hooks.fault.at={15:SIGTERM}"
    command = "fork", "parent", *keys, "--step", "12", "--out", "child"
    assert "Forked from parent at step 12" in cli(*command, expect=143)
    assert "Resuming from step 15" in cli(*command)
    assert_same_weights(parent, "child")
    assert "no checkpoint from step 12" in cli("replay", "child", "--step", "13", expect=2)
    assert "from the checkpoint of step 18" in cli("replay", "child", "--step", "19")


@pytest.mark.parametrize(
    ("overrides", "options", "words"),
    [
        (["model.width=4"], {}, "cannot change this"),
        ([], {"step": 7}, "Steps with one: 6, 12, 18, 20"),
        (["scheduler=linear"], {"step": None}, "raise one, or choose an earlier --step"),
        ([], {"out": "parent/child"}, "as it is"),
        ([], {"out": "other"}, "holds another run"),
    ],
)
def test_refusals(overrides, options, words):
    train("trainer.steps=0", out="other")
    with pytest.raises(regkit.UserError, match=words):
        fork(train(*KEPT, "trainer.keep_best=null", out="parent"), *overrides, **options)
    assert not list(Path().glob("fork-*"))


def test_a_changed_fork_keeps_the_parents_split_and_has_a_best_of_its_own():
    add_parts(
        """
        @regkit.Dataset.register
        class Drawn(Rows):
            def __init__(self):
                super().__init__()
                self.draw = random.random()

            def __getitem__(self, index):
                regkit.log("draw", self.draw)
                return super().__getitem__(index)
        """
    )
    folds = [
        f"data.{each}={{_name_:kfold,dataset:drawn,split:{each}}}" for each in ("train", "val")
    ]
    parent = train(*KEPT, *folds, "trainer.keep_every=10")
    child = fork(parent, "seed=1", "optimizer.lr=100", step=10)
    assert child.summary["draw"] == parent.summary["draw"]
    assert child.read_record()["best"]["step"] > 10
    with pytest.raises(regkit.UserError, match="split the data in another place"):
        fork(parent, "data.train.fold=1", "data.val.fold=1", "data.may_overlap=false", step=10)


def test_a_setting_that_the_parent_got_later_has_to_be_given():
    parent = train("trainer.steps=4", "trainer.keep_every=2")
    resume(parent, "trainer.steps=6", "trainer.workers=0", "optimizer.lr=0.5")
    with pytest.raises(regkit.UserError, match=r"after step 2:\n  optimizer.lr: 0.01 -> 0.5\nSay"):
        fork(parent, step=2)
    assert fork(parent, "optimizer.lr=0.01", step=2).status == "finished"
    assert_same_weights(fork(parent, step=4), parent)

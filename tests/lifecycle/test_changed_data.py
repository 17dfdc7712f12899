"""Each command that relies on the same data refuses a change, and lets moved data through."""

import gzip
import json
import os
import shutil
from pathlib import Path

import numpy
import pytest
from PIL import Image
from support import add_parts, assert_same_run, cli, resume, train, write
from tokenizers import Tokenizer, models, pre_tokenizers

import regkit
from regkit.experiment import data_fingerprints
from regkit.lifecycle import start

STOP = "hooks.fault.at={10:SIGTERM}"
ANY_DATA = "task=any-batch", "model={_name_:mlp,inputs:2,outputs:2}", "trainer.steps=1"
TEXT = "path:d/a.jsonl,tokenizer:d/words"


@pytest.fixture(autouse=True)
def _arrays(project):
    for name, seed in (("train", 0), ("val", 1)):
        save(f"{name}.npz", seed)
    config = Path("exp.yaml").read_text()
    data = "data:\n" + "".join(
        f"  {n}: {{_name_: arrays, path: {n}.npz}}\n" for n in ("train", "val")
    )
    model = "model: {_name_: mlp, inputs: 2, outputs: 2}\n"
    Path("exp.yaml").write_text(
        f"plugins: [parts.py]\n{model}{data}{config[config.index('task:') :]}"
    )
    add_parts(
        """
        @regkit.Task.register
        class AnyBatch:
            def step(self, model, batch):
                return model(torch.ones(2, 2)).mean()
        """
    )


def save(name, seed):
    x = numpy.random.default_rng(seed).normal(size=(36, 2))
    numpy.savez(name, x=x, y=(x[:, 0] > 0).astype(int))


def refused(pattern):
    return pytest.raises(regkit.UserError, match=f"(?s)data has changed.*{pattern}")


def finished(outcome):
    if outcome.error:
        raise outcome.error
    assert outcome.run and outcome.ending.status == "finished"
    return outcome.run


def fork(parent, *overrides, out="fork"):
    return finished(start.fork(parent.dir, overrides, None, Path(out)))


def predict(run, *overrides, source=None):
    finished(start.predict(run.dir, overrides, Path("out.csv"), source and Path(source), None))


def replace(file, old, new):
    """Rewrite a file, and keep its modification time."""
    before, content = os.stat(file), Path(file).read_bytes()
    assert old in content
    Path(file).write_bytes(content.replace(old, new, 1))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def image(name, shade):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (2, 2), (shade,) * 3).save(name)


def write_every_kind():
    line = {"messages": [{"role": role, "content": "one"} for role in ("user", "assistant")]}
    line |= dict.fromkeys(("text", "prompt", "completion", "source", "target"), "one two")
    write("d/a.jsonl", f"{json.dumps(line)}\n" * 4)
    write("d/a.jinja", "{% for m in messages %}{{ m.content }} end {% endfor %}")
    write("d/a.txt", "one two " * 4)
    write("d/a.csv", "x,y\n" + "1.5,one\n2.5,two\n" * 4)
    write("d/rows/train.jsonl", '{"x": "one"}\n' * 4)
    for name in ("a", "b"):
        Path(f"d/{name}.bin").write_bytes(b"one two " * 4)
    numpy.save("d/a.npy", numpy.frombuffer(b"one two " * 4, "u1").reshape(16, 2))
    for name, label in (
        ("images-idx3", b"\3\0\0\0\3\0\0\0\1\0\0\0\1one"),
        ("labels-idx1", b"\1\0\0\0\3\0\1\0"),
    ):
        Path(f"d/train-{name}-ubyte").write_bytes(b"\0\0\x08" + label)
    for name in ("cat/1", "dog/2"):
        write(f"d/images/{name}.ppm", "P6 1 1 255 one")
    words = Tokenizer(models.WordLevel({"one": 0, "two": 1, "end": 2}, "end"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    write("d/words/tokenizer.json", words.to_str())
    write("d/words/tokenizer_config.json", '{"tokenizer_class": "PreTrainedTokenizerFast"}')


CHAT = f"{{_name_:chat,{TEXT},chat_template:d/a.jinja,train_on:all}}"
ARRAYS = "{_name_:arrays,path:d/a.npy}"


@pytest.mark.parametrize(
    ("dataset", "file"),
    [
        (ARRAYS, "a.npy"),
        ("{_name_:tokens,path:'d/*.bin',context:4,dtype:uint8,vocab_size:256}", "b.bin"),
        ("{_name_:text,path:[d/a.csv,d/a.txt],context:4}", "a.txt"),
        ("{_name_:csv,path:d/a.csv,target:y}", "a.csv"),
        ("{_name_:image-folder,root:d/images}", "images/dog/2.ppm"),
        ("{_name_:mnist,root:./d}", "train-images-idx3-ubyte"),
        (CHAT, "a.jsonl"),
        (CHAT, "a.jinja"),
        (CHAT, "words/tokenizer.json"),
        (f"{{_name_:completions,{TEXT}}}", "a.jsonl"),
        (f"{{_name_:text-pairs,{TEXT}}}", "a.jsonl"),
        ("{_name_:tokenized-text,path:d/a.txt,tokenizer:{source:d/words}}", "words/tokenizer.json"),
        ("{_name_:hf-dataset,source:d/rows}", "rows/train.jsonl"),
        ("{_name_:hf-dataset,source:json,files:d/rows/train.jsonl}", "rows/train.jsonl"),
        (
            "{_name_:hf-dataset,source:json,files:'file://${hydra:runtime.cwd}/d/a.jsonl'}",
            "a.jsonl",
        ),
        (f"{{_name_:mixture,datasets:[{{_name_:kfold,split:train,dataset:{ARRAYS}}}]}}", "a.npy"),
    ],
)
def test_each_dataset_refuses_a_rewritten_file_and_takes_a_touched_one(dataset, file):
    write_every_kind()
    keys = *ANY_DATA, "data.train=null", f"data.train={dataset}", "data.val=null"
    run = train(*keys, out="run")
    for each in Path("d").rglob("*"):
        os.utime(each, (1, 1))
    for beside in ("README.md", "words/README.md", "words/model.safetensors", "images/cat/x.cache"):
        write(f"d/{beside}", "new")
    assert train(*keys, out="run").status == "finished"
    replace(f"d/{file}", *((b" end", b" two") if "jinja" in file else (b"one", b"two")))
    with refused(f"d/{file} does not hold"):
        train(*keys, out="run")
    with refused(f"d/{file} does not hold"):
        resume(run, "trainer.steps=2")
    assert (run.status, len(run.read_record()["attempts"])) == ("finished", 1)
    with refused(f"d/{file} does not hold"):
        resume(run)


def test_files_read_as_an_ordinary_method_is_refused():
    add_parts("Rows.files_read = lambda self: {}")
    with pytest.raises(regkit.ConfigError, match="@staticmethod"):
        train("data.train=rows")


def test_moved_data_resumes_and_forks_to_the_unbroken_result():
    unbroken, run = train(), train(STOP)
    for name in ("train", "val"):
        shutil.move(f"{name}.npz", f"{name}-moved.npz")
    moved = "data.train.path=train-moved.npz", "data.val.path=val-moved.npz"
    child = fork(run, *moved)
    assert_same_run(child, unbroken)
    assert not child.read_record()["fork"]["afresh"]
    save("other.npz", 2)
    with refused("other.npz"):
        resume(run, "data.train.path=other.npz", moved[1])
    assert_same_run(resume(run, *moved), unbroken)


def test_a_fork_takes_changed_data_only_by_an_override():
    parent = train(STOP, out="run")
    save("train.npz", 2)
    with refused("regkit fork run data.train.path=train.npz --out"):
        resume(parent)
    with refused("adding: data.train.path=train.npz"):
        fork(parent, "optimizer.lr=0.1")
    assert not Path("fork").exists()
    child = fork(parent, "data.train.path=train.npz", "hooks.fault=false")
    assert {"data", "best"} <= set(child.read_record()["fork"]["afresh"])
    save("train.npz", 3)
    with refused("train.npz"):
        fork(parent, "data.train.path=train.npz", "hooks.fault=false")


def test_changed_validation_needs_an_override_and_restarts_the_best(capsys):
    write_every_kind()
    val = "{_name_:tokens,path:'d/*.bin',context:4,dtype:uint8,vocab_size:256}"
    keys = *ANY_DATA, "trainer.steps=20", f"data.val={val}", STOP
    run = train(*keys, out="run")
    shutil.copy("d/a.bin", "d/c.bin")
    with refused(r"d/c.bin is new.*'data.val.path=d/\*.bin'"):
        resume(run)
    with refused("d/c.bin is new"):
        train(*keys, "data.val.path=d/*.bin", out="run")
    assert resume(run, "data.val.path=d/*.bin").status == "finished"
    assert "Validation has changed (the files of data.val.path)" in capsys.readouterr().err
    os.remove("d/a.bin")
    with refused("d/a.bin is gone"):
        resume(run, "trainer.steps=21")


def test_an_attempt_checks_again_after_the_queue():
    run = train(STOP)
    save("train.npz", 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data_fingerprints, "refuse_changed", lambda *arguments: None)
        with refused("train.npz"):
            resume(run)


def test_data_may_change_before_the_first_checkpoint_and_under_a_run_without_fingerprints():
    with pytest.raises(ZeroDivisionError):
        train("hooks.fault.at={1:raise,10:SIGTERM}", out="run")
    save("train.npz", 2)
    run = resume("run")
    write(run.dir / "fingerprints.json", "{")
    with pytest.raises(regkit.UserError, match="Delete it to trust the data"):
        resume(run)
    (run.dir / "fingerprints.json").unlink()
    save("train.npz", 3)
    assert resume(run).status == "finished"


def test_predict_and_evaluate_check_the_paths_that_they_share_with_the_run():
    run = train("trainer.steps=1")
    score = "job=evaluate", f"job.source={run.dir}"
    assert train(*score).status == "finished"
    save("val.npz", 2)
    with refused("val.npz"):
        train(*score, out="scores")
    assert not Path("scores").exists()
    assert train(*score, f"data.val.path={shutil.copy('val.npz', 'new.npz')}").status == "finished"
    os.remove("train.npz")
    with refused("val.npz"):
        predict(run)
    predict(run, source="val.npz")


def test_a_sweep_holds_its_points_to_the_same_data():
    add_parts(
        """
        @regkit.Hook.register
        class Rewriting:
            def around_run(self, run):
                yield
                if Path("next.npz").exists():
                    Path("next.npz").rename("train.npz")
        """
    )
    shutil.copy("train.npz", "first.npz")
    save("next.npz", 2)
    command = "sweep", "exp.yaml", "seed=0,1", "trainer.steps=1", "hooks.rewriting=true"
    command += "--jobs=1", "--out=sweep"
    cli(*command, expect=1)
    assert [regkit.Run(f"sweep/{n}").status for n in "01"] == ["finished", "failed"]
    assert "train.npz does not hold" in cli(*command, expect=2)
    assert "train.npz does not hold" in cli("resume", "sweep", expect=2)
    cli("resume", "sweep", "data.train.path=first.npz")


def test_an_image_in_another_class_is_a_change_and_a_renamed_one_is_not(monkeypatch):
    keys = *ANY_DATA, "data.train={_name_:image-folder,root:images}"
    for number, name in enumerate(("cat/1", "cat/2", "dog/3")):
        image(f"images/{name}.png", number)
    train(*keys, out="by-file")
    with monkeypatch.context() as patch:
        patch.setattr(data_fingerprints, "_MOST_LISTED", 2)
        train(*keys, out="by-folder")
        os.rename("images/dog/3.png", "images/dog/4.png")
        train(*keys, out="by-folder")
        image("images/dog/4.png", 9)
        with refused("the folder images/dog does not hold"):
            train(*keys, out="by-folder")
    image("images/dog/4.png", 2)
    train(*keys, out="by-file")
    os.rename("images/cat/2.png", "images/dog/2.png")
    with refused("images/dog/2.png is new"):
        train(*keys, out="by-file")


def test_a_huge_file_is_sampled_from_its_start_to_its_end():
    keys = *ANY_DATA, "data.train={_name_:tokens,path:huge.bin,context:4,vocab_size:65536}"
    size = 2**40
    with open("huge.bin", "wb", buffering=0) as stream:
        stream.truncate(size)
        train(*keys, out="run")
        for place in (0, size - 1):
            os.pwrite(stream.fileno(), b"\1", place)
            with refused("huge.bin"):
                train(*keys, out="run")
            os.pwrite(stream.fileno(), b"\0", place)
    assert train(*keys, out="run").status == "finished"


@pytest.mark.parametrize("name", ["csv", "text", "mnist"])
def test_the_same_values_in_other_bytes_are_the_same_data(name):
    write_every_kind()
    arguments = {"csv": "path:d/a.csv,target:y", "text": "path:d/a.csv,context:4"}
    keys = *ANY_DATA, f"data.train={{_name_:{name},{arguments.get(name, 'root:./d')}}}"
    run = train(*keys, out="run")
    replace("d/a.csv", b"\n", b"\r\n")
    images = Path("d/train-images-idx3-ubyte")
    images.with_suffix(".gz").write_bytes(gzip.compress(images.read_bytes()))
    images.unlink()
    assert train(*keys, out="run").status == "finished"
    assert "data" not in fork(run, "trainer.steps=2").read_record()["fork"]["afresh"]


def test_a_users_dataset_in_a_job_may_fetch_its_files_when_it_is_built():
    add_parts(
        """
        import shutil

        @regkit.Dataset.register
        class Fetched(Rows):
            def __init__(self, folder: Path):
                super().__init__(8)
                if not folder.exists():
                    shutil.copytree("remote", folder)

            @staticmethod
            def files_read(folder):
                return {"folder": folder}

        @regkit.Job.register
        def counting(rows: regkit.Dataset):
            return {"rows": len(rows)}
        """
    )
    write("remote/a.txt", "one")
    keys = *ANY_DATA, "data.train={_name_:fetched,folder:local}"
    run = train(*keys)
    shutil.rmtree("local")
    resume(run, "trainer.steps=2")
    shutil.rmtree("local")
    write("remote/a.txt", "two")
    with refused("local/a.txt"):
        resume(run, "trainer.steps=3")

    job = "job={_name_:counting,rows:{_name_:fetched,folder:local}}"
    train(job, out="job")
    write("local/a.txt", "three")
    with refused("job.rows.folder: local/a.txt"):
        train(job, out="job")

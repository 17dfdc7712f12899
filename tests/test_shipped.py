import ast
import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from support import ROOT, assert_same_weights, call, cli, column, resume, weights, write

import regkit


def test_quickstart_learns():
    run = regkit.run("quickstart", ["trainer={steps:80,eval_every:40,eval_samples:64}"])
    first, last = column(run, "val/loss")
    assert last < first < 3.5
    assert run.metrics[-1]["sample"].startswith("The function ")


def test_shakespeare_char_is_nanogpts_model():
    write("text.txt", "".join(map(chr, range(33, 98))) * 20)
    run = regkit.run(
        "shakespeare_char", ["vars.path=text.txt", "trainer.steps=1", "~hooks.generate"]
    )
    blocks = 4 * (12 * 128 * 128 + 2 * 128)
    assert run.summary["parameters/total"] == blocks + (65 + 64 + 1) * 128


@pytest.mark.parametrize("name", ["fashion_mlp", "fashion_cnn"])
def test_the_fashion_experiments_run(name):
    for prefix, count in (("train", 40), ("t10k", 20)):
        for kind, shape in (("images-idx3", (count, 28, 28)), ("labels-idx1", (count,))):
            header = bytes([0, 0, 8, len(shape)]) + b"".join(n.to_bytes(4) for n in shape)
            Path(f"{prefix}-{kind}-ubyte").write_bytes(header + bytes(torch.Size(shape).numel()))
    sizes = (
        "data.train.val_size=8",
        "data.val.val_size=8",
        "scheduler.warmup_steps=0",
        "trainer.batch_size=16",
    )
    assert regkit.run(name, ["vars.root=.", *sizes]).summary["test/accuracy"] == 1


def test_gan_trains_both_and_exports_the_generator():
    run = regkit.run("gan", ["trainer={steps:300,batch_size:64,log_every:100}"])
    assert {
        "train/generator/loss",
        "train/discriminator/loss",
        "lr/discriminator_optimizer",
    } < run.metrics[0].keys()
    radius = run.load_model()(torch.randn(500, 16)).norm(dim=1).mean()
    assert 0.7 < radius < 1.3


def test_recurrent_carries_each_rows_state_as_a_hand_written_loop_does():
    keys = "trainer={batch_size:4,clip_grad_norm:null}", "data.val=null"
    keys += "optimizer={_name_:sgd,lr:0.5}", "scheduler=constant", "model.width=8"
    model = regkit.run("recurrent", [*keys, "trainer.steps=0"]).load_model()
    text = regkit.Dataset.get_value_from_registry("python-docs")(context=32, split="train")
    tokens, state = torch.from_numpy(text.tokens).long(), torch.zeros(4, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for step in range(6):
        starts = [32 * (row * (len(text) // 32) // 4 + step) for row in range(4)]
        rows = torch.stack([tokens[start : start + 33] for start in starts])
        logits, state = model(rows[:, :-1], state.detach())
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.mT, rows[:, 1:]).backward()
        optimizer.step()
    cut = *keys, "trainer.micro_batch_size=1", "launcher.processes=2"
    cli("run", "recurrent", *cut, "trainer.steps=6", "--out", "whole")
    torch.testing.assert_close(weights("whole"), dict(model.state_dict()), atol=1e-6, rtol=0)
    cli("run", "recurrent", *cut, "trainer.steps=3", "--out", "resumed")
    cli("resume", "resumed", "trainer.steps=6", "trainer.workers=1")
    assert_same_weights("whole", "resumed")


def test_recurrent_resumes_under_fsdp():
    keys = "recurrent", "model.width=8", "data.val=null", "scheduler=constant"
    keys += "trainer.strategy=fsdp", "launcher.processes=2"
    cli("run", *keys, "trainer.steps=4", "--out", "whole")
    cli("run", *keys, "trainer.steps=2", "--out", "resumed")
    cli("resume", "resumed", "trainer.steps=4")
    assert_same_weights("whole", "resumed")


def test_in_order_refuses_windows_that_overlap():
    with pytest.raises(regkit.UserError, match="follow one another"):
        regkit.run("quickstart", ["data.sampler=in-order"])


def test_policy_gradient_learns_and_resumes_to_the_same_bits():
    keys = "scheduler=constant", "trainer.log_every=5"
    whole = regkit.run("policy_gradient", [*keys, "trainer.steps=15"])
    first, _, last = column(whole, "train/return")
    assert last > 2 * first
    short = regkit.run("policy_gradient", [*keys, "trainer.steps=7"])
    assert_same_weights(whole, resume(short, "trainer.steps=15"))


def test_distill_leaves_the_teacher_alone():
    seen = []

    @regkit.Job.register
    def watched(loop, model, data, task, optimizer, scheduler):
        before = task.teacher.head.weight.clone()
        regkit.Job.get_value_from_registry("train")(loop, model, data, task, optimizer, scheduler)
        seen.append((task.teacher.training, torch.equal(before, task.teacher.head.weight)))

    run = regkit.run("distill", ["job=watched", "trainer.steps=300"])
    assert seen == [(False, True)]
    assert run.summary["val/agreement"] > 0.7
    assert weights(run)["head.weight"].shape == (10, 64)
    # The student of that run as a teacher, and as its own start: there is nothing left to learn.
    load = f"{{_name_:from-run,run:{run.dir}}}"
    copy = regkit.run(
        "distill",
        [
            "task.teacher.hidden=[64]",
            f"task.teacher._init_={load}",
            f"init={load}",
            "trainer.steps=0",
        ],
    )
    assert copy.summary["val/agreement"] == 1
    assert_same_weights(run, copy)


@pytest.mark.parametrize("file", sorted((ROOT / "experiments").glob("*.py")), ids=lambda f: f.name)
def test_shipped_plugins_use_only_the_public_api(file):
    nodes = list(ast.walk(ast.parse(file.read_text())))
    assert not [n for n in nodes if isinstance(n, ast.ImportFrom) and "regkit" in n.module]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    assert {n.attr for n in attributes if getattr(n.value, "id", "") == "regkit"} <= set(
        regkit.__all__
    )
    assert not [node.attr for node in attributes if re.fullmatch("_[^_].*", node.attr)]


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_quickstart_runs_from_an_install(form, tmp_path):
    ignore = shutil.ignore_patterns(".*", "__pycache__")
    source = tmp_path / "source"
    for folder in ("regkit", "conf", "experiments", "starter"):
        shutil.copytree(ROOT / folder, source / folder, ignore=ignore)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    pip, offline = (
        [sys.executable, "-m", "pip", "-q"],
        ["--no-deps", "--no-build-isolation", "--no-index"],
    )
    if form == "git":
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
            call(["git", *arguments], cwd=source)
        package = f"git+{source.as_uri()}"
    else:
        call([*pip, "wheel", *offline, source])
        (package,) = Path().glob("*.whl")
        assets = {str(p.relative_to(ROOT)) for p in ROOT.glob("regkit/tools/report/assets/*.*")}
        assert {"regkit/py.typed", *assets} <= set(zipfile.ZipFile(package).namelist())
    call([*pip, "install", *offline, "--target", "site", package])
    shutil.rmtree(source)
    Path("empty").mkdir()
    # -S skips .pth files, so that the checkout's own editable install cannot be found.
    path = os.pathsep.join([str(tmp_path / "site"), str(Path(torch.__file__).parents[1])])
    command = [
        sys.executable,
        "-S",
        tmp_path / "site/bin/regkit",
        "run",
        "quickstart",
        "trainer=debug",
    ]
    assert "Finished at step 10" in call(
        command, cwd="empty", env=os.environ | {"PYTHONPATH": path}
    )

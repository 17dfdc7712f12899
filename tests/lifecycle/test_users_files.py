"""regkit replaces only what it wrote, and a new folder is whole or absent."""

import errno
import os
from pathlib import Path

import pytest
from support import assert_same_run, cli, resume, train, write

import regkit
from regkit.lifecycle import start
from regkit.runs import checkpoints, creation, forks
from regkit.runs.own_files import RUN_NAMES, is_among

pytestmark = pytest.mark.usefixtures("project")


def contents(folder):
    files = (each for each in Path(folder).rglob("*") if each.is_file())
    return {str(each): each.read_bytes() for each in files}


def fork(out="branch"):
    outcome = start.fork(Path("parent"), ["optimizer.lr=0.001"], 16, Path(out))
    assert outcome.error is None
    return outcome.run


@pytest.mark.parametrize(
    "name",
    ["hf/config.json", "adapter/a.bin", "job.sbatch", "logs/rank-0.log", "table-y.json", "wandb/x"],
)
def test_a_new_run_refuses_a_folder_with_a_name_of_its_own(name):
    write(f"out/{name}", "mine")
    with pytest.raises(regkit.UserError, match=f"holds {name.partition('/')[0]}, which"):
        train(out="out")
    assert contents("out") == {f"out/{name}": b"mine"}


def test_a_link_to_nowhere_is_the_users_too():
    os.mkdir("out")
    os.symlink("/not/mounted", "out/checkpoints")
    with pytest.raises(regkit.UserError, match="holds checkpoints"):
        train(out="out")


def test_a_run_writes_no_name_that_it_would_not_refuse():
    write("out/notes.txt", "mine")
    run = train("loggers.tensorboard=true", "profiler=memory", out="out")
    visible = {name for name in os.listdir(run.dir) if not name.startswith(".")}
    assert {name for name in visible if not is_among(name, RUN_NAMES)} == {"notes.txt"}


def test_a_fork_refuses_them_and_takes_none_of_the_users_files_along():
    train(out="parent")
    write("parent/mine.json", '{"attempt": 3}')
    write("taken/hf/config.json", "mine")
    with pytest.raises(regkit.UserError, match="holds hf"):
        fork("taken")
    assert not (fork().dir / "mine.json").exists()


@pytest.mark.parametrize("space", [["seed=0,1"], ["optimizer.lr=interval(0.1,1)", "--trials", "2"]])
def test_a_sweep_adopts_no_run(space):
    train(out="out/1")
    before = contents("out")
    assert "holds 1, which" in cli("sweep", "exp.yaml", *space, "--out", "out", expect=2)
    assert contents("out") == before


def test_a_longer_search_adopts_no_run():
    cli("sweep", "exp.yaml", "optimizer.lr=interval(0.1,1)", "--trials", "1", "--out", "out")
    train(out="out/1")
    assert "holds 1, which" in cli("resume", "out", "--trials", "2", expect=2)


def test_a_checkpoint_with_a_file_of_the_users_is_not_pruned():
    run = train("hooks.fault.at={9: SIGTERM}")
    mine = write(checkpoints.folder_for(run.checkpoints_dir, 8) / "plot.png", "mine")
    write(checkpoints.folder_for(run.checkpoints_dir, 9) / ".DS_Store", "")
    resume(run)
    assert checkpoints.saved_steps(run.checkpoints_dir) == [8, 16, 20]
    assert Path(mine).read_text() == "mine"


@pytest.mark.parametrize("has_folder", [False, True])
def test_a_fork_on_a_full_disk_leaves_nothing(monkeypatch, has_folder):
    train(out="parent")
    if has_folder:
        write("branch/notes.txt", "mine")
    before = set(contents("."))

    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(forks.shutil, "copyfile", fail)
        with pytest.raises(regkit.UserError, match=r"branch/metrics.jsonl.*repeat the command"):
            fork()
    assert {name for name in contents(".") if not name.endswith((".lock", ".pyc"))} <= before
    assert Path("branch").exists() == has_folder
    assert_same_run(fork(), fork("twin"))


@pytest.mark.parametrize("has_folder, renames", [(False, 1), (False, 2), (True, 2), (True, 5)])
def test_a_killed_fork_is_no_run_until_its_command_is_repeated(has_folder, renames):
    train(out="parent")
    if has_folder:
        write("branch/notes.txt", "mine")
    if not (child := os.fork()):
        rename, left = os.rename, iter(range(renames - 1))

        def rename_or_die(*arguments):
            if next(left, None) is None:
                os._exit(9)
            rename(*arguments)

        os.rename = rename_or_die
        try:
            fork()
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert Path("branch").exists() == has_folder
    with pytest.raises(regkit.UserError, match="not a run folder"):
        resume("branch")
    assert_same_run(fork(), fork("twin"))
    assert not list(Path().rglob("*regkit-partial*"))


def test_the_second_of_two_commands_finds_the_firsts_folder():
    def fill(staging):
        if not Path("out").exists():
            train(out="out")
        write(staging / "run.json", "the second")

    assert not creation.create_atomically(Path("out").resolve(), fill)
    assert regkit.Run("out").status == "finished"
    assert not list(Path().rglob("*regkit-partial*"))


@pytest.mark.parametrize(
    "command, out", [("predict", "out.csv"), ("predict", "out.npz"), ("report", "out.html")]
)
def test_an_output_replaces_only_an_earlier_one(command, out):
    train(out="run")
    write(out, mine := "<!doctype html><title>Mine</title>\n")
    assert "--force" in cli(command, "run", "--out", out, expect=2)
    assert Path(out).read_text() == mine
    cli(command, "run", "--out", out, "--force")
    cli(command, "run", "--out", out)
    own = "run/metrics.jsonl"
    assert "a run's own" in cli(command, "run", "--out", own, "--force", expect=2)


def test_predictions_that_the_user_has_edited_are_the_users():
    train(out="run")
    start.predict(Path("run"), (), Path("out.csv"), None, None)
    write("out.csv", Path("out.csv").read_text() + "corrected\n")
    with pytest.raises(regkit.UserError, match="--force"):
        start.predict(Path("run"), (), Path("out.csv"), None, None)

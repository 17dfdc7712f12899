"""The smallest case of each fault that tests/soak has found."""

import contextlib
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
from support import add_parts, assert_gone, assert_same_run, cli, resume, train

import regkit
from regkit.launchers import forkserver
from regkit.lifecycle import preparing
from regkit.runs.run_json import RunJson

pytestmark = pytest.mark.usefixtures("project")
STOP = "hooks.fault.at={14:SIGTERM}"


def test_a_full_disk_with_no_room_for_the_record_is_still_a_failure_with_a_cause():
    add_parts(
        """
        @regkit.Hook.register
        class FillDisk:
            def before_update(self, step):
                import psutil, resource
                for process in (psutil.Process(), psutil.Process().parent().parent()):
                    process.rlimit(resource.RLIMIT_FSIZE, (800, 800))
        """
    )
    settings = "hooks.fill-disk=true", "launcher.max_restarts=1", "loggers.console=false"
    output = cli("run", "exp.yaml", *settings, "--out", "out", expect=1)
    assert "File too large. Free some space" in output
    assert "Traceback" not in output
    assert regkit.Run("out").status == "dead"


@pytest.mark.parametrize("name", [".main-rank.lock", "logs/rank-0.log"])
def test_a_file_that_cannot_be_made_is_named(name):
    run = train(STOP)
    (run.dir / name).unlink(missing_ok=True)
    (run.dir / name).mkdir()
    with pytest.raises(regkit.UserError, match=r"Cannot write .*: Is a directory"):
        resume(run)


def test_a_killed_worker_fails_the_run_in_a_line_and_costs_no_hook():
    add_parts(
        """
        @regkit.Dataset.register
        class Bulky(Rows):
            def __getitem__(self, index): return *super().__getitem__(index), bytes(2**16)

        @regkit.Task.register
        class FirstTwo:
            def step(self, model, batch):
                return nn.functional.cross_entropy(model(batch[0]), batch[1])

        @regkit.Hook.register
        class KillWorker:
            def before_update(self, step):
                import multiprocessing
                if step.number == 2:
                    time.sleep(0.2)  # until it is stuck in the middle of a message
                    (worker,) = multiprocessing.active_children()
                    try:
                        worker.kill()
                        worker.join()
                    except Exception:
                        Path("swallowed").touch()
        """
    )
    settings = "data.train=bulky", "task=first-two", "hooks.kill-worker=true", "trainer.workers=1"
    with pytest.raises(regkit.UserError, match="A loader worker was killed by SIGKILL"):
        train(*settings, out="out")
    assert regkit.Run("out").status == "failed"
    assert not Path("swallowed").exists()


def test_a_worker_that_dies_while_it_is_awaited_ends_the_wait(monkeypatch):
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 3600)
    add_parts("Rows.__getitem__ = lambda self, index: (time.sleep(0.2), os._exit(3))")
    with pytest.raises(regkit.UserError, match="A loader worker exited with status 3"):
        train("trainer.workers=2")


def test_a_worker_does_not_outlive_a_rank_that_dies_as_it_forks():
    add_parts(
        """
        def slow_start():
            os.setsid()  # or the test's own forkserver would end it
            Path("pid").write_text(str(os.getpid()))
            os.kill(parent := os.getppid(), signal.SIGKILL)
            while os.getppid() == parent:
                time.sleep(0.01)
        import multiprocessing.util
        multiprocessing.util.register_after_fork(Rows, lambda _: slow_start())
        """
    )
    cli("run", "exp.yaml", "trainer.workers=1", expect=-signal.SIGKILL)
    with contextlib.suppress(psutil.NoSuchProcess):
        worker = psutil.Process(int(Path("pid").read_text()))
        try:
            assert_gone([worker])
        finally:
            worker.kill()


def test_a_forkserver_that_has_died_is_replaced(monkeypatch):
    monkeypatch.setattr(forkserver, "_CAN_FORK", False)
    source = forkserver.ForkServer(from_this_process=True)
    opening = source._open
    monkeypatch.setattr(source, "_open", lambda from_this_process: opening(True))
    try:
        orphan = source.start("timeit", ["-n1", "import time; time.sleep(60)"])
        os.kill(source.pid, signal.SIGKILL)
        assert source.start("this", [], output=Path("output")).poll(None) == 0
        assert orphan.poll(None) == -signal.SIGKILL
    finally:
        source.close()


def test_a_torn_row_from_before_the_checkpoint_is_restored(capsys):
    run = train(STOP)
    os.truncate(run.metrics_file, run.metrics_file.stat().st_size - 20)
    assert_same_run(resume(run), train())
    assert "cut off after step 10. The row of step 12 is restored" in capsys.readouterr().err


def test_a_crash_between_the_last_save_and_its_record_leaves_no_trace(monkeypatch):
    def crashing(run_json, step, best):
        if step == 20:
            raise OSError("planned")
        set_checkpoint(run_json, step, best)

    set_checkpoint, unbroken = RunJson.set_checkpoint, train()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="planned"):
        patch.setattr(RunJson, "set_checkpoint", crashing)
        train(out="out")
    run = resume("out")
    assert run.read_record()["checkpoint"] == 20
    assert sorted(os.listdir(run.checkpoints_dir)) == sorted(os.listdir(unbroken.checkpoints_dir))


def test_a_crash_in_the_export_leaves_no_file_for_good():
    add_parts(
        """
        from regkit.weights import packing
        def dying(tensors, metadata, path, *rest, save=packing.write_gathering):
            if "checkpoints" not in str(path) and not Path("died").exists():
                Path("died").touch()
                Path(path).touch()
                os.kill(os.getpid(), signal.SIGKILL)
            save(tensors, metadata, path, *rest)
        packing.write_gathering = dying
        """
    )
    cli("run", "exp.yaml", "--out", "out", expect=-signal.SIGKILL)
    cli("resume", "out")
    assert {path.suffix for path in Path("out").rglob(".*")} == {".lock"}


@pytest.mark.parametrize("again", ["resume", "run"])
def test_a_crash_while_the_code_is_swapped_leaves_the_earlier_code(again, monkeypatch):
    run, original, rename = train(STOP), Path("parts.py").read_text(), Path.rename
    crashes = []

    def keeping_a_copy(source, target):
        for _ in range(2):  # before and after
            if ".code" in f"{source}{target}" and not (run.dir / "code-1").exists():
                crashes.append(shutil.copytree(run.dir, f"crash-{len(crashes)}"))
            if source.exists():
                renamed = rename(source, target)
        return renamed

    add_parts("TinyNet.forward = lambda self, rows: self.head(self.body(-rows))")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", keeping_a_copy)
        resume(run, current_code=True)
    Path("parts.py").write_text(original)
    unbroken = train()
    assert len(crashes) == 3
    for folder in crashes:
        crashed = resume(folder) if again == "resume" else train(STOP, out=folder)
        assert_same_run(crashed, unbroken)
        assert Path(folder, "code/parts.py").read_text() == original
        assert not crashed.read_record().get("changes")


def test_a_resume_does_not_revert_one_that_came_between_its_check_and_its_lock(monkeypatch):
    run, claim = train(STOP), preparing.claim

    def overtaken(*arguments):
        cli("resume", run.dir, "optimizer.lr=0.5", "trainer.max_time=0.001s")
        claim(*arguments)

    monkeypatch.setattr(preparing, "claim", overtaken)
    with pytest.raises(regkit.UserError, match="has just changed"):
        resume(run)
    assert run.config["optimizer"]["lr"] == 0.5

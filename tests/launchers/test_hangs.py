"""What would hang, or end in a raw traceback, ends or is named."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from support import (
    REGKIT,
    add_parts,
    assert_same_run,
    call,
    cli,
    mistakes,
    resume,
    spawn,
    train,
    wait_for,
)

import regkit

pytestmark = pytest.mark.usefixtures("project")


def test_workers_train_on_a_full_dev_shm():
    private = ["unshare", "--mount", *["--map-root-user"] * (os.getuid() != 0), "sh", "-c"]
    mount = "mount -t tmpfs -o size=256k small /dev/shm"
    if subprocess.run([*private, mount], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    add_parts(
        """
        @regkit.Dataset.register
        class Wide(Rows):
            def __getitem__(self, index):
                row, label = super().__getitem__(index)
                return row.repeat(2**13), label

        @regkit.Model.register
        class Narrowing(TinyNet):
            def forward(self, rows):
                return super().forward(rows[:, -4:])
        """
    )
    keys = "data.train=wide", "model=narrowing"
    command = [*REGKIT, "run", "exp.yaml", *keys, "trainer.workers=2", "--out", "out"]
    output = call([*private, f'{mount} && exec "$@"', "-", *command])
    assert "Enlarge /dev/shm" in output and "Traceback" not in output
    assert_same_run("out", train(*keys))


FEW_FILES = """
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    @regkit.Hook.register
    class Hoard:
        def __init__(self, files: bool):
            self.files, self.kept = files, []

        def around_step(self, step):
            self.kept += [open(os.devnull) for _ in range(9)] if self.files else step.peek_batches()
            yield
"""


def test_batches_that_are_kept_use_up_no_files():
    add_parts(FEW_FILES)
    keys = "trainer={steps:100,workers:2,eval_every:100}", "hooks.hoard.files=false"
    assert "cannot use shared memory" not in cli("run", "exp.yaml", *keys)


def test_too_many_open_files_are_named_and_recorded():
    add_parts(FEW_FILES)
    output = cli("run", "exp.yaml", "hooks.hoard.files=true", "--out", "out", expect=1)
    assert "ulimit -n" in output
    assert regkit.Run("out").status == "failed"


@pytest.mark.parametrize("processes", [1, 2])
def test_a_thread_that_never_ends_does_not_keep_the_command(processes):
    add_parts(
        """
        import threading
        regkit.runtime.signals._SECONDS_FOR_THREADS = 0.5

        @regkit.Dataset.register
        def threaded():
            threading.Thread(target=time.sleep, args=(600,), name="prefetcher").start()
            return Rows()
        """
    )
    keys = "data.train=threaded", f"launcher.processes={processes}"
    output = spawn("run", "exp.yaml", *keys, "--out", "out").finish(seconds=100)
    assert "Exiting without prefetcher" in output
    assert regkit.Run("out").status == "finished"


@pytest.mark.parametrize("status", [0, 3])
def test_sys_exit_in_a_worker_is_a_failure_with_its_line(status):
    add_parts(
        f"""
        @regkit.Dataset.register
        class Leaving(Rows):
            def __getitem__(self, index):
                raise SystemExit({status})
        """
    )
    with pytest.raises(regkit.UserError, match=r"(?s)called sys\.exit.*parts\.py"):
        train("data.train=leaving", "trainer.workers=1")


@pytest.mark.parametrize("whole_batch", [False, True])
def test_a_collective_in_an_uneven_evaluation(whole_batch):
    add_parts(
        f"""
        @regkit.Task.register
        class Gathering:
            whole_batch = {whole_batch}

            def step(self, model, batch):
                regkit.dist.gather(len(batch[1]))
                return nn.functional.cross_entropy(model(batch[0]), batch[1])
        """
    )
    keys = "task=gathering", "launcher.processes=2", "trainer.eval_batch_size=8"
    output = cli("run", "exp.yaml", *keys, expect=int(not whole_batch))
    assert ("Set whole_batch = True on the task" in output) != whole_batch


@pytest.mark.parametrize("processes", [1, 2])
def test_a_second_sigterm_ends_a_run_that_is_stuck(processes):
    keys = "hooks.fault.at={6:wait}", f"launcher.processes={processes}"
    process = spawn("run", "exp.yaml", *keys, "--out", "out")
    wait_for(Path("out/fault-6").exists)
    for _ in range(100):
        os.kill(process.pid, signal.SIGTERM)
        if process.poll(0.5) is not None:
            break
    assert process.poll() == 143, process.output
    assert regkit.Run("out").status == "stopped"
    if processes == 1:
        assert_same_run(resume("out"), train())


@pytest.mark.parametrize("section", ["trainer", "data", "debug", "trainer.fsdp"])
def test_a_target_in_place_of_regkits_own_keys_is_a_mistake(section):
    found = mistakes(f"{section}._target_=collections.OrderedDict")
    assert "holds regkit's own keys" in found[f"{section}._target_"]


@pytest.mark.parametrize(
    "command", [["run", "exp.yaml"], ["sweep", "exp.yaml", "seed=1,2"], ["report", "."]]
)
def test_a_url_is_no_place_to_write_to(command, project):
    assert "--out is a URL (s3://" in cli(*command, "--out", "s3://bucket/run", expect=2)
    assert sorted(path.name for path in project.iterdir()) == ["exp.yaml", "parts.py"]


@pytest.mark.parametrize("arguments", [["--out", "out"], ["launcher.processes=2"]])
def test_a_plugins_chdir_does_not_move_the_run(arguments, project):
    Path("elsewhere").mkdir()
    add_parts(f"os.chdir({str(project / 'elsewhere')!r})")
    cli("run", "exp.yaml", *arguments)
    assert len(list(project.rglob("run.json"))) == 1
    assert not list(Path("elsewhere").iterdir())

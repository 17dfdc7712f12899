"""What real clusters do differently from one host: locks, drivers, and waits inside NCCL."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    add_parts,
    assert_same_run,
    cli,
    finish_all,
    free_port,
    spawn,
    spawn_script,
    train,
    wait_for,
    write,
)

import regkit
from regkit.runs import attempts, exclusive
from regkit.runs.durable import StorageError
from regkit.runs.folder import LAUNCHER_LOCK, MAIN_RANK_LOCK
from regkit.runs.run_json import RunJson

pytestmark = pytest.mark.usefixtures("project")


def test_the_record_stays_sound_where_locks_do_nothing():
    """Four ranks count, and then end each attempt together. Only one of them knows the cause."""
    run = train("trainer.steps=1")
    script = write(
        "script.py",
        """
        import fcntl, sys, time
        from regkit.runs import attempts
        from regkit.runs.folder import RunFolder
        from regkit.runs.run_json import RunJson
        from regkit.runs.run_json import RunJson

        fcntl.lockf = lambda *_: None
        run, rank = RunFolder(sys.argv[1]), int(sys.argv[2])
        for turn in range(1, 26):
            if rank == 0:
                RunJson(run.dir).begin_attempt({})
            with RunJson(run.dir).editing_as_stored() as record:
                record["count"] = record.get("count", 0) + 1
            while run.read_record()["count"] < 8 * turn - 4:
                time.sleep(0.001)
            attempts.end(run, attempts.Ending("error" if rank == turn % 4 else "lost"))
            with RunJson(run.dir).editing_as_stored() as record:
                record["count"] += 1
            while run.read_record()["count"] < 8 * turn:
                time.sleep(0.001)
        """,
    )
    finish_all([spawn_script(script, run.dir, rank) for rank in range(4)])
    record = run.read_record()
    assert [each["ended"]["how"] for each in record["attempts"][1:]] == ["error"] * 25
    assert record["count"] == 200
    assert not list(run.dir.glob(".run.json*"))


def test_a_dead_writer_is_passed_over_and_a_slow_one_cannot_undo_anothers_change(monkeypatch):
    run = train("trainer.steps=1")
    (gone := subprocess.Popen(["true"])).wait()
    write(run.dir / f".run.json.updating/{gone.pid} {exclusive.process_space()} 0", "{")
    monkeypatch.setattr(exclusive, "STALE_SECONDS", 1e9)
    with RunJson(run.dir).editing_as_stored() as record:
        record["mine"] = 1
    monkeypatch.setattr(exclusive, "STALE_SECONDS", 0.1)
    file = run.dir / "run.json"
    with exclusive.sole_writer(file) as slow:
        with RunJson(run.dir).editing_as_stored() as record:
            record["mine"] += 1
        with pytest.raises(StorageError, match="another process has changed it"):
            slow(b"{}")
    assert json.loads(file.read_text())["mine"] == 2


def test_a_later_attempt_of_a_job_takes_over_the_locks_of_its_crashed_node():
    """To a client, the lock of a node that NFSv3 waits for looks like a live process's."""
    run = train("hooks.fault.at={7:SIGTERM}")
    holding = f"""
import pathlib, time
from regkit.runs import locks
folder = pathlib.Path({str(run.dir)!r})
with locks.holding(folder / {LAUNCHER_LOCK!r}), locks.holding(folder / {MAIN_RANK_LOCK!r}):
    pathlib.Path("held").touch()
    time.sleep(200)
"""
    job = {"SLURM_JOB_ID": "5", "SLURM_RESTART_COUNT": "1"}
    with subprocess.Popen([sys.executable, "-c", holding], env=os.environ | job) as node:
        try:
            wait_for(Path("held").exists)
            for other in ({}, job, {"SLURM_JOB_ID": "6", "SLURM_RESTART_COUNT": "2"}):
                output = spawn("resume", run.dir, variables=other).finish(2)
                assert f"{run.dir / LAUNCHER_LOCK} is locked by process {node.pid} on" in output
            spawn("resume", run.dir, variables=job | {"SLURM_RESTART_COUNT": "2"}).finish()
        finally:
            node.kill()
    assert_same_run(run, train())


def test_auto_does_not_train_on_cpus_beside_gpus():
    auto = "run", "exp.yaml", "trainer.device=auto", "trainer.steps=1"
    given = {"SLURM_JOB_ID": "5", "SLURM_GPUS_ON_NODE": "4"}
    output = spawn(*auto, variables=given).finish(2)
    assert f"finds no GPU on {os.uname().nodename}, though SLURM has given the job GPUs" in output
    spawn(*auto, "trainer.device=cpu", variables=given).finish()
    spawn(*auto, variables={"SLURM_JOB_ID": "5"}).finish()
    add_parts(
        """
        from regkit.runtime import devices
        devices.choose = lambda *_: torch.device("cpu" if regkit.dist.rank() else "cuda")
        """
    )
    assert cli(*auto, "launcher.processes=2", expect=2).count("though other ranks have cuda") == 1


def two_ranks(*overrides):
    script = write(
        "script.py",
        f"""
        import regkit, regkit.debug.watchdog as watchdog
        watchdog.DEADLOCK_SECONDS, watchdog.COLLECTIVE_SECONDS = 1, 3
        regkit.run("exp.yaml", {list(overrides)}, "out")
        """,
    )
    world = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [spawn_script(script, variables=world | {"RANK": n}) for n in (0, 1)]


WAITING = """
    @regkit.Hook.register
    class Waiting:
        def __init__(self, moves: bool):
            self.moves = moves

        def before_update(self, step):
            for turn in range(5 * (step.number == 4)):
                time.sleep(1) if self.moves and turn % 2 else None
                time.sleep(60 * (not self.moves) + 1 - turn % 2)

    @regkit.Job.register
    def long_call():
        time.sleep(5)
"""


def test_ranks_that_all_wait_for_their_devices_fail_without_the_hook():
    add_parts(WAITING)
    outputs = finish_all(two_ranks("hooks.waiting.moves=false"), 1)
    assert "they may be waiting for NCCL.\n  rank 0, 1: step 4, busy at parts.py" in "".join(
        outputs
    )
    assert regkit.Run("out").status == "failed"


@pytest.mark.parametrize("busy", ["hooks.waiting.moves=true", "job=long-call"])
def test_but_not_ranks_that_are_busy(busy):
    add_parts(WAITING)
    finish_all(two_ranks(busy))


def test_too_few_cores_are_warned_of():
    task = {"SLURM_JOB_ID": 5, "SLURM_STEP_ID": 0, "SLURM_PROCID": 0, "SLURM_CPUS_PER_TASK": 1}
    keys = "run", "exp.yaml", "trainer.steps=1"
    output = spawn(*keys, "trainer.workers=1", variables=task).finish()
    assert "has 1 of the 2 cores" in output and "--cpus-per-task=2" in output
    assert "cores" not in spawn(*keys, variables=task).finish()


def test_a_rank_of_an_earlier_attempt_cannot_end_the_next_one():
    folder = train("hooks.fault.at={7:SIGTERM}").dir
    straggler, others = regkit.Run(folder), regkit.Run(folder)
    attempts.bind_to_attempt(straggler, RunJson(others.dir).begin_attempt({}))
    attempts.end(others, attempts.Ending("lost"))
    for move_on in (attempts.queue, lambda run: RunJson(run.dir).begin_attempt({})):
        move_on(others)
        before = others.read_record()
        assert not attempts.end(straggler, attempts.Ending("error"))
        assert others.read_record() == before
        assert attempts.last_ending(straggler).how == "lost"

"""Real signals to real processes."""

import os
import signal
from pathlib import Path

import psutil
import pytest
from support import (
    add_parts,
    assert_gone,
    assert_same_run,
    cli,
    release,
    resume,
    spawn,
    train,
    train_by_cli,
    wait_for,
)

import regkit

pytestmark = pytest.mark.usefixtures("project")
# Before the first checkpoint, at the end of an epoch, and inside a save.
KILLS = "hooks.fault.at={2:SIGKILL,7:SIGKILL,14:kill-in-save}"


@pytest.mark.on_device
def test_sigkill_at_any_moment_in_one_process():
    settings = "hooks.ema=true", "data.train.size=48"
    for _ in range(3):
        cli("run", "exp.yaml", *settings, KILLS, "--out", "out", expect=-signal.SIGKILL)
    assert [path.name for path in Path("out/checkpoints").glob(".*")] == [".step-00000014.partial"]
    assert_same_run(resume("out"), train(*settings))


@pytest.mark.on_device
def test_a_launcher_restarts_its_one_rank():
    """The rank is a fork, so it can use CUDA only if the launcher's helper has not."""
    run = train_by_cli("hooks.fault.at={7:SIGKILL}", "launcher.max_restarts=1")
    assert len(run.read_record()["attempts"]) == 2
    assert_same_run(run, train())


def test_sigkill_at_any_moment_on_two_processes_with_restarts():
    settings = "hooks.ema=true", "data.train.size=48", "model.norm=true", "launcher.processes=2"
    other = "hooks.other={_name_:fault,rank:1,at:{18:SIGKILL}}"
    output = cli(
        "run", "exp.yaml", *settings, KILLS, other, "launcher.max_restarts=4", "--out", "out"
    )
    assert output.count("rank 0 was killed by SIGKILL") == 3
    assert output.count("rank 1 was killed by SIGKILL") == 1
    assert "Traceback" not in output
    assert_same_run("out", train_by_cli(*settings))


@pytest.mark.parametrize("processes", [1, 2])
def test_sigkill_in_the_gan_job(processes):
    gan = "trainer={steps:12,batch_size:16,micro_batch_size:4,checkpoint_every:4,threads:1}"
    settings = gan, f"launcher.processes={processes}", "hooks.ema=true"
    fault = "hooks.fault={_name_:'parts.py:Fault',at:{10:SIGKILL}}"
    cli("run", "gan", *settings, fault, "launcher.max_restarts=1", "--out", "out")
    cli("run", "gan", *settings, "--out", "unbroken")
    run = regkit.Run("out")
    assert [each["ended"]["how"] for each in run.read_record()["attempts"]] == [
        "killed",
        "finished",
    ]
    assert_same_run(run, "unbroken")


def ranks_of(launcher):
    (forkserver,) = psutil.Process(launcher.pid).children()
    return sorted(forkserver.children(), key=lambda child: child.pid)


def test_any_signal_to_any_process_stops_all_ranks_at_one_step():
    settings = "launcher.processes=2", "trainer.workers=1"
    deliveries = {
        3: (signal.SIGTERM, lambda launcher: [launcher.pid] * 3),
        7: (signal.SIGUSR1, lambda launcher: [ranks_of(launcher)[1].pid]),
        11: (signal.SIGUSR2, lambda launcher: [-rank.pid for rank in ranks_of(launcher)] * 2),
        13: (signal.SIGINT, lambda launcher: [-launcher.pid]),
    }
    waits = "hooks.fault={at:{3:wait,7:wait,11:wait,13:wait},rank:1}"
    for step, (number, targets) in deliveries.items():
        launcher = spawn("run", "exp.yaml", *settings, waits, "--out", "out")
        wait_for(Path(f"out/fault-{step}").exists)
        family = psutil.Process(launcher.pid).children(recursive=True)
        for pid in targets(launcher):
            os.kill(pid, number)
        release("out")
        output = launcher.finish(128 + number)
        Path("out/go").unlink()
        assert (
            f"Stopped by {number.name} at step {step}; the last checkpoint is step {step}" in output
        )
        assert regkit.Run("out").status == "stopped"
        assert_gone(family)
    cli("resume", "out")
    assert_same_run("out", train_by_cli("launcher.processes=2"))


def test_a_signal_to_the_group_of_one_process_with_workers():
    process = spawn(
        "run", "exp.yaml", "trainer.workers=2", "hooks.fault.at={5:wait}", "--out", "out"
    )
    wait_for(Path("out/fault-5").exists)
    os.killpg(process.pid, signal.SIGTERM)
    Path("out/go").touch()
    process.finish(143)
    assert regkit.Run("out").step == 5
    assert_same_run(resume("out"), train())


@pytest.mark.parametrize("processes", [1, 2])
def test_a_second_ctrl_c_quits_in_the_middle_of_a_step(processes):
    hang = "hooks.fault.at={6:hang}"
    launcher = spawn("run", "exp.yaml", hang, f"launcher.processes={processes}", "--out", "out")
    wait_for(Path("out/fault-6").exists)
    family = psutil.Process(launcher.pid).children(recursive=True)
    os.killpg(launcher.pid, signal.SIGINT)
    wait_for(lambda: "Press Ctrl-C again" in launcher.output)
    assert launcher.poll(0.3) is None  # a second one within 0.05 s would count as the same
    os.killpg(launcher.pid, signal.SIGINT)
    output = launcher.finish(130, seconds=60)
    assert regkit.Run("out").status == "stopped"
    assert output.count("Press Ctrl-C again") == 1
    assert "Traceback" not in output
    assert_gone(family)


def test_no_process_outlives_a_killed_launcher():
    settings = "launcher.processes=2", "trainer.workers=1", "hooks.fault.at={6:hang}"
    launcher = spawn("run", "exp.yaml", *settings, "--out", "out")
    wait_for(Path("out/fault-6").exists)
    family = psutil.Process(launcher.pid).children(recursive=True)
    assert len(family) == 5  # the forkserver, two ranks and their workers
    os.kill(launcher.pid, signal.SIGKILL)
    assert_gone(family)
    wait_for(lambda: regkit.Run("out").status == "dead")


@pytest.mark.parametrize(
    ("overrides", "heading", "last_line"),
    [
        (
            ["hooks.fault={at:{4:raise},rank:1}"],
            "rank 1 failed at step 4:",
            "ZeroDivisionError: planned fault",
        ),
        (
            ["data.val.bad_index=6", "trainer.workers=1"],
            "rank 1 failed at step 5:",
            "while loading sample 6 of data.val",
        ),
    ],
    ids=["rank", "worker"],
)
def test_the_output_ends_with_one_traceback(overrides, heading, last_line):
    output = cli("run", "exp.yaml", "launcher.processes=2", *overrides, "--out", "out", expect=1)
    assert output.count("Traceback") == 1
    assert f"{heading}\nTraceback" in output
    assert output.rstrip().endswith(last_line)
    assert "regkit/engine" not in output
    run = regkit.Run("out")
    assert run.status == "failed"
    assert last_line in run.log_file(1).read_text()


def test_a_failure_ends_a_rank_that_is_stuck():
    faults = "hooks={a:{_name_:fault,at:{2:hang}},b:{_name_:late}}"
    add_parts(
        """
        @regkit.Hook.register
        class Late:
            def before_update(self, step):
                assert step.number < 2, "planned fault"
        """
    )
    before = psutil.Process().children()
    with pytest.raises(regkit.RunError, match=r"(?s)rank 1 failed at step 2:.*planned fault"):
        train("launcher.processes=2", faults)
    assert psutil.Process().children() == before


def test_a_signal_interrupts_a_job_without_steps_and_reaches_the_callers_handler():
    add_parts(
        """
        @regkit.Job.register
        def slow():
            os.kill(os.getpid(), signal.SIGUSR2)
            time.sleep(120)
        """
    )
    heard = []
    previous = signal.signal(signal.SIGUSR2, lambda number, frame: heard.append(number))
    try:
        assert train("job=slow").status == "stopped"
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert heard == [signal.SIGUSR2]
